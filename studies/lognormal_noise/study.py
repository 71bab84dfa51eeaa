"""LeNet on Fashion-MNIST with some labels drawn at random: lognormal noise, or a power law?"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

import sgnstats as sgn
from sgnstats.store.schema import stack_steps
from sgnstats.workloads.settings import Settings
from sgnstats.workloads.trainer import evaluate, fit, measure
from studies.common import (
    Datasets,
    Figures,
    Results,
    Row,
    cached_data,
    each,
    fit_row,
    panels,
    part,
    results,
    seeds,
    spread,
    tail_row,
    tail_table,
    with_examples,
)

FAMILIES = ("exponential", "lognormal", "pareto")


def lenet(quick: bool, seed: int) -> list[Row]:
    rows, shown = [], {}

    def visit(step: int, workload: Any) -> None:
        noise = measure(workload)
        shown[step] = with_examples(noise, "norm", "spectrum")
        norm = noise["norm"].values
        power_law = sgn.tail_index(
            noise, "plfit", n_resamples=19 if quick else 199, compare=True, rng=0
        )
        of_examples = sgn.fit(noise["example_norm"], "lognormal", n_resamples=0)
        rows.append(
            {
                "step": step,
                **evaluate(workload),
                "effective_rank": noise["effective_rank"].item(),
                **fit_row(norm, FAMILIES, quick),
                **tail_row(noise),
                "qq_lognormal_examples": of_examples.qq_correlation,
                "p_gaussian": sgn.gaussian_baseline(noise, rng=0).pvalue,
                "plfit_alpha": power_law.alpha,
                "plfit_n_tail": power_law.n_tail,
                "p_plfit": power_law.pvalue,
                "p_plfit_against_lognormal": power_law.likelihood_ratios["lognormal"][1],
            }
        )

    n, n_steps = (300, 10) if quick else (1200, 10_000)
    settings = Settings(
        model="lenet",
        n_train=n,
        n_relabelled=n // 6,
        batch_size=100,
        learning_rate=0.05,
        n_steps=n_steps,
        seed=seed,
    )
    fit(settings, cached_data("digits" if quick else "fashion-mnist"), visit)
    rows[0]["keep"] = {} if seed else {"noise": stack_steps(shown)}
    return rows


def run(quick: bool) -> Results:
    return results(each(lenet, quick, seed=seeds(quick)))


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    analysis = sgn.analyze(datasets["noise"], families=FAMILIES)
    yield (
        "lognormal_noise-qq",
        sgn.plot.qq_grid(
            analysis,
            FAMILIES,
            title="LeNet on corrupted Fashion-MNIST, batches of 100",
            venue=venue,
        ),
    )
    figure, axes = panels(2, 3, 4)
    for (top, bottom), stage in zip(axes.T, analysis.stages.values(), strict=True):
        sgn.plot.hill(stage, ax=top).set_title(stage.label.capitalize())
        sgn.plot.survival(stage, ax=bottom)
    yield "lognormal_noise-tails", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    rows = part(table, "lenet")
    yield spread(
        rows,
        ["step"],
        "train_accuracy",
        "effective_rank",
        "qq_exponential",
        "qq_lognormal",
        "qq_pareto",
        "qq_lognormal_examples",
        "plfit_alpha",
        "plfit_n_tail",
    )
    yield (rows.filter(regex="^p_") > 0.05).groupby(rows["step"]).sum()
    yield pd.crosstab(rows["step"], rows["best_fit"])
    yield tail_table(rows, ["step"])
