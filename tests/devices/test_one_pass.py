"""One pass a draw, where a device centres and sketches several draws at once."""

import numpy as np
import pytest
import torch
from torch import nn

from sgnstats.capture.paths import direct, running_mean, sketch
from sgnstats.capture.paths.vectorised import Vectorised
from tests.capture import zoo
from tests.capture.calls import capture
from tests.device import DEVICE

pytestmark = pytest.mark.usefixtures("rules")


def once_and_twice(middle, data, monkeypatch, **options):
    """Seven draws run together, and the wide layer has far fewer buckets than entries."""
    monkeypatch.setattr(Vectorised, "_draws_per_call", lambda self, size: 7)
    monkeypatch.setattr(Vectorised, "seconds", lambda self, *shape: 0)
    monkeypatch.setattr(direct, "_most_kept", lambda job: 0)
    monkeypatch.setattr(running_mean, "_MOST_BUCKETS", 8000)
    model = zoo.mlp(nn.Linear(150, 150), middle, width=150)
    options = {"examples": 0, "n_projections": 2, "coordinates": 5, **options}
    once, twice = (capture(model, data, method=name, **options) for name in ("auto", "vectorised"))
    assert once.attrs["method"] == "vectorised"
    assert "one_pass_error" not in twice.attrs
    return once, twice


def test_it_gives_the_numbers_of_two_passes(monkeypatch):
    once, twice = once_and_twice(nn.Dropout(0.2), zoo.table(100), monkeypatch, n_draws=70)
    errors = abs(once["norm"] / twice["norm"] - 1).values
    assert errors[:3].max() < 1e-5 < errors.max() < once.attrs["one_pass_error"] <= 0.01
    assert errors[twice["norm"].values.argmax()] < 1e-5
    for name in ("batch_layer_norm", "projection", "coordinate", "gradient_norm"):
        np.testing.assert_allclose(once[name], twice[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("size", "n_infinite"), [(1e5, 0), (1e21, 0), (np.inf, 2)])
def test_huge_and_overflowing_draws_spoil_no_other(size, n_infinite, monkeypatch):
    x, y = zoo.table(100)
    x[99] *= size
    batches = np.random.default_rng(0).integers(99, size=(40, 6))
    batches[[0, 9], 0] = 99
    once, twice = once_and_twice(nn.Dropout(0.2), (x, y), monkeypatch, batches=batches)
    assert once.attrs["n_nonfinite_draws"] == n_infinite
    np.testing.assert_allclose(once["norm"], twice["norm"], rtol=0.01)


def test_flat_rows_have_the_same_sketch_as_their_parts(monkeypatch):
    monkeypatch.setattr(sketch, "workspace", lambda device: 16 * 300)  # so that there are blocks
    sizes = [7, 2000, 67, 911]
    rows = torch.randn(3, sum(sizes)).to(DEVICE)
    buckets = sketch.Sketch(sizes, 200, seed=0, like=rows)
    by_parts = torch.stack([buckets.of(list(row.split(sizes))) for row in rows])
    at_once = buckets.of_rows(rows, buckets.places(sizes))
    np.testing.assert_allclose(at_once.cpu(), by_parts.cpu(), atol=1e-5)
