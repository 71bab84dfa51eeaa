"""Rough running times, in seconds, from which the cheapest way is chosen.

Counting and not timing keeps the choice, and so the result, the same from run to run. Only ratios
matter. The host's rates are those of two AVX2 cores; the accelerator's are nominal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

from sgnstats.capture.trace.tape import Work

# NVIDIA's programming guide, "Arithmetic Instructions": the data-centre cards of these compute
# capabilities multiply in float64 at half their float32 rate, and the others at down to 1/64.
_QUICK_IN_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
_SLOW_FLOAT64 = 64


class Shape(NamedTuple):
    """How one parameter's per-example gradients are held, for ``n`` examples.

    As ``pairs`` outer products of ``left`` by ``right`` entries, whose right factors come from a
    table of ``rows``; or, if ``right`` is 0, written out with ``left`` entries each.
    """

    n: int
    left: int
    right: int = 0
    pairs: int = 0
    rows: int = 0
    density: float = 1  # the share of the table that is not zero
    is_ghost: bool = False  # whether every example has as many pairs, each with its own row
    input: int = 0  # equal, and not 0, for parameters that have the same right factors
    tokens: int = 0  # further pairs of a ghost, whose left factor is a token
    is_scaled: bool = False  # by a preconditioner, so that inner products do not factor

    @property
    def is_factored(self) -> bool:
        return self.right > 0

    @property
    def size(self) -> int:
        """The entries of one example's gradient."""
        return self.left * self.right if self.is_factored else self.left

    @property
    def held(self) -> int:
        """The entries that are kept for all examples."""
        if not self.is_factored:
            return self.n * self.left
        return self.pairs * self.left + (self.rows + self.tokens) * self.right


