"""The loop on one graph, where each draw costs its receptive field and not the graph."""

from dataclasses import replace

import numpy as np

from sgnstats.capture.data.batches import is_ragged
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.local.passes import LocalPasses
from sgnstats.capture.paths import direct
from sgnstats.capture.paths.job import Job
from sgnstats.capture.paths.running_mean import Chunks
from sgnstats.capture.probe import RANDOM, has_hooks, has_parameter_hooks
from sgnstats.capture.request import Measurement
from sgnstats.capture.trace.graph import survey
from sgnstats.tensors.rows import WORKSPACE

_FEWEST_DRAWS = 20  # that pay for the recording and the check
_LARGEST_SHARE = 0.5  # of the entries of a whole forward pass, that one draw may touch
_MOST_AT_ONCE = 256


class Local:
    name = "loop"
    how = "each draw runs on its receptive field, and the rest is computed once"

    def __init__(self, job: Job) -> None:
        self.job = job

    def obstacle(self) -> str:
        job = self.job
        problem = job.problem
        findings = job.findings
        if not problem.source.one_graph:
            return "the data is not one graph"
        if findings.kept is not None:
            tape = job.probed.tape
            is_changed = has_hooks(problem, job.probed) or bool(
                survey(job.probed.loss).custom_nodes
            )
            is_half = bool(tape.half_precision)
        else:
            is_changed = has_parameter_hooks(problem)
            is_half = problem.is_half
        repeats = any((np.diff(np.sort(batches), axis=1) == 0).any() for batches in job.batches)
        obstacles = {
            "no forward pass serves all draws": findings.kept is None
            and (findings.only_plain != RANDOM or problem.isolation.draws_entropy),
            "the edges are sampled": bool(problem.source.neighbours),
            "a GPU is quicker on the whole graph": problem.device.type != "cpu",
            "there are few draws": len(job.batches[0]) < _FEWEST_DRAWS,
            "gradients are accumulated": problem.accumulate > 1,
            "the batches differ in size": any(map(is_ragged, job.batches)),
            "a hook or a custom autograd function may change a gradient": is_changed,
            "the model runs in half precision": is_half or problem.loss_scale != 1,
            "a parameter is complex": any(p.is_complex() for p in problem.parameters.tensors),
            # Dropout after the examples are picked would give both the same mask.
            "a batch repeats an example": repeats and findings.is_random,
        }
        return next((reason for reason, applies in obstacles.items() if applies), "")

    def cost(self) -> float:
        """Unknown until a draw is tried, and :meth:`run` refuses if it is no saving."""
        return 0

    def run(self) -> Measurement:
        job = self.job
        problem = job.problem
        passes = LocalPasses(job.request, job.findings)
        limit = _LARGEST_SHARE * passes.entries_of_whole
        entries = {}
        for batches in job.batches:
            passes.gradients(batches[:1], 0, 0, problem.empty(1, problem.parameters.size), limit)
            entries[batches.shape[1]] = passes.entries_touched + 2 * problem.parameters.size
            if passes.entries_touched > limit:
                raise NotApplicable("the receptive fields are too large to pay off")
        room = min(4 * WORKSPACE, job.request.budget // (16 * problem.dtype.itemsize))

        def stream(batches: np.ndarray, first: int, repeat: int) -> Chunks:
            n_rows = int(np.clip(room // entries[batches.shape[1]], 1, _MOST_AT_ONCE))
            buffer = problem.empty(min(n_rows, len(batches)), problem.parameters.size)
            for start in range(0, len(batches), n_rows):
                part = batches[start : start + n_rows]
                out = buffer[: len(part)]
                yield out, passes.gradients(part, first + start, repeat, out)

        measurement = direct.measure(job, stream, job.findings.kept or problem)
        same_masks = passes.same_masks if passes.is_random else None
        return replace(measurement, local=passes, same_masks=same_masks)
