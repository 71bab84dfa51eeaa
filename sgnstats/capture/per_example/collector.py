"""Take the gradients at the sites back to the parameters, and add up each one's uses."""

from collections import defaultdict
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example.factors import Block, Dense, Product, Term, summed
from sgnstats.capture.per_example.layers import RULES
from sgnstats.capture.per_example.nodes import (
    Edge,
    Node,
    is_leaf,
    kind,
    leaf_of,
    operand,
    shape_of,
    upstream,
)
from sgnstats.capture.per_example.pairs import Rows
from sgnstats.capture.trace import internals


class Collector:
    """Gathers the sites' gradients into one block per parameter. Several uses add up.

    ``allows_hooks`` is for a caller that finds out by itself whether a hook changes a gradient.
    """

    def __init__(self, parameters: Parameters, *, allows_hooks: bool = False) -> None:
        self.parameters = parameters
        self._allows_hooks = allows_hooks
        self.terms: dict[int, list[Term]] = defaultdict(list)

    def reached(self, node: Node) -> list[int]:
        """The measured parameters that ``node`` was computed from."""
        leaves = [internals.leaf_tensor(source) for source in upstream(node) if is_leaf(source)]
        places = self.parameters.places
        return [places[id(leaf)] for leaf in leaves if id(leaf) in places]

    def add_site(self, node: Node, k: int, delta: Tensor, rows: Rows) -> None:
        if self.reached(operand(node, k)):
            rule = RULES[kind(node)]
            self.add(node.next_functions[k], rule(node, k, delta, rows))

    def add(self, edge: Edge, block: Term, reached: list[int] | None = None) -> None:
        """Take the per-example gradients of the tensor at ``edge`` back to the parameters."""
        node, _ = edge
        reached = reached or self.reached(node)
        if not reached:
            return
        hooks = (internals.gradient_hooks(self.parameters.tensors[i]) for i in reached)
        if not self._allows_hooks and any(hooks):
            raise NotApplicable("a parameter has a gradient hook")
        leaf, transposed = leaf_of(node)
        if leaf is not None and not transposed:  # a reshaping keeps the order of the entries
            self.terms[reached[0]].append(block)
        elif leaf is not None and isinstance(block, Product):  # nn.Linear multiplies by Wᵀ
            self.terms[reached[0]].append(replace(block, transposed=not block.transposed))
        else:
            self._add_through_autograd(edge, block.dense().values, reached)

    def _add_through_autograd(self, edge: Edge, by_example: Tensor, reached: list[int]) -> None:
        """For a weight that is computed from parameters: one batched backward pass from it."""
        n = len(by_example)
        try:
            gradients = torch.autograd.grad(
                outputs=[GradientEdge(*edge)],
                inputs=[self.parameters.tensors[i] for i in reached],
                grad_outputs=[by_example.view(n, *shape_of(*edge))],
                retain_graph=True,
                is_grads_batched=True,
            )
        except RuntimeError as error:
            raise NotApplicable(
                f"a weight made from parameters cannot be batched: {error}"
            ) from None
        for i, gradient in zip(reached, gradients, strict=True):
            self.terms[i].append(Dense(gradient.reshape(n, -1).to(by_example.dtype)))

    def blocks(self) -> dict[int, Block]:
        """By position among the parameters. One that is never used has none."""
        return {i: _added(self.terms[i]) for i in sorted(self.terms)}


def _added(terms: list[Term]) -> Block:
    is_one_product = len(terms) == 1 and isinstance(terms[0], Product)
    return cast(Product, terms[0]) if is_one_product else summed(terms)
