"""Tell the user's code from libraries, and find the variables that it names."""

import dis
import re
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

_PACKAGE = str(Path(__file__).parents[2])
_LIBRARY_PREFIXES = (sysconfig.get_path("stdlib"), _PACKAGE, "<frozen")
# Their objects talk to threads, servers or the screen, or keep caches that compiled code relies
# on. Winding back their attributes would undo nothing and could break them.
_CLOSED_PACKAGES = frozenset(
    (
        "IPython _pytest aim clearml comet_ml dask distributed fsspec h5py ipykernel matplotlib "
        "mlflow neptune numba pandas pyarrow pytest ray rich tensorboard tensorboardX tqdm triton "
        "wandb xarray"
    ).split()
)
_CLOSED_MODULES = (
    "torch._",
    "torch.cuda",
    "torch.distributed",
    "torch.profiler",
    "torch.utils.tensorboard",
)
# Of the standard library, only what holds users' values is opened.
_OPEN_STANDARD_MODULES = frozenset("__main__ abc argparse builtins collections types".split())


@lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    if "site-packages" in path or "dist-packages" in path or path.startswith(_LIBRARY_PREFIXES):
        return False
    # On a cluster, libraries often lie in a folder of their own, as `pip --target` leaves them.
    inner = Path(path)
    for folder in inner.parents if inner.is_absolute() else ():
        if inner.name in _installed_in(folder):
            return False
        inner = folder
    return True


@lru_cache(maxsize=256)
def _installed_in(folder: Path) -> set[str]:
    """The files and packages that pip has put directly into a folder of the import path."""
    if str(folder) not in sys.path:
        return set()
    records = (record.read_text(encoding="utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return {re.split("[/,]", line, maxsplit=1)[0] for text in records for line in text.splitlines()}


@lru_cache(maxsize=4096)
def is_users_module(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None)
    if path is None:  # a notebook or a prompt, unless it is built into Python or into torch
        package = name.partition(".")[0]
        return name == "__main__" or package not in (*sys.stdlib_module_names, "torch")
    return is_users_file(path)


@lru_cache(maxsize=4096)
def is_closed(module: str) -> bool:
    """Whether objects of this module's classes are left as they are."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names and not is_users_module(module):
        return package not in _OPEN_STANDARD_MODULES
    return package in _CLOSED_PACKAGES or module.startswith(_CLOSED_MODULES)


@lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The global variables that a function, or one inside it, reads or writes."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += global_names(constant)
    return tuple(dict.fromkeys(names))


def attributes_of(value: Any) -> dict[str, Any] | None:
    """An object's own attributes, without running its ``__getattr__``."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes if isinstance(attributes, dict) else None
