import numpy as np
import pytest
from scipy import stats

import sgnstats as sgn
from sgnstats.stats.fits.qq import qq_points

# family: (a law of the family, what scipy must hold fixed)
LAWS = {
    "normal": (stats.norm(3, 2), {}),
    "lognormal": (stats.lognorm(0.7, 0, 3), {"floc": 0}),
    "pareto": (stats.pareto(2.5, 0, 3), {"floc": 0}),
    "chi2": (stats.chi2(7, 0, 2), {"floc": 0}),
    "chi": (stats.chi(7, 0, 2), {"floc": 0}),
    "gamma": (stats.gamma(0.4, 0, 2), {"floc": 0}),
    "exponential": (stats.expon(0, 2), {"floc": 0}),
    "weibull": (stats.weibull_min(1.7, 0, 2), {"floc": 0}),
    "t": (stats.t(3, 1, 2), {}),
    "laplace": (stats.laplace(1, 2), {}),
}


@pytest.mark.parametrize("family", LAWS)
def test_estimates_and_statistics_match_scipy(rng, family):
    law, fixed = LAWS[family]
    x = np.sort(law.rvs(400, random_state=rng))
    ours, theirs = sgn.fit(x, family, n_resamples=0), law.dist(*law.dist.fit(x, **fixed))
    assert ours.loglik == pytest.approx(ours.dist.logpdf(x).sum())
    assert 1e-3 > ours.loglik - theirs.logpdf(x).sum() > -1e-8
    assert ours.aic == pytest.approx(2 * len(ours.params) - 2 * ours.loglik)
    if family != "pareto":  # its statistics use the unbiased estimates
        weights = 2 * np.arange(400) + 1
        ad = -400 - np.mean(weights * (ours.dist.logcdf(x) + ours.dist.logsf(x)[::-1]))
        others = (
            stats.kstest(x, ours.dist.cdf).statistic,
            stats.cramervonmises(x, ours.dist.cdf).statistic,
        )
        assert (ours.statistic, ours.ks, ours.cvm) == pytest.approx((ad, *others))
        quantiles = ours.dist.ppf(weights / 800)
        assert ours.qq_correlation == pytest.approx(np.corrcoef(quantiles, x)[0, 1])


@pytest.mark.parametrize(
    ("family", "params", "loglik", "ad", "rtol"),
    [
        ("lognormal", (4.16937, 0.53661), -1261.319, 4.54365, 1e-5),
        ("gamma", (4.0096, 1 / 0.054439), -1253.625, 3.5673, 1e-3),
        ("weibull", (2.1859, 83.348), -1255.225, 3.5736, 1e-3),
    ],
)
def test_groundbeef(public_data, family, params, loglik, ad, rtol):
    result = sgn.fit(np.loadtxt(public_data / "tails/groundbeef.txt"), family, rng=0)
    assert (*result.params.values(), result.statistic) == pytest.approx((*params, ad), rel=rtol)
    assert result.loglik == pytest.approx(loglik, abs=1e-3)


@pytest.mark.parametrize("family", LAWS)
def test_pvalues_are_uniform_under_the_null(rng, family):
    samples = LAWS[family][0].rvs((150, 60), random_state=rng)
    pvalues = [sgn.fit(x, family, n_resamples=49, rng=rng).pvalue for x in samples]
    # Without refitting, the mean would be near 0.8. Its standard error is 0.024.
    assert np.mean(pvalues) == pytest.approx(0.51, abs=0.08)


def test_the_null_law_has_stephens_critical_value(rng):
    x = rng.normal(size=(200, 50))
    fits = [sgn.fit(row, "normal", n_resamples=4999, rng=0) for row in x[:60]]
    adjusted = np.array([f.ad for f in fits]) * (1 + 0.75 / 50 + 2.25 / 2500)
    order = np.argsort(adjusted)
    assert np.interp(
        0.631, adjusted[order], np.array([f.pvalue for f in fits])[order]
    ) == pytest.approx(0.10, abs=0.015)


