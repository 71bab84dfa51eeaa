"""The effect: the root of the summed four-cycle moments, with its interval and its parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sgnstats.stats.chaos.moments import Breakdown, Shape
from sgnstats.stats.chaos.null import NullLaw
from sgnstats.stats.samples import critical_value

LARGEST_EFFECT = 3**0.5  # three features, each wholly set by its row or its column
# The spread of two runs often passes their own variances by chance, and t(1) would then blow up.
_FEWEST_DEGREES = 4


@dataclass(frozen=True)
class SquaredEffect:
    """An estimate of θ = effect². Chance alone adds nothing to it, so it may be negative."""

    value: float
    null_variance: float  # under independence
    extra_variance: float  # mostly from which rows and columns were drawn
    degrees: float  # of freedom, of the variance
    gaussian_error: float  # the relative error of a part of θ that Gaussian rows or columns make

    @property
    def effect(self) -> float:
        return root(self.value)

    @property
    def variance(self) -> float:
        return self.null_variance + self.extra_variance

    @property
    def _variance_law(self) -> tuple[float, float]:
        """s and c of Var θ̂ = s² + (c θ)². Near θ = 0 a large variance says nothing of c."""
        size = self.value**2 + self.null_variance
        c = float(np.clip(np.sqrt(self.extra_variance / size), 1e-6, 1))
        return float(np.sqrt(self.null_variance + max(self.extra_variance - size, 0))), c

    def stabilised(self, theta: float | np.ndarray) -> np.ndarray:
        """θ on a scale with unit variance, which is linear near 0 and then logarithmic."""
        s, c = self._variance_law
        return np.arcsinh(c * np.asarray(theta) / s) / c

    def interval(self, confidence: float) -> tuple[float, float]:
        """Of the effect."""
        s, c = self._variance_law
        margin = critical_value(confidence, self.degrees)
        # An estimate below zero is no stronger evidence of a small effect than zero is.
        ends = self.stabilised(max(self.value, 0)) + np.array([-margin, margin])
        low, high = np.sinh(np.minimum(c * ends, 50)) * s / c
        # A few rows may all happen to be small. Their part of θ then looks both small and certain,
        # so the upper end lets that part alone vary on the logarithmic scale.
        growth = np.expm1(min(margin * self.gaussian_error, 50)) / self.gaussian_error
        high = max(high, self.value + growth * np.sqrt(self.extra_variance))
        return root(low), max(min(root(high), LARGEST_EFFECT), self.effect)


def root(square: float) -> float:
    return float(np.sqrt(max(square, 0)))


def squared_effect(breakdowns: Sequence[Breakdown], law: NullLaw) -> SquaredEffect:
    """The variance is the jackknife's, over rows and over columns.

    θ̂ is a U-statistic of order 2 in the rows, so they give 4 Var(θ_i) / n, and so do the columns;
    it is of order 4 in a symmetric matrix's vertices. That counts the null variance four times.
    """
    shape = law.shape
    null_mean = float(law.mean[:, 2].sum())
    null_variance = float(law.variance[:, 2].sum())
    by_row = np.sum([part.cycles_by_row for part in breakdowns], axis=0)
    by_column = np.sum([part.cycles_by_column for part in breakdowns], axis=0)
    if law.features.linked is not None:  # the replicas then share their rows and columns
        by_row = by_row.mean(0, keepdims=True)
        by_column = by_column.mean(0, keepdims=True)
    sides = [(16, by_row)] if shape.symmetric else [(4, by_row), (4, by_column)]
    variances = np.array([factor * side.var(ddof=1) / side.size for factor, side in sides])
    degrees = [_degrees_of_variance(side) for _, side in sides]
    extra = max(variances.sum() - 4 * null_variance, 0)
    errors = [np.sqrt(2 * factor / side.size) for factor, side in sides]
    centring = sum(_centring_bias(part, shape) for part in breakdowns)
    estimate = SquaredEffect(
        value=float(by_row.mean() - null_mean - centring),
        null_variance=null_variance,
        extra_variance=float(extra),
        degrees=_satterthwaite(variances.sum() + 1e-9 * null_variance, variances, degrees),
        gaussian_error=float(max(errors)),
    )
    return _allowing_for_spread(estimate, by_row.mean(1))


def _centring_bias(part: Breakdown, shape: Shape) -> float:
    """What standardising by the matrix's own entries adds to a four-cycle moment θ.

    With additive effects of variances r and c, the mean entry has variance v = r / n + c / m.
    Centring then adds -2 (r + c) v, and scaling 2 θ v, to first order.
    """
    rows, columns, cycles = part.moments.clip(0)
    variance = (rows / shape.height + columns / shape.width) / shape.n_replicas
    return -2 * max(rows + columns - cycles, 0) * variance * (2 if shape.symmetric else 1)


def _degrees_of_variance(values: np.ndarray) -> float:
    """Of the χ² law whose relative spread matches that of these values' sample variance."""
    squares = np.square(values - values.mean())
    spread = squares.var() / squares.mean() ** 2 if squares.any() else 0
    return max(2 * (values.size - 1) / max(spread, 2), 1)


