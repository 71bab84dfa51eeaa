"""Where the tail begins: at a given threshold, or by the rule that suits the method."""

from dataclasses import dataclass, replace

import numpy as np

from sgnstats.stats.tails import cutoff, danielsson, shape_threshold
from sgnstats.stats.tails.rounded import RoundedTail
from sgnstats.stats.tails.tail import Tail
from sgnstats.stats.tails.threshold import MIN_TAIL, double_bootstrap

POWER_LAW_METHODS = ("hill", "plfit")
_MIN_TEXTBOOK = 4  # values in a tail that is given, or chosen by the published rule


@dataclass(frozen=True)
class Cut:
    """The ``size`` largest values of ``tail``, which are spread if rounding would bias them."""

    tail: Tail
    threshold: float
    size: int
    how: str
    spanned: tuple[int, ...] = ()  # other tail sizes whose intervals are spanned, to allow for bias
    longest: float = np.inf  # that the search was allowed
    notes: tuple[str, ...] = ()


def given_cut(tail: Tail, method: str, threshold: float) -> Cut:
    """The values above the threshold, or for plfit from it on."""
    inclusive = method == "plfit"
    size = int(np.sum(tail.descending >= threshold)) if inclusive else len(tail.above(threshold))
    rounded = RoundedTail.of(tail)
    if rounded is None or not rounded.biases(size):
        tail.usable_above(np.nextafter(threshold, 0) if inclusive else threshold, _MIN_TEXTBOOK)
        return Cut(tail, threshold, size, "given")
    rounded.require_cells(size, _n_cells(method))
    cut = Cut(rounded.spread(), rounded.edge(size, threshold), size, "given")
    longest = rounded.longest(_n_cells(method))
    if size <= longest:
        return cut
    note = (
        "The threshold lies where the values are coarse, which may bias the estimate. The "
        f"interval also spans that of the {longest} largest values."
    )
    return replace(cut, spanned=(longest,), notes=(note,))


def chosen_cut(tail: Tail, method: str, rule: str | None, rng: np.random.Generator) -> Cut:
    """By the method's own rule, unless ``rule`` is "danielsson"."""
    rounded = RoundedTail.of(tail)
    if method == "plfit":
        return _cutoff(tail, rounded)
    if rounded is None:
        return _by_rule(tail, method, rule, rng, 0, len(tail.values) - 1)
    shortest = rounded.shortest(_n_cells(method))
    longest = min(rounded.longest(_n_cells(method)), len(tail.values) - 1)
    return _by_rule(rounded.spread(), method, rule, rng, shortest, longest)


def _n_cells(method: str) -> int:
    """The distinct values that a rounded tail must hold: two more than the parameters."""
    return 3 if method in POWER_LAW_METHODS else 4


def _by_rule(
    tail: Tail, method: str, rule: str | None, rng: np.random.Generator, shortest: int, longest: int
) -> Cut:
    n = len(tail.values)

    def cut_at(size: int, how: str, minimum: int = MIN_TAIL) -> Cut:
        size = min(max(size, shortest), longest)
        # Step down through ties until enough values lie strictly above.
        lower = tail.descending[tail.descending < tail.descending[minimum - 1]]
        threshold = min(tail.threshold_for(size), float(lower[0] if len(lower) else np.inf))
        return Cut(tail, threshold, len(tail.usable_above(threshold, minimum)), how)

    if rule is not None:
        return cut_at(danielsson.tail_size(tail.logs(), rng), rule, _MIN_TEXTBOOK)
    if method == "hill" and (size := double_bootstrap(tail.logs(), rng)):
        cut = cut_at(size, "double bootstrap")
        return replace(cut, spanned=(_summit(cut.size),))
    if method != "hill" and (sizes := shape_threshold.tail_sizes(tail.descending, method)):
        cut = cut_at(sizes[0], "lepski")
        # This rule takes long tails and misses a bias that changes slowly, so the summit is
        # short. Where the top is cut off, as in a finite graph, the longer tail is the right one.
        summit = min(_summit(cut.size), max(int(np.sqrt(n)), MIN_TAIL))
        return replace(cut, spanned=(summit, min(sizes[1], longest)))
    cut = cut_at(max(n // 5, MIN_TAIL), "fallback")
    note = "Choosing a threshold needs more distinct values; the tail is about the top fifth."
    return replace(cut, spanned=(_summit(cut.size),), notes=(note,))


def _summit(size: int) -> int:
    return max(size // 6, MIN_TAIL)


def _cutoff(tail: Tail, rounded: RoundedTail | None) -> Cut:
    """The search of Clauset, Shalizi and Newman: on the values as given, unless ties bias it."""
    if rounded is None:
        return _searched(tail, np.inf)
    n_cells = _n_cells("plfit")
    shortest = rounded.shortest(n_cells)
    cut = _searched(tail, np.inf)
    if not rounded.biases(cut.size):
        return cut
    spread = rounded.spread()
    cut = _searched(spread, rounded.longest(n_cells))
    if cut.size >= shortest:
        return cut
    return _cutoff_at(spread, shortest, cut.longest)


def _searched(tail: Tail, longest: float) -> Cut:
    start = cutoff.best_cutoff(tail.logs()[::-1], longest)[0]
    return _cutoff_at(tail, len(tail.values) - start, longest)


def _cutoff_at(tail: Tail, size: int, longest: float) -> Cut:
    return Cut(tail, float(tail.descending[size - 1]), size, "ks", (_summit(size),), longest)
