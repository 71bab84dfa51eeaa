"""The terms that objectives are sums of. Each works on a stack (replica, n, n).

A derivative is n² times the Euclidean gradient, made symmetric. It may be of any shape that
broadcasts to the stack, and the caller may overwrite it.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable

import networkx as nx
import torch
from torch import Tensor

from sgnstats.graphon.contraction import Edges, average, is_square

MAX_EDGES = 40
_N_CHECKS = 32  # batches on which a user's sampled derivative is compared with the exact one


class Term(ABC):
    name: str
    n_vertices = 0  # in a sampled tuple; 0 if the derivative is always exact

    @abstractmethod
    def value(self, w: Tensor) -> Tensor: ...

    @abstractmethod
    def derivative(self, w: Tensor) -> Tensor: ...

    def sampled(self, w: Tensor, tuples: Tensor) -> Tensor:
        """An unbiased derivative, from uniform vertices as (replica, tuple, vertex)."""
        return self.derivative(w)


class Density(Term):
    """t(F, W), the mean over all maps of F's vertices of the product of W over its edges."""

    def __init__(self, graph: nx.Graph) -> None:
        if (
            not isinstance(graph, nx.Graph)
            or graph.is_directed()
            or graph.is_multigraph()
            or nx.number_of_selfloops(graph)
        ):
            raise ValueError(
                "The pattern must be a simple undirected networkx graph, such as nx.complete_graph(3)."
            )
        if graph.number_of_edges() > MAX_EDGES:
            raise ValueError(
                f"The pattern has {graph.number_of_edges()} edges, past the limit of {MAX_EDGES}."
            )
        plain = nx.convert_node_labels_to_integers(nx.Graph(list(graph.edges)))
        self.edges: Edges = tuple(plain.edges)
        self.n_vertices = len(plain) if len(plain) > 2 else 0
        self.name = f"t({len(plain)} vertices, {len(self.edges)} edges)"
        self.orbits: list[
            tuple[tuple[int, int], Edges, int]
        ] = []  # an edge, the others, its copies
        marked: list[nx.Graph] = []
        for edge in self.edges:
            copy = plain.copy()
            copy.edges[edge]["marked"] = True
            for i, other in enumerate(marked):
                if nx.is_isomorphic(copy, other, edge_match=dict.__eq__):
                    self.orbits[i] = (*self.orbits[i][:2], self.orbits[i][2] + 1)
                    break
            else:
                marked.append(copy)
                self.orbits.append((edge, tuple(e for e in self.edges if e != edge), 1))

    def value(self, w: Tensor) -> Tensor:
        if len(self.orbits) == 1 and is_square(self.orbits[0][1], self.orbits[0][0]):
            return (average(w, self.orbits[0][1], self.orbits[0][0]) * w).mean((1, 2))
        return average(w, self.edges)

    def derivative(self, w: Tensor) -> Tensor:
        total = None
        for edge, others, copies in self.orbits:
            part = average(w, others, edge)
            part = (
                part.mul_(copies) if is_square(others, edge) else (part + part.mT).mul_(copies / 2)
            )
            total = part if total is None else total + part
        return w.new_zeros(1, 1, 1) if total is None else total

    def sampled(self, w: Tensor, tuples: Tensor) -> Tensor:
        """Each edge in turn is laid on (i, j), and the other vertices on the tuple's."""
        if not self.n_vertices:
            return self.derivative(w)
        replica = torch.arange(len(w), device=w.device)[:, None]
        rows = [w[replica, tuples[..., v]] for v in range(self.n_vertices)]  # (replica, tuple, n)
        sides: tuple[list[Tensor], list[Tensor]] = [], []
        for edge in self.edges:
            factors = [torch.ones_like(rows[0]) / (2 * tuples.shape[1]), torch.ones_like(rows[0])]
            for a, b in (other for other in self.edges if other != edge):
                if a in edge or b in edge:
                    root, free = (a, b) if a in edge else (b, a)
                    factors[edge.index(root)] *= rows[free]
                else:
                    factors[0] *= rows[a].gather(2, tuples[..., b, None])
            for side, factor in zip(sides, factors, strict=True):
                side.append(factor)
        half = torch.cat(sides[0], 1).mT @ torch.cat(sides[1], 1)
        return half + half.mT


class Entropy(Term):
    name = "entropy"

    def value(self, w: Tensor) -> Tensor:
        return (torch.xlogy(w, w) + torch.xlogy(1 - w, 1 - w)).mean((1, 2))

    def derivative(self, w: Tensor) -> Tensor:
        return w.logit()


