"""Markov chains on simple graphs."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from sgnstats._checks import Rng, as_seed, count, positive
from sgnstats._compiled import compiled
from sgnstats.dynamics.driver import Save, drive, saved_steps, trajectory
from sgnstats.graphon.kernels import Device, as_kernel, device_for, mirrored, replicated
from sgnstats.graphon.objectives import Objective
from sgnstats.graphon.objectives import objective as as_objective
from sgnstats.graphon.terms import Density
from sgnstats.tensors.devices import float64_device, sent
from sgnstats.tensors.rows import self_product

_LOCAL = {(1, 0): 0, (2, 3): 1, (3, 3): 2}  # (edges, sampled vertices): edge, two-star, triangle


def _graphs(start: Any, n_replicas: int | None, device: Device) -> tuple[Tensor, tuple[str, ...]]:
    matrix = as_kernel(start, "The start", device)
    count("The number of vertices", matrix.shape[-1], 2)
    if bool(((matrix != 0) & (matrix != 1)).any() | matrix.diagonal(0, -2, -1).any()):
        raise ValueError(
            "The start must be a simple graph: entries 0 or 1, and no loops. See sample_graph."
        )
    return replicated(matrix, n_replicas)


def _chain(
    advance: Any,
    graphs: Tensor,
    dims: tuple[str, ...],
    n_steps: int,
    save: Save,
    step_size: float,
    seed: int,
) -> xr.Dataset:
    steps, n = saved_steps(n_steps, save, graphs.numel(), usual=11), graphs.shape[-1]
    states = drive(advance, lambda: graphs.to("cpu", torch.uint8).numpy(), steps)
    variables = {
        "weights": (dims, states),
        "edge_density": (dims[:-2], states.sum((-2, -1)) / (n * (n - 1))),
    }
    return trajectory(variables, steps, step_size, seed=seed)


def edge_dropping(
    start: Any,
    *,
    step_size: float,
    n_steps: int,
    n_replicas: int | None = None,
    save: Save = None,
    device: Device = None,
    rng: Rng = None,
) -> xr.Dataset:
    """At each step, drop every edge with probability τ Δ / n, where Δ counts its triangles.

    The limit is dW/dt = -W · (W ∘ W). From G(n, p) the density follows p / √(1 + 2p²t).
    ``start`` is a networkx graph or an adjacency matrix. Gives ``weights`` and ``edge_density``.
    """
    if positive("step_size", step_size) > 1:
        raise ValueError(
            f"step_size scales a probability, so it must be at most 1; got {step_size}."
        )
    graphs, dims = _graphs(start, n_replicas, device)
    graphs = graphs.float()
    seed = as_seed(rng)
    generator = torch.Generator(graphs.device).manual_seed(seed)

    def advance(k: int) -> None:
        for _ in range(k):
            draws = mirrored(torch.empty_like(graphs).uniform_(generator=generator))
            graphs.mul_(draws >= self_product(graphs).mul_(step_size / graphs.shape[-1]))

    return _chain(advance, graphs, dims, n_steps, save, step_size, seed)


@compiled()
def _flip_locally(
    graphs: np.ndarray, pairs: np.ndarray, slack: np.ndarray, weights: np.ndarray
) -> None:  # pragma: no cover
    n = graphs.shape[-1]
    for r, a in enumerate(graphs):
        for step in range(len(pairs)):
            i, j = pairs[step, r]
            common, degrees, sign = 0, 0, 1 - 2 * int(a[i, j])
            for k in range(n):
                common += a[i, k] & a[j, k]
                degrees += a[i, k] + a[j, k]
            gain = (
                2 * weights[0] + (weights[1] * 2 * (degrees + sign) + weights[2] * 6 * common) / n
            )
            if sign * gain < slack[step, r]:
                a[i, j] = a[j, i] = 1 - a[i, j]


def _flip(objective: Objective, graphs: Tensor, pairs: np.ndarray, slack: np.ndarray) -> None:
    n = graphs.shape[-1]
    replica = torch.arange(len(graphs), device=graphs.device)
    energy = objective.values(graphs)
    on_device = (sent(torch.from_numpy(x), graphs.device) for x in (pairs, slack))
    for pair, allowed in zip(*on_device, strict=True):
        i, j = pair.T
        old = graphs[replica, i, j]
        graphs[replica, i, j] = graphs[replica, j, i] = 1 - old
        proposed = objective.values(graphs)
        accepted = n**2 * (proposed - energy) < allowed
        graphs[replica, i, j] = graphs[replica, j, i] = torch.where(accepted, 1 - old, old)
        energy = torch.where(accepted, proposed, energy)


def _local_weights(objective: Objective) -> np.ndarray | None:
    """Those of edges, two-stars and triangles, if the objective has no other term."""
    weights = np.zeros(3)
    for weight, term in objective.terms:
        if not isinstance(term, Density) or (len(term.edges), term.n_vertices) not in _LOCAL:
            return None
        weights[_LOCAL[len(term.edges), term.n_vertices]] += weight
    return weights


def metropolis(
    objective: Any,
    start: Any,
    *,
    n_steps: int,
    beta: float = 1.0,
    n_replicas: int | None = None,
    save: Save = None,
    device: Device = None,
    rng: Rng = None,
) -> xr.Dataset:
    """Sample simple graphs with weight exp(-β n² R(G)), by proposing to flip one pair a step.

    With :func:`ergm` as R this is the exponential random graph. For edges, two-stars and triangles a
    step costs O(n), and runs on the host. Otherwise it is one evaluation of R in float64, on the
    device if that has float64. One proposal in n is idle, which keeps the chain aperiodic. The rest
    is as in :func:`edge_dropping`.
    """
    tempered = as_objective(objective) * positive("beta", beta, or_zero=True)
    energy, _ = tempered.split_entropy()  # the entropy is 0 on graphs
    weights = _local_weights(energy)
    # A flip changes R by about 1 / n² of its size.
    graphs, dims = _graphs(start, n_replicas, float64_device(device_for(start, device)))
    graphs = graphs.double() if weights is None else graphs.to("cpu", torch.uint8)
    n = graphs.shape[-1]
    stack = graphs.view(-1, n, n)
    seed = as_seed(rng)
    proposals, tests = np.random.default_rng(seed).spawn(2)
    block = max(1, 2**18 // len(stack))

    @torch.no_grad()
    def advance(k: int) -> None:
        for done in range(0, k, block):
            shape = min(block, k - done), len(stack)
            pairs, slack = (
                proposals.integers(n, size=(*shape, 2)),
                tests.standard_exponential(shape),
            )
            slack[pairs[..., 0] == pairs[..., 1]] = -np.inf
            if weights is None:
                _flip(energy, stack, pairs, slack)
            else:
                _flip_locally(stack.numpy(), pairs, slack, weights)

    return _chain(advance, graphs, dims, n_steps, save, 1.0, seed)
