"""``sgnstats chaos``, from files whose truth is known to the sentences that a user reads."""

import argparse
import json
import os

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import sgnstats as sgn
from benchmarks.planted import planted


def net(rng, width, share):
    return {
        "hidden.weight": torch.tensor(planted("rank one", share, (width, width), rng)).bfloat16(),
        "hidden.bias": torch.zeros(width),
        "<b>$x_1$.weight": torch.tensor(rng.normal(size=(10, width))).float(),
    }


@pytest.mark.filterwarnings("ignore:Validating sparse tensor")
def test_every_format_gives_the_functions_numbers(cli, tmp_path, rng):
    state = net(rng, 96, 0.2)
    extras = {"accuracy": np.float64(0.9), "args": argparse.Namespace(rate=0.1)}
    torch.save({"model_state_dict": state, "optimizer": {"state": {}}, **extras}, "last.PT")
    save_file(state, "model.safetensors")
    np.savez("arrays.npz", **{name: w.float().numpy() for name, w in state.items()})
    (tmp_path / "shards").mkdir()
    for i, (name, w) in enumerate(state.items()):
        save_file({name: w}, f"shards/model-{i}.safetensors")
    np.save("matrix.npy", state["hidden.weight"].float().numpy())
    torch.save(state["hidden.weight"].to_sparse(), "tensor.pt")
    expected = sgn.chaos_test(state, rng=0)
    for file in ("last.PT", "model.safetensors", "arrays.npz", "shards", "matrix.npy", "tensor.pt"):
        record = json.loads(cli("chaos", file, "--json").stdout)
        assert (record["pvalue"], record["effect"]) == (0.001, expected.effect)
        assert record["ci"] == list(expected.ci)
    text = cli("chaos", "last.PT").stdout
    assert "rejected in 1 of 2 matrices" in text
    assert "part comes from low-rank structure" in text
    assert "No dependence" in cli("chaos", "last.PT", "--matrix", "<b>*").stdout


def test_starts_pair_up_however_they_are_listed(cli, rng):
    starts = rng.normal(size=(2, 80, 80))
    ends = starts + 0.1 * planted("rank one", 0.5, starts.shape, rng)
    for i in range(2):
        np.save(f"start{i}.npy", starts[i])
        np.save(f"end{i}.npy", ends[i])
    np.savez("starts.npz", W=starts)
    expected = sgn.chaos_test(ends, initial=starts, increments=True).effect
    for words in (
        "end0.npy end1.npy --initial start0.npy start1.npy",
        "end0.npy end1.npy --initial=start0.npy start1.npy",
        "--initial start0.npy --initial start1.npy end0.npy end1.npy",
        "--seed 1 --initial starts.npz end0.npy end1.npy",
    ):
        result = cli("chaos", *words.split(), "--increments", "--json")
        assert json.loads(result.stdout)["effect"] == expected


def test_an_independent_start_passes_and_hides_its_increments(cli, rng):
    start = rng.normal(size=(100, 100))
    np.save("start.npy", start)
    np.save("end.npy", start + 0.05 * planted("rank one", 0.5, (100, 100), rng))
    text = cli("chaos", "end.npy", "--initial", "start.npy").stdout
    assert "No dependence is found in the weights" in text
    assert "the start dilutes" in text
    text = cli("chaos", "end.npy", "--initial", "start.npy", "--increments").stdout
    assert "Independence is rejected for the increments (p = 0.001)" in text


