"""The fit of effect = prefactor × width^exponent to estimates that may be lost in their noise."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from sgnstats.stats.chaos.effect import SquaredEffect
from sgnstats.stats.samples import critical_value

_STEEPEST = 6.0  # an interval that reaches an exponent of this size is open on that side
_MISFIT_LEVEL = 0.05


@dataclass(frozen=True)
class PowerLaw:
    exponent: float
    ci: tuple[float, float]
    prefactor: float
    misfit_pvalue: float  # small if the effects follow no single power; NaN for two widths


NO_FIT = PowerLaw(np.nan, (np.nan, np.nan), np.nan, np.nan)


def fit_power_law(estimates: Mapping[float, SquaredEffect], confidence: float) -> PowerLaw:
    """Least squares on each estimate's stabilised scale, with a profile interval.

    That scale is logarithmic for a clear effect and linear near zero. So an estimate at or below
    zero still bounds the law, where its logarithm would be undefined or follow the noise floor.
    """
    widths = np.array(list(estimates), float)
    centre = np.exp(np.log(widths).mean())
    points = list(estimates.values())
    observed = np.array([point.stabilised(point.value) for point in points])
    log_sizes = np.log([max(point.value, point.null_variance**0.5) for point in points])

    def best_level(exponent: float) -> tuple[float, float]:
        """The least χ² at this exponent, and log θ at the central width."""
        shape = 2 * exponent * np.log(widths / centre)

        def chi_square(levels: np.ndarray) -> np.ndarray:
            fitted = [
                point.stabilised(np.exp(levels + offset))
                for point, offset in zip(points, shape, strict=True)
            ]
            return np.square(observed[:, None] - fitted).sum(0)

        own_levels = log_sizes - shape
        low, high = own_levels.min() - 5, own_levels.max() + 1
        for _ in range(4):  # nested grids, since χ² need not have one minimum
            levels = np.linspace(low, high, 101)
            values = chi_square(levels)
            best = levels[values.argmin()]
            low, high = best - (high - low) / 100, best + (high - low) / 100
        return float(values.min()), float(best)

    def profile(exponent: float) -> float:
        return best_level(exponent)[0]

    grid = np.arange(-_STEEPEST, _STEEPEST + 0.1, 0.5)
    start = grid[np.argmin([profile(exponent) for exponent in grid])]
    bounds = np.clip([start - 0.5, start + 0.5], -_STEEPEST, _STEEPEST)
    exponent = float(optimize.minimize_scalar(profile, bounds=bounds, method="bounded").x)
    least, level = best_level(exponent)

    n_free = len(points) - 2
    misfit_pvalue = float(special.chdtrc(n_free, least)) if n_free else np.nan
    rise = critical_value(confidence, sum(point.degrees for point in points)) ** 2
    if misfit_pvalue < _MISFIT_LEVEL:  # the scatter about the law then sets the error
        rise = max(rise, critical_value(confidence, n_free) ** 2 * least / n_free)

    def end(limit: float) -> float:
        if profile(limit) <= least + rise:
            return float(np.sign(limit) * np.inf)
        return optimize.brentq(lambda b: profile(b) - least - rise, exponent, limit, xtol=1e-5)

    return PowerLaw(
        exponent=exponent,
        ci=(end(-_STEEPEST), end(_STEEPEST)),
        prefactor=float(np.exp(level / 2) / centre**exponent),
        misfit_pvalue=misfit_pvalue,
    )
