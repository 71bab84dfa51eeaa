"""Three mean-field limits: of noisy SGD, of the edge-dropping chain, and of interacting particles."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from sgnstats import dynamics, graphon
from sgnstats.plot.facets import lines
from sgnstats.workloads.mantel import mantel_objective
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
    seeds,
    spread,
)

START = graphon.discretise(lambda u, v: 0.3 + 0.7 * u * v, 4)
SIGMA, DURATION, P = 0.4, 0.5, 0.8
NAMES = {"l2": "$L^2$", "cut_upper": "cut norm, upper bound", "cut_lower": "cut norm, lower bound"}


@cache
def _gamma() -> Any:
    return graphon.mckean_vlasov(mantel_objective(), START, DURATION, noise_scale=SIGMA).isel(
        time=-1
    )


def noisy_sgd(quick: bool, n: int, seed: int) -> Iterator[Row]:
    cell, n_steps = np.ones((n // 4, n // 4), np.float32), 50 if quick else 1000
    start = np.kron(START.astype(np.float32), cell)
    path = graphon.sgd(
        mantel_objective(),
        start,
        step_size=DURATION / n_steps,
        n_steps=n_steps,
        noise_scale=SIGMA,
        save=1,
        rng=1000 * n + seed,
    )
    difference = path["weights"].values[-1] - np.kron(_gamma()["weights"], cell)
    cut = graphon.cut_norm(difference)
    yield {
        "cut_lower": cut.lower,
        "cut_upper": cut.upper,
        "l2": np.sqrt(np.mean(difference**2)),
        "exact": _gamma()["variance"].mean().item() ** 0.5,
    }


def edge_dropping(quick: bool, n: int, seed: int) -> Iterator[Row]:
    path = graphon.edge_dropping(
        graphon.sample_graph([[P]], n, rng=[n, seed]), step_size=0.02, n_steps=250, rng=seed
    )
    for time, density in zip(path["time"].values, path["edge_density"].values, strict=True):
        yield {"time": time, "density": density, "exact": P / np.sqrt(1 + 2 * P**2 * time)}


def particles(quick: bool, n: int, seed: int) -> Iterator[Row]:
    start = np.zeros((50 if quick else 1000, n))
    x = dynamics.interacting_diffusions(
        1.0, start, step_size=0.01, n_steps=100, save=1, rng=1000 * n + seed
    )["state"].values[-1]
    variance, shared = np.mean(x**2), (1 - (1 - np.exp(-2)) / 2) / n
    yield {
        "correlation": (np.mean(x.sum(1) ** 2) / n - variance) / (n - 1) / variance,
        "exact": shared / (shared + (1 - np.exp(-2)) / 2),
    }


def run(quick: bool) -> Results:
    sizes = [8, 32] if quick else [8, 16, 32, 64, 128, 256, 512]
    return results(
        each(noisy_sgd, quick, n=sizes, seed=seeds(quick)),
        each(edge_dropping, quick, n=[20] if quick else [20, 400], seed=seeds(quick)),
        each(particles, quick, n=[2, 4, 8, 16, 32, 64, 128], seed=seeds(quick)),
    )


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    figure, axes = panels(1, 3, 2.1)
    rows = part(table, "noisy_sgd")
    lines(
        rows.rename(columns=NAMES).melt("n", list(NAMES.values())),
        "n",
        "value",
        "variable",
        axes[0],
    ).legend(title=None, loc="lower left")
    axes[0].axhline(rows["exact"].iloc[0], **GUIDE)
    axes[0].set(
        yscale="log",
        ylim=(4e-4, 0.3),
        xlabel="Vertices $n$",
        ylabel="Distance to Γ",
        title="Noisy SGD",
    )
    log_x(axes[0], rows["n"])
    rows = part(table, "edge_dropping")
    lines(
        rows.assign(n=rows["n"].map("$n$ = {}".format)),
        "time",
        "density",
        "n",
        axes[1],
        linestyle="",
    )
    axes[1].plot(rows.groupby("time")["exact"].first(), label="closed form", **GUIDE)
    axes[1].set(xlabel="Time", ylabel="Edge density", title="Edge dropping")
    rows = part(table, "particles")
    lines(rows, "n", "correlation", None, axes[2], linestyle="", label="simulated")
    axes[2].plot(rows.groupby("n")["exact"].first(), label="exact", **GUIDE)
    axes[2].set(
        yscale="log",
        xlabel="Particles $N$",
        ylabel="Correlation of two particles",
        title="Interacting diffusions",
    )
    log_x(axes[2], rows["n"])
    for ax in axes[1:]:
        ax.legend()
    yield "graphon_limit", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    yield spread(part(table, "noisy_sgd"), ["n"], "cut_lower", "cut_upper", "l2", "exact")
    yield (
        part(table, "edge_dropping")
        .eval("error = abs(density - exact)")
        .groupby("n")["error"]
        .max()
    )
    yield spread(
        part(table, "particles").eval("ratio = correlation / exact"), ["n"], "correlation", "ratio"
    )
