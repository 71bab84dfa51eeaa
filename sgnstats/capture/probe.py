"""Run the model once under a tape, to propose what holds for it and to learn what it costs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.errors import (
    OUT_OF_MEMORY,
    CannotRestore,
    Diverged,
    NotApplicable,
    NotSeparable,
    StartAgain,
    one_line,
)
from sgnstats.capture.problem import Key, Problem
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.separability import READS_SHAPE, READS_VALUE, Separability
from sgnstats.capture.trace.tape import Tape

RANDOM = "the model or the data is random (dropout, augmentation or neighbour sampling)"
# A prime that few constants are multiples of, so that dividing by the batch's size is recognised.
N_PROBED = 7
_CHUNK_ELEMENTS = 1 << 23  # activations of one chunk of a full pass
_LARGEST_CHUNK = 4096  # examples


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One recorded batch."""

    positions: Tensor
    batch: Any
    tape: Tape
    output: Any
    target: Any
    loss: Tensor


@dataclass(frozen=True)
class KeptForward:
    """On one graph, a forward pass with a row for each training node serves every batch."""

    problem: Problem
    output: Tensor
    target: Tensor

    def gradient(
        self, positions: Tensor, out: Tensor, key: Key = (0,), *, magnified: float = 1
    ) -> Tensor:
        """As :meth:`Problem.gradient`, but only the criterion and the backward pass run."""
        problem = self.problem

        def losses() -> list[Tensor]:
            return [problem.criterion(self.output[positions], self.target[positions])]

        with problem.continued_pass():
            return problem.gradient_of(losses, out, magnified=magnified, retain=True)


Passes = Problem | KeptForward  # what gives the gradient of some examples


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What is known of a problem."""

    coupling: str  # why the loss is not separable, or nothing if it is
    reduction: str | None = None  # "mean" or "sum", once the check has confirmed separability
    is_random: bool = False
    trace: Trace | None = None
    kept: KeptForward | None = None
    only_plain: str = ""  # why nothing but the plain loop may run, if so

    def scale(self, batch_size: int) -> int:
        """The batch gradient over the mean of the batch's per-example gradients."""
        return batch_size if self.reduction == "sum" else 1

    def coupled(self, reason: str) -> "Findings":
        return replace(self, coupling=reason, reduction=None)

    def distrusted(self, reason: str) -> "Findings":
        return replace(self, coupling=reason, reduction=None, only_plain=reason, kept=None)


@contextmanager
def failures_as(kind: type[Exception], what: str) -> Iterator[None]:
    """Turn an error into a reason. The plain pass has run, so it is no fault of the user's code."""
    try:
        yield
    except (NotApplicable, NotSeparable, StartAgain, Diverged, CannotRestore):
        raise
    except torch.OutOfMemoryError:
        raise kind(OUT_OF_MEMORY) from None
    except Exception as error:
        raise kind(f"{what} ({one_line(error)})") from None


def _record(problem: Problem, positions: Tensor, batch: Any, tape: Tape) -> Trace:
    with tape.recording():
        output, target = problem.outputs(batch)
        loss = problem.criterion(output, target)
    return Trace(
        positions=positions, batch=batch, tape=tape, output=output, target=target, loss=loss
    )


def _analysed(problem: Problem, positions: Tensor) -> tuple[Trace, Separability]:
    source = problem.source
    with problem.fresh_pass(), failures_as(NotApplicable, "the model does not run under the tape"):
        batch = problem.fetch(positions)
        try:
            owners = source.owners(batch, len(positions))
        except NotSeparable:  # the audit reports it
            owners = []
        analysis = Separability(len(positions), owners, source.structure(batch))
        tape = Tape([tensor for tensor, _ in owners], analysis.observe)
        return _record(problem, positions, batch, tape), analysis


def probe(problem: Problem, real_batch: Tensor) -> Findings:
    """Analyse a few examples. Raises NotApplicable if the tape cannot be used at all."""
    source = problem.source
    # On one graph a forward pass costs the same for any number of nodes, and is kept.
    n_probed = len(source) if source.one_graph else min(len(source), N_PROBED)
    spread = np.linspace(0, len(source) - 1, n_probed).round()
    try:
        trace, analysis = _analysed(problem, source.index(spread))
    except NotApplicable as reason:
        if str(reason) == OUT_OF_MEMORY:
            raise
        trace, _ = _analysed(problem, real_batch)
        return Findings(coupling="the model does not run at other batch sizes", trace=trace)
    if trace.tape.has_own_generator:
        return Findings(coupling=RANDOM, is_random=True, only_plain=RANDOM)
    kept = None
    try:
        _audit(problem, trace)
        analysis.require_unread(trace.tape.escapes)
        if source.one_graph and all(map(analysis.has_example_rows, (trace.output, trace.target))):
            kept = KeptForward(problem, trace.output, trace.target)
        analysis.require(trace.loss)
        _require_none_ignored(trace)
    except NotSeparable as reason:
        return Findings(coupling=str(reason), trace=trace, kept=kept)
    return Findings(coupling="", trace=trace, kept=kept)


def _audit(problem: Problem, trace: Trace) -> None:
    with problem.continued_pass(), failures_as(NotSeparable, "an example cannot be read alone"):
        problem.source.audit(trace.positions, trace.batch)


def _require_none_ignored(trace: Trace) -> None:
    if trace.tape.ignores_targets:
        raise NotSeparable("ignored targets make the loss's denominator depend on the batch")


def has_hooks(problem: Problem, trace: Trace) -> bool:
    """Whether a hook sees gradients. It may act on rare batches only, which no check would meet."""
    return (
        trace.tape.adds_hooks
        or problem.backward.is_consumed
        or any(
            internals.gradient_hooks(tensor) or internals.accumulation_hooks(tensor)
            for tensor in problem.parameters.tensors
        )
    )


def chunk_size(problem: Problem, probed: Trace, budget: int, extra: int = 0) -> int:
    """How many examples' activations, and ``extra`` entries for each, fit the budget at once."""
    per_example = probed.tape.work.elements / len(probed.positions) + extra
    elements = min(budget // 64, _CHUNK_ELEMENTS * (1 if problem.device.type == "cpu" else 16))
    return int(min(max(elements / max(per_example, 1), 3), _LARGEST_CHUNK))


def even_chunks(problem: Problem, positions: np.ndarray, size: int) -> tuple[Tensor, ...]:
    """Chunks of nearly equal size: one of a single example would meet the user's squeeze()."""
    return problem.source.index(positions).tensor_split(-(-len(positions) // size))


def record_chunk(problem: Problem, probed: Trace, positions: Tensor) -> Trace:
    """Within a pass, record a chunk of a full pass, and require of it what held for the probe.

    These conditions depend on the data, so they must hold on all of it.
    """
    with failures_as(NotSeparable, "the model does not run at other batch sizes"):
        batch = problem.fetch(positions)
        owners = problem.source.owners(batch, len(positions))
        trace = _record(problem, positions, batch, Tape([tensor for tensor, _ in owners]))
    if trace.tape.has_own_generator:
        raise NotSeparable(RANDOM)
    escapes = [escape for escape in trace.tape.escapes if not escape.by_pyg]
    if len(escapes) > sum(not escape.by_pyg for escape in probed.tape.escapes):
        raise NotSeparable(READS_SHAPE if escapes[-1].as_shape else READS_VALUE)
    _audit(problem, trace)
    _require_none_ignored(trace)
    return trace
