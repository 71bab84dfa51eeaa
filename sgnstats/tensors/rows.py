"""Kernels on tables of rows, sized for the cache."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from sgnstats.tensors.devices import wide_type, widened

WORKSPACE = 1 << 21  # entries of a temporary: small enough to stay in the cache
_ACCELERATOR_WORKSPACE = 16 * WORKSPACE  # there, launching a kernel costs more than a cache miss
_RUN = 1024  # entries that are summed in float32 before float64 takes over
_LONGEST_RUN = 1 << 18  # the same, where a device has no float64
_ROWS_FOR_EACH_PART = 2  # from which on a device, too, each part has operators of its own
_SMALLEST_BLOCK = 256  # rows or columns below which splitting a product does not pay
_SMALLEST_ACCELERATOR_BLOCK = 2048  # a smaller product leaves most of a GPU idle


def workspace(device: torch.device) -> int:
    return WORKSPACE if device.type == "cpu" else _ACCELERATOR_WORKSPACE


def pieces(length: int, width: int, like: Tensor) -> list[slice]:
    """Cut ``length`` rows of ``width`` entries into pieces that fit the workspace."""
    step = max(1, workspace(like.device) // max(width, 1))
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def large_empty(*shape: int, like: Tensor) -> Tensor:
    """On the host, numpy's memory comes in huge pages, which fill and look up much faster."""
    if like.is_cpu:
        return torch.from_numpy(np.empty(shape, like.new_empty(0).numpy().dtype))
    return like.new_empty(shape)


