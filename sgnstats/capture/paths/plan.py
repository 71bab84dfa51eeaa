"""Choose the paths to try. Nothing is measured here."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf

from sgnstats.capture.data.batches import filled
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.paths.examples import Examples, FromLayers, FromReceptiveFields, OneByOne
from sgnstats.capture.paths.factored import Factored
from sgnstats.capture.paths.gram import Gram
from sgnstats.capture.paths.job import Job, Path
from sgnstats.capture.paths.local import Local
from sgnstats.capture.paths.loop import Loop
from sgnstats.capture.paths.shared import SET_UP, sharing_obstacle
from sgnstats.capture.paths.vectorised import Vectorised
from sgnstats.capture.probe import RANDOM, failures_as, record_batch

_SHARING_MARGIN = 0.9  # costs are rough, so a more elaborate path must win clearly
_VMAP_MARGIN = 1.3
_GRAM_BONUS = 1.5  # the Gram path also gives the covariance, so it wins a near tie
_SHARED_PATHS: dict[str, type[Gram | Factored]] = {"gram": Gram, "factored": Factored}


@dataclass(frozen=True)
class Plan:
    """The paths in the order in which they are tried. The first that runs is taken."""

    paths: tuple[Path, ...]
    reason: str = ""  # why a path that would be quicker, or was asked for, is not among them


def make_plan(job: Job, method: str) -> Plan:
    findings = job.findings
    if method == "loop":
        return Plan((Loop(job),))
    if method == "vectorised":
        job = _with_trace(job)
        obstacle = findings.only_plain if job.findings.trace is None else Vectorised(job).obstacle()
        return Plan(() if obstacle else (Vectorised(job),), obstacle)
    local = [] if Local(job).obstacle() else [Local(job)]
    if findings.only_plain and method != "auto":
        return Plan((), findings.only_plain)
    if method != "auto":
        return _sharing(job, [method], allowed=inf)
    shapes = [batches.shape for batches in job.batches]
    if findings.only_plain == RANDOM and job.problem.device.type != "cpu":
        traced = _with_trace(job)
        if traced.findings.trace is not None:
            return Plan(tuple(direct_paths(traced, shapes)), RANDOM)
    if findings.only_plain:
        return Plan((*local, Loop(job)), findings.only_plain)
    direct = direct_paths(job, shapes)
    sharing = _sharing(job, list(_SHARED_PATHS), allowed=_SHARING_MARGIN * direct[0].cost())
    return Plan((*sharing.paths, *local, *direct), sharing.reason)


def _with_trace(job: Job) -> Job:
    """A random model has not been probed. Vmap needs to know its size and what it does."""
    problem = job.problem
    can_run_together = problem.source.stackable and not problem.source.neighbours
    if job.findings.only_plain != RANDOM or problem.isolation.draws_entropy or not can_run_together:
        return job
    with suppress(NotApplicable), job.request.team.in_step():
        trace = record_batch(problem, filled(job.batches[0][0]))
        return replace(job, findings=replace(job.findings, trace=trace))
    return job


def direct_paths(job: Job, shapes: list[tuple[int, ...]]) -> list[Loop | Vectorised]:
    """For batches of these shapes, the paths that are worth trying. The plain loop is the last."""
    loops = [Loop(job, job.findings.kept)] if job.findings.kept else []
    loops = [loop for loop in loops if not loop.obstacle()] + [Loop(job)]
    vectorised = Vectorised(job)
    # On the host, a loop scatters over one graph and normalises a batch faster than vmap does.
    is_slow = job.problem.source.one_graph or job.problem.isolation.writes_tensors(())
    if (is_slow and job.problem.device.type == "cpu") or vectorised.obstacle():
        return [*loops]
    with_vmap = sum(vectorised.seconds(*shape) for shape in shapes)
    without = sum(loops[0].seconds(*shape) for shape in shapes)
    return [vectorised, *loops] if _VMAP_MARGIN * with_vmap < without else [*loops]


def _sharing(job: Job, methods: list[str], allowed: float) -> Plan:
    """For each way to per-example gradients, the best path that takes at most ``allowed`` seconds."""
    obstacle = sharing_obstacle(job)
    if not obstacle and allowed < 2 * SET_UP:
        obstacle = "so few draws cost less one by one"
    if obstacle:
        return Plan((), obstacle)
    direct = direct_paths(job, [(len(job.problem.source), 2)])
    quickest, refusal = _layer_by_layer(job, allowed, direct[0])
    ways = [*quickest, *(OneByOne(job, path) for path in direct[:2])]
    plans = [_best(job, examples, methods, allowed) for examples in ways]
    paths = tuple(path for plan in plans for path in plan.paths)
    return Plan(paths, refusal or plans[0].reason)


def _layer_by_layer(
    job: Job, allowed: float, direct: Loop | Vectorised
) -> tuple[list[Examples], str]:
    """The quickest way to per-example gradients, or why there is none."""
    try:
        with failures_as(NotApplicable, "the layer rules failed"):
            if job.problem.source.one_graph:
                return [FromReceptiveFields(job, allowed)], ""
            return [FromLayers(job, direct)], ""
    except NotApplicable as refusal:
        return [], str(refusal)


def _best(job: Job, examples: Examples, methods: list[str], allowed: float) -> Plan:
    paths = [_SHARED_PATHS[method](job, examples) for method in methods]
    fitting = [path for path in paths if not path.obstacle()]
    worthwhile = [path for path in fitting if path.cost() <= allowed]
    if worthwhile:
        bonus = {"gram": _GRAM_BONUS, "factored": 1.0}
        return Plan((min(worthwhile, key=lambda path: path.cost() / bonus[path.name]),))
    if fitting:
        return Plan((), "that would cost more than it saves for these draws")
    return Plan((), paths[-1].obstacle())
