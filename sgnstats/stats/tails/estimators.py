"""Estimators of the extreme-value index ξ from the largest values.

Each takes ``top``, the k values above a threshold in descending order, and the threshold.
Those in ``BINNED`` also take ``counts``, the number of values that each entry stands for.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from sgnstats.stats.samples import UnusableSample


@dataclass(frozen=True)
class Estimate:
    xi: float
    interval: Callable[[float], tuple[float, float]]  # of a number of standard errors
    scale: float | None = None
    at_bound: bool = False


def _wald(xi: float, variance: float) -> Estimate:
    return Estimate(xi, lambda z: (xi - z * np.sqrt(variance), xi + z * np.sqrt(variance)))


def hill_interval(
    xi: np.ndarray | float, k: np.ndarray | int, z: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Exact for a Pareto tail, where k times the estimate over ξ has a gamma law."""
    outside = special.ndtr(-z)
    return xi * k / special.gammainccinv(k, outside), xi * k / special.gammaincinv(k, outside)


def hill(top: np.ndarray, threshold: float) -> Estimate:
    """Hill (1975): the mean log-excess. It assumes ξ > 0."""
    xi = float(np.log(top / threshold).mean())
    return Estimate(xi, lambda z: tuple(map(float, hill_interval(xi, len(top), z))))  # type: ignore[arg-type,return-value]


def moments(top: np.ndarray, threshold: float, counts: np.ndarray | None = None) -> Estimate:
    """Dekkers, Einmahl and de Haan (1989): M1 + 1 - M2 / (2 (M2 - M1²)).

    Mj is the mean j-th power of the log-excesses.
    """
    k = len(top) if counts is None else counts.sum()
    excess = np.log(top / threshold)
    first = np.average(excess, weights=counts)
    spread = np.average((excess - first) ** 2, weights=counts)
    xi = float(first + 1 - (spread + first**2) / (2 * spread))
    if xi >= 0:
        return _wald(xi, (1 + xi**2) / k)
    variance = (1 - xi) ** 2 * (1 - 2 * xi) * (1 - xi + 6 * xi**2) / ((1 - 3 * xi) * (1 - 4 * xi))
    return _wald(xi, variance / k)


def kernel(top: np.ndarray, threshold: float, counts: np.ndarray | None = None) -> Estimate:
    """Groeneboom, Lopuhaä and de Wolf (2003), with the biweight kernel K and exponent 0.6.

    With log-spacings s at relative ranks u, it is
    Σ u K(u) s - 1 + Σ (u^1.6 K(u))' s / Σ u^0.6 K(u) s.
    """
    counts = np.ones(len(top)) if counts is None else counts
    spacings = -np.diff(np.log(np.append(top, threshold)))
    u = counts.cumsum() / (counts.sum() + 1)
    weight = 15 / 8 * (1 - u**2) ** 2
    slope = -15 / 2 * u * (1 - u**2)
    positive = u * weight
    below = u**0.6 * weight
    above = u**0.6 * (1.6 * weight + u * slope)
    ratio = above @ spacings / (below @ spacings)
    # Spacings are nearly independent exponentials: a sum of c has a variance of its mean square
    # over c + 1.
    gradient = positive + (above - ratio * below) / (below @ spacings)
    variance = np.sum((gradient * spacings) ** 2 / (counts + 1))
    return _wald(float(positive @ spacings - 1 + ratio), float(variance))


def pickands(top: np.ndarray, threshold: float) -> Estimate:
    """Pickands (1975), from the values of rank m, 2m and 4m, with 4m the size of the tail."""
    m = len(top) // 4
    high, middle, low = top[[m - 1, 2 * m - 1, 4 * m - 1]]
    if not high > middle > low:
        raise UnusableSample(
            "There is no usable tail for Pickands' estimator: its quantiles are tied."
        )
    xi = float(np.log2((high - middle) / (middle - low)))
    log2 = np.log(2)
    return _wald(xi, (2 ** (2 * xi + 1) + 1) / (2 * log2**2 * special.exprel(xi * log2)) ** 2 / m)


def gpd(top: np.ndarray, threshold: float) -> Estimate:
    """Maximum likelihood for the generalised Pareto law of the excesses, with ξ ≥ -1."""
    return _binned_gpd(top, threshold, np.ones(len(top)))


def _binned_gpd(top: np.ndarray, threshold: float, counts: np.ndarray) -> Estimate:
    """Maximise the profile likelihood (Grimshaw 1993).

    Given θ = ξ / scale, the best ξ is the mean of log(1 + θ y), so the search has one variable:
    t = log(1 + θ max y).
    """
    largest = top[0] - threshold
    excess = (top - threshold) / largest
    shares = counts / counts.sum()

    def profile(t: float) -> tuple[float, float]:
        theta = np.expm1(t)
        xi = max(float(np.log1p(theta * excess) @ shares), -1)
        return xi, xi / theta if theta else float(excess @ shares)

    def cost(t: float) -> float:
        xi, scale = profile(t)
        return np.log(scale) + xi

    grid = np.sinh(
        np.linspace(np.arcsinh(-25), np.arcsinh(min(20 - 2 * np.log(excess[-1]), 700)), 32)
    )
    costs = np.array([cost(t) for t in grid])
    # The likelihood always rises towards ξ = -1. An interior maximum is the usual estimate.
    interior = np.flatnonzero((costs[1:-1] < costs[:-2]) & (costs[1:-1] <= costs[2:])) + 1
    best = grid[costs.argmin()]
    if len(interior):
        i = interior[costs[interior].argmin()]
        best = optimize.minimize_scalar(
            cost, bounds=grid[[i - 1, i + 1]], options={"xatol": 1e-9}
        ).x
    xi, scale = profile(best)
    # The variance is (1 + ξ)² / k for ξ > -1/2, which log(1 + ξ) makes constant.
    spread = max(1 + xi, 0.5)
    root = np.sqrt(counts.sum())
    return Estimate(
        xi,
        lambda z: (xi + spread * np.expm1(-z / root), xi + spread * np.expm1(z / root)),
        scale * largest,
        at_bound=not len(interior),
    )


ESTIMATORS = {"hill": hill, "moments": moments, "kernel": kernel, "pickands": pickands, "gpd": gpd}
BINNED: dict[str, Callable[[np.ndarray, float, np.ndarray], Estimate]] = {
    "moments": moments,
    "kernel": kernel,
    "gpd": _binned_gpd,
}
