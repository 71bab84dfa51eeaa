"""The factored path: the noise of each draw from its own examples' factors.

A batch B of b examples has the gradient g = Σ gᵢ / b over i in B, and the noise U = g - m, where m
is the reference gradient. No N × N matrix is held, so this path suits many examples. A block is
written out, a ghost, or a product with one pair an example: gᵢ = δᵢaᵢᵀ. In a loss that is a ratio,
each gᵢ is weighted by its slot's share, whose mean is 1.

Each kernel returns |U|² and |g|², as (2, draw).
"""

import torch
from torch import Tensor

from sgnstats.capture.paths.gram_kernels import has_cancelled, part_of, with_noise
from sgnstats.capture.per_example.factors import Dense, Product
from sgnstats.capture.per_example.ghost import Ghost, Held
from sgnstats.capture.per_example.scaled import Measured, Scaled
from sgnstats.capture.per_example.tabled import Tabled
from sgnstats.capture.trees import with_float64
from sgnstats.tensors.devices import wide_type, widened
from sgnstats.tensors.rows import batch_means, pieces, squared_norms


def layer_squares(
    blocks: list[Measured], means: list[Tensor], batches: Tensor, shares: Tensor | None = None
) -> Tensor:
    """One layer's |U|² and |g|² for each batch, given each block's m in float64."""
    with_means = list(zip(blocks, means, strict=True))
    written_out = [(block, mean) for block, mean in with_means if isinstance(block, Dense)]
    others = [(block, mean) for block, mean in with_means if not isinstance(block, Dense)]
    squares = means[0].new_zeros(2, len(batches))
    for block, mean in others:
        if isinstance(block, Scaled):
            squares += _from_sums(block.block, mean, batches, shares, block.scaling)
        elif isinstance(block, Product) and _are_kernels_cheaper(block, batches.shape[1]):
            bias_mean = _take_bias(block, written_out)
            squares += _from_kernels(block, mean, bias_mean, batches, shares)
        else:
            squares += _from_sums(block, mean, batches, shares, None)
    for dense, mean in written_out:
        squares += _written_out(dense, mean, batches, shares)
    return squares


def _are_kernels_cheaper(block: Product, batch_size: int) -> bool:
    shape = block.shape
    return block.example is None and batch_size * (shape.left + shape.right) <= shape.size


def _from_sums(
    block: Held, mean: Tensor, batches: Tensor, shares: Tensor | None, scaling: Tensor | None
) -> Tensor:
    """Form each batch's gradient, and multiply it by the preconditioner's ``scaling``."""
    if isinstance(block, Dense):
        return _written_out(block, mean, batches, shares, scaling)
    if isinstance(block, Ghost):
        return _from_ghost(block, mean, batches, shares, scaling)
    if block.example is not None:
        return _from_table(Tabled(block), mean, batches, shares, scaling)
    return _formed(block, mean, batches, shares, block.left.dtype, scaling)


def _take_bias(product: Product, written_out: list[tuple[Dense, Tensor]]) -> Tensor | None:
    """Remove the block whose gᵢ are the product's δᵢ, if there is one, and return its m."""
    for place, (block, mean) in enumerate(written_out):
        if block.values is product.left:
            del written_out[place]
            return mean
    return None


def _squares(gradients: Tensor, centre: Tensor, scaling: Tensor | None) -> Tensor:
    """Each row's squared norm about the centre, and about zero. This uses the rows up."""
    if scaling is not None:
        gradients *= scaling
    uncentred = squared_norms(gradients)
    return torch.stack([squared_norms(gradients.sub_(centre)), uncentred])


def _from_table(
    block: Tabled, mean: Tensor, batches: Tensor, shares: Tensor | None, scaling: Tensor | None
) -> Tensor:
    """|U|² = |Σᵣ Δᵣaᵣᵀ - bm|² / b², where Δᵣ is the sum of the batch's δ at row r of the table."""
    n_draws, batch_size = batches.shape
    shape = block.product.shape
    centre = block.product.as_matrices(mean * batch_size).T.to(block.product.left.dtype)
    squares = mean.new_empty(2, n_draws)
    for part in pieces(n_draws, 2 * (shape.rows + shape.right) * shape.left, mean):
        sums = block.sums(batches[part], part_of(shares, part))
        if scaling is not None:
            sums *= block.product.as_matrices(scaling).T[:, None]
        batch_norms = torch.linalg.vector_norm(sums, dim=2)
        norms = torch.linalg.vector_norm(sums.sub_(centre[:, None]), dim=2)
        squares[:, part] = widened(torch.stack([norms, batch_norms])).square().sum(1)
    return squares / batch_size**2


