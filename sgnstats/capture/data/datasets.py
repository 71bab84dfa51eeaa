"""Examples that are read from a map-style data set, as a DataLoader reads them."""

import copy
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import data as torch_data

from sgnstats.capture.data.source import HOST, Numbers, Source, example_tensors, same
from sgnstats.capture.errors import NotSeparable
from sgnstats.capture.trees import map_leaves
from sgnstats.tensors.devices import has_float64

Place = Callable[[Any], Any]  # moves a tensor
EXAMPLES_VARY = (
    "an example changes from batch to batch (random augmentation, or a collate_fn that pads or "
    "mixes)"
)
PADS = "a collate_fn pads each example to the length of its batch"
_N_AUDITED = 5


def _reads_one_by_one(dataset: Any) -> bool:
    if type(dataset) is torch_data.Subset:
        return _reads_one_by_one(dataset.dataset)
    return not getattr(dataset, "__getitems__", None)


def _is_graph(value: Any) -> bool:
    pyg = sys.modules.get("torch_geometric.data")
    return pyg is not None and isinstance(value, pyg.Data | pyg.HeteroData)


def _narrowed(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float64 else value


def _is_padded(alone: Tensor, row: Tensor) -> bool:
    """Whether ``row`` starts or ends with ``alone``, along every axis."""
    if alone.ndim != row.ndim:
        return False
    start = tuple(slice(length) for length in alone.shape)
    end = tuple(slice(-length, None) for length in alone.shape)
    return same(alone, row[start]) or same(alone, row[end])


def through_subsets(dataset: Any, keys: list[int]) -> list[int]:
    """The keys of these examples in the data set that ``dataset`` is a subset of, if it is one."""
    if type(dataset) is not torch_data.Subset or not len(dataset):
        return keys
    return through_subsets(dataset.dataset, [int(dataset.indices[key]) for key in keys])


class DatasetSource(Source):
    """A map-style data set, whose examples are collated."""

    fetch_seconds = 3e-5

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(device, dtype)
        self.dataset = dataset
        self.collate = collate
        self.ids = Numbers(len(dataset))
        self._keys: list[Any] | None = None

    def exposed(self) -> list[Any]:
        return [self.collate]

    def read_by(self, keys: list[Any]) -> None:
        """Let position i stand for ``dataset[keys[i]]``, for a sampler that yields no integers."""
        self._keys = keys
        self.ids = np.arange(len(keys))

    def keys(self, positions: Tensor) -> list[Any]:
        ids = self.ids[positions.numpy()].tolist()
        return ids if self._keys is None else [self._keys[i] for i in ids]

    def stored_keys(self, positions: Tensor) -> list[Any]:
        keys = self.keys(positions)
        return keys if self._keys else through_subsets(self.dataset, keys)

    def items(self, positions: Tensor) -> Any:
        keys = self.keys(positions)
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(keys)
        return [self.dataset[key] for key in keys]

    def read(self, positions: Tensor) -> Any:
        """The batch as the loader gives it."""
        return self.collate(self.items(positions))

    def fetch(self, positions: Tensor) -> Any:
        return self.placed(self.read(positions))

    def placed(self, batch: Any, *, may_be_reused: bool = True) -> Any:
        """The batch on the device. Unless it ``may_be_reused``, nothing waits for the copies."""
        return self._placed(batch, self._placed_at_once if may_be_reused else self.place)

    def _placed_at_once(self, value: Any) -> Any:
        may_be_pinned = isinstance(value, Tensor) and value.layout == torch.strided
        if self.device.type == "cuda" and may_be_pinned and value.is_pinned():
            value = value.to(self.device)  # at once, for the next batch may reuse the memory
        return self.place(value)

    def _placed(self, batch: Any, place: Place) -> Any:
        return map_leaves(partial(self._placed_leaf, place), batch, whole=(PackedSequence,))

    def _placed_leaf(self, place: Place, value: Any) -> Any:
        """What a collate_fn returns may hold tensors in other ways than a tuple or a mapping."""
        if isinstance(value, Tensor):
            return place(value)
        if isinstance(value, PackedSequence):  # its batch sizes belong on the host
            data, sizes, *orders = value
            return type(value)(place(data), sizes, *map(place, orders))
        if isinstance(value, type | nn.Module):
            return value
        if _is_graph(value):
            return copy.copy(value).apply(place)
        if self.device != HOST and callable(getattr(value, "to", None)):
            moved = copy.copy(value)
            if not has_float64(self.device) and hasattr(moved, "__dict__"):
                vars(moved).update(map_leaves(_narrowed, vars(moved), whole=(PackedSequence,)))
            result = moved.to(self.device)
            return moved if result is None else result
        if is_dataclass(value):
            value = copy.copy(value)
            for field in fields(value):
                if hasattr(value, field.name):  # object's own method passes a frozen class too
                    part = self._placed(getattr(value, field.name), place)
                    object.__setattr__(value, field.name, part)
        return value

    def audit(self, positions: Tensor, batch: Any) -> None:
        # Stock collation only stacks, so a few examples are enough to expose a data set with
        # hidden randomness. Anything else may pad or mix, and is checked on every example.
        together = example_tensors(batch, len(positions))
        is_stock = self.collate is torch_data.default_collate and _reads_one_by_one(self.dataset)
        pads = False
        for row in range(min(len(positions), _N_AUDITED) if is_stock else len(positions)):
            alone = example_tensors(self.fetch(positions[row : row + 1]), 1)
            pairs = [(a[0], b[row]) for a, b in zip(alone, together, strict=True)]
            if not all(_is_padded(*pair) for pair in pairs):
                raise NotSeparable(EXAMPLES_VARY)
            pads |= any(own.shape != padded.shape for own, padded in pairs)
            length = sum(own.numel() for own, _ in pairs)
            pads |= length != next(iter(self.lengths.values()), length)  # in another batch
            self.lengths[int(positions[row])] = length
        if pads:
            raise NotSeparable(PADS)


class BatchedSource(DatasetSource):
    """The data set of a loader with ``batch_size=None``, which returns whole batches itself."""

    takes_lists = False  # whether it is indexed by a list of examples, or by the name of a batch

    def items(self, positions: Tensor) -> Any:
        keys = self.keys(positions)
        if self.takes_lists:
            return self.dataset[keys]
        if len(keys) > 1:
            raise ValueError("This data set holds whole batches, which cannot be joined.")
        return self.dataset[keys[0]]
