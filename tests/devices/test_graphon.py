"""On a device, graphon SGD, its noise and its chains give the host's numbers, and never wait."""

import networkx as nx
import numpy as np
import pytest
import torch

import sgnstats as sgn
from sgnstats import graphon
from tests.device import DEVICE
from tests.graphon.test_descent import EDGE, MANTEL, STAR, TRIANGLE
from tests.graphon.test_objectives import symmetric

SQUARE = graphon.density(nx.cycle_graph(4))
OBJECTIVES = {
    "densities": MANTEL + 0.3 * SQUARE,
    "entropy": TRIANGLE - 0.5 * EDGE + 0.02 * graphon.entropy(),  # some steps are implicit
    "potts": 0.1 * graphon.potts(nx.cycle_graph(3)),
    "own": graphon.objective(lambda W: (W**2).mean(), per_tuple=lambda W, i, j: W[i, j] ** 2),
}


def on_both(function, *args, **options):
    return [function(*args, device=device, rng=0, **options) for device in (DEVICE, "cpu")]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_descent(name, rules, rng):
    start = symmetric(rng, 8)
    path, exact = on_both(graphon.sgd, OBJECTIVES[name], start, step_size=0.2, n_steps=10)
    assert path.attrs["device"].startswith(DEVICE.type)
    np.testing.assert_allclose(path["weights"], exact["weights"], atol=1e-5)
    np.testing.assert_allclose(path["objective"], exact["objective"], rtol=1e-4)


def test_small_steps_add_up(rules):
    """Each is below half the spacing of float32 at 0.75."""
    path = graphon.sgd(EDGE, [[0.75]], step_size=2e-8, n_steps=100, device=DEVICE)
    assert 0.75 - float(path["weights"][-1, 0, 0]) == pytest.approx(2e-6, abs=6e-8)


def test_an_entry_leaves_its_bound_at_once(rules):
    """What clipping takes from a step is not carried on as rounding is."""
    pull = graphon.objective(lambda W: (W[0, 0] - 0.5) * W[1, 1] + W[0, 0] / 4)
    start = np.diag([1.0, 0.0])
    path, exact = on_both(graphon.sgd, pull, start, step_size=0.1, n_steps=8)
    assert exact["weights"][-1, 1, 1] > 0.1
    np.testing.assert_allclose(path["weights"], exact["weights"], atol=1e-5)


def test_sampled_and_noisy_steps_have_their_law(rules):
    start = np.full((4, 4), 0.5)  # where each tuple gives the exact derivative, 3/4
    options = {"noise_scale": 0.5, "batch_size": 2, "n_replicas": 4000}
    path = graphon.sgd(TRIANGLE, start, step_size=0.01, n_steps=1, device=DEVICE, rng=0, **options)
    last = path["weights"].values[-1]
    np.testing.assert_array_equal(last, last.mT)
    assert last.mean() == pytest.approx(0.4925, abs=1e-3)
    assert last.std() == pytest.approx(0.05, rel=0.02)


def test_the_flow_of_an_objective_that_holds_a_tensor_of_the_device(rules):
    target = torch.full((3, 3), 0.2, device=DEVICE)
    distance = graphon.objective(lambda W: ((W - target) ** 2).mean() / 2)
    flow = graphon.gradient_flow(distance, torch.ones(3, 3, device=DEVICE), 0.5, n_times=2)
    assert flow["objective"][-1] == pytest.approx(0.32 / np.e, rel=1e-3)


def test_noise_that_is_far_below_the_gradient(rules, rng):
    w = 0.5 + 1e-8 * symmetric(rng, 6)
    options = {"batch_size": 4, "n_draws": 4000, "n_projections": 1, "coordinates": 2}
    noise = graphon.capture_noise(MANTEL, w, device=DEVICE, rng=0, **options)
    variance = np.einsum("ki,kj->kij", w, w).var(0).sum()
    assert noise["trace"] / (3 * variance / 6**4) == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("extra", [0, 1e7], ids=["local", "general"])
def test_metropolis_is_the_hosts_chain(extra, rules):
    """Float32 would lose the change by a flip beside the constant."""
    energy = 1.3 * TRIANGLE - 0.4 * EDGE + 0.2 * STAR + extra
    path, exact = on_both(graphon.metropolis, energy, nx.cycle_graph(6), n_steps=30, n_replicas=3)
    np.testing.assert_array_equal(path["weights"], exact["weights"])


def test_edges_drop_at_their_rate(rules):
    options = {"step_size": 0.5, "n_steps": 1, "n_replicas": 500}
    path = graphon.edge_dropping(nx.complete_graph(10), device=DEVICE, rng=0, **options)
    assert path["edge_density"][-1].mean() == pytest.approx(1 - 0.5 * 8 / 10, abs=0.015)


def noisy(name):
    batch_size = None if name == "potts" else 2
    options = {"step_size": 0.1, "noise_scale": 0.1, "batch_size": batch_size}
    return lambda start, **more: graphon.sgd(OBJECTIVES[name], start, **options, **more)


RUNS = {
    **{name: noisy(name) for name in OBJECTIVES},
    "dropping": lambda start, **more: graphon.edge_dropping(start, step_size=0.1, **more),
    "metropolis": lambda start, **more: graphon.metropolis(SQUARE, start, **more),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_step_does_not_wait(name, rules, waits):
    counts = []
    for n_steps in (1, 1, 4):  # the first run checks an objective of the user's
        with waits() as places:
            RUNS[name](nx.cycle_graph(5), n_steps=n_steps, save=1, device=DEVICE, rng=0)
        counts.append(len(places))
    assert counts[2] == counts[1]


def test_chaos_tests_and_distances_take_a_devices_tensors(rules, rng):
    w = torch.tensor(symmetric(rng, 24), dtype=torch.float32)
    labels = torch.arange(24) % 2
    moved = w.to(DEVICE).requires_grad_()
    tested = sgn.graphon.chaos_test(moved, labels=labels.to(DEVICE), rng=0)
    assert str(tested) == str(sgn.graphon.chaos_test(w, labels=labels, rng=0))
    assert graphon.cut_norm(moved) == graphon.cut_norm(w)
