"""``tail_index``: the exponent α in P(X > x) ~ x^-α."""

from dataclasses import dataclass, replace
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
from sgnstats.stats.tails.cut import POWER_LAW_METHODS, Cut, chosen_cut, given_cut
from sgnstats.stats.tails.estimators import ESTIMATORS, hill
from sgnstats.stats.tails.tail import Tail, reciprocal
from sgnstats.stats.tails.threshold import MIN_TAIL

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
    threshold_method: str  # "given", "double bootstrap", "danielsson", "lepski", "ks" or "fallback"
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
    threshold: float | str | None = None,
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

    Counts and rounded values are spread over their rounding intervals, and the threshold stays
    above the coarse part. A sample with too few distinct values is refused as discrete.

    Parameters
    ----------
    x
        The values, or a noise dataset, whose norms are then taken along ``draw``.
    method
        ``"hill"`` and ``"plfit"`` (Clauset, Shalizi and Newman) assume a power law.
        ``"moments"``, ``"kernel"``, ``"pickands"`` and ``"gpd"`` also allow for lighter tails.
    threshold, n_tail
        Fix the tail: the values above ``threshold`` (for plfit, from it on), or the largest
        ``n_tail``. By default each method chooses its own. A chosen threshold leaves some bias, so
        the interval then also spans those at other thresholds. For Hill's estimator,
        ``threshold="danielsson"`` is the unmodified double bootstrap, with the textbook interval.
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
    if isinstance(threshold, str):
        choice("threshold", threshold, ["danielsson"])
        if method != "hill":
            raise ValueError("threshold='danielsson' is made for method='hill'.")
    elif threshold is not None and not 0 < threshold < np.inf:
        raise ValueError(f"threshold must be positive and finite, got {threshold}.")
    if (count("n_resamples", n_resamples, 0) or compare) and method != "plfit":
        raise ValueError("n_resamples and compare test a power law, and need method='plfit'.")
    seed = as_seed(rng)
    values = x["norm"] if hasattr(x, "data_vars") else x
    if axis == 0 and "draw" in getattr(values, "dims", ()):
        axis = values.dims.index("draw")

    def estimate(sample: np.ndarray) -> TailIndex:
        tail = Tail(sample, side, block_size).require_span()
        generator = np.random.default_rng(seed)
        if n_tail is not None:
            rank = count("n_tail", n_tail) - (method == "plfit")
            cut = given_cut(tail, method, tail.threshold_for(rank))
        elif threshold is None or isinstance(threshold, str):
            cut = chosen_cut(tail, method, threshold, generator)
        else:
            cut = given_cut(tail, method, threshold)
        result = _result(cut, method, confidence)
        if method != "plfit":
            return result
        is_tested = n_resamples or compare
        tested = cut.tail.values[cut.tail.values >= cut.threshold]
        dependence = serial.dependence(sample, block_size if is_tested else 1, tested)
        return _with_power_law_tests(result, cut, dependence, n_resamples, compare, generator)

    return along_axis(estimate, as_array(values), axis)


def _result(cut: Cut, method: str, confidence: float) -> TailIndex:
    tail = cut.tail
    estimator = ESTIMATORS.get(method, hill)
    estimate = estimator(tail.descending[: cut.size], cut.threshold)
    alpha = reciprocal(estimate.xi)
    if method in POWER_LAW_METHODS and alpha > _MAX_ALPHA:
        raise UnusableSample(
            f"There is no usable tail: the values above {cut.threshold:g} exceed it by only "
            f"{100 * estimate.xi:.2g}% on average."
        )
    notes = [*tail.notes, *cut.notes]
    low, high = tail.interval(estimate, cut.threshold, confidence)
    for size in cut.spanned:
        try:
            threshold = tail.threshold_for(size)
            other = estimator(tail.usable_above(threshold), threshold)
            bounds = tail.interval(other, threshold, confidence)
            low = min(low, bounds[0])
            high = max(high, bounds[1])
        except UnusableSample:
            notes.append("The top of the tail is tied, so the interval does not allow for bias.")
    at_bound = estimate.at_bound or (cut.how != "given" and cut.size <= MIN_TAIL)
    if at_bound:
        notes.append("The estimate or its threshold lies on a bound of the search.")
    return TailIndex(
        method=method,
        alpha=alpha,
        ci=(reciprocal(high), reciprocal(low)),
        xi=estimate.xi,
        xi_ci=(float(low), float(high)),
        density_exponent=alpha + 1,
        threshold=float(cut.threshold),
        threshold_method=cut.how,
        n_tail=cut.size,
        n=len(tail.values),
        confidence=confidence,
        block_size=tail.block,
        at_bound=at_bound,
        scale=estimate.scale,
        notes=tuple(notes),
    )


def _with_power_law_tests(
    result: TailIndex,
    cut: Cut,
    dependence: serial.Dependence,
    n_resamples: int,
    compare: bool,
    rng: np.random.Generator,
) -> TailIndex:
    tail = cut.tail
    logs = tail.logs()[::-1]
    start = len(logs) - cut.size
    result = replace(result, statistic=cutoff.distance(logs[start:]))
    if dependence.obstacle:
        notes = (*result.notes, *dependence.notes("tests use blocks"))
        result = replace(result, pvalue=np.nan if n_resamples else None, notes=notes)
    elif n_resamples:
        blocks = (
            serial.BlockResampler(tail.values, tail.block, as_seed(rng)) if tail.block > 1 else None
        )
        null = cutoff.bootstrap_distances(
            logs, start, cut.how == "ks", n_resamples, rng, blocks, cut.longest
        )
        result = replace(result, pvalue=monte_carlo_pvalue(result.statistic, null))
    if compare:
        in_tail = tail.values >= cut.threshold
        excess = np.log(tail.values[in_tail] / cut.threshold)
        result = replace(result, likelihood_ratios=likelihood_ratios(excess, in_tail, dependence))
    return result
