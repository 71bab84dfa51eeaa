"""The points of a QQ plot, with a simultaneous band that allows for fitting."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from sgnstats._checks import Rng, as_seed, count
from sgnstats.stats import rounding, serial
from sgnstats.stats.fits import unrounding
from sgnstats.stats.fits.family import Family, Parameters, Tails
from sgnstats.stats.fits.fitting import FAMILIES, family_name, values_for, zeros_left_out
from sgnstats.stats.fits.goodness import refitted_tails
from sgnstats.stats.samples import critical_value, thinned_ranks


@dataclass(frozen=True)
class QQ:
    """A sample from the family lies wholly between ``low`` and ``high`` with this confidence.

    Both are NaN where no band is valid; the notes say why.
    """

    family: str
    theoretical: np.ndarray
    observed: np.ndarray
    low: np.ndarray
    high: np.ndarray
    confidence: float
    notes: tuple[str, ...]


def _normal_scores(tails: Tails) -> np.ndarray:
    lower, upper = tails
    return special.ndtri_exp(np.minimum(lower, upper)) * np.where(lower < upper, 1, -1)


def qq_points(
    x: Any,
    family: str,
    *,
    confidence: float = 0.95,
    n_resamples: int | None = None,
    block_size: int | None = None,
    rng: Rng = 0,
) -> QQ:
    """Fit ``family`` and pair its quantiles with the sample's.

    The band comes from resamples that are each refitted: it is the same number of standard
    deviations wide at every rank, on the normal scale. By default there are 999 resamples, and
    down to 99 for long samples. Serially dependent values are resampled in blocks, and have no
    band where blocks cannot work. Rounded values are spread over their rounding intervals.
    """
    name = family_name(family)
    values, notes = values_for(x, [name])
    seed = as_seed(rng)
    dependence = serial.dependence(values, block_size)
    notes += dependence.notes("the band uses blocks", "band")
    blocks = serial.resampler(values, dependence.block, seed)
    cells = rounding.cells(values)
    if cells is not None:
        values = unrounding.unrounded(FAMILIES[name], cells, zeros_left_out(x, values), seed)
        notes.append(unrounding.NOTE.format("plot"))
    return band(
        name,
        FAMILIES[name],
        values,
        blocks,
        confidence,
        n_resamples,
        seed,
        notes,
        withheld=dependence.obstacle is not None,
    )


def band(
    name: str,
    family: Family,
    values: np.ndarray,
    blocks: serial.BlockResampler | None,
    confidence: float,
    n_resamples: int | None,
    rng: Rng,
    notes: list[str],
    *,
    withheld: bool,
) -> QQ:
    critical_value(confidence)
    n = len(values)
    ranks = thinned_ranks(n)
    rows = np.sort(values)[None]
    p = family.fit(rows)
    if n_resamples is None:
        n_resamples = int(np.clip(2e7 // n, 99, 999))
    count("n_resamples", n_resamples, 19)
    if withheld:
        low, high = np.full((2, len(ranks)), np.nan)
    else:
        levels = _band_levels(family, p, n, blocks, confidence, n_resamples, as_seed(rng))
        low, high = (family.ppf(level, p) for level in levels)
    theoretical = family.ppf((ranks + 0.5) / n, p)
    return QQ(name, theoretical, rows[0, ranks], low, high, confidence, tuple(notes))


def _band_levels(
    family: Family,
    p: Parameters,
    n: int,
    blocks: serial.BlockResampler | None,
    confidence: float,
    n_resamples: int,
    seed: int,
) -> np.ndarray:
    """The band's lower and upper edge at each rank shown, as values of the fitted F."""

    def resampled_scores(size: int, resampler: serial.BlockResampler | None) -> np.ndarray:
        resamples = refitted_tails(family, p, n, size, seed, resampler, thinned_ranks(n))
        return np.concatenate([_normal_scores(tails) for tails in resamples])

    scores = resampled_scores(n_resamples, blocks)
    centre = scores.mean(0)
    spread = scores.std(0) + 1e-9  # Pareto's minimum does not vary
    if blocks is not None:  # blocks never reach past the sample's extremes; independent draws do
        spread = np.maximum(spread, resampled_scores(99, None).std(0))
    worst = (abs(scores - centre) / spread).max(1)
    if blocks is not None:
        worst *= np.sqrt(blocks.variance_ratios(n_resamples))
    width = np.quantile(worst, confidence, method="weibull") * spread
    return special.ndtr([centre - width, centre + width]).clip(1e-300, 1 - 1e-16)
