"""3-majority on two communities: quick consensus below δ* = 3/4, and an exponential wait above."""

from collections.abc import Iterator
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

import sgnstats as sgn
from sgnstats import dynamics
from sgnstats.plot.facets import lines, shared_legend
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
    spread,
)
from studies.times import plot_medians, scaling, time_row

RULE, BOX = "3-majority", [(0, 1), (0, 1)]


def communities(quick: bool, delta: float) -> Iterator[Row]:
    for n in (20, 40, 80) if quick else (50, 100, 200, 400, 800, 1600, 3200):
        row = time_row(
            dynamics.two_communities(
                RULE, n, delta, n_paths=100, n_steps=50_000 if quick else 2_000_000, save=1, rng=n
            )
        )
        yield {"n": n, **row}
        if np.isinf(row["median"]):
            break


def portrait(quick: bool, delta: float) -> Iterator[Row]:
    starts = [(1, 0), (0, 1), (0.9, 0.3), (0.35, 0.55), (0.6, 0.2), (0.5, 0.9)]
    states = [
        dynamics.two_communities(
            RULE, 1000, delta, start, n_paths=1, n_steps=60_000, save=301, rng=i
        )["state"]
        for i, start in enumerate(starts)
    ]
    yield {
        "keep": {
            f"paths-{delta}": states[0]
            .isel(path=[0] * len(starts))
            .copy(data=np.hstack(states))
            .to_dataset()
            .assign_attrs(delta=delta)
        }
    }


def real_graph(quick: bool, graph: str) -> Iterator[Row]:
    whole = nx.Graph(cached_data("digits" if quick else "cora", True).train.edge_index.T.tolist())
    component = whole.subgraph(max(nx.connected_components(whole), key=len)).copy()
    if graph == "rewired":
        n_swaps = component.number_of_edges() * 3
        nx.double_edge_swap(component, n_swaps, 100 * n_swaps, seed=0)
        component = component.subgraph(max(nx.connected_components(component), key=len))
    n, sweeps = (
        len(component),
        np.array([0, 1, 3, 10, 30] if quick else [0, 1, 3, 10, 30, 100, 300, 1000, 3000]),
    )
    paths = dynamics.on_graph(
        RULE, component, n_paths=20, n_steps=n * sweeps[-1], save=n * sweeps, rng=0
    )
    minority = 0.5 - abs(paths["state"].values[..., 0] - 0.5)
    for (i, path), share in np.ndenumerate(minority):
        yield {"n": n, "sweeps": sweeps[i], "path": path, "minority": share}


def run(quick: bool) -> Results:
    return results(
        each(
            communities, quick, delta=[0.5, 0.7] if quick else [0.3, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85]
        ),
        each(portrait, quick, delta=[0.5, 0.7, 0.85]),
        each(real_graph, quick, graph=["original", "rewired"]),
    )


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    figure, axes = panels(1, 3, 2.6, width_ratios=[1.3, 1, 1])
    rows = part(table, "communities")
    for i, (delta, some) in enumerate(rows.groupby("delta")):
        plot_medians(axes[0], some, "n", i, f"δ = {delta}", per=some["n"] * np.log(some["n"]))
    axes[0].set(
        yscale="log", xlabel="Nodes $n$", ylabel="Median time / $n$ log $n$ (open: over the limit)"
    )
    log_x(axes[0], rows["n"])
    axes[0].legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), columnspacing=1)
    for i, (n, some) in enumerate(rows[rows["n"].isin(rows["n"].unique()[::2])].groupby("n")):
        plot_medians(axes[1], some, "delta", i, f"$n$ = {n:,}", per=n * np.log(n))
    axes[1].axvline(dynamics.consensus_threshold(RULE), label="δ*", **GUIDE)
    axes[1].set(yscale="log", xlabel="δ", ylabel="Median time / $n$ log $n$")
    rows = (
        part(table, "real_graph")
        .query("sweeps > 0")
        .replace({"original": "Cora", "rewired": "Cora, rewired"})
    )
    lines(rows, "sweeps", "minority", "graph", axes[2]).set(
        xscale="log", xlabel="Updates per node", ylabel="Share of the minority"
    )
    for ax in axes[1:]:
        ax.legend(
            ncols=1 + (ax is axes[1]), loc="lower center", bbox_to_anchor=(0.5, 1), columnspacing=1
        )
    yield "consensus", figure
    figure, axes = panels(1, 3, 2.6, sharey=True)
    for ax, paths in zip(axes, datasets.values(), strict=True):
        field = dynamics.community_field(RULE, delta := paths.attrs["delta"])
        sgn.plot.phase_portrait(
            field, BOX, points=dynamics.fixed_points(field, BOX), paths=paths, ax=ax
        )
        ax.set(
            title=f"δ = {delta}",
            aspect=1,
            xlabel="Share in community 1",
            ylabel="Share in community 2" if ax is axes[0] else "",
        )
    shared_legend(figure)
    yield "consensus-portraits", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    rows = part(table, "communities")
    yield rows.pivot(index="n", columns="delta", values="median")
    for delta, some in rows.groupby("delta"):
        if np.isfinite(some["median"]).sum() >= 3:
            yield f"δ = {delta}"
            yield scaling(some)
    last = part(table, "real_graph").query("sweeps == sweeps.max()")
    yield spread(last, ["graph", "n"], "minority").assign(
        agreed=last.groupby(["graph", "n"])["minority"].agg(lambda v: (v == 0).sum())
    )
