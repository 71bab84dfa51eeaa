import re

import numpy as np
import pytest
from scipy import signal, special

import sgnstats as sgn
from sgnstats.stats.tails.logs import judge_log, judge_logged_vectors
from sgnstats.stats.tails.power_law import falling_faster, fit_offset, log_spacings
from sgnstats.stats.tails.verdict import judge

N = 1000
DECAY = np.arange(1, N + 1) ** -0.75


def pareto(g, n=N, index=1.3):
    return g.pareto(index, n) + 1


def light(g, n=N):
    return np.sqrt(g.chisquare(20, n))


def verdict(x):
    return judge_log(np.asarray(x, dtype=float), 0)[0]


def smoothed(x, memory):
    return signal.lfilter([1 - memory], [1, -memory], x)[50:]


# The bounds lie three standard errors of 60 samples from the rates in docs/calibration.md.
@pytest.mark.parametrize(
    ("draw", "word", "low", "high"),
    [
        (lambda g: g.normal(size=N), "not-heavy", 0.95, 1),
        (lambda g: g.exponential(size=N), "not-heavy", 0.9, 1),
        (lambda g: g.normal(100, 0.1, N), "not-heavy", 0.95, 1),
        (lambda g: g.standard_t(3, N), "heavy", 0, 0.05),
        (lambda g: g.standard_t(1.3, N), "heavy", 0.85, 1),
        (pareto, "heavy", 0.9, 1),
        (lambda g: g.lognormal(0, 1, N), "heavy", 0, 0.05),
        (lambda g: g.lognormal(0, 1.5, N), "heavy", 0, 0.07),
        (lambda g: g.lognormal(0, 2, N), "heavy", 0, 0.07),
        (lambda g: g.lognormal(1, 2, N).round(), "heavy", 0, 0.07),
        (lambda g: g.weibull(0.3, N), "heavy", 0, 0.05),
        (lambda g: g.lognormal(0, 2, 2000) + 1, "heavy", 0, 0.1),
        (lambda g: (10 + abs(g.standard_t(1.3, 2000))) * (g.random(2000) > 0.05), "heavy", 0.8, 1),
        (lambda g: g.normal(10, 1, N) * np.where(g.random(N) < 0.08, 100, 1), "heavy", 0, 0.05),
        (lambda g: pareto(g, 2000) + 1e6, "heavy", 0.85, 1),
        (lambda g: g.standard_t(1.3, N) + 1e6, "heavy", 0.85, 1),
        (lambda g: abs(g.standard_t(3, N)) + 100, "heavy", 0, 0.05),
        (
            lambda g: g.normal(10, 0.5, 4000) + (g.random(4000) < 0.03) * 30 * pareto(g, 4000),
            "heavy",
            0.8,
            1,
        ),
        (lambda g: light(g) * DECAY, "not-heavy", 0.95, 1),
        (lambda g: g.normal(size=N) * DECAY, "not-heavy", 0.9, 1),
        (lambda g: light(g) * np.tile(DECAY[:250], 4), "heavy", 0, 0.02),
        (lambda g: pareto(g) * DECAY, "heavy", 0.85, 1),
        (lambda g: g.zipf(2.3, 2000), "heavy", 0.85, 1),
        (lambda g: g.zipf(4.0, 3000), "heavy", 0, 0.02),
        (lambda g: (pareto(g) / 10).round(1), "heavy", 0.85, 1),
    ],
)
def test_rates(rng, draw, word, low, high):
    assert low <= np.mean([verdict(draw(rng)).word == word for _ in range(60)]) <= high


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda g: g.lognormal(0, 1.5, N), "lognormal law"),
        (lambda g: g.weibull(0.3, N), "Weibull law"),
        (lambda g: np.minimum(pareto(g), 8) * (1 + 1e-7 * g.normal(size=N)), "as after clipping"),
        (lambda g: np.minimum(pareto(g) * DECAY, 0.1).round(3), "as after clipping"),
        (lambda g: 1 + 1e-7 * g.normal(size=N), "as after clipping"),
        (lambda g: smoothed(pareto(g), 0.6), "smoothed"),
        (lambda g: smoothed(light(g), 0.99), "smoothed"),
        (lambda g: np.convolve(pareto(g), np.ones(20), "valid"), "smoothed"),
        (lambda g: DECAY, "smooth curve"),
        (lambda g: g.binomial(2, 0.5, N), "discrete"),
        (lambda g: pareto(g, 40), "too few"),
        (lambda g: light(g, 55) * DECAY[:55], "too few"),
        (lambda g: g.normal(10, 1, N) * np.where(np.arange(N) % 300 == 150, 100, 1), "3 outliers"),
        (lambda g: np.repeat(light(g, 200), 5), "filled forward"),
        (lambda g: light(g) * np.exp(np.maximum(np.arange(N) - 940, 0) / 6), "shoots up"),
        (lambda g: light(g) * np.roll(1 + 50 * np.exp(-np.arange(N) / 8), 500), "shoots up"),
        (lambda g: g.normal(10, 1, N) * np.where(g.random(N) < 0.08, 100, 1), "many epochs"),
    ],
)
def test_no_answer_comes_with_its_reason(rng, draw, words):
    verdicts = [verdict(draw(rng)) for _ in range(10)]
    assert sum(v.word == "inconclusive" and words in v.reason for v in verdicts) >= 8


