"""A model, a loss and a source of examples: the user's own forward and backward pass on a batch."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from sgnstats.capture import ranks
from sgnstats.capture.backward import Backward, Out
from sgnstats.capture.data.batches import filled
from sgnstats.capture.data.datasets import through_subsets
from sgnstats.capture.data.laws import Law, law_of
from sgnstats.capture.data.prefetch import Reader
from sgnstats.capture.data.source import Source, Use
from sgnstats.capture.data.sources import as_source
from sgnstats.capture.data.tensors import is_arrays
from sgnstats.capture.errors import MissingInternal
from sgnstats.capture.isolation import Isolation, Owner
from sgnstats.capture.isolation.recurrent import recurrent_as_on_host
from sgnstats.capture.isolation.settings import eager_and_exact
from sgnstats.capture.isolation.twins import Substitution, twinned
from sgnstats.capture.options import Options
from sgnstats.capture.parameters import Parameters, Slots, select
from sgnstats.capture.trace import internals
from sgnstats.tensors.devices import has_float64, wide_type

LossFn = Callable[[Any, Any], Tensor]
Forward = Callable[[nn.Module, Any], Any]  # gives (output, target), or the loss alone
Key = tuple[int, ...]  # seeds a pass
_WIDE_LOSS_WIDTH = 4096  # wider outputs (vocabularies) would double in memory


@runtime_checkable
class WeighsMicroBatches(Protocol):
    """A ``forward`` that knows how its framework accumulates gradients."""

    def micro_losses(self, model: nn.Module, micro_batches: Sequence[Any]) -> Iterator[Tensor]:
        """Each micro-batch's loss, weighted so that the gradients are simply added."""


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What is measured, as the user gave it."""

    model: nn.Module
    loss_fn: LossFn | None
    data: Any
    forward: Forward | None


@dataclass(kw_only=True)
class Problem:
    model: nn.Module
    loss_fn: LossFn | None
    forward: Forward
    source: Source
    reader: Reader
    law: Law
    parameters: Parameters
    originals: list[Tensor]  # the same as the optimizer knows them, also where twins stand in
    isolation: Isolation
    substitution: Substitution | None  # where twins stand in for the parameters
    backward: Backward
    autocast: torch.dtype | None  # in force where the capture was called
    loss_scale: float
    accumulate: int  # micro-batches in a batch
    adds_micro_batches: bool  # and does not average them
    widens_loss: bool  # whether the criterion runs in float64
    most_examples: int = sys.maxsize  # in one pass; a micro-batch's, if memory allows no more

    @property
    def device(self) -> torch.device:
        return self.parameters.tensors[0].device

    @property
    def dtype(self) -> torch.dtype:
        """The type in which gradients are combined: float32 or better."""
        wide = any(p.dtype.to_real() == torch.float64 for p in self.parameters.tensors)
        return torch.float64 if wide else torch.float32

    @cached_property
    def wide(self) -> torch.dtype:
        """The type of sums over many gradients: float64, where the device has it."""
        return wide_type(self.device)

    @cached_property
    def is_half(self) -> bool:
        """Whether autocast is on, or a parameter is held in half precision."""
        sizes = (p.dtype.to_real().itemsize for p in self.parameters.tensors)
        return self.autocast is not None or min(sizes) < 4

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    @contextmanager
    def fresh_pass(self, key: Key = (0,)) -> Iterator[None]:
        """The context of one run of the user's code, from the state in which it was found."""
        with self.isolation.fresh_pass(key), self.substitution or nullcontext():
            yield

    @contextmanager
    def continued_pass(self) -> Iterator[None]:
        """The context for more work on a pass whose graph has been kept."""
        with self.isolation.guarded(), self.substitution or nullcontext():
            yield

    def fetch(self, positions: Tensor) -> Any:
        return self.reader.fetch(positions)

    def _precision(self) -> AbstractContextManager[Any]:
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.autocast, cache_enabled=False)

    def outputs(self, batch: Any) -> tuple[Any, Any]:
        with self._precision():
            result = self.forward(self.model, batch)
        return _loss_and_target(result) if self.loss_fn is None else _output_and_target(result)

    def _is_small_and_single(self, output: Any) -> bool:
        return (
            isinstance(output, Tensor)
            and output.dtype == torch.float32
            and output.shape[1:].numel() <= _WIDE_LOSS_WIDTH
        )

    def steadies_softmax(self, output: Any) -> bool:
        """Whether the criterion is a cross-entropy whose gradient keeps its digits at any fit."""
        is_logits = type(self.loss_fn) is nn.CrossEntropyLoss and self._is_small_and_single(output)
        return is_logits and (self.widens_loss or (output.ndim > 1 and not self.is_half))

    def criterion(self, output: Any, target: Any) -> Tensor:
        """In float32, softmax - 1 has few correct digits once the model is confident."""
        if self.widens_loss and self._is_small_and_single(output):
            output = output.double()
            if isinstance(target, Tensor) and target.is_floating_point():
                target = target.double()
        elif self.steadies_softmax(output):
            # The loss stays the same. Its slope in the largest logit becomes minus the sum of the
            # other slopes, which has all its digits.
            output = output - output.max(1, keepdim=True).values
        if self.loss_fn is None:
            return _own_loss(output)
        with self._precision():
            return _one_number(self.loss_fn(output, target))

    def loss(self, positions: Tensor) -> Tensor:
        return self.criterion(*self.outputs(self.fetch(positions)))

    def gradient(
        self, positions: Tensor, out: Out, key: Key = (0,), *, magnified: float = 1
    ) -> Tensor:
        """Write to ``out`` the gradient of one forward and backward pass. Returns the loss.

        The backward pass runs on ``magnified`` times the loss, and that factor is taken out again.
        """
        with self.fresh_pass(key):
            return self.gradient_of(lambda: [self.loss(positions)], out, magnified=magnified)

    def batch_gradient(
        self, micro_batches: Sequence[Tensor], out: Out, key: Key, *, magnified: float = 1
    ) -> Tensor:
        """Like :meth:`gradient`, for a batch as training runs it."""
        if not micro_batches:  # Poisson sampling drew nobody
            nothing = self.empty().fill_(torch.nan)
            return self.gradient_of(lambda: [nothing], out)
        if self.accumulate == 1:
            return self.gradient(micro_batches[0], out, key, magnified=magnified)
        with self.fresh_pass(key):
            return self.gradient_of(
                lambda: self._micro_losses(micro_batches), out, magnified=magnified
            )

    def micro_batches(self, batch: np.ndarray) -> list[Tensor]:
        """The parts of a row of positions that may be padded."""
        parts = map(filled, np.array_split(batch, self.accumulate))
        return [self.source.index(part) for part in parts if len(part)]

    def micro_weights(self, parts: Sequence[Tensor]) -> list[float]:
        n_examples = sum(map(len, parts))
        return [1 if self.adds_micro_batches else len(part) / n_examples for part in parts]

    def _micro_losses(self, parts: Sequence[Tensor]) -> Iterator[Tensor]:
        if isinstance(self.forward, WeighsMicroBatches):
            yield from self.framework_losses([self.fetch(part) for part in parts])
            return
        for part, weight in zip(parts, self.micro_weights(parts), strict=True):
            yield self.loss(part) * weight

    def framework_losses(self, micro_batches: Sequence[Any]) -> Iterator[Tensor]:
        assert isinstance(self.forward, WeighsMicroBatches)
        losses = self.forward.micro_losses(self.model, micro_batches)
        for _ in micro_batches:
            with self._precision():
                loss = next(losses)
            yield _one_number(loss)

    def gradient_of(
        self,
        losses: Callable[[], Iterable[Tensor]],
        out: Out,
        *,
        magnified: float = 1,
        retain: bool = False,
    ) -> Tensor:
        """Within a pass, write the summed gradient of ``losses()`` to ``out``. Returns their sum."""
        scale = self.loss_scale * magnified
        total: Any = None
        with self.backward.accumulating():
            for loss in losses():
                self.backward.run(loss if scale == 1 else loss * scale, retain=retain)
                total = loss.detach() if total is None else total + loss.detach()
            self.backward.collect(out)
        if scale != 1 and isinstance(out, list):
            out[:] = [part.to(self.dtype) / scale for part in out]
        elif scale != 1 and not isinstance(out, list):
            (out.row if isinstance(out, Slots) else out).div_(scale)
        return total