def _satterthwaite(
    total: float, variances: Sequence[float] | np.ndarray, degrees: Sequence[float]
) -> float:
    return float(1 / max(np.sum(np.square(np.divide(variances, total)) / degrees), 1e-9))


def _allowing_for_spread(estimate: SquaredEffect, runs: np.ndarray) -> SquaredEffect:
    """Runs may differ by more than their own variances say."""
    excess = runs.var(ddof=1) / len(runs) - estimate.variance if len(runs) > 1 else 0
    if excess <= 0:
        return estimate
    variances = [estimate.variance, excess]
    degrees = _satterthwaite(sum(variances), variances, [estimate.degrees, len(runs) - 1])
    return replace(
        estimate,
        extra_variance=float(estimate.extra_variance + excess),
        degrees=max(degrees, _FEWEST_DEGREES),
    )


def mean_over_seeds(seeds: Sequence[SquaredEffect]) -> SquaredEffect:
    values = np.array([seed.value for seed in seeds])
    estimate = SquaredEffect(
        value=float(values.mean()),
        null_variance=sum(seed.null_variance for seed in seeds) / len(seeds) ** 2,
        extra_variance=sum(seed.extra_variance for seed in seeds) / len(seeds) ** 2,
        degrees=sum(seed.degrees for seed in seeds),
        gaussian_error=float(np.mean([seed.gaussian_error for seed in seeds]) / len(seeds) ** 0.5),
    )
    return _allowing_for_spread(estimate, values)


def mean_over_layers(layers: Sequence[SquaredEffect]) -> SquaredEffect:
    """The layers of one net share their units, so their errors are taken to add up."""
    return replace(
        max(layers, key=lambda layer: layer.variance),
        value=float(np.mean([layer.value for layer in layers])),
        null_variance=sum(layer.null_variance for layer in layers) / len(layers) ** 2,
        extra_variance=float(np.mean(np.sqrt([layer.extra_variance for layer in layers])) ** 2),
    )


def parts(breakdowns: Sequence[Breakdown], null_mean: np.ndarray) -> dict[str, float]:
    """What the effect is made of. Up to chance, the squares of the parts sum to its square."""
    found = np.array([part.moments for part in breakdowns]) - null_mean
    rows, columns, cycles = found[0]
    first = breakdowns[0]
    # A mean's square less its variance estimates the square without bias.
    additive = sum(
        max(mean**2 - side.var(ddof=1) / side.size, 0)
        for mean, side in ((rows, first.same_row), (columns, first.same_column))
        if mean > 0
    )
    return {
        "rows": float(max(rows, 0)),
        "columns": float(max(columns, 0)),
        "low_rank": root(cycles - additive),
        "scale": root(found[1:, 2].sum()),
    }
