"""The decorator of every numba kernel."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba

from sgnstats._folders import has_home


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """``numba.njit``, which keeps the machine code on disk if it has a folder to write to."""

    def decorate(function: Callable[..., Any]) -> Any:
        # Without a home, numba would make a folder named "~" in the working directory.
        if has_home() or os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME"):
            with suppress(RuntimeError):  # none of its folders can be written to
                return numba.njit(cache=True, **options)(function)
        return numba.njit(**options)(function)

    return decorate
