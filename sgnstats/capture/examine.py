"""Learn what holds for a problem: from one plain pass, the probe, and the check of its proposal."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sgnstats.capture import precision
from sgnstats.capture.check import Check, PlainPass, plain_pass
from sgnstats.capture.data.batches import filled, is_ragged
from sgnstats.capture.errors import (
    BEYOND_BUDGET,
    OUT_OF_MEMORY,
    CheckFailed,
    Diverged,
    LostDigits,
    MissingInternal,
    NotApplicable,
    NotSeparable,
)
from sgnstats.capture.probe import (
    FEWEST_PROBED,
    N_PROBED,
    RANDOM,
    UNEVEN,
    Findings,
    Trace,
    failures_as,
    has_hooks,
    notice_one_graph,
    probe,
    record_batch,
    record_chunk,
)
from sgnstats.capture.problem import Problem, WeighsMicroBatches
from sgnstats.capture.request import Request
from sgnstats.capture.trace.custom import deciding_operators, is_users_own
from sgnstats.capture.trace.graph import survey
from sgnstats.capture.trace.quiet import without_noise
from sgnstats.capture.trees import map_leaves

_COPIES = 2  # of each activation: itself, and its gradient
TOO_LARGE = (
    "the model is too large for memory_budget to hold the gradients that sharing is checked with"
)


def examine(request: Request, first: PlainPass) -> tuple[Findings, Check]:
    """All ranks come to the same findings."""
    problem = request.problem
    findings = _proposal(request)
    if precision.can_be_widened(problem, findings):
        with request.team.in_step():
            rounding = precision.magnified_rounding(request)
        findings = replace(findings, rounding=request.team.gathered(rounding)[0])
    else:
        request = replace(request, may_widen=False)
    if request.may_widen and precision.is_known_to_lose_digits(problem, findings):
        raise LostDigits
    check = Check(request, first, _half_precision(problem, findings.trace))
    if findings.weighting:
        findings = _confirmed(request, findings, check)
    if findings.reduction == "sum" and problem.accumulate > 1 and not problem.adds_micro_batches:
        problem.adds_micro_batches = True
        check.first = plain_pass(request, request.batches[0], 0)
    return findings, check


def first_pass(request: Request) -> PlainPass:
    """The user's code runs first as it is, so that its own errors reach the user as they are."""
    problem = request.problem
    if problem.accumulate > 1 and not problem.adds_micro_batches:
        problem.adds_micro_batches = _criterion_sums(request)
    with request.team.in_step(), problem.isolation.first_pass():
        first = plain_pass(request, request.batches[0], 0)
    with request.team.in_step():
        batch = request.batches[0][0]
        problem.reader.require_same_in_workers(
            (request.key(len(batch), 0), problem.micro_batches(batch))
        )
    _require_same_on_all_ranks(request, first)
    if not np.isfinite(first.loss):
        require_finite_weights(problem)
    if not problem.backward.has_run and np.isfinite(first.loss) and first.loss != 0:
        raise ValueError("The loss does not depend on the model's trainable parameters.")
    if problem.source.neighbours:
        _require_sampled_edges(problem, request.batches[0][0])
        first = plain_pass(request, request.batches[0], 0)  # on what the model is now given
    return first


def _criterion_sums(request: Request) -> bool:
    """Whether the criterion doubles when each row of its arguments is given twice."""
    problem = request.problem
    parts = problem.micro_batches(request.batches[0][0])
    if problem.loss_fn is None or isinstance(problem.forward, WeighsMicroBatches) or not parts:
        return False

    def loss(change: Callable[[Any], Any]) -> float:
        with problem.fresh_pass():
            arguments = problem.outputs(problem.fetch(parts[0]))
            value = problem.criterion(*map_leaves(change, arguments)).item()
        problem.isolation.learn()
        return value

    try:
        once = loss(lambda value: value)
        doubled = loss(_twice)
    except Exception:  # it takes no doubled rows; a fault of its own shows in the first pass
        problem.isolation.learn()
        return False
    unit = torch.finfo(_half_precision(problem, None) or torch.float32).eps
    return abs(doubled - 2 * once) < min(32 * unit, 0.05) * abs(once)


