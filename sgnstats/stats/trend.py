"""The level of a log: its trend, its warm-up and its restarts, and the values about it.

Norms from early and late in training differ in scale. Pooled, a decay as t^-a looks like a tail
with index 1/a, so a tail is judged on each value over the level around it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import ndimage, special, stats

from sgnstats.stats.results import Result
from sgnstats.stats.serial import is_sorted

_FEWEST_VALUES = 50
_LEVEL = 1e-4  # of each test for a trend
_SETTLING = 10  # values at the start of a run, whose level cannot be told
_NARROWEST = 5  # half-width of a window
_TINY = 1e-300
_BLOW_UP = 10
_JUMP_WINDOW = 15
_JUMP_LASTS = 30


@dataclass(frozen=True, repr=False, kw_only=True)
class Trend(Result):
    """``ratios`` are ``logged[kept] / level[kept]``; signed values lose their ``centre`` first."""

    logged: np.ndarray = field(repr=False)
    level: np.ndarray = field(repr=False)
    centre: np.ndarray = field(repr=False)
    kept: np.ndarray = field(repr=False)
    first_level: float
    last_level: float
    window: int  # of the values that give the level, away from the ends
    warm_up: int  # the values within which most of the change happens; 0 if it is spread out
    restarts: tuple[int, ...]  # places, from 0, at which the level jumps up and stays
    surges: tuple[int, ...]  # places from which it shoots up, as no run does at its start
    n_left_out: int

    @property
    def ratios(self) -> np.ndarray:
        return (self.logged - self.centre)[self.kept] / self.level[self.kept]

    def divided(self, vectors: np.ndarray) -> np.ndarray:
        """The vectors whose norms were logged, each over its level."""
        return vectors[self.kept] / self.level[self.kept, None]

    def describe(self) -> str:
        found = f"The log has a trend: its level goes from {self.first_level:.3g} to {self.last_level:.3g}"
        if self.warm_up:
            found += f", mostly in a warm-up of about {self.warm_up:,} values"
        if self.restarts:
            places = ", ".join(f"{place + 1:,}" for place in self.restarts[:5])
            more = f" and {len(self.restarts) - 5} more" if len(self.restarts) > 5 else ""
            found += f", and jumps up as if a run restarted at value {places}{more}"
        centred = ", less its local median," if self.centre.any() else ""
        return (
            f"{found}. Each value{centred} is divided by the level of up to {self.window} values "
            f"around it, and {self.n_left_out} values at a start are left out. The tail, the fits "
            "and the figures are those of these ratios."
        )


def neighbour_correlation(x: np.ndarray) -> float:
    """ρ of an AR(1) series about a slow trend, whose successive steps correlate by (ρ - 1) / 2."""
    x = x[np.isfinite(x) & (x != 0)]
    steps = stats.rankdata(np.diff(np.log(x) if x.min() > 0 else x))
    steps -= steps.mean()
    power = steps @ steps
    return float(1 + 2 * (steps[1:] @ steps[:-1]) / power) if power else 1.0


def find_trend(x: np.ndarray) -> Trend | None:
    """None if the level is steady. Zeros and overflows have no level, and stay as they are."""
    places = np.flatnonzero(np.isfinite(x) & (x != 0))
    values = x[places]
    if len(values) < _FEWEST_VALUES or is_sorted(values):
        return None
    is_signed = values.min() < 0 < values.max()
    sizes = abs(values - np.median(values)) if is_signed else abs(values)
    if not (_drifts(sizes) or _starts_high(sizes) or (is_signed and _drifts(values))):
        return None
    half_width = int(np.clip(len(values) / 40, 12, 100))
    restarts = [] if is_signed else _restarts(np.log(sizes))
    centre = np.zeros(len(values))
    level = np.empty(len(values))
    is_kept = np.ones(len(values), dtype=bool)
    for start, stop in pairwise([0, *restarts, len(values)]):
        run = slice(start, stop)
        if is_signed:
            centre[run] = _smooth(values[run], half_width)
        distances = np.maximum(abs(values[run] - centre[run]), _TINY)
        level[run] = np.exp(_smooth(np.log(distances), half_width))
        is_kept[max(start - 2, 0) : start + _SETTLING] = False  # a restart may be placed late
    if level.min() < 2 * _TINY:  # no spread about the trend
        return None
    kept = np.ones(len(x), dtype=bool)
    kept[places] = is_kept
    whole_centre = np.zeros(len(x))
    whole_centre[places] = centre
    first_level = float(np.median(abs(values - centre)[:3]))
    surges = [place for place in restarts if _is_surge(sizes, place, first_level)]
    if level[-1] > _BLOW_UP * level[int(0.9 * len(level))]:
        surges = surges or [int(0.9 * len(level))]
    first_run = level[: restarts[0]] if restarts else level
    return Trend(
        logged=x,
        level=np.interp(np.arange(len(x)), places, level),
        centre=whole_centre,
        kept=kept,
        first_level=first_level,
        last_level=float(level[-1]),
        window=2 * half_width + 1,
        warm_up=_warm_up(first_run),
        restarts=tuple(int(places[place]) for place in restarts if place not in surges),
        surges=tuple(int(places[place]) for place in surges),
        n_left_out=int(np.count_nonzero(~kept)),
    )


def _drifts(x: np.ndarray) -> bool:
    """Kruskal and Wallis' test on consecutive stretches, allowing for neighbours' correlation."""
    n = len(x)
    ranks = stats.rankdata(x)
    if not ranks.std():
        return False
    scores = (ranks - ranks.mean()) / ranks.std()
    correlation = np.clip(neighbour_correlation(x), 0, 0.9)
    inflation = (1 + correlation) / (1 - correlation)
    for n_stretches in (3, min(20, n // 10)):
        stretches = np.array_split(scores, n_stretches)
        statistic = sum(stretch.sum() ** 2 / len(stretch) for stretch in stretches)
        if special.chdtrc(n_stretches - 1, statistic / inflation) < _LEVEL:
            return True
    return False


def _starts_high(x: np.ndarray) -> bool:
    """Whether the first few values are too large for chance, by Fisher's sum over their ranks."""
    if any(x[:m].min() > 2 * x[m:].max() for m in (1, 2)):
        return True
    first = x[: 4 * _SETTLING]
    shares_above = np.array([np.mean(x >= value) for value in first])
    sums = -np.log(shares_above).cumsum()
    counts = np.array([3, 5, 10, 20, 40])
    return bool(special.gammaincc(counts, sums[counts - 1]).min() < _LEVEL / 2)


