"""Backward rules for operators that treat each row on its own, applied to chosen rows only.

Each takes ``delta``, the gradient δ at some rows of a node's result, and gives the gradient at the
same rows of operand ``k``.
"""

from math import prod

import torch
from torch import Tensor

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.per_example.layers import MATRIX_OPERAND, arithmetic, saved_moments
from sgnstats.capture.per_example.nodes import (
    ARITHMETIC,
    BATCH_NORMS,
    RESHAPES,
    Node,
    kind,
    operand_shape,
    overload,
    saved_axis,
    shape_of,
    uses_batch_statistics,
)
from sgnstats.capture.per_example.pairs import Rows
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.internals import saved

# Their Jacobian in the first operand is diagonal.
_ENTRYWISE = frozenset(
    (
        "LeakyRelu Elu Celu Gelu Silu Mish Softplus Tanh Sigmoid LogSigmoid Hardtanh Hardswish "
        "Exp Log Log1P Sqrt Rsqrt Pow Neg Abs Sin Cos Clamp ClampMin ClampMax Threshold "
        "MaskedFill Rsub Reciprocal NativeDropout"
    ).split()
)
_OVER_ALL_AXES = ("SumBackward0", "MeanBackward0")  # the overloads without ``dim``


def row_gradient(node: Node, k: int, delta: Tensor, rows: Rows) -> Tensor:
    """From the gradient at some rows of ``node``'s result, that at the same rows of operand k."""
    operator = kind(node)
    result_shape = shape_of(node)
    input_shape = operand_shape(node, k)
    if input_shape[:1] != result_shape[:1]:
        raise NotApplicable(f"{operator} does not keep the rows")
    shape = (len(delta), *input_shape[1:])
    if operator in RESHAPES:
        return delta.reshape(shape)
    if operator in ARITHMETIC:
        return arithmetic(node, k, delta, rows).sum_to_size(shape)
    if operator == "Expand" and len(input_shape) == len(result_shape):
        return delta.sum_to_size(shape)
    if operator in MATRIX_OPERAND:
        return _linear(node, k, delta, shape)
    if operator == "Linear" and k == 0 and len(result_shape) == len(input_shape) > 1:
        return through_weight(node, delta)
    if operator == "Relu":
        return delta * (rows.pick(saved(node, "result")) > 0)
    if _is_entrywise(node) and k == 0 and input_shape == result_shape:
        return _entrywise(node, delta, rows)
    if operator in ("Softmax", "LogSoftmax"):
        return _softmax(node, delta, rows)
    if operator == "NativeLayerNorm" and len(saved(node, "normalized_shape")) < len(result_shape):
        return _layer_norm(node, delta, rows)
    if operator == "FusedRmsNorm" and len(saved(node, "normalized_shape")) < len(result_shape):
        return _rms_norm(node, delta, rows)
    if operator in ("Sum", "Mean") and overload(node) not in _OVER_ALL_AXES and saved(node, "dim"):
        return _reduction(node, delta, shape)
    if operator == "Cat":
        return _concatenation(node, k, delta)
    raise NotApplicable(f"there is no row rule for {operator}")


def _require_within_rows(*axes: int) -> None:
    if 0 in axes:
        raise NotApplicable("an operator works across the rows")


def _linear(node: Node, k: int, delta: Tensor, shape: tuple[int, ...]) -> Tensor:
    """βb + αXW gives βδ for b, and αδWᵀ for X."""
    if kind(node) == "Mm":
        return through_weight(node, delta)
    if k == 0:
        return (delta * saved(node, "beta")).sum_to_size(shape)
    return saved(node, "alpha") * through_weight(node, delta)


def through_weight(node: Node, delta: Tensor) -> Tensor:
    """δWᵀ, for a node that multiplies its rows by W. linear() holds that matrix transposed."""
    if kind(node) == "Linear":
        return delta @ saved(node, "weight").detach()
    return delta @ saved(node, "mat2").detach().T


def _is_entrywise(node: Node) -> bool:
    if kind(node) in BATCH_NORMS:
        return not uses_batch_statistics(node)
    return kind(node) in _ENTRYWISE


def _entrywise(node: Node, delta: Tensor, rows: Rows) -> Tensor:
    """f(x) gives δ f′(x). Autograd's own node gives f′(x), when it is applied to ones."""
    with torch.no_grad():
        gradients = node(delta.new_ones(shape_of(node)))
    slope = gradients[0] if isinstance(gradients, tuple) else gradients
    return delta * rows.pick(slope)


def _softmax(node: Node, delta: Tensor, rows: Rows) -> Tensor:
    """With p the probabilities, softmax gives p (δ - Σ pδ) and its logarithm gives δ - p Σ δ."""
    axis = saved_axis(node, delta.ndim)
    _require_within_rows(axis)
    backward = internals.softmax_backward(log=kind(node) == "LogSoftmax")
    return backward(delta, rows.pick(saved(node, "result")), axis, delta.dtype)


def _layer_norm(node: Node, delta: Tensor, rows: Rows) -> Tensor:
    """γz + β with z = (x - μ) / σ gives (γδ - mean(γδ) - z mean(zγδ)) / σ."""
    mean, inverse_std = saved_moments(node, rows)
    weight = saved(node, "weight")
    input_gradient, _, _ = internals.layer_norm_backward()(
        grad_out=delta,
        input=rows.pick(saved(node, "input")),
        normalized_shape=saved(node, "normalized_shape"),
        mean=mean,
        rstd=inverse_std,
        weight=None if weight is None else weight.detach(),
        bias=None,
        output_mask=[True, False, False],
    )
    return input_gradient


def _rms_norm(node: Node, delta: Tensor, rows: Rows) -> Tensor:
    """γz with z = x / r, for the root mean square r of x, gives (γδ - z mean(zγδ)) / r."""
    inverse_rms = rows.pick(saved(node, "result1"))
    normalized = rows.pick(saved(node, "input")) * inverse_rms
    weight = saved(node, "weight")
    scaled = delta if weight is None else delta * weight.detach()
    axes = tuple(range(-len(saved(node, "normalized_shape")), 0))
    return (scaled - normalized * (normalized * scaled).mean(axes, keepdim=True)) * inverse_rms


def _reduction(node: Node, delta: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Each term of a sum gets δ, and each of the m terms of a mean gets δ / m."""
    axes = [internals.signed(axis) % len(shape) for axis in saved(node, "dim")]
    _require_within_rows(*axes)
    per_term = delta.reshape([1 if axis in axes else size for axis, size in enumerate(shape)])
    if kind(node) == "Mean":
        per_term = per_term / prod(shape[axis] for axis in axes)
    return per_term.expand(shape)


def _concatenation(node: Node, k: int, delta: Tensor) -> Tensor:
    """Operand k gets its own stretch of δ.

    The node alone knows the widths of operands that need no gradient. So it is handed each entry's
    position along the axis as a gradient, and the first that it passes to operand k is the start.
    """
    result_shape = shape_of(node)
    ndim = len(result_shape)
    axis = saved_axis(node, ndim)
    _require_within_rows(axis)
    positions = torch.arange(result_shape[axis], device=delta.device, dtype=delta.dtype)
    positions = positions.view(-1, *[1] * (ndim - axis - 1)).expand(result_shape)
    with torch.no_grad():
        operand_positions = node(positions)[k]
    start = int(operand_positions[(0,) * ndim])
    return delta.narrow(axis, start, operand_shape(node, k)[axis])
