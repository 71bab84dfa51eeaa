"""Level, power, intervals, rates and speed of chaos_test, as tables for docs/chaos.md.

python -m benchmarks.chaos [level] [power] [coverage] [rates] [speed]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import stats
from scipy.sparse.linalg import svds

import sgnstats as sgn
from benchmarks.planted import Rng, mirror, planted, share_for, true_effect
from benchmarks.repeats import repeat
from benchmarks.timing import best_of, header, isolated, row, run_sections

Case = tuple[np.ndarray, dict[str, Any]]  # a matrix, and the options for it


def _two_labels(g: Rng, n: int) -> Case:
    labels = g.integers(2, size=n)
    w = mirror(g.normal(size=(n, n)) + labels + labels[:, None])
    return w.clip(0, 2), {"labels": labels}


def _block_model(g: Rng, n: int) -> Case:
    labels = g.integers(4, size=n)
    chance = np.where(labels == labels[:, None], 0.5, 0.1)
    return mirror(1.0 * (g.random((n, n)) < chance)), {"labels": labels}


def _real_labels(g: Rng, n: int) -> Case:
    labels = g.random(n)
    w = mirror(labels + labels[:, None] + 0.3 * g.normal(size=(n, n)))
    return w.clip(0, 2), {"labels": labels}


def _sampled_graph(g: Rng, n: int) -> Case:
    labels = g.random(n)
    return mirror(1.0 * (g.random((n, n)) < labels * labels[:, None])), {"labels": labels}


def _sparse(density: float, g: Rng, n: int) -> Case:
    return g.normal(size=(n, n)) * (g.random((n, n)) < density), {}


INDEPENDENT: dict[str, Callable[[Rng, int], Case]] = {
    "Gaussian": lambda g, n: (g.normal(size=(n, n)), {}),
    "Cauchy": lambda g, n: (g.standard_cauchy((n, n)), {}),
    "three tied values": lambda g, n: (g.integers(3, size=(n, n)), {}),
    "90% zeros": partial(_sparse, 0.1),
    "99% zeros": partial(_sparse, 0.01),
    "symmetric": lambda g, n: (mirror(g.normal(size=(n, n))), {}),
    "random graph, density 5%": lambda g, n: (mirror(1.0 * (g.random((n, n)) < 0.05)), {}),
    "4 rows, as many entries": lambda g, n: (g.normal(size=(4, n * n // 4)), {}),
    "4 × 4 replicas, as many entries": lambda g, n: (g.normal(size=(n * n // 16, 4, 4)), {}),
    "given two labels, clipped": _two_labels,
    "block model, given its four blocks": _block_model,
    "given real labels, clipped": _real_labels,
    "graph from the graphon uv, given u": _sampled_graph,
}


def _rejects(draw: Callable[[Rng, int], Case], n: int, g: Rng) -> bool:
    w, options = draw(g, n)
    # A Monte Carlo test has the same level at 99 resamples as at 999.
    return sgn.chaos_test(w, n_resamples=99, rng=g, **options).pvalue <= 0.05


def level() -> None:
    sides = {32: 2000, 128: 2000, 400: 1000}
    header("Rejected at 5%, of independent entries", *(f"{n} × {n}" for n in sides))
    for name, draw in INDEPENDENT.items():
        shares = [
            repeat(f"{name} {n}", partial(_rejects, draw, n), times).mean()
            for n, times in sides.items()
        ]
        row([name, *(f"{share:.1%}" for share in shares)])


def anova_pvalue(w: np.ndarray) -> float:
    """The F-test for row and column means together."""
    n, m = w.shape
    fitted = w.mean(0) + w.mean(1, keepdims=True) - w.mean()
    ratio = fitted.var() / (n + m - 2) / ((w - fitted).var() / ((n - 1) * (m - 1)))
    return float(stats.f.sf(ratio, n + m - 2, (n - 1) * (m - 1)))


def top_singular_value(w: np.ndarray) -> float:
    return float(svds((w - w.mean()) / w.std(), 1, return_singular_vectors=False, rng=0)[0])


def _all_reject(draw: Callable[[Rng], np.ndarray], critical: float, g: Rng) -> list[bool]:
    w = draw(g)
    return [
        sgn.chaos_test(w, rng=g).pvalue <= 0.05,
        sgn.chaos_test(w, method="dhsic", n_resamples=99, rng=g).pvalue <= 0.05,
        anova_pvalue(w) <= 0.05,
        top_singular_value(w) > critical,
    ]


def power() -> None:
    cases = {
        (f"{kind}, {share:.1%}", n): partial(planted, kind, share, (n, n))
        for kind, n, share in [
            ("rows and columns", 64, 0.025),
            ("rows and columns", 256, 0.003),
            ("rank one", 64, 0.1),
            ("rank one", 64, 0.04),
            ("rank one", 256, 0.015),
            ("scale", 64, 0.02),
        ]
    }
    cases["rank 10", 512] = lambda g: g.normal(size=(512, 10)) @ g.normal(size=(10, 512))
    cases["nothing, Cauchy entries", 64] = lambda g: g.standard_cauchy((64, 64))
    header("Planted", "Side", "`chaos_test`", "dHSIC", "F-test", "Top singular value")
    for (name, n), draw in cases.items():
        null = repeat(f"{n}", lambda g, n=n: top_singular_value(g.normal(size=(n, n))), 1000)
        trial = partial(_all_reject, draw, np.quantile(null, 0.95))
        row([name, n, *(f"{share:.0%}" for share in repeat(f"{name} {n}", trial, 400).mean(0))])


def _interval(kind: str, share: float, shape: tuple[int, ...], symmetric: bool, g: Rng) -> list:
    result = sgn.chaos_test(planted(kind, share, shape, g, symmetric), n_resamples=1, rng=g)
    return [result.effect, *result.ci]


def coverage() -> None:
    shapes = {
        "32 × 32": ((32, 32), False),
        "128 × 128": ((128, 128), False),
        "512 × 512": ((512, 512), False),
        "10 × 512": ((10, 512), False),
        "symmetric 64": ((64, 64), True),
        "5 of 32 × 32": ((5, 32, 32), False),
    }
    header("Covered by 95% (mean effect over the true one)", "True effect", *shapes)
    signals = [
        *((kind, share) for kind in ("rank one", "rows and columns") for share in (0.02, 0.1, 0.5)),
        ("two blocks", 0.1),
        ("scale", 0.1),
    ]
    for kind, share in signals:
        truth = true_effect(kind, share)
        cells = []
        for name, (shape, symmetric) in shapes.items():
            trial = partial(_interval, kind, share, shape, symmetric)
            effect, low, high = repeat(f"{kind} {share} {name}", trial, 500).T
            covered = np.mean((low <= truth) & (truth <= high))
            cells.append(f"{covered:.0%} ({effect.mean() / truth:.2f})")
        row([f"{kind}, {share:.0%}", truth, *cells])


def _rate(shares: dict[int, float], n_seeds: int, g: Rng) -> list[float]:
    weights = {n: planted("rank one", s, (n_seeds, n, n), g) for n, s in shares.items()}
    rate = sgn.chaos_rate(weights, rng=g)
    return [rate.exponent, *rate.ci, rate.verdict == "falls"]


def rates() -> None:
    header("Planted exponent", "Seeds", "Median found", "Interval covers", "Its width", '"falls"')
    for exponent in (0, -0.5, -1, -1.5, None):
        for n_seeds in (1, 5):
            shares = {
                n: 0 if exponent is None else share_for("rank one", 0.25 * (n / 32) ** exponent)
                for n in (32, 64, 128, 256)
            }
            trial = partial(_rate, shares, n_seeds)
            found, low, high, falls = repeat(f"{exponent} {n_seeds}", trial, 300).T
            if exponent is None:
                row(["no dependence", n_seeds, "", "", "", f"{falls.mean():.0%}"])
                continue
            covered = np.mean((low <= exponent) & (exponent <= high))
            cells = [
                f"{np.nanmedian(found):.2f}",
                f"{covered:.0%}",
                f"{np.nanmedian(high - low):.2f}",
            ]
            row([exponent, n_seeds, *cells, f"{falls.mean():.0%}"])


def speed() -> None:
    header("Side", "`chaos_test` (s)", "One product (s)", "Products", "Process (GB)")
    for n in (64, 256, 1024, 4096):
        w = np.random.default_rng(0).normal(size=(n, n))
        other = w.copy()
        ours, product = best_of(
            partial(sgn.chaos_test, w),
            partial(np.matmul, w, other),
        )
        _, gigabytes = isolated(f"w = rng.normal(size=({n}, {n}))", "sgn.chaos_test(w)")
        row([n, ours, product, f"{ours / product:,.0f}", gigabytes])


if __name__ == "__main__":
    run_sections(__doc__, level, power, coverage, rates, speed)
