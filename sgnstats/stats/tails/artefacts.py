"""What logging does to values that hides their tail: clipping and smoothing. And bursts."""

import numpy as np
from scipy import special

from sgnstats.stats.serial import is_sorted
from sgnstats.stats.trend import neighbour_correlation

_PILE_WIDTHS = (1e-4, 1e-2, 5e-2)  # of the range: clipped values tie only to rounding
_PILE_DENSITY = 4  # times that just below
_PILE_LEVEL = 2e-4
_SAME = 2e-6  # relative spread of values that all were clipped
_SMOOTHED = 0.8  # the correlation of neighbours, a trend aside
_SMOOTH_STEPS = 0.5  # the median |log| of the ratio of successive gaps; log 3 in a sorted sample


def n_piled_at_top(sizes: np.ndarray, *, tightly: bool) -> int:
    """How many values are piled up at the maximum, far more densely than just below it."""
    top = sizes.max()
    span = np.ptp(sizes)
    if span <= _SAME * top:
        return len(sizes)
    depths = (top - sizes) / span
    for width in _PILE_WIDTHS[:1] if tightly else _PILE_WIDTHS:
        reach = min(20 * width, 0.25)
        n_piled = np.count_nonzero(depths <= width)
        n_below = np.count_nonzero(depths <= reach) - n_piled
        is_dense = n_piled / width > _PILE_DENSITY * n_below / (reach - width)
        # The largest value is there by definition, so it is not counted as evidence.
        chance = special.bdtrc(n_piled - 2, n_piled - 1 + n_below, width / reach)
        if n_piled >= 3 and is_dense and chance < _PILE_LEVEL:
            return int(n_piled)
    return 0


def smoothing(x: np.ndarray) -> str:
    """Why the values, in this order, are no single steps' own; or nothing."""
    if is_sorted(x) and x[0] > x[-1]:
        gaps = -np.diff(x)
        gaps = gaps[gaps > 0]
        if len(gaps) > len(x) / 2 and np.median(abs(np.diff(np.log(gaps)))) < _SMOOTH_STEPS:
            return "The values fall along a smooth curve, with no noise about it."
    if is_sorted(x):
        return ""
    correlation = neighbour_correlation(x)
    if correlation < _SMOOTHED:
        return ""
    return (
        f"Neighbouring values are nearly the same (correlation {min(correlation, 1):.2f}, a trend "
        "aside), as in a smoothed log. Smoothing hides the tail; use each step's own value."
    )


def n_bursts(x: np.ndarray, m: int) -> int:
    """The separate stretches in which the m largest values lie: about 0.8 m if independent."""
    if is_sorted(x):
        return m
    places = np.sort(np.argpartition(x, -m)[-m:])
    return 1 + int(np.count_nonzero(np.diff(places) > len(x) / (4 * m)))
