"""The biases of the fused recurrent cells, which torch calls on an accelerator.

Such a node has the operands (input gates, hidden gates, state, input bias, hidden bias). Each bias
is added to its gates, so a row's gradient of it is that of the gates in the same row.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.per_example.nodes import Node, kind
from sgnstats.capture.trace import internals

_N_STATES = {"ThnnFusedLstmCell": 2, "ThnnFusedGruCell": 1}  # the results that are handed out
_FIRST_BIAS = 3


def is_cell_bias(node: Node, k: int) -> bool:
    return kind(node) in _N_STATES and k >= _FIRST_BIAS


def result_edges(node: Node) -> list[GradientEdge]:
    """The results at which a rule needs the gradient: a cell's states, or else the first."""
    return [GradientEdge(node, number) for number in range(_N_STATES.get(kind(node), 1))]


def at_gates(cell: Node, k: int, deltas: Sequence[Tensor | None]) -> Tensor:
    """From the gradients at a cell's states, that at the gates to which bias ``k`` is added."""
    unused = [None] * (internals.n_results(cell) - len(deltas))
    with torch.no_grad():
        gates = cell(*deltas, *unused)[k - _FIRST_BIAS]
    if gates is None:
        raise NotApplicable("a fused recurrent cell has a bias that trains beside frozen weights")
    return gates
