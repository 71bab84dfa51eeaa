"""Seeded repetitions of a trial, on every core."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from joblib import Parallel, delayed


def repeat(name: str, trial: Callable[[np.random.Generator], Any], times: int) -> np.ndarray:
    """Each repetition is seeded by the name and its number, so any part can be rerun alone."""

    def run(numbers: np.ndarray) -> list[Any]:
        return [trial(np.random.default_rng([zlib.crc32(name.encode()), i])) for i in numbers]

    parts = Parallel(n_jobs=-1)(delayed(run)(part) for part in np.array_split(np.arange(times), 8))
    return np.array([value for part in parts for value in part])


def percent(hits: np.ndarray) -> str:
    return f"{100 * np.mean(hits):.1f}%"
