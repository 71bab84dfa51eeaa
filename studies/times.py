"""Hitting times as rows of a study's table, and back."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from sgnstats import dynamics
from sgnstats.dynamics.times import HittingTime
from sgnstats.plot.style import COLOURS
from studies.common import Row


def time_row(paths: Any) -> Row:
    t = dynamics.hitting_time(paths)
    return {
        "median": t.median,
        "low": t.ci[0],
        "high": t.ci[1],
        "n_paths": t.n_paths,
        "n_censored": t.n_censored,
        "longest": t.longest,
    }


def scaling(rows: pd.DataFrame) -> pd.DataFrame:
    times = {
        r.n: HittingTime(
            r.median,
            (r.low, r.high),
            np.nan,
            np.nan,
            r.n_paths,
            r.n_censored,
            r.longest,
            pd.DataFrame(),
        )
        for r in rows.itertuples()
    }
    return dynamics.fit_scaling(times)


def plot_medians(
    ax: Axes, rows: pd.DataFrame, x: str, series: int, label: str, per: Any = 1, **style: Any
) -> None:
    """Medians with their 95% intervals. An open mark stands at the step limit that hides one."""
    y = rows[["median", "low", "high"]].clip(upper=rows["longest"], axis=0).div(per, axis=0)
    hidden, marks = (
        np.isinf(rows["median"]),
        {"color": COLOURS[series], "marker": "osD^vPX"[series]},
    )
    ax.plot(rows[x][~hidden], y["median"][~hidden], label=label, **marks, **style)
    ax.vlines(rows[x], y["low"], y["high"], color=COLOURS[series], linewidth=0.8)
    ax.plot(
        rows[x][hidden],
        y["median"][hidden],
        linestyle="",
        markerfacecolor="none",
        markersize=5,
        markeredgewidth=0.7,
        **marks,
    )
