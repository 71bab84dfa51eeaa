"""Choose how many of the largest values form the tail, by the double bootstrap.

Danielsson, de Haan, Peng and de Vries (2001), with the constant of Qi (2008). M2 - 2 M1², made
of the moments of the log-excesses, is 0 for an exact power law, and its mean square has its
minimum at a count of the same order as that of Hill's estimator. Two resample sizes then
eliminate the unknown constant.
"""

import numpy as np

MIN_TAIL = 10
_RATIO = 1.04  # between successive counts that are tried
_CONTRADICTION = 4.5  # standard errors
_CAUTION = 0.22  # chosen by simulation; docs/calibration.md checks it on other samples


def bin_edges(descending: np.ndarray) -> np.ndarray:
    """Counts k, about 4% apart, such that exactly k values lie above ``descending[k]``."""
    n = len(descending)
    edges = np.unique(np.geomspace(1, n - 1, int(np.log(n) / np.log(_RATIO))).astype(int))
    # A threshold inside a run of ties would count some of them as excesses of zero.
    edges = np.unique(n - np.searchsorted(descending[::-1], descending[edges], "right"))
    return edges[edges > 0]


def double_bootstrap(
    logs: np.ndarray, rng: np.random.Generator, n_resamples: int = 500
) -> int | None:
    """The tail size for descending ``logs``, or None if the procedure has no answer.

    A resample is held as its counts in narrow bins of rank, so its cost does not grow with n.
    """
    n = len(logs)
    edges = bin_edges(logs)
    if np.count_nonzero(edges >= MIN_TAIL) < 10:
        return None
    shifted, starts = logs[: edges[-1]] - logs[n // 2], np.append(0, edges[:-1])
    widths, cuts = edges - starts, logs[edges] - logs[n // 2]
    first, second = (np.add.reduceat(shifted**power, starts) / widths for power in (1, 2))
    sizes = n / np.sqrt(2), n / 2  # n1, and n2 = n1² / n
    errors = []
    for size in sizes:
        counts = rng.poisson(widths * size / n, (n_resamples, len(edges)))
        total = np.maximum(counts.cumsum(1), 1)
        mean, square = (counts * first).cumsum(1) / total, (counts * second).cumsum(1) / total
        excess, excess_square = mean - cuts, square - 2 * mean * cuts + cuts**2
        errors.append(((excess_square - 2 * excess**2) ** 2).mean(0))
    lowest = int(np.searchsorted(edges, max(MIN_TAIL, np.sqrt(n) / 2)))
    if lowest == len(edges):
        return None
    k1, k2 = (
        _soft_minimum(edges[lowest:], e[lowest:]) * s / n
        for e, s in zip(errors, sizes, strict=True)
    )
    log_k1, log_n1 = np.log(k1), np.log(sizes[0])
    k = min(k1**2 / k2 * (1 - 2 * (log_k1 - log_n1) / log_k1) ** (log_k1 / log_n1 - 1), n)
    # Too long a tail costs more than too short a one, unless the power law holds throughout.
    k = int(np.clip(k * (2 * k / n) ** _CAUTION, edges[lowest], edges[-1]))
    return _consistent(logs, np.append(edges[(edges >= 2 * MIN_TAIL) & (edges < k)], k))


def _consistent(logs: np.ndarray, counts: np.ndarray) -> int:
    """The largest count whose estimate no smaller count's contradicts (after Lepski).

    M2 - 2 M1² can also cross 0 by chance, where a narrow body meets a heavy tail.
    """
    xi = logs[: counts[-1]].cumsum()[counts - 1] / counts - logs[counts]
    error = xi * np.sqrt(abs(1 / counts[:, None] - 1 / counts))
    return int(counts[~np.triu(abs(xi[:, None] - xi) > _CONTRADICTION * error, 1).any(0)][-1])


def _soft_minimum(counts: np.ndarray, errors: np.ndarray) -> float:
    """The centre of the valley. Its very lowest point moves far from sample to sample."""
    weights = counts * ((errors.min() + 1e-300) / (errors + 1e-300)) ** 4
    return float(np.exp(weights @ np.log(counts) / weights.sum()))
