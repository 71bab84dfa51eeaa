"""The points of a QQ plot, with a simultaneous band that allows for fitting."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from sgnstats._checks import Rng, as_seed, count
from sgnstats.stats import serial
from sgnstats.stats.fits.family import Family, Tails
from sgnstats.stats.fits.fitting import FAMILIES, family_name, values_for
from sgnstats.stats.fits.goodness import refitted_tails
from sgnstats.stats.samples import critical_value, thinned_ranks


@dataclass(frozen=True)
class QQ:
    """A sample from the family lies wholly between ``low`` and ``high`` with this confidence."""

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
    down to 99 for long samples. Serially dependent values are resampled in blocks.
    """
    name = family_name(family)
    values, notes = values_for(x, [name])
    return band(
        name,
        FAMILIES[name],
        values,
        serial.block_length(values, block_size),
        confidence,
        n_resamples,
        rng,
        notes,
    )


def band(
    name: str,
    family: Family,
    values: np.ndarray,
    block: int,
    confidence: float,
    n_resamples: int | None,
    rng: Rng,
    notes: list[str],
) -> QQ:
    critical_value(confidence)
    n, ranks, rows, seed = (
        len(values),
        thinned_ranks(len(values)),
        np.sort(values)[None],
        as_seed(rng),
    )
    n_resamples = (
        int(np.clip(2e7 // n, 99, 999))
        if n_resamples is None
        else count("n_resamples", n_resamples, 19)
    )
    p, blocks = family.fit(rows), serial.BlockResampler(values, block, seed) if block > 1 else None
    notes = notes + serial.note(block, "the band uses blocks")
    scores = np.concatenate(
        [_normal_scores(t) for t in refitted_tails(family, p, n, n_resamples, seed, blocks, ranks)]
    )
    centre, spread = scores.mean(0), scores.std(0) + 1e-9  # Pareto's minimum does not vary
    if blocks is not None:  # blocks never reach past the sample's extremes; independent draws do
        free = np.concatenate(
            [_normal_scores(t) for t in refitted_tails(family, p, n, 99, seed, None, ranks)]
        )
        spread = np.maximum(spread, free.std(0))
    worst = (abs(scores - centre) / spread).max(1)
    width = np.quantile(worst, confidence, method="weibull") * spread
    low, high = (
        family.ppf(special.ndtr(centre + side * width).clip(1e-300, 1 - 1e-16), p)
        for side in (-1, 1)
    )
    return QQ(
        name, family.ppf((ranks + 0.5) / n, p), rows[0, ranks], low, high, confidence, tuple(notes)
    )
