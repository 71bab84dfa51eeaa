"""The sequential algorithm: add the node of highest Q-value until none gains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from sgnstats.algorithms.features import graph_data
from sgnstats.algorithms.instance import Instance
from sgnstats.algorithms.problems import Problem


@dataclass(frozen=True)
class Move:
    """One step in each of several graphs, whose nodes are numbered through."""

    x: np.ndarray  # per node: whether it is open, whether it is chosen, and its gain
    running: np.ndarray  # per graph, as are the rest
    actions: np.ndarray
    rewards: np.ndarray
    best_values: np.ndarray  # the highest Q; 0 once a graph is done


def live_links(problem: Problem, g: Instance, x: np.ndarray) -> np.ndarray:
    """In a covering problem, only edges between open nodes still matter."""
    return (x[g.links, 0] > 0).all(0) | (problem.sign < 0)


def play(
    network: nn.Module,
    problem: Problem,
    graphs: Sequence[Instance],
    chosen: np.ndarray,
    exploration: float,
    rng: np.random.Generator,
) -> Iterator[Move]:
    """Grow the solutions ``chosen`` in place, with a random node at rate ``exploration``."""
    g = Instance.union(graphs)
    sizes = np.array([part.n for part in graphs])
    starts = sizes.cumsum() - sizes
    owner = np.repeat(np.arange(len(sizes)), sizes)
    device = next(network.parameters()).device
    batch = torch.as_tensor(owner, device=device)
    while (is_open := (gains := problem.gains(g, chosen)) > 1e-12).any():
        x = np.column_stack([is_open, chosen, np.arcsinh(gains)])
        data = graph_data(g, x, live_links(problem, g, x)).to(device)
        with torch.no_grad():
            q = network(data.x, data.edge_index, data.edge_weight, batch, len(sizes)).cpu().numpy()
        running = np.logical_or.reduceat(is_open, starts)
        explores = rng.random(len(sizes)) < exploration
        ranks = np.where(explores[owner], rng.random(g.n), -q)
        actions = np.lexsort((ranks, ~is_open, owner))[starts]
        chosen[actions[running]] = True
        rewards = running * (-1.0 if problem.sign > 0 else gains[actions])
        yield Move(
            x,
            running,
            actions,
            rewards,
            np.where(running, np.maximum.reduceat(np.where(is_open, q, -np.inf), starts), 0),
        )
