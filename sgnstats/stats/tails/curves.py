"""The points of the diagnostic plots."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sgnstats.stats import serial
from sgnstats.stats.fits.fitting import FAMILIES, values_for
from sgnstats.stats.samples import as_sample, critical_value, magnitudes, thinned_ranks
from sgnstats.stats.tails.estimators import hill_interval
from sgnstats.stats.tails.tail import Tail


@dataclass(frozen=True)
class Curve:
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray


def fitted_density(values: np.ndarray, name: str, at: np.ndarray) -> np.ndarray:
    family = FAMILIES[name]
    return np.exp(family.logpdf(at, family.fit(np.sort(values)[None])))


def fitted_survival(x: Any, name: str, at: np.ndarray) -> np.ndarray:
    """The fitted P(|X| > at), as a share of the values that are not zero."""
    family, values = FAMILIES[name], values_for(x, [name])[0]
    p = family.fit(np.sort(values)[None])
    if family.positive:
        return np.exp(family.log_tails(at[None], p)[1][0]).clip(max=1)
    both = np.exp(family.log_tails(at[None], p)[1]) + np.exp(family.log_tails(-at[None], p)[0])
    return both[0] / np.mean(values != 0)


def survival(x: Any) -> tuple[np.ndarray, np.ndarray]:
    """Magnitudes, and the share of the sample at or above each."""
    values = np.sort(magnitudes(as_sample(x))[0])
    shown = np.unique(values[thinned_ranks(len(values))])
    return shown, 1 - np.searchsorted(values, shown) / len(values)


def _tail_sizes(descending: np.ndarray, smallest: int) -> np.ndarray:
    """Counts k at which the next value is a threshold with exactly k values above it."""
    grid = np.geomspace(smallest, len(descending) - 1, 200).astype(int)
    sizes = np.unique(np.searchsorted(-descending, -descending[grid]))
    return sizes[sizes >= smallest]


def _multiples(
    values: np.ndarray, thresholds: np.ndarray, block: int, confidence: float
) -> np.ndarray:
    """Standard errors in each point's interval for a mean excess of ``values``."""
    out = np.full(len(thresholds), critical_value(confidence))
    for i, threshold in enumerate(thresholds if block > 1 else ()):
        excess = np.maximum(values - threshold, 0)
        wider, degrees = serial.inflation(excess - (excess > 0) * excess[excess > 0].mean(), block)
        out[i] = min(wider * critical_value(confidence, degrees), 30)
    return out


def hill_curve(x: Any, confidence: float = 0.95) -> Curve:
    """Hill's α against the size of the tail, with pointwise intervals."""
    tail = Tail(as_sample(x)).require_span()
    logs, k = np.log(tail.descending), _tail_sizes(tail.descending, 5)
    xi = (logs - logs[0]).cumsum()[k - 1] / k - (logs[k] - logs[0])
    low, high = hill_interval(
        xi, k, _multiples(np.log(tail.values), logs[k], tail.block, confidence)
    )
    return Curve(k, 1 / xi, 1 / high, 1 / low)


def mean_residual_life(x: Any, confidence: float = 0.95) -> Curve:
    """The mean excess over each threshold, with pointwise normal intervals."""
    values = magnitudes(as_sample(x))[0]
    descending = np.sort(values)[::-1]
    k, shifted = _tail_sizes(descending, 5), descending - np.median(values)
    mean = shifted.cumsum()[k - 1] / k
    error = np.sqrt(np.maximum((shifted**2).cumsum()[k - 1] / k - mean**2, 0) / (k - 1))
    error *= _multiples(values, descending[k], serial.block_length(values), confidence)
    excess = mean - shifted[k]
    return Curve(descending[k], excess, np.maximum(excess - error, 0), excess + error)
