"""The largest values of a sample, and intervals that allow for their dependence."""

import numpy as np

from sgnstats.stats import serial
from sgnstats.stats.samples import UnusableSample, as_sample, critical_value, magnitudes
from sgnstats.stats.tails.estimators import Estimate
from sgnstats.stats.tails.threshold import MIN_TAIL

_MIN_SPAN = 1.1  # largest value over the median


class Tail:
    """A sample's magnitudes, in logged order and sorted."""

    def __init__(
        self, sample: np.ndarray, side: str = "both", block_size: int | None = None
    ) -> None:
        self.values, self.notes = magnitudes(as_sample(sample), side)
        self.descending = np.sort(self.values)[::-1]
        self.block = serial.block_length(sample, block_size)
        self.notes += serial.note(self.block, "intervals and tests use blocks")

    def require_span(self) -> "Tail":
        if self.descending[0] < _MIN_SPAN * self.descending[len(self.values) // 2]:
            raise UnusableSample(
                "There is no usable tail: the largest value is within 10% of the median."
            )
        return self

    def logs(self) -> np.ndarray:
        """The descending logs, taken about the median so that the scale costs no digits."""
        return np.log(self.descending / self.descending[len(self.values) // 2])

    def threshold_for(self, k: int) -> float:
        if k >= len(self.values):
            raise ValueError(
                f"n_tail must be below the number of usable values, {len(self.values)}."
            )
        return float(self.descending[k])

    def above(self, threshold: float) -> np.ndarray:
        return self.descending[
            : len(self.values) - np.searchsorted(self.descending[::-1], threshold, "right")
        ]

    def usable_above(self, threshold: float, minimum: int = MIN_TAIL) -> np.ndarray:
        top = self.above(threshold)
        if len(top) < minimum or top[0] == top[-1]:
            raise UnusableSample(
                f"There is no usable tail: {len(top)} values, {len(np.unique(top))} of them "
                f"distinct, lie above {threshold:g}."
            )
        return top

    def interval(
        self, estimate: Estimate, threshold: float, confidence: float
    ) -> tuple[float, float]:
        """The estimate's interval for ξ, widened by as much as Hill's is for dependence."""
        wider, degrees = 1.0, np.inf
        if self.block > 1:
            excess = np.log(np.maximum(self.values / threshold, 1))
            wider, degrees = serial.inflation(
                excess - (excess > 0) * excess[excess > 0].mean(), self.block
            )
        return estimate.interval(min(wider * critical_value(confidence, degrees), 30))


def reciprocal(xi: float) -> float:
    return float(1 / xi) if xi > 0 else np.inf
