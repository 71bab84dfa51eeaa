"""Per-example gradients of independent examples, from one backward pass per chunk.

In a separable batch, the gradient at any activation already is each example's own.
"""

from collections.abc import Collection
from itertools import islice
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.costs import Shape
from sgnstats.capture.errors import MissingInternal, NotApplicable
from sgnstats.capture.per_example.cells import at_gates, is_cell_bias, result_edges
from sgnstats.capture.per_example.collector import Collector
from sgnstats.capture.per_example.factors import Dense, Product, Term, summed
from sgnstats.capture.per_example.ghost import Ghost, Held, Outer, as_gradients
from sgnstats.capture.per_example.layers import RULES, summed_over_copies
from sgnstats.capture.per_example.nodes import Node, kind, shape_of
from sgnstats.capture.per_example.pairs import VARIES, Layout, Rows
from sgnstats.capture.per_example.uses import Use, find_uses
from sgnstats.capture.per_example.weights import as_own, example_weights, layout_of, rows_of
from sgnstats.capture.probe import Findings, Trace, chunk_size, record_chunk
from sgnstats.capture.problem import Problem
from sgnstats.capture.trace import internals
from sgnstats.capture.trees import tensors_in
from sgnstats.tensors.rows import large_empty


def _uses(problem: Problem, trace: Trace) -> list[Use]:
    return find_uses(trace.loss, problem.parameters, lambda node, _: node in trace.tape.nodes)


def _picked(use: Use, deltas: list[Tensor | None], rows: Rows) -> Tensor:
    """The δ that a use's rule takes, from the gradients at its node's results."""
    if is_cell_bias(use.node, use.operand):
        return rows.pick(at_gates(use.node, use.operand, deltas))
    (delta,) = deltas
    if delta is None:
        raise NotApplicable(VARIES)
    return rows.pick(delta)


def _collect(collector: Collector, use: Use, delta: Tensor, rows: Rows) -> None:
    node = use.node
    rule = summed_over_copies if is_cell_bias(node, use.operand) else RULES[kind(node)]
    term = rule(node, use.operand, delta, rows)
    collector.add(node.next_functions[use.operand], term, list(use.parameters))


