import numpy as np
import pytest
from scipy import stats

import sgnstats as sgn
from sgnstats.stats.fits.qq import qq_points
from sgnstats.stats.rounding import dithered, spacing
from sgnstats.stats.samples import UnusableSample
from sgnstats.stats.tails.index import METHODS


def significant(x, digits):
    return np.array([float(f"{value:.{digits}g}") for value in x])


def bfloat16(x):
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.round(mantissa * 256) / 256, exponent)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("step", [1, 0.01, 0.25, 1 / 255, 5e-12, 1000])
def test_a_fixed_grid(rng, step, dtype):
    for counts in (rng.zipf(4, 3000), rng.zipf(1.7, 3000), rng.poisson(3, 500) - 2.5):
        np.testing.assert_allclose(spacing((counts * step).astype(dtype)), step, rtol=1e-3)


def test_counts_that_end_at_ten_are_not_one_significant_digit():
    np.testing.assert_allclose(spacing(np.repeat(np.arange(1.0, 11), 20)), 1)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_significant_digits(rng, dtype):
    x = np.append(rng.lognormal(0, 1, 5000), [0.5, 1, -1, 25, 0])
    decimal = spacing(significant(x, 3).astype(dtype))
    np.testing.assert_allclose(decimal[-5:], [0.001, 0.0055, 0.0055, 0.1, 0])
    binary = spacing(bfloat16(x).astype(dtype))
    np.testing.assert_allclose(binary[-5:], [3 / 1024, 3 / 512, 3 / 512, 1 / 8, 0])


@pytest.mark.parametrize("n", [50, 1000, 200_000])
def test_ties_and_fine_rounding_are_not_rounding(rng, n):
    x = rng.lognormal(0, 1, n)
    for values in (x, x.round(6), x.clip(0.5, 1), rng.choice(x[: n // 5], n), x * (x > 1), 0 * x):
        assert spacing(values) is None
        assert spacing(values.astype(np.float32)) is None
        assert dithered(values, rng) is values


def test_dithering_restores_the_law_and_keeps_zeros(rng):
    x = rng.uniform(0.55, 9.5 + 5, 20_000)
    spread = dithered(np.append(significant(x, 2), 0), rng)
    assert spread[-1] == 0
    assert stats.kstest(spread[:-1], stats.uniform(0.55, 13.95).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("family", "draw"),
    [
        ("lognormal", lambda g: g.lognormal(-1.5, 0.2, 2000).round(2)),
        ("lognormal", lambda g: bfloat16(g.lognormal(0, 0.02, 1000))),
        ("lognormal", lambda g: significant(g.lognormal(0, 0.02, 1000), 3)),
        ("normal", lambda g: g.normal(size=500).round()),
        ("exponential", lambda g: g.exponential(2, 500).round()),
        ("pareto", lambda g: (g.pareto(2, 500) + 1).round(1)),
    ],
)
def test_a_true_law_is_not_rejected_for_being_rounded(rng, family, draw):
    fits = [sgn.fit(draw(rng), family, n_resamples=19, rng=rng) for _ in range(25)]
    assert np.mean([f.pvalue for f in fits]) == pytest.approx(0.525, abs=0.18)  # 3 standard errors
    assert any("rounded" in note for note in fits[0].notes)


def test_a_false_law_is_rejected_though_rounded(rng):
    x = rng.lognormal(-1.5, 0.2, 5000).round(2)
    assert sgn.compare_fits(x, ["normal", "weibull"], n_resamples=99, rng=0)["rejected"].all()
    points = qq_points(x, "lognormal", confidence=0.99, n_resamples=199)
    assert ((points.low <= points.observed) & (points.observed <= points.high)).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "draw", [lambda g: g.zipf(4, 3000), lambda g: np.floor(g.pareto(3, 3000) + 1) / 10]
)
def test_the_tail_index_of_small_counts(rng, method, draw):
    results = [sgn.tail_index(draw(rng), method, rng=0) for _ in range(20)]
    assert sum(r.ci[0] < 3 < r.ci[1] for r in results) >= 17
    if method in ("hill", "plfit"):
        assert np.median([r.alpha for r in results]) == pytest.approx(3, rel=0.15)


def test_a_given_threshold_on_counts(rng):
    x = rng.zipf(4, 200_000)
    result = sgn.tail_index(x, threshold=4)
    assert (result.threshold, result.n_tail) == (4.5, np.sum(x > 4))
    assert result.alpha == pytest.approx(3, rel=0.12)
    coarse = sgn.tail_index(x, "plfit", threshold=1)
    assert coarse.ci[0] < 3 < coarse.ci[1]
    assert "coarse" in coarse.notes[-1]


@pytest.mark.parametrize("method", METHODS)
def test_too_few_distinct_values_are_refused_as_discrete(rng, method):
    with pytest.raises(UnusableSample, match="discrete"):
        sgn.tail_index(rng.choice([1, 2, 3], 500, p=[0.8, 0.15, 0.05]), method)
