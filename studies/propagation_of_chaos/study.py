"""Does the dependence between a trained matrix's entries vanish as the net widens, and how fast?"""

from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd

import sgnstats as sgn
from sgnstats.plot.facets import lines, shared_legend
from sgnstats.stats.chaos.effect import SquaredEffect
from sgnstats.stats.chaos.rate import ChaosRate, rate_of_estimates
from studies.common import (
    GUIDE,
    Datasets,
    Figures,
    Results,
    Row,
    each,
    log_x,
    panels,
    part,
    results,
    seeds,
)
from studies.propagation_of_chaos.training import N_STEPS, graphon_end, trained_net

TITLES = {"fashion-mnist": "Fashion-MNIST", "cifar10-subset": "CIFAR-10 subset (JPEG)"}
NET = ["data", "parametrisation"]
DILUTED = "increments on a fresh start"
N_SPLITS = 4  # random sets of submatrices in the paper's protocol


def _effect(w: np.ndarray, rng: np.random.Generator, **options: Any) -> Row:
    test = sgn.chaos_test(w, rng=rng, **options)
    estimate = {f"theta_{name}": value for name, value in asdict(test.squared_effect).items()}
    return {"pvalue": test.pvalue, "effect": test.effect, **test.parts, **estimate}


def _papers_pvalues(quick: bool, w: np.ndarray, rng: np.random.Generator, **options: Any) -> Row:
    resamples = 19 if quick else 199
    return {
        f"dhsic_{split}": sgn.chaos_test(
            w, method="dhsic", n_splits=1, n_resamples=resamples, rng=rng, **options
        ).pvalue
        for split in range(N_SPLITS)
    }


def network(quick: bool, data: str, parametrisation: str, width: int, seed: int) -> Iterator[Row]:
    net = trained_net(quick, data, parametrisation, width, seed)
    rng = np.random.default_rng([width, seed])
    for layer, (before, after) in enumerate(zip(net.before, net.after, strict=True), 1):
        change = after - before
        # What the weights would be if the start only diluted the increments.
        diluted = rng.permutation(before.ravel()).reshape(before.shape) + change
        known = {
            "layer": layer,
            "test_accuracy": net.test_accuracy,
            "moved": float(np.sqrt(np.mean(change**2)) / before.std()),
        }
        matrices = {"weights": after, "increments": change, DILUTED: diluted, "start": before}
        for tested, w in matrices.items():
            row = {**known, "tested": tested, **_effect(w, rng)}
            # The last layer has too few rows for the paper's protocol.
            is_papers = tested != DILUTED and layer < len(net.after)
            yield row | (_papers_pvalues(quick, w, rng) if is_papers else {})


def graphon_sgd(quick: bool, width: int, seed: int) -> Iterator[Row]:
    w, labels = graphon_end(width, seed)
    rng = np.random.default_rng([width, seed])
    for tested, given in (("weights", None), ("weights given the labels", labels)):
        yield {
            "tested": tested,
            **_effect(w, rng, labels=given),
            **_papers_pvalues(quick, w, rng, labels=given),
        }


def run(quick: bool) -> Results:
    axes = {"width": [32, 48] if quick else [32, 64, 128, 256, 512, 1024], "seed": seeds(quick)}
    return results(
        each(
            network,
            quick,
            data=["digits"] if quick else TITLES,
            parametrisation=N_STEPS,
            **axes,
        ),
        each(graphon_sgd, quick, **axes),
    )


def _rate(rows: pd.DataFrame) -> ChaosRate:
    columns = [f"theta_{field.name}" for field in fields(SquaredEffect)]
    estimates = {
        width: [SquaredEffect(*values) for values in at_width[columns].to_numpy()]
        for width, at_width in rows.groupby("width")
    }
    return rate_of_estimates(estimates, rows["tested"].iloc[0])


