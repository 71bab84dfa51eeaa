"""Every draw starts from the same state, and afterwards all is as it was."""

import copy
import gc
import io
import itertools
import queue
import random
import signal
import threading
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data as torch_data
from torch.utils.checkpoint import checkpoint

import sgnstats as sgn
from sgnstats.capture.isolation import Isolation, copies
from sgnstats.capture.isolation.snapshots import TensorSnapshot
from tests.capture import zoo
from tests.capture.calls import CE, assert_as_backward, capture
from tests.device import DEVICE


@pytest.mark.parametrize("method", ["auto", "gram"])
def test_nothing_is_changed(method):
    middle = [nn.BatchNorm1d(8), nn.Dropout(), nn.utils.spectral_norm(nn.Linear(8, 8))]
    model, (x, y) = zoo.mlp(*middle).train(method == "auto").to(DEVICE), zoo.table()
    pending = CE(model(x.to(DEVICE)), y.to(DEVICE))
    pending.backward(retain_graph=True)
    weights, grads = copy.deepcopy(model.state_dict()), [p.grad.clone() for p in model.parameters()]

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002

    before = states()
    with torch.no_grad():
        noise = capture(model, (x, y), method=method, n_draws=20, rng=None)
    assert states() == before
    assert noise.attrs["mode"] == ("train" if method == "auto" else "eval")
    assert all(module.training == (method == "auto") for module in model.modules())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model.parameters()], grads, rtol=0, atol=0)
    pending.backward()
    assert capture(model, (x, y), method=method, n_draws=20, rng=noise.attrs["seed"])[
        "norm"
    ].equals(noise["norm"])


def test_inference_mode_and_a_renormalising_embedding():
    model, data = (
        nn.Sequential(nn.Embedding(11, 3, max_norm=0.5), nn.Flatten()).to(DEVICE),
        zoo.tokens(),
    )
    weight = model[0].weight.clone()
    with torch.inference_mode():
        assert capture(model, data, n_draws=5)["norm"].all()
    assert torch.equal(model[0].weight, weight)


class Slotted:
    __slots__ = ("n", "unset")

    def __init__(self):
        self.n = 0


def bump(holder, name):
    setattr(holder, name, getattr(holder, name) + 1)


def rebind(tensor):
    tensor.data = tensor.data + 1


def frozen(*shape):
    return nn.Parameter(torch.zeros(shape), requires_grad=False)


LARGE = 1_200_000  # entries, which is above what is copied in advance outside the model
# name: (the state, how a pass moves it on, how far it has moved)
STATES = {
    "dict": (lambda: {"n": 0}, lambda s: s.update(n=s["n"] + 1), lambda s: s["n"]),
    "nested": (
        lambda: ({"a": [[]]},),
        lambda s: s[0]["a"][0].append(1),
        lambda s: len(s[0]["a"][0]),
    ),
    "defaultdict": (lambda: defaultdict(list), lambda s: s[len(s)], len),
    "ordered": (
        lambda: OrderedDict.fromkeys(range(999)),
        lambda s: s.move_to_end(next(iter(s))),
        lambda s: next(iter(s)),
    ),
    "set": (set, lambda s: s.add(len(s)), len),
    "deque": (lambda: deque(maxlen=4), lambda s: s.append(torch.ones(1)), len),
    "bytes": (bytearray, lambda s: s.append(1), len),
    "text": (io.StringIO, lambda s: s.write("a"), lambda s: len(s.getvalue())),
    "object": (lambda: SimpleNamespace(n=0), lambda s: bump(s, "n"), lambda s: s.n),
    "slots": (Slotted, lambda s: bump(s, "n"), lambda s: s.n),
    "array": (lambda: np.zeros(2), lambda s: np.add(s, 1, out=s), lambda s: s[0]),
    "large array": (lambda: np.zeros(LARGE), lambda s: s.put(0, s[0] + 1), lambda s: s[0]),
    "tensor in a list": (lambda: [torch.zeros(1)], lambda s: s[0].add_(1), lambda s: s[0].item()),
    "large tensor": (lambda: torch.zeros(LARGE), lambda s: s[:1].add_(1), lambda s: s[0].item()),
    "through numpy": (
        lambda: torch.zeros(LARGE),
        lambda s: s.numpy().fill(1),
        lambda s: s[0].item(),
    ),
    "through data": (lambda: frozen(1), lambda s: s.data.add_(1), lambda s: s.item()),
    "rebound": (lambda: frozen(1), rebind, lambda s: s.item()),
    "on a parameter": (
        lambda: frozen(1),
        lambda s: setattr(s, "n", getattr(s, "n", 0) + 1),
        lambda s: getattr(s, "n", 0),
    ),
    "thawed": (lambda: frozen(1), lambda s: s.requires_grad_(), lambda s: int(s.requires_grad)),
    "sparse": (
        lambda: torch.zeros(2).to_sparse(),
        lambda s: s.add_(torch.ones(2).to_sparse()),
        lambda s: s.to_dense()[0].item(),
    ),
}


