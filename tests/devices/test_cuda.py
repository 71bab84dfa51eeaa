"""What only a GPU does differently."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader
from torch_geometric.data import HeteroData
from torch_geometric.loader import DataLoader as GraphLoader

from sgnstats.capture.costs import Costs
from tests.capture import zoo
from tests.capture.calls import CE, PATHS, capture
from tests.device import DEVICE
from tests.oracle import check, noise_vectors


def test_a_gnn_with_rms_norm_keeps_its_receptive_fields():
    model = zoo.Net(
        lambda m, x, edges: m.b(m.norm(m.a(x, edges)), edges),
        a=gnn.GCNConv(5, 8),
        norm=zoo.scaled(nn.RMSNorm(8, 1e-6)),
        b=gnn.GCNConv(8, 3),
    )
    model.forward = lambda x, edge_index: model.run(model, x, edge_index)
    data = zoo.nodes()
    noise, looped = (capture(model, data, n_draws=9, method=name) for name in ("gram", "loop"))
    assert noise.attrs["method_reason"].endswith("receptive fields")
    np.testing.assert_allclose(noise["layer_norm"], looped["layer_norm"], rtol=1e-4)


# TF32


SWITCHES = """
import torch
from sgnstats.capture.isolation.settings import eager_and_exact
b = torch.backends
leaves = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn

def readings():
    values = [switch.fp32_precision for switch in (b, b.cudnn, b.mkldnn.matmul, *leaves)]
    for older in ("b.cudnn.allow_tf32", "b.cuda.matmul.allow_tf32", "torch.get_float32_matmul_precision()"):
        try:
            values.append(eval(older))
        except RuntimeError:
            values.append("disagrees")
    return values

for setting in (
    "b.fp32_precision = 'ieee'",
    "b.fp32_precision = 'none'",
    "b.cudnn.allow_tf32 = False",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'; b.cudnn.allow_tf32 = True",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
):
    exec(setting)
    before = readings()
    with eager_and_exact(torch.device("cuda")):
        with b.cudnn.flags(enabled=False):
            pass
        assert all(switch.fp32_precision in ("ieee", "none") for switch in leaves), setting
        assert readings()[-3:] == [False, False, "highest"], setting
    assert readings() == before, (setting, before, readings())
    if setting == "b.fp32_precision = 'tf32'":  # what followed this switch still does
        b.fp32_precision = "ieee"
        assert [switch.fp32_precision for switch in leaves] == ["ieee"] * 3
