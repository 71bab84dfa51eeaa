"""On examples composed at random, ``auto`` equals ``.backward()`` and leaves no trace.

An example is repeated by its seed, and a failure prints its parts::

    pytest -m slow "tests/capture/test_composed.py::test_many_examples[123]"
"""

import inspect
import random
import sys
import warnings
from collections import Counter, deque
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from types import FunctionType

import numpy as np
import pytest
import torch

import sgnstats as sgn
from tests.capture import parts
from tests.device import DEVICE, IS_DEVICE

N_FEW = 60
N_MANY = 2000
N_STANDARD_ERRORS = 6
ROUTES = {}  # seed: (path, reference), of the examples that have been captured


def flat(tensor):
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()


def sizes(model):
    return [len(flat(parameter)) for parameter in model.parameters() if parameter.requires_grad]


def capture(example, around=None):
    """``around`` is a context for the call of ``capture_noise`` alone."""
    recipe = example.recipe
    n_entries = sum(sizes(example.model))
    call = partial(
        sgn.capture_noise,
        example.model,
        example.loss_fn,
        example.data,
        batch_size=recipe.batch_size if example.loader is None else None,
        n_draws=recipe.n_draws,
        accumulate=recipe.accumulate,
        rng=recipe.seed,
        # All of them are needed to tell how the coins fell.
        coordinates=np.arange(n_entries) if recipe.has("random") else min(n_entries, 24),
        group_by="parameter",
    )
    with around or nullcontext():
        noise = call()
    ROUTES.setdefault(recipe.seed, (noise.attrs["method"], noise.attrs["reference"]))
    return noise


def drawn_batches(noise):
    return [row[row >= 0].tolist() for row in noise["batch"].values]


# The numbers


class Oracle:
    """``.backward()`` in float64. An example with state is built anew for every batch."""

    def __init__(self, recipe, adds):
        self.recipe = recipe
        self.adds = adds
        self.script = parts.Script()
        self.example = parts.build(recipe, torch.float64, self.script)

    def gradient(self, ids, accumulate, sides=()):
        if self.recipe.is_stateful:
            self.example = parts.build(self.recipe, torch.float64, self.script)
        self.script.start(sides)
        self.example.model.zero_grad()
        self.example.backward(ids, accumulate, self.adds)
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for parameter in parts.trainable(self.example.model)
        ]
        return torch.cat([flat(gradient) for gradient in gradients]).numpy()

    def outcomes(self, ids):
        """The batch's gradient for each way in which the coins can fall."""
        gradients = {}
        pending = [()]
        while pending:
            start = pending.pop()
            gradient = self.gradient(ids, self.recipe.accumulate, start)
            sides = tuple(self.script.sides)
            gradients[sides] = gradient
            pending += [(*sides[:i], 1) for i in range(len(start), len(sides))]
        return gradients

    def full_gradient(self):
        everyone = self.example.population
        scale = self.recipe.batch_size / len(everyone) if self.recipe.is_summed else 1
        return scale * self.gradient(everyone, accumulate=1)


def tosses(outcomes, reported):
    """How the coins fell in each draw.

    Whatever was subtracted cancels in U_i - U_0 = g_i - g_0. So each outcome of the first draw
    implies one for every other, and the one that leaves the least error is taken.
    """

    def implied(first):
        errors = [
            {sides: np.linalg.norm(gradient - first - step) for sides, gradient in ways.items()}
            for ways, step in zip(outcomes, reported - reported[0], strict=True)
        ]
        return sum(min(e.values()) for e in errors), [min(e, key=e.get) for e in errors]

    return min(map(implied, outcomes[0].values()))[1]


def assert_fair(fallen):
    """From 37 tosses on, this requires that both sides occur."""
    sides = [side for draw in fallen for side in draw]
    excess = abs(sum(sides) - len(sides) / 2)
    assert excess <= N_STANDARD_ERRORS * len(sides) ** 0.5 / 2, f"the coins fell as {sides}"


def assert_close(noise, exact, layer_sizes):
    """The bounds are those of ``tests.oracle.check``."""
    norm = np.linalg.norm(exact, axis=1)
    np.testing.assert_allclose(noise["norm"], norm, rtol=1e-4, err_msg="norms")
    blocks = np.split(exact, np.cumsum(layer_sizes)[:-1], axis=1)
    layers = np.stack([np.linalg.norm(block, axis=1) for block in blocks], axis=1)
    reported = noise["layer_norm"].values
    live = layers.max(0) > 1e-10 * norm.max()
    np.testing.assert_allclose(
        reported[:, live], layers[:, live], rtol=1e-4, atol=2e-6 * norm.max(), err_msg="layers"
    )
    assert (reported[:, ~live] <= 1e-4 * norm.max()).all(), "layers without noise"
    np.testing.assert_allclose(
        noise["coordinate"], exact[:, noise["index"]], atol=1e-5 * norm.max(), err_msg="coordinates"
    )


