import numpy as np
import pytest
import torch

import sgnstats as sgn
from sgnstats.stats.independence.chaos import _submatrices


def rate(draw, times, rng, **options):
    return np.mean(
        [
            sgn.chaos_test(draw(), n_resamples=19, rng=rng, **options).pvalue <= 0.05
            for _ in range(times)
        ]
    )


def mirror(w):
    return np.triu(w) + np.triu(w, 1).mT


def test_level_and_power(rng):
    assert 0.03 <= rate(lambda: rng.normal(size=(32, 40)), 1000, rng, n_splits=3) <= 0.07
    assert (
        rate(
            lambda: rng.normal(size=(256, 256)) + rng.normal(size=256) + rng.normal(size=(256, 1)),
            50,
            rng,
        )
        >= 0.9
    )


@pytest.mark.parametrize("symmetric", [False, True])
def test_samples_share_no_row_or_column(rng, symmetric):
    splits = _submatrices(np.arange(49.0**2).reshape(1, 49, 49), 3, symmetric, 8, rng)
    assert len(np.unique(splits)) == np.size(splits)
    rows, columns = np.divmod(splits[-1], 49)
    counts = [len(np.unique(part)) for part in (rows, columns)]
    assert counts == [3 * len(rows)] * 2
    assert not (symmetric and np.isin(rows, columns).any())


@pytest.mark.parametrize("continuous", [False, True])
def test_given_the_labels_edges_are_independent(rng, continuous):
    labels = rng.random(300) if continuous else rng.integers(2, size=300)

    def draw():
        return mirror((labels + labels[:, None] + 0.3 * rng.normal(size=(300, 300))).clip(0, 2))

    assert rate(draw, 20, rng, n_splits=2) >= 0.9
    assert rate(draw, 100, rng, labels=labels, n_splits=2) <= 0.12


def test_weights_that_barely_moved_are_flagged_and_their_increments_tested():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(200, 3))
    before = {name: w.clone() for name, w in model.state_dict().items()}
    model[0].weight.data += 1e-3 * torch.randn(200, 1) * torch.randn(200)
    result = sgn.chaos_test(model, initial=before, rng=0)
    assert result.moved == pytest.approx(1e-3 * 600**0.5, rel=0.2)
    assert "increments=True" in result.notes[1]
    assert "1.weight is left out" in result.notes[0]
    assert sgn.chaos_test(model, initial=before, increments=True, rng=0).pvalue <= 0.01
    assert (
        sgn.chaos_test([model, {"epoch": 3, "model": before}], rng=0).table.at[
            "0.weight", "n_samples"
        ]
        == 200
    )


def test_bad_input(rng):
    for weights, options, cause in [
        (np.ones((99, 99)), {}, "constant"),
        (rng.random((9, 9)), {}, "Add replicas"),
        ("last.pt", {}, "torch.load"),
        (rng.random(99), {}, "a matrix"),
        (rng.random((99, 99)), {"increments": True}, "initial="),
        (rng.random((99, 99)), {"labels": np.arange(99)}, "fewer labels"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sgn.chaos_test(weights, **options)
