"""With a separable loss, every path gives each example's own gradient."""

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
import xarray as xr
from torch import nn
from torch.utils import data as torch_data
from torch_geometric.data import Data

import sgnstats as sgn
from sgnstats.capture.examples import tally, terms
from sgnstats.store.schema import stack_steps, unpadded
from tests import oracle
from tests.capture import zoo
from tests.capture.calls import CE, PATHS
from tests.capture.examples.oracle import assert_examples, measured, seeded_order
from tests.capture.zoo import N, Net
from tests.device import needs_float64

ORDER = seeded_order(N)
SEPARABLE = {**zoo.WITH_SITES, **zoo.WITHOUT_SITES}
NOT_UNDER_VMAP = (
    "gru",
    "gru cell",
    "lstm cell",
    "rnn",
    "lstm",
    "custom function",
    "sparse embedding",
)


def own(model, data, ids, loss_fn=CE, forward=None):
    return oracle.gradients(model, loss_fn, data, np.asarray(ids)[:, None], forward)


def assert_covariance(noise, rows, ids, mean):
    squares = np.square(rows - mean).sum(1)
    np.testing.assert_allclose(noise["trace"], squares.mean(), rtol=1e-4)
    np.testing.assert_allclose(noise["noise_scale"], squares.mean() / (mean @ mean), rtol=1e-4)
    shares = noise["example_share"].sel(example=ids)
    np.testing.assert_allclose(shares, squares / squares.sum(), rtol=1e-4)


@pytest.mark.parametrize("name", SEPARABLE)
def test_the_zoo_on_every_path(name):
    build, make_data = SEPARABLE[name]
    model, data = build(), make_data()
    rows = own(model, data, ORDER)
    spectrum = np.linalg.svd(rows - rows.mean(0), compute_uv=False) ** 2 / N
    for method in PATHS:
        if method == "vectorised" and name in NOT_UNDER_VMAP:
            continue
        noise = measured(model, data, method=method)
        assert_examples(noise, model, rows, ORDER)
        assert_covariance(noise, rows, ORDER, rows.mean(0))
        np.testing.assert_allclose(
            noise["spectrum"][: len(spectrum)], spectrum, atol=1e-5 * spectrum[0]
        )
        rank = spectrum.sum() ** 2 / (spectrum @ spectrum)
        np.testing.assert_allclose(noise["effective_rank"], rank, rtol=1e-4)
        if name in zoo.WITH_SITES:
            assert noise.attrs["example_method"] == "own gradients, ghost norms"


@pytest.mark.parametrize("method", PATHS)
@pytest.mark.parametrize("reference", ["full", "draws"])
def test_a_subset_is_the_same_on_every_path(method, reference):
    summed = nn.CrossEntropyLoss(reduction="sum")
    model, data = zoo.mlp(), zoo.table(90)
    options = {"batch_size": [3, 60], "examples": 70, "reference": reference}
    noise = measured(model, data, summed, method=method, **options)
    assert noise["example_norm"].dims == ("example",)
    ids = seeded_order(90)[:70]
    everyone = own(model, data, range(90))
    assert_examples(noise, model, everyone[ids], ids)
    if reference == "full":
        assert_covariance(noise, everyone[ids], ids, everyone.mean(0))
    else:
        assert "example_share" not in noise
        assert noise["trace"].dims == ("batch_size",)


def test_small_chunks_change_nothing(monkeypatch):
    monkeypatch.setattr(terms, "_CHUNK_ENTRIES", 500)
    monkeypatch.setattr(tally, "_MOST_WAITING", 1)
    model, data = zoo.mlp(), zoo.table(150)
    ids = seeded_order(150)
    assert_examples(measured(model, data, method="loop"), model, own(model, data, ids), ids)


@pytest.mark.parametrize("method", ["gram", "factored", "loop"])
def test_a_mean_that_dwarfs_the_noise_leaves_the_shares_right(method):
    model = nn.Linear(5, 1)
    data = 1 + 0.03 * torch.randn(600, 5), torch.full((600, 1), 30.0)
    noise = measured(model, data, nn.MSELoss(), method=method, examples=100)
    everyone = own(model, data, range(600), nn.MSELoss())
    ids = noise["example"].values
    assert_covariance(noise, everyone[ids], ids, everyone.mean(0))


