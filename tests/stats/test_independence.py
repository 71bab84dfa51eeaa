import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist, pdist

import sgnstats as sgn
from sgnstats.stats.independence import joint
from sgnstats.stats.independence.joint_test import METHODS


def dhsic(variables):
    rows = [v.reshape(len(v), -1) for v in variables]
    k = np.array(
        [np.exp(-cdist(v, v, "sqeuclidean") / np.median(pdist(v, "sqeuclidean"))) for v in rows]
    )
    return k.prod(0).mean() + k.mean((1, 2)).prod() - 2 * k.mean(2).prod(0).mean()


def multivariance(variables):
    product, d = 1, len(variables)
    for v in variables:
        distances, centre = cdist(*[v.reshape(len(v), -1)] * 2), np.eye(len(v)) - 1 / len(v)
        product = product * (1 - centre @ distances @ centre / distances.mean())
    return (product.mean() - 1) / (2**d - d - 1)


@pytest.mark.parametrize(
    ("method", "plain"),
    [("dhsic", dhsic), ("dhsic-gamma", dhsic), ("multivariance", multivariance)],
)
def test_the_statistic_is_the_plain_formula(rng, method, plain):
    variables = [rng.normal(size=80), rng.exponential(size=(80, 3)), 1e-4 * rng.random((80, 2))]
    result = sgn.independence_test(*variables, method=method, n_resamples=9)
    assert result.statistic == pytest.approx(plain(variables), rel=1e-6)


@pytest.mark.parametrize(
    ("method", "tolerance"), [("dhsic", 1e-3), ("dhsic-gamma", 1e-3), ("multivariance", 0.02)]
)
def test_low_rank_factors_agree_with_the_matrices(rng, monkeypatch, method, tolerance):
    x, y, z = rng.normal(size=(3, 400))
    dense = sgn.independence_test(x, y + 0.1 * x, z, method=method, n_resamples=199, rng=0)
    monkeypatch.setattr(joint, "_DENSE_BYTES", 0)
    factored = sgn.independence_test(x, y + 0.1 * x, z, method=method, n_resamples=199, rng=0)
    assert factored.statistic == pytest.approx(dense.statistic, rel=5 * tolerance)
    assert factored.pvalue == pytest.approx(dense.pvalue, abs=0.02)


@pytest.mark.parametrize("method", METHODS)
def test_vectors_with_correlated_columns_are_not_falsely_rejected(rng, method):
    samples = rng.normal(size=(200, 3, 60, 5)) + 2 * rng.normal(size=(200, 3, 60, 1))
    pvalues = np.array(
        [sgn.independence_test(*v, method=method, n_resamples=39, rng=rng).pvalue for v in samples]
    )
    assert np.mean(pvalues <= 0.05) <= 0.1
    assert pvalues.mean() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("method", METHODS)
def test_dependence_of_higher_order_only(rng, method):
    x, y = rng.permutation(np.tile([[1, 1, -1, -1], [1, -1, 1, -1]], 25), axis=1)
    result = sgn.independence_test(x, y, x * y, method=method, pairwise=True, rng=0)
    assert result.pvalue <= 0.001
    assert result.higher_order_only
    assert not sgn.independence_test(x, y, x, method=method, pairwise=True, rng=0).higher_order_only


@pytest.mark.parametrize("method", METHODS)
def test_order_and_scale_do_not_matter(rng, method):
    a, b, c = rng.normal(size=60), rng.normal(size=(60, 4)), rng.normal(size=(60, 2))
    one = sgn.independence_test(a, b, c, method=method, rng=0)
    other = sgn.independence_test(1e-4 * c, -a, 1e9 * b, method=method, rng=0)
    assert (other.statistic, other.pvalue) == pytest.approx((one.statistic, one.pvalue), rel=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_constant_variable(rng, method):
    x = rng.normal(size=50)
    assert sgn.independence_test(x, np.ones(50), method=method).pvalue == 1
    assert sgn.independence_test(x, np.ones(50), x, method=method, rng=0).pvalue <= 0.001


def test_ties_count():
    assert sgn.independence_test([0, 0, 1, 1] * 3, [0, 1, 0, 1] * 3, rng=0).pvalue == 1


def test_trajectories_are_permuted_in_blocks(ar1):
    pairs = [(ar1(400), ar1(400)) for _ in range(40)]
    rates = [
        np.mean(
            [
                sgn.independence_test(*p, n_resamples=39, block_size=b, rng=0).pvalue <= 0.05
                for p in pairs
            ]
        )
        for b in (None, 1)
    ]
    assert rates[0] <= 0.15 < 0.6 < rates[1]


def test_weather_stations(public_data):
    table = pd.read_csv(public_data / "independence/weather.csv")
    assert sgn.independence_test(*(table[c] for c in table), rng=0).pvalue == 0.001


def test_bad_variables(rng):
    for variables, cause in [
        ([np.ones((9, 3))], "matrix.T"),
        ([np.ones(9), np.ones(8)], "one n"),
        ([np.ones(300_000)] * 2, "200,000"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sgn.independence_test(*variables)


def test_it_leaves_the_number_of_threads_of_other_libraries_alone():
    """In a process of its own, since numba's threads take over when they first start."""
    code = """
import numpy as np, sgnstats as sgn, threadpoolctl
def limits():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
sgn.independence_test(*np.random.default_rng(0).normal(size=(3, 200)), rng=0)
assert limits() == {1}, limits()
"""
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
