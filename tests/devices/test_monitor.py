"""On a device, the monitor gives the host's numbers, and waits a few times in a measured step."""

import copy

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric.data import Batch, Data

import sgnstats as sgn
from sgnstats.capture.monitor import cost, rows, terms
from tests.capture import zoo
from tests.capture.monitor.runs import CE, assert_step, on_device, own_gradients, watched
from tests.capture.monitor.test_models import MODELS, in_order, last_token
from tests.capture.zoo import Net
from tests.device import DEVICE, IS_STAND_IN
from tests.oracle import gradients
from tests.standin import rules as stand_in_rules
from tests.standin import twins
from tests.standin.memory import aten


def assert_right(model, batch, forward=None):
    """One step, which is both checked against its gradient and measured."""
    exact = own_gradients(model, batch, forward=forward)
    noise = watched(model, batch, n_steps=1)
    assert "unmeasured" not in noise.attrs
    assert_step(noise, model, exact)


def of_the_zoo(name, size=4):
    make_model, make_data = MODELS[name]
    return make_model(), [part[:size] for part in make_data()]


@pytest.mark.parametrize(
    "name", ["mlp", "conv", "embedding", "tied", "attention", "prelu", "gru", "lstm", "experts"]
)
def test_the_hosts_numbers(name, rules):
    assert_right(*of_the_zoo(name))


@pytest.mark.parametrize("width", [3, 48], ids=["written out", "from factors"])
def test_terms_that_nearly_cancel(width, rules):
    """Two positions with opposite δ, whose inputs differ in the third digit."""

    def run(m, x):
        one, other = m.a(x).unbind(1)
        return (one - other)[:, :3]

    model = Net(run, a=nn.Linear(width, width, bias=False))
    x = torch.randn(4, 1, width) + 3e-3 * torch.randn(4, 2, width)
    assert_right(model, [x, zoo.labels(4)])


def in_graphs(m, graphs):
    nodes = graphs.x
    for layer in m.layers:
        nodes = m.norm(layer(nodes, graphs.edge_index)).tanh()
    return m.head(gnn.global_add_pool(nodes, graphs.batch, graphs.num_graphs))


def graph_net(depth, norm=None):
    layers = nn.ModuleList(gnn.GINConv(nn.Linear(5, 5), train_eps=True) for _ in range(depth))
    return Net(in_graphs, layers=layers, norm=norm or nn.LayerNorm(5), head=nn.Linear(5, 3))


def graphs(sizes=(3, 7, 4, 2)):
    return [Data(torch.randn(n, 5), torch.randint(n, (2, 2 * n)), y=zoo.labels(1)) for n in sizes]


def graph_loss(model, batch):
    return CE(model(batch), batch.y)


@pytest.mark.parametrize("is_padded", [True, False])
def test_graphs_of_several_sizes(is_padded, rules, monkeypatch):
    if not is_padded:
        monkeypatch.setattr(rows, "workspace", lambda device: 0)
    model = graph_net(1)
    data = graphs((40, 1, 2, 1, 1, 2))
    exact = gradients(model, CE, data, np.arange(6)[:, None], Net.__call__)
    assert_step(watched(model, [Batch.from_data_list(data)], graph_loss, n_steps=1), model, exact)


def test_the_halves_of_a_batch_of_graphs(rules):
    model = graph_net(1, nn.BatchNorm1d(5))
    data = graphs()
    one, other = gradients(model, CE, data, np.arange(4).reshape(2, 2), Net.__call__)
    noise = watched(model, [Batch.from_data_list(data)], graph_loss, n_steps=1)
    np.testing.assert_allclose(noise["trace"], np.sum((one - other) ** 2), rtol=1e-4)


