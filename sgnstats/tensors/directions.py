"""The random directions and coordinates along which noise is reported."""

from collections.abc import Iterator, Sequence
from functools import cache
from math import isqrt

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from sgnstats._checks import count

_MOST_STORED = 1 << 26  # entries of all directions together
_N_SIGNS = 1 << 20  # they repeat from one block of a table's rows to the next
_LONGEST_UNFOLDED = 4096


def choose_coordinates(coordinates: int | ArrayLike | None, size: int, seed: int) -> np.ndarray:
    """Places in the flat gradient: the given ones, or so many at random."""
    if coordinates is None:
        return np.empty(0, np.int64)
    if np.ndim(coordinates) == 0:
        number = min(count("coordinates", coordinates, 0), size)
        return np.sort(np.random.default_rng([seed, 1]).choice(size, number, replace=False))
    index = np.asarray(coordinates)
    is_integer_list = index.ndim == 1 and index.dtype.kind in "iu"
    if not is_integer_list or ((index < 0) | (index >= size)).any():
        raise ValueError(
            f"coordinates must be a count, or a list of integers from 0 to {size - 1} that index "
            "the measured parameters laid end to end."
        )
    return index.astype(np.int64)


def unit_vectors(number: int, size: int, seed: int, like: Tensor) -> Tensor:
    """Uniform on the sphere, one a row: z / |z| for a standard normal vector z.

    They are drawn in float32 on the host, so a seed gives the same ones on any path and device.
    """
    generator = torch.Generator().manual_seed(seed)
    vectors = like.new_empty(number, size)
    for row in vectors:
        normal = torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")
        row.copy_(normal / normal.square().sum().sqrt())
    return vectors


class Directions:
    """Random unit vectors over parameters that are laid end to end.

    Up to a size they are uniform on the sphere, and are stored. Beyond it, each parameter's part is
    folded into a nearly square table, and a direction there is z₁z₂ᵀ for standard normal z₁ and z₂,
    times random signs that all directions share. Such directions also have E[vvᵀ] = I / P, and take
    the root of the memory. The signs give any gradient's table a high rank, so that its projections
    are as nearly Gaussian as those along uniform directions.
    """

    def __init__(self, number: int, spans: Sequence[slice], seed: int, like: Tensor) -> None:
        self.number = number
        self._spans = spans
        self._factors: dict[int, tuple[Tensor, Tensor]] = {}  # by the start of a span
        self._stored = None
        if number * spans[-1].stop <= _MOST_STORED:
            self._stored = unit_vectors(number, spans[-1].stop, seed, like)
            return
        generator = torch.Generator().manual_seed(seed)
        bits = torch.randint(2, (_N_SIGNS,), generator=generator, dtype=torch.int8, device="cpu")
        self._signs = (2 * bits - 1).to(like)
        squares = torch.zeros(number, dtype=torch.float64, device="cpu")
        for span in spans:
            size = span.stop - span.start
            height, width = _folded(size)
            normal = torch.randn(
                number, height + width, generator=generator, dtype=torch.float32, device="cpu"
            )
            left, right = normal.split([height, width], dim=1)
            if height == 1:
                left = torch.ones_like(left)
            last_row = right[:, : size - (height - 1) * width]
            squares += left[:, :-1].square().sum(1) * right.square().sum(1)
            squares += left[:, -1].square() * last_row.square().sum(1)
            self._factors[span.start] = left.to(like, copy=True), right.to(like, copy=True)
        for left, _ in self._factors.values():
            left /= squares.sqrt().to(left)[:, None]

    @staticmethod
    def entries(number: int, spans: Sequence[slice]) -> int:
        """How many numbers so many directions hold."""
        if number * spans[-1].stop <= _MOST_STORED:
            return number * spans[-1].stop
        return _N_SIGNS + number * sum(sum(_folded(span.stop - span.start)) for span in spans)

    def along(self, rows: Tensor) -> Tensor:
        """Flat rows along each direction, as (row, direction)."""
        if self._stored is not None:
            return rows @ self._stored.T
        return torch.stack([self.along_part(rows[:, span], span) for span in self._spans]).sum(0)

    def along_part(self, rows: Tensor, span: slice) -> Tensor:
        """One parameter's share in that. ``rows`` hold only its entries."""
        if self._stored is not None:
            return rows @ self._stored[:, span].T
        left, right = self._factors[span.start]
        width = right.shape[1]
        by_row = []
        for block in rows.split(_block_length(width), dim=1):
            signed = pad(block * self._signs[: block.shape[1]], (0, -block.shape[1] % width))
            by_row.append(signed.unflatten(1, (-1, width)) @ right.T)
        return (torch.cat(by_row, dim=1) * left.T).sum(1)

    def of_span(self, span: slice) -> Iterator[tuple[slice, Tensor]]:
        """One parameter's part of some directions at a time: which they are, and their entries."""
        if self._stored is not None:
            yield slice(None), self._stored[:, span]
            return
        left, right = self._factors[span.start]
        size = span.stop - span.start
        step = max(_MOST_STORED // 4 // size, 1)
        for start in range(0, self.number, step):
            here = slice(start, start + step)
            entries = (left[here, :, None] * right[here, None, :]).flatten(1)[:, :size]
            for block in entries.split(_block_length(right.shape[1]), dim=1):
                block *= self._signs[: block.shape[1]]
            yield here, entries


def _block_length(width: int) -> int:
    return _N_SIGNS // width * width


@cache
def _folded(size: int) -> tuple[int, int]:
    """Rows and columns."""
    if size <= _LONGEST_UNFOLDED:
        return 1, size
    width = isqrt(size)
    return -(-size // width), width
