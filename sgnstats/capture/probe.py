"""Run the model once under a tape, to propose what holds for it and to learn what it costs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.backward import Out
from sgnstats.capture.data.batches import is_ragged
from sgnstats.capture.data.datasets import PADS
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
from sgnstats.capture.trace.denominators import (
    CLASS_WEIGHTS,
    DIVIDES,
    IGNORES,
    OVER_NODES,
    Denominator,
)
from sgnstats.capture.trace.separability import READS_SHAPE, READS_VALUE, Separability
from sgnstats.capture.trace.tape import Tape, storage
from sgnstats.capture.trees import tensors_in

RANDOM = "the model or the data is random (dropout, augmentation or neighbour sampling)"
# Couplings under which a batch's gradient is still a weighted sum of its examples' own.
UNEVEN = (IGNORES, CLASS_WEIGHTS, OVER_NODES, DIVIDES, PADS)
# A prime that few constants are multiples of, so that dividing by the batch's size is recognised.
N_PROBED = 7
FEWEST_PROBED = 5  # where memory allows no more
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
        self, positions: Tensor, out: Out, key: Key = (0,), *, magnified: float = 1
    ) -> Tensor:
        """As :meth:`Problem.gradient`, but only the criterion and the backward pass run."""
        problem = self.problem

        def losses() -> list[Tensor]:
            return [problem.criterion(self.output[positions], self.target[positions])]

        with problem.continued_pass():
            return problem.gradient_of(losses, out, magnified=magnified, retain=True)


Passes = Problem | KeptForward  # what gives the gradient of some examples


@dataclass(frozen=True, kw_only=True)
class Weighting:
    """How the analysis found the examples' terms to be combined."""

    denominator: Denominator | None  # None if all examples weigh the same
    is_summed: bool


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """Of the first batch's preconditioned gradient in float32, by layer."""

    errors: np.ndarray  # the squared distance between two ways of rounding it
    squares: np.ndarray  # its own squared norm


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What is known of a problem."""

    coupling: str  # why the loss is not separable, or nothing if it is
    reduction: str | None = None  # "mean" or "sum", once the check has confirmed separability
    is_random: bool = False
    trace: Trace | None = None
    kept: KeptForward | None = None
    weighting: Weighting | None = None
    rounding: Rounding | None = None  # where a preconditioner may magnify it
    only_plain: str = ""  # why nothing but the plain loop may run, if so

    @property
    def uneven(self) -> Weighting | None:
        """The weighting, where the loss is not separable and per-example gradients still serve."""
        return self.weighting if self.coupling else None

    @property
    def is_summed(self) -> bool:
        """Whether the loss is known to add its examples' terms."""
        return self.uneven.is_summed if self.uneven else self.reduction == "sum"

    def scale(self, batch_size: int) -> int:
        """The batch gradient over the (weighted) mean of the batch's per-example gradients."""
        return batch_size if self.is_summed else 1

    def coupled(self, reason: str) -> "Findings":
        weighting = self.weighting if reason in UNEVEN else None
        return replace(self, coupling=reason, reduction=None, weighting=weighting)

    def distrusted(self, reason: str) -> "Findings":
        return replace(self.coupled(reason), only_plain=reason, kept=None)


@contextmanager
def failures_as(kind: type[Exception], what: str) -> Iterator[None]:
    """Turn an error into a reason. The plain pass has run, so it is no fault of the user's code."""
    try:
        yield
    except (NotApplicable, NotSeparable, StartAgain, Diverged, CannotRestore):
        raise
    except Exception as error:
        # On Apple's GPUs it is a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError) or "backend out of memory" in str(error):
            raise kind(OUT_OF_MEMORY) from None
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
    few = N_PROBED if problem.most_examples >= N_PROBED else FEWEST_PROBED
    n_probed = len(source) if source.one_graph else min(len(source), few)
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
        unevenness = _unevenness(problem, trace)
        analysis.require_unread(trace.tape.escapes)
        if source.one_graph and all(map(analysis.has_example_rows, (trace.output, trace.target))):
            kept = KeptForward(problem, trace.output, trace.target)
        analysis.require(trace.loss)
    except NotSeparable as reason:
        return Findings(coupling=str(reason), trace=trace, kept=kept)
    is_summed = analysis.summed.get(storage(trace.loss)) == {"sum"}
    weighting = Weighting(denominator=analysis.denominator, is_summed=is_summed)
    coupling = analysis.unevenness or unevenness
    return Findings(coupling=coupling, trace=trace, kept=kept, weighting=weighting)


