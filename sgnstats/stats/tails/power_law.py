"""The power law of a sample's largest values, as ``analyze`` reports it.

The index is Hill's, on a share of the sample that depends on its size alone, so that samples of
one size can be compared. With x₁ ≥ x₂ ≥ ... and an offset c, which is 0 for most samples,

    1/α = ξ = (1/k) Σ log((xᵢ - c) / (xₖ₊₁ - c))  over i ≤ k,   k = min(n/8, 3.2 √n).

The terms Zᵢ = i log((xᵢ - c) / (xᵢ₊₁ - c)) have the same mean. Under a power law they are
independent exponentials (Rényi 1953), and the tests here rest on that. The constants were chosen
by simulation, and docs/calibration.md checks them on other samples.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from sgnstats.stats.tails.estimators import gpd, hill_interval

_BODY_OVER_TAIL = 6  # offsets are fitted to so many times the tail, or to the upper half
_FARTHEST_ORIGIN = 4  # below the minimum, in units of the distance from there to the median
_BIAS_MARGIN = 1.2
_FEWEST_SPIKES = 12
_SPIKES_OVER_TAIL = 3  # spikes are looked for to this depth, within the upper third
_SPIKE_CONTRAST = 2.5  # how many times more slowly spikes fall than the bulk below them
_BEND_LEVEL = 0.02
# Twice the log-likelihood ratio that it takes to accept:
_SPIKES_EVIDENCE = 20  # spikes above a bulk; the split is searched for
_OFFSET_EVIDENCE = 11  # an offset that changes the index: one-sided level 0.0005
_BIAS_EVIDENCE = 2.7  # an offset that only widens the interval: one-sided level 0.05
_FORM_EVIDENCE = 4  # that an offset belongs to the values and not their squares, or the reverse


@dataclass(frozen=True, kw_only=True)
class PowerLaw:
    n_tail: int
    offset: float  # c
    xi: float
    lightest_xi: float  # from the lowest plausible offset; it has the sampling error of ξ
    heaviest_xi: float  # from the highest
    biased_xi: float  # a lower bound as it stands: ξ less its estimated bias
    spacings: np.ndarray  # the Zᵢ, from the lowest plausible offset
    power: int = 1  # the offset is taken from this power of the values
    n_spikes: int = 0  # values that stand apart from the bulk
    n_outliers: int = 0  # the same, if they are too few for an index

    def less_offset(self, x: np.ndarray) -> np.ndarray:
        if not self.offset:
            return x
        return np.maximum(x**self.power - self.offset**self.power, 0) ** (1 / self.power)

    def interval(self, z: float) -> tuple[float, float]:
        """For ξ, at ``z`` standard errors."""
        low, _ = hill_interval(self.lightest_xi, self.n_tail, z)
        _, high = hill_interval(self.heaviest_xi, self.n_tail, z)
        return max(min(float(low), self.biased_xi), 0), float(high)


@dataclass(frozen=True)
class OffsetFit:
    offset: float  # -inf if the tail is lighter than any power law
    evidence: float  # twice the log-likelihood ratio over a rival offset


def common_tail_size(n: int, n_positive: int) -> int:
    return int(min(n_positive / 8, 3.2 * np.sqrt(n)))


def body_size(n: int, k: int) -> int:
    return min(n // 2, _BODY_OVER_TAIL * k)


def log_spacings(descending: np.ndarray, k: int, offset: float) -> np.ndarray:
    """Z₁ to Zₖ. For an offset of -inf, their limit up to a factor: i (xᵢ - xᵢ₊₁)."""
    top = descending[: k + 1]
    gaps = -np.diff(top)
    if np.isfinite(offset):
        gaps = np.log1p(gaps / (top[1:] - offset))
    return np.arange(1, k + 1) * gaps


def falling_faster(spacings: np.ndarray, j: int) -> float:
    """The p-value against the j largest values falling faster than the others.

    Under a power law their share of Σ Zᵢ has the law Beta(j, k - j).
    """
    total = spacings.sum()
    share = spacings[:j].sum() / total if total else 0
    return float(special.betainc(j, len(spacings) - j, min(share, 1)))


def fit_offset(descending: np.ndarray, m: int, rival: float = 0) -> OffsetFit:
    """The likeliest offset of the m largest values.

    A power law with the offset c, above u, is the generalised Pareto law of scale σ = ξ (u - c).
    At its best ξ the log-likelihood is -m (log σ + ξ + 1).
    """
    threshold = descending[m]
    m = int(np.count_nonzero(descending[:m] > threshold))
    if m < 3 or threshold <= rival:
        return OffsetFit(rival, 0)
    free = gpd(descending[:m], threshold)
    assert free.scale is not None
    rival_xi = _xi(descending, m, rival)
    rival_cost = np.log(rival_xi * (threshold - rival)) + rival_xi
    free_cost = np.log(free.scale) + free.xi
    offset = threshold - free.scale / free.xi if free.xi > 0 else -np.inf
    return OffsetFit(offset, 2 * m * (rival_cost - free_cost))


def fit_power_law(descending: np.ndarray, k: int, n_body: int, are_norms: bool) -> PowerLaw:
    """The law of the ``k`` largest values, or of fewer where those would reach into a bulk.

    Other directions add to the square of a norm, so from norms an offset is taken as (x² - c²)^½.
    Taking it from the values would halve the index. Other values may show that they are norms.
    """
    of_values = fit_offset(descending, n_body)
    of_squares = fit_offset(descending**2, n_body)
    is_quadratic = are_norms or of_squares.evidence > of_values.evidence + _FORM_EVIDENCE
    power = 2 if is_quadratic else 1
    powers = descending**power
    n_apart = _count_spikes(powers, min(_SPIKES_OVER_TAIL * k, n_body, len(powers) // 3))
    n_spikes = n_apart if n_apart > _FEWEST_SPIKES else 0
    shifted = _with_offset(powers, k, n_body, of_squares if is_quadratic else of_values, n_spikes)
    if shifted is None:
        law = _without_offset(descending, k, of_values, of_squares)
    else:
        law = replace(
            shifted,
            power=power,
            offset=shifted.offset ** (1 / power),
            xi=shifted.xi / power,
            lightest_xi=shifted.lightest_xi / power,
            heaviest_xi=shifted.heaviest_xi / power,
            biased_xi=shifted.biased_xi / power,
        )
    return replace(law, n_outliers=n_apart - n_spikes)


def _xi(descending: np.ndarray, k: int, offset: float) -> float:
    return float(log_spacings(descending, k, offset).mean()) if np.isfinite(offset) else 0.0


def _without_offset(
    descending: np.ndarray, k: int, fitted: OffsetFit, of_squares: OffsetFit
) -> PowerLaw:
    """Most laws reach their power slowly, which biases Hill's ξ. A fitted offset measures that."""
    plausible = fitted.offset if fitted.evidence > _BIAS_EVIDENCE else 0
    lowest = min(plausible, 0)
    xi = _xi(descending, k, 0)
    corrected = _xi(descending, k, lowest)
    # In Student's law the offset belongs to the squares, and taking it from the values corrects
    # too much. Only where it is shown to belong to the values is the correction an estimate.
    is_additive = fitted.evidence > of_squares.evidence + _FORM_EVIDENCE
    return PowerLaw(
        n_tail=k,
        offset=0,
        xi=xi,
        lightest_xi=corrected if is_additive else xi,
        heaviest_xi=_xi(descending, k, max(plausible, 0)),
        biased_xi=xi - _BIAS_MARGIN * (xi - corrected),
        spacings=log_spacings(descending, k, lowest),
    )


