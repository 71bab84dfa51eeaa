"""A forward pass whose graph is kept, so that the gradient can be read at its activations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.per_example.nodes import Edge, Node, upstream
from sgnstats.capture.per_example.pairs import Layout, Rows
from sgnstats.capture.problem import Problem, WeighsMicroBatches
from sgnstats.capture.trace.quiet import without_noise
from sgnstats.capture.trees import tensors_in
from sgnstats.tensors.rows import squared_norms


@dataclass(frozen=True, kw_only=True)
class BatchPass:
    problem: Problem
    batch: Any
    n: int  # examples
    loss: Tensor
    output: Any  # None where a framework gives only the loss
    _ways: dict[int, dict[str, Tensor]] = field(default_factory=dict)

    @cached_property
    def outputs(self) -> list[Tensor]:
        """The tensors of the model's output that the loss is made from, the last ones only."""
        used = set(upstream(self.loss.grad_fn))
        tensors = [t for t in tensors_in(self.output) if t.numel() >= self.n and t.grad_fn in used]
        by_edge = {(t.grad_fn, t.output_nr): t for t in tensors if t.ndim}
        earlier = {node for last, _ in by_edge for node in upstream(last)[:-1]}
        return [tensor for (node, _), tensor in by_edge.items() if node not in earlier]

    @property
    def output_edges(self) -> list[Edge]:
        return [(tensor.grad_fn, tensor.output_nr) for tensor in self.outputs]

    def ways(self, length: int) -> dict[str, Tensor]:
        """The ways in which ``length`` rows may belong to the examples."""
        if length not in self._ways:
            source = self.problem.source
            self._ways[length] = source.row_examples(self.batch, self.n, length) if length else {}
        return self._ways[length]

    def rows(self, layout: Layout, shape: Sequence[int], chosen: Tensor | None = None) -> Rows:
        """The rows of the ``chosen`` examples, by default all, in an activation of this shape."""
        length = shape[layout.axis]
        rows = layout.rows(self.n, length, self.ways(length), self.problem.dtype)
        return rows if chosen is None else rows.of_examples(chosen)

    def deltas(self, edges: Sequence[Edge], scale: float = 1) -> list[Tensor | None]:
        """``scale`` times the loss's gradient at each edge, as training's backward pass has it."""
        if not edges:
            return []
        loss_scale = self.problem.loss_scale
        # Given edges and not tensors, torch leaves the write barrier on within the backward pass.
        gradients = torch.autograd.grad(
            [get_gradient_edge(self.loss)],
            [GradientEdge(*edge) for edge in edges],
            [torch.full_like(self.loss, loss_scale)],
            retain_graph=True,
            allow_unused=True,
        )
        deltas: list[Tensor | None] = list(gradients)
        del gradients  # so that each is freed as soon as it is scaled
        for k, delta in enumerate(deltas):
            if delta is not None:
                dtype = torch.promote_types(delta.dtype, self.problem.dtype)
                deltas[k] = delta.to(dtype) * (scale / loss_scale)
        return deltas

    def visit_deltas(self, edges: Sequence[Edge], visit: Callable[[Edge, Tensor], None]) -> None:
        """Show ``visit`` the gradient at each edge as it passes, so that none need be kept."""

        def hook(edge: Edge, gradients: tuple[Tensor | None, ...]) -> None:
            if (delta := gradients[edge[1]]) is not None:
                visit(edge, delta.to(torch.promote_types(delta.dtype, self.problem.dtype)))

        # The backward pass need only reach the first of them, and then computes no weight's gradient.
        listed = {node for node, _ in edges}
        later: set[Node] = set()
        for node in upstream(self.loss.grad_fn):
            if any(source in listed or source in later for source, _ in node.next_functions):
                later.add(node)
        first = [edge for edge in edges if edge[0] not in later]
        with ExitStack() as hooks:
            for edge in edges:
                if edge[0] in later:
                    hooks.callback(edge[0].register_prehook(partial(hook, edge)).remove)
            for edge, delta in zip(first, self.deltas(first), strict=True):
                if delta is not None:
                    visit(edge, delta)

    def gradient_size(self) -> float:
        """The norm of the gradient that passes through the output, so without a penalty."""
        pairs = zip(self.outputs, self.deltas(self.output_edges), strict=True)
        losses = [(output * delta).sum() for output, delta in pairs if delta is not None]
        parts: list[Tensor] = []
        self.problem.gradient_of(lambda: losses or [self.loss], parts, retain=True)
        squares = [squared_norms(part.to(self.problem.dtype)[None]) for part in parts]
        return float(torch.cat(squares).sum().sqrt())


def forward_pass(problem: Problem, batch: Any, n: int, weight: float = 1) -> BatchPass:
    """Within a pass, run the model and the loss on a batch of ``n``."""
    _forget_gradients(problem)
    output, target = problem.outputs(batch)
    loss = problem.criterion(output, target)
    _require_no_gradients(problem)
    weighted = loss if weight == 1 else loss * weight
    return BatchPass(problem=problem, batch=batch, n=n, loss=weighted, output=output)


def quiet_pass(problem: Problem, batch: Any, n: int) -> BatchPass:
    """The same, with dropout and other noise held constant."""
    with without_noise() if problem.isolation.is_random else nullcontext():
        return forward_pass(problem, batch, n)


def micro_passes(problem: Problem, parts: Sequence[Tensor]) -> Iterator[BatchPass]:
    """Within a pass, a batch as training runs it. The gradients of these losses add up to its."""
    if problem.accumulate == 1 or not isinstance(problem.forward, WeighsMicroBatches):
        for part, weight in zip(parts, problem.micro_weights(parts), strict=True):
            yield forward_pass(problem, problem.fetch(part), len(part), weight)
        return
    batches = [problem.fetch(part) for part in parts]
    losses = problem.framework_losses(batches)
    for part, batch, loss in zip(parts, batches, losses, strict=True):
        yield BatchPass(problem=problem, batch=batch, n=len(part), loss=loss, output=None)


def _forget_gradients(problem: Problem) -> None:
    for tensor in problem.parameters.tensors:
        tensor.grad = None


def _require_no_gradients(problem: Problem) -> None:
    if any(tensor.grad is not None for tensor in problem.parameters.tensors):
        raise NotApplicable("the forward pass runs a backward pass of its own")
