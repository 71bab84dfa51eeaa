"""Four digits, also where float32 alone would lose them; and half precision."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.capture import zoo
from tests.capture.calls import CE, PATHS, capture
from tests.device import DEVICE
from tests.oracle import check, noise_vectors


@pytest.mark.parametrize("method", PATHS)
@pytest.mark.parametrize("offset", [30, 1000, 1e5])
def test_a_mean_far_above_the_noise(method, offset):
    x, model = 1 + torch.randn(200, 300) / offset, nn.Linear(300, 300)
    noise = check(model, nn.MSELoss(), (x, 5 + torch.randn(200, 300) / offset), method=method)
    assert noise["gradient_norm"] > offset * noise["norm"].mean()


@pytest.mark.parametrize("method", PATHS)
def test_gradients_too_small_or_too_confident_for_float32(method):
    model, (x, y) = zoo.mlp(), zoo.table()
    check(model, lambda o, t: 1e-22 * CE(o, t), (x, y), method=method)
    check(zoo.pair(lambda m, x: m.b(x) + 14 * x[:, :3]), CE, (torch.eye(5)[y], y), method=method)
    close = model.cpu()(x).detach() + 1e-5 * torch.randn(30, 3)
    check(model, nn.MSELoss(), (x, close), method=method)


def test_bfloat16_autocast_measures_the_real_gradients():
    model, (x, y) = zoo.mlp().to(DEVICE), (t.to(DEVICE) for t in zoo.table())
    with torch.autocast(DEVICE.type, torch.bfloat16):
        noise = capture(model, (x, y), n_draws=20, reference="draws", method="loop")
        losses = [CE(model(x[i]), y[i]) for i in noise["batch"].values]
        shared = capture(model, (x, y), n_draws=20, reference="draws", method="gram")
    assert "bfloat16" in shared.attrs["method_reason"]
    np.testing.assert_allclose(shared["norm"], noise["norm"], rtol=1e-2)
    with torch.autocast(DEVICE.type, torch.float16), pytest.raises(ValueError, match="half-prec"):
        capture(model, (x, y), method="gram")
    rows = [
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for loss in losses
    ]
    real = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows]).cpu().double()
    np.testing.assert_allclose(noise["norm"], (real - real.mean(0)).norm(dim=1), rtol=1e-4)
    assert noise.attrs["autocast"] == "bfloat16"


def test_overflows_under_a_loss_scale_are_counted_and_kept():
    model, (x, y) = nn.Linear(5, 3), zoo.table()
    x[0] *= 1000
    y[0] = model(x[0]).argmin()
    batches = np.arange(30).reshape(5, 6)
    with torch.autocast(DEVICE.type, torch.float16):
        noise = capture(model, (x, y), batches=batches, loss_scale=4096.0)
    assert (noise.attrs["n_nonfinite_draws"], float(noise["norm"][0])) == (1, np.inf)
    exact = noise_vectors(model, CE, (x, y), batches[1:], "draws")
    np.testing.assert_allclose(
        noise["norm"][1:], np.linalg.norm(exact, axis=1), rtol=5e-3
    )  # float16


def test_a_few_draws_that_nearly_equal_the_mean():
    """Two clusters of examples: a batch with one of each has almost no noise."""
    x = torch.randn(2, 700).repeat(150, 1) + 3e-3 * torch.randn(300, 700)
    batches = np.array([[0, 1], [7, 4]] + [[2 * i, 2 * i + 2] for i in range(30)])
    noise = check(
        nn.Linear(700, 3),
        CE,
        (x, torch.arange(300) % 2),
        batch_size=2,
        batches=batches,
        method="gram",
    )
    assert noise["norm"][:2].max() < 0.02 * noise["norm"][2:].min()


def test_float64_takes_along_the_float32_tensors_of_a_loss():
    weights = torch.tensor([1.0, 2, 5], device=DEVICE)

    def loss(output, target):
        return nn.functional.cross_entropy(output, target, weight=weights)

    model, data = zoo.mlp(), zoo.table()
    wide = capture(model, data, loss, dtype=torch.float64, n_draws=9)
    np.testing.assert_allclose(
        wide["norm"], capture(model, data, loss, n_draws=9)["norm"], rtol=1e-5
    )


def test_float64_copies_keep_to_the_budget():
    model = nn.Sequential(nn.Linear(500, 500).requires_grad_(False), nn.Linear(500, 1))
    x = torch.randn(30, 500)
    data = x, model(x).detach() + 1e-4 * torch.randn(30, 1)
    with pytest.warns(RuntimeWarning, match="above memory_budget"):
        noise = capture(model, data, nn.MSELoss(), n_draws=5, memory_budget=1e6)
    assert noise.attrs["dtype"] == "float32"
