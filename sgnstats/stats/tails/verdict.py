"""One word on a tail: heavy, not-heavy or inconclusive.

Heavy means that, over the observed range, the tail falls as a power with index below 2. The
rule uses fixed shares of the sample, not a searched threshold, which keeps its error rates
steady. They are measured in docs/calibration.md.
"""

from dataclasses import dataclass

import numpy as np

from sgnstats.stats.samples import UnusableSample, as_sample
from sgnstats.stats.tails.estimators import gpd, hill
from sgnstats.stats.tails.tail import Tail, reciprocal

MIN_VALUES = 100
_OUTLIER = 1e-3  # how unlikely the maximum may be under an index of 2


@dataclass(frozen=True)
class Verdict:
    word: str
    reason: str


def _span(bounds: tuple[float, float]) -> str:
    return f"{reciprocal(bounds[1]):.3g} to {reciprocal(bounds[0]):.3g}"


def judge(x: np.ndarray, n_overflows: int = 0, block_size: int | None = None) -> Verdict:
    """``x`` holds the finite values; ``n_overflows`` counts those that were not."""
    verdict = _judge(x, block_size)
    if n_overflows and verdict.word != "heavy":
        return Verdict(
            "inconclusive",
            f"{n_overflows} values are not finite, so the top of the tail is unknown.",
        )
    return verdict


def _judge(x: np.ndarray, block_size: int | None) -> Verdict:
    x = as_sample(x)
    sizes = x - np.median(x) if x.min() < 0 < x.max() else x
    n = np.count_nonzero(sizes)
    if n < MIN_VALUES:
        return Verdict(
            "inconclusive", f"{n} values are too few to judge a tail; it takes {MIN_VALUES}."
        )
    tail = Tail(sizes, block_size=block_size)
    k = int(min(n / 8, 3.2 * np.sqrt(n)))
    try:
        threshold, higher = tail.threshold_for(k), tail.threshold_for(max(k // 4, 5))
        top, summit = tail.usable_above(threshold, 8), tail.usable_above(higher, 3)
    except UnusableSample:
        return Verdict("inconclusive", "The largest values are too heavily tied to judge a tail.")
    estimate = hill(top, threshold)
    wide, narrow = (
        tail.interval(estimate, threshold, 0.95),
        tail.interval(hill(summit, higher), higher, 0.95),
    )
    found = (
        f"The {len(top)} largest values fall with index {reciprocal(estimate.xi):.3g} (95% "
        f"interval {_span(wide)})"
    )
    # Hill's estimate changes when a constant is added. The generalised Pareto shape does not.
    shape = gpd(top, threshold)
    if wide[0] > 0.5:
        if narrow[1] > 0.5 and tail.interval(shape, threshold, 0.99)[1] > 0.5:
            return Verdict("heavy", f"{found}, which is below 2.")
        return Verdict(
            "inconclusive", f"{found}, but not as a power law: the very largest fall faster."
        )
    if wide[1] > 0.5 and narrow[1] > 0.5:
        return Verdict("inconclusive", f"{found}, which may lie on either side of 2.")
    if shape.xi > 0.5 or narrow[0] > 0.5 or len(top) * (threshold / top[0]) ** 2 < _OUTLIER:
        return Verdict("inconclusive", f"{found}, but the very largest fall more slowly than that.")
    if shape.xi > 0.25 + estimate.xi and tail.interval(shape, threshold, 0.95)[1] > 0.5:
        return Verdict("inconclusive", f"{found}, but a constant offset may hide a heavier tail.")
    if wide[1] > 0.5:
        return Verdict(
            "not-heavy",
            f"The {len(summit)} largest values fall with an index of {_span(narrow)} (95% "
            f"interval), which is above 2.",
        )
    return Verdict("not-heavy", f"{found}, which is above 2.")
