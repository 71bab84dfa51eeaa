"""``NoiseRecorder``: measure the noise at intervals, inside the user's own training loop."""

import inspect
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from torch import nn

from sgnstats._checks import Rng, as_seed, choice, count
from sgnstats.capture import ranks
from sgnstats.capture.api import capture_noise
from sgnstats.capture.errors import Diverged
from sgnstats.capture.problem import LossFn
from sgnstats.store.netcdf import load_steps, save, step_path
from sgnstats.store.schema import stack_steps

_OPTIONS = list(inspect.signature(capture_noise).parameters)[3:]


class NoiseRecorder:
    """Measure the gradient noise every so many steps. Training stays bit for bit the same.

    Every measurement uses the same batches, directions and coordinates, so that steps differ by
    their weights alone. A step at which the gradient is not finite gives a warning and is listed
    in ``attrs["failed_steps"]``; training goes on.

    Parameters
    ----------
    model, loss_fn, data, rng, **options
        As in :func:`capture_noise`.
    every
        Measure at the steps that are a multiple of this.
    folder
        Write each measurement there at once, so that a crash keeps it. ``sgnstats.load(folder)``
        reads them all. Under torch.distributed, rank 0 writes.
    resume
        Continue a folder that already holds steps. A step that is measured again is replaced.
    log
        A TensorBoard ``SummaryWriter``, or ``log(scalars, step)``, such as ``wandb.log`` or
        ``mlflow.log_metrics``.
    scaler
        A ``GradScaler``, whose current scale is then used.

    Examples
    --------
    >>> import torch
    >>> model, data = nn.Linear(3, 1), (torch.randn(50, 3), torch.randn(50, 1))
    >>> recorder = NoiseRecorder(model, nn.MSELoss(), data, batch_size=8, every=10)
    >>> for _ in range(25):
    ...     recorder.step()  # and one step of training
    >>> recorder.to_dataset()["step"].values.tolist()
    [0, 10, 20]
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn | None,
        data: Any,
        *,
        every: int = 100,
        rng: Rng = None,
        folder: str | os.PathLike[str] | None = None,
        resume: bool = False,
        log: Any = None,
        scaler: Any = None,
        **options: Any,
    ) -> None:
        for name in options:
            choice("option", name, _OPTIONS)
        if not (log is None or callable(log) or hasattr(log, "add_scalar")):
            raise TypeError("log must be a SummaryWriter or a function log(scalars, step).")
        self._capture = partial(capture_noise, model, loss_fn, data, **options)
        self._every, self._folder, self._log, self._scaler = (
            count("every", every),
            folder,
            log,
            scaler,
        )
        self._captures: dict[int, xr.Dataset] = {}
        self._failed: list[int] = []
        if folder is not None and ranks.rank() == 0:
            Path(folder).mkdir(parents=True, exist_ok=True)  # fail before the training
            self._captures = load_steps(folder)
        if self._captures and not resume:
            raise FileExistsError(
                f"{folder} holds {len(self._captures)} steps of another run. Choose a new folder, "
                "or pass resume=True to continue that run."
            )
        self._next: int | None = None if self._captures else 0
        earlier = next((noise.attrs["seed"] for noise in self._captures.values()), None)
        self._seed = as_seed(earlier if rng is None else rng)

    def step(self, step: int | None = None) -> None:
        """Call once per training step. By default the calls are numbered from 0."""
        if step is None and self._next is None:
            raise ValueError("A resumed recorder must be told where training is: step(number).")
        number = count("step", self._next if step is None else step, 0)
        self._next = number + 1
        if number % self._every == 0:
            self.measure(number)

    def measure(self, step: int) -> None:
        """Measure now, whatever ``every`` is, and file the result under ``step``."""
        step = count("step", step, 0)
        scale: dict[str, Any] = (
            {} if self._scaler is None else {"loss_scale": self._scaler.get_scale()}
        )
        try:
            noise = self._capture(rng=self._seed, **scale)
        except Diverged as error:
            self._failed.append(step)
            warnings.warn(
                f"No noise is recorded at step {step}. {error}", RuntimeWarning, stacklevel=3
            )
            return
        self._captures[step] = self._with_failures(noise)
        if ranks.rank() > 0:
            return
        if self._folder is not None:
            save(noise, step_path(self._folder, step))
        if hasattr(self._log, "add_scalar"):
            for name, value in scalars(noise).items():
                self._log.add_scalar(name, value, step)
        elif self._log is not None:
            self._log(scalars(noise), step)

    def to_dataset(self) -> xr.Dataset:
        """What has been measured, with a leading ``step`` dimension."""
        if not self._captures:
            raise ValueError("Nothing has been recorded. Call step() in the training loop.")
        return self._with_failures(stack_steps(dict(sorted(self._captures.items()))))

    def _with_failures(self, noise: xr.Dataset) -> xr.Dataset:
        if self._failed:
            noise.attrs["failed_steps"] = ",".join(map(str, self._failed))
        return noise


def scalars(noise: xr.Dataset) -> dict[str, float]:
    """A capture as a few numbers for a tracker."""
    if "batch_size" in noise.dims:
        parts = {size: scalars(noise.sel(batch_size=size)) for size in noise["batch_size"].values}
        return {
            f"{name}/batch_{size}": v for size, part in parts.items() for name, v in part.items()
        }
    norm = noise["norm"].values
    found = {
        "norm_median": np.median(norm),
        "norm_rms": np.sqrt(np.mean(norm**2)),
        "norm_max": norm.max(),
        "nonfinite_share": np.mean(np.isinf(norm)),
        **{
            n: noise[n].item()
            for n in ("gradient_norm", "effective_rank", "noise_scale")
            if n in noise
        },
    }
    return {f"noise/{name}": float(value) for name, value in found.items()}
