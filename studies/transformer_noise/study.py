"""The gradient noise of a linear transformer on in-context regression, at initialisation."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import sgnstats as sgn
from sgnstats.plot.facets import lines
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
)

D, CONTEXT = 5, 20


class LinearTransformer(nn.Module):
    """Three layers of Z ← Z + (Z Q Cᵀ) C P / n, with C the context's rows and no softmax."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(D + 1, D + 1, bias=False) for _ in range(6))
        for layer in self.maps:
            nn.init.normal_(layer.weight, std=scale)

    def forward(self, z: Tensor) -> Tensor:
        for query, value in zip(self.maps[::2], self.maps[1::2], strict=True):
            z = z + query(z) @ (z[:, :-1].mT @ value(z[:, :-1])) / CONTEXT
        return -z[:, -1, -1]


def initial(quick: bool, scale: float, seed: int) -> Iterator[Row]:
    torch.manual_seed(seed)
    n = 500 if quick else 100_000
    x = torch.randn(n, CONTEXT + 1, D)
    z = torch.cat([x, x @ torch.randn(n, D, 1)], dim=2)
    target = z[:, -1, -1].clone()
    z[:, -1, -1] = 0
    sizes = [4, 16, 64, 256]
    every = sgn.capture_noise(
        LinearTransformer(scale),
        nn.MSELoss(),
        (z, target),
        batch_size=sizes,
        n_draws=200 if quick else 2000,
        replace=True,
        n_projections=50,
        rng=seed,
    )
    for size in sizes:
        noise = every.sel(batch_size=size)
        keep = {f"scale-{scale}": noise[["norm"]]} if (seed, size) == (0, 64) else {}
        yield {
            "batch_size": size,
            **tail_row(noise["norm"]),
            **fit_row(noise["norm"], ("normal", "lognormal"), quick),
            "share_rejected": sgn.normality_test(noise).share_rejected,
            "keep": keep,
        }


def run(quick: bool) -> Results:
    return results(each(initial, quick, scale=[0.01, 0.03, 0.1], seed=seeds(quick)))


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    rows = part(table, "initial")
    figure, axes = panels(1, 3, 2.2)
    for ax, name in zip(axes, ("scale-0.01", "scale-0.1"), strict=False):
        norm = datasets[name]["norm"].values
        sgn.plot.survival(norm, ["lognormal"], tail=sgn.tail_index(norm, rng=0), ax=ax).set(
            title=f"Initial scale {name[6:]}, batches of 64",
            xlabel="Noise norm $x$",
            ylabel="P(norm ≥ $x$)",
        )
    lines(
        rows.assign(scale=rows["scale"].map("scale {}".format)),
        "batch_size",
        "alpha",
        "scale",
        axes[2],
    ).legend(title=None)
    axes[2].axhline(2, **GUIDE)
    axes[2].set(
        xlabel="Batch size", ylabel="Tail index α (Hill)", ylim=(0, np.nanmax(rows["alpha"]) * 1.1)
    )
    log_x(axes[2], rows["batch_size"])
    yield "transformer_noise", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    rows = part(table, "initial")
    yield spread(rows, ["scale", "batch_size"], "alpha", "share_rejected", "p_lognormal").join(
        pd.crosstab([rows["scale"], rows["batch_size"]], rows["verdict"])
    )
