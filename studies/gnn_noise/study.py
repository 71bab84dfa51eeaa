"""The gradient noise of GCN and GIN on Cora, and what the graph's structure does to it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
import statsmodels.formula.api as smf
from scipy import stats

import sgnstats as sgn
from sgnstats.plot.facets import shared_legend
from sgnstats.plot.style import COLOURS
from sgnstats.stats.fits.fitting import FOR_RUNS
from sgnstats.store.schema import stack_steps
from sgnstats.workloads.datasets import node_labels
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
from studies.gnn_noise.graphs import variant

MODELS = {"gcn": "GCN", "gin": "GIN", "gcn-lee": "GCN (Lee et al.)", "gin-lee": "GIN (Lee et al.)"}
GRAPHS = ["original", "rewired 0.5", "rewired 5", "even 0.8", "even 0.2", "hubs 0.8", "hubs 0.2"]


def _settings(quick: bool, model: str, seed: int) -> Settings:
    return Settings(
        model=model, seed=seed, n_steps=10 if quick else 400, n_draws=100 if quick else 1000
    )


def fits(quick: bool, model: str, seed: int) -> list[Row]:
    rows, shown = [], {}

    def visit(step: int, workload: Any) -> None:
        every, scores = (
            measure(workload, batch_size=[16] if quick else [4, 16, 64]),
            evaluate(workload),
        )
        for size in every["batch_size"].values:
            noise = every.sel(batch_size=size)
            baseline = sgn.gaussian_baseline(noise, n_resamples=19 if quick else 199, rng=0)
            # What the chi² fit would make of Gaussian noise with this very covariance.
            gaussian = baseline.dist.ppf(
                np.random.default_rng([seed, step, size]).random(noise.sizes["draw"])
            )
            rows.append(
                {
                    "step": step,
                    "batch_size": size,
                    **scores,
                    "effective_rank": noise["effective_rank"].item(),
                    **fit_row(noise["norm"], FOR_RUNS, quick),
                    "p_gaussian": baseline.pvalue,
                    "ad_chi2_if_gaussian": sgn.fit(gaussian, "chi2", n_resamples=0).ad,
                }
            )
        rows.append({"part": "tails", "step": step, **tail_row(noise)})  # at any batch size
        shown[step] = (
            with_examples(every, "norm", "spectrum")
            .sel(batch_size=16, drop=True)
            .assign_attrs(batch_size=16)
        )

    fit(_settings(quick, model, seed), cached_data("digits" if quick else "cora", True), visit)
    rows[0]["keep"] = {model: stack_steps(shown)} if seed == 0 and model in ("gcn", "gin") else {}
    return rows


def structure(quick: bool, graph: str, model: str, seed: int) -> list[Row]:
    labels = node_labels("digits" if quick else "cora")
    examples, rows = (
        variant(cached_data("digits" if quick else "cora", True), labels, graph, seed),
        [],
    )
    source, target = examples.train.edge_index.numpy()

    def visit(step: int, workload: Any) -> None:
        noise = measure(workload)
        nodes, norm = noise["example"].values, noise["norm"].values
        degree, alike = (
            np.bincount(target, w, len(labels))[nodes]
            for w in (None, labels[source] == labels[target])
        )
        rows.append(
            {
                "step": step,
                "homophily": np.mean(labels[source] == labels[target]),
                "max_degree": np.bincount(target).max(),
                **evaluate(workload),
                "effective_rank": noise["effective_rank"].item(),
                "stretch": np.quantile(norm, 0.99) / np.median(norm),
                "degree_correlation": stats.spearmanr(degree, noise["example_share"]).statistic,
                "homophily_correlation": stats.spearmanr(
                    alike / degree.clip(1), noise["example_share"]
                ).statistic,
            }
        )

    fit(_settings(quick, model, seed), examples, visit)
    return rows


def run(quick: bool) -> Results:
    return results(
        each(fits, quick, model=["gcn", "gin"] if quick else MODELS, seed=seeds(quick)),
        each(
            structure,
            quick,
            graph=GRAPHS[1::4] if quick else GRAPHS,
            model=["gcn", "gin"],
            seed=seeds(quick),
        ),
    )


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    for model, noise in datasets.items():
        title = f"{MODELS[model]} on Cora, batches of 16"
        yield (
            f"gnn_noise-{model}",
            sgn.plot.qq_grid(sgn.analyze(noise, families=FOR_RUNS), title=title, venue=venue),
        )
    rows = part(table, "fits").replace({"model": MODELS})
    figure, axes = panels(
        1, rows["batch_size"].nunique(), 2.3, squeeze=False, sharey=True, sharex=True
    )
    for ax, (size, some) in zip(axes[0], rows.groupby("batch_size"), strict=True):
        ax.plot(
            some["effective_rank"],
            some["ad_chi2_if_gaussian"],
            "+",
            color="grey",
            markeredgewidth=0.5,
            label="Gaussian noise, same covariance",
        )
        sns.scatterplot(
            some,
            x="effective_rank",
            y="ad_chi2",
            hue="model",
            style="model",
            palette=COLOURS[: rows["model"].nunique()],
            s=14,
            linewidth=0,
            ax=ax,
        )
        ax.axhline(0.75, **GUIDE)
        ax.set(
            xscale="log",
            yscale="log",
            title=f"Batches of {size}",
            xlabel="Effective rank",
            ylabel="Anderson-Darling, χ² fit",
        )
        log_x(ax, [1, 2, 4, 8])
    shared_legend(figure)
    yield "gnn_noise-chi2", figure
    rows = part(table, "structure").replace({"model": MODELS})
    rows = rows[rows["step"].isin([0, rows["step"].max()])]
    rows = rows.assign(
        series=rows["model"] + np.where(rows["step"] == 0, ", start", ", end"),
        graph=rows["graph"].str.replace(" ", "\n"),
    )
    figure, axes = panels(3, 1, 4.2, sharex=True)
    titles = {
        "effective_rank": "Effective rank",
        "stretch": "99th percentile of the\nnorm over its median",
        "degree_correlation": "Rank correlation of a\nnode's degree and share",
    }
    for ax, (column, title) in zip(axes, titles.items(), strict=True):
        series = [f"{model}, {stage}" for model in ("GCN", "GIN") for stage in ("start", "end")]
        sns.stripplot(
            rows,
            x="graph",
            y=column,
            hue="series",
            hue_order=series,
            palette=COLOURS[:4],
            dodge=True,
            jitter=False,
            size=3,
            ax=ax,
        )
        ax.set(
            xlabel="Graph (rewired: swapped ends per edge; synthetic with even degrees or hubs: homophily)",
            ylabel=title,
        )
    axes[2].axhline(0, **GUIDE)
    shared_legend(figure)
    yield "gnn_noise-structure", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    rows = part(table, "fits")
    kept = rows.filter(regex="^p_") > 0.05
    yield kept.groupby(rows["model"]).sum().assign(of=rows["model"].value_counts())
    yield kept.groupby([rows["model"], rows["step"], rows["batch_size"]]).sum()
    yield pd.crosstab(rows["model"], rows["best_fit"])
    yield tail_table(part(table, "tails"), ["model", "step"])
    yield spread(
        rows,
        ["model"],
        "qq_normal",
        "qq_lognormal",
        "qq_pareto",
        "qq_chi2",
        "ad_chi2",
        "ad_chi2_if_gaussian",
    )
    yield spread(
        rows.query("batch_size == 16"),
        ["model", "step"],
        "test_accuracy",
        "effective_rank",
        "ad_chi2",
    )
    rows = rows.assign(
        gin=1.0 * rows["model"].str.startswith("gin"), run=rows.groupby(["model", "seed"]).ngroup()
    )
    for extra in ("", " + np.log(effective_rank)"):
        model = smf.ols(f"np.log(ad_chi2) ~ gin + C(batch_size){extra}", rows).fit(
            cov_type="cluster", cov_kwds={"groups": rows["run"]}
        )
        yield model.conf_int().assign(coefficient=model.params, r_squared=model.rsquared)
    columns = (
        "homophily test_accuracy effective_rank stretch degree_correlation homophily_correlation"
    ).split()
    yield spread(
        part(table, "structure").query("step == 0 or step == step.max()"),
        ["model", "step", "graph"],
        *columns,
    )
