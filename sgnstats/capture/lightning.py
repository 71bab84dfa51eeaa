"""A Lightning callback that records the gradient noise. It needs the extra ``lightning``."""

import inspect
from typing import Any

import xarray as xr
from lightning.pytorch import Callback, LightningModule, Trainer

from sgnstats.capture.problem import LossFn
from sgnstats.capture.recorder import NoiseRecorder


def _silent(*args: Any, **kwargs: Any) -> None:
    """Stands in for ``self.log`` while a measured batch runs."""


def _training_step(module: Any, batch: Any, plugin: Any) -> tuple[Any, None]:
    module.log = module.log_dict = _silent  # a capture puts the attributes back
    batch = module._on_before_batch_transfer(plugin.convert_input(batch))
    batch = module._apply_batch_transfer_handler(batch)
    numbered = len(inspect.signature(module.training_step).parameters) > 1
    return module.training_step(*([batch, 0] if numbered else [batch])), None


class NoiseCallback(Callback):
    """Measure before training and after every ``every`` optimizer steps.

    By default the loss is the module's ``training_step``, the data and the batch size are the
    training loader's, and scalars go to the trainer's loggers. With ``loss_fn`` or ``forward`` the
    module is called as :func:`sgnstats.capture_noise` calls it. The keywords are those of
    :class:`sgnstats.NoiseRecorder`.
    """

    def __init__(self, loss_fn: LossFn | None = None, data: Any = None, **options: Any) -> None:
        self._loss_fn, self._data, self._options = loss_fn, data, options
        self._recorder: NoiseRecorder | None = None
        self._last = -1

    def _start(self, trainer: Trainer, module: LightningModule) -> NoiseRecorder:
        def log(scalars: dict[str, float], step: int) -> None:
            for logger in trainer.loggers:
                logger.log_metrics(scalars, step)

        plugin = trainer.precision_plugin
        options = {"log": log, "scaler": getattr(plugin, "scaler", None), **self._options}
        if self._loss_fn is None and "forward" not in options:
            if not module.automatic_optimization:
                raise ValueError(
                    "With manual optimization, training_step changes the weights. Give "
                    "NoiseCallback a loss_fn, or forward=lambda model, batch: (loss, None)."
                )
            options["forward"] = lambda model, batch: _training_step(model, batch, plugin)
        data = trainer.train_dataloader if self._data is None else self._data
        return NoiseRecorder(module, self._loss_fn, data, **options)

    def _record(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step != self._last:  # accumulated batches share a step
            self._last = trainer.global_step
            self._recorder = self._recorder or self._start(trainer, module)
            with trainer.precision_plugin.train_step_context():
                self._recorder.step(trainer.global_step)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._record(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._record(trainer, pl_module)

    def to_dataset(self) -> xr.Dataset:
        if self._recorder is None:
            raise ValueError("Nothing has been recorded. Pass the callback to a Trainer and fit.")
        return self._recorder.to_dataset()
