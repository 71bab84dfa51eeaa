"""With any one rule wrong, the check keeps the result right; and it costs about four steps."""

import random
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn

import sgnstats as sgn
from sgnstats.capture.check import Check
from sgnstats.capture.paths import plan
from sgnstats.capture.per_example import layers, receptive
from sgnstats.capture.per_example.factors import Dense, Lookup
from sgnstats.capture.trace import dependence, separability
from tests.capture import zoo
from tests.capture.calls import CE, capture
from tests.capture.per_example.test_graphs import graph, on_edges
from tests.device import DEVICE, IS_STAND_IN
from tests.oracle import check


def others(h):
    return torch.arange(len(h), device=h.device).roll(1)


def put(h):
    out = torch.zeros_like(h)
    out[others(h)] = h
    return out


def aligned(h):
    """The CTC loss of a sequence whose time axis is the batch, once for each example."""
    n = len(h)
    scores = h.log_softmax(1)[:, None].expand(n, n, -1)
    targets = torch.ones(n, 1, dtype=torch.int64, device=h.device)
    return F.ctc_loss(scores, targets, [n] * n, [1] * n, reduction="none")


# For each rule, a layer that mixes the examples through that rule's operator alone.
MIXERS = {
    "entrywise": lambda h: h * h[0],
    "_along_axes": lambda h: 5 * h.softmax(0),
    "_layer_norm": lambda h: F.layer_norm(h, h.shape),
    "_matrix_product": lambda h: h.new_ones(len(h), len(h)).tril() @ h,
    "_vector_product": lambda h: (h.new_ones(len(h), len(h)).tril() @ h[:, 0])[:, None].expand(
        -1, 5
    ),
    "_sample_wise": lambda h: F.avg_pool2d(h[None, None], 3, 1, 1)[0, 0],
    "_group_norm": lambda h: F.group_norm(h[None], 1)[0],
    "_batch_norm": lambda h: F.batch_norm(h, None, None, training=True),
    "_attention": lambda h: F.scaled_dot_product_attention(*[h[None, None]] * 3)[0, 0],
    "_recurrent": None,
    "_fused_cell": None,
    "_recurrent_stack": None,
    "_linear": None,
    "_bags": lambda h: F.embedding_bag(others(h)[:, None], h),
    "_ctc": lambda h: h * aligned(h)[:, None],
    "_moved": lambda h: h.roll(1, 0),
    "_select": lambda h: h.index_select(0, others(h)),
    "_gather": lambda h: h.gather(0, others(h)[:, None].expand_as(h)),
    "_index": lambda h: h[others(h)],
    "_scatter": lambda h: torch.zeros_like(h).index_add(0, others(h), h),
    "_put": put,
}
# The mixers that have weights, by the device that has their operator: an LSTM whose time axis is
# the batch, and a cell that is given another example's state.
RECURRENT = {
    ("_recurrent", "cpu"): lambda: zoo.Net(lambda m, h: m.a(h[:, None])[0][:, 0], a=nn.LSTM(5, 5)),
    ("_fused_cell", "cuda"): lambda: zoo.Net(
        lambda m, h: m.a(h, (h, h[others(h)]))[0], a=nn.LSTMCell(5, 5)
    ),
}


def says_rows_keep_apart(call, bits):
    """The worst that a rule can get wrong."""

    def rows(result):
        if bits.n not in result.shape:
            return np.zeros((), np.uint8)
        trailing = result.ndim - 1 - list(result.shape).index(bits.n)
        return separability.bit(np.arange(bits.n)).reshape(-1, *[1] * trailing)

    return [rows(result) for result in call.outputs]


def test_each_dependence_rule_has_a_mixer():
    assert {rule.__name__ for rule in dependence.RULES.values()} == set(MIXERS)