@pytest.mark.parametrize("name", ["mlp", "embedding", "conv"])
def test_precondition(name, rules):
    model, batch = of_the_zoo(name)
    x, y = on_device(batch)
    optimizer = torch.optim.RMSprop(model.to(DEVICE).parameters(), lr=0, eps=1e-3)
    with sgn.NoiseMonitor(model, optimizer, every=[1], precondition=True) as monitor:
        for _ in range(2):
            states = copy.deepcopy(list(optimizer.state.values()))
            optimizer.zero_grad()
            CE(model(x), y).backward()
            optimizer.step()
    scaling = torch.cat([1 / (s["square_avg"].flatten().sqrt() + 1e-3) for s in states])
    exact = own_gradients(model.cpu(), batch) * scaling.cpu().numpy()
    assert_step(monitor.to_dataset().isel(step=0), model, exact)


def test_dropout(rules):
    model = zoo.pair(lambda m, x: m.b(m.drop(m.a(x)))).to(DEVICE)
    model.drop = nn.Dropout(0.5)
    outputs = []
    model.drop.register_forward_hook(lambda _, __, output: outputs.append(output.detach().cpu()))
    batch = zoo.table()
    noise = watched(model, batch, n_steps=1)
    masks = 2.0 * (outputs[0] != 0)
    exact = own_gradients(
        model.cpu(), [batch[0], masks, batch[1]], forward=lambda m, b: (m.b(m.a(b[0]) * b[1]), b[2])
    )
    assert_step(noise, model, exact)


@pytest.fixture
def by_rules_alone(monkeypatch):
    """Without a rule, an operator would be run backwards for each example."""
    monkeypatch.delattr(terms, "by_own_backward")


@pytest.mark.usefixtures("by_rules_alone")
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_fused_cells(cell):
    def run(m, x):
        state = None
        for inputs in x.unbind(1):
            state = m.cell(inputs, state)
        return m.head(state[0] if cell is nn.LSTMCell else state)

    assert_right(Net(run, cell=cell(6, 4), head=nn.Linear(4, 3)), [p[:4] for p in zoo.sequences()])


def rms_norm(m, x):
    return m.b(m.norm(m.a(x)).mean(1))


def cudnn_batch_norm(m, x):
    norm = m.norm
    state = (
        norm.weight,
        norm.bias,
        norm.running_mean,
        norm.running_var,
        norm.training,
        0.1,
        norm.eps,
    )
    hidden = m.a(x).mT
    normalised = norm(hidden) if x.is_cpu else aten.cudnn_batch_norm(hidden, *state)[0]
    return m.b(normalised.tanh().mean(2))


def biased_attention(m, x):
    heads = [part.unflatten(2, (2, 2)).transpose(1, 2) for part in m.a(x).chunk(3, 2)]
    bias = m.bias.expand(len(x), -1, -1, -1)
    if x.is_cpu:
        mixed = nn.functional.scaled_dot_product_attention(*heads, bias)
    else:
        mixed = aten._scaled_dot_product_efficient_attention(*heads, bias, True)[0]
    return m.b(mixed.mean(2).flatten(1))


def with_norm(run, norm):
    return Net(run, a=nn.Linear(6, 4), norm=norm, b=nn.Linear(4, 3))


FUSED = {
    "RMSNorm": lambda: with_norm(rms_norm, nn.RMSNorm(4)),
    "batch norm": lambda: with_norm(cudnn_batch_norm, nn.BatchNorm1d(4).eval()),
    "attention": lambda: Net(
        biased_attention,
        a=nn.Linear(6, 12),
        bias=nn.Parameter(torch.randn(1, 2, 4, 4)),
        b=nn.Linear(4, 3),
    ),
    "last token": lambda: Net(last_token, a=nn.Linear(6, 5), b=nn.Linear(5, 3)),
}


@pytest.mark.usefixtures("fused_kernels", "by_rules_alone")
@pytest.mark.parametrize("size", [4, 7])
@pytest.mark.parametrize("name", [*FUSED, "tied", "vision transformer", "frames, time first"])
def test_the_operators_of_cuda_and_mps(name, size):
    if name in FUSED:
        assert_right(FUSED[name](), [part[:size] for part in zoo.sequences()])
    else:
        assert_right(*of_the_zoo(name, size))