def _output_and_target(result: Any) -> tuple[Any, Any]:
    """What ``forward`` has returned for a ``loss_fn``."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"With a loss_fn, forward must return a pair (output, target), got "
            f"{type(result).__name__}. For example: forward=lambda model, batch: "
            "(model(batch[0]), batch[1]). If forward returns the loss itself, pass loss_fn=None."
        )
    return result[0], result[1]


def _loss_and_target(result: Any) -> tuple[Any, Any]:
    """What ``forward`` has returned where there is no ``loss_fn``."""
    if not isinstance(result, tuple | list):
        return result, None
    if len(result) == 2:
        loss, target = result
        may_be_loss = isinstance(target, Tensor) and target.ndim == 0 and target.requires_grad
        if target is loss or not may_be_loss:
            return loss, target
    raise TypeError(
        f"forward returned {len(result)} values, and it is not clear which is the loss. Return the "
        "loss alone, as in forward=lambda model, batch: model(*batch)[1] for (logits, loss)."
    )


def _own_loss(output: Any) -> Tensor:
    advice = (
        "With loss_fn=None, the model or forward must return the loss, or a mapping that holds it "
        "under 'loss'; a Hugging Face model does so if the batch has labels."
    )
    return _one_number(output.get("loss") if isinstance(output, Mapping) else output, advice)


def _one_number(loss: Any, advice: str = "Use a loss_fn with reduction='mean' or 'sum'.") -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"The loss must be one number, got {got}. {advice}")
    return loss.reshape(()) if loss.ndim else loss


def _global_hooks() -> list[Any]:
    try:
        return internals.global_module_hooks()
    except MissingInternal:
        return []


def is_stock_criterion(loss_fn: LossFn | None) -> bool:
    return type(loss_fn).__module__ == nn.MSELoss.__module__


def _takes_float64(loss_fn: LossFn | None) -> bool:
    """Whether the criterion is one of torch's, and so the same function in any precision."""
    is_stock = is_stock_criterion(loss_fn)
    return is_stock and isinstance(loss_fn, nn.Module) and not list(loss_fn.buffers())


