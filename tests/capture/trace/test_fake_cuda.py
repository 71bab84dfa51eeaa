"""Common layers take the same path on CUDA as on the host, as far as fake tensors can show.

A fake tensor has a device and a shape but no values, and torch picks its operators as for that
device. Where it would ask the card first, the operators are named here.
"""

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from sgnstats.capture.per_example.cells import is_cell_bias
from sgnstats.capture.per_example.layers import RULES
from sgnstats.capture.per_example.nodes import is_leaf, kind, leaf_of, upstream
from sgnstats.capture.trace import dependence
from sgnstats.capture.trace.separability import Separability, bit
from sgnstats.capture.trace.tape import Tape, describe, storage
from tests.capture.zoo import Net
from tests.standin import twins

# Autograd aborts unless CUDA is the accelerator, and torch can do without a driver or has one.
CAN_FAKE_CUDA = torch.accelerator.current_accelerator() == torch.device("cuda") and (
    hasattr(torch._C, "_ensureCUDADeviceGuardSet") or torch.cuda.is_available()
)
pytestmark = [
    pytest.mark.skipif(not CAN_FAKE_CUDA, reason="autograd cannot run on fake CUDA tensors here"),
    pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor"),
    pytest.mark.filterwarnings("ignore:The usage of `scatter"),
]

N = 3
ROW = (8,)
SEQUENCE = (4, 8)
IMAGE = (4, 8, 8)
VOLUME = (4, 4, 4, 4)
aten = torch.ops.aten


def whole_numbers(x):
    """As labels or tokens are, they are made from the batch."""
    return (x > 0).long()


def first(layer, prepare=lambda x: x):
    def run(m, x):
        result = m.layer(prepare(x))
        return result[0] if isinstance(result, tuple) else result

    return Net(run, layer=layer)


def over_time(layer):
    return Net(lambda m, x: m.layer(x.transpose(0, 1))[0].transpose(0, 1), layer=layer)


def attention(kernel, *options):
    return lambda x: getattr(aten, f"_scaled_dot_product_{kernel}")(x, x, x, *options)[0]


def batch_norm(kernel):
    """Torch picks it by the card and its libraries."""

    def run(m, x):
        norm = m.norm
        statistics = norm.running_mean, norm.running_var
        return kernel(x, norm.weight, norm.bias, *statistics, False, 0.1, 1e-5)[0]

    return Net(run, norm=nn.BatchNorm2d(4))


def cudnn_lstm(x):
    state = x.new_zeros(1, N, 8)
    weights = [x.new_zeros(32, 8)] * 2
    settings = 2, 8, 0, 1, True, 0.0, False, False, [], None
    return aten._cudnn_rnn(x, weights, 2, x.new_zeros(512), state, state, *settings)[0]


def table(names, make, shape):
    """Layers of torch.nn, with their arguments."""
    return {name: (lambda name=name: make(getattr(nn, name)), shape) for name in names.split()}


def by_rank(names, make):
    shapes = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}
    return {
        name: entry
        for rank, shape in shapes.items()
        for name, entry in table(names.replace("#", str(rank)), make, shape).items()
    }


def upsampling(modes, shape):
    return {
        f"{mode} {len(shape) - 1}d": (lambda mode=mode: nn.Upsample(6, mode=mode), shape)
        for mode in modes.split()
    }


def against(target):
    return lambda loss: lambda x: loss(reduction="none")(x.sigmoid(), target(x))


