"""Random matrices whose dependence is known, and their true effect by quadrature."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy import special

Rng = np.random.Generator
# An entry's mean and spread, from standard normal variables u of its row and v of its column.
Kernel = Callable[[np.ndarray, np.ndarray, float], tuple[np.ndarray, np.ndarray | float]]

KERNELS: dict[str, Kernel] = {
    "rows and columns": lambda u, v, share: ((u + v) * (share / 2) ** 0.5, (1 - share) ** 0.5),
    "rows": lambda u, v, share: ((u + 0 * v) * share**0.5, (1 - share) ** 0.5),
    "rank one": lambda u, v, share: (u * v * share**0.5, (1 - share) ** 0.5),
    "two blocks": lambda u, v, share: (np.sign(u * v) * share**0.5, (1 - share) ** 0.5),
    "scale": lambda u, v, share: (0 * u * v, np.exp((u + v) * (share / 2) ** 0.5)),
}


def mirror(w: np.ndarray) -> np.ndarray:
    return np.triu(w) + np.triu(w, 1).mT


def planted(
    kind: str, share: float, shape: tuple[int, ...], g: Rng, symmetric: bool = False
) -> np.ndarray:
    """``share`` is the signal's of the variance; for "scale", the variance of the log spread."""
    u = g.normal(size=(*shape[:-1], 1))
    v = u.mT if symmetric else g.normal(size=(*shape[:-2], 1, shape[-1]))
    mean, spread = KERNELS[kind](u, v, share)
    w = mean + spread * g.normal(size=shape)
    return mirror(w) if symmetric else w


@cache
def true_effect(kind: str, share: float) -> float:
    """The root of Σ σ⁴ over the singular values of each Legendre polynomial's conditional mean."""
    nodes, weights = special.roots_hermitenorm(48)
    weights = weights / weights.sum()
    mean, spread = np.broadcast_arrays(*KERNELS[kind](nodes[:, None], nodes, share))
    pairs = np.outer(weights, weights)
    grid = np.sinh(np.linspace(-6, 6, 2001)) / 4
    cdf = [(special.ndtr((x - mean) / spread) * pairs).sum() for x in grid]
    ranks = np.interp(mean[..., None] + spread[..., None] * nodes, grid, cdf)
    theta = 0.0
    for degree in (1, 2, 3):
        psi = (2 * degree + 1) ** 0.5 * special.eval_legendre(degree, 2 * ranks - 1)
        theta += (np.linalg.svd(psi @ weights * pairs**0.5, compute_uv=False) ** 4).sum()
    return float(theta**0.5)


@cache
def share_for(kind: str, effect: float) -> float:
    """The share at which the true effect is this."""
    from scipy.optimize import brentq

    return brentq(lambda share: true_effect(kind, share) - effect, 1e-6, 0.9, rtol=1e-4)
