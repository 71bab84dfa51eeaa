"""``chaos_test``: are the entries of random small submatrices jointly independent?"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from sgnstats._checks import Rng, as_seed, choice, count
from sgnstats.stats.independence.joint_test import permuted_statistics
from sgnstats.stats.labelled import is_dataset
from sgnstats.stats.results import Result
from sgnstats.stats.samples import UnusableSample, as_array, monte_carlo_pvalue

_MIN_SAMPLES, _MAX_SAMPLES = 8, 2000
_BARELY = 0.5  # of the start's own spread
_WRAPPERS = ("state_dict", "model_state_dict", "model")
_MIN_CELL = 5  # entries with the same pair of labels


@dataclass(frozen=True, repr=False)
class ChaosTest(Result):
    """For a state_dict, ``table`` has a row per matrix and the rest is that of the least p-value."""

    pvalue: float  # for a state_dict, after Holm's correction
    statistic: float
    n_samples: int  # submatrices in a split
    k: int
    tested: str  # "weights" or "increments", perhaps "given the labels"
    moved: float | None  # distance from the start, over the spread of the start's entries
    pvalues: np.ndarray = field(repr=False)  # of each split
    table: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()


def chaos_test(
    weights: Any,
    *,
    initial: Any = None,
    increments: bool = False,
    labels: Any = None,
    k: int = 2,
    n_splits: int | None = None,
    method: str = "dhsic",
    n_resamples: int = 999,
    rng: Rng = None,
) -> ChaosTest:
    """Test propagation of chaos: the joint independence of the k² entries of a random submatrix.

    Within a split of a matrix the submatrices share no row or column, and in a symmetric one no vertex. So a
    matrix of side n gives n / k of them, or n / 2k; replicas each add theirs, up to 2,000 in all.

    Parameters
    ----------
    weights
        A matrix, a stack (replica, row, column), a path of ``graphon.sgd``, a model, a state_dict
        or checkpoint, or a list of those as replicas. A kernel (out, in, ...) of a state_dict is
        read as ``out`` rows.
    initial
        The same before training. Weights that barely left an i.i.d. start pass trivially, so the
        result says how far they moved. A path brings its own.
    increments
        Test ``weights - initial``.
    labels
        Each vertex's label, for a square matrix. Entries are replaced by their ranks among those
        with the same two labels, so the test is of independence given the labels. Real labels
        with too few entries to a pair are grouped by rank into √n classes.
    n_splits
        Pair the groups of rows with those of columns in so many ways, which share no entry, and
        test the mean of their statistics. ``pvalues`` holds each one's own. By default there are
        enough for 1,000 submatrices, and at most 16.
    method, n_resamples
        As in :func:`independence_test`.

    Examples
    --------
    >>> g = np.random.default_rng(0)
    >>> chaos_test(g.normal(size=(200, 200)) + g.normal(size=(200, 1)), rng=0).pvalue
    0.001
    """
    if isinstance(weights, str | os.PathLike) or isinstance(initial, str | os.PathLike):
        raise ValueError("Pass a checkpoint's content, not its path: chaos_test(torch.load(path)).")
    if is_dataset(weights):
        from_start = (
            initial is None and weights["time"].values[0] == 0 and weights.sizes["time"] > 1
        )
        weights, initial = weights["weights"][-1], weights["weights"][0] if from_start else initial
    if increments and initial is None:
        raise ValueError("increments=True needs the weights before training, as initial=.")
    k, seed, n_resamples = count("k", k, 2), as_seed(rng), count("n_resamples", n_resamples)
    choice("method", method, ["dhsic", "multivariance"])

    def one(after: np.ndarray, before: np.ndarray | None) -> ChaosTest:
        generator = np.random.default_rng(seed)
        stack, moved, notes = _prepared(after, before, increments)
        symmetric = stack.shape[1] == stack.shape[2] and abs(
            stack - stack.mT
        ).max() <= 1e-5 * np.ptp(stack)
        if labels is not None:
            stack = _ranks_given(stack, labels, symmetric, generator)
        splits = _submatrices(stack, k, symmetric, n_splits, generator)
        found = np.array(
            [permuted_statistics(samples, method, n_resamples, generator) for samples in splits]
        )
        pvalue, *pvalues = (monte_carlo_pvalue(row[0], row[1:]) for row in (found.mean(0), *found))
        tested = ("increments" if increments else "weights") + " given the labels" * (
            labels is not None
        )
        return ChaosTest(
            pvalue,
            float(found[:, 0].mean()),
            len(splits[0]),
            k,
            tested,
            moved,
            np.array(pvalues),
            None,
            tuple(notes),
        )

    layers = _matrices(weights)
    if layers is None:
        return one(
            as_array(weights, "weights"), None if initial is None else as_array(initial, "initial")
        )
    starts = {} if initial is None else _matrices(initial) or {}
    if initial is not None and (missing := set(layers) - set(starts)):
        raise ValueError(
            f"initial must be a state_dict with the same matrices; it lacks {min(missing)}."
        )
    results, notes = {}, []
    for name, stack in layers.items():
        try:
            results[name] = one(stack, starts.get(name))
        except UnusableSample as error:
            notes.append(f"{name} is left out. {error}")
    return _combined(results, notes)


def _matrices(value: Any) -> dict[str, np.ndarray] | None:
    """The stacks of a state_dict's matrices, or None if ``value`` is an array."""
    replicas = [
        v.state_dict() if hasattr(v, "state_dict") else v
        for v in (value if isinstance(value, list | tuple) else [value])
    ]
    if not replicas or not all(isinstance(replica, Mapping) for replica in replicas):
        return None
    # A training checkpoint holds the weights under one of these keys.
    replicas = [
        next((r[k] for k in _WRAPPERS if isinstance(r.get(k), Mapping)), r) for r in replicas
    ]
    names = [
        n for n, v in replicas[0].items() if getattr(v, "ndim", 0) >= 2 and "float" in str(v.dtype)
    ]
    return {
        n: np.stack([as_array(r[n], n).reshape(len(r[n]), -1) for r in replicas]) for n in names
    }


