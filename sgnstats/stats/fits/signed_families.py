"""Families on the whole line: normal, Laplace, Student's t and stable."""

from typing import Any

import numpy as np
from scipy import special, stats

from sgnstats.stats.fits.family import Family, Parameters, Tails, masked, mean, scalars, tails_from
from sgnstats.stats.samples import UnusableSample
from sgnstats.stats.stable import stable_law
from sgnstats.stats.stable.regression import MIN_ALPHA, regress


class Normal(Family):
    positive, pivot = False, "normal"

    def fit(self, x: np.ndarray) -> Parameters:
        centre, span = mean(x), x[:, -1:] - x[:, :1]
        z = (x - centre) / span  # squares of the values themselves could overflow
        return centre, span * np.sqrt(np.einsum("ij,ij->i", z, z)[:, None] / x.shape[1])

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        z = (x - p[0]) / p[1]
        cdf, far = special.ndtr(z), abs(z) > 4.5
        cdf[far] = 0.5
        lower, upper = np.log(cdf), np.log(1 - cdf)
        lower[far], upper[far] = special.log_ndtr(z[far]), special.log_ndtr(-z[far])
        return lower, upper

    def sample(self, p: Parameters, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal(shape)

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        return stats.norm(*p), {"loc": p[0], "scale": p[1]}


class Laplace(Family):
    positive, pivot = False, "laplace"

    def fit(self, x: np.ndarray) -> Parameters:
        n = x.shape[1]
        median = mean(x[:, (n - 1) // 2 : n // 2 + 1])
        return median, mean(abs(x - median))

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        z = (x - p[0]) / p[1]
        outer = -abs(z) - np.log(2)
        inner = np.log(1 - np.exp(outer))
        return np.where(z < 0, outer, inner), np.where(z < 0, inner, outer)

    def sample(self, p: Parameters, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        return rng.standard_exponential(shape) - rng.standard_exponential(shape)

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        return stats.laplace(*p), {"loc": p[0], "scale": p[1]}


class StudentT(Family):
    positive, n_parameters = False, 3
    bounds = 0.2, 1000  # of the degrees of freedom

    def fit(self, x: np.ndarray) -> Parameters:
        """Fisher scoring in the location, the log of the scale, and 1/df."""
        n = x.shape[1]
        low, high = x[:, [n // 4]], x[:, [n - 1 - n // 4]]
        loc = mean(x[:, (n - 1) // 2 : n // 2 + 1])
        if not (high > low).all():
            raise UnusableSample("Half of the values are equal, so a t law has no best fit.")
        scale, df = (high - low) / 1.5, np.full_like(loc, 4.0)
        active, pace = np.arange(len(x)), 1.0
        for iteration in range(300):
            v, z = df[active], (x[active] - loc[active]) / scale[active]
            weighted = (v + 1) * z / (v + z * z)
            d_scale = mean(weighted * z) - 1
            d_df = (
                special.digamma((v + 1) / 2)
                - special.digamma(v / 2)
                - mean(np.log1p(z * z / v))
                + d_scale / v
            ) / 2
            i_scale, i_both = 2 * v / (v + 3), -2 / ((v + 1) * (v + 3))
            i_df = (special.zeta(2, v / 2) - special.zeta(2, (v + 1) / 2)) / 4 - (v + 5) / (
                2 * v * (v + 1) * (v + 3)
            )
            step = pace * (d_df - i_both * d_scale / i_scale) / (i_df - i_both**2 / i_scale)
            old = 1 / v
            new = np.clip(
                np.clip(old - step / v**2, old / 3 - 0.05, 2 * old + 0.1),
                1 / self.bounds[1],
                1 / self.bounds[0],
            )
            grow = np.clip((pace * d_scale + i_both * v**2 * (new - old)) / i_scale, -1, 1)
            move = pace * mean(weighted) * (v + 3) / (v + 1)
            loc[active] += move * scale[active]
            scale[active] *= np.exp(grow)
            df[active] = 1 / new
            # Resamples need far fewer digits than the estimate that is reported.
            active = active[
                (abs(move) + abs(grow) + abs(new - old))[:, 0] > (1e-9 if len(x) == 1 else 1e-4)
            ]
            pace = 1 / (1 + iteration // 15)  # full steps can cycle where the law fits badly
            if not len(active):
                break
        return df, loc, scale

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        z = (x - p[1]) / p[2]
        return tails_from(
            special.stdtr(p[0], z), lambda far: special.stdtr(masked(p[0], far), -z[far])
        )

    def sample(self, p: Parameters, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        return rng.standard_t(p[0].item(), shape)

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        return stats.t(*p), {"df": p[0], "loc": p[1], "scale": p[2]}

    def at_bound(self, p: Parameters) -> str | None:
        inside = self.bounds[0] * 1.001 < p[0].item() < self.bounds[1] * 0.999
        return None if inside else f"df lies on its bound, {p[0].item():g}."


class Stable(Family):
    """Fitted by regression on the characteristic function, not by maximum likelihood."""

    positive, n_parameters = False, 4

    def fit(self, x: np.ndarray) -> Parameters:
        fitted = regress(x)
        return tuple(v[:, None] for v in (fitted.alpha, fitted.beta, fitted.loc, fitted.scale))

    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        rows = zip(p[0][:, 0], p[1][:, 0], (x - p[2]) / p[3], strict=True)
        tails = np.array([stable_law.stable_law(a, b).log_tails(z) for a, b, z in rows])
        return tails[:, 0], tails[:, 1]

    def sample(self, p: Parameters, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        return stable_law.sample(p[0].item(), abs(p[1].item()), shape, rng)

    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        alpha, beta, loc, scale = p
        dist = stats.levy_stable(alpha, beta, loc, scale)
        dist.parameterization = "S0"
        return dist, {"alpha": alpha, "beta": beta, "loc": loc, "scale": scale}

    def logpdf(self, x: np.ndarray, p: Parameters) -> np.ndarray:
        alpha, beta, loc, scale = scalars(p)
        return stable_law.stable_law(alpha, beta).logpdf((x - loc) / scale) - np.log(scale)

    def ppf(self, level: np.ndarray, p: Parameters) -> np.ndarray:
        alpha, beta, loc, scale = scalars(p)
        return loc + scale * stable_law.stable_law(alpha, beta).ppf(level)

    def at_bound(self, p: Parameters) -> str | None:
        return None if MIN_ALPHA < p[0].item() < 2 else f"alpha lies on its bound, {p[0].item():g}."
