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
    summit_size: int | None = None  # a shorter tail whose interval is spanned, to allow for bias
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
    return replace(cut, summit_size=longest, notes=(note,))


def chosen_cut(tail: Tail, method: str, rule: str | None, rng: np.random.Generator) -> Cut:
    """By the method's own rule, unless ``rule`` is "danielsson"."""
    rounded = RoundedTail.of(tail)
    if method == "plfit":
        return _cutoff(tail, rounded)
    if rounded is None:
        how, size = _size(tail, method, rule, rng)
        return _cut_at(tail, size, how)
    shortest = rounded.shortest(_n_cells(method))
    spread = rounded.spread()
    how, size = _size(spread, method, rule, rng)
    longest = min(rounded.longest(_n_cells(method)), len(tail.values) - 1)
    return _cut_at(spread, min(max(size, shortest), longest), how)


def _n_cells(method: str) -> int:
    """The distinct values that a rounded tail must hold: two more than the parameters."""
    return 3 if method in POWER_LAW_METHODS else 4


def _size(tail: Tail, method: str, rule: str | None, rng: np.random.Generator) -> tuple[str, int]:
    if rule is not None:
        return rule, danielsson.tail_size(tail.logs(), rng)
    if method == "hill":
        how = "double bootstrap"
        size = double_bootstrap(tail.logs(), rng)
    else:
        how = "lepski"
        size = shape_threshold.tail_size(tail.descending, method)
    return (how, size) if size else ("fallback", max(len(tail.values) // 5, MIN_TAIL))


def _cut_at(tail: Tail, size: int, how: str) -> Cut:
    minimum = _MIN_TEXTBOOK if how == "danielsson" else MIN_TAIL
    # Step down through ties until enough values lie strictly above.
    lower = tail.descending[tail.descending < tail.descending[minimum - 1]]
    threshold = min(tail.threshold_for(size), float(lower[0] if len(lower) else np.inf))
    size = len(tail.usable_above(threshold, minimum))
    cut = Cut(tail, threshold, size, how, None if how == "danielsson" else _summit_size(size))
    if how == "fallback":
        note = "Choosing a threshold needs more distinct values; the tail is about the top fifth."
        return replace(cut, notes=(note,))
    return cut


def _summit_size(size: int) -> int:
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
    threshold = float(spread.descending[shortest - 1])
    return replace(cut, threshold=threshold, size=shortest, summit_size=_summit_size(shortest))


def _searched(tail: Tail, longest: float) -> Cut:
    start = cutoff.best_cutoff(tail.logs()[::-1], longest)[0]
    size = len(tail.values) - start
    return Cut(tail, float(tail.descending[size - 1]), size, "ks", _summit_size(size), longest)