def data_roots(data: Any) -> list[Any]:
    """Arrays need no watching, since a batch is a copy of their rows."""
    return [] if is_arrays(data) else [data]


def watched_source(
    data: Any,
    isolation: Isolation,
    like: Tensor,
    dtype: torch.dtype | None,
    options: Options,
    use: Use | None = None,
) -> tuple[Source, Law]:
    """Choosing a source may read the first example, and so run the data set's own code."""
    law = law_of(data)
    dataset = data.dataset if isinstance(data, DataLoader) else data
    isolation.watch_examples(through_subsets(dataset, [0]))
    budget = options.budget_on(like.device)
    with isolation.guarded():
        source = as_source(data, like, dtype, budget, options.neighbours, law.ids, use)
    isolation.watch({Owner.DATA: source.exposed()})
    if source.has_read_examples:
        isolation.learn()
    return source, law


@contextmanager
def isolated_problem(
    subject: Subject, options: Options, dtype: torch.dtype | None, *, with_twins: bool
) -> Iterator[Problem]:
    """The problem in the model's own precision or in ``dtype``. Nothing done with it lasts."""
    originals = select(subject.model, options.parameters, options.group_by).tensors
    device = originals[0].device
    is_mixed = torch.is_autocast_enabled(device.type)
    autocast = torch.get_autocast_dtype(device.type) if is_mixed else None
    modules = [part for part in (subject.model, subject.loss_fn) if isinstance(part, nn.Module)]
    with ExitStack() as stack:
        stack.enter_context(eager_and_exact(device))
        # A device's backward pass would run in another thread, and be waited for in each draw.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(recurrent_as_on_host(modules, device))
        substitution = None
        if with_twins or dtype is not None:
            substitution = stack.enter_context(twinned(modules, device, widen=dtype is not None))
        isolation = stack.enter_context(Isolation(device, options.budget))
        isolation.watch(
            {
                Owner.MODEL: [subject.model, subject.loss_fn, subject.forward],
                Owner.DATA: data_roots(subject.data),
                Owner.SCRIPT: _global_hooks(),
            }
        )
        parameters = select(subject.model, options.parameters, options.group_by)
        source, law = watched_source(
            subject.data,
            isolation,
            parameters.tensors[0],
            dtype,
            options,
            Use(subject.model, subject.loss_fn, subject.forward is not None),
        )
        reader = Reader(source, subject.data, isolation, isolation.randomness, options.budget)
        stack.callback(reader.close)
        backward = Backward(
            parameters,
            isolation,
            originals=set(substitution.twins if substitution else ()),
            is_overheard=substitution is None and ranks.is_initialised(),
        )
        yield Problem(
            model=subject.model,
            loss_fn=subject.loss_fn,
            forward=subject.forward or source.forward,
            source=source,
            reader=reader,
            law=law,
            parameters=parameters,
            originals=originals,
            isolation=isolation,
            substitution=substitution,
            backward=backward,
            autocast=autocast,
            loss_scale=options.loss_scale,
            accumulate=options.accumulate,
            adds_micro_batches=getattr(subject.loss_fn, "reduction", None) == "sum",
            widens_loss=_takes_float64(subject.loss_fn) and not is_mixed and has_float64(device),
        )
