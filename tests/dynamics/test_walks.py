import numpy as np
import pytest
from scipy import stats

from sgnstats import dynamics
from sgnstats.dynamics import noise
from sgnstats.store.schema import noise_dataset


def test_without_noise_the_walk_nears_the_ode_at_first_order():
    exact = dynamics.mean_field(lambda x: x - x**3, [0.1], 2)["state"][-1].item()
    assert exact == pytest.approx(1 / np.sqrt(1 + 99 * np.exp(-4)))
    walks = [
        dynamics.reinforced_walk(
            lambda x: x - x**3, 0.1, n, n_steps=2 * n, noise=noise.bounded(0), n_paths=1
        )
        for n in (100, 200)
    ]
    errors = [walk["state"][-1].item() - exact for walk in walks]
    assert errors[0] / errors[1] == pytest.approx(2, rel=0.02)


def test_paths_stop_keep_their_state_and_are_censored():
    ended = dynamics.reinforced_walk(
        np.ones_like,
        [[0], [-3], [-9], [2]],
        1,
        n_steps=6,
        noise=noise.gaussian(0),
        stop=lambda x: x >= 2,
        save=3,
    )
    assert ended["n_steps"].values.tolist() == [2, 5, 6, 0]
    assert ended["stopped"].values.tolist() == [True, True, False, True]
    assert ended["state"].values[..., 0].tolist() == [[0, -3, -9, 2], [2, 0, -6, 2], [2, 2, -3, 2]]


def test_the_laws_of_the_noise(rng):
    x, table = np.zeros((20_000, 1)), rng.exponential(size=(50, 3))
    assert stats.kstest(noise.stable(1, 2)(x, rng)[:, 0], stats.cauchy(0, 2).cdf).pvalue > 0.001
    assert np.median(abs(noise.matched(noise.stable(1.3), 0.2)(x, rng))) == pytest.approx(
        0.2, rel=0.03
    )
    measured = noise_dataset({"norm": table[:, 0], "projection": table}, {}, {})
    moved = dynamics.reinforced_walk(np.zeros_like, [0, 0], 1, n_steps=1, noise=measured, rng=0)[
        "state"
    ].values[-1]
    assert (abs(moved[:, None] - (table - table.mean(0))[:, :2]).sum(2).min(1) < 1e-12).all()


def test_fixed_points_are_classified():
    found = dynamics.fixed_points(lambda x: x - x**3, [(-2, 2), (-1, 1)])
    kinds = {tuple(p.point.round(6) + 0): p.kind for p in found}
    assert (len(kinds), kinds[0, 0], kinds[1, 0], kinds[-1, 1]) == (
        9,
        "repelling",
        "saddle",
        "attracting",
    )
    assert [p.kind for p in dynamics.fixed_points(lambda x: -(x**3), (-1, 2))] == ["non-hyperbolic"]


def test_hitting_times_allow_for_censoring(rng):
    covered = []
    for _ in range(200):
        times = rng.exponential(100, 150)
        found = dynamics.hitting_time(times.clip(max=120), times < 120)
        covered.append(found.ci[0] <= 100 * np.log(2) <= found.ci[1])
    assert 0.9 <= np.mean(covered) < 1
    assert np.isnan(found.mean)
    assert dynamics.hitting_time([5, 5, 5], [False] * 3).ci == (5, np.inf)


@pytest.mark.parametrize(
    ("law", "median", "a"),
    [
        ("n", lambda n: 3 * n, 3),
        ("n log n", lambda n: n * (2 * np.log(n) - 1), 2),
        ("n^2", lambda n: n**2 / 7, 1 / 7),
        ("exponential", lambda n: np.exp(n / 50 + 3), 0.02),
    ],
)
def test_scaling_laws_are_told_apart(rng, law, median, a):
    def trial():
        times = {n: median(n) * rng.lognormal(0, 0.4, 200) for n in (25, 50, 100, 200, 400, 800)}
        return dynamics.fit_scaling(
            {n: dynamics.hitting_time(t.clip(max=1e6), t < 1e6) for n, t in times.items()}
        )

    tables = [trial() for _ in range(20)]
    assert sum(t.index[0] == law for t in tables) >= 16
    assert sum(t.at[law, "a_low"] <= a <= t.at[law, "a_high"] for t in tables) >= 16


def test_a_saddle_is_left_in_n_log_n_over_two_lambda():
    runs = [
        dynamics.reinforced_walk(
            lambda x: x * [2, -1],
            [0, 0],
            n,
            n_steps=10 * n,
            n_paths=1500,
            stop=lambda x: abs(x[:, 0]) > 1,
            rng=n,
        )
        for n in (30, 200, 1500)
    ]
    table = dynamics.fit_scaling(runs)
    assert (table.index[0], table["a"].iloc[0]) == ("n log n", pytest.approx(0.25, rel=0.1))


def test_the_replicator_has_its_mean_field_and_its_fixation_chance():
    payoff, start = [[0, -1, 2], [2, 0, -1], [-1, 2, 0]], [0.6, 0.3, 0.1]
    ended = dynamics.replicator(payoff, start, 1000, n_steps=4000, n_paths=200, rng=0)
    exact = dynamics.mean_field(dynamics.replicator_field(payoff), start, 4)["state"][-1]
    np.testing.assert_allclose(ended["state"][-1].mean("path"), exact, atol=0.01)
    won = dynamics.replicator(np.zeros((2, 2)), [0.3, 0.7], 10, n_steps=10**5, n_paths=4000, rng=0)[
        "state"
    ][-1, :, 0]
    assert won.mean() == pytest.approx(0.3, abs=0.025)


def test_particles_correlate_as_one_over_n_and_have_the_limit_law():
    x = dynamics.interacting_diffusions(
        1.0, np.zeros((20_000, 4)), step_size=0.01, n_steps=100, save=1, rng=0
    )["state"].values[-1]
    variance = (1 - np.exp(-2)) / 2
    assert np.cov(x.T)[np.triu_indices(4, 1)].mean() == pytest.approx((1 - variance) / 4, rel=0.06)
    limit = dynamics.mckean_vlasov(lambda d: -d, [3.0], 1).isel(time=-1)
    assert (limit["mean"].item(), limit["variance"].item()) == pytest.approx(
        (3, variance), abs=1e-3
    )


def test_a_nonlinear_force_nears_its_limit():
    start = np.linspace(-2, 2, 300) ** 3 / 4
    x = dynamics.interacting_diffusions(
        lambda d: -np.tanh(3 * d), np.tile(start, (10, 1)), step_size=0.02, n_steps=50, rng=0
    )["state"].values[-1]
    limit = dynamics.mckean_vlasov(lambda d: -np.tanh(3 * d), start, 1).isel(time=-1)
    assert x.var() == pytest.approx(limit["variance"].item(), rel=0.08)


def test_bad_walks():
    for options, cause in [
        ({"field": lambda x: x[:, 0]}, "keep the shape"),
        ({"field": lambda x: x**3}, "NaN or infinite"),
        ({"stop": lambda x: x}, "one boolean per path"),
        ({"noise": "levy"}, "gaussian, bounded"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dynamics.reinforced_walk(
                **{"field": np.negative, "start": 5, "n": 1, "n_steps": 50, **options}
            )
