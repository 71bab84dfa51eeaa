"""One noise dataset as one netCDF file."""

import hashlib
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import xarray as xr

from sgnstats.store.atomic import atomic_path

FORMAT_VERSION = 1
_MARK = "sgnstats_format"
# HDF5 ignores what follows its own end, so a file closes with this and the SHA-256 of all before.
_SEAL = b"sgnstats-sha256:"
_SEAL_LENGTH = len(_SEAL) + hashlib.sha256().digest_size


class NewerFormat(ValueError):
    """A later release wrote the file. It is not damaged, so it is neither skipped nor replaced."""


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
    with _without_dask_client():
        content = marked.to_netcdf(
            engine="h5netcdf", encoding={name: {"fletcher32": True} for name in numeric}
        )
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"".join([content, _seal(content)]))


def load_file(path: str | os.PathLike[str]) -> xr.Dataset:
    _require_unbroken_seal(Path(path))
    try:
        noise = xr.load_dataset(path, engine="h5netcdf", phony_dims="access")
    except MemoryError:
        raise
    except Exception as error:  # which one depends on where the damage lies
        raise ValueError(f"{path} is damaged or is not a netCDF-4 file ({error}).") from None
    version = noise.attrs.pop(_MARK, None)
    if version is None:
        raise ValueError(f"{path} was not written by sgnstats.save: it has no format version.")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this sgnstats reads up to "
            f"{FORMAT_VERSION}. Upgrade sgnstats."
        )
    return noise


def is_whole(path: Path) -> bool:
    """Whether the file is there, and passes its checksums."""
    try:
        load_file(path)
    except NewerFormat:
        raise
    except (FileNotFoundError, ValueError):
        return False
    return True


def _without_dask_client() -> AbstractContextManager[Any]:
    """While one is open, xarray asks its scheduler to lock the file, which fails for one in memory."""
    if "distributed" not in sys.modules:
        return nullcontext()
    return sys.modules["dask"].config.set(scheduler="synchronous")


def _seal(content: bytes | memoryview) -> bytes:
    return _SEAL + hashlib.sha256(content).digest()


def _require_unbroken_seal(path: Path) -> None:
    """HDF5 has no checksum on scalars and names, and some damage sends it into an endless loop.

    A file of release 0.1.0, or one that another tool has rewritten, has no seal.
    """
    content = memoryview(path.read_bytes())
    seal = bytes(content[-_SEAL_LENGTH:])
    if seal.startswith(_SEAL) and seal != _seal(content[:-_SEAL_LENGTH]):
        raise ValueError(f"{path} is damaged: its checksum does not match.")