class Sites:
    """The uses of parameters as the probe saw them, and the blocks that they will give."""

    def __init__(self, problem: Problem, findings: Findings, positions: np.ndarray) -> None:
        assert findings.trace is not None
        self.problem = problem
        self.findings = findings
        self.probed = findings.trace
        self.positions = positions
        self.order, self.stretch = self._longest_first()
        self.refusals: dict[int, str] = {}  # by parameter: why no rule gives its gradients
        uses = _uses(problem, self.probed)
        self.signatures = [use.signature for use in uses]
        collector = Collector(problem.parameters)
        with problem.continued_pass():
            self.layouts = [self._tried(use, collector) for use in uses]
        self.shapes = {
            i: self._shape(i, terms, len(positions))
            for i, terms in sorted(collector.terms.items())
            if i not in self.refusals
        }

    def _longest_first(self) -> tuple[np.ndarray, float]:
        """An order that needs little padding, and the longest example over the probe's longest."""
        problem = self.problem
        source = problem.source
        if len(set(source.lengths.values())) < 2:
            return np.arange(len(self.positions)), 1
        with problem.continued_pass():
            for position in self.positions.tolist():
                alone = problem.fetch(source.index(np.array([position])))
                source.lengths[position] = sum(tensor.numel() for tensor in tensors_in(alone))
        lengths = source.lengths_of(self.positions)
        probed = source.lengths_of(self.probed.positions.numpy()).max()
        return np.argsort(-lengths, kind="stable"), lengths.max() / probed

    def _tried(self, use: Use, collector: Collector) -> Layout | None:
        """The use's layout, if its rule runs on the probe with a gradient of zero."""
        node = use.node
        bits = self.probed.tape.nodes.get(node)
        try:
            has_rule = kind(node) in RULES or is_cell_bias(node, use.operand)
            if not has_rule or bits is None:
                raise NotApplicable(
                    f"a parameter is used by {kind(node)}, for which there is no rule"
                )
            layout = layout_of(self.problem, self.probed, bits, shape_of(node))
            if layout is None:
                raise NotApplicable(
                    f"the rows of a {kind(node)} result cannot be told apart by example"
                )
            rows = rows_of(self.problem, self.probed, layout, shape_of(node))
            zeros = self.problem.empty(*shape_of(node), dtype=internals.result_dtype(node)).zero_()
            delta = _picked(use, [zeros for _ in result_edges(node)], rows)
            _collect(collector, use, delta, rows)
        except MissingInternal:
            raise
        except NotApplicable as refusal:
            self.refusals |= dict.fromkeys(use.parameters, str(refusal))
            return None
        return layout

    def _shape(self, i: int, terms: list[Term], n: int) -> Shape:
        """Factors are kept where they are smaller than the gradient."""
        size = self.problem.parameters.tensors[i].numel()
        (first, *others) = terms
        if isinstance(first, Product) and first.example is None and not others:
            left, right = first.left.shape[1], first.right.shape[1]
            return Shape(n=n, left=left, right=right, pairs=n, rows=n, input=first.right.data_ptr())
        if self.problem.source.many_graphs:  # they differ too much in size to be padded
            return Shape(n, size)
        if any(isinstance(term, Dense) for term in terms):
            return Shape(n, size)
        gradients = as_gradients(terms)
        if (
            not isinstance(gradients, Ghost)
            or gradients.entries_held * self.stretch >= len(gradients) * size
        ):
            return Shape(n, size)
        probed = gradients.shape
        pairs, tokens = (
            ceil(k / probed.n * self.stretch) * n for k in (probed.pairs, probed.tokens)
        )
        # nn.Linear holds its input on the right.
        inputs = first.right if isinstance(first, Product) and not others else None
        is_on_right = (
            inputs is not None and inputs.data_ptr() == gradients.terms[0].right.data_ptr()
        )
        return Shape(
            n=n,
            left=probed.left,
            right=probed.right,
            pairs=pairs,
            rows=pairs,
            is_ghost=True,
            input=gradients.terms[0].right.data_ptr() if is_on_right else 0,
            tokens=tokens,
        )

    def _chunk(
        self, trace: Trace, wanted: Collection[int], weights: Tensor | None
    ) -> dict[int, Held]:
        collector = Collector(self.problem.parameters)
        uses = _uses(self.problem, trace)
        if [use.signature for use in uses] != self.signatures:
            raise NotApplicable(VARIES)
        sites = [
            (use, layout)
            for use, layout in zip(uses, self.layouts, strict=True)
            if layout is not None and any(i in wanted for i in use.parameters)
        ]
        if not sites:
            return {}
        n = len(trace.positions)
        edges = {use.node: result_edges(use.node) for use, _ in sites}
        deltas = iter(
            torch.autograd.grad(
                trace.loss * (n / self.findings.scale(n)),
                [edge for own in edges.values() for edge in own],
                retain_graph=True,
                allow_unused=True,  # as the last cell state is
            )
        )
        deltas_at: dict[Node, list[Tensor | None]] = {
            node: list(islice(deltas, len(own))) for node, own in edges.items()
        }
        picked = {}
        for use, layout in sites:
            rows = rows_of(self.problem, trace, layout, shape_of(use.node))
            if use.node not in picked or is_cell_bias(use.node, use.operand):
                picked[use.node] = as_own(_picked(use, deltas_at[use.node], rows), rows, weights)
            _collect(collector, use, picked[use.node], rows)
        return {i: self._held(i, collector.terms[i]) for i in wanted}

    def _held(self, i: int, terms: list[Term]) -> Held:
        shape = self.shapes[i]
        if not shape.is_factored:
            return summed(terms)
        block = as_gradients(terms) if shape.is_ghost else terms[0]
        if not isinstance(block, Ghost if shape.is_ghost else Product):
            raise NotApplicable(VARIES)
        return block

    def build(
        self, wanted: Collection[int], least_size: int, budget: int, room: float
    ) -> tuple[dict[int, Held], Tensor | None]:
        """The ``wanted`` parameters' blocks over all examples, and the examples' weights.

        The blocks may take ``room`` bytes. A chunk may always hold ``least_size`` examples.
        """
        problem = self.problem
        n = len(self.positions)
        blocks: dict[int, Held] = {}
        weights = None
        each = sum(self.shapes[i].held for i in wanted if not self.shapes[i].is_ghost)
        size = max(chunk_size(problem, self.probed, budget, each // n), least_size)
        split = np.array_split(self.order, ceil(n / size))
        chunks = (problem.source.index(self.positions[places]) for places in split)
        for places, members in zip(split, problem.reader.chunks_ahead(chunks), strict=True):
            with problem.fresh_pass():
                trace = record_chunk(problem, self.findings, members)
                own = example_weights(problem, self.findings, trace)
                chunk = self._chunk(trace, wanted, own)
            del trace
            here = torch.as_tensor(places, device=problem.device)
            if own is not None:
                weights = own.new_empty(n) if weights is None else weights
                weights[here] = own
            blocks = blocks or _room_for(chunk, n)
            _lengthen(blocks, chunk, room / problem.dtype.itemsize)
            is_in_order = (np.diff(places) == 1).all()
            _fill(blocks, chunk, slice(places[0], places[-1] + 1) if is_in_order else here)
            del chunk
        return blocks, weights


def _factors(block: Held) -> list[Tensor]:
    if isinstance(block, Ghost):
        return [factor for term in block.terms for factor in (term.left, term.right)]
    return [block.values] if isinstance(block, Dense) else [block.left, block.right]


def _room_for(chunk: dict[int, Held], n: int) -> dict[int, Held]:
    """Empty blocks for all examples. Those with the same input or output gradient share it."""
    rooms: dict[tuple[object, ...], Tensor] = {}

    def room(part: Tensor) -> Tensor:
        key = (part.data_ptr(), part.shape) if part.is_contiguous() else (id(part),)
        if key not in rooms:
            rooms[key] = large_empty(n, *part.shape[1:], like=part)
        return rooms[key]

    def block_like(block: Held) -> Held:
        if isinstance(block, Ghost):
            return Ghost([Outer(room(t.left), room(t.right)) for t in block.terms], block.n_rows)
        if isinstance(block, Dense):
            return Dense(room(block.values))
        return Product(n, room(block.left), room(block.right), transposed=block.transposed)

    return {i: block_like(block) for i, block in chunk.items()}


def _lengthen(blocks: dict[int, Held], chunk: dict[int, Held], room: float) -> None:
    """Pad the ghosts to a chunk with longer sequences, if the entries then fit ``room``."""
    n = len(_factors(next(iter(blocks.values())))[0]) if blocks else 0
    needed = {
        id(whole): n * max(prod(whole.shape[1:]), prod(part.shape[1:]))
        for i, block in chunk.items()
        for whole, part in zip(_factors(blocks[i]), _factors(block), strict=True)
    }
    if sum(needed.values()) > room:
        raise NotApplicable("the longer sequences do not fit memory_budget")
    longer: dict[int, Tensor] = {}

    def lengthened(whole: Tensor, part: Tensor) -> Tensor:
        if part.shape[1] > whole.shape[1] and id(whole) not in longer:
            longer[id(whole)] = whole.new_zeros(n, *part.shape[1:])
            longer[id(whole)][:, : whole.shape[1]] = whole
        return longer.get(id(whole), whole)

    for i, block in chunk.items():
        if isinstance(block, Ghost) and isinstance(held := blocks[i], Ghost):
            terms = [
                Outer(lengthened(whole.left, part.left), lengthened(whole.right, part.right))
                for whole, part in zip(held.terms, block.terms, strict=True)
            ]
            blocks[i] = Ghost(terms, held.n_rows)


def _fill(blocks: dict[int, Held], chunk: dict[int, Held], here: Tensor | slice) -> None:
    filled = set()
    for i, block in chunk.items():
        for whole, part in zip(_factors(blocks[i]), _factors(block), strict=True):
            rows = whole[:, : part.shape[1]] if isinstance(block, Ghost) else whole
            n = len(here) if isinstance(here, Tensor) else here.stop - here.start
            if part.shape != (n, *rows.shape[1:]):
                raise NotApplicable(VARIES)
            if id(whole) not in filled:
                rows[here] = part
                whole[here, rows.shape[1] :] = 0
                filled.add(id(whole))
