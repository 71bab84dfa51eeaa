"""Learned graph algorithms, the problems that they solve, and the classical methods beside them."""

from sgnstats.algorithms.explainer import anchor_counts, explain
from sgnstats.algorithms.problems import solve
from sgnstats.algorithms.solver import Solver

__all__ = ["Solver", "anchor_counts", "explain", "solve"]
