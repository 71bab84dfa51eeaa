"""Streams give the numbers of their own batches, and lose nothing unless asked to."""

import itertools
import queue
import random
import threading
from collections import namedtuple
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import sgnstats as sgn
from sgnstats.capture.data.frozen import Freezer
from sgnstats.capture.data.repeats import goes_round, numbered
from tests.capture.training import CE
from tests.device import DEVICE
from tests.oracle import gradients, noise_vectors

X = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(400) % 3


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).to(DEVICE)


def capture(model, data, **options):
    return sgn.capture_noise(model, CE, data, **{"n_draws": 6, "rng": 0, **options})


class Rows(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        for i in self.order:
            yield X[i], Y[i]


class Table:
    """As Hugging Face's streaming data set, which has columns and no length."""

    column_names = ("x", "y")

    def __getitem__(self, column):
        raise AssertionError

    def __iter__(self):
        return zip(X, Y, strict=True)


class Positioned:
    """The loader of llm.c, with a buffer that it uses again."""

    def __init__(self, n=400):
        self.n = n
        self.position = 0
        self.buffer = torch.empty(8, 4)

    def next_batch(self):
        rows = slice(self.position, self.position + 8)
        self.position = (self.position + 8) % self.n
        return self.buffer.copy_(X[rows]), Y[rows]


def batches():
    yield from zip(X.split(8), Y.split(8), strict=True)


def assert_as_oracle(noise, model, rows):
    exact = gradients(model, CE, (X, Y), rows)
    mean = exact.mean(0)
    np.testing.assert_allclose(noise["norm"], np.linalg.norm(exact - mean, axis=1), rtol=1e-4)
    variance = exact.var(0, ddof=1).sum()
    square = mean @ mean - variance / len(rows)
    np.testing.assert_allclose(noise["squared_gradient_norm"], square, rtol=1e-3)
    return variance


IN_ORDER = {
    "data set": lambda: (Rows(range(400)), {"batch_size": 8}),
    "table": lambda: (Table(), {"batch_size": 8}),
    "loader with workers": lambda: (DataLoader(Rows(range(400)), 8, num_workers=1), {}),
    "collate_fn": lambda: (
        DataLoader(
            Rows(range(400)),
            8,
            collate_fn=lambda rows: [*map(torch.stack, zip(*rows, strict=True))],
        ),
        {},
    ),
    "unbatched loader": lambda: (DataLoader(Rows(torch.arange(400).split(8)), None), {}),
    "method": lambda: (Positioned().next_batch, {}),
    "numpy": lambda: (taking(iter([(x.double().numpy(), y.numpy()) for x, y in batches()])), {}),
    "generator function": lambda: (batches, {}),
    "generator": lambda: (batches(), {"consume": True}),
}


@pytest.mark.parametrize("kind", IN_ORDER)
def test_the_draws_are_the_streams_own_batches(model, kind):
    data, options = IN_ORDER[kind]()
    noise = capture(model, data, **options)
    variance = assert_as_oracle(noise, model, np.arange(48).reshape(6, 8))
    np.testing.assert_allclose(noise["trace"], 8 * variance, rtol=1e-4)
    own = np.linalg.norm(gradients(model, CE, (X, Y), np.arange(48)[:, None]), axis=1)
    np.testing.assert_allclose(noise["example_norm"], own, rtol=1e-4)
    told = [noise.attrs[name] for name in ("sampling", "reference", "batch_size", "n_examples")]
    assert told == ["from a stream", "draws", 8, 48]


@pytest.mark.parametrize("method", ["gram", "factored", "vectorised"])
def test_the_fast_paths_take_a_stream(model, method):
    noise = capture(model, Positioned().next_batch, method=method)
    assert_as_oracle(noise, model, np.arange(48).reshape(6, 8))


def test_several_sizes_and_accumulation(model):
    noise = capture(model, Rows(range(400)), batch_size=[4, 10])
    for size in (4, 10):
        assert_as_oracle(noise.sel(batch_size=size), model, np.arange(6 * size).reshape(6, size))
    noise = capture(model, Positioned().next_batch, accumulate=2)
    assert_as_oracle(noise, model, np.arange(96).reshape(6, 16))


def test_an_example_that_comes_again_counts_once_among_the_examples(model):
    rows = np.random.default_rng(0).integers(20, size=(12, 8))
    for data in (Rows(rows.ravel()), DataLoader(Rows(rows), None)):
        noise = capture(model, data, batch_size=8, n_draws=12)
        assert_as_oracle(noise, model, rows)
        assert noise.attrs["sampling"] == "from a stream"
        assert noise.sizes["example"] == len(np.unique(rows))


@pytest.mark.parametrize("order", [range(30), itertools.cycle(range(30))], ids=["ends", "cycles"])
def test_a_finite_stream_of_examples_is_a_data_set(model, order):
    noise = capture(model, DataLoader(Rows(order), 8), n_draws=20)
    assert noise.identical(capture(model, (X[:30], Y[:30]), batch_size=8, n_draws=20))
    exact = noise_vectors(model, CE, (X[:30], Y[:30]), noise["batch"].values, "full")
    np.testing.assert_allclose(noise["norm"], np.linalg.norm(exact, axis=1), rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [lambda: Positioned(24).next_batch, lambda: DataLoader(Rows(torch.arange(20).split(8)), None)],
)
def test_a_finite_stream_of_batches_is_drawn_from_by_batch(model, make):
    noise = capture(model, make(), n_draws=20)
    rows = [row[row >= 0] for row in noise["batch"].values]
    assert {row[0] for row in rows} == {0, 8, 16}
    assert all((np.diff(row) == 1).all() for row in rows)
    assert noise.attrs["sampling"] == "from a finite stream"
    assert_as_oracle(noise, model, rows)


def test_epochs_are_told_from_independent_draws(model):
    rng = np.random.default_rng(0)
    for n, length in itertools.product([50, 500], [1.5, 3, 20]):
        epochs = np.concatenate([rng.permutation(n) for _ in range(20)])[: int(n * length)]
        assert goes_round(numbered(epochs))
        assert not goes_round(numbered(rng.integers(n, size=len(epochs))))
    epochs = np.concatenate([rng.permutation(20) for _ in range(4)])
    noise = capture(model, Rows(epochs), batch_size=8, n_draws=10)
    assert (noise.attrs["sampling"], noise.attrs["n_examples"]) == ("from a finite stream", 20)


def test_batches_of_different_lengths_keep_their_size_and_their_examples(model):
    def sequences():
        for number, (x, y) in enumerate(batches()):
            yield {"x": x[:, None].expand(-1, number + 1, -1), "y": list(map(str, y.tolist()))}

    def forward(model, batch):
        return model(batch["x"].mean(1)), torch.tensor(list(map(int, batch["y"])), device=DEVICE)

    noise = capture(model, sequences, forward=forward)
    assert_as_oracle(noise, model, np.arange(48).reshape(6, 8))
    own = np.linalg.norm(gradients(model, CE, (X, Y), np.arange(48)[:, None]), axis=1)
    np.testing.assert_allclose(noise["example_norm"], own, rtol=1e-4)
    assert noise.attrs["batch_size"] == 8


class Shuffled(IterableDataset):
    """A buffer, a generator and a count of epochs, all its own."""

    def __init__(self):
        self.rng = random.Random(0)
        self.buffer = []
        self.epoch = 0

    def __iter__(self):
        try:
            for i in range(self.epoch, 400):
                self.buffer.append(i)
                if len(self.buffer) > 20:
                    row = self.buffer.pop(self.rng.randrange(20))
                    yield X[row] + torch.rand(4), Y[row]
        finally:
            self.epoch += 1


class Shards:
    """It closes one file to open the next."""

    def __init__(self, path, files):
        path.write_bytes(bytes(range(40)))
        self.open = lambda: files.enter_context(path.open("rb"))
        self.file = self.open()

    def __call__(self):
        rows = list(self.file.read(8))
        if not rows:
            self.file.close()
            self.file = self.open()
            return self()
        return X[rows], Y[rows]


def sampling(draw):
    def get_batch():
        rows = draw()
        return X[rows], Y[rows]

    return get_batch


def taking(iterator):
    return lambda: next(iterator)


def with_reader(function):
    return function, function


def with_iterator(loader):
    return loader, taking(iter(loader))


REWOUND = {
    "torch": lambda *_: with_reader(sampling(lambda: torch.randint(400, (8,)))),
    "python": lambda *_: with_reader(sampling(lambda: random.sample(range(400), 8))),
    "own": lambda *_: with_reader(sampling(partial(np.random.default_rng(0).choice, 400, 8))),
    "position": lambda *_: with_reader(Positioned().next_batch),
    "cycle": lambda *_: with_reader(taking(itertools.cycle(list(batches())))),
    "files": lambda *where: with_reader(Shards(*where)),
    "buffer": lambda *_: with_iterator(DataLoader(Shuffled(), 8)),
}


@pytest.mark.parametrize("kind", REWOUND)
def test_training_gets_the_same_batches(model, kind, tmp_path):
    def seen(measures):
        torch.manual_seed(1)
        random.seed(1)
        with ExitStack() as files:
            data, read = REWOUND[kind](tmp_path / "shard", files)
            first = read()[0].clone()
            if measures:
                assert capture(model, data, examples=0).identical(capture(model, data, examples=0))
            return torch.cat([first, *(read()[0].clone() for _ in range(8))])

    assert torch.equal(seen(True), seen(False))


def test_rng_seeds_a_function(model):
    get_batch = sampling(partial(np.random.default_rng(0).choice, 400, 8))
    one, other = (capture(model, get_batch, rng=rng, examples=0)["norm"] for rng in (0, 1))
    assert not np.isin(one, other).any()
    unseeded = sampling(lambda: np.random.default_rng().choice(400, 8))
    assert capture(model, unseeded, examples=0).attrs["sampling"] == "from a stream"


def through_queue(iterator):
    waiting = queue.SimpleQueue()
    for batch in iterator:
        waiting.put(batch)
    return waiting.get_nowait, waiting.get_nowait


class Wrapping(IterableDataset):
    def __init__(self, iterator):
        self.iterator = iterator

    def __iter__(self):
        return self.iterator


ONE_SHOT = {
    "bare": lambda it: (it, taking(it)),
    "closure": lambda it: with_reader(taking(it)),
    "partial": lambda it: with_reader(partial(next, it)),
    "default": lambda it: with_reader(lambda it=it: next(it)),
    "method": lambda it: with_reader(it.__next__),
    "wrapped": lambda it: (DataLoader(Wrapping(it), None), taking(it)),
    "cycle": lambda it: with_reader(taking(itertools.cycle(it))),
    "loader": lambda _: with_reader(taking(iter(DataLoader(TensorDataset(X, Y), 8)))),
    "queue": through_queue,
}


@pytest.mark.parametrize("kind", ONE_SHOT)
def test_a_one_shot_stream_is_refused_before_it_loses_anything(model, kind):
    data, read = ONE_SHOT[kind](batches())
    with pytest.raises(ValueError, match=r"Nothing was changed.*consume=True"):
        capture(model, data)
    assert torch.equal(read()[0], X[:8])
    noise = capture(model, data, consume=True, examples=0)
    assert_as_oracle(noise, model, np.arange(8, 56).reshape(6, 8))
    assert torch.equal(read()[0], X[56:64])


def test_a_stream_that_another_thread_is_reading_is_refused(model):
    loader = Positioned()
    has_read = threading.Event()
    may_end = threading.Event()

    def prefetch():
        loader.next_batch()
        has_read.set()
        may_end.wait()

    thread = threading.Thread(target=prefetch, daemon=True)
    thread.start()
    has_read.wait()
    with pytest.raises(ValueError, match=r"another thread.*consume=True"):
        capture(model, loader.next_batch)
    may_end.set()
    thread.join()
    assert loader.position == 8


def test_a_position_that_cannot_be_seen_is_noticed_after_two_batches(model, tmp_path):
    path = tmp_path / "position"
    path.write_text("")

    def rows():
        path.write_text(path.read_text() + ".")
        return torch.arange(8) + len(path.read_text())

    with pytest.raises(ValueError, match=r"lost the 2 items.*consume=True"):
        capture(model, sampling(rows))
    assert path.read_text() == ".."


def test_a_stream_that_will_not_fit_is_refused_early(model):
    stream = batches()
    with pytest.raises(MemoryError, match=r"Lower n_draws to \d+, or raise memory_budget"):
        capture(model, stream, consume=True, n_draws=10**5, memory_budget=1e6)
    assert len(list(stream)) == 42
    short = capture(model, Rows(range(30)), batch_size=8, n_draws=2000, memory_budget=2e6)
    assert short.attrs["n_examples"] == 30


class Sharded(IterableDataset):
    def __iter__(self):
        return iter(Rows(range(get_worker_info().id, 400)))


@pytest.mark.parametrize(
    ("data", "options", "error", "cause"),
    [
        (lambda split: None, {}, TypeError, "without arguments"),
        (lambda: None, {}, ValueError, "gave None"),
        (lambda: (X[:8], Y[:8]), {}, ValueError, "same at every call"),
        (lambda: (torch.randn(4), 1), {}, ValueError, "If it is one example"),
        (lambda: batches(), {}, TypeError, "generator that cannot be copied"),
        (Rows([]), {}, ValueError, "used up"),
        (Sharded(), {}, AttributeError, "without workers"),
        (batches, {"batch_size": 4}, ValueError, "whole batches of 8"),
        (batches, {"replace": True}, ValueError, "no indices"),
        (batches, {"reference": "full"}, ValueError, "come from a stream"),
        (batches, {"consume": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_streams(model, data, options, error, cause):
    with pytest.raises(error, match=cause):
        capture(model, data, **options)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_frozen_item_is_a_small_and_exact_copy():
    class Tagged(torch.Tensor):
        pass

    kinds = [
        X[3],
        X[:2].T.bfloat16(),
        X[:2, 0] > 0,
        Y[1],
        X[:0],
        torch.complex(X[0], X[1]).conj(),
        X[:2].to_sparse(),
        X[:2].to_sparse_csr(),
        X[0].as_subclass(Tagged),
        X[0].clone().requires_grad_(),
    ]
    item = namedtuple("Item", "tensors text")(kinds, "text")
    freezer = Freezer()
    frozen = freezer.freeze(item)
    copy = freezer.thaw(frozen)
    assert len(frozen) < X.nbytes / 4
    assert freezer.freeze(copy) == frozen
    assert (type(copy), type(copy.tensors[-2]), copy.text) == (type(item), Tagged, "text")
    assert copy.tensors[-1].requires_grad
    torch.testing.assert_close(copy.tensors, kinds, rtol=0, atol=0)
