"""Reading the autograd graph: what a node is, and what it was computed from.

A node stands for one operator of the forward pass. ``node.next_functions[k]`` is the edge to its
operand k: the node that made the operand, which is None if it needs no gradient, and which of that
node's results it is.
"""

from functools import cache

import torch
from torch import Tensor

from sgnstats.capture.trace import internals

Node = internals.Node
Edge = tuple[Node, int]

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
RESHAPES = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Unsqueeze", "Squeeze", "Alias", "Clone"}
)
BATCH_NORMS = frozenset(
    (
        "NativeBatchNorm CudnnBatchNorm MiopenBatchNorm NativeBatchNormLegit "
        "NativeBatchNormLegitNoTraining BatchNormWithUpdate BatchNormNoUpdate"
    ).split()
)


def overload(node: Node) -> str:
    """'DivBackward1', say. The overloads of one operator save different values."""
    return type(node).__name__


def kind(node: Node) -> str:
    """'Addmm' for AddmmBackward0. A user's own Function never passes for a built-in one."""
    return _kind_of(node.__class__)


@cache
def _kind_of(node_type: type) -> str:
    if issubclass(node_type, torch.autograd.function.BackwardCFunction):
        return f"the custom function {node_type.__name__}"
    # From the right: ConvolutionBackwardBackward0 is no convolution.
    return node_type.__name__.rsplit("Backward", 1)[0]


def shape_of(node: Node, output: int = 0) -> tuple[int, ...]:
    """The shape of the node's result."""
    return internals.result_shape(node, output)


def operand_shape(node: Node, k: int) -> tuple[int, ...]:
    """The shape of operand ``k``, which must need a gradient."""
    return shape_of(*node.next_functions[k])


def operand(node: Node, k: int) -> Node | None:
    """The node that made operand ``k``, or None if that needs no gradient."""
    return node.next_functions[k][0]


def is_leaf(node: Node | None) -> bool:
    """Whether ``node`` only accumulates the gradient of a tensor, such as a parameter."""
    return node is not None and not node.next_functions


def saved_axis(node: Node, ndim: int) -> int:
    """The node's ``dim``, counted from the front of ``ndim`` axes."""
    return internals.signed(internals.saved(node, "dim")) % max(ndim, 1)


def uses_batch_statistics(batch_norm: Node) -> bool:
    if kind(batch_norm).endswith(("NoTraining", "Update")):
        return kind(batch_norm) == "BatchNormWithUpdate"
    return internals.saved(batch_norm, "training")


def upstream(root: Node) -> list[Node]:
    """``root`` and all nodes that it was computed from, operands before their users."""
    order = []
    seen = set()
    stack = [(root, False)]
    while stack:
        node, operands_listed = stack.pop()
        if operands_listed:
            order.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(source, False) for source, _ in node.next_functions]
    return order


def leaf_of(node: Node) -> tuple[Tensor | None, bool]:
    """The parameter that ``node`` is a reshaping or the transpose of, and whether the latter.

    It may have been cast on the way, as autocast does.
    """
    transposed = kind(node) == "T"
    if transposed:
        node = operand(node, 0)
    while kind(node) == "ToCopy" or (kind(node) in RESHAPES and not transposed):
        node = operand(node, 0)
    leaf = internals.leaf_tensor(node) if is_leaf(node) else None
    return leaf, transposed


def is_penalty(site: Node) -> bool:
    """Whether a number that is made from parameters is added to the loss here."""
    return kind(site) in ("Add", "Sub") and set(shape_of(site)) <= {1}
