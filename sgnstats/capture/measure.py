"""Follow a plan and check its numbers. What fails the check goes to the plain loop."""

from contextlib import nullcontext
from dataclasses import replace

import torch

from sgnstats.capture import precision
from sgnstats.capture.check import Check
from sgnstats.capture.errors import (
    OUT_OF_MEMORY,
    CheckFailed,
    KeepsToBatchSize,
    LostDigits,
    NotApplicable,
    NotSeparable,
    StateDrifted,
)
from sgnstats.capture.examine import diverged
from sgnstats.capture.paths.complement import smaller_side, turn_back
from sgnstats.capture.paths.job import Job, Path, pass_seconds
from sgnstats.capture.paths.loop import Loop
from sgnstats.capture.paths.plan import make_plan
from sgnstats.capture.per_example.sample import choose_examples
from sgnstats.capture.probe import FEWEST_PROBED, Findings, failures_as
from sgnstats.capture.request import Measurement, Request
from sgnstats.capture.result import UNREPEATABLE, Outcome

ONE_PASS = "; each draw took one pass, and its product with the mean of the later ones is estimated"
FULL_PASS_IS_DEAR = "the full-data gradient would cost far more than the draws"
_DEAR_SECONDS = 30  # nominal; a shorter full pass is always made
_DEAR_RATIO = 10  # examples in the data for each in the draws


def measure(findings: Findings, check: Check) -> tuple[Outcome, Job]:
    """Each failure takes a claim from the findings, until only the plain loop is left."""
    request = check.request
    while True:
        try:
            return _measured(request, findings, check)
        except CheckFailed as failure:
            _reset_tallies_if_running(request)
            reason = str(failure)
            if findings.only_plain == reason:  # the path was asked for by name
                raise ValueError(_does_not_apply(request, reason)) from None
            is_random = findings.is_random or reason == UNREPEATABLE
            findings = replace(findings.distrusted(reason), is_random=is_random)
        except NotSeparable as coupling:
            findings = findings.coupled(str(coupling))


def _reset_tallies_if_running(request: Request) -> None:
    """A failed check may mean that the gradient depends on a log in the user's script."""
    isolation = request.problem.isolation
    if any(request.team.gathered(isolation.has_running_tallies)):
        isolation.reset_tallies_too()
        raise StateDrifted


def _reference(request: Request, findings: Findings) -> tuple[str, str]:
    """What is subtracted, and why."""
    wanted = request.options.reference
    obstacle = findings.coupling or request.reference_obstacle
    if obstacle == OUT_OF_MEMORY and request.problem.most_examples > request.micro_batch_size:
        request.problem.most_examples = request.micro_batch_size
        if request.micro_batch_size >= FEWEST_PROBED:
            raise KeepsToBatchSize
    if not obstacle and wanted == "auto" and _is_full_pass_dear(request, findings):
        return "draws", FULL_PASS_IS_DEAR
    if not obstacle and wanted != "draws":
        return "full", "the loss is separable"
    if wanted == "full" and obstacle == OUT_OF_MEMORY:
        raise MemoryError(
            "The device ran out of memory on more examples than a batch holds, which the full-data "
            "gradient takes. Free some memory, lower memory_budget, or pass reference='draws'."
        )
    if wanted == "full":
        raise ValueError(
            f"The full-data gradient is not the expected batch gradient here, because {obstacle}. "
            "Leave reference and spectrum at their defaults."
        )
    if len(request.batches[0]) < 2:
        raise ValueError(
            f"The reference is the mean of the draws ({obstacle or 'as asked'}), so n_draws must "
            f"be at least 2."
        )
    return "draws", obstacle or "asked for"


def _is_full_pass_dear(request: Request, findings: Findings) -> bool:
    source = request.problem.source
    n_drawn = sum(batches.size for batches in request.batches)
    if source.one_graph or len(request.batches[0]) < 2 or len(source) <= _DEAR_RATIO * n_drawn:
        return False
    assert findings.trace is not None
    return pass_seconds(request.problem, findings.trace, len(source)) > _DEAR_SECONDS


def _does_not_apply(request: Request, reason: str) -> str:
    return f"method={request.options.method!r} does not apply, because {reason}. Use method='auto'."