@needs_float64
def test_a_norm_whose_square_overflows_float32_is_finite():
    model = nn.Linear(5, 1)
    x, y = torch.randn(N, 5), torch.randn(N, 1)
    y[ORDER[-1]] = 1e22
    noise = measured(
        model,
        (x, y),
        nn.MSELoss(),
        method="loop",
        batches=ORDER[:12].reshape(2, 6),
        reference="draws",
    )
    assert noise.attrs["dtype"] == "float32"
    exact = np.linalg.norm(own(model, (x, y), range(N), nn.MSELoss()), axis=1)
    np.testing.assert_allclose(noise["example_norm"], exact, rtol=1e-4)


def graph(n=N, **masks):
    edges = torch.randint(n, (2, 3 * n))
    return Data(x=torch.randn(n, 5), edge_index=edges, y=zoo.labels(n), **masks)


def on_nodes(model, data):
    return model(data.x, data.edge_index)


@pytest.mark.parametrize("method", ["gram", "factored", "loop"])
@pytest.mark.parametrize("norm", [None, "batch"])
def test_an_example_of_one_graph_is_a_training_node(method, norm):
    model = gnn.GCN(5, 8, 2, 3, norm=norm, act="tanh")
    data = graph(2 * N, train_mask=torch.arange(2 * N) % 2 == 1)
    ids = 2 * ORDER + 1
    rows = own(model, data, ids, forward=on_nodes)
    assert_examples(measured(model, data, method=method), model, rows, ids)


def test_sampled_neighbours_give_each_node_its_own_gradient():
    """Every edge within reach is kept, and SAGE reads no others."""
    model = gnn.GraphSAGE(5, 8, 2, 3, act="tanh")
    data = graph(train_mask=torch.ones(N, dtype=torch.bool))
    noise = measured(model, data, neighbours=[99, 99])
    assert noise.attrs["example_method"] == "terms of a batch, ghost norms"
    assert_examples(noise, model, own(model, data, ORDER, forward=on_nodes), ORDER)


@pytest.mark.parametrize("is_random", [False, True])
def test_an_example_of_many_graphs_is_a_graph(is_random):
    def run(m, x, edge_index, batch):
        noise = 0 * torch.rand(()) if is_random else 0
        return gnn.global_add_pool(m.net(x, edge_index), batch) + noise

    model = Net(run, net=gnn.GIN(5, 24, 2, 3, act="tanh"))
    graphs = [graph(3 + k % 7) for k in range(N)]
    for one in graphs:
        one.y = one.y[:1]
    rows = own(model, graphs, ORDER, forward=lambda m, b: m(b.x, b.edge_index, b.batch))
    noise = measured(model, graphs, method="loop")
    assert noise.attrs["example_method"].endswith("ghost norms")
    assert_examples(noise, model, rows, ORDER)


def test_a_weighted_sampler_gives_the_examples_of_its_batches():
    model, data = zoo.mlp(), zoo.table(200)
    sampler = torch_data.WeightedRandomSampler(torch.arange(200) % 2, 200)
    loader = torch_data.DataLoader(torch_data.TensorDataset(*data), 6, sampler=sampler)
    noise = measured(model, loader, n_draws=20, examples=40)
    ids = np.array(list(dict.fromkeys(noise["batch"].values.ravel()))[:40])
    assert (ids % 2 == 1).all()
    assert_examples(noise, model, own(model, data, ids), ids)


def test_one_heavy_direction_among_a_hundred_shows():
    x = torch.randn(2000, 101)
    x[:, 0] = torch.distributions.StudentT(1.3).sample((2000,))
    noise = measured(nn.Linear(101, 1, bias=False), (x,), lambda output, _: output.mean())
    along = noise["example_projection"].isel(axis=0)
    assert abs(np.corrcoef(along, x.numpy()[noise["held_out"].values, 0])[0, 1]) > 0.99


