"""Choose the tail for an estimator that allows for any ξ, from its own estimates.

Each such estimator has a bias of its own. The generalised Pareto shape, for one, does not mind an
offset that ruins Hill's estimate. So the rule finds the length from which every estimate is
contradicted by those of shorter tails (Lepski's method, as in Drees and Kaufmann 1998). The bias is
there several standard errors, so a fixed share of that length is used. The cost does not grow with n.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from sgnstats.stats.samples import UnusableSample
from sgnstats.stats.tails.estimators import BINNED, Estimate, pickands
from sgnstats.stats.tails.threshold import bin_edges

_SHORTEST = 40  # the estimates of shorter tails are far from normal
_EVERY = 6  # bins from one tail that is tried to the next, which is about a quarter longer
# Chosen by simulation; docs/calibration.md checks them on other samples.
_CONTRADICTION = 5.0  # standard errors
_WITNESSES = 3  # shorter tails that must contradict, as a very short one can be far off
_SHARE = 0.25


def tail_sizes(descending: np.ndarray, method: str) -> tuple[int, int] | None:
    """The tail size for this estimator, and the longest tail that is also plausible.

    None if there are too few distinct values.
    """
    found = dict(_estimates(descending, method))
    if len(found) < 4:
        return None
    sizes = np.array(list(found))
    xi = np.array([estimate.xi for estimate in found.values()])
    errors = np.array([np.ptp(estimate.interval(1)) / 2 for estimate in found.values()])
    # Rows are the shorter tail and columns the longer. The shorter one's standard error depends
    # on ξ, so it is taken at whichever of the two estimates makes it larger.
    allowed = np.maximum(errors[:, None], errors * np.sqrt(sizes / sizes[:, None]))
    contradicted = np.triu(abs(xi[:, None] - xi) > _CONTRADICTION * allowed, 1).sum(0) >= _WITNESSES
    if not contradicted[-1]:
        half = len(descending) // 2
        return half, half
    longest_consistent = np.flatnonzero(~contradicted)[-1]
    size = max(int(_SHARE * sizes[longest_consistent + 1]), _SHORTEST // 2)
    return size, int(sizes[longest_consistent])


def _estimates(descending: np.ndarray, method: str) -> Iterator[tuple[int, Estimate]]:
    """For ever longer tails. Each narrow bin of ranks is represented by its middle value."""
    edges = bin_edges(descending)
    starts = np.append(0, edges[:-1])
    counts = edges - starts
    middles = descending[(starts + edges - 1) // 2] / 2 + descending[(starts + edges) // 2] / 2
    for last in np.arange(len(edges))[::-_EVERY][::-1]:
        k = int(edges[last])
        top = middles[: last + 1]
        if k < _SHORTEST or top[0] == top[-1]:
            continue
        with suppress(UnusableSample):
            if method == "pickands":
                yield k, pickands(descending[:k], descending[k])
            else:
                yield k, BINNED[method](top, descending[k], counts[: last + 1])
