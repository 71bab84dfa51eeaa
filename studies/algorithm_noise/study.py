"""The gradient noise of unrolled algorithms, Q-learning and relaxed combinatorial losses."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from sgnstats.plot.facets import lines, shared_legend
from sgnstats.plot.style import log_ticks
from sgnstats.workloads.settings import parse_settings
from sgnstats.workloads.trainer import fit, measure
from studies.common import (
    GUIDE,
    Datasets,
    Figures,
    Results,
    Row,
    each,
    fit_row,
    log_x,
    panels,
    part,
    results,
    seeds,
    spread,
    tail_row,
    tail_table,
)

WORKLOADS: dict[str, dict[str, Any]] = {
    "structure2vec": {"model": "structure2vec"},
    "VIN": {"model": "vin", "n_train": 1000},
    "S2V-DQN": {"model": "s2v-dqn", "width": 32},
    "DAD, unsupervised": {"model": "dad", "n_train": 200, "width": 16, "loss": "unsupervised"},
    "DAD, supervised": {"model": "dad", "n_train": 200, "width": 16, "loss": "supervised"},
}


def noise(quick: bool, workload: str, depth: int, seed: int) -> list[Row]:
    rows, n_steps = [], 2 if quick else 600

    def visit(step: int, trained: Any) -> None:
        measured = measure(trained, batch_size=8)
        norm = measured["norm"].values
        rows.append(
            {
                "step": step,
                "stretch": np.quantile(norm, 0.99) / np.median(norm),
                **tail_row(measured),
                **fit_row(norm, ("normal", "lognormal", "pareto", "chi2"), quick),
            }
        )

    small = {"n_train": 100, "n_draws": 120, "batch_size": 8} if quick else {}
    fit(
        parse_settings(
            {
                **WORKLOADS[workload],
                "depth": depth,
                "seed": seed,
                "n_steps": n_steps,
                "measure_at": [0, n_steps],
                **small,
            }
        ),
        None,
        visit,
    )
    return rows


def run(quick: bool) -> Results:
    names = ["VIN", "DAD, unsupervised"] if quick else WORKLOADS
    return results(
        each(
            noise,
            quick,
            workload=names,
            depth=[2] if quick else [2, 4, 8, 16],
            seed=seeds(quick),
        )
    )


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    figure, axes = panels(2, 2, 3.9, sharex=True, sharey="row")
    for (top, bottom), (step, rows) in zip(
        axes.T, part(table, "noise").groupby("step"), strict=True
    ):
        lines(rows, "depth", "alpha", "workload", top).set(
            title=f"Step {step}", ylabel="Examples' tail index α", yscale="log"
        )
        top.axhline(2, **GUIDE)
        lines(rows, "depth", "stretch", "workload", bottom).set(
            xlabel="Unrolling depth", ylabel="Draws' 99th percentile / median", yscale="log"
        )
        log_x(bottom, rows["depth"])
    for ax in axes[:, 0]:
        log_ticks(ax.yaxis, *ax.get_ylim())
    shared_legend(figure)
    yield "algorithm_noise", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    rows = part(table, "noise")
    yield spread(rows, ["workload", "step", "depth"], "alpha", "stretch").sort_index()
    yield tail_table(rows, ["workload", "step"])
    yield pd.crosstab([rows["workload"], rows["step"]], rows["best_fit"])
    yield (rows.filter(regex="^p_") > 0.05).groupby([rows["workload"], rows["step"]]).sum()