def row_sums(table: Tensor, index: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Row k is Σ ``weights[p] * table[index[p]]`` over p from ``starts[k]`` to the next start.

    This is a sparse matrix in compressed rows times ``table``. The gathered rows are never formed.
    """
    return embedding_bag(index, table.contiguous(), starts, mode="sum", per_sample_weights=weights)


def starts_of(counts: Tensor) -> Tensor:
    """Where each run begins, when runs of these lengths are laid end to end."""
    return counts.cumsum(0) - counts


class Runs:
    """Links that are sorted by their target once, so that those into any row are a run."""

    def __init__(self, targets: Tensor, n_targets: int) -> None:
        self.degree = torch.bincount(targets, minlength=n_targets)
        self._starts = starts_of(self.degree)
        self._by_target = targets.argsort(stable=True)

    def of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For each of ``rows``, how many links lead to it; and those links, row after row."""
        counts = self.degree[rows]
        total = int(counts.sum())
        place = (self._starts[rows] - starts_of(counts)).repeat_interleave(
            counts, output_size=total
        )
        place += torch.arange(total, device=rows.device)
        return counts, take(self._by_target, place)


def squared_norms(rows: Tensor) -> Tensor:
    """|row|² in the wide type. The host sums a float32 norm in order, so long rows go in runs."""
    in_runs = 0 if rows.is_cuda else rows.shape[1] // _RUN * _RUN  # CUDA sums in a tree
    if not in_runs:
        return widened(torch.linalg.vector_norm(rows, dim=1)).square()
    run_norms = torch.linalg.vector_norm(rows[:, :in_runs].unflatten(1, (-1, _RUN)), dim=2)
    total = widened(run_norms).square().sum(1)
    if in_runs < rows.shape[1]:
        total += widened(torch.linalg.vector_norm(rows[:, in_runs:], dim=1)).square()
    return total


def squared_norms_of_parts(rows: Tensor, widths: list[int]) -> Tensor:
    """The same as (row, part), for consecutive parts of each row.

    On a device, a few rows take the same few operators however many parts they have.
    """
    if rows.is_cpu or not 0 < len(rows) < _ROWS_FOR_EACH_PART * len(widths):
        return torch.stack([squared_norms(part) for part in rows.split(widths, dim=1)], 1)
    wide = wide_type(rows.device)
    if wide == torch.float64 or max(widths) <= _LONGEST_RUN:
        return _squares_at_once(rows, widths, wide)
    runs, part_of_run = _in_runs(tuple(widths), rows.device)
    squares = _squares_at_once(rows, runs, wide)
    return squares.new_zeros(len(rows), len(widths)).index_add_(1, part_of_run, squares)


def _squares_at_once(rows: Tensor, widths: list[int], dtype: torch.dtype) -> Tensor:
    norms = torch._foreach_norm(rows.flatten().split(widths * len(rows)), 2, dtype=dtype)
    return torch.stack(norms).view(len(rows), -1).square()


@lru_cache(maxsize=4)
def _in_runs(widths: tuple[int, ...], device: torch.device) -> tuple[list[int], Tensor]:
    """Cut parts so short that float32 can sum them in any order: their widths, and whose they are."""
    cuts = [
        (min(_LONGEST_RUN, width - start), part)
        for part, width in enumerate(widths)
        for start in range(0, width, _LONGEST_RUN)
    ]
    runs, parts = zip(*cuts, strict=True)
    return list(runs), torch.tensor(parts, device=device)


def take(values: Tensor, places: Tensor) -> Tensor:
    """``values.take(places)``, the host's quickest look-up, which Apple's GPUs lack."""
    return values.take(places) if values.is_cpu else values.flatten()[places]


def self_product(rows: Tensor, symmetric: bool = False) -> Tensor:
    """``rows @ rows.mT``, leaving out one of the two equal off-diagonal blocks where it pays.

    With A the top half of the rows and B the bottom half, the blocks are AAᵀ, ABᵀ, (ABᵀ)ᵀ and BBᵀ.
    ``symmetric`` asks for a result that equals its transpose to the last bit.
    """
    n_rows, n_columns = rows.shape[-2:]
    half = n_rows // 2
    smallest = _SMALLEST_BLOCK if rows.is_cpu else _SMALLEST_ACCELERATOR_BLOCK
    if half < (smallest // 4 if n_columns >= 8 * smallest else smallest) or n_columns < smallest:
        product = rows @ rows.mT
        return (product + product.mT).div_(2) if symmetric else product
    top = rows[..., :half, :]
    bottom = rows[..., half:, :]
    product = rows.new_empty(*rows.shape[:-1], n_rows)
    product[..., :half, :half] = self_product(top, symmetric)
    product[..., half:, half:] = self_product(bottom, symmetric)
    corner = top @ bottom.mT
    product[..., :half, half:] = corner
    product[..., half:, :half] = corner.mT
    return product


def sparse_self_product(rows: Tensor) -> Tensor:
    """``rows @ rows.T`` for rows that are mostly zero, such as bags of words.

    Row i of the result is Σ ``rows[i, c] * rows.T[c]`` over the columns c where row i is not zero.
    """
    row, column = rows.nonzero().T.contiguous()
    values = rows[row, column]
    starts = starts_of(torch.bincount(row, minlength=len(rows)))
    transposed = rows.new_zeros(rows.shape[::-1]).index_put_((column, row), values)
    return row_sums(transposed, column, starts, values)


def batch_means(rows: Tensor, batches: Tensor, shares: Tensor | None = None) -> Tensor:
    """Row d is the mean of ``rows[batches[d]]``, each times its entry of ``shares[d]``."""
    n_batches, batch_size = batches.shape
    width = rows.shape[1]
    table = rows.contiguous()
    means = rows.new_empty(n_batches, width)
    for part in pieces(n_batches, batch_size + width, rows):
        if shares is not None:
            weights = (shares[part] / batch_size).to(rows.dtype)
            means[part] = embedding_bag(
                batches[part], table, mode="sum", per_sample_weights=weights
            )
        elif width == 1:
            means[part] = take(table, batches[part].long()).mean(1, keepdim=True)
        else:
            means[part] = embedding_bag(batches[part], table, mode="mean")
    return means