class Potts(Term):
    """The log of the partition function of a graph, whose couplings are the matrix."""

    def __init__(self, graph: nx.Graph) -> None:
        self.density, self.n_spins = Density(graph), len(graph)
        self.name = f"log Z({len(graph)} spins)"

    def value(self, w: Tensor) -> Tensor:
        least = w.detach().amin((1, 2))  # taken out, so that nothing overflows
        density = self.density.value((least[:, None, None] - w).exp())
        return (
            density.log()
            - len(self.density.edges) * least
            + self.n_spins * w.new_full((), w.shape[-1]).log()
        )

    def derivative(self, w: Tensor) -> Tensor:
        weights = (w.amin((1, 2), keepdim=True) - w).exp()
        return (
            -weights * self.density.derivative(weights) / self.density.value(weights)[:, None, None]
        )


class Function(Term):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "function")

    def value(self, w: Tensor) -> Tensor:
        values = [self.function(matrix) for matrix in w]
        if not all(isinstance(value, Tensor) and value.numel() == 1 for value in values):
            raise ValueError(
                "An objective function must take one matrix and return a torch tensor of one number."
            )
        return torch.stack(values).reshape(len(w))

    def derivative(self, w: Tensor) -> Tensor:
        return _autograd_derivative(self.value, w)


class SampledFunction(Function):
    """A function that is the mean of ``per_tuple(W, i, j, ...)`` over all tuples of vertices."""

    def __init__(
        self, function: Callable[[Tensor], Tensor], per_tuple: Callable[..., Tensor]
    ) -> None:
        super().__init__(function)
        self.per_tuple = per_tuple
        parameters = inspect.signature(per_tuple).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        self.n_vertices = len(required) - 1
        if self.n_vertices < 1:
            raise ValueError(
                "per_tuple takes the matrix and then one argument for each vertex, as in "
                "lambda W, i, j, k: W[i, j] * W[j, k] * W[k, i]."
            )
        self.checked_sizes: set[int] = set()

    def sampled(self, w: Tensor, tuples: Tensor) -> Tensor:
        if w.shape[-1] not in self.checked_sizes:
            self._require_unbiased(w[0])
            self.checked_sizes.add(w.shape[-1])
        return self._sampled(w, tuples)

    def _sampled(self, w: Tensor, tuples: Tensor) -> Tensor:
        def means(stack: Tensor) -> Tensor:
            values = [
                self.per_tuple(matrix, *batch.T[: self.n_vertices])
                for matrix, batch in zip(stack, tuples, strict=True)
            ]
            if not all(isinstance(v, Tensor) and v.shape == tuples.shape[1:2] for v in values):
                raise ValueError(
                    "per_tuple must return a torch tensor of one value for each tuple."
                )
            return torch.stack(values).mean(1)

        return _autograd_derivative(means, w)

    def _require_unbiased(self, like: Tensor) -> None:
        """Otherwise the noise would hold the two functions' difference.

        The two derivatives are compared at a matrix with two blocks, uneven degrees and noise,
        along each of those. At a flat matrix, all patterns with as many edges would agree.
        """
        n = len(like)
        generator = torch.Generator(like.device).manual_seed(0)
        uniform = torch.rand(n, n, generator=generator, dtype=like.dtype, device=like.device)
        sides = 1 - 2 * (torch.arange(n, device=like.device) % 2).to(like)
        levels = torch.linspace(-1, 1, n, device=like.device).to(like)
        blocks = sides[:, None] * sides
        degrees = (levels[:, None] + levels) / 2
        noise = uniform + uniform.T - 1
        w = (0.5 + 0.2 * blocks + 0.15 * degrees + 0.1 * noise)[None]
        exact = self.derivative(w).flatten()
        shapes = torch.stack([torch.ones_like(noise), blocks, degrees, noise]).flatten(1)
        directions = torch.cat([exact[None], shapes])
        shape = _N_CHECKS, 1, max(1000, 4 * n), self.n_vertices
        batches = torch.randint(n, shape, generator=generator, device=like.device)
        found = torch.stack([directions @ self._sampled(w, batch).flatten() for batch in batches])
        rounding = 1e-3 * directions.abs() @ exact.abs()
        allowed = 7 * found.std(0) / _N_CHECKS**0.5 + rounding
        if bool(((found.mean(0) - directions @ exact).abs() > allowed).any()):
            raise ValueError(
                f"The mean of per_tuple over all tuples must be {self.name}, and their derivatives "
                "differ. Vertices are drawn uniformly and may repeat."
            )


def _autograd_derivative(values: Callable[[Tensor], Tensor], w: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = w.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(values(leaf).sum(), leaf)
    return (gradient + gradient.mT).mul_(w.shape[-1] ** 2 / 2)
