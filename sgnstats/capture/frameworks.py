"""What the callbacks for Lightning and for the Hugging Face Trainer share.

Each describes one call of ``fit`` or ``train`` as a :class:`Training`, and hands it to :class:`Runs`.
"""

import inspect
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate

from sgnstats._checks import choice
from sgnstats.capture.api import capture_noise
from sgnstats.capture.data.laws import law_of
from sgnstats.capture.data.streams import as_stream
from sgnstats.capture.data.tensors import is_arrays
from sgnstats.capture.problem import LossFn
from sgnstats.capture.recorder import NoiseRecorder, checked_schedule
from sgnstats.capture.run_settings import DEFAULT_OPTIONS, with_defaults
from sgnstats.capture.runs import chosen_run, in_own_folder
from sgnstats.capture.trackers import Scalars, as_tracker

_RECORDER_OPTIONS = [
    name
    for name, parameter in inspect.signature(NoiseRecorder).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]
# A gradient that is already in .grad can be read, but not taken apart into its examples' terms.
_PLAIN_PASSES = {"method": "loop", "reference": "draws"}
# The module, the class if any, and the function through which a tracker is written to.
_TRACKER_INLETS = (
    ("mlflow", None, "log_metric"),
    ("mlflow", None, "log_metrics"),
    ("tensorboardX.writer", "FileWriter", "add_event"),
    ("torch.utils.tensorboard.writer", "FileWriter", "add_event"),
    ("wandb", None, "log"),
    ("wandb.sdk.wandb_run", "Run", "log"),
)


class Step(ABC):
    """A framework's training step, as the ``forward`` of a capture."""

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Tensor, None]:
        return next(self.micro_losses(model, [batch])), None

    @abstractmethod
    def micro_losses(self, model: nn.Module, micro_batches: Sequence[Any]) -> Iterator[Tensor]:
        """Each micro-batch's loss, weighted as the framework weights it."""


class Training(ABC):
    """One call of a framework's ``fit`` or ``train``, as it is at this moment."""

    model: nn.Module

    @property
    @abstractmethod
    def loader(self) -> Any: ...

    @property
    @abstractmethod
    def accumulation_steps(self) -> int: ...

    @property
    @abstractmethod
    def scaler(self) -> Any: ...

    @property
    @abstractmethod
    def optimizer(self) -> Any:
        """Raises ValueError unless there is exactly one."""

    @property
    def has_loggers(self) -> bool:
        return True

    @property
    @abstractmethod
    def backward_hook(self) -> str:
        """The name of a method of the user's that takes part in the backward pass, if any."""

    @abstractmethod
    def step(self, n_micro_batches: int, loss_scale: float) -> Step:
        """Raises ValueError if the framework's own step cannot be measured."""

    @abstractmethod
    def measuring(self, n_micro_batches: int, *, is_own_step: bool) -> AbstractContextManager[Any]:
        """The context of a capture: training's precision and mode, with its logs silenced."""

    @abstractmethod
    def log(self, scalars: Scalars, step: int) -> None: ...

    def collate_fn(self) -> Any:
        """What makes a batch of examples like the training set's."""
        is_collating = isinstance(self.loader, DataLoader) and self.loader.batch_sampler is not None
        return self.loader.collate_fn if is_collating else default_collate


class Runs:
    """A callback's arguments, and a recorder for each run that it has seen."""

    def __init__(self, loss_fn: LossFn | None, data: Any, options: Mapping[str, Any]) -> None:
        self._request = _Request(loss_fn, data, options)
        self._recorders: list[_Recorder] = []
        self._last_step: int | None = None
        self._last_model: nn.Module | None = None

    def begin(self, training: Training, step: int) -> None:
        """Raises for arguments that do not suit ``training``, which is about to start at ``step``."""
        if self._continues(training, step):
            _, options = self._request.resolved(training)
            with_defaults(self._request.loss_fn, options)  # for its errors
            self._recorders[-1].training = training
            if step == 0:  # a second attempt, as after a batch size that did not fit
                self._last_step = None
        else:
            self.end()  # the last training may have ended in an error
            earlier = self._recorders[: self._n_runs]
            self._recorders = [*earlier, _Recorder(self._request, training, run=len(earlier) + 1)]
            self._last_step = None
        self._last_model = training.model

    def end(self) -> None:
        """Let go of the trainer, and so of its optimizer and its loader's workers."""
        for recorder in self._recorders:
            recorder.training = None

    def reach(self, step: int) -> None:
        """The weights are those after ``step`` optimizer steps. Only the first call counts."""
        if step != self._last_step:
            self._last_step = step
            self._recorders[-1].step(step)

    def to_dataset(self, run: int | None) -> xr.Dataset:
        return chosen_run(self._recorders[: self._n_runs], run).to_dataset()

    @property
    def _n_runs(self) -> int:
        """A training that ended before its first step does not count."""
        return sum(recorder.has_seen_a_step for recorder in self._recorders)

    def _continues(self, training: Training, step: int) -> bool:
        if self._last_model is None or step != self._last_step:
            return False
        return _have_same_weights(self._last_model, training.model)


