"""Recording leaves training bit for bit the same, in a plain loop and in the frameworks."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import sgnstats as sgn
from tests.oracle import DEVICE, gradients

CE = nn.CrossEntropyLoss()
OPTIONS = {"every": 3, "n_draws": 5, "rng": 0}


def network():
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
    )


def table():
    return torch.randn(48, 4), torch.randint(3, (48,))


def assert_identical(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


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


@pytest.mark.filterwarnings("ignore::Warning:lightning")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(tmp_path, precision):
    lightning = pytest.importorskip("lightning.pytorch")
    from torchmetrics.classification import MulticlassStatScores

    from sgnstats.capture.lightning import NoiseCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses, self.metric = network(), [], MulticlassStatScores(3)

        def training_step(self, batch, batch_idx):
            output = self.net(batch[0])
            self.losses.append(CE(output, batch[1]))
            self.metric.update(output, batch[1])
            self.log("loss", self.losses[-1])
            return self.losses[-1]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(*callbacks):
        torch.manual_seed(1)
        module, data = Module(), table()
        logger = lightning.loggers.CSVLogger(tmp_path, name=str(len(callbacks)))
        lightning.Trainer(
            accelerator=DEVICE.type,
            devices=1,
            precision=precision,
            max_epochs=2,
            accumulate_grad_batches=2,
            callbacks=list(callbacks),
            logger=logger,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, DataLoader(TensorDataset(*data), 8, shuffle=True))
        return module, data

    callback = NoiseCallback(**OPTIONS)
    (module, data), (untouched, _) = fit(callback), fit()
    assert_identical(module, untouched)
    assert len(module.losses) == 12
    assert torch.equal(module.metric.tp, untouched.metric.tp)
    noise = callback.to_dataset()
    assert noise["step"].values.tolist() == [0, 3, 6]
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bf16-mixed"):
        direct = sgn.capture_noise(module.net.to(DEVICE), CE, data, batch_size=8, n_draws=5, rng=0)
    np.testing.assert_allclose(noise["norm"].sel(step=6), direct["norm"], rtol=1e-4)
    assert "noise/norm_rms" in (tmp_path / "1/version_0/metrics.csv").read_text()


def test_the_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    from sgnstats.capture.transformers import NoiseCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network().eval()

        def forward(self, x, labels):
            return {"loss": CE(self.net(x), labels)}

    def train(record):
        torch.manual_seed(1)
        model, data = Model(), table()
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            logging_steps=3,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=DEVICE.type == "cpu",
            gradient_accumulation_steps=2,
            learning_rate=0.01,
            dataloader_pin_memory=False,
        )
        rows = [{"x": x, "labels": y} for x, y in zip(*data, strict=True)]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        callback = NoiseCallback(trainer, **OPTIONS)
        if record:
            trainer.add_callback(callback)
        trainer.train()
        return trainer, callback, data

    (trainer, callback, data), (untouched, _, _) = train(True), train(False)
    assert_identical(trainer.model, untouched.model)
    losses = [
        [(row["step"], row["loss"]) for row in t.state.log_history if "loss" in row]
        for t in (trainer, untouched)
    ]
    assert losses[0] == losses[1] != []
    noise = callback.to_dataset()
    assert (noise["step"].values.tolist(), noise.attrs["mode"]) == ([0, 3, 6], "train")
    direct = sgn.capture_noise(trainer.model.net, CE, data, batch_size=8, n_draws=5, rng=0)
    np.testing.assert_allclose(noise["norm"].sel(step=6), direct["norm"], rtol=1e-4)


@pytest.mark.slow
def test_distilgpt2_with_padded_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(DEVICE)
    texts = [" ".join(f"Batch {j} is noisy." for j in range(1 + i % 5)) for i in range(12)]
    data = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
    noise = sgn.capture_noise(model, None, data, batch_size=4, n_draws=3, rng=0)
    assert (noise.attrs["reference"], noise.attrs["n_parameters"]) == ("draws", 81_912_576)
    exact = gradients(
        model, lambda out, _: out.loss, data, noise["batch"].values, lambda m, b: (m(**b), None)
    )
    np.testing.assert_allclose(
        noise["norm"], np.linalg.norm(exact - exact.mean(0), axis=1), rtol=1e-4
    )