def held_entries(shapes: Sequence[Shape]) -> int:
    """Layers with the same input, such as queries, keys and values, hold it once."""
    with_input = [shape for shape in shapes if shape.input]
    once = {shape.input: shape.rows * shape.right for shape in with_input}
    repeated = sum(shape.rows * shape.right for shape in with_input) - sum(once.values())
    return sum(shape.held for shape in shapes) - repeated


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The seconds that one step of each sort takes on a device."""

    operator: float  # launching one
    product: float  # a multiply-add in a matrix product
    wide_product: float  # the same in float64
    sparse_product: float  # a multiply-add in a weighted sum of rows
    element: float  # an entry streamed through memory
    lookup: float  # an entry read at random, or written to fresh memory

    @staticmethod
    @cache
    def on(device: torch.device, dtype: torch.dtype = torch.float32) -> "Costs":
        """For numbers of ``dtype``. Float64 is twice the memory, and its products may be far slower."""
        costs = _HOST if device.type == "cpu" else _ACCELERATOR
        if device.type == "cuda" and not _has_quick_float64(device):
            costs = replace(costs, wide_product=_SLOW_FLOAT64 * costs.product)
        if dtype != torch.float64:
            return costs
        return replace(costs, product=costs.wide_product, element=2 * costs.element)

    def seconds(self, work: Work, times: float = 1) -> float:
        """A pass over ``times`` as many examples as ``work`` was counted on."""
        arithmetic = work.products * self.product + work.elements * self.element
        return work.operators * self.operator + times * arithmetic

    def written_out(self, shape: Shape) -> float:
        """Forming each example's gradient from its outer products."""
        if not shape.is_factored:
            return 0
        product = self.product if shape.is_ghost else self.sparse_product
        return (shape.pairs * product + shape.n * self.element) * shape.size

    def scaling(self, shape: Shape) -> float:
        """Preconditioning one gradient that has been formed."""
        return shape.size * self.element if shape.is_scaled else 0

    def gram_written_out(self, shape: Shape) -> float:
        """The Gram matrix from the gradients themselves: n² inner products of ``size`` entries."""
        share = 0.65 if shape.n >= 256 and shape.size >= 2048 else 1  # as for the kernel below
        products = shape.size * self.product * share
        scaling = shape.n * self.scaling(shape)
        return self.written_out(shape) + scaling + shape.n**2 * (products + self.lookup)

    def dense_kernel(self, shape: Shape) -> float:
        """The inner products of the table's rows, by ``self_product``."""
        share = 0.7 if shape.rows >= 512 else 1  # it leaves out blocks of a large product
        products = shape.rows**2 * shape.right * self.product * share
        return products + shape.rows**2 * self.element

    def sparse_kernel(self, shape: Shape) -> float:
        """The same by ``sparse_self_product``, which adds a row for each entry that is not zero."""
        per_entry = shape.rows * shape.density * self.sparse_product + self.lookup
        return shape.rows * shape.right * per_entry + shape.rows**2 * self.element

    def gram_from_factors(self, shape: Shape) -> float:
        """The Gram matrix from the kernel, and one term for every two pairs."""
        kernel = min(self.dense_kernel(shape), self.sparse_kernel(shape))
        share = 1 if shape.pairs == shape.n else 0.6  # only one triangle is formed
        return kernel + share * shape.pairs**2 * (shape.left * self.product + 3 * self.element)

    def gram(self, shape: Shape) -> float:
        """The Gram matrix, the cheaper way."""
        if not shape.is_factored:
            return self.gram_written_out(shape)
        if shape.pairs and (shape.tokens or shape.is_scaled):
            return self.gram_written_out(shape)
        if shape.tokens:  # only equal tokens meet
            return shape.tokens * shape.n * (shape.right * self.product + 2 * self.lookup)
        return min(self.gram_written_out(shape), self.gram_from_factors(shape))

    def gram_draw(self, n: int, batch_size: int) -> tuple[float, float]:
        """One draw from one Gram matrix: by look-ups, and by a product with counts."""
        by_lookups = batch_size**2 * 2 * self.lookup
        by_counts = n * (n * self.wide_product + 3 * self.element)
        return by_lookups, by_counts

    def tabled_draw(self, shape: Shape, batch_size: int) -> float:
        """One draw from pairs that share a table: their δ are added by row, and meet the table."""
        n_pairs = batch_size * shape.pairs / shape.n
        by_row = (n_pairs * self.lookup + 2 * shape.rows * self.element) * shape.left
        product = min(self.product, shape.density * self.sparse_product)
        formed = shape.size * (shape.rows * product + 3 * self.element)
        return by_row + formed + self.scaling(shape)

    def factored_draw(self, shape: Shape, batch_size: int) -> float:
        """One draw on the factored path, which keeps ghosts and single pairs in factors."""
        if shape.is_ghost:
            share = batch_size / shape.n
            formed = shape.size * (share * shape.pairs * self.product + 4 * self.element)
            return formed + share * shape.held * self.element + self.scaling(shape)
        if not shape.is_factored or shape.pairs != shape.n:
            return shape.size * (batch_size + 4) * self.element / 2 + self.scaling(shape)
        # For each example of the batch:
        width = shape.left + shape.right
        gather = width * self.element
        inner_products = batch_size * (width * self.product + 3 * self.element)
        outer_product = shape.size * (self.product + 3 * self.element / batch_size)
        if shape.is_scaled:
            return batch_size * (outer_product + gather) + self.scaling(shape)
        return batch_size * (min(inner_products, outer_product) + gather)


def _has_quick_float64(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) in _QUICK_IN_FLOAT64


_HOST = Costs(
    operator=6e-6,
    product=1 / 70e9,
    wide_product=2 / 70e9,
    sparse_product=1 / 15e9,
    element=0.4e-9,
    lookup=2e-9,
)
_ACCELERATOR = Costs(
    operator=8e-6,
    product=1 / 15e12,
    wide_product=2 / 15e12,
    sparse_product=1 / 300e9,
    element=5e-12,
    lookup=2e-11,
)
