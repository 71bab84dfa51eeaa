import itertools

import networkx as nx
import numpy as np
import pytest

from sgnstats import dynamics


def three(r):
    return 3 * r**2 - 2 * r**3


def exact_time(weights, rule, start):
    """The expected consensus time, by a linear solve on all 2^n configurations."""
    n = len(weights)
    states = np.array(list(itertools.product((0, 1), repeat=n)))
    chances, moves = rule(states @ weights.T / weights.sum(1)), np.zeros((2**n, 2**n))
    for s, node in itertools.product(range(2**n), range(n)):
        bit = 1 << (n - 1 - node)
        moves[s, s | bit] += chances[s, node] / n
        moves[s, s & ~bit] += (1 - chances[s, node]) / n
    times = np.linalg.solve(np.eye(2**n - 2) - moves[1:-1, 1:-1], np.ones(2**n - 2))
    return times[int("".join(map(str, start)), 2) - 1]


def assert_mean(paths, exact):
    found = dynamics.hitting_time(paths)
    assert abs(found.mean - exact) < 3.5 * found.mean_error < 0.03 * exact


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("voter", dynamics.voter),
        ("majority", dynamics.majority),
        ("3-majority", three),
        (lambda r: r**2 if r < 0.5 else r,) * 2,
    ],
)
def test_counts_match_the_exact_chain(name, rule):
    many, rule = {"n_paths": 30_000, "n_steps": 10**5, "rng": 0}, np.vectorize(rule)
    assert_mean(
        dynamics.complete_graph(name, 8, 0.5, **many),
        exact_time(np.ones((8, 8)), rule, [1] * 4 + [0] * 4),
    )
    delta = -0.25 if name == "majority" else 0.25  # above 0, majority can stay polarised for ever
    weights = np.kron([[1 + delta, 1 - delta], [1 - delta, 1 + delta]], np.ones((4, 4)))
    assert_mean(
        dynamics.two_communities(name, 8, delta, (0.75, 0.25), **many),
        exact_time(weights, rule, [1, 1, 1, 0, 1, 0, 0, 0]),
    )


def test_a_weighted_directed_graph_matches_the_exact_chain(rng):
    from torch_geometric.utils import from_networkx

    weights, start = rng.random((6, 6)) ** 2, [1, 0, 1, 1, 0, 0]
    graph, many = (
        nx.from_numpy_array(weights.T, create_using=nx.DiGraph),
        {"n_paths": 30_000, "n_steps": 10**5, "rng": 0},
    )
    exact, data = exact_time(weights, three, start), from_networkx(graph)
    data.edge_weight = data.weight
    for form in (graph, data):
        assert_mean(dynamics.on_graph("3-majority", form, start, **many), exact)


def test_a_graph_without_consensus_is_censored():
    ended = dynamics.on_graph("voter", nx.empty_graph(4), [1, 1, 0, 0], n_steps=50, n_paths=3)
    assert (ended["n_steps"].values.tolist(), ended["stopped"].any().item()) == ([50] * 3, False)


def test_three_majority_escapes_with_the_predicted_slope():
    runs = [
        dynamics.complete_graph("3-majority", n, until=(0.3, 0.7), n_paths=1000, rng=n)
        for n in (1000, 4000, 16_000)
    ]
    assert dynamics.fit_scaling(runs).at["n log n", "a"] == pytest.approx(1, rel=0.1)


def test_the_threshold():
    assert dynamics.consensus_threshold(three) == pytest.approx(0.75, abs=1e-8)
    assert dynamics.consensus_threshold(lambda r: (1 - np.cos(np.pi * r)) / 2) == pytest.approx(
        np.arccos(2 / np.pi) * 2 / np.sqrt(np.pi**2 - 4), abs=1e-8
    )
    threshold = dynamics.consensus_threshold("7-majority")
    for shift, expected in ((-0.005, 2), (0.005, 4)):
        points = dynamics.fixed_points(
            dynamics.community_field("7-majority", threshold + shift), [(0, 1)] * 2
        )
        assert sum(p.kind == "attracting" for p in points) == expected


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("voter", "rich-get-richer"),
        ("majority", "smooth"),
        (lambda r: r**2, "symmetric"),
        (lambda r: 2 * r, "probability"),
    ],
)
def test_rules_without_a_threshold(rule, cause):
    with pytest.raises(ValueError, match=cause):
        dynamics.consensus_threshold(rule)
