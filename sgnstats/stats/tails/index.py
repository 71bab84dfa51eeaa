"""``tail_index``: the exponent α in P(X > x) ~ x^-α."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sgnstats._checks import Rng, as_seed, choice, count
from sgnstats.stats import serial
from sgnstats.stats.results import Result
from sgnstats.stats.samples import (
    UnusableSample,
    along_axis,
    as_array,
    critical_value,
    monte_carlo_pvalue,
)
from sgnstats.stats.tails import cutoff
from sgnstats.stats.tails.alternatives import likelihood_ratios
from sgnstats.stats.tails.estimators import ESTIMATORS, Estimate, hill
from sgnstats.stats.tails.tail import Tail, reciprocal
from sgnstats.stats.tails.threshold import MIN_TAIL, double_bootstrap

METHODS = (*ESTIMATORS, "plfit")
_MAX_ALPHA = 50  # a steeper power law cannot be told from an edge


@dataclass(frozen=True, repr=False)
class TailIndex(Result):
    """With ``axis``, the numbers are arrays.

    ``alpha`` is infinite where ``xi`` = 1/α is not positive: the tail is lighter than any power.
    """

    method: str
    alpha: Any
    ci: tuple[Any, Any]  # for alpha
    xi: Any
    xi_ci: tuple[Any, Any]
    density_exponent: Any  # alpha + 1
    threshold: Any
    threshold_method: str  # "given", "double bootstrap", "ks" or "fallback"
    n_tail: Any
    n: Any
    confidence: Any
    block_size: Any
    at_bound: Any  # the estimate or its threshold lies on the edge of what was searched
    offset: Any = None  # that was taken from the values first; the threshold is without it
    scale: Any = None  # of the generalised Pareto law
    statistic: Any = None  # plfit's Kolmogorov-Smirnov distance
    pvalue: Any = None  # of the power law, by plfit's bootstrap
    likelihood_ratios: Any = None  # alternative: (log-likelihood ratio, p-value)
    notes: tuple[str, ...] = ()


def tail_index(
    x: Any,
    method: str = "hill",
    *,
    threshold: float | None = None,
    n_tail: int | None = None,
    axis: int | None = 0,
    side: str = "both",
    confidence: float = 0.95,
    n_resamples: int = 0,
    compare: bool = False,
    block_size: int | None = None,
    rng: Rng = None,
) -> TailIndex:
    """Estimate the tail index α, with P(X > x) ~ x^-α. The variance is finite if α > 2.

    Parameters
    ----------
    x
        The values, or a noise dataset, whose norms are then taken along ``draw``.
    method
        ``"hill"`` and ``"plfit"`` (Clauset, Shalizi and Newman) assume a power law.
        ``"moments"``, ``"kernel"``, ``"pickands"`` and ``"gpd"`` also allow for lighter tails.
    threshold, n_tail
        Fix the tail: the values above ``threshold`` (for plfit, from it on), or the largest
        ``n_tail``. By default plfit searches for its cutoff, and the others take Hill's double
        bootstrap. A chosen threshold leaves some bias, so the interval then also spans that of
        the top sixth of the tail.
    side
        For signed values: ``"both"`` uses absolute values; or ``"right"`` or ``"left"``.
    n_resamples
        For plfit: resamples for the p-value of the power law, each with its own cutoff search.
    compare
        For plfit: likelihood-ratio tests against the lognormal, the exponential and the
        truncated power law.
    block_size
        The reach of serial dependence, which widens the interval. By default it is detected.

    Examples
    --------
    >>> x = np.random.default_rng(0).pareto(1.5, 10_000) + 1
    >>> low, high = tail_index(x, rng=0).ci
    >>> bool(1.3 < low < 1.5 < high < 1.7)
    True
    """
    choice("method", method, METHODS)
    critical_value(confidence)
    if threshold is not None and n_tail is not None:
        raise ValueError("Give threshold or n_tail, not both.")
    if threshold is not None and not 0 < threshold < np.inf:
        raise ValueError(f"threshold must be positive and finite, got {threshold}.")
    if (count("n_resamples", n_resamples, 0) or compare) and method != "plfit":
        raise ValueError("n_resamples and compare test a power law, and need method='plfit'.")
    seed, values = as_seed(rng), x["norm"] if hasattr(x, "data_vars") else x
    if axis == 0 and "draw" in getattr(values, "dims", ()):
        axis = values.dims.index("draw")

    def estimate(sample: np.ndarray) -> TailIndex:
        tail = Tail(sample, side, block_size).require_span()
        generator = np.random.default_rng(seed)
        given = (
            threshold
            if n_tail is None
            else tail.threshold_for(count("n_tail", n_tail) - (method == "plfit"))
        )
        if method == "plfit":
            return _plfit(tail, given, confidence, n_resamples, compare, generator)
        return _over_threshold(tail, method, given, confidence, generator)

    return along_axis(estimate, as_array(values), axis)


def _result(
    tail: Tail,
    method: str,
    estimate: Estimate,
    threshold: float,
    how: str,
    n_tail: int,
    confidence: float,
    **extra: Any,
) -> TailIndex:
    alpha, notes = reciprocal(estimate.xi), list(tail.notes)
    if method in ("hill", "plfit") and alpha > _MAX_ALPHA:
        raise UnusableSample(
            f"There is no usable tail: the values above {threshold:g} exceed it by only "
            f"{100 * estimate.xi:.2g}% on average."
        )
    low, high = tail.interval(estimate, threshold, confidence)
    if how != "given":
        try:
            higher = tail.threshold_for(max(n_tail // 6, MIN_TAIL))
            summit = ESTIMATORS.get(method, hill)(tail.usable_above(higher), higher)
            bounds = tail.interval(summit, higher, confidence)
            low, high = min(low, bounds[0]), max(high, bounds[1])
        except UnusableSample:
            notes.append("The top of the tail is tied, so the interval does not allow for bias.")
    at_bound = estimate.at_bound or (how != "given" and n_tail <= MIN_TAIL)
    if at_bound:
        notes.append("The estimate or its threshold lies on a bound of the search.")
    if how == "fallback":
        notes.append(
            "The double bootstrap needs more distinct values; the tail is about the top fifth."
        )
    return TailIndex(
        method=method,
        alpha=alpha,
        ci=(reciprocal(high), reciprocal(low)),
        xi=estimate.xi,
        xi_ci=(float(low), float(high)),
        density_exponent=alpha + 1,
        threshold=float(threshold),
        threshold_method=how,
        n_tail=n_tail,
        n=len(tail.values),
        confidence=confidence,
        block_size=tail.block,
        at_bound=at_bound,
        scale=estimate.scale,
        notes=tuple(notes),
        **extra,
    )


def _over_threshold(
    tail: Tail, method: str, threshold: float | None, confidence: float, rng: np.random.Generator
) -> TailIndex:
    how, n = "given", len(tail.values)
    if threshold is None:
        k = double_bootstrap(np.log(tail.descending / tail.descending[n // 2]), rng)
        how, k = ("double bootstrap", k) if k else ("fallback", max(n // 5, MIN_TAIL))
        # Step down through ties until enough values lie strictly above.
        lower = tail.descending[tail.descending < tail.descending[MIN_TAIL - 1]]
        threshold = min(tail.threshold_for(k), float(lower[0] if len(lower) else np.inf))
    top = tail.usable_above(threshold, 4 if how == "given" else MIN_TAIL)
    return _result(
        tail, method, ESTIMATORS[method](top, threshold), threshold, how, len(top), confidence
    )


def _plfit(
    tail: Tail,
    threshold: float | None,
    confidence: float,
    n_resamples: int,
    compare: bool,
    rng: np.random.Generator,
) -> TailIndex:
    ascending, search = tail.descending[::-1], threshold is None

    logs = np.log(ascending / ascending[len(ascending) // 2])
    if threshold is None:
        start, distance = cutoff.best_cutoff(logs)
    else:
        start = int(np.searchsorted(ascending, threshold))
        if len(logs) - start < 4 or logs[start] == logs[-1]:
            raise UnusableSample(
                f"There is no usable tail: too few distinct values reach {threshold:g}."
            )
        distance = cutoff.distance(logs[start:])
    lowest = ascending[start] if threshold is None else threshold
    extra: dict[str, Any] = {"statistic": distance}
    if n_resamples:
        blocks = (
            serial.BlockResampler(tail.values, tail.block, as_seed(rng)) if tail.block > 1 else None
        )
        null = cutoff.bootstrap_distances(logs, start, search, n_resamples, rng, blocks)
        extra["pvalue"] = monte_carlo_pvalue(distance, null)
    if compare:
        in_tail = tail.values >= lowest
        extra["likelihood_ratios"] = likelihood_ratios(
            np.log(tail.values[in_tail] / lowest), in_tail, tail.block
        )
    top = ascending[start:][::-1]
    return _result(
        tail,
        "plfit",
        hill(top, lowest),
        lowest,
        "ks" if search else "given",
        len(top),
        confidence,
        **extra,
    )
