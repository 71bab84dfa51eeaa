"""The callback for the Hugging Face Trainer. The oracle is the gradient that its optimizer gets."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, SequentialSampler

import sgnstats as sgn
from tests.capture.training import CE, OPTIONS, assert_identical, network, table
from tests.device import (
    DEVICE,
    IS_STAND_IN,
    needs_a_scaler,
)
from tests.oracle import gradients

transformers = pytest.importorskip("transformers")
NoiseCallback = pytest.importorskip("sgnstats.capture.transformers").NoiseCallback
Trainer = transformers.Trainer
DRAWS = {"n_draws": 3, "rng": 0, "reference": "draws"}


def llama(seed=1):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


class Classifier(nn.Module):
    """It takes no ``num_items_in_batch``."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.embedding = nn.Embedding(20, 4)
        self.head = nn.Linear(4, 20)

    def forward(self, input_ids, labels):
        return {"loss": CE(self.head(self.embedding(input_ids)).flatten(0, 1), labels.flatten())}


def texts():
    return [{"input_ids": torch.randint(1, 20, (2 + i % 7,)), "title": "unused"} for i in range(24)]


def padded(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    assert all(row.keys() == {"input_ids"} for row in rows)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.rows = []

    def on_pre_optimizer_step(self, *_, model, **__):
        parts = [parameter.grad for parameter in model.parameters()]
        self.rows.append(nn.utils.parameters_to_vector(parts).cpu().double())


@pytest.fixture
def make(tmp_path, monkeypatch):
    if IS_STAND_IN:  # which the Trainer does not know, and which has no allocator
        set_up_and_replaced = property(lambda arguments: arguments._setup_devices and DEVICE)
        monkeypatch.setattr(transformers.TrainingArguments, "device", set_up_and_replaced)
        monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)

    def make(model, rows, kind=Trainer, collate=padded, loss=None, **settings):
        defaults = {
            "max_steps": 1,
            "learning_rate": 0.0,
            "max_grad_norm": 0,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 3,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "use_cpu": DEVICE.type == "cpu",
            "dataloader_pin_memory": False,
        }
        arguments = transformers.TrainingArguments(str(tmp_path), **defaults | settings)
        return kind(model, arguments, collate, rows, rows, compute_loss_func=loss)

    return make


def measure(trainer, **options):
    callback = NoiseCallback(trainer, **DRAWS | options)
    trainer.add_callback(callback)
    trainer.train()
    return callback.to_dataset()


def assert_as_trained(noise, make, model, rows, rtol=1e-4, **settings):
    """Train on the drawn batches, one after the other, with a learning rate of 0."""
    batches = noise["batch"].isel(step=0).values
    accumulate = noise.attrs.get("accumulate", 1)
    trainer = make(
        model,
        [rows[i] for i in batches.ravel()],
        max_steps=len(batches),
        per_device_train_batch_size=batches.shape[1] // accumulate,
        gradient_accumulation_steps=accumulate,
        **settings,
    )
    trainer._get_train_sampler = lambda *_: SequentialSampler(trainer.train_dataset)
    trainer.add_callback(seen := Gradients())
    trainer.train()
    trained = torch.stack(seen.rows)
    expected = (trained - trained.mean(0)).norm(dim=1)
    np.testing.assert_allclose(noise["norm"].isel(step=0), expected, rtol=rtol)


def summed_over_items(outputs, labels, num_items_in_batch):
    return outputs.logits[labels != -100].square().sum() / num_items_in_batch


