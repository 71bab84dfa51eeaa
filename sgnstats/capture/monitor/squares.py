"""Squared norms of gradients: of each example's, from its factors where that is cheaper."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sgnstats.capture.monitor import device_squares
from sgnstats.capture.per_example import ghost
from sgnstats.capture.per_example.ghost import Ghost, Gradients
from sgnstats.capture.per_example.scaled import scaled
from sgnstats.tensors.devices import wide_type
from sgnstats.tensors.rows import pieces, self_product, squared_norms

_FEW_ENTRIES = 4096  # for which one operator in float64 is quicker than several in float32


class ExampleSquares:
    """Layers with one input, such as queries, keys and values, share its products."""

    def __init__(self) -> None:
        self._inputs: Tensor | None = None
        self._input_products: Tensor

    def __call__(
        self, gradients: Gradients, shared: Tensor | None, factors: Tensor | None
    ) -> Tensor:
        """|factors ∘ (gᵢ + shared)|² for each example, in the wide type. Both vectors are flat."""
        if not isinstance(gradients, Ghost):
            return _written_out([(slice(None), gradients.dense().values)], shared, factors)
        like = gradients.terms[0].right
        if shared is None:
            from_factors = self._on_host if like.is_cpu else device_squares.from_factors
            if (squares := from_factors(gradients, factors)) is not None:
                return squares
        return _written_out(gradients.tiles(like.dtype), shared, factors)

    def _on_host(self, gradients: Ghost, factors: Tensor | None) -> Tensor | None:
        """None where the gradients should be written out."""
        like = gradients.terms[0].right
        if factors is not None:
            return scaled(gradients, factors).group_products(1, like.dtype).flatten()
        if not ghost.keeps_factors(gradients, 1, 0):
            return None
        parts = pieces(len(gradients), gradients.n_positions**2, like)
        ghosts = [gradients] if len(parts) == 1 else map(gradients.take, parts)
        return joined([self._from_factors(part) for part in ghosts])

    def _from_factors(self, gradients: Ghost) -> Tensor:
        """|gᵢ|² = Σₛ Σₜ (uₛ · uₜ)(vₛ · vₜ). The general kernel takes tokens, and mends lost digits."""
        first, *others = gradients.terms
        if not (others or first.has_tokens):
            by_position = self_product(first.left).mul_(self._products_of(first.right))
            squares = by_position.sum((1, 2))
            terms = by_position.diagonal(dim1=1, dim2=2).sum(1)
            # numpy is quicker on so few numbers
            if ghost.is_sound(squares.numpy(), terms.numpy()).all():
                return squares.double()
        return ghost.group_products(gradients, 1).flatten()

    def _products_of(self, inputs: Tensor) -> Tensor:
        last = self._inputs
        if last is None or not inputs.is_set_to(last):
            self._input_products = self_product(inputs)
        self._inputs = inputs
        return self._input_products


def _written_out(
    tiles: Iterable[tuple[slice, Tensor]], shared: Tensor | None, factors: Tensor | None
) -> Tensor:
    squares = []
    for places, tile in tiles:
        tile = tile if shared is None else tile + shared[places]
        squares.append(squared_norms(tile if factors is None else tile * factors[places]))
    return sum(squares[1:], squares[0])


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def flat(gradient: Tensor) -> Tensor:
    """In float32 or better, and in the order of the parameter's indices."""
    values = gradient.to_dense().reshape(-1)
    return values.float() if values.element_size() < 4 else values


def square(gradient: Tensor, factors: Tensor | None = None) -> Tensor:
    """|factors ∘ gradient|² in the wide type."""
    if gradient.is_sparse and factors is None:
        gradient = gradient.coalesce().values()
    values = flat(gradient) if factors is None else flat(gradient) * factors
    if len(values) <= _FEW_ENTRIES:
        return torch.linalg.vector_norm(values, dtype=wide_type(values.device)).square()
    return squared_norms(values[None])[0]
