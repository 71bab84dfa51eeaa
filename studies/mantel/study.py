"""Projected gradient descent on Mantel's problem, and the triangle-plus-entropy flow."""

from collections.abc import Iterator
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import xarray as xr
from scipy import optimize, special

import sgnstats as sgn
from sgnstats import graphon
from sgnstats.plot.facets import lines
from sgnstats.stats.ordering import vertex_order
from sgnstats.workloads.mantel import mantel_objective, uniform_start
from studies.common import (
    GUIDE,
    Datasets,
    Figures,
    Results,
    Row,
    each,
    panels,
    part,
    results,
    seeds,
    spread,
)

STEPS = [0, 2, 5, 10, 20, 50, 100, 150, 200, 300, 500, 1000, 2000, 3000]
SHOWN = [0, 20, 50, 100, 200, 3000]
CONSTANT = optimize.brentq(
    lambda p: 3 * p**2 + special.logit(p), 0.01, 0.99
)  # the flow's fixed point


def _path(n: int, seed: int) -> xr.Dataset:
    start = uniform_start(n, np.random.default_rng([n, seed]))
    return graphon.sgd(
        mantel_objective(), start, step_size=0.5, n_steps=3000, save=STEPS
    ).swap_dims(time="step")


def descent(quick: bool, n: int, seed: int) -> Iterator[Row]:
    path = _path(n, seed)
    yield from (
        {"step": step, "objective": value}
        for step, value in zip(STEPS[:-1], path["objective"].values, strict=False)
    )
    distance = graphon.cut_distance(path["weights"][-1], [[0, 1], [1, 0]]).upper
    yield {"step": 3000, "objective": path["objective"][-1].item(), "cut_distance_upper": distance}


def flow(quick: bool, n: int) -> Iterator[Row]:
    start = graphon.discretise(lambda u, v: 0.5 + 0.45 * np.cos(3 * np.pi * u * v), n)
    path = graphon.gradient_flow(
        graphon.density(nx.complete_graph(3)) + graphon.entropy(), start, 2, n_times=21
    )
    for time, w, value in zip(
        path["time"].values, path["weights"].values, path["objective"].values, strict=True
    ):
        keep = (
            {"flow": path[["weights"]].isel(time=[0, 1, 2, 4, 8, 20]).astype("float32")}
            if time == 0
            else {}
        )
        yield {
            "time": time,
            "objective": value,
            "l2_distance": np.sqrt(np.mean((w - CONSTANT) ** 2)),
            "keep": keep,
        }


def run(quick: bool) -> Results:
    table, kept = results(
        each(descent, quick, n=[7, 12] if quick else [7, 32, 256], seed=seeds(quick, 20)),
        each(flow, quick, n=[8 if quick else 48]),
    )
    for n, ends in part(table, "descent").query("step == 3000").groupby("n"):
        weights = _path(n, ends["seed"][ends["objective"].idxmin()])["weights"].sel(step=SHOWN)
        order = vertex_order(weights.values[-1])
        kept[f"best-{n:03d}"] = (
            (255 * weights[:, order, order]).round().astype("uint8").to_dataset()
        )
    return table, kept


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    best = [datasets[name]["weights"] / 255 for name in datasets if name != "flow"]
    figure, axes = panels(len(best) + 1, 6, 1.12 * (len(best) + 1) + 0.1)
    for row, weights in zip(axes, [*best, datasets["flow"]["weights"]], strict=True):
        for ax, w in zip(row, weights, strict=True):
            title = (
                f"Step {w['step'].item():,}"
                if row[0] is axes[0, 0]
                else f"Time {w['time'].item():.2g}"
                if row[0] is axes[-1, 0]
                else ""
            )
            sgn.plot.heatmap(w, order=False, ax=ax).set_title(title)
        row[0].set_ylabel(
            "With entropy" if row[0] is axes[-1, 0] else f"Mantel, $n$ = {weights.shape[-1]}"
        )
    figure.colorbar(axes[0, 0].images[0], ax=axes, shrink=0.5, pad=0.015, label="Edge weight")
    yield "mantel-snapshots", figure
    figure, (left, right) = panels(1, 2, 2)
    curves = part(table, "descent").query("step >= 5")
    lines(
        curves.assign(n=curves["n"].map("$n$ = {}".format)), "step", "objective", "n", left
    ).legend(title=None)
    left.axhline(-0.05, **GUIDE)
    left.set(
        xscale="log",
        xlabel="Step",
        ylabel="$t(K_3) - t(K_2)/10$",
        title="Mantel: median and range of the starts",
    )
    lines(part(table, "flow"), "time", "l2_distance", None, right)
    right.set(
        yscale="log",
        xlabel="Time",
        ylabel=f"$L^2$ distance to {CONSTANT:.4f}",
        title="Triangle-plus-entropy flow",
    )
    yield "mantel", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    ends = part(table, "descent").query("step == 3000")
    yield ends.groupby("n")["objective"].agg(
        best="min", worst="max", within=lambda v: (v < -0.0495).sum(), starts="size"
    )
    yield spread(ends.query("objective < -0.0495"), ["n"], "cut_distance_upper")
    yield part(table, "flow").iloc[[0, -1]]
