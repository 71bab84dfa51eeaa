import numpy as np
import pytest
from matplotlib.figure import Figure

import sgnstats as sgn
from benchmarks.planted import planted


def test_the_rate_plot_shows_the_table_and_the_fit(rng):
    weights = {n: planted("rank one", 0.3 * (32 / n) ** 2, (2, n, n), rng) for n in (32, 64, 512)}
    rate = sgn.chaos_rate(weights, rng=0)
    points, bounds, fit = sgn.plot.chaos_rate(rate, ax=Figure().subplots()).lines
    assert points.get_xydata().tolist() == [[n, rate.table.at[n, "effect"]] for n in (32, 64)]
    assert bounds.get_xydata().tolist() == [[512, rate.table.at[512, "high"]]]
    assert np.polyfit(*np.log(fit.get_data()), 1)[0] == pytest.approx(rate.exponent)


def test_of_many_matrices_the_largest_effects_are_shown(rng):
    layers = {f"layer {i}": planted("two blocks", 0.6 * (i >= 5), (30, 30), rng) for i in range(45)}
    test = sgn.chaos_test(layers, n_resamples=1, rng=0)
    ax = sgn.plot.chaos_effects(test, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == list(layers)[5:]
    assert ax.lines[0].get_xdata().tolist() == test.table["effect"].iloc[5:].tolist()
