"""The examples' terms at one site, from the δ that training's backward pass brings to it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.monitor.batch import Batch
from sgnstats.capture.monitor.rows import delta_by_pair, rows_of
from sgnstats.capture.monitor.sites import Site
from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example.cells import at_gates, is_cell_bias
from sgnstats.capture.per_example.collector import Collector
from sgnstats.capture.per_example.factors import Product, Term
from sgnstats.capture.per_example.layers import (
    MATRIX_OPERAND,
    RULES,
    WHOLE_LINEAR,
    arithmetic,
    by_own_backward,
    looked_up,
    summed_over_copies,
)
from sgnstats.capture.per_example.nodes import (
    RESHAPES,
    Edge,
    Node,
    kind,
    leaf_of,
    operand,
    operand_shape,
    shape_of,
    upstream,
)
from sgnstats.capture.per_example.pairs import Rows
from sgnstats.capture.trace import internals
from sgnstats.tensors.rows import pieces

_RULES: dict[str, Callable[[Node, int, Tensor, Rows], Term]] = {
    **RULES,
    "Expand": summed_over_copies,
}
Deltas = Sequence[Tensor | None]


def of_penalty(site: Site, deltas: Deltas, parameters: Parameters) -> Iterator[tuple[int, Tensor]]:
    """The penalty's gradient, by parameter."""
    assert deltas[0] is not None
    for k, reached in site.operands.items():
        edge = site.node.next_functions[k]
        _require_harmless_backward(edge[0], reached, parameters)
        delta = arithmetic(site.node, k, deltas[0], Rows(1)).reshape(shape_of(*edge))
        inputs = [parameters.tensors[i] for i in reached]
        gradients = torch.autograd.grad([GradientEdge(*edge)], inputs, [delta], retain_graph=True)
        yield from zip(reached, gradients, strict=True)


def of_site(
    site: Site, deltas: Deltas, batch: Batch, parameters: Parameters, may_split: bool
) -> Iterator[Collector]:
    """The terms of all examples, or with ``may_split`` of a few consecutive ones at a time."""
    node = site.node
    internals.keep_recomputed(node)
    for k, reached in site.operands.items():
        source = operand(node, k)
        if leaf_of(source)[0] is None and _shared_embedding(source) is None:
            _require_harmless_backward(source, reached, parameters)
    rows = [
        None if delta is None else rows_of(place, delta, batch)
        for place, delta in zip(site.places, deltas, strict=True)
    ]
    for part in _parts(site, deltas[0], rows[0]) if may_split else rows[:1]:
        collector = Collector(parameters, allows_hooks=True)
        for k, block in _blocks(site, deltas, [part, *rows[1:]], batch.n).items():
            collector.add(*_past_embedding(node.next_functions[k], block), list(site.operands[k]))
        yield collector


def _shared_embedding(source: Node) -> Node | None:
    """The node that looked this operand up, if all examples share such rows, as of positions."""
    while kind(source) in RESHAPES or kind(source) == "ToCopy":
        source = operand(source, 0)
    is_table = kind(source) == "Embedding" and leaf_of(operand(source, 0))[0] is not None
    return source if is_table else None


def _past_embedding(edge: Edge, block: Term) -> tuple[Edge, Term]:
    embedding = _shared_embedding(edge[0])
    if embedding is None:
        return edge, block
    internals.keep_recomputed(embedding)
    vectors = block.dense().values
    indices = internals.saved(embedding, "indices").reshape(1, -1).expand(len(vectors), -1)
    return embedding.next_functions[0], looked_up(embedding, indices, vectors, Rows(len(vectors)))


def _blocks(site: Site, deltas: Deltas, rows: list[Rows | None], n: int) -> Mapping[int, Term]:
    """By the layer's rule, or else by the operator's own backward pass on each example in turn."""
    node = site.node
    operator = kind(node)
    if deltas[0] is not None and rows[0] is not None:
        try:
            return _by_rule(site, deltas, rows[0])
        except NotApplicable:
            if rows[0].n < n:  # a part of the batch
                raise
    # cuDNN's recurrent backward pass uses up its state. Torch copies that until the hooks have run.
    if isinstance(node, BackwardCFunction):
        raise NotApplicable(f"it is used by {operator}, which cannot safely be run again")
    return by_own_backward(node, list(site.operands), deltas, rows)


def _by_rule(site: Site, deltas: Deltas, rows: Rows) -> dict[int, Term]:
    node = site.node
    operator = kind(node)
    if all(is_cell_bias(node, k) for k in site.operands):
        by_row = {k: at_gates(node, k, deltas) for k in site.operands}
        return {k: rows.total(delta_by_pair(rows, gradient)) for k, gradient in by_row.items()}
    if operator not in _RULES:
        raise NotApplicable(f"there is no rule for {operator}")
    assert deltas[0] is not None
    delta = delta_by_pair(rows, deltas[0])
    return {k: _term(node, k, delta, rows) for k in site.operands}


def _term(node: Node, k: int, delta: Tensor, rows: Rows) -> Term:
    """With all that is known of the rows, which a device would otherwise be asked to count."""
    operator = kind(node)
    is_on_matrix = operator in MATRIX_OPERAND or (operator == WHOLE_LINEAR and delta.ndim == 2)
    if is_on_matrix:  # all rows of the input are used
        term = _RULES[operator](node, k, delta, replace(rows, row=None))
        return (
            replace(term, row=rows.row)
            if isinstance(term, Product) and rows.row is not None
            else term
        )
    term = _RULES[operator](node, k, delta, rows)
    is_even = rows.example is None or rows.run > 0
    return replace(term, is_even=is_even) if isinstance(term, Product) else term


def _parts(site: Site, delta: Tensor | None, rows: Rows | None) -> list[Rows | None]:
    """A convolution's patches and terms are many times as large as its input."""
    node = site.node
    if delta is None or rows is None or kind(node) != "Convolution" or min(site.operands) != 1:
        return [rows]
    if rows.example is not None or rows.axis != 0 or internals.saved(node, "transposed"):
        return [rows]
    n_outputs, *kernel_shape = operand_shape(node, 1)
    n_positions = prod(delta.shape[2:])
    width = prod(kernel_shape) * internals.saved(node, "groups") * n_positions
    width += min(n_outputs * prod(kernel_shape), width + n_outputs * n_positions)
    every = torch.arange(rows.n, device=delta.device)
    return [replace(rows, n=len(every[p]), row=every[p]) for p in pieces(rows.n, width, delta)]


def _require_harmless_backward(root: Node, reached: Sequence[int], parameters: Parameters) -> None:
    """A weight that is computed from parameters takes one more backward pass, from it to them."""
    if any(internals.gradient_hooks(parameters.tensors[i]) for i in reached):
        raise NotApplicable("its gradient hook would be called once more")
    for node in upstream(root):
        if isinstance(node, BackwardCFunction) or internals.is_recomputed(node):
            raise NotApplicable("a weight is made from it in a checkpoint or a custom function")