@pytest.mark.parametrize("name", MIXERS)
def test_a_wrong_dependence_rule(name, monkeypatch):
    def rule_for(call):
        rule = dependence.rule_for(call)
        is_mixer = rule.__name__ == name and call.outputs[0].ndim and call.within != "cross_entropy"
        return says_rows_keep_apart if is_mixer else rule

    has_mixer = MIXERS[name] or (name, DEVICE.type) in RECURRENT
    if not has_mixer or (name == "_attention" and IS_STAND_IN):
        pytest.skip("this device does not use the operator")
    mixer = MIXERS[name] or RECURRENT[name, DEVICE.type]()

    def run(m, x):
        return m.b(m.mix(m.a(x)))

    model = zoo.Net(run, a=nn.Linear(5, 5), mix=mixer, b=nn.Linear(5, zoo.N))
    monkeypatch.setattr(separability, "rule_for", rule_for)
    # Each has its own label: two examples that shared one could swap features unnoticed.
    data = torch.randn(zoo.N, 5), torch.arange(zoo.N)
    noise = check(model, CE, data, "draws", n_draws=100)
    assert noise.attrs["method"] == "loop"
    assert "differs from the sum of its examples" in noise.attrs["method_reason"]


def test_a_wrong_rule_for_criteria(monkeypatch):
    monkeypatch.setattr(
        separability, "criterion_terms", lambda call, bits: separability.bit(np.arange(bits.n))
    )

    def loss(output, target):
        return F.mse_loss(output, output.flip(0).detach())

    noise = check(zoo.mlp(), loss, zoo.table(), "draws", n_draws=100)
    assert "differs from the sum of its examples" in noise.attrs["method_reason"]


@pytest.fixture
def sharing_is_free(monkeypatch):
    """These models are so small that the plan would not bother to share work."""
    sharing = plan._sharing
    monkeypatch.setattr(plan, "_sharing", lambda job, names, allowed: sharing(job, names, np.inf))


LAYER_MODELS = {
    "Addmm": "mlp",
    "Mm": "x @ W",
    "Div": "scaled",
    "Convolution": "conv",
    "Embedding": "embedding",
    "NativeLayerNorm": "layer norm",
    "NativeGroupNorm": "conv, reflected",
    "NativeBatchNorm": "batch norm, eval",
}


@pytest.mark.usefixtures("sharing_is_free")
@pytest.mark.parametrize("factor", [0, 1.01, -1])
@pytest.mark.parametrize("node", LAYER_MODELS)
def test_a_wrong_layer_rule(node, factor, monkeypatch):
    model, data = zoo.WITH_SITES[LAYER_MODELS[node]]
    assert check(model(), CE, data()).attrs["method"] in ("gram", "factored")
    rule = layers.RULES[node]

    def wrong(*arguments):
        block = rule(*arguments)
        if isinstance(block, Dense):
            return Dense(block.values * factor)
        if isinstance(block, Lookup):
            return replace(block, vectors=block.vectors * factor)
        return replace(block, left=block.left * factor)

    monkeypatch.setitem(layers.RULES, node, wrong)
    noise = check(model(), CE, data(), "draws")
    assert noise.attrs["method"] == "loop"
    assert "differs from a plain backward pass" in noise.attrs["method_reason"]
    assert noise.attrs["example_method"].endswith("one by one")
    with pytest.raises(ValueError, match="differs from a plain backward pass"):
        capture(model(), data(), method="gram")


@pytest.mark.usefixtures("sharing_is_free")
def test_a_wrong_row_rule_on_a_graph(monkeypatch):
    rule = receptive.row_gradient
    monkeypatch.setattr(receptive, "row_gradient", lambda *arguments: 1.01 * rule(*arguments))
    noise = check(gnn.GCN(5, 6, 2, 3), CE, graph(), "draws", call=on_edges)
    assert noise.attrs["method"] == "loop"


