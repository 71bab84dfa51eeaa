"""What has been read from a stream, as data that can be indexed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from sgnstats.capture.data.datasets import DatasetSource
from sgnstats.capture.data.frozen import Thawing, as_bytes
from sgnstats.capture.data.laws import Drawn
from sgnstats.capture.data.repeats import numbered
from sgnstats.capture.data.source import Numbers
from sgnstats.capture.isolation import Sealed
from sgnstats.capture.trees import leaves, map_leaves

_CHUNK = 256  # examples that are handled at a time


@dataclass(frozen=True)
class Batches:
    """Batches that cannot be stacked, since they differ in shape or hold more than tensors."""

    frozen: Thawing
    sizes: list[int]


@dataclass(frozen=True, kw_only=True)
class Pool(Drawn, Sealed):
    content: Any  # tensors with a row for each example, a list of examples, or Batches
    collate: Callable[[Any], Any] | None = None  # for a list of examples
    n_bytes: int


class BatchesSource(DatasetSource):
    """The examples are numbered through the batches, and only those of one batch can be joined."""

    def __init__(self, batches: Batches, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__(batches.frozen, default_collate, device, dtype)
        self._starts = np.cumsum([0, *batches.sizes])
        self.ids = Numbers(int(self._starts[-1]))

    def read(self, positions: Tensor) -> Any:
        number = int(np.searchsorted(self._starts, int(positions[0]), side="right")) - 1
        start, stop = self._starts[number : number + 2].tolist()
        rows = (positions - start).tolist()
        size = stop - start
        batch = self.dataset[number]
        if rows != list(range(size)):
            if min(rows) < 0 or max(rows) >= size:
                raise ValueError("Examples from different batches of this stream cannot be joined.")
            batch = _rows_of(batch, rows, size)
        return batch


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _rows_of(batch: Any, rows: list[int], size: int) -> Any:
    """A list of texts or numbers has one for each example. A lone one is the whole batch's."""

    def taken(part: Any) -> Any:
        if isinstance(part, list | tuple):
            rebuilt = getattr(type(part), "_make", type(part))  # a named tuple has the first
            if len(part) == size and all(map(np.isscalar, part)):
                return rebuilt(part[row] for row in rows)
            return rebuilt(_rows_of(branch, rows, size) for branch in part)
        if _is_array(part) and len(part) == size:
            return part[rows]
        if part is None or np.isscalar(part):
            return part
        raise ValueError(f"A {type(part).__name__} in a batch cannot be split by example.")

    return map_leaves(taken, batch, whole=(list, tuple))


def size_of(batch: Any, declared: int | None) -> int:
    """The examples in a batch: the first axis of its arrays, or else what the user has declared."""
    parts = [leaf for leaf in leaves(batch) if leaf is not None and not isinstance(leaf, str)]
    graphs = [part.num_graphs for part in parts if hasattr(part, "num_graphs")]
    lengths = graphs or [len(part) for part in parts if _is_array(part)]
    may_be_one_example = len(lengths) == 1 and len(parts) > 1  # features beside their label
    if len(set(lengths)) == 1 and not may_be_one_example:
        return lengths[0]
    if declared is not None and (not lengths or declared in lengths or declared in _counts(batch)):
        return declared
    raise ValueError(
        f"It is not clear how many examples the stream's {type(batch).__name__} holds: the first "
        f"axes of its arrays have the lengths {sorted(set(lengths))}. If it is a batch, pass its "
        "size as batch_size. If it is one example, yield it from an IterableDataset."
    )


def _counts(batch: Any) -> list[int]:
    """The lengths of a batch's lists, each of which may have an entry for every example."""
    if isinstance(batch, Mapping):
        batch = tuple(batch.values())
    if isinstance(batch, list | tuple):
        return [len(batch), *(len(part) for part in batch if isinstance(part, list | tuple))]
    return []


def stock_batches(examples: Thawing) -> Iterable[Any]:
    """The examples as torch collates them. A None stands for those that it cannot."""
    for start in range(0, len(examples), _CHUNK):
        try:
            yield default_collate([examples[i] for i in range(start, len(examples))[:_CHUNK]])
        except (TypeError, RuntimeError, KeyError):
            yield None


def stacked(batches: Iterable[Any], n_rows: int) -> Any:
    """One batch of all the rows. None unless all batches are alike, and only tensors of rows."""
    whole: Any = None
    start = 0
    for batch in batches:
        columns = leaves(batch)
        if not (columns and all(_has_plain_rows(column, columns[0]) for column in columns)):
            return None
        if whole is None:
            whole = map_leaves(lambda part: part.new_empty(n_rows, *part.shape[1:]), batch)
        if _form(batch) != _form(whole):
            return None
        for target, column in zip(leaves(whole), columns, strict=True):
            target[start : start + len(column)] = column
        start += len(columns[0])
    return whole if start == n_rows else None


def _has_plain_rows(leaf: Any, first: Any) -> bool:
    if type(leaf) is not Tensor or leaf.layout != torch.strided or leaf.is_nested:
        return False
    return leaf.ndim > 0 and len(leaf) == len(first) and not leaf.requires_grad


def _form(batch: Any) -> Any:
    """All but the number of rows and their values. The order of a mapping's keys counts."""
    if isinstance(batch, Tensor):
        return batch.dtype, batch.shape[1:]
    entries = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    return [(key, _form(part)) for key, part in entries]


def numbered_rows(tensors: Any) -> np.ndarray:
    """Equal examples get one number."""
    digests = []
    for parts in zip(*(column.split(_CHUNK) for column in leaves(tensors)), strict=True):
        columns = [as_bytes(part).view(len(part), -1) for part in parts if part.numel()]
        digests += [blake2b(row, digest_size=16).digest() for row in torch.cat(columns, 1).numpy()]
    return numbered(digests)
