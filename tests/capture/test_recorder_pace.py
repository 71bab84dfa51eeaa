"""When the recorder measures, what it says of the cost, and what it sends to a tracker."""

import io
import sys

import numpy as np
import pytest
import torch
from torch import nn

import sgnstats as sgn
from sgnstats.capture import notices, pace, recorder, trackers
from sgnstats.capture.isolation import Isolation
from sgnstats.stats.scale.api import noise_scale
from sgnstats.stats.tails.verdict import inconclusive
from tests.capture.training import CE, assert_identical, network, table
from tests.device import DEVICE

SMALL = {"n_draws": 4, "rng": 0, "examples": 0}


class Clock:
    def __init__(self):
        self.now = 0.0
        self.n_passes = 2  # in a measurement, of one second each


@pytest.fixture
def clock(monkeypatch):
    """Measuring only makes time pass."""
    clock = Clock()
    noise = sgn.capture_noise(nn.Linear(4, 3), CE, table(), batch_size=8, **SMALL)

    def capture(*_, **__):
        with Isolation(torch.device("cpu"), 0) as isolation:
            for _ in range(clock.n_passes):
                clock.now += 1
                isolation.fresh_pass((0,))
        return noise

    monkeypatch.setattr(recorder, "capture_noise", capture)
    for module in (pace, notices):
        monkeypatch.setattr(module, "perf_counter", lambda: clock.now)
    return clock


def measured_steps(clock, durations, **options):
    recording = sgn.NoiseRecorder(nn.Linear(4, 3), CE, table(), batch_size=8, **options)
    for seconds in durations:
        recording.step()
        clock.now += seconds
    return recording.to_dataset()["step"].values


@pytest.mark.parametrize(
    "every",
    [[8, 2, 5], (2, 5, 8, 99), np.arange(2, 9, 3), range(2, 10**12, 3), torch.tensor([2, 5, 8])],
)
def test_listed_steps(clock, every):
    assert measured_steps(clock, [1] * 10, every=every).tolist() == [2, 5, 8]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"every": []}, "lists no step"),
        ({"every": [1, 2.5]}, "Each step in every"),
        ({"every": range(-1, 5)}, "Each step in every"),
        ({"every": "10"}, "whole number"),
        ({"every": 10, "overhead": 0.05}, "Leave out one"),
        ({"overhead": 5}, "pass 0.05"),
        ({"overhead": 0}, "above 0"),
    ],
)
def test_bad_schedules(options, cause):
    with pytest.raises(ValueError, match=cause):
        sgn.NoiseRecorder(nn.Linear(4, 3), CE, table(), **options)


def test_overhead_is_kept_and_used(clock, capsys):
    """A measurement of 2 s is 5% of 320 steps of 1/8 s."""
    steps = measured_steps(clock, [60] + [0.125] * 2000, overhead=0.05)
    assert steps.tolist() == [0, 641, 961, 1281, 1601, 1921]
    assert "about every 320 steps" in capsys.readouterr().err


def test_a_pause_is_not_followed_by_a_burst(clock):
    steps = measured_steps(clock, [1] * 5 + [10**4] + [1] * 100, overhead=0.05)
    assert np.diff(steps)[1:].tolist() == [40, 40]


def test_ranks_follow_the_first_and_seldom_ask_it(clock, monkeypatch):
    def run(seconds_a_step, gathered):
        monkeypatch.setattr(pace.ranks, "gathered", gathered)
        stopwatch = pace.Stopwatch()
        pacing = pace.Pace(0.05, stopwatch, is_shared=True)
        due = []
        for step in range(2000):
            stopwatch.lap(step)
            if pacing.is_due():
                due.append(step)
                with stopwatch.measuring():
                    clock.now += 2
                pacing.pay(2)
            clock.now += seconds_a_step
        return due

    monkeypatch.setattr(pace.ranks, "world_size", lambda: 2)
    sent = []
    first = run(0.125, lambda wait: sent.append(wait) or [wait, None])
    assert len(first) == 6
    assert len(sent) < 100
    assert run(3, lambda wait: [sent.pop(0), wait]) == first
    assert not sent


@pytest.mark.parametrize(
    ("every", "share"),
    [
        (20, "at every=20 measuring adds about 40%"),
        ([0, 100], "2 listed steps measuring adds about 16%"),
    ],
)
def test_the_cost_is_said_once(clock, capsys, every, share):
    measured_steps(clock, [60] + [0.25] * 110, every=every)
    first, second = capsys.readouterr().err.splitlines()
    assert "took 2 s" in first
    assert all(part in second for part in ("250 ms", share, "overhead=0.05"))
    clock.n_passes = 30
    measured_steps(clock, [0.25] * 30, every=every, verbose=False)
    assert capsys.readouterr() == ("", "")


