"""``stable_index``: the index α ≤ 2 of a stable law. It is not the tail index of other laws."""

from dataclasses import dataclass, replace
from functools import cache
from math import isqrt
from typing import Any

import numpy as np

from sgnstats._checks import Rng, as_seed, choice
from sgnstats.stats import labelled, serial
from sgnstats.stats.results import Result
from sgnstats.stats.samples import (
    UnusableSample,
    as_array,
    as_sample,
    critical_value,
    share,
)
from sgnstats.stats.stable.regression import MIN_ALPHA, regress
from sgnstats.stats.stable.stable_law import MAX_SKEW, StableLaw

METHODS = ("regression", "mcculloch", "mohammadi", "pooled")
_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_MIN_VALUES = 50


@dataclass(frozen=True, repr=False)
class StableIndex(Result):
    """For several samples, the numbers are arrays."""

    method: str
    alpha: Any
    ci: tuple[Any, Any]
    n: Any
    confidence: Any
    at_bound: Any  # the estimate was clipped, as it is for half of all Gaussian samples
    gaussian_alpha: float | None = None  # what "pooled" gives for Gaussian noise of these scales
    correlated_alpha: float | None = None  # and for Gaussian noise of this whole covariance
    notes: tuple[str, ...] = ()


def stable_index(
    x: Any,
    method: str = "regression",
    *,
    axis: int | None = 0,
    confidence: float = 0.95,
    block_size: int | None = None,
    rng: Rng = None,
) -> StableIndex:
    """Estimate the index of a stable law. It is 2 for Gaussian values.

    Parameters
    ----------
    x
        Signed values; noise vectors as (draw, coordinate); or a noise dataset, which gives one
        estimate per coordinate or, if it has none, per projection.
    method
        ``"regression"`` on the characteristic function, ``"mcculloch"``'s quantiles, or
        ``"mohammadi"``'s block sums, which assume values centred on zero. ``"pooled"`` is the
        last on all coordinates laid end to end, as in Simsekli, Sagun and Gurbuzbalaban (2019).
        It reads unequal scales and correlations as heavy tails, so what it gives for Gaussian
        noise comes with it: ``gaussian_alpha`` and ``correlated_alpha``.

    Examples
    --------
    >>> round(stable_index(np.random.default_rng(0).standard_cauchy(5000)).alpha, 1)
    1.0
    """
    choice("method", method, METHODS)
    critical_value(confidence)
    x = labelled.variable(x, "coordinate", "projection")
    if x is None:
        raise ValueError(
            "A stable index needs signed noise, and this dataset has only norms. Capture with "
            "coordinates= or n_projections=."
        )
    axis = labelled.sample_axis(x, axis)
    seed = as_seed(rng)
    if method == "pooled":
        values = as_array(x)
        if values.ndim != 2 or axis is None:
            raise ValueError(
                f"method='pooled' needs one step's noise as (draw, coordinate), got shape "
                f"{values.shape}."
            )
        return _pooled(np.moveaxis(values, axis, 0), confidence, np.random.default_rng(seed))

    def estimate(sample: np.ndarray) -> StableIndex:
        sample = as_sample(sample, _MIN_VALUES)
        block = serial.block_length(sample, block_size)
        if method == "mohammadi":
            # Sums of neighbours would grow with the dependence; sums of values far apart do not.
            order = np.argsort(np.arange(len(sample)) % block, kind="stable")
            alpha, (low, high), notes = _mohammadi(sample[order], confidence, block)
        else:
            alpha, error, influence = (
                _regression(sample) if method == "regression" else _mcculloch(sample, seed)
            )
            wider, degrees = serial.inflation(influence, block)
            margin = error * wider * critical_value(confidence, degrees)
            low, high, notes = alpha - margin, alpha + margin, []
        notes += serial.note(block, "the interval uses blocks")
        return _result(method, alpha, (low, high), len(sample), confidence, notes)

    return labelled.along(estimate, x, axis)


def _result(
    method: str, alpha: float, ci: tuple[float, float], n: int, confidence: float, notes: list[str]
) -> StableIndex:
    lowest = {"regression": MIN_ALPHA, "mcculloch": 0.5}.get(method, 0)
    low, high = np.clip(ci, 0, 2).tolist()
    clipped = float(np.clip(alpha, lowest, 2))
    return StableIndex(
        method,
        clipped,
        (low, max(high, clipped)),
        n,
        confidence,
        not lowest < alpha < 2,
        notes=tuple(notes),
    )


def _regression(x: np.ndarray) -> tuple[float, float, np.ndarray]:
    fitted = regress(x, with_influence=True)
    assert fitted.influence is not None
    # Near α = 2 the error comes from outliers that this sample may lack: one more would move
    # the estimate by about 4/n.
    error = np.sqrt(fitted.influence.var() / len(x) + (4 / len(x)) ** 2)
    return float(fitted.slope), float(error), fitted.influence


