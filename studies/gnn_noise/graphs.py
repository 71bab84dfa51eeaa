"""Graphs on the same nodes, features and labels, with other degrees and homophily."""

import copy
from dataclasses import replace

import networkx as nx
import numpy as np
import torch
from torch_geometric.utils import remove_self_loops, to_undirected

from sgnstats.workloads.examples import Examples


def _synthetic(
    labels: np.ndarray, n_edges: int, hubs: bool, homophily: float, rng: np.random.Generator
) -> np.ndarray:
    """Each end is drawn by weight; the second from the first's class with probability ``homophily``."""
    weights = (rng.pareto(2, len(labels)) + 1).clip(max=80) if hubs else np.ones(len(labels))
    first, inside = (
        rng.choice(len(labels), n_edges, p=weights / weights.sum()),
        rng.random(n_edges) < homophily,
    )
    second = np.empty_like(first)
    for label in np.unique(labels):
        for same in (True, False):
            chosen, chances = (
                (labels[first] == label) & (inside == same),
                weights * ((labels == label) == same),
            )
            second[chosen] = rng.choice(len(labels), chosen.sum(), p=chances / chances.sum())
    return np.array([first, second])


def variant(examples: Examples, labels: np.ndarray, name: str, seed: int) -> Examples:
    """``name`` is "original", "rewired SHARE", "even HOMOPHILY" or "hubs HOMOPHILY".

    Features are cut to 64 singular directions of unit size, which makes training cheap.
    """
    kind, _, amount = name.partition(" ")
    graph = copy.copy(examples.train)
    edges = graph.edge_index.numpy()
    if kind == "rewired":
        simple = nx.Graph(edges.T.tolist())
        n_swaps = int(float(amount) * simple.number_of_edges() / 2)
        edges = np.array(nx.double_edge_swap(simple, n_swaps, 100 * n_swaps, seed=seed).edges).T
    elif kind != "original":
        edges = _synthetic(
            labels, edges.shape[1] // 2, kind == "hubs", float(amount), np.random.default_rng(seed)
        )
    graph.edge_index = to_undirected(remove_self_loops(torch.tensor(edges))[0])
    x = graph.x - graph.x.mean(0)
    x = x @ torch.linalg.eigh(x.T @ x)[1][:, -64:]
    graph.x, test = x / x.std() / 8, copy.copy(graph)
    test.x, test.train_mask = graph.x, examples.test.train_mask
    return replace(examples, train=graph, test=test, shape=(x.shape[1],))
