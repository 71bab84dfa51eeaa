"""The standard α-stable law in Nolan's S0 form, which is continuous in α and β.

Its distribution function and density come from Zolotarev's integral, on a grid, and are
interpolated. That takes about a millisecond for any number of points.
"""

from functools import lru_cache

import numpy as np
from scipy import special
from scipy.interpolate import CubicHermiteSpline, CubicSpline

MAX_SKEW = 0.99  # at ±1 one side is lighter than any power, and one outlier has no likelihood
_NEAR_ONE = 0.03  # within this of α = 1 the integral is too steep, and is interpolated
_GRID = np.sinh(np.linspace(-1, 1, 150) * 3.7)  # asinh of x: dense at the mode, out to 3e8


def skew_shift(alpha: np.ndarray | float, beta: np.ndarray | float) -> np.ndarray:
    """β tan(πα/2): the S0 location minus the S1 location, in units of the scale."""
    return beta * np.tan(np.pi * alpha / 2)


def sample(
    alpha: float, beta: float, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Chambers, Mallows and Stuck (1976)."""
    alpha = alpha if abs(alpha - 1) > 1e-6 else 1 + 1e-6
    angle, wait = rng.uniform(-np.pi / 2, np.pi / 2, shape), rng.standard_exponential(shape)
    shift = skew_shift(alpha, beta)
    turned = alpha * angle + np.arctan(shift)
    ratio = (np.cos(angle - turned) / wait) ** (1 - alpha) * np.hypot(1, shift) / np.cos(angle)
    return np.sin(turned) * ratio ** (1 / alpha) - shift


def _right_of_centre(
    alpha: float, beta: float, distance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Survival and density at ``distance`` > 0 to the right of the S1 origin."""
    start = np.arctan(skew_shift(alpha, beta)) / alpha
    span, power = np.pi / 2 + start, alpha / (alpha - 1)
    # The angle is a logistic function of s, which spreads out both ends of the integrand.
    step = min(0.3, 0.7 / max(abs(power), abs(power - 1)))
    s = np.arange(-14, 14 + 21 * alpha, step)
    near, far = span * special.expit(s), span * special.expit(-s)
    spare = np.pi - alpha * span
    sine = np.where(alpha * near < np.pi / 2, np.sin(alpha * near), np.sin(spare + alpha * far))
    log_v = (np.log(np.cos(alpha * start)) + np.log(np.sin(far))) / (alpha - 1) - power * np.log(
        sine
    )
    log_v += np.log(np.sin(spare + (alpha - 1) * far))
    g = np.exp(np.clip(power * np.log(distance)[:, None] + log_v, -300, 5.7))
    weights, decay = near * far / span * step / np.pi, np.exp(-g)
    survival = decay @ weights if alpha > 1 else -np.expm1(-g) @ weights
    return survival, abs(power) / distance * ((g * decay) @ weights)


def _on_grid(alpha: float, beta: float) -> np.ndarray:
    """Rows: distribution function, survival and density."""
    x = np.sinh(_GRID) + skew_shift(alpha, beta)
    right, out = x > 0, np.empty((3, len(x)))
    distance = np.maximum(abs(x), 1e-4)  # the integrand degenerates at the origin
    out[1, right], out[2, right] = _right_of_centre(alpha, beta, distance[right])
    out[0, ~right], out[2, ~right] = _right_of_centre(alpha, -beta, distance[~right])
    out[0, right], out[1, ~right] = 1 - out[1, right], 1 - out[0, ~right]
    return out


class StableLaw:
    def __init__(self, alpha: float, beta: float) -> None:
        self.gaussian = alpha >= 2 - 1e-6
        if self.gaussian:
            return
        if abs(alpha - 1) < _NEAR_ONE:
            upper = (alpha - 1) / (2 * _NEAR_ONE) + 0.5
            ends = [np.log(_on_grid(1 + side * _NEAR_ONE, beta)) for side in (-1, 1)]
            logs = (1 - upper) * ends[0] + upper * ends[1]
        else:
            logs = np.log(_on_grid(alpha, beta))
        self.alpha, self.log_density = alpha, logs[2]
        self.logit = logs[0] - logs[1]
        slope = np.exp(logs[2] - logs[0] - logs[1]) * np.cosh(_GRID)
        self.spline = CubicHermiteSpline(_GRID, self.logit, slope)

    def log_tails(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.gaussian:
            return special.log_ndtr(x / np.sqrt(2)), special.log_ndtr(-x / np.sqrt(2))
        v = np.arcsinh(x)
        inside = v.clip(_GRID[0], _GRID[-1])
        logit = self.spline(inside) + self.alpha * (v - inside)
        return special.log_expit(logit), special.log_expit(-logit)

    def logpdf(self, x: np.ndarray) -> np.ndarray:
        if self.gaussian:
            return -(x**2) / 4 - np.log(4 * np.pi) / 2
        v = np.arcsinh(x)
        inside = v.clip(_GRID[0], _GRID[-1])
        return CubicSpline(_GRID, self.log_density)(inside) - (1 + self.alpha) * abs(v - inside)

    def ppf(self, p: np.ndarray) -> np.ndarray:
        if self.gaussian:
            return np.sqrt(2) * special.ndtri(p)
        fine, logit = np.linspace(_GRID[0], _GRID[-1], 20_001), special.logit(p)
        beyond = (logit - logit.clip(self.logit[0], self.logit[-1])) / self.alpha
        return np.sinh(np.interp(logit, self.spline(fine), fine) + beyond)


@lru_cache(maxsize=64)
def stable_law(alpha: float, beta: float) -> StableLaw:
    return StableLaw(alpha, beta)
