"""The plain float64 autograd loop that every capture is compared with."""

import copy

import numpy as np
import torch
from torch.utils import _pytree as pytree

import sgnstats as sgn
from tests.device import DEVICE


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


def drawn_and_reference(model, loss_fn, data, batches, reference, forward=None, summed=False):
    drawn = gradients(model, loss_fn, data, batches, forward)
    if reference == "draws":
        return drawn, drawn.mean(0)
    everyone = population(data)
    (full,) = gradients(model, loss_fn, data, [everyone], forward)
    return drawn, full * (len(batches[0]) / len(everyone) if summed else 1)


def noise_vectors(*arguments, **options):
    drawn, reference = drawn_and_reference(*arguments, **options)
    return drawn - reference


def scaling(model, optimizer):
    """The flat factors of plain Adam or AdamW, from its state; 1 without an optimizer."""
    if optimizer is None:
        return 1
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}

    def factors(parameter):
        state = optimizer.state.get(parameter)
        if not state:
            return torch.zeros(parameter.numel())
        correction = 1 - groups[parameter]["betas"][1] ** state["step"].item()
        root = (state["exp_avg_sq"].cpu().double() / correction).sqrt()
        return 1 / (root.flatten() + groups[parameter]["eps"])

    return torch.cat([factors(p) for p in model.parameters() if p.requires_grad]).numpy()


def by_parameter(model, rows):
    """The norms of flat rows, as (row, parameter)."""
    sizes = [p.numel() for p in model.parameters() if p.requires_grad]
    parts = np.split(rows, np.cumsum(sizes)[:-1], axis=1)
    return np.stack([np.linalg.norm(part, axis=1) for part in parts], axis=1)


def assert_norms(reported, reported_by_layer, layers):
    norm = np.linalg.norm(layers, axis=1)
    np.testing.assert_allclose(reported, norm, rtol=1e-4)
    # No relative error exists where a gradient is zero by symmetry (a bias before BatchNorm).
    # The floor is for a draw of a one-entry parameter that comes near zero by chance.
    live = layers.max(0) > 1e-10 * norm.max()
    floor = 2e-6 * norm.max()
    np.testing.assert_allclose(reported_by_layer[:, live], layers[:, live], rtol=1e-4, atol=floor)
    assert (reported_by_layer[:, ~live] <= 1e-4 * norm.max()).all()


def check(model, loss_fn, data, reference="full", *, call=None, summed=False, **options):
    """Capture, and compare the norms of noise and gradient, and coordinates, with the oracle.

    ``call`` tells the oracle alone how to run a model on a graph.
    """
    options = {"batch_size": 6, "n_draws": 12, "rng": 0, "coordinates": 40, **options}
    noise = sgn.capture_noise(model.to(DEVICE), loss_fn, data, group_by="parameter", **options)
    assert noise.attrs["reference"] == reference, noise.attrs["reference_reason"]
    if options.get("method", "auto") != "auto":
        assert noise.attrs["method"] == options["method"]
    forward = call or options.get("forward")
    batches = noise["batch"].values
    drawn, mean = drawn_and_reference(model, loss_fn, data, batches, reference, forward, summed)
    factors = scaling(model, options.get("precondition"))
    exact = (drawn - mean) * factors
    assert_norms(noise["norm"], noise["layer_norm"], by_parameter(model, exact))
    batch_layers = by_parameter(model, drawn * factors)
    assert_norms(noise["batch_gradient_norm"], noise["batch_layer_norm"], batch_layers)
    largest = np.linalg.norm(exact, axis=1).max()
    np.testing.assert_allclose(noise["coordinate"], exact[:, noise["index"]], atol=1e-5 * largest)
    return noise
