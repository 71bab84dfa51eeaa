"""Neighbour sampling, at a cost that does not grow with the graph."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data


class Sampler:
    """Keeps, hop by hop, a uniform sample of the edges into each node that is newly reached.

    That is the law of PyG's ``NeighborLoader``. A fanout of -1 keeps all edges.
    """

    def __init__(self, graph: Data, fanouts: Sequence[int]) -> None:
        self._graph = graph
        self._fanouts = fanouts
        self._sources, targets = graph.edge_index.cpu().numpy()
        self._by_target = np.argsort(targets, kind="stable")
        self._degree = np.bincount(targets, minlength=graph.num_nodes)
        self._first = self._degree.cumsum() - self._degree
        self._place = np.full(graph.num_nodes, -1)  # among the reached nodes, within one call
        self._of_nodes = [key for key in graph.keys() if graph.is_node_attr(key)]  # noqa: SIM118
        self._of_edges = [key for key in graph.edge_attrs() if key != "edge_index"]

    def _edges_into(
        self, nodes: np.ndarray, fanout: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The chosen edges, and the place of each one's target among ``nodes``."""
        degree = self._degree[nodes]
        counts = degree if fanout < 0 else np.minimum(degree, fanout)
        starts = counts.cumsum() - counts
        owner = np.repeat(np.arange(len(nodes)), counts)
        ranks = np.arange(len(owner)) - starts[owner]
        crowded = np.flatnonzero(counts < degree)
        if len(crowded):
            # Floyd's algorithm: step j takes a rank up to d - k + j, or that one if it is taken.
            highest = degree[crowded] - fanout + np.arange(fanout)[:, None]
            chosen = (rng.random(highest.shape) * (highest + 1)).astype(np.int64)
            for j in range(1, fanout):
                is_taken = (chosen[:j] == chosen[j]).any(0)
                chosen[j, is_taken] = highest[j, is_taken]
            ranks[starts[crowded] + np.arange(fanout)[:, None]] = chosen
        return self._by_target[self._first[nodes][owner] + ranks], owner

    def _sample(self, seeds: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
        """The nodes and the edges by hop, and the edges' ends as places among those nodes."""
        rng = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        nodes = [seeds]
        edges = []
        ends = []
        start = 0
        try:
            self._place[seeds] = np.arange(len(seeds))
            for fanout in self._fanouts:
                chosen, owner = self._edges_into(nodes[-1], fanout, rng)
                sources = self._sources[chosen]
                stop = start + len(nodes[-1])
                new = np.sort(sources[self._place[sources] < 0])
                nodes.append(new[np.diff(new, prepend=-1) > 0])
                self._place[nodes[-1]] = stop + np.arange(len(nodes[-1]))
                edges.append(chosen)
                ends.append([self._place[sources], start + owner])
                start = stop
        finally:
            self._place[np.concatenate(nodes)] = -1
        return nodes, edges, np.concatenate(ends, axis=1)

    def around(
        self, seeds: Tensor, leaves_out_nodes: bool, with_edges: bool
    ) -> tuple[Data, Tensor]:
        """A sampled graph, and the seeds' rows in it."""
        distinct, rows = np.unique(seeds.cpu().numpy(), return_inverse=True)
        hop_nodes, hop_edges, places = self._sample(distinct)
        nodes, edges, ends = (
            torch.as_tensor(array, device=seeds.device)
            for array in (np.concatenate(hop_nodes), np.concatenate(hop_edges), places)
        )
        edges = edges if with_edges else edges[:0]
        if not leaves_out_nodes:
            return self._graph.edge_subgraph(edges), seeds
        graph = copy.copy(self._graph)
        for keys, index in ((self._of_nodes, nodes), (self._of_edges, edges)):
            for key in keys:
                value = graph[key]
                if isinstance(value, Tensor):
                    graph[key] = value.index_select(graph.__cat_dim__(key, value), index)
        graph.edge_index = ends if with_edges else ends[:, :0]
        graph.n_id = graph.get("n_id", nodes)
        graph.batch_size = len(distinct)
        graph.num_nodes = len(nodes)
        graph.num_sampled_nodes = list(map(len, hop_nodes))
        graph.num_sampled_edges = list(map(len, hop_edges))
        return graph, torch.as_tensor(rows, device=seeds.device)
