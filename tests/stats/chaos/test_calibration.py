"""Level, power and coverage of chaos_test and chaos_rate, on matrices whose truth is known."""

import numpy as np
import pytest
from scipy import stats

import sgnstats as sgn
from benchmarks.chaos import INDEPENDENT
from benchmarks.planted import mirror, planted, share_for, true_effect


def rejected(draw, times, rng, **options):
    options = {"n_resamples": 19, "rng": rng, **options}
    return np.mean([sgn.chaos_test(draw(), **options).pvalue <= 0.05 for _ in range(times)])


def n_false_rejections(name, side, times, rng):
    cases = (INDEPENDENT[name](rng, side) for _ in range(times))
    return sum(sgn.chaos_test(w, n_resamples=19, rng=rng, **o).pvalue <= 0.05 for w, o in cases)


@pytest.mark.parametrize("side", [24, 104])  # shuffled, and by the limit law
@pytest.mark.parametrize("name", ["Cauchy", "90% zeros", "symmetric"])
def test_level(rng, name, side):
    assert 30 <= n_false_rejections(name, side, 1000, rng) <= 70


@pytest.mark.parametrize("name", [name for name in INDEPENDENT if "given" in name])
def test_level_given_labels(rng, name):
    assert stats.binomtest(n_false_rejections(name, 48, 200, rng), 200, 0.05).pvalue > 0.001
    w, _ = INDEPENDENT[name](rng, 100)
    assert sgn.chaos_test(w, rng=0).pvalue == 0.001


@pytest.mark.slow
@pytest.mark.parametrize("side", [32, 128])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_level_at_length(rng, name, side):
    assert 60 <= n_false_rejections(name, side, 2000, rng) <= 140


def test_a_handful_of_nonzero_entries_is_not_taken_for_dependence(rng):
    def draw():
        w = np.zeros(320 * 320)
        w[rng.choice(w.size, 8, replace=False)] = 1  # two share a row or a column 1 time in 6
        return w.reshape(320, 320)

    assert rejected(draw, 150, rng) <= 0.07
    block = draw()
    block[:6, :6] = 1
    assert sgn.chaos_test(block, rng=0).pvalue == 0.001


@pytest.mark.parametrize("side", [20, 60])
def test_copies_of_one_matrix_are_not_evidence(rng, side):
    def draw():
        return rng.normal(size=(side, side)) + 0.1 * rng.normal(size=(4, side, side))

    assert rejected(draw, 150, rng) <= 0.1
    dependent = planted("rank one", 0.3, (side, side), rng)
    result = sgn.chaos_test(draw() + 3 * dependent, rng=0)
    assert result.pvalue <= 0.01
    assert "agree entry by entry" in result.notes[0]


@pytest.mark.parametrize(
    ("kind", "side", "share"),
    [
        ("rows and columns", 64, 0.025),
        ("rows and columns", 256, 0.003),
        ("rank one", 64, 0.1),
        ("rank one", 256, 0.015),
        ("scale", 64, 0.05),
    ],
)
def test_power(rng, kind, side, share):
    assert rejected(lambda: planted(kind, share, (side, side), rng), 100, rng) >= 0.8


def test_a_matrix_of_rank_ten_is_always_rejected(rng):
    for _ in range(5):
        w = rng.normal(size=(512, 10)) @ rng.normal(size=(10, 512))
        assert sgn.chaos_test(w, rng=0).pvalue == 0.001


def test_dependence_beyond_the_labels_is_seen(rng):
    for name in ("given two labels, clipped", "given real labels, clipped"):
        w, options = INDEPENDENT[name](rng, 200)
        hidden = rng.normal(size=200)
        assert sgn.chaos_test(w + 0.1 * np.outer(hidden, hidden), rng=0, **options).pvalue == 0.001


def test_small_replicas_add_up(rng):
    assert sgn.chaos_test(planted("rank one", 0.5, (3000, 2, 2), rng), rng=0).pvalue == 0.001


def test_the_papers_protocol_keeps_its_level_and_sees_strong_effects(rng):
    assert 0.02 <= rejected(lambda: rng.normal(size=(32, 40)), 400, rng, n_splits=3) <= 0.08
    strong = planted("rows and columns", 0.67, (256, 256), rng)
    result = sgn.chaos_test(strong, method="dhsic", n_resamples=99, rng=0)
    assert (result.pvalue, result.n_samples, len(result.pvalues)) == (0.01, 128, 8)
    assert result.effect == sgn.chaos_test(strong).effect
    options = {"labels": (labels := np.arange(200) % 2)}
    w = mirror(rng.normal(size=(200, 200)) + 3 * (labels + labels[:, None]))
    assert rejected(lambda: w, 5, rng, n_splits=8) >= 0.8
    assert rejected(lambda: w, 15, rng, n_splits=8, **options) <= 0.27


