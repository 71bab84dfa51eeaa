"""The vectorised path: ``torch.func.vmap`` over whole batches."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sgnstats.capture.data.batches import is_ragged
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.isolation.twins import Substitution
from sgnstats.capture.paths import direct, masks
from sgnstats.capture.paths.job import Job
from sgnstats.capture.paths.running_mean import Chunks
from sgnstats.capture.probe import failures_as, has_hooks
from sgnstats.capture.problem import Problem
from sgnstats.capture.request import Measurement
from sgnstats.tensors.rows import WORKSPACE

_MOST_ENTRIES = 256 * WORKSPACE  # of the activations and gradients of one call


class _BatchLoss(nn.Module):
    """The loss of a batch as a module, so that torch.func can swap the parameters."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.model = problem.model
        self.problem = problem

    def forward(self, positions: Tensor) -> Tensor:
        return self.problem.loss(positions)


@dataclass(frozen=True)
class Vectorised:
    job: Job
    name = "vectorised"
    how = ""

    def obstacle(self) -> str:
        problem = self.job.problem
        tape = self.job.probed.tape
        statistics = [buffer for norm in _batch_norms(problem) for buffer in norm.buffers()]
        obstacles = {
            "gradients are accumulated": problem.accumulate > 1,
            "the data is not held as tensors": not problem.source.stackable,
            "the batches differ in size": any(map(is_ragged, self.job.batches)),
            # Under vmap, such a write can leave the tensor unusable or end the interpreter.
            "the model writes to its tensors": problem.isolation.writes_tensors(statistics)
            or tape.rebinds_data,
            "the model reads values of the batch into Python": bool(tape.escapes),
            "the model runs in half precision": bool(tape.half_precision)
            or problem.loss_scale != 1,
            "a hook sees the gradient": has_hooks(problem, self.job.probed),
            "a parameter is complex": any(p.is_complex() for p in problem.parameters.tensors),
        }
        return next((reason for reason, applies in obstacles.items() if applies), "")

    def cost(self) -> float:
        return sum(self.seconds(*batches.shape) for batches in self.job.batches)

    def seconds(self, n_draws: int, size: int) -> float:
        job = self.job
        # On one graph, the draws of a call share the forward pass as far as no mask enters it.
        is_shared = job.problem.source.one_graph
        arithmetic = job.pass_seconds(size, forward=not is_shared, launches=False)
        arithmetic += job.probed.tape.random_elements * job.costs.element if is_shared else 0
        per_draw = 1.5 * (arithmetic + direct.reduction_seconds(job))
        per_call = 4 * job.pass_seconds(0) + 100 * job.costs.operator
        return n_draws * per_draw + -(-n_draws // self._draws_per_call(size)) * per_call

    def run(self) -> Measurement:
        job = self.job
        if not job.findings.is_random:
            return direct.measure(job, self.gradients, job.problem)
        masks.require_independent_masks(job.request)
        measurement = direct.measure(job, self.gradients, job.problem)
        return replace(measurement, same_masks=partial(masks.same_masks, job.request))

    def _draws_per_call(self, batch_size: int) -> int:
        """As many as keep their activations in the cache."""
        problem = self.job.problem
        tape = self.job.probed.tape
        elements = tape.differentiable.elements + tape.random_elements
        if not problem.source.one_graph:
            elements *= batch_size / len(self.job.probed.positions)
        room = 2 * WORKSPACE
        if problem.device.type != "cpu":  # which has no such cache, and is filled
            affordable = self.job.request.budget // (8 * problem.dtype.itemsize)
            room = max(room, min(affordable, _MOST_ENTRIES))
        return int(min(max(room / (elements + problem.parameters.size), 1), 1024))

    def gradients(self, batches: np.ndarray, first: int = 0, repeat: int = 0) -> Chunks:
        """Each draw has the dropout masks of its number, counted from ``first``."""
        problem = self.job.problem
        parameters = problem.parameters
        module = _BatchLoss(problem)
        names = [f"model.{name}" for name in parameters.names]

        def loss(values: list[Tensor], positions: Tensor) -> Any:
            # The substitution reaches a loss that holds parameters of its own accord.
            twins = dict(zip(map(id, parameters.tensors), values, strict=True))
            with Substitution(twins):
                swapped = dict(zip(names, values, strict=True))
                return torch.func.functional_call(module, swapped, (positions,))

        randomness = "different" if self.job.findings.is_random else "error"
        batched = torch.func.vmap(torch.func.grad_and_value(loss), (None, 0), randomness=randomness)
        weights = [tensor.detach() for tensor in parameters.tensors]
        n_rows = min(self._draws_per_call(batches.shape[1]), max(len(batches), 1))
        buffer = problem.empty(n_rows, parameters.size)
        for block in direct.on_device(problem, batches, n_rows):
            with (
                failures_as(NotApplicable, "vmap cannot run the model"),
                warnings.catch_warnings(),
                problem.fresh_pass(),
                _without_running_statistics(problem),
                self._masks(batches.shape[1], range(first, first + len(block)), repeat),
                torch.no_grad(),
            ):
                warnings.filterwarnings("ignore", "There is a performance drop")
                parts, losses = batched(weights, block)
            first += len(block)
            flat = [part.reshape(len(block), -1) for part in parts]
            yield torch.cat(flat, dim=1, out=buffer[: len(block)]), losses.to(problem.wide)

    @contextmanager
    def _masks(self, batch_size: int, draws: range, repeat: int) -> Iterator[None]:
        job = self.job
        with ExitStack() as stack:
            if job.findings.is_random:
                stack.enter_context(job.problem.isolation.without_draws())
                stack.enter_context(masks.given_masks(job.request, batch_size, draws, repeat))
            yield


def _batch_norms(problem: Problem) -> list[Any]:
    """Those of torch's own that take the batch's statistics, and keep a running mean of them."""
    return [
        module
        for module in problem.model.modules()
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)
        and type(module).forward is nn.BatchNorm1d.forward
        and module.training
        and module.track_running_stats
    ]


@contextmanager
def _without_running_statistics(problem: Problem) -> Iterator[None]:
    """Vmap cannot write them, and in training they do not enter the output."""
    with ExitStack() as undo:
        for norm in _batch_norms(problem):
            undo.callback(setattr, norm, "track_running_stats", True)
            norm.track_running_stats = False
        yield