class OwnLoss(Trainer):
    def _prepare_inputs(self, inputs):
        return super()._prepare_inputs({**inputs, "input_ids": inputs["input_ids"] // 2})

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss ** 2


class Adversarial(Trainer):
    """Its second backward pass depends on the gradient of the first."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        weight = self.model.get_output_embeddings().weight
        clean = weight.detach().clone()
        weight.data += 0.1 * weight.grad
        super().training_step(model, inputs, num_items_in_batch)
        weight.data.copy_(clean)
        return loss


class SelfDistilling(Trainer):
    """Its product is outside the model, where the Trainer has no autocast."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            teacher = model(inputs["input_ids"].flip(1)).logits
        return (model(inputs["input_ids"]).logits @ teacher.mT).square().mean()


REENTRANT = {
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": True},
}


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing.*:FutureWarning")
@pytest.mark.parametrize(
    ("build", "settings", "accumulate"),
    [
        (llama, {}, True),
        (llama, {}, False),
        (Classifier, {}, True),
        (Classifier, {}, False),
        (llama, {"loss": summed_over_items}, True),
        (llama, {"loss": summed_over_items}, False),
        (llama, {"label_smoothing_factor": 0.2}, True),
        (llama, {"kind": OwnLoss}, True),
        (llama, {"kind": Adversarial}, True),
        (llama, {"kind": Adversarial}, False),
        (llama, REENTRANT, True),
        (llama, {"bf16": True}, True),
        (llama, {"bf16": True, "kind": Adversarial}, False),
        (llama, {"bf16": True, "kind": SelfDistilling}, False),
    ],
)
def test_the_gradient_is_the_trainers_own(make, build, settings, accumulate):
    rows = texts()
    noise = measure(make(build(), rows, **settings), accumulate=accumulate)
    assert noise.attrs["batch_size"] == (6 if accumulate else 2)
    assert noise.attrs.get("autocast") == ("bfloat16" if "bf16" in settings else None)
    assert_as_trained(noise, make, build(), rows, **settings)


def test_another_accumulation_than_the_trainers(make):
    rows = texts()
    noise = measure(make(Classifier(), rows), batch_size=8, accumulate=2)
    assert (noise.attrs["batch_size"], noise.attrs["accumulate"]) == (8, 2)
    assert_as_trained(noise, make, Classifier(), rows)


@needs_a_scaler
@pytest.mark.parametrize("kind", [Trainer, Adversarial])
def test_float16_with_its_scaler(make, kind):
    class Halved(kind):
        """Accelerate itself offers float16 on accelerators only."""

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.accelerator.scaler = torch.amp.GradScaler(DEVICE.type, init_scale=4)

        def compute_loss_context_manager(self):
            return torch.autocast(DEVICE.type, torch.float16)

    rows = texts()
    noise = measure(make(llama(), rows, Halved), accumulate=True)
    assert (noise.attrs["autocast"], noise.attrs["loss_scale"]) == ("float16", 4)
    scaled = noise.assign(norm=4 * noise["norm"])  # as the oracle sees them
    assert_as_trained(scaled, make, llama(), rows, kind=Halved)


def test_tokens_are_not_counted_across_processes(make, monkeypatch):
    rows = texts()
    trainer = make(llama(), rows, average_tokens_across_devices=True)
    with monkeypatch.context() as patch:
        patch.setattr(type(trainer.accelerator), "num_processes", 2)
        patch.setattr(trainer.args, "average_tokens_across_devices", True)
        noise = measure(trainer, data=rows, accumulate=True)
    assert_as_trained(noise, make, llama(), rows)


def test_other_data_keeps_the_batch_size_and_the_collator(make):
    other = texts()
    noise = measure(make(llama(), texts()), data=other, accumulate=True)
    assert noise.attrs["batch_size"] == 6
    assert_as_trained(noise, make, llama(), other)


def test_batches_grouped_by_length(make):
    has_strategy = hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    grouping = (
        {"train_sampling_strategy": "group_by_length"}
        if has_strategy
        else {"group_by_length": True}
    )
    rows = texts()
    noise = measure(make(llama(), rows, **grouping), accumulate=True)
    assert noise.attrs["sampling"] == "by the loader's LengthGroupedSampler"
    assert_as_trained(noise, make, llama(), rows)


def test_neftune_is_part_of_the_noise(make):
    plain, noisy = (
        measure(make(llama(), texts(), neftune_noise_alpha=alpha), separate=True)
        for alpha in (None, 5)
    )
    assert plain["mask_variance"].item() == 0 < noisy["mask_variance"].item()


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*multi-threaded")
def test_training_and_its_logs_are_untouched(make):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network().eval()

        def forward(self, x, labels):
            return {"loss": CE(self.net(x), labels)}

    class Busy(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = super().compute_loss(model, inputs)
            self.gathered.append(loss.item())
            self.state.total_flos += 1
            if len(self.gathered) == 3:
                self.log({"inner": 1.0})
            return loss

        def log(self, logs, *args):
            super().log({**logs, "gathered": sum(self.gathered)}, *args)
            self.gathered.clear()

    class Tracker(transformers.TrainerCallback):
        def __init__(self, path):
            self.path = path

        def on_log(self, args, state, control, logs, **_):
            if "gathered" in logs and "train_runtime" not in logs:
                with open(self.path, "a") as file:
                    print(state.global_step, logs, file=file)

    def train(record):
        torch.manual_seed(1)
        model = Model()
        data = table()
        trainer = make(
            model,
            [{"x": x, "labels": y} for x, y in zip(*data, strict=True)],
            Busy,
            None,
            max_steps=6,
            logging_steps=3,
            learning_rate=0.01,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            disable_tqdm=False,
            dataloader_num_workers=1,
            dataloader_persistent_workers=True,
        )
        trainer.gathered = []
        trainer.add_callback(tracker := Tracker(Path(trainer.args.output_dir, str(record))))
        callback = NoiseCallback(trainer, **OPTIONS)
        if record:
            trainer.add_callback(callback)
        trainer.train()
        return trainer, callback, data, tracker.path.read_text()

    trainer, callback, data, tracked = train(True)
    untouched, _, _, tracked_untouched = train(False)
    assert_identical(trainer.model, untouched.model)
    assert tracked == tracked_untouched != ""
    assert trainer.state.total_flos == untouched.state.total_flos
    history = trainer.state.log_history
    assert [row for row in history[:-1] if "gathered" in row] == untouched.state.log_history[:-1]
    assert [row["step"] for row in history[:-1] if "noise/norm_rms" in row] == [0, 3, 6]
    noise = callback.to_dataset()
    assert noise.attrs["mode"] == "train"
    direct = sgn.capture_noise(trainer.model.net, CE, data, batch_size=8, n_draws=5, rng=0)
    np.testing.assert_allclose(noise["norm"].sel(step=6), direct["norm"], rtol=1e-4)


def test_modes_are_set_on_measured_steps_only(make):
    class Counting(Classifier):
        n_switches = 0

        def train(self, mode=True):
            self.n_switches += 1
            return super().train(mode)

    plain = make(Counting(), texts(), max_steps=4)
    plain.train()
    measured = make(Counting(), texts(), max_steps=4)
    measure(measured, every=100)
    assert measured.model.n_switches == plain.model.n_switches + 1


def test_the_last_step_is_not_measured_at_the_best_checkpoint(make):
    def stop(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 4

    def noise(**settings):
        trainer = make(Classifier(), texts(), max_steps=9, learning_rate=0.1, **settings)
        trainer.add_callback(type("Stop", (transformers.TrainerCallback,), {"on_evaluate": stop}))
        return measure(trainer, every=4)["norm"].sel(step=4)

    evaluated = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    worst_is_best = noise(load_best_model_at_end=True, greater_is_better=True, **evaluated)
    np.testing.assert_array_equal(worst_is_best, noise(**evaluated))


def test_a_second_trainer_is_a_second_run(make, tmp_path):
    rows = texts()
    trainers = [make(llama(1), rows), make(llama(2), rows, OwnLoss)]
    callback = NoiseCallback(trainers[0], folder=tmp_path / "noise", **DRAWS)
    for trainer in trainers:
        trainer.add_callback(callback)
        trainer.train()
    assert_as_trained(callback.to_dataset(), make, llama(2), rows, kind=OwnLoss)
    assert_as_trained(sgn.load(tmp_path / "noise"), make, llama(1), rows)


def test_a_resumed_training_continues_its_run(make):
    trainer = make(Classifier(), texts(), max_steps=2, learning_rate=0.1, save_strategy="steps")
    trainer.add_callback(callback := NoiseCallback(trainer, every=2, **DRAWS))
    trainer.train()
    before = callback.to_dataset()
    trainer.args.max_steps = 4
    trainer.train(resume_from_checkpoint=True)
    assert callback.to_dataset()["step"].values.tolist() == [0, 2, 4]
    np.testing.assert_array_equal(callback.to_dataset()["norm"][:2], before["norm"])


def test_a_finished_trainer_is_not_kept_alive(make):
    trainer = make(Classifier(), texts())
    trainer.add_callback(callback := NoiseCallback(trainer, **DRAWS))
    trainer.train()
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None
    assert callback.to_dataset()["step"].values.tolist() == [0]


def test_a_mistake_raises_before_training(make):
    trainer = make(Classifier(), texts())
    with pytest.raises(ValueError, match="does not divide"):
        measure(trainer, accumulate=3)
    assert trainer.state.global_step == 0


def test_a_step_that_uses_up_its_gradient_is_not_measured_as_zero(make):
    class Stepping(Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            self.optimizer.step()
            model.zero_grad()
            return loss

    trainer = make(Classifier(), texts(), Stepping)
    with pytest.warns(RuntimeWarning, match="leaves no gradient"):
        assert measure(trainer).attrs["failed_steps"] == "0"
    assert trainer.state.global_step == 1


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


class Streamed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_stream(make, is_given):
    rows = texts()
    data = Streamed(rows) if is_given else None
    noise = measure(make(Classifier(), Streamed(rows)), data=data, accumulate=True)
    assert noise.attrs["sampling"] == "from a stream"
    assert noise["batch"].values.ravel().tolist() == list(range(18))
    assert_as_trained(noise, make, Classifier(), rows)


def test_the_trainers_own_scaling(make):
    rows = texts()
    trained = make(Classifier(), Streamed(rows), max_steps=2, learning_rate=0.1)
    trained.train()
    trainer = make(Classifier(), Streamed(rows), max_steps=2, learning_rate=0.1)
    noise = measure(trainer, every=2, precondition=True)
    assert_identical(trainer.model, trained.model)
    assert noise["step"].values.tolist() == [1, 2]
    assert "noise/heavy_tail" in trainer.state.log_history[0]
    loader = trainer.get_train_dataloader()
    direct = sgn.capture_noise(trainer.model, None, loader, precondition=trainer.optimizer, **DRAWS)
    np.testing.assert_allclose(noise["norm"][1], direct["norm"], rtol=1e-4)
