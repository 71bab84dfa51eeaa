"""The shared paths on layers that an example uses at many positions, and on losses that are ratios."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from sgnstats.capture.per_example.ghost import Ghost, Outer
from tests.capture import zoo
from tests.capture.calls import CE, capture
from tests.capture.per_example.test_graphs import graph, molecules
from tests.device import DEVICE
from tests.oracle import check

SHARED = ["gram", "factored"]


@pytest.mark.parametrize("form", ["vectors", "tokens", "tied"])
@pytest.mark.parametrize("n_positions", [1, 40])
def test_a_ghost_answers_as_its_written_out_gradients(form, n_positions):
    n, n_rows, n_columns = 23, 300, 700
    vectors = Outer(torch.randn(n, n_positions, n_rows), torch.randn(n, n_positions, n_columns))
    tokens = Outer(torch.randint(n_rows, (n, 30)) // 3, torch.randn(n, 30, n_columns))
    terms = {"vectors": [vectors], "tokens": [tokens], "tied": [vectors, tokens]}[form]
    ghost = Ghost(terms, n_rows).to(torch.float64)
    rows = sum(
        torch.einsum("ntr,ntc->nrc", left.double(), term.right.double())
        for term in terms
        for left in [F.one_hot(term.left, n_rows) if term.has_tokens else term.left]
    ).flatten(1)
    weights = torch.rand(n, dtype=torch.float64)
    directions = torch.randn(6, rows.shape[1], dtype=torch.float64)
    places = torch.randint(rows.shape[1] // 3, (50,))
    torch.testing.assert_close(torch.cat([tile for _, tile in ghost.tiles(torch.float64)], 1), rows)
    torch.testing.assert_close(ghost.weighted_sum(weights), weights @ rows)
    torch.testing.assert_close(ghost.dot(directions), rows @ directions.T)
    torch.testing.assert_close(ghost.entries(places), rows[:, places])
    if form != "tied":
        torch.testing.assert_close(ghost.gram(torch.float64), rows @ rows.T)


def deep_convnet():
    return nn.Sequential(
        nn.Conv2d(2, 24, 3, stride=2),
        nn.Tanh(),
        nn.Conv2d(24, 32, 2),
        nn.Tanh(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.Flatten(),
        nn.Linear(128, 3),
    )


def tied_language_model():
    def run(m, x):
        hidden = m.embed(x)
        return m.head(m.query(hidden).tanh() * m.key(hidden))[:, :, :3].mean(1)

    linears = {name: nn.Linear(24, 24) for name in ("query", "key")}
    model = zoo.Net(run, embed=nn.Embedding(50, 24), head=nn.Linear(24, 50), **linears)
    model.head.weight = model.embed.weight
    return model


@pytest.mark.parametrize("method", SHARED)
@pytest.mark.parametrize(
    ("model", "data"), [(deep_convnet, zoo.images), (tied_language_model, zoo.tokens)]
)
def test_factors_of_many_positions(model, data, method):
    model, data = model(), data()
    noise = check(model, CE, data, method=method, n_projections=6)
    assert "one backward pass" in noise.attrs["method_reason"]
    options = {"n_draws": 12, "n_projections": 6, "group_by": "parameter", "method": "loop"}
    loop = capture(model, data, **options)
    for name in ("projection", "example_layer_norm", "example_projection"):
        np.testing.assert_allclose(noise[name], loop[name], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("method", SHARED)
def test_layers_that_do_not_fit_at_once_take_several_passes(method):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)), nn.Flatten(), nn.Linear(512, 3))
    data = torch.randn(150, 8, 64), zoo.labels(150)
    options = {"method": method, "n_draws": 30, "n_projections": 2, "coordinates": 9}
    whole = capture(model, data, **options)
    waves = capture(model, data, memory_budget=1.2e7 if method == "gram" else 6e6, **options)
    assert "passes over the data" in waves.attrs["method_reason"]
    for name in ("layer_norm", "example_norm", "projection", "coordinate", "trace"):
        np.testing.assert_allclose(waves[name], whole[name], rtol=1e-4, atol=1e-6)


def test_a_parameter_without_a_rule_falls_back_alone():
    noise = check(zoo.mlp(nn.PReLU()), CE, zoo.table(), method="gram")
    assert (
        "one backward pass, and a backward pass each for 1.weight" in noise.attrs["method_reason"]
    )


def tagger():
    return nn.Sequential(nn.Embedding(11, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))


def tagged():
    targets = torch.randint(3, (zoo.N, 4))
    targets[torch.arange(4) >= torch.randint(1, 5, (zoo.N, 1))] = -100
    targets[3] = -100  # an example without any weight
    return torch.randint(11, (zoo.N, 4)), targets


def masked(denominator):
    def loss(output, target):
        mask = (target >= 0).to(output.dtype)
        terms = F.cross_entropy(output.mT, target.clamp(min=0), reduction="none")
        return (terms * mask).sum() / denominator(mask)

    return loss


RATIOS = {
    "ignored": lambda o, t: F.cross_entropy(o.flatten(0, 1), t.flatten()),
    "ignored, by position": lambda o, t: F.cross_entropy(o.mT, t),
    "shifted": lambda o, t: 2 * F.cross_entropy(o[:, 1:].flatten(0, 1), t[:, :-1].flatten()),
    "class weights": lambda o, t: F.cross_entropy(o.mT, t, o.new_tensor([0.1, 1, 5])),
    "mask": masked(lambda mask: mask.sum()),
    "mask, times the width": masked(lambda mask: mask.sum() * 3),
    "mask, clamped": masked(lambda mask: mask.sum().clamp(min=1)),
    "mask, with epsilon": masked(lambda mask: mask.sum() + 1e-8),
}


@pytest.mark.parametrize("method", SHARED)
@pytest.mark.parametrize("name", RATIOS)
def test_ratios_share_their_work(name, method):
    noise = check(tagger(), RATIOS[name], tagged(), "draws", method=method, n_projections=2)
    assert "weighted sum" in noise.attrs["method_reason"]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("method", SHARED)
def test_every_variable_of_a_ratio_is_the_loops(method, accumulate):
    model, data = tied_language_model(), zoo.tokens()
    loss_fn = nn.CrossEntropyLoss(torch.tensor([0.1, 1, 5.0], device=DEVICE))
    options = {"n_draws": 60, "batch_size": [4, 8], "n_projections": 3, "accumulate": accumulate}
    shared = capture(model, data, loss_fn, method=method, **options)
    loop = capture(model, data, loss_fn, method="loop", **options)
    assert set(shared) == set(loop)
    for name in loop:
        scale = float(abs(loop[name]).max())
        np.testing.assert_allclose(shared[name], loop[name], rtol=2e-4, atol=1e-5 * scale)


def test_one_ignored_target_that_the_probe_does_not_meet():
    x, y = zoo.table(60)
    y[13] = -100
    check(zoo.mlp(), CE, (x, y), "draws", method="gram", n_draws=40)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda o, t: RATIOS["ignored"](o, t) + 0.1 * o.square().mean(),  # two denominators
        lambda o, t: o.square().sum() / (t == 0).sum().clamp(min=1),  # terms without a weight
        masked(lambda mask: mask.sum().clamp(min=13)),
        masked(lambda mask: mask.sum() + 3),
        masked(lambda mask: mask.sum().sqrt()),
    ],
)
def test_what_only_resembles_a_ratio_takes_the_loop(loss_fn):
    model, data = tagger(), tagged()
    check(model, loss_fn, data, "draws", n_draws=300)
    with pytest.raises(ValueError, match="does not apply"):
        capture(model, data, loss_fn, method="gram", n_draws=300)


def test_ratios_on_graphs():
    from torch_geometric.nn import GCN

    weighted = nn.CrossEntropyLoss(torch.tensor([0.1, 1, 5.0], device=DEVICE))
    options = {"call": lambda m, g: m(g.x, g.edge_index), "method": "gram"}
    check(GCN(5, 6, 2, 3), weighted, graph(), "draws", **options)
    graphs = molecules()
    for each in graphs:
        each.y = zoo.labels(each.num_nodes)
    check(GCN(graphs[0].num_features, 6, 2, 3), CE, graphs, "draws", **options)


def padded(rows, side):
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def causal_model(family):
    import transformers

    if family == "gpt2":
        sizes = {"n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(vocab_size=90, bos_token_id=1, eos_token_id=1, **sizes)
        return transformers.GPT2LMHeadModel(config).eval()
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=90, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(
    ("family", "side", "is_shared"),
    [("llama", "right", True), ("gpt2", "right", True), ("gpt2", "left", False)],
)
def test_language_models_with_a_collator_that_pads(family, side, is_shared):
    """On the left, padding moves the tokens to other positions, and so changes their gradient."""
    model = causal_model(family)
    rows = [torch.randint(1, 90, (int(n),)) for n in torch.randint(2, 12, (24,))]
    loader = DataLoader(rows, 4, shuffle=True, collate_fn=lambda batch: padded(batch, side))
    wide = copy.deepcopy(model).double()
    noise = capture(model, loader, None, batch_size=None, n_draws=100)
    assert (noise.attrs["method"] in SHARED) == is_shared, noise.attrs["method_reason"]
    gradients = []
    for batch in noise["batch"].values:
        loss = wide(**padded([rows[i] for i in batch], side)).loss
        parts = torch.autograd.grad(loss, list(wide.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    exact = torch.stack(gradients)
    np.testing.assert_allclose(noise["norm"], (exact - exact.mean(0)).norm(dim=1), rtol=1e-4)


@pytest.mark.parametrize("lengths", [[8] * 190 + [3] * 10, [8] * 199 + [16]])
def test_padding_that_matters_is_seen_however_rare_it_is(lengths):
    model = zoo.Net(lambda m, x: m.b(m.a(x).mean(1)), a=nn.Embedding(11, 6), b=nn.Linear(6, 3))
    rows = [(torch.randint(1, 11, (n,)), zoo.labels(1)[0]) for n in lengths]

    def collate(batch):
        tokens, labels = zip(*batch, strict=True)
        return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.stack(labels)

    loader = DataLoader(rows, 4, shuffle=True, collate_fn=collate)
    options = {"batch_size": None, "n_draws": 300, "examples": 0}
    noise = capture(model, loader, **options)
    assert "how far it is padded" in noise.attrs["method_reason"]
    loop = capture(model, loader, method="loop", **options)
    np.testing.assert_allclose(noise["norm"], loop["norm"], rtol=1e-4)
