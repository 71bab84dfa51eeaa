"""Error rates of the tests, intervals and verdict, as tables for docs/calibration.md.

    python -m benchmarks.calibration [--scale 0.1] [SECTION ...]

Each repetition is seeded by its row's name and its number, so any part can be rerun alone.
"""

import argparse
import logging
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import signal, special

import sgnstats as sgn
from benchmarks.repeats import percent, repeat
from benchmarks.timing import header, row
from sgnstats.stats.fits.qq import qq_points
from sgnstats.stats.stable import stable_law
from sgnstats.stats.tails.index import METHODS
from sgnstats.store.schema import noise_dataset

Rng = np.random.Generator
# A Monte Carlo test has level 5% with any number of resamples that is a multiple of 20, less one.
# More resamples than this add power but leave the rate of false rejections as it is.
RESAMPLES = 99

LAWS: dict[str, Callable[[Rng, int], np.ndarray]] = {
    "Gaussian": lambda g, n: g.normal(size=n),
    "exponential": lambda g, n: g.exponential(size=n),
    "lognormal, σ = 1": lambda g, n: g.lognormal(0, 1, n),
    "t(3)": lambda g, n: g.standard_t(3, n),
    "t(1.3)": lambda g, n: g.standard_t(1.3, n),
    "Pareto(1.3)": lambda g, n: g.pareto(1.3, n) + 1,
    "Pareto(2)": lambda g, n: g.pareto(2, n) + 1,
    "stable(1.3)": lambda g, n: stable_law.sample(1.3, 0, (n,), g),
    "Fréchet(2)": lambda g, n: g.exponential(size=n) ** -0.5,
    "Burr(c = 2, k = 1)": lambda g, n: g.pareto(1, n) ** 0.5,
    "Burr(c = 1, k = 2)": lambda g, n: g.pareto(2, n),
    "Pareto(2), AR(1) with ρ = 0.9": lambda g, n: special.ndtr(ar1(g, n, 0.9)) ** -0.5,
    "chi²(5)": lambda g, n: g.chisquare(5, n),
    "chi(40)": lambda g, n: np.sqrt(g.chisquare(40, n)),
    "gamma(0.5)": lambda g, n: g.gamma(0.5, size=n),
    "Weibull(1.5)": lambda g, n: g.weibull(1.5, n),
    "Laplace": lambda g, n: g.laplace(size=n),
}
INDEX = {
    "Pareto(2)": 2,
    "t(3)": 3,
    "t(1.3)": 1.3,
    "Fréchet(2)": 2,
    "Burr(c = 2, k = 1)": 2,
    "Burr(c = 1, k = 2)": 2,
    "stable(1.3)": 1.3,
    "Pareto(2), AR(1) with ρ = 0.9": 2,
}
# For the estimators that allow for any shape: ξ, the sample size, and the law.
SHAPES: dict[str, tuple[float, int, Callable[[Rng, int], np.ndarray]]] = {
    **{law: (1 / INDEX[law], 10_000, LAWS[law]) for law in list(INDEX)[:7]},
    "Pareto(2) + 10": (0.5, 10_000, lambda g, n: g.pareto(2, n) + 11),
    "exponential": (0, 10_000, LAWS["exponential"]),
    "Gaussian": (0, 10_000, LAWS["Gaussian"]),
    "uniform": (-1, 10_000, lambda g, n: g.random(n)),
    "Barabási-Albert degrees, n = 100,000": (0.5, 100_000, lambda g, n: degrees(g, n)),
    "Zipf(2.5), n = 100,000": (1 / 1.5, 100_000, lambda g, n: g.zipf(2.5, n)),
    "Barabási-Albert degrees, n = 1,000,000": (0.5, 1_000_000, lambda g, n: degrees(g, n)),
}
# The tail index, and 3,000 rounded values.
ROUNDED: dict[str, tuple[float, Callable[[Rng], np.ndarray]]] = {
    "Zipf(4)": (3, lambda g: g.zipf(4, 3000)),
    "Zipf(2.3)": (1.3, lambda g: g.zipf(2.3, 3000)),
    "Pareto(3), rounded down": (3, lambda g: np.floor(g.pareto(3, 3000) + 1)),
    "Pareto(1.5), rounded up": (1.5, lambda g: np.ceil(g.pareto(1.5, 3000) + 1)),
    "t(3), rounded to integers": (3, lambda g: g.standard_t(3, 3000).round()),
    "Pareto(2), one decimal": (2, lambda g: (g.pareto(2, 3000) + 1).round(1)),
    "Pareto(2), one significant digit": (2, lambda g: significant(g.pareto(2, 3000) + 1, 1)),
}
NULLS = {
    "normal": "Gaussian",
    "lognormal": "lognormal, σ = 1",
    "pareto": "Pareto(2)",
    "chi2": "chi²(5)",
    "chi": "chi(40)",
    "gamma": "gamma(0.5)",
    "exponential": "exponential",
    "weibull": "Weibull(1.5)",
    "t": "t(3)",
    "laplace": "Laplace",
    "stable": "stable(1.3)",
}


