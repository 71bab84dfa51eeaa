"""The verdict on values of unknown origin, which may have been logged along a run."""

from dataclasses import replace

import numpy as np

from sgnstats.stats import rounding
from sgnstats.stats.samples import share
from sgnstats.stats.serial import is_sorted
from sgnstats.stats.tails import artefacts
from sgnstats.stats.tails.directions import cross_projections, judge_vectors
from sgnstats.stats.tails.noise import NoiseTail, gaussian_ratio
from sgnstats.stats.tails.sizes import MIN_VALUES
from sgnstats.stats.tails.verdict import Verdict, inconclusive, judge
from sgnstats.stats.trend import Trend, find_trend, neighbour_correlation

_SMOOTH_RATIOS = 0.9  # the correlation of neighbours
_SPREAD = 4  # the largest value over the median
_PARTNERS = 8  # each vector is multiplied with so many others


def judge_log(x: np.ndarray, seed: int, confidence: float = 0.95) -> tuple[Verdict, Trend | None]:
    """The verdict on the values about their trend, if they have one. ``x`` may hold overflows."""
    is_finite = np.isfinite(x)
    finite = x[is_finite]
    spread = rounding.dithered(finite, np.random.default_rng(seed))
    if reason := _hidden_by_logging(finite, spread):
        return inconclusive(reason), None
    logged = x.copy()
    logged[is_finite] = _in_own_order(finite, spread)
    trend = find_trend(logged)
    if trend is None:
        return _with_caveat(judge(x, confidence=confidence, seed=seed)), None
    verdict = judge(trend.ratios, what="values about the trend", confidence=confidence, seed=seed)
    if lost := _lost_about_trend(trend, finite, is_finite):
        verdict = inconclusive(lost)
    if trend.surges and verdict.word == "not-heavy":
        reason = (
            f"{verdict.reason} But the level itself shoots up from about value "
            f"{trend.surges[0] + 1:,}, as in a loss spike or a divergence, and that is not counted."
        )
        verdict = replace(verdict, word="inconclusive", reason=reason)
    return _with_caveat(replace(verdict, notes=(trend.describe(), *verdict.notes))), trend


def _with_caveat(verdict: Verdict) -> Verdict:
    """Batch norms of light noise are tight. Where they are not, reuse may be why the top is light."""
    sizes = verdict.sizes
    if verdict.word != "not-heavy" or sizes.max() < _SPREAD * np.median(sizes):
        return verdict
    note = (
        "If these are norms of batches over many epochs, the same examples come back, which can "
        "hide a heavy tail. A capture judges the examples themselves."
    )
    return replace(verdict, notes=(*verdict.notes, note))


def judge_logged_vectors(
    vectors: np.ndarray, n_overflows: int, seed: int
) -> tuple[NoiseTail, Trend | None]:
    """The vectors are centred on their median: a mean that outliers dominate would be an offset."""
    trend = find_trend(np.linalg.norm(vectors, axis=1))
    if trend is not None:
        vectors = trend.divided(vectors)
    centred = vectors - np.median(vectors, axis=0)
    norms = np.linalg.norm(centred, axis=1)
    verdict = judge_vectors(
        np.append(norms, np.full(n_overflows, np.inf)),
        cross_projections(centred, norms),
        what="norms" if trend is None else "norms about the trend",
        is_log=True,
        seed=seed,
    )
    if trend is not None:
        verdict = replace(verdict, notes=(trend.describe(), *verdict.notes))
    # Partners are far apart, since neighbours along a run are alike.
    lags = np.linspace(len(norms) / 4, len(norms) / 2 - 1, _PARTNERS).astype(int)
    products = [np.einsum("ij,ij->i", centred[lag:], centred[:-lag]) for lag in lags]
    ratio = gaussian_ratio(norms, float(np.var(np.concatenate(products))))
    return NoiseTail(verdict=verdict, gaussian_ratio=ratio), trend


def _in_own_order(x: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Spreading sorted values over their cells must not make them look like a trend."""
    return x if is_sorted(x) else spread


def _hidden_by_logging(x: np.ndarray, spread: np.ndarray) -> str:
    """Why the log cannot show its tail, or nothing."""
    if np.count_nonzero(x) < MIN_VALUES:
        return ""
    smoothing = artefacts.smoothing(_in_own_order(x, spread))
    # A smoothed log lingers near its top, so there only a tight pile means clipping.
    if n_piled := artefacts.n_piled_at_top(abs(spread), tightly=bool(smoothing)):
        below = spread[abs(spread) < np.sort(abs(spread))[-n_piled]]
        if len(np.unique(below)) < len(below) / 2:
            return "Most values repeat another, as in a log that was filled forward. Use each once."
        return (
            f"{share(n_piled / len(x))} of the values are piled up at {abs(x).max():.4g}, as after "
            "clipping, so the tail above that is unknown. Log the norm before it is clipped: "
            "clip_grad_norm_ returns it."
        )
    return smoothing


def _lost_about_trend(trend: Trend, logged: np.ndarray, is_finite: np.ndarray) -> str:
    """Why the values about the trend do not show the noise, or nothing."""
    if neighbour_correlation(trend.ratios) > _SMOOTH_RATIOS:
        return "The values follow a smooth curve, with too little noise about it to judge a tail."
    cell_widths = rounding.spacing(logged)
    if cell_widths is None:
        return ""
    n_coarse = np.count_nonzero((trend.level[is_finite] < cell_widths) | (logged == 0))
    if n_coarse < len(logged) / 2:
        return ""
    return (
        f"The values are too discrete to judge a tail: {share(n_coarse / len(logged))} of them "
        "are no larger than their last digit. Log more digits."
    )
