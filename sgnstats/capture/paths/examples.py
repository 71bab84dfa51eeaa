"""The three ways in which the Gram and the factored path get per-example gradients."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.costs import Shape, held_entries
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.paths.job import Job
from sgnstats.capture.paths.loop import Loop
from sgnstats.capture.paths.vectorised import Vectorised
from sgnstats.capture.per_example.factors import Dense
from sgnstats.capture.per_example.ghost import Held
from sgnstats.capture.per_example.independent import Sites
from sgnstats.capture.per_example.pairs import Rows
from sgnstats.capture.per_example.receptive import receptive_blocks
from sgnstats.capture.per_example.weights import as_own, example_weights
from sgnstats.capture.probe import chunk_size, even_chunks, record_chunk
from sgnstats.capture.trace.graph import survey
from sgnstats.tensors.rows import large_empty

_ALWAYS_ALL = 12_000  # examples, which are all measured on their own anyway
_FEW_DRAWN = 3  # examples in the data for each that is drawn, above which only those are kept


class Wave(NamedTuple):
    """The gradients of some whole layers, by position among the parameters."""

    blocks: dict[int, Held]  # a parameter that is never used has none
    weights: Tensor | None = None  # of the examples, in a loss that is a ratio


class Examples(Protocol):
    """Per-example gradients that can be made. Making one raises NotApplicable if they cannot."""

    @property
    def how(self) -> str: ...

    @property
    def positions(self) -> np.ndarray:
        """The examples that are covered, ascending."""

    @property
    def shapes(self) -> dict[int, Shape]:
        """How each parameter's gradients will be held."""

    @property
    def seconds(self) -> float:
        """The time that one :meth:`wave` still needs."""

    @property
    def is_divisible(self) -> bool:
        """Whether a wave of fewer parameters takes less memory."""

    def wave(self, wanted: list[int], room: float) -> Wave:
        """The gradients of these parameters, in at most ``room`` bytes."""


def needed_positions(job: Job) -> np.ndarray:
    """All examples, or only the drawn ones where no others count or those are few."""
    source = job.problem.source
    n_drawn = sum(batches.size for batches in job.batches)
    are_few = max(_FEW_DRAWN * n_drawn, _ALWAYS_ALL) < len(source)
    are_few &= job.request.options.method != "gram"
    if source.one_graph or (job.reference == "full" and not are_few):
        return np.arange(len(source))
    drawn = [np.unique(batches) for batches in job.batches]
    measured = [job.sample.order] if job.reference == "full" else []
    return np.unique(np.concatenate([*drawn, *measured]))


def _require_visible(job: Job) -> None:
    """Layer rules read the autograd graph, so every parameter's gradient must arise in it."""
    graph = survey(job.probed.loss)
    visible = set(map(id, graph.leaves))
    if graph.custom_nodes and not visible.issuperset(map(id, job.problem.parameters.tensors)):
        raise NotApplicable(
            "a custom autograd function, such as checkpointing, may hide parameters"
        )


class FromLayers:
    """Independent examples: one backward pass a chunk gives each layer's factors.

    A parameter without a rule takes a pass of ``path`` for each example, and is written out.
    """

    is_divisible = True

    def __init__(self, job: Job, path: Loop | Vectorised) -> None:
        _require_visible(job)
        self._job = job
        self._path = path
        self.positions = needed_positions(job)
        n = len(self.positions)
        self._sites = Sites(job.problem, job.findings, self.positions)
        refusals = self._sites.refusals
        if refusals and not self._sites.shapes:
            raise NotApplicable(next(iter(refusals.values())))
        parameters = job.problem.parameters
        self.shapes = self._sites.shapes | {
            i: Shape(n, parameters.tensors[i].numel()) for i in refusals
        }
        held = held_entries(list(self.shapes.values()))
        # The loop's own pass for the full gradient offsets most of this one.
        passes = 0.4 if job.reference == "full" and n == len(job.problem.source) else 1.4
        self.seconds = passes * job.pass_seconds(n) + held * job.costs.lookup
        self.how = "one backward pass"
        if refusals:
            self.seconds += path.seconds(n, 2)
            first, reason = min(refusals.items())
            others = f" and {len(refusals) - 1} more" if len(refusals) > 1 else ""
            self.how += (
                f", and a backward pass each for {parameters.names[first]}{others} ({reason})"
            )

    def wave(self, wanted: list[int], room: float) -> Wave:
        job = self._job
        ruled = [i for i in wanted if i in self._sites.shapes]
        real_size = job.request.batches[0].shape[1] // job.problem.accumulate
        blocks, weights = self._sites.build(ruled, real_size, job.request.budget, room)
        if others := [i for i in wanted if i not in ruled]:
            blocks |= _written_out(job, self._path, self.positions, others, weights)
        return Wave(blocks, weights)


