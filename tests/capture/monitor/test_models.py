"""The monitor's norms equal float64 autograd, wherever a model puts its examples."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sgnstats as sgn
from tests.capture import zoo
from tests.capture.examples.oracle import hooked_terms
from tests.capture.monitor.runs import CE, assert_step, by_parameter, own_gradients, watched
from tests.capture.zoo import Net
from tests.device import DEVICE, needs_float64
from tests.oracle import gradients


def vision_transformer():
    def run(m, x):
        patches = m.patch(x).flatten(2).transpose(1, 2)
        x = torch.cat([m.token.expand(len(x), -1, -1), patches], 1) + m.places
        return m.head(m.layer(x)[:, 0])

    return Net(
        run,
        patch=nn.Conv2d(2, 6, (4, 8), (3, 8), padding=(1, 0)),
        token=nn.Parameter(torch.randn(1, 1, 6)),
        places=nn.Parameter(torch.randn(1, 4, 6)),
        layer=nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True),
        head=nn.Linear(6, 3),
    )


def relative_positions():
    def run(m, x):
        place = torch.arange(4, device=x.device)
        scores = m.a(x) @ x.mT + m.bias((place[:, None] - place).abs()).permute(2, 0, 1)
        return m.b((scores.softmax(-1) @ x).mean(1))

    return Net(run, a=nn.Linear(6, 6), bias=nn.Embedding(4, 1), b=nn.Linear(6, 3))


def siamese():
    return Net(lambda m, x: m.b(m.a(x) * m.a(x.flip(1))), a=nn.Linear(5, 5), b=nn.Linear(5, 3))


def stacked_views():
    def run(m, x):
        hidden = m.a(x)
        one, other = m.c(torch.cat([hidden, -hidden.flip(1)])).tanh().chunk(2)
        return m.b(one * other)

    return Net(run, a=nn.Linear(5, 5), b=nn.Linear(5, 3), c=nn.Linear(5, 5))


def in_sorted_order(m, x):
    order = x[:, 0].argsort()
    return m.b(m.a(x)[order].tanh()).index_select(0, order.argsort())


def routed(m, x):
    tokens = m.a(x).flatten(0, 1)
    out = tokens.new_zeros(len(tokens), 3)
    for expert, is_chosen in ((m.b, tokens[:, 0] > 0), (m.c, tokens[:, 0] <= 0)):
        rows = is_chosen.nonzero().flatten()
        out = out.index_add(0, rows, expert(tokens[rows]))
    return out.view(len(x), -1, 3).mean(1)


def last_token(m, x):
    return m.b(m.a(x).tanh()[torch.arange(len(x)), x[:, :, 0].argmax(1)])


def by_frames(m, x):
    frames = m.a(x.transpose(0, 1).flatten(0, 1)).tanh()
    return m.b(frames.view(-1, len(x), 5).mean(0))


MODELS = {
    **zoo.WITH_SITES,
    **zoo.WITHOUT_SITES,
    "vision transformer": (vision_transformer, zoo.images),
    "relative positions": (relative_positions, zoo.sequences),
    "siamese": (siamese, zoo.table),
    "spectral norm": (
        lambda: zoo.mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), width=4).eval(),
        zoo.table,
    ),
    "instance norm": (lambda: zoo.convnet(nn.InstanceNorm2d(4), nn.Tanh()), zoo.images),
    "vector of weights": (
        lambda: Net(
            lambda m, x: m.a(x) * (x @ m.w)[:, None], a=zoo.mlp(), w=nn.Parameter(torch.randn(5))
        ),
        zoo.table,
    ),
    "stacked views": (stacked_views, zoo.table),
    "sorted and unsorted": (lambda: zoo.pair(in_sorted_order), zoo.table),
    "in two chunks": (
        lambda: zoo.pair(lambda m, x: torch.cat([m.b(part) for part in m.a(x).chunk(2)])),
        zoo.table,
    ),
    "experts": (
        lambda: Net(routed, a=nn.Linear(6, 6), b=nn.Linear(6, 3), c=nn.Linear(6, 3)),
        zoo.sequences,
    ),
    "last token": (
        lambda: Net(last_token, a=nn.Linear(6, 5), b=nn.Linear(5, 3)),
        zoo.sequences,
    ),
    "frames, time first": (
        lambda: Net(by_frames, a=nn.Linear(6, 5), b=nn.Linear(5, 3)),
        zoo.sequences,
    ),
    "frames in chunks": (
        lambda: Net(
            lambda m, x: m.b(torch.cat(m.a(torch.cat(x.unbind(1))).tanh().chunk(4), 1)),
            a=nn.Linear(6, 5),
            b=nn.Linear(20, 3),
        ),
        zoo.sequences,
    ),
}
del MODELS["custom function"]


# At 4, the batch is as large as the sequences are long, and as several layers are wide.
@pytest.mark.parametrize("size", [1, 4, 7])
@pytest.mark.parametrize("name", MODELS)
def test_the_zoo(name, size):
    if DEVICE.type == "cuda" and name == "lstm, eval":
        pytest.skip("cuDNN cannot train a recurrent layer in evaluation mode")
    make_model, make_data = MODELS[name]
    model = make_model()
    batch = [part[:size] for part in make_data()]
    rows = own_gradients(model, batch)
    if size > 1:
        assert_step(watched(model, batch), model, rows)
        return
    noise = watched(model, batch)
    assert "has one example" in noise.attrs["noise_scale_reason"]
    np.testing.assert_allclose(noise["example_norm"], np.linalg.norm(rows, axis=1), rtol=1e-4)


@pytest.mark.parametrize("size", [4, 7])
@pytest.mark.parametrize("core", ["attention", "gru", "lstm", "linear"])
def test_inputs_with_time_first(core, size):
    cores = {
        "attention": nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0),
        "gru": nn.GRU(6, 6),
        "lstm": nn.LSTM(6, 6),
        "linear": nn.Linear(6, 6),
    }

    def run(m, ids):
        hidden = m.core(m.embed(ids))
        return m.head(hidden[0] if isinstance(hidden, tuple) else hidden).mean(0)

    model = Net(run, embed=nn.Embedding(11, 6), core=cores[core], head=nn.Linear(6, 3))
    batch = [part[:size] for part in zoo.tokens()]
    rows = own_gradients(model, batch, forward=lambda m, b: (m(b[0].T), b[1]))
    options = {"batch_dim": 1} if core == "linear" else {}  # nothing else shows where time is
    noise = watched(model, batch, lambda m, x, y: CE(m(x.T), y), **options)
    assert_step(noise, model, rows)


def language_model(family):
    import transformers

    sizes = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family == "gpt2":
        config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    elif family == "llama":
        config = transformers.LlamaConfig(**sizes, intermediate_size=24, num_key_value_heads=1)
    else:
        config = transformers.BertConfig(**sizes, intermediate_size=24, is_decoder=True)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    model.config.use_cache = False
    return model


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_language_models_with_padding(family, checkpointing):
    model = language_model(family)
    ids = torch.randint(1, 40, (6, 6))
    mask = (torch.arange(6) < torch.tensor([6, 3, 4, 6, 2, 5])[:, None]).long()
    labels = ids.masked_fill(mask == 0, -100)

    def forward(model, batch):
        return model(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss, None

    rows = own_gradients(model, [ids, mask, labels], lambda loss, _: loss, forward)
    n_targets = mask.sum(1).numpy() - 1
    rows *= (n_targets / n_targets.mean())[:, None]
    if checkpointing:
        enable = getattr(
            model, "activation_checkpointing_enable", model.gradient_checkpointing_enable
        )
        enable({"use_reentrant": checkpointing == "reentrant"})
    noise = watched(model, [ids, mask, labels], lambda m, *batch: forward(m, batch)[0])
    assert_step(noise, model, rows)
    assert noise["tokens_per_example"] == 26 / 6
    assert noise.attrs["loss"] == "cross-entropy"


class LowRank(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.down = nn.Linear(width, 2, bias=False)
        self.up = nn.Linear(2, width, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


@pytest.mark.parametrize("reentrant", [True, False])
def test_one_block_in_several_checkpoints(reentrant):
    def run(m, x, call=lambda block, x: block(x)):
        x = m.a(x)
        for _ in range(3):
            x = call(m.block, x).tanh()
        return m.b(x.mean(1))

    model = Net(run, a=nn.Linear(6, 6), block=LowRank(6), b=nn.Linear(6, 3))
    batch = zoo.sequences()

    def loss(model, x, y):
        return CE(model(x, lambda block, x: checkpoint(block, x, use_reentrant=reentrant)), y)

    assert_step(watched(model, batch, loss, n_steps=3), model, own_gradients(model, batch))


LOSSES = {
    "summed": (nn.CrossEntropyLoss(reduction="sum"), True),
    "summed by hand": (lambda out, y: 0.5 * (out[:, 0] - y).square().sum(), True),
    "summed and divided": (lambda out, y: F.cross_entropy(out, y, reduction="sum") / len(y), False),
    "smoothed": (nn.CrossEntropyLoss(label_smoothing=0.1), False),
    "two divided sums": (
        lambda out, y: (out[:, 0].square().sum() + 4 * out.exp().sum()) / len(y),
        False,
    ),
    "twice a mean": (lambda out, y: 2 * out.square().sum() / len(y), False),
    "summed in Python": (lambda out, y: sum(F.cross_entropy(out, y, reduction="none")), True),
    "mean, then sum": (lambda out, y: (out - y[:, None]).square().mean(0).sum(), False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    loss_fn, is_summed = LOSSES[name]
    model = zoo.mlp()
    batch = zoo.table()
    noise = watched(model, batch, lambda m, x, y: loss_fn(m(x), y))
    assert_step(noise, model, own_gradients(model, batch, loss_fn), is_summed=is_summed)
    assert noise.attrs["reduction"] == ("sum" if is_summed else "mean")


def test_a_penalty_and_a_weight_that_is_used_outside_the_model():
    def forward(model, batch):
        penalty = sum(p.square().sum() for p in model.parameters())
        return (F.linear(model.a(batch[0]), model.b.weight), 0.1 * penalty), batch[1]

    def loss_fn(output, target):
        return CE(output[0], target) + output[1]

    model = zoo.pair(None)
    batch = zoo.table()
    noise = watched(model, batch, lambda m, *batch: loss_fn(*forward(m, batch)))
    assert_step(noise, model, own_gradients(model, batch, loss_fn, forward))


def test_batch_norm_gives_the_terms_of_the_batch():
    model = zoo.convnet(nn.BatchNorm2d(4), nn.ReLU())
    batch = zoo.images()
    terms = hooked_terms(model, CE, batch, len(batch[1]))
    noise = watched(model, batch)
    np.testing.assert_allclose(noise["example_norm"], np.linalg.norm(terms, axis=1), rtol=1e-4)
    assert noise.attrs["example_mixing"] == "BatchNorm"


each = nn.CrossEntropyLoss(reduction="none")
HALVED = {
    "cross-entropy": CE,
    "smoothed": nn.CrossEntropyLoss(label_smoothing=0.2),
    "squares by hand": lambda out, y: ((out[:, None].squeeze(1) - y[:, None]) ** 2).mean() / 2,
    "squares": lambda out, y: F.mse_loss(out, F.one_hot(y, 3).to(out.dtype)),
    "logistic": lambda out, y: F.binary_cross_entropy_with_logits(out, 0 * out.detach() + 0.3),
    "focal": lambda out, y: ((1 - (-each(out, y)).exp()) ** 2 * each(out, y)).mean(),
    "one column": lambda out, y: (out[:, 0] - y).abs().mean(),
    "mixed": lambda out, y: 0.3 * CE(out, y) + 0.7 * CE(out / 2, 2 - y),
}


@pytest.mark.parametrize("name", [*HALVED, "inside the model"])
def test_under_batch_norm_the_parts_come_from_two_independent_halves(name):
    loss_fn = HALVED.get(name, CE)
    model = zoo.mlp(nn.BatchNorm1d(8), nn.ReLU())
    batch = zoo.table()
    one, other = gradients(model, loss_fn, batch, np.arange(30).reshape(2, 15))
    if name == "inside the model":
        noise = watched(Net(lambda m, x, y: CE(m.net(x), y), net=model), batch, Net.__call__)
    else:
        noise = watched(model, batch, lambda m, x, y: loss_fn(m(x), y))
    np.testing.assert_allclose(noise["squared_gradient_norm"], one @ other, rtol=1e-3)
    np.testing.assert_allclose(noise["trace"], 7.5 * np.sum((one - other) ** 2), rtol=1e-3)


def test_the_halves_share_a_penalty_and_get_the_input_as_it_was():
    def forward(model, batch):
        return (model(batch[0] + 0), sum(p.square().sum() for p in model.parameters())), batch[1]

    def loss_fn(output, target):
        return CE(output[0], target) + 0.1 * output[1]

    model = Net(lambda m, x: m.net(x.add_(1).relu_()), net=zoo.mlp(nn.BatchNorm1d(8), nn.ReLU()))
    batch = zoo.table()
    one, other = gradients(model, loss_fn, batch, np.arange(30).reshape(2, 15), forward)
    noise = watched(model, batch, lambda m, *batch: loss_fn(*forward(m, batch)))
    np.testing.assert_allclose(noise["squared_gradient_norm"], one @ other, rtol=1e-3)


def in_order(scores):
    return CE(scores, torch.arange(len(scores), device=scores.device))


COUPLING = {
    "product": lambda a, b: in_order(a @ b.T),
    "einsum": lambda a, b: in_order(torch.einsum("id,jd->ij", a, b)),
    "broadcast": lambda a, b: in_order(F.cosine_similarity(a[:, None], b[None], dim=2)),
    "distances": lambda a, b: in_order(-torch.cdist(a, b)),
    "rolled negatives": lambda a, b: (a * b.roll(1, 0)).mean(),
    "shuffled negatives": lambda a, b: (a * b[torch.randperm(len(b))]).mean(),
    "pairs by halves": lambda a, b: F.logsigmoid(torch.sub(*a.chunk(2))).mean(),
    "pairs by stride": lambda a, b: F.mse_loss(a[::2], a[1::2]),
    "pairs by view": lambda a, b: a.view(-1, 2, 3).softmax(1)[:, 0].mean(),
    "risk sets": lambda a, b: (a.logcumsumexp(0) - a).mean(),
    "variance": lambda a, b: a.std(0).mean(),
    "entropy of the mean": lambda a, b: a.softmax(1).mean(0).log().sum(),
    "centred": lambda a, b: (a - a.mean(0)).abs().mean(),
}


@pytest.mark.parametrize("name", COUPLING)
def test_examples_that_interact_give_no_noise_scale_from_one_batch(name, capsys):
    noise = watched(zoo.mlp(), zoo.table(), lambda m, x, y: COUPLING[name](m(x), m(x.flip(1))))
    assert np.isnan(noise["noise_scale"])
    assert np.isfinite(noise["example_norm"]).all()
    assert capsys.readouterr().err.count("no noise scale, because the examples of a batch") == 1


def test_two_towers_of_ids_with_negatives_from_the_batch():
    def run(m, users, items):
        return in_order(m.user(users) @ m.item(items).T)

    model = Net(run, user=nn.Embedding(9, 4), item=nn.Embedding(9, 4))
    noise = watched(model, torch.randint(9, (2, 6)).unbind(), Net.__call__)
    assert "interact" in noise.attrs["noise_scale_reason"]


def test_the_models_own_containers_are_only_read():
    class Frozen(dict):
        def __setitem__(self, key, value):
            raise TypeError("read-only")

    @dataclass
    class Inputs:
        named: dict

    def run(m, inputs):
        return torch.distributions.Categorical(logits=m.net(inputs.named["x"]))

    model = Net(run, net=zoo.mlp())
    batch = zoo.table()
    noise = watched(model, batch, lambda m, x, y: -m(Inputs(Frozen(x=x))).log_prob(y).mean())
    assert_step(noise, model, own_gradients(model.net, batch))


@pytest.mark.parametrize("size", [4, 7])
def test_forward_called_directly(size):
    model = zoo.language_model()
    batch = [part[:size] for part in zoo.tokens()]
    noise = watched(model, batch, lambda m, x, y: CE(m.forward(x), y))
    assert_step(noise, model, own_gradients(model, batch))


def test_what_cannot_be_taken_apart_is_left_out_and_named():
    make_model, make_data = zoo.WITHOUT_SITES["custom function"]
    model = make_model()
    batch = make_data()
    with pytest.warns(RuntimeWarning, match=r"leave out w \(w: .*CubeBackward") as caught:
        noise = watched(model, batch, n_steps=3)
    assert len(caught) == 1
    assert noise.attrs["unmeasured"] == "w"
    assert_step(noise, model.b, np.hstack(by_parameter(model, own_gradients(model, batch))[1:]))


def test_rows_in_an_unknown_order_are_not_guessed():
    model = zoo.pair(lambda m, x: m.b(m.a(torch.cat([x, x.flip(1)])).tanh().chunk(2)[1]))
    batch = zoo.table()
    with pytest.warns(RuntimeWarning, match="leave out a.weight, a.bias .*cannot be told apart"):
        noise = watched(model, batch)
    assert_step(noise, model.b, np.hstack(by_parameter(model, own_gradients(model, batch))[2:]))


def test_a_hook_counts_only_if_it_changes_the_gradient():
    model = zoo.mlp().to(DEVICE)
    batch = zoo.table()
    rows = own_gradients(model, batch)
    seen = []
    model[0].weight.register_hook(lambda gradient: seen.append(gradient.shape))
    assert_step(watched(model, batch), model, rows)
    assert seen == [(8, 5)] * 2
    model[2].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    with pytest.warns(RuntimeWarning, match="leave out 2.weight .*a hook changes"):
        watched(model, batch)


@pytest.mark.parametrize("family", ["GCN", "GIN", "GAT", "GINE", "GCN with BatchNorm"])
def test_batches_of_graphs(family):
    import torch_geometric.nn as gnn
    from torch_geometric.data import Batch, Data

    convolutions = {
        "GIN": gnn.GINConv(nn.Linear(5, 6), train_eps=True),
        "GAT": gnn.GATConv(5, 3, heads=2),
        "GINE": gnn.GINEConv(nn.Linear(5, 6), edge_dim=2),
    }

    def run(m, graphs):
        extra = [graphs.edge_attr] if family == "GINE" else []
        nodes = m.norm(m.conv(graphs.x, graphs.edge_index, *extra)).tanh()
        return m.head(gnn.global_mean_pool(nodes, graphs.batch))

    norm = nn.BatchNorm1d(6) if "BatchNorm" in family else nn.Identity()
    conv = convolutions.get(family, gnn.GCNConv(5, 6))
    model = Net(run, conv=conv, norm=norm, head=nn.Linear(6, 3))
    graphs = [
        Data(torch.randn(n, 5), torch.randint(n, (2, 2 * n)), torch.randn(2 * n, 2), zoo.labels(1))
        for n in (3, 7, 4, 9, 5, 2)
    ]
    batches = np.arange(6).reshape(2 if "BatchNorm" in family else 6, -1)
    rows = gradients(model, CE, graphs, batches, Net.__call__)
    noise = watched(model, [Batch.from_data_list(graphs)], lambda m, b: CE(m(b), b.y))
    if "BatchNorm" in family:
        np.testing.assert_allclose(noise["squared_gradient_norm"], rows[0] @ rows[1], rtol=1e-3)
    else:
        assert_step(noise, model, rows)


def test_one_graph_is_refused():
    from torch_geometric.nn import GCN

    batch = [torch.randn(9, 5), torch.randint(9, (2, 20)), zoo.labels(9)]
    model = GCN(5, 4, 2, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with sgn.NoiseMonitor(model, optimizer) as monitor:
        CE(model(*batch[:2]), batch[2]).backward()
        with pytest.warns(RuntimeWarning, match="only NoiseRecorder can take them apart"):
            optimizer.step()
    assert monitor.to_dataset().attrs["failed_steps"] == "0"


@needs_float64
@pytest.mark.parametrize("name", ["wide", "conv", "embedding", "attention", "tied"])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_precondition(name, kind):
    make_model, make_data = MODELS[name]
    model = make_model().double().to(DEVICE)
    x, y = make_data()
    x = x.double() if x.is_floating_point() else x
    optimizer = kind(model.parameters(), lr=0.01, eps=1e-6)
    with sgn.NoiseMonitor(model, optimizer, every=3, precondition=True) as monitor:
        for _ in range(4):
            before = copy.deepcopy(model)
            states = copy.deepcopy([optimizer.state[p] for p in model.parameters()])
            optimizer.zero_grad()
            CE(model(x.to(DEVICE)), y.to(DEVICE)).backward()
            optimizer.step()
    squares = [
        s["square_avg"] if "square_avg" in s else s["exp_avg_sq"] / (1 - 0.999**3) for s in states
    ]
    scaling = torch.cat([1 / (v.flatten().sqrt() + 1e-6) for v in squares]).cpu().numpy()
    noise = monitor.to_dataset()
    assert noise["step"].values.tolist() == [1, 3]  # there is no scaling before the first update
    assert_step(noise.sel(step=3), model, own_gradients(before, [x, y]) * scaling, rtol=1e-6)
