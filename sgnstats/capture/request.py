"""What a capture is asked for, and what a path hands back."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sgnstats._checks import count
from sgnstats.capture.parameters import Parameters


@dataclass
class Request:
    batches: list[np.ndarray]  # positions (draw, slot), one array for each batch size
    seed: int
    budget: int  # bytes
    n_projections: int
    coordinates: np.ndarray
    spectrum: bool | None
    separate: bool
    first_draw: int = 0  # the number of this process's first draw
    distributed: bool = False

    @property
    def n_features(self) -> int:
        return self.n_projections + len(self.coordinates)


@dataclass
class Draws:
    """The noise at one batch size, in float64 on the model's device."""

    squares: Tensor  # |U|² as (draw, layer)
    features: Tensor  # (draw, projection and then coordinate)
    mean_squares: Tensor  # |expected batch gradient|² by layer
    per_draw: dict[str, Tensor] = field(default_factory=dict)
    shrinkage: float = 1  # the factor by which the noise that was computed has been scaled


@dataclass
class Measurement:
    draws: list[Draws]
    covariance: dict[str, Tensor] = field(default_factory=dict)


def choose_coordinates(coordinates: int | ArrayLike | None, size: int, seed: int) -> np.ndarray:
    """Places in the flat gradient: the given ones, or so many at random."""
    if coordinates is None:
        return np.empty(0, np.int64)
    if np.ndim(coordinates) == 0:
        number = min(count("coordinates", coordinates, 0), size)
        return np.sort(np.random.default_rng([seed, 1]).choice(size, number, replace=False))
    index = np.asarray(coordinates)
    if index.ndim != 1 or index.dtype.kind not in "iu" or ((index < 0) | (index >= size)).any():
        raise ValueError(
            f"coordinates must be a count, or a list of integers from 0 to {size - 1} that index "
            "the measured parameters laid end to end."
        )
    return index.astype(np.int64)


def unit_vectors(number: int, size: int, seed: int, like: Tensor) -> Tensor:
    """Uniformly random, one a row: the same for a seed on any path and device."""
    out, generator = like.new_empty(number, size), torch.Generator().manual_seed(seed)
    for row in out:
        normal = torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")
        row.copy_(normal / normal.square().sum().sqrt())
    return out


def directions(request: Request, parameters: Parameters, dtype: torch.dtype) -> Tensor:
    like = parameters.tensors[0].new_empty(0, dtype=dtype)
    return unit_vectors(request.n_projections, parameters.size, request.seed, like)