def assert_equals_oracle(recipe, noise):
    is_full = noise.attrs["reference"] == "full"
    assert not (is_full and recipe.obstacles), f"reference is 'full' despite {recipe.obstacles}"
    # Micro-batches of a sum are added, and those of a mean averaged. Of a mixture, the result says.
    adds = noise.attrs.get("accumulation") == "added" and "sum" in recipe.scalings
    oracle = Oracle(recipe, adds)
    outcomes = [oracle.outcomes(ids) for ids in drawn_batches(noise)]
    assert len(outcomes) == recipe.n_draws
    is_random = recipe.has("random")
    fallen = tosses(outcomes, noise["coordinate"].values) if is_random else [()] * len(outcomes)
    drawn = np.stack([ways[sides] for ways, sides in zip(outcomes, fallen, strict=True)])
    reference = oracle.full_gradient() if is_full else drawn.mean(0)
    assert_close(noise, drawn - reference, sizes(oracle.example.model))
    assert_fair(fallen)
    if is_full:
        assert_own_gradients(recipe, noise, oracle)


def assert_own_gradients(recipe, noise, oracle):
    norms = noise["example_norm"]
    for example in (norms.idxmax().item(), norms["example"][0].item()):
        twice = oracle.gradient([int(example)] * 2, accumulate=1)
        exact = np.linalg.norm(twice) / (2 if recipe.is_summed else 1)
        np.testing.assert_allclose(norms.sel(example=example), exact, rtol=1e-4, err_msg="examples")


def assert_follows_law(recipe, noise):
    """The batches have the size, repeats, location and spread of those that training draws."""

    def summary(ids):
        return [len(ids), len(set(ids)), np.mean(ids or [0]), np.std(ids or [0])]

    example = parts.build(recipe)
    batches = drawn_batches(noise)
    assert set().union(*batches) <= set(example.population), "examples that training never draws"
    drawn = np.array([summary(ids) for ids in batches])
    own = np.array([summary(ids) for ids in islice(example.batches(), 100)])
    error = np.concatenate([drawn, own]).std(0) * (1 / len(drawn) + 1 / len(own)) ** 0.5
    gap = abs(drawn.mean(0) - own.mean(0))
    assert (gap <= N_STANDARD_ERRORS * error).all(), f"law: {drawn.mean(0)} for {own.mean(0)}"


# The state


def contents(value):
    """What a value is apart from its members, and its members by name."""
    if isinstance(value, torch.Tensor):
        bits = flat(value.detach()).cpu().numpy().tobytes()
        hooks = (value._backward_hooks, value._post_accumulate_grad_hooks)
        summary = (id(value), value.dtype, value.shape, value.requires_grad, bits)
        grad = value.grad if value.is_leaf else None
        return (*summary, [list(h or ()) for h in hooks]), {"grad": grad, **vars(value)}
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.flags.writeable, value.tobytes()), {}
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes(), {}
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state, {}
    if isinstance(value, np.random.RandomState):
        return None, {"state": value.get_state()}
    if isinstance(value, random.Random):
        return value.getstate(), {}
    if isinstance(value, dict):
        return list(value), value
    if isinstance(value, list | tuple | deque):
        return len(value), dict(enumerate(value))
    if isinstance(value, set):
        return frozenset(value), {}
    if isinstance(value, FunctionType):
        return id(value), {i: cell.cell_contents for i, cell in enumerate(value.__closure__ or ())}
    if isinstance(value, partial):
        return id(value), {"func": value.func, **value.keywords}
    if hasattr(value, "__dict__") and not (isinstance(value, type) or inspect.ismodule(value)):
        return id(value), vars(value)
    return value, {}


def fingerprint(example):
    """Everything that the example reaches, and the global state, as {path: summary}."""
    summaries = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "device": torch.get_device_module(DEVICE).get_rng_state().tolist() if IS_DEVICE else None,
        "Python": random.getstate(),
        "modes": (torch.is_grad_enabled(), torch.get_default_dtype()),
    }
    seen = {}  # holds the objects, so that no id is used again
    pending = [("example", example), ("numpy", np.random.get_state())]  # noqa: NPY002
    while pending:
        path, value = pending.pop()
        summary, members = contents(value)
        summaries[path] = (type(value), summary)
        if id(value) not in seen:
            seen[id(value)] = value
            pending += [(f"{path}.{name}", member) for name, member in members.items()]
    return summaries


