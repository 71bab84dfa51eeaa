"""What the model's arguments say of a training batch: its examples, their tokens and their keys."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from sgnstats.capture import tokens
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.monitor.calls import Call
from sgnstats.capture.trees import tensors_in

_MOST_HASHED = 4096  # entries of one example that is not a sequence of tokens
_KEY_MASK = 2**52 - 1  # a key is stored as a float64, which has NaN for an empty slot
_ODD = (0x2545F4914F6CDD1D, 0x3C79AC492BA7B653)


@dataclass(frozen=True, kw_only=True)
class Graphs:
    """A batch of graphs, laid end to end as PyG does."""

    of_node: Tensor
    edges: Tensor  # (2, edge)

    @property
    def of_edge(self) -> Tensor:
        return self.of_node[self.edges[0]]

    @cached_property
    def on_host(self) -> "Graphs":
        return Graphs(of_node=self.of_node.cpu(), edges=self.edges.cpu())


@dataclass(frozen=True, kw_only=True)
class Batch:
    n: int  # examples
    axis: int  # of the main input, along which they lie
    inputs: Any = field(repr=False)
    given: list[Tensor] = field(default_factory=list, repr=False)  # the tensors of all calls
    graphs: Graphs | None = None

    @property
    def main(self) -> Tensor:
        main = tokens.main_input(self.inputs)
        assert main is not None
        return main

    def keys(self) -> Tensor:
        """A hash of each example's main input, on the host. Padding and slot do not change it."""
        main = self.main.to_dense().movedim(self.axis, 0)
        rows = main.reshape(len(main), -1)
        if rows.is_floating_point() or rows.is_complex():
            rows = rows[:, :: rows.shape[1] // _MOST_HASHED + 1].real.float().view(torch.int32)
        mask = tokens.padding_mask(self.inputs)
        if mask is None:
            positions = torch.arange(1, rows.shape[1] + 1, device=rows.device)
        else:
            mask = mask.movedim(self.axis, 0).reshape(rows.shape)
            positions = mask.cumsum(1) * mask
        keys = (rows * _scrambled(positions)).sum(1).cpu()
        if self.graphs is not None:
            graphs = self.graphs.on_host
            degrees = torch.bincount(graphs.edges[1], minlength=len(keys))
            keys = keys.new_zeros(self.n).index_add_(0, graphs.of_node, _scrambled(keys + degrees))
        return keys & _KEY_MASK

    def n_tokens(self) -> Tensor | None:
        return tokens.count_tokens(self.inputs) if self.graphs is None else None


def _scrambled(integers: Tensor) -> Tensor:
    """Multiply, shift and multiply, modulo 2⁶⁴. Zero stays zero."""
    product = integers * _ODD[0]
    return (product ^ (product >> 29)) * _ODD[1]


def possible_batches(calls: list[Call], model: nn.Module, batch_dim: int | None) -> list[Batch]:
    """The ways to read the batch, the likeliest first. Row i of every call is the same example."""
    if not calls:
        raise NotApplicable(
            "no call of the model, or of one of its modules, was seen to take tensors and to return "
            "one that the loss is made from"
        )
    inputs = calls[0].inputs
    if any(hasattr(module, "propagate") for module in model.modules()):
        return [_of_graphs(inputs)]
    if calls[0].is_packed:
        raise NotApplicable("the model was called on packed sequences")
    mains = [main for call in calls if (main := tokens.main_input(call.inputs)) is not None]
    given = [tensor for call in calls for tensor in tensors_in(call.inputs)]
    batches = []
    for axis in (0, 1) if batch_dim is None else (batch_dim,):
        sizes = {main.shape[axis] if axis < main.ndim else 0 for main in mains}
        if len(sizes) == 1 and 0 not in sizes:
            batches.append(Batch(n=sizes.pop(), axis=axis, inputs=inputs, given=given))
        elif not batches:
            shapes = ", ".join(str(tuple(main.shape)) for main in mains)
            raise NotApplicable(
                f"the model's inputs for one loss, of shapes {shapes}, have no one number of "
                f"examples along axis {axis}"
            )
    return batches


def _of_graphs(inputs: Any) -> Batch:
    tensors = tensors_in(inputs)
    features = tensors[0]
    indices = [t for t in tensors if t.dtype == torch.int64 and t is not features]
    edges = next((t for t in indices if t.ndim == 2 and len(t) == 2), None)
    for of_node in indices:
        is_by_node = of_node.shape == features.shape[:1]
        if edges is not None and is_by_node and bool((of_node.diff() >= 0).all()):
            graphs = Graphs(of_node=of_node, edges=edges)
            return Batch(n=int(of_node[-1]) + 1, axis=0, inputs=features, graphs=graphs)
    raise NotApplicable(
        "the model was not called on a batch of graphs. The nodes of one graph share their "
        "activations, so only NoiseRecorder can take them apart"
    )
