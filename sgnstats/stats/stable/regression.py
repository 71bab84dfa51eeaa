"""Stable parameters by regression on the empirical characteristic function.

After Koutrouvelis (1980) and Kogon and Williams (1998): log(-log |φ(t)|) is linear in log t with
slope α, and the phase is linear in the location and the skewness. Samples lie along the last axis.
"""

from dataclasses import dataclass

import numpy as np

from sgnstats.stats.samples import UnusableSample
from sgnstats.stats.stable.stable_law import MAX_SKEW

MIN_ALPHA = 0.3
_LEVELS = np.linspace(0.1, 1.2, 8)  # of the scaled argument


@dataclass(frozen=True)
class Regression:
    slope: np.ndarray  # α before it is clipped
    beta: np.ndarray
    loc: np.ndarray  # S0
    scale: np.ndarray
    influence: np.ndarray | None  # each value's contribution to the slope

    @property
    def alpha(self) -> np.ndarray:
        return self.slope.clip(MIN_ALPHA, 2)


def _waves(z: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # float32 is ample for a mean with sampling error, and many times faster.
    angles = (
        t.astype(np.float32)[..., :, None] * z.clip(-1e30, 1e30).astype(np.float32)[..., None, :]
    )
    return np.cos(angles), np.sin(angles)


def _line(columns: list[np.ndarray], precision: np.ndarray) -> np.ndarray:
    """The matrix that takes the responses to their generalised least-squares coefficients."""
    design = np.stack(np.broadcast_arrays(*columns), axis=-1)
    weighted = design.mT @ precision
    return np.linalg.solve(weighted @ design + 1e-12 * np.eye(len(columns)), weighted)


def regress(x: np.ndarray, *, with_influence: bool = False) -> Regression:
    """Two passes: the first finds the scale and the arguments, and weights, for the second."""
    low, loc, high = np.quantile(x, [0.28, 0.5, 0.72], axis=-1, keepdims=True)
    if not (high > low).all():
        raise UnusableSample("Nearly half of the values are equal, which no stable law allows.")
    scale, alpha = (high - low) / 1.654, np.full_like(loc, 1.5)
    for _ in range(2):
        t = _LEVELS ** np.maximum(1, 1.5 / alpha)
        cos, sin = _waves((x - loc) / scale, t)
        phi = cos.mean(-1, dtype=np.float64) + 1j * sin.mean(-1, dtype=np.float64)
        decay = -np.log(abs(phi).clip(1e-3, 1 - 1e-7))
        # The covariance of cos(tX) and of sin(tX) for the symmetric law. Near α = 2 it is
        # singular and would put all weight on differences, so α is held below that.
        a = alpha.clip(MIN_ALPHA, 1.85)[..., None]
        rows, columns = t[..., :, None], t[..., None, :]
        apart, together = (
            np.exp(-(abs(rows + sign * columns) ** a) + rows**a + columns**a) for sign in (-1, 1)
        )
        ridge = 1 + 0.05 * np.eye(len(_LEVELS))
        solve = _line(
            [np.ones(1), np.log(t)],
            np.linalg.inv(((apart + together) / 2 - 1) / (rows * columns) ** a * ridge),
        )
        intercept, slope = np.moveaxis(solve @ np.log(decay)[..., None], -2, 0)
        alpha = slope.clip(MIN_ALPHA, 2)
        # With the slope clipped, the line keeps its height at the middle argument.
        relative = np.exp((intercept + (slope - alpha) * np.log(t[..., 4:5])) / alpha)
        u, nudged = relative * t, np.where(abs(alpha - 1) < 1e-6, 1 + 1e-6, alpha)
        skew = np.tan(np.pi * nudged / 2) * (u**nudged - u)
        precision = np.linalg.inv((apart - together) / 2 * ridge)
        phase = np.unwrap(np.angle(phi))[..., None]
        beta = (_line([t, skew], precision) @ phase)[..., 1, :].clip(-MAX_SKEW, MAX_SKEW) * (
            alpha < 2
        )
        shift = (_line([t], precision) @ (phase - (beta * skew)[..., None]))[..., 0, :]
        loc, scale = loc + shift * scale, scale * relative
    influence = None
    if with_influence:
        gradient = -solve[..., 1, :] / (decay * abs(phi) ** 2)
        influence = (
            (gradient * phi.real)[..., None, :] @ cos + (gradient * phi.imag)[..., None, :] @ sin
        )[..., 0, :]
    return Regression(slope[..., 0], beta[..., 0], loc[..., 0], scale[..., 0], influence)
