import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import sgnstats as sgn
from sgnstats.stats.tails import curves
from sgnstats.stats.tails.cutoff import best_cutoff
from sgnstats.stats.tails.index import METHODS


@pytest.fixture
def published(public_data):
    return lambda name: np.loadtxt(public_data / "tails" / f"{name}.txt")


@pytest.mark.parametrize(
    ("name", "cutoff", "n_tail", "exponent"),
    [
        ("blackouts", 230000, 59, 2.27),
        ("flares", 323, 1711, 1.79),
        ("quakes", 794.328, 11697, 1.64),
    ],
)
def test_clauset_shalizi_newman(published, name, cutoff, n_tail, exponent):
    result = sgn.tail_index(published(name), "plfit")
    assert result.threshold == pytest.approx(cutoff, rel=1e-6)
    assert (result.n_tail, round(result.density_exponent, 2)) == (n_tail, exponent)


def test_published_pvalues(published):
    blackouts = sgn.tail_index(published("blackouts"), "plfit", n_resamples=1999, rng=0)
    assert blackouts.pvalue == pytest.approx(0.62, abs=0.05)  # both have Monte Carlo error
    quakes = sgn.tail_index(published("quakes"), "plfit", threshold=794.328, n_resamples=99, rng=0)
    assert (quakes.n_tail, round(quakes.density_exponent, 2)) == (11697, 1.64)
    assert quakes.pvalue < 0.05


def test_danish_fire_losses(published):
    result = sgn.tail_index(published("danish"), "gpd", threshold=10)
    assert result.n_tail == 109
    assert (result.xi, result.scale) == pytest.approx((0.49698, 6.97545), rel=1e-4)


def exhaustive(x):
    x, found = np.sort(x), []
    for cutoff in np.unique(x)[:-1]:
        tail = x[x >= cutoff]
        if len(tail) >= 10:
            alpha = 1 / np.log(tail / cutoff).mean()
            gap = 1 - (cutoff / tail) ** alpha - np.arange(len(tail)) / len(tail)
            found.append((abs(gap).max(), cutoff, alpha))
    return min(found)


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(40, 600), st.sampled_from([1, 2, 12]), st.integers(0, 2))
def test_the_pruned_search_is_the_exhaustive_one(seed, n, digits, law):
    rng = np.random.default_rng(seed)
    x = [rng.pareto(1.5, n), rng.lognormal(0, 1.5, n), abs(rng.standard_cauchy(n))][law].round(
        digits
    ) + 1
    start, distance = best_cutoff(np.log(np.sort(x)))
    assert (distance, np.sort(x)[start]) == pytest.approx(exhaustive(x)[:2], rel=1e-9)
    if digits == 12:
        result = sgn.tail_index(x, "plfit")
        found = result.statistic, result.threshold, result.alpha
        assert found == pytest.approx(exhaustive(x), rel=1e-9)


def test_hill_is_the_mean_log_excess_with_the_gamma_interval(rng):
    x = np.sort(rng.pareto(2, 500) + 1)
    result, total = sgn.tail_index(x, n_tail=50), np.log(x[-50:] / x[-51]).sum()
    assert (result.alpha, result.threshold, result.n_tail) == pytest.approx(
        (50 / total, x[-51], 50)
    )
    assert result.ci == pytest.approx(stats.gamma.ppf([0.025, 0.975], 50) / total)


@pytest.mark.parametrize("method", METHODS)
def test_a_density_exponent_of_five_is_not_capped(rng, method):
    result = sgn.tail_index(rng.pareto(4, 400_000) + 1, method, n_tail=200_000, confidence=0.999)
    assert result.ci[0] < 4 < result.ci[1] < result.ci[0] + 1
    assert result.density_exponent == pytest.approx(5, abs=0.4)
    assert not result.at_bound


@pytest.mark.parametrize("method", ["moments", "kernel", "pickands", "gpd"])
def test_a_bounded_law_has_a_negative_shape(rng, method):
    result = sgn.tail_index(rng.beta(1, 3, 400_000), method, n_tail=20_000)
    assert result.xi == pytest.approx(-1 / 3, abs=0.08)
    assert result.alpha == np.inf


@pytest.mark.parametrize("method", METHODS[:-1])
def test_the_standard_errors_are_the_real_ones(rng, method):
    result = sgn.tail_index(rng.pareto(2, (2000, 300)) + 1, method, n_tail=400)
    claimed = np.mean(result.xi_ci[1] - result.xi_ci[0]) / (2 * 1.96)
    assert claimed == pytest.approx(result.xi.std(), rel=0.15)


def test_gpd_agrees_with_scipy_and_flags_its_bound(rng):
    x = stats.genpareto.rvs(-0.2, 1, 3, 800, random_state=rng)
    result, (shape, _, scale) = (
        sgn.tail_index(x, "gpd", threshold=1),
        stats.genpareto.fit(x, floc=1),
    )
    assert (result.xi, result.scale) == pytest.approx((shape, scale), rel=1e-3)
    assert sgn.tail_index(rng.beta(1, 0.5, 2000), "gpd", threshold=0.5).at_bound


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("factor", [1e-12, 1e12, -1, 1e200])
def test_scale_and_sign_change_nothing(rng, method, factor):
    x = rng.standard_t(2, 2000)
    plain, scaled = (sgn.tail_index(v, method, rng=0) for v in (x, factor * x))
    assert (scaled.xi, *scaled.xi_ci, scaled.n_tail) == pytest.approx(
        (plain.xi, *plain.xi_ci, plain.n_tail), rel=1e-5
    )


