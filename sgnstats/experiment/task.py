"""One run of a sweep, as a worker does it. It reads and writes no shared file."""

import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from sgnstats._version import __version__
from sgnstats.stats.fits.fitting import FOR_RUNS
from sgnstats.workloads.settings import Settings

_COLUMNS = [
    *"verdict alpha alpha_low alpha_high n_tail gaussian_ratio n_half tail_sample best_fit".split(),
    *(f"{statistic}_{family}" for statistic in ("p", "qq") for family in FOR_RUNS),
]
_ONE_AT_A_TIME = threading.Lock()  # torch's generator and thread count belong to the process


@dataclass(frozen=True)
class Task:
    name: str
    settings: Settings  # as in the grid
    seed: int  # derived from them
    content: bytes | None  # of the user's data file
    version: str = __version__


@dataclass(frozen=True)
class Outcome:
    name: str
    noise: xr.Dataset | None
    rows: list[dict[str, Any]]  # one per measured step
    error: str = ""


@contextmanager
def single_threaded() -> Iterator[None]:
    """Sums then run in one order, however many cores the worker has."""
    import torch
    from threadpoolctl import threadpool_limits

    threads = torch.get_num_threads()
    with _ONE_AT_A_TIME, threadpool_limits(1):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def work(task: Task) -> Outcome:
    from sgnstats.workloads.trainer import noise_of

    noise = None
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # from importing PyG
    try:
        if task.version != __version__:
            raise ValueError(
                f"The worker has sgnstats {__version__}, and the driver {task.version}."
            )
        with (
            single_threaded(),
            tempfile.TemporaryDirectory() as scratch,
            redirect_stdout(sys.stderr),
        ):
            settings = named = task.settings.model_copy(update={"seed": task.seed})
            if task.content is not None:
                (path := Path(scratch) / Path(settings.data).name).write_bytes(task.content)
                settings = settings.model_copy(update={"data": str(path)})
            noise = noise_of(settings)
            used = Settings.model_validate_json(noise.attrs["config"])
            noise.attrs["config"] = used.model_copy(update={"data": named.data}).model_dump_json()
            return Outcome(task.name, noise, summary_rows(noise, task.seed))
    except Exception as error:  # whatever it is, the other runs go on
        return Outcome(task.name, noise, [], f"{type(error).__name__}: {error}")


def summary_rows(noise: xr.Dataset, seed: int) -> list[dict[str, Any]]:
    """A run's numbers, one row per measured step."""
    from sgnstats.analysis import analyze

    analysis = analyze(noise.drop_vars("layer_norm"), families=FOR_RUNS, rng=seed)
    rows = []
    for step, stage in analysis.stages.items():
        at = noise.sel(step=step)
        scalars = {
            str(name): value.item() for name, value in at.data_vars.items() if not value.ndim
        }
        row = stage.row()
        rows.append(
            {
                "step": step,
                **scalars,
                "median_norm": float(at["norm"].median()),
                **{column: row.get(column, np.nan) for column in _COLUMNS},  # NaN if dead
                "p_gaussian": row["gaussian_pvalue"],
            }
        )
    return rows
