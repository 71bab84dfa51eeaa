"""Which examples each entry of an operator's result depends on.

Every entry carries a byte with one bit per example. A rule maps the bytes of an operator's
arguments to those of its results, and must be sound: in any batch of these shapes, changing example
j moves no entry that lacks bit j. So it may err only towards more dependence. A rule returns one
array per result, broadcastable to it, or a single array for all results.

A rule does not know along which axis the examples lie. It merges the bytes of the entries that the
operator combines, and where those belong to several examples, the merged byte shows it.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.trace import internals
from sgnstats.capture.trace.tape import Call, describe
from sgnstats.capture.trees import tensors_in


class Bits(Protocol):
    def of(self, value: Any) -> np.ndarray:
        """The bytes of a tensor, in its shape; zeros where the batch plays no part."""

    def chosen_by_data(self, index: Tensor) -> bool:
        """Whether an index tensor could point elsewhere for other data."""


Rule = Callable[[Call, Bits], np.ndarray | list[np.ndarray]]
_SomeRule = TypeVar("_SomeRule", bound=Rule)
RULES: dict[str, Rule] = {}

# Criteria that are one operator, reduction included. These compare entry with entry,
CRITERIA = frozenset(
    (
        "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
        "binary_cross_entropy_with_logits"
    ).split()
)
# and these a row of class scores with a label.
ROW_CRITERIA = frozenset(
    "nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward".split()
)

_NO_EXAMPLE = np.zeros((), np.uint8)


def rule_for(call: Call) -> Rule:
    """Raises KeyError if there is none for this operator, or for this form of it."""
    operator = describe(call.op)
    if operator.pointwise:
        return entrywise
    if any(argument.is_out for argument in internals.schema(call.op).arguments):
        # The rules tell operands by their place among the inputs, which here include the results.
        raise KeyError(f"{operator.name} with out=")
    return RULES[operator.name]


def _rule(names: str) -> Callable[[_SomeRule], _SomeRule]:
    def register(rule: _SomeRule) -> _SomeRule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def merged(bits: np.ndarray, axes: Iterable[int] | None = None) -> np.ndarray:
    """The union along ``axes`` (all by default), which stay with length 1."""
    if bits.ndim == 0:
        return bits
    return np.bitwise_or.reduce(bits, axis=None if axes is None else tuple(axes), keepdims=True)


def _union(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.asarray(reduce(np.bitwise_or, parts))


def _per_row(bits: np.ndarray) -> np.ndarray:
    """One byte for each slice along the first axis."""
    return merged(bits, range(1, bits.ndim)).ravel()


def _with_trailing_axes(bits: np.ndarray, count: int) -> np.ndarray:
    """Append axes of length 1, so that ``bits`` broadcasts against the axes before them."""
    return bits.reshape(bits.shape + (1,) * count)


def _everywhere(call: Call, bits: Bits) -> np.ndarray:
    """Each entry may depend on all that was read."""
    return _union(merged(bits.of(tensor)).reshape(()) for tensor in call.inputs)


# Operators that combine entries


@_rule(
    "to_copy copy clone fill zero masked_fill gelu elu celu silu mish softplus hardtanh "
    "hardswish hardsigmoid hardshrink softshrink leaky_relu threshold log_sigmoid_forward "
    "prelu_kernel floor_divide tril triu eq ne lt le gt ge and or xor iand ior native_dropout"
)
def entrywise(call: Call, bits: Bits) -> np.ndarray:
    """An entry depends on the same entry of each operand, after broadcasting.

    This is the rule of all that torch tags as pointwise. The names above lack the tag in some form.
    """
    return _union(map(bits.of, call.inputs))


@_rule(
    "sum mean nansum amax amin argmax argmin prod var std var_mean std_mean norm "
    "linalg_vector_norm logsumexp any all softmax log_softmax safe_softmax cumsum cumprod "
    "sort topk glu median max min"
)
def _along_axes(call: Call, bits: Bits) -> np.ndarray | list[np.ndarray]:
    """Values and indices alike depend on all entries along ``dim``."""
    if "other" in call.arguments:  # max(a, b) or min(a, b)
        return entrywise(call, bits)
    dim = call.arguments.get("dim")
    if isinstance(dim, int):
        axes = [dim]
    elif dim:
        axes = dim
    else:  # None and [] both mean all axes
        axes = None
    kept = merged(bits.of(call.inputs[0]), axes)
    return [kept if out.ndim == kept.ndim else kept.reshape(out.shape) for out in call.outputs]


@_rule("native_layer_norm fused_rms_norm")
def _layer_norm(call: Call, bits: Bits) -> np.ndarray:
    n_normalized = len(call.arguments["normalized_shape"])
    return merged(entrywise(call, bits), range(-n_normalized, 0))


@_rule("mm addmm bmm baddbmm")
def _matrix_product(call: Call, bits: Bits) -> np.ndarray:
    """Entry (i, j) depends on row i of the left factor and on column j of the right one."""
    *added, left, right = map(bits.of, call.inputs)
    return _union([merged(left, [-1]), merged(right, [-2]), *added])


@_rule("linear")
def _linear(call: Call, bits: Bits) -> np.ndarray:
    """It is one operator on Apple's GPUs. Entry (..., j) depends on row j of the weight."""
    rows, weight, *bias = map(bits.of, call.inputs)
    combined = merged(rows, [-1]) | merged(weight, [-1])[..., 0]
    return _union([combined if weight.ndim > 1 else combined[..., 0], *bias])


