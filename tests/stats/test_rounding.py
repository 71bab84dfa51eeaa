import numpy as np
import pytest
from scipy import stats

from sgnstats.stats.rounding import dithered, spacing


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
