"""Step graphons as symmetric matrices, and graphs drawn from a graphon."""

from collections.abc import Callable
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from sgnstats._checks import Rng, count
from sgnstats.tensors.devices import resolve_device, sent, widened

MAX_VERTICES = 20_000
Device = str | torch.device | None  # None for that of the matrix


def require_size(n: int, name: str) -> None:
    if n > MAX_VERTICES:
        raise ValueError(f"{name} has {n:,} vertices, past the limit of {MAX_VERTICES:,}.")


def as_kernel(value: Any, name: str = "W", device: Device = None) -> Tensor:
    """A finite symmetric matrix, or a stack of them.

    float32 stays. All else becomes float64, or float32 on a device that has no float64.
    """
    if isinstance(value, nx.Graph):
        value = nx.to_numpy_array(value)
    if not isinstance(value, Tensor):
        dtype = np.dtype(np.float32 if getattr(value, "dtype", None) == np.float32 else float)
        value = torch.from_numpy(np.require(value, dtype, ["C", "W"]))
    if value.ndim < 2 or not value.shape[-1] == value.shape[-2] > 0:
        raise ValueError(
            f"{name} must be a square matrix or a stack of them, got shape {tuple(value.shape)}."
        )
    require_size(value.shape[-1], name)
    value = value if value.dtype == torch.float32 else widened(value)
    low, high = (float(end) for end in value.detach().aminmax())
    if not np.isfinite([low, high]).all():
        raise ValueError(f"{name} holds NaN or infinity.")
    if not torch.equal(value, value.mT):
        if float((value - value.mT).detach().abs().max()) > 1e-5 * max(-low, high):
            raise ValueError(f"{name} is not symmetric. Use (W + W.T) / 2.")
        value = (value + value.mT) / 2
    return sent(value, device_for(value, device))


def device_for(value: Any, device: Device) -> torch.device:
    if device is not None:
        return resolve_device(str(device))
    return value.device if isinstance(value, Tensor) else torch.device("cpu")


def replicated(matrix: Tensor, n_replicas: int | None) -> tuple[Tensor, tuple[str, ...]]:
    """A copy to work on, stacked if there are replicas, and the names of its dimensions."""
    if matrix.ndim > 3 or (matrix.ndim == 3 and n_replicas not in (None, len(matrix))):
        raise ValueError(
            f"The start must be one matrix, or one per replica; got shape {tuple(matrix.shape)}."
        )
    if n_replicas is not None:
        matrix = matrix.expand(count("n_replicas", n_replicas), -1, -1)
    dims = ("time", "replica", "row", "column") if matrix.ndim == 3 else ("time", "row", "column")
    return matrix.detach().clone(memory_format=torch.contiguous_format), dims


def mirrored(matrix: Tensor) -> Tensor:
    """The upper triangle and its reflection. ``matrix`` is overwritten."""
    return matrix.triu_().add_(matrix.triu(1).mT)


def discretise(graphon: Callable[[np.ndarray, np.ndarray], Any], n: int) -> np.ndarray:
    """A function of two arrays of labels in [0, 1], at the midpoints of n equal cells."""
    labels = (np.arange(count("n", n)) + 0.5) / n
    return _at(graphon, labels)


def _at(graphon: Any, labels: np.ndarray) -> np.ndarray:
    require_size(len(labels), "The graphon")
    if callable(graphon):
        return as_kernel(
            np.broadcast_to(graphon(labels[:, None], labels), (len(labels),) * 2), "The graphon"
        ).numpy()
    matrix = as_kernel(graphon).detach().cpu().numpy()
    cells = (labels * len(matrix)).astype(int)
    return matrix[np.ix_(cells, cells)]


def sample_graph(graphon: Any, n: int, *, rng: Rng = None) -> nx.Graph:
    """A simple graph on n vertices with uniform ``label`` u, joined with probability W(u, v).

    ``graphon`` is a matrix or a function of two arrays of labels.
    """
    generator = np.random.default_rng(rng)
    labels = generator.random(count("n", n))
    chances = _at(graphon, labels)
    if chances.ndim != 2 or chances.min() < 0 or chances.max() > 1:
        raise ValueError(
            "To draw a graph, the graphon must be one matrix or function with values from 0 to 1."
        )
    graph: nx.Graph = nx.Graph()
    graph.add_nodes_from((i, {"label": u}) for i, u in enumerate(labels.tolist()))
    graph.add_edges_from(np.argwhere(np.triu(generator.random((n, n)) < chances, 1)).tolist())
    return graph
