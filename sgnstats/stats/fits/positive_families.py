"""Families on the positive numbers. None has a free location."""

from typing import Any

import numpy as np
from scipy import special, stats

from sgnstats.stats.fits.family import Family, Parameters, Tails, masked, mean, scalars, tails_from
from sgnstats.stats.fits.signed_families import Normal


def _from_hazard(hazard: np.ndarray) -> Tails:
    return np.log(np.maximum(-np.expm1(-hazard), 1e-300)), -hazard


class Lognormal(Normal):
    positive = True

    def fit(self, x: np.ndarray) -> Parameters:
        return super().fit(np.log(x))

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        return super().log_tails(np.log(x), p)

    def for_resampling(self) -> Family:
        return Normal()

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        return stats.lognorm(p[1], 0, np.exp(p[0])), {"mu": p[0], "sigma": p[1]}


class Exponential(Family):
    n_parameters, pivot = 1, "exponential"

    def fit(self, x: np.ndarray) -> Parameters:
        return (mean(x),)

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        return _from_hazard(x / p[0])

    def sample(self, p: Parameters, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        return rng.standard_exponential(shape)

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        return stats.expon(0, *p), {"scale": p[0]}


class Pareto(Family):
    """The likeliest scale is the minimum, where F is 0 and Anderson-Darling is infinite.

    Tests and QQ plots therefore use the unbiased estimates (Stephens), a third and fourth
    parameter here, which put the origin one expected spacing lower.
    """

    pivot = "pareto"
    starts_at_minimum = True

    def fit(self, x: np.ndarray) -> Parameters:
        n, xi = x.shape[1], mean(np.log(x / x[:, :1]))
        return 1 / xi, x[:, :1], xi * n / (n - 1), xi / (n - 1)

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        return _from_hazard((np.log(x / p[1]) + p[3]) / p[2])

    def ppf(self, level: np.ndarray, p: Parameters) -> np.ndarray:
        _, minimum, xi, shift = scalars(p)
        return minimum * np.exp(np.minimum(-xi * np.log1p(-level) - shift, 300))

    def sample(self, p: Parameters, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        return 1 / (1 - rng.random(shape))

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        return stats.pareto(p[0], 0, p[1]), {"alpha": p[0], "scale": p[1]}


class Gamma(Family):
    def fit(self, x: np.ndarray) -> Parameters:
        """Newton's method on log a - digamma(a) = log mean - mean log."""
        centre = mean(x)
        ratio = x / centre
        s = mean(ratio - 1 - np.log(ratio))  # every term is positive, so nothing cancels
        a = (3 - s + np.sqrt((s - 3) ** 2 + 24 * s)) / (12 * s)
        small = a < 1e4  # beyond, this start is more accurate than the equation can be evaluated
        for _ in range(6):
            b = a[small]
            a[small] = 1 / (
                1 / b
                + (np.log(b) - special.digamma(b) - s[small]) / (b - b**2 * special.zeta(2, b))
            )
        return a, centre / a

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        z = x / p[1]
        return tails_from(
            special.gammainc(p[0], z), lambda far: special.gammaincc(masked(p[0], far), z[far])
        )

    def sample(self, p: Parameters, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        return np.maximum(rng.standard_gamma(p[0].item(), shape), 1e-300)

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        return stats.gamma(p[0], 0, p[1]), {"shape": p[0], "scale": p[1]}

    def logpdf(self, x: np.ndarray, p: Parameters) -> np.ndarray:
        """Through Stirling's remainder, as the usual formula cancels for a large shape."""
        a, scale = scalars(p)
        rest = (
            special.gammaln(a) - (a - 0.5) * np.log(a) + a
            if a < 1e4
            else np.log(2 * np.pi) / 2 + 1 / (12 * a)
        )
        ratio = x / (a * scale)
        return np.log(a) / 2 - rest - a * (ratio - 1 - np.log(ratio)) - np.log(x)


class Chi2(Gamma):
    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        return stats.chi2(2 * p[0], 0, p[1] / 2), {"df": 2 * p[0], "scale": p[1] / 2}


class Chi(Gamma):
    """The squares are gamma. The second parameter is the root of their scale."""

    def fit(self, x: np.ndarray) -> Parameters:
        a, scale = super().fit((x / x[:, -1:]) ** 2 + 1e-300)
        return a, np.sqrt(scale) * x[:, -1:]

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        return super().log_tails((x / p[1]) ** 2, (p[0], np.ones(1)))

    def for_resampling(self) -> Family:
        return Gamma()

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        scale = p[1] / 2**0.5
        return stats.chi(2 * p[0], 0, scale), {"df": 2 * p[0], "scale": scale}

    def logpdf(self, x: np.ndarray, p: Parameters) -> np.ndarray:
        z = x / p[1].item()
        return super().logpdf(z**2 + 1e-300, (p[0], np.ones(1))) + np.log(2 * z / p[1].item())


class Weibull(Family):
    pivot = "weibull"

    def fit(self, x: np.ndarray) -> Parameters:
        """Newton's method on the profile score, which is monotone in the shape."""
        logs = np.log(x / x[:, -1:])
        centre, shape = mean(logs), 1.2825 / logs.std(-1, keepdims=True)
        for _ in range(100):
            weights = np.exp(shape * logs)
            total = mean(weights)
            weights *= logs
            first = mean(weights) / total
            second = np.einsum("ij,ij->i", weights, logs)[:, None] / x.shape[1] / total
            step = (first - centre - 1 / shape) / (second - first**2 + 1 / shape**2)
            shape, total = np.maximum(shape - step, shape / 2), total * np.exp(-step * first)
            if (abs(step) < (1e-8 if len(x) == 1 else 1e-4) * shape).all():
                break
        return shape, x[:, -1:] * total ** (1 / shape)

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        return _from_hazard(np.exp(p[0] * np.log(x / p[1])))

    def sample(self, p: Parameters, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        return rng.standard_exponential(shape)

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        return stats.weibull_min(p[0], 0, p[1]), {"shape": p[0], "scale": p[1]}