@_rule("mv dot")
def _vector_product(call: Call, bits: Bits) -> np.ndarray:
    return merged(entrywise(call, bits), [-1]).reshape(call.outputs[0].shape)


@_rule(
    "convolution max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d "
    "adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d upsample_nearest1d "
    "upsample_nearest2d upsample_linear1d upsample_bilinear2d reflection_pad1d reflection_pad2d "
    "replication_pad1d replication_pad2d max_pool2d adaptive_max_pool3d upsample_nearest3d "
    "upsample_trilinear3d upsample_bicubic2d upsample_nearest_exact1d upsample_nearest_exact2d "
    "upsample_nearest_exact3d upsample_bilinear2d_aa upsample_bicubic2d_aa reflection_pad3d "
    "replication_pad3d"
)
def _sample_wise(call: Call, bits: Bits) -> np.ndarray | list[np.ndarray]:
    """Slice i of each result, along the first axis, depends on slice i of the input.

    This holds for unbatched input too: pooling and padding keep the channels apart, and a
    convolution has been given a batch axis by the time it gets here.
    """
    samples, *weights = map(bits.of, call.inputs)
    if any(weight.any() for weight in weights):
        return _everywhere(call, bits)
    rows = _per_row(samples)
    return [_with_trailing_axes(rows, out.ndim - 1) for out in call.outputs]


@_rule("native_group_norm")
def _group_norm(call: Call, bits: Bits) -> np.ndarray | list[np.ndarray]:
    if call.arguments["N"] != len(call.inputs[0]):  # the kernel goes by N, not by the shape
        return _everywhere(call, bits)
    return _sample_wise(call, bits)


@_rule(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm native_batch_norm_legit "
    "native_batch_norm_legit_no_training batch_norm_with_update batch_norm_no_update"
)
def _batch_norm(call: Call, bits: Bits) -> np.ndarray | list[np.ndarray]:
    samples, *per_channel = map(bits.of, call.inputs)
    is_training = call.arguments.get("training", describe(call.op).name.endswith("with_update"))
    if is_training or any(vector.any() for vector in per_channel):
        return _everywhere(call, bits)
    rows = _with_trailing_axes(_per_row(samples), samples.ndim - 1)
    # Outside training, the further results are empty or made from the running statistics.
    return [rows] + [_NO_EXAMPLE] * (len(call.outputs) - 1)


@_rule(
    "scaled_dot_product_flash_attention_for_cpu scaled_dot_product_flash_attention "
    "scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention "
    "scaled_dot_product_fused_attention_overrideable scaled_dot_product_attention_math_for_mps"
)
def _attention(call: Call, bits: Bits) -> np.ndarray | list[np.ndarray]:
    """Sequences stay apart, in operands laid out as (sequence, ..., position, feature)."""
    operands = [bits.of(tensor) for tensor in call.inputs]
    ndim = operands[0].ndim
    is_shared = any(operand.any() for operand in operands if operand.ndim != ndim)  # a mask
    if is_shared or ndim < 3:
        return _everywhere(call, bits)
    rows = _union(_per_row(operand) for operand in operands if operand.ndim == ndim)
    # The attention and its log-sum-exp are by sequence, head and position; the rest are seeds.
    return [
        _with_trailing_axes(rows, out.ndim - 1) if out.ndim >= 3 else _NO_EXAMPLE
        for out in call.outputs
    ]


@_rule("mkldnn_rnn_layer")
def _recurrent(call: Call, bits: Bits) -> np.ndarray | list[np.ndarray]:
    """The outputs and last states of a sequence depend on all its steps and its first states."""
    steps, *weights, hidden, cell = map(bits.of, call.inputs)  # steps: (time, sequence, feature)
    if any(weight.any() for weight in weights):
        return _everywhere(call, bits)
    rows = merged(steps, [0, 2])[0] | merged(hidden | cell, [-1])
    # The fourth result is exempt: oneDNN's opaque workspace, which torch.lstm does not hand out.
    return [rows] * 3 + [_NO_EXAMPLE] * (len(call.outputs) - 3)


