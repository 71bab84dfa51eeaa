"""The law of the norm of a Gaussian vector: its square is Σ λ_i χ²(ν_i)."""

from typing import Any

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

from sgnstats.stats.fits.family import Family, Parameters, Tails

_NODES = np.arange(0.125, 14, 0.25)  # along the contour, in units of its width
_EXACT, _GROUPS = 24, 24  # the largest eigenvalues stand alone; the rest are grouped


def _grouped(weights: np.ndarray, degrees: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace runs of small eigenvalues by one chi-square each, of the same mean and variance."""
    if len(weights) <= _EXACT + _GROUPS:
        return weights, degrees
    starts = np.unique(
        [*range(_EXACT), *np.geomspace(_EXACT, len(weights) - 1, _GROUPS).astype(int)]
    )
    first, second = (np.add.reduceat(degrees * weights**power, starts) for power in (1, 2))
    return second / first, first**2 / second


def _log_tails(weights: np.ndarray, degrees: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points x, and the logit of P(Q ≤ x) at them, for a largest weight of 1.

    Inverts the Laplace transform along a parabola through the saddle point, on which the
    integrand neither oscillates nor cancels. So both tails keep their relative accuracy.
    """
    spread = np.sqrt(2 * degrees @ weights**2)
    right = -np.expm1(-np.sinh(np.linspace(0.1, 3.4, 60)) * min(1, 2 / spread) / 2) / 2
    left = -np.sinh(np.geomspace(0.1, 3 + 25 / np.sqrt(degrees @ weights), 60)) / spread
    # Near the mean the saddle is too close to the pole at 0; the contour then passes beside it.
    saddle = np.concatenate([left[::-1], [0], right])[:, None]
    x = (degrees * weights / (1 - 2 * saddle * weights)).sum(1, keepdims=True)
    least = min(0.7 / spread, 0.25)
    crossing = np.where(saddle > 0, 1, -1) * np.maximum(abs(saddle), least)
    tilted = weights / (1 - 2 * crossing * weights)
    second, third = ((degrees * tilted**k).sum(1, keepdims=True) * f for k, f in ((2, 2), (3, 8)))
    width = np.minimum(np.minimum(second**-0.5, abs(crossing)), 0.5 - crossing)
    # Bending lets exp(-s x) damp the far part. Too much would run into the small eigenvalues'
    # branch points, where the transform is large.
    bend = np.clip(third / (6 * second) * width**2, 0.1 / x, 0.2 / x)
    s = crossing + 1j * width * _NODES + bend * _NODES**2
    exponent = -np.log(1 - 2 * s[..., None] * weights) @ degrees / 2 - s * x
    peak = exponent[:, :1].real
    integral = (
        (np.exp(exponent - peak) * (1j * width + 2 * bend * _NODES) / s).imag.sum(1) * 0.25 / np.pi
    )
    log_side = np.log(abs(integral)) + peak[:, 0]  # the survival if crossing > 0, else the cdf
    return x[:, 0], np.sign(crossing[:, 0]) * (np.log(-np.expm1(log_side)) - log_side)


class _Uniform(Family):
    """Any fully specified law, seen through its own distribution function."""

    n_parameters = 0

    def fit(self, x: np.ndarray) -> Parameters:
        return ()

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        return np.log(x), np.log(1 - x)

    def sample(self, p: Parameters, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        return rng.random(shape).clip(1e-300)

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        return self, {}


class GaussianNorm(_Uniform):
    """The law of |Z| for a centred Gaussian Z, with ``cdf``, ``sf`` and ``ppf``."""

    def __init__(self, variances: np.ndarray, degrees: np.ndarray | None = None) -> None:
        order = np.argsort(variances)[::-1][: np.count_nonzero(variances > 1e-12 * variances.max())]
        self.unit = float(np.sqrt(variances.max()))
        counts = np.ones(len(order)) if degrees is None else degrees[order]
        x, logit = _log_tails(*_grouped(variances[order] / variances.max(), counts))
        # On the normal scale, against the log of the norm, the curve is smooth and nearly straight.
        scores = -np.sign(logit) * special.ndtri_exp(special.log_expit(-abs(logit)))
        logs = np.log(x) / 2
        self._score, self._log = CubicSpline(logs, scores), CubicSpline(scores, logs)

    def _scores(self, x: Any) -> np.ndarray:
        logs = np.log(np.maximum(np.asarray(x, dtype=float) / self.unit, 1e-300))
        return _straight_beyond(self._score, logs)

    def cdf(self, x: Any) -> np.ndarray:
        return special.ndtr(self._scores(x))

    def sf(self, x: Any) -> np.ndarray:
        return special.ndtr(-self._scores(x))

    def ppf(self, level: Any, p: Parameters = ()) -> np.ndarray:
        return self.unit * np.exp(_straight_beyond(self._log, special.ndtri(level)))

    def log_tails(self, x: np.ndarray, p: Parameters = ()) -> Tails:
        scores = self._scores(x)
        return special.log_ndtr(scores), special.log_ndtr(-scores)

    def for_resampling(self) -> Family:
        return _Uniform()


def _straight_beyond(spline: CubicSpline, at: np.ndarray) -> np.ndarray:
    inside = np.clip(at, spline.x[0], spline.x[-1])
    return spline(inside) + spline(inside, 1) * (at - inside)
