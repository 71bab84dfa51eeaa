"""The plain float64 autograd loop that every capture is compared with."""

import copy
import os

import numpy as np
import torch
from torch.utils import _pytree as pytree

import sgnstats as sgn

DEVICE = torch.device(os.environ.get("SGNSTATS_TEST_DEVICE", "cpu"))
IS_DEVICE = DEVICE.type != "cpu"


def wide(value):
    if isinstance(value, torch.Tensor):
        return value.double() if value.is_floating_point() else value
    return value


def batch_loss(model, loss_fn, data, index, forward=None):
    """The loss of one batch, written as a user would."""
    if isinstance(data, tuple | dict):
        batch = pytree.tree_map(lambda t: wide(t[index]), data)
        output, target = forward(model, batch) if forward else (model(*batch[:-1]), batch[-1])
    elif hasattr(data, "train_mask"):
        graph = copy.copy(data).apply(wide)
        output, target = forward(model, graph)[index], graph.y[index]
    else:
        from torch_geometric.data import Batch

        graph = Batch.from_data_list([data[int(i)] for i in index]).apply(wide)
        output, target = forward(model, graph), graph.y
    return loss_fn(output, target)


def gradients(model, loss_fn, data, batches, forward=None):
    """Flat float64 gradients, one row per batch."""
    model, loss_fn = copy.deepcopy(model).cpu().double(), copy.deepcopy(loss_fn)
    if isinstance(loss_fn, torch.nn.Module):
        loss_fn = loss_fn.cpu().double()
    parameters = [p for p in model.parameters() if p.requires_grad]
    rows = []
    for index in batches:
        loss = batch_loss(model, loss_fn, data, torch.as_tensor(index).long(), forward)
        parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
        rows.append(torch.cat([g.to_dense().flatten() for g in parts]))
    return torch.stack(rows).detach().numpy()


def population(data):
    if hasattr(data, "train_mask"):
        return data.train_mask.nonzero().flatten().numpy()
    return np.arange(len(pytree.tree_leaves(data)[0] if isinstance(data, tuple | dict) else data))


def noise_vectors(model, loss_fn, data, batches, reference, forward=None, summed=False):
    drawn = gradients(model, loss_fn, data, batches, forward)
    if reference == "draws":
        return drawn - drawn.mean(0)
    everyone = population(data)
    full = gradients(model, loss_fn, data, [everyone], forward)
    return drawn - full * (len(batches[0]) / len(everyone) if summed else 1)


def check(model, loss_fn, data, reference="full", *, call=None, summed=False, **options):
    """Capture, and compare norms, per-parameter norms and coordinates with the oracle.

    ``call`` tells the oracle alone how to run a model on a graph.
    """
    options = {"batch_size": 6, "n_draws": 12, "rng": 0, "coordinates": 40, **options}
    noise = sgn.capture_noise(model.to(DEVICE), loss_fn, data, group_by="parameter", **options)
    assert noise.attrs["reference"] == reference, noise.attrs["reference_reason"]
    if options.get("method", "auto") != "auto":
        assert noise.attrs["method"] == options["method"]
    forward = call or options.get("forward")
    exact = noise_vectors(model, loss_fn, data, noise["batch"].values, reference, forward, summed)
    norm = np.linalg.norm(exact, axis=1)
    np.testing.assert_allclose(noise["norm"], norm, rtol=1e-4)
    sizes = [p.numel() for p in model.parameters() if p.requires_grad]
    parts = np.split(exact, np.cumsum(sizes)[:-1], axis=1)
    layers = np.stack([np.linalg.norm(part, axis=1) for part in parts], axis=1)
    # No relative error exists where a gradient is zero by symmetry (a bias before BatchNorm).
    # The floor is for a draw of a one-entry parameter that comes near zero by chance.
    live, floor = layers.max(0) > 1e-10 * norm.max(), 2e-6 * norm.max()
    np.testing.assert_allclose(noise["layer_norm"][:, live], layers[:, live], rtol=1e-4, atol=floor)
    assert (noise["layer_norm"][:, ~live] <= 1e-4 * norm.max()).all()
    np.testing.assert_allclose(
        noise["coordinate"], exact[:, noise["index"]], atol=1e-5 * norm.max()
    )
    return noise
