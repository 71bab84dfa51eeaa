"""Node dynamics: at each step a uniformly chosen node takes opinion 1 with probability f(r)."""

from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import sparse

from sgnstats._checks import Rng, as_seed, count
from sgnstats._compiled import compiled
from sgnstats.dynamics.driver import MAX_BYTES, Save, drive, paths, saved_steps
from sgnstats.dynamics.rules import Rule, as_rule, k_majority, majority, mixing
from sgnstats.stats.samples import as_array

# Rules are tabulated. Every fraction with a denominator up to 16 is a point of the table, so a
# jump at one is exact; between points a smooth rule is interpolated to about 1e-12.
_POINTS = 720_720


def _tabulated(rule: Rule | str) -> np.ndarray:
    return np.array(as_rule(rule)(np.arange(_POINTS + 1) / _POINTS))


_named_table = lru_cache(8)(_tabulated)


def _table(rule: Rule | str) -> np.ndarray:
    """A user's function is not cached: it may read a variable that has changed."""
    built_in = isinstance(rule, str) or getattr(rule, "__module__", "") == k_majority.__module__
    return _named_table(rule) if built_in else _tabulated(rule)


@compiled(inline="always")
def _chance(table: np.ndarray, sharp: bool, r: float) -> float:  # pragma: no cover
    if sharp and abs(r - 0.5) > 1e-12:  # majority, which must not be blurred near its jump
        return 1.0 * (r > 0.5)
    i = min(int(r * _POINTS), _POINTS - 1)
    return table[i] + (r * _POINTS - i) * (table[i + 1] - table[i])


@compiled()
def _advance_counts(
    ones: np.ndarray,
    lengths: np.ndarray,
    k: int,
    size: int,
    weights: np.ndarray,
    table: np.ndarray,
    sharp: bool,
    low: float,
    high: float,
    rng: np.random.Generator,
) -> None:  # pragma: no cover
    n_groups = len(weights)
    for path in range(len(ones)):
        own, total, taken = ones[path], ones[path].sum(), 0
        while taken < k and low < total < high:
            node = int(rng.random() * (size * n_groups))
            group, seen = int(node >= size), 0.0
            for other in range(n_groups):
                seen += weights[group, other] * own[other]
            change = int(rng.random() < _chance(table, sharp, seen / size)) - int(
                node - group * size < own[group]
            )
            own[group] += change
            total += change
            taken += 1
        lengths[path] += taken


@compiled()
def _advance_nodes(
    opinions: np.ndarray,
    ones: np.ndarray,
    lengths: np.ndarray,
    k: int,
    starts: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    sharp: bool,
    low: float,
    high: float,
    rng: np.random.Generator,
) -> None:  # pragma: no cover
    for path in range(len(ones)):
        own, total, taken = opinions[path], ones[path, 0], 0
        while taken < k and low < total < high:
            node, seen, weight = int(rng.random() * len(own)), 0.0, 0.0
            for link in range(starts[node], starts[node + 1]):
                w = weights[link] if len(weights) else 1.0
                seen += w * own[neighbours[link]]
                weight += w
            if weight > 0:
                opinion = int(rng.random() < _chance(table, sharp, seen / weight))
                total += opinion - own[node]
                own[node] = opinion
            taken += 1
        ones[path, 0] = total
        lengths[path] += taken


def _run(
    kernel: Any,
    before: tuple[Any, ...],
    after: tuple[Any, ...],
    ones: np.ndarray,
    n: int,
    rule: Rule | str,
    n_steps: int | None,
    until: tuple[float, float],
    save: Save,
    generator: np.random.Generator,
    **attrs: Any,
) -> xr.Dataset:
    if not 0 <= until[0] < until[1] <= 1:
        raise ValueError(f"until must be two shares (low, high) from 0 to 1, got {until}.")
    low, high = until[0] * n + 1e-6, until[1] * n - 1e-6
    steps = saved_steps(int(100 * n * np.log(n)) if n_steps is None else n_steps, save, ones.nbytes)
    lengths, law = np.zeros(len(ones), np.int64), (_table(rule), rule in ("majority", majority))
    states = drive(
        lambda k: kernel(*before, ones, lengths, k, *after, *law, low, high, generator),
        lambda: ones * ones.shape[1] / n,
        steps,
    )
    stopped = (ones.sum(1) <= low) | (ones.sum(1) >= high)
    return paths(states, lengths, stopped, steps, 1 / n, n=n, **attrs)


def _shares(start: ArrayLike, length: int) -> np.ndarray:
    shares = as_array(start, "start").ravel()
    if len(shares) != length or shares.min() < 0 or shares.max() > 1:
        raise ValueError(f"start must hold {length} share{'s' * (length > 1)} from 0 to 1.")
    return shares


