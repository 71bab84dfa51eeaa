"""Laws of the noise U of a walk. Each is a function ``(states, generator) -> noise``."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sgnstats._checks import positive
from sgnstats.stats.labelled import is_dataset
from sgnstats.stats.samples import as_array
from sgnstats.stats.stable import stable_law

Noise = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def bounded(half_width: float = 1.0) -> Noise:
    """Uniform between -``half_width`` and ``half_width``."""
    positive("half_width", half_width, or_zero=True)
    return lambda x, rng: rng.uniform(-half_width, half_width, x.shape)


def gaussian(scale: float = 1.0) -> Noise:
    """Normal, with standard deviation ``scale``."""
    positive("scale", scale, or_zero=True)
    return lambda x, rng: rng.normal(0, scale, x.shape)


def stable(alpha: float, scale: float = 1.0) -> Noise:
    """Symmetric α-stable in each coordinate, with characteristic function exp(-|scale t|^α)."""
    positive("scale", scale, or_zero=True)
    if not 0 < alpha <= 2:
        raise ValueError(f"alpha must lie above 0 and at most at 2, got {alpha}.")
    return lambda x, rng: scale * stable_law.sample(alpha, 0, x.shape, rng)


def resampled(noise: Any) -> Noise:
    """Draws of measured noise, centred: one step of a noise dataset, or (draw, coordinate).

    A walk in d dimensions takes the first d projections (or coordinates) of one draw, so that
    their dependence is kept.
    """
    if is_dataset(noise):
        if "projection" not in noise and "coordinate" not in noise:
            raise ValueError("Resampling needs signed noise. Capture with n_projections=.")
        noise = noise["projection" if "projection" in noise else "coordinate"]
    table = as_array(noise, "noise")
    if table.ndim not in (1, 2) or len(table) < 2:
        raise ValueError(
            f"Expected one step's noise, as in noise.isel(step=-1); got shape {table.shape}."
        )
    table = (table - table.mean(0)).reshape(len(table), -1)

    def draw(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if x.shape[1] > table.shape[1]:
            raise ValueError(
                f"The walk has {x.shape[1]} dimensions, but the noise only {table.shape[1]}."
            )
        return table[rng.integers(len(table), size=len(x)), : x.shape[1]]

    return draw


def matched(noise: Noise, median: float = 1.0) -> Noise:
    """``noise`` scaled so that the median of |U| in the first coordinate, at 0, is ``median``.

    Unlike the variance, the median exists for every law. It is taken from a million draws.
    """
    size = np.median(abs(noise(np.zeros((10**6, 1)), np.random.default_rng(0))))
    factor = positive("median", median) / positive("The median size of the noise", float(size))
    return lambda x, rng: factor * noise(x, rng)
