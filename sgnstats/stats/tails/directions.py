"""The verdict on vectors, from their norms and their leading directions.

A norm hides one heavy direction among many light ones: with a hundred Gaussian directions, only the
few values above 10 move it. So the vectors are also judged along directions that other vectors found.
"""

from dataclasses import replace

import numpy as np

from sgnstats.stats.labelled import Projections
from sgnstats.stats.tails.verdict import Verdict, judge

N_DIRECTIONS = 3
FEWEST_FOR_PART = 300  # vectors; among fewer, some direction or layer looks heavy by chance
_CANDIDATES = 64  # the largest vectors of a half, which give the directions
_HIDDEN = 1 / 3  # a direction's median size, over the median norm
_EXPLAINED = 2 / 3  # of the excess squared norm of a direction's largest vectors
_LARGEST = 5


def cross_projections(vectors: np.ndarray, norms: np.ndarray) -> Projections:
    """Each half of the vectors along the leading directions of the other half."""
    halves = [np.arange(0, len(vectors), 2), np.arange(1, len(vectors), 2)]
    n_directions = min(N_DIRECTIONS, vectors.shape[1], len(halves[1]))
    values = np.empty((len(vectors), n_directions))
    for finding, held_out in (halves, halves[::-1]):
        largest = finding[np.argsort(norms[finding])[-_CANDIDATES:]]
        _, _, directions = np.linalg.svd(vectors[largest], full_matrices=False)
        values[held_out] = (vectors @ directions[:n_directions].T)[held_out]
    return Projections(values, norms)


def judge_vectors(
    norms: np.ndarray,
    projections: Projections | None,
    *,
    what: str,
    is_log: bool = False,
    confidence: float = 0.95,
    seed: int = 0,
) -> Verdict:
    """The norms' verdict, unless they hide a direction with a heavier tail."""
    of_norms = judge(
        norms, what=what, are_norms=True, is_log=is_log, confidence=confidence, seed=seed
    )
    if projections is None or of_norms.tail is None or len(norms) < FEWEST_FOR_PART:
        return of_norms
    if of_norms.is_bent and not of_norms.tail.offset:
        return of_norms  # norms that spread so widely hide nothing
    best = of_norms
    for values in projections.values.T:
        if not _is_hidden(values, projections.norms):
            continue
        along = judge(
            values,
            what="projections on a leading direction",
            is_log=is_log,
            confidence=confidence,
            seed=seed,
        )
        if _is_heavier(along, best):
            note = f"One direction has a heavier tail than the {what} show, so it is judged."
            best = replace(along, part="direction", notes=(note, *along.notes))
    return best


def _is_hidden(values: np.ndarray, norms: np.ndarray) -> bool:
    """Whether the direction is a small part of most vectors, and the main part of some large ones."""
    is_finite = np.isfinite(values) & np.isfinite(norms)
    unit = np.median(norms[is_finite]) if is_finite.any() else 0
    if not unit:
        return False
    values = values[is_finite] / unit
    norms = norms[is_finite] / unit
    sizes = abs(values - np.median(values))
    largest = np.argsort(sizes)[-_LARGEST:]
    own_excess = values[largest] ** 2 - np.median(values**2)
    whole_excess = norms[largest] ** 2 - 1
    stands_out = norms[largest].max() >= np.quantile(norms, 0.995)
    explains = np.median(own_excess - _EXPLAINED * whole_excess) > 0
    return bool(np.median(sizes) < _HIDDEN and stands_out and explains)


def _is_heavier(along: Verdict, best: Verdict) -> bool:
    if along.tail is None or best.tail is None:
        return False
    if along.word == "heavy":
        return not best.part or best.word != "heavy" or along.tail.xi > best.tail.xi
    # A direction that is itself light is no reason to leave the norms.
    may_be_heavy = along.word == "inconclusive" and along.tail.alpha < 2 and not along.is_bent
    return best.word == "not-heavy" and may_be_heavy
