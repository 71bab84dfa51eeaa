"""The gradient noise of a linear transformer on in-context regression, at initialisation."""

from collections.abc import Iterator
from typing import Any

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
    tail_table,
    with_examples,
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
        draws = sgn.analyze(noise["norm"], families=["normal"], n_resamples=0)
        yield {
            "batch_size": size,
            "alpha_of_draws": draws.row()["alpha"],
            **fit_row(noise["norm"], ("normal", "lognormal"), quick),
            "share_rejected": sgn.normality_test(noise).share_rejected,
        }
    keep = {f"scale-{scale}": with_examples(noise, "norm")} if seed == 0 else {}
    yield {"part": "tails", **tail_row(noise), "keep": keep}


def run(quick: bool) -> Results:
    return results(each(initial, quick, scale=[0.01, 0.03, 0.1], seed=seeds(quick)))


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    figure, axes = panels(1, 3, 2.2)
    for ax, name in zip(axes, ("scale-0.01", "scale-0.1"), strict=False):
        sgn.plot.survival(datasets[name], [], ax=ax).set_title(f"Initial scale {name[6:]}")
        ax.legend(loc="lower left")
    tails = part(table, "tails")
    lines(tails, "scale", "alpha", None, axes[2])
    axes[2].axhline(2, **GUIDE)
    axes[2].set(
        xlabel="Initial scale", ylabel="Tail index α (Hill)", ylim=(0, 1.2 * tails["alpha"].max())
    )
    log_x(axes[2], tails["scale"])
    yield "transformer_noise", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    yield tail_table(part(table, "tails"), ["scale"])
    columns = ("alpha_of_draws", "share_rejected", "p_lognormal")
    yield spread(part(table, "initial"), ["scale", "batch_size"], *columns)
