"""Noise datasets as netCDF files."""

import os
from pathlib import Path

import xarray as xr

from sgnstats.store.atomic import atomic_path
from sgnstats.store.schema import stack_steps

FORMAT_VERSION = 1
_MARK = "sgnstats_format"


def save(noise: xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write a dataset, with its attributes, to a netCDF-4 file.

    A file already at ``path`` is replaced only once the new one is complete.
    """
    if not isinstance(noise, xr.Dataset):
        raise TypeError(f"save takes the dataset first, then the path; got {type(noise).__name__}.")
    marked = noise.drop_encoding().assign_attrs({_MARK: FORMAT_VERSION})
    # Checksums turn a damaged file into an error, not into other numbers.
    numeric = [
        name for name, v in marked.data_vars.items() if v.ndim and v.size and v.dtype.kind in "fiu"
    ]
    # HDF5 builds the file in memory: it does not survive a disk that fills under it.
    content = marked.to_netcdf(
        engine="h5netcdf", encoding={name: {"fletcher32": True} for name in numeric}
    )
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read a file written by :func:`save`, or a recorder's folder, into memory."""
    if Path(path).is_dir():
        if not (steps := load_steps(path)):
            raise ValueError(f"{path} is a folder without a recorder's step-*.nc files.")
        return stack_steps(steps)
    Path(path).open("rb").close()  # a missing file keeps its own error
    try:
        noise = xr.load_dataset(path, engine="h5netcdf", phony_dims="access")
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged or is not a netCDF-4 file ({error}).") from None
    version = noise.attrs.pop(_MARK, None)
    if version is None:
        raise ValueError(f"{path} was not written by sgnstats.save: it has no format version.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this sgnstats reads up to "
            f"{FORMAT_VERSION}. Upgrade sgnstats."
        )
    return noise


def step_path(folder: str | os.PathLike[str], step: int) -> Path:
    return Path(folder) / f"step-{step:09d}.nc"


def load_steps(folder: str | os.PathLike[str]) -> dict[int, xr.Dataset]:
    """The captures in a recorder's folder, by step."""
    paths = {int(p.stem[5:]): p for p in Path(folder).glob("step-*.nc") if p.stem[5:].isdigit()}
    return {step: load(paths[step]) for step in sorted(paths)}
