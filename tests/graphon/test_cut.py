import itertools

import networkx as nx
import numpy as np
import pytest

from sgnstats import graphon
from sgnstats.stats.ordering import vertex_order
from tests.graphon.test_objectives import symmetric


@pytest.mark.parametrize("n", [1, 3, 7])
def test_the_exact_norm_equals_enumeration(rng, n):
    w, sets = symmetric(rng, n, -1), np.array(list(itertools.product((0, 1), repeat=n)))
    found = graphon.cut_norm(w)
    assert found.exact
    assert found.lower == pytest.approx(abs(sets @ w @ sets.T).max() / n**2)


@pytest.mark.parametrize("copies", [2, 25])
def test_the_bounds_hold_a_known_norm(rng, copies):
    w = symmetric(rng, 15, -1)
    exact, found = (
        graphon.cut_norm(w).lower,
        graphon.cut_norm(np.kron(w, np.ones((copies, copies)))),
    )
    assert 0.98 * exact <= found.lower <= exact * (1 + 1e-9) <= found.upper < 3 * exact


@pytest.mark.parametrize("distance", [graphon.cut_distance, graphon.l2_distance])
def test_distances_see_through_order_and_size(rng, distance):
    w, order = symmetric(rng, 6), rng.permutation(30)
    assert distance(np.kron(w, np.ones((5, 5)))[np.ix_(order, order)], w).upper < 1e-12
    flat = distance(np.full((3, 3), 0.5), [[0, 1], [1, 0]])
    assert (
        flat.lower
        <= flat.upper
        == pytest.approx(0.125 if distance is graphon.cut_distance else 0.5)
    )
    assert distance([[0.2]], np.full((4, 4), 0.5)).lower == pytest.approx(0.3)


def test_lower_bounds_lie_below_every_alignment(rng):
    for _ in range(5):
        a, b = symmetric(rng, 4), symmetric(rng, 4) ** 3
        differences = [a[np.ix_(p, p)] - b for p in itertools.permutations(range(4))]
        assert (
            0
            < graphon.cut_distance(a, b).lower
            <= min(graphon.cut_norm(d).lower for d in differences) + 1e-12
        )
        assert (
            0 < graphon.l2_distance(a, b).lower <= min(np.sqrt(np.mean(d**2)) for d in differences)
        )


def test_a_sampled_graph_is_near_its_graphon_and_sorts_into_its_blocks():
    w = [[0.1, 0.8], [0.8, 0.1]]
    graph = graphon.sample_graph(w, 400, rng=0)
    side = np.array([u < 0.5 for _, u in graph.nodes(data="label")])
    # The coin tosses have spectral norm 2 √(0.16 / n), and unequal sides misplace some rows.
    assert graphon.cut_distance(graph, w).upper < 0.8 / 20 + 0.7 * abs(side.mean() - 0.5)
    assert np.count_nonzero(np.diff(side[vertex_order(nx.to_numpy_array(graph))])) == 1
