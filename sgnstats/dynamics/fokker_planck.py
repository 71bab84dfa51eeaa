"""The law of a diffusion on a grid, reflected at both ends."""

import numpy as np

from sgnstats._compiled import compiled


@compiled(inline="always")
def _rate_up(drift: float, diffusion: float, h: float) -> float:  # pragma: no cover
    """Scharfetter and Gummel's rate: it keeps both the drift and the stationary law exact."""
    z = drift * h / diffusion
    return diffusion / h**2 * (1 + z / 2 if abs(z) < 1e-6 else -z / np.expm1(min(-z, 700)))


@compiled()
def advance(
    mass: np.ndarray,
    shifts: np.ndarray,
    profile: np.ndarray,
    grid: np.ndarray,
    noise_scale: float,
    dt: float,
) -> np.ndarray:  # pragma: no cover
    """Take implicit steps in place, and return the mean after each as (step, law).

    ``mass`` is (law, grid point). The drift of a law between two neighbouring points is
    ``shifts[step, law]`` plus ``profile`` there.
    """
    m, h, diffusion = len(grid), grid[1] - grid[0], noise_scale**2 / 2
    means, up, down, ratio = np.empty(shifts.shape), np.zeros(m + 1), np.zeros(m + 1), np.zeros(m)
    flat = not profile.any()
    for law in range(len(mass)):
        p = mass[law]
        for step in range(len(shifts)):
            rate = 0.0
            for i in range(m - 1):
                drift = shifts[step, law] + profile[i]
                if i == 0 or not flat:
                    rate = _rate_up(drift, diffusion, h)
                up[i], down[i + 1] = dt * rate, dt * max(rate - drift / h, 0)
            up[0] *= 2  # the end points own half a cell
            down[m - 1] *= 2
            for i in range(m):  # Thomas's elimination; up[-1] is 0
                pivot = 1 / (1 + up[i] + down[i] - up[i - 1] * ratio[i - 1])
                ratio[i], p[i] = down[i + 1] * pivot, (p[i] + up[i - 1] * p[i - 1]) * pivot
            mean = p[m - 1] * grid[m - 1]
            for i in range(m - 2, -1, -1):
                p[i] += ratio[i] * p[i + 1]
                mean += p[i] * grid[i]
            means[step, law] = mean
    return means


def point_masses(x: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """A law for each of ``x``, on its two neighbouring grid points, with that mean."""
    return np.maximum(1 - abs(x[:, None] - grid) / (grid[1] - grid[0]), 0)
