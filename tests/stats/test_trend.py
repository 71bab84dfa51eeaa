import numpy as np
import pytest
from scipy import signal

import sgnstats as sgn
from sgnstats.stats.trend import find_trend, neighbour_correlation

STEPS = np.arange(1, 2001)


def light(g, n=2000):
    return np.sqrt(g.chisquare(20, n))


@pytest.mark.parametrize(
    "draw", [light, lambda g: g.standard_cauchy(300), lambda g: g.pareto(1, 100)]
)
def test_steady_values_have_no_trend(rng, draw):
    assert sum(find_trend(draw(rng)) is not None for _ in range(200)) <= 3


@pytest.mark.parametrize(
    "level",
    [
        STEPS**-0.75,
        np.exp(-STEPS / 200),
        np.where(STEPS < 900, 1, 0.1),
        1 + 50 * np.exp(-STEPS / 8),
        np.minimum(STEPS / 100, 100 / STEPS),
        np.tile(STEPS[:500] ** -0.75, 4),
    ],
)
def test_the_ratios_are_the_noise_that_was_put_on_the_level(rng, level):
    noise = light(rng)
    trend = find_trend(noise * level)
    errors = abs(np.log(trend.ratios / (noise / np.median(noise))[trend.kept]))
    assert np.median(errors) < 0.05
    assert errors.max() < 0.6
    assert trend.n_left_out <= 50


def test_a_warm_up_and_restarts_are_named(rng):
    warm = find_trend(light(rng) * (1 + 50 * np.exp(-STEPS / 8)))
    assert 15 < warm.warm_up < 45
    assert "warm-up" in warm.describe()
    stacked = find_trend(light(rng) * np.tile(STEPS[:500] ** -0.75, 4))
    assert stacked.restarts == pytest.approx((500, 1000, 1500), abs=2)


def test_one_huge_first_value_is_a_warm_up(rng):
    x = light(rng)
    x[0] = 500
    assert sgn.analyze(x, n_resamples=0).verdict == "not-heavy"
    assert sgn.analyze(np.roll(x, 700), n_resamples=0).verdict == "inconclusive"


@pytest.mark.parametrize("rho", [0, 0.5, 0.9])
def test_the_correlation_of_neighbours_ignores_a_trend(rng, rho):
    x = signal.lfilter([1], [1, -rho], rng.normal(size=20_000)) + np.linspace(-50, 50, 20_000)
    assert neighbour_correlation(x) == pytest.approx(rho, abs=0.06)


def test_a_converging_run_is_judged_about_its_trend_and_says_so(rng):
    x = rng.uniform(-2, 2, (500, 10))
    y = np.sign(x[:, 0])
    x[:, 0] += y / 2
    weights = np.zeros(10)
    log = []
    for batch in rng.integers(500, size=(3000, 64)):
        gradient = -x[batch].T @ (y[batch] / (1 + np.exp(y[batch] * (x[batch] @ weights)))) / 64
        weights -= gradient / 2
        log.append(np.linalg.norm(gradient))
    analysis = sgn.analyze(log, n_resamples=0)
    assert analysis.verdict == "not-heavy"
    assert "about the trend" in analysis.reason
    assert "The log has a trend" in repr(analysis)
    assert analysis.to_dict()["trend"]["last_level"] == pytest.approx(
        np.median(log[-100:]), rel=0.4
    )
    assert sgn.analyze([*log, np.inf], n_resamples=0).verdict == "inconclusive"
    labels = sgn.plot.overview(analysis).axes[0].get_legend_handles_labels()[1]
    assert labels == ["Logged", "Left out", "Level"]


def test_overflows_keep_their_places(rng):
    x = light(rng) * np.tile(STEPS[:1000] ** -0.75, 2)
    x[100:400] = np.nan
    analysis = sgn.analyze(x, n_resamples=0)
    assert analysis.trend.restarts == pytest.approx((1000,), abs=2)
    assert analysis.n_nonfinite == 300
    assert len(sgn.plot.trend(analysis).lines) == 3


def test_a_short_stretch_of_values_among_zeros_still_gets_an_interval(rng):
    x = np.append(np.zeros(3000), rng.pareto(1, 150) + 1)
    low, high = sgn.tail_index(x, threshold="common", rng=0).ci
    assert 0 < low < 1 < high