def ar1(g: Rng, n: int, rho: float = 0.7) -> np.ndarray:
    """Standard normal values with autocorrelation ``rho``."""
    return signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], g.normal(size=n + 200))[200:]


def degrees(g: Rng, n: int) -> np.ndarray:
    """The limit law of a Barabási-Albert graph's degrees: P(D ≥ d) = 12 / (d (d + 1)) for m = 3."""
    return np.floor((np.sqrt(1 + 48 / (1 - g.random(n))) - 1) / 2)


def significant(x: np.ndarray, digits: int, base: int = 10) -> np.ndarray:
    last_place = float(base) ** (np.floor(np.log(x) / np.log(base)) - digits + 1)
    return np.round(x / last_place) * last_place


def _fit(family: str, n: int, statistic: str, g: Rng) -> float:
    return sgn.fit(
        LAWS[NULLS[family]](g, n), family, statistic=statistic, n_resamples=RESAMPLES, rng=g
    ).pvalue


def _outside_band(family: str, g: Rng) -> float:
    points = qq_points(LAWS[NULLS[family]](g, 200), family, rng=g)
    return float(
        (
            (points.low <= points.observed * (1 + 1e-9))
            & (points.observed <= points.high * (1 + 1e-9))
        ).all()
    )


def _exact_baseline(g: Rng) -> float:
    spectrum = 1 / np.arange(1, 13) ** 1.5
    norms = np.sqrt(g.chisquare(1, (300, 12)) @ spectrum)
    attrs = {"n_examples": 12, "sampling": "with replacement", "batch_size": 1, "reduction": "mean"}
    noise = noise_dataset({"norm": norms, "spectrum": spectrum}, {}, attrs)
    return sgn.gaussian_baseline(noise, n_resamples=RESAMPLES, rng=g).pvalue


def _vectors(g: Rng, n: int, width: int, scales: float = 1) -> np.ndarray:
    return g.normal(size=(n, width)) * g.lognormal(0, scales, width)


def _scalars(g: Rng) -> list[np.ndarray]:
    return [g.normal(size=100), g.exponential(size=100), 1e-4 * g.standard_t(2, 100), g.random(100)]


def _correlated_columns(g: Rng) -> list[np.ndarray]:
    return [g.normal(size=(100, 5)) + 2 * g.normal(size=(100, 1)) for _ in range(3)]


def _independence(method: str, data: Callable[[Rng], list[np.ndarray]], g: Rng) -> float:
    return sgn.independence_test(*data(g), method=method, n_resamples=RESAMPLES, rng=g).pvalue


def _ratio(alternative: str, g: Rng) -> float:
    result = sgn.tail_index(LAWS["Pareto(2)"](g, 1000), "plfit", threshold=1, compare=True)
    ratio, pvalue = result.likelihood_ratios[alternative]
    return pvalue if ratio < 0 else 1


