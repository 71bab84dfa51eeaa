"""From a sample to the positive sizes whose tail is judged."""

from dataclasses import dataclass

import numpy as np

from sgnstats.stats import rounding
from sgnstats.stats.samples import UnusableSample
from sgnstats.stats.tails.power_law import body_size, common_tail_size
from sgnstats.stats.tails.tail import Tail

MIN_VALUES = 100
_FEWEST_CELLS = 3  # of a rounded sample, between its median and its tail


@dataclass(frozen=True, kw_only=True)
class Sizes:
    tail: Tail
    what: str  # their name in a sentence
    is_log: bool
    n_tail: int  # the common tail size, unless rounding shortens it
    n_body: int  # the largest values, to which an offset is fitted
    n_coarse: int  # the smallest values, whose sizes are mostly rounding
    n_rounded_to_zero: int
    notes: tuple[str, ...]


def sizes_of(x: np.ndarray, what: str, is_log: bool, block: int | None, seed: int) -> Sizes:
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
    return Sizes(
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
    is_far_from_zero = below < abs(median) / 2  # values that drop to near zero are no tail
    return bool(
        is_far_from_zero and below > 4 * (median - low) > 0 and below / 3 < above < 3 * below
    )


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
