"""Facets of a tidy table, through seaborn."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sgnstats.plot import style

_MOST_PANELS = 24


def lines(table: pd.DataFrame, x: str, y: str, hue: str | None, ax: Axes, **options: Any) -> Axes:
    """Medians of y with a band over its whole range. Series differ by colour, mark and dashes."""
    n_series = len(options.get("hue_order", table[hue].unique())) if hue else 0
    palette = (
        (style.COLOURS[:n_series] if n_series <= len(style.COLOURS) else "cividis") if hue else None
    )
    usual = {
        "estimator": "median",
        "errorbar": ("pi", 100),
        "markers": True,
        "err_kws": {"linewidth": 0, "alpha": 0.18},
    }
    marks = {"markeredgewidth": 0, "markersize": 4, **({} if hue else {"marker": "o"})}
    return sns.lineplot(
        table, x=x, y=y, hue=hue, style=hue, palette=palette, ax=ax, **{**usual, **marks, **options}
    )


def shared_legend(figure: Figure, title: str | None = None, n_columns: int = 7) -> None:
    """Replace the panels' legends by one above them."""
    entries: dict[str, Any] = {}
    for ax in figure.axes:
        handles, labels = ax.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
        if (legend := ax.get_legend()) is not None:
            legend.remove()
    if entries:
        figure.legend(
            list(entries.values()),
            list(entries),
            loc="outside upper center",
            ncols=n_columns,
            title=title,
        )


def sweep_figure(
    table: pd.DataFrame, keys: Sequence[str], y: str = "alpha", *, venue: str = "icml"
) -> Figure:
    """``y`` against the step. The last of ``keys`` that varies gives the series, the rest the panels."""
    varying = [key for key in keys if table[key].nunique(dropna=False) > 1]
    hue = varying[-1] if varying else None
    texts = table.assign(
        step=table["step"].astype(float),
        **{key: table[key].map(lambda v: style.literal(str(v).split("/")[-1])) for key in keys},
    )
    rest = [key for key in keys if key != hue]
    panels = list(texts.groupby(rest, sort=False))[:_MOST_PANELS]
    n_columns = min(len(panels), 3)
    n_rows = -(-len(panels) // n_columns)
    with style.paper(venue):
        figure = style.new_figure(1.7 * n_rows + 0.6)
        axes = figure.subplots(n_rows, n_columns, squeeze=False, sharey=True).ravel()
        for (labels, part), ax in zip(panels, axes, strict=False):
            order = (
                {"hue_order": texts[hue].unique(), "style_order": texts[hue].unique()}
                if hue
                else {}
            )
            lines(part, "step", y, hue, ax, **order)
            words = [
                v if k in ("model", "data") else f"{k.replace('_', ' ')} {v}"
                for k, v in zip(rest, labels, strict=True)
            ]
            ax.set(
                title=", ".join(words),
                xlabel="Step",
                ylabel="Tail index α" if y == "alpha" else y.replace("_", " "),
            )
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        for ax in axes[len(panels) :]:
            ax.remove()
        shared_legend(figure, hue and hue.replace("_", " "))
    return figure
