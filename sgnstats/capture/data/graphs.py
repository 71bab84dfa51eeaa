"""PyG data as sources, and the source for a set of graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data, Dataset, HeteroData
from torch_geometric.loader.dataloader import Collater

from sgnstats.capture.data.datasets import DatasetSource, Place
from sgnstats.capture.data.frozen import Thawing
from sgnstats.capture.data.one_graph import CallsOnGraphs, from_loader, one_graph_source
from sgnstats.capture.data.source import Source, Use, same
from sgnstats.capture.errors import NotSeparable


def graph_source(
    dataset: Any,
    loader: DataLoader | None,
    device: torch.device,
    dtype: torch.dtype | None,
    neighbours: Sequence[int],
    use: Use | None,
) -> Source | None:
    """The source for PyG data, or None for anything else."""
    if not (use and use.has_forward) and (source := from_loader(loader, device, dtype, neighbours)):
        return source
    if isinstance(dataset, Data | HeteroData):
        return one_graph_source(dataset, device, dtype, neighbours, use)
    is_listed = (
        isinstance(dataset, Dataset | list | Thawing | torch.utils.data.Subset) and len(dataset) > 0
    )
    first: Any = dataset[0] if is_listed else None
    is_alone = isinstance(first, Data | HeteroData) and len(dataset) == 1
    if is_alone and any("train_mask" in s or "edge_label" in s for s in first.stores):
        return one_graph_source(first, device, dtype, neighbours, use)
    if not isinstance(first, Data):
        return None
    collate = Batch.from_data_list if loader is None else loader.collate_fn
    if not isinstance(collate([first]), Batch):  # a list of graphs, or graphs beside tensors
        return DatasetSource(dataset, collate, device, dtype)
    return GraphSource(dataset, collate, device, dtype)


class GraphSource(DatasetSource, CallsOnGraphs):
    """A set of graphs. A batch is their disjoint union."""

    fetch_seconds = 6e-5
    many_graphs = True

    def _placed(self, batch: Batch, place: Place) -> Batch:
        return batch.apply(place)

    def audit(self, positions: Tensor, batch: Batch) -> None:
        if self.collate != Batch.from_data_list and type(self.collate) is not Collater:
            raise NotSeparable("the graphs are batched by a collate_fn of the user's")
        for first, second in zip(self.items(positions[:2]), self.items(positions[:2]), strict=True):
            if not all(same(v, second[key]) for key, v in first if isinstance(v, Tensor)):
                raise NotSeparable("a graph changes from batch to batch (random augmentation)")

    def forward(self, model: nn.Module, batch: Batch) -> tuple[Any, Any]:
        return self.call_on(model, batch), batch.y

    def owners(self, batch: Batch, n: int) -> list[tuple[Tensor, np.ndarray]]:
        owners = [(batch.batch, batch.batch.cpu().numpy())]
        for key, cuts in batch._slice_dict.items():
            value = batch[key]
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                continue
            shape = [1] * value.ndim
            shape[batch.__cat_dim__(key, value) or 0] = -1
            owners.append((value, np.repeat(np.arange(n), np.diff(cuts.cpu())).reshape(shape)))
        return owners

    def structure(self, batch: Batch) -> dict[str, Tensor]:
        return {key: value for key, value in batch if key == "batch" or key.endswith("index")}

    def row_examples(self, batch: Batch, n: int, rows: int) -> dict[str, Tensor]:
        ways = {"graphs": torch.arange(n, device=self.device), "nodes": batch.batch}
        if "edge_index" in batch:
            ways["edges"] = batch.batch[batch.edge_index[0]]
        return {name: owner for name, owner in ways.items() if len(owner) == rows}