def _twice(value: Any) -> Any:
    has_rows = isinstance(value, torch.Tensor) and value.ndim > 0
    return torch.cat([value, value]) if has_rows else value


def require_finite_weights(problem: Problem) -> None:
    for name, parameter in problem.model.named_parameters():
        if not bool(parameter.isfinite().all()):
            raise Diverged(f"The model has diverged: {name} holds NaN or infinity.")


def _require_sampled_edges(problem: Problem, batch: np.ndarray) -> None:
    """A model that keeps its own adjacency would make ``neighbours=`` do nothing."""
    cached = [name for name, m in problem.model.named_modules() if getattr(m, "cached", 0) is True]
    if cached:
        raise ValueError(
            f"neighbours= cannot sample the edges that {cached[0] or 'the model'} keeps with "
            "cached=True. Build it with cached=False."
        )
    source: Any = problem.source
    positions = source.index(filled(batch))
    _narrow_extent(problem, positions)
    seeds = source.fetch(positions)
    outputs = []
    for with_edges in (True, False):
        with problem.fresh_pass(), without_noise(), torch.no_grad():
            outputs.append(source.sampled_output(problem.model, seeds, with_edges))
    problem.isolation.learn()
    if bool(outputs[0].any()) and source.has_edges_into(seeds) and torch.equal(*outputs):
        raise ValueError(
            "neighbours= would change nothing: the model gives the same output without any edge. "
            "It keeps an adjacency of its own, or reads none."
        )


def _narrow_extent(problem: Problem, positions: torch.Tensor) -> None:
    """Give the model as little of a sampled graph as leaves its gradient the same.

    It may hold a row for each node, take statistics over all, or normalise by degrees.
    """
    source: Any = problem.source

    def gradient(extent: str) -> torch.Tensor:
        source.extent = extent
        out = problem.empty(problem.parameters.size)
        with without_noise():
            problem.gradient(positions, out)
        return out

    best = source.extent
    whole = gradient(best)
    for extent in source.EXTENTS[source.EXTENTS.index(best) + 1 :]:
        with suppress(Exception):
            best = extent if (gradient(extent) - whole).norm() < 1e-5 * whole.norm() else best
    source.extent = best


def _require_same_on_all_ranks(request: Request, first: PlainPass) -> None:
    sizes, losses = zip(
        *request.team.gathered((len(request.problem.source), first.loss)), strict=True
    )
    if len(set(sizes)) > 1 or not np.allclose(losses, losses[0], rtol=1e-3, atol=0, equal_nan=True):
        raise ValueError(
            "The ranks hold different data, weights or buffers. Give each the whole data set "
            "(a DistributedSampler is fine), or pass distributed=False."
        )


def _proposal(request: Request) -> Findings:
    problem = request.problem
    team = request.team
    is_random = any(team.gathered(problem.isolation.is_random))
    if request.is_lean:
        reason = RANDOM if is_random else TOO_LARGE
        return Findings(coupling=reason, is_random=is_random, only_plain=TOO_LARGE)
    with team.in_step():
        notice_one_graph(problem, request.batches[0][0])
        has_room = _has_room_for_probe(request)
    if not all(team.gathered(has_room)):
        problem.most_examples = request.micro_batch_size
    if is_random:
        return Findings(coupling=RANDOM, is_random=True, only_plain=RANDOM)
    if any(map(is_ragged, request.batches)):
        reason = "the batches differ in size"
        return Findings(coupling=reason, only_plain=reason)
    if problem.most_examples < FEWEST_PROBED:
        return Findings(coupling=BEYOND_BUDGET, only_plain=BEYOND_BUDGET)
    try:
        with team.in_step(), failures_as(NotApplicable, "the analysis failed"):
            findings = probe(problem, problem.micro_batches(request.batches[0][0])[0])
            if findings.trace is not None:
                has_hooks(problem, findings.trace)  # it must be possible to tell
    except NotApplicable as reason:
        return Findings(coupling=str(reason), only_plain=str(reason))
    finally:
        problem.isolation.learn()  # a forward pass without its backward pass may leave more behind
    if problem.accumulate > 1 and isinstance(problem.forward, WeighsMicroBatches):
        reason = findings.coupling or "the framework weights the micro-batches"
        return replace(findings.coupled(reason), weighting=None)
    return findings


