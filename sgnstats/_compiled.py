"""The decorator of every numba kernel, and the threads that share one."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from joblib import cpu_count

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


def in_threads(kernel: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """``kernel(rows)`` for a ``nogil`` kernel, with the rows shared out between the cores.

    Numba's own threads would ignore OMP_NUM_THREADS, and set torch's number of threads to theirs.
    """
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    n_threads = max(min(int(allowed) if allowed.isdigit() else cpu_count(), len(rows)), 1)
    with ThreadPoolExecutor(n_threads) as pool:
        return np.concatenate(list(pool.map(kernel, np.array_split(rows, n_threads))))
