"""A log, and the trend that was taken from it."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from sgnstats.analysis import Analysis
from sgnstats.plot import style

_MOST_POINTS = 4000


def trend(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """The logged values, the rolling median that they were divided by, and those left out."""
    found = analysis.trend
    if found is None:
        raise ValueError("This analysis found no trend, so its values were judged as they are.")
    ax = style.axes(ax)
    sizes = abs(found.logged - found.centre)
    shown = _thinned(sizes / found.level)
    shown = shown[sizes[shown] > 0]
    kept = shown[found.kept[shown]]
    left_out = np.flatnonzero(~found.kept)
    dots: dict[str, Any] = {"marker": "o", "linestyle": "", "markersize": 1.5, "markeredgewidth": 0}
    ax.plot(kept + 1, sizes[kept], color=style.DATA, label="Logged", **dots)
    crosses: dict[str, Any] = {
        "marker": "x",
        "linestyle": "",
        "markersize": 3,
        "markeredgewidth": 0.5,
    }
    ax.plot(left_out + 1, sizes[left_out], color=style.COLOURS[1], label="Left out", **crosses)
    ax.plot(shown + 1, found.level[shown], label="Rolling median", **style.LINES[0])
    ax.set(
        yscale="log",
        xlabel="Place in the log",
        ylabel="Distance from the median" if found.centre.any() else "Value",
    )
    style.log_ticks(ax.yaxis, *ax.get_ylim())
    ax.legend(loc="upper right", ncols=3)
    return ax


def _thinned(ratios: np.ndarray) -> np.ndarray:
    """Evenly spaced places, the first ones, and those of the largest ratios."""
    n = len(ratios)
    if n <= _MOST_POINTS:
        return np.arange(n)
    even = np.linspace(0, n - 1, _MOST_POINTS // 2).astype(int)
    return np.unique([*even, *range(200), *np.argsort(ratios)[-200:]])
