"""The per-example gradients of one parameter, written out or as sums of outer products.

Throughout, gᵢ is example i's gradient of the parameter, flattened in the parameter's own order.
Both forms answer the same questions about it, so that the paths need not tell them apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sgnstats.capture.costs import Costs, Shape
from sgnstats.tensors.devices import wide_type, widened
from sgnstats.tensors.rows import (
    WORKSPACE,
    pieces,
    row_sums,
    self_product,
    sparse_self_product,
    starts_of,
    workspace,
)

# A long sum is taken in runs in the factors' own precision, and the runs are added in float64.
_PAIRS_IN_A_RUN = 2048
_FEWEST_COLUMNS_IN_A_RUN = 8192

TILES = 2  # workspaces that a tile of written-out gradients may fill
_NARROWEST_TILE = 2048  # entries of each example, below which products are slow
_PRODUCT_EACH = 400_000  # multiply-adds, from which an example is worth a product of its own
_DENSITY_SAMPLE = 32  # rows from which the share of zeros is estimated
_PAIRS_IN_A_PRODUCT = 1024  # directions are taken few enough at a time to leave room for these


def tile_rows(n: int, n_rows: int, n_columns: int, like: Tensor) -> Iterator[tuple[slice, slice]]:
    """Cut ``n`` examples' matrices into tiles: the rows of each, and its places in a flat gᵢ."""
    entries = max(TILES * workspace(like.device) // n, _NARROWEST_TILE)
    height = max(entries // n_columns, 1)
    for start in range(0, n_rows, height):
        stop = min(start + height, n_rows)
        yield slice(start, stop), slice(start * n_columns, stop * n_columns)


@dataclass
class Dense:
    """Row i is gᵢ."""

    values: Tensor

    @property
    def shape(self) -> Shape:
        n, size = self.values.shape
        return Shape(n=n, left=size)

    @property
    def entries_held(self) -> int:
        return self.values.numel()

    def dense(self) -> "Dense":
        return self

    def tiles(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Copies of a few entries of all gᵢ at a time: their places, and (example, entry)."""
        n, size = self.values.shape
        for _, places in tile_rows(n, size, 1, self.values):
            yield places, self.values[:, places].to(dtype, copy=True)

    def take(self, examples: Tensor | slice) -> "Dense":
        return Dense(self.values[examples])

    def scaled(self, factors: Tensor) -> "Dense":
        return Dense(self.values * factors[:, None].to(self.values.dtype))

    def to(self, dtype: torch.dtype) -> "Dense":
        return Dense(self.values.to(dtype))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Σᵢ weights[i] gᵢ, in the weights' float64."""
        weighted = weights.nonzero().flatten()
        total = weights.new_zeros(self.values.shape[1])
        for piece in pieces(len(weighted), len(total), total):
            examples = weighted[piece]
            total += weights[examples].to(self.values.dtype) @ self.values.index_select(0, examples)
        return total

    def dot(self, directions: Tensor) -> Tensor:
        """gᵢ · v for each row v of ``directions``, as (example, direction)."""
        return self.values @ directions.to(self.values.dtype).T

    def entries(self, index: Tensor) -> Tensor:
        """gᵢ[index], as (example, entry)."""
        return self.values[:, index]

    def gram(self, dtype: torch.dtype) -> Tensor:
        """gᵢ · gⱼ in float64, with products in ``dtype``."""
        n, size = self.values.shape
        gram = self.values.new_zeros(n, n, dtype=wide_type(self.values.device))
        run = max(_FEWEST_COLUMNS_IN_A_RUN, WORKSPACE // n)
        for start in range(0, size, run):
            gram += self_product(self.values[:, start : start + run].to(dtype))
        return gram


@dataclass
class Product:
    """gᵢ = Σₚ δₚ aₚᵀ over the pairs p of example i, with δₚ = ``left[p]``, aₚ = ``right[row[p]]``.

    For a linear layer, δ is the gradient at the output and a is the input. An example has one pair
    for each place at which it uses the layer: each token, or each node of its receptive field.

    With one pair an example, |gᵢ|² = |δᵢ|² |aᵢ|² needs no gradient to be formed (Goodfellow 2015,
    "Efficient per-example gradient computations", arXiv:1510.01799). The methods extend this by
    (δaᵀ) · (δ′a′ᵀ) = (δ · δ′)(a · a′).
    """

    n: int
    left: Tensor
    right: Tensor
    example: Tensor | None = None  # of each pair, ascending; None if pair i is example i's only one
    row: Tensor | None = None  # None if pair p uses row p, as it must where ``example`` is None
    transposed: bool = False  # the parameter is laid out as (right, left)
    is_even: bool = False  # all examples are known to have as many pairs

    @cached_property
    def shape(self) -> Shape:
        n_pairs, left_width = self.left.shape
        n_rows, right_width = self.right.shape
        sample = self.right[:: n_rows // _DENSITY_SAMPLE + 1]
        return Shape(
            n=self.n,
            left=left_width,
            right=right_width,
            pairs=n_pairs,
            rows=n_rows,
            density=int(sample.count_nonzero()) / max(sample.numel(), 1),
        )

    @cached_property
    def _counts(self) -> Tensor:
        """How many pairs each example has."""
        assert self.example is not None
        return torch.bincount(self.example, minlength=self.n)

    def row_of_pair(self) -> Tensor:
        if self.row is None:
            return torch.arange(len(self.left), device=self.left.device)
        return self.row

    def _by_pair(self, by_row: Tensor) -> Tensor:
        return by_row if self.row is None else by_row.index_select(0, self.row)

    def right_by_pair(self) -> Tensor:
        return self._by_pair(self.right)

    def take(self, examples: Tensor) -> "Product":
        """Only for a block with one pair an example."""
        assert self.example is None
        return replace(self, n=len(examples), left=self.left[examples], right=self.right[examples])

    def _by_example(self, by_pair: Tensor) -> Tensor:
        if self.example is None:
            return by_pair
        return by_pair.new_zeros(self.n, by_pair.shape[1]).index_add_(0, self.example, by_pair)

    def _flat(self, matrices: Tensor) -> Tensor:
        """From (..., left, right) to the parameter's own order."""
        return (matrices.mT if self.transposed else matrices).flatten(-2)

    def as_matrices(self, flat: Tensor) -> Tensor:
        """From the parameter's own order to (..., left, right)."""
        if self.transposed:
            return flat.unflatten(-1, (self.shape.right, self.shape.left)).mT
        return flat.unflatten(-1, (self.shape.left, self.shape.right))

    def dense(self) -> Dense:
        """Each gᵢ written out."""
        n_pairs, left_width = self.left.shape
        is_known_even = self.example is None or self.is_even
        equal_counts = is_known_even or bool((self._counts * self.n == n_pairs).all())
        is_large = n_pairs * left_width * self.right.shape[1] > _PRODUCT_EACH * self.n
        if self.example is not None and is_large:
            return Dense(self._one_product_each())
        if not equal_counts:
            return Dense(self._flat(self._ragged_sums()))
        left = self.left.reshape(self.n, -1, left_width)
        right = self._by_pair(self.right).reshape(self.n, -1, self.right.shape[1])
        return Dense(self._flat(left.mT @ right))

    def tiles(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """All gᵢ written out, a few rows at a time: their places, and (example, entry)."""
        by_row, by_column = (self.right, self.left) if self.transposed else (self.left, self.right)
        whole = by_column.to(dtype)
        for rows, places in tile_rows(self.n, by_row.shape[1], whole.shape[1], whole):
            cut = by_row[:, rows].to(dtype)
            left, right = (whole, cut) if self.transposed else (cut, whole)
            yield places, replace(self, left=left, right=right).dense().values

    def _one_product_each(self) -> Tensor:
        widths = self.left.shape[1], self.right.shape[1]
        matrices = self.left.new_empty(self.n, *(widths[::-1] if self.transposed else widths))
        counts = [len(self.left) // self.n] * self.n if self.is_even else self._counts.tolist()
        parts = zip(self.left.split(counts), self.row_of_pair().split(counts), strict=True)
        for out, (left, rows) in zip(matrices, parts, strict=True):
            right = self.right.index_select(0, rows)
            torch.mm(*((right.T, left) if self.transposed else (left.T, right)), out=out)
        return matrices.flatten(1)

    def _ragged_sums(self) -> Tensor:
        """Row c of gᵢ is Σₚ δₚ[c] aₚ: one weighted sum of rows of ``right`` for each (i, c).

        The terms (p, c) are put in the order (i, c, p), so that those of each sum are adjacent.
        """
        n_pairs, width = self.left.shape
        device = self.left.device
        first_pair = starts_of(self._counts)
        column = torch.arange(width, device=device)
        first_term = first_pair[:, None] * width + self._counts[:, None] * column  # by (i, c)
        rank_in_example = torch.arange(n_pairs, device=device) - first_pair[self.example]
        place = (first_term[self.example] + rank_in_example[:, None]).flatten()  # by (p, c)
        rows = self.row_of_pair().repeat_interleave(width)
        index = torch.empty_like(place).scatter_(0, place, rows)
        weights = self.left.new_empty(len(place)).scatter_(0, place, self.left.flatten())
        return row_sums(self.right, index, first_term.flatten(), weights).view(self.n, width, -1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Σᵢ weights[i] gᵢ, in the weights' float64."""
        pair_weights = weights if self.example is None else weights[self.example]
        if self.row is not None and 2 * len(self.right) < len(
            self.left
        ):  # add up each row's δ first
            weighted = self.left * pair_weights[:, None]
            by_row = weights.new_zeros(len(self.right), self.left.shape[1])
            by_row = by_row.index_add_(0, self.row, weighted).to(self.left.dtype)
            rows = Product(len(by_row), by_row, self.right, transposed=self.transposed)
            return rows.weighted_sum(weights.new_ones(len(by_row)))
        row_of_pair = self.row_of_pair()
        total = weights.new_zeros(self.left.shape[1], self.right.shape[1])
        for pairs in pair_weights.nonzero().flatten().split(_PAIRS_IN_A_RUN):
            left = self.left.index_select(0, pairs) * pair_weights[pairs, None].to(self.left.dtype)
            total += left.T @ self.right.index_select(0, row_of_pair[pairs])
        return self._flat(total)

    def dot(self, directions: Tensor) -> Tensor:
        """gᵢ · V = Σₚ δₚᵀ V aₚ for each row V of ``directions``, as (example, direction)."""
        n_pairs, left_width = self.left.shape
        matrices = self.as_matrices(directions.to(self.left.dtype))
        by_pair = self.left.new_empty(n_pairs, len(matrices))
        for group in pieces(len(matrices), _PAIRS_IN_A_PRODUCT * left_width, by_pair):
            stacked = matrices[group].flatten(0, 1).T
            by_row = self.right @ stacked if len(self.right) < n_pairs else None
            for pairs in pieces(n_pairs, stacked.shape[1], by_pair):
                rows = pairs if self.row is None else self.row[pairs]
                mapped = self.right[rows] @ stacked if by_row is None else by_row[rows]
                mapped = mapped.unflatten(1, (-1, left_width))  # V aₚ
                by_pair[pairs, group] = mapped.mul_(self.left[pairs, None]).sum(2)
        return self._by_example(by_pair)

    def entries(self, index: Tensor) -> Tensor:
        """gᵢ[index], as (example, entry). Entry (c, d) of gᵢ is Σₚ δₚ[c] aₚ[d]."""
        if self.transposed:
            left_column = index % self.left.shape[1]
            right_column = index // self.left.shape[1]
        else:
            left_column = index // self.right.shape[1]
            right_column = index % self.right.shape[1]
        by_pair = self.left[:, left_column] * self._by_pair(self.right[:, right_column])
        return self._by_example(by_pair)

    def gram(self, dtype: torch.dtype) -> Tensor:
        """gᵢ · gⱼ = Σ (δₚ · δq)(aₚ · aq) over the pairs p of i and q of j, in float64.

        The products are in ``dtype``. With many pairs it is cheaper to write the gradients out.
        """
        block = replace(self, left=self.left.to(dtype), right=self.right.to(dtype))
        costs = Costs.on(self.left.device, dtype)
        if costs.gram_written_out(self.shape) < costs.gram_from_factors(self.shape):
            return block.dense().gram(dtype)
        kernel = block.kernel()
        if self.example is None:
            return widened(kernel.mul_(self_product(block.left)))
        return block._sum_over_pairs(kernel)

    def kernel(self) -> Tensor:
        """aᵣ · aₛ for all rows r and s of the table."""
        costs = Costs.on(self.left.device, self.right.dtype)
        is_dense = costs.dense_kernel(self.shape) < costs.sparse_kernel(self.shape)
        return (self_product if is_dense else sparse_self_product)(self.right)

    def _sum_over_pairs(self, kernel: Tensor) -> Tensor:
        """The Gram matrix, given ``kernel[r, s] = right[r] · right[s]``.

        It is symmetric, so each group of examples meets only itself and the later examples.
        """
        assert self.example is not None
        row = self.row_of_pair()
        n_pairs = len(row)
        starts = starts_of(self._counts)
        bounds = [*starts.tolist(), n_pairs]
        in_order = torch.arange(n_pairs, device=row.device)
        gram = kernel.new_zeros(self.n, self.n, dtype=wide_type(kernel.device))
        for group in pieces(self.n, 2 * n_pairs**2 // self.n, kernel):
            first = bounds[group.start]
            last = bounds[group.stop]
            if first == last:  # these examples have no pair
                continue
            # terms[p, q], for the pairs q of the group and all pairs p from the group's first on
            kernel_columns = kernel.index_select(0, row[first:last]).T.contiguous()
            terms = kernel_columns.index_select(0, row[first:])
            terms.mul_(self.left[first:] @ self.left[first:last].T)
            # Sum over the p of each example, then over the q of each.
            over_p = row_sums(terms, in_order[: len(terms)], starts[group.start :] - first)
            example_of_q = (self.example[first:last] - group.start).expand_as(over_p)
            over_both = over_p.new_zeros(len(over_p), group.stop - group.start)
            over_both.scatter_add_(1, example_of_q, over_p)
            gram[group, group.start :] = over_both.T
            gram[group.start :, group] = over_both
        return gram


@dataclass(kw_only=True)
class Lookup:
    """Row v of an embedding's gᵢ is the sum of ``vectors[p]`` over i's pairs p with token v."""

    n: int
    n_tokens: int
    example: Tensor  # of each pair, ascending
    tokens: Tensor
    vectors: Tensor
    is_even: bool = False  # all examples are known to have as many pairs

    def dense(self) -> Dense:
        tables = self.vectors.new_zeros(self.n * self.n_tokens, self.vectors.shape[1])
        tables.index_add_(0, self.example * self.n_tokens + self.tokens, self.vectors)
        return Dense(tables.view(self.n, -1))


Block = Dense | Product
Term = Block | Lookup  # what one use of a parameter gives


def summed(terms: Sequence[Term]) -> Dense:
    first, *others = terms
    return Dense(sum((term.dense().values for term in others), start=first.dense().values))