def test_for_gaussian_gradients_the_squared_norm_varies_twice_as_much_as_the_products():
    x = torch.randn(10_000, 8) * torch.linspace(0.2, 2, 8)
    noise = measured(nn.Linear(8, 1, bias=False), (x,), lambda output, _: output.mean())
    ratio = (noise["example_norm"] ** 2).var() / noise["product_variance"]
    assert float(ratio) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(
    ("middle", "n", "expected"),
    [(nn.ReLU(), 12_000, 12_000), (nn.ReLU(), 12_001, 10_000), (nn.Dropout(), 12_000, 128 * 6)],
)
def test_how_many_are_measured(middle, n, expected):
    assert measured(zoo.mlp(middle), zoo.table(n)).sizes["example"] == expected


@pytest.mark.parametrize("middle", [nn.ReLU(), nn.Dropout(), nn.BatchNorm1d(8)], ids=str)
def test_the_draws_are_the_same_without_the_examples(middle):
    model, data = zoo.mlp(middle), zoo.table()
    without = measured(model, data, examples=0)
    assert "example_norm" not in without
    assert without.attrs["example_reason"] == "examples=0 asks for none"
    without = without.drop_vars(["trace", "noise_scale"])  # which the examples give more exactly
    xr.testing.assert_equal(measured(model, data)[list(without)], without)


@pytest.mark.parametrize("method", ["gram", "loop"])
@pytest.mark.parametrize("n", [1, 3])
def test_too_few_examples_for_a_pilot(method, n):
    noise = measured(zoo.mlp(), zoo.table(), method=method, examples=n)
    assert noise.sizes["example"] == n
    assert "example_projection" not in noise
    assert ("product_variance" in noise) == (n == 3)


def test_a_negative_count_is_refused():
    with pytest.raises(ValueError, match="examples"):
        measured(zoo.mlp(), zoo.table(), examples=-1)


def test_an_example_that_no_draw_held_cannot_fail_the_capture():
    class Damaged(torch_data.TensorDataset):
        def __getitem__(self, i):
            if i == 20:
                raise OSError("unreadable")
            return super().__getitem__(i)

    batches = np.arange(12).reshape(2, 6)
    noise = measured(zoo.mlp(nn.Dropout()), Damaged(*zoo.table()), batches=batches)
    assert "unreadable" in noise.attrs["example_reason"]


def test_steps_with_other_examples_are_stacked_saved_and_taken_apart(tmp_path):
    model, data = zoo.mlp(), zoo.table()
    counts = {0: N, 1: 9, 2: 0}
    steps = {k: measured(model, data, examples=n, rng=k, method="loop") for k, n in counts.items()}
    assert [steps[k].sizes.get("axis") for k in steps] == [3, 2, None]
    sgn.save(stack_steps(steps), tmp_path / "noise.nc")
    stacked = sgn.load(tmp_path / "noise.nc")
    for k, capture in steps.items():
        step = unpadded(stacked.sel(step=k))
        assert set(step) == set(capture)
        for name in capture:
            xr.testing.assert_equal(step[name].reset_coords(drop=True), capture[name])


def test_a_folder_from_before_the_examples_is_resumed(tmp_path):
    def recorder(**options):
        return sgn.NoiseRecorder(
            model, CE, data, batch_size=6, n_draws=4, rng=0, folder=tmp_path, **options
        )

    model, data = zoo.mlp(nn.Dropout()), zoo.table()
    recorder(examples=0).measure(0)
    resumed = recorder(resume=True, examples=12)
    resumed.measure(1)
    assert resumed.to_dataset()["example_norm"].count("example").values.tolist() == [0, 12]


def test_attribution_takes_no_shares_from_a_subset():
    model, data = zoo.mlp(), zoo.table()
    subset = sgn.attribute(measured(model, data, n_draws=100, examples=10), data)
    whole = sgn.attribute(measured(model, data, n_draws=100), data)
    assert "share" not in subset.groups["class"]
    assert whole.groups["class"]["share"].sum() == pytest.approx(1)