def _on_counts(
    rule: Rule | str,
    n: int,
    weights: np.ndarray,
    start: ArrayLike,
    n_paths: int,
    n_steps: int | None,
    until: tuple[float, float],
    save: Save,
    rng: Rng,
) -> xr.Dataset:
    """Equal groups, which weigh each other by the rows of ``weights``."""
    seed, size = as_seed(rng), n // len(weights)
    first = np.round(size * _shares(start, len(weights))).astype(np.int64)
    ones = np.tile(first, (count("n_paths", n_paths), 1))
    generator = np.random.default_rng(seed)
    return _run(
        _advance_counts,
        (),
        (size, weights),
        ones,
        n,
        rule,
        n_steps,
        until,
        save,
        generator,
        seed=seed,
    )


def complete_graph(
    rule: Rule | str,
    n: int,
    start: float = 0.5,
    *,
    n_paths: int = 100,
    n_steps: int | None = None,
    until: tuple[float, float] = (0, 1),
    save: Save = None,
    rng: Rng = None,
) -> xr.Dataset:
    """Node dynamics among n nodes that each see all n. Only the count of opinion 1 is simulated.

    Parameters
    ----------
    rule
        ``"voter"``, ``"majority"``, ``"3-majority"`` (or any other number), or a function f(r).
    start
        The share of opinion 1.
    n_steps
        The step limit, by default 100 n log n. A path that meets it is censored.
    until
        A path stops when the share of opinion 1 reaches either bound: by default, at consensus.

    Returns
    -------
    xarray.Dataset
        As :func:`reinforced_walk` gives; the state is the share of opinion 1.
    """
    return _on_counts(
        rule, count("n", n, 2), np.ones((1, 1)), start, n_paths, n_steps, until, save, rng
    )


def two_communities(
    rule: Rule | str,
    n: int,
    delta: float,
    start: ArrayLike = (1, 0),
    *,
    n_paths: int = 100,
    n_steps: int | None = None,
    until: tuple[float, float] = (0, 1),
    save: Save = None,
    rng: Rng = None,
) -> xr.Dataset:
    """Two communities of n / 2 nodes. A node gives weight (1 + δ) / 2 to its own, itself included.

    ``start`` and the state are the two communities' shares of opinion 1. The rest is as in
    :func:`complete_graph`.
    """
    if count("n", n, 2) % 2:
        raise ValueError(f"n must be even, for two equal communities; got {n}.")
    result = _on_counts(rule, n, mixing(delta), start, n_paths, n_steps, until, save, rng)
    return result.assign_attrs(delta=delta)


def _listening(graph: Any) -> sparse.csr_array:
    """Row i holds the weights of the edges into node i."""
    if hasattr(graph, "edge_index"):
        source, target = as_array(graph.edge_index).astype(np.int64)
        weights = graph.get("edge_weight")
        weights = np.ones(len(source)) if weights is None else as_array(weights, "edge_weight")
        return sparse.csr_array((weights, (target, source)), (graph.num_nodes,) * 2)
    if hasattr(graph, "adjacency"):
        import networkx as nx

        graph = nx.to_scipy_sparse_array(graph, dtype=float)
    return sparse.csr_array(graph.T, dtype=float)


def on_graph(
    rule: Rule | str,
    graph: Any,
    start: ArrayLike = 0.5,
    *,
    n_paths: int = 100,
    n_steps: int | None = None,
    until: tuple[float, float] = (0, 1),
    save: Save = None,
    rng: Rng = None,
) -> xr.Dataset:
    """Node dynamics on a networkx graph (``weight``), a PyG graph (``edge_weight``) or a matrix.

    A node listens along the edges into it, and keeps its opinion if there are none. ``start`` is a
    share, placed at random in each path, or each node's opinion. The result also holds the last
    ``opinion`` (path, node). The rest is as in :func:`complete_graph`.
    """
    matrix, seed, n_paths = _listening(graph), as_seed(rng), count("n_paths", n_paths)
    n, generator, given = (
        count("The number of nodes", matrix.shape[0], 2),
        np.random.default_rng(seed),
        as_array(start, "start"),
    )
    if matrix.shape[1] != n or not (np.isfinite(matrix.data) & (matrix.data >= 0)).all():
        raise ValueError("The weights must form a square matrix, finite and not negative.")
    if n * n_paths > MAX_BYTES:
        raise MemoryError(
            f"{n_paths} paths of {n} nodes are past the limit of {MAX_BYTES / 1e9:.0f} GB. Lower n_paths."
        )
    if given.ndim and (given.shape != (n,) or not np.isin(given, (0, 1)).all()):
        raise ValueError(f"start must be a share, or {n} opinions that are 0 or 1.")
    first = given if given.ndim else np.arange(n) < round(n * _shares(given, 1)[0])
    opinions = np.tile(first.astype(np.int8), (n_paths, 1))
    if not given.ndim:
        generator.permuted(opinions, axis=1, out=opinions)
    weights = matrix.data if (matrix.data != 1).any() else np.empty(0)
    links = matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32), weights
    ones = opinions.sum(1, dtype=np.int64, keepdims=True)
    result = _run(
        _advance_nodes,
        (opinions,),
        links,
        ones,
        n,
        rule,
        n_steps,
        until,
        save,
        generator,
        seed=seed,
    )
    return result.assign(opinion=(("path", "node"), opinions))
