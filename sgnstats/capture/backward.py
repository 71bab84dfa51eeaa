"""The gradient that ``loss.backward()`` gives, as one flat vector.

``torch.autograd.grad`` would miss what reaches ``.grad`` by another road: the inner backward pass
of reentrant checkpointing or of a reversible layer, one that ``forward`` runs itself, and the hooks
that act on ``.grad``. So the real backward pass runs, while isolation keeps the user's ``.grad``.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sgnstats.capture.errors import MissingInternal, NeedsTwins
from sgnstats.capture.isolation import Isolation, Owner
from sgnstats.capture.parameters import Parameters, Slots
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.graph import survey

# One flat vector; or a list, which receives each parameter's own flat gradient without a copy.
Out = Tensor | Slots | list[Tensor]


class Backward:
    """``originals`` are the ids of tensors for which twins stand in.

    ``is_overheard`` says that the parameters may belong to DistributedDataParallel. It hooks into
    the nodes that add to ``.grad``, and would take a measured pass for one of training.
    """

    def __init__(
        self,
        parameters: Parameters,
        isolation: Isolation,
        *,
        originals: set[int],
        is_overheard: bool,
    ) -> None:
        self._parameters = parameters
        self._isolation = isolation
        self._originals = originals
        self._is_overheard = is_overheard
        self._measured = set(map(id, parameters.tensors))
        self._arrived: dict[int, list[Tensor]] = defaultdict(list)
        self._is_running = False
        self._may_be_consumed = True  # until a pass shows that the gradients stay in .grad
        self.is_consumed = False  # whether a hook uses them up, as an optimizer in backward does
        self.has_run = False
        self.has_cross_entropy = False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Start from no gradient. :meth:`run` adds to it, and :meth:`collect` reads it."""
        self._arrived.clear()
        with ExitStack() as hooks:
            if self._may_be_consumed:
                hooks.callback(register_optimizer_step_pre_hook(self._note_step).remove)
            for i, tensor in enumerate(self._parameters.tensors):
                tensor.grad = None
                if self._may_be_consumed and tensor.layout == torch.strided:
                    accumulator = get_gradient_edge(tensor).node
                    handle = accumulator.register_prehook(partial(self._note_arrival, i))
                    hooks.callback(lambda handle, alive: handle.remove(), handle, accumulator)
            yield

    def _note_arrival(self, i: int, gradients: tuple[Tensor | None, ...]) -> None:
        if self._is_running and gradients[0] is not None:
            self._arrived[i].append(gradients[0].detach())

    def _note_step(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        """An optimizer that steps within the backward pass may be out of reach otherwise."""
        stepped = (p for group in optimizer.param_groups for p in group["params"])
        if self._is_running and not self._measured.isdisjoint(map(id, stepped)):
            self._isolation.watch({Owner.MODEL: [optimizer]})

    def run(self, loss: Tensor, *, retain: bool = False) -> None:
        if not loss.requires_grad:  # a constant that the loss returns for an empty batch
            return
        graph = survey(loss)
        if not self.has_run:
            self.has_cross_entropy = graph.has_cross_entropy
        self.has_run = True
        if not self._originals.isdisjoint(map(id, graph.leaves)):
            raise RuntimeError(
                "The loss reaches a parameter through a tensor that was computed beforehand, or "
                "hands it from outside its module to a custom autograd function."
            )
        measured = [node for node in graph.accumulators if id(node.variable) in self._measured]
        wanted = [GradientEdge(node, 0) for node in measured]
        if graph.custom_nodes:  # they may reach leaves that the graph does not show
            if self._is_overheard:
                raise NeedsTwins
            strangers = [leaf for leaf in graph.leaves if isinstance(leaf, torch.nn.Parameter)]
            self._isolation.watch({Owner.SCRIPT: strangers})  # for the sake of their .grad
        elif not wanted:
            return
        # Given edges and not tensors, torch leaves the write barrier on within the backward pass.
        roots = [get_gradient_edge(loss)]
        seeds = [torch.ones_like(loss)]
        retain = retain or self._isolation.holds_graphs  # the user's own may hang on this one
        self._is_running = True
        try:
            if self._is_overheard:
                gradients = torch.autograd.grad(roots, wanted, seeds, retain, allow_unused=True)
                for node, gradient in zip(measured, gradients, strict=True):
                    self._accumulate(node.variable, gradient)
            else:
                inputs = None if graph.custom_nodes else wanted
                torch.autograd.backward(roots, seeds, retain, inputs=inputs)
        finally:
            self._is_running = False

    @torch.no_grad()
    def _accumulate(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """What the parameter's own node would do, but for the hooks on that node."""
        if gradient is None:
            return
        if self._may_be_consumed:
            place = next(i for i, p in enumerate(self._parameters.tensors) if p is parameter)
            self._note_arrival(place, (gradient,))
        parameter.grad = gradient.clone() if parameter.grad is None else parameter.grad + gradient
        with suppress(MissingInternal):
            for hook in list(internals.accumulation_hooks(parameter).values()):
                hook(parameter)

    @torch.no_grad()
    def collect(self, out: Out) -> None:
        """Write the gradient to ``out``. A complex entry is its real and its imaginary part."""
        parameters = self._parameters
        gradients = [self._taken(i) for i in range(len(parameters.tensors))]
        self._may_be_consumed = self.is_consumed or (self._may_be_consumed and not self._arrived)
        self._arrived.clear()
        if isinstance(out, Slots):
            out.fill(gradients)
            return
        parts = [
            _zeros(tensor, width) if gradient is None else gradient.reshape(-1)
            for gradient, tensor, width in zip(
                gradients, parameters.tensors, parameters.widths, strict=True
            )
        ]
        if isinstance(out, list):
            out[:] = [part.detach() for part in parts]
        else:
            torch.cat(parts, out=out)

    def _taken(self, i: int) -> Tensor | None:
        """One parameter's gradient, dense and real, which leaves its ``.grad``."""
        tensor = self._parameters.tensors[i]
        gradient = tensor.grad
        if i in self._arrived and _is_zero(gradient) and self._was_stepped(i):
            gradient = self._sum_of_arrivals(i)
            self.is_consumed = True
        tensor.grad = None
        return None if gradient is None else dense_and_real(gradient)

    def _was_stepped(self, i: int) -> bool:
        """Whether a hook took a step with the gradient, and did not merely discard it."""
        has_arrived = not _is_zero(self._sum_of_arrivals(i))
        return has_arrived and self._isolation.has_changed(self._parameters.tensors[i])

    def _sum_of_arrivals(self, i: int) -> Tensor:
        first, *others = self._arrived[i]
        return sum(others, first)


def dense_and_real(gradient: Tensor) -> Tensor:
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    return torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient


def _zeros(like: Tensor, width: int) -> Tensor:
    return like.new_zeros(1, dtype=like.dtype.to_real()).expand(width)


def _is_zero(gradient: Tensor | None) -> bool:
    return gradient is None or not bool(dense_and_real(gradient).any())
