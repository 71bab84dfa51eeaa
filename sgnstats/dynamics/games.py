"""Replicator dynamics in a finite population."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sgnstats._checks import Rng, as_seed, count
from sgnstats.dynamics.driver import Save, Stop, paths, walk
from sgnstats.dynamics.fields import Field
from sgnstats.stats.samples import as_array


def _normalised(payoff: ArrayLike) -> np.ndarray:
    matrix = as_array(payoff, "payoff")
    if matrix.ndim != 2 or not matrix.shape[0] == matrix.shape[1] > 1:
        raise ValueError(
            f"payoff must be a square matrix of at least 2 strategies, got shape {matrix.shape}."
        )
    return matrix / (np.ptp(matrix) or 1)


def replicator_field(payoff: ArrayLike) -> Field:
    """x_i' = x_i ((A x)_i - x·A x), with A the payoffs divided by their range."""
    matrix = _normalised(payoff)

    def field(x: np.ndarray) -> np.ndarray:
        fitness = x @ matrix.T
        return x * (fitness - (x * fitness).sum(-1, keepdims=True))

    return field


def replicator(
    payoff: ArrayLike,
    start: ArrayLike,
    n: int,
    *,
    n_steps: int,
    n_paths: int = 100,
    stop: Stop | None = None,
    save: Save = None,
    rng: Rng = None,
) -> xr.Dataset:
    """Imitation among n players, whose mean field is :func:`replicator_field`.

    At each step a player looks at another, both drawn uniformly, and takes that one's strategy
    with probability (1 + the other's advantage) / 2, with payoffs divided by their range.
    ``start`` holds the strategies' shares. By default a path stops when one strategy is left. The
    result is that of :func:`reinforced_walk`.
    """
    matrix, shares, seed, n = (
        _normalised(payoff),
        as_array(start, "start"),
        as_seed(rng),
        count("n", n, 2),
    )
    if shares.shape != (len(matrix),) or shares.min() < 0 or abs(shares.sum() - 1) > 1e-6:
        raise ValueError(f"start must hold {len(matrix)} shares that add up to 1.")
    counts, generator = (
        np.diff(np.round(n * shares.cumsum() / shares.sum()), prepend=0),
        np.random.default_rng(seed),
    )

    def move(x: np.ndarray) -> np.ndarray:
        rows, fitness, draws = np.arange(len(x)), x @ matrix.T / n, generator.random((3, len(x)))
        player, other = (x.cumsum(1) <= n * draws[:2, :, None]).sum(2)
        switches = 2 * draws[2] < 1 + fitness[rows, other] - fitness[rows, player]
        x[rows, player] -= switches
        x[rows, other] += switches
        return x

    def ends(x: np.ndarray) -> np.ndarray:
        return x.max(1) == n if stop is None else stop(x / n)

    states, *rest = walk(move, np.tile(counts, (count("n_paths", n_paths), 1)), n_steps, save, ends)
    return paths(states / n, rest[0], rest[1], rest[2], 1 / n, n=n, seed=seed)
