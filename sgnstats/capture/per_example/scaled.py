"""Per-example gradients that a preconditioner multiplies entry by entry: D ∘ gᵢ.

What is linear in gᵢ needs only D moved to the other side. Inner products no longer factor, so the
gradients are written out, a tile at a time. There are two exceptions. The rows of an embedding's
gradient are scaled where they lie. And for gᵢ = uᵢvᵢᵀ, a few pairs of examples are cheaper by

    (D ∘ gᵢ) · (D ∘ gⱼ) = (uᵢ ∘ uⱼ)ᵀ (D ∘ D) (vᵢ ∘ vⱼ).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sgnstats.capture.costs import Shape
from sgnstats.capture.per_example import ghost
from sgnstats.capture.per_example.factors import Dense
from sgnstats.capture.per_example.ghost import Ghost, Gradients, Held, Outer
from sgnstats.capture.per_example.tabled import Tabled
from sgnstats.tensors.devices import wide_type, widened
from sgnstats.tensors.rows import pieces

_LARGEST_PAIRED_GROUP = 32  # examples; more have so many pairs that writing them out is cheaper


@dataclass(frozen=True)
class Scaled:
    block: Held
    scaling: Tensor  # D, flat

    @property
    def shape(self) -> Shape:
        return self.block.shape._replace(is_scaled=True)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.block.weighted_sum(weights).mul_(self.scaling)

    def dot(self, directions: Tensor) -> Tensor:
        """(D ∘ gᵢ) · v = gᵢ · (D ∘ v)."""
        some = pieces(len(directions), len(self.scaling) // 8, self.scaling)
        return torch.cat([self.block.dot(directions[rows] * self.scaling) for rows in some], 1)

    def entries(self, index: Tensor) -> Tensor:
        return self.block.entries(index) * self.scaling[index]

    def tiles(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """As :meth:`Ghost.tiles`."""
        for places, tile in self.block.tiles(dtype):
            yield places, tile.mul_(self.scaling[places])
            del tile  # before the next one is made

    @property
    def is_tiled(self) -> bool:
        """Whether inner products need the gradients written out. Otherwise they are an embedding's."""
        return not (isinstance(self.block, Ghost) and self.block.shape.pairs == 0)

    def _embedding(self) -> Ghost:
        block = self.block
        assert isinstance(block, Ghost)
        (term,) = block.terms
        rows = self.scaling.view(block.n_rows, -1)[term.left].to(term.right.dtype)
        return replace(block, terms=[Outer(term.left, rows.mul_(term.right))])

    def gram(self, dtype: torch.dtype) -> Tensor:
        """The inner products of all pairs in float64, where they are not tiled."""
        return self._embedding().gram(dtype)

    def group_products(self, size: int, dtype: torch.dtype) -> Tensor:
        """As :func:`ghost.group_products`, for a block that is held in ``dtype``."""
        block = self.block
        if not self.is_tiled:
            return ghost.group_products(ghost.cheaper_form(self._embedding(), size, 0), size)
        if isinstance(block, Ghost) and block.n_positions == 1 and size <= _LARGEST_PAIRED_GROUP:
            products = _paired(block.terms[0], self.scaling.to(dtype), size)
            if bool(products.isfinite().all()):
                return products
        wide = wide_type(self.scaling.device)
        products = self.scaling.new_zeros(self.shape.n // size, size, size, dtype=wide)
        for _, tile in self.tiles(dtype):
            products += ghost.group_products(Dense(tile), size)
            del tile
        return products


Measured = Held | Scaled  # one parameter's gradients, as the result is to have them


def scaled(gradients: Gradients, scaling: Tensor) -> Scaled:
    return Scaled(gradients.product if isinstance(gradients, Tabled) else gradients, scaling)


def _paired(term: Outer, scaling: Tensor, size: int) -> Tensor:
    """(uᵢ ∘ uⱼ)ᵀ (D ∘ D) (vᵢ ∘ vⱼ) as (group, i, j), in float64."""
    left, left_sizes = _normalised(term.left[:, 0].unflatten(0, (-1, size)))
    right, right_sizes = _normalised(term.right[:, 0].unflatten(0, (-1, size)))
    matrix = scaling.square().view(left.shape[2], right.shape[2])
    earlier, later = torch.triu_indices(size, size, device="cpu").to(scaling.device)

    def by_pair(vectors: Tensor) -> Tensor:
        return vectors.index_select(1, earlier).mul_(vectors.index_select(1, later))

    products = matrix.new_empty(len(left), size, size, dtype=wide_type(matrix.device))
    for groups in pieces(len(left), 2 * len(earlier) * sum(matrix.shape), matrix):
        mapped = by_pair(right[groups]) @ matrix.T
        pairs = widened(mapped.mul_(by_pair(left[groups])).sum(2))
        products[groups, earlier, later] = pairs
        products[groups, later, earlier] = pairs
    sizes = left_sizes * right_sizes
    return products.mul_(sizes).mul_(sizes.mT)


def _normalised(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Each vector over its largest entry, so that no product underflows; and those entries."""
    largest = vectors.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(vectors.dtype).tiny)
    return vectors / largest, widened(largest)
