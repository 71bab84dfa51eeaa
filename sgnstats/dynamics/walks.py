"""Reinforced random walks (Schoenebeck and Yu)."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgnstats._checks import Rng, as_seed, choice, count, positive
from sgnstats.dynamics import noise as laws
from sgnstats.dynamics.driver import Save, Stop, paths, walk
from sgnstats.dynamics.fields import Field, evaluate
from sgnstats.stats.samples import as_array


def reinforced_walk(
    field: Field,
    start: ArrayLike,
    n: float,
    *,
    n_steps: int,
    noise: Any = "gaussian",
    n_paths: int | None = None,
    stop: Stop | None = None,
    save: Save = None,
    rng: Rng = None,
) -> xr.Dataset:
    """Run X ← X + (F(X) + U) / n on many paths at once.

    Parameters
    ----------
    field
        F, from states (path, dimension) to an array of the same shape.
    start
        A number, a point, or one point per path. With one point there are ``n_paths`` paths
        (100 by default).
    noise
        ``"gaussian"`` or ``"bounded"``, of scale 1; a law from :mod:`sgnstats.dynamics.noise`; a
        function ``(states, generator) -> U``; or one step of a noise dataset, which is resampled.
    stop
        From states to one boolean per path. A path ends at the first state where it is true.
    save
        How many states to keep, or at which steps. Memory does not grow with ``n_steps``.

    Returns
    -------
    xarray.Dataset
        ``state`` (time, path, dimension), with time = step / n; and per path ``n_steps`` and
        ``stopped``, which is False where the step limit ended it.

    Examples
    --------
    >>> ended = reinforced_walk(lambda x: x, 0, 100, n_steps=5000, stop=lambda x: abs(x) > 1, rng=0)
    >>> bool(ended["stopped"].all())
    True
    """
    n, seed, x = positive("n", n), as_seed(rng), as_array(start, "start")
    if x.ndim < 2:
        x = np.tile(x.ravel(), (count("n_paths", 100 if n_paths is None else n_paths), 1))
    if x.ndim > 2 or n_paths not in (None, len(x)):
        raise ValueError(
            f"start must be a point or (path, dimension) with n_paths rows, got shape {x.shape}."
        )
    if isinstance(noise, str):
        noise = getattr(laws, choice("noise", noise, ["gaussian", "bounded"]))()
    draw, generator = (
        noise if callable(noise) else laws.resampled(noise),
        np.random.default_rng(seed),
    )

    def move(x: np.ndarray) -> np.ndarray:
        return x + (evaluate(field, x) + evaluate(lambda x: draw(x, generator), x, "noise")) / n

    return paths(*walk(move, x, n_steps, save, stop), 1 / n, n=n, seed=seed)
