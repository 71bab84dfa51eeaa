"""Learn which few nodes and edges, or features, carry most information about one decision.

What is not chosen is replaced by noise: a node's features by those of a random node, and an edge
by a coin toss. The chance that the decision survives bounds the mutual information between the
choice and the decision from below. It is maximised over a relaxed choice of k items, as in Chen,
Song, Wainwright and Jordan's "learning to explain".
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sgnstats._checks import Rng, as_seed, count
from sgnstats.stats.results import Result

_COPIES, _TRIALS = 8, 64  # perturbed graphs in a step of learning, and in the fidelity
MAX_NODES = 20_000


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    node: Any
    decision: bool  # whether the node's logit is positive
    nodes: list[Any]  # the node itself first; empty if features were chosen
    edges: list[tuple[Any, Any]]
    features: list[str]
    fidelity: float  # how often the decision survives when all else is noise
    random_fidelity: float  # the same for random choices of that size, each with the node itself


class _Perturbed:
    """Copies of a graph in which masks from 0 to 1 say what is kept."""

    def __init__(
        self, model: Callable[..., Tensor], data: Any, node: int, by_feature: bool, seed: int
    ) -> None:
        self.model, self.node, self.by_feature, self.x, self.links = (
            model,
            node,
            by_feature,
            data.x,
            data.edge_index,
        )
        self.weights = data.get("edge_weight", self.x.new_ones(self.links.shape[1]))
        self.pairs, self.edge_of = self.links.sort(0).values.unique(dim=1, return_inverse=True)
        self.generator = torch.Generator(self.x.device).manual_seed(seed)
        with torch.no_grad():
            self.sign = (
                1
                if model(self.x, self.links, self.weights).reshape(len(self.x), -1)[node, 0] > 0
                else -1
            )

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.x.device)

    def margins(self, masks: Tensor, edges: Tensor | None = None) -> Tensor:
        """The logit of the decision in each copy. By default an edge is kept with both its ends."""
        copies, n = len(masks), len(self.x)
        kept = masks[:, None, :] if self.by_feature else masks[:, :, None]
        x = (
            kept * self.x
            + (1 - kept) * self.x[(self.uniform(copies, n) * n).long().clamp(max=n - 1)]
        )
        weights = self.weights.expand(copies, -1)
        if not self.by_feature:
            edges = masks[:, self.pairs[0]] * masks[:, self.pairs[1]] if edges is None else edges
            weights = (
                weights
                * (edges + (1 - edges) * (self.uniform(*edges.shape) < 0.5))[:, self.edge_of]
            )
        links = self.links[:, None] + n * torch.arange(copies, device=x.device)[:, None]
        return (
            self.sign
            * self.model(x.flatten(0, 1), links.flatten(1), weights.flatten()).reshape(
                copies, n, -1
            )[:, self.node, 0]
        )

    def hard(self, scores: Tensor, k: int, max_edges: int) -> tuple[Tensor, Tensor | None]:
        """Masks of each row's k best items, and of the best edges among those nodes."""
        masks = torch.zeros_like(scores).scatter_(1, scores.topk(k).indices, 1)
        if self.by_feature:
            return masks, None
        inside = masks[:, self.pairs].prod(1)
        best = (
            torch.where(inside > 0, scores[:, self.pairs].sum(1), -torch.inf)
            .topk(min(max_edges, inside.shape[1]))
            .indices
        )
        return masks, inside * torch.zeros_like(inside).scatter_(1, best, 1)


def explain(
    model: Callable[..., Tensor],
    data: Any,
    node: int,
    *,
    max_nodes: int = 5,
    max_edges: int = 10,
    features: Sequence[str] | None = None,
    max_features: int = 2,
    labels: Sequence[Any] | None = None,
    n_steps: int = 50,
    rng: Rng = 0,
) -> Explanation:
    """Explain the sign of ``model(x, edge_index, edge_weight)[node]`` on a PyG graph.

    By default it chooses ``max_nodes`` nodes, the node itself among them, and at most ``max_edges``
    edges between them. Given the names of the ``features``, it chooses ``max_features`` of those.
    ``labels`` name the nodes in the result.
    """
    if not 0 <= node < len(data.x) <= MAX_NODES:
        raise ValueError(
            f"node must be among the graph's {len(data.x):,} nodes, of which there may be {MAX_NODES:,}."
        )
    by_feature, max_edges = features is not None, count("max_edges", max_edges, 0)
    graph, size = _Perturbed(model, data, node, by_feature, as_seed(rng)), data.x.shape[by_feature]
    k = min(
        count("max_features", max_features) if by_feature else count("max_nodes", max_nodes, 2),
        size,
    )
    fixed = (torch.arange(size, device=data.x.device) == node) * (not by_feature)
    scores = data.x.new_zeros(size, requires_grad=True)
    optimizer = torch.optim.Adam([scores], 0.2)
    with torch.enable_grad():
        for _ in range(count("n_steps", n_steps) if size > k else 0):
            gumbel = -(
                -graph.uniform(_COPIES, k - (not by_feature), size).clamp(min=1e-9).log()
            ).log()
            draws = ((scores - 1e4 * fixed + gumbel) / 0.5).softmax(2)
            loss = -logsigmoid(graph.margins(torch.maximum(draws.amax(1), fixed))).mean()
            (scores.grad,) = torch.autograd.grad(loss, scores)
            optimizer.step()
    with torch.no_grad():
        tables = scores.expand(_TRIALS, -1), graph.uniform(_TRIALS, size)
        fidelity, by_chance = (
            np.mean(
                [
                    (graph.margins(*graph.hard(part + 1e4 * fixed, k, max_edges)) > 0)
                    .float()
                    .mean()
                    .item()
                    for part in table.split(_COPIES)
                ]
            )
            for table in tables
        )
        chosen, kept = (
            (scores + 1e4 * fixed).topk(k).indices.tolist(),
            graph.hard((scores + 1e4 * fixed)[None], k, max_edges)[1],
        )
    names = range(len(data.x)) if labels is None else labels
    edges = (
        []
        if kept is None
        else [(names[u], names[v]) for u, v in graph.pairs.T[kept[0] > 0].tolist()]
    )
    nodes, columns = (
        ([names[i] for i in chosen], [])
        if features is None
        else ([], [features[i] for i in chosen])
    )
    return Explanation(
        names[node], graph.sign > 0, nodes, edges, columns, float(fidelity), float(by_chance)
    )


def anchor_counts(explanations: Sequence[Explanation]) -> dict[Any, int]:
    """In how many explanations of other nodes each node occurs, most frequent first."""
    return dict(Counter(node for found in explanations for node in found.nodes[1:]).most_common())
