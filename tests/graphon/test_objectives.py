import itertools

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sgnstats as sgn
from sgnstats import graphon
from sgnstats.graphon import contraction
from tests.device import DEVICE, needs_float64

PATTERNS = [
    nx.complete_graph(2),
    nx.path_graph(3),
    nx.complete_graph(3),
    nx.cycle_graph(4),
    nx.star_graph(3),
    nx.complete_graph(4),
    nx.bull_graph(),
    nx.disjoint_union(nx.complete_graph(3), nx.path_graph(2)),
    nx.Graph([("a", "b"), ("c", "d")]),
]


def symmetric(rng, n, low=0.0):
    upper = np.triu(rng.uniform(low, 1, (n, n)))
    return upper + np.triu(upper, 1).T


def enumerated(graph, w):
    graph = nx.convert_node_labels_to_integers(graph)
    maps = torch.tensor(list(itertools.product(range(len(w)), repeat=len(graph))))
    return torch.stack([w[maps[:, u], maps[:, v]] for u, v in graph.edges]).prod(0).mean()


def check(graph, w):
    leaf = torch.tensor(w, requires_grad=True)
    value = enumerated(graph, leaf)
    (gradient,) = torch.autograd.grad(value, leaf)
    density = graphon.density(graph)
    assert density(w) == pytest.approx(value.item(), rel=1e-10)
    derivative = density.derivative(torch.tensor(w, device=DEVICE)).cpu()
    np.testing.assert_allclose(
        derivative, len(w) ** 2 * (gradient + gradient.T) / 2, rtol=1e-9, atol=1e-13
    )
    np.testing.assert_allclose(
        graphon.objective(lambda x: density(x)).derivative(w), derivative, rtol=1e-9, atol=1e-13
    )


@needs_float64
@pytest.mark.parametrize("graph", PATTERNS)
def test_densities_and_derivatives_equal_enumeration(rng, graph):
    check(graph, symmetric(rng, 4, -1))


@needs_float64
@settings(max_examples=30)
@given(st.integers(2, 6), st.integers(1, 10), st.integers(0, 99))
def test_random_patterns(n_vertices, n_edges, seed):
    check(nx.gnm_random_graph(n_vertices, n_edges, seed), symmetric(np.random.default_rng(seed), 3))


@needs_float64
def test_large_intermediates_are_sliced(rng, monkeypatch):
    monkeypatch.setattr(contraction, "_MAX_ENTRIES", 20)
    check(nx.complete_graph(5), symmetric(rng, 5))


def test_a_long_cycle_in_float32_and_a_large_triangle(rng):
    assert graphon.density(nx.cycle_graph(20))(
        np.full((300, 300), 0.9, np.float32)
    ) == pytest.approx(0.9**20, rel=1e-3)
    w = symmetric(rng, 601)
    derivative = graphon.density(nx.complete_graph(3)).derivative(w)
    np.testing.assert_allclose(derivative, 3 * w @ w / 601)
    np.testing.assert_array_equal(derivative, derivative.T)


@pytest.mark.parametrize("graph", [g for g in PATTERNS if len(g) > 2])
def test_the_sampled_derivative_averages_to_the_exact_one_over_all_tuples(rng, graph):
    w, ((_, term),) = torch.tensor(symmetric(rng, 3))[None], graphon.density(graph).terms
    tuples = torch.tensor(list(itertools.product(range(3), repeat=len(graph))))
    each = term.sampled(w.expand(len(tuples), -1, -1), tuples[:, None])
    np.testing.assert_allclose(each.mean(0), term.derivative(w).expand(1, 3, 3)[0])
    assert each.std(0).min() > 0


def test_arithmetic_entropy_and_stacks(rng):
    w, edge, triangle = (
        symmetric(rng, 5),
        graphon.density(PATTERNS[0]),
        graphon.density(PATTERNS[2]),
    )
    total = sum([np.float64(2) * triangle, -edge / 4, 1 - graphon.entropy()]) - (
        lambda x: x.square().mean()
    )
    entropy = np.mean(w * np.log(w) + (1 - w) * np.log(1 - w))
    assert total(w) == pytest.approx(2 * triangle(w) - w.mean() / 4 + 1 - entropy - np.mean(w**2))
    np.testing.assert_allclose(
        total.derivative(w), 6 * w @ w / 5 - 0.25 - np.log(w / (1 - w)) - 2 * w
    )
    np.testing.assert_allclose(total(np.stack([w, w**2])), [total(w), total(w**2)])


def test_the_ising_ring():
    ring, couplings = graphon.potts(nx.cycle_graph(6)), 0.7 * np.array([[-1, 1], [1, -1]])
    assert ring(couplings) == pytest.approx(
        np.log((2 * np.cosh(0.7)) ** 6 + (2 * np.sinh(0.7)) ** 6)
    )
    np.testing.assert_allclose(
        ring.derivative(couplings), graphon.objective(lambda j: ring(j)).derivative(couplings)
    )
    assert ring(1000 * couplings) == pytest.approx(4200 + np.log(2))


