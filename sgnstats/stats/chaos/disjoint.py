"""The paper's protocol: a joint-independence test on submatrices that share no row or column."""

import numpy as np

from sgnstats._checks import count
from sgnstats.stats.chaos.labels import Labels
from sgnstats.stats.samples import UnusableSample

_MIN_SAMPLES = 8
_MAX_SAMPLES = 2000


def ranks_given(
    stack: np.ndarray, labels: Labels, symmetric: bool, rng: np.random.Generator
) -> np.ndarray:
    """Each entry's rank in its cell, with ties broken at random, on (0, 1)."""
    shape = stack.shape[1:]
    rows, columns = np.triu_indices(shape[0], 1) if symmetric else np.indices(shape).reshape(2, -1)
    cells = np.tile(labels.cells(symmetric)[rows, columns], len(stack))
    entries = stack[:, rows, columns].ravel()
    order = np.lexsort((rng.random(len(cells)), entries, cells))
    _, first, lengths = np.unique(cells[order], return_index=True, return_counts=True)
    positions = np.arange(len(order)) - first.repeat(lengths) + rng.random(len(order))
    entries[order] = positions / lengths.repeat(lengths)
    ranks = np.zeros_like(stack)
    ranks[:, rows, columns] = entries.reshape(len(stack), -1)
    return ranks + ranks.mT if symmetric else ranks


def submatrices(
    stack: np.ndarray, k: int, symmetric: bool, n_splits: int | None, rng: np.random.Generator
) -> list[np.ndarray]:
    """For each split, the entries of its submatrices as (sample, k²)."""
    n_replicas, height, width = stack.shape
    each = min(height, width) // (2 * k if symmetric else k)
    if each * n_replicas < _MIN_SAMPLES:
        raise UnusableSample(
            f"A {height} × {width} matrix gives {each} disjoint submatrices, and the test needs "
            f"{_MIN_SAMPLES}. Add replicas."
        )
    rows, columns = (
        rng.permuted(np.tile(np.arange(side), (n_replicas, 1)), axis=1) for side in (height, width)
    )
    rows, columns = (
        part[:, : each * k].reshape(n_replicas, each, k)
        for part in (rows, rows[:, ::-1] if symmetric else columns)
    )
    if n_splits is None:
        n_splits = min(-(-1000 // (each * n_replicas)), each, 16)
    if count("n_splits", n_splits) > each:
        raise UnusableSample(
            f"A {height} × {width} matrix has only {each} splits that share no entry."
        )
    replica = np.arange(n_replicas)[:, None, None, None]
    splits = (
        stack[replica, rows[..., None], np.roll(columns, shift, 1)[..., None, :]]
        for shift in range(n_splits)
    )
    return [rng.permutation(samples.reshape(-1, k * k))[:_MAX_SAMPLES] for samples in splits]