def tests() -> dict[str, Callable[[Rng], float]]:
    """Each gives a p-value under a true null."""
    quick = {"n_resamples": RESAMPLES}
    found: dict[str, Callable[[Rng], float]] = {
        f"`fit`, {f}, n = 200": partial(_fit, f, 200, "ad") for f in NULLS
    }
    found["`fit`, lognormal, n = 20,000"] = partial(_fit, "lognormal", 20_000, "ad")
    found["`fit`, Weibull, KS, n = 20,000"] = partial(_fit, "weibull", 20_000, "ks")
    found["`fit`, chi², Cramér-von Mises, n = 30"] = partial(_fit, "chi2", 30, "cvm")
    found["`fit`, normal, AR(1) with ρ = 0.7, n = 1,000"] = lambda g: (
        sgn.fit(ar1(g, 1000), "normal", rng=g, **quick).pvalue
    )
    found["QQ band left, lognormal, n = 200"] = partial(_outside_band, "lognormal")
    found["QQ band left, Pareto, n = 200"] = partial(_outside_band, "pareto")
    found["plfit, cutoff searched, Pareto, n = 200"] = lambda g: (
        sgn.tail_index(LAWS["Pareto(2)"](g, 200), "plfit", rng=g, **quick).pvalue
    )
    found["plfit, cutoff given, Pareto, n = 200"] = lambda g: (
        sgn.tail_index(LAWS["Pareto(2)"](g, 200), "plfit", threshold=1, rng=g, **quick).pvalue
    )
    for alternative in ("lognormal", "truncated_power_law", "exponential"):
        found[f"power law against {alternative.replace('_', ' ')}, n = 1,000"] = partial(
            _ratio, alternative
        )
    found["Gaussian baseline, exact covariance, n = 300"] = _exact_baseline
    for width in (8, 400):
        found[f"Gaussian baseline, estimated, 200 × {width}"] = lambda g, w=width: (
            sgn.gaussian_baseline(_vectors(g, 200, w), rng=g, **quick).pvalue
        )
    found["`normality_test`, 200 × 1,000, equal scales"] = lambda g: (
        sgn.normality_test(_vectors(g, 200, 1000, 0), rng=g).pvalue
    )
    found["`normality_test`, 200 × 8, unequal scales"] = lambda g: (
        sgn.normality_test(_vectors(g, 200, 8), rng=g).pvalue
    )
    for method in ("dhsic", "dhsic-gamma", "multivariance"):
        found[f"{method}, 4 scalars, n = 100"] = partial(_independence, method, _scalars)
        found[f"{method}, 3 vectors of 5 correlated columns, n = 100"] = partial(
            _independence, method, _correlated_columns
        )
    found["dhsic, 2 AR(1) series, n = 400"] = partial(
        _independence, "dhsic", lambda g: [ar1(g, 400), ar1(g, 400)]
    )
    return found


def rejections(times: int) -> None:
    header("Test and true null", "Rejected at 5%")
    for name, trial in tests().items():
        row([name, percent(repeat(name, trial, times) <= 0.05)])


def _decay(g: Rng, n: int) -> np.ndarray:
    return np.sqrt(g.chisquare(20, n)) * np.arange(1, n + 1) ** -0.3


def _trajectory_tests(series: Callable[[Rng], np.ndarray], g: Rng) -> list[float]:
    quick = {"n_resamples": 39, "rng": g}
    x = series(g)
    y = series(g)
    points = qq_points(x, "normal", n_resamples=199, rng=g)
    outside = ((points.observed < points.low) | (points.observed > points.high)).any()
    vectors = np.stack([x, y], axis=1)
    pareto = special.ndtr(-x) ** -2.0  # Pareto(0.5) where x is standard normal
    return [
        sgn.independence_test(x, y, **quick).pvalue,
        sgn.fit(x, "normal", **quick).pvalue,
        np.nan if np.isnan(points.low).all() else float(not outside),
        sgn.gaussian_baseline(vectors, **quick).pvalue,
        sgn.normality_test(vectors, n_projections=3, rng=g).pvalue,
        sgn.tail_index(pareto, "plfit", threshold=1, **quick).pvalue,
    ]


def _level(pvalues: np.ndarray) -> str:
    """Rejections among all samples, and in brackets the share of samples that have a p-value."""
    return f"{percent(pvalues <= 0.05)} ({np.mean(np.isfinite(pvalues)):.0%})"


