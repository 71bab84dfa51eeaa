"""One word on a tail, heavy, not-heavy or inconclusive, and the one tail index behind it.

Heavy means that, over the observed range, the tail falls as a power with index below 2, and that
no common law of finite variance explains the sample. docs/verdict.md has the rule as a table,
and docs/calibration.md its error rates.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from sgnstats.stats.samples import UnusableSample, share
from sgnstats.stats.tails.evidence import BOUNDARY, Evidence
from sgnstats.stats.tails.result import TailIndex
from sgnstats.stats.tails.sizes import sizes_of

_REUSE = (
    "a log over many epochs meets its worst examples again and again, which looks the same. "
    "A capture tells the two apart"
)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    word: str
    reason: str
    tail: TailIndex | None = None
    # The sizes whose textbook Hill index, on ``tail.n_tail`` of them, is ``tail.alpha``.
    sizes: np.ndarray = field(default_factory=lambda: np.empty(0))
    has_heavy_top: bool = False  # the top quarter of a heavy tail is heavy by itself
    is_bent: bool = False  # the index is below 2, but not that of a power law
    part: str = ""  # what was judged in place of the whole norms: "direction" or "layer"
    notes: tuple[str, ...] = ()


def inconclusive(reason: str) -> Verdict:
    return Verdict(word="inconclusive", reason=reason)


def judge(
    x: np.ndarray,
    *,
    what: str = "values",
    are_norms: bool = False,
    is_log: bool = True,
    confidence: float = 0.95,
    block_size: int | None = None,
    seed: int = 0,
) -> Verdict:
    """Judge ``x``, which may hold overflows. The reason calls its entries ``what``.

    ``are_norms`` says that they are known to be norms of vectors. ``is_log`` says that they may have
    been clipped or smoothed, and that their order may be one of time.
    """
    finite = x[np.isfinite(x)]
    n_overflows = len(x) - len(finite)
    try:
        sizes = sizes_of(finite, what, is_log, block_size if is_log else 1, seed)
        verdict = _verdict(Evidence(sizes, are_norms), confidence)
    except UnusableSample as error:
        verdict = inconclusive(str(error))
    if n_overflows and verdict.word != "heavy":
        reason = f"{n_overflows} values are not finite, so the top of the tail is unknown."
        return replace(verdict, word="inconclusive", reason=reason)
    return verdict


def _verdict(evidence: Evidence, confidence: float) -> Verdict:
    word, finding, is_bent = _decide(evidence)
    index = evidence.index(confidence)
    sizes = evidence.sizes
    less_offset = f", less an offset of {index.offset:.4g}," if index.offset else ""
    low, high = index.ci
    reason = (
        f"The {index.n_tail:,} largest {sizes.what}{less_offset} fall with index "
        f"{index.alpha:.3g} ({100 * confidence:g}% interval {low:.3g} to {high:.3g}), {finding}."
    )
    if n_spikes := evidence.law.n_spikes:
        spikes = share(n_spikes / len(sizes.tail.values))
        reason += f" About {spikes} of the {sizes.what} are spikes above the bulk."
    may_be_reused = sizes.is_log and (n_spikes or evidence.is_cut_off())
    if word == "not-heavy" and may_be_reused:
        word = "inconclusive"
        reason += f" That is a light top, but {_REUSE}."
    return Verdict(
        word=word,
        reason=reason,
        tail=index,
        sizes=evidence.judged_sizes(),
        has_heavy_top=word == "heavy" and evidence.is_top_heavy(),
        is_bent=is_bent,
        notes=sizes.notes,
    )


def _decide(evidence: Evidence) -> tuple[str, str, bool]:
    """The word, the end of the sentence, and whether the tail is bent. The first match counts."""
    law = evidence.law
    lightest, heaviest = evidence.bounds(0.95)
    if law.n_outliers and not evidence.is_heavy_without_outliers():
        stand = "1 outlier stands" if law.n_outliers == 1 else f"{law.n_outliers} outliers stand"
        return "inconclusive", f"but {stand} far above them, too few to show a law", False
    if heaviest < BOUNDARY:
        if evidence.top_may_be_heavier():
            return "inconclusive", "but the very largest fall more slowly than that", False
        return "not-heavy", "which is above 2", False
    cut_off = evidence.place_of_cut() if evidence.is_cut_off() else ""
    objections = "; ".join(filter(None, [cut_off, evidence.rival()]))
    is_bent = law.xi > BOUNDARY and bool(objections)
    also = objections and f"; {objections}"
    if n_light := evidence.n_light_at_top():
        finding = f"but the {n_light} largest fall faster than any power with index 2{also}"
        return "not-heavy", finding, is_bent
    if lightest <= BOUNDARY and not cut_off:
        return "inconclusive", f"which may lie on either side of 2{also}", is_bent
    if objections:
        return "inconclusive", f"but {objections}", is_bent
    if bursts := evidence.bursts():
        return "inconclusive", f"but {bursts}", True
    return "heavy", "which is below 2", False
