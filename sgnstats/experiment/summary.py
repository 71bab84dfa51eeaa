"""A run as a table for the terminal."""

from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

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
    stages = [run.analysis.stages[step] for step in steps]
    caption = (
        f"{noise.sizes['draw']:,} draws a step; path: {noise.attrs['method']}; reference: "
        f"{noise.attrs['reference']}. A fit with p ≤ 0.05 is rejected; * marks the lowest AIC."
    )
    table = Table(
        title=Text(run.title), caption=caption, box=box.SIMPLE_HEAD, caption_justify="left"
    )
    table.add_column("")
    for step in steps:
        table.add_column(f"step {step}", justify="right")

    def add(label: str, cells: Any) -> None:
        table.add_row(label, *cells)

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
        add(
            f"p, {label}",
            (
                f"{'*' * bool(s.fits.at[family, 'best'])}{s.fits.at[family, 'pvalue']:.3f}"
                if family in s.fits.index
                else ""
                for s in stages
            ),
        )
    if any(s.gaussian for s in stages):
        add("p, Gaussian noise", (f"{s.gaussian.pvalue:.3f}" if s.gaussian else "" for s in stages))
    table.add_section()
    add("tail index (Hill)", (f"{s.tail.alpha:.3g}" if s.tail else "no tail" for s in stages))
    add(
        "  95% interval",
        (f"{s.tail.ci[0]:.3g}–{s.tail.ci[1]:.3g}" if s.tail else "" for s in stages),
    )
    add("verdict", (s.verdict for s in stages))
    return table