# name: (a function that makes the layer, the shape of one example)
LAYERS = {
    "Linear": (lambda: nn.Linear(8, 8), SEQUENCE),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), ROW),
    **by_rank("Conv#d ConvTranspose#d", lambda layer: layer(4, 4, 3)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), IMAGE),
    **by_rank("BatchNorm#d", lambda layer: layer(4).eval()),
    **table("LayerNorm RMSNorm", lambda layer: layer(8), SEQUENCE),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "native_dropout": (lambda: lambda x: torch.native_dropout(x, 0.5, True)[0], ROW),
    **table("Dropout AlphaDropout Dropout1d", lambda layer: layer(), SEQUENCE),
    **table("LSTMCell GRUCell RNNCell", lambda layer: first(layer(8, 8)), ROW),
    **table("LSTM GRU RNN", lambda layer: over_time(layer(8, 8)), (2, 8)),
    "Transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), SEQUENCE),
    **table("Embedding EmbeddingBag", lambda layer: first(layer(2, 8), whole_numbers), ROW),
    **by_rank("MaxPool#d AvgPool#d AdaptiveAvgPool#d AdaptiveMaxPool#d", lambda layer: layer(2)),
    **by_rank("ReflectionPad#d ReplicationPad#d ZeroPad#d", lambda layer: layer(1)),
    **upsampling("nearest nearest-exact linear", SEQUENCE),
    **upsampling("nearest nearest-exact bilinear bicubic", IMAGE),
    **upsampling("nearest nearest-exact trilinear", VOLUME),
    "PixelShuffle": (lambda: nn.PixelShuffle(2), IMAGE),
    **table(
        "ReLU ReLU6 LeakyReLU PReLU ELU CELU SELU GELU SiLU Mish GLU Tanh Sigmoid LogSigmoid "
        "Softplus Softsign Hardtanh Hardswish Hardsigmoid Hardshrink Softshrink Tanhshrink",
        lambda layer: layer(),
        ROW,
    ),
    **table("Softmax LogSoftmax Softmin", lambda layer: layer(-1), ROW),
    **table(
        "MSELoss L1Loss SmoothL1Loss HuberLoss BCELoss BCEWithLogitsLoss SoftMarginLoss "
        "KLDivLoss PoissonNLLLoss HingeEmbeddingLoss MultiLabelSoftMarginLoss",
        against(lambda x: (x > 0).float()),
        ROW,
    ),
    **table("CrossEntropyLoss MultiMarginLoss", against(lambda x: x.argmax(1)), ROW),
    **table("NLLLoss", against(lambda x: x.argmax(1)), IMAGE),
    **table("MultiLabelMarginLoss", against(whole_numbers), ROW),
}
BY_THE_CARD = {
    "cudnn_batch_norm": (lambda: batch_norm(aten.cudnn_batch_norm), IMAGE),
    "miopen_batch_norm": (lambda: batch_norm(aten.miopen_batch_norm), IMAGE),
    "flash": (lambda: attention("flash_attention"), IMAGE),
    "efficient": (lambda: attention("efficient_attention", None, True), IMAGE),
    "cudnn": (lambda: attention("cudnn_attention", None, True), IMAGE),
    "overrideable": (lambda: attention("fused_attention_overrideable"), IMAGE),
    "cudnn_rnn": (lambda: cudnn_lstm, SEQUENCE),
}
COUPLING = by_rank("BatchNorm#d InstanceNorm#d", lambda layer: layer(4, affine=True))


@pytest.fixture(scope="module", autouse=True)
def _shapes_of_the_fused_gru_cell():
    """Torch has no fake kernel for it."""
    cell = aten._thnn_fused_gru_cell.default
    with twins.registered({cell: twins.KERNELS[cell]}, "Meta"):
        yield


class FakesTape(Tape):
    def _run(self, op, args, kwargs):
        asks_for_device = op is torch.ops.prim.device.default  # which only a fake tensor dispatches
        return op(*args) if asks_for_device else super()._run(op, args, kwargs)


def traced(make, shape, device):
    """The batch, the result, and the calls that read the batch."""
    calls = []
    with torch.device(device):
        layer = make()
        x = torch.randn(N, *shape, requires_grad=True)
        tape = FakesTape([x], calls.append)
        is_recurrent = isinstance(getattr(layer, "layer", None), nn.RNNBase)  # see recurrent.py
        with torch.backends.cudnn.flags(not is_recurrent), tape.recording():
            result = layer(x)
    assert not tape.escapes
    return x, result, calls


def on_fake_cuda(make, shape):
    with FakeTensorMode():
        return traced(make, shape, "cuda")