def _measured(request: Request, findings: Findings, check: Check) -> tuple[Outcome, Job]:
    """Take the first path of the plan that runs. Raises NotSeparable if the findings prove wrong."""
    problem = request.problem
    reference, reference_reason = _reference(request, findings)
    batches = request.batches
    if reference == "full":
        batches = [smaller_side(drawn, len(problem.source)) for drawn in batches]
    job = Job(
        request=request,
        findings=findings,
        check=check,
        reference=reference,
        batches=batches,
        sample=choose_examples(request, reference),
    )
    plan = make_plan(job, request.options.method)
    refusals = [plan.reason] if plan.reason else []
    for path in plan.paths:
        try:
            measurement = _run(job, path)
        except NotApplicable as refusal:
            refusals.append(str(refusal))
            continue
        is_doubtful = precision.can_be_widened(problem, findings) and (
            precision.is_ill_conditioned(problem, findings, measurement)
            or precision.is_known_to_lose_digits(problem, findings)
        )
        if is_doubtful and request.may_widen:
            raise LostDigits
        is_repeatable = _check(job, path, measurement)
        method_reason = _method_reason(job, path, refusals)
        if any(draws.error is not None for draws in measurement.draws):
            method_reason += ONE_PASS
        outcome = Outcome(
            findings=findings,
            measurement=measurement,
            method=path.name,
            method_reason=method_reason,
            is_repeatable=is_repeatable,
            reference=reference,
            reference_reason=reference_reason,
            may_have_lost_digits=is_doubtful,
        )
        return outcome, job
    raise ValueError(_does_not_apply(request, refusals[0]))


def _is_plain(path: Path) -> bool:
    return isinstance(path, Loop) and path.kept is None


def _run(job: Job, path: Path) -> Measurement:
    """All ranks' draws on one path."""
    problem = job.problem
    team = job.request.team
    failed = f"the {path.name} path failed"
    with team.in_step():
        try:
            with nullcontext() if _is_plain(path) else failures_as(NotApplicable, failed):
                measurement = path.run()
        except (NotApplicable, NotSeparable):
            problem.isolation.learn()  # a pass that broke off may leave more behind
            raise
        problem.isolation.confirm()
        if problem.isolation.is_random and not job.findings.is_random:
            raise StateDrifted
    for draws, drawn, used in zip(measurement.draws, job.request.batches, job.batches, strict=True):
        draws.squares = team.joined(draws.squares)
        draws.batch_squares = team.joined(draws.batch_squares)
        draws.features = team.joined(draws.features)
        draws.per_draw = {name: team.joined(rows) for name, rows in draws.per_draw.items()}
        if used is not drawn:
            with team.in_step():
                turn_back(job, draws, drawn, used.shape[1])
        extremes = torch.stack(draws.reference.aminmax())  # which needs no copy of it
        if not bool(draws.squares.isfinite().all(1).any() & extremes.isfinite().all()):
            raise diverged(problem)
    return measurement


def _check(job: Job, path: Path, measurement: Measurement) -> bool:
    """False if draws differ from their repeats for no known reason.

    Raises CheckFailed if another attempt can do better.
    """
    if any(job.request.team.gathered(job.problem.isolation.draws_entropy)):
        return True  # no draw of such a model comes out the same twice, and all were plain passes
    try:
        with job.request.team.in_step():
            job.check.draws(measurement, path.name)
    except CheckFailed:
        if not _is_plain(path) or job.reference == "full":
            raise
        # These were plain passes themselves, so nothing is left to fall back on.
        _reset_tallies_if_running(job.request)
        if job.request.options.separate and not job.findings.is_random:
            raise CheckFailed(UNREPEATABLE) from None  # each batch must be run twice after all
        return False
    return True


def _method_reason(job: Job, path: Path, refusals: list[str]) -> str:
    if path.name in ("gram", "factored"):
        kind = "a weighted sum over the examples" if job.findings.uneven else "separable"
        reason = ", as ".join([f"the loss is {kind}; {path.how}", *refusals[:1]])
        if job.problem.is_half:
            reason += "; each example is rounded to bfloat16 as in another batch"
        return reason
    if job.request.options.method != "auto":
        return "asked for"
    reasons = [*dict.fromkeys(refusals), *([path.how] if path.how else [])]
    return f"per-example gradients are not shared, because {'; '.join(reasons)}"
