"""Plots that take ``ax=`` and return it, and figures made of them."""

from sgnstats.plot.distribution import histogram, qq
from sgnstats.plot.figures import overview, qq_grid
from sgnstats.plot.style import save_figure
from sgnstats.plot.tail import hill, mean_residual_life, survival

__all__ = [
    "hill",
    "histogram",
    "mean_residual_life",
    "overview",
    "qq",
    "qq_grid",
    "save_figure",
    "survival",
]
