"""Functions of a symmetric matrix, which add and scale, with their graphon derivatives."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from sgnstats._checks import Rng, as_seed, count
from sgnstats.graphon.kernels import as_kernel
from sgnstats.graphon.terms import Density, Entropy, Function, Potts, SampledFunction, Term


class Objective:
    """A weighted sum of terms. It takes a symmetric matrix or a stack, as an array or a tensor."""

    __array_ufunc__ = None  # so that a numpy number times an objective is an objective

    def __init__(self, terms: Iterable[tuple[float, Term]]) -> None:
        self.terms = [(float(weight), term) for weight, term in terms if weight]
        if not all(np.isfinite(weight) for weight, _ in self.terms):
            raise ValueError("The weight of a term must be finite.")

    def __call__(self, w: Any) -> Any:
        return self._apply(w, self.values)

    def derivative(self, w: Any, *, batch_size: int | None = None, rng: Rng = None) -> Any:
        """DR(W): n² times the Euclidean gradient, made symmetric.

        With ``batch_size``, the unbiased estimate from so many uniformly drawn vertex tuples.
        """

        def compute(stack: Tensor) -> Tensor:
            generator = torch.Generator(stack.device).manual_seed(as_seed(rng))
            return self.derivatives(stack.detach(), batch_size, generator)

        return self._apply(w, compute)

    def _apply(self, w: Any, compute: Callable[[Tensor], Tensor]) -> Any:
        kernel = as_kernel(w)
        if any(isinstance(term, Entropy) for _, term in self.terms) and bool(
            ((kernel < 0) | (kernel > 1)).any()
        ):
            raise ValueError("The entropy needs entries from 0 to 1.")
        result = compute(kernel.reshape(-1, *kernel.shape[-2:]))
        result = result.reshape(kernel.shape[:-2] + result.shape[1:])
        return (
            result
            if isinstance(w, Tensor)
            else result.detach().numpy()
            if result.ndim
            else float(result.detach())
        )

    def values(self, stack: Tensor) -> Tensor:
        """The value at each of (replica, n, n), unchecked."""
        return sum(
            (weight * term.value(stack) for weight, term in self.terms), stack.new_zeros(len(stack))
        )

    def derivatives(
        self, stack: Tensor, batch_size: int | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """The derivative at each of (replica, n, n), unchecked."""
        return self.add_derivatives(
            torch.zeros_like(stack, memory_format=torch.contiguous_format),
            1,
            stack,
            batch_size,
            generator,
        )

    def add_derivatives(
        self,
        out: Tensor,
        factor: float,
        stack: Tensor,
        batch_size: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Add ``factor`` times the derivative to ``out``, which may be ``stack`` itself."""
        if batch_size is None:
            parts = [term.derivative(stack) for _, term in self.terms]
        else:
            length = max((term.n_vertices for _, term in self.terms), default=0)
            if not length:
                raise ValueError(
                    "This objective has nothing to sample: batch_size needs a density of 3 or more "
                    "vertices, or objective(function, per_tuple=...)."
                )
            shape = len(stack), count("batch_size", batch_size), length
            tuples = torch.randint(stack.shape[-1], shape, generator=generator, device=stack.device)
            parts = [term.sampled(stack, tuples) for _, term in self.terms]
        for (weight, _), part in zip(self.terms, parts, strict=True):
            out.add_(part, alpha=factor * weight)
        return out

    def split_entropy(self) -> tuple["Objective", float]:
        """The other terms, and the weight of the entropy."""
        weight = sum(weight for weight, term in self.terms if isinstance(term, Entropy))
        return Objective(pair for pair in self.terms if not isinstance(pair[1], Entropy)), weight

    def __add__(self, other: Any) -> "Objective":
        if isinstance(other, Real):
            other = Objective([(float(other), Density(nx.Graph()))])
        return Objective([*self.terms, *objective(other).terms])

    def __mul__(self, factor: float) -> "Objective":
        if not isinstance(factor, Real):
            raise TypeError(
                "An objective is multiplied by a number. For a product, use objective(lambda W: F(W) * G(W))."
            )
        return Objective((factor * weight, term) for weight, term in self.terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Objective":
        return self * -1

    def __sub__(self, other: Any) -> "Objective":
        return -(-self + other)

    def __rsub__(self, other: Any) -> "Objective":
        return -self + other

    def __truediv__(self, divisor: float) -> "Objective":
        return self * (1 / divisor)

    def __repr__(self) -> str:
        return " ".join(f"{weight:+g} {term.name}" for weight, term in self.terms) or "0"


def density(graph: nx.Graph) -> Objective:
    """The homomorphism density t(F, W) of a small simple graph F.

    >>> mantel = density(nx.complete_graph(3)) - 0.1 * density(nx.complete_graph(2))
    >>> round(mantel([[0, 1], [1, 0]]), 12)
    -0.05
    """
    return Objective([(1, Density(graph))])


def entropy() -> Objective:
    """The mean of W log W + (1 - W) log(1 - W). It is convex, and least at 1/2."""
    return Objective([(1, Entropy())])


def objective(
    function: Callable[[Tensor], Tensor], *, per_tuple: Callable[..., Tensor] | None = None
) -> Objective:
    """A torch function from one matrix to one number. Its derivative comes from autograd.

    For SGD and gradient noise, give also ``per_tuple(W, i, j, ...)``. It takes a tensor of vertices
    for each place in a tuple, and returns each tuple's value. The mean over all tuples, with
    repeated vertices, must be ``function(W)``; that is checked on first use.

    >>> paths = objective(lambda W: (W @ W).mean() / len(W), per_tuple=lambda W, i, j, k: W[i, j] * W[j, k])
    >>> paths.derivative(np.full((50, 50), 0.5), batch_size=8, rng=0).mean().round(9).item()
    1.0
    """
    if not callable(function):
        raise TypeError(
            f"Expected an objective, such as density(graph), or a torch function; got "
            f"{type(function).__name__}."
        )
    if per_tuple is not None:
        return Objective([(1, SampledFunction(function, per_tuple))])
    return function if isinstance(function, Objective) else Objective([(1, Function(function))])


def potts(graph: nx.Graph) -> Objective:
    """log Z of a q-state Potts model on ``graph``, as a function of the q × q couplings J.

    Z is the sum over all colourings s of exp(-Σ J[s_u, s_v]), which is q^m t(graph, exp(-J)).
    """
    return Objective([(1, Potts(graph))])


def ergm(weights: Mapping[nx.Graph, float] | Iterable[tuple[nx.Graph, float]]) -> Objective:
    """entropy / 2 - Σ β t(F, W), for pairs (F, β).

    Large graphs with weight exp(n² Σ β t(F, G)) concentrate at its minimisers, and minus its
    minimum is the limit of log Z / n².
    """
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    return Objective([(0.5, Entropy()), *((-beta, Density(graph)) for graph, beta in pairs)])