def _from_ghost(
    block: Ghost, mean: Tensor, batches: Tensor, shares: Tensor | None, scaling: Tensor | None
) -> Tensor:
    """|U|² = |Σᵢ Σₜ uᵢₜvᵢₜᵀ - bm|² / b², which is the last third of a backward pass."""
    n_draws, batch_size = batches.shape
    centre = (mean * batch_size).to(block.terms[0].right.dtype)
    squares = mean.new_empty(2, n_draws)
    for part in pieces(n_draws, len(mean) + batch_size * block.entries_held // len(block), mean):
        sums = block.sums(batches[part], part_of(shares, part))
        squares[:, part] = _squares(sums, centre, scaling)
        del sums  # before the next ones are made
    return squares / batch_size**2


def _written_out(
    block: Dense,
    mean: Tensor,
    batches: Tensor,
    shares: Tensor | None,
    scaling: Tensor | None = None,
) -> Tensor:
    """|U|² = |Σ gᵢ / b - m|²."""
    n_draws, batch_size = batches.shape
    centre = mean.to(block.values.dtype)
    squares = mean.new_empty(2, n_draws)
    for part in pieces(n_draws, len(mean) + batch_size, mean):
        means = batch_means(block.values, batches[part], part_of(shares, part))
        squares[:, part] = _squares(means, centre, scaling)
    return squares


def _formed(
    block: Product,
    mean: Tensor,
    batches: Tensor,
    shares: Tensor | None,
    dtype: torch.dtype,
    scaling: Tensor | None = None,
) -> Tensor:
    """|U|² = |Σ δᵢaᵢᵀ - bm|² / b². Cheaper for large batches, and free of cancellation."""
    shape = block.shape
    n_draws, batch_size = batches.shape
    centre = (mean * batch_size).to(dtype)
    squares = mean.new_empty(2, n_draws)
    for part in pieces(n_draws, shape.size + batch_size * (shape.left + shape.right), mean):
        left = torch.nn.functional.embedding(batches[part], block.left).to(dtype)
        right = torch.nn.functional.embedding(batches[part], block.right).to(dtype)
        if shares is not None:
            left *= shares[part, :, None]
        sums = right.mT @ left if block.transposed else left.mT @ right
        squares[:, part] = _squares(sums.flatten(1), centre, scaling)
    return squares / batch_size**2


def _formed_exactly(block: Product, mean: Tensor, batches: Tensor, shares: Tensor | None) -> Tensor:
    return _formed(block, mean.double(), batches, shares, torch.float64)


def _from_kernels(
    block: Product, mean: Tensor, bias_mean: Tensor | None, batches: Tensor, shares: Tensor | None
) -> Tensor:
    """|U|² = |g|² - 2 g · m + |m|², for which no gradient is formed.

    A bias is the weight of one more input, which is always 1. ``bias_mean`` is its m, if the layer
    has one. Draws in which the three terms cancel are formed after all, in float64.
    """
    has_bias = bias_mean is not None
    along_mean = widened(block.dot(mean[None]))  # gᵢ · m
    mean_square = mean @ mean
    input_squares = squared_norms(block.right)
    if bias_mean is not None:
        along_mean += Dense(block.left).dot(bias_mean[None])
        mean_square = mean_square + bias_mean @ bias_mean
        input_squares += 1
    batch_squares = _gradient_squares(block, batches, shares, has_bias)
    squares = with_noise(batch_squares, along_mean[:, 0], mean_square, batches, shares)

    example_squares = squared_norms(block.left) * input_squares
    doubtful = has_cancelled(squares, example_squares, mean_square, batches).nonzero().flatten()
    if not len(doubtful):
        return squares
    shares = part_of(shares, doubtful)
    squares[:, doubtful] = with_float64(
        _formed_exactly, mean.device, block, mean, batches[doubtful], shares
    )
    if bias_mean is not None:
        squares[:, doubtful] += _written_out(
            Dense(block.left), bias_mean, batches[doubtful], shares
        )
    return squares


def _gradient_squares(
    block: Product, batches: Tensor, shares: Tensor | None, has_bias: bool
) -> Tensor:
    """|g|² = Σ (δᵢ · δⱼ)(aᵢ · aⱼ) / b² over i and j in B, in float64; a bias adds 1 to aᵢ · aⱼ.

    The terms with i = j are the per-example norms of Goodfellow 2015 (arXiv:1510.01799).
    """
    n_draws, batch_size = batches.shape
    width = max(block.shape.left, block.shape.right)
    sums = block.left.new_empty(n_draws, dtype=wide_type(batches.device))
    parts = pieces(n_draws, 2 * batch_size * max(width, batch_size), sums)
    # Every gather reuses this memory, so the right factors are gone once the left ones are read.
    most_draws = parts[0].stop if parts else 0
    buffer = block.left.new_empty(most_draws * batch_size * width)
    for part in parts:
        right = _gather(block.right, batches[part], buffer)
        kernel = right @ right.mT
        if has_bias:
            kernel += 1
        left = _gather(block.left, batches[part], buffer)
        if shares is not None:
            left *= shares[part, :, None]
        sums[part] = widened(kernel.mul_(left @ left.mT).sum(2)).sum(1)
    return sums / batch_size**2


def _gather(rows: Tensor, index: Tensor, buffer: Tensor) -> Tensor:
    """``rows[index]``, in the memory of ``buffer``."""
    room = buffer[: index.numel() * rows.shape[1]].view(index.numel(), -1)
    return torch.index_select(rows, 0, index.flatten(), out=room).view(*index.shape, -1)
