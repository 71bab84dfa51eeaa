"""What only a GPU does differently. Most of these tests run on the host as well."""

import subprocess
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader as GraphLoader

from tests.capture import zoo
from tests.capture.calls import CE, PATHS, capture
from tests.device import DEVICE
from tests.oracle import check, noise_vectors

needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="SGNSTATS_TEST_DEVICE is not cuda")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def graph():
    edges = torch.randint(30, (2, 120))
    return Data(torch.randn(30, 5), edges, y=zoo.labels(), train_mask=torch.arange(30) < 20)


def on_graph(model, graph):
    return model(graph.x, graph.edge_index)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("method", PATHS)
@pytest.mark.parametrize("name", ["mlp", "embedding", "conv1d", "graph"])
def test_deterministic_mode(name, method):
    if name == "graph":
        model, data, call = gnn.GCN(5, 8, 2, 3), graph(), on_graph
    else:
        model, data, call = *(make() for make in zoo.WITH_SITES[name]), None
    first, second = (check(model, CE, data, call=call, method=method) for _ in range(2))
    assert "example_norm" in first
    assert first.equals(second)


def test_a_gnn_with_rms_norm_keeps_its_receptive_fields():
    model = zoo.Net(
        lambda m, x, edges: m.b(m.norm(m.a(x, edges)), edges),
        a=gnn.GCNConv(5, 8),
        norm=zoo.scaled(nn.RMSNorm(8, 1e-6)),
        b=gnn.GCNConv(8, 3),
    )
    model.forward = lambda x, edge_index: model.run(model, x, edge_index)
    data = graph()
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


def fitting(n_examples):
    """A model that runs out of memory on more than so many examples."""

    def run(m, x):
        if len(x) > n_examples:
            if x.is_cuda:
                x.new_empty(1 << 40)
            raise torch.OutOfMemoryError
        return m.b(m.a(x).tanh())

    return zoo.pair(run)


@pytest.mark.parametrize(("batch_size", "room"), [(1, 1), (6, 6), (6, 12)])
def test_running_out_of_memory_beyond_the_batch_size_is_named(batch_size, room):
    model, data = fitting(room), zoo.table()
    with pytest.warns(RuntimeWarning, match="ran out of memory"):
        noise = check(model, CE, data, "draws", batch_size=batch_size)
    assert noise.attrs["reference_reason"] == "the device ran out of memory"
    with pytest.raises(MemoryError, match="reference='draws'"):
        capture(model, data, batch_size=batch_size, reference="full")


def test_running_out_of_memory_on_a_real_batch_is_torchs_own_error():
    with pytest.raises(torch.OutOfMemoryError):
        capture(fitting(5), zoo.table())


@needs_cuda
def test_a_path_keeps_to_the_free_memory(monkeypatch):
    model, data = zoo.mlp(), zoo.table(5000)
    assert capture(model, data, method="gram").attrs["method"] == "gram"
    torch.cuda.empty_cache()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**8, 10**11))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    with pytest.raises(ValueError, match=r"leaves 0\.05 GB"):
        capture(model, data, method="gram")


# Waiting for the device


def n_waits(*arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            capture(*arguments, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)


@needs_cuda
@pytest.mark.parametrize("kind", [*PATHS, "dropout", "batch norm", "data set"])
def test_no_draw_waits_for_the_device(kind):
    """The model is so large that the loop reduces only a few draws at a time."""
    middle = {"dropout": nn.Dropout(), "batch norm": nn.BatchNorm1d(2000)}.get(kind, nn.Tanh())
    model, data = zoo.mlp(middle, nn.Linear(2000, 2000), width=2000).to(DEVICE), zoo.table()
    if kind == "data set":
        data = list(zip(*data, strict=True))
    options = {"method": kind if kind in PATHS else "loop", "examples": 0, "coordinates": 5}
    few, many = (n_waits(model, data, n_draws=n, n_projections=2, **options) for n in (20, 420))
    assert few > 0
    assert many - few < 10  # the largest draw is checked only if it is not the first
