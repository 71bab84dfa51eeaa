"""A folder belongs to one run, and a resume continues that run."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import sgnstats as sgn
from tests.capture.training import CE, table

RELEASED = Path(__file__).parents[1] / "store/recorder-1"  # steps 0 and 4; step 2 diverged


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))


def make(folder, **changes):
    arguments = {"model": network(), "data": table(), "every": 1, "batch_size": 8, "n_draws": 30}
    return sgn.NoiseRecorder(loss_fn=CE, folder=folder, **{**arguments, **changes})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def steps(folder):
    return sgn.load(folder)["step"].values.tolist()


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("winner", [0, 1])
def test_of_two_recorders_the_first_to_begin_has_the_folder(tmp_path, winner, resume):
    recorders = [make(tmp_path, resume=resume, every=2) for _ in range(2)]
    recorders[winner].step()
    before = contents(tmp_path)
    for step in (1, 0):  # at once, although no measurement is due, and again
        with pytest.raises(FileExistsError, match="Another recorder"):
            recorders[1 - winner].step(step)
    assert contents(tmp_path) == before
    recorders[winner].step(2)
    assert steps(tmp_path) == [0, 2]


def test_a_live_process_keeps_its_folder_and_a_killed_one_does_not(tmp_path):
    code = (
        "import sys; from tests.capture.test_recorder_folder import make; "
        "recorder = make(sys.argv[1]); recorder.step(); print(flush=True); input()"
    )
    early = make(tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], cwd=root, **pipes) as process:
        process.stdout.readline()
        with pytest.raises(FileExistsError, match="Another recorder"):
            early.step()
        with pytest.raises(FileExistsError, match="another process"):
            make(tmp_path, resume=True)
        process.kill()
    make(tmp_path, resume=True).step(1)
    assert steps(tmp_path) == [0, 1]


def test_a_cell_that_measured_nothing_can_be_run_again(tmp_path):
    earlier = [make(tmp_path), make(tmp_path, every=5)]
    earlier[1].step(1)
    earlier.append(make(tmp_path, forward=lambda model, batch: 1 / 0))
    with pytest.warns(RuntimeWarning, match="division"):
        earlier[2].step(3)
    make(tmp_path, n_draws=21).step()
    noise = sgn.load(tmp_path)
    assert noise["norm"].shape == (1, 21)
    assert "failed_steps" not in noise.attrs


@pytest.mark.parametrize("wipe", [False, True])
def test_a_recorder_that_lost_its_folder_trains_on_and_writes_nothing(tmp_path, wipe):
    old = make(tmp_path / "run")
    old.step()
    if wipe:
        shutil.rmtree(tmp_path / "run")
    make(tmp_path / "run", resume=not wipe).step(1)
    before = contents(tmp_path / "run")
    with pytest.warns(RuntimeWarning, match="Another recorder"):
        old.step()
    assert old.to_dataset().sizes["step"] == 2
    assert contents(tmp_path / "run") == before


def test_a_change_of_directory_does_not_move_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recorder = make("run")
    monkeypatch.chdir("run")
    recorder.step()
    assert steps(tmp_path / "run") == [0]


# The change, what the refusal names, and what it names if only a measurement can show it.
CHANGES = [
    ({"n_draws": 40}, "n_draws was 30 and is 40", None),
    ({"batch_size": 4}, "batch_size was 8 and is 4", None),
    ({"batch_size": [8]}, "batch_size", None),
    ({"rng": 8}, "seed was 7 and is 8", None),
    ({"n_projections": 2}, "n_projections", None),
    ({"separate": True}, "separate", None),
    ({"accumulate": 2}, "accumulate", None),
    ({"data": tuple(part[:40] for part in table())}, "n_examples was 48 and is 40", None),
    ({"replace": True}, "replace", "sampling"),
    ({"coordinates": 3}, "coordinates", "coordinates"),
    ({"group_by": "parameter"}, "group_by", "layers"),
    ({"parameters": "2"}, "parameters", "layers"),
    ({"model": network(9)}, r"0.weight was \[8, 4\] and is \[9, 4\]", "n_parameters"),
]


@pytest.mark.parametrize(("change", "named", "_"), CHANGES)
def test_a_resume_with_other_settings_is_refused_at_once(tmp_path, change, named, _):
    make(tmp_path, rng=7).step()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=named):
        make(tmp_path, resume=True, **change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("change", "named", "named_later"), CHANGES)
def test_so_is_that_of_a_released_folder_by_the_first_step(tmp_path, change, named, named_later):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    if named_later is None:
        with pytest.raises(ValueError, match=named):
            make(folder, resume=True, **change)
    else:
        recorder = make(folder, resume=True, **change)
        with pytest.raises(ValueError, match=named_later):
            recorder.step(4)
    assert contents(folder) == contents(RELEASED)


def test_a_released_folder_opens_whole_and_resumes(tmp_path):
    stored = sgn.load(RELEASED)
    np.testing.assert_allclose(stored["norm"].median("draw"), [0.47639551, 0.55571201], rtol=1e-7)
    assert (steps(RELEASED), stored.attrs["failed_steps"]) == ([0, 4], "2")
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    make(folder, resume=True).step(6)
    make(folder, resume=True).step(4)  # whose file alone told of step 2
    noise = sgn.load(folder)
    assert (steps(folder), noise.attrs["failed_steps"], noise.attrs["seed"]) == ([0, 4, 6], "2", 7)
    np.testing.assert_array_equal(noise["norm"][0], stored["norm"][0])
    assert not np.array_equal(noise["norm"][1], stored["norm"][1])


def test_a_resume_may_change_how_the_numbers_are_computed(tmp_path):
    make(tmp_path, method="gram").step()
    options = {"method": "loop", "memory_budget": 1e8, "examples": 0, "accumulate": 1}
    make(tmp_path, resume=True, every=2, **options).step(2)
    assert sgn.load(tmp_path)["step_method"].values.tolist() == ["gram", "loop"]
    later = sgn.load(tmp_path).sel(step=2)
    assert "share" not in sgn.attribute(later).examples


def test_a_resume_goes_past_damaged_files_and_mends_them(tmp_path):
    first = make(tmp_path)
    for _ in range(2):
        first.step()
    for name in ("step-000000001.nc", "sgnstats-recorder.json"):
        (tmp_path / name).write_bytes(bytes(50))
    with pytest.raises(FileExistsError):
        make(tmp_path)
    with pytest.warns(RuntimeWarning, match="Step 1 is left out"):
        resumed = make(tmp_path, resume=True)
    assert resumed.to_dataset().attrs["damaged_steps"] == "1"
    resumed.step(1)
    assert sgn.load(tmp_path).identical(resumed.to_dataset())
    assert resumed.to_dataset().attrs["seed"] == first.to_dataset().attrs["seed"]


def test_a_layer_may_thaw_during_a_run_and_across_a_resume(tmp_path):
    model = network()
    model[0].requires_grad_(False)
    make(tmp_path, model=model).step()
    recorder = make(tmp_path, model=model, resume=True)
    model.requires_grad_(True)
    recorder.step(1)
    noise = sgn.load(tmp_path)
    assert noise["layer_norm"].isnull().all("draw").values.tolist() == [[True, False], [False] * 2]
    np.testing.assert_allclose((noise["layer_norm"] ** 2).sum("layer"), noise["norm"] ** 2)


def test_making_a_recorder_draws_no_random_number():
    class Augmented(list):
        def __getitem__(self, i):
            x, y = super().__getitem__(i)
            return x + torch.randn(4), y

    pytest.importorskip("torch_geometric")  # with which an example is looked at
    data = Augmented(zip(*table(), strict=True))
    model = network()
    state = torch.get_rng_state()
    sgn.NoiseRecorder(model, CE, data, batch_size=8)
    assert torch.equal(torch.get_rng_state(), state)
