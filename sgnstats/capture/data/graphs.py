"""PyG data as sources: the training nodes of one graph, or a set of graphs."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data, Dataset, HeteroData
from torch_geometric.loader.dataloader import Collater

from sgnstats.capture.data.datasets import DatasetSource
from sgnstats.capture.data.graph_calls import GraphCall
from sgnstats.capture.data.source import Source, same
from sgnstats.capture.errors import NotSeparable


def graph_source(
    dataset: Any,
    loader: DataLoader | None,
    device: torch.device,
    dtype: torch.dtype | None,
    neighbours: Sequence[int],
) -> Source | None:
    """The source for PyG data, or None for anything else."""
    if isinstance(dataset, HeteroData):
        raise TypeError(
            "For a HeteroData, pass the training node ids as data=(ids,), with "
            "forward=lambda model, batch: (output[batch[0]], target[batch[0]])."
        )
    if isinstance(dataset, Data):
        return NodeSource(dataset, device, dtype, neighbours)
    is_listed = isinstance(dataset, Dataset | list | torch.utils.data.Subset) and len(dataset) > 0
    first = dataset[0] if is_listed else None
    if not isinstance(first, Data):
        return None
    if len(dataset) == 1 and "train_mask" in first:
        return NodeSource(first, device, dtype, neighbours)
    collate = Batch.from_data_list if loader is None else loader.collate_fn
    if not isinstance(collate([first]), Batch):  # a list of graphs, or graphs beside tensors
        return DatasetSource(dataset, collate, device, dtype)
    return GraphSource(dataset, collate, device, dtype)


class _CallsOnGraphs(Source):
    """Works out from the first graph how the model is called, and notes it."""

    _call: GraphCall | None = None

    def call_on(self, model: nn.Module, graph: Data) -> Any:
        if self._call is None:
            self._call = GraphCall.of(model, graph)
            self.call = str(self._call)
        return self._call(model, graph)


class NodeSource(_CallsOnGraphs):
    """The nodes in ``train_mask``. A batch is a tensor of node ids."""

    one_graph = True

    def __init__(
        self,
        graph: Data,
        device: torch.device,
        dtype: torch.dtype | None,
        neighbours: Sequence[int],
    ) -> None:
        super().__init__(device, dtype)
        self.graph = copy.copy(graph).apply(self.place)
        self.index_device = device
        self.neighbours = neighbours
        self.stackable = not neighbours
        mask = self.graph.get("train_mask")
        if mask is None:
            self.nodes = torch.arange(graph.num_nodes, device=device)
        elif mask.shape != (graph.num_nodes,) or not bool(((mask == 0) | (mask == 1)).all()):
            raise ValueError(
                f"train_mask must be one boolean per node, got {mask.dtype} of shape "
                f"{tuple(mask.shape)}. With several splits, choose one: train_mask[:, 0]."
            )
        else:
            self.nodes = mask.nonzero().flatten()
        self.ids = self.nodes.cpu().numpy()

    def fetch(self, positions: Tensor) -> Tensor:
        return self.nodes[positions]

    def forward(self, model: nn.Module, batch: Tensor) -> tuple[Any, Any]:
        graph = self._sampled(batch) if self.neighbours else self.graph
        target = None if graph.y is None else graph.y[batch]
        return self.call_on(model, graph)[batch], target

    def exposed(self) -> list[Any]:
        return [self.graph]

    def all_outputs(self, model: nn.Module, *, with_edges: bool) -> Tensor:
        no_edge = self.graph.edge_index.new_empty(0)
        return self.call_on(model, self.graph if with_edges else self.graph.edge_subgraph(no_edge))

    def _sampled(self, seeds: Tensor) -> Data:
        """Keep, hop by hop, a uniform sample of the edges into each node that is newly reached."""
        source, target = self.graph.edge_index
        order = torch.randperm(len(target), device=self.device)
        grouped, within = target[order].sort(stable=True)
        group_starts = torch.searchsorted(grouped, grouped)
        rank = torch.empty_like(order)  # of each edge among those into its node, in random order
        rank[order[within]] = torch.arange(len(order), device=self.device) - group_starts
        frontier = torch.zeros(self.graph.num_nodes, dtype=torch.bool, device=self.device)
        frontier[seeds] = True
        seen = frontier.clone()
        keep = torch.zeros_like(target, dtype=torch.bool)
        for fanout in self.neighbours:
            chosen = frontier[target] & (rank < fanout)
            keep |= chosen
            frontier = torch.zeros_like(seen).index_fill_(0, source[chosen], True) & ~seen
            seen |= frontier
        return self.graph.edge_subgraph(keep)


class GraphSource(DatasetSource, _CallsOnGraphs):
    """A set of graphs. A batch is their disjoint union."""

    fetch_seconds = 6e-5
    many_graphs = True

    def fetch(self, positions: Tensor) -> Batch:
        return self.collate(self.items(positions)).apply(self.place)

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
