"""The double bootstrap as Danielsson, de Haan, Peng and de Vries (2001) give it.

Unlike the default threshold, it draws whole resamples, so its cost grows with n.
"""

import numpy as np

_N_RESAMPLES = 500


def tail_size(logs: np.ndarray, rng: np.random.Generator) -> int:
    """k = k1² / k2 · (log k1 / (2 log n1 - log k1))^(2 (log n1 - log k1) / log n1).

    ``logs`` is descending. The resamples have n1 = n / √2 and n2 = n1² / n values.
    """
    n = len(logs)
    n1 = int(n / np.sqrt(2))
    k1 = _best_size(logs, n1, rng)
    k2 = _best_size(logs, n1**2 // n, rng)
    log_k1 = np.log(k1)
    log_n1 = np.log(n1)
    factor = (log_k1 / (2 * log_n1 - log_k1)) ** (2 * (log_n1 - log_k1) / log_n1)
    return min(round(k1**2 / k2 * factor), n - 1)


def _best_size(logs: np.ndarray, size: int, rng: np.random.Generator) -> int:
    """The k ≥ 2 with the least mean of (M2 - 2 M1²)² over resamples of this size."""
    k = np.arange(1, size)
    total = np.zeros(size - 1)
    for _ in range(_N_RESAMPLES):
        resample = logs[np.sort(rng.integers(len(logs), size=size))]
        cuts = resample[1:]
        mean = resample[:-1].cumsum() / k
        mean_square = (resample[:-1] ** 2).cumsum() / k
        first = mean - cuts
        second = mean_square - 2 * mean * cuts + cuts**2
        total += (second - 2 * first**2) ** 2
    return int(k[1:][total[1:].argmin()])
