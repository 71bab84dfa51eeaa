import numpy as np
import pandas as pd
import pytest
from scipy import special

import sgnstats as sgn
from sgnstats.stats import serial
from sgnstats.stats.fits.qq import qq_points
from sgnstats.stats.independence.joint_test import METHODS

STEPS = np.arange(1, 301)
UNSTEADY = {
    "decay": lambda g: np.sqrt(g.chisquare(20, 300)) * STEPS**-0.3,
    "random walk": lambda g: 100 + g.normal(size=300).cumsum(),
    "warm-up": lambda g: g.normal(10, 1, 300) + 6 * (STEPS <= 8),
    "growing spread": lambda g: 100 + g.normal(size=300) * STEPS / 30,
}


def explains(notes):
    return any("trend" in note and "block_size=" in note for note in notes)


@pytest.mark.parametrize("kind", UNSTEADY)
def test_unsteady_series_get_a_reason_and_no_pvalue(rng, kind):
    x = UNSTEADY[kind](rng)
    y = UNSTEADY[kind](rng)
    results = [
        *(sgn.independence_test(x, y, method=method) for method in METHODS),
        sgn.fit(x, "normal"),
        sgn.gaussian_baseline(np.stack([x, y], 1), n_resamples=9),
        sgn.normality_test(x),
    ]
    for result in results:
        assert np.isnan(result.pvalue)
        assert explains(result.notes)
    table = sgn.compare_fits(x)
    assert table["rejected"].isna().all()
    assert explains(table.attrs["notes"])
    for points in (qq_points(x, "normal"), results[-2].qq_points()):
        assert np.isnan([points.low, points.high]).all()
        assert explains(points.notes)


def test_power_law_tests_are_withheld_too(ar1):
    x = special.ndtr(ar1(1000, 0.995)) ** -0.5
    result = sgn.tail_index(x, "plfit", threshold=1, n_resamples=19, compare=True)
    assert np.isnan([result.pvalue, *(p for _, p in result.likelihood_ratios.values())]).all()
    assert explains(result.notes)
    assert sgn.tail_index(x, "plfit", n_resamples=19, block_size=50, rng=0).pvalue > 0


def test_a_given_block_size_overrides(rng):
    x, y = rng.normal(size=(2, 300)).cumsum(1)
    assert sgn.independence_test(x, y, block_size=30, n_resamples=19).pvalue > 0
    assert sgn.fit(x, "normal", block_size=30, n_resamples=19).pvalue > 0


def test_a_long_series_is_seen_whole(rng):
    assert serial.dependence(rng.normal(size=1_000_000).cumsum()).obstacle
    assert serial.dependence(rng.normal(size=300_000) + (np.arange(300_000) > 250_000)).obstacle


@pytest.mark.parametrize("n", [25, 60, 300])
def test_independent_values_keep_their_pvalue(rng, n):
    samples = [*rng.normal(size=(500, n)), *(rng.random((200, n)) < 0.03).astype(float)]
    assert sum(serial.dependence(x).obstacle is not None for x in samples) <= 2


def test_one_drifting_variable_can_be_tested(rng):
    walk, other = rng.normal(size=(2, 300)).cumsum(1)
    noise = rng.normal(size=300)
    assert sgn.independence_test(walk + 6 * noise, noise, n_resamples=99, rng=0).pvalue == 0.01
    result = sgn.independence_test(walk, other, noise, pairwise=True, n_resamples=19, rng=0)
    assert result.pairs["corrected"].isna().tolist() == [True, False, False]
    assert result.higher_order_only is None


def test_blocks_keep_their_power(ar1):
    x = ar1(1000, 0.7)
    assert sgn.independence_test(x, x + 2 * ar1(1000, 0.7), n_resamples=99, rng=0).pvalue == 0.01
    assert sgn.fit(np.exp(0.3 * ar1(5000)), "normal", n_resamples=99, rng=0).pvalue == 0.01


def test_sorted_tables_keep_their_pvalue(public_data):
    table = pd.read_csv(public_data / "independence/weather.csv")
    for key in table:
        columns = table.sort_values(key).to_numpy().T
        assert sgn.independence_test(*columns, n_resamples=99, rng=0).pvalue == 0.01
        assert sgn.fit(np.sort(table[key]), "normal", n_resamples=19).pvalue > 0


@pytest.mark.slow
@pytest.mark.parametrize("rho", [0.5, 0.8, 0.9, 0.95, 0.98])
def test_no_persistence_is_rejected_too_often(ar1, rng, rho):
    pairs = [(ar1(300, rho), ar1(300, rho)) for _ in range(400)]
    joint = [sgn.independence_test(*pair, n_resamples=39, rng=rng).pvalue for pair in pairs]
    fitted = [sgn.fit(x, "normal", n_resamples=39, rng=rng).pvalue for x, _ in pairs]
    assert (np.array([joint, fitted]) <= 0.05).mean(1).max() < 0.085  # three standard errors
