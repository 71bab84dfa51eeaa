"""Compute a recorded step on chosen rows, for many draws at once.

A *key* names one row of one draw: draw × (the tensor's rows) + row. Going backwards from the output,
each step tells its operands which keys it needs. Going forwards, each is then computed on its keys
alone, by the operator that was recorded, and autograd follows as usual.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.local.program import Step
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.tape import describe
from sgnstats.capture.trees import leaves, map_leaves
from sgnstats.tensors.rows import Runs

Value = Step | Tensor
# From a mask's step and its keys to the mask's rows.
MaskMaker = Callable[[Step, Tensor], Tensor]

_UNCHANGED = frozenset("clone detach alias to_copy contiguous prelu_kernel".split())
_RESHAPES = frozenset("view unsafe_view reshape expand".split())
_ALONG_AN_AXIS = frozenset(
    "unsqueeze squeeze cat sum mean softmax log_softmax linalg_vector_norm".split()
)
_SCATTERS = frozenset({"scatter_add", "scatter_reduce", "index_add"})
_LINEAR_INPUT = {"mm": "self", "addmm": "mat1"}


@dataclass(frozen=True)
class _Plan:
    """What a step reads, as (operand, keys), and how it is computed from those rows."""

    reads: list[tuple[Value, Tensor]]
    compute: Callable[[list[Tensor]], Tensor]


def n_rows(value: Value) -> int:
    return value.shape[0]


class Evaluator:
    def __init__(self) -> None:
        self.entries = 0  # that the last call computed
        self._runs: dict[Step, Runs] = {}
        self._matrices: dict[Step, Tensor] = {}

    def needed_keys(self, output: Value, keys: Tensor) -> dict[Step, tuple[Tensor, _Plan | None]]:
        """For each step that ``output`` needs, last first: its keys, ascending, and its plan."""
        asked: dict[Step, list[Tensor]] = defaultdict(list)
        if isinstance(output, Step):
            asked[output].append(keys.unique())
        needed: dict[Step, tuple[Tensor, _Plan | None]] = {}
        known: dict[int, Tensor] = {}  # keys that are ascending already, by their id
        while asked:
            step = max(asked, key=lambda step: step.number)
            first, *others = asked.pop(step)
            is_sorted = id(first) in known and all(other is first for other in others)
            own = first if is_sorted else torch.cat([first, *others]).unique()
            known[id(own)] = own
            plan = None if step.name == "bernoulli" else self._plan(step, own)
            needed[step] = own, plan
            for operand, its_keys in plan.reads if plan else ():
                if isinstance(operand, Step):
                    asked[operand].append(its_keys)
        return needed

    def rows(self, output: Value, keys: Tensor, mask: MaskMaker) -> Tensor:
        """The rows of ``output`` at ``keys``, which may repeat and be in any order."""
        needed = self.needed_keys(output, keys)
        computed: dict[Step, Tensor] = {}

        def picked(value: Value, wanted: Tensor) -> Tensor:
            if isinstance(value, Tensor):
                return value.index_select(0, wanted % n_rows(value))
            own = needed[value][0]
            if wanted is own:
                return computed[value]
            return computed[value].index_select(0, torch.searchsorted(own, wanted))

        self.entries = 0
        for step, (own, plan) in reversed(needed.items()):
            if plan is None:
                computed[step] = mask(step, own)
            else:
                computed[step] = plan.compute([picked(*read) for read in plan.reads])
            self.entries += 0 if describe(step.op).is_view else computed[step].numel()
        return picked(output, keys)

    def _plan(self, step: Step, keys: Tensor) -> _Plan:
        if step.number >= 0 and step.shape:
            if step.name in _SCATTERS:
                return self._scatter(step, keys)
            if step.name in ("index_select", "index"):
                return _gather(step, keys)
            if _is_adjacency(step):
                return self._adjacency(step, keys)
            if (plan := _row_by_row(step, keys)) is not None:
                return plan
        raise NotApplicable(f"there is no rule for {step.name} on some rows, after dropout")

    def _links(self, step: Step, targets: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The links into each key's row: their numbers, their keys' places, and their draws."""
        if step not in self._runs:
            self._runs[step] = Runs(targets, n_rows(step))
        counts, links = self._runs[step].of(keys % n_rows(step))
        place = torch.repeat_interleave(counts, output_size=len(links))
        return links, place, (keys // n_rows(step))[place]

    def _scatter(self, step: Step, keys: Tensor) -> _Plan:
        arguments = step.arguments
        name = "source" if step.name == "index_add" else "src"
        index = arguments["index"]
        messages = arguments[name]
        is_by_row = isinstance(index, Tensor) and index.shape[:1] == messages.shape[:1]
        is_by_row = is_by_row and not any(
            stride and size > 1
            for stride, size in zip(index.stride()[1:], index.shape[1:], strict=True)
        )
        if not is_by_row or arguments["dim"] % len(step.shape):
            raise NotApplicable("messages are not added row by row")
        targets = index[(slice(None), *[0] * (index.ndim - 1))]
        links, place, draw = self._links(step, targets, keys)
        local = place.view(-1, *[1] * (index.ndim - 1)).expand(-1, *index.shape[1:])

        def compute(rows: list[Tensor]) -> Tensor:
            return _call(step, {"self": rows[0], "index": local, name: rows[1]})

        reads = [(arguments["self"], keys), (messages, draw * n_rows(messages) + links)]
        return _Plan(reads, compute)

    def _adjacency(self, step: Step, keys: Tensor) -> _Plan:
        """A fixed matrix times the rows: a weighted sum of messages."""
        arguments = step.arguments
        added = arguments["self"] if step.name != "mm" and arguments["beta"] else None
        if step.name != "mm" and (added is not None or arguments["alpha"] != 1):
            raise NotApplicable("a product with an adjacency matrix is scaled or added to")
        if step not in self._matrices:
            matrix = arguments["self" if step.name == "mm" else "mat1"]
            self._matrices[step] = matrix.to_sparse_coo().coalesce()
        targets, sources = self._matrices[step].indices()
        links, place, draw = self._links(step, targets, keys)
        weights = self._matrices[step].values()[links, None]

        def compute(rows: list[Tensor]) -> Tensor:
            sums = rows[0].new_zeros(len(keys), step.shape[1])
            return sums.index_add(0, place, rows[0] * weights)

        features = arguments["mat2"]
        return _Plan([(features, draw * n_rows(features) + sources[links])], compute)


def _is_adjacency(step: Step) -> bool:
    if step.name not in ("mm", "addmm", "sparse_addmm"):
        return False
    matrix = step.arguments["self" if step.name == "mm" else "mat1"]
    is_fixed = isinstance(matrix, Tensor) and not matrix.requires_grad
    return is_fixed and isinstance(step.arguments["mat2"], Step)


def _gather(step: Step, keys: Tensor) -> _Plan:
    table = step.arguments["self"]
    if step.name == "index":
        index, *others = step.arguments["indices"]
    else:
        index = step.arguments["index"]
        others = [index] if step.arguments["dim"] % len(step.shape) else []
    if others or not isinstance(index, Tensor) or index.ndim != 1:
        raise NotApplicable("rows are picked in a way that has no rule")
    if index.dtype in (torch.bool, torch.uint8):
        index = index.nonzero().flatten()
    sources = index[keys % n_rows(step)].long() % n_rows(table)
    return _Plan([(table, keys // n_rows(step) * n_rows(table) + sources)], lambda rows: rows[0])


def _row_by_row(step: Step, keys: Tensor) -> _Plan | None:
    """Row i of the result comes from row i of the operands that have rows."""
    arguments = step.arguments
    ndim = len(step.shape)
    changes: dict[str, Any] = {}
    if describe(step.op).pointwise or describe(_pure(step.op)).pointwise:
        with_rows = [
            value
            for value in leaves(arguments)
            if isinstance(value, Value) and len(value.shape) == ndim and n_rows(value) > 1
        ]
    elif step.name in _LINEAR_INPUT:
        with_rows = [arguments[_LINEAR_INPUT[step.name]]]
    elif step.name in _UNCHANGED:
        with_rows = [arguments["self"]]
    elif step.name in _RESHAPES and len(arguments["self"].shape):
        with_rows = [arguments["self"]]
        changes["size" if "size" in arguments else "shape"] = [len(keys), *step.shape[1:]]
    elif step.name in _ALONG_AN_AXIS and arguments.get("dim") not in (None, []):
        with_rows = arguments.get("tensors") or [arguments["self"]]
        rank = max(ndim, len(with_rows[0].shape))
        if any(axis % rank == 0 for axis in leaves(arguments["dim"])):
            return None
    elif step.name == "native_layer_norm" and len(arguments["normalized_shape"]) < ndim:
        with_rows = [arguments["input"]]
    else:
        return None
    places = {id(value): k for k, value in enumerate(with_rows)}
    is_shared = [isinstance(v, Step) and id(v) not in places for v in leaves(arguments)]
    if any(is_shared) or any(value.shape[:1] != step.shape[:1] for value in with_rows):
        return None

    def compute(rows: list[Tensor]) -> Tensor:
        given = map_leaves(lambda v: rows[places[id(v)]] if id(v) in places else v, arguments)
        return _call(step, given | changes)

    return _Plan([(value, keys) for value in with_rows], compute)


@cache
def _pure(op: Any) -> Any:
    """The form of an in-place operator that writes to nothing. Rows may be read again."""
    if not internals.schema(op).is_mutable:
        return op
    packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"))
    return getattr(packet, internals.schema(op).overload_name or "default")


def _call(step: Step, changes: dict[str, Any]) -> Tensor:
    op = _pure(step.op)
    arguments = step.arguments | changes
    schema = internals.schema(op).arguments
    values = dict(zip([a.name for a in schema], arguments.values(), strict=False))
    positional = [values[a.name] for a in schema if not a.kwarg_only]
    named = {a.name: values[a.name] for a in schema if a.kwarg_only and a.name in values}
    result = op(*positional, **named)
    return result if isinstance(result, Tensor) else result[0]
