"""Folders for a process that may have no home, as in a container or on a cluster's node."""

import atexit
import getpass
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path


def has_home() -> bool:
    """Without HOME and an entry in the password database, ``~`` is left as it is."""
    home = os.path.expanduser("~")
    return os.path.isabs(home) and os.path.isdir(home)


def expanded(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError(f"The home folder in {path} is not known. Give the full path.") from None


@cache
def scratch_folder() -> Path:
    """A private folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="sgnstats-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def lend_folders_to_libraries() -> None:
    """For a program, before it imports them.

    Without a home matplotlib warns or, in older releases, raises. Older releases of torch raise
    if the user has no name.
    """
    if not (has_home() or os.environ.get("MPLCONFIGDIR") or os.environ.get("XDG_CONFIG_HOME")):
        os.environ["MPLCONFIGDIR"] = str(scratch_folder() / "matplotlib")
    try:
        getpass.getuser()
    except (KeyError, ImportError, OSError):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(scratch_folder() / "torch"))
