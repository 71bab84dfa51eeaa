"""The training nodes or the links of one PyG graph, as sources."""

import copy
import functools
import inspect
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import NeighborSampler

from sgnstats.capture.data.graph_calls import GraphCall, takes_whole_graph
from sgnstats.capture.data.neighbours import Sampler
from sgnstats.capture.data.source import Source, Use

_BY_HAND = "Say how the model is called: forward=lambda model, batch: (output, target)."
_BY_PRODUCTS = ", and the inner product of each link's two ends"
_UNIFORM = torch.utils.data.RandomSampler | torch.utils.data.SequentialSampler


def one_graph_source(
    graph: Data | HeteroData,
    device: torch.device,
    dtype: torch.dtype | None,
    neighbours: Sequence[int],
    use: Use | None,
) -> Source:
    graph = _with_joined_links(graph)
    if any("edge_label_index" in store for store in graph.edge_stores) and _is_for_links(
        graph, use
    ):
        return LinkSource(graph, device, dtype)
    return NodeSource(graph, device, dtype, neighbours if isinstance(graph, Data) else ())


def _with_joined_links(graph: Any) -> Any:
    """``RandomLinkSplit(split_labels=True)`` keeps the positive and the negative links apart."""
    graph = copy.copy(graph)
    for store in graph.edge_stores:
        if "edge_label_index" not in store and "pos_edge_label_index" in store:
            if "neg_edge_label_index" not in store:
                continue  # the user's own forward samples those
            sides = store.pos_edge_label_index, store.neg_edge_label_index
            store.edge_label_index = torch.cat(sides, dim=1)
            store.edge_label = torch.cat([store.pos_edge_label, store.neg_edge_label])
    return graph


def _is_for_links(graph: Any, use: Use | None) -> bool:
    """Splitting the links of a graph leaves its nodes' labels, so the model or loss must tell."""
    stores = [store for store in graph.node_stores if "train_mask" in store or "y" in store]
    if not stores or use is None:
        return not stores
    names = inspect.signature(use.model.forward).parameters
    if hasattr(use.model, "decode") or any("label_index" in name for name in names):
        return True
    loss = getattr(use.loss_fn, "__name__", type(use.loss_fn).__name__).lower().replace("_", "")
    has_classes = all(
        "y" not in s or (s.y.ndim == 1 and not s.y.is_floating_point()) for s in stores
    )
    if loss.startswith(("bce", "binarycrossentropy")) and has_classes:
        return True
    if loss.startswith(("crossentropy", "nll")) and not use.has_forward:
        return False
    raise ValueError(
        "The graph has labels on its nodes and on its links, and it is not evident which are "
        "trained on. Delete its edge_label_index, or else its train_mask and y."
    )


def from_loader(
    loader: Any, device: torch.device, dtype: torch.dtype | None, neighbours: Sequence[int]
) -> Source | None:
    """A ``NeighborLoader`` gives its graph, its seed nodes and its numbers of neighbours."""
    if not isinstance(loader, NodeLoader | LinkLoader):
        return None
    sampler: Any = getattr(loader, "node_sampler", None)
    is_plain = (
        isinstance(loader.data, Data)
        and type(sampler) is NeighborSampler
        and sampler.subgraph_type.value == "directional"
        and not (sampler.replace or sampler.disjoint or neighbours)
        and sampler.edge_weight is None
        and loader.transform is None
    )
    seeds = loader.input_data.node if is_plain else None
    if seeds is None or len(seeds.unique()) < len(seeds) or len(loader.sampler) != len(seeds):
        raise ValueError(
            f"This {type(loader).__name__} has options that a capture cannot follow. It follows a "
            "NeighborLoader over one Data with input_nodes and num_neighbors. Pass the graph "
            "itself, perhaps with neighbours=."
        )
    if not isinstance(loader.sampler, _UNIFORM):
        raise ValueError("A NeighborLoader is followed only with shuffle=True or shuffle=False.")
    graph = copy.copy(loader.data)
    graph.train_mask = seeds.new_zeros(graph.num_nodes, dtype=torch.bool).index_fill_(0, seeds, 1)
    source = NodeSource(graph, device, dtype, sampler.num_neighbors.values)
    source.extent = "reached"  # as in the loader's own batches
    return source


