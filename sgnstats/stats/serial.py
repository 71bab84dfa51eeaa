"""Serial dependence: values logged along a trajectory are not independent draws."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, special

from sgnstats._checks import count

_DETECTION = 3.5  # standard errors; independent values pass for dependent about once in 1,000
_CERTAINTY = 5.0  # standard errors to withhold a test; a few times in 10,000 by chance
_SCREENED = 1 << 16  # values whose ranks are looked at
_MIN_VALUES = 20  # fewer show no dependence
_MIN_STRETCHES = 10  # chosen by simulation; docs/calibration.md checks it on other samples


@dataclass(frozen=True)
class Dependence:
    """What a test needs to know of a series."""

    block: int  # a length beyond which the values are about independent
    obstacle: str | None = None  # why blocks cannot give a valid test, and what to do

    def notes(self, consequence: str, withheld: str = "p-value") -> list[str]:
        if self.obstacle:
            return [f"There is no {withheld}: {self.obstacle}"]
        return note(self.block, consequence)


def dependence(
    x: np.ndarray, given: int | None = None, tested: np.ndarray | None = None
) -> Dependence:
    """The block length, and whether blocks work. A ``given`` length is taken on trust.

    Resampling blocks assumes one law throughout, seen in many independent stretches. Where only
    some values are ``tested``, such as a tail's, the level of the others may shift.
    """
    if given is not None or _has_no_order(x):
        return Dependence(block_length(x, given))
    reach = _reach(x)
    block = _capped(reach, len(x))
    # In a short series, a reach that was found by chance would leave too few stretches.
    if block < reach and _reach(x, _CERTAINTY) > 1:
        return Dependence(
            block,
            f"the values trend or wander slowly, so that the {len(x):,} of them hold too few "
            f"independent stretches: about {max(len(x) // reach, 1)}, where {_MIN_STRETCHES} are needed. "
            "Remove the trend, take differences, or use a longer steady part of the run; "
            "block_size= overrides this.",
        )
    if tested is not None:
        return Dependence(block, dependence(tested).obstacle)
    if _shifts(x):
        return Dependence(
            block,
            "the values trend, as their level or spread differs between early and late ones. "
            "Remove the trend or the warm-up, or use a steady part of the run; "
            "block_size= overrides this.",
        )
    return Dependence(block)


def strongest(found: list[Dependence]) -> Dependence:
    return max(found, key=severity)


def severity(found: Dependence) -> tuple[bool, int]:
    return found.obstacle is not None, found.block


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
    return 1 if _has_no_order(x) else _capped(_reach(x), len(x))


def block_length_about_trend(x: np.ndarray) -> int:
    """The block length of what a smooth curve through the ranks leaves over."""
    if _has_no_order(x):
        return 1
    ranks = _scores(x)[0]
    time = np.linspace(-1, 1, len(x))
    return block_length(ranks - np.polynomial.Legendre.fit(time, ranks, 5)(time))


def is_sorted(x: np.ndarray) -> bool:
    steps = np.diff(x)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _has_no_order(x: np.ndarray) -> bool:
    return len(x) < _MIN_VALUES or is_sorted(x)


def _capped(reach: int, n: int) -> int:
    return min(reach, n // _MIN_STRETCHES)


def _stride(x: np.ndarray) -> int:
    """The step at which the screened values span the whole series."""
    return -(-len(x) // _SCREENED)


def _scores(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mid-ranks between 0 and 1, for the level, and their distance from 1/2, for the spread."""
    _, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
    ranks = ((counts.cumsum() - counts / 2) / len(x))[inverse]
    return ranks, abs(ranks - 0.5)


def _reach(x: np.ndarray, evidence: float = _DETECTION) -> int:
    """The length of one independent stretch. A long series is seen close up and as a whole."""
    close = max(_memory(scores, evidence) for scores in _scores(x[:_SCREENED]))
    stride = _stride(x)
    if stride == 1:
        return close
    whole = max(_memory(scores, evidence) for scores in _scores(x[::stride]))
    return max(close, stride * whole) if whole > 1 else close


