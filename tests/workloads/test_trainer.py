import json
import random

import numpy as np
import pytest
import torch

import sgnstats as sgn
from sgnstats.workloads.gnns import MeanResidualLayer, TwoMlpLayer
from sgnstats.workloads.settings import parse_settings
from sgnstats.workloads.trainer import run_workload
from tests.device import DEVICE
from tests.oracle import noise_vectors

QUICK = {"n_steps": 40, "n_draws": 20, "device": str(DEVICE)}


@pytest.mark.parametrize(
    ("model", "data", "more"),
    [
        ("gcn", "digits", {}),
        ("gin", "digits", {}),
        ("gcn-lee", "digits", {}),
        ("gin-lee", "digits", {}),
        ("mlp", "digits", {"width": 32, "depth": 3, "optimizer": "momentum", "bias": False}),
        ("lenet", "digits", {"optimizer": "adam", "n_train": 300, "n_relabelled": 50}),
        ("gin", "mutag", {}),
        ("gcn", "freesolv", {}),
    ],
)
def test_each_workload_learns_and_its_noise_is_the_float64_loops(request, model, data, more):
    if data != "digits":
        request.getfixturevalue("public_data")
    noise, workload = run_workload(parse_settings({"model": model, "data": data, **QUICK, **more}))
    assert noise["step"].values.tolist() == [0, 20, 40]
    assert noise["train_loss"][-1] < noise["train_loss"][0]
    assert noise.sizes["training_step"] == 40
    assert noise.attrs["method"] == "gram"
    calls = {
        "nodes": lambda m, g: m(g.x, g.edge_index),
        "graphs": lambda m, g: m(g.x, g.edge_index, g.batch),
    }
    last, examples = noise.isel(step=-1), workload.examples
    exact = noise_vectors(
        workload.model,
        workload.loss_fn,
        examples.train,
        last["batch"].values,
        "full",
        calls.get(examples.kind),
    )
    np.testing.assert_allclose(last["norm"], np.linalg.norm(exact, axis=1), rtol=1e-4)


def test_gcn_on_cora(public_data):
    noise = sgn.train("gcn", "cora", progress=False, device=str(DEVICE))
    assert noise["test_accuracy"][-1] > 0.78
    assert noise.attrs["method"] == "gram"


def test_measuring_does_not_change_training_and_the_config_repeats_it():
    state, options = torch.get_rng_state(), {**QUICK, "width": 16, "dropout": 0.2, "device": "cpu"}
    often, once = (
        sgn.train("mlp", measure_at=steps, progress=False, **options)
        for steps in ([0, 7, 40], [40])
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert often.attrs["reference"] == "draws"
    np.testing.assert_array_equal(often["batch_loss"], once["batch_loss"])
    assert sgn.train(**json.loads(once.attrs["config"]), progress=False).identical(once)


def test_the_variants_follow_their_formulas():
    h, edges = torch.randn(3, 4), torch.tensor([[1, 2], [0, 0]])
    gcn, gin = MeanResidualLayer(4), TwoMlpLayer(4)
    gin.conv.eps.data.fill_(0.3)
    torch.testing.assert_close(
        gcn(h, edges)[0], (gcn.mean.lin_l.weight @ h[1:].mean(0) + h[0]).relu()
    )
    f = gin.f(h)
    torch.testing.assert_close(gin(h, edges)[:1], gin.conv.nn(1.3 * f[:1] + f[1] + f[2]))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "mlp", "learning_rate": 1e9}, "diverged at step"),
        ({"model": "gnc"}, "Choose from: gcn, gin"),
        ({"data": "kora"}, "Did you mean 'cora'"),
        ({"widht": 3}, "Did you mean 'width'"),
        ({"optimizer": "lion"}, "'sgd', 'momentum' or 'adam'"),
        ({"batch_size": 10_000}, "larger than the data"),
        ({"measure_at": [41]}, "past n_steps"),
        ({"device": "tpu"}, "Choose from: auto, cpu"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(ValueError, match=cause):
        sgn.train(progress=False, **{**QUICK, **settings})


def test_a_draw_by_another_thread_is_not_taken_for_a_random_model():
    """The hook stands in for a thread that advances Python's generator during a forward pass."""
    usual = sgn.train("mlp", width=8, n_train=100, **QUICK)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: random.random() and None):
        disturbed = sgn.train("mlp", width=8, n_train=100, **QUICK)
    assert disturbed.identical(usual)


def test_kept_weights_are_those_of_the_steps_and_change_nothing():
    options = {"model": "lenet", "n_steps": 6, "measure_at": [3, 6], "n_draws": 20}
    noise, workload = run_workload(
        parse_settings({**options, "keep_weights": True, "device": "cpu"})
    )
    plain, _ = run_workload(parse_settings({**options, "device": "cpu"}))
    assert noise["kept_step"].values.tolist() == [0, 3, 6]
    assert np.array_equal(noise["norm"], plain["norm"])
    kernel = workload.model[3].weight.detach().flatten(1)
    assert np.array_equal(noise["weights:3.weight"][-1], kernel)
    assert 0 < sgn.chaos_test(noise, rng=0).table["moved"].max() < 0.5
    with pytest.raises(ValueError, match="keep_weights"):
        sgn.chaos_test(plain)


def test_only_mean_field_weights_move_as_far_at_any_width():
    def moved(parametrisation, width):
        run = sgn.train(
            "mlp",
            parametrisation=parametrisation,
            width=width,
            depth=3,
            learning_rate=0.1,
            n_steps=400,
            measure_at=[400],
            n_draws=20,
            method="loop",
            keep_weights=True,
        )
        assert run["test_accuracy"][-1] > 0.9
        start, end = run["weights:3.weight"].values
        return (end - start).std() / start.std()

    assert moved("standard", 512) < 0.6 * moved("standard", 64)
    assert moved("mean-field", 512) == pytest.approx(moved("mean-field", 64), rel=0.3)
    for other, cause in (
        ({"model": "gcn"}, "does not apply"),
        ({"optimizer": "adam"}, "not of adam"),
    ):
        with pytest.raises(ValueError, match=cause):
            sgn.train(**{"model": "mlp", **other}, parametrisation="mean-field")
