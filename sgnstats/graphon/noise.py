"""The gradient noise of graphon SGD, in the schema of a network's."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike

from sgnstats._checks import Rng, as_seed, count
from sgnstats.graphon.kernels import Device, as_kernel, device_for
from sgnstats.graphon.objectives import Objective
from sgnstats.graphon.objectives import objective as as_objective
from sgnstats.store.schema import noise_dataset
from sgnstats.tensors.devices import float64_device, sent
from sgnstats.tensors.directions import choose_coordinates, unit_vectors
from sgnstats.tensors.rows import pieces


def capture_noise(
    objective: Objective,
    weights: Any,
    *,
    batch_size: int = 16,
    n_draws: int = 1000,
    n_projections: int = 0,
    coordinates: int | ArrayLike | None = None,
    device: Device = None,
    rng: Rng = None,
) -> xr.Dataset:
    """The Euclidean gradient from ``batch_size`` vertex tuples, minus the exact one, at one matrix.

    It is computed in float64, and so on the host if the device has none. The other arguments and the
    result are those of :func:`sgnstats.capture_noise`, with the n² entries as the parameters.
    """
    objective = as_objective(objective)
    w = as_kernel(weights, "weights", float64_device(device_for(weights, device))).detach().double()
    seed = as_seed(rng)
    if w.ndim != 2:
        raise ValueError(
            f"weights must be one matrix, as in path['weights'][-1]; got shape {tuple(w.shape)}."
        )
    size = w.numel()
    generator = torch.Generator(w.device).manual_seed(seed)
    index = choose_coordinates(coordinates, size, seed)
    columns = sent(torch.from_numpy(index), w.device)
    axes = unit_vectors(count("n_projections", n_projections, 0), size, seed, w)
    sampled = Objective(pair for pair in objective.terms if pair[1].n_vertices)  # the rest is exact
    mean = sampled.derivatives(w[None])
    gradient = objective.derivatives(w[None]).flatten() / size
    norms = w.new_empty(count("n_draws", n_draws))
    batch_norms = torch.empty_like(norms)
    features = w.new_empty(n_draws, n_projections + len(index))
    for part in pieces(n_draws, 4 * size + 16 * count("batch_size", batch_size) * len(w), w):
        stack = w.expand(part.stop - part.start, -1, -1)
        noise = sampled.derivatives(stack, batch_size, generator).sub_(mean).flatten(1).div_(size)
        norms[part] = noise.norm(dim=1)
        features[part] = torch.cat([noise @ axes.T, noise[:, columns]], dim=1)
        batch_norms[part] = noise.add_(gradient).norm(dim=1)
    norm = norms.cpu().numpy()
    batch_norm = batch_norms.cpu().numpy()
    signed = features.cpu().numpy()
    mean_square = np.float64(gradient.square().sum().item())
    trace = batch_size * np.mean(norm**2)  # the tuples are independent, so E|U|² = tr Σ / b
    arrays = {
        "norm": norm,
        "layer_norm": norm[:, None],
        "batch_gradient_norm": batch_norm,
        "batch_layer_norm": batch_norm[:, None],
        "gradient_norm": np.sqrt(mean_square),
        "squared_gradient_norm": mean_square,
        "layer_squared_gradient_norm": np.array([mean_square]),
        "trace": trace,
        "noise_scale": np.float64(np.inf if mean_square == 0 else trace / mean_square),
        **({"projection": signed[:, :n_projections]} if n_projections else {}),
        **({"coordinate": signed[:, n_projections:]} if len(index) else {}),
    }
    attrs = {
        "method": "vectorised",
        "reference": "full",
        "reduction": "mean",
        "mode": "train",
        "sampling": "with replacement",
        "objective": repr(objective),
        "batch_size": batch_size,
        "n_parameters": size,
        "n_nonfinite_draws": int((~np.isfinite(norm)).sum()),
        "device": str(w.device),
        "dtype": "float64",
        "seed": seed,
        "torch_version": str(torch.__version__),
    }
    return noise_dataset(arrays, {"layer": ["weights"], "index": index}, attrs)
