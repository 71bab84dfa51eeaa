"""Do the learned algorithms solve their tasks, and what do they rely on?"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns

import sgnstats as sgn
from sgnstats.algorithms.explainer import Explanation
from sgnstats.algorithms.features import FEATURES
from sgnstats.algorithms.problems import PROBLEMS
from sgnstats.plot.facets import lines, shared_legend
from sgnstats.plot.style import COLOURS, DATA
from studies.common import GUIDE, Datasets, Figures, Results, each, panels, part, results
from studies.learned_algorithms import trials

SHOWN = [
    "dad, unsupervised",
    "dad, supervised",
    "s2v-dqn",
    "greedy",
    "greedy, decoded, best of 8",
    "lp",
    "goemans-williamson",
]


def run(quick: bool) -> Results:
    embeddings = ["structure2vec", "structure2vec-bp"]
    return results(
        each(
            trials.learned,
            quick,
            solver=["dad, unsupervised", "s2v-dqn", "dad, supervised"],
            problem=list(PROBLEMS)[: 1 if quick else 3],
        ),
        each(trials.classical, quick, problem=PROBLEMS, size=trials.SIZES),
        each(trials.ablation, quick, problem=PROBLEMS, features=["none"] if quick else FEATURES),
        each(trials.planner, quick, side=[8] if quick else [16, 8], model=["vin", "grid-cnn"]),
        each(
            trials.embedding,
            quick,
            data=["mutag"],
            model=embeddings,
            fold=range(1 if quick else 10),
        ),
        each(
            trials.embedding,
            quick,
            data=["freesolv"],
            model=embeddings,
            fold=range(0 if quick else 3),
        ),
    )


def ratios(table: pd.DataFrame) -> pd.DataFrame:
    """From 1 up, to the best that any method found on that graph; ``proven`` if that is the optimum."""
    rows = table.dropna(subset="value")
    sign = rows["problem"].map({name: problem.sign for name, problem in PROBLEMS.items()})
    groups = rows.assign(cost=sign * rows["value"], optimal=rows["optimal"].astype(bool)).groupby(
        ["problem", "size", "graph"]
    )
    return rows.assign(
        ratio=(rows["value"] / groups["cost"].transform("min").abs()) ** sign,
        proven=groups["optimal"].transform("any"),
    )


def _title(problem: str, rows: pd.DataFrame) -> str:
    return (
        f"{problem.replace('-', ' ').capitalize()}\n(to the "
        f"{'proven optimum' if rows['proven'].all() else 'best known'})"
    )


def _dots(rows: pd.DataFrame, order: list[str], ax: Any) -> None:
    summary = rows.groupby("method")["ratio"].agg(["mean", "max"]).reindex(order)
    ax.hlines(range(len(order)), summary["mean"], summary["max"], color="#B0B0B0", linewidth=0.8)
    ax.plot(summary["mean"].to_numpy(), np.arange(len(order)), "o", color=DATA, label="mean")
    ax.plot(
        summary["max"].to_numpy(),
        np.arange(len(order)),
        "|",
        color="black",
        markersize=5,
        label="worst",
    )
    ax.axvline(1, **GUIDE)
    ax.set(
        yticks=range(len(order)),
        yticklabels=order,
        ylim=(len(order) - 0.5, -0.5),
        xlabel="Approximation ratio",
    )


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    every = ratios(table)
    main, small = every[every["part"] != "ablation"], every[every["size"] == "50 to 100"]
    figure, axes = panels(2, 3, 3.9, sharey="row")
    for (top, bottom), (problem, rows) in zip(
        axes.T, small.groupby("problem", sort=False), strict=True
    ):
        _dots(rows[rows["part"] != "ablation"], ["dad, unsupervised, 1 try", *SHOWN], top)
        _dots(rows[rows["part"] == "ablation"], list(FEATURES), bottom)
        top.set_title(_title(problem, rows))
    axes[1, 0].set_ylabel("Features (unsupervised,\nshort training, 1 try)")
    shared_legend(figure)
    yield "learned_algorithms-ratios", figure
    figure, axes = panels(2, 3, 4.2)
    for (top, bottom), (problem, rows) in zip(
        axes.T, main[main["method"].isin(SHOWN)].groupby("problem", sort=False), strict=True
    ):
        means = (
            rows[rows["size"] == "50 to 100"]
            .groupby("method", as_index=False)[["seconds", "ratio"]]
            .mean()
        )
        looks = {"hue_order": SHOWN, "style_order": SHOWN}
        sns.scatterplot(
            means,
            x="seconds",
            y="ratio",
            hue="method",
            style="method",
            palette=COLOURS,
            linewidth=0,
            s=22,
            legend=False,
            ax=top,
            **looks,
        )
        top.set(
            xscale="log",
            xlabel="Seconds a graph (50 to 100 nodes)",
            ylabel="Mean ratio",
            title=problem.replace("-", " ").capitalize(),
        )
        lines(
            rows, "size", "ratio", "method", bottom, estimator="mean", errorbar=None, **looks
        ).set(xlabel="Nodes", ylabel="Mean ratio")
    shared_legend(figure, n_columns=4)
    yield "learned_algorithms-scaling", figure
    yield (
        "learned_algorithms-explanations",
        _explanations(part(table, "explanation"), part(table, "planner")),
    )


def _explanations(rows: pd.DataFrame, planners: pd.DataFrame) -> Any:
    figure, axes = panels(2, 2, 4)
    graph = trials.test_graphs("50 to 100", len(rows) < 10)[0]
    # The best explanation among those in which every drawn node's own decision was recorded.
    known = [
        {*graph[r.node], *map(int, r.nodes.split())} <= set(rows["node"]) for r in rows.itertuples()
    ]
    row = rows.loc[(rows["fidelity"] - rows["random_fidelity"] + known).idxmax()]
    nodes = [int(node) for node in row["nodes"].split()]
    found = Explanation(
        row["node"],
        row["in_cover"],
        nodes,
        list(graph.subgraph(nodes).edges),
        [],
        row["fidelity"],
        row["random_fidelity"],
    )
    sgn.plot.explanation(
        graph, found, solution=set(rows["node"][rows["in_cover"].astype(bool)]), ax=axes[0, 0]
    )
    axes[0, 0].set_title(
        f"Why node {row['node']} is {'in' if row['in_cover'] else 'not in'} the cover (filled)"
    )
    counts = Counter(int(node) for nodes in rows["nodes"] for node in nodes.split()[1:])
    axes[0, 1].plot(
        [graph.degree[node] for node in graph],
        [counts[node] for node in graph],
        "o",
        alpha=0.6,
        markeredgewidth=0,
    )
    axes[0, 1].set(
        xlabel="Degree",
        ylabel="Explanations that it occurs in",
        title=f"Anchor nodes, among {len(rows)} explanations",
    )
    shares = rows["features"].str.split(";").explode().value_counts(ascending=True) / len(rows)
    axes[1, 0].barh(shares.index, shares, color=DATA)
    axes[1, 0].set(xlabel="Share of the explanations", title="The two features chosen")
    planners = planners.assign(
        failures=100 * (1 - planners["success"]), side=planners["side"].map("{0} × {0}".format)
    )
    sns.barplot(
        planners[::-1].replace({"vin": "VIN", "grid-cnn": "CNN"}),
        x="side",
        y="failures",
        hue="model",
        palette=COLOURS[:2],
        ax=axes[1, 1],
    ).legend(title=None)
    axes[1, 1].set(xlabel="Grid world", ylabel="Failed starts (%)", title="Planning")
    return figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    every = ratios(table).assign(
        method=lambda rows: np.where(rows["part"] == "ablation", "features: ", "") + rows["method"]
    )
    yield (
        every.groupby(["size", "problem", "method"])
        .agg(
            mean=("ratio", "mean"),
            error=("ratio", "sem"),
            worst=("ratio", "max"),
            proven=("proven", "all"),
            seconds=("seconds", "mean"),
            training=("training_seconds", "max"),
        )
        .astype({"mean": float})
        .round({"mean": 4})
        .astype({"mean": str})
    )
    yield part(table, "planner")
    yield part(table, "embedding").groupby(["data", "model"])["score"].agg(["mean", "sem", "max"])
    rows = part(table, "explanation")
    yield rows.filter(like="fidelity").agg(["mean", "sem"])
    yield rows["features"].str.split(";").explode().value_counts().to_frame()
    yield rows["nodes"].str.split().str[1:].explode().value_counts().head(8).to_frame()
