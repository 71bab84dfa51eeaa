"""Real worker processes, on a machine that pretends to have GPUs."""

import os
import pickle

import pytest
import torch

from sgnstats.experiment import gpus, pools
from sgnstats.experiment.task import DIED
from tests.experiment import stand_in


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("the driver started CUDA"))
    monkeypatch.setattr(pools, "cpu_count", lambda: 2)
    monkeypatch.setattr(pools, "work", stand_in.work)


def pid(outcome):
    return outcome.rows[0]["pid"]


@pytest.mark.parametrize(
    ("devices", "jobs", "expected"),
    [
        (["auto", "cuda"] * 3, None, {"cuda:0": 1, "cuda:1": 1}),
        (["auto"] * 6, 4, {"cuda:0": 2, "cuda:1": 2}),
        pytest.param(["auto", "cuda:0"], 2, {"cuda:0": 1, "cuda:1": 1}, marks=pytest.mark.slow),
        (["cuda:1"] * 2 + ["cpu"] * 3, None, {"cuda:1": 1, "cpu": 2}),
        pytest.param(["mps"] * 2, None, {"mps": 1}, marks=pytest.mark.slow),
        (["auto"] * 2, 1, {"cuda:0": 1}),
    ],
)
def test_runs_are_spread_and_a_worker_keeps_to_its_device(tmp_path, devices, jobs, expected):
    n_workers = sum(expected.values())
    tasks = stand_in.tasks(tmp_path, devices, together=n_workers)
    outcomes = list(pools.locally(tasks, {}, jobs))
    assert stand_in.most_at_once(outcomes) == expected
    assert len({(pid(outcome), outcome.device) for outcome in outcomes}) == n_workers
    assert os.getpid() not in map(pid, outcomes)
    used = {outcome.name: outcome.device for outcome in outcomes}
    for task in tasks:
        assert used[task.name] in gpus.candidates(task.settings.device)


def test_a_dead_worker_is_replaced_on_its_own_gpu_and_only_a_killer_fails(tmp_path):
    tasks = stand_in.tasks(tmp_path, ["auto"] * 7, together=2, names=["dies-once", "dies"])
    outcomes = list(pools.locally(tasks, {}, None))
    assert sorted(outcome.name for outcome in outcomes) == sorted(task.name for task in tasks)
    assert {o.name: o.error for o in outcomes if o.error} == {"dies": DIED}
    finished = [outcome for outcome in outcomes if not outcome.error]
    assert stand_in.most_at_once(finished) == {"cuda:0": 1, "cuda:1": 1}


def test_a_worker_is_not_used_again_after_an_error_of_cuda(tmp_path):
    tasks = stand_in.tasks(tmp_path, ["cuda:1"] * 2, names=["asserts"])
    failed, later = pools.locally(tasks, {}, None)
    assert (pid(failed) != pid(later), later.error) == (True, "")


def test_the_data_is_copied_once_and_is_in_no_task(tmp_path, monkeypatch):
    content = os.urandom(100_000)
    source = tmp_path / "mine.npz"
    source.write_bytes(content)
    sent = []
    submit = pools.ProcessPoolExecutor.submit

    def measured(pool, *arguments):
        sent.append(len(pickle.dumps(arguments)))
        source.write_bytes(b"changed during the sweep")
        return submit(pool, *arguments)

    monkeypatch.setattr(pools.ProcessPoolExecutor, "submit", measured)
    tasks = stand_in.tasks(tmp_path, ["cuda:0"] * 3, data_key="digest/mine.npz")
    rows = [o.rows[0] for o in pools.locally(tasks, {"digest/mine.npz": source}, None)]
    assert 0 < sum(sent) < 10_000
    ((path, _, read),) = {(row["path"], row["written"], row["content"]) for row in rows}
    assert (read, path.exists()) == (content, False)


def test_a_gpu_that_torch_lists_but_cannot_use_is_not_given_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (gpus.candidates("auto"), gpus.candidates("cuda")) == (["cpu"], ["cuda"])
