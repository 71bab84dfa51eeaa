"""One capture from start to end: isolate, examine, measure, and start again if need be."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
import xarray as xr

from sgnstats.capture import listeners, precision
from sgnstats.capture.check import PlainPass, plain_pass
from sgnstats.capture.data.datasets import EXAMPLES_VARY
from sgnstats.capture.errors import (
    OUT_OF_MEMORY,
    KeepsToBatchSize,
    LostDigits,
    NeedsTwins,
    StateDrifted,
    gigabytes,
    one_line,
)
from sgnstats.capture.examine import examine, first_pass
from sgnstats.capture.examples.stage import measure_examples
from sgnstats.capture.examples.tokens import tokens_per_example
from sgnstats.capture.isolation.signals import Signals
from sgnstats.capture.measure import measure
from sgnstats.capture.options import Options
from sgnstats.capture.problem import Subject, isolated_problem
from sgnstats.capture.ranks import Team
from sgnstats.capture.request import Request, make_request
from sgnstats.capture.result import UNREPEATABLE, Outcome, to_dataset
from sgnstats.capture.trace.quiet import without_noise
from sgnstats.tensors.devices import float64_device


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """A capture in one precision."""

    subject: Subject
    options: Options
    team: Team
    seed: int
    dtype: torch.dtype | None
    may_widen: bool = False  # whether it may end by asking for float64
    single: PlainPass | None = None  # the first pass in float32, which float64 must agree with


def capture(subject: Subject, options: Options, team: Team, seed: int) -> xr.Dataset:
    """Measure in the model's own precision, or in float64 where that would lose digits."""
    attempt = Attempt(subject=subject, options=options, team=team, seed=seed, dtype=options.dtype)
    noise, outcome, float64_failure = _in_enough_precision(attempt)
    if outcome.may_have_lost_digits:
        noise.attrs["method_reason"] += (
            f"; float32 may have lost digits, and float64 failed: {float64_failure}"
        )
        _warn(
            "These norms may have fewer than four correct digits in float32, and the model cannot "
            f"be measured in float64 ({float64_failure})."
        )
    if outcome.reference_reason == OUT_OF_MEMORY:
        _warn(
            "The device ran out of memory on more examples than a batch holds, so the noise is "
            "taken about the mean of the draws. For the full-data gradient, free some memory or "
            "lower memory_budget."
        )
    if not outcome.is_repeatable and outcome.findings.coupling != EXAMPLES_VARY:
        _warn(
            f"In this capture {UNREPEATABLE}. If that is randomness, the numbers hold. "
            "If it is a counter or a cache, the draws have advanced it: keep it in a module."
        )
    return noise


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _in_enough_precision(attempt: Attempt) -> tuple[xr.Dataset, Outcome, str]:
    """The noise, its outcome, and why float64 failed if it did."""
    try:
        return *_run(replace(attempt, may_widen=True)), ""
    except LostDigits as doubt:
        single = doubt.first
    try:
        _require_room_for_float64(attempt)
        return *_run(replace(attempt, dtype=torch.float64, single=single)), ""
    except Exception as error:  # float32 has run, so this is the model refusing float64
        failure = one_line(error)
    return *_run(attempt), failure


def _require_room_for_float64(attempt: Attempt) -> None:
    """Frozen weights are copied too, and may be far more than those that are measured."""
    parameters = list(attempt.subject.model.parameters())
    needed = 8 * sum(parameter.numel() for parameter in parameters)
    budget = attempt.options.budget_on(float64_device(parameters[0].device))
    if needed > min(attempt.team.gathered(budget)):
        raise MemoryError(f"its weights would take {gigabytes(needed)}, above memory_budget")


def _run(attempt: Attempt) -> tuple[xr.Dataset, Outcome]:
    with suppress(NeedsTwins):
        return _isolated(attempt, with_twins=False)
    return _isolated(attempt, with_twins=True)


def _isolated(attempt: Attempt, *, with_twins: bool) -> tuple[xr.Dataset, Outcome]:
    options = attempt.options
    with (
        listeners.paused(),
        attempt.team.in_step(),
        Signals() as signals,
        isolated_problem(attempt.subject, options, attempt.dtype, with_twins=with_twins) as problem,
        signals.delivered(problem.isolation),
    ):
        request = make_request(
            problem, options, attempt.team, attempt.seed, may_widen=attempt.may_widen
        )
        outcome = _once_state_is_known(request, attempt.single)
    return to_dataset(request, outcome), outcome


def _once_state_is_known(request: Request, single: PlainPass | None) -> Outcome:
    """Each new start follows a lesson about the user's state or memory, and there are only a few."""
    while True:
        with suppress(StateDrifted, KeepsToBatchSize):
            return _examined_and_measured(request, single)


def _comparable(request: Request, first: PlainPass) -> PlainPass:
    """The first pass, as both precisions can run it. A device's random numbers depend on the type."""
    problem = request.problem
    if problem.originals[0].is_cpu or not problem.isolation.is_random:
        return first
    with without_noise():
        return plain_pass(request, request.batches[0], 0)


def _examined_and_measured(request: Request, single: PlainPass | None) -> Outcome:
    first = first_pass(request)
    try:
        with request.team.in_step():
            findings, check = examine(request, first)
            fit_scale = precision.perfect_fit_scale(request.problem, findings)
            if single is not None:
                double = _comparable(request, first)
                check.same_loss(double, single, fit_scale)
            outcome, job = measure(findings, check)
            # At a nearly perfect fit, the float32 gradient may have no correct digit.
            if single is not None and not fit_scale:
                check.same_gradient(double, single, outcome.measurement.draws[0])
    except LostDigits as doubt:
        doubt.first = _comparable(request, first)
        raise
    if request.is_lean:  # the examples need its room
        for draws in outcome.measurement.draws:
            draws.mean_squares = request.problem.parameters.layer_squares(draws.reference[None])[0]
            draws.reference = draws.reference.new_empty(0)
    examples = measure_examples(job, outcome.measurement)
    return replace(outcome, examples=examples, tokens_per_example=tokens_per_example(request))
