"""The power-law cutoff of Clauset, Shalizi and Newman (2009): the exhaustive search's answer.

For each distinct value as the cutoff, the power law is fitted to the m values from it on, and
its distance is the largest |F(x_i) - i/m| for i = 0, ..., m - 1, as in the authors' code. The
gap at any one point bounds a cutoff's distance from below. So the worst points of the cutoffs
examined so far rule out nearly all others, which are never examined.
"""

from contextlib import suppress

import numpy as np

from sgnstats.stats.samples import UnusableSample
from sgnstats.stats.serial import BlockResampler
from sgnstats.stats.tails.threshold import MIN_TAIL


def gaps(logs: np.ndarray, exponent: float) -> np.ndarray:
    """Empirical minus fitted survival, for the ascending logs of a tail."""
    return 1 - np.arange(len(logs)) / len(logs) - np.exp(exponent * (logs[0] - logs))


def distance(logs: np.ndarray) -> float:
    return float(abs(gaps(logs, 1 / (logs - logs[0]).mean())).max())


def best_cutoff(logs: np.ndarray, longest: float = np.inf) -> tuple[int, float]:
    """Where the best tail of the ascending ``logs`` starts, and its distance."""
    n = len(logs)
    steps = np.diff(logs)
    # Sums of log-excesses from the spacings: all terms are positive, so nothing cancels.
    totals = (steps * np.arange(n - 1, 0, -1))[::-1].cumsum()[::-1]
    start = np.flatnonzero(np.append(True, steps[:-1] > 0) & (totals > 0))
    start = start[(start <= n - MIN_TAIL) & (start >= n - longest)]
    if not len(start):
        raise UnusableSample("There is no usable tail: the largest values are all equal.")
    size = (n - start).astype(float)
    # Columns: start, size, exponent, log of the cutoff, and the lower bound.
    table = [start, size, size / totals[start], logs[start], np.zeros(len(start))]
    best = np.inf
    best_start = 0

    def tighten(point: np.ndarray | int) -> None:
        start, size, exponent, base, bound = table
        inside = slice(None) if np.ndim(point) else slice(np.searchsorted(start, point))
        gap = np.exp(exponent[inside] * (base[inside] - logs[point])) - (n - point) / size[inside]
        np.maximum(bound[inside], abs(gap), out=bound[inside])

    for fraction in (0.3, 0.7):
        tighten(start + (fraction * size).astype(int))
    while len(table[0]):
        i = int(table[4].argmin())
        first = int(table[0][i])
        gap = gaps(logs[first:], table[2][i])
        worst = int(gap.argmin()), int(gap.argmax())
        best, best_start = min((best, best_start), (max(-gap[worst[0]], gap[worst[1]]), first))
        for point in worst:
            tighten(first + point)
        table[4][i] = np.inf
        alive = table[4] <= best + 1e-15
        table = [column[alive] for column in table]
    return best_start, float(best)


def bootstrap_distances(
    logs: np.ndarray,
    start: int,
    search: bool,
    n_resamples: int,
    rng: np.random.Generator,
    blocks: BlockResampler | None,
    longest: float,
) -> np.ndarray:
    """Distances of samples with this body and a true power-law tail, each fitted afresh."""
    n = len(logs)
    m = n - start
    xi = (logs[start:] - logs[start]).mean()
    out = np.full(n_resamples, np.inf)  # a resample without a usable tail counts as far
    for i in range(n_resamples):
        if blocks is not None:
            ranks = blocks.sorted_ranks(1, n)[0]
            body = logs[ranks[ranks < start]]
            above = ranks[ranks >= start]
            excess = np.sort(-np.log((n - above - rng.random(len(above))) / m))
        else:
            in_tail = rng.binomial(n, m / n) if search else m
            body = logs[np.sort(rng.integers(max(start, 1), size=(n - in_tail) * search))]
            excess = np.sort(rng.standard_exponential(in_tail))
        tail = logs[start] + xi * excess
        if search:
            with suppress(UnusableSample):
                out[i] = best_cutoff(np.concatenate([body, tail]), longest)[1]
        elif len(tail) > 1:
            out[i] = distance(tail)
    return out if blocks is None else out * np.sqrt(blocks.variance_ratios(n_resamples))
