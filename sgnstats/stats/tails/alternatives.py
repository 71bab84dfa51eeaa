"""Likelihood-ratio tests of a power-law tail against other laws above the same cutoff."""

import numpy as np
from scipy import optimize, special

from sgnstats.stats import serial

ALTERNATIVES = ("lognormal", "exponential", "truncated_power_law")


def lognormal_tail(t: np.ndarray) -> np.ndarray:
    """In t = log(x / cutoff) it is a truncated normal law, whose limit is the power law."""
    ratio = np.mean(t**2) / t.mean() ** 2

    def log_density(a: float) -> np.ndarray:  # a: the cutoff, in standard deviations
        # The best 1 / sigma solves a quadratic.
        s = (np.sqrt(a**2 + 4 * ratio) - a) / (2 * ratio * t.mean())
        log_mass = np.log(special.erfcx(a / np.sqrt(2)) * np.sqrt(np.pi / 2))
        return np.log(s) - a * s * t - (s * t) ** 2 / 2 - log_mass

    found = optimize.minimize_scalar(lambda v: -log_density(np.sinh(v)).sum(), bounds=(-4, 8))
    return log_density(np.sinh(found.x))


def _exponential(t: np.ndarray) -> np.ndarray:
    excess = np.expm1(t)
    return t - np.log(excess.mean()) - excess / excess.mean()


def _truncated_power_law(t: np.ndarray) -> np.ndarray:
    """Density proportional to x^-(1 + a) exp(-rate x), normalised by quadrature in log t."""
    grid = np.arange(-25, 0, 0.02) + np.log(min(t.max() + 60, 700))
    nodes, mean, mean_excess = np.exp(grid), t.mean(), np.expm1(t).mean()

    def log_mass(a: float, rate: float) -> float:
        exponents = grid - a * nodes - rate * np.expm1(nodes)
        return exponents.max() + np.log(np.exp(exponents - exponents.max()).sum() * 0.02)

    def cost(v: np.ndarray) -> float:
        return v[0] + np.exp(v[1]) + log_mass(v[0] / mean, np.exp(v[1]) / mean_excess)

    options = {"xatol": 1e-6, "fatol": 1e-12}
    v = optimize.minimize(
        cost, [0.9, -2], method="Nelder-Mead", bounds=[(None, None), (-30, 10)], options=options
    ).x
    a, rate = v[0] / mean, np.exp(v[1]) / mean_excess
    return -a * t - rate * np.expm1(t) - log_mass(a, rate)


def likelihood_ratios(
    t: np.ndarray, in_tail: np.ndarray, dependence: serial.Dependence
) -> dict[str, tuple[float, float]]:
    """For each alternative, the log-likelihood ratio (positive favours the power law) and p.

    The exponential is a separate family and gets Vuong's test. The other two have the power law
    on their boundary, so twice the ratio is an even mixture of 0 and χ²(1) under it.
    """
    power_law = -np.log(t.mean()) - t / t.mean()
    laws = lognormal_tail, _exponential, _truncated_power_law
    out = {}
    for name, law in zip(ALTERNATIVES, laws, strict=True):
        difference = power_law - law(t)
        ratio = float(difference.sum())
        influence = np.zeros(len(in_tail))
        influence[in_tail] = difference - difference.mean()
        wider, degrees = serial.inflation(influence, dependence.block)
        if name == "exponential":
            error = wider * difference.std() * np.sqrt(len(t))
            pvalue = 2 * special.stdtr(degrees, -abs(ratio) / error)
        else:
            ratio = min(ratio, 0.0)
            pvalue = special.stdtr(degrees, -np.sqrt(-2 * ratio) / wider) if ratio < -1e-6 else 1
        out[name] = ratio, np.nan if dependence.obstacle else float(pvalue)
    return out
