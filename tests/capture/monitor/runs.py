"""Small training runs, and what a monitor should see of them."""

import copy

import numpy as np
import torch
from torch import nn

import sgnstats as sgn
from tests.device import DEVICE
from tests.oracle import gradients

CE = nn.CrossEntropyLoss()


def on_device(batch):
    return [part.to(DEVICE) for part in batch]


def watched(model, batch, loss=None, *, n_steps=2, **options):
    """Steps at a rate of zero on one batch. The last is returned: only the first is checked."""
    model = model.to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loss = loss or (lambda model, *batch: CE(model(*batch[:-1]), batch[-1]))
    options = {"every": 1, "group_by": "parameter", **options}
    with sgn.NoiseMonitor(model, optimizer, **options) as monitor:
        for _ in range(n_steps):
            optimizer.zero_grad()
            loss(model, *on_device(batch)).backward()
            optimizer.step()
    return monitor.to_dataset().isel(step=-1)


def own_gradients(model, batch, loss_fn=CE, forward=None):
    """Each example's flat gradient in float64, from a backward pass of its own."""
    alone = np.arange(len(batch[0]))[:, None]
    return gradients(model, loss_fn, tuple(batch), alone, forward)


def by_parameter(model, rows):
    ends = np.cumsum([p.numel() for p in model.parameters() if p.requires_grad])
    return np.split(rows, ends[:-1], axis=1)


def assert_step(noise, model, rows, rtol=1e-4, *, is_summed=False):
    """``rows`` are the examples' flat gradients. The parts come from their explicit formulas."""
    n = len(rows)
    norms = np.linalg.norm(rows, axis=1)
    np.testing.assert_allclose(noise["example_norm"], norms, rtol=rtol)
    if noise.sizes["layer"] == len(layers := by_parameter(model, rows)):
        exact = np.stack([np.linalg.norm(layer, axis=1) for layer in layers], axis=1)
        floor = rtol / 20 * norms.max()  # for a gradient that is zero by symmetry
        np.testing.assert_allclose(noise["example_layer_norm"], exact, rtol=rtol, atol=floor)
    batch_norm = np.linalg.norm(rows.sum(0) if is_summed else rows.mean(0))
    np.testing.assert_allclose(noise["batch_gradient_norm"], batch_norm, rtol=rtol)
    products = rows @ rows.T
    trace = rows.var(0, ddof=1).sum()
    square = (products.sum() - products.trace()) / (n * (n - 1))
    np.testing.assert_allclose(noise["trace"], trace, rtol=4 * rtol)
    np.testing.assert_allclose(noise["squared_gradient_norm"], square, atol=rtol * norms.max() ** 2)


def assert_same_training(model, train, **options):
    """``train(model, watch)`` ends in the same state whether or not ``watch`` makes a monitor."""
    monitors = []

    def watch(model, optimizer):
        monitors.append(sgn.NoiseMonitor(model, optimizer, **{"every": 2, **options}))

    states = []
    for function in (lambda *_: None, watch):
        trained = copy.deepcopy(model).to(DEVICE)
        torch.manual_seed(1)
        train(trained, function)
        states.append([trained.state_dict(), torch.get_rng_state()])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert any(
        not torch.equal(v.cpu(), model.state_dict()[k].cpu()) for k, v in states[0][0].items()
    )
    monitors[0].close()
    return monitors[0].to_dataset()