def coupling(x, result, calls):
    """What the analysis says of the result. Nothing if row i depends on example i alone."""
    analysis = Separability(N, [(x, np.arange(N).reshape(-1, *[1] * (x.ndim - 1)))], {})
    for call in calls:
        analysis.observe(call)
    if storage(result) in analysis.coupled:
        return analysis.coupled[storage(result)]
    rows = dependence.merged(analysis.of(result), range(1, result.ndim)).ravel()
    return "" if np.array_equal(rows, bit(np.arange(N))) else f"the rows have the bits {rows}"


def without_layer_rule(x, result):
    """The nodes that take a parameter, perhaps reshaped, and have no rule for it."""
    return {
        kind(node)
        for node in upstream(result.grad_fn)
        if not is_leaf(node) and leaf_of(node)[0] is None
        for k, (source, _) in enumerate(node.next_functions)
        if source is not None and leaf_of(source)[0] is not None and leaf_of(source)[0] is not x
        if kind(node) not in RULES and not is_cell_bias(node, k)
    }


@pytest.fixture
def offsets_of_bags(monkeypatch):
    """A fake index has no values to be read. These are those of N bags of 8."""
    host = dependence._host

    def values(index):
        is_offsets = index.shape == (N,)
        fake = 8 * np.arange(N) if is_offsets else np.zeros(index.shape, np.int64)
        return host(index) if index.is_cpu else fake

    monkeypatch.setattr(dependence, "_host", values)


@pytest.mark.usefixtures("offsets_of_bags")
@pytest.mark.parametrize("name", [*LAYERS, *BY_THE_CARD])
def test_a_layer_keeps_the_examples_apart_and_its_parameters_their_rules(name):
    x, result, calls = on_fake_cuda(*(LAYERS | BY_THE_CARD)[name])
    assert result.is_cuda
    assert coupling(x, result, calls) == ""
    allowed = set()
    if name in LAYERS:
        on_host = traced(*LAYERS[name], "cpu")
        assert coupling(*on_host) == ""
        allowed = without_layer_rule(*on_host[:2])
    assert without_layer_rule(x, result) <= allowed


@pytest.mark.parametrize("name", COUPLING)
def test_batch_statistics_are_named_as_on_the_host(name):
    x, result, calls = on_fake_cuda(*COUPLING[name])
    on_host = traced(*COUPLING[name], "cpu")
    assert coupling(x, result, calls) == coupling(*on_host)
    assert coupling(x, result, calls).startswith("BatchNorm in training mode")
    assert without_layer_rule(x, result) <= without_layer_rule(*on_host[:2])


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("BatchNorm2d", "cudnn_batch_norm"),
        ("RMSNorm", "fused_rms_norm"),
        ("Dropout", "native_dropout"),
        ("LSTM", "thnn_fused_lstm_cell"),
        ("GRUCell", "thnn_fused_gru_cell"),
    ],
)
def test_the_trace_is_of_cudas_own_operators(name, operator, monkeypatch):
    trace = on_fake_cuda(*LAYERS[name])
    if operator not in {describe(call.op).name for call in trace[2]}:
        assert name == "BatchNorm2d"
        pytest.skip("this torch has no cuDNN")
    monkeypatch.delitem(dependence.RULES, operator)
    assert coupling(*trace).startswith("it is not known whether")


@pytest.mark.parametrize(
    "make",
    [
        lambda: gnn.GCN(8, 8, 2, add_self_loops=False),
        lambda: gnn.GIN(8, 8, 2),
        lambda: gnn.GraphSAGE(8, 8, 2),
        lambda: gnn.GAT(8, 8, 2, heads=2, add_self_loops=False),
    ],
    ids=["GCN", "GIN", "SAGE", "GAT"],
)
def test_a_graph_network_has_the_hosts_operators_and_nodes(make):
    """Without self-loops, whose number a fake tensor cannot know."""

    def network():
        edges = torch.randint(N, (2, 5))
        return Net(lambda m, x: m.layers(x, edges), layers=make())

    def names(x, result, calls):
        assert all(map(dependence.rule_for, calls))
        return [call.op for call in calls], list(map(kind, upstream(result.grad_fn)))

    assert names(*on_fake_cuda(network, ROW)) == names(*traced(network, ROW, "cpu"))
