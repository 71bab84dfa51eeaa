"""The loop path: one backward pass a batch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.data.batches import is_ragged
from sgnstats.capture.data.prefetch import Pass
from sgnstats.capture.paths import direct
from sgnstats.capture.paths.job import Job
from sgnstats.capture.paths.running_mean import Chunks
from sgnstats.capture.probe import KeptForward, Passes
from sgnstats.capture.request import Measurement
from sgnstats.tensors.rows import WORKSPACE, workspace

_FEWEST_ROWS_ON_DEVICE = 8
_MOST_ROWS = 256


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
        for key, micro_batches in self._draws(batches, first, 0):
            parts: list[Tensor] = []
            yield parts, self.job.problem.batch_gradient(micro_batches, parts, key)

    def gradients(self, batches: np.ndarray, first: int = 0, repeat: int = 0) -> Chunks:
        """Each draw is seeded by its number, counted from ``first``."""
        problem = self.job.problem
        buffer = problem.empty(min(self._n_rows(), max(len(batches), 1)), problem.parameters.size)
        slots = problem.parameters.slots(buffer)
        losses: list[Tensor] = []
        for draw, (key, parts) in enumerate(self._draws(batches, first, repeat)):
            out = slots[len(losses)]
            if self.kept is None:
                losses.append(problem.batch_gradient(parts, out, key))
            else:
                losses.append(self.kept.gradient(parts[0], out))
            if len(losses) == len(buffer) or draw == len(batches) - 1:
                wide_losses = [loss.to(problem.device, problem.wide) for loss in losses]
                yield buffer[: len(losses)], torch.stack(wide_losses)
                losses = []

    def _n_rows(self) -> int:
        """The draws that are reduced together. On a device, a few at least share the launches."""
        problem = self.job.problem
        size = problem.parameters.size
        wanted = workspace(problem.device)
        if problem.device.type != "cpu":
            wanted = max(wanted, _FEWEST_ROWS_ON_DEVICE * size)
        affordable = max(self.job.request.budget // (8 * problem.dtype.itemsize), WORKSPACE)
        return int(np.clip(min(wanted, affordable) // size, 1, _MOST_ROWS))

    def _draws(self, batches: np.ndarray, first: int, repeat: int) -> Iterable[Pass]:
        return self.job.problem.reader.ahead(
            (self.job.request.key(batches.shape[1], draw, repeat), parts)
            for draw, parts in enumerate(self._micro_batches(batches), first)
        )

    def _micro_batches(self, batches: np.ndarray) -> Iterator[list[Tensor]]:
        problem = self.job.problem
        # What a batch leaves out, and an example on its own, need not divide into micro-batches.
        if is_ragged(batches) or batches.shape[1] % problem.accumulate:
            yield from map(problem.micro_batches, batches)
            return
        for block in direct.on_device(problem, batches, _MOST_ROWS):
            parts = block.reshape(len(block) * problem.accumulate, -1).unbind()
            for start in range(0, len(parts), problem.accumulate):
                yield list(parts[start : start + problem.accumulate])
