"""The rows of a site's result, example by example, as the layers' rules take them."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.monitor.batch import Batch
from sgnstats.capture.monitor.places import BY_GRAPH, Fate, Place, Whereabouts
from sgnstats.capture.per_example.pairs import Layout, Rows
from sgnstats.tensors.devices import sent
from sgnstats.tensors.rows import workspace

_MOST_PADDING = 4  # pairs for each real one, unless they all fit the workspace


@dataclass(kw_only=True)
class _DeviceRows(Rows):
    """Every example has ``run`` pairs, so that the host need not wait to count them.

    An example with fewer rows is padded with pairs whose δ is zero. All rules are linear in δ.
    """

    owner: Tensor  # the example of each slice
    is_padding: Tensor | None = None  # of each pair

    def only(self, example: int, tensor: Tensor) -> Tensor:
        return _zeroed(tensor, self.owner != example, self.axis)


def _zeroed(tensor: Tensor, is_zeroed: Tensor, axis: int) -> Tensor:
    return tensor.masked_fill(is_zeroed.view(-1, *[1] * (tensor.ndim - axis - 1)), 0)


def delta_by_pair(rows: Rows, delta: Tensor) -> Tensor:
    if isinstance(rows, _DeviceRows) and rows.is_padding is not None:
        return _zeroed(rows.pick(delta), rows.is_padding, 0)
    return rows.pick(delta)


def rows_of(place: Whereabouts, delta: Tensor, batch: Batch) -> Rows:
    if isinstance(place, Fate):
        raise NotApplicable("the rows that it is applied to cannot be told apart by example")
    length = delta.shape[place.axis]
    dtype = torch.promote_types(delta.dtype, torch.float32)
    if place == BY_GRAPH and batch.graphs is not None:
        graphs = batch.graphs.on_host
        name = "nodes" if length == len(graphs.of_node) else "edges"
        example = graphs.of_node if name == "nodes" else graphs.of_edge
        if delta.is_cpu:
            return Layout(axis=0, name=name).rows(batch.n, length, {name: example}, dtype)
        place = Place.of(0, example.numpy(), batch.n)
    if place.listed and not delta.is_cpu:
        longest = int(np.bincount(place.examples(length, batch.n)).max())
        growth = batch.n * longest / length
        if growth <= _MOST_PADDING or growth * delta.numel() <= workspace(delta.device):
            return _padded(place, length, batch.n, dtype, delta.device)
    return _rows_at(place, length, batch.n, dtype, delta.device)


@lru_cache(8)
def _rows_at(place: Place, length: int, n: int, dtype: torch.dtype, device: torch.device) -> Rows:
    is_regular = place.listed is None
    name = "blocks" if is_regular and length == n * place.run else "interleaved"
    owner = _on(device, place.examples(length, n))
    rows = Layout(axis=place.axis, name=name).rows(n, length, {name: owner}, dtype)
    rows = replace(rows, run=length // n if is_regular else 0)
    return _DeviceRows(**vars(rows), owner=owner) if is_regular and not owner.is_cpu else rows


@lru_cache(8)
def _padded(place: Place, length: int, n: int, dtype: torch.dtype, device: torch.device) -> Rows:
    owner = place.examples(length, n)
    counts = np.bincount(owner, minlength=n)
    longest = int(counts.max())
    is_real = (np.arange(longest) < counts[:, None]).ravel()
    row = np.zeros(n * longest, np.int64)
    row[is_real] = np.argsort(owner, kind="stable")
    return _DeviceRows(
        n=n,
        example=_on(device, np.arange(n).repeat(longest)),
        row=_on(device, row),
        axis=place.axis,
        dtype=dtype,
        run=longest,
        owner=_on(device, owner),
        is_padding=_on(device, ~is_real),
    )


def _on(device: torch.device, values: np.ndarray) -> Tensor:
    return sent(torch.tensor(values, device="cpu"), device)
