"""Spanning forests, and exact dynamic programming on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sgnstats._compiled import compiled
from sgnstats.algorithms.instance import Instance


@dataclass(frozen=True)
class Automaton:
    """A problem on trees. A node takes in its children one by one; state 1 means chosen."""

    start: Any  # the cost of each state before any child
    merge: Any  # [own state][the child's last state] is the next state, or -1 if forbidden
    final: Any  # the added cost of each state at a root
    cut: bool = False  # whether an edge between different states gains its weight


def lightest_forest(g: Instance, keys: np.ndarray) -> np.ndarray:
    """The edges of the spanning forest with the least keys."""
    order = np.argsort(keys, kind="stable")
    ranks = sparse.csr_array(
        (np.arange(1.0, len(order) + 1), tuple(g.edges[order].T.astype(np.int32))), (g.n, g.n)
    )
    return order[csgraph.minimum_spanning_tree(ranks).data.astype(int) - 1]


def low_stretch_forest(g: Instance, rng: np.random.Generator) -> np.ndarray:
    """After Alon, Karp, Peleg and West: grow balls, keep their breadth-first trees, contract, repeat."""
    return _grow_and_contract(g.n, g.edges, rng)


@compiled()
def _grow_and_contract(
    n: int, edges: np.ndarray, rng: np.random.Generator
) -> np.ndarray:  # pragma: no cover
    cluster, kept = np.arange(n), np.zeros(len(edges), np.bool_)
    while (cluster[edges[:, 0]] != cluster[edges[:, 1]]).any():
        # Balls grow at unit speed from random head starts, which sets their radii.
        arrival, centre, entry = -2 * rng.standard_exponential(n), np.arange(n), np.full(n, -1)
        growing = True
        while growing:
            growing = False
            for e in range(len(edges)):
                for side in range(2):
                    u, v = cluster[edges[e, side]], cluster[edges[e, 1 - side]]
                    if arrival[u] + 1 < arrival[v]:
                        arrival[v], centre[v], entry[v], growing = (
                            arrival[u] + 1,
                            centre[u],
                            e,
                            True,
                        )
        kept[entry[entry >= 0]] = True
        cluster = centre[cluster]
    return np.flatnonzero(kept)


def solve_forest(automaton: Automaton, g: Instance, forest: np.ndarray) -> np.ndarray:
    """An optimal solution on the edges ``forest``. Among equals it prefers the graph's hubs."""
    tree = Instance(g.n, g.edges[forest], g.weights[forest]).adjacency
    costs = np.outer(1 - g.degree / (2 * len(g.edges) + 1), automaton.start)
    return _program(
        tree.indptr,
        tree.indices,
        tree.data * automaton.cut,
        costs,
        np.array(automaton.merge),
        np.array(automaton.final, float),
    )


@compiled()
def _program(
    starts: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray,
    costs: np.ndarray,
    merge: np.ndarray,
    final: np.ndarray,
) -> np.ndarray:  # pragma: no cover
    n, n_states = costs.shape
    order, parent, gain, seen, done = np.empty(n, np.int64), np.full(n, -2), np.zeros(n), 0, 0
    for root in range(n):  # breadth first
        if parent[root] == -2:
            order[seen], parent[root], seen = root, -1, seen + 1
        while done < seen:
            for k in range(starts[order[done]], starts[order[done] + 1]):
                if parent[items[k]] == -2:
                    order[seen], parent[items[k]], gain[items[k]] = (
                        items[k],
                        order[done],
                        weights[k],
                    )
                    seen += 1
            done += 1
    came_from = np.zeros((n, n_states, 2), np.int64)
    for node in order[::-1]:
        if parent[node] >= 0:
            merged = np.full(n_states, np.inf)
            for own in range(n_states):
                for child in range(n_states):
                    state, cost = (
                        merge[own, child],
                        costs[parent[node], own] + costs[node, child] - gain[node] * (own != child),
                    )
                    if state >= 0 and cost < merged[state]:
                        merged[state], came_from[node, state, 0], came_from[node, state, 1] = (
                            cost,
                            own,
                            child,
                        )
            costs[parent[node]] = merged
    states = np.empty(n, np.int64)
    for node in order:  # undo the merges, last first
        if parent[node] < 0:
            states[node] = (costs[node] + final).argmin()
        else:
            states[parent[node]], states[node] = came_from[node, states[parent[node]]]
    return states == 1