@pytest.mark.parametrize("method", METHODS)
def test_samples_without_a_tail(rng, method):
    for x, cause in [
        (rng.uniform(1, 1.03, 500), "no usable tail"),
        (np.ones(50), "constant"),
        (rng.pareto(1, 8), "too few"),
        ([], "too few"),
        ([np.nan] + [1, 2] * 30, "NaN"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sgn.tail_index(x, method)


def test_zeros_and_negative_values_are_reported(rng):
    x = rng.permutation(
        np.concatenate([np.zeros(250), rng.pareto(1, 500) + 1, -rng.pareto(3, 250) - 1])
    )
    both = sgn.tail_index(x, rng=0)
    assert both.n == 750
    assert "25% of the values are exactly zero" in repr(both)
    assert "25% of the values are negative; absolute" in both._repr_html_()
    assert sgn.tail_index(x, side="left", threshold=1).alpha == pytest.approx(3, rel=0.2)


def test_heavily_tied_values_fall_back(rng):
    result = sgn.tail_index(rng.choice(rng.pareto(2, 8) + 1, 100), rng=0)
    assert result.threshold_method == "fallback"
    assert result.ci[0] < result.alpha < result.ci[1]


def test_axis(rng):
    x = rng.pareto([1, 3, 2], (500, 3)) + 1
    x[:, 2] = 0
    result = sgn.tail_index(x.T, axis=1, rng=0)
    assert result.alpha[:2].tolist() == [sgn.tail_index(c, rng=0).alpha for c in x.T[:2]]
    assert np.isnan([result.alpha[2], result.ci[0][2]]).all()
    assert "1 of 3 samples gave NaN" in result.notes[-1]


def test_dependence_widens_the_interval(ar1):
    x = special.ndtr(ar1(20_000, 0.95)) ** -0.5
    blocked, naive = (sgn.tail_index(x, n_tail=2000, block_size=b) for b in (None, 1))
    assert blocked.block_size > 20
    assert np.ptp(blocked.ci) > 2 * np.ptp(naive.ci)
    assert sgn.tail_index(np.sort(x), n_tail=2000).block_size == 1


def test_five_million_values(rng):
    x = rng.standard_t(1.5, 5_000_000)
    for method in ("hill", "plfit"):
        assert sgn.tail_index(x, method, rng=0).alpha == pytest.approx(1.5, abs=0.03)


def test_likelihood_ratios_match_scipy(rng):
    x = rng.lognormal(0, 1, 3000)
    result, tail = sgn.tail_index(x, "plfit", threshold=1, compare=True), x[x >= 1]
    power_law = stats.pareto.logpdf(tail, result.alpha).sum()
    exponential = stats.expon.logpdf(tail, 1, tail.mean() - 1).sum()
    lognormal = -optimize.minimize(
        lambda v: (
            -(
                stats.lognorm.logpdf(tail, v[1], 0, np.exp(v[0])) - stats.norm.logsf(-v[0] / v[1])
            ).sum()
        ),
        [0, 1],
        method="Nelder-Mead",
    ).fun
    ratios = result.likelihood_ratios
    assert ratios["exponential"][0] == pytest.approx(power_law - exponential)
    assert ratios["lognormal"][0] == pytest.approx(power_law - lognormal, abs=0.1)
    assert ratios["lognormal"][1] < 1e-6


def test_the_truncated_power_law_contains_the_gamma_tail(rng):
    x = rng.gamma(0.5, 5, 5000)
    result, tail = sgn.tail_index(x, "plfit", threshold=1, compare=True), x[x >= 1]
    grid = [(a, s) for a in np.linspace(0.3, 0.7, 31) for s in np.linspace(4, 6, 31)]
    best = max(
        (stats.gamma.logpdf(tail, a, 0, s) - stats.gamma.logsf(1, a, 0, s)).sum() for a, s in grid
    )
    expected = stats.pareto.logpdf(tail, result.alpha).sum() - best
    assert result.likelihood_ratios["truncated_power_law"][0] == pytest.approx(expected, abs=0.1)


def test_curves_follow_their_definitions(rng):
    x = rng.pareto(3, 300).round(2) + 1
    hill, life, (values, shares) = (
        curves.hill_curve(x),
        curves.mean_residual_life(x),
        curves.survival(x),
    )
    np.testing.assert_allclose(hill.y, [sgn.tail_index(x, n_tail=int(k)).alpha for k in hill.x])
    np.testing.assert_allclose(life.y, [np.mean(x[x > u] - u) for u in life.x])
    np.testing.assert_allclose(shares, [np.mean(x >= v) for v in values])


def test_a_wrong_method_lists_the_choices():
    with pytest.raises(ValueError, match=r"Did you mean 'hill'.*plfit"):
        sgn.tail_index([1.0], "hil")


def test_a_narrow_body_is_not_taken_for_tail(rng):
    for _ in range(20):
        body = np.where(
            rng.random(2000) < 0.04, rng.pareto(0.7, 2000) + 1, rng.normal(1, 0.005, 2000)
        )
        x = np.where(rng.random(2000) < 0.1, rng.uniform(0.4, 1, 2000), body)
        assert sgn.tail_index(x, rng=rng).n_tail < 200
