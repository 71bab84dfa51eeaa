"""Per-example gradients at the places where parameters enter the autograd graph.

A site is an autograd node with one operand, number ``k``, that comes from the parameters alone.
Given ``delta``, the gradient δ at the node's result row by row, a short rule gives each row's
gradient of that operand. An example's gradient is the sum over its rows.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import grad as convolution_gradients

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.per_example.factors import Block, Dense, Lookup, Product, Term
from sgnstats.capture.per_example.nodes import (
    ARITHMETIC,
    BATCH_NORMS,
    Node,
    kind,
    operand_shape,
    overload,
    uses_batch_statistics,
)
from sgnstats.capture.per_example.pairs import Rows
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.internals import saved

# Which operand is W, in mm(X, W) and addmm(b, X, W). X is the one before it.
MATRIX_OPERAND = {"Mm": 1, "Addmm": 2}

WHOLE_LINEAR = "Linear"  # linear(X, W, b) on Apple's GPUs, where X keeps all its axes
LINEAR_INPUT = {
    "Mm": "self",
    "Addmm": "mat1",
    WHOLE_LINEAR: "input",
}  # the name under which X is saved

# The operands of linear(), a convolution or a normalisation.
_INPUT = 0
WEIGHT = 1
_BIAS = 2
_SAVE_INVERSE_STD = ("cpu", "cuda")  # in BatchNorm; Apple's GPUs save the variance in its place
_MANY_POSITIONS = 2048  # of a convolution, from which it is slow to copy out its patches


def summed_over_copies(node: Node, k: int, by_entry: Tensor, rows: Rows) -> Dense:
    """The gradient of an operand that was broadcast: ``by_entry``, summed over its copies."""
    shape = operand_shape(node, k)
    row_shape = [1] * (by_entry.ndim - len(shape)) + list(shape)
    n_rows = row_shape.pop(rows.axis)
    if n_rows != 1:
        raise NotApplicable("a tensor made from parameters has a row for each example")
    if list(by_entry.shape[1:]) != row_shape:
        by_entry = by_entry.sum_to_size(len(by_entry), *row_shape)
    return rows.total(by_entry)


def _rounds(division: Node) -> bool:
    if overload(division) in ("DivBackward0", "DivBackward1"):  # these take no rounding mode
        return False
    return saved(division, "rounding_mode") is not None


def arithmetic(node: Node, k: int, delta: Tensor, rows: Rows) -> Tensor:
    """The gradient of u (``k`` = 0) or of v (``k`` = 1), before broadcasting is undone.

    u ± αv gives δ and ±αδ; uv gives δv and δu; u / v gives δ / v and -δu / v².
    """

    def picked(name: str) -> Any:
        value = saved(node, name)
        if not isinstance(value, Tensor):
            return value
        return value.detach() if value.ndim == 0 else rows.pick_operand(value, delta.ndim)

    operator = kind(node)
    if operator in ("Add", "Sub"):
        if k == 0:
            return delta
        factor = saved(node, "alpha") if operator == "Add" else -saved(node, "alpha")
        return delta if factor == 1 else delta * factor
    if operator == "Mul":
        return delta * picked("other" if k == 0 else "self")
    if _rounds(node):
        return torch.zeros_like(delta)
    if k == 0:
        return delta / picked("other")
    return -delta * picked("self") / picked("other") ** 2


def _arithmetic(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    return summed_over_copies(node, k, arithmetic(node, k, delta, rows), rows)


def linear_input(node: Node) -> Tensor:
    """X, in mm(X, W), addmm(b, X, W) or linear(X, W, b)."""
    if kind(node) == "Addmm" and (saved(node, "alpha") != 1 or saved(node, "beta") != 1):
        raise NotApplicable("addmm is called with alpha or beta")
    inputs = saved(node, LINEAR_INPUT[kind(node)])
    if inputs is None:
        raise NotApplicable("the input of a frozen linear layer is not kept")
    return inputs.detach()


def _linear(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """In βb + XW, a row with input a gives βδ for b, and aδᵀ for W, which stays in factors."""
    weight_operand = MATRIX_OPERAND[kind(node)]
    if rows.axis != 0 or k == weight_operand - 1:
        raise NotApplicable("a weight multiplies the examples from the left")
    if k != weight_operand:
        beta = saved(node, "beta")
        return summed_over_copies(node, k, delta if beta == 1 else delta * beta, rows)
    return _outer_products(linear_input(node), delta, rows, transposed=True)


def _outer_products(inputs: Tensor, delta: Tensor, rows: Rows, *, transposed: bool) -> Product:
    """δaᵀ or its transpose, for each pair's row a of a matrix of ``inputs``."""
    if inputs.layout != torch.strided:
        inputs = inputs.to_dense()
    row = rows.row
    if row is not None:  # keep only the inputs that some pair uses
        used, row = row.unique(return_inverse=True)
        inputs = inputs.index_select(0, used)
    return Product(
        n=rows.n,
        left=delta,
        right=rows.cast(inputs),
        example=rows.example,
        row=row,
        transposed=transposed,
        is_even=rows.run > 0,
    )