def test_several_widths_give_a_rate_and_a_report(cli, tmp_path, rng):
    files = []
    for width in (256, 64, 128):
        for seed in range(3):
            files.append(f"{width}-{seed}.pt")
            torch.save(net(rng, width, 12 / width), files[-1])
    result = cli("chaos", *files, "--json", "--out", "out")
    record = json.loads(result.stdout)
    assert [at["width"] for at in record["families"][0]["widths"]] == [64, 128, 256]
    hidden = record["rate"]["layers"][0]
    assert hidden["low"] < -1 < hidden["high"] < -0.5
    page = (tmp_path / "out/report.html").read_text()
    assert "The dependence falls with width in hidden.weight" in page
    assert page.count("<img") == 2
    assert "<b>" not in page
    (table,) = (tmp_path / "out/tables").glob("*-tests.csv")
    assert pd.read_csv(table)["effect"].iloc[-2] == pytest.approx(record["effect"])
    assert cli("report", "out").exit_code == 0
    assert (tmp_path / "out/report.html").read_text() == page


def test_a_sweep_over_width_ends_in_a_rate(cli, tmp_path):
    grid = (
        'model = "mlp"\nwidth = [24, 96]\nseed = [0, 1]\ndepth = 3\nn_draws = 20\nn_steps = 600\n'
    )
    (tmp_path / "grid.toml").write_text(
        grid + "measure_at = [600]\nlearning_rate = 0.2\nkeep_weights = true\nn_train = 300\n"
    )
    assert cli("sweep", "grid.toml", "--jobs", 1).exit_code == 0
    (family,) = json.loads(cli("chaos", "sgnstats-sweep", "--json").stdout)["families"]
    assert family["title"] == "mlp on digits, step 600"
    assert [(at["width"], at["n_replicas"]) for at in family["widths"]] == [(24, 2), (96, 2)]
    assert family["rate"]["layers"][1]["verdict"] == "falls"
    assert "no rate to fit" in cli("chaos", "sgnstats-sweep", "--step", 0).stdout
    assert "kept the steps 0, 600" in cli("chaos", "sgnstats-sweep", "--step", 5).stderr


def test_runs_of_other_settings_are_not_pooled(cli):
    run = (
        "run",
        "--model",
        "graphon",
        "--width",
        16,
        "--n-steps",
        2,
        "--measure-at",
        2,
        "--n-draws",
        20,
    )
    for rate in (0.1, 0.2):
        assert cli(*run, "--learning-rate", rate, "--keep-weights").exit_code == 0
    families = json.loads(cli("chaos", "sgnstats-results", "--json").stdout)["families"]
    assert [family["title"] for family in families] == [
        f"graphon on mantel, learning rate {rate}, step 2" for rate in (0.1, 0.2)
    ]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_bad_files(cli, tmp_path, rng):
    torch.save({"weights": MakesAFolder()}, "code.pt")
    torch.save({"bias": torch.zeros(3)}, "flat.pt")
    torch.save(net(rng, 32, 0), "net.pt")
    torch.save({"w": torch.full((9, 9), torch.nan)}, "diverged.pt")
    np.save("matrix.npy", rng.random((32, 32)))
    np.save("vector.npy", rng.random(32))
    (tmp_path / "cut.pt").write_bytes((tmp_path / "net.pt").read_bytes()[:500])
    (tmp_path / "text.safetensors").write_text("version 1")
    (tmp_path / "empty").mkdir()
    for arguments, cause in [
        (["code.pt"], "never unpickled"),
        (["flat.pt"], "no floating-point matrix"),
        (["diverged.pt"], "w holds 81 NaN"),
        (["vector.npy"], "shape (32,)"),
        (["cut.pt"], "damaged"),
        (["text.safetensors"], "damaged"),
        (["missing.pt"], "No such file"),
        (["net.pt", "--matrix", "head"], "It has hidden.weight"),
        (["empty"], "--keep-weights"),
        (["net.pt", "./net.pt"], "twice"),
        (["net.pt", "matrix.npy"], "different matrices"),
        (["net.pt", "--initial", "matrix.npy"], "--initial files"),
        (["net.pt", "--increments"], "as --initial"),
    ]:
        result = cli("chaos", *arguments)
        assert result.exit_code == 1
        assert cause in result.stderr
    assert not (tmp_path / "made").exists()
