"""Examples that are held as arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.data.source import HOST, Source
from sgnstats.capture.trees import leaves, map_leaves
from sgnstats.tensors.devices import sent

_MOST_IDS = 3  # in one example: the two ends of a link, and its type


def is_arrays(data: Any) -> bool:
    """Whether ``data`` is an array, or a tuple, list or mapping of arrays."""
    if isinstance(data, Mapping):
        parts: Any = data.values()
    else:
        parts = data if isinstance(data, tuple | list) else [data]
    return len(parts) > 0 and all(isinstance(part, Tensor | np.ndarray) for part in parts)


def as_tensors(arrays: Any, like: Tensor) -> Any:
    """Numpy's floats take the parameters' precision, and its integers become indices."""

    def tensor(array: Tensor | np.ndarray) -> Tensor:
        if isinstance(array, Tensor):
            return array
        dtype = {"f": like.dtype.to_real(), "i": torch.int64}.get(array.dtype.kind)
        return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=HOST)

    return map_leaves(tensor, dict(arrays) if isinstance(arrays, Mapping) else arrays)


class TensorSource(Source):
    """A tuple or mapping of tensors with one row per example."""

    def __init__(
        self, tensors: Any, device: torch.device, dtype: torch.dtype | None, budget: int
    ) -> None:
        super().__init__(device, dtype)
        columns = leaves(tensors)
        lengths = [len(column) if column.ndim else 0 for column in columns]
        if len(set(lengths)) != 1:
            raise ValueError(f"The arrays in data must be equally long, got lengths {lengths}.")
        self.ids = np.arange(lengths[0])
        fits = 4 * sum(column.numel() * column.element_size() for column in columns) <= budget
        self.stackable = all(column.layout == torch.strided for column in columns)
        is_small = all(column.shape[1:].numel() <= _MOST_IDS for column in columns)
        self.holds_ids = is_small and not all(column.is_floating_point() for column in columns)
        self.index_device = device if fits else columns[0].device
        self.tensors = map_leaves(lambda column: sent(column.detach(), self.index_device), tensors)

    def fetch(self, positions: Tensor) -> Any:
        return map_leaves(
            lambda column: self.place(column.index_select(0, positions)), self.tensors
        )
