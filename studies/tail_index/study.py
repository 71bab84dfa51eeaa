"""The pooled stable index of Simsekli et al., beside Gaussian controls and single coordinates."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import sgnstats as sgn
from sgnstats.plot.facets import lines, shared_legend
from sgnstats.workloads.settings import Settings
from sgnstats.workloads.trainer import evaluate, fit, measure
from studies.common import (
    GUIDE,
    Datasets,
    Figures,
    Results,
    Row,
    cached_data,
    each,
    log_x,
    panels,
    part,
    results,
    seeds,
    spread,
    tail_row,
    tail_table,
)

WIDTH, DEPTH = 64, 3
NAMES = {
    "pooled": "pooled, real noise",
    "same_covariance": "pooled, Gaussian of the same covariance",
    "same_scales": "pooled, Gaussian of the same scales",
    "per_coordinate": "median over single coordinates",
}


def network(quick: bool, width: int, depth: int, seed: int) -> list[Row]:
    n, n_steps, rows, rng = (
        1000 if quick else 10_000,
        20 if quick else 3000,
        [],
        np.random.default_rng(seed),
    )

    def visit(step: int, workload: Any) -> None:
        size = sum(p.numel() for p in workload.model.parameters())
        disjoint = rng.permutation(n).reshape(-1, 100)
        noise = measure(
            workload,
            batches=disjoint,
            coordinates=np.arange(size),
            method="loop",
            spectrum=None,
            examples=0,
        )["coordinate"].values
        pooled = sgn.stable_index(noise, "pooled", rng=rng)
        drawn = measure(workload, coordinates=100, spectrum=None)
        single = np.asarray(sgn.stable_index(drawn).alpha)
        rows.append(
            {
                "step": step,
                **evaluate(workload),
                "pooled": pooled.alpha,
                "same_scales": pooled.gaussian_alpha,
                "same_covariance": pooled.correlated_alpha,
                "per_coordinate": np.nanmedian(single),
                "share_below_1.8": np.mean(single[np.isfinite(single)] < 1.8),
                "zeros": np.mean(noise == 0),
                **tail_row(drawn),
            }
        )

    steps = (
        (0, n_steps // 10, n_steps // 3, 2 * n_steps // 3, n_steps)
        if (width, depth) == (WIDTH, DEPTH)
        else (n_steps,)
    )
    settings = Settings(
        model="mlp",
        bias=False,
        width=width,
        depth=depth,
        n_train=n,
        batch_size=100,
        learning_rate=0.1,
        n_steps=n_steps,
        measure_at=steps,
        seed=seed,
    )
    fit(settings, cached_data("digits" if quick else "fashion-mnist"), visit)
    return rows


def run(quick: bool) -> Results:
    return results(
        each(
            network,
            quick,
            width=[WIDTH] if quick else [4, 16, WIDTH, 256],
            depth=[DEPTH],
            seed=seeds(quick),
        ),
        each(network, quick, width=[WIDTH], depth=[2] if quick else [2, 5, 7], seed=seeds(quick)),
    )


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    rows = (
        part(table, "network")
        .rename(columns=NAMES)
        .melt(["step", "width", "depth"], list(NAMES.values()))
    )
    figure, axes = panels(1, 3, 2.4, sharey=True)
    fixed = {"step": rows["step"].max(), "width": WIDTH, "depth": DEPTH}
    for ax, x in zip(axes, fixed, strict=True):
        others = {name: value for name, value in fixed.items() if name != x}
        lines(
            rows[(rows[list(others)] == pd.Series(others)).all(axis=1)], x, "value", "variable", ax
        )
        ax.axhline(2, **GUIDE)
        ax.set(
            xlabel=x.capitalize(),
            ylabel="Stable index α",
            title=", ".join(f"{k} {v:,}" for k, v in others.items()).capitalize(),
        )
    log_x(axes[1], rows["width"])
    shared_legend(figure, n_columns=2)
    yield "tail_index", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    yield spread(
        part(table, "network"),
        ["width", "depth", "step"],
        *NAMES,
        "share_below_1.8",
        "train_accuracy",
    )
    yield tail_table(part(table, "network"), ["width", "depth", "step"])
