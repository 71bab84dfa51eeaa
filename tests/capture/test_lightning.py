"""The Lightning callback. The oracle is the gradient that Lightning hands to the optimizer."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import sgnstats as sgn
from tests.capture.training import CE, OPTIONS, assert_identical, network, table
from tests.device import (
    DEVICE,
    IS_STAND_IN,
    needs_a_scaler,
    needs_float64,
)

lightning = pytest.importorskip("lightning.pytorch")
NoiseCallback = pytest.importorskip("sgnstats.capture.lightning").NoiseCallback
pytestmark = pytest.mark.filterwarnings("ignore::Warning:lightning")
DRAWS = {"n_draws": 4, "rng": 0, "reference": "draws"}


class Classifier(lightning.LightningModule):
    def __init__(self, seed=1, lr=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.lr = lr

    def training_step(self, batch):
        return CE(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Gradients(lightning.Callback):
    def __init__(self):
        self.rows = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()]
        self.rows.append(nn.utils.parameters_to_vector(parts).cpu().double())


class StandIn(lightning.accelerators.CPUAccelerator):
    """Lightning does not know the stand-in, which needs no setting up."""

    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [DEVICE]


def placement():
    if not IS_STAND_IN:
        return {"accelerator": DEVICE.type}
    return {"accelerator": StandIn(), "strategy": lightning.strategies.SingleDeviceStrategy(DEVICE)}


def fit(module, loader, *callbacks, ckpt_path=None, **settings):
    defaults = {
        **placement(),
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if IS_STAND_IN and settings.get("precision") == "bf16-mixed":  # it would autocast the host
        defaults["plugins"] = lightning.plugins.MixedPrecision(
            settings.pop("precision"), DEVICE.type
        )
    trainer = lightning.Trainer(callbacks=list(callbacks), **defaults | settings)
    trainer.fit(module, loader, ckpt_path=ckpt_path)
    return trainer


def assert_as_trained(noise, module, dataset, load=DataLoader, rtol=1e-4, **settings):
    """Train on the drawn batches, one after the other, with a learning rate of 0."""
    accumulate = noise.attrs.get("accumulate", 1)
    micro_batches = noise["batch"].values.reshape(noise.sizes["draw"] * accumulate, -1).tolist()
    seen = Gradients()
    loader = load(dataset, batch_sampler=micro_batches)
    fit(module, loader, seen, accumulate_grad_batches=accumulate, **settings)
    gradients = torch.stack(seen.rows)
    expected = (gradients - gradients.mean(0)).norm(dim=1)
    np.testing.assert_allclose(noise["norm"], expected, rtol=rtol)


def first(callback):
    return callback.to_dataset().isel(step=0)


@pytest.fixture
def dataset():
    return TensorDataset(*table())


class Summed(Classifier):
    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1], reduction="sum")
        return {"loss": loss, "index": batch_idx}


class Skipping(Classifier):
    def training_step(self, batch):
        return None if batch[1][0] == 0 else super().training_step(batch)


class Transforming(Classifier):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0].square(), batch[1]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] - batch[0].mean(0), batch[1]]

    def on_train_batch_start(self, batch, batch_idx):
        batch[0] = 3 * batch[0]


class Scheduled(Classifier):
    def on_train_epoch_start(self):
        self.weight = 2.0 + self.current_epoch

    def training_step(self, batch):
        return self.weight * super().training_step(batch)


class Clamping(Classifier):
    def backward(self, loss):
        (3 * loss).backward()

    def on_after_backward(self):
        self.net[0].weight.grad.clamp_(-0.05, 0.05)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("kind", [Summed, Skipping, Transforming, Scheduled, Clamping])
def test_the_gradient_is_lightnings_own(dataset, kind, accumulate):
    callback = NoiseCallback(accumulate=accumulate, **DRAWS)
    fit(kind(), DataLoader(dataset, 4), callback, accumulate_grad_batches=3)
    assert first(callback).attrs["batch_size"] == (12 if accumulate else 4)
    assert_as_trained(first(callback), kind(), dataset)


def test_a_skipped_batch_counts_as_empty(dataset):
    callback = NoiseCallback(n_draws=12, rng=0)
    fit(Skipping(), DataLoader(dataset, 4), callback)
    n_skipped = (dataset.tensors[1][first(callback)["batch"].values[:, 0]] == 0).sum()
    assert first(callback).attrs["n_empty_batches"] == n_skipped > 0


def test_a_separable_step_keeps_the_shared_paths(dataset):
    callback = NoiseCallback(method="gram", n_draws=4, rng=0)
    fit(Classifier(), DataLoader(dataset, 8), callback)
    direct = sgn.capture_noise(Classifier().net, CE, dataset, batch_size=8, n_draws=4, rng=0)
    np.testing.assert_allclose(first(callback)["norm"], direct["norm"], rtol=1e-4)


class Projecting(Classifier):
    """Its transfer hook is not under autocast, and its step makes a tensor of the default type."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert not torch.is_autocast_enabled(self.device.type)
        return batch

    def training_step(self, batch):
        return CE(self.net(batch[0] @ torch.eye(4, device=self.device)), batch[1])


