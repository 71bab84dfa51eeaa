"""Find the places in an autograd graph where parameters meet the batch."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example.nodes import Node, overload, upstream
from sgnstats.capture.trace import internals


class Signature(NamedTuple):
    """What stays the same of a use from batch to batch."""

    operator: str
    operand: int
    parameters: tuple[int, ...]


class Use(NamedTuple):
    """An operand that is made from measured parameters alone, where it first meets the batch."""

    node: Node
    signature: Signature

    @property
    def operand(self) -> int:
        return self.signature.operand

    @property
    def parameters(self) -> tuple[int, ...]:
        return self.signature.parameters


def find_uses(
    loss: Tensor, parameters: Parameters, holds_batch: Callable[[Node, list[Use]], bool]
) -> list[Use]:
    """All uses, operands first.

    A node's result holds the batch if an operand's does, or if ``holds_batch`` says so of the node
    and the uses that it would have.
    """
    made_from: dict[Node, tuple[int, ...]] = {None: ()}  # the nodes that do not hold the batch
    uses = []
    for node in upstream(loss.grad_fn):
        operands = [made_from.get(source) for source, _ in node.next_functions]
        if not operands:
            place = parameters.places.get(id(internals.leaf_tensor(node)))
            made_from[node] = () if place is None else (place,)
            continue
        here = [
            Use(node, Signature(overload(node), k, reached))
            for k, reached in enumerate(operands)
            if reached
        ]
        if None in operands or holds_batch(node, here):
            uses += here
        else:
            made_from[node] = tuple(dict.fromkeys(i for use in here for i in use.parameters))
    return uses
