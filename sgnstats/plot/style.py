"""The look of the figures. It is set per figure, never globally, and needs no LaTeX."""

from contextlib import AbstractContextManager
from typing import Any

import matplotlib as mpl
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from tueplots import figsizes, fontsizes

from sgnstats._checks import choice

_VENUES = {"icml": "icml2024", "neurips": "neurips2024", "iclr": "iclr2024", "jmlr": "jmlr2001"}
# Okabe and Ito's colours, which stay apart under the common forms of colour blindness.
DATA, BAND = "#0072B2", "#D9D9D9"
COLOURS = [DATA, "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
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
    "figure.constrained_layout.use": True,
    "axes.prop_cycle": cycler(color=COLOURS),
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "legend.title_fontsize": 7,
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


def paper(venue: str = "icml", *, half: bool = False) -> AbstractContextManager[None]:
    """A context in which new figures have a venue's text width, or half of it, and its font sizes.

    ``venue`` is ``"icml"``, ``"neurips"``, ``"iclr"`` or ``"jmlr"``.
    """
    name = _VENUES[choice("venue", venue.lower(), _VENUES)]
    width = getattr(figsizes, name + "_full" * (name == "icml2024"))()["figure.figsize"][0]
    width = (width - 0.25) / 2 if half else width
    sizes = getattr(fontsizes, name)()
    small = dict.fromkeys(
        ("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), max(7, sizes["legend.fontsize"])
    )
    labels = dict.fromkeys(("figure.labelsize", "figure.titlesize"), sizes["font.size"])
    shape = {"figure.figsize": (width, 0.7 * width if half else 0.35 * width)}
    settings: Any = {**_PAPER, **sizes, **small, **labels, **shape}
    return mpl.rc_context(settings)


def new_figure(height: float) -> Figure:
    """As wide as the current style says, and so many inches high."""
    return Figure(figsize=(mpl.rcParams["figure.figsize"][0], height), layout="constrained")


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
        axis.set_major_locator(ticker.LogLocator(numticks=4))
    axis.set_minor_locator(ticker.NullLocator())
