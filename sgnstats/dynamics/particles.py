"""Interacting diffusions dX_i = mean_j force(X_i - X_j) dt + σ dW_i, and their limit."""

from collections.abc import Callable

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import signal

from sgnstats._checks import Rng, as_seed, count, positive
from sgnstats.dynamics import fokker_planck
from sgnstats.dynamics.driver import Save, drive, paths, saved_steps, trajectory, walk
from sgnstats.dynamics.fields import evaluate
from sgnstats.stats.samples import as_array

Force = Callable[[np.ndarray], np.ndarray] | float
_PAIRS = 1 << 16  # at a time, so that they stay in the cache


def _mean_force(force: Force, x: np.ndarray) -> np.ndarray:
    if not callable(force):
        return force * (x.mean(1, keepdims=True) - x)
    out, n = np.empty_like(x), x.shape[1]
    n_paths, n_rows = max(1, _PAIRS // n**2), max(1, _PAIRS // n)
    for p in range(0, len(x), n_paths):
        for r in range(0, n, n_rows):
            gaps = x[p : p + n_paths, r : r + n_rows, None] - x[p : p + n_paths, None]
            out[p : p + n_paths, r : r + n_rows] = evaluate(force, gaps, "force").mean(2)
    return out


def interacting_diffusions(
    force: Force,
    start: ArrayLike,
    *,
    step_size: float,
    n_steps: int,
    noise_scale: float = 1.0,
    save: Save = None,
    rng: Rng = None,
) -> xr.Dataset:
    """Simulate systems of N particles by Euler's scheme.

    ``force`` is ∇b, as a function of an array of differences. A number k stands for b = -k x² / 2,
    which costs N and not N² a step. ``start`` is (particle,), (path, particle) or (path, particle,
    dimension); ``state`` is (time, path, particle), and dimension if given.
    """
    x, seed, dt = (
        np.atleast_2d(as_array(start, "start")),
        as_seed(rng),
        positive("step_size", step_size),
    )
    if x.ndim > 3:
        raise ValueError(f"start must be at most (path, particle, dimension), got shape {x.shape}.")
    spread, generator = (
        positive("noise_scale", noise_scale, or_zero=True) * np.sqrt(dt),
        np.random.default_rng(seed),
    )

    def move(x: np.ndarray) -> np.ndarray:
        return x + dt * _mean_force(force, x) + generator.normal(0, spread, x.shape)

    dims = ("particle", "dimension")[: x.ndim - 1]
    return paths(*walk(move, x, n_steps, save, None), dt, dims, noise_scale=noise_scale, seed=seed)


def mckean_vlasov(
    force: Force,
    start: ArrayLike,
    duration: float,
    *,
    noise_scale: float = 1.0,
    n_points: int = 1001,
    n_steps: int = 2000,
    save: Save = None,
) -> xr.Dataset:
    """The limit law of one particle on the line, from the nonlinear Fokker-Planck equation.

    ``start`` is a sample of the initial law. The grid widens until the law stays clear of its
    ends. Gives ``density`` (time, position), ``mean`` and ``variance``.
    """
    x, sigma = as_array(start, "start").ravel(), positive("noise_scale", noise_scale)
    dt = positive("duration", duration) / count("n_steps", n_steps)
    steps = saved_steps(n_steps, save, 8 * count("n_points", n_points, 11))
    for reach in sigma * min(np.sqrt(duration), 1) * 6 * 2.0 ** np.arange(12):
        grid = np.linspace(x.min() - reach, x.max() + reach, n_points)
        mass = _laws(force, x, grid, sigma, dt, steps)
        if mass[:, [0, 1, -2, -1]].max() < 1e-9:
            mean = mass @ grid
            variance = (mass * (grid - mean[:, None]) ** 2).sum(1)
            variables = {
                "density": (("time", "position"), mass / (grid[1] - grid[0])),
                "mean": ("time", mean),
                "variance": ("time", variance),
            }
            return trajectory(variables, steps, dt, noise_scale=sigma).assign_coords(position=grid)
    raise ValueError("The law escapes every grid: the force drives the particles apart too fast.")


def _laws(
    force: Force, x: np.ndarray, grid: np.ndarray, sigma: float, dt: float, steps: np.ndarray
) -> np.ndarray:
    h, m = grid[1] - grid[0], len(grid)
    mass = sum(
        fokker_planck.point_masses(part, grid).sum(0)
        for part in np.array_split(x, len(x) // 1000 + 1)
    )
    mass = np.atleast_2d(mass) / len(x)
    gaps = h * (np.arange(1 - m, m - 1) + 0.5)  # from a grid point to a midpoint
    kernel = evaluate(force, gaps, "force") if callable(force) else -force * gaps

    def advance(k: int) -> None:
        for _ in range(k):
            fokker_planck.advance(
                mass, np.zeros((1, 1)), signal.convolve(kernel, mass[0], "valid"), grid, sigma, dt
            )

    return drive(advance, lambda: mass[0], steps)
