"""Ghost norms: inner products of per-example gradients that need not be written out.

Example i's gradient of a weight matrix is gᵢ = Σₜ uᵢₜvᵢₜᵀ over the T positions t at which it uses
the layer: its tokens, or the places of a convolution's kernel. So

    gᵢ · gⱼ = Σₛ Σₜ (uᵢₛ · uⱼₜ)(vᵢₛ · vⱼₜ),

which takes T²(rows + columns) operations, against T · rows · columns to write gᵢ out. For T = 1
this is Goodfellow's formula (arXiv:1510.01799). In an embedding, u is a token's unit vector. A tied
weight has the positions of all its uses, so the sum holds their cross terms too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgnstats.capture.costs import Costs, Shape
from sgnstats.capture.per_example.factors import (
    Block,
    Dense,
    Lookup,
    Product,
    Term,
    summed,
    tile_rows,
)
from sgnstats.capture.per_example.tabled import Tabled
from sgnstats.capture.trees import with_float64
from sgnstats.tensors.devices import wide_type, widened
from sgnstats.tensors.rows import pieces, self_product, starts_of
from sgnstats.tensors.rows import workspace as device_workspace

_MOST_PADDING = 4  # positions that are held for each real one, where examples differ in length
_STRETCH = 256  # rows of an embedding that meet in one product
_PAIRS_IN_A_RUN = 4096  # that are summed in float32
_FEW_DIRECTIONS = 4  # along more, it pays to write the gradients out
_RUN = 1 << 14  # entries that are summed in float32 before float64 takes over
# Float32 has lost digits in a squared norm outside this range, or below this share of its terms.
_SMALLEST_SQUARE = 1e-26
_LARGEST_SQUARE = 1e30
_CANCELLATION = 1e-2


@dataclass(frozen=True)
class Outer:
    """Σₜ uₜvₜᵀ for each example. A position that an example lacks has v = 0."""

    left: Tensor  # u as (example, position, row); or its token, as (example, position)
    right: Tensor  # v as (example, position, column)

    @property
    def has_tokens(self) -> bool:
        return self.left.ndim == 2

    def padded(self, n_positions: int) -> "Outer":
        missing = n_positions - self.right.shape[1]
        if not missing:
            return self
        margins = (0, 0, 0, missing)
        left = pad(self.left, margins[2:] if self.has_tokens else margins)
        return Outer(left, pad(self.right, margins))

    def grouped(self, size: int) -> "Outer":
        """With the positions of ``size`` consecutive examples laid end to end."""
        left = self.left.unflatten(0, (-1, size)).flatten(1, 2)
        return Outer(left, self.right.unflatten(0, (-1, size)).flatten(1, 2))


@dataclass(frozen=True)
class Ghost:
    """One parameter's gradients in factors: a term with vectors, one with tokens, or both."""

    terms: list[Outer]
    n_rows: int

    def __len__(self) -> int:
        return len(self.terms[0].right)

    @property
    def n_columns(self) -> int:
        return self.terms[0].right.shape[2]

    @property
    def n_positions(self) -> int:
        return sum(term.right.shape[1] for term in self.terms)

    @property
    def entries_held(self) -> int:
        return sum(term.left.numel() + term.right.numel() for term in self.terms)

    @property
    def shape(self) -> Shape:
        n_tokens = sum(term.left.numel() for term in self.terms if term.has_tokens)
        n_pairs = len(self) * self.n_positions - n_tokens
        return Shape(
            n=len(self),
            left=self.n_rows,
            right=self.n_columns,
            pairs=n_pairs,
            rows=n_pairs,
            is_ghost=True,
            tokens=n_tokens,
        )

    @property
    def form(self) -> tuple[int, list[bool]]:
        """What two ghosts must share to be joined."""
        return self.n_rows, [term.has_tokens for term in self.terms]

    def take(self, examples: Tensor | slice) -> "Ghost":
        terms = [Outer(term.left[examples], term.right[examples]) for term in self.terms]
        return Ghost(terms, self.n_rows)

    def zeros(self, n: int) -> "Ghost":
        """The same form, for ``n`` examples without a gradient."""

        def zeros(factor: Tensor) -> Tensor:
            return factor.new_zeros(n, 1, *factor.shape[2:])

        return Ghost([Outer(zeros(t.left), zeros(t.right)) for t in self.terms], self.n_rows)

    def scaled(self, factors: Tensor) -> "Ghost":
        column = factors[:, None, None].to(self.terms[0].right.dtype)
        return Ghost([Outer(term.left, term.right * column) for term in self.terms], self.n_rows)

    def to(self, dtype: torch.dtype) -> "Ghost":
        terms = [
            Outer(term.left if term.has_tokens else term.left.to(dtype), term.right.to(dtype))
            for term in self.terms
        ]
        return Ghost(terms, self.n_rows)

    def dense(self) -> Dense:
        first = self.terms[0]
        if first.has_tokens:
            matrices = first.right.new_zeros(len(self), self.n_rows, self.n_columns)
        else:
            matrices = first.left.mT @ first.right
        for term in self.terms:
            if term.has_tokens:
                example = torch.arange(len(self), device=matrices.device)
                row = (example[:, None] * self.n_rows + term.left).flatten()
                matrices.view(-1, self.n_columns).index_add_(0, row, term.right.flatten(0, 1))
        return Dense(matrices.flatten(1))

    def tiles(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """All gᵢ written out, a few rows at a time: their places, and (example, entry)."""
        rights = [term.right.to(dtype) for term in self.terms]
        for rows, places in tile_rows(len(self), self.n_rows, self.n_columns, rights[0]):
            terms = []
            for term, right in zip(self.terms, rights, strict=True):
                if term.has_tokens:
                    is_here = (term.left >= rows.start) & (term.left < rows.stop)
                    tokens = (term.left - rows.start) * is_here
                    terms.append(Outer(tokens, right * is_here[..., None]))
                else:
                    terms.append(Outer(term.left[..., rows].to(dtype), right))
            yield places, Ghost(terms, rows.stop - rows.start).dense().values

    def sums(self, batches: Tensor, weights: Tensor | None = None) -> Tensor:
        """Row d is Σ ``weights[d, s]`` gᵢ over the slots s of batch d, which hold the examples i."""
        terms = []
        for term in self.take(batches.flatten().long()).terms:
            if weights is not None:
                term.right.mul_(weights.reshape(-1, 1, 1).to(term.right.dtype))
            terms.append(term.grouped(batches.shape[1]))
        return Ghost(terms, self.n_rows).dense().values

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Σᵢ weights[i] gᵢ, in the weights' float64."""
        total = weights.new_zeros(self.n_rows * self.n_columns)
        for run in weights.nonzero().flatten().split(max(_PAIRS_IN_A_RUN // self.n_positions, 1)):
            total += self.sums(run[None], weights[run][None])[0]
        return total

    def entries(self, index: Tensor) -> Tensor:
        """gᵢ[index], as (example, entry). Entry (c, d) of gᵢ is Σₜ uₜ[c] vₜ[d]."""
        row = index // self.n_columns
        column = index % self.n_columns
        parts = []
        for term in self.terms:
            left = term.left[..., None] == row if term.has_tokens else term.left[..., row]
            parts.append((term.right[..., column] * left).sum(1))
        return torch.stack(parts).sum(0)

    @property
    def is_tiled(self) -> bool:
        """Whether the Gram matrix is cheapest from the gradients written out."""
        shape = self.shape
        costs = Costs.on(self.terms[0].right.device)
        from_factors = costs.gram_from_factors(shape) < costs.gram_written_out(shape)
        return shape.pairs > 0 and (shape.tokens > 0 or not from_factors)

    def gram(self, dtype: torch.dtype) -> Tensor:
        """gᵢ · gⱼ in float64 from the factors, with products in ``dtype``. Not for tied weights."""
        (term,) = self.terms
        return (_gram_of_tokens if term.has_tokens else _gram_of_positions)(term, dtype)

    def dot(self, directions: Tensor) -> Tensor:
        """gᵢ · V = Σₜ uₜᵀVvₜ for each row V of ``directions``, as (example, direction)."""
        like = self.terms[0].right
        products = like.new_zeros(len(self), len(directions))
        if len(directions) > _FEW_DIRECTIONS and self.shape.pairs:
            for places, tile in self.tiles(like.dtype):
                products += Dense(tile).dot(directions[:, places])
            return products
        for k, direction in enumerate(directions):
            matrix = direction.to(like.dtype).view(self.n_rows, self.n_columns)
            for term in self.terms:
                if term.has_tokens:
                    by_entry = matrix[term.left].mul_(term.right)
                elif self.n_rows < self.n_columns:
                    by_entry = (term.right @ matrix.T).mul_(term.left)
                else:
                    by_entry = (term.left @ matrix).mul_(term.right)
                products[:, k] += by_entry.sum((1, 2))
        return products


Gradients = Dense | Ghost | Tabled  # of one parameter
Held = Block | Ghost  # the same, as the shared paths keep them


def _gram_of_positions(term: Outer, dtype: torch.dtype) -> Tensor:
    """Σₛ Σₜ (uᵢₛ · uⱼₜ)(vᵢₛ · vⱼₜ), for one tile of examples i and one of j ≥ i at a time."""
    n, n_positions, _ = term.right.shape
    side = max(int(device_workspace(term.right.device) ** 0.5) // (2 * n_positions), 1)
    gram = term.right.new_zeros(n, n, dtype=wide_type(term.right.device))

    def tile(examples: slice) -> list[Tensor]:
        return [factor[examples].flatten(0, 1).to(dtype) for factor in (term.left, term.right)]

    groups = [slice(start, start + side) for start in range(0, n, side)]
    for k, one in enumerate(groups):
        left, right = tile(one)
        for other in groups[k:]:
            other_left, other_right = tile(other)
            by_position = (left @ other_left.T).mul_(right @ other_right.T)
            over_s = by_position.unflatten(0, (-1, n_positions)).sum(1)
            gram[one, other] = over_s.unflatten(1, (-1, n_positions)).sum(2)
            if other is not one:
                gram[other, one] = gram[one, other].T
    return gram


def _gram_of_tokens(term: Outer, dtype: torch.dtype) -> Tensor:
    """Σᵥ gᵢ[v] · gⱼ[v] over the rows v of an embedding, of which each example touches few.

    The touched rows are sorted by token, so that equal tokens lie in one short stretch.
    """
    n = len(term.right)
    example = torch.arange(n, device=term.right.device)
    key, place = (term.left * n + example[:, None]).flatten().unique(return_inverse=True)
    rows = term.right.new_zeros(len(key), term.right.shape[2], dtype=dtype)
    for part in pieces(len(place), rows.shape[1], rows):
        rows.index_add_(0, place[part], term.right.flatten(0, 1)[part].to(dtype))
    token = key // n
    example = key % n
    cuts = torch.searchsorted(token, token[::_STRETCH].contiguous()).unique().tolist()
    gram = rows.new_zeros(n, n, dtype=wide_type(rows.device))
    for start, stop in zip(cuts, [*cuts[1:], len(key)], strict=True):
        here = slice(start, stop)
        products = widened(self_product(rows[here]).mul_(token[here, None] == token[here]))
        by_column = products.new_zeros(n, stop - start).index_add_(0, example[here], products)
        gram.index_add_(1, example[here], by_column)
    return gram


def as_gradients(terms: Sequence[Term]) -> Gradients:
    """The sum of a parameter's uses, in factors if they all are."""
    ghosts = [ghost for ghost in map(_as_ghost, terms) if ghost is not None]
    if len(ghosts) < len(terms) or len({ghost.n_rows for ghost in ghosts}) > 1:
        return summed(terms)
    if len(ghosts) == 1:
        return ghosts[0]
    merged = []
    for has_tokens in (False, True):
        alike = [ghost.terms[0] for ghost in ghosts if ghost.terms[0].has_tokens == has_tokens]
        if alike:
            merged.append(_concatenated(alike, axis=1))
    return Ghost(merged, ghosts[0].n_rows)


def _concatenated(terms: list[Outer], axis: int) -> Outer:
    left = torch.cat([term.left for term in terms], axis)
    return Outer(left, torch.cat([term.right for term in terms], axis))


def _as_ghost(term: Term) -> Ghost | None:
    if isinstance(term, Lookup):
        example = None if term.is_even else term.example
        outer = _by_example(term.n, example, term.tokens, term.vectors)
        return None if outer is None else Ghost([outer], term.n_tokens)
    if not isinstance(term, Product):
        return None
    factors = [term.left, term.right_by_pair()]
    left, right = reversed(factors) if term.transposed else factors
    outer = _by_example(term.n, None if term.is_even else term.example, left, right)
    return None if outer is None else Ghost([outer], left.shape[1])


def _by_example(n: int, example: Tensor | None, left: Tensor, right: Tensor) -> Outer | None:
    """From a list of pairs to (example, position). None if that would be mostly padding."""
    if example is None:
        return Outer(left.unflatten(0, (n, -1)), right.unflatten(0, (n, -1)))
    counts = torch.bincount(example, minlength=n)
    longest = int(counts.max())
    if not 0 < n * longest <= _MOST_PADDING * len(example):
        return None
    if n * longest == len(example):
        return _by_example(n, None, left, right)
    position = torch.arange(len(example), device=example.device) - starts_of(counts)[example]
    tables = [
        factor.new_zeros(n, longest, *factor.shape[1:]).index_put_((example, position), factor)
        for factor in (left, right)
    ]
    return Outer(*tables)


def joined(parts: Sequence[Gradients]) -> Gradients:
    """The examples of all parts, in order."""
    ghosts = [part for part in parts if isinstance(part, Ghost)]
    if len(ghosts) < len(parts) or any(ghost.form != ghosts[0].form for ghost in ghosts):
        return Dense(torch.cat([part.dense().values for part in parts]))
    terms = []
    for alike in zip(*(ghost.terms for ghost in ghosts), strict=True):
        longest = max(term.right.shape[1] for term in alike)
        terms.append(_concatenated([term.padded(longest) for term in alike], axis=0))
    return Ghost(terms, ghosts[0].n_rows)


def total(gradients: Gradients) -> Tensor:
    """The sum over the examples, flat."""
    if not isinstance(gradients, Ghost):
        return gradients.dense().values.sum(0)
    as_one = Ghost([term.grouped(len(gradients)) for term in gradients.terms], gradients.n_rows)
    return as_one.dense().values[0]


def keeps_factors(gradients: Gradients, group_size: int, n_directions: int) -> bool:
    """Whether the products within groups and along directions are cheaper from the factors."""
    if not isinstance(gradients, Ghost):
        return isinstance(gradients, Tabled)
    costs = Costs.on(gradients.terms[0].right.device)
    size = gradients.n_rows * gradients.n_columns
    n_positions = gradients.n_positions
    n_dense = sum(term.right.shape[1] for term in gradients.terms if not term.has_tokens)
    n_pairs = group_size * n_positions**2  # for each example, as is all below
    if n_pairs > size:  # they would take more room than the gradient
        return False
    products = n_pairs * gradients.n_columns + group_size * n_dense**2 * gradients.n_rows
    products += n_directions * n_dense * size
    from_factors = products * costs.product + 3 * n_pairs * costs.element
    written_out = size * ((n_dense + group_size + n_directions) * costs.product + 3 * costs.element)
    return from_factors < written_out


def cheaper_form(gradients: Gradients, group_size: int, n_directions: int) -> Gradients:
    """In factors, or written out."""
    return gradients if keeps_factors(gradients, group_size, n_directions) else gradients.dense()


def workspace(gradients: Gradients, group_size: int, n_directions: int) -> int:
    """The entries that the products take for each example, the cheaper way."""
    if isinstance(gradients, Dense):
        return gradients.values.shape[1]
    if isinstance(gradients, Tabled):
        return 1  # it works group by group
    if keeps_factors(gradients, group_size, n_directions):
        return gradients.n_positions * (
            2 * group_size * gradients.n_positions + gradients.n_columns
        )
    return gradients.n_rows * gradients.n_columns


def group_products(gradients: Gradients, size: int) -> Tensor:
    """gᵢ · gⱼ within each ``size`` consecutive examples, as (group, i, j) in float64.

    A group in which float32 may have lost the fourth digit of a norm is computed again in float64.
    """
    products, terms = _products(gradients, size)
    if terms.dtype == torch.float64:
        return products
    is_doubtful = ~is_sound(products.diagonal(dim1=1, dim2=2), terms).all(1)
    if bool(is_doubtful.any()):
        examples = is_doubtful.repeat_interleave(size).nonzero().flatten()
        doubtful = gradients.take(examples)
        products[is_doubtful] = with_float64(_exact_products, terms.device, doubtful, size)
    return products


def _exact_products(gradients: Gradients, size: int) -> Tensor:
    products, _ = _products(gradients.to(torch.float64), size)
    return products


def is_sound(squares: Any, terms: Any) -> Any:
    """Whether float32 has kept four digits of squared norms whose Σₜ |uₜ|²|vₜ|² are ``terms``."""
    is_in_range = (squares > _SMALLEST_SQUARE) & (squares < _LARGEST_SQUARE)
    return is_in_range & (squares > _CANCELLATION * terms)


def _products(gradients: Gradients, size: int) -> tuple[Tensor, Tensor]:
    """The products, and Σₜ |uₜ|²|vₜ|² as (group, i) in the precision that was used."""
    if isinstance(gradients, Dense):
        runs = gradients.values.unflatten(0, (-1, size)).split(_RUN, dim=2)
        products = widened(self_product(runs[0]))
        for run in runs[1:]:
            products += self_product(run)
        return products, products.diagonal(dim1=1, dim2=2).to(gradients.values.dtype)
    if isinstance(gradients, Tabled):
        return gradients.group_products(size)
    groups = [term.grouped(size) for term in gradients.terms]
    like = groups[0].right
    products = like.new_zeros(len(like), size, size, dtype=wide_type(like.device))
    terms = like.new_zeros(len(like), size)
    for k, one in enumerate(groups):
        for other in groups[k:]:
            by_position = (one.right @ other.right.mT).mul_(_left_products(one, other))
            by_example = by_position.unflatten(2, (size, -1)).sum(3).unflatten(1, (size, -1)).sum(2)
            products += by_example
            if other is one:
                terms += by_position.diagonal(dim1=1, dim2=2).unflatten(1, (size, -1)).sum(2)
            else:
                products += by_example.mT
    return products, terms


def _left_products(one: Outer, other: Outer) -> Tensor:
    """uₛ · uₜ as (group, s, t). If only one of the two has tokens, it is ``other``."""
    if one.has_tokens:
        return one.left[:, :, None] == other.left[:, None, :]
    if other.has_tokens:
        return one.left.gather(2, other.left[:, None, :].expand(-1, one.left.shape[1], -1))
    return one.left @ other.left.mT
