"""Where examples interact or the model is random, each has its term of a real batch."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import oracle
from tests.capture import zoo
from tests.capture.calls import CE
from tests.capture.examples.oracle import (
    assert_examples,
    measured,
    seeded_order,
    terms_in_order,
)
from tests.capture.zoo import N, Net

ORDER = seeded_order(N)
GHOST = "terms of a batch, ghost norms"


def wide_convnet():
    """The second convolution has so few positions that its gradient stays in factors."""
    middle = (nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 24, 5), nn.BatchNorm2d(24), nn.Flatten())
    return nn.Sequential(nn.Conv2d(2, 4, 3), *middle, nn.Linear(96, 3))


def by_hand(m, x):
    hidden = m.a(x)
    return m.b(((hidden - hidden.mean(0)) / hidden.std(0)).tanh())


WEIGHTED = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.2]))
COUPLED = {
    "batch norm": (zoo.COUPLED["batch norm"], zoo.table, CE, GHOST),
    "convolutions": (wide_convnet, zoo.images, CE, GHOST),
    "normalised by hand": (lambda: zoo.pair(by_hand), zoo.table, CE, GHOST),
    "attention across the batch": (zoo.COUPLED["attention across the batch"], zoo.table, CE, GHOST),
    "class weights": (zoo.mlp, zoo.table, WEIGHTED, GHOST),
    "no rule for one parameter": (
        lambda: zoo.mlp(nn.BatchNorm1d(8), nn.PReLU()),
        zoo.table,
        CE,
        f"{GHOST}, and one by one for 2.weight",
    ),
}


@pytest.mark.parametrize("name", COUPLED)
def test_terms_equal_those_from_hooks(name):
    build, make_data, loss_fn, method = COUPLED[name]
    model, data = build(), make_data()
    noise = measured(model, data, copy.deepcopy(loss_fn).to(oracle.DEVICE), batch_size=8)
    assert noise.attrs["example_method"] == method
    assert_examples(noise, model, terms_in_order(model, loss_fn, data, 8), ORDER)


@pytest.mark.parametrize("method", ["loop", "vectorised"])
def test_each_batch_size_has_its_own_terms(method):
    model, data = zoo.COUPLED["batch norm without buffers"](), zoo.table()
    noise = measured(model, data, batch_size=[5, 12], method=method)
    for size in (5, 12):
        rows = terms_in_order(model, CE, data, size)
        assert_examples(noise.sel(batch_size=size), model, rows, ORDER)


@pytest.mark.parametrize("is_stock", [True, False])
def test_a_summed_loss_is_not_scaled(is_stock):
    model, data = zoo.COUPLED["batch norm"](), zoo.table()
    summed = nn.CrossEntropyLoss(reduction="sum")
    noise = measured(model, data, summed if is_stock else lambda out, y: summed(out, y))
    assert_examples(noise, model, terms_in_order(model, summed, data, 6, scale=1), ORDER)


def test_terms_come_from_micro_batches():
    model, data = zoo.COUPLED["batch norm"](), zoo.table()
    noise = measured(model, data, batch_size=10, accumulate=2)
    assert_examples(noise, model, terms_in_order(model, CE, data, 5), ORDER)


def test_dropout_gives_each_example_its_own_mask():
    """With one hidden unit, a mask has two values, and each example must match one of them."""
    model = nn.Sequential(nn.Linear(5, 1), nn.Dropout(0.5), nn.Linear(1, 3))
    data = zoo.table(200)
    noise = measured(model, data, batch_size=50)
    matches = []
    for factor in (0, 2):
        fixed = Net(lambda m, x, factor=factor: m.b(m.a(x) * factor), a=model[0], b=model[2])
        rows = oracle.gradients(fixed, CE, data, np.arange(200)[:, None])
        matches.append(np.isclose(noise["example_norm"], np.linalg.norm(rows, axis=1), rtol=1e-5))
    assert (matches[0] | matches[1]).all()
    by_batch = matches[1][seeded_order(200)].reshape(4, 50)
    assert ((by_batch.sum(1) > 10) & (by_batch.sum(1) < 40)).all()
    assert len(np.unique(by_batch, axis=0)) == 4


def test_dropout_before_batch_norm_equals_hooks_on_the_same_masks(tmp_path):
    def run(m, x):
        mask = F.dropout(x.new_ones(len(x), 8), 0.3)
        torch.save(mask, tmp_path / "mask")  # a capture would put back any other record
        return m.b(m.norm(m.a(x) * mask).tanh())

    parts = {"a": nn.Linear(5, 8), "norm": nn.BatchNorm1d(8), "b": nn.Linear(8, 3)}
    data = zoo.table()
    noise = measured(Net(run, **parts), data, batch_size=N)
    assert noise.attrs["example_method"] == GHOST
    mask = torch.load(tmp_path / "mask").cpu()  # of the last pass, which is the examples' batch
    assert (mask == 0).any()
    fixed = Net(lambda m, x: m.b(m.norm(m.a(x) * mask).tanh()), **parts)
    assert_examples(noise, fixed, terms_in_order(fixed, CE, data, N), ORDER)


def randomised(model):
    """It draws a number and ignores it, so no trace is taken, and the gradients are known."""
    return Net(lambda m, x: m.inner(x) + 0 * torch.rand((), device=x.device), inner=model)


def per_token(arrange, restore):
    def run(m, x):
        return restore(m.b(m.a(arrange(x)).tanh()), len(x))

    return Net(run, a=nn.Linear(6, 40), b=nn.Linear(40, 3))


def tied_language_model():
    def run(m, x):
        return m.head(m.embed(x).cumsum(1).tanh()).mean(1)[:, :3]

    model = Net(run, embed=nn.Embedding(60, 40, padding_idx=2), head=nn.Linear(40, 60))
    model.head.weight = model.embed.weight
    return model


def sequences_of(length):
    return lambda: (torch.randn(N, length, 6), zoo.labels())


def time_first():
    return per_token(lambda x: x.transpose(0, 1).flatten(0, 1), lambda y, n: y.view(-1, n, 3)[0])


def batch_first():
    return per_token(lambda x: x.flatten(0, 1), lambda y, n: y.view(n, -1, 3)[:, 0])


# Lengths of 6 and 7 equal the real batch and the experiment's. At 8, both layouts put the
# first token of each of the experiment's examples in a row of that example.
LAYOUTS = {
    **{f"time first, {n} long": (time_first, sequences_of(n)) for n in (2, 6, 7)},
    **{f"batch first, {n} long": (batch_first, sequences_of(n)) for n in (6, 7, 8)},
    "attention, time first": (lambda: zoo.encoder(False), sequences_of(7)),
    "positions": zoo.WITH_SITES["embedding"],
    "tied embedding": (tied_language_model, zoo.tokens),
    "weight norm": zoo.WITH_SITES["weight norm"],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layout_is_found_without_a_trace(name):
    build, make_data = LAYOUTS[name]
    model, data = build(), make_data()
    noise = measured(randomised(model), data)
    assert noise.attrs["example_method"] == GHOST
    assert_examples(noise, model, oracle.gradients(model, CE, data, ORDER[:, None]), ORDER)


def reversed_rows(m, x):
    return m.b(m.a(x.flip(0)).flip(0).tanh())


def pairs_of_rows(m, x):
    """Neither in blocks nor interleaved: two tokens of each example, and then two more."""
    rows = x.view(len(x), 2, 2, 6).transpose(0, 1).reshape(-1, 6)
    return m.b(m.a(rows).tanh().view(2, len(x), 2, 5).sum((0, 2)))


@pytest.mark.parametrize(
    ("run", "width", "make_data"),
    [(reversed_rows, 5, zoo.table), (pairs_of_rows, 6, zoo.sequences)],
)
def test_a_wrong_layout_is_caught_though_its_terms_add_up(run, width, make_data):
    model, data = Net(run, a=nn.Linear(width, 5), b=nn.Linear(5, 3)), make_data()
    noise = measured(randomised(model), data)
    assert "one by one for inner.a.weight" in noise.attrs["example_method"]
    assert_examples(noise, model, oracle.gradients(model, CE, data, ORDER[:, None]), ORDER)


def test_a_layer_that_some_batches_skip():
    def run(m, x):
        return m.b(m.a(x).tanh() if bool(x[:, 0].sum() > 0) or len(x) != 6 else x)

    model, data = zoo.pair(run), zoo.table()
    data[0][ORDER, 0] = torch.tensor([1.0, -1, 1, -1, -1]).repeat_interleave(6)
    noise = measured(model, data)
    assert noise.attrs["example_method"] == GHOST
    alone = np.repeat(ORDER[:, None], 6, axis=1)  # a batch of one example takes the same branch
    assert_examples(noise, model, oracle.gradients(model, CE, data, alone), ORDER)


def test_a_recurrent_layer_falls_back_alone():
    model, data = zoo.recurrent(nn.LSTM), zoo.sequences()
    noise = measured(randomised(model), data)
    assert noise.attrs["example_method"].startswith(GHOST)
    assert_examples(noise, model, oracle.gradients(model, CE, data, ORDER[:, None]), ORDER)


def test_padding_weighs_each_example_by_its_tokens():
    model = per_token(lambda x: x, lambda y, n: y.mT)
    x, y = torch.randn(N, 4, 6), torch.randint(3, (N, 4))
    y[torch.arange(4) >= torch.randint(1, 5, (N, 1))] = -100
    y[ORDER[-1]] = -100
    noise = measured(model, (x, y))
    assert noise["example_norm"].sel(example=ORDER[-1]) == 0
    sums = oracle.gradients(model, nn.CrossEntropyLoss(reduction="sum"), (x, y), ORDER[:, None])
    mean_tokens = (y[ORDER] >= 0).sum(1).view(-1, 6).double().mean(1).repeat_interleave(6)
    assert_examples(noise, model, sums / mean_tokens.numpy()[:, None], ORDER)


@pytest.mark.parametrize("wrap", [randomised, lambda model: model], ids=["random", "separable"])
def test_each_example_bears_the_penalty(wrap):
    def forward(model, batch):
        penalty = sum(p.square().sum() for p in model.parameters())
        return (model(batch[0]), penalty), batch[1]

    def loss_fn(output, target):
        return CE(output[0], target) + 0.1 * output[1]

    model, data = wrap(zoo.mlp()), zoo.table()
    noise = measured(model, data, loss_fn, forward=forward)
    assert noise.attrs["example_method"].endswith("ghost norms")
    rows = oracle.gradients(model, loss_fn, data, ORDER[:, None], forward)
    assert_examples(noise, model, rows, ORDER)


def test_a_hook_that_scales_applies_to_each_term():
    model, data = zoo.mlp(), zoo.table()
    rows = oracle.gradients(model, CE, data, ORDER[:, None])
    rows[:, :40] *= 3
    model[0].weight.register_hook(lambda gradient: 3 * gradient)
    assert_examples(measured(model, data), model, rows, ORDER)


def test_a_hook_that_clips_leaves_no_terms():
    model = zoo.mlp()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    noise = measured(model, zoo.table())
    assert "example" not in noise.dims
    assert "do not add up" in noise.attrs["example_reason"]


def test_a_batch_that_is_sorted_on_the_way_names_no_example():
    def collate(items):
        return torch.utils.data.default_collate(sorted(items, key=lambda item: float(item[0][0])))

    dataset = torch.utils.data.TensorDataset(*zoo.table())
    loader = torch.utils.data.DataLoader(dataset, batch_size=6, collate_fn=collate)
    noise = measured(zoo.COUPLED["batch norm"](), loader)
    assert "cannot be told apart" in noise.attrs["example_reason"]


def test_augmented_examples_keep_their_ghost_norms():
    class Augmented(torch.utils.data.TensorDataset):
        def __getitem__(self, i):
            x, y = super().__getitem__(i)
            return torch.cat([x, torch.randn(1)]), y

    model = Net(lambda m, x: m.a(x[:, :5] * (x[:, 5:] > -50)), a=zoo.mlp())
    data = zoo.table()
    noise = measured(model, Augmented(*data))
    assert noise.attrs["example_method"] == GHOST
    assert_examples(noise, model, oracle.gradients(model.a, CE, data, ORDER[:, None]), ORDER)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 256)])
def test_autocast_and_a_scaled_loss(dtype, scale):
    model, data = zoo.mlp(nn.BatchNorm1d(8), nn.Tanh()), zoo.table()
    rows = terms_in_order(model, CE, data, 15)
    with torch.autocast(oracle.DEVICE.type, dtype):
        noise = measured(model, data, batch_size=15, loss_scale=scale)
    assert noise.attrs["example_method"] == GHOST
    np.testing.assert_allclose(
        noise["example_norm"].sel(example=ORDER),
        np.linalg.norm(rows, axis=1),
        rtol=10 * torch.finfo(dtype).eps,
    )


def test_an_overflow_is_infinite_and_spoils_no_other_example():
    x, y = torch.randn(N, 5), torch.randn(N, 1)
    y[ORDER[-1]] = 1e6
    with torch.autocast(oracle.DEVICE.type, torch.float16):
        noise = measured(nn.Linear(5, 1), (x, y), nn.MSELoss(), loss_scale=2, n_draws=20)
    assert noise["example"][np.isinf(noise["example_norm"])].values.tolist() == [ORDER[-1]]
    assert not any(noise[name].isnull().any() for name in noise)


def test_a_checkpoint_leaves_the_layers_after_it_their_rules():
    def run(m, x):
        return m.b(checkpoint(m.net, x, use_reentrant=False))

    model = zoo.Net(run, net=zoo.mlp(nn.BatchNorm1d(8), nn.Linear(8, 8)), b=nn.Linear(3, 3))
    noise = measured(model, zoo.table(), batch_size=8)
    assert noise.attrs["example_method"].startswith(GHOST)
