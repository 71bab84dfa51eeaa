"""Rules for the operators that only accelerators run, where the host runs several.

Their operands are those in torch's ``derivatives.yaml``.
"""

from collections.abc import Collection, Sequence
from math import prod

from torch import Tensor

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.per_example.factors import Block, Product
from sgnstats.capture.per_example.layers import Rows, summed_over_copies
from sgnstats.capture.per_example.nodes import Node, operand_shape
from sgnstats.capture.trace import internals

LINEAR = "Linear"  # linear(X, W, b) on Apple's GPUs, where X keeps all its axes
WEIGHT = 1
_BIAS = 2
CELLS = ("ThnnFusedLstmCell", "ThnnFusedGruCell")
_GATES_OF_BIAS = {3: 0, 4: 1}  # a cell's operands: the input's, and the hidden state's


def linear(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """In XWᵀ + b, a row with input a gives δ for b, and δaᵀ for W, which stays in factors."""
    if k == _BIAS:
        return summed_over_copies(node, k, delta, rows)
    if k != WEIGHT or len(operand_shape(node, k)) != 2 or rows.axis == delta.ndim - 1:
        raise NotApplicable("there is no rule for this use of a linear layer")
    inputs = rows.pick(internals.saved(node, "input"))
    n_positions = prod(delta.shape[1:-1])
    return Product(
        n=rows.n,
        left=delta.flatten(0, -2),
        right=inputs.flatten(0, -2),
        example=rows.example_of_pair(delta.device).repeat_interleave(n_positions),
    )


def cell_biases(
    node: Node, operands: Collection[int], deltas: Sequence[Tensor | None]
) -> dict[int, Tensor]:
    """Each row's gradient of a cell's biases is that of the gates to which they are added."""
    if not set(operands) <= set(_GATES_OF_BIAS):
        raise NotApplicable("there is no rule for this use of a recurrent cell")
    gradients = node(*deltas)
    by_row = {k: gradients[_GATES_OF_BIAS[k]] for k in operands}
    if any(gradient is None for gradient in by_row.values()):
        raise NotApplicable("the gates of a recurrent cell need no gradient")
    return by_row
