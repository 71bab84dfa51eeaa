"""Options, wrappers and errors."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.capture import zoo
from tests.capture.calls import PATHS, capture
from tests.device import DEVICE


@pytest.mark.parametrize("method", PATHS)
def test_choosing_and_grouping_parameters(method):
    model, data = nn.Sequential(zoo.mlp(), nn.Linear(3, 3)), zoo.table()
    options = {"method": method, "n_draws": 10}
    every = capture(model, data, **options)
    assert every["layer"].values.tolist() == ["0.0", "0.2", "1"]
    np.testing.assert_allclose(
        capture(model, data, parameters="0.2", **options)["norm"],
        every["layer_norm"][:, 1],
        rtol=1e-5,
    )
    assert capture(model, data, group_by=1, **options)["layer"].values.tolist() == ["0", "1"]
    biases = capture(model, data, parameters=["*.bias"], group_by=lambda name: name[-4:], **options)
    assert (biases["layer"].values.tolist(), biases.attrs["n_parameters"]) == (["bias"], 14)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_compiled_models():
    model, data = zoo.mlp().to(DEVICE), zoo.table()
    plain = capture(model, data)
    assert capture(torch.compile(model, backend="eager"), data).equals(plain)
    model[0] = torch.compile(model[0], backend="eager")
    assert capture(model, data).equals(plain)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"batch_size": 31}, ValueError, "larger than the data"),
        ({"method": "grma"}, ValueError, "Did you mean 'gram'"),
        ({"n_draws": 0}, ValueError, "n_draws"),
        ({"batches": [[0.5] * 6]}, ValueError, "integer array"),
        ({"batches": [[-1] * 6]}, ValueError, "holds -1"),
        ({"coordinates": [75]}, ValueError, "from 0 to 74"),
        ({"parameters": "head"}, ValueError, "0.weight"),
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, ValueError, "one number"),
        ({"forward": lambda m, b: m(b[0])}, TypeError, "pair"),
        ({"n_draws": 10**10}, MemoryError, r"needs about [\d.e+]+ GB"),
        ({"method": "gram", "n_draws": 2, "memory_budget": 1e4}, ValueError, "they need about"),
    ],
)
def test_bad_requests(options, error, cause):
    with pytest.raises(error, match=cause):
        capture(zoo.mlp(), zoo.table(), **options)


@pytest.mark.parametrize("method", PATHS)
def test_divergence_and_bad_data_are_named(method):
    model, (x, y) = zoo.mlp(), zoo.table()
    x[17, 0] = torch.inf
    with pytest.raises(ValueError, match="the data holds NaN or infinity"):
        capture(model, (x, y), method=method, n_draws=9)
    model[2].bias.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"diverged: 2\.bias"):
        capture(model, zoo.table(), method=method)
