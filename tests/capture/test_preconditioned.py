"""With precondition=, every result is that of the gradients times the optimizer's scaling."""

import copy

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

from sgnstats.capture import request
from sgnstats.capture.check import Check
from sgnstats.capture.paths import gram_kernels
from sgnstats.capture.paths.factored import Factored
from sgnstats.capture.per_example import factors
from sgnstats.capture.preconditioner import Preconditioner
from sgnstats.tensors.directions import unit_vectors
from tests.capture import zoo
from tests.capture.calls import CE, PATHS, capture
from tests.capture.examples.oracle import assert_examples, seeded_order, terms_in_order
from tests.capture.paths.test_local import LOCAL, on_host, sparse_graph
from tests.capture.per_example.test_graphs import graph, on_edges
from tests.device import DEVICE
from tests.oracle import by_parameter, check, gradients, scaling


def stepped(model, optimizer=None):
    """Two steps of size zero, with gradients whose entries differ by orders of magnitude."""
    model.to(DEVICE)
    optimizer = optimizer or Adam(model.parameters(), lr=0)
    for _ in range(2):
        for parameter in model.parameters():
            parameter.grad = 0.01 * torch.randn_like(parameter).exp()
        optimizer.step()
    model.zero_grad()
    return optimizer


def trained(model, data):
    optimizer = Adam(model.to(DEVICE).parameters(), lr=1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        CE(model(data[0].to(DEVICE)), data[1].to(DEVICE)).backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Adam, {"betas": (0.0, 0.9), "eps": 0.1}),
        (AdamW, {"betas": (0.0, 0.5), "amsgrad": True, "weight_decay": 0}),
        (RMSprop, {"eps": 0.1}),
        (RMSprop, {"centered": True, "alpha": 0.7}),
    ],
)
def test_the_factors_are_those_of_torchs_own_step(kind, options, dtype):
    parameter = nn.Parameter(torch.zeros(9, dtype=dtype))
    optimizer = kind([parameter], lr=1, **options)
    for _ in range(4):
        before = parameter.detach().clone()
        parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    step, gradient = (t.view(torch.float64) for t in (before - parameter.detach(), parameter.grad))
    torch.testing.assert_close(
        Preconditioner.of(optimizer).factors(parameter).flatten(), step / gradient
    )


def assert_own_gradients(noise, model, data, optimizer):
    order = seeded_order(zoo.N)
    rows = gradients(model, CE, data, np.stack([order, order], 1)) * scaling(model, optimizer)
    assert_examples(noise, model, rows, order)
    spectrum = np.linalg.svd(rows - rows.mean(0), compute_uv=False) ** 2 / zoo.N
    np.testing.assert_allclose(noise["spectrum"][:10], spectrum[:10], rtol=1e-4)
    assert float(noise["trace"]) == pytest.approx(spectrum.sum(), rel=1e-4)
    mean_square = np.sum(rows.mean(0) ** 2)
    assert float(noise["noise_scale"]) == pytest.approx(spectrum.sum() / mean_square, rel=1e-4)


@pytest.fixture
def in_small_tiles(monkeypatch):
    monkeypatch.setattr(factors, "TILES", 0)
    monkeypatch.setattr(factors, "_NARROWEST_TILE", 20)
    monkeypatch.setattr(gram_kernels, "_CHEAP", 0)


def tied_head():
    model = zoo.Net(
        lambda m, x: m.head(m.embed(x).tanh()).mean(1),
        embed=nn.Embedding(40, 16),
        head=nn.Linear(16, 40),
    )
    model.head.weight = model.embed.weight
    return model


MODELS = {
    **{name: zoo.WITH_SITES[name] for name in ("wide", "x @ W", "conv", "embedding")},
    "prelu": zoo.WITHOUT_SITES["prelu"],
    "tied head": (tied_head, zoo.tokens),
}