def trajectories(times: int) -> None:
    series: dict[str, Callable[[Rng], np.ndarray]] = {
        f"ρ = {rho}, n = {n:,}": partial(ar1, n=n, rho=rho)
        for n, rhos in {
            30: (0, 0.9),
            100: (0.5, 0.8),
            300: (0.3, 0.8, 0.9, 0.95, 0.98),
            1000: (0.7, 0.9, 0.97, 0.99),
        }.items()
        for rho in rhos
    }
    series["random walk, n = 300"] = lambda g: g.normal(size=300).cumsum() / 30
    series["decay as t^−0.3, n = 300"] = lambda g: _decay(g, 300)
    series["warm-up of 6, n = 300"] = lambda g: g.normal(size=300) + 6 * (np.arange(300) < 6)
    header(
        "Rejected at 5% (has a p-value)",
        *("independence", "`fit`", "QQ band", "baseline", "normality", "plfit"),
    )
    for name, law in series.items():
        row([name, *map(_level, repeat(name, partial(_trajectory_tests, law), times // 10).T)])


def _fitted(family: str, data: Callable[[Rng], np.ndarray], g: Rng) -> float:
    return sgn.fit(data(g), family, n_resamples=RESAMPLES, rng=g).pvalue


def _related(g: Rng, n: int, rho: float, slope: float) -> list[np.ndarray]:
    x = ar1(g, n, rho)
    return [x, slope * x + ar1(g, n, rho)]


def _drift_and_noise(g: Rng, slope: float) -> list[np.ndarray]:
    noise = g.normal(size=300)
    return [3 * ar1(g, 300, 0.99) + slope * noise, noise]


def trajectory_power(times: int) -> None:
    pair = partial(_independence, "dhsic")
    trials = {
        "independence, y = 0.2 x + noise, ρ = 0.7, n = 1,000": partial(
            pair, partial(_related, n=1000, rho=0.7, slope=0.2)
        ),
        "independence, y = 0.5 x + noise, ρ = 0.9, n = 1,000": partial(
            pair, partial(_related, n=1000, rho=0.9, slope=0.5)
        ),
        "independence, drift + 0.7 y against independent y, n = 300": partial(
            pair, partial(_drift_and_noise, slope=0.7)
        ),
        "independence, drift against independent y (true null), n = 300": partial(
            pair, partial(_drift_and_noise, slope=0)
        ),
        "`fit`, normal to lognormal(σ = 0.15), ρ = 0.7, n = 1,000": partial(
            _fitted, "normal", lambda g: np.exp(0.15 * ar1(g, 1000))
        ),
        "`fit`, normal to lognormal(σ = 0.15), ρ = 0.9, n = 5,000": partial(
            _fitted, "normal", lambda g: np.exp(0.15 * ar1(g, 5000, 0.9))
        ),
    }
    header("Test and alternative", "Rejected at 5% (has a p-value)")
    for name, trial in trials.items():
        row([name, _level(repeat(name, trial, times // 10))])


def rounded_fits(times: int) -> None:
    def narrow(g: Rng, n: int = 5000) -> np.ndarray:
        return g.lognormal(-1.5, 0.2, n)

    cases: dict[str, tuple[str, Callable[[Rng], np.ndarray]]] = {
        "lognormal, 2 decimals, n = 5,000": ("lognormal", lambda g: narrow(g).round(2)),
        "lognormal, bfloat16, n = 5,000": (
            "lognormal",
            lambda g: significant(g.lognormal(0, 0.03, 5000), 8, 2),
        ),
        "lognormal, 3 digits, n = 5,000": (
            "lognormal",
            lambda g: significant(g.lognormal(0, 0.03, 5000), 3),
        ),
        "exponential, integers, 22% zeros, n = 1,000": (
            "exponential",
            lambda g: g.exponential(2, 1000).round(),
        ),
        "Weibull, 1 decimal, n = 1,000": ("weibull", lambda g: g.weibull(1.5, 1000).round(1)),
        "Pareto, 1 decimal, n = 1,000": ("pareto", lambda g: (g.pareto(2, 1000) + 1).round(1)),
        "power: normal to lognormal, 2 decimals, n = 300": (
            "normal",
            lambda g: narrow(g, 300).round(2),
        ),
        "power: normal to lognormal, not rounded, n = 300": ("normal", lambda g: narrow(g, 300)),
    }
    header("`fit` on rounded values", "Rejected at 5%")
    for name, (family, data) in cases.items():
        row([name, percent(repeat(name, partial(_fitted, family, data), times // 4) <= 0.05)])


def _shape_errors(law: str, g: Rng) -> list[tuple[float, bool]]:
    xi, n, draw = SHAPES[law]
    x = draw(g, n)
    results = [sgn.tail_index(x, method, rng=g) for method in METHODS[1:5]]
    return [(r.xi - xi, r.xi_ci[0] <= xi <= r.xi_ci[1]) for r in results]


def shapes(times: int) -> None:
    header("RMSE of ξ (coverage of 95%), n = 10,000", *METHODS[1:5])
    for law, (_, n, _) in SHAPES.items():
        fewer = {10_000: 4, 100_000: 10, 1_000_000: 50}[n]
        errors, covered = repeat(law, partial(_shape_errors, law), times // fewer).T
        rmse = np.sqrt(np.mean(errors**2, axis=1))
        row([law, *(f"{e:.3f} ({c:.0%})" for e, c in zip(rmse, covered.mean(1), strict=True))])


def _rounded_tail(law: str, g: Rng) -> list[tuple[float, bool]]:
    alpha, draw = ROUNDED[law]
    x = draw(g)
    results = [sgn.tail_index(x, method, rng=g) for method in METHODS]
    return [(r.alpha, r.ci[0] <= alpha <= r.ci[1]) for r in results]


def rounded_tails(times: int) -> None:
    header("Median α (coverage of 95%), n = 3,000", "true α", *METHODS)
    for law, (alpha, _) in ROUNDED.items():
        found, covered = repeat(law, partial(_rounded_tail, law), times // 4).T
        cells = zip(np.median(found, axis=1), covered.mean(1), strict=True)
        row([law, alpha, *(f"{a:.2f} ({c:.0%})" for a, c in cells)])


def _tail(law: str, g: Rng) -> list[float]:
    x = LAWS[law](g, 10_000)
    results = [
        sgn.tail_index(x, method, rng=g)
        for method in ("hill", "moments", "kernel", "pickands", "gpd", "plfit")
    ]
    return [r.ci[0] <= INDEX[law] <= r.ci[1] for r in results]


def _against_tailestim(law: str, g: Rng) -> list[float]:
    from tailestim import HillEstimator

    logging.disable()
    x, peer = abs(LAWS[law](g, 10_000)), HillEstimator(base_seed=int(g.integers(2**31)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peer.fit(x)
    return [
        sgn.tail_index(x, rng=g).xi - 1 / INDEX[law],
        peer.get_result().xi_star_ - 1 / INDEX[law],
    ]


def _stable(alpha: float, beta: float, g: Rng) -> list[bool]:
    x = stable_law.sample(alpha, beta, (1000,), g)
    results = [
        sgn.stable_index(x, method, rng=g) for method in ("regression", "mcculloch", "mohammadi")
    ]
    return [r.ci[0] <= alpha <= r.ci[1] for r in results]


def intervals(times: int) -> None:
    header("Coverage of 95%, n = 10,000", "hill", "moments", "kernel", "pickands", "gpd", "plfit")
    for law in INDEX:
        row([law, *map(percent, repeat(law, partial(_tail, law), times // 4).T)])
    print()
    header("Coverage of 95%, n = 1,000", "regression", "mcculloch", "mohammadi")
    for alpha in (0.8, 1.3, 1.8, 2):
        row(
            [
                f"stable({alpha})",
                *map(percent, repeat(f"stable {alpha}", partial(_stable, alpha, 0), times // 4).T),
            ]
        )


def accuracy(times: int) -> None:
    header("RMSE of ξ = 1/α, n = 10,000", "sgnstats", "tailestim's Hill")
    for law in list(INDEX)[:7]:
        row(
            [
                law,
                *np.sqrt(
                    np.mean(repeat(law, partial(_against_tailestim, law), times // 4) ** 2, axis=0)
                ),
            ]
        )


def main() -> None:
    sections = {
        section.__name__: section
        for section in (
            intervals,
            accuracy,
            shapes,
            rounded_tails,
            rejections,
            rounded_fits,
            trajectories,
            trajectory_power,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    parser.add_argument(
        "--scale", type=float, default=1, help="share of the 2,000 repetitions (500 for intervals)"
    )
    arguments = parser.parse_args()
    for name in arguments.sections or sections:
        sections[name](int(2000 * arguments.scale))
        print()


if __name__ == "__main__":
    main()
