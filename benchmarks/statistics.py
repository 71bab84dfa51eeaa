"""The statistics beside their peers, on the same samples.

python -m benchmarks.statistics [SECTION ...]
"""

import contextlib
import io
import logging
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats

import sgnstats as sgn
from benchmarks.timing import best_of, header, isolated, row, run_sections
from sgnstats.stats.stable import stable_law

RNG = np.random.default_rng(0)
COLUMNS = ("Job", "sgnstats (s)", "Peer (s)", "Ratio")


def versus(name: str, ours, peer, times: float = 1) -> float:
    """``times`` scales a peer that ran only part of its resamples."""
    ours()
    (mine,), (theirs,) = best_of(ours), best_of(peer)
    row([name, mine, theirs * times, theirs * times / mine])
    return theirs * times


def tails() -> None:
    import powerlaw
    from tailestim import HillEstimator

    def search(x: np.ndarray) -> None:
        with contextlib.redirect_stderr(io.StringIO()):
            found.append(powerlaw.Fit(x, verbose=0).xmin)

    header(*COLUMNS)
    found: list[float] = []
    x = abs(RNG.standard_t(1.5, 10_000))
    versus(
        "Cutoff search, n = 10,000; powerlaw",
        lambda: sgn.tail_index(x, "plfit"),
        partial(search, x),
    )
    assert found[0] == sgn.tail_index(x, "plfit").threshold, "the cutoffs differ"
    for n in (1_000, 100_000):
        y = abs(RNG.standard_t(3, n))
        versus(
            f"Hill, double bootstrap, n = {n:,}; tailestim",
            partial(sgn.tail_index, y),
            partial(HillEstimator().fit, y),
        )
    for n in (1_000_000, 10_000_000):
        z = abs(RNG.standard_t(1.5, n))
        row([f"Cutoff search, n = {n:,}", *best_of(partial(sgn.tail_index, z, "plfit")), "", ""])


def fits() -> None:
    peers = {
        "normal": stats.norm,
        "lognormal": stats.lognorm,
        "pareto": stats.pareto,
        "chi2": stats.chi2,
        "weibull": stats.weibull_min,
    }
    header(*COLUMNS)
    x, total = RNG.lognormal(0, 0.4, 1000), 0.0
    for name, law in peers.items():
        known = None if name == "normal" else {"loc": 0}
        peer = partial(stats.goodness_of_fit, law, x, known_params=known, n_mc_samples=999)
        total += versus(f"`fit`, {name}, n = 1,000; scipy", partial(sgn.fit, x, name), peer)
    (seconds,) = best_of(lambda: sgn.compare_fits(x, list(peers)))
    row(["`compare_fits`, these five; scipy", seconds, total, total / seconds])


def cramer_rao(alpha: float, n: int) -> float:
    """The bound for α of a symmetric stable law whose scale is unknown."""
    u = np.linspace(-9, 9, 721)
    x, step = np.sinh(u), 1e-3

    def density(a: float, scale: float) -> np.ndarray:
        return stats.levy_stable.pdf(x, a, 0, scale=scale)

    slopes = np.array(
        [
            density(alpha + step, 1) - density(alpha - step, 1),
            density(alpha, 1 + step) - density(alpha, 1 - step),
        ]
    ) / (2 * step)
    information = (slopes * np.cosh(u) * (u[1] - u[0]) / density(alpha, 1)) @ slopes.T
    return float(np.sqrt(np.linalg.inv(information)[0, 0] / n))


def stable() -> None:
    header(*COLUMNS)
    x = stable_law.sample(1.5, 0, (200,), RNG)
    peer = versus(
        "`stable_index`, n = 200; scipy's levy_stable.fit",
        lambda: sgn.stable_index(x),
        lambda: stats.levy_stable.fit(x),
    )
    samples = iter(stable_law.sample(1.5, 0, (15, 200), RNG))  # a repeated law would be cached
    (seconds,) = best_of(lambda: sgn.fit(next(samples), "stable", n_resamples=0))
    row(["`fit`, stable, with likelihood and statistics", seconds, peer, peer / seconds])
    print()
    header("α, n = 200", "RMSE of `stable_index`", "Cramér-Rao bound")
    for alpha in (0.8, 1.2, 1.5, 1.8):
        estimates = sgn.stable_index(stable_law.sample(alpha, 0, (200, 2000), RNG)).alpha
        row([alpha, np.sqrt(np.mean((estimates - alpha) ** 2)), cramer_rao(alpha, 200)])


def independence() -> None:
    from hyppo.d_variate import dHsic

    header(*COLUMNS)
    for n in (100, 1000):
        variables = RNG.normal(size=(4, n, 1))
        peer = partial(dHsic().test, *variables, reps=50)
        versus(
            f"dHSIC, 4 variables, n = {n:,}; hyppo",
            partial(sgn.independence_test, *variables),
            peer,
            999 / 50,
        )
    seconds, gigabytes = isolated("x = rng.normal(size=(4, 20_000))", "sgn.independence_test(*x)")
    row([f"dHSIC, 4 variables, n = 20,000 ({gigabytes:.2f} GB)", seconds, "", ""])


def command() -> None:
    header("Command, start-up included", "Seconds")
    with tempfile.TemporaryDirectory() as folder:
        for name, x in (
            ("1,000 positive values", RNG.lognormal(size=1000)),
            ("1,000 signed values", RNG.standard_t(3, 1000)),
            ("1,000,000 positive values", RNG.lognormal(size=1_000_000)),
        ):
            np.savetxt(path := Path(folder) / "values.csv", x)
            call = partial(
                subprocess.run,
                [sys.executable, "-m", "sgnstats", "analyze", path],
                check=True,
                capture_output=True,
            )
            row([f"`sgnstats analyze`, {name}", *best_of(call)])


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peers'
    logging.disable()
    run_sections(__doc__, tails, fits, stable, independence, command)