def _has_room_for_probe(request: Request) -> bool:
    """Whether the budget holds the examples that the probe has beyond a micro-batch."""
    problem = request.problem
    batch = filled(request.batches[0][0])[: request.micro_batch_size]
    n_more = N_PROBED - request.micro_batch_size
    if n_more <= 0 or problem.source.one_graph or not len(batch):
        return True
    try:
        tape = record_batch(problem, batch).tape
    except NotApplicable as reason:
        return str(reason) != OUT_OF_MEMORY
    each = _COPIES * problem.dtype.itemsize * tape.dependent_elements / len(batch)
    return n_more * each <= request.budget


def _half_precision(problem: Problem, trace: Trace | None) -> torch.dtype | None:
    if trace is not None:
        return trace.tape.half_precision
    dtypes = {problem.autocast, *(tensor.dtype for tensor in problem.parameters.tensors)}
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), None)


def _confirmed(request: Request, findings: Findings, check: Check) -> Findings:
    """The findings with the loss's reduction, or with the reason why it has none."""
    problem = request.problem
    assert findings.trace is not None
    if findings.uneven:
        return _without_hooks(request, findings)
    try:
        with request.team.in_step():
            if not bool(check.first.gradient.isfinite().all()):
                _require_overflow_allowed(request)
                raise NotSeparable("the gradient of the first batch is not finite")
            reduction = check.reduction(findings.kept or problem)
    except CheckFailed as reason:
        problem.isolation.learn()  # a pass that broke off may leave more behind
        if unevenness := _unevenness_of_first_batch(request, findings):
            return _without_hooks(request, findings.coupled(unevenness))
        return findings.distrusted(str(reason))
    except NotSeparable as reason:
        return findings.coupled(str(reason))
    return _without_hooks(request, replace(findings, reduction=reduction))


def _unevenness_of_first_batch(request: Request, findings: Findings) -> str:
    """It may hold padding or an ignored target where the probe's few examples had none."""
    problem = request.problem
    try:
        with problem.fresh_pass():
            record_chunk(problem, findings, problem.micro_batches(request.batches[0][0])[0])
    except NotSeparable as reason:
        return str(reason) if str(reason) in UNEVEN else ""
    finally:
        problem.isolation.learn()
    return ""


def _without_hooks(request: Request, findings: Findings) -> Findings:
    """The same findings, unless something in the backward pass sees the whole batch."""
    assert findings.trace is not None
    try:
        with request.team.in_step():
            deciding = _deciding_in_backward(request.problem, findings.trace)
    except NotSeparable as reason:
        return findings.coupled(str(reason))
    if deciding:
        return findings.coupled(f"a custom backward pass looks at its batch by {deciding[0]}")
    if has_hooks(request.problem, findings.trace):
        return findings.coupled("a hook sees the gradient of the whole batch, and may change it")
    return findings


def _deciding_in_backward(problem: Problem, trace: Trace) -> list[str]:
    """Like a hook, a custom function may treat rare batches differently, unseen by any check."""
    try:
        nodes = list(filter(is_users_own, survey(trace.loss).custom_nodes))
    except MissingInternal as reason:
        raise NotSeparable(str(reason)) from None
    if not nodes:
        return []
    unused = problem.empty(problem.parameters.size)
    with (
        failures_as(NotSeparable, "a custom backward pass does not run under the tape"),
        problem.continued_pass(),
        deciding_operators(nodes) as operators,
    ):
        problem.gradient_of(lambda: [trace.loss], unused, retain=True)
    return operators


def _require_overflow_allowed(request: Request) -> None:
    """An example without a finite gradient leaves the full-data gradient without one too."""
    if request.options.reference != "draws" and not request.reference_obstacle:
        raise diverged(request.problem)


def diverged(problem: Problem) -> Diverged:
    require_finite_weights(problem)
    return Diverged(
        "The gradient is NaN or infinite: the model has diverged, the data holds NaN or "
        "infinity, or loss_scale is too large."
    )
