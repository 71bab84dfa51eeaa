"""The monitor within Lightning and within the Hugging Face Trainer."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import sgnstats as sgn
from tests.capture import test_lightning, test_transformers
from tests.capture.monitor.runs import assert_step, own_gradients
from tests.capture.test_lightning import Classifier, fit, lightning
from tests.capture.test_transformers import llama, make, texts  # noqa: F401 (make is a fixture)
from tests.capture.training import assert_identical, table

in_lightning = pytest.importorskip("sgnstats.capture.lightning")
in_trainer = pytest.importorskip("sgnstats.capture.transformers")
pytestmark = pytest.mark.filterwarnings("ignore::Warning:lightning")


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_in_lightning(precision, tmp_path):
    x, y = table()
    loader = DataLoader(TensorDataset(x, y), 4)
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05, "precision": precision}
    plain = Classifier(lr=0.5)
    rows = own_gradients(plain.net, [x[:8], y[:8]])
    seen = test_lightning.Gradients()
    fit(plain, loader, seen, **settings)

    module = Classifier(lr=0.5)
    callback = in_lightning.MonitorCallback(every=2, group_by="parameter")
    recorder = in_lightning.NoiseCallback(every=2, n_draws=4)  # its passes are not training's
    logger = lightning.loggers.CSVLogger(tmp_path)
    fit(module, loader, callback, recorder, logger=logger, **settings)
    assert_identical(module, plain)
    noise = callback.to_dataset()
    assert_step(noise.sel(step=0), module, rows, rtol=1e-4 if precision == "32" else 3e-2)
    norms = torch.stack(seen.rows).norm(dim=1)[::2]
    np.testing.assert_allclose(noise["batch_gradient_norm"], norms, rtol=1e-5)
    np.testing.assert_allclose(noise["clip_factor"], 0.05 / norms, rtol=1e-4)
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv").dropna(subset="noise/clipped_share")
    assert logged["step"].tolist() == [0, 2, 4]
    assert (logged["noise/clipped_share"] == 1).all()


def test_each_fit_is_a_run_of_its_own(tmp_path):
    loader = DataLoader(TensorDataset(*table()), 8)
    callback = in_lightning.MonitorCallback(every=3, folder=tmp_path)
    for seed in (1, 2):
        module = Classifier(seed)
        fit(module, loader, callback)
        assert not module._forward_hooks
    assert sgn.load(tmp_path).equals(callback.to_dataset(run=1))
    assert sgn.load(tmp_path / "run-2").equals(callback.to_dataset())
    assert not callback.to_dataset().equals(callback.to_dataset(run=1))


@pytest.mark.parametrize("settings", [{}, {"bf16": True}])
def test_in_the_trainer(make, settings):  # noqa: F811
    rows = texts()
    settings = {"max_steps": 3, "learning_rate": 0.01, **settings}
    plain = make(llama(), rows, **settings)
    plain.add_callback(seen := test_transformers.Gradients())
    plain.train()

    trainer = make(llama(), rows, **settings)
    trainer.add_callback(callback := in_trainer.MonitorCallback(every=2))
    trainer.train()
    assert_identical(trainer.model, plain.model)
    noise = callback.to_dataset()
    assert dict(noise["example_norm"].sizes) == {"step": 2, "example": 6}
    assert "unmeasured" not in noise.attrs
    norms = torch.stack(seen.rows).norm(dim=1)[::2]
    np.testing.assert_allclose(noise["batch_gradient_norm"], norms, rtol=1e-5)
    history = [row for row in trainer.state.log_history if "noise/batch_gradient_norm" in row]
    assert [row["step"] for row in history] == [0, 2]