@_rule("cudnn_rnn miopen_rnn lstm_mps")
def _recurrent_stack(call: Call, bits: Bits) -> np.ndarray | list[np.ndarray]:
    """As for one layer, with states laid out as (layer, sequence, feature)."""
    arguments = call.arguments
    weights = tensors_in([arguments.get(name) for name in ("weight", "weight_buf", "params")])
    is_packed = bool(arguments.get("batch_sizes"))
    if is_packed or any(bits.of(weight).any() for weight in weights):
        return _everywhere(call, bits)
    time_axis = 1 if arguments["batch_first"] else 0
    states = map(bits.of, tensors_in([arguments["hx"], arguments.get("cx")]))
    rows = _union(
        [
            merged(bits.of(arguments["input"]), [time_axis, 2]).reshape(-1, 1),
            *(merged(state, [0, 2])[0] for state in states),
        ]
    )
    # After the outputs and the last states come workspaces, which torch does not hand out.
    results = [np.expand_dims(rows, time_axis), rows, rows]
    return results + [_NO_EXAMPLE] * (len(call.outputs) - 3)


@_rule("ctc_loss cudnn_ctc_loss miopen_ctc_loss")
def _ctc(call: Call, bits: Bits) -> list[np.ndarray]:
    """A sequence's loss depends on its scores, its targets and its two lengths.

    Where all targets are one vector, any length may move any sequence's part of it.
    """
    scores, targets, *lengths = map(bits.of, call.inputs)  # scores: (time, sequence, class)
    labelling = [_per_row(targets), *(length.ravel() for length in lengths)]
    if targets.ndim == 1:
        labelling = [merged(part) for part in labelling]
    # The second result is a workspace, which ctc_loss does not hand out.
    return [_union([merged(scores, [0, 2]).ravel(), *labelling]), _NO_EXAMPLE]


@_rule("thnn_fused_lstm_cell thnn_fused_gru_cell")
def _fused_cell(call: Call, bits: Bits) -> np.ndarray:
    """Row i of each result depends on row i of the gates and of the state, and on the biases."""
    return _union(merged(bits.of(tensor), [-1]) for tensor in call.inputs)


# Operators that move entries


@_rule("cat stack flip roll repeat constant_pad_nd pixel_shuffle pixel_unshuffle")
def _moved(call: Call, bits: Bits) -> np.ndarray:
    """The operator itself moves the bytes. Padding depends on no example, so it pads with 0."""
    source, *options = (0 if name == "value" else value for name, value in call.arguments.items())
    if isinstance(source, list | tuple):
        return call.op([_as_tensor(bits.of(part)) for part in source], *options).numpy()
    return call.op(_as_tensor(bits.of(source)), *options).numpy()


def _as_tensor(bits: np.ndarray) -> Tensor:
    return torch.from_numpy(bits.copy())


def _host(index: Tensor) -> np.ndarray:
    return index.cpu().numpy()


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _numpy_place(indices: list[Tensor | None]) -> Any:
    """The ``indices`` of index or index_put, for a numpy array."""
    place: list[slice | np.ndarray] = []
    for index in indices:
        if index is None:
            place.append(slice(None))
        elif _is_mask(index):  # numpy would read bytes as positions
            place.append(_host(index.bool()))
        else:
            place.append(_host(index))
    return tuple(place)


def _axis(call: Call, tensor: Tensor) -> int:
    """The call's ``dim``, counted from the front. Torch lets a scalar pass for a vector."""
    return call.arguments.get("dim", 0) % max(tensor.ndim, 1)


def _reachable(table: np.ndarray, axis: int, index: Tensor, bits: Bits) -> np.ndarray:
    """What a look-up may return. One that the data steers may return any entry along ``axis``."""
    is_one_byte = not any(table.strides)  # repeated, so there is nothing to merge
    if bits.chosen_by_data(index) and not is_one_byte:
        return np.broadcast_to(merged(table, [axis]), table.shape)
    return table


@_rule("index_select embedding")
def _select(call: Call, bits: Bits) -> np.ndarray:
    """An entry depends on what it may be read from, and on the index that steers it."""
    source, index = call.inputs
    if call.arguments.get("scale_grad_by_freq"):  # the gradient counts tokens over the batch
        return _everywhere(call, bits)
    axis = _axis(call, source)
    table = _reachable(bits.of(source), axis, index, bits)
    picked = table[(slice(None),) * axis + (_host(index),)]
    steering = _with_trailing_axes(bits.of(index), source.ndim - axis - 1)
    return (picked | steering).reshape(call.outputs[0].shape)


