"""Four digits on a device, with and without float64."""

import numpy as np
import pytest
import torch
from torch import nn

from sgnstats.capture.paths import gram_kernels
from sgnstats.tensors import rows
from sgnstats.tensors.devices import has_float64
from tests.capture import zoo
from tests.capture.calls import CE, PATHS, capture
from tests.capture.examples.oracle import assert_examples, measured, seeded_order
from tests.device import DEVICE
from tests.oracle import check, gradients

pytestmark = pytest.mark.usefixtures("rules")


def offset_regression(offset):
    width = 60
    x = 1 + torch.randn(200, width) / offset
    return nn.Linear(width, width), (x, 5 + torch.randn(200, width) / offset)


@pytest.mark.parametrize("method", PATHS)
@pytest.mark.parametrize(("offset", "dtype"), [(8, "float32"), (1e4, "float64")])
def test_a_mean_far_above_the_noise(method, offset, dtype, monkeypatch):
    """At the smaller offset only some products need float64, and at the larger the model does."""
    monkeypatch.setattr(gram_kernels, "_CHEAP", 0)
    model, data = offset_regression(offset)
    parameters = list(model.parameters())
    noise = check(model, nn.MSELoss(), data, method=method)
    assert noise["gradient_norm"] > 2 * offset * noise["norm"].mean()
    assert noise.attrs["dtype"] == dtype
    assert (noise.attrs["device"] == "cpu") == (dtype == "float64" and not has_float64(DEVICE))
    assert list(model.parameters()) == parameters
    assert all(parameter.device.type == DEVICE.type for parameter in parameters)
    each = gradients(model, nn.MSELoss(), data, np.arange(200)[:, None])
    np.testing.assert_allclose(noise["trace"], each.var(0).sum(), rtol=1e-4)


@pytest.mark.parametrize("method", ["gram", "loop"])
@pytest.mark.parametrize("factor", [1e-26, 1e-11, 1e11])
def test_gradients_whose_squares_or_fourth_powers_leave_float32(method, factor):
    model, data = zoo.mlp(), zoo.table()

    def loss(output, target):
        return factor * CE(output, target)

    check(model, loss, data, method=method)
    order = seeded_order(30)
    each = gradients(model, loss, data, order[:, None])
    noise = measured(model, data, loss, method=method)
    assert_examples(noise, model, each, order)
    spectrum = np.linalg.svd(each - each.mean(0), compute_uv=False) ** 2
    rank = spectrum.sum() ** 2 / (spectrum @ spectrum)
    np.testing.assert_allclose(noise["effective_rank"], rank, rtol=1e-4)


@pytest.mark.parametrize("margin", [14, 22], ids=["a loss of 1e-6", "a loss that rounds to 0"])
@pytest.mark.parametrize("loss", [CE, nn.functional.cross_entropy], ids=["stock", "function"])
def test_a_confident_classifier(margin, loss):
    y = zoo.labels()
    check(zoo.pair(lambda m, x: m.b(x) + margin * x[:, :3]), loss, (torch.eye(5)[y], y))


def test_a_confident_classifier_that_is_random():
    """Its fit is not probed, so the loss itself must keep the digits."""
    y = zoo.labels()
    model = zoo.pair(lambda m, x: m.b(x) + 22 * x[:, :3] + 0 * torch.rand_like(x[:, :3]))
    check(model, CE, (torch.eye(5)[y], y), "draws")


@pytest.mark.parametrize("method", ["gram", "factored", "loop"])
def test_confident_examples_among_others_keep_their_digits(method):
    """Their losses go down to 1e-7, where softmax - 1 has no correct digit in float32."""
    y = zoo.labels()
    data = torch.eye(5)[y] * torch.linspace(0, 16, 30)[:, None], y
    model = zoo.pair(lambda m, x: m.b(m.a(x).tanh()) + x[:, :3])
    order = seeded_order(30)
    each = gradients(model, CE, data, order[:, None])
    noise = measured(model, data, method=method)
    assert noise.attrs["dtype"] == "float32"
    assert noise["example_norm"].min() < 1e-5
    assert_examples(noise, model, each, order)


def test_float64_takes_along_what_the_users_code_keeps_or_makes_on_the_device():
    weights = torch.tensor([1.0, 2, 5], device=DEVICE)
    steps = torch.zeros((), device=DEVICE)

    def run(m, x):
        steps.add_(1)
        out = torch.zeros(len(x), 5, device=str(DEVICE))
        out[:] = m.a(x.to(DEVICE))
        return m.b(out)

    def loss(output, target):
        return nn.functional.cross_entropy(output, target, weight=weights)

    model = zoo.pair(run)
    data = tuple(part.to(DEVICE) for part in zoo.table())
    double = capture(model, data, loss, dtype=torch.float64, n_draws=9)
    assert double.attrs["dtype"] == "float64"
    np.testing.assert_allclose(double["norm"], capture(model, data, loss, n_draws=9)["norm"], 1e-5)
    assert float(steps) == 0


def test_a_model_with_dropout_may_go_to_float64():
    """Its masks then need not be those of float32."""
    noise = capture(zoo.mlp(nn.Dropout()), zoo.table(), lambda o, t: 1e-22 * CE(o, t), n_draws=9)
    assert noise.attrs["dtype"] == "float64"


def test_float64_data_for_a_float32_model():
    model, (x, y) = zoo.mlp(), zoo.table()
    arrays, tensors = ((x.double().numpy(), y.numpy()), (x, y))
    from_arrays, from_tensors = (capture(model, data, n_draws=9) for data in (arrays, tensors))
    np.testing.assert_allclose(from_arrays["norm"], from_tensors["norm"], rtol=1e-5)


def test_a_long_parameter_keeps_its_digits():
    values = torch.randn(2, 3_000_010) * torch.randn(3_000_010)
    widths = [3, 3_000_000, 7]
    exact = torch.stack([part.double().square().sum(1) for part in values.split(widths, 1)], 1)
    squares = rows.squared_norms_of_parts(values.to(DEVICE), widths)
    np.testing.assert_allclose(squares.cpu(), exact, rtol=2e-5)
