"""A sample's fitted power law, and each kind of evidence for and against it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sgnstats.stats.samples import UnusableSample
from sgnstats.stats.tails import artefacts, rivals
from sgnstats.stats.tails.estimators import Estimate, gpd, hill_interval
from sgnstats.stats.tails.power_law import PowerLaw, falling_faster, fit_power_law, log_spacings
from sgnstats.stats.tails.result import TailIndex
from sgnstats.stats.tails.sizes import Sizes
from sgnstats.stats.tails.tail import reciprocal

BOUNDARY = 0.5  # ξ = 1/α at an index of 2
_CUT_OFF_LEVEL = 0.001  # of each test that the very largest values fall faster
_OUTLIER = 1e-3  # how unlikely the maximum may be under an index of 2
_WIDEST_RANGE = 1e100  # of the sizes about their median; their squares must be finite


@dataclass(frozen=True)
class Evidence:
    """The methods that return text give a clause of the reason, or nothing."""

    sizes: Sizes
    are_norms: bool

    @cached_property
    def _unit(self) -> float:
        descending = self.sizes.tail.descending
        return float(descending[len(descending) // 2])

    @cached_property
    def _descending(self) -> np.ndarray:
        """In units of the median."""
        descending = self.sizes.tail.descending
        if np.log(descending[0]) - np.log(self._unit) > np.log(_WIDEST_RANGE):
            raise UnusableSample(
                f"The largest of the {self.sizes.what} is over {_WIDEST_RANGE:g} times their "
                "median, as in a run that diverged."
            )
        return np.maximum(descending / self._unit, 1 / _WIDEST_RANGE)

    @cached_property
    def law(self) -> PowerLaw:
        return fit_power_law(self._descending, self.sizes.n_tail, self.sizes.n_body, self.are_norms)

    def judged_sizes(self) -> np.ndarray:
        """In their own order and unit, less the offset."""
        return self.law.less_offset(self.sizes.tail.values / self._unit) * self._unit

    def bounds(self, confidence: float, law: PowerLaw | None = None) -> tuple[float, float]:
        """For ξ, widened for serial dependence."""
        law = law or self.law
        tail = self.sizes.tail
        threshold = tail.threshold_for(law.n_tail)
        if tail.descending[0] == threshold:
            return 0, 0
        return tail.interval(Estimate(law.xi, law.interval), threshold, confidence)

    def index(self, confidence: float) -> TailIndex:
        law = self.law
        low, high = self.bounds(confidence)
        alpha = reciprocal(law.xi)
        descending = law.less_offset(self._descending)
        return TailIndex(
            method="hill",
            alpha=alpha,
            ci=(reciprocal(high), reciprocal(low)),
            xi=law.xi,
            xi_ci=(low, high),
            density_exponent=alpha + 1,
            threshold=float(descending[law.n_tail] * self._unit),
            threshold_method="common share" if law.n_tail == self.sizes.n_tail else "spikes",
            n_tail=law.n_tail,
            n=int(np.count_nonzero(descending)),
            confidence=confidence,
            block_size=self.sizes.tail.block,
            at_bound=False,
            offset=float(law.offset * self._unit),
            notes=self.sizes.notes,
        )

    def _top_bounds(self, j: int, confidence: float) -> tuple[float, float]:
        """For the ξ of the j largest values alone."""
        xi = float(log_spacings(self.law.less_offset(self._descending[: j + 1]), j, 0).mean())
        top = replace(self.law, n_tail=j, xi=xi, lightest_xi=xi, heaviest_xi=xi, biased_xi=xi)
        return self.bounds(confidence, top)

    @property
    def _top_quarter(self) -> int:
        return max(self.law.n_tail // 4, 5)

    def is_top_heavy(self) -> bool:
        return self._top_bounds(self._top_quarter, 0.95)[0] > BOUNDARY

    def top_may_be_heavier(self) -> bool:
        """Signs of a heavier tail among the very largest. The first two ignore any offset."""
        k = self.law.n_tail
        power = 2 if self.are_norms else 1
        above_median = self._descending[: k + 1] ** power - 1
        threshold = above_median[k]
        top = above_median[above_median > threshold]
        if len(top) < 3:
            return False
        chance_of_maximum = k * (threshold / top[0]) ** (2 / power)
        return bool(
            chance_of_maximum < _OUTLIER
            or gpd(top, threshold).xi / power > BOUNDARY
            or self.is_top_heavy()
        )

    def is_heavy_without_outliers(self) -> bool:
        law = self.law
        k = max(law.n_tail - law.n_outliers, 1)
        spacings = log_spacings(law.less_offset(self._descending), law.n_tail, 0)
        low, _ = hill_interval(spacings[-k:].mean(), k, 1.96)
        return bool(low > BOUNDARY)

    def n_light_at_top(self) -> int:
        """How many of the very largest values have an index above 2, if enough do to show it."""
        k = self.law.n_tail
        for j, confidence in ((k // 4, 0.95), (k // 10, 0.998)):
            if j >= 5 and self._top_bounds(j, confidence)[1] < BOUNDARY:
                return 0 if self.top_may_be_heavier() else j
        return 0

    def is_cut_off(self) -> bool:
        """Whether the very largest values of a slow tail fall faster than the rest of it."""
        law = self.law
        k = law.n_tail
        if law.xi <= BOUNDARY:
            return False
        counts = [j for j in {2, 4, 8, k // 8, k // 4, k // 2} if 2 <= j < k]
        pvalue = min(falling_faster(law.spacings, j) for j in counts)
        return pvalue < _CUT_OFF_LEVEL or self._top_bounds(self._top_quarter, 0.95)[1] < BOUNDARY

    def place_of_cut(self) -> str:
        law = self.law
        largest = self.sizes.tail.descending[0]
        threshold = law.less_offset(self._descending)[law.n_tail]
        # The median of the largest of k values from the power law.
        expected = (law.offset + threshold * (law.n_tail / np.log(2)) ** law.xi) * self._unit
        reach = f", where that power would reach {expected:.3g}" if expected > 2 * largest else ""
        return f"the tail is cut off near {largest:.3g}{reach}"

    def rival(self) -> str:
        """A law of finite variance that explains the sample."""
        law = self.law
        sizes = self.sizes
        block = sizes.tail.block
        # Values that were rounded to zero belong to the law's lowest part.
        filling = np.full(sizes.n_rounded_to_zero, self._descending[-1])
        descending = np.append(self._descending, filling)
        if name := rivals.fitting_law(descending, law.n_tail, block, sizes.n_coarse):
            return f"a {name} law, whose variance is finite, fits the whole sample"
        if name := rivals.fitting_shifted_law(descending, law.n_tail, block):
            return f"a {name} law with an offset, whose variance is finite, fits the whole sample"
        if law.n_spikes:
            return ""
        if rivals.lognormal_explains_tail(law.less_offset(descending), law.n_tail, block):
            return "a lognormal law, whose variance is finite, explains the largest as well"
        return ""

    def bursts(self) -> str:
        m = self.law.n_tail // 2
        n_bursts = artefacts.n_bursts(self.sizes.tail.values, m) if self.sizes.is_log else m
        if n_bursts >= max(m / 5, 3):
            return ""
        stretches = "one stretch" if n_bursts == 1 else f"only {n_bursts} stretches"
        return f"the {m} largest come in {stretches} of the log, too few to show a law"
