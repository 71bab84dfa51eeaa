"""Find by experiment which rows of each activation belong to which example.

A few examples are run twice, the second time in another order, with dropout and other noise held
constant. Under the right layout, each example's rows move with it. That holds under BatchNorm and
under a contrastive loss too, since those do not depend on the order. Under a wrong one, such as
time taken for the batch, the rows stay where they were or mix.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.data.source import same
from sgnstats.capture.errors import MissingInternal, NotApplicable
from sgnstats.capture.examples.passes import BatchPass, quiet_pass
from sgnstats.capture.per_example.layers import LINEAR_INPUT, RULES, linear_input
from sgnstats.capture.per_example.nodes import Edge, Node, kind, leaf_of, shape_of, upstream
from sgnstats.capture.per_example.pairs import Layout
from sgnstats.capture.problem import Problem
from sgnstats.capture.trace import internals
from sgnstats.capture.trees import map_leaves, tensors_in
from sgnstats.tensors.devices import wide_type
from sgnstats.tensors.rows import pieces

_FOLLOWS = 0.1  # the error under a layout, over what it would be if the rows had stayed in place
_ALIKE = 1e-5  # examples whose norms differ by less than this share cannot be told apart
_ROUNDING = 1e-3
_HALF_ROUNDING = 3e-2

# For each layout that fits an activation's shape: each example's norms, as (witness, example).
Fingerprints = dict[Layout, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    run: BatchPass  # the second pass, whose graph is still there
    layouts: dict[Edge, Layout]  # of the activations whose rows moved with their examples
    outputs: dict[int, Layout]  # the same for ``run.outputs``


def shuffled_twice(problem: Problem, positions: np.ndarray, *, with_sites: bool) -> Experiment:
    """Without ``with_sites`` only the model's outputs are looked at."""
    n = len(positions)
    shuffle = _shuffle(n)
    with problem.fresh_pass():
        batch = problem.fetch(problem.source.index(positions))
        other = problem.fetch(problem.source.index(positions[shuffle]))
        moved = _with_rows_moved(batch, shuffle)
        if moved is not None and not _holds_same_values(batch, other):  # it is augmented
            other = moved
        is_batch_first = moved is not None and all(map(same, tensors_in(moved), tensors_in(other)))
    edges, before = _observed(problem, batch, n, with_sites)[1:]
    kinds = [kind(node) for node, _ in edges]
    del edges  # and with them the first pass's graph
    run, edges, after = _observed(problem, other, n, with_sites)
    if kinds != [kind(node) for node, _ in edges]:
        raise NotApplicable("the model runs differently when its examples change places")
    rounding = _HALF_ROUNDING if problem.is_half else _ROUNDING
    layouts = {}
    for edge, one, two in zip(edges, before, after, strict=True):
        layout = _verified(one, two, shuffle, rounding, shape_of(*edge))
        if layout is not None:
            layouts[edge] = layout
    outputs = {}
    for k, edge in enumerate(run.output_edges):
        if edge in layouts:
            outputs[k] = layouts[edge]
        elif is_batch_first and _has_one_row_each(shape_of(*edge), n):
            # The order matters to this model. Row i of its output still meets row i of the target.
            outputs[k] = Layout(axis=0, name="graphs" if problem.source.many_graphs else "blocks")
    return Experiment(run=run, layouts=layouts, outputs=outputs)


def _shuffle(n: int) -> np.ndarray:
    """One cycle through all places. It is no rotation, which would fit rotated layouts too."""
    cycle = np.concatenate([np.arange(0, n, 2), np.arange(1, n, 2)[::-1]])
    shuffle = np.empty(n, np.int64)
    shuffle[cycle] = np.roll(cycle, -1)
    return shuffle


def _has_one_row_each(shape: tuple[int, ...], n: int) -> bool:
    return shape[0] == n and n not in shape[1:]


def _with_rows_moved(batch: Any, shuffle: np.ndarray) -> Any:
    """The batch in another order, or None unless all its tensors have a row for each example."""
    tensors = tensors_in(batch)
    has_rows = [t.layout == torch.strided and t.shape[:1] == shuffle.shape for t in tensors]
    if not has_rows or not all(has_rows):
        return None
    return map_leaves(lambda leaf: leaf[shuffle] if isinstance(leaf, Tensor) else leaf, batch)