@pytest.mark.usefixtures("in_small_tiles")
@pytest.mark.parametrize("method", PATHS)
@pytest.mark.parametrize("name", MODELS)
def test_every_path(name, method):
    model, data = (build() for build in MODELS[name])
    optimizer = stepped(model)
    noise = check(model, CE, data, method=method, precondition=optimizer)
    assert (noise.attrs["preconditioner"], noise.attrs["dtype"]) == ("Adam", "float32")
    assert_own_gradients(noise, model, data, optimizer)


@pytest.mark.parametrize("method", PATHS)
def test_projections_and_most_of_the_data_in_a_sum(method):
    model, data = zoo.mlp(), zoo.table()
    optimizer = stepped(model)
    loss_fn = nn.CrossEntropyLoss(reduction="sum")
    options = {"method": method, "batch_size": 25, "n_projections": 5, "examples": 0}
    noise = check(
        model, loss_fn, data, summed=True, precondition=optimizer, coordinates=75, **options
    )
    directions = unit_vectors(5, 75, noise.attrs["seed"], torch.empty(0)).numpy()
    exact = noise["coordinate"].values @ directions.T
    np.testing.assert_allclose(noise["projection"], exact, atol=1e-5 * float(noise["norm"].max()))


@pytest.mark.parametrize("method", ["gram", "factored"])
def test_a_ratio(method):
    model = zoo.mlp()
    loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0, 0.5], device=DEVICE))
    check(model, loss_fn, zoo.table(), "draws", method=method, precondition=stepped(model))


@pytest.mark.usefixtures("in_small_tiles")
@pytest.mark.parametrize("method", ["gram", "factored", "tabled"])
def test_one_graph(method, monkeypatch):
    monkeypatch.setattr(Factored, "_is_tabled", lambda self, shape: method == "tabled")
    model, data = gnn.GCN(5, 6, 2, 3), graph()
    optimizer = stepped(model)
    named = method.replace("tabled", "factored")
    noise = check(model, CE, data, call=on_edges, method=named, precondition=optimizer)
    rows = gradients(model, CE, data, noise["example"].values[:, None].copy(), on_edges)
    exact = by_parameter(model, rows * scaling(model, optimizer))
    np.testing.assert_allclose(noise["example_layer_norm"], exact, rtol=1e-4)


@on_host
def test_dropout_on_receptive_fields_and_its_share_of_the_variance():
    model, data = gnn.GCN(12, 4, 2, 3, dropout=0.5), sparse_graph()
    optimizer = stepped(model)
    options = {"n_draws": 20, "coordinates": 99, "examples": 0, "separate": True}
    plain, noise = (capture(model, data, precondition=o, **options) for o in (None, optimizer))
    assert LOCAL in noise.attrs["method_reason"]
    exact = plain["coordinate"].values * scaling(model, optimizer)
    np.testing.assert_allclose(noise["norm"], np.linalg.norm(exact, axis=1), rtol=1e-4)
    for state in optimizer.state.values():
        state["exp_avg_sq"].fill_(1e-3)
    uniform = capture(model, data, precondition=optimizer, **options)
    ratio = float(uniform["mask_variance"] / plain["mask_variance"])
    assert ratio == pytest.approx(scaling(model, optimizer)[0] ** 2, rel=1e-4)


@pytest.mark.parametrize("is_lean", [False, True])
def test_one_pass(is_lean, monkeypatch):
    model = zoo.mlp(nn.Linear(300, 300), nn.Tanh(), nn.BatchNorm1d(300), width=300)
    data = zoo.table()
    options = {"precondition": stepped(model), "n_draws": 20, "coordinates": 40}
    exact = check(model, CE, data, "draws", method="loop", **options)
    if is_lean:
        monkeypatch.setattr(request, "_NEVER_LEAN", 0)
    once = capture(model, data, memory_budget=5e6, **options)
    assert ("too large" in once.attrs["method_reason"]) == is_lean
    np.testing.assert_allclose(once["norm"], exact["norm"], rtol=once.attrs["one_pass_error"])
    largest = float(exact["norm"].max())
    np.testing.assert_allclose(once["coordinate"], exact["coordinate"], atol=1e-6 * largest)
    for name in ("batch_gradient_norm", "example_norm"):
        np.testing.assert_allclose(once[name], exact[name], rtol=1e-4)