def _whole_linear(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """XWᵀ + b is one node on Apple's GPUs, where X may have any number of axes.

    It gives Σₜ δₜaₜᵀ for W, over the positions t of a slice.
    """
    if k == _BIAS:
        return summed_over_copies(node, k, delta, rows)
    if k == _INPUT or rows.axis == delta.ndim - 1 or len(operand_shape(node, k)) != 2:
        raise NotApplicable("there is no rule for this use of a linear layer")
    inputs = linear_input(node)
    if inputs.ndim == 2:
        return _outer_products(inputs, delta, rows, transposed=False)
    return Product(
        n=rows.n,
        left=delta.flatten(0, -2),
        right=rows.pick(inputs).flatten(0, -2),
        example=rows.example_of_pair(delta.device).repeat_interleave(delta.shape[1:-1].numel()),
        is_even=rows.example is None or rows.run > 0,
    )


def _per_channel(by_entry: Tensor, rows: Rows) -> Dense:
    """The gradient of an operand with one number a channel, from (pair, channel, *position)."""
    if rows.axis != 0:
        raise NotApplicable("the examples do not lie along the first axis of a convolution or norm")
    return rows.total(by_entry.flatten(2).sum(2) if by_entry.ndim > 2 else by_entry)


def _patches(convolution: Node, inputs: Tensor) -> Tensor:
    """What the kernel sees, as a view (pair, channel, *offset in the kernel, *position)."""
    kernel_shape = operand_shape(convolution, WEIGHT)[2:]
    strides = saved(convolution, "stride")
    dilations = saved(convolution, "dilation")
    widths = []
    for padding in reversed(saved(convolution, "padding")):  # pad starts from the last axis
        widths += [padding, padding]
    patches = torch.nn.functional.pad(inputs, widths)
    spatial_axes = tuple(range(2, inputs.ndim))
    for axis, size, stride, dilation in zip(
        spatial_axes, kernel_shape, strides, dilations, strict=True
    ):
        span = (size - 1) * dilation + 1
        patches = patches.unfold(axis, span, stride)[..., ::dilation]
    # Unfolding has put the offsets last.
    return patches.movedim(spatial_axes, tuple(axis + len(spatial_axes) for axis in spatial_axes))


def _as_groups(convolution: Node, inputs: Tensor, delta: Tensor) -> Tensor:
    """Each pair's gradient, from one convolution in which every pair is a group of channels."""
    n_outputs, *kernel_shape = operand_shape(convolution, WEIGHT)
    weight_gradient = getattr(convolution_gradients, f"conv{inputs.ndim - 2}d_weight")
    gradients = weight_gradient(
        inputs.flatten(0, 1)[None],
        (len(inputs) * n_outputs, *kernel_shape),
        delta.flatten(0, 1)[None],
        *(saved(convolution, name) for name in ("stride", "padding", "dilation")),
        len(inputs) * saved(convolution, "groups"),
    )
    return gradients.reshape(len(inputs), -1)


def _convolution(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """Within each group of channels, Σₜ δₜaₜᵀ over the positions t, where aₜ is the patch at t."""
    if k == _BIAS:
        return _per_channel(delta, rows)
    if k == _INPUT or rows.axis != 0 or saved(node, "transposed"):
        raise NotApplicable("there is no rule for this use of a convolution")
    inputs = rows.pick(saved(node, "input"))
    n_positions = delta.shape[2:].numel()
    if n_positions >= _MANY_POSITIONS:
        return rows.total(_as_groups(node, inputs, delta))
    patches = _patches(node, inputs)
    n_outputs, *kernel_shape = operand_shape(node, WEIGHT)
    patch_size = prod(kernel_shape)
    has_small_factors = n_positions * (n_outputs + patch_size) < n_outputs * patch_size
    if has_small_factors and saved(node, "groups") == 1:
        return Product(
            n=rows.n,
            left=delta.flatten(2).mT.reshape(-1, n_outputs),
            right=patches.reshape(len(delta), patch_size, n_positions).mT.reshape(-1, patch_size),
            example=rows.example_of_pair(delta.device).repeat_interleave(n_positions),
            is_even=rows.example is None,
        )
    by_group = (len(delta), saved(node, "groups"), -1, n_positions)
    return rows.total(delta.reshape(by_group) @ patches.reshape(by_group).mT)


def _embedding(node: Node, k: int, delta: Tensor, rows: Rows) -> Lookup:
    """Row v of the table gets Σ δₜ over the positions t that hold token v; padding gets nothing."""
    return looked_up(node, rows.pick(saved(node, "indices")), delta, rows)


def looked_up(embedding: Node, indices: Tensor, delta: Tensor, rows: Rows) -> Lookup:
    """The same for ``indices`` that are already laid out by pair, as ``delta`` is."""
    if saved(embedding, "scale_grad_by_freq"):
        raise NotApplicable("an embedding scales its gradient by the frequency of the tokens")
    n_tokens, width = operand_shape(embedding, 0)
    tokens = indices.reshape(len(delta), -1)
    vectors = delta.reshape(-1, width)
    padding_token = internals.signed(saved(embedding, "padding_idx"))
    if padding_token >= 0:  # -1 stands for none
        vectors = vectors.masked_fill(tokens.reshape(-1, 1) == padding_token, 0)
    return Lookup(
        n=rows.n,
        n_tokens=n_tokens,
        example=rows.example_of_pair(delta.device).repeat_interleave(tokens.shape[1]),
        tokens=tokens.flatten().long(),
        vectors=vectors,
        is_even=rows.example is None or rows.run > 0,
    )


def saved_moments(norm: Node, rows: Rows) -> tuple[Tensor, Tensor]:
    """μ and 1 / σ of each pair, as a layer norm or a group norm computed them."""
    return rows.pick(saved(norm, "result1")), rows.pick(saved(norm, "result2"))


def _layer_norm(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """In γ (x - μ) / σ + β, an entry gives δ (x - μ) / σ for the weight γ, and δ for the bias β."""
    if k != WEIGHT:
        return summed_over_copies(node, k, delta, rows)
    inputs = rows.pick(saved(node, "input"))
    mean, inverse_std = saved_moments(node, rows)
    return summed_over_copies(node, k, delta * (inputs - mean) * inverse_std, rows)


def _rms_norm(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """In γx / r, with r the root mean square of x, an entry gives δx / r for the weight γ."""
    if k != WEIGHT:
        raise NotApplicable("there is no rule for this use of an RMS norm")
    normalized = rows.pick(saved(node, "input")) * rows.pick(saved(node, "result1"))
    return summed_over_copies(node, k, delta * normalized, rows)


def _group_norm(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """As for layer norm, with μ and σ for each group, and γ and β for each channel."""
    if k != WEIGHT:
        return _per_channel(delta, rows)
    mean, inverse_std = saved_moments(node, rows)
    by_group = rows.pick(saved(node, "input")).reshape(*mean.shape, -1)
    normalized = (by_group - mean[..., None]) * inverse_std[..., None]
    return _per_channel(delta * normalized.view(delta.shape), rows)


def _batch_norm(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """As for layer norm, with μ and σ for each channel: the batch's, or the running ones."""
    if k != WEIGHT or rows.axis != 0:
        return _per_channel(delta, rows)
    inputs = rows.pick(saved(node, "input"))
    eps = saved(node, "epsilon" if internals.has_saved(node, "epsilon") else "eps")
    if not uses_batch_statistics(node):
        mean = saved(node, "running_mean")
        inverse_std = (rows.cast(saved(node, "running_var")) + eps).rsqrt()
    elif inputs.device.type in _SAVE_INVERSE_STD:
        mean = saved(node, "result1").detach()
        inverse_std = saved(node, "result2").detach()
    else:
        whole = rows.cast(saved(node, "input").detach())
        variance, mean = torch.var_mean(whole, [0, *range(2, whole.ndim)], correction=0)
        inverse_std = (variance + eps).rsqrt()
    centred = inputs - mean.view(-1, *[1] * (inputs.ndim - 2))
    return Dense(_per_channel(centred.mul_(delta), rows).values * inverse_std)


RULES: dict[str, Callable[[Node, int, Tensor, Rows], Term]] = {
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    **dict.fromkeys(MATRIX_OPERAND, _linear),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    "Convolution": _convolution,
    "Embedding": _embedding,
    "FusedRmsNorm": _rms_norm,
    WHOLE_LINEAR: _whole_linear,
    "NativeGroupNorm": _group_norm,
    "NativeLayerNorm": _layer_norm,
}


def by_own_backward(
    node: Node, operands: list[int], deltas: Sequence[Tensor | None], rows: Sequence[Rows | None]
) -> dict[int, Dense]:
    """Without a rule: the node's own backward pass, on each example's rows of each δ in turn."""
    backward = node.apply if isinstance(node, BackwardCFunction) else node
    some_rows = next(own for own in rows if own is not None)
    gradients = defaultdict(list)
    with torch.no_grad():
        for example in range(some_rows.n):
            arguments = [
                None if delta is None or own is None else own.only(example, delta)
                for delta, own in zip(deltas, rows, strict=True)
            ]
            results = backward(*arguments)
            for k in operands:
                result = results[k] if isinstance(results, tuple) else results
                result = result.to_dense().sum_to_size(operand_shape(node, k))
                gradients[k].append(some_rows.cast(result.flatten()))
    return {k: Dense(torch.stack(gradients[k])) for k in operands}