@pytest.mark.parametrize("place", ["module", "closure"])
@pytest.mark.parametrize("name", STATES)
def test_state_is_the_same_for_every_draw_and_afterwards(name, place):
    make, advance, progress = STATES[name]
    state, net, data = make(), zoo.mlp(), zoo.table()

    def scaled(held, x):
        scale = 1 + float(progress(held))
        advance(held)
        return x * scale

    if place == "module":
        model = zoo.Net(lambda m, x: m.net(scaled(m.held[0], x)), net=net, held=[state])
    else:
        model = zoo.Net(lambda m, x: m.net(scaled(state, x)), net=net)
    noise = capture(model, data, n_draws=30)
    assert progress(state) == 0
    expected = capture(net, data, n_draws=30, reference=noise.attrs["reference"])
    np.testing.assert_allclose(noise["norm"], expected["norm"], rtol=1e-4)


N_CALLS = 0


class Annealed(nn.Linear):
    n_calls = 0

    def forward(self, x):
        global N_CALLS
        N_CALLS += 1
        Annealed.n_calls += 1
        return super().forward(x) * (1 + N_CALLS % 2) * Annealed.n_calls


def test_counters_in_globals_and_classes():
    model, data = Annealed(5, 3), zoo.table()
    noise = capture(model, data, n_draws=30, reference="draws")
    assert (N_CALLS, Annealed.n_calls) == (0, 0)
    plain = nn.Linear(5, 3)
    plain.load_state_dict(model.state_dict())
    expected = capture(plain, data, lambda o, t: CE(2 * o, t), n_draws=30, reference="draws")
    np.testing.assert_allclose(noise["norm"], expected["norm"], rtol=1e-5)


def test_a_log_in_the_script_keeps_its_entries_but_no_tensors():
    sizes, outputs = [], []

    def loss(output, target):
        sizes.append(len(output))
        outputs.append(output)
        return CE(output, target)

    capture(zoo.mlp(nn.Dropout()), zoo.table(), loss, n_draws=20, method="loop")
    assert len(sizes) > 20
    assert outputs == []


def test_state_that_only_rare_batches_change():
    def build(dtype):
        def run(m, x):
            scale = 1 + m.n_seen
            m.n_seen += int((x[:, 0] > 90).any())
            return m.net(x.tanh()) * scale

        x, y = zoo.table(96)
        x[50, 0] = 99
        return zoo.Net(run, net=zoo.mlp(), n_seen=0).to(dtype), CE, (x, y)

    assert not (assert_as_backward(build, n_draws=60)["batch"][0] == 50).any()


@pytest.mark.parametrize("method", ["auto", "gram"])
def test_buffers_that_are_reassigned_or_iterated_on(method):
    def build(dtype):
        def run(m, x):
            m.level = 0.5 * m.level + 1
            return m.net(x) * m.level

        model = zoo.Net(run, net=zoo.mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))))
        model.register_buffer("level", torch.zeros(()))
        model.net[1].parametrizations.weight[0]._v.normal_()  # far from converged
        return model.to(dtype), CE, zoo.table(96)

    assert_as_backward(build, method=method, n_draws=30)