def test_the_reference_effect_matches_the_weak_signals_limit():
    # The rank of a normal value has the squared correlation 3 / π with it.
    assert true_effect("rank one", 1e-3) == pytest.approx(3e-3 / np.pi, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "share", "shape", "symmetric"),
    [
        ("rank one", 0.1, (64, 64), False),
        ("rank one", 0.02, (150, 250), False),
        ("rows and columns", 0.1, (80, 80), True),
        ("rows and columns", 0.5, (16, 200), False),
        ("scale", 0.1, (4, 32, 32), False),
    ],
)
def test_the_interval_covers_the_true_effect(rng, kind, share, shape, symmetric):
    truth = true_effect(kind, share)
    results = [
        sgn.chaos_test(planted(kind, share, shape, rng, symmetric), n_resamples=1, rng=0)
        for _ in range(300)
    ]
    low, high = np.transpose([result.ci for result in results])
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    assert np.median(high) < 2.5 * truth
    assert np.median(low) > 0.2 * truth


@pytest.mark.parametrize("kind", ["rank one", "rows and columns"])
def test_the_squared_effect_has_no_width_bias(rng, kind):
    truth = true_effect(kind, 0.1) ** 2
    for side, times in ((32, 1500), (256, 60)):
        draws = (planted(kind, 0.1, (side, side), rng) for _ in range(times))
        mean = np.mean([sgn.chaos_test(w, n_resamples=1).squared_effect.value for w in draws])
        assert mean == pytest.approx(truth, rel=0.12)


@pytest.mark.parametrize(
    ("kind", "turned", "part"),
    [
        ("rows", False, "rows"),
        ("rows", True, "columns"),
        ("rank one", False, "low_rank"),
        ("scale", False, "scale"),
    ],
)
def test_the_parts_name_what_was_planted(rng, kind, turned, part):
    w = planted(kind, 0.1, (300, 400), rng)
    result = sgn.chaos_test(w.T if turned else w, rng=0)
    assert result.parts[part] > 0.95 * result.effect
    assert np.linalg.norm(list(result.parts.values())) == pytest.approx(result.effect, rel=0.02)


@pytest.mark.parametrize("exponent", [0, -0.5, -1])
def test_a_planted_exponent_is_recovered(rng, exponent):
    shares = {n: share_for("rank one", 0.25 * (n / 32) ** exponent) for n in (32, 64, 128, 256)}
    rates = [
        sgn.chaos_rate({n: planted("rank one", s, (8, n, n), rng) for n, s in shares.items()})
        for _ in range(10)
    ]
    assert np.mean([rate.exponent for rate in rates]) == pytest.approx(exponent, abs=0.05)
    assert sum(rate.ci[0] <= exponent <= rate.ci[1] for rate in rates) >= 8
    assert max(rate.ci[1] - rate.ci[0] for rate in rates) < 0.8
    n_falling = sum(rate.verdict == "falls" for rate in rates)
    assert n_falling == 10 if exponent else n_falling <= 1


def test_the_noise_floor_is_not_taken_for_a_rate(rng):
    rate = sgn.chaos_rate({n: rng.normal(size=(3, n, n)) for n in (32, 64, 128, 256)}, rng=0)
    assert np.isnan(rate.exponent)
    assert rate.verdict == "absent"


def test_dependence_that_vanishes_at_once_has_an_open_interval(rng):
    weights = {32: planted("rank one", 0.5, (3, 32, 32), rng), 128: rng.normal(size=(3, 128, 128))}
    rate = sgn.chaos_rate(weights, rng=0)
    assert rate.ci[0] == -np.inf
    assert rate.ci[1] < -1.5


def test_a_curve_that_is_no_power_says_so(rng):
    shares = {64: 0.3, 128: 0.05, 256: 0.05, 512: 0.3}
    rate = sgn.chaos_rate({n: planted("rank one", s, (n, n), rng) for n, s in shares.items()})
    assert "one power" in rate.notes[0]
    assert rate.verdict == "unresolved"