def _memory(scores: np.ndarray, evidence: float) -> int:
    """Twice the integrated autocorrelation time, or 1 if the first ten lags show no dependence.

    The sum of the ten is skewed under independence, and must reach ``evidence`` standard errors.
    """
    centred = scores - scores.mean()
    power = np.sum(centred * centred)
    if power < 1e-12:
        return 1
    near = np.array([np.sum(centred[lag:] * centred[:-lag]) for lag in range(1, 11)]) / power
    # Von Neumann's form of the first lag, which loses nothing at the ends of a short series.
    first = 1 - np.sum(np.diff(centred) ** 2) / (2 * power)
    error = 1 / np.sqrt(len(scores))
    if first < _DETECTION * error and near.sum() < evidence * np.sqrt(10) * error:
        return 1
    return max(2, int(np.ceil(2 * _integrated_time(centred))))


def _integrated_time(centred: np.ndarray) -> float:
    """τ = 1 + 2 Σ ρ(lag), over pairs of lags while their sum is positive (Geyer 1992)."""
    n = len(centred)
    size = fft.next_fast_len(2 * n)
    covariance = fft.irfft(abs(fft.rfft(centred, size)) ** 2, size)[:n]
    pairs = covariance[: n // 2 * 2].reshape(-1, 2).sum(1)
    n_positive = np.argmax(np.append(pairs, 0) <= 0)
    return float(2 * pairs[:n_positive].sum() / max(covariance[0], 1e-300) - 1)


def _shifts(x: np.ndarray) -> bool:
    """Whether the ranks before some point differ from those after it, in level or in spread.

    The statistic is the largest standardised cumulative sum, |S_k| / √(σ² τ k (n - k) / n), with
    τ taken about the two means. It sees a slight trend and a short warm-up, which hardly move
    the autocorrelations.
    """
    x = x[:: _stride(x)]
    n = len(x)
    before = np.arange(1, n)
    # Ties are broken at random: one rare value at either end would otherwise pass for a shift.
    ranks = _untied_ranks(x, np.random.default_rng(0))
    # Normal scores give weight to a few extreme values at the start.
    for scores in (special.ndtri((ranks + 0.5) / n), _scores(ranks)[1]):
        centred = scores - scores.mean()
        errors = centred.std() * np.sqrt(before * (n - before) / n)
        standardised = abs(centred.cumsum()[:-1]) / errors
        if standardised.max() > _CERTAINTY:
            parts = np.split(centred, [standardised.argmax() + 1])
            time = _integrated_time(np.concatenate([part - part.mean() for part in parts]))
            if standardised.max() > _CERTAINTY * np.sqrt(max(time, 1)):
                return True
    return False


def _untied_ranks(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    ranks = np.empty(len(x), dtype=np.int64)
    ranks[np.lexsort((rng.random(len(x)), x))] = np.arange(len(x))
    return ranks


def inflation(influence: np.ndarray, block: int) -> tuple[float, float]:
    """By how much dependence widens a standard error, and the degrees of freedom of that.

    ``influence`` is each value's contribution to the estimate, in the order logged.
    """
    block = max(min(block, len(influence) // 4), 1)  # it was found before zeros were left out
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
        self.ranks = _untied_ranks(x, self.rng)
        # Resampling cuts the dependence at the edges of blocks, so it takes longer ones.
        self.length = max(block, _capped(3 * block, len(x)))

    def sorted_ranks(self, n_resamples: int, size: int) -> np.ndarray:
        n = len(self.ranks)
        starts = self.rng.integers(n, size=(n_resamples, -(-size // self.length), 1))
        places = (starts + np.arange(self.length)).reshape(n_resamples, -1)[:, :size]
        return np.sort(self.ranks.take(places, mode="wrap"))

    def variance_ratios(self, n_resamples: int) -> np.ndarray:
        """Draws of the true variance over the one that the blocks show, one for each resample.

        b blocks know a variance only to b - 1 degrees of freedom, so the ratio is
        (b - 1) / χ²(b - 1), as in Student's t. Without it, tests reject twice too often.
        """
        degrees = len(self.ranks) / self.length - 1
        return degrees / self.rng.chisquare(degrees, n_resamples)


def resampler(x: np.ndarray, block: int, seed: int) -> BlockResampler | None:
    """None for independent values, which are drawn afresh."""
    return BlockResampler(x, block, seed) if block > 1 else None


def note(block: int, consequence: str) -> list[str]:
    return [f"The values are serially dependent, so {consequence} of {block}."] if block > 1 else []
