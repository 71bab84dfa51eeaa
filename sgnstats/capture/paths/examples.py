"""The three ways in which the Gram and the factored path get per-example gradients."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.costs import Shape
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.paths.job import Job
from sgnstats.capture.paths.loop import Loop
from sgnstats.capture.paths.vectorised import Vectorised
from sgnstats.capture.per_example.factors import Block, Dense
from sgnstats.capture.per_example.independent import Sites
from sgnstats.capture.per_example.receptive import receptive_blocks
from sgnstats.capture.probe import chunk_size, even_chunks, record_chunk
from sgnstats.capture.trace.graph import survey
from sgnstats.tensors.rows import large_empty


class Examples(Protocol):
    """Per-example gradients that can be made. Making one raises NotApplicable if they cannot."""

    @property
    def how(self) -> str: ...

    @property
    def positions(self) -> np.ndarray:
        """The examples that are covered, ascending."""

    @property
    def shapes(self) -> list[Shape]:
        """How each parameter's gradients will be held."""

    @property
    def seconds(self) -> float:
        """The time that :meth:`blocks` still needs."""

    def blocks(self) -> dict[int, Block]:
        """By position among the parameters. One that is never used has none."""


def needed_positions(job: Job) -> np.ndarray:
    """All examples, or only the drawn ones where no others count."""
    source = job.problem.source
    if job.reference == "full" or source.one_graph:
        return np.arange(len(source))
    return np.unique(np.concatenate([np.unique(batches) for batches in job.batches]))


def _require_visible(job: Job) -> None:
    """Layer rules read the autograd graph, so every parameter's gradient must arise in it."""
    graph = survey(job.probed.loss)
    visible = set(map(id, graph.leaves))
    if graph.custom_nodes and not visible.issuperset(map(id, job.problem.parameters.tensors)):
        raise NotApplicable(
            "a custom autograd function, such as checkpointing, may hide parameters"
        )


class FromLayers:
    """Independent examples: one backward pass a chunk gives each layer's factors."""

    how = "one backward pass"

    def __init__(self, job: Job) -> None:
        _require_visible(job)
        self._job = job
        self.positions = needed_positions(job)
        n = len(self.positions)
        self._sites = Sites(job.problem, job.probed, n)
        self.shapes = list(self._sites.shapes.values())
        held = n * sum(shape.left + shape.right for shape in self.shapes)
        # The loop's own pass for the full gradient offsets most of this one.
        passes = 0.4 if job.reference == "full" else 1.4
        self.seconds = passes * job.pass_seconds(n) + held * job.costs.lookup

    def blocks(self) -> dict[int, Block]:
        return self._sites.build(self.positions, self._job.findings, self._job.request.budget)


class FromReceptiveFields:
    """The nodes of one graph: one sparse backward pass.

    The sizes are known only once that pass is made, so it is made at once, and gives up after a
    tenth of ``allowed`` seconds.
    """

    how = "receptive fields"
    seconds = 0.0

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
        entries = min(job.request.budget / 16, 0.1 * allowed / job.costs.lookup)
        self._blocks = receptive_blocks(problem.parameters, kept.output, delta, entries)
        self.shapes = [block.shape for block in self._blocks.values()]

    def blocks(self) -> dict[int, Block]:
        return self._blocks


def own_gradients(job: Job, path: Loop | Vectorised, positions: np.ndarray) -> Iterator[Tensor]:
    """For a separable loss, each example's flat gradient from a pass of its own, some at a time."""
    # Each example twice in each micro-batch: one alone would meet the user's squeeze().
    copies = 2 * job.problem.accumulate
    for gradients, _ in path.gradients(np.repeat(positions[:, None], copies, axis=1)):
        yield gradients / job.findings.scale(copies)


@dataclass(frozen=True)
class OneByOne:
    """Any separable model: a backward pass for each example."""

    job: Job
    path: Loop | Vectorised
    how = "a backward pass each"

    @cached_property
    def positions(self) -> np.ndarray:
        return needed_positions(self.job)

    @property
    def shapes(self) -> list[Shape]:
        spans = self.job.problem.parameters.spans
        return [Shape(len(self.positions), span.stop - span.start) for span in spans]

    @property
    def seconds(self) -> float:
        return self.path.seconds(len(self.positions), 2)

    def blocks(self) -> dict[int, Block]:
        job = self.job
        problem = job.problem
        size = chunk_size(problem, job.probed, job.request.budget)
        if not problem.source.one_graph:
            for chunk in even_chunks(problem, self.positions, size):
                with problem.fresh_pass():
                    record_chunk(problem, job.probed, chunk)
        tables = [large_empty(shape.n, shape.size, like=problem.empty(0)) for shape in self.shapes]
        start = 0
        for gradients in own_gradients(job, self.path, self.positions):
            here = slice(start, start + len(gradients))
            for table, span in zip(tables, problem.parameters.spans, strict=True):
                table[here] = gradients[:, span]
            start = here.stop
        if not problem.source.one_graph:  # no pass so far was larger than a real batch
            mean = torch.cat([table.mean(0) for table in tables])
            if bool(mean.isfinite().all()):
                job.check.chunks(problem, job.findings, mean, min(size, len(self.positions)), 0)
        return {i: Dense(table) for i, table in enumerate(tables)}
