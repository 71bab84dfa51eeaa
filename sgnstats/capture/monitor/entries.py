"""Guess where the batch enters an autograd graph.

The data needs no gradient, so it is not in the graph. A node is taken for an *entry* of the batch if
it has an operand outside the graph, and an axis that fits the examples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from operator import mul

from sgnstats.capture.monitor.batch import Batch
from sgnstats.capture.monitor.places import BY_GRAPH, Fate, Place, Shape, Whereabouts, reshaped
from sgnstats.capture.per_example.layers import (
    LINEAR_INPUT,
    MATRIX_OPERAND,
    RULES,
    WHOLE_LINEAR,
)
from sgnstats.capture.per_example.nodes import ARITHMETIC, Node, kind
from sgnstats.capture.trace import internals

BROADCASTING = ARITHMETIC | {"Expand", "Repeat"}
_LOOKUPS = frozenset({"Embedding", "EmbeddingBag", "Index", "IndexSelect"})
_SAVED_INPUT = {**LINEAR_INPUT, "Embedding": "indices"}


@dataclass(kw_only=True)
class Reading:
    """One way to read the batch, with the guesses that have proved wrong under it."""

    batch: Batch
    leading_axis: int  # the one that is taken where several have the batch's size
    entries: set[Node] = field(default_factory=set)
    withdrawn: set[Node] = field(default_factory=set)  # nodes that are no entries after all
    flat: set[Node] = field(default_factory=set)  # entries whose rows are in a guessed order
    turned: set[Node] = field(default_factory=set)  # those of them that are in the other order

    def by_shape(self, shape: Shape) -> Place | None:
        graphs = self.batch.graphs
        if graphs and shape and shape[0] in (len(graphs.of_node), graphs.edges.shape[1]):
            return BY_GRAPH
        axes = [axis for axis, size in enumerate(shape[:-1] or shape) if size == self.batch.n]
        if not axes:
            return None
        return Place(self.leading_axis if self.leading_axis in axes else axes[0])

    def maybe_flat(self, node: Node, shape: Shape) -> Whereabouts | None:
        """Several rows an example are in a known order if they are the input's leading axes."""
        n = self.batch.n
        place = self.by_shape(shape)
        if place is not None or len(shape) < 2 or shape[0] % n:
            return place
        main = self.batch.main
        if shape[0] not in accumulate(main.shape[: -1 if main.is_floating_point() else None], mul):
            return Fate.UNKNOWN
        self.flat.add(node)
        is_example_major = (self.batch.axis == 0) != (node in self.turned)
        return Place(0, shape[0] // n if is_example_major else 1)

    def entering(
        self,
        node: Node,
        operator: str,
        operands: Sequence[Shape | None],
        result: Shape,
        unflattened: Shape | None,
    ) -> Whereabouts | None:
        """The examples' place in the result, if the batch enters here.

        An operand outside the graph has no shape. ``unflattened`` is what the result is viewed as.
        """
        shapes = [shape for shape in operands if shape is not None]
        if node in self.withdrawn:
            return None
        if operator in MATRIX_OPERAND:
            has_data = operands[MATRIX_OPERAND[operator] - 1] is None
            return self._in_rows(node, result, unflattened) if has_data else None
        if operator == WHOLE_LINEAR:
            if operands[0] is not None or len(result) < 2:
                return None
            return self._in_rows(node, result, unflattened if len(result) == 2 else None)
        if operator in _LOOKUPS:
            is_flat = prod(result[:-1]) == self.batch.main.numel()
            return self.maybe_flat(node, result) if is_flat else self.by_shape(result)
        if operator in BROADCASTING:
            place = self.by_shape(result) if len(shapes) == 1 else None
            return place if place and is_broadcast(shapes[0], result, place.axis) else None
        if operator in RULES:
            return self.maybe_flat(node, result) if operands[0] is None else None
        if operator == "Mv":
            return self.by_shape(result) if operands[0] is None else None
        return self.by_shape(result) if None in operands and result not in shapes else None

    def _in_rows(self, node: Node, result: Shape, unflattened: Shape | None) -> Whereabouts | None:
        """A linear layer works on flat rows. The shape that they are given afterwards tells more."""
        if unflattened is None or unflattened[-1] != result[-1] or self.batch.graphs:
            return self.maybe_flat(node, result)
        place = self.maybe_flat(node, unflattened)
        if not isinstance(place, Place):
            return place
        return reshaped(place, unflattened, result, self.batch.n)

    def is_certain(self, entry: Node) -> bool:
        """Whether its operand is images, a tensor that the model was given, or as many numbers."""
        operator = kind(entry)
        if operator not in _SAVED_INPUT or internals.is_recomputed(entry):
            return operator == "Convolution"
        operand = internals.saved(entry, _SAVED_INPUT[operator])
        given = [tensor for tensor in self.batch.given if self.batch.n in tensor.shape[:2]]
        if operand.ndim == 1 and operand.tolist() == list(range(len(operand))):  # positions
            return False
        if operand.is_floating_point() and operand.numel() in (tensor.numel() for tensor in given):
            return True
        return internals.storage_key(operand) in map(internals.storage_key, given)


def is_broadcast(shape: Shape, result: Shape, axis: int) -> bool:
    own_axis = axis + len(shape) - len(result)
    return own_axis < 0 or shape[own_axis] == 1
