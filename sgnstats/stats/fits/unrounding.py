"""Rounded values, spread over their cells so that a test of a continuous law holds its level.

Each value is drawn from the fitted law within its cell, and the law is refitted, until both
settle: the stochastic EM algorithm (Celeux and Diebolt 1985). If the family is right, the result
is as good as a sample that was never rounded. If it is wrong, the cells' counts still show it.
"""

import numpy as np

from sgnstats.stats import rounding
from sgnstats.stats.fits.family import Family, Parameters
from sgnstats.stats.samples import thinned_ranks

NOTE = "The values are rounded, so the {} spreads each at random over its rounding interval."
_ROUNDS = 12
_FINE = 0.02  # if no cell holds a larger share of the values, one round is enough
_MIN_VALUES = 10


def unrounded(family: Family, cells: rounding.Cells, n_zeros: int, seed: int) -> np.ndarray:
    """An ascending sample with these cells. ``n_zeros`` counts the zeros that were left out.

    Zeros may be small values that were rounded down, or a kind of their own. So their number is
    not used: their cell gets as many values as the fitted law expects.
    """
    rng = np.random.default_rng([seed, 2])
    low = np.sort(cells[0])
    high = np.sort(cells[1])
    if family.starts_at_minimum:
        # The law starts somewhere inside the lowest cell. Above that cell it is of the same family.
        above = high > high[0]
        if np.count_nonzero(above) >= _MIN_VALUES:
            low = low[above]
            high = high[above]
        n_zeros = 0
    if family.positive:
        low = np.maximum(low, 1e-100 * high)
    has_zero_cell = n_zeros > 0 and 0 < low[0] < high[0] / 2
    zero_cell = low[0] * np.array([1e-100 if family.positive else -1, 1])
    largest_share = np.unique(high, return_counts=True)[1].max() / len(high)
    spread = np.sort(rng.uniform(low, high))
    for _ in range(_ROUNDS if has_zero_cell or largest_share > _FINE else 1):
        p = family.fit(spread[None])
        n_missing = 0
        if has_zero_cell:
            missing_share = np.clip(np.diff(_cdf(family, p, zero_cell))[0], 0, 0.9)
            n_missing = rng.negative_binomial(len(low), 1 - missing_share)
        all_low = np.append(np.full(n_missing, zero_cell[0]), low)
        all_high = np.append(np.full(n_missing, zero_cell[1]), high)
        spread = _draw_within(family, p, all_low, all_high, rng)
    return spread


def _cdf(family: Family, p: Parameters, edges: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(edges, return_inverse=True)
    return np.exp(family.log_tails(distinct[None], p)[0][0])[places]


def _draw_within(
    family: Family, p: Parameters, low: np.ndarray, high: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """F⁻¹(U) with U uniform between F(low) and F(high), for ascending cells."""
    bottom = _cdf(family, p, low)
    top = _cdf(family, p, high)
    levels = np.sort(bottom + (top - bottom) * rng.random(len(low))).clip(1e-300, 1 - 1e-16)
    knots = levels[thinned_ranks(len(levels), 200, 2000)]
    return np.sort(np.interp(levels, knots, family.ppf(knots, p)).clip(low, high))
