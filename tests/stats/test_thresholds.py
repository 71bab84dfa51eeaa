import numpy as np
import pytest

import sgnstats as sgn
from sgnstats.stats.tails import danielsson, shape_threshold
from sgnstats.stats.tails.estimators import ESTIMATORS

SHAPE_METHODS = ["moments", "kernel", "pickands", "gpd"]


@pytest.mark.parametrize("method", SHAPE_METHODS)
def test_binned_estimates_are_the_real_ones(rng, method):
    x = np.sort(abs(rng.standard_t(3, 20_000)))[::-1]
    for k, binned in shape_threshold._estimates(x, method):
        if k < 10_000:
            exact = ESTIMATORS[method](x[:k], x[k])
            assert binned.xi == pytest.approx(exact.xi, abs=np.ptp(exact.interval(1)) / 4)


@pytest.mark.parametrize("method", ["gpd", "pickands"])
def test_an_offset_does_not_shorten_the_tail(rng, method):
    result = sgn.tail_index(rng.pareto(2, 10_000) + 11, method)
    assert (result.threshold_method, result.n_tail) == ("lepski", 5000)
    assert result.xi_ci[0] < 0.5 < result.xi_ci[1]


@pytest.mark.parametrize("method", SHAPE_METHODS)
def test_a_large_degree_sequence(rng, method):
    degrees = np.floor((np.sqrt(1 + 48 / (1 - rng.random(200_000))) - 1) / 2)  # Barabási-Albert
    result = sgn.tail_index(degrees, method)
    assert result.xi_ci[0] < 0.5 < result.xi_ci[1]
    assert result.xi == pytest.approx(0.5, abs=0.2 if method == "pickands" else 0.06)


def test_danielsson_minimises_the_plain_criterion(rng):
    logs = np.sort(np.log(abs(rng.standard_t(3, 60))))[::-1]
    generator = np.random.default_rng(1)
    total = np.zeros(30)
    for _ in range(500):
        resample = np.sort(logs[generator.integers(60, size=30)])[::-1]
        for k in range(2, 30):
            excess = resample[:k] - resample[k]
            total[k] += (np.mean(excess**2) - 2 * excess.mean() ** 2) ** 2
    assert danielsson._best_size(logs, 30, np.random.default_rng(1)) == 2 + total[2:].argmin()


def test_danielsson_gives_the_textbook_estimate_and_interval(rng):
    x = rng.standard_t(2, 3000)
    result = sgn.tail_index(x, threshold="danielsson", rng=0)
    textbook = sgn.tail_index(x, n_tail=result.n_tail)
    assert result.threshold_method == "danielsson"
    assert (result.alpha, result.ci) == (textbook.alpha, textbook.ci)
    with pytest.raises(ValueError, match="method='hill'"):
        sgn.tail_index(x, "gpd", threshold="danielsson")
    with pytest.raises(ValueError, match="danielsson"):
        sgn.tail_index(x, threshold="danielson")