@pytest.mark.usefixtures("fused_kernels")
def test_cudnns_batch_norm_couples_the_examples():
    model = with_norm(cudnn_batch_norm, nn.BatchNorm1d(4))
    batch = zoo.sequences()
    one, other = gradients(model, CE, batch, np.arange(30).reshape(2, 15))
    noise = watched(model, batch, n_steps=1)
    np.testing.assert_allclose(noise["trace"], 7.5 * np.sum((one - other) ** 2), rtol=1e-4)


@pytest.mark.usefixtures("fused_kernels")
def test_a_linear_layer_whose_weight_is_the_batch_couples_the_examples():
    def loss(model, x, y):
        return in_order(nn.functional.linear(model(x), model(x.flip(1))))

    assert (
        "interact" in watched(zoo.mlp(), zoo.table(), loss, n_steps=1).attrs["noise_scale_reason"]
    )


@pytest.mark.usefixtures("fused_kernels")
@pytest.mark.parametrize("is_first", [True, False], ids=["on the data", "after a layer"])
def test_the_lstm_of_mps_with_as_many_layers_as_examples(is_first):
    def run(m, x):
        x = x if is_first else m.a(x)
        zeros = [x.new_zeros(2, len(x), 5)] * 2
        settings = True, 2, 0.0, True, False, True
        lstm = torch.lstm if x.is_cpu else aten._lstm_mps
        return m.b(lstm(x, zeros, list(m.lstm.parameters()), *settings)[1][-1])

    first = {} if is_first else {"a": nn.Linear(6, 6)}
    model = Net(run, **first, lstm=nn.LSTM(6, 5, 2), b=nn.Linear(5, 3))
    assert_right(model, [part[:2] for part in zoo.sequences()])