class FromReceptiveFields:
    """The nodes of one graph: one sparse backward pass.

    The sizes are known only once that pass is made, so it is made at once, and gives up after a
    tenth of ``allowed`` seconds.
    """

    how = "receptive fields"
    seconds = 0.0
    is_divisible = False

    def __init__(self, job: Job, allowed: float) -> None:
        problem = job.problem
        kept = job.findings.kept
        if kept is None:
            raise NotApplicable("the output is not one row per node")
        _require_visible(job)
        self.positions = needed_positions(job)
        n = len(self.positions)
        output = kept.output.detach().requires_grad_()
        with problem.continued_pass():
            loss = problem.criterion(output, kept.target)
        if any(leaf is not output for leaf in survey(loss).leaves):
            raise NotApplicable("the loss itself uses parameters")
        (delta,) = torch.autograd.grad(loss * (n / job.findings.scale(n)), output)
        self._weights = example_weights(problem, job.findings, job.probed)
        delta = as_own(delta, Rows(n), self._weights)
        entries = min(job.request.budget / 16, 0.1 * allowed / job.costs.lookup)
        self._blocks = receptive_blocks(problem.parameters, kept.output, delta, entries)
        self.shapes = {i: block.shape for i, block in self._blocks.items()}

    def wave(self, wanted: list[int], room: float) -> Wave:
        return Wave(dict(self._blocks), self._weights)


def own_gradients(job: Job, path: Loop | Vectorised, positions: np.ndarray) -> Iterator[Tensor]:
    """For a separable loss, each example's flat gradient from a pass of its own, some at a time."""
    # Each example twice in each micro-batch: one alone would meet the user's squeeze().
    copies = 2 * job.problem.accumulate
    for gradients, _ in path.gradients(np.repeat(positions[:, None], copies, axis=1)):
        yield gradients / job.findings.scale(copies)


def _written_out(
    job: Job,
    path: Loop | Vectorised,
    positions: np.ndarray,
    wanted: list[int],
    weights: Tensor | None,
) -> dict[int, Held]:
    problem = job.problem
    spans = {i: problem.parameters.spans[i] for i in wanted}
    like = problem.empty(0)
    tables = {i: large_empty(len(positions), s.stop - s.start, like=like) for i, s in spans.items()}
    start = 0
    for gradients in own_gradients(job, path, positions):
        here = slice(start, start + len(gradients))
        if weights is not None:  # the loss of an example without weight is 0 / 0
            gradients[weights[here] == 0] = 0
        for i, table in tables.items():
            table[here] = gradients[:, spans[i]]
        start = here.stop
    return {i: Dense(table) for i, table in tables.items()}


@dataclass(frozen=True)
class OneByOne:
    """Any separable model: a backward pass for each example."""

    job: Job
    path: Loop | Vectorised
    how = "a backward pass each"
    is_divisible = False

    @cached_property
    def positions(self) -> np.ndarray:
        return needed_positions(self.job)

    @property
    def shapes(self) -> dict[int, Shape]:
        spans = enumerate(self.job.problem.parameters.spans)
        return {i: Shape(len(self.positions), span.stop - span.start) for i, span in spans}

    @property
    def seconds(self) -> float:
        return self.path.seconds(len(self.positions), 2)

    def wave(self, wanted: list[int], room: float) -> Wave:
        job = self.job
        problem = job.problem
        size = chunk_size(problem, job.probed, job.request.budget)
        parts = []
        if problem.source.one_graph:
            parts.append(example_weights(problem, job.findings, job.probed))
        else:
            for chunk in problem.reader.chunks_ahead(even_chunks(problem, self.positions, size)):
                with problem.fresh_pass():
                    trace = record_chunk(problem, job.findings, chunk)
                parts.append(example_weights(problem, job.findings, trace))
        present = [part for part in parts if part is not None]
        weights = torch.cat(present) if present else None
        blocks = _written_out(job, self.path, self.positions, wanted, weights)
        # No pass so far was larger than a real batch.
        if not problem.source.one_graph and not job.findings.uneven:
            mean = torch.cat([block.dense().values.mean(0) for block in blocks.values()])
            if bool(mean.isfinite().all()):
                job.check.chunks(problem, job.findings, mean, min(size, len(self.positions)), 0)
        return Wave(blocks, weights)
