"""Error rates of the tests, intervals and verdict, as tables for docs/calibration.md.

    python -m benchmarks.calibration [--scale 0.1] [SECTION ...]

Each repetition is seeded by its row's name and its number, so any part can be rerun alone.
"""

import argparse
import logging
import warnings
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from scipy import signal, special

import sgnstats as sgn
from benchmarks.timing import header, row
from sgnstats.stats.fits.qq import qq_points
from sgnstats.stats.stable import stable_law
from sgnstats.stats.tails.verdict import judge
from sgnstats.store.schema import noise_dataset

Rng = np.random.Generator
# A Monte Carlo test has level 5% with any number of resamples that is a multiple of 20, less one.
# More resamples than this add power but leave the rate of false rejections as it is.
RESAMPLES = 99

LAWS: dict[str, Callable[[Rng, int], np.ndarray]] = {
    "Gaussian": lambda g, n: g.normal(size=n),
    "exponential": lambda g, n: g.exponential(size=n),
    "lognormal, σ = 0.5": lambda g, n: g.lognormal(0, 0.5, n),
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
    "Gaussian, 8% scaled by 100": lambda g, n: (
        abs(g.normal(10, 1, n)) * np.where(g.random(n) < 0.08, 100, 1)
    ),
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


def repeat(name: str, trial: Callable[[Rng], Any], times: int) -> np.ndarray:
    def run(numbers: np.ndarray) -> list[Any]:
        return [trial(np.random.default_rng([zlib.crc32(name.encode()), i])) for i in numbers]

    parts = Parallel(n_jobs=-1)(delayed(run)(part) for part in np.array_split(np.arange(times), 8))
    return np.array([value for part in parts for value in part])


def percent(hits: np.ndarray) -> str:
    return f"{100 * np.mean(hits):.1f}%"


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
    chaos = partial(sgn.chaos_test, **quick)
    found["`chaos_test`, i.i.d. 64 × 64"] = lambda g: chaos(g.standard_t(3, (64, 64)), rng=g).pvalue
    found["`chaos_test`, symmetric 128 × 128, given two labels"] = partial(
        _chaos_given_labels, chaos
    )
    return found


def _chaos_given_labels(chaos: Callable[..., Any], g: Rng) -> float:
    labels, upper = g.integers(2, size=128), np.triu(g.normal(size=(128, 128)), 1)
    return chaos(
        (upper + upper.T + labels + labels[:, None]).clip(0, 2), labels=labels, rng=g
    ).pvalue


def _planted(n: int, share: float, g: Rng) -> bool:
    effects = (g.normal(size=(n, 1)) + g.normal(size=n)) * np.sqrt(share / 2)
    return (
        sgn.chaos_test(
            effects + np.sqrt(1 - share) * g.normal(size=(n, n)), n_resamples=RESAMPLES, rng=g
        ).pvalue
        <= 0.05
    )


def power(times: int) -> None:
    shares = (0.25, 0.5, 0.67)
    header(
        "`chaos_test` rejects, if row and column effects are this share of the variance", *shares
    )
    for n in (32, 64, 256):
        row(
            [
                f"{n} × {n}",
                *(
                    percent(
                        repeat(f"planted {n} {share}", partial(_planted, n, share), times // 10)
                    )
                    for share in shares
                ),
            ]
        )


def rejections(times: int) -> None:
    header("Test and true null", "Rejected at 5%")
    for name, trial in tests().items():
        row([name, percent(repeat(name, trial, times) <= 0.05)])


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


def verdicts(times: int) -> None:
    header("Verdict, n = 1,000", "heavy", "not-heavy", "inconclusive")
    for law in [*list(LAWS)[:9], "Gaussian, 8% scaled by 100"]:
        words = repeat(law, lambda g, law=law: judge(LAWS[law](g, 1000)).word, times)
        row([law, *(percent(words == word) for word in ("heavy", "not-heavy", "inconclusive"))])


def main() -> None:
    sections = {
        section.__name__: section for section in (verdicts, intervals, accuracy, rejections, power)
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