@pytest.mark.parametrize("factor", [1e-12, 1e12, -1])
@pytest.mark.parametrize("signed", [False, True])
def test_scale_and_sign_change_nothing(rng, factor, signed):
    x = rng.standard_t(4, 200) if signed else rng.lognormal(0, 0.4, 200)
    plain, scaled = (sgn.compare_fits(v, n_resamples=49, rng=0) for v in (x, factor * x))
    assert list(scaled.index) == list(plain.index)
    assert scaled["pvalue"].tolist() == plain["pvalue"].tolist()
    np.testing.assert_allclose(scaled["delta_aic"], plain["delta_aic"], atol=1e-3)


def test_the_best_family_may_be_rejected(rng):
    table = sgn.compare_fits(rng.uniform(1, 9, 2000), n_resamples=99, rng=0)
    assert table["best"].tolist() == [True] + [False] * 6
    assert table["rejected"].all()
    assert table["aic"].is_monotonic_increasing


def test_a_row_of_the_table_is_the_fit(rng):
    x = rng.lognormal(0, 0.5, 500)
    table, alone = sgn.compare_fits(x, rng=1), sgn.fit(x, "lognormal", rng=1)
    assert table.index[0] == "lognormal"
    assert table.loc["lognormal", ["aic", "pvalue"]].tolist() == [alone.aic, alone.pvalue]
    assert alone.dist.support()[0] == 0


def test_chi2_is_gamma_and_chi_is_chi2_of_the_squares(rng):
    x = rng.gamma(3, size=300)
    gamma, chi2, chi = (
        sgn.fit(v, f, rng=0) for v, f in ((x, "gamma"), (x, "chi2"), (x**0.5, "chi"))
    )
    assert chi2.params["df"] == pytest.approx(2 * gamma.params["shape"]) == chi.params["df"]
    assert gamma.pvalue == chi2.pvalue == chi.pvalue


def test_concentrated_norms(rng):
    table = sgn.compare_fits(
        rng.normal(1, 1e-6, 300), ["normal", "lognormal", "chi2", "chi"], n_resamples=19, rng=0
    )
    assert table["delta_aic"].max() < 0.01


def test_all_families_see_the_same_values(rng):
    x = rng.permutation(np.append(rng.lognormal(size=300), np.zeros(100)))
    table = sgn.compare_fits(x, ["normal", "lognormal"], n_resamples=0)
    assert table.attrs["n"] == 300
    assert "25% of the values are exactly zero" in table.attrs["notes"][0]
    assert table.at["normal", "loglik"] == sgn.fit(x[x > 0], "normal", n_resamples=0).loglik


def test_a_bound_is_flagged(rng):
    assert sgn.fit(rng.uniform(size=500), "t", n_resamples=0).at_bound


def test_dependent_values_are_resampled_in_blocks(ar1):
    series = [ar1(1000) for _ in range(40)]
    rates = [
        np.mean(
            [
                sgn.fit(x, "normal", n_resamples=99, block_size=b, rng=0).pvalue <= 0.05
                for x in series
            ]
        )
        for b in (None, 1)
    ]
    assert rates[0] <= 0.15 < 0.3 < rates[1]
    assert sgn.fit(np.exp(series[0]), "normal", rng=0).pvalue < 0.01


@pytest.mark.parametrize("family", ["lognormal", "chi", "pareto"])
def test_the_band_is_simultaneous_and_no_wider(rng, family):
    inside = []
    for x in LAWS[family][0].rvs((200, 50), random_state=rng):
        points = qq_points(x, family, confidence=0.7, n_resamples=199, rng=rng)
        inside.append(((points.low <= points.observed) & (points.observed <= points.high)).all())
    assert np.mean(inside) == pytest.approx(0.7, abs=0.1)  # three standard errors


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.ones(30), "constant"),
        ([1, 2, 3], "too few"),
        (np.eye(20), "one sample"),
        ([np.inf] * 30, "infinite"),
        (["a"] * 30, "numbers"),
    ],
)
def test_bad_samples(x, cause):
    with pytest.raises(ValueError, match=cause):
        sgn.fit(x, "normal")
