"""The Gram path: the noise of every draw from one matrix of inner products.

Example i has the gradient gᵢ and the weight wᵢ in the reference m = Σ wᵢgᵢ, where Σ wᵢ = 1. A batch
B of b examples has the gradient g = Σ gᵢ / b over i in B, and the noise U = g - m. So, with the
Gram matrix G[i, j] = gᵢ · gⱼ,

    |g|² = Σ G[i, j] / b²  over i and j in B,    |U|² = |g|² - 2 g · m + |m|²,

where gᵢ · m = (Gw)ᵢ. The covariance comes from the centred matrix K[i, j] = (gᵢ - m) · (gⱼ - m).

In a loss that is a ratio, each gᵢ of a batch is weighted by its slot's share, whose mean is 1.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sgnstats.capture.costs import Costs
from sgnstats.capture.per_example.factors import Dense
from sgnstats.capture.per_example.ghost import Ghost
from sgnstats.capture.per_example.scaled import Measured, Scaled
from sgnstats.capture.trees import map_tensors, with_float64
from sgnstats.tensors.devices import as_float64, wide_type
from sgnstats.tensors.rows import batch_means, pieces, take

# Float32 products are good to about 5e-7 of the uncentred terms. A result below this share of
# them may have lost the fourth digit, and is computed again.
CANCELLATION = 1e-2
_DWARFED = 1e-9  # |U|² over |m|², below which even float64 must centre the matrix first
_MOST_FORMED = 64  # such draws are mended one by one; more, and the whole layer is redone
_CHEAP = 6e-4  # seconds below which a block takes float64 at once
_SPECTRUM_BY_DEFAULT = 512  # examples; the eigenvalues of more cost as much as all the rest


def quadratic_forms(matrix: Tensor, batches: Tensor, shares: Tensor | None = None) -> Tensor:
    """The mean of ``matrix[i, j]`` over i and j in each batch, times both their shares."""
    n = len(matrix)
    n_draws, batch_size = batches.shape
    lookup_seconds, count_seconds = Costs.on(matrix.device).gram_draw(n, batch_size)
    if lookup_seconds < count_seconds:
        sum_over_batch = _sums_by_lookup
        entries_per_draw = batch_size**2
    else:
        sum_over_batch = _sums_by_counts
        entries_per_draw = n
    sums = matrix.new_empty(n_draws)
    for part in pieces(n_draws, 4 * entries_per_draw, matrix):
        sums[part] = sum_over_batch(matrix, batches[part].long(), part_of(shares, part))
    return sums / batch_size**2


def part_of(shares: Tensor | None, draws: Tensor | slice) -> Tensor | None:
    return None if shares is None else shares[draws]


def _sums_by_lookup(matrix: Tensor, batches: Tensor, shares: Tensor | None) -> Tensor:
    places = (batches * len(matrix))[:, :, None] + batches[:, None, :]
    if shares is None:
        return take(matrix, places).sum((1, 2))
    return (take(matrix, places).mul_(shares[:, None, :]).sum(2) * shares).sum(1)


def _sums_by_counts(matrix: Tensor, batches: Tensor, shares: Tensor | None) -> Tensor:
    """cᵀKc, where cᵢ counts how often the batch holds example i."""
    each = matrix.new_ones(1).expand(batches.shape) if shares is None else shares
    counts = matrix.new_zeros(len(batches), len(matrix)).scatter_add_(1, batches, each)
    return (counts @ matrix).mul_(counts).sum(1)


@dataclass(frozen=True, kw_only=True)
class LayerGram:
    draw_squares: list[Tensor]  # |U|² and |g|² as (2, draw), for each batch size
    means: list[list[Tensor]]  # m for each block and batch size
    centred: Tensor  # K, for the last batch size
    mean_square: Tensor  # |m|², for the same
    example_squares: Tensor  # |gᵢ|²
    pair_products: Tensor  # gᵢ · gⱼ


def layer_gram(
    blocks: list[Measured],
    weights: list[Tensor],
    batches: list[Tensor],
    dtype: torch.dtype,
    pairs: Tensor,
    shares: list[Tensor | None] | None = None,
) -> LayerGram:
    """All that one layer's Gram matrix gives. ``pairs`` are places in the flat matrix.

    ``blocks`` are the layer's parameters. ``weights`` and ``batches`` hold, for each batch size,
    the wᵢ and the (draw, b) table of examples. Products are in ``dtype`` where that is accurate.
    """
    device = weights[0].device
    wide = wide_type(device)
    costs = Costs.on(device, wide)
    dtypes = [wide if costs.gram(block.shape) < _CHEAP else dtype for block in blocks]
    distinct = list({id(weight): weight for weight in weights}.values())
    gram = None
    means = []
    for block, block_dtype in zip(blocks, dtypes, strict=True):
        own, sums = _gram_and_sums(block, block_dtype, distinct)
        gram = own if gram is None else gram.add_(own)
        by_weight = dict(zip(map(id, distinct), sums, strict=True))
        means.append([by_weight[id(weight)] for weight in weights])
    assert gram is not None
    example_squares = gram.diagonal().clone()
    pair_products = take(gram, pairs)
    squares = []
    shares = shares or [None] * len(batches)
    for weight, draws, share in zip(weights, batches, shares, strict=True):
        along_mean = gram @ weight
        mean_square = along_mean @ weight
        batch_squares = quadratic_forms(gram, draws, share)
        draw_squares = with_noise(batch_squares, along_mean, mean_square, draws, share)
        if bool((draw_squares[0] < _DWARFED * mean_square).any()):
            draw_squares[0] = _from_centred(gram, weight, draws, share)
        if torch.float32 in dtypes:
            cancelled = has_cancelled(draw_squares, example_squares, mean_square, draws)
            doubtful = cancelled.nonzero().flatten()
            if len(doubtful) > min(_MOST_FORMED, len(draws) // 8):
                return with_float64(_exact_gram, device, blocks, weights, batches, pairs, shares)
            if len(doubtful):
                draw_squares[:, doubtful] = _formed(
                    blocks, weight, draws[doubtful], part_of(share, doubtful)
                )
        squares.append(draw_squares)
    centre(gram, weights[-1])
    return LayerGram(
        draw_squares=squares,
        means=means,
        centred=gram,
        mean_square=mean_square,
        example_squares=example_squares,
        pair_products=pair_products,
    )


def _exact_gram(
    blocks: list[Measured],
    weights: list[Tensor],
    batches: list[Tensor],
    pairs: Tensor,
    shares: list[Tensor | None],
) -> LayerGram:
    """With all products in float64, in which the weights must add up to 1 as well."""
    weights = [weight.double() / weight.double().sum() for weight in weights]
    return layer_gram(
        blocks, weights, batches, torch.float64, pairs, map_tensors(as_float64, shares)
    )


def _gram_and_sums(
    block: Measured, dtype: torch.dtype, weights: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """gᵢ · gⱼ, and Σ wᵢgᵢ for each w. Gradients that are written out in tiles serve for both."""
    if not (isinstance(block, Ghost | Scaled) and block.is_tiled):
        return block.gram(dtype), [block.weighted_sum(weight) for weight in weights]
    gram = weights[0].new_zeros(len(weights[0]), len(weights[0]))
    sums = gram.new_empty(len(weights), block.shape.size)
    for places, tile in block.tiles(dtype):
        gram += Dense(tile).gram(dtype)
        sums[:, places] = torch.stack(weights).to(dtype) @ tile
        del tile  # before the next one is made
    return gram, list(sums)


def centre(gram: Tensor, weight: Tensor) -> None:
    """Turn G[i, j] = gᵢ · gⱼ into K, in place.

    K[i, j] = G[i, j] - sᵢ - sⱼ with sᵢ = gᵢ · m - |m|² / 2, where gᵢ · m = (Gw)ᵢ and |m|² = wᵀGw.
    """
    shift = gram @ weight
    shift -= shift @ weight / 2
    gram.sub_(shift[:, None]).sub_(shift)


def with_noise(
    batch_squares: Tensor,
    along_mean: Tensor,
    mean_square: Tensor,
    batches: Tensor,
    shares: Tensor | None,
) -> Tensor:
    """|U|² = |g|² - 2 g · m + |m|² and |g|², as (2, draw). ``along_mean`` holds each gᵢ · m."""
    cross_terms = batch_means(along_mean[:, None], batches, shares)[:, 0]
    squares = batch_squares - 2 * cross_terms + mean_square
    return torch.stack([squares, batch_squares]).clamp_(min=0)


def _from_centred(gram: Tensor, weight: Tensor, batches: Tensor, shares: Tensor | None) -> Tensor:
    """|U|² = Σ K[i, j] / b², whose terms are small and so lose no digits in their sum."""
    centred = gram.clone()
    centre(centred, weight)
    return quadratic_forms(centred, batches, shares).clamp_(min=0)


def _formed(
    blocks: list[Measured], weight: Tensor, batches: Tensor, shares: Tensor | None
) -> Tensor:
    """|U|² and |g|² from each batch's own gradient, which loses half as many digits as a sum over G."""
    means = [block.weighted_sum(weight) for block in blocks]
    squares = weight.new_zeros(2, len(batches))
    for draw, batch in enumerate(batches):
        each = weight.new_ones(len(batch)) if shares is None else shares[draw]
        counts = torch.zeros_like(weight).index_add_(0, batch, each) / len(batch)
        for block, mean in zip(blocks, means, strict=True):
            gradient = block.weighted_sum(counts)
            squares[:, draw] += torch.stack([gradient - mean, gradient]).square_().sum(1)
    return squares


