import numpy as np
import pytest
from scipy import special, stats

import sgnstats as sgn
from sgnstats.stats.stable import stable_law
from sgnstats.store.schema import noise_dataset

SHAPES = [
    (0.5, 0.5),
    (0.9, -0.9),
    (1.0, 0.0),
    (1.02, 0.4),
    (1.3, 0.99),
    (1.7, -0.3),
    (1.99, 0.5),
    (2.0, 0.0),
]


def scipy_law(alpha, beta):
    law = stats.levy_stable(alpha, beta)
    law.parameterization = "S0"
    return law


@pytest.mark.parametrize(("alpha", "beta"), SHAPES)
def test_the_law_matches_scipy(rng, alpha, beta):
    x, law, theirs = (
        np.array([-8, -2, -0.7, 0.1, 1.3, 4, 9]),
        stable_law.StableLaw(alpha, beta),
        scipy_law(alpha, beta),
    )
    np.testing.assert_allclose(np.exp(law.log_tails(x)[0]), theirs.cdf(x), atol=2e-4)
    np.testing.assert_allclose(np.exp(law.logpdf(x)), theirs.pdf(x), rtol=3e-3)
    np.testing.assert_allclose(law.ppf(np.exp(law.log_tails(x[:-1])[0])), x[:-1], atol=1e-4)
    draws = stable_law.sample(alpha, beta, (20_000,), rng)
    assert stats.kstest(draws, lambda v: np.exp(law.log_tails(v)[0])).pvalue > 1e-3


def test_far_tails_follow_the_power_law():
    x, alpha = np.array([1e4, 1e8, 1e12]), 1.5
    expected = np.sin(np.pi * alpha / 2) * special.gamma(alpha) / np.pi * 1.5 * x**-alpha
    np.testing.assert_allclose(
        np.exp(stable_law.StableLaw(alpha, 0.5).log_tails(x)[1]), expected, rtol=1e-3
    )


@pytest.mark.parametrize(("alpha", "beta"), SHAPES[:6])
def test_the_fit_recovers_all_four_parameters(rng, alpha, beta):
    x = 5 + 3 * stable_law.sample(alpha, beta, (100_000,), rng)
    result = sgn.fit(x, "stable", n_resamples=0)
    error = np.abs(np.array(list(result.params.values())) - [alpha, beta, 5, 3])
    assert (error < [0.02, 0.05, 0.07, 0.1]).all()
    assert result.dist.cdf(7.0) == pytest.approx(np.mean(x < 7), abs=0.01)


@pytest.mark.parametrize("method", ["regression", "mcculloch", "mohammadi"])
@pytest.mark.parametrize("alpha", [0.8, 1.5, 2])
def test_intervals_cover(rng, method, alpha):
    result = sgn.stable_index(stable_law.sample(alpha, 0, (1600, 200), rng), method, rng=0)
    assert np.mean((result.ci[0] <= alpha) & (alpha <= result.ci[1])) > 0.88
    assert np.median(result.alpha) == pytest.approx(alpha, abs=0.05)
    assert result.alpha.max() <= 2


def test_mohammadi_is_simseklis_formula(rng):
    x = rng.standard_t(1.5, 1000)
    sums = x.reshape(40, 25).sum(1)
    expected = np.log(25) / (np.log(abs(sums)).mean() - np.log(abs(x)).mean())
    assert sgn.stable_index(x, "mohammadi").alpha == pytest.approx(expected)


@pytest.mark.parametrize(("spread", "published"), [(0, 1.99), (1, 1.56), (2, 0.96)])
def test_pooling_misreads_unequal_scales_and_says_so(rng, spread, published):
    noise = rng.normal(size=(250, 4000)) * np.exp(
        spread * stats.norm.ppf(rng.permutation(np.arange(0.5, 4000) / 4000))
    )
    pooled = sgn.stable_index(noise, "pooled", rng=0)
    assert pooled.alpha == pytest.approx(published, abs=0.06)
    assert pooled.gaussian_alpha == pytest.approx(pooled.alpha, abs=0.06)
    assert np.median(sgn.stable_index(noise[:, :100]).alpha) > 1.95


def test_a_dataset_is_taken_coordinate_by_coordinate(rng):
    coordinates = np.column_stack(
        [rng.standard_cauchy(2000), rng.normal(size=2000), np.zeros(2000)]
    )
    noise = noise_dataset({"norm": np.ones(2000), "coordinate": coordinates}, {}, {})
    np.testing.assert_allclose(sgn.stable_index(noise).alpha, [1, 2, np.nan], atol=0.1)
    with pytest.raises(ValueError, match="n_projections"):
        sgn.stable_index(noise[["norm"]])


@pytest.mark.parametrize("method", ["regression", "mcculloch", "mohammadi"])
def test_scale_and_sign_change_nothing(rng, method):
    x = rng.standard_t(1.5, 1000)
    found = [sgn.stable_index(factor * x, method, rng=0).alpha for factor in (1, 1e-12, -1e12)]
    assert found == pytest.approx([found[0]] * 3, rel=1e-5)


def test_correlated_gaussian_coordinates_fool_the_pooled_form_and_its_control_shows_it(rng):
    found = sgn.stable_index(
        rng.normal(size=(400, 2500)) + rng.normal(size=(400, 1)), "pooled", rng=0
    )
    assert found.alpha < 1.2 < 1.9 < found.gaussian_alpha
    assert found.correlated_alpha == pytest.approx(found.alpha, abs=0.03)