"""


def test_the_tf32_switches_are_off_in_both_forms_and_are_put_back():
    """In a process of its own, since torch has no way back to their first state."""
    subprocess.run([sys.executable, "-c", SWITCHES], check=True)


@pytest.mark.parametrize("method", PATHS)
def test_tf32_does_not_reach_the_numbers_of_a_model_that_sets_cudnn_flags(method):
    def run(m, x):
        with torch.backends.cudnn.flags(enabled=False):
            x = x.tanh()
        return m.b(m.a(x).tanh().flatten(1))

    model = zoo.Net(run, a=nn.Conv2d(64, 64, 3), b=nn.Linear(64 * 36, 3))
    torch.set_float32_matmul_precision("high")
    try:
        check(model, CE, (torch.randn(30, 64, 8, 8), zoo.labels()), method=method)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.backends.cudnn.allow_tf32


# Recurrent layers


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_that_runs_across_the_batch_couples_it(kind):
    model = zoo.Net(lambda m, x: m.b(m.a(x)[0][:, -1]), a=kind(6, 5), b=nn.Linear(5, 3))
    noise = check(model, CE, zoo.sequences(), "draws")
    assert "couples the examples" in noise.attrs["reference_reason"]


def with_dropout(kind):
    return zoo.Net(
        lambda m, x: m.b(m.a(x)[0][:, -1]),
        a=kind(6, 5, 2, batch_first=True, dropout=0.5),
        b=nn.Linear(5, 3),
    ).to(DEVICE)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_dropout_is_seeded_by_the_draw(kind):
    model, data = with_dropout(kind), zoo.sequences()
    first, second = (capture(model, data, n_draws=8, separate=True) for _ in range(2))
    assert "random" in first.attrs["reference_reason"]
    assert (first["mask_norm"] > 0).all()
    np.testing.assert_allclose(first["norm"], second["norm"], rtol=1e-5)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_training_draws_the_same_recurrent_masks_after_a_capture(dtype):
    model, (x, y) = with_dropout(nn.LSTM), zoo.sequences()

    def second_step(between):
        torch.manual_seed(1)
        model(x.to(DEVICE))
        between()
        return model(x.to(DEVICE))

    measured = second_step(lambda: capture(model, (x, y), n_draws=4, dtype=dtype))
    assert torch.equal(measured, second_step(lambda: None))
    assert torch.backends.cudnn.enabled


def packed(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


@pytest.mark.parametrize("packs", ["the model", "the collate_fn"])
def test_packed_sequences(packs):
    def run(m, x, lengths=None):
        return m.b(m.a(x if lengths is None else packed(x, lengths))[1][0])

    def collate(items):
        x, lengths, y = torch.utils.data.default_collate(items)
        return packed(x, lengths), y

    model = zoo.Net(run, a=nn.GRU(6, 5), b=nn.Linear(5, 3))
    x, y = zoo.sequences()
    data = x, torch.randint(1, 5, (30,)), y
    loader = DataLoader(list(zip(*data, strict=True)), 6, collate_fn=collate)
    assert_as_tensors(
        capture(model, data if packs == "the model" else loader, n_draws=8), model, data
    )


# Batches that are no tuples


def assert_as_tensors(noise, model, data, forward=None):
    batches = noise["batch"].values
    exact = noise_vectors(model, CE, data, batches, noise.attrs["reference"], forward)
    np.testing.assert_allclose(noise["norm"], np.linalg.norm(exact, axis=1), rtol=1e-4)


@dataclass(frozen=True)
class Frozen:
    inputs: dict
    y: torch.Tensor


class Movable:
    def __init__(self, inputs, y):
        self.inputs, self.y = inputs, y

    def to(self, device):
        return Movable({"x": self.inputs["x"].to(device)}, self.y.to(device))


@pytest.mark.parametrize("kind", [Frozen, Movable])
def test_a_batch_of_the_users_own_class(kind):
    def collate(items):
        x, y = torch.utils.data.default_collate(items)
        return kind({"x": x}, y)

    model, data = zoo.mlp(), zoo.table()
    loader = DataLoader(list(zip(*data, strict=True)), 6, collate_fn=collate)
    noise = capture(model, loader, n_draws=8, forward=lambda m, b: (m(b.inputs["x"]), b.y))
    assert_as_tensors(noise, model, data)


def test_a_batch_of_heterogeneous_graphs():
    model, (x, y) = zoo.mlp(), zoo.table()
    graphs = [HeteroData(paper={"x": x[i : i + 1], "y": y[i : i + 1]}) for i in range(30)]
    noise = capture(
        model,
        GraphLoader(graphs, 6),
        n_draws=8,
        forward=lambda m, batch: (m(batch["paper"].x), batch["paper"].y),
    )
    assert_as_tensors(noise, model, (x, y))
    assert all(graph["paper"].x.is_cpu for graph in graphs)


# Memory


@pytest.mark.parametrize("method", ["vectorised", "loop"])
def test_data_above_the_budget_is_sent_batch_by_batch(method):
    check(zoo.mlp(), CE, zoo.table(20_000), method=method, memory_budget=2e6)


def fitting(n_examples, error=torch.OutOfMemoryError):
    """A model that runs out of memory on more than so many examples."""

    def run(m, x):
        if len(x) > n_examples and x.dtype == torch.float32:  # the oracle has room
            if x.is_cuda:
                x.new_empty(1 << 40)
            raise error
        return m.b(m.a(x).tanh())

    return zoo.pair(run)


@pytest.mark.parametrize("method", ["auto", *PATHS])
@pytest.mark.parametrize(("batch_size", "room"), [(5, 5), (6, 12), (10, 10)])
def test_after_running_out_of_memory_no_pass_is_larger_than_a_batch(batch_size, room, method):
    noise = check(fitting(room), CE, zoo.table(), batch_size=batch_size, method=method)
    assert "example_norm" in noise


@pytest.mark.parametrize("loss", [CE, lambda output, target: CE(output, target)])
@pytest.mark.parametrize("batch_size", [1, 2, 4, 5, 6])
def test_large_examples_never_run_above_the_batch_size(batch_size, loss):
    """One example's activations take more than the budget."""
    sizes = []

    def run(m, x):
        sizes.append(len(x))
        return m.b(m.a(x)[:, None].expand(-1, 20_000, -1).tanh().mean(1))

    options = {"batch_size": batch_size, "memory_budget": 6e5, "n_draws": 3}
    noise = capture(zoo.pair(run), zoo.table(), loss, **options)
    assert max(sizes) == batch_size
    assert "example_norm" in noise, noise.attrs["example_reason"]
    assert noise.attrs["reference"] == ("full" if batch_size >= 5 else "draws")