@pytest.mark.usefixtures("fused_kernels")
@pytest.mark.parametrize("size", [2, 4], ids=["as many as layers", "as many as steps"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_cudnns_recurrent_layers_keep_their_reserve_for_training(kind, size):
    def run(m, x):
        x = m.a(x)
        if x.is_cpu:
            return m.b(m.rnn(x)[0][:, -1])
        zeros = x.new_zeros(2, len(x), 5)
        state = (zeros, zeros, twins.LSTM) if kind is nn.LSTM else (zeros, None, twins.GRU)
        settings = 5, 0, 2, True, 0.0, True, False, [], None
        return m.b(
            aten._cudnn_rnn(x, list(m.rnn.parameters()), 4, None, *state, *settings)[0][:, -1]
        )

    model = Net(run, a=nn.Linear(6, 6), rnn=kind(6, 5, 2, batch_first=True), b=nn.Linear(5, 3))
    assert_right(model, [part[:size] for part in zoo.sequences()])


def transformer(depth, *, batch_first=True):
    def run(m, ids):
        hidden = m.embed(ids if batch_first else ids.T)
        return m.head(m.layers(hidden).mean(1 if batch_first else 0))

    layers = [nn.TransformerEncoderLayer(6, 2, 8, batch_first=batch_first) for _ in range(depth)]
    return Net(run, embed=nn.Embedding(11, 6), layers=nn.Sequential(*layers), head=nn.Linear(6, 3))


def stacked(block):
    return lambda depth: zoo.mlp(*(layer for _ in range(depth) for layer in block()))


DEEP = {
    "mlp": (stacked(lambda: [nn.Linear(8, 8), nn.PReLU()]), zoo.table),
    "batch norm": (stacked(lambda: [nn.Linear(8, 8), nn.BatchNorm1d(8)]), zoo.table),
    "conv": (lambda d: zoo.convnet(*(nn.Conv2d(4, 4, 1) for _ in range(d))), zoo.images),
    "transformer": (transformer, zoo.tokens),
    "time first": (lambda depth: transformer(depth, batch_first=False), zoo.tokens),
    "graphs": (graph_net, lambda: [Batch.from_data_list(graphs())]),
}


@pytest.mark.parametrize("name", DEEP)
def test_only_a_measured_step_waits_and_no_more_often_in_a_deeper_model(name, rules, waits):
    make_model, make_data = DEEP[name]
    batch = on_device(make_data() if name == "graphs" else [part[:4] for part in make_data()])
    loss = graph_loss if name == "graphs" else lambda m, x, y: CE(m(x), y)
    counts = {}
    for depth in (1, 1, 2):  # the first run fills the caches
        model = make_model(depth).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with sgn.NoiseMonitor(model, optimizer, every=[1], verbose=False) as monitor:
            for step in range(3):
                with waits() as places:
                    optimizer.zero_grad(set_to_none=False)
                    loss(model, *batch).backward()
                    optimizer.step()
                # To put a model back after its halves, the isolation compares each buffer.
                counts[depth, step] = sum("snapshots.py" not in place for place in places)
        assert "unmeasured" not in monitor.to_dataset().attrs
    assert counts[2, 0] == counts[2, 2] == 0
    assert counts[2, 1] == counts[1, 1] <= 12


class Products(TorchDispatchMode):
    """Notes the type and the TF32 switch of each matrix product."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (aten.mm, aten.addmm, aten.bmm):
            self.seen.append((args[-1].dtype, torch.backends.cuda.matmul.fp32_precision))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("is_mixed", [False, True], ids=["TF32", "autocast"])
def test_only_trainings_own_products_are_rounded(is_mixed):
    model = zoo.pair(lambda m, x: m.b(m.a(x.expand(2, -1, -1).transpose(0, 1))).mean(1))
    x, y = on_device(zoo.table())
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr=0)

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, is_mixed), Products() as products:
            CE(model(x), y).backward()
        optimizer.step()
        return products.seen

    torch.set_float32_matmul_precision("high")
    try:
        plain = step()
        with sgn.NoiseMonitor(model, optimizer):
            measured = step()
        assert step() == plain
    finally:
        torch.set_float32_matmul_precision("highest")
    own = [product for product in measured if product[1] == "ieee"]
    assert own
    assert all(dtype.itemsize >= 4 for dtype, _ in own)
    assert [product for product in measured if product not in own] == plain


@pytest.mark.skipif(not IS_STAND_IN, reason="the clock follows the stand-in's waits")
def test_work_that_earlier_steps_have_queued_is_not_the_monitors_cost(monkeypatch, capsys):
    clock = {"host": 0.0, "device": 0.0}
    monkeypatch.setattr(cost, "perf_counter", lambda: clock["host"])
    monkeypatch.setattr(
        stand_in_rules, "note_synchronisation", lambda: clock.update(host=max(clock.values()))
    )

    def loss(model, x, y):
        output = model(x)
        clock["host"] += 0.01
        clock["device"] = max(clock.values()) + 1  # each step takes the device a second
        return CE(output, y)

    watched(nn.Linear(5, 3), zoo.table(), loss, n_steps=24, every=3)
    assert "adds" not in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::Warning:lightning")
def test_in_lightning(rules):
    from sgnstats.capture.lightning import MonitorCallback
    from tests.capture.test_lightning import Classifier, fit, table

    batch = [part[:8] for part in table()]
    module = Classifier()
    exact = own_gradients(module.net, batch)
    callback = MonitorCallback()
    deterministic = rules == "deterministic"
    fit(module, DataLoader(TensorDataset(*batch), 8), callback, deterministic=deterministic)
    noise = callback.to_dataset().isel(step=0)
    assert noise.attrs["device"].startswith(DEVICE.type)
    assert_step(noise, module, exact)
