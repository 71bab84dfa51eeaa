"""Training ends in the same weights, and the monitor's numbers are right, in each kind of loop."""

import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sgnstats as sgn
from tests.capture import zoo
from tests.capture.monitor.runs import (
    CE,
    assert_same_training,
    assert_step,
    on_device,
    own_gradients,
    watched,
)
from tests.capture.monitor.test_models import LowRank
from tests.capture.training import network
from tests.capture.zoo import Net
from tests.device import (
    DEVICE,
    needs_a_scaler,
)
from tests.oracle import gradients

BACKWARD = torch.autograd.backward


def loop(model, watch, batches, *, accumulate=1, half=None, clip=None, fused=False, divides=True):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
    scaler = torch.amp.GradScaler(DEVICE.type, 2.0**20, enabled=half == torch.float16)
    watch(model, optimizer)
    for batch in batches:
        for x, y in zip(*(part.chunk(accumulate) for part in on_device(batch)), strict=True):
            with torch.autocast(DEVICE.type, half, enabled=half is not None):
                loss = CE(model(x), y)
            scaler.scale(loss / accumulate if divides else loss).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=not fused)


SET_UPS = {
    "plain": {},
    "accumulated": {"accumulate": 3},
    "accumulated without dividing": {"accumulate": 3, "divides": False},
    "clipped": {"clip": 0.01},
    "bfloat16": {"half": torch.bfloat16},
    "float16": {"half": torch.float16},
    "float16, clipped and accumulated": {"half": torch.float16, "clip": 0.01, "accumulate": 2},
    "float16, fused": {"half": torch.float16, "fused": True},
}
NAMES = [
    pytest.param(name, marks=needs_a_scaler) if name.startswith("float16") else name
    for name in SET_UPS
]