def test_the_scaling_counts_in_the_budget():
    model, data = zoo.mlp(nn.Linear(300, 300), width=300), zoo.table()
    options = {"n_draws": 2, "examples": 0, "memory_budget": 1.7e6}
    capture(model, data, **options)
    with pytest.raises(MemoryError):
        capture(model, data, precondition=stepped(model), **options)


def test_rounding_in_a_gradient_of_zero_is_not_taken_for_noise():
    """The bias before BatchNorm has factors near 1e8."""
    model, data = zoo.mlp(nn.BatchNorm1d(8), nn.Tanh()), zoo.table()
    optimizer = trained(model, data)
    noise = capture(model, data, precondition=optimizer, n_draws=9, group_by="parameter")
    assert noise.attrs["dtype"] == "float64"
    factors = scaling(model, optimizer)
    drawn = gradients(model, CE, data, noise["batch"].values) * factors
    np.testing.assert_allclose(
        noise["norm"], np.linalg.norm(drawn - drawn.mean(0), axis=1), rtol=1e-6
    )
    assert_examples(noise, model, terms_in_order(model, CE, data, 6) * factors, seeded_order(zoo.N))


@pytest.mark.parametrize("method", ["gram", "factored"])
def test_attention_keeps_its_fast_path(method):
    """The bias of the keys has a gradient of zero."""
    model, data = zoo.encoder(True), zoo.sequences()
    check(model, CE, data, method=method, precondition=trained(model, data))


def test_huge_factors_hide_no_error_in_another_layer(monkeypatch):
    model, data = zoo.language_model(), zoo.tokens()
    optimizer = trained(model, (data[0] % 5, data[1]))  # the other tokens have v = 0
    noise = check(model, CE, data, method="gram", precondition=optimizer)
    assert noise["layer_norm"][:, -1].max() < 1e-5 * noise["norm"].min()
    draws = Check.draws

    def spoilt(self, measurement, path):
        measurement.draws[0].squares[:, -1] *= 1.1
        draws(self, measurement, path)

    monkeypatch.setattr(Check, "draws", spoilt)
    with pytest.raises(ValueError, match="differs from a plain backward pass"):
        capture(model, data, method="gram", precondition=optimizer)


def test_groups_a_choice_of_parameters_and_an_untouched_optimizer():
    model, data = zoo.mlp(), zoo.table()
    groups = [{"params": model[2].parameters(), "eps": 0.1}, {"params": [model[0].weight]}]
    optimizer = stepped(model, AdamW(groups, lr=0, betas=(0.9, 0.5)))
    before = copy.deepcopy(optimizer.state_dict())
    options = {"precondition": optimizer, "n_draws": 12, "dtype": torch.float64}
    noise = check(model, CE, data, **options)
    assert not noise["layer_norm"].sel(layer="0.bias").any()
    last = capture(model, data, parameters="2", group_by="parameter", **options)
    np.testing.assert_allclose(last["layer_norm"], noise["layer_norm"][:, 2:], rtol=1e-9)
    after = optimizer.state_dict()
    assert after["param_groups"] == before["param_groups"]
    torch.testing.assert_close(after["state"], before["state"], rtol=0, atol=0)


def test_an_optimizer_that_gives_no_scaling():
    model, data = zoo.mlp(), zoo.table()
    diverged = stepped(model)
    diverged.state[model[0].bias]["exp_avg_sq"][0] = torch.nan
    for optimizer, error, message in (
        (Adam(model.parameters()), ValueError, "not yet taken a step"),
        (stepped(copy.deepcopy(model)), ValueError, "none of the measured parameters"),
        (diverged, ValueError, "not finite"),
        (SGD(model.parameters()), TypeError, "Adam, AdamW or RMSprop"),
    ):
        with pytest.raises(error, match=message):
            capture(model, data, precondition=optimizer)
