"""Per-example gradients whose pairs draw on one table of inputs, as on a graph.

Links and nodes have many rows in common, and the rows may be long and sparse. So the table is
neither gathered for each pair nor are the gradients written out.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from sgnstats.capture.costs import Costs
from sgnstats.capture.per_example.factors import Dense, Product
from sgnstats.tensors.devices import widened
from sgnstats.tensors.rows import Runs, row_sums, starts_of, take


@dataclass(frozen=True)
class Tabled:
    product: Product
    _kernels: dict[torch.dtype, Tensor] = field(default_factory=dict)  # shared by all that is taken

    def __len__(self) -> int:
        return self.product.n

    @staticmethod
    def pays_off(product: Product, budget: int) -> bool:
        """Whether norms are cheaper from the kernel of the table than from the gradients."""
        shape = product.shape
        if product.row is None or 16 * shape.rows**2 > budget:
            return False
        costs = Costs.on(product.left.device)
        kernel = min(costs.dense_kernel(shape), costs.sparse_kernel(shape))
        in_groups = 16 * shape.pairs**2 / shape.n * (shape.left * costs.product + 2 * costs.lookup)
        return 2 * (kernel + in_groups) < costs.written_out(shape)

    @property
    def entries_held(self) -> int:
        return self.product.left.numel()

    @cached_property
    def _runs(self) -> Runs:
        assert self.product.example is not None
        return Runs(self.product.example, self.product.n)

    def take(self, examples: Tensor | slice) -> "Tabled":
        product = self.product
        chosen = torch.arange(product.n, device=product.left.device)[examples]
        counts, pairs = self._runs.of(chosen)
        taken = replace(
            product,
            n=len(chosen),
            left=product.left[pairs],
            example=torch.repeat_interleave(counts, output_size=len(pairs)),
            row=product.row_of_pair()[pairs],
        )
        return Tabled(taken, self._kernels)

    def scaled(self, factors: Tensor) -> "Tabled":
        left = self.product.left * factors[self.product.example, None].to(self.product.left.dtype)
        return Tabled(replace(self.product, left=left), self._kernels)

    def to(self, dtype: torch.dtype) -> "Tabled":
        product = self.product
        return Tabled(
            replace(product, left=product.left.to(dtype), right=product.right.to(dtype)),
            self._kernels,
        )

    def dense(self) -> Dense:
        return self.product.dense()

    def dot(self, directions: Tensor) -> Tensor:
        return self.product.dot(directions)

    def group_products(self, size: int) -> tuple[Tensor, Tensor]:
        """Σ (δₚ · δq)(aₚ · aq) as (group, i, j), and Σ |δₚ|²|aₚ|² as (group, i)."""
        product = self.product
        dtype = product.left.dtype
        if dtype not in self._kernels:
            self._kernels[dtype] = product.kernel()
        kernel = self._kernels[dtype]
        assert product.example is not None
        counts = self._runs.degree.view(-1, size).sum(1).tolist()
        members = torch.eye(size, dtype=dtype, device=kernel.device)[product.example % size]
        rows = product.row_of_pair()
        parts = zip(*(t.split(counts) for t in (product.left, rows, members)), strict=True)
        products = [
            member.T @ (left @ left.T).mul_(take(kernel, row[:, None] * len(kernel) + row)) @ member
            for left, row, member in parts
        ]
        own = product.left.square().sum(1) * kernel.diagonal()[rows]
        terms = own.new_zeros(product.n).index_add_(0, product.example, own)
        return widened(torch.stack(products)), terms.view(-1, size)

    @cached_property
    def _by_column(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """The transposed table in compressed rows, if it is sparse enough for that to pay."""
        right = self.product.right
        costs = Costs.on(right.device)
        if self.product.shape.density * costs.sparse_product > costs.product:
            return None
        column, row = right.T.nonzero().T.contiguous()
        return row, starts_of(torch.bincount(column, minlength=right.shape[1])), right[row, column]

    def sums(self, batches: Tensor, weights: Tensor | None) -> Tensor:
        """Σ ``weights[d, s]`` gᵢ over the slots s of batch d, as (right entry, batch, left entry)."""
        product = self.product
        n_draws, batch_size = batches.shape
        counts, pairs = self._runs.of(batches.flatten().long())
        slot = torch.repeat_interleave(counts, output_size=len(pairs))
        deltas = product.left.index_select(0, pairs)
        if weights is not None:
            deltas *= weights.flatten()[slot, None].to(deltas.dtype)
        place = product.row_of_pair()[pairs] * n_draws + slot // batch_size
        by_row = deltas.new_zeros(len(product.right) * n_draws, deltas.shape[1])
        by_row = by_row.index_add_(0, place, deltas).view(len(product.right), -1)
        if self._by_column is None:
            return (product.right.T @ by_row).unflatten(1, (n_draws, -1))
        return row_sums(by_row, *self._by_column).unflatten(1, (n_draws, -1))