@pytest.mark.parametrize(("batch_size", "room"), [(1, 1), (4, 6)])
def test_running_out_of_memory_beyond_a_tiny_batch_is_named(batch_size, room):
    model, data = fitting(room), zoo.table()
    with pytest.warns(RuntimeWarning, match="ran out of memory"):
        noise = check(model, CE, data, "draws", batch_size=batch_size)
    assert noise.attrs["reference_reason"] == "the device ran out of memory"
    with pytest.raises(MemoryError, match="reference='draws'"):
        capture(model, data, batch_size=batch_size, reference="full")


def test_apples_way_of_running_out_of_memory_is_known():
    error = RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GiB)")
    check(fitting(8, error), CE, zoo.table(), batch_size=8)


def test_running_out_of_memory_on_a_real_batch_is_torchs_own_error():
    with pytest.raises(torch.OutOfMemoryError):
        capture(fitting(5), zoo.table())


@pytest.fixture
def free_memory(monkeypatch):
    """Sets what the device says that it has free."""

    def set_to(size):
        backend = torch.get_device_module(DEVICE)
        monkeypatch.setattr(backend, "mem_get_info", lambda device: (size, 10**11), raising=False)
        for name in ("memory_reserved", "memory_allocated"):
            monkeypatch.setattr(backend, name, lambda device: 0, raising=False)

    return set_to


def test_a_path_keeps_to_the_free_memory(free_memory):
    model, data = zoo.mlp(), zoo.table(5000)
    free_memory(10**8)
    for budget in (None, 4e9):
        with pytest.raises(ValueError, match=r"leaves 0\.04\d* GB"):
            capture(model, data, method="gram", memory_budget=budget)
    with pytest.raises(MemoryError, match=r"half of the device's free memory \(0.05 GB\)"):
        capture(model, data, n_draws=10**6)


def test_the_default_budget_is_half_of_the_free_memory(free_memory):
    """The Gram matrix of so many examples would take 115 GB."""
    model, data = zoo.mlp(), zoo.table(60_000)
    free_memory(60 * 10**9)
    with pytest.raises(ValueError, match="leaves 30 GB"):
        capture(model, data, method="gram")
    with pytest.raises(ValueError, match="leaves 2 GB"):
        capture(model, data, method="gram", memory_budget=2e9)


@pytest.mark.parametrize(("capability", "ratio"), [((9, 0), 2), ((8, 9), 64)], ids=["H100", "4090"])
def test_float64_is_priced_by_the_card(capability, ratio, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    card = torch.device("cuda", 100 + ratio)  # prices are remembered by device
    single, double = (Costs.on(card, dtype) for dtype in (torch.float32, torch.float64))
    assert double.product == single.wide_product == ratio * single.product
    by_lookups, by_counts = single.gram_draw(1000, 256)
    assert (by_counts < by_lookups) == (ratio == 2)
