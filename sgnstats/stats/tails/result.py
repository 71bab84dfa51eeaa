"""What an estimate of the tail index holds."""

from dataclasses import dataclass
from typing import Any

from sgnstats.stats.results import Result


@dataclass(frozen=True, repr=False)
class TailIndex(Result):
    """With ``axis``, the numbers are arrays, labelled as the input was.

    ``alpha`` is infinite where ``xi`` = 1/α is not positive: the tail is lighter than any power.
    """

    method: str
    alpha: Any
    ci: tuple[Any, Any]  # for alpha
    xi: Any
    xi_ci: tuple[Any, Any]
    density_exponent: Any  # alpha + 1
    threshold: Any
    # "given", "common share", "spikes", "double bootstrap", "danielsson", "lepski", "ks", "fallback"
    threshold_method: str
    n_tail: Any
    n: Any
    confidence: Any
    block_size: Any
    at_bound: Any  # the estimate or its threshold lies on the edge of what was searched
    offset: Any = None  # that was taken from the values first; the threshold is without it
    scale: Any = None  # of the generalised Pareto law
    statistic: Any = None  # plfit's Kolmogorov-Smirnov distance
    pvalue: Any = None  # of the power law, by plfit's bootstrap
    likelihood_ratios: Any = None  # alternative: (log-likelihood ratio, p-value)
    notes: tuple[str, ...] = ()
