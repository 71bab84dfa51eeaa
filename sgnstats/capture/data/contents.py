"""The numbers that a batch holds, whatever class its ``collate_fn`` has given it."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.errors import NotApplicable

_ROUNDINGS = 64  # a worker has one thread, and so may add in another order


@dataclass(frozen=True)
class Contents:
    arrays: list[Tensor]
    numbers: list[float]

    @property
    def n_bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def agrees_with(self, other: "Contents") -> bool:
        return (
            len(self.arrays) == len(other.arrays)
            and all(map(_agree, self.arrays, other.arrays))
            and _agree(_as_array(self.numbers), _as_array(other.numbers))
        )


def _as_array(numbers: list[float]) -> Tensor:
    return torch.from_numpy(np.array(numbers, dtype=np.float64))


def _agree(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if not (one.is_floating_point() or one.is_complex()) or not one.numel():
        return torch.equal(one, other)
    unit = _ROUNDINGS * min(torch.finfo(one.dtype).eps, torch.finfo(torch.float32).eps)
    typical = float(one.abs().nan_to_num(0, 0).mean())
    return torch.allclose(one, other, rtol=unit, atol=unit * typical, equal_nan=True)


def contents_of(batch: Any) -> Contents:
    """A copy. Raises NotApplicable for a batch that no worker could send."""
    collector = _Collector()
    try:
        collector.dump(batch)
    except Exception as error:  # a class may refuse in any way
        raise NotApplicable(f"a batch cannot be sent by a worker ({error})") from None
    return collector.contents


class _Collector(pickle.Pickler):
    """Pickling finds all that a worker would send."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.contents = Contents([], [])

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            value = torch.from_numpy(np.array(value))
        if isinstance(value, Tensor) and not (value.is_cpu and value.is_leaf):
            raise TypeError("it holds a tensor on a device, or one with a gradient's history")
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            self.contents.arrays.append(value.detach().as_subclass(Tensor).clone())
        elif isinstance(value, int | float):
            self.contents.numbers.append(value)
        else:
            return None
        return ""
