import numpy as np
import pytest
from scipy import stats

import sgnstats as sgn
from sgnstats.stats.gaussian.chi_square_sum import GaussianNorm
from sgnstats.store.schema import noise_dataset


@pytest.mark.parametrize("k", [1, 2, 7, 60, 5000])
def test_equal_variances_give_the_chi_law(k):
    law, levels = GaussianNorm(np.full(k, 9.0)), np.array([1e-6, 1e-3, 0.1, 0.4, 0.5, 0.6, 0.9])
    np.testing.assert_allclose(law.cdf(stats.chi.ppf(levels, k, 0, 3)), levels, rtol=1e-3)
    np.testing.assert_allclose(law.sf(stats.chi.isf(levels, k, 0, 3)), levels, rtol=1e-4)
    np.testing.assert_allclose(law.ppf(levels[1:]), stats.chi.ppf(levels[1:], k, 0, 3), rtol=1e-4)


@pytest.mark.parametrize(
    "variances",
    [
        np.r_[1, np.full(300, 0.01)],
        1 / np.arange(1, 200),
        np.r_[1, 1e-6, 0],
        np.r_[1, np.full(300, 1e-4)],
    ],
)
def test_unequal_variances_match_simulation(rng, variances):
    norms = np.sqrt(rng.chisquare(1, (20_000, len(variances))) @ variances)
    assert stats.kstest(norms, GaussianNorm(variances).cdf).pvalue > 1e-3


@pytest.mark.parametrize("width", [3, 500])
def test_an_estimated_covariance(rng, width):
    scales = rng.lognormal(0, 0.5, width)
    samples = rng.normal(size=(60, 80, width)) * scales
    results = [sgn.gaussian_baseline(x, n_resamples=39, rng=rng) for x in samples]
    assert np.mean([r.pvalue for r in results]) == pytest.approx(0.51, abs=0.12)
    rank = np.sum(scales**2) ** 2 / np.sum(scales**4)
    assert np.mean([r.effective_rank for r in results]) == pytest.approx(rank, rel=0.1)
    bursts = rng.normal(size=(400, width)) * scales * rng.lognormal(0, 0.5, (400, 1))
    assert sgn.gaussian_baseline(bursts, rng=0).pvalue < 0.01


def test_the_baseline_from_projections(rng):
    vectors = rng.normal(size=(2000, 300)) * np.repeat([1, 0], [20, 280])
    axes = rng.normal(size=(300, 60))
    noise = noise_dataset(
        {"norm": np.linalg.norm(vectors, axis=1), "projection": vectors @ axes / 300**0.5}, {}, {}
    )
    assert sgn.gaussian_baseline(noise, n_resamples=19, rng=0).effective_rank == pytest.approx(
        20, rel=0.2
    )
    with pytest.raises(ValueError, match="n_projections"):
        sgn.gaussian_baseline(noise[["norm"]])


def test_normality_is_corrected_for_multiplicity(rng):
    projections = rng.normal(size=(300, 50))
    projections[:, 7] = rng.laplace(size=300)
    result = sgn.normality_test(noise_dataset({"projection": projections}, {}, {}))
    assert result.pvalue == pytest.approx(50 * stats.shapiro(projections[:, 7]).pvalue)
    assert (result.n_rejected, result.corrected.argmin()) == (1, 7)
    assert sgn.normality_test(rng.standard_t(2, (6000, 4)), rng=0).pvalue < 1e-6
