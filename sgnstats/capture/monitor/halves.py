"""Two independent gradients at the weights of one step, where BatchNorm couples all its examples.

The parts of the noise scale need the product of two independent gradients. Under BatchNorm the
examples' terms are negatively correlated, enough to make their estimate of |G|² negative. So the two
halves of the batch are run again, each with its own statistics, and under a capture's isolation.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from sgnstats.capture import listeners
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.isolation import Isolation, Owner
from sgnstats.capture.monitor.batch import Batch
from sgnstats.capture.monitor.calls import Call, Output, returned_tensors
from sgnstats.capture.monitor.losses import Loss
from sgnstats.capture.monitor.squares import flat, square
from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example.nodes import Node, leaf_of, upstream
from sgnstats.capture.trace import internals
from sgnstats.capture.trees import leaves
from sgnstats.tensors.devices import wide_type

_FEWEST_EXAMPLES = 4
_BUDGET = 10**9  # bytes for copies of what the forward pass writes to
_SPARE_ROOM = 1 << 22  # for those made beforehand


@dataclass(frozen=True, kw_only=True)
class Halves:
    call: Call
    batch: Batch
    outputs: list[Output]
    loss: Loss

    @staticmethod
    def of(nodes: Sequence[Node], outputs: dict[Node, list[Output]], batch: Batch) -> "Halves":
        """Before the backward pass, while the nodes of the loss still hold its targets."""
        if len({output.call for found in outputs.values() for output in found}) > 1:
            raise NotApplicable("the model is called more than once for one loss")
        if batch.n < _FEWEST_EXAMPLES:
            raise NotApplicable(f"a batch has fewer than {_FEWEST_EXAMPLES} examples")
        inside = {node: upstream(node) for node in outputs}
        earlier = {node for within in inside.values() for node in within[:-1]}
        last = {(n, o.number): o for n, found in outputs.items() if n not in earlier for o in found}
        values = {edge: output.value for edge, output in last.items() if output.value is not None}
        if len(values) < len(last):
            raise NotApplicable("the model normalises over the batch without a BatchNorm module")
        if any(v.numel() > 1 and len(v) != batch.n for v in values.values()):
            raise NotApplicable("the model's output has no row for each example")
        outside = [node for node in nodes if node not in earlier and node not in outputs]
        inner = {node for node in earlier if leaf_of(node)[0] is None}
        chosen = list(last.values())
        return Halves(
            call=chosen[0].call, batch=batch, outputs=chosen, loss=Loss(outside, values, inner)
        )

    @torch.no_grad()
    def squares(
        self,
        parameters: Parameters,
        factors: Callable[[int], Tensor | None],
        penalties: dict[int, Tensor],
        *,
        is_summed: bool,
    ) -> Tensor:
        """|s₁|² + |s₂|² and |s₁ + s₂|² by parameter, where the s add up to about the batch's gradient."""
        tensors = parameters.tensors
        if any(map(internals.gradient_hooks, tensors)):
            raise NotApplicable("a gradient hook would be called once more")
        device = tensors[0].device
        squares = torch.zeros(2, len(tensors), dtype=wide_type(device), device=device)
        first: dict[int, Tensor] = {}

        def use_up(i: int, gradient: Tensor) -> Tensor | None:
            """Returns zeros that take no memory, so that only one half's gradient is ever held."""
            part = flat(gradient) + penalties[i] / 2 if i in penalties else flat(gradient)
            squares[0, i] += square(part, factors(i))
            if i in first:
                squares[1, i] = square(first.pop(i) + part, factors(i))
            else:
                first[i] = part
            return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

        trained = {i: tensor for i, tensor in enumerate(tensors) if tensor.requires_grad}
        middle = self.batch.n // 2
        key = int(self.batch.keys()[0])
        with listeners.paused(), Isolation(device, _BUDGET, _SPARE_ROOM) as isolation:
            isolation.watch({Owner.MODEL: [self.call.module]})
            for half in (slice(0, middle), slice(middle, self.batch.n)):
                with ExitStack() as stack:
                    if not half.start:
                        stack.enter_context(isolation.first_pass())
                    stack.enter_context(isolation.fresh_pass((half.start, key)))
                    for i, tensor in trained.items():
                        stack.callback(tensor.register_hook(partial(use_up, i)).remove)
                    loss = self._loss_of(half, device, is_summed)
                    torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        return squares

    @torch.enable_grad()
    def _loss_of(self, half: slice, device: torch.device, is_summed: bool) -> Tensor:
        call = self.call
        args, kwargs = self._part_of_inputs(half)
        with torch.autocast(device.type, call.autocast) if call.autocast else nullcontext():
            results = returned_tensors(call.module(*args, **kwargs))
        share = 1 if is_summed else (half.stop - half.start) / self.batch.n
        return self.loss([_put_in(o.value, results[o.position], half, share) for o in self.outputs])

    def _part_of_inputs(self, half: slice) -> Any:
        """A deep copy of the arguments, in which each tensor stands for its part."""
        call = self.call
        part_of = _rows if self.batch.graphs is None else _part_of_graphs
        parts: dict[int, Any] = {
            key: part_of(value, self.batch, half) for key, (_, value) in call.values.items()
        }
        for leaf in leaves(call.arguments):
            if hasattr(leaf, "from_data_list"):  # PyG's Batch
                parts[id(leaf)] = leaf.from_data_list(leaf.index_select(half))
                parts[id(leaf)].to(leaf.batch.device)  # PyG does that for its index only on CUDA
            elif isinstance(leaf, torch.nn.Module):
                parts[id(leaf)] = leaf
        return copy.deepcopy(call.arguments, parts)


def _part_of_graphs(values: Tensor, batch: Batch, half: slice) -> Tensor:
    graphs = batch.graphs
    assert graphs is not None
    is_node = (graphs.of_node >= half.start) & (graphs.of_node < half.stop)
    is_edge = is_node[graphs.edges[0]]
    if torch.equal(values, graphs.of_node):
        return values[is_node] - half.start
    if torch.equal(values, graphs.edges):
        return values[:, is_edge] - (graphs.of_node < half.start).sum()
    for rows in (is_node, is_edge):
        if values.shape[:1] == rows.shape:
            return values[rows]
    return _rows(values, batch, half)


def _rows(values: Tensor, batch: Batch, half: slice) -> Tensor:
    has_examples = values.shape[batch.axis :][:1] == (batch.n,)
    return (values[(*[slice(None)] * batch.axis, half)] if has_examples else values).clone()


def _put_in(whole: Any, part: Tensor, half: slice, share: float) -> Tensor:
    """The batch's output with a half's own rows, or the half's share of a loss."""
    if prod(whole.shape) == 1:
        return part * share
    return torch.cat([whole[: half.start], part, whole[half.stop :]])