@pytest.mark.parametrize("name", NAMES)
def test_the_numbers_of_each_set_up(name):
    options = SET_UPS[name]
    model = zoo.mlp(nn.LayerNorm(8), nn.Tanh())
    batch = zoo.table()
    rows = own_gradients(model, batch)
    noise = assert_same_training(model, lambda *pair: loop(*pair, [batch] * 10, **options))
    first = noise.isel(step=0)  # a GradScaler has skipped the steps before it
    if not options.get("divides", True):
        first["batch_gradient_norm"] /= 3
    assert_step(first, model, rows, rtol=3e-2 if "half" in options else 1e-4)
    clipped = 0.01 / first["batch_gradient_norm"] if "clip" in options else 1
    np.testing.assert_allclose(first["clip_factor"], clipped, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_training_with_batch_norm_and_dropout_is_unchanged(name):
    batches = [(torch.randn(24, 4), zoo.labels(24)) for _ in range(10)]
    noise = assert_same_training(network(), lambda *pair: loop(*pair, batches, **SET_UPS[name]))
    assert np.isfinite(noise["trace"]).all()


def test_under_batch_norm_micro_batches_are_the_independent_parts():
    model = zoo.mlp(nn.BatchNorm1d(8), nn.ReLU())
    batch = zoo.table()
    rows = gradients(model, CE, batch, np.arange(30).reshape(3, 10))
    noise = assert_same_training(model, lambda *pair: loop(*pair, [batch], accumulate=3))
    np.testing.assert_allclose(noise["trace"], 10 * rows.var(0, ddof=1).sum(), rtol=1e-4)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_adapters_are_unchanged(reentrant):
    def run(m, x):
        return m.b(checkpoint(m.block, m.a(x), use_reentrant=reentrant))

    block = nn.Sequential(LowRank(8), nn.BatchNorm1d(8), nn.Dropout(0.2), LowRank(8))
    model = Net(run, a=nn.Linear(5, 8), block=block, b=nn.Linear(8, 3))
    batches = [zoo.table() for _ in range(4)]
    noise = assert_same_training(model, lambda *pair: loop(*pair, batches, accumulate=2))
    assert "unmeasured" not in noise.attrs
    assert (noise["example_layer_norm"] > 0).any("example").all()


def test_a_model_that_writes_its_own_state_is_unchanged_by_the_halves():
    def run(m, x):
        m.calls.append(len(x))
        with torch.no_grad():
            m.teacher.weight.lerp_(m.net[0].weight, 0.1)
        return m.net(x) + m.teacher(x)[:, :3] * len(m.calls)

    teacher = nn.Linear(5, 8).requires_grad_(False)
    model = Net(run, net=zoo.mlp(nn.BatchNorm1d(8)), teacher=teacher, calls=[])
    batches = [zoo.table() for _ in range(4)]
    assert np.isfinite(assert_same_training(model, lambda *p: loop(*p, batches))["trace"]).all()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
def test_an_optimizer_with_a_closure(kind):
    model = zoo.mlp(nn.Tanh())
    batch = zoo.table()

    def train(model, watch):
        optimizer = kind(model.parameters(), lr=0.1)
        watch(model, optimizer)
        x, y = on_device(batch)

        def closure():
            optimizer.zero_grad()
            loss = CE(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)

    assert_step(assert_same_training(model, train).isel(step=0), model, own_gradients(model, batch))


def test_gradients_that_are_zeroed_before_the_update_do_not_count():
    """As a discriminator's, through which the generator's loss has passed."""
    model = zoo.mlp()
    batch = zoo.table()

    def loss(model, x, y):
        model(2 * x[:7]).sum().backward()
        model.zero_grad(set_to_none=False)
        nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        model(x[:3])  # without a backward pass
        return CE(model(x), y)

    assert_step(watched(model, batch, loss), model, own_gradients(model, batch))


def twice_through_one_graph(model, x, y):
    output = model(x)
    CE(output, y).backward(retain_graph=True)
    output.square().mean().backward()


def each_part_on_its_own(model, x, y):
    features = model[:2](x)
    features.square().mean().backward()
    CE(model[2](features.detach()), y).backward()


def overwritten(model, x, y):
    CE(model(x), y).backward()
    model[0].bias.grad += 100


def functional(model, x, y):
    model[0].bias.grad = torch.autograd.grad(CE(model(x), y), model[0].bias)[0]


def never_zeroed(model, x, y):
    model[0].bias.grad = torch.ones(8)
    CE(model(x), y).backward()


@pytest.mark.parametrize(
    ("differentiate", "cause"),
    [
        (never_zeroed, "not zeroed"),
        (functional, "No backward pass"),
        (twice_through_one_graph, "several backward passes"),
        (each_part_on_its_own, "reaches other parameters"),
        (overwritten, "replaced or enlarged"),
    ],
)
def test_a_loop_that_cannot_be_followed_warns_once_and_goes_on(differentiate, cause):
    model = zoo.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def train():
        for _ in range(3):
            optimizer.zero_grad()
            differentiate(model, *zoo.table())
            optimizer.step()

    with (
        sgn.NoiseMonitor(model, optimizer, every=1) as monitor,
        pytest.warns(RuntimeWarning, match=cause) as caught,
    ):
        train()
    assert len(caught) == 1
    assert monitor.to_dataset().attrs["failed_steps"] == "0,1,2"


def test_a_batch_that_is_used_twice_gives_no_noise_scale():
    def loss(model, x, y):
        model(x).square().mean().backward()
        return CE(model(x), y)

    assert "the same inputs" in watched(zoo.mlp(), zoo.table(), loss).attrs["noise_scale_reason"]


def test_losses_that_are_only_added_are_pointed_out(capsys):
    noise = watched(
        zoo.mlp(), zoo.table(), lambda m, x, y: CE(m(x[:15]), y[:15]) + CE(m(x[15:]), y[15:])
    )
    assert noise.attrs["calls"] == 2
    assert "If they are micro-batches" in capsys.readouterr().err


@pytest.mark.parametrize(("scale", "n_parts"), [(1024, 1), (1, 3)])
def test_a_gradient_that_is_divided_by_hand_is_not_clipped(scale, n_parts):
    model = zoo.mlp()
    batch = zoo.table()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with sgn.NoiseMonitor(model, optimizer) as monitor:
        for x, y in zip(*(part.chunk(n_parts) for part in batch), strict=True):
            (CE(model(x), y) * scale).backward()
        for parameter in model.parameters():
            parameter.grad /= scale * n_parts
        optimizer.step()
    noise = monitor.to_dataset().isel(step=0)
    assert noise["clip_factor"] == pytest.approx(1)
    norms = np.linalg.norm(own_gradients(model, batch), axis=1)
    np.testing.assert_allclose(noise["example_norm"], norms, rtol=1e-4)


@pytest.mark.parametrize("is_told", [True, False])
def test_a_compiled_model_runs_uncompiled_on_measured_steps_only(is_told):
    compiled_runs = []

    def backend(graph, _):
        def run(*arguments):
            compiled_runs.append(1)
            return graph(*arguments)

        return run

    torch.compiler.reset()
    model = zoo.mlp()
    batch = zoo.table()
    compiled = torch.compile(model, backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    monitor = sgn.NoiseMonitor(
        compiled if is_told else model, optimizer, every=3, group_by="parameter"
    )
    for _ in range(6):
        optimizer.zero_grad()
        CE(compiled(batch[0]), batch[1]).backward()
        optimizer.step()
    noise = monitor.to_dataset()
    assert noise["step"].values.tolist() == [0 if is_told else 2, 3]
    assert len(compiled_runs) == 4
    assert_step(noise.isel(step=0), model, own_gradients(model, batch))

    with torch.no_grad():  # step 6 is due, but training is over
        for _ in range(3):
            compiled.eval()(batch[0])
    assert len(compiled_runs) == 6
    monitor.close()


def test_a_waiting_monitor_leaves_copies_pickles_and_captures_alone():
    model = zoo.mlp()
    batch = zoo.table()
    options = {"batch_size": 4, "n_draws": 50, "rng": 0}
    before = sgn.capture_noise(model, CE, batch, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    monitor = sgn.NoiseMonitor(model, optimizer, group_by="parameter")
    loss = CE(model(batch[0]), batch[1])

    assert sgn.capture_noise(model, CE, batch, **options).identical(before)
    twin = copy.deepcopy(model)
    twin(batch[0][:3]).sum().backward()
    file = io.BytesIO()
    torch.save(model, file)
    assert b"sgnstats.capture" not in file.getvalue()
    assert torch.equal(pickle.loads(pickle.dumps(model))(batch[0]), twin(batch[0]))

    loss.backward()
    optimizer.step()
    assert_step(monitor.to_dataset().isel(step=0), model, own_gradients(model, batch))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in twin.modules())
    monitor.close()


@pytest.mark.parametrize("how", ["closed", "between measurements", "forgotten"])
def test_no_hook_is_left(how):
    gc.collect()
    model = zoo.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    monitor = sgn.NoiseMonitor(model, optimizer)
    assert model._forward_hooks
    if how == "closed":
        monitor.close()
    elif how == "forgotten":
        del monitor, optimizer
        gc.collect()
    else:
        CE(model(torch.randn(4, 5)), zoo.labels(4)).backward()
        optimizer.step()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert torch.autograd.backward is BACKWARD


def test_the_schedule_follows_a_list_and_a_thawed_layer():
    model = zoo.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model[0].requires_grad_(False)
    with sgn.NoiseMonitor(model, optimizer, every=[1, 4]) as monitor:
        for step in range(6):
            model[0].requires_grad_(step >= 4)
            optimizer.zero_grad()
            CE(model(torch.randn(3 + step, 5)), zoo.labels(3 + step)).backward()
            optimizer.step()
    counts = monitor.to_dataset()["example_layer_norm"].count("example").to_pandas()
    assert counts.to_dict("index") == {1: {"0": 0, "2": 4}, 4: {"0": 7, "2": 7}}


def test_a_key_follows_its_example_whatever_the_slot_or_the_padding():
    model = Net(lambda m, batch: m.a(batch["input_ids"]).mean(1), a=nn.Embedding(9, 3))

    def keys(rows):
        def loss(model, ids):
            return model({"input_ids": ids, "attention_mask": ids != 8}).square().mean()

        return watched(model, [torch.tensor(rows)], loss)["example_key"].values.tolist()

    one, other = keys([[0, 1, 2], [2, 1, 8]])
    assert one != other
    assert keys([[8, 8, 2, 1], [0, 1, 2, 8]]) == [other, one]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be"),
        ({"window": 1}, "window must be"),
        ({"precondition": True}, "takes Adam, AdamW or RMSprop"),
        ({"parameters": "nothing"}, "Unknown trainable parameter"),
        ({"reduction": "none"}, "Unknown reduction"),
        ({"optimizer": None}, "Expected a torch optimizer"),
        ({"model": nn.Linear(2, 2)}, "holds none of the model's"),
    ],
)
def test_mistakes_raise_before_training(options, message):
    model = zoo.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises((TypeError, ValueError), match=message):
        sgn.NoiseMonitor(**{"model": model, "optimizer": optimizer, **options})
    assert torch.autograd.backward is BACKWARD
