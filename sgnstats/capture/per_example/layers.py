"""Per-example gradients at the places where parameters enter the autograd graph.

A site is an autograd node with one operand, number ``k``, that comes from the parameters alone.
Given ``delta``, the gradient δ at the node's result row by row, a short rule gives each row's
gradient of that operand. An example's gradient is the sum over its rows.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge
from torch.nn import grad as convolution_gradients

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example.factors import Block, Dense, Lookup, Product, Term, summed
from sgnstats.capture.per_example.nodes import (
    ARITHMETIC,
    BATCH_NORMS,
    Edge,
    Node,
    is_leaf,
    kind,
    leaf_of,
    operand,
    operand_shape,
    overload,
    shape_of,
    upstream,
    uses_batch_statistics,
)
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.internals import saved

VARIES = "the model runs differently on different batches"

# Which operand is W, in mm(X, W) and addmm(b, X, W). X is the one before it.
MATRIX_OPERAND = {"Mm": 1, "Addmm": 2}

LINEAR_INPUT = {"Mm": "self", "Addmm": "mat1", "Linear": "input"}

# The operands of linear(), a convolution or a normalisation.
_INPUT = 0
_WEIGHT = 1
_BIAS = 2
_SAVE_INVERSE_STD = ("cpu", "cuda")  # in BatchNorm; Apple's GPUs save the variance in its place
_MANY_POSITIONS = 2048  # of a convolution, from which it is slow to copy out its patches


@dataclass
class Rows:
    """Which slices of a node's result belong to which example: a list of (example, row) pairs."""

    n: int
    example: Tensor | None = None  # of each pair, ascending; None if slice i is example i
    row: Tensor | None = None  # of each pair; None if pair p is slice p
    axis: int = 0  # along which the slices lie
    dtype: torch.dtype | None = None  # in which numbers are picked, if not in their own
    run: int = 0  # the pairs of each example, where all are known to have as many

    def cast(self, tensor: Tensor) -> Tensor:
        is_kept = self.dtype in (None, tensor.dtype) or not tensor.is_floating_point()
        return tensor if is_kept else tensor.to(self.dtype)

    def example_of_pair(self, device: torch.device) -> Tensor:
        return torch.arange(self.n, device=device) if self.example is None else self.example

    def of_examples(self, chosen: Tensor) -> "Rows":
        """The pairs of these examples, which are ascending and are numbered anew."""
        example = self.example_of_pair(chosen.device)
        pairs = torch.isin(example, chosen).nonzero().flatten()
        return replace(
            self,
            n=len(chosen),
            example=torch.searchsorted(chosen, example[pairs]),
            row=pairs if self.row is None else self.row[pairs],
        )

    def only(self, example: int, tensor: Tensor) -> Tensor:
        """``tensor`` with zeros in all slices but those of one example."""
        pairs = (self.example_of_pair(tensor.device) == example).nonzero().flatten()
        row = pairs if self.row is None else self.row[pairs]
        own = tensor.index_select(self.axis, row)
        return torch.zeros_like(tensor).index_copy_(self.axis, row, own)

    def pick(self, tensor: Tensor) -> Tensor:
        """Each pair's slice of ``tensor``, along the first axis."""
        moved = tensor.detach().movedim(self.axis, 0) if self.axis else tensor.detach()
        return self.cast(moved if self.row is None else moved.index_select(0, self.row))

    def pick_operand(self, tensor: Tensor, ndim: int) -> Tensor:
        """Like ``pick``, for an operand that is broadcast to ``ndim`` dimensions."""
        padded = tensor.detach()[(None,) * (ndim - tensor.ndim)]
        if padded.shape[self.axis] == 1:  # all rows share it
            return padded.movedim(self.axis, 0)
        return self.pick(padded)

    def total(self, by_pair: Tensor) -> Dense:
        """The sum over each example's pairs."""
        flat = by_pair if by_pair.ndim == 2 else by_pair.reshape(len(by_pair), -1)
        if self.example is None:
            return Dense(flat)
        if self.run:
            return Dense(flat.unflatten(0, (self.n, self.run)).sum(1))
        return Dense(flat.new_zeros(self.n, flat.shape[1]).index_add_(0, self.example, flat))


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where the examples lie in a node's result."""

    axis: int
    name: str  # a key of Source.row_examples

    def rows(self, n: int, length: int, ways: dict[str, Tensor], dtype: torch.dtype) -> Rows:
        """``ways`` is what the source says of ``length`` rows in a batch of ``n``."""
        example = ways.get(self.name)
        if example is None:
            raise NotApplicable(VARIES)
        if length == n and self.name in ("blocks", "graphs"):
            return Rows(n, axis=self.axis, dtype=dtype)
        if self.name in ("blocks", "nodes"):
            return Rows(n, example, axis=self.axis, dtype=dtype)
        example, row = example.sort(stable=True)
        return Rows(n, example, row, self.axis, dtype)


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
    kernel_shape = operand_shape(convolution, _WEIGHT)[2:]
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
    n_outputs, *kernel_shape = operand_shape(convolution, _WEIGHT)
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
    n_outputs, *kernel_shape = operand_shape(node, _WEIGHT)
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
    if k != _WEIGHT:
        return summed_over_copies(node, k, delta, rows)
    inputs = rows.pick(saved(node, "input"))
    mean, inverse_std = saved_moments(node, rows)
    return summed_over_copies(node, k, delta * (inputs - mean) * inverse_std, rows)


