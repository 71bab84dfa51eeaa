"""Recording leaves training bit for bit the same, in a plain loop and in the frameworks."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import sgnstats as sgn
from tests.capture.training import CE, OPTIONS, assert_identical, network, table
from tests.device import DEVICE
from tests.oracle import gradients


class Jittered(Dataset):
    """Augments from a generator of its own."""

    def __init__(self):
        self.data, self.rng = table(), np.random.default_rng(0)

    def __len__(self):
        return 48

    def __getitem__(self, i):
        return self.data[0][i] + self.rng.normal(), self.data[1][i]


def plain_loop(record, dataset):
    torch.manual_seed(1)
    model, loader = network().to(DEVICE), DataLoader(dataset(), 8, shuffle=True, drop_last=True)
    optimizer, recorder = (
        torch.optim.Adam(model.parameters()),
        sgn.NoiseRecorder(model, CE, loader, **OPTIONS),
    )
    for _ in range(2):
        for i, (x, y) in enumerate(loader):
            loss = CE(model(x.to(DEVICE)), y.to(DEVICE))
            if record:
                recorder.step()  # with a backward pass pending, and gradients half accumulated
            loss.backward()
            if i % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model, recorder


@pytest.mark.parametrize("dataset", [lambda: TensorDataset(*table()), Jittered])
def test_a_plain_loop(dataset):
    (model, recorder), (untouched, _) = plain_loop(True, dataset), plain_loop(False, dataset)
    assert_identical(model, untouched)
    noise = recorder.to_dataset()
    assert noise["layer_norm"].dims == ("step", "draw", "layer")
    assert noise["step"].values.tolist() == [0, 3, 6, 9]
    assert (noise.attrs["batch_size"], noise.attrs["reference"]) == (8, "draws")


def test_a_crash_keeps_what_was_measured_and_a_used_folder_is_safe(tmp_path):
    problem = nn.Linear(4, 3), CE, table()
    recorder = sgn.NoiseRecorder(*problem, batch_size=8, every=2, n_draws=20, folder=tmp_path)
    for _ in range(3):
        recorder.step()
    assert sgn.load(tmp_path).equals(recorder.to_dataset())
    with pytest.raises(FileExistsError, match="resume=True"):
        sgn.NoiseRecorder(*problem, folder=tmp_path)
    again = sgn.NoiseRecorder(
        *problem, batch_size=8, every=2, n_draws=20, folder=tmp_path, resume=True
    )
    with pytest.raises(ValueError, match="where training is"):
        again.step()
    again.step(4)
    noise = sgn.load(tmp_path)
    assert noise["step"].values.tolist() == [0, 2, 4]
    np.testing.assert_array_equal(noise["norm"][0], noise["norm"][2])


def test_scalars_reach_a_function_and_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    problem, seen = (nn.Linear(4, 3), CE, table()), []
    recorder = sgn.NoiseRecorder(
        *problem, batch_size=[4, 8], log=lambda *call: seen.append(call), **OPTIONS
    )
    recorder.step(6)
    median = recorder.to_dataset()["norm"].sel(batch_size=8).median().item()
    assert (seen[0][0]["noise/norm_median/batch_8"], seen[0][1]) == (median, 6)
    with SummaryWriter(tmp_path) as writer:
        sgn.NoiseRecorder(*problem, batch_size=8, log=writer, **OPTIONS).step(6)
    (event,) = EventAccumulator(str(tmp_path)).Reload().Scalars("noise/norm_median")
    assert (event.step, event.value) == (6, pytest.approx(median))


def test_a_diverged_step_is_listed_and_training_goes_on():
    model = nn.Linear(4, 3)
    recorder = sgn.NoiseRecorder(model, CE, table(), batch_size=8, **OPTIONS)
    recorder.step(0)
    nn.init.constant_(model.weight, np.nan)
    with pytest.warns(RuntimeWarning, match="diverged"):
        recorder.step(3)
    assert recorder.to_dataset().attrs["failed_steps"] == "3"
    with pytest.raises(ValueError, match="Did you mean 'n_draws'"):
        sgn.NoiseRecorder(model, CE, table(), ndraws=3)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("layer", [nn.BatchNorm1d, nn.LayerNorm])
def test_accumulated_micro_batches(layer, reduction):
    model, data, loss = (
        nn.Sequential(nn.Linear(4, 8), layer(8), nn.Linear(8, 3)),
        table(),
        nn.CrossEntropyLoss(reduction=reduction),
    )
    noise = sgn.capture_noise(
        model.to(DEVICE), loss, data, batch_size=12, accumulate=3, n_draws=6, reference="draws"
    )
    parts = gradients(model, loss, data, noise["batch"].values.reshape(18, 4)).reshape(6, 3, -1)
    exact = getattr(parts, reduction)(1)
    np.testing.assert_allclose(
        noise["norm"], np.linalg.norm(exact - exact.mean(0), axis=1), rtol=1e-4
    )
