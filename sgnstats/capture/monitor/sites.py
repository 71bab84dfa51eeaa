"""Find where parameters meet the batch in training's own graph, and whose rows they meet there.

The walk starts again whenever it shows a guess to be wrong: an entry whose result all examples
share, as a table of positions; flat rows that are later unflattened the other way round; or an axis
of examples along which attention runs.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np
from torch import nn
from torch.autograd.function import BackwardCFunction

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.monitor.axes import (
    ALL_LAYERS_AT_ONCE,
    RECURRENT,
    followed,
    is_time,
    saved_axes,
)
from sgnstats.capture.monitor.batch import Batch
from sgnstats.capture.monitor.entries import BROADCASTING, Reading, is_broadcast
from sgnstats.capture.monitor.places import BY_GRAPH, Fate, Place, Shape, Whereabouts, reshaped
from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example.layers import MATRIX_OPERAND, WEIGHT, WHOLE_LINEAR
from sgnstats.capture.per_example.nodes import (
    ARITHMETIC,
    BATCH_NORMS,
    RESHAPES,
    Edge,
    Node,
    kind,
    uses_batch_statistics,
)
from sgnstats.capture.trace import internals

BATCH_NORM = "BatchNorm"
ACROSS_RANKS = "SyncBatchNorm"
INTERACTION = "an operation across the batch, as in a contrastive or a pairwise loss"
_BATCH_NORMS = {*BATCH_NORMS, "MiopenBatchNorm"}
_ENTRYWISE = ARITHMETIC | set(
    "Clone Gelu NativeDropout Neg Pow Relu Rsqrt Silu Tanh ToCopy".split()
)
_LINEAR = ARITHMETIC | RESHAPES | set("Cat Dot Mean Neg Select Stack Sum ToCopy".split())
_WEIGHT_OPERAND = {**MATRIX_OPERAND, "Convolution": 1, WHOLE_LINEAR: WEIGHT}
_Operands = dict[int, tuple[Whereabouts, Shape]]  # those that hold the batch


class Site(NamedTuple):
    """The operands of a node that are made from measured parameters alone."""

    node: Node
    operands: dict[int, tuple[int, ...]]  # the parameters that each is made from
    places: list[Whereabouts]  # of the examples in each of the node's results


class _Held(NamedTuple):
    """What is known of a node whose results hold the batch."""

    places: list[Whereabouts]
    entries: frozenset[Node]  # through which the batch came to it


@dataclass(kw_only=True)
class Survey:
    batch: Batch
    sites: list[Site] = field(default_factory=list)
    accumulators: dict[int, Node] = field(default_factory=dict)  # by parameter
    reductions: list[Node] = field(default_factory=list)  # that add the examples up
    mixing: set[str] = field(default_factory=set)  # how the examples interact


class _WrongGuess(Exception):
    """The reading has been corrected, and the walk must start again."""


class _WrongAxis(Exception):
    """The examples do not lie along the axis that was taken for them."""


def walked(
    reading: Reading, nodes: Sequence[Node], parameters: Parameters, outputs: Collection[Node]
) -> Survey | None:
    """None if the examples do not lie along the axis that this reading takes for them."""
    while True:
        try:
            return _Walk(reading, parameters, outputs).over(nodes)
        except _WrongGuess:
            continue
        except _WrongAxis:
            return None


class _Walk:
    def __init__(self, reading: Reading, parameters: Parameters, outputs: Collection[Node]) -> None:
        self._reading = reading
        self._parameters = parameters
        self._outputs = outputs
        self._found = Survey(batch=reading.batch)
        self._n = reading.batch.n
        self._shapes: dict[Node, list[Shape]] = {}
        self._made_from: dict[Node, tuple[int, ...]] = {None: ()}
        self._held: dict[Node, _Held] = {}
        self._unflattened: dict[Node, Shape] = {}
        self._has_loop = False  # over the slices of a sequence along the examples' axis
        self._in_outputs: set[Node] = set()  # entries that lead to an output of the model

    def over(self, nodes: Sequence[Node]) -> Survey:
        operators = [kind(node) for node in nodes]
        if "PackPaddedSequence" in operators:
            raise NotApplicable("the model packs its sequences, which only NoiseRecorder follows")
        self._shapes = {node: internals.result_shapes(node) for node in nodes}
        for node, operator in zip(nodes, operators, strict=True):
            if operator in RESHAPES and len(self._shapes[node][0]) > 2:
                self._unflattened[node.next_functions[0][0]] = self._shapes[node][0]
        for node, operator in zip(nodes, operators, strict=True):
            edges = node.next_functions
            if edges:
                self._operator(node, operator, edges)
            else:
                self._leaf(node)
        if self._outputs and self._n > 1 and not self._held:
            raise _WrongAxis
        return self._found

    def _leaf(self, node: Node) -> None:
        """An input that needs a gradient, as that of a checkpoint does, is a leaf too."""
        tensor = internals.leaf_tensor(node)
        i = self._parameters.places.get(id(tensor))
        may_be_input = i is None and not isinstance(tensor, nn.Parameter)
        place = self._reading.maybe_flat(node, tuple(tensor.shape)) if may_be_input else None
        if place is not None and node not in self._reading.withdrawn:
            self._held[node] = _Held([place], frozenset([node]))
            return
        self._made_from[node] = () if i is None else (i,)
        if i is not None:
            self._found.accumulators[i] = node

    def _operator(self, node: Node, operator: str, edges: Sequence[Edge]) -> None:
        operands = {}
        holders = {}
        for k, (source, number) in enumerate(edges):
            if source in self._held:
                holders[k] = source, number
            elif self._made_from[source]:
                operands[k] = self._made_from[source]
        if holders:
            held = self._moved(node, operator, holders)
            held = held or self._passed_on(node, operator, holders)
        else:
            held = self._entering(node, operator, edges)
        if held is None:
            self._made_from[node] = tuple(dict.fromkeys(i for p in operands.values() for i in p))
            return
        self._held[node] = held
        if node in self._outputs and prod(self._shapes[node][0]) > 1:
            self._in_outputs |= held.entries
        if operands:
            self._found.sites.append(Site(node, operands, held.places))
        if operator in _BATCH_NORMS and uses_batch_statistics(node):
            # Torch runs an instance norm as a batch norm on one example with the channels of all.
            if self._shapes[node][0][0] > 1:
                self._found.mixing.add(BATCH_NORM)
        elif ACROSS_RANKS in operator:
            self._found.mixing.add(ACROSS_RANKS)

    def _entering(self, node: Node, operator: str, edges: Sequence[Edge]) -> _Held | None:
        result, *others = self._shapes[node]
        operands = [None if source is None else self._shapes[source][i] for source, i in edges]
        place = self._reading.entering(
            node, operator, operands, result, self._unflattened.get(node)
        )
        if place is None:
            return None
        if isinstance(place, Place) and self._n > 1 and is_time(node, operator, place, result):
            raise _WrongAxis
        places = [self._reading.by_shape(shape) or Fate.UNKNOWN for shape in others]
        if operator in ALL_LAYERS_AT_ONCE and isinstance(place, Place):
            places = [place.along(1) for _ in others]
        self._reading.entries.add(node)
        return _Held([place, *places], frozenset([node]))

    def _moved(self, node: Node, operator: str, holders: dict[int, Edge]) -> _Held | None:
        """A short cut for most nodes: reshapings, and entrywise operators whose operands agree."""
        (source, number), *others = holders.values()
        held = self._held[source]
        place = held.places[number]
        shapes = self._shapes
        if not isinstance(place, Place):
            return None
        if operator in RESHAPES and place.run and self._n > 1:
            moved = reshaped(place, shapes[source][number], shapes[node][0], self._n)
            return _Held([moved], held.entries) if isinstance(moved, Place) else None
        is_alike = operator in _ENTRYWISE and shapes[source] == shapes[node]
        for other, _ in others:
            is_alike = is_alike and self._held[other] == held and shapes[other] == shapes[node]
        return held if is_alike else None

    def _passed_on(self, node: Node, operator: str, holders: dict[int, Edge]) -> _Held:
        operands = {
            k: (self._held[source].places[number], self._shapes[source][number])
            for k, (source, number) in holders.items()
        }
        results = self._shapes[node]
        entries = {k: self._held[source].entries for k, (source, _) in holders.items()}
        for k, (place, shape) in operands.items():
            if self._n > 1 and self._is_shared(operator, k, place, shape, results[0]):
                self._withdraw(entries[k].difference(*(entries[j] for j in entries if j != k)))
        first, *others = entries.values()
        all_entries = first.union(*others) if others else first
        places = [
            self._place_in(node, operator, operands, results[: number + 1], all_entries)
            for number in range(len(results))
        ]
        is_pooling = any(place is not Fate.POOLED for place, _ in operands.values())
        if places[0] is Fate.POOLED and is_pooling:
            self._found.reductions.append(node)
        return _Held(places, all_entries)

    def _is_shared(
        self, operator: str, k: int, place: Whereabouts, shape: Shape, result: Shape
    ) -> bool:
        """Whether all examples use this operand alike."""
        if k == _WEIGHT_OPERAND.get(operator):
            return len(shape) > 1
        if place is Fate.POOLED or operator not in BROADCASTING:
            return False
        shared_by = self._reading.by_shape(result)
        return shared_by is not None and is_broadcast(shape, result, shared_by.axis)

    def _withdraw(self, entries: frozenset[Node]) -> None:
        """Unless they are sure to hold the batch. Each example then meets the others."""
        guessed = {e for e in entries - self._in_outputs if not self._reading.is_certain(e)}
        if entries and guessed == entries:
            self._reading.withdrawn |= guessed
            raise _WrongGuess

    def _place_in(
        self,
        node: Node,
        operator: str,
        operands: _Operands,
        results: list[Shape],
        entries: frozenset[Node],
    ) -> Whereabouts:
        reading = self._reading
        result = results[-1]
        if self._n == 1 or any(place == BY_GRAPH for place, _ in operands.values()):
            return Fate.POOLED if prod(result) == 1 else reading.by_shape(result) or Fate.UNKNOWN
        if operator == "Cat" and (place := self._concatenated(node, operands, result)):
            return place
        if isinstance(node, BackwardCFunction):  # which may pass several tensors through
            operands = {k: pair for k, pair in operands.items() if pair[1] == result} or operands
        outcomes = [
            followed(node, operator, k, place, shape, results, self._n)
            if isinstance(place, Place)
            else place
            for k, (place, shape) in operands.items()
        ]
        if len(outcomes) == 1 and isinstance(outcomes[0], Place):
            return outcomes[0]
        if Fate.IS_TIME in outcomes:
            raise _WrongAxis
        if Fate.SPREAD in outcomes and (guessed := (entries & reading.flat) - reading.turned):
            reading.turned |= guessed
            raise _WrongGuess
        is_picking = Fate.PICKED in outcomes
        if _mixes(node, operator, operands, outcomes, result):
            if self._has_loop and is_picking:  # its rounds depend on each other
                raise _WrongAxis
            self._found.mixing.add(INTERACTION)
        self._has_loop |= operator in ("Select", "Unbind") and len(result) > 1 and is_picking
        if prod(result) == 1:
            return Fate.POOLED
        for outcome in outcomes:
            if isinstance(outcome, Place):
                return outcome
        if is_picking or Fate.SPREAD in outcomes:
            return Fate.PICKED
        if Fate.UNKNOWN in outcomes or Fate.MIXED in outcomes:
            return reading.by_shape(result) or Fate.UNKNOWN
        return Fate.POOLED

    def _concatenated(self, node: Node, operands: _Operands, result: Shape) -> Place | None:
        """The place after pieces are joined along the axis of the examples, if they are."""
        (axis,) = saved_axes(node, len(result))
        examples = [
            place.examples(shape[axis], self._n)
            for place, shape in operands.values()
            if isinstance(place, Place) and place.axis == axis
        ]
        if not examples or sum(map(len, examples)) != result[axis]:
            return None
        return Place.of(axis, np.concatenate(examples), self._n)


def _mixes(
    node: Node, operator: str, operands: _Operands, outcomes: list[Whereabouts], result: Shape
) -> bool:
    """Whether one example's gradient depends on another example from here on."""
    if Fate.MIXED in outcomes or Fate.SPREAD in outcomes:
        return True
    if isinstance(node, BackwardCFunction) or operator in RECURRENT:
        return False
    if prod(result) == 1:  # a criterion of two operands must pair their rows
        return len({place for place, shape in operands.values() if prod(shape) > 1}) > 1
    known = [outcome for outcome in outcomes if outcome is not Fate.UNKNOWN]
    if set(known) == {Fate.POOLED}:
        was_pooled = [place is Fate.POOLED for place, _ in operands.values()]
        is_product = len(known) > 1 and operator in ("Mul", "Div")
        return all(was_pooled) and (operator not in _LINEAR or is_product)
    if len(known) < 2 or operator == "CopySlices":
        return False
    if Fate.PICKED in known:  # a loop over the examples ends by joining them
        return operator not in ("Cat", "Stack")
    return len(set(known)) > 1
