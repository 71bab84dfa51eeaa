"""The law of the moments under independence, and the one statistic that combines them."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from sgnstats.stats.chaos.features import Features
from sgnstats.stats.chaos.moments import Shape, moments

SHUFFLED_UP_TO = 5_000  # entries
_LUMPY_SHUFFLED_UP_TO = 100_000
_FEW_PRODUCTS = 10  # below so many that matter, a sum is lumpy and far from its limit law
_THIN = 1.5  # the cycles' skewness with 2 or 3 rows, where they depend on the columns' moment
_N_PILOT = 30  # shuffles that give the means and variances, given labels or linked replicas
_BATCH = 200_000  # entries shuffled at a time
_ALLOWANCE = 2.0  # normal scores down to minus this count as no evidence


@dataclass(frozen=True)
class NullLaw:
    """Arrays are (feature, moment). A symmetric matrix's second moment repeats its first."""

    features: Features
    shape: Shape
    mean: np.ndarray
    variance: np.ndarray
    skewness: np.ndarray
    is_lumpy: np.ndarray
    is_estimated: bool  # the means and variances, from the pilot

    @property
    def is_shuffled(self) -> bool:
        limit = _LUMPY_SHUFFLED_UP_TO if self.is_lumpy.any() else SHUFFLED_UP_TO
        return self.shape.n_entries <= limit

    def scores(self, found: np.ndarray) -> np.ndarray:
        """Moments (..., feature, moment) on the scale of a standard normal."""
        z = (found - self.mean) / np.sqrt(self.variance)
        # Wilson and Hilferty's (1931) cube root, for the gamma law with this skewness.
        skew = self.skewness
        scores = (np.cbrt(1 + skew * z / 2) - 1) * 6 / skew + skew / 6
        if self.is_shuffled:
            return scores
        # Cantelli's inequality, P(Z ≥ z) ≤ 1 / (1 + z²), holds for any law.
        bounded = np.sign(z) * -special.ndtri(np.minimum(1 / (1 + z**2), 0.5))
        return np.where(self.is_lumpy, bounded, scores)

    def statistic(self, found: np.ndarray) -> np.ndarray:
        return self._combined(self.scores(found))

    def draws(self, n_resamples: int, rng: np.random.Generator) -> np.ndarray:
        """The statistic of shuffled entries. In the limit its scores are independent."""
        if self.is_shuffled:
            return self.statistic(_shuffled_moments(self.features, self.shape, n_resamples, rng))
        size = (n_resamples, *self.mean.shape)
        if self.is_estimated:  # a new normal value, standardised by the pilot, is Student's t
            return self._combined(rng.standard_t(_N_PILOT - 1, size) * np.sqrt(1 + 1 / _N_PILOT))
        return self._combined(rng.standard_normal(size))

    def _combined(self, scores: np.ndarray) -> np.ndarray:
        """Dependence on rows and columns raises the moments. Only constraints can lower them."""
        evidence = np.maximum(scores, 0) ** 2 + np.minimum(scores + _ALLOWANCE, 0) ** 2
        return (evidence[..., ::2] if self.shape.symmetric else evidence).sum((-2, -1))


def null_law(features: Features, shape: Shape, rng: np.random.Generator) -> NullLaw:
    """Distinct products of independent centred features are uncorrelated, with variance 1.

    Three of them have a non-zero mean product only if each entry occurs twice (a triangle of
    pairs, or the three cycles of K_{2,3} or K_4) or all three are the same product.
    """
    is_linked = features.linked is not None  # at worst, such replicas are copies of one
    n = shape.n_entries
    n_products = (replace(shape, n_replicas=1) if is_linked else shape).n_products
    lengths = np.array([shape.row_length, shape.column_length])
    third, fourth = _third_and_fourth_moments(features)
    n_factors = np.array([2, 2, 4])

    # Centring by the entries' own mean costs the pairs one degree of freedom.
    neighbours = (lengths - 1) * (2 if shape.symmetric else 1)
    n_free = n_products - np.append(neighbours**2 / 2, 0)
    mean = np.tile([-1 / (n - 1), -1 / (n - 1), 0], (len(third), 1))
    variance = np.tile(n_free / n_products**2, (len(third), 1))
    sides = shape.height + shape.width
    cycle_triples = 2 * sides - (14 if shape.symmetric else 8)
    triples = np.append(2 * (lengths - 2), cycle_triples)
    skewness = (triples + third[:, None] ** n_factors) / np.sqrt(n_free)

    is_lumpy = n_products / fourth[:, None] ** n_factors < _FEW_PRODUCTS
    is_lumpy[:, 2] |= skewness[:, 2] > _THIN
    is_estimated = is_linked or len(features.cell_sizes) > 1 or features.trend_bases is not None
    if is_estimated:
        pilot = _shuffled_moments(features, shape, _N_PILOT, rng)
        mean = pilot.mean(0)
        variance = np.maximum(pilot.var(0, ddof=1), 1e-6 * variance)
    return NullLaw(
        features=features,
        shape=shape,
        mean=mean,
        variance=variance,
        skewness=skewness.clip(1e-4, 3),
        is_lumpy=is_lumpy,
        is_estimated=is_estimated,
    )


def _third_and_fourth_moments(features: Features) -> np.ndarray:
    standardised = []
    for psi in features.values:
        squares = np.square(psi)
        second, third, fourth = (
            part.mean(dtype=np.float64) for part in (squares, squares * psi, squares * squares)
        )
        standardised.append([third / second**1.5, fourth / second**2])
    return np.transpose(standardised)


def _shuffled_moments(
    features: Features, shape: Shape, n_shuffles: int, rng: np.random.Generator
) -> np.ndarray:
    """As (shuffle, feature, moment)."""
    batch = max(_BATCH // features.slots.size, 1)
    parts = []
    for start in range(0, n_shuffles, batch):
        shuffled = features.shuffled(min(batch, n_shuffles - start), rng)
        parts.append(np.stack([moments(psi, shape) for psi in shuffled], axis=1))
    return np.concatenate(parts)
