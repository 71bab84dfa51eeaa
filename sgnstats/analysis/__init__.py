"""``analyze``: noise in, tables and a verdict out."""

from sgnstats.analysis.api import analyze
from sgnstats.analysis.result import Analysis

__all__ = ["Analysis", "analyze"]
