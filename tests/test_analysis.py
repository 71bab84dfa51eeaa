import json
import subprocess
import sys

import numpy as np
import pytest

import sgnstats as sgn
from sgnstats.store.schema import noise_dataset, stack_steps


def test_gaussian_coordinates_of_unequal_scale_are_not_heavy(rng):
    result = sgn.analyze(rng.normal(size=(500, 300)) * rng.lognormal(0, 2, 300), n_resamples=19)
    assert result.verdict == "not-heavy"
    assert np.median(result.stable.alpha) > 1.95
    assert result.gaussian.covariance == "estimated"


def test_overflows_rule_out_not_heavy(rng):
    result = sgn.analyze(np.append(rng.exponential(size=500), [np.inf, np.nan]), n_resamples=19)
    assert (result.verdict, result.n, result.n_nonfinite) == ("inconclusive", 500, 2)


def test_few_or_concentrated_values(rng):
    assert sgn.analyze(rng.pareto(1, 40), n_resamples=19).verdict == "inconclusive"
    result = sgn.analyze(rng.uniform(1, 1.03, 300), n_resamples=19)
    assert (result.verdict, result.tail.ci[1]) == ("not-heavy", np.inf)


def test_runs_are_judged_apart(rng):
    runs = {"a": rng.normal(100, 1, 500), "short": [1, 2], "b": rng.pareto(1, 1000) + 1}
    result = sgn.analyze(runs, n_resamples=0)
    assert result.table["verdict"].to_dict() == {
        "a": "not-heavy",
        "short": "inconclusive",
        "b": "heavy",
    }
    assert result.label == "run b"


def test_steps_and_layers(rng):
    def capture(alpha):
        layers = np.column_stack([rng.pareto(alpha, 1000) + 1, np.zeros(1000)])
        return noise_dataset(
            {"norm": layers[:, 0], "layer_norm": layers}, {"layer": ["<b>", "unused"]}, {}
        )

    result = sgn.analyze(stack_steps({0: capture(6), 50: capture(1)}), n_resamples=19)
    assert result.table["verdict"].to_dict() == {0: "not-heavy", 50: "heavy"}
    assert (result.verdict, result.label) == ("heavy", "step 50")
    assert result.layers["verdict"].tolist() == [
        "not-heavy",
        "inconclusive",
        "heavy",
        "inconclusive",
    ]
    assert "<b>" in repr(result)
    assert "<b>" not in result._repr_html_()
    assert json.loads(result.to_json())["stages"][0]["verdict"] == "not-heavy"


def test_statistics_and_plots_never_import_torch():
    code = (
        "import sys, numpy as np, sgnstats as sgn; x = np.random.default_rng(0).normal(size=200);"
        "sgn.plot.overview(sgn.analyze(x, n_resamples=19)); sgn.load; sgn.independence_test;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_table_with_a_step_column_is_not_taken_for_vectors(rng):
    with pytest.raises(ValueError, match="Column 1 counts steps"):
        sgn.analyze(np.column_stack([np.arange(500), rng.pareto(1, 500)]))
