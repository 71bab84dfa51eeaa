"""Serial dependence: values logged along a trajectory are not independent draws."""

import numpy as np
from scipy import fft

from sgnstats._checks import count

_DETECTION = 3.5  # standard errors; independent values pass for dependent about once in 1,000
_SCREENED = 1 << 16  # values whose ranks are looked at


def block_length(x: np.ndarray, given: int | None = None) -> int:
    """A length beyond which the values are about independent: 1 unless dependence is found.

    Looks at the autocorrelation of the ranks (drift) and of their distance from the middle
    (bursts). Sorted values have lost their order, and count as independent.
    """
    if given is not None:
        if count("block_size", given) > max(1, len(x) // 4):
            raise ValueError(
                f"block_size={given} leaves fewer than 4 blocks of the {len(x)} values."
            )
        return given
    steps = np.diff(x)
    if len(x) < 40 or (steps >= 0).all() or (steps <= 0).all():
        return 1
    _, inverse, counts = np.unique(x[:_SCREENED], return_inverse=True, return_counts=True)
    ranks = ((counts.cumsum() - counts / 2) / len(inverse))[inverse]
    return min(max(_memory(ranks), _memory(abs(ranks - 0.5))), len(x) // 10)


def _memory(scores: np.ndarray) -> int:
    n, centred = len(scores), scores - scores.mean()
    power = np.sum(centred * centred)
    if power < 1e-12:
        return 1
    near = np.array([np.sum(centred[lag:] * centred[:-lag]) for lag in range(1, 11)]) / power
    if max(near[0], near.sum() / np.sqrt(10)) * np.sqrt(n) < _DETECTION:
        return 1
    size = fft.next_fast_len(2 * n)
    correlation = fft.irfft(abs(fft.rfft(centred, size)) ** 2, size)[:n] / power
    # Geyer's estimate of the integrated time: add pairs of lags while they are positive.
    pairs = correlation[: n // 2 * 2].reshape(-1, 2).sum(1)
    time = 2 * pairs[: np.argmax(np.append(pairs, 0) <= 0)].sum() - 1
    return max(2, int(np.ceil(2 * time)))


def inflation(influence: np.ndarray, block: int) -> tuple[float, float]:
    """By how much dependence widens a standard error, and the degrees of freedom of that.

    ``influence`` is each value's contribution to the estimate, in the order logged.
    """
    n_blocks = len(influence) // block
    if block == 1 or not influence.std():
        return 1.0, np.inf
    sums = influence[: n_blocks * block].reshape(n_blocks, block).sum(1)
    ratio = sums.var(ddof=1) / (block * influence.var())
    # Satterthwaite's degrees of freedom: a few blocks may hold all the extremes.
    squares = (sums - sums.mean()) ** 2
    degrees = 2 * squares.sum() ** 2 / max(np.sum((squares - squares.mean()) ** 2), 1e-300)
    return float(np.sqrt(max(ratio, 1))), float(np.clip(degrees, 2, n_blocks - 1))


class BlockResampler:
    """Resamples with a sample's own serial dependence and any law that is wanted.

    Blocks of the sample's ranks are drawn. Ranks are exactly uniform, so the wanted law's
    quantiles at them follow that law, and wander as the sample does.
    """

    def __init__(self, x: np.ndarray, block: int, seed: int) -> None:
        self.rng = np.random.default_rng([seed, 1])
        self.ranks = np.empty(len(x), dtype=np.int64)
        self.ranks[np.lexsort((self.rng.random(len(x)), x))] = np.arange(len(x))
        self.length = lengthened(block, len(x))

    def sorted_ranks(self, n_resamples: int, size: int) -> np.ndarray:
        n = len(self.ranks)
        starts = self.rng.integers(n, size=(n_resamples, -(-size // self.length), 1))
        places = (starts + np.arange(self.length)).reshape(n_resamples, -1)[:, :size]
        return np.sort(self.ranks.take(places, mode="wrap"))


def lengthened(block: int, n: int) -> int:
    """Resampling cuts the dependence at the edges of blocks, so it takes longer ones."""
    return block if block == 1 else max(block, min(3 * block, n // 10))


def note(block: int, consequence: str) -> list[str]:
    return [f"The values are serially dependent, so {consequence} of {block}."] if block > 1 else []
