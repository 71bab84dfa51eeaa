"""A failed, dead or damaged step is named, and the others are analysed as they are without it."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from typer.testing import CliRunner

import sgnstats as sgn
from sgnstats.cli import app
from sgnstats.experiment.folder import write_report
from sgnstats.experiment.run import Run
from sgnstats.experiment.summary import summary
from sgnstats.experiment.task import summary_rows
from sgnstats.store.schema import noise_dataset, stack_steps
from sgnstats.store.steps import failure_path, step_path

LIVE = np.random.default_rng(0).pareto(1, 300) + 1
DEAD = {"zero": np.zeros(300), "constant": np.full(300, 2.0), "infinite": np.full(300, np.inf)}


def capture(norm, layers=("a",)):
    by_layer = np.repeat(norm[:, None], len(layers), axis=1)
    attrs = {"method": "loop", "reference": "full"}
    return noise_dataset({"norm": norm, "layer_norm": by_layer}, {"layer": list(layers)}, attrs)


@pytest.mark.parametrize("kind", DEAD)
@pytest.mark.parametrize(("dead", "live"), [(0, 5), (5, 0)])
def test_a_dead_step(kind, dead, live):
    captures = dict(sorted({live: capture(LIVE), dead: capture(DEAD[kind])}.items()))
    result = sgn.analyze(stack_steps(captures), n_resamples=9)
    alone = sgn.analyze(LIVE, n_resamples=9)
    assert (result.label, result.verdict) == (f"step {live}", "heavy")
    assert result.tail.alpha == result.table.at[live, "alpha"] == alone.tail.alpha
    assert result.table.at[dead, "verdict"] == result.stages[dead].verdict == "inconclusive"
    assert f"Note: The norms at step {dead} cannot be analysed" in repr(result)
    assert len(json.loads(result.to_json())["stages"]) == 2


def test_only_dead_steps_are_an_error():
    with pytest.raises(ValueError, match=r"step 3 cannot be analysed.*constant"):
        sgn.analyze(stack_steps({3: capture(DEAD["zero"])}))


def test_a_dead_step_in_the_figures_and_in_the_tables_of_runs_and_sweeps():
    noise = stack_steps({0: capture(LIVE), 1: capture(DEAD["zero"])})
    analysis = sgn.analyze(noise, n_resamples=9)
    grid = sgn.plot.qq_grid(analysis, ["normal"])
    assert [ax.get_ylabel() for ax in grid.axes] == ["Step 0"]
    assert sgn.plot.overview(analysis).axes[1].lines[1].get_ydata().max() == LIVE.max()
    rows = pd.DataFrame(summary_rows(noise, 0))
    assert rows["verdict"].tolist() == ["heavy", "inconclusive"]
    assert rows["p_normal"].isna().tolist() == [False, True]
    console = Console(record=True)
    console.print(summary(Run("", noise, analysis, [], False)))
    assert "inconclusive" in console.export_text()


def test_a_layer_is_analysed_only_at_the_steps_that_have_it():
    noise = stack_steps({0: capture(LIVE, ["b"]), 1: capture(LIVE, ["a", "b"])})
    result = sgn.analyze(noise, n_resamples=0)
    assert result.layers["verdict"].to_dict() == dict.fromkeys(
        [(0, "b"), (1, "a"), (1, "b")], "heavy"
    )


@pytest.fixture
def folder(tmp_path):
    """Step 0 is good, 1 is damaged, 2 is dead and 3 failed."""
    for step, norm in enumerate([LIVE, LIVE, DEAD["zero"]]):
        sgn.save(capture(norm), step_path(tmp_path, step))
    step_path(tmp_path, 1).write_bytes(step_path(tmp_path, 1).read_bytes()[:2000])
    failure_path(tmp_path, 3).write_text("Out of memory.")
    return tmp_path


NOTES = ["damaged: step 1", "norms at step 2 cannot", "failed at step 3. Out of memory."]


def test_loading_names_each_kind(folder):
    with pytest.warns(RuntimeWarning, match="Step 1 is left out"):
        noise = sgn.load(folder)
    assert noise["step"].values.tolist() == [0, 2]
    assert [noise.attrs[f"{kind}_steps"] for kind in ("damaged", "dead", "failed")] == list("123")
    np.testing.assert_array_equal(noise["norm"][0], LIVE)


def test_a_step_of_a_later_release_is_not_taken_for_damage(folder):
    newer = capture(LIVE).assign_attrs(sgnstats_format=99)
    newer.to_netcdf(step_path(folder, 4), engine="h5netcdf")
    with pytest.raises(ValueError, match="Upgrade"):
        sgn.load(folder)


def test_the_commands_name_each_kind(folder):
    with warnings.catch_warnings(action="ignore"):
        printed = CliRunner().invoke(app, ["analyze", str(folder)]).stdout
        assert CliRunner().invoke(app, ["report", str(folder)]).exit_code == 0
        page = (folder / "report.html").read_text()
        failure_path(folder, 4).write_text("Diverged.")
        assert "failed at step 4" in write_report(folder).read_text()
    assert "Verdict at step 0: heavy" in printed
    assert "The tail is heavy" in page
    for note in NOTES:
        assert note in printed
        assert note in page


def test_a_stored_record_of_format_1_is_reported(tmp_path):
    record = json.loads(
        shutil.copy(Path(__file__).parent / "record-1.json", tmp_path / "old.json").read_text()
    )
    page = write_report(tmp_path).read_text()
    fits = pd.read_csv(tmp_path / "tables/old-fits.csv")
    assert fits["p"].tolist() == [f["pvalue"] for stage in record["stages"] for f in stage["fits"]]
    assert record["reason"] in page
    assert "30 batches of size 8" in page
    assert "stored by sgnstats 0.1.0, which took them from the draws" in page
