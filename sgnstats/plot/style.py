"""The look of the figures. It is set per figure, never globally, and needs no LaTeX."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sgnstats.store.atomic import atomic_path

FULL_WIDTH = 6.75  # inches: both columns of a two-column paper
# Okabe and Ito's colours, which stay apart under the common forms of colour blindness.
DATA, BAND = "#0072B2", "#D9D9D9"
LINES: list[dict[str, Any]] = [
    {"color": colour, "linestyle": dashes, "linewidth": 1.1}
    for colour, dashes in zip(
        ["#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9"],
        ["-", "--", ":", "-.", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1))],
        strict=True,
    )
]
TITLES = {
    "chi2": "χ² (norm)",
    "chi": "χ² (squared norm)",
    "t": "Student t",
    "stable": "α-stable",
    "gaussian": "Gaussian noise",
}

_PAPER: Any = {
    "font.family": "STIXGeneral",
    "mathtext.fontset": "stix",
    "font.size": 8,
    "axes.titlesize": 9,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.linewidth": 0.5,
    "xtick.major.width": 0.5,
    "ytick.major.width": 0.5,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.pad": 2,
    "ytick.major.pad": 2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.use_mathtext": True,
    "pdf.fonttype": 42,
    "savefig.dpi": 300,
    "text.usetex": False,
}


def paper() -> AbstractContextManager[None]:
    return mpl.rc_context(_PAPER)


def title(family: str, of_norms: bool = False) -> str:
    plain = {} if of_norms else {"chi2": "χ²", "chi": "χ"}
    return {**TITLES, **plain}.get(family, family.capitalize())


def literal(text: str) -> str:
    """Users' text, kept from being read as mathematics."""
    return text.replace("$", r"\$")


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def log_ticks(axis: Any, low: float, high: float) -> None:
    """A few plain labels. Within two decades, matplotlib's own overlap or are missing."""
    if high / low < 100:
        narrow = high / low < 6
        axis.set_major_locator(
            ticker.MaxNLocator(3) if narrow else ticker.LogLocator(subs=(1, 3), numticks=9)
        )
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    else:
        axis.set_major_locator(ticker.LogLocator(numticks=5))
    axis.set_minor_locator(ticker.NullLocator())


def save_figure(figure: Figure, stem: str | os.PathLike[str]) -> list[Path]:
    """Write ``stem``.pdf, with its fonts embedded, and ``stem``.png."""
    paths = [Path(f"{stem}{suffix}") for suffix in (".pdf", ".png")]
    for path in paths:
        with paper(), atomic_path(path) as temporary:
            figure.savefig(
                temporary, metadata={"CreationDate": None} if path.suffix == ".pdf" else None
            )
    return paths