@_rule("embedding_bag embedding_bag_forward_only")
def _bags(call: Call, bits: Bits) -> np.ndarray | list[np.ndarray]:
    """A bag depends on the indices from its offset to the next, and on their weights."""
    table, indices, offsets, *weights = call.inputs
    is_shared = bits.of(table).any() or call.arguments["scale_grad_by_freq"]
    if is_shared or bits.chosen_by_data(offsets):
        return _everywhere(call, bits)
    members = _union(map(bits.of, [indices, *weights]))
    bag = np.searchsorted(_host(offsets), np.arange(len(members)), side="right") - 1
    rows = np.zeros(len(call.outputs[0]), np.uint8)
    # Some kernels count what follows a last offset to the last bag.
    np.bitwise_or.at(rows, bag.clip(0, len(rows) - 1), members)
    # The other results serve the backward pass, and F.embedding_bag does not hand them out.
    return [rows[:, None]] + [_NO_EXAMPLE] * (len(call.outputs) - 1)


@_rule("gather")
def _gather(call: Call, bits: Bits) -> np.ndarray:
    source, index = call.inputs
    axis = _axis(call, source)
    table = _as_tensor(_reachable(bits.of(source), axis, index, bits))
    return table.gather(axis, index.cpu()).numpy() | bits.of(index)


@_rule("index")
def _index(call: Call, bits: Bits) -> np.ndarray:
    """``source[indices]``, where each index is None, a tensor of positions or a mask."""
    indices = call.arguments["indices"]
    table = bits.of(call.arguments["self"])
    steering = []
    axis = 0
    for index in indices:
        if index is None:
            axis += 1
        elif _is_mask(index):
            if bits.chosen_by_data(index):  # then so is the place of every entry in the result
                return _everywhere(call, bits)
            steering.append(bits.of(index)[_host(index.bool())])
            axis += index.ndim
        else:
            table = _reachable(table, axis, index, bits)  # several indices reach their product
            steering.append(bits.of(index))
            axis += 1
    picked = table[_numpy_place(indices)]
    # The indices' common shape stands where they do if they are adjacent, and otherwise in front.
    given = [k for k, index in enumerate(indices) if index is not None]
    are_adjacent = given[-1] - given[0] + 1 == len(given)
    n_leading = given[0] if are_adjacent else 0
    common = _union(steering)
    return picked | _with_trailing_axes(common, picked.ndim - n_leading - common.ndim)


@_rule("scatter scatter_add scatter_reduce index_add")
def _scatter(call: Call, bits: Bits) -> np.ndarray:
    """An entry depends on its old value, and on each source entry and index that may reach it."""
    target, index, *sources = call.inputs  # no source if a number is scattered
    axis = _axis(call, target)
    n_trailing = target.ndim - axis - 1
    destination = _host(index)
    steering = bits.of(index)
    if describe(call.op).name == "index_add":  # one index for a whole slice
        shape = sources[0].shape
        destination = np.broadcast_to(_with_trailing_axes(destination, n_trailing), shape)
        steering = np.broadcast_to(_with_trailing_axes(steering, n_trailing), shape)
    indexed = tuple(map(slice, destination.shape))  # a source may be larger than the index
    sent = _union([steering, *(bits.of(source)[indexed] for source in sources)])
    place: list[Any] = list(np.indices(destination.shape, sparse=True))
    if bits.chosen_by_data(index):  # it could land anywhere along the axis
        place[axis] = _with_trailing_axes(np.arange(target.shape[axis]), n_trailing)
        sent = merged(sent, [axis])
    else:
        place[axis] = destination
    result = bits.of(target).copy()
    np.bitwise_or.at(result, tuple(place), sent)
    return result


@_rule("index_put index_put_impl")
def _put(call: Call, bits: Bits) -> np.ndarray:
    """``target[indices] = values``, or ``+=``."""
    target = bits.of(call.arguments["self"])
    values = bits.of(call.arguments["values"])
    indices = call.arguments["indices"]
    is_masked_fill = len(indices) == 1 and _is_mask(indices[0]) and values.size == 1
    if is_masked_fill:
        mask = bits.of(indices[0])
        return target | _with_trailing_axes(mask, target.ndim - mask.ndim) | values.reshape(())
    if any(bits.of(index).any() for index in indices if index is not None):
        return _everywhere(call, bits)
    result = target.copy()
    np.bitwise_or.at(result, _numpy_place(indices), values)
    return result


def criterion_terms(call: Call, bits: Bits) -> np.ndarray:
    """The bytes of the terms that a criterion goes on to reduce."""
    if describe(call.op).name in CRITERIA:
        return entrywise(call, bits)
    scores, labels, *class_weights = map(bits.of, call.inputs)
    if describe(call.op).name.startswith("multilabel"):  # a row of labels for each row of scores
        return merged(scores | labels, [-1])[..., 0]
    class_axis = 0 if scores.ndim == 1 else 1
    terms = merged(scores, [class_axis]).reshape(labels.shape) | labels
    return _union([terms, *(merged(weights).reshape(()) for weights in class_weights)])