class _Request:
    """The arguments of a callback, and what they mean for a training."""

    def __init__(self, loss_fn: LossFn | None, data: Any, options: Mapping[str, Any]) -> None:
        for name in options:
            choice("option", name, dict.fromkeys([*_RECORDER_OPTIONS, *DEFAULT_OPTIONS]))
        self.loss_fn = loss_fn
        self.for_recorder = {name: options[name] for name in _RECORDER_OPTIONS if name in options}
        self._data = data
        self._options = {name: options[name] for name in options if name not in _RECORDER_OPTIONS}
        self._accumulates_as_trained = options.get("accumulate") is True
        self._preconditions_as_trained = options.get("precondition") is True
        for name in ("accumulate", "precondition"):
            if isinstance(options.get(name), bool):
                del self._options[name]
        self.is_own_step = loss_fn is None and options.get("forward") is None
        self._require_consistent()

    def _require_consistent(self) -> None:
        checked_schedule(self.for_recorder.get("every"), self.for_recorder.get("overhead"))
        as_tracker(self.for_recorder.get("log"))
        checked = with_defaults(self.loss_fn, self._options)
        if self._accumulates_as_trained and checked.batch_sizes is not None:
            raise ValueError(
                "accumulate=True takes the batch size from the trainer. Leave out batch_size, or "
                "give the number of micro-batches, as in batch_size=128, accumulate=4."
            )

    def optimizer(self, training: Training) -> Any:
        """The one whose scaling is measured, if any."""
        if self._preconditions_as_trained:
            return training.optimizer
        return self._options.get("precondition")

    def resolved(self, training: Training) -> tuple[Any, dict[str, Any]]:
        """The data and the keywords of a capture of ``training`` as it is now."""
        data: Any = _single(training.loader) if self._data is None else self._data
        options = {**self._options, **self._batching(training, data)}
        options["precondition"] = self.optimizer(training)
        scaler = self.for_recorder.get("scaler", training.scaler)
        if hasattr(scaler, "get_scale"):
            options["loss_scale"] = scaler.get_scale()
        if self.is_own_step:
            options["forward"] = training.step(options["accumulate"], options.get("loss_scale", 1))
            if training.backward_hook:
                options |= _plain_passes(options, training.backward_hook)
        return _with_collate_fn(data, training), options

    def _batching(self, training: Training, data: Any) -> dict[str, Any]:
        n_loader_batches = training.accumulation_steps if self._accumulates_as_trained else 1
        n_micro_batches = self._options.get("accumulate", n_loader_batches)
        yields_batches = (as_stream(data) or law_of(data)).yields_batches
        if self._options.get("batches") is not None or yields_batches:
            return {"accumulate": n_micro_batches}
        batch_size = self._options.get("batch_size")
        if batch_size is None:
            loader = data if isinstance(data, DataLoader) else training.loader
            batch_size = n_loader_batches * _batch_size(loader)
        if (np.asarray(batch_size) % n_micro_batches).any():
            raise ValueError(
                f"accumulate={n_micro_batches} does not divide the batch size {batch_size}. For "
                "the optimizer's batch, pass accumulate=True."
            )
        return {"accumulate": n_micro_batches, "batch_size": batch_size}


class _Recorder(NoiseRecorder):
    """Asks the training anew at each measurement: its loader and accumulation may have changed."""

    def __init__(self, request: _Request, training: Training, run: int) -> None:
        self.training: Training | None = training
        self.has_seen_a_step = False
        self._request = request
        keywords = in_own_folder({"log": self._log_in_training, **request.for_recorder}, run)
        data, options = request.resolved(training)
        super().__init__(training.model, request.loss_fn, data, **options, **keywords)
        self._data = None  # these would keep the trainer alive
        self._options = {}

    def step(self, step: int | None = None) -> None:
        self.has_seen_a_step = True
        super().step(step)

    def _log_in_training(self, scalars: Scalars, step: int) -> None:
        assert self.training is not None
        self.training.log(scalars, step)

    def _has_tracker(self) -> bool:
        assert self.training is not None
        is_heard = "log" in self._request.for_recorder or self.training.has_loggers
        return is_heard and super()._has_tracker()

    def _optimizer(self) -> Any:
        assert self.training is not None
        return self._request.optimizer(self.training)

    def _capture(self, **keywords: Any) -> xr.Dataset:
        training = self.training
        assert training is not None
        data, options = self._request.resolved(training)
        data = self._readable(data, options)
        context = training.measuring(options["accumulate"], is_own_step=self._request.is_own_step)
        with _muted_trackers(), context:
            return capture_noise(training.model, self._request.loss_fn, data, **options | keywords)


