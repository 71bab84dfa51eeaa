"""The tail of rounded values, such as counts, read as that of the values before rounding."""

from copy import copy

import numpy as np

from sgnstats.stats import rounding
from sgnstats.stats.samples import UnusableSample
from sgnstats.stats.tails.tail import Tail
from sgnstats.stats.tails.threshold import MIN_TAIL

_NEGLIGIBLE = 1 / 3  # standard errors by which ties may bias a textbook estimate
_TOLERATED = 2.0  # standard errors by which a shift of half a cell may move Hill's estimate


class RoundedTail:
    """A tail, with the cell that each of its values stands for, in descending order."""

    def __init__(self, tail: Tail, cells: rounding.Cells) -> None:
        self.raw = tail
        self.high = cells[1]
        self.low = np.maximum(cells[0], cells[1] / 1000)  # a cell may reach across zero

    @classmethod
    def of(cls, tail: Tail) -> "RoundedTail | None":
        cells = rounding.cells(tail.descending)
        return None if cells is None else cls(tail, cells)

    def spread(self) -> Tail:
        """The tail with each value drawn from its cell, in the same way at every call.

        The sample's survival function is known at the edges of the cells, and is taken to be a
        power between them. A uniform spread would be too flat where the cells are wide. Only the
        top cell, above which nothing is known, is filled uniformly.
        """
        ascending = -self.raw.descending
        n_above = np.searchsorted(ascending, ascending, "left")
        n_through = np.searchsorted(ascending, ascending, "right")
        uniform = np.random.default_rng(0).random(len(ascending))
        upper_rank = n_above + 0.5
        lower_rank = n_through + 0.5
        rank = upper_rank + uniform * (lower_rank - upper_rank)
        depth = np.log(rank / upper_rank) / np.log(lower_rank / upper_rank)
        depth = np.where(n_above == 0, uniform, depth)
        drawn = self.high * (self.low / self.high) ** depth
        tail = copy(self.raw)
        tail.descending = np.sort(drawn)[::-1]
        tail.values = np.empty(len(drawn))
        tail.values[np.argsort(-self.raw.values, kind="stable")] = drawn
        tail.notes = [
            *self.raw.notes,
            "The values are rounded or discrete, so each is spread over its rounding interval.",
        ]
        return tail

    def biases(self, k: int) -> bool:
        """Whether ties matter to a textbook estimate from the k largest values.

        They move each log-excess by half a cell, against a standard error of ξ / √k.
        """
        if not 0 < k <= len(self.low):
            return False
        edge = self.low[k - 1]
        xi = np.log(self.raw.descending[:k] / edge).mean()
        half_cell = np.log(self.high[k - 1] / edge) / 2
        return bool(half_cell * np.sqrt(k) > _NEGLIGIBLE * xi)

    def edge(self, k: int, threshold: float) -> float:
        """The nearest threshold that has exactly the cells of the k largest values above it."""
        below = self.high[k] if k < len(self.high) else 0
        return float(min(max(threshold, below), self.low[k - 1]))

    def longest(self, n_cells: int) -> int:
        """The longest tail above the coarse part of the sample, in whole cells, and at least these.

        Counts may have been rounded down, up or not at all, which shifts them by half a cell.
        That changes ξ by up to a share of half a cell over the threshold, against 1 / √k.
        """
        n = len(self.low)
        sizes = np.append(np.flatnonzero(np.diff(self.raw.descending)) + 1, n)
        shifts = (self.high - self.low)[sizes - 1] / (2 * self.low[sizes - 1]) * np.sqrt(sizes)
        n_fine = int(np.append(shifts > _TOLERATED, True).argmax())
        n_for_enough_values = int(np.searchsorted(sizes, MIN_TAIL)) + 1
        n_used = min(max(n_fine, n_for_enough_values, n_cells), len(sizes))
        return int(sizes[n_used - 1])

    def shortest(self, n_cells: int) -> int:
        """The size of the tail of this many cells, which must leave a body below it."""
        sizes = np.flatnonzero(np.diff(self.raw.descending)) + 1
        if len(sizes) < n_cells or sizes[-1] < MIN_TAIL:
            raise _too_discrete(n_cells)
        return int(sizes[n_cells - 1])

    def require_cells(self, k: int, n_cells: int) -> None:
        if len(np.unique(self.raw.descending[:k])) < n_cells:
            raise _too_discrete(n_cells)


def _too_discrete(n_cells: int) -> UnusableSample:
    return UnusableSample(
        f"There is no usable tail: the values are too discrete. This method needs {MIN_TAIL} "
        f"values above a threshold, {n_cells} of them distinct. Record more digits or more values."
    )