def momentum_encoder(update):
    def run(m, x):
        with torch.no_grad():
            for student, teacher in zip(
                m.student.parameters(), m.teacher.parameters(), strict=True
            ):
                if update == "rebound":
                    teacher.data = 0.9 * teacher.data + 0.1 * student.data
                else:
                    (teacher.data if update == "data" else teacher).lerp_(student, 0.1)
        return m.student(x) + m.teacher(x)

    return zoo.Net(run, student=zoo.mlp(), teacher=zoo.mlp().requires_grad_(False))


@pytest.mark.parametrize("update", ["rebound", "data", "in place"])
def test_parameters_that_forward_writes(update):
    assert_as_backward(
        lambda dtype: (momentum_encoder(update).to(dtype), CE, zoo.table(96)), n_draws=60
    )
    model, (x, y) = momentum_encoder(update), zoo.table()
    pending = CE(model(x.requires_grad_()), y)
    weights = copy.deepcopy(model.state_dict())
    addresses = [p.data_ptr() for p in model.parameters()]
    sgn.capture_noise(model, CE, (x, y), batch_size=6)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert addresses == [p.data_ptr() for p in model.parameters()]
    pending.backward()
    with pytest.raises(ValueError, match="writes to its tensors"):
        sgn.capture_noise(model, CE, (x, y), batch_size=6, method="vectorised")


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("from_call", [0, 1, 2, 3, 4, 15])
def test_all_is_put_back_after_an_error(error, from_call):
    model, calls = momentum_encoder("rebound"), itertools.count()
    model.student[0].weight.grad = gradient = torch.ones(8, 5)

    def loss(output, target):
        if next(calls) >= from_call:
            raise error
        return CE(output, target)

    data, weights, state = zoo.table(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(error):
        sgn.capture_noise(model, loss, data, batch_size=6, method="loop")
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.student[0].weight.grad is gradient
    assert torch.equal(torch.get_rng_state(), state)
    assert next(calls) == 0


def test_ctrl_c_while_things_are_put_back(monkeypatch):
    restore = Isolation._restore

    def interrupted(self):
        signal.raise_signal(signal.SIGINT)
        restore(self)

    model = momentum_encoder("data")
    weights = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(Isolation, "_restore", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    with pytest.raises(KeyboardInterrupt):
        sgn.capture_noise(model, CE, zoo.table(), batch_size=6, n_draws=5)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_what_cannot_be_put_back_is_refused_untouched():
    schedule, bank = (2.0**-k for k in range(999)), queue.Queue()
    model = zoo.Net(lambda m, x: m.net(x) * next(m.schedule), net=zoo.mlp(), schedule=schedule)
    with pytest.raises(ValueError, match="'schedule', a generator"):
        capture(model, zoo.table())
    assert next(model.schedule) == 1
    assert model.schedule is schedule
    model.run = lambda m, x: bank.put(x) or m.net(x)
    with pytest.raises(ValueError, match="'bank', a Queue"):
        capture(model, zoo.table())
    assert bank.empty()
    model.run = lambda m, x: m.net(x)  # holding one is no obstacle
    assert capture(model, zoo.table())["norm"].all()


def test_a_tensor_too_large_to_copy_is_read_but_not_written():
    model = zoo.Net(
        lambda m, x: m.net(x) + m.bank[:3],
        net=zoo.mlp(),
        bank=torch.zeros(20_000_000, device=DEVICE),
    )
    assert capture(model, zoo.table(), memory_budget=1e7, n_draws=5)["norm"].all()
    model.run = lambda m, x: m.net(x) + m.bank[:3].add_(1)
    with pytest.raises(ValueError, match=r"'bank', a tensor of 0\.08 GB"):
        capture(model, zoo.table(), memory_budget=1e7, n_draws=5)
    assert not model.bank.any()


def test_iterators_are_replayed_and_log_files_stay_empty(tmp_path):
    def run(m, x):
        print("a pass", file=m.log)
        return m.net(x) * next(m.scales)

    with (tmp_path / "log").open("w") as log:
        model = zoo.Net(run, net=zoo.mlp(), scales=itertools.cycle([1, 2, 3]), log=log)
        data = zoo.table()
        noise = capture(model, data, n_draws=20)
    np.testing.assert_allclose(
        noise["norm"], capture(model.net, data, n_draws=20)["norm"], rtol=1e-5
    )
    assert (next(model.scales), (tmp_path / "log").read_text()) == (1, "")


OWN_GENERATORS = {
    "numpy": (lambda: np.random.default_rng(0), lambda g: g.random()),
    "legacy": (lambda: np.random.RandomState(0), lambda g: g.rand()),
    "python": (lambda: random.Random(0), lambda g: g.random()),
    "torch": (
        lambda: torch.Generator().manual_seed(0),
        lambda g: torch.rand((), generator=g).item(),
    ),
}


@pytest.mark.parametrize("name", OWN_GENERATORS)
def test_an_own_generator_is_randomness(name):
    """One pass in five drops the layer, whose gradient is then as far as can be from its mean."""
    make, draw = OWN_GENERATORS[name]
    model = zoo.Net(
        lambda m, x: m.a(x) + (draw(m.coins["layer"]) > 0.2) * m.b,
        a=nn.Linear(5, 1),
        b=nn.Parameter(torch.zeros(1)),
        coins={"layer": make()},
    )
    noise = capture(model, zoo.table(), lambda o, _: o.mean(), n_draws=500)
    assert "random" in noise.attrs["reference_reason"]
    assert float((noise["layer_norm"].sel(layer="b") > 0.5).mean()) == pytest.approx(0.2, abs=0.06)
    assert draw(model.coins["layer"]) == draw(make())


def test_a_data_set_that_changes_its_examples_in_place():
    class Drifting(torch_data.Dataset):
        def __init__(self):
            self.x, self.y = torch.randn(300_000, 5), zoo.labels(300_000)

        def __len__(self):
            return 30

        def __getitem__(self, i):
            return self.x[i].mul_(2), self.y[i]

    dataset, model = Drifting(), zoo.mlp()
    before = dataset.x.clone()
    noise = capture(model, dataset, n_draws=20)
    assert torch.equal(dataset.x, before)
    doubled = 2 * before[:30], dataset.y[:30]
    expected = capture(model, doubled, n_draws=20, reference=noise.attrs["reference"])
    np.testing.assert_allclose(noise["norm"], expected["norm"], rtol=1e-5)


def test_another_model_in_the_loss_keeps_its_gradients_and_statistics():
    critic = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    state = copy.deepcopy(critic.state_dict())

    def loss(output, _):
        return checkpoint(critic, output, use_reentrant=True).square().mean()

    sgn.capture_noise(zoo.mlp(), loss, zoo.table(), batch_size=6, n_draws=5)
    assert all(p.grad is None for p in critic.parameters())
    torch.testing.assert_close(critic.state_dict(), state, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["auto", "loop"])
def test_opacus_trains_on(method):
    opacus = pytest.importorskip("opacus")

    def trained(measure):
        torch.manual_seed(0)
        net, (x, y) = zoo.mlp(), zoo.table()
        model = opacus.GradSampleModule(net)
        optimizer = opacus.optimizers.DPOptimizer(
            torch.optim.SGD(net.parameters(), 0.1),
            noise_multiplier=1,
            max_grad_norm=1,
            expected_batch_size=30,
        )
        for _ in range(2):
            if measure:
                sgn.capture_noise(model, CE, (x, y), batch_size=6, n_draws=200, method=method)
            optimizer.zero_grad()
            CE(model(x), y).backward()
            optimizer.step()
        return net.state_dict()

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def test_a_list_of_losses_in_the_script_is_put_back():
    losses = [1.0]
    capture(
        zoo.mlp(), zoo.table(), lambda o, t: losses.append(CE(o, t).item()) or CE(o, t), n_draws=5
    )
    assert losses == [1.0]


def test_a_counter_in_the_script_that_acts_in_one_draw():
    calls, model, data = [0], zoo.mlp(), zoo.table()

    def loss(output, target):
        calls[0] += 1
        return CE(output, target) * (0.9 if calls[0] == 23 else 1)

    noise = capture(model, data, loss, method="loop", n_draws=50)
    np.testing.assert_allclose(noise["norm"], capture(model, data, n_draws=50)["norm"], rtol=1e-5)


def test_a_large_tensor_that_the_backward_pass_writes():
    model, fisher = zoo.mlp(), torch.zeros(LARGE)

    def accumulate(gradient):
        fisher[:40] += gradient.flatten() ** 2

    model[0].weight.register_hook(accumulate)
    sgn.capture_noise(model, CE, zoo.table(), batch_size=6, n_draws=5)
    assert not fisher.any()


def test_examples_in_a_long_list_that_reading_changes():
    class Counting(torch_data.Dataset):
        def __init__(self):
            self.rows = [{"x": x, "n_read": 0} for x in torch.randn(12_000, 5)]

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, i):
            self.rows[i]["n_read"] += 1
            return self.rows[i]["x"].add_(0.1 * torch.randn(5)), i % 3

    dataset = Counting()
    before = torch.stack([row["x"] for row in dataset.rows])
    capture(zoo.mlp(), torch_data.Subset(dataset, range(9000, 12_000)), n_draws=12)
    assert not any(row["n_read"] for row in dataset.rows)
    assert torch.equal(torch.stack([row["x"] for row in dataset.rows]), before)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_counter_in_torchscript():
    class Warming(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = zoo.mlp()
            self.step = 0

        def forward(self, x):
            self.step += 1
            return self.net(x) * self.step

    model, data = Warming(), zoo.table()
    scripted = torch.jit.script(model)
    noise = capture(scripted, data, n_draws=10, reference="draws")
    assert scripted.step == 0
    expected = capture(model.net, data, n_draws=10, reference="draws")
    np.testing.assert_allclose(noise["norm"], expected["norm"], rtol=1e-5)


def test_what_another_thread_adds_is_kept():
    replay = list(zip(*zoo.table(), strict=True))
    wanted, added = threading.Semaphore(0), threading.Semaphore(0)

    def actor():
        wanted.acquire()
        replay.append(replay[0])
        added.release()

    def loss(output, target):
        if len(replay) == 30:
            wanted.release()
            added.acquire()
        return CE(output, target)

    thread = threading.Thread(target=actor)
    thread.start()
    capture(zoo.mlp(), replay, loss, n_draws=5)
    thread.join()
    assert len(replay) == 31


def test_what_a_signal_handler_sets_is_kept():
    settings = SimpleNamespace(stop=False)

    def loss(output, target):
        if not settings.stop:
            signal.raise_signal(signal.SIGTERM)
        return CE(output, target)

    previous = signal.signal(signal.SIGTERM, lambda *_: setattr(settings, "stop", True))
    try:
        capture(zoo.mlp(), zoo.table(), loss, n_draws=5)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert settings.stop


def test_the_copies_are_freed_at_once():
    capture(
        zoo.mlp(), zoo.table()
    )  # torch's first import of its compiler keeps the callers' frames
    gc.collect()
    gc.disable()
    try:
        capture(zoo.mlp(), zoo.table())
        assert not any(type(found) is Isolation for found in gc.get_objects())
    finally:
        gc.enable()


def test_weights_too_large_to_copy_in_advance_are_not_copied_at_all(monkeypatch):
    monkeypatch.setattr(copies, "_LEAST_ROOM", 0)
    copied = []
    copy_values = TensorSnapshot.copy_values
    monkeypatch.setattr(
        TensorSnapshot, "copy_values", lambda self: copied.append(self.nbytes) or copy_values(self)
    )
    data = torch.randn(30, 1000), zoo.labels()
    capture(nn.Linear(1000, 100), data, n_draws=5, memory_budget=2e6)
    assert copied == [400]  # the bias
