"""One word on a tail, heavy, not-heavy or inconclusive, and the one tail index behind it.

Heavy means that, over the observed range, the tail falls as a power with index below 2, and that
no common law of finite variance explains the sample. docs/statistics.md has the rule as a table,
and docs/calibration.md its error rates.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sgnstats.stats import rounding
from sgnstats.stats.samples import UnusableSample, share
from sgnstats.stats.tails import artefacts, rivals
from sgnstats.stats.tails.estimators import Estimate, gpd
from sgnstats.stats.tails.power_law import (
    PowerLaw,
    body_size,
    common_tail_size,
    falling_faster,
    fit_power_law,
    log_spacings,
)
from sgnstats.stats.tails.result import TailIndex
from sgnstats.stats.tails.tail import Tail, reciprocal

MIN_VALUES = 100
_BOUNDARY = 0.5  # ξ = 1/α at an index of 2
_CUT_OFF_LEVEL = 0.001  # of each test that the very largest values fall faster
_OUTLIER = 1e-3  # how unlikely the maximum may be under an index of 2
_FEWEST_CELLS = 3  # of a rounded sample, between its median and its tail
_WIDEST_RANGE = 1e100  # of the sizes about their median; their squares must be finite


@dataclass(frozen=True, kw_only=True)
class Verdict:
    word: str
    reason: str
    tail: TailIndex | None = None
    # The sizes whose textbook Hill index, on ``tail.n_tail`` of them, is ``tail.alpha``.
    sizes: np.ndarray = field(default_factory=lambda: np.empty(0))
    is_bent: bool = False  # the index is below 2, but not that of a power law
    part: str = ""  # what was judged in place of the whole norms: "direction" or "last layer"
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
        sample = _prepared(finite, what, is_log, block_size if is_log else 1, seed)
        verdict = _Judgement(sample, 2 if are_norms else 1, confidence).verdict()
    except UnusableSample as error:
        verdict = inconclusive(str(error))
    if n_overflows and verdict.word != "heavy":
        reason = f"{n_overflows} {what} are not finite, so the top of the tail is unknown."
        return replace(verdict, word="inconclusive", reason=reason)
    return verdict


@dataclass(frozen=True, kw_only=True)
class _Sample:
    tail: Tail
    what: str
    is_log: bool
    n_tail: int
    n_body: int
    n_coarse: int  # the smallest values, whose sizes are mostly rounding
    n_rounded_to_zero: int
    notes: tuple[str, ...]


def _prepared(x: np.ndarray, what: str, is_log: bool, block: int | None, seed: int) -> _Sample:
    """The sizes of ``x``: about their median if signed, and spread over their cells if rounded."""
    if len(x) and not np.ptp(x):
        raise UnusableSample(f"The {what} are constant: all {len(x):,} equal {x[0]:g}.")
    if (n_positive := np.count_nonzero(x)) < MIN_VALUES:
        counted = f"{n_positive} {what}" + (" other than zero" if n_positive < len(x) else "")
        raise UnusableSample(f"{counted} are too few to judge a tail; it takes {MIN_VALUES}.")
    cell_widths = rounding.spacing(x)
    spread = rounding.dithered(x, np.random.default_rng(seed))
    is_signed = x.min() < 0 < x.max() or (is_log and _has_two_long_tails(x))
    is_mostly_zero = n_positive < len(x) / 2
    sizes = abs(spread - np.median(spread) if is_signed and not is_mostly_zero else spread)
    notes = [f"The {what} are taken by their distance from their median."] if is_signed else []
    tail = Tail(sizes, block_size=block)
    n_tail = common_tail_size(len(x), len(tail.values))
    n_body = body_size(len(tail.values), n_tail)
    n_coarse = 0
    if cell_widths is not None:
        n_coarse = int(np.count_nonzero(sizes < 1.5 * cell_widths))
        cell_width = cell_widths[np.argsort(sizes)[-n_tail]]
        n_tail, n_body = _above_coarse_part(tail.descending, cell_width, n_tail, n_body, what)
        notes.append(f"The {what} are rounded, and each is spread evenly over its cell.")
    return _Sample(
        tail=tail,
        what=what,
        is_log=is_log,
        n_tail=n_tail,
        n_body=n_body,
        n_coarse=n_coarse,
        n_rounded_to_zero=len(x) - len(tail.values) if n_coarse > len(x) - n_positive else 0,
        notes=(*notes, *tail.notes),
    )


def _has_two_long_tails(x: np.ndarray) -> bool:
    """As signed values have, behind an offset so large that none crosses zero."""
    lowest, low, median, highest = np.quantile(x, [0.02, 0.25, 0.5, 0.98])
    below = median - lowest
    above = highest - median
    return bool(below > 4 * (median - low) > 0 and below / 3 < above < 3 * below)


def _above_coarse_part(
    descending: np.ndarray, cell_width: float, n_tail: int, n_body: int, what: str
) -> tuple[int, int]:
    """The sizes of the tail and the body, kept to where rounding does not shape them."""
    n_cells = (descending - np.median(descending)) / cell_width
    n_fine = int(np.count_nonzero(n_cells > _FEWEST_CELLS))
    if n_fine < MIN_VALUES // 8:
        raise UnusableSample(
            f"The {what} are too discrete to judge a tail: they move in steps of {cell_width:.3g}, "
            f"and only {n_fine} lie more than {_FEWEST_CELLS} steps above the median."
        )
    if n_fine > n_tail:
        median_cells = np.median(descending - descending[-1]) / cell_width
        is_body_fine = median_cells > _FEWEST_CELLS
        return n_tail, n_body if is_body_fine else min(n_body, int(np.count_nonzero(n_cells > 1)))
    return n_fine, int(np.count_nonzero(n_cells > 1))


@dataclass(frozen=True)
class _Judgement:
    sample: _Sample
    power: int  # of the values, from which an offset is taken
    confidence: float

    def verdict(self) -> Verdict:
        word, finding, is_bent = self._decide()
        index = self._index
        less_offset = f", less an offset of {index.offset:.4g}," if index.offset else ""
        low, high = index.ci
        reason = (
            f"The {index.n_tail:,} largest {self.sample.what}{less_offset} fall with index "
            f"{index.alpha:.3g} ({100 * self.confidence:g}% interval {low:.3g} to {high:.3g})"
            f"{finding}."
        )
        if self._law.n_spikes:
            spikes = share(self._law.n_spikes / len(self._descending))
            reason += f" About {spikes} of the {self.sample.what} are spikes above the bulk."
        return Verdict(
            word=word,
            reason=reason,
            tail=index,
            sizes=self._less_offset(self.sample.tail.values / self._unit) * self._unit,
            is_bent=is_bent,
            notes=self.sample.notes,
        )

    def _decide(self) -> tuple[str, str, bool]:
        """The word, the end of the sentence, and whether the tail is bent. First match wins."""
        lightest, heaviest = self._bounds(self._law, 0.95)
        if heaviest < _BOUNDARY:
            if self._top_may_be_heavier():
                return "inconclusive", ", but the very largest fall more slowly than that", False
            return "not-heavy", ", which is above 2", False
        is_bent = self._law.xi > _BOUNDARY
        if n_light := self._n_light_at_top():
            finding = f", but the {n_light} largest fall faster than any power with index 2"
            return "not-heavy", finding + self._cut_off() + self._rival(), is_bent
        cut_off = self._cut_off()
        rival = self._rival()
        if lightest <= _BOUNDARY and not cut_off:
            finding = f", which may lie on either side of 2{rival}"
            return "inconclusive", finding, is_bent and bool(rival)
        if cut_off or rival:
            return "inconclusive", f", but perhaps not as a power law{cut_off}{rival}", is_bent
        if bursts := self._bursts():
            return "inconclusive", f", but {bursts}", True
        return "heavy", ", which is below 2", False

    @cached_property
    def _unit(self) -> float:
        descending = self.sample.tail.descending
        return float(descending[len(descending) // 2])

    @cached_property
    def _descending(self) -> np.ndarray:
        """In units of the median."""
        logs = np.log(self.sample.tail.descending) - np.log(self._unit)
        if logs[0] > np.log(_WIDEST_RANGE):
            raise UnusableSample(
                f"The largest of the {self.sample.what} is over {_WIDEST_RANGE:g} times their "
                "median, as in a run that diverged."
            )
        return np.maximum(self.sample.tail.descending / self._unit, 1 / _WIDEST_RANGE)

    @cached_property
    def _law(self) -> PowerLaw:
        return fit_power_law(self._descending, self.sample.n_tail, self.sample.n_body, self.power)

    def _less_offset(self, sizes: np.ndarray, offset: float | None = None) -> np.ndarray:
        offset = self._law.offset if offset is None else offset
        if not offset:
            return sizes
        return np.maximum(sizes**self.power - offset**self.power, 0) ** (1 / self.power)

    def _bounds(self, law: PowerLaw, confidence: float) -> tuple[float, float]:
        """For ξ, widened for serial dependence."""
        tail = self.sample.tail
        threshold = tail.threshold_for(law.n_tail)
        if tail.descending[0] == threshold:
            return 0, 0
        return tail.interval(Estimate(law.xi, law.interval), threshold, confidence)

    @cached_property
    def _index(self) -> TailIndex:
        law = self._law
        low, high = self._bounds(law, self.confidence)
        alpha = reciprocal(law.xi)
        sizes = self._less_offset(self._descending)
        return TailIndex(
            method="hill",
            alpha=alpha,
            ci=(reciprocal(high), reciprocal(low)),
            xi=law.xi,
            xi_ci=(low, high),
            density_exponent=alpha + 1,
            threshold=float(sizes[law.n_tail] * self._unit),
            threshold_method="common share" if law.n_tail == self.sample.n_tail else "spikes",
            n_tail=law.n_tail,
            n=int(np.count_nonzero(sizes)),
            confidence=self.confidence,
            block_size=self.sample.tail.block,
            at_bound=False,
            offset=float(law.offset * self._unit),
            notes=self.sample.notes,
        )

    def _top_bounds(self, j: int, confidence: float) -> tuple[float, float]:
        """For the ξ of the j largest values alone."""
        sizes = self._less_offset(self._descending[: j + 1], self._law.offset)
        xi = float(log_spacings(sizes, j, 0).mean())
        top = replace(self._law, n_tail=j, xi=xi, lightest_xi=xi, heaviest_xi=xi, biased_xi=xi)
        return self._bounds(top, confidence)

    def _top_may_be_heavier(self) -> bool:
        """Signs of a heavier tail among the very largest. The first two ignore any offset."""
        k = self._law.n_tail
        above_median = self._descending[: k + 1] ** self.power - 1
        threshold = above_median[k]
        top = above_median[above_median > threshold]
        if len(top) < 3:
            return False
        chance_of_maximum = k * (threshold / top[0]) ** (2 / self.power)
        return bool(
            chance_of_maximum < _OUTLIER
            or gpd(top, threshold).xi / self.power > _BOUNDARY
            or self._top_bounds(max(k // 4, 5), 0.95)[0] > _BOUNDARY
        )

    def _n_light_at_top(self) -> int:
        """How many of the very largest values have an index above 2, if enough do to show it."""
        k = self._law.n_tail
        for j, confidence in ((k // 4, 0.95), (k // 10, 0.998)):
            if j >= 5 and self._top_bounds(j, confidence)[1] < _BOUNDARY:
                return 0 if self._top_may_be_heavier() else j
        return 0

    def _cut_off(self) -> str:
        """Where the very largest values fall faster than the rest of the tail, if they do."""
        law = self._law
        k = law.n_tail
        counts = [j for j in sorted({2, 4, 8, k // 8, k // 4, k // 2}) if 2 <= j < k]
        pvalue = min(falling_faster(law.spacings, j) for j in counts)
        top_is_light = self._top_bounds(max(k // 4, 5), 0.95)[1] < _BOUNDARY
        if law.xi <= _BOUNDARY or (pvalue > _CUT_OFF_LEVEL and not top_is_light):
            return ""
        largest = self.sample.tail.descending[0]
        # The median of the largest of k values from the power law.
        expected = self._index.offset + self._index.threshold * (k / np.log(2)) ** law.xi
        if expected < 2 * largest:
            return "; the very largest fall faster"
        return (
            f"; the tail is cut off near {largest:.3g}, where that power would reach {expected:.3g}"
        )

    def _rival(self) -> str:
        """A law of finite variance that explains the sample, if there is one."""
        law = self._law
        sample = self.sample
        # Values that were rounded to zero belong to the law's lowest part.
        filling = np.full(sample.n_rounded_to_zero, self._descending[-1])
        descending = np.append(self._descending, filling)
        candidates = [descending]
        if law.offset:  # such a law comes close to its origin, so the smallest values stand for it
            origin = max(2 * descending[-1] - descending[-3], 0)
            candidates.append(self._less_offset(descending, origin))
        for candidate in candidates:
            ascending = candidate[candidate > 0][::-1]
            if len(ascending) < len(candidate) - 2:
                continue
            if name := rivals.fitting_law(
                ascending, law.n_tail, sample.tail.block, sample.n_coarse
            ):
                return f"; a {name} law, whose variance is finite, fits the whole sample"
        if not law.n_spikes and rivals.lognormal_reaches(
            self._less_offset(descending), law.n_tail, len(descending)
        ):
            return "; they are no larger than a lognormal law, whose variance is finite, would give"
        return ""

    def _bursts(self) -> str:
        m = self._law.n_tail // 2
        if not self.sample.is_log:
            return ""
        n_bursts = artefacts.n_bursts(self.sample.tail.values, m)
        if n_bursts >= max(m / 5, 3):
            return ""
        return (
            f"the {m} largest come in only {n_bursts} stretches of the log, too few to show a law"
        )
