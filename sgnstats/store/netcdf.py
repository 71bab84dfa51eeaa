"""Noise datasets as netCDF files."""

import os
from pathlib import Path

import xarray as xr

from sgnstats.store.atomic import atomic_path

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
    """Read a file written by :func:`save` into memory. Nothing is unpickled."""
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