@contextmanager
def untouched(example):
    before = fingerprint(example)
    yield
    after = fingerprint(example)
    changed = [path for path in before | after if before.get(path) != after.get(path)]
    assert not changed, f"changed: {changed}"


def in_training(recipe):
    """An example with gradients waiting in ``.grad``, and its parameters as an optimizer's list."""
    example = parts.build(recipe)
    random.seed(recipe.seed)
    if IS_DEVICE:
        torch.manual_seed(recipe.seed)
    np.random.seed(recipe.seed)  # noqa: NPY002
    parameters = parts.trainable(example.model)
    for parameter in parameters[recipe.seed % 2 :: 2]:
        parameter.grad = torch.randn_like(parameter)
    return example, parameters


def trained(example, parameters):
    """The bits of the weights and buffers after three steps."""
    for ids in islice(example.batches(), 3):
        example.backward(ids, example.recipe.accumulate)
        with torch.no_grad():
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter -= 0.1 * parameter.grad / (1 + parameter.grad.norm())
                    parameter.grad = None
    return {name: t.cpu().numpy().tobytes() for name, t in example.model.state_dict().items()}


class CallsOfParts:
    """Counts the calls of the parts' functions, and raises in one.

    A counter within the example would be state, which a capture resets.
    """

    def __init__(self, fail_at=None, error=None):
        self.fail_at = fail_at
        self.error = error
        self.count = 0

    def __enter__(self):
        self.previous = sys.gettrace()
        sys.settrace(self.trace)

    def __exit__(self, *exception):
        sys.settrace(self.previous)

    def trace(self, frame, event, argument):
        code = frame.f_code
        if code.co_filename == parts.__file__ and not code.co_flags & inspect.CO_GENERATOR:
            self.count += 1
            if self.count == self.fail_at:
                raise self.error


def interrupted_captures(example):
    """Capture, and again with an error. Returns those that ended, as one may by falling back."""
    recipe = example.recipe
    calls = CallsOfParts()
    with untouched(example):
        results = [capture(example, calls)]
    # Log-uniform for some, since the few calls at the start belong to many different stages.
    rng = random.Random(f"interruption {recipe.seed}")
    fail_at = rng.choice([rng.randint(1, calls.count), round(calls.count ** rng.random())])
    print(f"{recipe.interruption.__name__} at call {fail_at} of {calls.count}")
    with untouched(example), warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            results.append(capture(example, CallsOfParts(fail_at, recipe.interruption)))
        except recipe.interruption:
            pass
        except RuntimeWarning as warning:  # the error struck the second attempt, in float64
            if "be measured in float64 (Fault" not in str(warning):
                raise
        else:
            assert recipe.interruption is not KeyboardInterrupt, "Ctrl-C was swallowed"
    return results


def check(seed):
    recipe = parts.recipe_of(seed)
    print(recipe)
    never_measured = trained(*in_training(recipe))
    example, parameters = in_training(recipe)
    if recipe.interruption:
        results = interrupted_captures(example)
    else:
        with untouched(example):
            results = [capture(example)]
    assert trained(example, parameters) == never_measured, "training has changed"
    for noise in results:
        print({key: noise.attrs[key] for key in ("method", "method_reason", "reference", "dtype")})
        assert_follows_law(recipe, noise)
        assert_equals_oracle(recipe, noise)


# In 142, layer normalisation shrinks a branch on the batch's size to an error of 2e-4.
@pytest.mark.parametrize("seed", [*range(N_FEW), 142])
def test_examples(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(N_MANY))
def test_many_examples(seed):
    check(seed)


@pytest.mark.parametrize("n", [N_FEW, pytest.param(N_MANY, marks=pytest.mark.slow)])
def test_examples_take_every_path_and_reference(n):
    for seed in sorted(set(range(n)) - set(ROUTES)):
        capture(parts.build(parts.recipe_of(seed)))
    routes = Counter(ROUTES[seed] for seed in range(n))
    for (path, reference), count in sorted(routes.items()):
        print(f"{path}, {reference}: {count} ({count / n:.0%})")
    assert {path for path, _ in routes} == {"gram", "factored", "vectorised", "loop"}
    assert {reference for _, reference in routes} == {"full", "draws"}


@pytest.mark.slow
def test_many_examples_use_every_part():
    used = Counter(name for seed in range(N_MANY) for name in parts.recipe_of(seed).names)
    assert min(used[name] for name in parts.PARTS) >= 3