def _holds_same_values(batch: Any, other: Any) -> bool:
    def values(tensor: Tensor) -> Tensor:
        return (tensor.real if tensor.is_complex() else tensor).flatten().sort().values

    return all(map(same, map(values, tensors_in(batch)), map(values, tensors_in(other))))


def _observed(
    problem: Problem, batch: Any, n: int, with_sites: bool
) -> tuple[BatchPass, list[Edge], list[Fingerprints]]:
    with problem.fresh_pass():
        run = quiet_pass(problem, batch, n)
        edges = run.output_edges
        if with_sites:
            nodes = [node for node in upstream(run.loss.grad_fn) if leaf_of(node)[0] is None]
            sites = [(node, 0) for node in nodes if _has_one_result(node)]
            edges = list(dict.fromkeys([*edges, *sites]))
        edges = [edge for edge in edges if any(map(run.ways, shape_of(*edge)))]
        if not with_sites:
            pairs = zip(edges, run.deltas(edges), strict=True)
            return run, edges, [_fingerprints(run, *pair) for pair in pairs]
        seen: dict[Edge, Fingerprints] = {}
        run.visit_deltas(
            edges, lambda edge, delta: seen.update({edge: _fingerprints(run, edge, delta)})
        )
        return run, edges, [seen.get(edge, {}) for edge in edges]


def _has_one_result(node: Node) -> bool:
    """Or one that counts, beside the moments that a normalisation keeps."""
    return kind(node) in RULES or internals.n_results(node) == 1


def _fingerprints(run: BatchPass, edge: Edge, delta: Tensor | None) -> Fingerprints:
    """The witnesses are the gradient and, since that may be zero, a linear layer's input."""
    if delta is None or delta.layout != torch.strided:
        return {}
    fingerprints = {}
    for axis, length in enumerate(delta.shape):
        ways = run.ways(length)
        if not ways:
            continue
        witnesses = [delta.movedim(axis, 0).reshape(length, -1)]
        if kind(edge[0]) in LINEAR_INPUT and axis < delta.ndim - 1:
            with suppress(MissingInternal):
                internals.keep_recomputed(edge[0])
            with suppress(NotApplicable, RuntimeError):  # a frozen weight's input is not kept
                inputs = linear_input(edge[0]).to_dense()
                witnesses.append(inputs.movedim(axis, 0).reshape(length, -1))
        norms = torch.stack([_row_norms(witness) for witness in witnesses]).cpu().numpy()
        for name, example in ways.items():
            squares = [np.bincount(example.cpu().numpy(), row**2, run.n) for row in norms]
            fingerprints[Layout(axis=axis, name=name)] = np.sqrt(squares)
    return fingerprints


def _row_norms(rows: Tensor) -> Tensor:
    """With uneven weights, since all rows that leave a layer norm have the same plain norm."""
    device = rows.device
    weights = torch.linspace(0.5, 1.5, rows.shape[1], dtype=wide_type(device), device=device)
    parts = pieces(len(rows), rows.shape[1], rows)
    return torch.cat([torch.linalg.vector_norm(rows[part] * weights, dim=1) for part in parts])


def _verified(
    before: Fingerprints,
    after: Fingerprints,
    shuffle: np.ndarray,
    rounding: float,
    shape: tuple[int, ...],
) -> Layout | None:
    """The first layout under which the examples' norms differ and change places as they did.

    Where nothing tells the examples apart, only an axis with one row for each will do.
    """
    undecided = []
    for layout, norms in before.items():
        if layout not in after or not np.isfinite([norms, after[layout]]).all():
            continue
        size = np.linalg.norm(norms, axis=1)
        error = np.linalg.norm(after[layout] - norms[:, shuffle], axis=1)
        error_if_unmoved = np.linalg.norm(norms - norms[:, shuffle], axis=1)
        has_moved = error <= _FOLLOWS * error_if_unmoved
        if (~has_moved & (error > rounding * size)).any():
            continue
        if (has_moved & (error_if_unmoved > _ALIKE * size)).any():
            return layout
        if shape[layout.axis] == len(shuffle) and shape.count(len(shuffle)) == 1:
            undecided.append(layout)
    return undecided[0] if undecided else None
