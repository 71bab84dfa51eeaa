"""``NoiseMonitor``: the noise of a training run, from training's own backward passes."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xarray as xr
from torch import nn

from sgnstats._checks import choice, count
from sgnstats.capture import listeners, ranks, tokens
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.journal import Journal, in_words
from sgnstats.capture.monitor import surroundings
from sgnstats.capture.monitor.cost import Cost
from sgnstats.capture.monitor.passes import Lessons
from sgnstats.capture.monitor.recording import Recording
from sgnstats.capture.monitor.share import Share
from sgnstats.capture.monitor.step import Step, combined
from sgnstats.capture.monitor.watch import Subject, Watch
from sgnstats.capture.monitor.window import Window
from sgnstats.capture.parameters import GroupBy, Parameters, select, unwrap
from sgnstats.capture.preconditioner import Preconditioner, unwrap_optimizer
from sgnstats.capture.schedule import Every, Schedule
from sgnstats.capture.trace import internals

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_EVERY = 10
_EVERY_WITH_BATCH_NORM = 50  # a measured step then runs its batch a second time


class NoiseMonitor:
    """Watch the gradient noise of a training run. It needs no data, no loss and no call in the loop.

    On a measured step it takes each example's gradient norm, by layer, from training's own backward
    pass. The weights come out bit for bit the same. The batch is all that the optimizer's update
    rests on: every micro-batch of every rank.

    A mistake in the arguments raises. Whatever fails later gives a warning, and training goes on.

    Parameters
    ----------
    model
        The model as it is called in training, with any ``torch.compile``, DDP or FSDP2 on it.
    optimizer
        Its updates count the steps. The model's parameters that it holds are measured.
    every
        Measure the steps that are a multiple of this, or those in a list. By default 10, and 50 for
        a model with BatchNorm.
    window
        The measured steps over which the noise scale and the tail are taken. By default the later
        half of those so far, at least 10 and at most 200.
    precondition
        True measures the gradients as this Adam, AdamW or RMSprop scales them.
    parameters, group_by
        As in :func:`capture_noise`.
    batch_dim
        The axis of the model's first input along which the examples lie. By default 0, unless
        attention or a recurrent layer runs along that axis.
    reduction
        ``"mean"`` or ``"sum"``, to say how the loss joins the examples. By default that is read from
        the loss. It sets the size of ``example_norm``, and changes neither tail nor noise scale.
    folder, resume, log
        As in :class:`NoiseRecorder`.
    start
        The number of the next step. ``resume`` needs it.
    verbose
        False keeps the monitor from saying when it costs much.

    Examples
    --------
    >>> model = nn.Linear(3, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    >>> monitor = NoiseMonitor(model, optimizer)
    >>> for _ in range(25):
    ...     optimizer.zero_grad()
    ...     nn.MSELoss()(model(torch.randn(8, 3)), torch.randn(8, 1)).backward()
    ...     optimizer.step()
    >>> dict(monitor.to_dataset()["example_norm"].sizes)
    {'step': 3, 'example': 8}
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        every: Every | None = None,
        window: int | None = None,
        precondition: bool | torch.optim.Optimizer = False,
        parameters: str | Sequence[str] | None = None,
        group_by: GroupBy = "module",
        batch_dim: int | None = None,
        reduction: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        resume: bool = False,
        start: int | None = None,
        log: Any = None,
        verbose: bool = True,
    ) -> None:
        inner = unwrap(model)
        surroundings.require_supported(model)
        self._optimizer = unwrap_optimizer(optimizer)
        scaling = self._optimizer if precondition is True else precondition
        preconditioner = Preconditioner.of(scaling) if scaling else None
        self._subject = Subject(
            model=inner,
            batch_dim=None if batch_dim is None else count("batch_dim", batch_dim, 0),
            preconditioner=preconditioner,
            lessons=Lessons(is_compiled=any(map(internals.is_compiled, model.modules()))),
            has_batch_norm=any(isinstance(module, _BATCH_NORMS) for module in inner.modules()),
            reads_tokens=tokens.reads_tokens(inner),
        )
        self._patterns = parameters
        self._group_by = group_by
        self._selected: Parameters | None = None
        self._trained: list[int] = []
        if not _is_lazy(inner):
            self._select()  # for its errors
        self._reduction = reduction and choice("reduction", reduction, ["mean", "sum"])
        default = _EVERY_WITH_BATCH_NORM if self._subject.has_batch_norm else _EVERY
        self._schedule = Schedule(default if every is None else every)
        self._step = 0 if start is None else count("start", start, 0)
        settings = {
            "every": self._schedule.period,
            "window": window,
            "preconditioner": preconditioner and preconditioner.name,
        }
        latest = Window(None if window is None else count("window", window, 2))
        self._recording = Recording(Journal(folder, resume=resume, log=log), latest, settings)
        self._recording.resume(start)
        self._cost = Cost(is_quiet=not verbose or ranks.rank() > 0)
        self._process_group = surroundings.process_group(model)
        self._has_met = False
        self._watch: Watch | None = None
        self._is_overdue = False  # whether a step that was due could not be measured, but this can
        self._hooks = [
            self._optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
            self._optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
        ]
        self._watch_if_due()

    @property
    def latest(self) -> dict[str, float]:
        """The scalars that a tracker gets for the last measured step. Empty before the first."""
        return self._recording.window.scalars()

    def to_dataset(self) -> xr.Dataset:
        """What has been measured, with a leading ``step`` dimension."""
        return self._recording.to_dataset()

    def close(self) -> None:
        """Take all hooks off the model and the optimizer. What has been measured stays."""
        for hook in self._hooks:
            hook.remove()
        self._stop_watching()

    def __enter__(self) -> "NoiseMonitor":
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def _select(self) -> Parameters:
        """Frozen ones too, since training may thaw them. It may also add others."""
        held = {id(p) for group in self._optimizer.param_groups for p in group["params"]}
        model = self._subject.model
        trained = [id(p) for p in model.parameters() if id(p) in held]
        if self._selected is None or trained != self._trained:
            self._selected = select(model, self._patterns, self._group_by, among=held)
            self._trained = trained
        return self._selected

    def _watch_if_due(self) -> None:
        is_retry = self._is_overdue
        if not (is_retry or self._schedule.is_due(self._step)):
            return
        preconditioner = self._subject.preconditioner
        is_lazy = self._selected is None and _is_lazy(self._subject.model)
        self._is_overdue = is_lazy or not (preconditioner is None or preconditioner.has_stepped)
        if self._is_overdue:
            return
        try:
            may_give_way = not is_retry and not ranks.is_initialised()
            self._watch = Watch(self._subject, self._select(), may_give_way=may_give_way)
            self._cost.wait_for(self._watch.parameters.tensors[0].device)
            listeners.start(self._watch)
        except Exception as error:
            self._stop_watching()
            self._recording.add_failure(self._step, in_words(error))

    def _stop_watching(self) -> Watch | None:
        watch = self._watch
        self._watch = None
        if watch is not None:
            listeners.stop(watch)
        return watch

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """With a closure, as Lightning passes one, the backward pass is still to come."""
        if self._watch is None:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_update()
            return None

        def closure_then_measure() -> Any:
            loss = closure()
            self._before_update()
            return loss

        if len(args) > 1:
            return (args[0], closure_then_measure, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_measure}

    def _after_step(self, *_: Any) -> None:
        self._stop_watching()  # an optimizer need not call its closure
        self._cost.end_step(is_compiled=self._subject.lessons.is_compiled)
        self._recording.journal.catch_up()
        self._step += 1
        self._watch_if_due()

    def _before_update(self) -> None:
        watch = self._stop_watching()
        if watch is None:
            return
        self._cost.note_measurement()
        try:
            step = self._step_from(self._all_shares(watch), watch.parameters)
        except NotApplicable as cause:
            self._recording.add_failure(self._step, f"{str(cause)[0].upper()}{str(cause)[1:]}.")
        except Exception as error:
            self._recording.add_failure(self._step, in_words(error))
        else:
            self._is_overdue = step is None
            if step is not None:
                self._recording.add(self._step, step)

    def _step_from(self, shares: list[Share | str | None], parameters: Parameters) -> Step | None:
        """None if the next step should be tried in its place."""
        for share in shares:
            if isinstance(share, str):
                raise NotApplicable(share)
        complete = [share for share in shares if isinstance(share, Share)]
        if len(complete) < len(shares) or _has_overflowed(complete):
            return None
        return combined(complete, parameters, self._reduction)

    def _all_shares(self, watch: Watch) -> list[Share | str | None]:
        """Every rank takes part in the exchange, whatever has failed on it."""
        group = self._process_group = self._process_group or watch.process_group
        n_ranks = 1 if group is None else dist.get_world_size(group)
        try:
            scale_left = surroundings.scale_left_in(self._optimizer)
            share = watch.share(n_ranks, surroundings.loss_scale(), scale_left)
        except Exception as error:
            share = in_words(error)
        if n_ranks == 1:
            return [share]
        if not self._has_met and n_ranks == ranks.world_size():
            try:
                ranks.meet()
            except RuntimeError:
                self.close()
                return ["some ranks have no monitor, so this one has stopped. Make one on each"]
            self._has_met = True
        return ranks.gathered(share, group)


def _is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, model.parameters()))


def _has_overflowed(shares: list[Share]) -> bool:
    """A GradScaler's search for its scale says nothing of the noise."""
    return shares[0].loss_scale != 1 and not all(np.isfinite(s.squares).all() for s in shares)
