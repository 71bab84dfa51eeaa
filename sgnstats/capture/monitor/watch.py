"""Watch one step of training on one rank: from its first forward pass to the optimizer's update."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from sgnstats.capture import listeners
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.journal import in_words
from sgnstats.capture.monitor.batch import possible_batches
from sgnstats.capture.monitor.calls import Call, Calls, data_calls
from sgnstats.capture.monitor.grads import Grads
from sgnstats.capture.monitor.halves import Halves
from sgnstats.capture.monitor.passes import Again, Lessons, Pass
from sgnstats.capture.monitor.reductions import apparent_loss_scale, are_only_added
from sgnstats.capture.monitor.share import MicroBatch, Share
from sgnstats.capture.monitor.sites import BATCH_NORM
from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example.nodes import (
    Node,
    is_leaf,
    overload,
    upstream,
)
from sgnstats.capture.preconditioner import Preconditioner
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.graph import has_cross_entropy

NOT_SEEN = (
    "no backward pass through the model was seen. The gradient must come from loss.backward(), and "
    "not from torch.autograd.grad or torch.func"
)
NOT_ZEROED = "the gradients were not zeroed before this step, so they hold earlier batches too"
_MOST_RESTARTS = 64  # without an update, after which the optimizer is taken to be out of use


@dataclass(frozen=True, kw_only=True)
class Subject:
    model: nn.Module
    batch_dim: int | None
    preconditioner: Preconditioner | None
    lessons: Lessons
    has_batch_norm: bool
    reads_tokens: bool


class Watch:
    """A listener. Gradients that are zeroed before the update are forgotten, as in training."""

    def __init__(self, subject: Subject, parameters: Parameters, *, may_give_way: bool) -> None:
        self.parameters = parameters
        self.has_given_way = False
        self._subject = subject
        self._grads = Grads(parameters.tensors, subject.preconditioner)
        self._may_give_way = may_give_way
        self._calls = Calls(
            subject.model,
            keeps_batch=subject.has_batch_norm,
            on_evaluation=weakref.WeakMethod(self._give_way),
        )
        self._attachments = ExitStack()
        weakref.finalize(self, _let_go, self._attachments)
        self._running: Pass | None = None
        self._n_restarts = 0
        self._restart()

    def _restart(self) -> None:
        self._passes: list[Pass] = []
        self._micro_batches: list[MicroBatch] = []
        self._seen_calls: WeakSet[Call] = WeakSet()
        self._n_calls = 1
        self._apparent_scale = 1.0
        self._halves: Halves | str = ""
        self._error: Exception | None = None
        # Of .grad after the last pass, by parameter: as it is, and preconditioned.
        self._squares: np.ndarray | None = None
        self._facts: dict[str, Any] = {}

    @property
    def process_group(self) -> Any:
        return self._calls.process_group

    def attach(self) -> None:
        self._calls.hook(self._attachments)
        if self._subject.lessons.is_compiled:
            self._attachments.enter_context(torch.compiler.set_stance("force_eager"))

    def detach(self) -> None:
        self._attachments.close()

    def _give_way(self) -> None:
        """Training may be over, and a compiled model must not go on running uncompiled."""
        if self._may_give_way and self._subject.lessons.is_compiled and not self._passes:
            self.has_given_way = True
            listeners.stop(self)

    @contextmanager
    def around_backward(self, roots: Any) -> Iterator[None]:
        is_outermost = not self._calls.is_in_backward
        with ExitStack() as hooks:
            with self._noting_errors():
                nodes = _nodes(roots)
                if self._running is not None:
                    self._running.watch(nodes, (), self._leaves(), hooks)
                elif is_outermost:
                    self._begin(nodes, hooks)
            self._calls.is_in_backward = True
            try:
                yield
            finally:
                running = self._running
                if is_outermost:
                    self._calls.is_in_backward = False
                    self._calls.depth = 0  # an interrupt may have skipped the hook after a call
                    self._running = None
        if is_outermost and running is not None:
            with self._noting_errors():
                self._end(running)
        if is_outermost and (running is not None or self._error is not None):
            with self._noting_errors():
                plain = self._grads.squares()
                is_scaled = self._subject.preconditioner is not None
                scaled = self._grads.squares(is_scaled=True) if is_scaled else plain
                self._squares = np.array([plain, scaled])

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = self._error or error.with_traceback(None)

    def _leaves(self) -> Parameters:
        """Under FSDP, the graph holds the gathered parameters and the optimizer their shards."""
        gathered = self._calls.gathered
        tensors = [gathered.get(id(tensor), tensor) for tensor in self.parameters.tensors]
        return replace(self.parameters, tensors=tensors) if gathered else self.parameters

    def _begin(self, nodes: list[Node], hooks: ExitStack) -> None:
        subject = self._subject
        leaves = self._leaves()
        outputs = {node: found for node in nodes if (found := self._calls.outputs_at(node))}
        ends = (internals.leaf_tensor(node) for node in nodes if is_leaf(node))
        if not outputs and not any(id(tensor) in leaves.places for tensor in ends):
            return  # another model's pass
        is_zeroed = self._grads.are_zeroed()
        if is_zeroed and self._squares is not None and self._squares[0].any():
            self._restart()
            self._n_restarts += 1
            if self._n_restarts > _MOST_RESTARTS:
                self.has_given_way = True
                listeners.stop(self)
        if not is_zeroed and self._squares is None:
            raise NotApplicable(NOT_ZEROED)
        self._require_eager(nodes, is_blind=not self._calls.has_been_called)
        if self._error is not None:
            return
        calls = data_calls(output for found in outputs.values() for output in found)
        if any(call in self._seen_calls for call in calls):
            raise NotApplicable(
                "one forward pass has several backward passes. Add their losses first"
            )
        batches = possible_batches(calls, subject.model, subject.batch_dim)
        running = Pass(self.parameters, batches, subject.lessons, self._grads.factors)
        survey = running.watch(nodes, outputs, leaves, hooks)
        self._running = running
        self._seen_calls.update(calls)
        self._n_calls = len(calls) if are_only_added(calls, survey.reductions, outputs) else 1
        self._apparent_scale = apparent_loss_scale(nodes[-1])
        self._facts = {
            "autocast": calls[0].autocast and str(calls[0].autocast).removeprefix("torch."),
            "loss": has_cross_entropy(nodes) and "cross-entropy",
        }
        if not self._passes and self._calls.keeps_batch:
            try:
                self._halves = Halves.of(nodes, outputs, running.batch)
            except Exception as error:
                self._halves = _in_words(error)

    def _require_eager(self, nodes: list[Node], *, is_blind: bool) -> None:
        """Compiled code calls no hook. Nor has a forward pass that ran before the monitor was made."""
        lessons = self._subject.lessons
        if lessons.is_compiled:
            return
        custom = (overload(node) for node in nodes if isinstance(node, BackwardCFunction))
        has_compiled_node = any(name.startswith("CompiledFunction") for name in custom)
        lessons.is_compiled = has_compiled_node or (is_blind and lessons.was_blind)
        lessons.was_blind = is_blind
        if has_compiled_node or is_blind:
            raise Again

    def _end(self, finished: Pass) -> None:
        finished.finish()
        if finished.arrived:
            if self._passes and all(finished.arrived.isdisjoint(p.arrived) for p in self._passes):
                raise NotApplicable("each backward pass of a step reaches other parameters")
            self._passes.append(finished)
            self._micro_batches.append(self._micro_batch(finished))

    def share(self, n_ranks: int, loss_scale: float, scale_left: float) -> Share | str | None:
        """What this rank has seen, or why nothing; None if the next step should be tried.

        ``scale_left`` is the part of the loss scale that is still in ``.grad``.
        """
        if self.has_given_way or isinstance(self._error, Again):
            return None
        if self._error is not None:
            return _in_words(self._error)
        if not self._passes or self._squares is None:
            return NOT_SEEN
        n_copies = self._grads.n_copies(n_ranks)
        before, scaled = self._squares / n_copies
        after = self._grads.squares() / n_copies
        if loss_scale == 1 and after.sum() * self._apparent_scale**2 <= 1.001 * before.sum():
            loss_scale = self._apparent_scale  # it was taken out, but not by a GradScaler's step
        share = Share(
            micro_batches=self._micro_batches,
            squares=scaled,
            square_before_clipping=before.sum(),
            square_after_clipping=after.sum() / scale_left**2,
            loss_scale=loss_scale,
            facts={name: value for name, value in self._facts.items() if value},
        )
        is_alone = n_ranks == 1 and len(self._passes) == 1
        if is_alone and self._passes[0].mixing == {BATCH_NORM} and np.isfinite(scaled).all():
            return replace(share, halves=self._squares_of_halves(share.is_summed))
        return share

    def _squares_of_halves(self, is_summed: bool) -> np.ndarray | str:
        if isinstance(self._halves, str):
            return self._halves or "the model normalises over the batch without a BatchNorm module"
        if self._calls.gathered:
            return "the parameters are sharded"
        try:
            squares = self._halves.squares(
                self.parameters, self._grads.factors, self._passes[0].penalties, is_summed=is_summed
            )
        except Exception as error:
            return _in_words(error)
        return squares.cpu().double().numpy()

    def _micro_batch(self, finished: Pass) -> MicroBatch:
        batch = finished.batch
        n_tokens = batch.n_tokens() if self._subject.reads_tokens else None
        return MicroBatch(
            squares=self._by_parameter(finished.squares, batch.n),
            batch_squares=self._by_parameter(finished.batch_squares, 1)[0],
            keys=batch.keys().numpy(),
            n_tokens=None if n_tokens is None else int(n_tokens),
            refusals=finished.refusals,
            frozen={i for i, t in enumerate(self.parameters.tensors) if not t.requires_grad},
            n_calls=self._n_calls,
            mixing=finished.mixing,
            weights=finished.weights(),
        )

    def _by_parameter(self, columns: dict[int, Tensor], n_rows: int) -> np.ndarray:
        table = np.zeros((n_rows, len(self.parameters.tensors)))
        if columns:
            stacked = torch.stack(list(columns.values())).reshape(len(columns), n_rows)
            table[:, list(columns)] = stacked.T.cpu().numpy()
        return table


def _let_go(attachments: ExitStack) -> None:
    """For a monitor that is dropped while it waits for a step."""
    attachments.close()
    listeners.unwrap_if_unheard()


def _nodes(roots: Any) -> list[Node]:
    """All nodes of a backward pass, operands before their users."""
    listed = [roots] if isinstance(roots, Tensor | GradientEdge) else roots
    if not isinstance(listed, Sequence):  # an iterator is the backward pass's to use up
        return []
    starts = [root.grad_fn if isinstance(root, Tensor) else root.node for root in listed]
    return list(dict.fromkeys(node for start in starts for node in upstream(start)))


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, NotApplicable) else in_words(error)
