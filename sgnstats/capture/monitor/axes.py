"""Follow the axis of the examples through one operator of the autograd graph.

A capture finds that axis by experiment. Training's own pass allows none, so it is read off the
operators: reshapings and transpositions move it, and most others leave it where it is. An operator
that acts along it, and is not known to do less, is taken to mix the examples.
"""

from math import prod

from sgnstats.capture.monitor.picks import PICKS, picked
from sgnstats.capture.monitor.places import Fate, Place, Shape, Whereabouts, reshaped
from sgnstats.capture.per_example.layers import MATRIX_OPERAND, WEIGHT, WHOLE_LINEAR
from sgnstats.capture.per_example.nodes import RESHAPES, Node
from sgnstats.capture.trace import internals

# An accelerator runs all layers as one operator. Its last states are (layer, example, entry).
ALL_LAYERS_AT_ONCE = frozenset({"CudnnRnn", "MiopenRnn", "LstmMps"})
RECURRENT = ALL_LAYERS_AT_ONCE | {"MkldnnRnnLayer"}
_BATCHED_PRODUCTS = {"Bmm": 0, "Baddbmm": 1}  # the first operand that is a matrix
_PAIRWISE = frozenset({"Cdist", "Pdist", "EuclideanDist"})
_SCATTERS = frozenset(
    "IndexAdd IndexCopy IndexPut IndexPutImpl Scatter ScatterAdd MaskedScatter".split()
)
_DROPPING_AXES = frozenset(
    "Sum Mean Amax Amin Max Min Median Prod Var Std VarMean StdMean Logsumexp Norm "
    "LinalgVectorNorm Select Unbind".split()
)


def followed(
    node: Node, operator: str, k: int, place: Place, shape: Shape, results: list[Shape], n: int
) -> Whereabouts:
    """Where the examples of operand ``k``, which has this ``shape``, lie in the last of ``results``."""
    result = results[-1]
    if operator in RESHAPES:
        return reshaped(place, shape, result, n)
    if operator in ("T", "Transpose", "Permute"):
        return place.along(_order(node, operator, len(shape)).index(place.axis))
    if operator in MATRIX_OPERAND and k >= MATRIX_OPERAND[operator] - 1:
        contracted_axis = 0 if k == MATRIX_OPERAND[operator] else 1
        return Fate.MIXED if place.axis == contracted_axis else place
    if operator == WHOLE_LINEAR and k <= WEIGHT:
        if place.axis == len(shape) - 1:
            return Fate.MIXED
        return place.along(len(result) - 1) if k == WEIGHT else place
    if operator in _BATCHED_PRODUCTS and k >= _BATCHED_PRODUCTS[operator]:
        contracted_axis = 2 if k == _BATCHED_PRODUCTS[operator] else 1
        return Fate.IS_TIME if place.axis == contracted_axis else place
    if k == 0 and is_time(node, operator, place, shape):
        return Fate.IS_TIME
    if operator in ALL_LAYERS_AT_ONCE and len(shape) == 3 and (k == 0 or place.axis == 1):
        return place.along(0 if len(results) == 1 and _is_batch_first(node, operator) else 1)
    if operator in PICKS:
        return picked(node, operator, place, shape, results, n)
    if operator in _DROPPING_AXES:
        return _without_axes(node, operator, place, shape, result)
    if operator in _PAIRWISE and (k > 0 or operator == "Pdist"):
        return Fate.MIXED
    if operator in _SCATTERS:
        return place if k == 0 else Fate.UNKNOWN
    if operator == "Stack":
        (new_axis,) = saved_axes(node, len(result))
        return place.along(place.axis + (new_axis <= place.axis))
    has_axes = internals.has_saved(node, "dim") or internals.has_saved(node, "dims")
    if has_axes and place.axis in saved_axes(node, len(shape)):
        return Fate.PICKED if operator in ("Gather", "Cat") else Fate.MIXED
    return _kept(operator, place, shape, result)


def is_time(node: Node, operator: str, place: Place, shape: Shape) -> bool:
    """Whether attention, a convolution or a recurrent layer runs along this axis of its input."""
    if operator.startswith("ScaledDotProduct") or operator == "Convolution":
        return place.axis == 2
    if operator not in RECURRENT or len(shape) != 3:
        return False
    return place.axis == (1 if _is_batch_first(node, operator) else 0)


def _is_batch_first(recurrent: Node, operator: str) -> bool:
    return operator in ALL_LAYERS_AT_ONCE and internals.saved(recurrent, "batch_first")


def _kept(operator: str, place: Place, shape: Shape, result: Shape) -> Whereabouts:
    axis = place.axis + max(len(result) - len(shape), 0)  # as broadcasting aligns them
    if axis >= len(result):
        return Fate.UNKNOWN if prod(result) > 1 else Fate.POOLED
    is_repeated = operator == "Repeat" and place.listed is None
    if result[axis] == shape[place.axis] or is_repeated:
        return place.along(axis)
    return Fate.UNKNOWN if place.listed is None else Fate.PICKED


def _without_axes(
    node: Node, operator: str, place: Place, shape: Shape, result: Shape
) -> Whereabouts:
    axes = saved_axes(node, len(shape))
    if place.axis not in axes:
        n_dropped = 0 if len(result) == len(shape) else sum(axis < place.axis for axis in axes)
        return place.along(place.axis - n_dropped)
    if operator in ("Select", "Unbind"):
        return Fate.PICKED
    # A norm over the whole batch only scales all examples' terms alike.
    is_sum = operator in ("Sum", "Mean") or (prod(result) == 1 and "Norm" in operator)
    return Fate.POOLED if is_sum else Fate.MIXED


def saved_axes(node: Node, ndim: int) -> list[int]:
    """The node's ``dim`` or ``dims``. An operator without them acts on all axes."""
    names = [name for name in ("dim", "dims") if internals.has_saved(node, name)]
    saved = internals.saved(node, names[0]) if names else None
    if saved is None or saved == ():
        return list(range(ndim))
    return [
        internals.signed(axis) % ndim for axis in ([saved] if isinstance(saved, int) else saved)
    ]


def _order(node: Node, operator: str, ndim: int) -> list[int]:
    """The operand's axes, in the order of the result's."""
    if operator == "T":
        return list(reversed(range(ndim)))
    if operator == "Permute":
        return saved_axes(node, ndim)
    one, other = (internals.signed(internals.saved(node, name)) % ndim for name in ("dim0", "dim1"))
    order = list(range(ndim))
    order[one] = other
    order[other] = one
    return order