def test_on_a_graph_the_check_does_not_reuse_the_recorded_pass():
    """Under the tape this model computes something else, as with a faulty rewrite."""

    def run(m, x, edge_index):
        return m.net(x, edge_index) * (1.5 if torch._C._len_torch_dispatch_stack() else 1)

    model = zoo.Net(run, net=gnn.GCN(5, 6, 2, 3))
    assert check(model, CE, graph(), "draws", call=on_edges, n_draws=300).attrs["method"] == "loop"


@pytest.mark.usefixtures("sharing_is_free")
def test_one_wrong_draw_is_enough_if_it_is_the_largest(monkeypatch):
    draws = Check.draws

    def spoil_one(self, measurement, path):
        if path != "loop":
            measurement.draws[0].squares[17] *= 100
        draws(self, measurement, path)

    monkeypatch.setattr(Check, "draws", spoil_one)
    assert (
        "draw 17" in check(zoo.mlp(), CE, zoo.table(), "draws", n_draws=40).attrs["method_reason"]
    )


def test_draws_that_do_not_scatter_about_the_full_gradient(monkeypatch):
    """A coupling on rare examples, which the analysis is made to miss, and so do the halves."""
    monkeypatch.setattr(separability.Separability, "require", lambda self, loss: None)
    x, y = zoo.table(400)
    x[:, 0] = 0
    x[200:230, 0] = 1
    batches = capture(zoo.mlp(), (x, y), n_draws=2000, rng=1)["batch"].values
    assert not x[batches[0], 0].any()
    model = zoo.Net(lambda m, x: m.net(x) + 3 * x[:, 0].amax() * m.shift, net=zoo.mlp())
    model.shift = nn.Parameter(torch.zeros(3))

    def loss(output, target):
        return CE(output, target) + output.mean()

    noise = capture(model, (x, y), loss, method="loop", n_draws=2000, rng=1)
    assert "do not scatter about" in noise.attrs["reference_reason"]


def test_an_outlier_that_no_draw_holds_is_no_alarm():
    x, y = torch.randn(5000, 5), torch.randn(5000, 3)
    drawn = capture(nn.Linear(5, 3), (x, y), nn.MSELoss(), n_draws=100)["batch"]
    outlier = np.setdiff1d(np.arange(5000), drawn)[0]
    y[outlier] = 1e6
    noise = capture(nn.Linear(5, 3), (x, y), nn.MSELoss(), method="loop", n_draws=100)
    assert not (noise["batch"] == outlier).any()
    assert noise.attrs["reference"] == "full"


@pytest.mark.parametrize("fresh", [np.random.default_rng, random.Random, random.SystemRandom])
def test_a_generator_without_a_seed_is_randomness_however_rarely_it_acts(fresh):
    model = zoo.pair(lambda m, x: m.b(m.a(x) * (fresh().random() > 1e-9)))
    assert "is random" in capture(model, zoo.table(), n_draws=30).attrs["reference_reason"]


def test_what_is_out_of_reach_is_named():
    model = zoo.pair(lambda m, x: m.b(m.a(x) * (1 + time.perf_counter_ns() % 997 / 997)))
    with pytest.warns(RuntimeWarning, match="cannot reach"):
        noise = capture(model, zoo.table(), n_draws=30, separate=True)
    assert (noise.attrs["method"], noise.attrs["reference"]) == ("loop", "draws")
    assert "does not give the same gradient twice" in noise.attrs["method_reason"]
    assert noise["mask_variance"] > 0


def test_the_check_runs_three_batches():
    plain = []

    def count(module, inputs):
        if not torch._C._len_torch_dispatch_stack():
            plain.append(len(inputs[0]))

    model = zoo.mlp()
    model.register_forward_pre_hook(count)
    capture(model, zoo.table(200), method="gram", batch_size=16)
    assert sorted(plain) == [2, 7, 7, 16, 16]
    plain.clear()
    model = gnn.GCN(5, 6, 2, 3)
    model.register_forward_pre_hook(count)
    sgn.capture_noise(model, CE, graph(), batch_size=6, method="gram", rng=0)
    assert len(plain) == 2  # and two backward passes for the halves