def test_the_noise_has_its_closed_form_and_is_analysed(rng):
    w, n, b = symmetric(rng, 12), 12, 4
    mantel = graphon.density(PATTERNS[2]) - 0.1 * graphon.density(PATTERNS[0])
    noise = graphon.capture_noise(
        mantel, w, batch_size=b, n_draws=4000, n_projections=3, device=DEVICE, rng=0
    )
    # A tuple gives the sum of w_k w_k' over its three vertices k.
    variance = np.einsum("ki,kj->kij", w, w).var(0).sum()
    assert np.mean(noise["norm"].values ** 2) == pytest.approx(3 * variance / b / n**4, rel=0.04)
    assert sgn.analyze(noise, n_resamples=19).verdict == "not-heavy"


def test_bad_input():
    edge = graphon.density(PATTERNS[0])
    for call, cause in [
        (lambda: edge([[0, 1], [0, 0]]), "not symmetric"),
        (lambda: edge(np.ones((2, 3))), "square"),
        (lambda: edge([[np.nan]]), "NaN"),
        (lambda: graphon.density(nx.DiGraph([(0, 1)])), "simple undirected"),
        (lambda: graphon.density(nx.complete_graph(7))(np.ones((500, 500))), "past the limit"),
        (lambda: graphon.entropy()([[2.0]]), "from 0 to 1"),
        (lambda: edge.derivative([[1]], batch_size=3), "nothing to sample"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


def own_triangles(W):
    return torch.trace(W @ W @ W) / len(W) ** 3


def own_triangle(W, i, j, k):
    return W[i, j] * W[j, k] * W[k, i]


@needs_float64
def test_a_users_sampled_derivative_averages_to_the_exact_one_over_all_tuples(rng):
    w = torch.tensor(rng.random((1, 6, 6)), device=DEVICE)
    w = (w + w.mT) / 2
    ((_, term),) = graphon.objective(own_triangles, per_tuple=own_triangle).terms
    tuples = torch.tensor([list(itertools.product(range(6), repeat=4))], device=DEVICE)
    expected = graphon.density(nx.complete_graph(3)).derivative(w)
    torch.testing.assert_close(term.sampled(w, tuples), expected)


def test_a_users_objective_has_noise_and_descends():
    squares = graphon.objective(lambda W: (W**2).mean(), per_tuple=lambda W, i, j: W[i, j] ** 2)
    n, batch_size = 20, 4
    noise = graphon.capture_noise(squares, np.full((n, n), 0.5), batch_size=batch_size, rng=0)
    # A tuple's gradient is 1/2 on two entries, or 1 on the diagonal, and their mean is 1 / n² on all.
    variance = ((1 + 1 / n) / 2 - 1 / n**2) / batch_size
    assert float((noise["norm"] ** 2).mean()) == pytest.approx(variance, rel=0.03)
    assert float(noise["noise_scale"]) == pytest.approx(variance * batch_size * n**2, rel=0.03)
    # Every tuple's gradient has the entry sum 1, so its noise is orthogonal to the mean.
    np.testing.assert_allclose(noise["batch_gradient_norm"] ** 2, noise["norm"] ** 2 + 1 / n**2)
    np.testing.assert_allclose(noise["layer_squared_gradient_norm"], [1 / n**2])
    mixed = squares - 0.4 * graphon.density(nx.complete_graph(2))
    start = np.full((n, n), 0.9)
    path = graphon.sgd(
        mixed, start, step_size=0.01, n_steps=400, batch_size=200, n_replicas=2, rng=0
    )
    assert float(path["weights"][-1].mean()) == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize(
    ("per_tuple", "cause"),
    [
        (None, "per_tuple="),
        (lambda W, i, j, k: own_triangle(W, i, j, k) * 1.1, "derivatives differ"),
        (lambda W, i, j, k: W[i, j] * W[j, k], "derivatives differ"),
        (lambda W, i, j, k: own_triangle(W, i, j, k).sum(), "one value for each tuple"),
        (lambda W, i, j, k, m: W[i, j] * W[j, k] * W[k, m], "derivatives differ"),
        (lambda W, i, j, k: W[i, j] * W[j, k] * W[j, k], "derivatives differ"),
        (lambda W: W, "one argument for each vertex"),
    ],
)
def test_a_per_tuple_that_does_not_match_is_refused(per_tuple, cause):
    with pytest.raises(ValueError, match=cause):
        graphon.capture_noise(graphon.objective(own_triangles, per_tuple=per_tuple), np.eye(30))