@pytest.mark.parametrize(
    ("precision", "dtype", "autocast"),
    [
        ("bf16-mixed", "float32", "bfloat16"),
        pytest.param("64-true", "float64", None, marks=needs_float64),
        ("bf16-true", "bfloat16", None),
    ],
)
def test_precision(dataset, precision, dtype, autocast):
    callback = NoiseCallback(batch_size=8, accumulate=2, **DRAWS)
    fit(Projecting(), DataLoader(dataset, 4), callback, precision=precision)
    noise = first(callback)
    assert (noise.attrs["dtype"], noise.attrs.get("autocast")) == (dtype, autocast)
    assert_as_trained(noise, Projecting(), dataset, rtol=1e-5, precision=precision)


class Watching(Classifier):
    def on_after_backward(self):
        self.log("size", self.net[0].weight.grad.norm())


@needs_a_scaler
@pytest.mark.parametrize("kind", [Classifier, Watching])
def test_float16_with_its_scaler(dataset, kind):
    def plugin():
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=256)
        return lightning.plugins.MixedPrecision("16-mixed", DEVICE.type, scaler)

    callback = NoiseCallback(accumulate=True, **DRAWS)
    fit(kind(), DataLoader(dataset, 4), callback, plugins=plugin(), accumulate_grad_batches=2)
    noise = first(callback)
    assert (noise.attrs["autocast"], noise.attrs["loss_scale"]) == ("float16", 256)
    assert_as_trained(noise, kind(), dataset, plugins=plugin())


def test_a_datamodules_hooks_come_before_the_modules(dataset):
    class Shifting(lightning.LightningDataModule):
        def __init__(self, *args, **kwargs):
            super().__init__()
            self.loader = DataLoader(*args, **kwargs)

        def train_dataloader(self):
            return self.loader

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + 2 * self.trainer.training, batch[1]]

    callback = NoiseCallback(**DRAWS)
    fit(Transforming(), Shifting(dataset, 4), callback)
    assert_as_trained(first(callback), Transforming(), dataset, load=Shifting)


def test_other_data_keeps_the_batch_size_and_the_collate_fn(dataset):
    def doubling(dataset, *args, **kwargs):
        def collate(rows):
            inputs, labels = default_collate(rows)
            return 2 * inputs, labels

        return DataLoader(dataset, *args, collate_fn=collate, **kwargs)

    other = TensorDataset(*table())
    callbacks = [
        NoiseCallback(data=data, **DRAWS) for data in (other, other.tensors, DataLoader(other, 5))
    ]
    fit(Classifier(), doubling(dataset, 6), *callbacks)
    assert [first(callback).attrs["batch_size"] for callback in callbacks] == [6, 6, 5]
    assert_as_trained(first(callbacks[0]), Classifier(), other, load=doubling)


@pytest.mark.parametrize("accumulate", [True, 2])
def test_each_batch_of_a_batch_sampler_is_a_micro_batch(dataset, accumulate):
    groups = torch.randperm(48).view(-1, 3).tolist()
    callback = NoiseCallback(accumulate=accumulate, **DRAWS)
    fit(Summed(), DataLoader(dataset, batch_sampler=groups), callback, accumulate_grad_batches=2)
    noise = first(callback)
    assert noise.attrs["batch_size"] == 6
    assert all(part in groups for part in noise["batch"].values.reshape(-1, 3).tolist())
    assert_as_trained(noise, Summed(), dataset)


def test_reloaded_loaders_and_scheduled_accumulation_are_followed():
    epochs = [TensorDataset(*table()), TensorDataset(*(part[:24] for part in table()))]

    class Reloading(Classifier):
        def train_dataloader(self):
            return DataLoader(epochs[self.current_epoch], [24, 4][self.current_epoch])

    callback = NoiseCallback(every=2, accumulate=True, **DRAWS)
    schedule = lightning.callbacks.GradientAccumulationScheduler({1: 3})
    fit(Reloading(), None, callback, schedule, max_epochs=2, reload_dataloaders_every_n_epochs=1)
    noise = callback.to_dataset()
    assert noise["step_batch_size"].values.tolist() == ["24", "12", "12"]
    later = noise.sel(step=2).isel(slot=slice(12)).assign_attrs(accumulate=3)
    assert_as_trained(later, Classifier(), epochs[1])