def test_progress_in_a_log_and_on_a_terminal(clock, capsys, monkeypatch):
    clock.n_passes = 100
    measured_steps(clock, [1])
    *lines, _ = capsys.readouterr().err.splitlines()
    assert lines == [f"sgnstats: measuring step 0: {n} s, {n} passes" for n in (5, 20, 80)]
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    measured_steps(clock, [1, 1], every=1)
    frames = terminal.getvalue().split("\r")
    assert (
        "sgnstats: [##########          ] measuring step 1: 50 of about 100 s, 50 passes" in frames
    )
    assert frames[-2:] == [" " * len(frames[-3]), ""]
    terminal.close()
    assert measured_steps(clock, [1, 1], every=1).tolist() == [0, 1]


def test_trackers_get_the_tail_and_the_noise_scale():
    torch.manual_seed(0)
    data = torch.randn(600, 3), torch.distributions.StudentT(1.2).sample((600, 1))
    seen = []
    recording = sgn.NoiseRecorder(
        nn.Linear(3, 1), nn.MSELoss(), data, n_draws=50, log=lambda values, _: seen.append(values)
    )
    recording.step()
    analysis = sgn.analyze(recording.to_dataset(), families=["normal"], n_resamples=19)
    scale = noise_scale(recording.to_dataset())
    (values,) = seen
    assert (analysis.verdict, values["noise/heavy_tail"]) == ("heavy", 1)
    index = [values[f"noise/tail_index{end}"] for end in ("", "_low", "_high")]
    assert index == [analysis.tail.alpha, *analysis.tail.ci]
    assert values["noise/noise_scale_low"] == scale.ci[0]
    assert np.isfinite(list(values.values())).all()
    assert trackers.tail_scalars(inconclusive("too few")) == {"noise/heavy_tail": 0.5}
    assert trackers.scale_scalars(np.nan, (3.0, np.inf)) == {"noise/noise_scale_low": 3}


def test_nothing_is_computed_without_a_tracker(clock, monkeypatch):
    monkeypatch.setattr(recorder, "scalars", None)
    assert measured_steps(clock, [1]).tolist() == [0]
    with pytest.warns(RuntimeWarning, match="is not logged"):
        measured_steps(clock, [1], log=print)


def test_a_stream_is_read_once_and_training_is_the_same(tmp_path):
    def train(**options):
        torch.manual_seed(1)
        model = network().to(DEVICE)
        x, y = table()
        optimizer = torch.optim.Adam(model.parameters())

        def get_batch():
            rows = torch.randint(48, (8,))
            return x[rows].to(DEVICE), y[rows].to(DEVICE)

        recording = options and sgn.NoiseRecorder(model, CE, get_batch, **options)
        for step in range(3):
            if recording:
                recording.step(step)
            inputs, labels = get_batch()
            CE(model(inputs), labels).backward()
            optimizer.step()
        return model

    options = {"every": 2, "folder": tmp_path, **SMALL}
    assert_identical(train(**options), train())
    before = sgn.load(tmp_path)
    train(resume=True, **options)
    assert sgn.load(tmp_path).identical(before)
    with pytest.raises(ValueError, match="n_examples was 'those of a stream' and is 48"):
        sgn.NoiseRecorder(network(), CE, table(), resume=True, batch_size=8, **options)

    stream = (table() for _ in range(6))
    recording = sgn.NoiseRecorder(nn.Linear(4, 3), CE, stream, every=1, consume=True, **SMALL)
    recording.step()
    recording.step()
    np.testing.assert_array_equal(*recording.to_dataset()["norm"])
    assert len(list(stream)) == 2


def test_precondition_waits_for_the_first_update(tmp_path):
    model = nn.Linear(4, 3)
    data = table()
    optimizer = torch.optim.Adam(model.parameters())
    options = {"batch_size": 8, "precondition": optimizer, **SMALL}
    recording = sgn.NoiseRecorder(model, CE, data, every=3, folder=tmp_path, **options)
    recording.step()
    with pytest.raises(ValueError, match="waits for the optimizer's first update"):
        recording.to_dataset()
    for _ in range(3):
        CE(model(data[0]), data[1]).backward()
        optimizer.step()
        recording.step()
    noise = sgn.load(tmp_path)
    assert noise["step"].values.tolist() == [1, 3]
    assert "failed_steps" not in noise.attrs
    direct = sgn.capture_noise(model, CE, data, **options)
    np.testing.assert_array_equal(noise["norm"][1], direct["norm"])
    sgn.NoiseRecorder(model, CE, data, folder=tmp_path, resume=True, **options).step(4)
    with pytest.raises(ValueError, match="precondition was 'Adam' and is None"):
        sgn.NoiseRecorder(model, CE, data, folder=tmp_path, resume=True, batch_size=8, **SMALL)
