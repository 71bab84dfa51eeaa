"""Goodness-of-fit statistics, and their law when the parameters are fitted."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sgnstats.stats.fits.family import Family, Parameters, Tails
from sgnstats.stats.samples import thinned_ranks
from sgnstats.stats.serial import BlockResampler

STATISTICS = ("ad", "ks", "cvm")
# The scaled statistics have all but reached their limit law at this size, so larger samples are
# compared with resamples of this size.
MAX_RESAMPLE_SIZE = 2000
_BLOCK = 1 << 16  # values at a time, so that they stay in the cache


def statistic(name: str, tails: Tails) -> np.ndarray:
    """Anderson-Darling, Kolmogorov-Smirnov or Cramér-von Mises, for each sorted row."""
    lower, upper = tails
    n = lower.shape[-1]
    middle = (np.arange(n) + 0.5) / n
    if name == "ad":
        return -n - 2 * (
            np.einsum("...i,i", lower, middle) + np.einsum("...i,i", upper, 1 - middle)
        )
    gap = np.exp(lower) - middle
    if name == "ks":
        return abs(gap).max(-1) + 0.5 / n
    return np.einsum("...i,...i", gap, gap) + 1 / (12 * n)


def scaled(name: str, value: Any, n: int) -> Any:
    """A statistic on the scale on which it can be compared between sample sizes."""
    return value * np.sqrt(n) + 1 / (6 * np.sqrt(n)) if name == "ks" else value


def refitted_tails(
    family: Family,
    p: Parameters,
    n: int,
    n_resamples: int,
    seed: int,
    blocks: BlockResampler | None = None,
    ranks: np.ndarray | slice = slice(None),
) -> Iterator[Tails]:
    """Samples from the fitted law, each under its own refitted law, at the given ranks."""
    family, rng, step = family.for_resampling(), np.random.default_rng(seed), max(2, _BLOCK // n)
    table = None if blocks is None else quantiles(family, p, len(blocks.ranks))
    for start in range(0, n_resamples, step):
        size = min(step, n_resamples - start)
        if blocks is None or table is None:
            rows = family.sample(p, (size, n), rng)
            rows.sort()
        else:
            rows = table[blocks.sorted_ranks(size, n)]
        yield family.log_tails(rows[:, ranks], family.fit(rows))


def quantiles(family: Family, p: Parameters, n: int) -> np.ndarray:
    """At the middle of each of n ranks. They are smooth, so most of a long run are interpolated."""
    ranks = thinned_ranks(n, 200, 2000)
    return np.interp(np.arange(n), ranks, family.ppf((ranks + 0.5) / n, p))


def null_statistics(
    family: Family,
    p: Parameters,
    name: str,
    n: int,
    n_resamples: int,
    seed: int,
    blocks: BlockResampler | None = None,
) -> np.ndarray:
    size = min(n, max(MAX_RESAMPLE_SIZE, 0 if blocks is None else 10 * blocks.length))
    resamples = refitted_tails(family, p, size, n_resamples, seed, blocks)
    null = scaled(name, np.concatenate([statistic(name, tails) for tails in resamples]), size)
    if blocks is None:
        return null
    ratios = blocks.variance_ratios(n_resamples)
    return null * (np.sqrt(ratios) if name == "ks" else ratios)  # the others are sums of squares
