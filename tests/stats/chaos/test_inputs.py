"""What chaos_test and chaos_rate take, and what they say of it."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sgnstats as sgn
from benchmarks.planted import mirror, planted
from sgnstats import graphon
from sgnstats.workloads.mantel import mantel_objective
from tests.device import DEVICE


@given(st.integers(0, 2**32), st.integers(5, 40), st.integers(5, 40), st.integers(0, 2))
def test_the_effect_ignores_order_orientation_and_monotone_maps(seed, height, width, digits):
    rng = np.random.default_rng(seed)
    w = planted("rank one", 0.5, (height, width), rng).round(digits)
    other = -np.exp(rng.permutation(rng.permutation(w), axis=1)).T
    first, second = (sgn.chaos_test(x, n_resamples=1, rng=0) for x in (w, other))
    assert second.squared_effect.value == pytest.approx(first.squared_effect.value, abs=1e-5)
    assert second.parts["rows"] == pytest.approx(first.parts["columns"], abs=1e-5)
    assert first.ci[0] <= first.effect <= first.ci[1]


def test_any_container_gives_the_same_result(rng):
    w = planted("rank one", 0.1, (80, 90), rng).astype(np.float32)
    expected = repr(sgn.chaos_test(w, rng=0))
    parameter = torch.nn.Parameter(torch.tensor(w, device=DEVICE))
    for same in (
        w.tolist(),
        pd.DataFrame(w),
        np.asfortranarray(w),
        [w],
        w[None],
        parameter,
        [parameter],
    ):
        assert repr(sgn.chaos_test(same, rng=0)) == expected
    assert sgn.chaos_test(w, k=3, rng=0).effect == sgn.chaos_test(w, rng=0).effect


def test_a_symmetric_matrix_is_tested_off_its_diagonal(rng):
    w = mirror(rng.normal(size=(120, 120)))
    rounded = w * (1 + 1e-7 * rng.normal(size=w.shape)) + 1e6 * np.eye(120)
    assert sgn.chaos_test(rounded).n_samples == 120 * 119 // 2
    assert sgn.chaos_test(rounded).effect == pytest.approx(sgn.chaos_test(w).effect, abs=1e-3)
    assert sgn.chaos_test(rng.normal(size=(120, 120)) + 1e9 * np.eye(120)).n_samples == 120**2


def test_an_orthogonal_matrix_is_not_called_independent():
    result = sgn.chaos_test(stats.ortho_group.rvs(128, random_state=0), rng=0)
    assert result.pvalue == 0.001
    assert "orthogonal" in result.notes[0]


def test_replicas_of_different_spread_are_pointed_out(rng):
    result = sgn.chaos_test([rng.normal(0, spread, (80, 80)) for spread in (1, 2)], rng=0)
    assert "differ in level or spread" in result.notes[0]


def test_rows_and_columns_may_have_their_own_labels(rng):
    rows = np.array(["a", "b", "c"]).repeat(20)
    columns = torch.arange(100) % 2
    w = rng.normal(size=(60, 100)) + (rows == "a")[:, None] * columns.numpy()
    assert sgn.chaos_test(w, rng=0).ci[0] > 0.03
    conditional = sgn.chaos_test(w, labels=(rows, columns), rng=0)
    assert conditional.pvalue > 0.05
    assert conditional.ci[0] == 0


def test_weights_that_barely_moved_are_flagged_and_their_increments_tested():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(200, 1)).to(DEVICE)
    before = {f"module.{name}": w.clone() for name, w in model.state_dict().items()}
    model[0].weight.data += (1e-3 * torch.randn(200, 1) * torch.randn(200)).to(DEVICE)
    result = sgn.chaos_test(model, initial=before, rng=0)
    assert result.moved == pytest.approx(1e-3 * 600**0.5, rel=0.2)
    assert result.ci[1] < 0.02
    assert "1.weight is left out" in result.notes[0]
    assert "increments" in result.notes[1]
    assert sgn.chaos_test(model, initial=before, increments=True, rng=0).effect > 0.8
    both = sgn.chaos_test([model, {"epoch": 3, "model": before}], rng=0)
    assert both.table.at["0.weight", "n_samples"] == 80_000


def test_one_dependent_matrix_is_found_among_hundreds(rng):
    layers = {f"block{i}": rng.normal(size=(72, 72)) for i in range(200)}
    null = sgn.chaos_test(layers, rng=0)
    assert null.table["pvalue"].min() < 0.05 < null.pvalue
    layers["kernel"] = planted("rank one", 0.1, (72, 72), rng).reshape(72, 8, 3, 3)
    result = sgn.chaos_test(layers, rng=0)
    assert (result.matrix, result.pvalue) == ("kernel", 0.001)
    assert result.effect == result.table.at["kernel", "effect"]


def test_a_rate_by_layer(rng):
    def net(n):
        return {
            "falls": planted("rank one", 8 / n, (n, n), rng),
            "stays": planted("two blocks", 0.3, (n, n), rng),
            "none": rng.normal(size=(n, n)),
        }

    weights = {n: [net(n) for _ in range(4)] for n in (256, 64, 128)}
    rate = sgn.chaos_rate(weights, rng=0)
    assert rate.layers["verdict"].tolist() == ["falls", "flat", "absent"]
    assert rate.table["n_seeds"].to_dict() == {64: 4, 128: 4, 256: 4}
    tests = {n: [sgn.chaos_test(one) for one in nets] for n, nets in weights.items()}
    assert sgn.chaos_rate(tests).exponent == pytest.approx(rate.exponent)


def test_graphon_paths_are_dependent_until_their_labels_are_given():
    paths = {}
    labels = {n: np.arange(n) % 2 for n in (64, 128)}
    for n, own in labels.items():
        start = np.array([[0.2, 0.4], [0.4, 0.9]])[np.ix_(own, own)]
        paths[n] = graphon.sgd(
            mantel_objective(),
            start,
            step_size=0.01,
            n_steps=20,
            noise_scale=0.2,
            n_replicas=3,
            rng=n,
        )
    assert sgn.chaos_rate(paths, rng=0).table["low"].min() > 0.3
    assert sgn.chaos_rate(paths, labels=labels, rng=0).verdict == "absent"
    assert sgn.chaos_test(paths[64], labels=labels[64], increments=True, rng=0).ci[1] < 0.05


def test_stacked_experts_are_not_flattened_but_kernels_are(rng):
    layers = {
        "experts": planted("rank one", 0.2, (2, 64, 64), rng),
        "conv": rng.random((32, 16, 3)),
    }
    table = sgn.chaos_test(layers, rng=0).table
    assert table["shape"].tolist() == ["2 × 64 × 64", "32 × 48"]
    assert table.at["experts", "low"] > 0.1


def test_a_checkpoints_odd_matrices_are_tested_or_named(rng):
    w = torch.tensor(rng.normal(size=(80, 80)))
    padded = torch.cat([torch.zeros(1, 200), torch.tensor(rng.normal(size=(99, 200)))])
    model = {"sparse": w.relu().to_sparse(), "int8": (20 * w).to(torch.int8), "padded": padded}
    mask = torch.full((9, 9), -torch.inf).triu(1)
    optimizer = {"state": {0: {"momentum": w}}, "param_groups": []}
    checkpoint = {"model": model, "head": {"mask": mask, "w": w}, "opt": optimizer}
    result = sgn.chaos_test(checkpoint, initial={"head.w": w}, rng=0)
    assert result.table.index.tolist() == ["sparse", "int8", "padded", "head.w"]
    assert result.table.at["sparse", "effect"] == sgn.chaos_test(w.relu()).effect
    assert [note.split()[0] for note in result.notes] == ["head.mask", "padded:", "head.w:"]


def test_doubtful_increments_are_pointed_out(rng):
    start = torch.tensor(rng.normal(size=(99, 99))).float()
    end = start + 1e-3 * torch.tensor(planted("rank one", 1, (99, 99), rng)).float()
    options = {"initial": start, "increments": True, "rng": 0}
    assert not sgn.chaos_test(end, **options).notes
    assert "rounding" in sgn.chaos_test(end.bfloat16(), **options).notes[0]
    assert "its own start" in sgn.chaos_test(end.flip(0), **options).notes[0]


def test_copies_do_not_narrow_a_rate(rng):
    once = {n: planted("rank one", 12 / n, (n, n), rng) for n in (64, 128, 256)}
    copies = {n: w + 0.01 * rng.normal(size=(6, n, n)) for n, w in once.items()}
    assert sgn.chaos_rate(copies).ci == pytest.approx(sgn.chaos_rate(once).ci, abs=0.03)


def test_a_second_replica_does_not_blow_the_interval_up(rng):
    pairs = rng.normal(size=(200, 2, 80, 80))
    assert max(sgn.chaos_test(pair, n_resamples=1).ci[1] for pair in pairs) < 0.2


def test_bad_input(rng):
    w = rng.random((40, 40))
    real = np.linspace(0, 1, 40)
    for weights, options, cause in [
        (np.ones((99, 99)), {}, "constant"),
        (np.eye(99), {}, "constant off the diagonal"),
        (w[:3, :3], {}, "Add replicas"),
        (w[:9, :9], {"method": "dhsic"}, "Add replicas"),
        (w[:2], {"k": 3}, "k = 3 needs"),
        ("last.pt", {}, "torch.load"),
        (w[0], {}, "a matrix"),
        (w * np.nan, {}, "NaN"),
        ([w, w[1:]], {}, "chaos_rate"),
        (w, {"increments": True}, "initial="),
        (w, {"initial": w, "increments": True}, "equal their start"),
        (w, {"initial": w[1:]}, "initial has shape"),
        ({"a": w}, {"initial": {"b": w}}, "lacks a"),
        ({"a": w[0]}, {}, "no floating-point matrix"),
        (w, {"labels": np.arange(40)}, "fewer labels"),
        (w, {"labels": [0, 1] * 3}, "one label per vertex"),
        (w, {"labels": real * np.nan}, "missing"),
        (real + real[:, None], {"labels": real}, "so closely"),
        (w, {"method": "moments", "n_splits": 2}, "n_splits belongs"),
        (w, {"confidence": 95}, "between 0 and 1"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sgn.chaos_test(weights, **options)
    for weights, options, cause in [
        ({40: w}, {}, "two or more widths"),
        ({"narrow": w, "wide": w}, {}, "A width must be"),
        ({20: w, 40: w}, {"initial": w}, "initial must map"),
        ({20: w, 40: np.ones((40, 40))}, {}, "At width 40: .*constant"),
        ({20: w, 40: {"a": w}}, {}, "tested alike"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sgn.chaos_rate(weights, **options)