def _rates_figure(nets: pd.DataFrame) -> Any:
    groups = list(nets.groupby(NET, sort=False))
    figure, axes = panels(2, len(groups), 4.2, sharex=True, sharey="row")
    for column, ((data, parametrisation), rows) in zip(axes.T, groups, strict=True):
        for ax, tested in zip(column, ("weights", "increments"), strict=True):
            layers = rows[rows["tested"] == tested].groupby("layer")
            sgn.plot.chaos_rate({f"layer {layer}": _rate(own) for layer, own in layers}, ax=ax)
            for line in ax.get_legend_handles_labels()[0]:  # the exponents are in the table
                line.set_label(line.get_label().split(":")[0])
            ax.set(ylabel=f"Effect of the {tested}")
            ax.label_outer()
        column[0].set_title(f"{TITLES.get(data, data)}\n{parametrisation}")
        column[1].tick_params(axis="x", labelrotation=45)
    shared_legend(figure)
    return figure


def _pvalues(ax: Any, rows: pd.DataFrame, kinds: list[str]) -> None:
    splits = [f"dhsic_{split}" for split in range(N_SPLITS)]
    long = rows.melt(["width", "tested"], splits, value_name="p").dropna()
    lines(long, "width", "p", "tested", ax, errorbar=("pi", 50), hue_order=kinds, style_order=kinds)
    ax.axhline(0.05, **GUIDE)
    ax.set(yscale="log", xlabel="Width", ylabel="$p$-value of dHSIC")
    log_x(ax, rows["width"])


def _pvalues_figure(nets: pd.DataFrame) -> Any:
    groups = list(nets.groupby(NET, sort=False))
    figure, axes = panels(1, len(groups), 2.2, sharey=True)
    for ax, ((data, parametrisation), rows) in zip(axes, groups, strict=True):
        _pvalues(ax, rows.query("2 <= layer <= 4"), ["weights", "increments", "start"])
        ax.set_title(f"{TITLES.get(data, data)}\n{parametrisation}")
        ax.tick_params(axis="x", labelrotation=45)
    shared_legend(figure)
    return figure


def _graphon_figure(rows: pd.DataFrame) -> Any:
    figure, (left, right) = panels(1, 2, 2.2)
    rates = {tested: _rate(own) for tested, own in rows.groupby("tested", sort=False)}
    sgn.plot.chaos_rate(rates, ax=left)
    _pvalues(right, rows, list(rates))
    right.get_legend().set_title(None)
    return figure


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    nets = part(table, "network")
    yield "propagation_of_chaos", _rates_figure(nets)
    yield "propagation_of_chaos_pvalues", _pvalues_figure(nets)
    yield "propagation_of_chaos_graphon", _graphon_figure(part(table, "graphon_sgd"))


def _exponent(rows: pd.DataFrame) -> str:
    rate = _rate(rows)
    if rate.verdict == "absent":
        return "none"
    return f"{rate.exponent:z.2f} ({rate.ci[0]:z.2f} to {rate.ci[1]:z.2f})"


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    nets = part(table, "network")
    every = table.fillna({"data": "graphon", "parametrisation": "", "layer": 0})
    by_layer = [*NET, "layer", "tested"]
    exponents = {key: _exponent(rows) for key, rows in every.groupby(by_layer, sort=False)}
    yield pd.Series(exponents).unstack()
    yield every.query("tested != 'start'").pivot_table("effect", by_layer, "width")
    weights = nets.query("tested == 'weights'")
    yield weights.pivot_table("moved", [*NET, "layer"], "width")
    yield weights.pivot_table("test_accuracy", NET, "width")
    widest = nets[nets["width"] == nets["width"].max()].query("tested in ('weights', 'increments')")
    yield widest.groupby(by_layer)[["rows", "columns", "low_rank", "scale"]].mean()
    papers = every.filter(like="dhsic_")
    rejected = every.assign(
        moments=every["pvalue"] <= 0.05, dhsic=(papers <= 0.05).where(papers.notna()).mean(axis=1)
    )
    hidden = rejected[rejected["layer"].isin([0, 2, 3, 4])]
    yield hidden.groupby(["parametrisation", "tested"])[["moments", "dhsic"]].mean()
    starts = rejected.query("tested == 'start'")["moments"]
    yield f"{starts.mean():.1%} of {len(starts)} untrained matrices are rejected."
