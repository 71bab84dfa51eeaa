"""With the operators and autograd nodes of CUDA, ROCm and mps, a capture has the host's numbers."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn

from sgnstats.capture.per_example import layers
from sgnstats.capture.per_example.nodes import kind, upstream
from sgnstats.capture.per_example.rowwise import row_gradient
from sgnstats.capture.trace.quiet import without_noise
from tests.capture import zoo
from tests.capture.calls import CE, capture
from tests.capture.per_example.test_graphs import graph, on_edges
from tests.device import IS_DEVICE
from tests.oracle import check
from tests.standin import twins

pytestmark = pytest.mark.skipif(IS_DEVICE, reason="the twins are kernels for the host")
aten = torch.ops.aten
BY_RULES = "from one backward pass"


@pytest.fixture(scope="module", autouse=True)
def _kernels_of_accelerators():
    with twins.registered(twins.KERNELS | twins.WHOLE):
        yield


def kinds(result):
    return set(map(kind, upstream(result.grad_fn)))


@pytest.mark.parametrize("method", ["gram", "factored"])
@pytest.mark.parametrize(
    "name", ["wide", "tied", "weight norm", "rms norm, sequence", "attention, time first"]
)
def test_linear_as_one_node(name, method):
    model, data = (make() for make in zoo.WITH_SITES[name])
    assert "Linear" in kinds(model(data[0]))
    assert check(model, CE, data, method=method).attrs["method_reason"].endswith(BY_RULES)


@pytest.mark.parametrize("network", [gnn.GCN, gnn.GIN, gnn.GAT])
def test_linear_as_one_node_keeps_receptive_fields(network):
    data = graph()
    model = network(data.num_features, 6, 2, 3)
    assert "Linear" in kinds(on_edges(model, data))
    noise = check(model, CE, data, call=on_edges, method="gram")
    assert noise.attrs["method_reason"].endswith("receptive fields")


def normalised_by(kernel, *options):
    def run(m, x):
        norm = m.norm
        statistics = norm.running_mean, norm.running_var
        return m.b(kernel(m.a(x), norm.weight, norm.bias, *statistics, *options, 0.1, 0.3)[0])

    parts = {"a": nn.Linear(5, 4), "norm": nn.BatchNorm1d(4), "b": nn.Linear(4, 3)}
    return zoo.settled(zoo.Net(run, **parts))


@pytest.mark.parametrize(
    "form",
    [
        (aten.cudnn_batch_norm, False),
        (aten.miopen_batch_norm, False),
        (aten._batch_norm_no_update,),
    ],
    ids=lambda form: form[0].__name__,
)
def test_batch_norm_with_running_statistics(form):
    noise = check(normalised_by(*form), CE, zoo.table(), method="gram")
    assert noise.attrs["method_reason"].endswith(BY_RULES)


@pytest.mark.parametrize(
    "form",
    [
        (aten.cudnn_batch_norm, True),
        (aten.miopen_batch_norm, True),
        (aten._native_batch_norm_legit, True),
        (aten._batch_norm_with_update,),
    ],
    ids=lambda form: form[0].__name__,
)
def test_the_examples_terms_under_batch_statistics(form):
    data = zoo.table()

    def terms(*form):
        torch.manual_seed(1)
        return capture(normalised_by(*form), data, n_draws=8)

    noise = terms(*form)
    expected = terms(aten.native_batch_norm, True)
    assert noise.attrs["example_method"] == "terms of a batch, ghost norms"
    torch.testing.assert_close(noise["example_norm"].values, expected["example_norm"].values)


def test_a_batch_norm_that_saves_its_variance_as_on_mps(monkeypatch):
    monkeypatch.setattr(layers, "_SAVE_INVERSE_STD", ())
    x = torch.randn(6, 4, 3)
    weight = torch.rand(4, requires_grad=True)
    result, _, inverse_std = aten.native_batch_norm(x, weight, None, None, None, True, 0.1, 0.3)
    inverse_std.data.copy_(x.var((0, 2), correction=0))
    delta = torch.randn_like(x)
    rows = layers.Rows(2, example=torch.arange(2), row=torch.tensor([4, 1]))
    terms = layers.RULES["NativeBatchNorm"](result.grad_fn, 1, rows.pick(delta), rows)
    normalized = F.batch_norm(x, None, None, training=True, eps=0.3)
    torch.testing.assert_close(terms.values, (delta * normalized).sum(2)[[4, 1]])


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_the_biases_of_a_fused_cell(cell):
    def run(m, x):
        layer = m.cell
        fused = aten._thnn_fused_lstm_cell if cell is nn.LSTMCell else aten._thnn_fused_gru_cell
        hidden = state = x[:, 0, :5]
        for step in x.unbind(1):
            gates = step @ layer.weight_ih.T, hidden @ layer.weight_hh.T
            results = fused(*gates, state, layer.bias_ih, layer.bias_hh)
            hidden = results[0]
            state = results[1] if cell is nn.LSTMCell else hidden
        return m.b(hidden)

    model = zoo.Net(run, cell=cell(6, 5), b=nn.Linear(5, 3))
    noise = check(model, CE, zoo.sequences(), method="gram")
    assert noise.attrs["method_reason"].endswith(BY_RULES)


def test_fused_dropout_on_some_rows():
    x = torch.randn(6, 4, requires_grad=True)
    result, mask = torch.native_dropout(x, 0.25, True)
    delta = torch.randn(2, 4)
    rows = layers.Rows(2, example=torch.arange(2), row=torch.tensor([4, 1]))
    gradient = row_gradient(result.grad_fn, 0, delta, rows)
    torch.testing.assert_close(gradient, delta * mask[[4, 1]] / 0.75)


def test_fused_dropout_is_held_constant_as_the_hosts_is():
    x = torch.randn(6, 4, requires_grad=True)
    with without_noise():
        results = torch.native_dropout(x, 0.25, True)[0], F.dropout(x, 0.25)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))


@pytest.mark.parametrize("method", ["auto", "gram"])
def test_ctc_is_separable_although_cuda_asks_which_kernel_to_take(method):
    def run(m, x):
        scores = m.a(x).log_softmax(-1).transpose(0, 1)
        for asks in (aten._use_cudnn_ctc_loss, aten._use_miopen_ctc_loss):
            assert not asks(scores, torch.ones(1), [4], [1], 0)
        return scores

    def loss(scores, targets):
        lengths = (targets > 0).sum(1)
        return F.ctc_loss(scores, targets, torch.full_like(lengths, 4), lengths)

    targets = torch.stack([1 + zoo.labels(), zoo.labels()], 1)
    check(zoo.Net(run, a=nn.Linear(6, 4)), loss, (zoo.sequences()[0], targets), method=method)


@pytest.mark.parametrize("method", ["auto", "gram"])
@pytest.mark.parametrize("options", [{"mode": "max"}, {"sparse": True, "padding_idx": 2}])
def test_bags_of_one_length_are_separable(options, method):
    model = nn.Sequential(nn.EmbeddingBag(11, 6, **options), nn.Linear(6, 3))
    assert "example_norm" in check(model, CE, zoo.tokens(), method=method)