class CallsOnGraphs(Source):
    """Works out from the first graph how the model is called, and notes it."""

    _call: GraphCall | None = None

    def call_on(self, model: nn.Module, graph: Data, **more: Any) -> Any:
        if self._call is None:
            self._call = GraphCall.of(model, graph)
            self.call = str(self._call)
        return self._call(model, graph, **more)


class _OnOneGraph(CallsOnGraphs):
    one_graph = True
    stackable = True

    def __init__(self, graph: Any, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__(device, dtype)
        self.graph = copy.copy(graph).apply(self.place)
        self.index_device = device

    def exposed(self) -> list[Any]:
        return [self.graph]

    def _only_type_with(self, name: str, stores: list[Any]) -> Any:
        """The type of node or edge that holds ``name``; None in a graph without types."""
        if isinstance(self.graph, Data):
            return None
        kinds = [kind for kind in stores if name in self.graph[kind]]
        if len(kinds) != 1:
            raise ValueError(
                f"In a HeteroData exactly one type must have a {name}, and "
                f"{' and '.join(map(str, kinds)) or 'none'} {'have' if kinds else 'has'} one."
            )
        return kinds[0]

    def _typed_call(self, function: Any, graph: HeteroData, *more: Any) -> Any:
        """As PyG's examples and ``to_hetero`` models are called."""
        if takes_whole_graph(function):
            self.call = "model(data)"
            return function(graph)
        names = list(inspect.signature(function).parameters)
        keywords = {}
        for kind in ("edge_weight", "edge_attr"):
            values = graph.collect(kind, allow_empty=True)
            slots = [name for name in names[2:] if name.startswith(kind)]
            if values and slots:
                keywords[slots[0]] = values
        shown = ["data.x_dict", "data.edge_index_dict", *["links"] * len(more), *keywords]
        self.call = f"model({', '.join(shown)})"
        return function(
            graph.collect("x", allow_empty=True), graph.edge_index_dict, *more, **keywords
        )


class NodeSource(_OnOneGraph):
    """The nodes in ``train_mask``. A batch is a tensor of node ids."""

    # What the model is given of a sampled graph: "all nodes", only those that were "reached", or
    # those "by hop", so that PyG's stock networks drop the ones that later layers do not need.
    EXTENTS = ("all nodes", "reached", "by hop")
    extent = EXTENTS[0]

    def __init__(
        self,
        graph: Data | HeteroData,
        device: torch.device,
        dtype: torch.dtype | None,
        neighbours: Sequence[int],
    ) -> None:
        super().__init__(graph, device, dtype)
        self.neighbours = neighbours
        self.stackable = not neighbours
        self._sampler = Sampler(self.graph, neighbours) if neighbours else None
        self._type = self._only_type_with("train_mask", getattr(graph, "node_types", []))
        self._store = self.graph if self._type is None else self.graph[self._type]
        mask = self._store.get("train_mask")
        n_nodes = self._store.num_nodes
        if mask is None:
            self.nodes = torch.arange(n_nodes, device=device)
        elif mask.shape != (n_nodes,) or not bool(((mask == 0) | (mask == 1)).all()):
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
        labels = self._store.get("y")
        target = None if labels is None else labels[batch]
        if self.neighbours:
            return self.sampled_output(model, batch), target
        if self._type is None:
            return self.call_on(model, self.graph)[batch], target
        output = self._typed_call(_callable(model), self.graph)
        return (output[self._type] if isinstance(output, Mapping) else output)[batch], target

    def sampled_output(self, model: nn.Module, seeds: Tensor, with_edges: bool = True) -> Tensor:
        assert self._sampler is not None
        graph, rows = self._sampler.around(seeds, self.extent != "all nodes", with_edges)
        if self.extent != "by hop" or not with_edges:
            return self.call_on(model, graph)[rows]
        hops = {
            "num_sampled_nodes_per_hop": graph.num_sampled_nodes,
            "num_sampled_edges_per_hop": graph.num_sampled_edges,
        }
        return self.call_on(model, graph, **hops)[rows]

    def has_edges_into(self, seeds: Tensor) -> bool:
        return bool(torch.isin(self.graph.edge_index[1], seeds).any())


class LinkSource(_OnOneGraph):
    """The links in ``edge_label_index``. A batch is a tensor of their numbers."""

    def __init__(self, graph: Any, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__(graph, device, dtype)
        self._type = self._only_type_with("edge_label_index", getattr(graph, "edge_types", []))
        self._store = self.graph if self._type is None else self.graph[self._type]
        self.ids = np.arange(self._store.edge_label_index.shape[1])

    def fetch(self, positions: Tensor) -> Tensor:
        return positions.clone()

    def forward(self, model: nn.Module, batch: Tensor) -> tuple[Any, Any]:
        if "edge_label" not in self._store:
            raise ValueError(f"The graph has edge_label_index but no edge_label. {_BY_HAND}")
        links = self._store.edge_label_index[:, batch]
        labels = self._store.edge_label[batch]
        scores = self._scores(model, links, labels)
        if scores.shape[1:] == (1,):
            scores = scores.squeeze(1)
        if scores.ndim == 1:
            return scores, labels.to(scores.dtype)
        return scores, labels.long() if labels.ndim == 1 else labels

    def _scores(self, model: Any, links: Tensor, labels: Tensor) -> Tensor:
        """By ``encode`` and ``decode``, by a forward that takes the links, or by inner products."""
        graph = copy.copy(self.graph)
        store = graph if self._type is None else graph[self._type]
        store.edge_label_index = links
        store.edge_label = labels
        if hasattr(model, "encode") and hasattr(model, "decode"):
            if self._type is None:
                self._call = self._call or GraphCall.of(_encoder(model), graph)
                self.call = str(self._call)
                embeddings = self._call(model.encode, graph)
            else:
                embeddings = self._typed_call(model.encode, graph)
            self.call = f"model.decode(model.encode{self.call.removeprefix('model')}, links)"
            return model.decode(embeddings, links)
        names = list(inspect.signature(model.forward).parameters)
        takes_links = any("label_index" in name for name in names)
        if self._type is None:
            output = self.call_on(model, graph)
        else:
            output = self._typed_call(_callable(model), graph, *[links] * takes_links)
        if isinstance(output, Mapping):
            ends = output[self._type[0]], output[self._type[-1]]
        elif takes_links or output.ndim == 1 or output.shape[1] == 1 or self._type is not None:
            return output
        else:
            ends = output, output
        self.call = self.call.removesuffix(_BY_PRODUCTS) + _BY_PRODUCTS
        return (ends[0][links[0]] * ends[1][links[1]]).sum(-1)


def _encoder(model: Any) -> Any:
    """What has the signature of ``model.encode``. PyG's autoencoders pass everything on."""
    if isinstance(model.encode, nn.Module):
        return model.encode
    kinds = {p.kind for p in inspect.signature(model.encode).parameters.values()}
    passes_on = inspect.Parameter.POSITIONAL_OR_KEYWORD not in kinds and hasattr(model, "encoder")
    return model.encoder if passes_on else SimpleNamespace(forward=model.encode)


def _callable(model: nn.Module) -> Any:
    """The model with its hooks, under the signature of its ``forward``."""
    return functools.wraps(model.forward)(lambda *args, **kwargs: model(*args, **kwargs))