def test_the_step_gets_the_index_of_the_next_batch(dataset):
    class WarmingUp(Classifier):
        def training_step(self, batch, batch_idx):
            return batch_idx * super().training_step(batch)

    callback = NoiseCallback(**OPTIONS)
    fit(WarmingUp(), DataLoader(dataset, 8), callback)
    norms = callback.to_dataset()["norm"].values
    np.testing.assert_allclose(norms, np.outer([1, 3, 6], norms[0]), rtol=1e-4)


@pytest.mark.parametrize("stops_early", [False, True])
def test_the_last_step_is_measured_with_its_own_weights(dataset, stops_early):
    class Ending(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = stops_early and trainer.global_step == 3

        def on_train_end(self, trainer, module):
            self.noise = sgn.capture_noise(module.net, CE, dataset, batch_size=8, **DRAWS)
            if not stops_early:
                nn.init.zeros_(module.net[2].weight)

    ending = Ending()
    callback = NoiseCallback(every=3, **DRAWS)
    fit(Classifier(lr=0.1), DataLoader(dataset, 8), ending, callback)
    last = callback.to_dataset().sel(step=3 if stops_early else 6)
    np.testing.assert_allclose(last["norm"], ending.noise["norm"], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*multi-threaded")
@pytest.mark.parametrize(("precision", "n_workers"), [("32-true", 1), ("bf16-mixed", 0)])
def test_training_and_its_logs_are_untouched(tmp_path, capsys, monkeypatch, precision, n_workers):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torchmetrics.classification import MulticlassStatScores

    class Busy(Classifier):
        def __init__(self, folder):
            super().__init__(lr=0.1)
            self.net = network()
            self.losses = []
            self.metric = MulticlassStatScores(3)
            self.folder = folder

        def on_train_start(self):
            self.writer = self.logger.experiment

        def training_step(self, batch, batch_idx):
            output = self.net(batch[0])
            loss = CE(output, batch[1])
            self.losses.append(loss)
            self.metric.update(output, batch[1])
            self.log("loss", loss, on_epoch=True)
            self.print("a step")
            assert isinstance(self.logger, lightning.loggers.TensorBoardLogger)
            self.logger.experiment.add_scalar("direct", loss, self.global_step)
            self.writer.add_scalar("kept", loss, self.global_step)
            self.loggers[1].log_metrics({"own": loss}, self.global_step)
            sys.modules["mlflow"].log_metric("loss", loss.item())
            if batch_idx == 0:
                with (self.folder / "pictures").open("a") as file:
                    file.write("one an epoch")
            return loss

    def records(name, *callbacks):
        folder = tmp_path / name
        tracked = tmp_path / f"{name}.tracked"

        def log_metric(name, value):
            with tracked.open("a") as file:
                print(value, file=file)

        monkeypatch.setitem(sys.modules, "mlflow", SimpleNamespace(log_metric=log_metric))
        module = Busy(folder)
        loggers = [lightning.loggers.TensorBoardLogger(folder), lightning.loggers.CSVLogger(folder)]
        workers = {"num_workers": n_workers, "persistent_workers": n_workers > 0}
        seen = Gradients()
        trainer = fit(
            module,
            DataLoader(TensorDataset(*table()), 8, shuffle=True, **workers),
            seen,
            lightning.callbacks.TQDMProgressBar(),
            *callbacks,
            precision=precision,
            max_epochs=2,
            accumulate_grad_batches=2,
            logger=loggers,
            log_every_n_steps=1,
            enable_progress_bar=True,
        )
        events = EventAccumulator(loggers[0].log_dir).Reload()
        rows = pd.read_csv(f"{loggers[1].log_dir}/metrics.csv")
        return module, {
            **{
                tag: [(e.step, e.value) for e in events.Scalars(tag)]
                for tag in events.Tags()["scalars"]
            },
            "rows": rows[["step", "own"]].dropna().values.tolist(),
            "gradients": torch.stack(seen.rows).tolist(),
            "losses": torch.stack(module.losses).tolist(),
            "metric": module.metric.tp.tolist(),
            "callback_metrics": {name: float(v) for name, v in trainer.callback_metrics.items()},
            "printed": capsys.readouterr().out.count("a step"),
            "pictures": (folder / "pictures").read_text(),
            "tracked": tracked.read_text(),
        }

    module, measured = records("measured", NoiseCallback(accumulate=True, **OPTIONS))
    untouched, plain = records("plain")
    assert_identical(module, untouched)
    assert {name: measured[name] for name in plain} == plain
    assert [step for step, _ in measured["noise/norm_rms"]] == [0, 3, 6]
    assert "log" not in vars(module)


def test_a_second_model_is_a_second_run(dataset, tmp_path):
    callback = NoiseCallback(every=3, folder=tmp_path, **DRAWS)
    for seed in (1, 2):
        fit(Classifier(seed), DataLoader(dataset, 16), callback)
    assert_as_trained(first(callback), Classifier(2), dataset)
    assert_as_trained(callback.to_dataset(run=1).isel(step=0), Classifier(1), dataset)
    for run, folder in enumerate([tmp_path, tmp_path / "run-2"], 1):
        np.testing.assert_array_equal(sgn.load(folder)["norm"], callback.to_dataset(run)["norm"])
    with pytest.raises(ValueError, match="has seen 2 runs"):
        callback.to_dataset(run=3)


def test_a_resumed_fit_continues_its_run(dataset, tmp_path):
    loader = DataLoader(dataset, 16)
    whole = NoiseCallback(every=3, **DRAWS)
    fit(Classifier(lr=0.1), loader, whole, max_epochs=2)
    callback = pickle.loads(pickle.dumps(NoiseCallback(every=3, **DRAWS)))  # as ddp_spawn does
    fit(Classifier(lr=0.1), loader, callback).save_checkpoint(tmp_path / "3.ckpt")
    for _ in range(2):  # the second time goes back, and so starts another run
        fit(Classifier(2, lr=0.1), loader, callback, max_epochs=2, ckpt_path=tmp_path / "3.ckpt")
    np.testing.assert_array_equal(callback.to_dataset(run=1)["norm"], whole.to_dataset()["norm"])
    assert callback.to_dataset()["step"].values.tolist() == [3, 6]


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def test_manual_optimization_with_a_loss_fn(dataset):
    callback = NoiseCallback(CE, **DRAWS)
    fit(Manual(), DataLoader(dataset, 8), callback)
    assert_as_trained(first(callback), Classifier(), dataset)


@pytest.mark.parametrize(
    ("kind", "n_loaders", "options", "message"),
    [
        (Classifier, 1, {"n_drafts": 3}, "n_draws"),
        (Classifier, 1, {"every": 0}, "every"),
        (Classifier, 1, {"accumulate": 3}, "does not divide"),
        (Classifier, 1, {"accumulate": True, "batch_size": 8}, "Leave out batch_size"),
        (Classifier, 1, {"parameters": "head"}, "head"),
        (Classifier, 2, {}, "several loaders"),
        (Classifier, 2, {"data": torch.zeros(8, 4)}, "no one batch size"),
        (Clamping, 1, {"method": "gram"}, "Your backward may change"),
        (Manual, 1, {}, "manual optimization, training_step"),
        (Manual, 1, {"loss_fn": CE, "accumulate": True}, "how many batches"),
    ],
)
def test_mistakes_raise_before_training(dataset, kind, n_loaders, options, message):
    loader = DataLoader(dataset, 8)
    seen = Gradients()
    with pytest.raises(ValueError, match=message):
        fit(kind(), loader if n_loaders == 1 else [loader] * 2, seen, NoiseCallback(**options))
    assert not seen.rows


@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # pytest.warns repeats it from another module
def test_a_later_failure_only_warns(dataset):
    class Streaming(Classifier):
        def train_dataloader(self):
            loader = DataLoader(dataset, 16)
            return iter(loader) if self.current_epoch == 1 else loader

    callback = NoiseCallback(every=2, **DRAWS)
    with pytest.warns(RuntimeWarning, match="No noise is recorded at step 4"):
        fit(Streaming(), None, callback, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    noise = callback.to_dataset()
    assert (noise["step"].values.tolist(), noise.attrs["failed_steps"]) == ([0, 2, 6, 8], "4")


class Streamed(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[i] for i in torch.randperm(len(self.dataset)))


class WithAdam(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def test_a_stream_and_the_trainers_own_scaling(dataset):
    def trained(*callbacks):
        module = WithAdam()
        loader = DataLoader(Streamed(dataset), 4)
        trainer = fit(module, loader, *callbacks, max_steps=4, accumulate_grad_batches=2)
        return module, trainer.optimizers[0]

    callback = NoiseCallback(every=[0, 4], precondition=True, accumulate=True, n_draws=4, rng=0)
    module, optimizer = trained(callback)
    assert_identical(module, trained()[0])
    noise = callback.to_dataset()
    assert noise["step"].values.tolist() == [1, 4]
    assert (noise.attrs["sampling"], noise.attrs["batch_size"]) == ("from a stream", 8)
    direct = sgn.capture_noise(
        module.net, CE, Streamed(dataset), batch_size=8, precondition=optimizer, **DRAWS
    )
    np.testing.assert_allclose(noise["norm"][1], direct["norm"], rtol=1e-4)


def test_a_function_as_the_callbacks_data(dataset):
    def get_batch():
        return dataset[torch.randint(48, (6,))]

    callback = NoiseCallback(data=get_batch, **DRAWS)
    fit(Classifier(), DataLoader(dataset, 4), callback, max_steps=1)
    direct = sgn.capture_noise(Classifier().net, CE, get_batch, **DRAWS)
    np.testing.assert_allclose(first(callback)["norm"], direct["norm"], rtol=1e-4)
