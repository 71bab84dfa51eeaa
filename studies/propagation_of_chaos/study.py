"""Are the entries of 2 × 2 submatrices of trained weights independent, and more so when wide?"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import sgnstats as sgn
from sgnstats import graphon
from sgnstats.plot.facets import lines, shared_legend
from sgnstats.workloads.mantel import mantel_objective
from sgnstats.workloads.settings import Settings
from sgnstats.workloads.trainer import evaluate, fit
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
)

SIDE = (
    256  # every test has SIDE / 2 submatrices: narrow nets bring replicas, and wide ones a corner
)
KINDS = [
    "weights",
    "increments",
    "independent control",
    "planted control",
    "weights given the labels",
]


def _tests(
    quick: bool, after: np.ndarray, before: np.ndarray, seed: int, labels: Any = None
) -> Iterator[Row]:
    rng, (r, height, width) = np.random.default_rng(seed), after.shape
    for split in range(2 if quick else 10):
        independent = rng.choice(after.ravel(), after.shape)
        planted = (
            independent
            + after.std()
            * (rng.normal(size=(r, height, 1)) + rng.normal(size=(r, 1, width)))
            / 2**0.5
        )
        if labels is not None:  # a symmetric matrix gives half as many submatrices
            independent, planted = (w[:, : height // 2] for w in (independent, planted))
        cases = [
            (after, {"initial": before}),
            (after, {"initial": before, "increments": True}),
            (independent, {}),
            (planted, {}),
        ]
        for kind, (w, options) in zip(
            KINDS, cases + [(after, {"labels": labels})] * (labels is not None), strict=False
        ):
            test = sgn.chaos_test(
                w, n_splits=1, n_resamples=19 if quick else 199, rng=rng, **options
            )
            yield {
                "tested": kind,
                "split": split,
                "pvalue": test.pvalue,
                "n_samples": test.n_samples,
                "moved": test.moved,
            }


def network(quick: bool, data: str, width: int, seed: int) -> Iterator[Row]:
    states: dict[bool, list[list[np.ndarray]]] = {False: [], True: []}

    def visit(step: int, workload: Any) -> None:
        matrices = [
            p.detach().cpu().numpy()[:SIDE].copy()
            for p in workload.model.parameters()
            if p.ndim == 2
        ]
        states[step > 0].append(matrices[:-1])  # the last layer has only ten rows

    n_steps = 20 if quick else 1500
    for replica in range(1 if quick else max(1, SIDE // width)):
        settings = Settings(
            model="mlp",
            width=width,
            depth=5,
            learning_rate=0.1,
            n_steps=n_steps,
            measure_at=(0, n_steps),
            seed=100 * seed + replica,
        )
        workload = fit(settings, cached_data(data), visit)[0]
    accuracy = evaluate(workload)["test_accuracy"]
    for layer in range(4):
        after, before = (
            np.stack([matrices[layer] for matrices in states[late]]) for late in (True, False)
        )
        yield from (
            {"layer": layer + 1, "test_accuracy": accuracy, **row}
            for row in _tests(quick, after, before, 10 * (width + seed) + layer)
        )


def graphon_sgd(quick: bool, width: int, seed: int) -> Iterator[Row]:
    labels = np.arange(width) % 2
    start = np.array([[0.2, 0.4], [0.4, 0.9]], np.float32)[np.ix_(labels, labels)]
    n_replicas = 2 if quick else 2 * SIDE // width
    path = graphon.sgd(
        mantel_objective(),
        start,
        step_size=0.005,
        n_steps=100,
        noise_scale=0.2,
        batch_size=8,
        n_replicas=n_replicas,
        save=1,
        rng=width + seed,
    )
    yield from _tests(quick, path["weights"].values[-1], start, width + seed, labels)


def run(quick: bool) -> Results:
    axes = {"width": [16, 32] if quick else [32, 64, 128, 256, 512], "seed": seeds(quick, 3)}
    return results(
        each(
            network,
            quick,
            data=["digits"] if quick else ["fashion-mnist", "cifar10-subset"],
            **axes,
        ),
        each(graphon_sgd, quick, **axes),
    )


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    nets, titles = (
        part(table, "network"),
        {"fashion-mnist": "Fashion-MNIST", "cifar10-subset": "CIFAR-10 subset (JPEG)"},
    )
    figure, axes = panels(
        nets["data"].nunique() + 1, 4, 1.4 * nets["data"].nunique() + 1.8, sharey=True
    )
    groups = [
        (f"{titles.get(data, data)}\nlayer {layer}", rows)
        for (data, layer), rows in nets.groupby(["data", "layer"], sort=False)
    ]
    for ax, (title, rows) in zip(
        axes.flat, [*groups, ("Graphon SGD", part(table, "graphon_sgd"))], strict=False
    ):
        lines(
            rows,
            "width",
            "pvalue",
            "tested",
            ax,
            errorbar=("pi", 50),
            hue_order=KINDS,
            style_order=KINDS,
        )
        ax.axhline(0.05, **GUIDE)
        ax.set(yscale="log", title=title, xlabel="Width", ylabel="$p$-value")
        log_x(ax, rows["width"])
    for ax in axes[-1, 1:]:
        ax.remove()
    shared_legend(figure)
    yield "propagation_of_chaos", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    rows = table.fillna({"data": "graphon"}).assign(rejected=table["pvalue"] <= 0.05)
    yield rows.pivot_table("rejected", ["data", "tested"], "width")
    yield spread(
        rows.query("tested == 'weights'"), ["data", "width"], "moved", "test_accuracy", "n_samples"
    )
