"""Find the files of a public data set, or download them to the cache."""

import hashlib
import os
import pickle
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from sgnstats._folders import expanded, scratch_folder

_CORA_SHA256 = {
    "allx": "9419ba2f26f5c35243db64aba110e0f35a04851609e0dc5433450676ca6b8543",
    "ally": "2b998f5cc7fedc86e7f97ca2498f47a1ffc1462c29e2d578b23bf3f62b6e7d71",
    "graph": "58f13302f39dde8852dad6fe6d15b89b077b6d7f837626bce671ef80344b383d",
    "test.index": "297ce89af2b51a6a194181c7dbe1796c6a1cf9cd9349a88383b1b1e227867875",
    "tx": "b9afbaa4a400df991f6f02ef677e1e44da55ffc04801fd02f9e673987829226a",
    "ty": "41f5ac76596a1699cc33f53084a2419e92961c42bb75f36fc38e616d348532ad",
    "x": "23cfa55d91c6f624233f5eb7b6e3f141f1bd2b2ae39608a63cf5d084bb27baab",
    "y": "94465c14eb53e04ca262198dcbb2521ee8af60fb3f3d546cd6ca24a511b0e7d1",
}
PLANETOID_PARTS = tuple(_CORA_SHA256)
# All that a Planetoid file may name. None of these runs code of the file's choosing.
_PLANETOID_CLASSES = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("scipy.sparse.csr", "csr_matrix"),
    ("scipy.sparse._csr", "csr_matrix"),
    ("collections", "defaultdict"),
    ("__builtin__", "list"),
    ("builtins", "list"),
}


def _cache_folder() -> Path:
    """Where downloads go: the folder named, else the user's cache, else one for this process."""
    if named := os.environ.get("SGNSTATS_CACHE"):
        return expanded(named)
    if usual := _user_cache():
        with suppress(OSError):
            usual.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=usual).close()
            return usual
    return scratch_folder()


def _user_cache() -> Path | None:
    """Without a home, platformdirs raises or, in older releases, leaves the ``~`` in the path."""
    try:
        folder = user_cache_path("sgnstats")
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None


def roots() -> list[Path]:
    """Where data is looked for, in order. A cache that is read-only may still hold some."""
    own = os.environ.get("SGNSTATS_DATA")
    folders = [expanded(own)] if own else []
    usual = None if os.environ.get("SGNSTATS_CACHE") else _user_cache()
    if usual and os.access(usual, os.X_OK):
        folders.append(usual)
    return list(dict.fromkeys([*folders, _cache_folder()]))


def locate(folder: str, files: Sequence[str], download: Callable[[Path], Any] | None) -> Path:
    """The first root that has ``files`` in ``folder``. ``download(root)`` fills an empty root."""
    for root in roots():
        if all((root / folder / name).exists() for name in files):
            return root
    cache = _cache_folder()
    try:
        if download is None:
            raise OSError("it has no public address")
        (cache / folder).mkdir(parents=True, exist_ok=True)
        # No half file is ever found. Windows cannot delete one that a downloader has left open.
        with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as scratch:
            download(Path(scratch))
            # What marks the set as present comes last.
            for path in sorted((Path(scratch) / folder).iterdir(), key=lambda p: p.name in files):
                path.replace(cache / folder / path.name)
    except Exception as error:  # each downloader has errors of its own
        lasting = [root for root in roots() if root != scratch_folder()]
        places = " or ".join(str(root / folder) for root in lasting or [Path("$SGNSTATS_DATA")])
        raise FileNotFoundError(
            f"The data set is not on this machine and could not be downloaded "
            f"({' '.join(str(error).split())}). Put {', '.join(files)} into {places}. "
            "The variable SGNSTATS_DATA names the folder that is looked in first."
        ) from None
    return cache


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _PLANETOID_CLASSES:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def verify_planetoid(folder: Path, name: str) -> None:
    """These files are pickles. Cora's must match its checksums; others may hold only arrays."""
    for part, checksum in _CORA_SHA256.items():
        path = folder / f"ind.{name}.{part}"
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they name modules that have since moved
            try:
                if name == "cora":
                    if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                        raise pickle.UnpicklingError("its SHA-256 checksum differs")
                elif part != "test.index":
                    _ArraysOnly(file, encoding="latin1").load()
            except (pickle.UnpicklingError, EOFError) as error:
                raise ValueError(
                    f"{path} is not the published file ({error}), so it was not used. "
                    "Delete it, and it will be downloaded again."
                ) from None