def has_cancelled(
    squares: Tensor, example_squares: Tensor, mean_square: Tensor, batches: Tensor
) -> Tensor:
    """Which draws' |U|² or |g|² are too small beside the terms that they were summed from.

    The terms of |g|² are as large as Σ |gᵢ|² / b² over the batch. |U|² also has the same over all
    the examples, and |m|². ``example_squares`` holds the uncentred |gᵢ|².
    """
    batch_terms = batch_means(example_squares[:, None], batches)[:, 0] / batches.shape[1]
    reference_terms = example_squares.mean() / len(example_squares)
    terms = torch.stack([batch_terms + reference_terms + mean_square, batch_terms])
    return (squares < CANCELLATION * terms).any(0)


def variance_facts(centred_squares: Tensor, mean_square: Tensor) -> dict[str, Tensor]:
    """What the |gᵢ - m|² tell of Σ, the covariance of the N per-example gradients (divisor N).

    Their mean is tr Σ, or an unbiased estimate of it if the examples are a uniform sample. The
    noise scale is tr Σ / |m|², and each example has its share of their sum.
    """
    centred_squares = centred_squares.clamp(min=0)
    trace = centred_squares.mean()
    return {
        "trace": trace,
        "noise_scale": trace / mean_square,
        "example_share": centred_squares / centred_squares.sum(),
    }


def covariance(matrix: Tensor, mean_square: Tensor, spectrum: bool | None) -> dict[str, Tensor]:
    """Those facts, and the ones that need all of K.

    With the gᵢ - m as the rows of C, Σ = CᵀC / N and K = CCᵀ. So K / N has the non-zero eigenvalues
    of Σ. The effective rank is (tr Σ)² / tr Σ².
    """
    n = len(matrix)
    facts = variance_facts(matrix.diagonal(), mean_square)
    norms = [torch.linalg.vector_norm(as_float64(matrix[rows])) for rows in pieces(n, n, matrix)]
    facts["effective_rank"] = (n * as_float64(facts["trace"])) ** 2 / torch.stack(
        norms
    ).square().sum()
    if spectrum is None:
        spectrum = n <= _SPECTRUM_BY_DEFAULT
    if spectrum and bool(facts["trace"].isfinite()):
        facts["spectrum"] = torch.linalg.eigvalsh(as_float64(matrix)).flip(0).clamp(min=0) / n
    return facts
