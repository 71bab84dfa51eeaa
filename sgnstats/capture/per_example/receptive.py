"""Per-example gradients of the nodes of one graph, from one sparse backward pass.

The gradient of a training node's loss is zero outside its receptive field. So the backward passes
of all training nodes run together, on the (example, row) pairs that are not zero. The rules are per
autograd node, not per architecture: any layer made of row-wise operators, gathers and sums is
covered. Below, a training node is called an example, and "node" means one of autograd's.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example.aggregation import SCATTERS, Aggregation, aggregation_at
from sgnstats.capture.per_example.collector import Collector
from sgnstats.capture.per_example.factors import Block, Product
from sgnstats.capture.per_example.layers import MATRIX_OPERAND, RULES, linear_input
from sgnstats.capture.per_example.nodes import (
    ARITHMETIC,
    Edge,
    Node,
    is_leaf,
    kind,
    leaf_of,
    operand,
    operand_shape,
    shape_of,
    upstream,
)
from sgnstats.capture.per_example.pairs import Rows
from sgnstats.capture.per_example.rowwise import row_gradient, through_weight
from sgnstats.tensors.rows import Runs, row_sums, starts_of, take

_SORTING_ENTRIES = 8  # what the keys and the sorting of one link cost, in entries of a gradient


class Links:
    """What repeated passes over one autograd graph can share, and a count of their work."""

    def __init__(self) -> None:
        self.entries = 0
        self._sorted: dict[Node, tuple[Aggregation | None, Runs | None]] = {}

    def begin(self, nodes: list[Node]) -> None:
        """Nodes of the last pass that are not in this one belong to it alone, and are let go."""
        self._sorted = {node: self._sorted[node] for node in nodes if node in self._sorted}

    def at(self, node: Node, device: torch.device) -> tuple[Aggregation | None, Runs | None]:
        if node not in self._sorted:
            aggregation = aggregation_at(node, device)
            runs = None if aggregation is None else Runs(aggregation.target, shape_of(node)[0])
            self._sorted[node] = aggregation, runs
        return self._sorted[node]


def receptive_blocks(
    parameters: Parameters,
    output: Tensor,
    delta: Tensor,
    entries: float,
    group_size: int = 1,
    links: Links | None = None,
) -> dict[int, Block]:
    """One block per parameter over all training nodes, touching at most ``entries`` entries.

    ``output`` has one row per training node, and still has its autograd graph. Row i of ``delta``
    is the gradient of training node i's own loss at row i of ``output``. Each ``group_size``
    consecutive rows, such as those of one batch, count as one example.
    """
    n = len(output) // group_size
    return _SparseBackward(parameters, n, entries, links or Links()).run(output, delta)


@dataclass(kw_only=True)
class Pairs:
    """``values[p]`` is the gradient of example ``example[p]`` at row ``row[p]`` of a tensor."""

    example: Tensor  # ascending
    row: Tensor
    values: Tensor


def _summed(
    *,
    example: Tensor,
    row: Tensor,
    n_rows: int,
    values: Tensor,
    index: Tensor,
    weights: Tensor | None = None,
) -> Pairs:
    """Add up the terms ``weights[t] * values[index[t]]`` that share ``example[t]`` and ``row[t]``."""
    key, order = (example * n_rows + row).sort(stable=True)
    key, counts = key.unique_consecutive(return_counts=True)
    if weights is not None:
        weights = take(weights, order).to(values.dtype)
    sums = row_sums(values.reshape(len(values), -1), take(index, order), starts_of(counts), weights)
    return Pairs(
        example=key // n_rows, row=key % n_rows, values=sums.view(len(key), *values.shape[1:])
    )


def _is_shared(node: Node, k: int) -> bool:
    """Whether ``node`` is a site at which all rows use the whole of operand ``k``."""
    operator = kind(node)
    if operator not in RULES:
        return False
    is_added_term = operator == "Addmm" and k == 0
    if operator in ARITHMETIC or is_added_term:  # shared if it is broadcast over the rows
        input_shape = operand_shape(node, k)
        result_shape = shape_of(node)
        return len(input_shape) < len(result_shape) or input_shape[0] != result_shape[0]
    if operator in MATRIX_OPERAND:
        return k == MATRIX_OPERAND[operator]
    if operator == "Embedding":  # the table is its only operand
        return True
    return k > 0  # the weight or bias of linear(), a convolution or a norm


def _is_parameter(node: Node | None) -> bool:
    leaf, _ = leaf_of(node)
    return leaf is not None


def _is_dense_linear(node: Node) -> bool:
    """Whether ``node`` is XW plus at most a constant, for a dense X and a parameter W."""
    is_bare_linear = (
        kind(node) == "Linear"
        and operand(node, 2) is None
        and len(shape_of(node)) == linear_input(node).ndim == 2
    )
    return (
        (kind(node) == "Mm" or is_bare_linear)
        and _is_parameter(operand(node, 1))
        and linear_input(node).layout == torch.strided
    )


class _SparseBackward:
    """Visits each node once, users before operands, with the pairs that have reached it."""

    def __init__(self, parameters: Parameters, n: int, entries: float, links: Links) -> None:
        self.n = n
        self.links = links
        self.entries_left = entries
        self.collector = Collector(parameters)
        self.pending: dict[Node, list[Pairs]] = defaultdict(list)

    def run(self, output: Tensor, delta: Tensor) -> dict[int, Block]:
        rows = torch.arange(len(output), device=output.device)
        at_output = Pairs(example=rows // (len(output) // self.n), row=rows, values=delta)
        self._send((output.grad_fn, output.output_nr), at_output)
        nodes = upstream(output.grad_fn)
        self.links.begin(nodes)
        for node in reversed(nodes):
            if node in self.pending:
                self._visit(node, self._received(node))
        return self.collector.blocks()

    def _spend(self, entries: int) -> None:
        """Stop the pass once the receptive fields grow past what it may cost."""
        self.entries_left -= entries
        self.links.entries += entries
        if self.entries_left < 0:
            raise NotApplicable("the receptive fields are too large to pay off")

    def _send(self, edge: Edge, pairs: Pairs) -> None:
        node, result_number = edge
        if result_number != 0:
            raise NotApplicable(f"there is no row rule for the several results of {kind(node)}")
        if len(pairs.row):
            self._spend(pairs.values.numel())
            self.pending[node].append(pairs)

    def _received(self, node: Node) -> Pairs:
        """The sum of the gradients that the users of ``node`` have sent it."""
        parts = self.pending.pop(node)
        first, *others = parts
        if all(part.row is first.row for part in others):  # the same pairs, in the same order
            return replace(first, values=sum((part.values for part in others), start=first.values))
        values = torch.cat([part.values for part in parts])
        return _summed(
            example=torch.cat([part.example for part in parts]),
            row=torch.cat([part.row for part in parts]),
            n_rows=shape_of(node)[0],
            values=values,
            index=torch.arange(len(values), device=values.device),
        )

    def _visit(self, node: Node, pairs: Pairs) -> None:
        if is_leaf(node):
            if self.collector.reached(node):
                raise NotApplicable("a parameter has a row for each node")
            return
        aggregation, runs = self.links.at(node, pairs.row.device)
        if aggregation is None or runs is None:
            self._visit_row_wise(node, pairs)
            return
        if kind(node) in SCATTERS and operand(node, 0) is not None:  # what the sum is added to
            self._send(node.next_functions[0], pairs)
        if _is_dense_linear(aggregation.edge[0]):
            self._aggregate_linear(aggregation, pairs, runs)
        else:
            self._aggregate(aggregation, pairs, runs)

    def _visit_row_wise(self, node: Node, pairs: Pairs) -> None:
        rows = Rows(n=self.n, example=pairs.example, row=pairs.row)
        for k, edge in enumerate(node.next_functions):
            source, _ = edge
            if source is None:
                continue
            if not _is_shared(node, k):
                self._send(edge, replace(pairs, values=row_gradient(node, k, pairs.values, rows)))
                continue
            if not _is_parameter(source):  # each example goes back through all that made it
                self._spend(self.n * sum(prod(shape_of(earlier)) for earlier in upstream(source)))
            self.collector.add_site(node, k, pairs.values, rows)

    def _links_into(self, runs: Runs, rows: Tensor, entries_per_link: int) -> tuple[Tensor, Tensor]:
        self._spend(int(runs.degree[rows].sum()) * entries_per_link)
        return runs.of(rows)

    def _aggregate(self, aggregation: Aggregation, pairs: Pairs, runs: Runs) -> None:
        """In Y = AX, a gradient δ at row t of Y gives A[t, s] δ at each row s of X."""
        entries_per_link = _SORTING_ENTRIES + pairs.values[0].numel()
        counts, links = self._links_into(runs, pairs.row, entries_per_link)
        if len(links) == 0:
            return
        pair_of_link = torch.repeat_interleave(counts, output_size=len(links))
        at_sources = _summed(
            example=take(pairs.example, pair_of_link),
            row=take(aggregation.source, links),
            n_rows=shape_of(*aggregation.edge)[0],
            values=pairs.values,
            index=pair_of_link,
            weights=None if aggregation.weights is None else aggregation.weights[links],
        )
        self._send(aggregation.edge, at_sources)

    def _aggregate_linear(self, aggregation: Aggregation, pairs: Pairs, runs: Runs) -> None:
        """Y = A(XW) is taken as (AX)W, which keeps the pairs of W one hop fewer.

        A gradient δ at row t of Y gives (AX)[t] δᵀ for W, and δWᵀ at row t of AX.
        """
        linear, _ = aggregation.edge
        inputs = linear_input(linear)
        used, row = pairs.row.unique(return_inverse=True)
        counts, links = self._links_into(runs, used, entries_per_link=1)
        weights = aggregation.weights
        if weights is not None:
            weights = weights[links].to(inputs.dtype)
        block = Product(
            n=self.n,
            left=pairs.values,
            right=row_sums(inputs, aggregation.source[links], starts_of(counts), weights),
            example=pairs.example,
            row=row,
            transposed=kind(linear) == "Mm",
        )
        input_edge, weight_edge = linear.next_functions[:2]
        self.collector.add(weight_edge, block)
        if operand(linear, 0) is not None:
            before_weight = replace(pairs, values=through_weight(linear, pairs.values))
            self._aggregate(replace(aggregation, edge=input_edge), before_weight, runs)