def _rms_norm(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """In γx / r, with r the root mean square of x, an entry gives δx / r for the weight γ."""
    if k != _WEIGHT:
        raise NotApplicable("there is no rule for this use of an RMS norm")
    normalized = rows.pick(saved(node, "input")) * rows.pick(saved(node, "result1"))
    return summed_over_copies(node, k, delta * normalized, rows)


def _group_norm(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """As for layer norm, with μ and σ for each group, and γ and β for each channel."""
    if k != _WEIGHT:
        return _per_channel(delta, rows)
    mean, inverse_std = saved_moments(node, rows)
    by_group = rows.pick(saved(node, "input")).reshape(*mean.shape, -1)
    normalized = (by_group - mean[..., None]) * inverse_std[..., None]
    return _per_channel(delta * normalized.view(delta.shape), rows)


def _batch_norm(node: Node, k: int, delta: Tensor, rows: Rows) -> Block:
    """As for layer norm, with μ and σ for each channel: the batch's, or the running ones."""
    if k != _WEIGHT or rows.axis != 0:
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
    "Linear": _whole_linear,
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


class Collector:
    """Gathers the sites' gradients into one block per parameter. Several uses add up.

    ``allows_hooks`` is for a caller that finds out by itself whether a hook changes a gradient.
    """

    def __init__(self, parameters: Parameters, *, allows_hooks: bool = False) -> None:
        self.parameters = parameters
        self._allows_hooks = allows_hooks
        self.terms: dict[int, list[Term]] = defaultdict(list)

    def reached(self, node: Node) -> list[int]:
        """The measured parameters that ``node`` was computed from."""
        leaves = [internals.leaf_tensor(source) for source in upstream(node) if is_leaf(source)]
        places = self.parameters.places
        return [places[id(leaf)] for leaf in leaves if id(leaf) in places]

    def add_site(self, node: Node, k: int, delta: Tensor, rows: Rows) -> None:
        if self.reached(operand(node, k)):
            rule = RULES[kind(node)]
            self.add(node.next_functions[k], rule(node, k, delta, rows))

    def add(self, edge: Edge, block: Term, reached: list[int] | None = None) -> None:
        """Take the per-example gradients of the tensor at ``edge`` back to the parameters."""
        node, _ = edge
        reached = reached or self.reached(node)
        if not reached:
            return
        hooks = (internals.gradient_hooks(self.parameters.tensors[i]) for i in reached)
        if not self._allows_hooks and any(hooks):
            raise NotApplicable("a parameter has a gradient hook")
        leaf, transposed = leaf_of(node)
        if leaf is not None and not transposed:  # a reshaping keeps the order of the entries
            self.terms[reached[0]].append(block)
        elif leaf is not None and isinstance(block, Product):  # nn.Linear multiplies by Wᵀ
            self.terms[reached[0]].append(replace(block, transposed=not block.transposed))
        else:
            self._add_through_autograd(edge, block.dense().values, reached)

    def _add_through_autograd(self, edge: Edge, by_example: Tensor, reached: list[int]) -> None:
        """For a weight that is computed from parameters: one batched backward pass from it."""
        n = len(by_example)
        try:
            gradients = torch.autograd.grad(
                outputs=[GradientEdge(*edge)],
                inputs=[self.parameters.tensors[i] for i in reached],
                grad_outputs=[by_example.view(n, *shape_of(*edge))],
                retain_graph=True,
                is_grads_batched=True,
            )
        except RuntimeError as error:
            raise NotApplicable(
                f"a weight made from parameters cannot be batched: {error}"
            ) from None
        for i, gradient in zip(reached, gradients, strict=True):
            self.terms[i].append(Dense(gradient.reshape(n, -1).to(by_example.dtype)))

    def blocks(self) -> dict[int, Block]:
        """By position among the parameters. One that is never used has none."""
        return {i: _added(self.terms[i]) for i in sorted(self.terms)}


def _added(terms: list[Term]) -> Block:
    is_one_product = len(terms) == 1 and isinstance(terms[0], Product)
    return cast(Product, terms[0]) if is_one_product else summed(terms)