def _with_offset(
    descending: np.ndarray, k: int, n_body: int, fitted: OffsetFit, n_spikes: int
) -> PowerLaw | None:
    """None if the values are best measured from zero."""
    median = descending[len(descending) // 2]
    minimum = descending[-1]
    if descending[k] <= median:
        return None
    if n_spikes:
        return _straight_part(descending, min(k, n_spikes - 1), median, median, median, n_spikes)
    farthest = minimum - _FARTHEST_ORIGIN * (median - minimum)
    is_shown = fitted.offset > 0 and fitted.evidence > _OFFSET_EVIDENCE
    if not is_shown and farthest <= 0:
        return None
    offset = max(fitted.offset, farthest)
    # The fitted offset is uncertain by about its distance from the body, over √m.
    error = (descending[n_body] - offset) / np.sqrt(n_body)
    return _straight_part(descending, k, offset, fitted.offset - error, max(offset, minimum), 0)


def _straight_part(
    descending: np.ndarray, k: int, offset: float, lowest: float, highest: float, n_spikes: int
) -> PowerLaw:
    """Shorten the tail until it no longer bends down into the bulk."""
    spacings = log_spacings(descending, k, offset)
    most = k
    while k > _FEWEST_SPIKES and _bends(spacings[:k], has_gap=bool(n_spikes)):
        k = int(0.9 * k)
    if n_spikes or k < most:
        # The spikes are a sample of their own, whose origin need not be that of the bulk.
        n_own = min(2 * k, most)
        while n_own > k and spacings[k:n_own].max() > 10 * spacings[:k].mean():  # down the gap
            n_own -= 1
        own = fit_offset(descending, n_own, offset)
        if own.evidence > _BIAS_EVIDENCE:
            lowest = min(lowest, own.offset)
    xi = _xi(descending, k, offset)
    return PowerLaw(
        n_tail=k,
        offset=offset,
        xi=xi,
        lightest_xi=_xi(descending, k, lowest),
        heaviest_xi=_xi(descending, k, highest),
        biased_xi=xi,
        spacings=log_spacings(descending, k, lowest),
        n_spikes=n_spikes,
    )


def _bends(spacings: np.ndarray, *, has_gap: bool) -> bool:
    k = len(spacings)
    if has_gap:
        splits = [k - 1, k - 3, 3 * k // 4, k // 2]
        return min(falling_faster(spacings, j) for j in splits) < _BEND_LEVEL
    return min(falling_faster(spacings, j) for j in (k // 2, k // 4)) < _BEND_LEVEL / 10


def _count_spikes(descending: np.ndarray, depth: int) -> int:
    """The split j at which Z₁ to Zⱼ have a far larger mean than the next ones, or 0."""
    median = descending[len(descending) // 2]
    if depth < 3 * _FEWEST_SPIKES or descending[depth] <= median:
        return 0
    sums = log_spacings(descending, depth, median).cumsum()
    splits = np.arange(1, 3 * depth // 4)
    above = sums[splits - 1] / splits
    below = (sums[-1] - sums[splits - 1]) / (depth - splits)
    if not below.all():
        return 0
    above = np.maximum(above, below)  # tied values have no spacings
    common = sums[-1] / depth
    evidence = 2 * (splits * np.log(common / above) + (depth - splits) * np.log(common / below))
    evidence[above < _SPIKE_CONTRAST * below] = 0
    best = evidence.argmax()
    return int(splits[best]) if evidence[best] > _SPIKES_EVIDENCE else 0
