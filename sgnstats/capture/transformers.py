"""A callback for the Hugging Face Trainer. It needs the extra ``transformers``."""

from typing import Any

import xarray as xr
from transformers import Trainer, TrainerCallback

from sgnstats.capture.recorder import NoiseRecorder


class NoiseCallback(TrainerCallback):
    """Measure before training and after every ``every`` optimizer steps, in training mode.

    Use it as ``trainer.add_callback(NoiseCallback(trainer, every=100))``. The loss is the
    trainer's ``compute_loss``, the data and the batch size are its training loader's, and scalars
    go to its log. The keywords are those of :class:`sgnstats.NoiseRecorder`.
    """

    def __init__(self, trainer: Trainer, data: Any = None, **options: Any) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError("Add the callback so: trainer.add_callback(NoiseCallback(trainer)).")
        self._trainer, self._data, self._options = trainer, data, options
        self._recorder: NoiseRecorder | None = None

    def _log(self, scalars: dict[str, float], step: int) -> None:
        due = self._trainer.control.should_log  # logging clears the trainer's own turn
        self._trainer.log(scalars)
        self._trainer.control.should_log = due

    def _loss(self, model: Any, batch: Any) -> tuple[Any, None]:
        with self._trainer.compute_loss_context_manager():
            return self._trainer.compute_loss(model, dict(batch)), None

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._recorder is None:
            scaler = self._trainer.accelerator.scaler
            options = {"forward": self._loss, "log": self._log, "scaler": scaler, **self._options}
            data = given["train_dataloader"] if self._data is None else self._data
            self._recorder = NoiseRecorder(given["model"], None, data, **options)
            self.on_step_end(args, state, control, **given)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        assert self._recorder is not None
        modes = {module: module.training for module in given["model"].modules()}
        given["model"].train()  # as the trainer does within each step
        try:
            self._recorder.step(state.global_step)
        finally:
            for module, mode in modes.items():
                module.training = mode

    def to_dataset(self) -> xr.Dataset:
        if self._recorder is None:
            raise ValueError("Nothing has been recorded. Add the callback to a Trainer and train.")
        return self._recorder.to_dataset()