def _single(loader: Any) -> DataLoader:
    if not isinstance(loader, DataLoader):
        raise ValueError(
            f"Batches are drawn from one DataLoader, and the trainer has a {type(loader).__name__}: "
            "several loaders, or another iterable. Give the callback data= whose batches are "
            "those that the training step takes."
        )
    return loader


def _with_collate_fn(data: Any, training: Training) -> Any:
    """Examples are collated as the training set's are."""
    stream = None if isinstance(data, DataLoader) else as_stream(data)
    if stream is not None:
        return stream if stream.yields_batches else replace(stream, collate=training.collate_fn())
    collate_fn = training.collate_fn() if _is_dataset(data) else default_collate
    return data if collate_fn is default_collate else DataLoader(data, collate_fn=collate_fn)


def _is_dataset(data: Any) -> bool:
    """Whether ``data`` is a set of examples that are still to be collated."""
    is_table = hasattr(data, "column_names")  # of Hugging Face's `datasets`
    return (isinstance(data, Dataset | Sequence) or is_table) and not is_arrays(data)


def _batch_size(loader: Any) -> int:
    size = getattr(loader, "batch_size", None)
    with suppress(ValueError):  # a loader with an unknown law may still have a size
        size = (as_stream(loader) or law_of(loader)).batch_size or size
    if not isinstance(size, int):
        raise ValueError(
            "The trainer's loader has no one batch size. Give the callback batch_size=."
        )
    return size


def _plain_passes(options: Mapping[str, Any], hook: str) -> dict[str, str]:
    asked = {name: options.get(name, "auto") for name in _PLAIN_PASSES}
    is_possible = all(asked[name] in ("auto", value) for name, value in _PLAIN_PASSES.items())
    if options.get("spectrum") or not is_possible:
        raise ValueError(
            f"Your {hook} may change the gradient, so each batch must run through it. Leave "
            "method, reference and spectrum at their defaults, or give the callback a forward=."
        )
    return _PLAIN_PASSES


def _have_same_weights(one: nn.Module, other: nn.Module) -> bool:
    if one is other:
        return True
    ones = dict(one.named_parameters())
    others = dict(other.named_parameters())
    return ones.keys() == others.keys() and all(
        not weight.is_meta and torch.equal(weight.cpu(), others[name].cpu())
        for name, weight in ones.items()
    )


def already_differentiated(loss: Tensor) -> Tensor:
    """The value of a loss whose gradient is in ``.grad``. Its backward pass adds nothing."""
    return loss.detach().clone().requires_grad_().clone()


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a method that would write to a tracker, a file or the screen."""


@contextmanager
def replaced(holder: Any, **values: Any) -> Iterator[None]:
    """Give an object other attributes of its own, which may hide its methods."""
    with ExitStack() as undo:
        for name, value in values.items():
            if name in vars(holder):
                undo.callback(setattr, holder, name, vars(holder)[name])
            else:
                undo.callback(vars(holder).pop, name, None)
            setattr(holder, name, value)
        yield


@contextmanager
def _muted_trackers() -> Iterator[None]:
    """Drop what this thread sends to the trackers that have been imported."""
    with ExitStack() as stack:
        for module_name, class_name, function_name in _TRACKER_INLETS:
            module = sys.modules.get(module_name)
            holder = module if class_name is None else getattr(module, class_name, None)
            if function_name in getattr(holder, "__dict__", ()):
                muted = _for_other_threads(vars(holder)[function_name])
                stack.enter_context(replaced(holder, **{function_name: muted}))
        yield


def _for_other_threads(function: Callable[..., Any]) -> Callable[..., Any]:
    muted_thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == muted_thread else function(*args, **kwargs)

    return call


def autocast_of(context: AbstractContextManager[Any], device: torch.device) -> torch.autocast:
    """The autocast that ``context`` sets, without whatever else it does."""
    with context:
        is_enabled = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type)
    return torch.autocast(device.type, dtype, enabled=is_enabled)


@contextmanager
def outside_autocast(device: torch.device) -> Iterator[None]:
    """Run as if no autocast had been entered, for a framework that enters its own.

    Disabling is not enough. Torch keeps cast weights until the outermost autocast ends, so a weight
    that a step changes in place would go on being used with its earlier values.
    """
    with torch.autocast(device.type, enabled=False), ExitStack() as undo:
        depth = torch.autocast_increment_nesting() - 1
        torch.autocast_decrement_nesting()
        for _ in range(depth):
            torch.autocast_decrement_nesting()
            undo.callback(torch.autocast_increment_nesting)
        yield