def _unevenness(problem: Problem, trace: Trace) -> str:
    """What in this batch's data makes its examples uneven. Raises NotSeparable if they vary."""
    try:
        with (
            problem.continued_pass(),
            failures_as(NotSeparable, "an example cannot be read alone"),
        ):
            problem.source.audit(trace.positions, trace.batch)
    except NotSeparable as reason:
        if str(reason) != PADS:
            raise
        return PADS
    return IGNORES if trace.tape.ignores_targets else ""


def has_hooks(problem: Problem, trace: Trace) -> bool:
    """Whether a hook sees gradients. It may act on rare batches only, which no check would meet."""
    return trace.tape.adds_hooks or has_parameter_hooks(problem)


def has_parameter_hooks(problem: Problem) -> bool:
    return problem.backward.is_consumed or any(
        internals.gradient_hooks(tensor) or internals.accumulation_hooks(tensor)
        for tensor in problem.parameters.tensors
    )


def record_batch(problem: Problem, batch: np.ndarray) -> Trace:
    """One forward pass under the tape, without an analysis. Raises NotApplicable if it fails."""
    positions = problem.source.index(batch)
    try:
        with problem.fresh_pass(), failures_as(NotApplicable, "no tape"):
            fetched = problem.fetch(positions)
            return _record(problem, positions, fetched, Tape(tensors_in(fetched)))
    finally:
        problem.isolation.learn()  # a forward pass without its backward pass may leave more behind


def notice_one_graph(problem: Problem, batch: np.ndarray) -> None:
    """Examples may be mere ids, by which ``forward`` picks rows of one pass over a whole graph.

    That is how links and heterogeneous graphs are often trained. One pass then serves all.
    """
    source = problem.source
    if source.one_graph or not source.holds_ids or is_ragged(batch):
        return
    try:
        tape = record_batch(problem, batch).tape
    except NotApplicable:
        return
    of_all = tape.dependent_elements * len(source) / len(batch)
    source.one_graph = (
        tape.picks_shared_rows and of_all <= 20 * tape.work.elements + _CHUNK_ELEMENTS
    )


def chunk_size(problem: Problem, probed: Trace, budget: int, extra: int = 0) -> int:
    """How many examples' activations, and ``extra`` entries for each, fit the budget at once."""
    per_example = probed.tape.work.elements / len(probed.positions) + extra
    elements = min(budget // 64, _CHUNK_ELEMENTS * (1 if problem.device.type == "cpu" else 16))
    return int(min(max(elements / max(per_example, 1), 3), _LARGEST_CHUNK, problem.most_examples))


def even_chunks(problem: Problem, positions: np.ndarray, size: int) -> tuple[Tensor, ...]:
    """Chunks of nearly equal size: one of a single example would meet the user's squeeze()."""
    return problem.source.index(positions).tensor_split(-(-len(positions) // size))


def record_chunk(problem: Problem, findings: Findings, positions: Tensor) -> Trace:
    """Within a pass, record a chunk of a full pass, and require of it what held for the probe.

    These conditions depend on the data, so they must hold on all of it.
    """
    with failures_as(NotSeparable, "the model does not run at other batch sizes"):
        batch = problem.fetch(positions)
        owners = problem.source.owners(batch, len(positions))
        trace = _record(problem, positions, batch, Tape([tensor for tensor, _ in owners]))
    if trace.tape.has_own_generator:
        raise NotSeparable(RANDOM)
    assert findings.trace is not None
    escapes, expected = (
        [escape for escape in each.tape.escapes if not (escape.by_pyg or escape.is_shortcut)]
        for each in (trace, findings.trace)
    )
    if len(escapes) > len(expected):
        raise NotSeparable(READS_SHAPE if escapes[-1].as_shape else READS_VALUE)
    if (unevenness := _unevenness(problem, trace)) and not findings.uneven:
        raise NotSeparable(unevenness)
    return trace
