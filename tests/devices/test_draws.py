"""What one more draw costs: no wait for the device, and a handful of operators."""

import pytest
import torch
from torch import nn

from sgnstats.capture.isolation.isolation import observing_passes
from sgnstats.capture.paths import direct
from sgnstats.capture.paths.loop import Loop
from sgnstats.capture.paths.vectorised import Vectorised
from sgnstats.capture.trace import internals
from sgnstats.tensors.devices import has_float64
from tests.capture import zoo
from tests.capture.calls import CE, capture
from tests.device import DEVICE

FEW = 24
MANY = 72
WIDTH = 16
KINDS = {
    "tanh": lambda: [nn.Tanh()],
    "dropout": lambda: [nn.Tanh(), nn.Dropout(0.1)],
    "batch norm": lambda: [nn.BatchNorm1d(WIDTH), nn.Tanh()],
    "both": lambda: [nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Dropout(0.1)],
}
CASES = {
    "gram": ("tanh", {"method": "gram"}),
    "factored": ("tanh", {"method": "factored"}),
    "loop": ("tanh", {"method": "loop"}),
    "loop, with features": ("tanh", {"method": "loop", "coordinates": 5, "n_projections": 2}),
    "loop, dropout": ("dropout", {"method": "loop"}),
    "loop, batch norm": ("batch norm", {"method": "loop"}),
    "vectorised": ("tanh", {"method": "vectorised"}),
    "vectorised, dropout": ("dropout", {"method": "vectorised"}),
    "vectorised, batch norm": ("batch norm", {"method": "vectorised"}),
}


def net(kind, depth):
    blocks = [[nn.Linear(WIDTH, WIDTH), *KINDS[kind]()] for _ in range(depth)]
    return zoo.mlp(*(layer for block in blocks for layer in block), width=WIDTH).to(DEVICE)


def n_operators(function):
    """Views count too. Asking whether a tensor has been rebound launches nothing."""
    seen = []

    def run(operator, args, kwargs):
        seen.append(operator is not torch.ops.aten.is_set_to.default)
        return operator(*args, **kwargs)

    with internals.dispatch_mode(run):
        function()
    return sum(seen)


def cost_of_a_draw(model, waits, numbers=(FEW, MANY), **options):
    """A draw's operators beyond the model's own, all further waits, and the result."""
    data = zoo.table(200)
    x, y = (part[:6].to(DEVICE) for part in data)
    own = n_operators(lambda: CE(model(x), y).backward())
    results = []

    def counts(n_draws):
        passes = []
        with waits() as places, observing_passes(lambda: passes.append(1)):
            total = n_operators(
                lambda: results.append(capture(model, data, n_draws=n_draws, examples=0, **options))
            )
        return total - own * len(passes), len(places)

    (few, few_waits), (many, many_waits) = map(counts, numbers)
    assert few_waits
    return (many - few) / (numbers[1] - numbers[0]), many_waits - few_waits, results[-1]


def assert_cheap(model, waits, **options):
    operators, more_waits, noise = cost_of_a_draw(model, waits, **options)
    assert operators <= 20
    # The largest draws are repeated and checked, unless they are the first.
    assert more_waits <= 12
    return noise


@pytest.mark.parametrize("depth", [1, 12])
@pytest.mark.parametrize("case", CASES)
def test_a_draw_adds_few_operators_and_no_wait(case, depth, waits):
    kind, options = CASES[case]
    assert_cheap(net(kind, depth), waits, **options)


@pytest.mark.parametrize("method", ["loop", "auto"])
def test_also_where_few_gradients_fit_at_once(method, waits, rules, monkeypatch):
    n_rows = 4 if has_float64(DEVICE) else 8  # in float32, the softmax takes seven operators more
    monkeypatch.setattr(Loop, "_n_rows", lambda self: n_rows)
    monkeypatch.setattr(Vectorised, "obstacle", lambda self: "the model is large")
    if method == "auto":
        monkeypatch.setattr(direct, "_most_kept", lambda job: 0)
    noise = assert_cheap(net("both", 4), waits, numbers=(48, 208), method=method)
    assert ("one_pass_error" in noise.attrs) == (method == "auto")


@pytest.mark.parametrize("kind", ["dropout", "batch norm"])
def test_by_default_many_draws_share_a_launch(kind):
    model = net(kind, 3)
    x, y = (part[:6].to(DEVICE) for part in zoo.table())
    own = n_operators(lambda: CE(model(x), y).backward())
    total = n_operators(lambda: capture(model, zoo.table(), n_draws=1000, examples=0))
    assert total < 1000 * own / 20


def test_a_draw_from_a_data_set_waits_only_for_its_batch(waits):
    data = list(zip(*zoo.table(), strict=True))
    counts = []
    for n_draws in (FEW, MANY):
        with waits() as places:
            capture(net("tanh", 1), data, n_draws=n_draws, method="loop", examples=0)
        counts.append(sum("tensors/devices.py" not in place for place in places))
    assert counts[1] - counts[0] <= 6
