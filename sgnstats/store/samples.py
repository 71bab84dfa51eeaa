"""Any file of noise or of values, by its suffix."""

from pathlib import Path
from typing import Any

from sgnstats._checks import choice
from sgnstats.store.arrays import read_arrays
from sgnstats.store.tables import read_column

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib")


def read_sample(
    path: Path, column: str | None = None, decimal: str | None = None
) -> tuple[Any, list[str]]:
    """A noise dataset or an array, and notes on how it was read."""
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise ValueError(
            f"{path} is a pickle, which is never opened. Save the values with numpy.save."
        )
    if suffix in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a workbook. Save the sheet as 'CSV UTF-8'.")
    if suffix == ".nc" or path.is_dir():
        from sgnstats.store.netcdf import load

        noise = load(path)
        if column in (None, "norm"):
            return noise, []
        return noise[choice("variable", column, map(str, noise.data_vars))].values, []
    if suffix not in (".npy", ".npz"):
        return read_column(path, column, decimal)
    arrays = read_arrays(path)
    if column is None and len(arrays) > 1:
        raise ValueError(f"{path}: choose an array with --column: {', '.join(map(repr, arrays))}.")
    return arrays[next(iter(arrays)) if column is None else choice("array", column, arrays)], []
