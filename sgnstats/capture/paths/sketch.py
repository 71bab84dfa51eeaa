"""A few numbers for each parameter, from which inner products of gradients can be estimated.

This is a count sketch S (Charikar, Chen and Farach-Colton 2002): the entries get random signs and
are added up in s buckets. Then E[Sx · Sy] = x · y, with a standard deviation of about |x| |y| / √s.
A parameter with at most s entries is kept as it is.
"""

from collections.abc import Iterable
from itertools import accumulate, count
from math import isqrt

import torch
from torch import Tensor

from sgnstats.tensors.rows import workspace

_FEWEST_BUCKETS = 64


class Sketch:
    """Works on blocks that stay in the cache. All blocks share signs, up to one sign for each."""

    def __init__(self, sizes: list[int], total: int, seed: int, like: Tensor) -> None:
        self.n_buckets = _next_prime(_level(sizes, total))  # so it shares no period with a layer
        ends = list(accumulate(min(size, self.n_buckets) for size in sizes))
        self.spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self.size = ends[-1]
        longest = min(workspace(like.device) // 16, max(sizes))
        self.block = self.n_buckets * -(-longest // self.n_buckets)
        generator = torch.Generator().manual_seed(seed)
        shape = (self.block + max(sizes) // self.block + 1,)
        signs = 2 * torch.randint(2, shape, generator=generator, device="cpu") - 1
        self._signs = signs[: self.block].to(like)
        self._block_signs = signs[self.block :].tolist()
        self._total = like.new_empty(self.block)

    def write(self, blocks: Iterable[Tensor], buckets: Tensor) -> None:
        """Write one parameter's ``buckets``. Each of its blocks is read before the next is asked for."""
        for number, block in enumerate(blocks):
            if number == 0:
                total = self._total[: len(block)].copy_(block)
            else:
                total[: len(block)].add_(block, alpha=self._block_signs[number])
        self._fold(total, buckets)

    def of(self, parts: list[Tensor]) -> Tensor:
        """The sketch of a vector, which is given by parameter."""
        buckets = self._total.new_zeros(self.size)
        for part, span in zip(parts, self.spans, strict=True):
            self.write(part.split(self.block), buckets[span])
        return buckets

    def places(self, sizes: list[int]) -> Tensor:
        """Each entry's bucket, plus the number of all buckets if its sign is negative."""
        device = self._signs.device
        is_flipped = torch.tensor([1, *self._block_signs[1:]], device=device) < 0
        places = []
        for size, span in zip(sizes, self.spans, strict=True):
            entry = torch.arange(size, device=device)
            is_negative = (self._signs[entry % self.block] < 0) ^ is_flipped[entry // self.block]
            is_negative &= size > self.n_buckets
            places.append((span.start + entry % self.n_buckets + self.size * is_negative).int())
        return torch.cat(places)

    def of_rows(self, rows: Tensor, places: Tensor) -> Tensor:
        """The sketches of flat rows, in a few operators however many parameters there are."""
        by_sign = rows.new_zeros(len(rows), 2 * self.size).index_add_(1, places, rows)
        return torch.sub(*by_sign.chunk(2, dim=1))

    def _fold(self, total: Tensor, buckets: Tensor) -> None:
        """Add up the signed entries in the buckets. This uses ``total`` up."""
        if len(total) == len(buckets):
            buckets.copy_(total)
            return
        total *= self._signs[: len(total)]
        n_whole = len(total) // len(buckets) * len(buckets)
        torch.sum(total[:n_whole].view(-1, len(buckets)), 0, out=buckets)
        buckets[: len(total) - n_whole] += total[n_whole:]


def _next_prime(least: int) -> int:
    candidates = count(max(least, 2))
    return next(n for n in candidates if all(n % k for k in range(2, isqrt(n) + 1)))


def _level(sizes: list[int], total: int) -> int:
    """The most buckets for each parameter that keep all within ``total``."""
    left = total
    for n_done, size in enumerate(sorted(sizes)):
        share = left // (len(sizes) - n_done)
        if size > share:
            return max(share, _FEWEST_BUCKETS)
        left -= size
    return max(sizes)
