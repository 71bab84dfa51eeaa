"""Per-example gradients of independent examples, from one backward pass per chunk.

In a separable batch, the gradient at any activation already is each example's own.
"""

from collections import Counter
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sgnstats.capture.costs import Shape
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.per_example.factors import Block, Dense, Product
from sgnstats.capture.per_example.layers import MATRIX_OPERAND, RULES, VARIES, Collector, Layout
from sgnstats.capture.per_example.nodes import Node, kind, leaf_of, shape_of
from sgnstats.capture.per_example.uses import Use, find_uses
from sgnstats.capture.probe import Findings, Trace, chunk_size, even_chunks, record_chunk
from sgnstats.capture.problem import Problem
from sgnstats.capture.trace.dependence import merged
from sgnstats.capture.trace.separability import bit
from sgnstats.tensors.rows import large_empty


def _uses(problem: Problem, trace: Trace) -> list[Use]:
    return find_uses(trace.loss, problem.parameters, lambda node, _: node in trace.tape.nodes)


class Sites:
    """The uses of parameters as the probe saw them, and the blocks that they will give."""

    def __init__(self, problem: Problem, probed: Trace, n: int) -> None:
        self.problem = problem
        self.probed = probed
        uses = _uses(problem, probed)
        self.signatures = [use.signature for use in uses]
        self.layouts = [self._layout(use.node) for use in uses]
        n_uses = Counter(i for use in uses for i in use.parameters)
        self.shapes = {i: Shape(n, problem.parameters.tensors[i].numel()) for i in n_uses}
        for use, layout in zip(uses, self.layouts, strict=True):
            i = use.parameters[0]
            if n_uses[i] == 1 and self._is_one_outer_product(use, layout):
                right, left = shape_of(*use.node.next_functions[use.operand])
                self.shapes[i] = Shape(n=n, left=left, right=right, pairs=n, rows=n)

    def _is_one_outer_product(self, use: Use, layout: Layout) -> bool:
        """Whether this is a linear layer's own weight, applied to one row an example."""
        if MATRIX_OPERAND.get(kind(use.node)) != use.operand:
            return False
        parameter, _ = leaf_of(use.node.next_functions[use.operand][0])
        has_one_row = shape_of(use.node)[0] == len(self.probed.positions) and layout.name != "nodes"
        return parameter is not None and has_one_row

    def _layout(self, node: Node) -> Layout:
        trace = self.probed
        bits = trace.tape.nodes.get(node)
        if kind(node) not in RULES or bits is None:
            raise NotApplicable(f"a parameter is used by {kind(node)}, for which there is no rule")
        shape = shape_of(node)
        bits = bits.reshape((1,) * (len(shape) - bits.ndim) + bits.shape)
        for axis, length in enumerate(shape):
            rows = merged(bits, [a for a in range(len(shape)) if a != axis]).ravel()
            ways = self.problem.source.row_examples(trace.batch, len(trace.positions), length)
            for name, example in ways.items():
                # A row that depends on no example yet, such as a class token, fits any.
                if rows.any() and ((rows == bit(example.cpu().numpy())) | (rows == 0)).all():
                    return Layout(axis=axis, name=name)
        raise NotApplicable(f"the rows of a {kind(node)} result cannot be told apart by example")

    def _chunk(self, trace: Trace, findings: Findings) -> dict[int, Block]:
        collector = Collector(self.problem.parameters)
        uses = _uses(self.problem, trace)
        if [use.signature for use in uses] != self.signatures:
            raise NotApplicable(VARIES)
        if not uses:
            return {}
        n = len(trace.positions)
        nodes = list(dict.fromkeys(use.node for use in uses))
        deltas = torch.autograd.grad(
            trace.loss * (n / findings.scale(n)),
            [GradientEdge(node, 0) for node in nodes],
            retain_graph=True,
        )
        delta_at = dict(zip(nodes, deltas, strict=True))
        for use, layout in zip(uses, self.layouts, strict=True):
            length = shape_of(use.node)[layout.axis]
            ways = self.problem.source.row_examples(trace.batch, n, length)
            rows = layout.rows(n, length, ways, self.problem.dtype)
            collector.add_site(use.node, use.operand, rows.pick(delta_at[use.node]), rows)
        return {
            i: block if self.shapes[i].is_factored else block.dense()
            for i, block in collector.blocks().items()
        }

    def build(self, positions: np.ndarray, findings: Findings, budget: int) -> dict[int, Block]:
        """One block per parameter, over the examples at ``positions``."""
        problem = self.problem
        start = 0
        blocks: dict[int, Block] = {}
        written_out = sum(shape.size for shape in self.shapes.values() if not shape.is_factored)
        size = chunk_size(problem, self.probed, budget, written_out)
        for members in even_chunks(problem, positions, size):
            with problem.fresh_pass():
                chunk = self._chunk(record_chunk(problem, self.probed, members), findings)
            blocks = blocks or _room_for(chunk, len(positions))
            here = slice(start, start + len(members))
            filled = set()
            for i, block in chunk.items():
                for whole, part in zip(_factors(blocks[i]), _factors(block), strict=True):
                    if part.shape != whole[here].shape:
                        raise NotApplicable(VARIES)
                    if id(whole) not in filled:
                        whole[here] = part
                        filled.add(id(whole))
            start = here.stop
        return blocks


def _factors(block: Block) -> list[Tensor]:
    return [block.values] if isinstance(block, Dense) else [block.left, block.right]


def _room_for(chunk: dict[int, Block], n: int) -> dict[int, Block]:
    """Empty blocks for all examples. A weight and its bias share the gradient at their output."""
    rooms: dict[tuple[int, int], Tensor] = {}

    def room(part: Tensor) -> Tensor:
        key = (part.data_ptr(), prod(part.shape)) if part.is_contiguous() else (id(part), 0)
        if key not in rooms:
            rooms[key] = large_empty(n, part.shape[1], like=part)
        return rooms[key]

    return {
        i: Dense(room(block.values))
        if isinstance(block, Dense)
        else Product(n, room(block.left), room(block.right), transposed=block.transposed)
        for i, block in chunk.items()
    }
