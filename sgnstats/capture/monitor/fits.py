"""What the monitor's callbacks for Lightning and for the Hugging Face Trainer share."""

import inspect
from collections.abc import Mapping
from typing import Any

import xarray as xr
from torch import nn

from sgnstats._checks import choice
from sgnstats.capture.monitor.api import NoiseMonitor
from sgnstats.capture.runs import chosen_run, in_own_folder

_OPTIONS = [
    name
    for name, parameter in inspect.signature(NoiseMonitor).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "start"
]


class Fits:
    """A monitor for each call of ``fit`` or ``train``."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        for name in options:
            choice("option", name, _OPTIONS)
        self._options = options
        self._monitors: list[NoiseMonitor] = []

    def begin(self, model: nn.Module, optimizer: Any, step: int, log: Any) -> None:
        self.end()  # the last training may have ended in an error
        options = in_own_folder(
            {"log": log, "start": step, **self._options}, len(self._monitors) + 1
        )
        self._monitors.append(NoiseMonitor(model, optimizer, **options))

    def end(self) -> None:
        if self._monitors:
            self._monitors[-1].close()

    def to_dataset(self, run: int | None) -> xr.Dataset:
        return chosen_run(self._monitors, run).to_dataset()
