"""Recognise the autograd nodes that move rows between the vertices of a graph.

Gathers, sums of messages and products with an adjacency matrix are all Y = AX for a fixed sparse
matrix A. Each is read into the same form: a list of A's entries, which are called links.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sgnstats.capture.per_example.nodes import (
    Edge,
    Node,
    kind,
    leaf_of,
    operand,
    operand_shape,
    saved_axis,
    shape_of,
)
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.internals import saved

# Their operand 0 is the tensor that is added to, and operand 1 holds the messages.
SCATTERS = ("ScatterAdd", "IndexAdd")


@dataclass(kw_only=True)
class Aggregation:
    """Row ``target[e]`` of a result receives ``weights[e]`` times row ``source[e]`` of ``edge``."""

    edge: Edge
    target: Tensor
    source: Tensor
    weights: Tensor | None = None  # None if all are 1


def aggregation_at(node: Node, device: torch.device) -> Aggregation | None:
    """The links along which ``node`` moves rows, or None if it does something else."""
    if kind(node) in SCATTERS:
        return _scatter(node)
    if kind(node) in ("Mm", "Addmm", "SparseAddmm"):
        return _adjacency(node)
    source = _gathered_rows(node)
    if kind(node) == "Slice" and _is_along_rows(node):
        rows = slice(*(_bound(saved(node, name)) for name in ("start", "end", "step")))
        source = torch.arange(operand_shape(node, 0)[0], device=device)[rows]
    if source is None:
        return None
    target = torch.arange(len(source), device=source.device)
    return Aggregation(edge=node.next_functions[0], target=target, source=source)


def _is_along_rows(node: Node) -> bool:
    return saved_axis(node, len(shape_of(node))) == 0


def _bound(value: int | None) -> int | None:
    return None if value is None else internals.signed(value)


def _gathered_rows(node: Node) -> Tensor | None:
    """The rows that ``node`` picks from its operand, if that is all it does."""
    if kind(node) == "IndexSelect" and _is_along_rows(node):
        index = saved(node, "index")
    elif kind(node) == "Index" and len(saved(node, "indices")) == 1:
        (index,) = saved(node, "indices")
    else:
        return None
    if index.ndim != 1:
        return None
    if index.dtype in (torch.bool, torch.uint8):
        return index.nonzero().flatten()
    n_rows = operand_shape(node, 0)[0]
    return index.long() % n_rows  # a negative index counts from the end


def _scattered_rows(node: Node) -> Tensor | None:
    """The row to which ``node`` adds each message, if it adds whole rows as they are."""
    if not _is_along_rows(node):
        return None
    index = saved(node, "index")
    if kind(node) == "IndexAdd":
        return index.long() if saved(node, "alpha") == 1 else None
    # scatter_add has an index for each entry. Whole rows move if one column was expanded to it.
    is_expanded = all(
        index.stride(axis) == 0 or index.shape[axis] == 1 for axis in range(1, index.ndim)
    )
    covers_messages = index.shape == operand_shape(node, 1)
    covers_rows = index.shape[1:] == shape_of(node)[1:]
    if not (is_expanded and covers_messages and covers_rows):
        return None
    first_column = (slice(None), *[0] * (index.ndim - 1))
    return index[first_column].long()


def _scatter(node: Node) -> Aggregation | None:
    """A sum of messages.

    Where they are gathered rows, perhaps times a fixed weight each, the links lead straight to
    those rows, so that no gradient is ever held for each message.
    """
    messages = operand(node, 1)
    if messages is None:
        return None
    target = _scattered_rows(node)
    if target is None:
        return None
    from_messages = Aggregation(
        edge=node.next_functions[1],
        target=target,
        source=torch.arange(len(target), device=target.device),
    )
    gather, weights = _without_row_weights(messages)
    source = _gathered_rows(gather)
    if source is None or shape_of(gather) != operand_shape(node, 1):
        return from_messages
    return replace(from_messages, edge=gather.next_functions[0], source=source, weights=weights)


def _without_row_weights(node: Node) -> tuple[Node, Tensor | None]:
    """If ``node`` multiplies each row by a fixed number: the node before it, and those numbers."""
    if kind(node) != "Mul":
        return node, None
    needing_gradient = [
        k for k, (source, _) in enumerate(node.next_functions) if source is not None
    ]
    if len(needing_gradient) > 1:
        return node, None
    (k,) = needing_gradient
    weights = saved(node, "other" if k == 0 else "self")
    shape = shape_of(node)
    one_a_row = shape[:1] + (1,) * (len(shape) - 1)
    if not isinstance(weights, Tensor) or weights.shape != one_a_row:
        return node, None
    return operand(node, k), weights.flatten()


def _adjacency(node: Node) -> Aggregation | None:
    """A fixed matrix, dense or sparse, times the rows."""
    *other_edges, edge = node.next_functions
    rows, _ = edge
    if rows is None or any(source is not None for source, _ in other_edges):
        return None
    parameter, _ = leaf_of(rows)
    if parameter is not None:  # fixed features times a weight: a linear layer
        return None
    if kind(node) == "Mm":
        matrix = saved(node, "self")
    elif saved(node, "alpha") == 1:
        matrix = saved(node, "mat1")
    else:
        return None
    entries = matrix.to_sparse_coo().coalesce()
    target, source = entries.indices()
    return Aggregation(edge=edge, target=target, source=source, weights=entries.values())