@pytest.mark.parametrize(
    ("draw", "index"),
    [
        (lambda g: g.standard_t(1.3, N), 1.3),
        (lambda g: g.standard_t(3, N), 3),
        (lambda g: pareto(g) + 1000, 1.3),
        (lambda g: pareto(g) * DECAY, 1.3),
        (
            lambda g: (
                special.ndtr(signal.lfilter([0.75**0.5], [1, -0.5], g.normal(size=N))) ** -0.5
            ),
            2,
        ),
    ],
)
def test_the_interval_covers(rng, draw, index):
    intervals = np.array([verdict(draw(rng)).tail.ci for _ in range(60)])
    assert np.mean((intervals[:, 0] <= index) & (index <= intervals[:, 1])) >= 0.85
    assert np.median(intervals[:, 0]) > 0.6 * index


@pytest.mark.parametrize("draw", [pareto, lambda g: pareto(g) + 50, lambda g: pareto(g) * DECAY])
def test_the_index_is_the_textbook_one_of_the_sample_that_is_shown(rng, draw):
    analysis = sgn.analyze(draw(rng), n_resamples=0)
    top = np.sort(analysis.tail_values)[::-1][: analysis.tail.n_tail + 1]
    assert analysis.tail.alpha == pytest.approx(1 / np.log(top[:-1] / top[-1]).mean())
    assert analysis.tail.threshold == pytest.approx(top[-1])
    assert set(re.findall(r"index.*?(?:\): )?(\d\.\d+),? \(?95%", repr(analysis))) == {
        f"{analysis.tail.alpha:.3g}"
    }


@pytest.mark.parametrize("scale", [1e-200, 1e-8, 1e150])
def test_neither_scale_nor_order_matters(rng, scale):
    x = pareto(rng) + 5
    expected = verdict(x).tail
    for other in (x * scale, np.sort(x), np.sort(x)[::-1], -x):
        assert verdict(other).tail.ci == pytest.approx(expected.ci, rel=1e-5)


def test_the_fitted_offset_is_the_true_one(rng):
    descending = np.sort(pareto(rng, 40_000) + 7)[::-1]
    assert fit_offset(descending, 20_000).offset == pytest.approx(7, abs=0.1)


def test_the_test_for_a_cut_off_is_exact_under_a_power_law(rng):
    samples = np.sort(pareto(rng, (2000, 41)))[:, ::-1]
    pvalues = np.array([falling_faster(log_spacings(x, 40, 0), 8) for x in samples])
    assert np.mean(pvalues < 0.1) == pytest.approx(0.1, abs=0.02)


def test_a_bounded_tail_is_said_to_be_cut_off(rng):
    norms = light(rng, 5000) / (1 + np.exp(rng.normal(7, 3, 5000)))
    result = judge(norms, are_norms=True, is_log=False)
    assert result.word != "heavy"
    assert f"cut off near {norms.max():.3g}" in result.reason


def test_one_stretch_of_large_values_is_no_law(rng):
    x = light(rng, 3000)
    x[1500:1600] = 10 * pareto(rng, 100)
    assert judge(x, block_size=1).word == "inconclusive"
    assert judge(rng.permutation(x), block_size=1).tail.alpha < 2


def hidden(g, degrees):
    rotation, _ = np.linalg.qr(g.normal(size=(101, 101)))
    return np.column_stack([g.normal(size=(N, 100)), g.standard_t(degrees, N)]) @ rotation


@pytest.mark.parametrize(
    ("draw", "low", "high"),
    [
        (lambda g: hidden(g, 1.3), 0.8, 1),
        (lambda g: hidden(g, 1.3) + 100, 0.8, 1),
        (lambda g: hidden(g, 3), 0, 0.05),
        (lambda g: g.normal(size=(N, 3)) * g.standard_t(3, (N, 1)), 0, 0.05),
        (lambda g: g.normal(size=(N, 20)) * g.lognormal(0, 1.5, (N, 1)), 0, 0.1),
    ],
)
def test_vectors_are_judged_along_their_leading_directions(rng, draw, low, high):
    words = [judge_logged_vectors(draw(rng), 0, 0)[0].verdict.word for _ in range(20)]
    assert low <= words.count("heavy") / 20 <= high


@pytest.mark.parametrize("width", [2, 100, 10_000])
@pytest.mark.parametrize("log_spread", [0, 2])
def test_gaussian_noise_is_like_itself_in_any_dimension(rng, width, log_spread):
    vectors = rng.normal(size=(600, width)) * rng.lognormal(0, log_spread, width)
    tail, _ = judge_logged_vectors(vectors, 0, 0)
    assert tail.verdict.word == "not-heavy"
    assert tail.gaussian_ratio == pytest.approx(1, abs=0.25)


def test_a_scale_mixture_spreads_as_theory_says(rng):
    # With s² uniform on {1, 3} in d dimensions, Var |g|² = d² + 10 d and Var(g · g′) = 4 d.
    vectors = rng.normal(size=(4000, 50)) * np.sqrt(rng.choice([1, 3], (4000, 1)))
    tail, _ = judge_logged_vectors(vectors, 0, 0)
    assert tail.gaussian_ratio == pytest.approx(np.sqrt(60 / 8), rel=0.05)
