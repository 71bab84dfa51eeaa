"""Normality against batch size and stage; tails across coordinates against tails across batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import sgnstats as sgn
from sgnstats.plot.facets import lines
from sgnstats.stats.samples import UnusableSample
from sgnstats.store.schema import noise_dataset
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


def _tails(samples: np.ndarray, quick: bool) -> Row:
    """Of the first samples that are not mostly zeros."""
    found = []
    for sample in samples[np.mean(samples != 0, axis=1) > 0.5][: 2 if quick else 20]:
        try:
            found.append(
                (
                    sgn.tail_index(sample, rng=0).alpha,
                    sgn.tail_index(
                        sample, "plfit", n_resamples=19 if quick else 99, block_size=1, rng=0
                    ),
                )
            )
        except UnusableSample:
            continue
    return {
        "alpha": np.median([a for a, _ in found]),
        "power_law_kept": np.mean([t.pvalue > 0.05 for _, t in found]),
    }


def network(quick: bool, seed: int) -> list[Row]:
    n, n_steps, rows, rng = (
        1000 if quick else 20_000,
        30 if quick else 6000,
        [],
        np.random.default_rng(seed),
    )

    def visit(step: int, workload: Any) -> None:
        scores = evaluate(workload)
        # A projection is linear, so those of single examples give those of any batch.
        single = measure(
            workload,
            batch_size=1,
            batches=np.arange(n)[:, None],
            n_projections=50,
            method="factored",
            examples=0,
            spectrum=None,
        )["projection"].values
        for size in (8, 32, 256, 4096):
            projections = rng.multinomial(size, np.full(n, 1 / n), 1000) @ single / size
            test = sgn.normality_test(
                noise_dataset({"projection": projections}, {}, {}), block_size=1
            )
            rows.append(
                {
                    "step": step,
                    "batch_size": size,
                    "share_rejected": test.share_rejected,
                    "pvalue": test.pvalue,
                    **scores,
                }
            )
        noise = measure(workload, batch_size=32, coordinates=1000, spectrum=None)
        rows.append({"part": "examples", "step": step, **tail_row(noise)})
        matrix = rng.permutation(noise["coordinate"].values, axis=1)
        control = rng.normal(size=matrix.shape) * matrix.std(0)
        for across, samples in (
            ("coordinates", matrix),
            ("coordinates, Gaussian control", control),
            ("batches", matrix.T),
            ("batches, Gaussian control", control.T),
        ):
            rows.append({"part": "tails", "step": step, "across": across, **_tails(samples, quick)})

    settings = Settings(
        model="mlp",
        width=128,
        depth=3,
        n_train=n,
        n_steps=n_steps,
        measure_at=(0, n_steps // 30, n_steps // 3, n_steps),
        seed=seed,
    )
    fit(settings, cached_data("digits" if quick else "fashion-mnist"), visit)
    return rows


def run(quick: bool) -> Results:
    return results(each(network, quick, seed=seeds(quick)))


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    figure, (left, right) = panels(1, 2, 2.3)
    rows = part(table, "network")
    lines(
        rows.assign(step=rows["step"].map("step {:,}".format)),
        "batch_size",
        "share_rejected",
        "step",
        left,
    ).legend(title=None)
    left.axhline(0.05, **GUIDE)
    left.set(
        xlabel="Batch size",
        ylabel="Share of directions rejected at 5%",
        title="Normality of projections",
    )
    log_x(left, rows["batch_size"])
    lines(part(table, "tails"), "step", "alpha", "across", right).legend(
        title="Across", ncols=2, loc="upper center", columnspacing=1
    )
    right.axhline(2, **GUIDE)
    right.set(
        xlabel="Step", ylabel="Tail index α (Hill)", title="Tails at batch size 32", ylim=(0, 13)
    )
    yield "gaussianity", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    yield spread(
        part(table, "network"), ["step", "batch_size"], "share_rejected", "pvalue", "test_accuracy"
    )
    yield spread(part(table, "tails"), ["across", "step"], "alpha", "power_law_kept")
    yield tail_table(part(table, "examples"), ["step"])
