"""SGD, its limits and the chains."""

import itertools

import networkx as nx
import numpy as np
import pytest
from scipy import special, stats

import sgnstats as sgn
from sgnstats import graphon
from tests.device import DEVICE, needs_float64
from tests.graphon.test_objectives import symmetric

EDGE, STAR, TRIANGLE = map(
    graphon.density, (nx.path_graph(2), nx.path_graph(3), nx.complete_graph(3))
)
MANTEL = TRIANGLE - 0.1 * EDGE


@needs_float64
@pytest.mark.parametrize("bounds", [(0, 1), (-1, 1)])
def test_steps_equal_the_plain_iteration(rng, bounds, tmp_path):
    start = symmetric(rng, 9, bounds[0])
    w = start.copy()
    path = graphon.sgd(
        MANTEL, start, step_size=0.5, n_steps=20, bounds=bounds, save=[0, 7], device=DEVICE
    )
    np.testing.assert_array_equal(path["weights"][0], start)
    for _ in range(20):
        w = np.clip(w - 0.5 * (3 * w @ w / 9 - 0.1), *bounds)
    np.testing.assert_allclose(path["weights"][-1], w, atol=1e-12)
    assert path["time"].values.tolist() == [0, 3.5, 10]
    assert path["objective"][-1] == pytest.approx(MANTEL(w))
    sgn.save(path, tmp_path / "path.nc")
    assert sgn.load(tmp_path / "path.nc").equals(path)


def test_the_noise_is_symmetric_with_variance_sigma_squared_t():
    path = graphon.sgd(
        0 * EDGE,
        np.zeros((4, 4)),
        step_size=0.01,
        n_steps=4,
        noise_scale=0.5,
        bounds=(-1, 1),
        n_replicas=5000,
        device=DEVICE,
        rng=0,
    )
    last = path["weights"].values[-1]
    np.testing.assert_array_equal(last, last.mT)
    np.testing.assert_allclose(last.var(0), 0.01, rtol=0.08)


def test_sampled_steps_follow_the_flow_as_the_step_shrinks():
    flow = graphon.gradient_flow(TRIANGLE, np.full((3, 3), 0.8), 2)
    np.testing.assert_allclose(flow["weights"][:, 0, 1], 0.8 / (1 + 2.4 * flow["time"]), atol=1e-4)
    start = graphon.discretise(lambda u, v: 0.2 + 0.7 * u * v, 16)
    end = graphon.gradient_flow(MANTEL, start, 1)["weights"].values[-1]
    errors = [
        np.sqrt(
            np.mean(
                (
                    graphon.sgd(
                        MANTEL,
                        start,
                        step_size=1 / k,
                        n_steps=k,
                        batch_size=1,
                        n_replicas=100,
                        rng=0,
                    )["weights"].values[-1]
                    - end
                )
                ** 2
            )
        )
        for k in (50, 800)
    ]
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.3)


def test_mantel_finds_the_bipartite_graph(rng):
    starts = np.stack([symmetric(rng, 32) for _ in range(16)])
    path = graphon.sgd(MANTEL, starts, step_size=0.5, n_steps=3000)
    values = path["objective"].values[-1]
    assert -0.05 - 1e-12 <= values.min() < -0.0495
    assert graphon.cut_distance(path["weights"][-1, values.argmin()], [[0, 1], [1, 0]]).upper < 0.07


@pytest.mark.parametrize("beta", [0.3, -4])
def test_the_entropy_does_not_bounce_off_the_bounds(beta):
    objective = graphon.ergm({nx.path_graph(2): beta})
    path = graphon.sgd(objective, [[0, 1], [1, 0.4]], step_size=0.2, n_steps=200)
    np.testing.assert_allclose(path["weights"][-1], special.expit(2 * beta), rtol=1e-6)
    assert path["objective"][-1] == pytest.approx(-np.log1p(np.exp(2 * beta)) / 2)


