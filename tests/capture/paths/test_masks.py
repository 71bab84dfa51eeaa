"""Dropout and BatchNorm under vmap."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from scipy import stats
from torch import nn

from sgnstats.capture.paths import masks
from sgnstats.capture.paths.vectorised import Vectorised
from tests.capture import zoo
from tests.capture.calls import CE, capture
from tests.device import DEVICE, IS_DEVICE
from tests.oracle import check


def attention():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.3, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(24, 3))


RANDOM = {
    "mlp": (lambda: zoo.mlp(nn.Tanh(), nn.Dropout(0.3)), zoo.table),
    "in place, batch norm": (
        lambda: zoo.mlp(nn.BatchNorm1d(8), nn.Dropout(0.3, inplace=True)),
        zoo.table,
    ),
    "channels": (lambda: zoo.convnet(nn.Dropout2d(0.3), nn.Tanh()), zoo.images),
    "attention": (attention, zoo.sequences),
    "graph": (lambda: gnn.GCN(5, 6, 2, 3, dropout=0.5), zoo.nodes),
}


@pytest.mark.parametrize("name", RANDOM)
def test_the_noise_has_the_law_that_torchs_own_masks_give(name):
    model, data = (make() for make in RANDOM[name])
    batches = np.tile(np.arange(6), (150, 1))  # so that all noise is that of the masks
    options = {"batches": batches, "examples": 0}
    together, looped = (
        capture(model, data, method=method, **options)["batch_gradient_norm"].values
        for method in ("vectorised", "loop")
    )
    assert len(np.unique(together)) > 140
    assert stats.ks_2samp(together, looped).pvalue > 1e-3
    assert abs(together.std() / looped.std() - 1) < 0.35


def test_both_variances_are_those_of_theory():
    """For the loss mean(w · dropout(x)), the masks add p / (1 - p) E|x|² / b."""
    model = zoo.Net(lambda m, x: m.a(m.drop(x)), a=nn.Linear(5, 1), drop=nn.Dropout(0.2))
    x = torch.randn(30, 5) + 1
    options = {"separate": True, "replace": True, "n_draws": 20_000, "method": "vectorised"}
    noise = capture(model, (x,), lambda output, _: output.mean(), **options)
    of_masks = 0.25 * float(x.square().sum(1).mean()) / 6
    of_sampling = float(x.var(0, correction=0).sum()) / 6
    assert float(noise["mask_variance"]) == pytest.approx(of_masks, rel=0.03)
    assert float(noise["sampling_variance"]) == pytest.approx(of_sampling, rel=0.04)


def test_a_draw_has_the_same_masks_whichever_run_with_it(monkeypatch):
    monkeypatch.setattr(masks, "_MOST_IN_A_BLOCK", 5)
    model, data = (make() for make in RANDOM["mlp"])
    at_once = capture(model, data, method="vectorised", n_draws=23)
    monkeypatch.setattr(Vectorised, "_draws_per_call", lambda self, size: 3)
    by_threes = capture(model, data, method="vectorised", n_draws=23)
    np.testing.assert_allclose(by_threes["layer_norm"], at_once["layer_norm"], rtol=1e-5)


def test_the_check_repeats_a_draw_with_its_masks(monkeypatch):
    same_masks = masks.same_masks
    monkeypatch.setattr(masks, "same_masks", lambda *given: same_masks(*given[:2], given[2] + 1))
    with pytest.raises(ValueError, match="differs from a plain backward pass"):
        capture(*(make() for make in RANDOM["mlp"]), method="vectorised", n_draws=9)


@pytest.mark.parametrize(
    "noise",
    [torch.randn_like, lambda x: np.random.random()],  # noqa: NPY002
    ids=["torch", "numpy"],
)
def test_other_randomness_takes_the_loop(noise):
    model, data = zoo.pair(lambda m, x: m.b(m.a(x) + noise(x))), zoo.table()
    with pytest.raises(ValueError, match="other randomness than dropout"):
        capture(model, data, method="vectorised")
    assert capture(model, data, n_draws=50).attrs["method"] == "loop"


def twice_with_one_mask(hidden):
    with torch.random.fork_rng([0] if IS_DEVICE else [], device_type=DEVICE.type):
        first = F.dropout(hidden)
    return first - F.dropout(hidden.tanh())


def with_a_fixed_seed(hidden):
    with torch.random.fork_rng([0] if IS_DEVICE else [], device_type=DEVICE.type):
        torch.manual_seed(0)
        hidden = F.dropout(hidden)
    return F.dropout(hidden)


def with_a_fixed_generator(hidden):
    generator = torch.Generator(hidden.device).manual_seed(0)
    return F.dropout(hidden * torch.empty_like(hidden).bernoulli_(0.5, generator=generator))


@pytest.mark.parametrize("drop", [twice_with_one_mask, with_a_fixed_seed, with_a_fixed_generator])
def test_masks_that_repeat_on_purpose_take_the_loop(drop):
    model, data = zoo.pair(lambda m, x: m.b(drop(m.a(x)))), zoo.table()
    with pytest.raises(ValueError, match=r"on purpose|generator of its own"):
        capture(model, data, method="vectorised")
    assert capture(model, data, n_draws=50).attrs["method"] == "loop"


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_keeps_its_statistics(momentum):
    model = zoo.convnet(nn.BatchNorm2d(4, momentum=momentum), nn.Tanh()).to(DEVICE)
    before = copy.deepcopy(model.state_dict())
    check(model, CE, zoo.images(), "draws", method="vectorised")
    assert model[1].track_running_stats
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_a_model_that_reads_the_statistics_it_has_just_written_is_not_vectorised():
    def run(m, x):
        return m.b(m.norm(m.a(x)) + m.norm.running_mean)

    model = zoo.Net(run, a=nn.Linear(5, 5), norm=nn.BatchNorm1d(5), b=nn.Linear(5, 3))
    with pytest.raises(ValueError, match="differs from a plain backward pass"):
        capture(model, zoo.table(), method="vectorised", n_draws=9)
