"""Rules of node dynamics: the chance of taking opinion 1, given the neighbours' share of it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import optimize, special

from sgnstats._checks import choice, count
from sgnstats.dynamics.fields import Field

Rule = Callable[[Any], Any]


def voter(r: Any) -> Any:
    """Copy one neighbour."""
    return r


def majority(r: Any) -> Any:
    """Follow the majority, and toss a coin at a tie."""
    return (1 + np.sign(r - 0.5)) / 2


@cache
def k_majority(k: int) -> Rule:
    """Follow the majority of k neighbours drawn with replacement, and toss a coin at a tie."""
    half = (count("k", k) + 1) // 2  # an even k acts as the odd number below it
    return lambda r: special.betainc(half, half, r)


def as_rule(rule: Rule | str) -> Callable[[np.ndarray], np.ndarray]:
    """A rule by name, such as "3-majority", or a function of a number or of an array."""
    if isinstance(rule, str):
        k, _, name = rule.partition("-")
        if k.isdigit() and name == "majority":
            return k_majority(int(k))
        return (
            voter
            if choice("rule", rule, ["voter", "majority", "3-majority"]) == "voter"
            else majority
        )
    function = rule

    def chances(r: np.ndarray) -> np.ndarray:
        try:
            values = np.broadcast_to(np.asarray(function(r), float), r.shape)
        except (TypeError, ValueError):  # it takes one number at a time
            values = np.vectorize(function, otypes=[float])(r)
        if not ((values > -1e-9) & (values < 1 + 1e-9)).all():
            raise ValueError("A rule must give a probability for every share from 0 to 1.")
        return values

    return chances


def mixing(delta: float) -> np.ndarray:
    """The weight that each of two communities gives to each: p = (1 + δ) / 2 to itself."""
    if not -1 <= delta <= 1:
        raise ValueError(f"delta = 2p - 1 must lie between -1 and 1, got {delta}.")
    return np.array([[1 + delta, 1 - delta], [1 - delta, 1 + delta]]) / 2


def community_field(rule: Rule | str, delta: float) -> Field:
    """The mean field of two equal communities' shares, with time in steps per node."""
    f, weights = as_rule(rule), mixing(delta)
    return lambda x: f((x @ weights).clip(0, 1)) - x


def consensus_threshold(rule: Rule | str) -> float:
    """The δ* above which two equal communities can stay polarised for an exponential time.

    The rule must be smooth, symmetric (f(1 - r) = 1 - f(r)), and rich-get-richer (f(r) > r
    between 1/2 and 1). A polarised fixed point at which one community sees the share u has
    δ = (u - 1/2) / (f(u) - 1/2), and it attracts where f'(u) < 1.

    >>> round(consensus_threshold(lambda r: 3 * r**2 - 2 * r**3), 6)
    0.75
    """
    f, u = as_rule(rule), np.linspace(0.5, 1, 20_001)
    values = f(u)
    if abs(values + f(1 - u) - 1).max() > 1e-7 or abs(values[-1] - 1) > 1e-7:
        raise ValueError(
            "The rule has no threshold here: it must be symmetric, f(1 - r) = 1 - f(r), with f(1) = 1."
        )
    if (values - u)[20:-20].min() <= 1e-13:
        raise ValueError(
            "The rule has no threshold: it is not rich-get-richer, as f(r) > r fails between 1/2 "
            "and 1. The voter rule is such a case."
        )
    if abs(np.diff(values)).max() > 0.01 or np.diff(values).min() < -1e-9:
        raise ValueError(
            "The rule has no threshold here: it must be smooth and must not fall. Majority jumps at 1/2."
        )

    def excess(r: Any) -> Any:
        ends = np.clip([r - 1e-6, r + 1e-6], 0, 1)
        return np.diff(f(ends), axis=0)[0] / (ends[1] - ends[0]) - 1

    slopes = excess(u)
    crossings = np.flatnonzero((slopes[:-1] > 0) & (slopes[1:] <= 0))
    roots = np.array([optimize.brentq(excess, u[i], u[i + 1], xtol=1e-14) for i in crossings])
    return float(((roots - 0.5) / (f(roots) - 0.5)).min())