def test_gamma_has_the_exact_laws_of_reflected_diffusions():
    free = graphon.mckean_vlasov(0 * EDGE, [[0.2]], 0.1)["weights"][-1].item()
    k = np.pi * np.arange(1, 99, 2)
    assert free == pytest.approx(
        0.5 - np.sum(4 / k**2 * np.cos(0.2 * k) * np.exp(-0.05 * k**2)), abs=5e-4
    )
    pushed = graphon.mckean_vlasov(2 * EDGE, [[0.9]], 4, n_times=2)
    law = stats.truncexpon(4, scale=1 / 4)
    assert (pushed["weights"][-1].item(), pushed["variance"][-1].item()) == pytest.approx(
        law.stats(), abs=2e-4
    )
    x = np.linspace(0, 1, 100_001)
    gibbs = np.exp(-2 * (special.xlogy(x, x) + special.xlogy(1 - x, 1 - x) + x))
    with_entropy = graphon.mckean_vlasov(EDGE + graphon.entropy(), [[0.9]], 3)["weights"][-1].item()
    assert with_entropy == pytest.approx(gibbs @ x / gibbs.sum(), abs=1e-3)


def test_noisy_sgd_nears_gamma_in_cut_norm_but_not_in_l2():
    start = np.array([[0.8, 0.3], [0.3, 0.6]])
    limit, cuts = graphon.mckean_vlasov(MANTEL, start, 0.4, noise_scale=0.3).isel(time=-1), []
    for half in (8, 96):
        path = graphon.sgd(
            MANTEL,
            np.kron(start, np.ones((half, half))),
            step_size=0.002,
            n_steps=200,
            noise_scale=0.3,
            rng=0,
        )
        difference = path["weights"].values[-1] - np.kron(limit["weights"], np.ones((half, half)))
        cuts.append(graphon.cut_norm(difference))
    assert cuts[1].upper < cuts[0].lower / 2
    assert np.mean(difference**2) == pytest.approx(limit["variance"].mean().item(), rel=0.06)


def test_edge_dropping_follows_its_closed_form():
    path = graphon.edge_dropping(
        graphon.sample_graph([[0.7]], 300, rng=0), step_size=0.02, n_steps=150, device=DEVICE, rng=0
    )
    np.testing.assert_allclose(
        path["edge_density"], 0.7 / np.sqrt(1 + 0.98 * path["time"]), atol=0.008
    )


@pytest.mark.parametrize("extra", [0, 0.8])
def test_metropolis_has_the_enumerated_gibbs_law_on_four_vertices(extra):
    energy, upper = (
        0.6 * TRIANGLE - 0.2 * EDGE + 0.2 * STAR - extra * 0.3 * graphon.density(nx.cycle_graph(4)),
        np.triu_indices(4, 1),
    )
    graphs = np.zeros((64, 4, 4))
    graphs[:, *upper] = list(itertools.product((0, 1), repeat=6))
    law = special.softmax(-16 * energy(graphs + graphs.mT))
    ends = graphon.metropolis(
        energy, np.zeros((4, 4)), n_steps=150, n_replicas=6000, save=1, device=DEVICE, rng=0
    )["weights"].values[-1]
    counts = np.bincount(ends[:, *upper] @ 2 ** np.arange(5, -1, -1), minlength=64)
    assert stats.chisquare(counts, 6000 * law).pvalue > 0.001


def test_local_and_general_flips_are_the_same_chain():
    energy = 1.3 * TRIANGLE - 0.4 * EDGE + 0.21 * STAR
    paths = [
        graphon.metropolis(e, nx.cycle_graph(9), n_steps=300, rng=0)
        for e in (energy, lambda w: energy(w))
    ]
    np.testing.assert_array_equal(paths[0]["weights"], paths[1]["weights"])


def test_bad_requests():
    usual = {"step_size": 0.1, "n_steps": 5}
    for call, cause in [
        (lambda: graphon.sgd(EDGE, [[2.0]], **usual), "outside bounds"),
        (lambda: graphon.sgd(graphon.entropy(), [[0.5]], bounds=(-1, 1), **usual), "within"),
        (lambda: graphon.sgd(EDGE, [[0.5]], step_size=-1, n_steps=5), "step_size"),
        (lambda: graphon.sgd(EDGE, [[0.5]], save=[9], **usual), "from 0 to 5"),
        (lambda: graphon.sgd(lambda w: (w - 1).sqrt().sum(), [[0.5]], **usual), "NaN"),
        (lambda: graphon.edge_dropping(np.ones((3, 3)), **usual), "simple graph"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
