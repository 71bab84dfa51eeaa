"""What every path is given, and the protocol that it follows."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sgnstats.capture.check import Check
from sgnstats.capture.costs import Costs
from sgnstats.capture.per_example.sample import ExampleSample
from sgnstats.capture.probe import Findings, Trace
from sgnstats.capture.problem import Problem
from sgnstats.capture.request import Measurement, Request


@dataclass(frozen=True, kw_only=True)
class Job:
    request: Request
    findings: Findings
    check: Check
    reference: str  # "full" or "draws"
    batches: list[np.ndarray]  # those of the request, or what they leave out
    sample: ExampleSample  # the examples that are measured on their own

    @property
    def problem(self) -> Problem:
        return self.request.problem

    @property
    def costs(self) -> Costs:
        return Costs.on(self.problem.device, self.problem.dtype)

    @property
    def probed(self) -> Trace:
        """The probe's trace, which every path but the plain loop can count on."""
        assert self.findings.trace is not None
        return self.findings.trace

    @property
    def share(self) -> slice:
        """The draws that this rank measures."""
        return self.request.team.share(len(self.batches[0]))

    def pass_seconds(self, size: int, *, forward: bool = True, launches: bool = True) -> float:
        """A forward and a backward pass on ``size`` examples, or the backward pass alone."""
        return pass_seconds(self.problem, self.probed, size, forward=forward, launches=launches)


def pass_seconds(
    problem: Problem, probed: Trace, size: int, *, forward: bool = True, launches: bool = True
) -> float:
    costs = Costs.on(problem.device, problem.dtype)
    tape = probed.tape
    source = problem.source
    times = 1 if source.one_graph else size / len(probed.positions)
    seconds = 2 * costs.seconds(tape.differentiable, times)
    operators = 2 * tape.differentiable.operators
    if forward:
        seconds += costs.seconds(tape.work, times)
        operators += tape.work.operators
    if not launches:
        seconds -= operators * costs.operator
    return seconds + size * source.fetch_seconds


class Path(Protocol):
    """One way of turning batches into noise."""

    @property
    def name(self) -> str:
        """As in ``method=``."""

    @property
    def how(self) -> str:
        """What the result says of it beyond its name, if anything."""

    def obstacle(self) -> str:
        """Why it does not apply, or nothing if it does."""

    def cost(self) -> float:
        """Its rough running time in seconds. Asked only if there is no obstacle."""

    def run(self) -> Measurement:
        """Measure this rank's draws. May still raise NotApplicable or NotSeparable."""
