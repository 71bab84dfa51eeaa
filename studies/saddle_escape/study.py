"""Leaving a saddle takes n log n / 2λ steps; leaving a well depends on the tail of the noise."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

import sgnstats as sgn
from sgnstats import dynamics
from sgnstats.dynamics import noise
from sgnstats.plot.style import COLOURS
from studies.common import (
    GUIDE,
    Datasets,
    Figures,
    Results,
    Row,
    each,
    log_x,
    panels,
    part,
    results,
)
from studies.times import plot_medians, scaling, time_row

PAYOFF = [[2, 0], [0, 1]]  # a coordination game, with its mixed equilibrium at 1/3
_RNG = np.random.default_rng(0)
X = _RNG.uniform(-np.pi, np.pi, 200)
Y = np.cos(X) + 0.5 * _RNG.normal(size=200)
LAWS = ["Gaussian", "stable, α = 1.8", "stable, α = 1.3", "GCN", "GIN"]


def _descent(w: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Minus the gradient of (cos(x - w₁) + w₂ - y)² / 2, averaged over the last axis of x and y."""
    residual = np.cos(x - w[:, :1]) + w[:, 1:] - y
    return -np.column_stack([(residual * np.sin(x - w[:, :1])).mean(1), residual.mean(1)])


def saddle(quick: bool, system: str, n: int) -> Iterator[Row]:
    common = {"n_paths": 50 if quick else 1000, "n_steps": 60 * n, "save": 1, "rng": n}
    if system == "3-majority":
        point = dynamics.fixed_points(lambda x: dynamics.k_majority(3)(x) - x, (0.3, 0.7))[0]
        paths = dynamics.complete_graph(system, n, until=(0.25, 0.75), **common)
    elif system == "coordination game":
        field = dynamics.replicator_field(PAYOFF)
        point = dynamics.fixed_points(lambda x: field(np.hstack([x, 1 - x]))[:, :1], (0.1, 0.9))[0]
        paths = dynamics.replicator(
            PAYOFF, [1 / 3, 2 / 3], n, stop=lambda x: abs(x[:, 0] - 1 / 3) > 0.2, **common
        )
    else:
        point = dynamics.fixed_points(lambda w: _descent(w, X, Y), [(2.5, 4), (-1, 1)], n_starts=8)[
            0
        ]

        def one_example(w: np.ndarray, rng: np.random.Generator) -> np.ndarray:  # F + U at once
            i = rng.integers(len(X), size=(len(w), 1))
            return _descent(w, X[i], Y[i])

        paths = dynamics.reinforced_walk(
            np.zeros_like,
            point.point,
            n,
            noise=one_example,
            stop=lambda w: abs(w[:, 0] - point.point[0]) > 0.5,
            **common,
        )
    yield {"predicted": 1 / (2 * point.eigenvalues[0].real), **time_row(paths)}


@cache
def _law(name: str, quick: bool) -> noise.Noise:
    if name in ("GCN", "GIN"):
        n_steps = 5 if quick else 400
        run = sgn.train(
            name,
            "digits" if quick else "cora",
            n_steps=n_steps,
            measure_at=[n_steps],
            n_draws=10_000,
            n_projections=1,
            progress=False,
        )
        return noise.resampled(run.isel(step=0))
    return noise.gaussian() if name == "Gaussian" else noise.stable(float(name[-3:]))


def well(quick: bool, law: str) -> Iterator[Row]:
    for size in (2, 1.4) if quick else (2, 1.4, 1, 0.85, 0.7, 0.5, 0.35):
        paths = dynamics.reinforced_walk(
            np.negative,
            0,
            10,
            noise=noise.matched(_law(law, quick), size),
            stop=lambda x: abs(x) > 1,
            n_paths=300,
            n_steps=1000 if quick else 100_000,
            save=1,
            rng=0,
        )
        yield {"size": size, **time_row(paths)}


def run(quick: bool) -> Results:
    sizes = [30, 90, 270] if quick else [300, 600, 1200, 2400, 4800, 9600]
    return results(
        each(saddle, quick, system=["3-majority", "coordination game", "SGD"], n=sizes),
        each(well, quick, law=LAWS[:4] if quick else LAWS),
    )


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    figure, (left, right) = panels(1, 2, 2.4)
    rows = part(table, "saddle")
    for i, (system, some) in enumerate(rows.groupby("system", sort=False)):
        plot_medians(left, some, "n", i, system, per=some["n"], linestyle="")
        line = some["predicted"] * np.log(some["n"])
        left.plot(
            some["n"],
            line + (some["median"] / some["n"] - line).mean(),
            **{**GUIDE, "color": COLOURS[i]},
        )
    left.plot([], [], label="slope 1/(2λ)", **GUIDE)
    left.set(xlabel="$n$", ylabel="Median escape time / $n$", title="From a saddle")
    log_x(left, rows["n"])
    rows = part(table, "well")
    for i, (law, some) in enumerate(rows.groupby("law", sort=False)):
        plot_medians(right, some, "size", i, f"{law} on Cora" if law in LAWS[3:] else law)
    right.set(
        yscale="log",
        xlabel="Median size of the noise",
        ylabel="Median exit time (open: over the limit)",
        title="From a well",
    )
    log_x(right, rows["size"])
    for ax in (left, right):
        ax.legend()
    yield "saddle_escape", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    for system, rows in part(table, "saddle").groupby("system"):
        yield (
            f"{system}: predicted slope {rows['predicted'].iloc[0]:.4g}, "
            f"{rows['n_censored'].sum()} paths censored"
        )
        yield scaling(rows)
    yield part(table, "well").pivot(index="size", columns="law", values="median")
