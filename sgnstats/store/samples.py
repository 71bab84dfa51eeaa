"""Any file or folder of noise or of values: which reader it goes to."""

import csv
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from sgnstats._checks import choice
from sgnstats.store.arrays import read_arrays
from sgnstats.store.logs import text
from sgnstats.store.logs.batches import Table
from sgnstats.store.logs.choice import by_name
from sgnstats.store.logs.events import is_event_file, read_events
from sgnstats.store.logs.json_records import is_json, read_json
from sgnstats.store.logs.numpy_arrays import table_of_array, table_of_arrays
from sgnstats.store.logs.parquet import read_parquet
from sgnstats.store.logs.printed import is_printed, read_printed
from sgnstats.store.logs.values import NO_NAMED_RUN, read_log
from sgnstats.store.tables import read_table

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib")
_TRAINER_STATE = "trainer_state.json"
_LOOKED_AT = 200  # lines at each end of a text, from which its layout is taken


def read_sample(
    path: Path, column: str | None = None, decimal: str | None = None, run: str | None = None
) -> tuple[Any, list[str]]:
    """A noise dataset, an array or a dict of arrays by run, and notes on how it was read."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark must be '.' or ',', got {decimal!r}.")
    suffix = path.suffix.lower()
    if suffix in _PICKLES and not path.is_dir():
        raise ValueError(
            f"{path} is a pickle, which is never opened. Save the values with numpy.save."
        )
    if suffix in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a workbook. Save the sheet as 'CSV UTF-8'.")
    if suffix == ".nc" or any(path.glob("step-*.nc")) or any(path.glob("failed-*.txt")):
        if run is not None:
            raise ValueError(f"{path}: {NO_NAMED_RUN}.")
        return _read_noise(path, column), []
    if suffix in (".npy", ".npz"):
        arrays = read_arrays(path)
        with _errors_name(path):
            return _from_arrays(arrays, column, decimal, run)
    with _errors_name(path), text.rereadable(path) as file:
        table = _read_folder(path) if path.is_dir() else _read_file(file, column, decimal)
        return read_log(table, column, decimal, run)


@contextmanager
def _errors_name(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', or as .npy.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be unpacked: {error}.") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise ValueError(f"{path}: {str(error).rstrip('.')}.") from None


def _read_noise(path: Path, column: str | None) -> Any:
    from sgnstats.store.netcdf import load

    noise = load(path)
    if column in (None, "norm"):
        return noise
    return noise[choice("variable", column, map(str, noise.data_vars))].values


def _from_arrays(
    arrays: dict[str, np.ndarray], column: str | None, decimal: str | None, run: str | None
) -> tuple[Any, list[str]]:
    if table := table_of_arrays(arrays):
        return read_log(table, column, decimal, run)
    if len(arrays) == 1 and column not in arrays:
        (array,) = arrays.values()
        if table := table_of_array(array):
            return read_log(table, column, decimal, run)
    name = list(arrays)[by_name(list(arrays), column, "array")]
    if table := table_of_array(arrays[name]):
        return read_log(table, None, decimal, run)
    if run is not None:
        raise ValueError(NO_NAMED_RUN)
    return arrays[name], [f"The values are those of array {name!r}."] if len(arrays) > 1 else []


def _read_folder(folder: Path) -> Table:
    if (folder / _TRAINER_STATE).is_file():
        return _read_text(folder / _TRAINER_STATE, None, None)
    if files := [file for file in folder.rglob("*") if is_event_file(file)]:
        return read_events(files, folder)
    raise ValueError(
        f"the folder has no recorder's step-*.nc files, no {_TRAINER_STATE} and no event files"
    )


def _read_file(path: Path, column: str | None, decimal: str | None) -> Table:
    if is_event_file(path):
        return read_events([path], path.parent)
    if path.suffix.lower() in (".parquet", ".pq"):
        return read_parquet(path)
    return _read_text(path, column, decimal)


def _read_text(path: Path, column: str | None, decimal: str | None) -> Table:
    text.check_size(path)
    head = [line for _, line in islice(text.lines(path), _LOOKED_AT)]
    if not head:
        raise ValueError("it is empty")
    tail = text.last_lines(path, _LOOKED_AT)
    if is_json(path, head, tail):
        return read_json(path, head)
    counts_cells = column is not None and column.isdecimal()
    if not counts_cells and is_printed(path, head, tail):
        return read_printed(path)
    return read_table(path, head, tail, decimal)