@cache
def _quantile_table() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """McCulloch's spread and skew ratios, computed on a grid (α, β)."""
    alphas = np.linspace(0.5, 2, 31)
    q = np.array(
        [[StableLaw(a, b).ppf(_QUANTILES) for b in np.linspace(0, MAX_SKEW, 6)] for a in alphas]
    )
    return alphas, *_ratios(q)


def _ratios(q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    outer = q[..., 4] - q[..., 0]
    inner = np.maximum(q[..., 3] - q[..., 1], 1e-300)
    return np.log(outer) - np.log(inner), abs(q[..., 4] + q[..., 0] - 2 * q[..., 2]) / outer


def _from_quantiles(q: np.ndarray) -> np.ndarray:
    """α for rows of five quantiles. Past 2 the table is continued, for the interval's sake."""
    (alphas, spreads, skews), (spread, skew) = _quantile_table(), _ratios(q)
    curves = np.array(
        [np.interp(skew, row, values) for row, values in zip(skews, spreads, strict=True)]
    ).T
    i = np.clip((curves > spread[:, None]).sum(1), 1, len(alphas) - 1)
    before, after = (np.take_along_axis(curves, j[:, None], 1)[:, 0] for j in (i - 1, i))
    return alphas[i - 1] + (alphas[1] - alphas[0]) * (before - spread) / (before - after)


def _mcculloch(x: np.ndarray, seed: int) -> tuple[float, float, np.ndarray]:
    ordered, n = np.sort(x), len(x)
    levels = (np.arange(n) + 0.5) / n
    q = np.interp(_QUANTILES, levels, ordered)
    if q[1] == q[3]:
        raise UnusableSample("Half of the values are equal, which no stable law allows.")
    # A bootstrap of quantiles needs only the levels at which a resample has them.
    shares = np.random.default_rng(seed).dirichlet(np.diff([0, *_QUANTILES, 1]) * (n + 1), 400)
    estimates = _from_quantiles(np.vstack([q, np.interp(shares.cumsum(1)[:, :5], levels, ordered)]))
    return float(estimates[0]), float(estimates[1:].std()), 1.0 * ((x < q[0]) | (x > q[4]))


def _mohammadi(
    x: np.ndarray, confidence: float, dependence: int = 1
) -> tuple[float, tuple[float, float], list[str]]:
    """1/α = (mean log|block sums| - mean log|values|) / log(block length)."""
    zeros = np.mean(x == 0)
    notes = [f"{share(zeros)} of the values are exactly zero and are left out."] if zeros else []
    x = as_sample(x[x != 0], _MIN_VALUES)
    if abs(np.sign(x).mean()) > 0.9:
        raise UnusableSample(
            "The block estimator needs values centred on zero; nearly all of these have one sign."
        )
    root = isqrt(len(x))
    length = next(k for k in range(root, 0, -1) if len(x) % k == 0)
    if length < max(2, root / 10):
        length = root
        notes.append(
            f"The length has no suitable divisor, so the last {len(x) % root} values are left out."
        )
    blocks = x[: len(x) // length * length].reshape(-1, length)
    sums = abs(blocks.sum(1))
    if not sums.all():
        raise UnusableSample(
            "A block sums to exactly zero: the values are too coarse for this estimator."
        )
    terms = (np.log(sums) - np.log(abs(blocks)).mean(1)) / np.log(length)
    effective = max(len(terms) / dependence, 3)
    margin = critical_value(confidence, effective - 1) * terms.std(ddof=1) / np.sqrt(effective)
    alpha, low, high = (1 / max(float(terms.mean() + d), 0.25) for d in (0, margin, -margin))
    return alpha, (low, high), notes


def _pooled(noise: np.ndarray, confidence: float, rng: np.random.Generator) -> StableIndex:
    alpha, ci, notes = _mohammadi(noise.ravel(), confidence)
    notes.append(
        "Unequal scales and correlated coordinates lower this estimate: compare it with gaussian_alpha "
        "and correlated_alpha. The interval takes the coordinates as independent."
    )

    def control(values: np.ndarray) -> float:
        return min(_mohammadi(values.ravel(), confidence)[0], 2.0)

    # Gaussian combinations of the draws are Gaussian, with the draws' covariance.
    groups = np.array_split(noise - noise.mean(0), -(-len(noise) // 1000))
    return replace(
        _result("pooled", alpha, ci, noise.size, confidence, notes),
        gaussian_alpha=control(rng.standard_normal(noise.shape) * noise.std(0)),
        correlated_alpha=control(
            np.vstack([rng.normal(0, len(g) ** -0.5, (len(g),) * 2) @ g for g in groups])
        ),
    )
