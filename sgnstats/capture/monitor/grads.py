"""Read ``.grad``, and the optimizer's scaling, of parameters that may be sharded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sgnstats.capture.monitor.squares import square
from sgnstats.capture.preconditioner import Preconditioner
from sgnstats.tensors.devices import wide_type


@dataclass(frozen=True)
class Grads:
    """It serves one step, since the scaling changes with each update."""

    tensors: list[Tensor]
    preconditioner: Preconditioner | None

    def are_zeroed(self) -> bool:
        gradients = [_local(tensor.grad) for tensor in self.tensors if tensor.grad is not None]
        are_nonzero = (gradient.to_dense().any() for gradient in gradients)
        if not gradients or gradients[0].is_cpu:
            return not any(are_nonzero)
        return not torch.stack(list(are_nonzero)).any()  # the host waits once

    @cached_property
    def factors(self) -> Callable[[int], Tensor | None]:
        """A parameter's flat scaling. That of shards is gathered now, while all ranks are in step."""
        preconditioner = self.preconditioner
        tensors = self.tensors
        if preconditioner is None:
            return lambda i: None
        if any(isinstance(tensor, DTensor) for tensor in tensors):
            scalings = (t.requires_grad and preconditioner.factors(t) for t in tensors)
            whole: list[Any] = [s.full_tensor() if isinstance(s, DTensor) else s for s in scalings]
            return lambda i: whole[i].reshape(-1)
        return lru_cache(4)(lambda i: preconditioner.factors(tensors[i]).reshape(-1))

    @torch.no_grad()
    def squares(self, *, is_scaled: bool = False) -> np.ndarray:
        """|.grad|² by parameter, of the part that this rank holds."""
        preconditioner = self.preconditioner if is_scaled else None
        device = self.tensors[0].device
        nothing = torch.zeros((), dtype=wide_type(device), device=device)
        squares = []
        for tensor in self.tensors:
            if tensor.grad is None:
                squares.append(nothing)
                continue
            factors = None
            if preconditioner is not None:
                factors = _local(preconditioner.factors(tensor)).reshape(-1)
            squares.append(square(_local(tensor.grad), factors))
        return torch.stack(squares).cpu().double().numpy()

    def n_copies(self, n_ranks: int) -> np.ndarray:
        """How many ranks hold the same part of each parameter."""
        return np.array([n_ranks / _n_shards(tensor) for tensor in self.tensors])


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _n_shards(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return prod(size for size, placement in axes if not placement.is_replicate())
