"""The loop path: one backward pass a batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.data.batches import is_ragged
from sgnstats.capture.paths import direct
from sgnstats.capture.paths.direct import Chunks
from sgnstats.capture.paths.job import Job
from sgnstats.capture.probe import KeptForward, Passes
from sgnstats.capture.request import Measurement
from sgnstats.tensors.rows import WORKSPACE, workspace


@dataclass(frozen=True)
class Loop:
    """The plain loop, which applies to anything that trains.

    With ``kept``, one forward pass over a graph serves all draws.
    """

    job: Job
    kept: KeptForward | None = None
    name = "loop"

    @property
    def how(self) -> str:
        return "" if self.kept is None else "one forward pass serves all draws"

    @property
    def passes(self) -> Passes:
        return self.kept or self.job.problem

    def obstacle(self) -> str:
        is_accumulated = self.kept is not None and self.job.problem.accumulate > 1
        return "gradients are accumulated" if is_accumulated else ""

    def cost(self) -> float:
        return sum(self.seconds(*batches.shape) for batches in self.job.batches)

    def seconds(self, n_draws: int, size: int) -> float:
        job = self.job
        one_pass = job.pass_seconds(size, forward=self.kept is None)
        return n_draws * (one_pass + direct.reduction_seconds(job) + 10 * job.costs.operator)

    def run(self) -> Measurement:
        parts = self._parts if self.kept is None else None
        return direct.measure(self.job, self.gradients, self.passes, parts)

    def _parts(self, batches: np.ndarray, first: int) -> Iterator[tuple[list[Tensor], Tensor]]:
        for draw, micro_batches in enumerate(self._micro_batches(batches), first):
            parts: list[Tensor] = []
            key = self.job.request.key(batches.shape[1], draw)
            yield parts, self.job.problem.batch_gradient(micro_batches, parts, key)

    def gradients(self, batches: np.ndarray, first: int = 0, repeat: int = 0) -> Chunks:
        """Each draw is seeded by its number, counted from ``first``."""
        problem = self.job.problem
        affordable = self.job.request.budget // (8 * problem.dtype.itemsize)
        entries = min(workspace(problem.device), max(affordable, WORKSPACE))
        n_rows = min(max(1, entries // problem.parameters.size), max(len(batches), 1), 1024)
        buffer = problem.empty(n_rows, problem.parameters.size)
        losses: list[Tensor] = []
        for draw, parts in enumerate(self._micro_batches(batches)):
            row = buffer[len(losses)]
            if self.kept is None:
                key = self.job.request.key(batches.shape[1], first + draw, repeat)
                loss = problem.batch_gradient(parts, row, key)
            else:
                loss = self.kept.gradient(parts[0], row)
            losses.append(loss.to(problem.device, torch.float64))
            if len(losses) == n_rows or draw == len(batches) - 1:
                yield buffer[: len(losses)], torch.stack(losses)
                losses = []

    def _micro_batches(self, batches: np.ndarray) -> Iterator[list[Tensor]]:
        problem = self.job.problem
        # What a batch leaves out, and an example on its own, need not divide into micro-batches.
        if is_ragged(batches) or batches.shape[1] % problem.accumulate:
            yield from map(problem.micro_batches, batches)
            return
        for block in direct.on_device(problem, batches, 1):
            yield list(block.view(problem.accumulate, -1))