def _smooth(y: np.ndarray, half_width: int) -> np.ndarray:
    """The level of one run: a curve through the middles of windows, and a rolling median at any step.

    A plain rolling median often equals the very value that it is to be compared with. That would
    put an atom into the ratios, and every fit would be rejected.
    """
    curve = _through_windows(y, half_width, np.median)
    # Where the trend is steep, a median is one noisy value. What the curve leaves over is flat.
    curve += _through_windows(y - curve, half_width, _interquartile_mean)
    rolling = ndimage.median_filter(y, min(2 * half_width + 1, len(y)), mode="nearest")
    is_missed = abs(rolling - curve) > 3 * _noise(y)
    is_missed[:half_width] = False  # there the padding makes the rolling median the first value
    is_missed[-half_width:] = False
    near_step = ndimage.maximum_filter1d(is_missed, 3 * half_width)
    near_step[:half_width] = False
    near_step[-half_width:] = False
    return np.where(near_step, rolling, curve)


def _through_windows(
    y: np.ndarray, half_width: int, middle_of: Callable[[np.ndarray], Any]
) -> np.ndarray:
    """Windows are centred, so they follow any monotone trend. They narrow towards the ends.

    Their middles are joined by lines in log time, which is exact for a power-law decay.
    """
    n = len(y)
    places = []
    middles = []
    place = _NARROWEST
    while place < n:
        reach = max(min(place // 2, n - 1 - place, half_width), _NARROWEST)
        place = min(place, n - 1 - reach)
        places.append(place)
        middles.append(middle_of(y[place - reach : place + reach + 1]))
        if place == n - 1 - _NARROWEST:
            break
        place += max(min(reach, (n - 1 - place) // 2), _NARROWEST)
    return np.interp(np.log1p(np.arange(n)), np.log1p(places), middles)


def _interquartile_mean(y: np.ndarray) -> float:
    quarter = len(y) // 4
    return float(np.sort(y)[quarter : len(y) - quarter].mean())


def _noise(y: np.ndarray) -> float:
    """The standard deviation about a slow trend, if the noise is Gaussian."""
    return float(1.05 * np.median(abs(np.diff(y))))


def _restarts(logs: np.ndarray) -> list[int]:
    """Where the level jumps up by three times the noise, and is still up later.

    A rolling median follows a step. It misses a jump that decays again, as a new run's start does.
    """
    n = len(logs)
    if n <= 2 * _JUMP_LASTS:
        return []
    noise = _noise(logs)
    half = _JUMP_WINDOW // 2
    medians = ndimage.median_filter(logs, _JUMP_WINDOW, mode="nearest")
    places = np.arange(_JUMP_LASTS, n - _JUMP_LASTS)
    before = medians[places - half - 1]
    is_jump = medians[places + half] - before > 3 * noise
    is_jump &= medians[places + _JUMP_LASTS - half - 1] - before > noise
    labels, _ = ndimage.label(ndimage.binary_dilation(is_jump, iterations=half))
    restarts: list[int] = []
    for (stretch,) in ndimage.find_objects(labels):
        candidates = places[stretch]
        rises = [logs[t : t + 3].min() - np.median(logs[t - 3 : t]) for t in candidates]
        place = int(candidates[np.argmax(rises)])
        is_abrupt = max(rises) > 2 * noise
        if is_abrupt and (not restarts or place - restarts[-1] >= _JUMP_LASTS):
            restarts.append(place)
    return restarts


def _is_surge(sizes: np.ndarray, place: int, first_level: float) -> bool:
    """Whether a jump is neither a plain step, nor like the start of the log over again."""
    before = np.median(sizes[place - _JUMP_WINDOW : place])
    peak = np.median(sizes[place : place + 5])
    later = np.median(sizes[place + _JUMP_WINDOW : place + _JUMP_LASTS])
    is_step = abs(np.log(peak / later)) < max(np.log(2), 2 * _noise(np.log(sizes)))
    is_like_start = later < peak < _BLOW_UP * first_level and first_level > 2 * before
    return not (is_step or is_like_start)


def _warm_up(level: np.ndarray) -> int:
    """The values by which the level has come most of its way, if it at least halves and soon."""
    logs = np.log(level)
    remaining = abs(logs - np.median(logs[len(logs) // 2 :]))
    if remaining[0] < np.log(2):
        return 0
    length = int(np.argmax(remaining < remaining[0] / 4))
    return length if length < len(level) / 5 else 0