def _combined(results: dict[str, ChaosTest], notes: list[str]) -> ChaosTest:
    from statsmodels.stats.multitest import multipletests

    if not results:
        raise UnusableSample(" ".join(["There is no matrix to test.", *notes[:1]]))
    columns = ("pvalue", "statistic", "n_samples", "moved")
    table = pd.DataFrame(
        [[getattr(r, c) for c in columns] for r in results.values()],
        pd.Index(results, name="matrix"),
        columns,
    )
    table.insert(1, "corrected", multipletests(table["pvalue"], method="holm")[1])
    notes += dict.fromkeys(
        f"{name}: {note}" if r.moved is not None else note
        for name, r in results.items()
        for note in r.notes
    )
    least = results[table["pvalue"].idxmin()]
    return ChaosTest(
        **{
            **vars(least),
            "pvalue": float(table["corrected"].min()),
            "table": table,
            "notes": tuple(notes),
        }
    )


def _prepared(
    after: np.ndarray, before: np.ndarray | None, increments: bool
) -> tuple[np.ndarray, float | None, list[str]]:
    if after.ndim not in (2, 3) or not after.size:
        raise ValueError(
            f"weights must be a matrix or a stack (replica, row, column), got shape {after.shape}."
        )
    stack, moved, notes = after.reshape(-1, *after.shape[-2:]), None, []
    if before is None:
        notes.append("Without initial=, it is unknown whether the weights left their start.")
    elif before.shape not in (after.shape, after.shape[-2:], (1, *after.shape[-2:])):
        raise ValueError(f"initial has shape {before.shape}, and weights {after.shape}.")
    else:
        change = stack - before
        moved = float(np.sqrt(np.mean(change**2)) / before.std()) if np.ptp(before) else np.inf
        if increments:
            stack = change
        elif moved < _BARELY:
            notes.append(
                f"The weights moved by only {moved:.2g} of their start's spread, so passing says "
                f"little. Test increments=True."
            )
    if not np.ptp(stack):
        raise UnusableSample(f"The {'increments' if increments else 'weights'} are constant.")
    return stack, moved, notes


def _ranks_given(
    stack: np.ndarray, labels: Any, symmetric: bool, rng: np.random.Generator
) -> np.ndarray:
    """Each entry's rank among those with its labels, with ties broken at random, on (0, 1)."""
    n, values = stack.shape[1], np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels)
    if values.shape != (n,) or stack.shape[2] != n:
        raise ValueError(
            f"labels needs a square matrix and one label per vertex; got {values.shape} for "
            f"{stack.shape[1:]}."
        )
    _, codes, sizes = np.unique(values, return_inverse=True, return_counts=True)
    if len(stack) * np.median(sizes[codes]) ** 2 < _MIN_CELL:
        if values.dtype.kind != "f":
            raise ValueError(
                f"Most pairs of labels have under {_MIN_CELL} entries. Use fewer labels or more replicas."
            )
        codes = ((sizes.cumsum() - sizes)[codes] * np.sqrt(n).round() // n).astype(int)
    rows, columns = np.triu_indices(n, 1) if symmetric else np.indices((n, n)).reshape(2, -1)
    pair = (
        np.sort([codes[rows], codes[columns]], axis=0)
        if symmetric
        else (codes[rows], codes[columns])
    )
    cells, entries = np.tile(pair[0] * n + pair[1], len(stack)), stack[:, rows, columns].ravel()
    order = np.lexsort((rng.random(len(cells)), entries, cells))
    _, first, lengths = np.unique(cells[order], return_index=True, return_counts=True)
    entries[order] = (
        np.arange(len(order)) - first.repeat(lengths) + rng.random(len(order))
    ) / lengths.repeat(lengths)
    ranks = np.zeros_like(stack)
    ranks[:, rows, columns] = entries.reshape(len(stack), -1)
    return ranks + ranks.mT if symmetric else ranks


def _submatrices(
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
