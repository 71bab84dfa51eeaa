"""A run as a table for the terminal."""

from math import isfinite, isnan, nan
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from sgnstats._text import printable
from sgnstats.experiment.run import Run
from sgnstats.stats.fits.fitting import FOR_RUNS

_MOST_COLUMNS = 4  # steps that fit 80 characters


def summary(run: Run) -> Table:
    """One column per measured step."""
    every, noise = list(run.analysis.stages), run.noise
    steps = list(
        dict.fromkeys(
            every[round(i * (len(every) - 1) / (_MOST_COLUMNS - 1))] for i in range(_MOST_COLUMNS)
        )
    )
    rows = [run.analysis.stages[step].row() for step in steps]
    caption = (
        f"{noise.sizes['draw']:,} draws a step; path: {noise.attrs['method']}; reference: "
        f"{noise.attrs['reference']}. A fit with p ≤ 0.05 is rejected; * marks the lowest AIC."
        f"\n\nAt {run.analysis.label}: {run.analysis.reason}"
    )
    table = Table(
        title=Text(printable(run.title)),
        caption=Text(printable(caption)),
        box=box.SIMPLE_HEAD,
        caption_justify="left",
    )
    table.add_column("")
    for step in steps:
        table.add_column(f"step {step}", justify="right")

    def add(label: str, cells: Any) -> None:
        table.add_row(*map(printable, (label, *cells)))

    for name, form in (
        ("train_loss", ".3g"),
        ("objective", ".4g"),
        ("test_accuracy", ".1%"),
        ("test_success", ".1%"),
        ("test_ratio", ".4f"),
        ("test_loss", ".3g"),
        ("effective_rank", ".1f"),
    ):
        if name in noise and not (name == "test_loss" and "test_accuracy" in noise):
            add(
                name.replace("_", " "),
                (format(v, form) for v in noise[name].sel(step=steps).values),
            )
    add(
        "median noise norm",
        (f"{v:.3g}" for v in noise["norm"].sel(step=steps).median("draw").values),
    )
    table.add_section()
    for family in FOR_RUNS:
        label = {"chi2": "chi² (norm)", "chi": "chi² (square)"}.get(family, family)
        add(f"p, {label}", (_fit_cell(row, family) for row in rows))
    if any(isfinite(row["gaussian_pvalue"]) for row in rows):
        add("p, Gaussian noise", (_cell(row["gaussian_pvalue"], ".3f") for row in rows))
    table.add_section()
    add("tail index (Hill)", (_cell(row["alpha"], ".3g") for row in rows))
    add("  95% interval", (_interval_cell(row["alpha_low"], row["alpha_high"]) for row in rows))
    if any(row["n_half"] for row in rows):
        add("spread / Gaussian's", (_cell(row["gaussian_ratio"], ".3g") for row in rows))
        add("examples in half the noise", (str(row["n_half"] or "") for row in rows))
    add("verdict", (row["verdict"] for row in rows))
    if run.analysis.noise_scale is not None:
        scales = run.analysis.noise_scale.table.loc[steps]
        table.add_section()
        add("noise scale", (_cell(value, ".3g") for value in scales["estimate"]))
        add("  95% interval", map(_interval_cell, scales["low"], scales["high"]))
    return table


def _cell(value: float, form: str) -> str:
    return "" if isnan(value) else format(value, form)


def _fit_cell(row: dict[str, Any], family: str) -> str:
    mark = "*" if row["best_fit"] == family else ""
    return mark + _cell(row.get(f"p_{family}", nan), ".3f")


def _interval_cell(low: float, high: float) -> str:
    return "" if isnan(low) else f"{low:.3g}–{high:.3g}"
