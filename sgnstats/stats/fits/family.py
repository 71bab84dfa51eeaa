"""What a family of laws provides. Samples are sorted rows; each parameter is a column."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

Parameters = tuple[np.ndarray, ...]
Tails = tuple[np.ndarray, np.ndarray]


class Family(ABC):
    positive = True  # whether its support is the positive numbers
    starts_at_minimum = False  # whether the lower end of its support is fitted
    n_parameters = 2
    # Families with the same key have one null law for their statistics, whatever the parameters.
    pivot: str | None = None

    @abstractmethod
    def fit(self, x: np.ndarray) -> Parameters: ...

    @abstractmethod
    def log_tails(self, x: np.ndarray, p: Parameters) -> Tails:
        """log F(x) and log(1 - F(x)), each accurate far out."""

    @abstractmethod
    def sample(self, p: Parameters, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        """Draws with the shape parameters of ``p``; the statistics do not depend on the others."""

    @abstractmethod
    def frozen(self, *p: float) -> tuple[Any, dict[str, float]]:
        """The scipy distribution, and its parameters by name."""

    def logpdf(self, x: np.ndarray, p: Parameters) -> np.ndarray:
        return self.frozen(*scalars(p))[0].logpdf(x)

    def ppf(self, level: np.ndarray, p: Parameters) -> np.ndarray:
        """The inverse of the distribution function in ``log_tails``."""
        return self.frozen(*scalars(p))[0].ppf(level)

    def for_resampling(self) -> "Family":
        """A family with the same null law for its statistics, if one is cheaper."""
        return self

    def at_bound(self, p: Parameters) -> str | None:
        """A note, if the estimate lies on the edge of what was searched."""
        return None


def scalars(p: Parameters) -> list[float]:
    return [float(column.item()) for column in p]


def mean(x: np.ndarray) -> np.ndarray:
    return x.mean(-1, keepdims=True)


def tails_from(cdf: np.ndarray, survival: Callable[[np.ndarray], np.ndarray]) -> Tails:
    """``survival(mask)`` is asked only for the entries where 1 - cdf has lost digits."""
    upper, far = 1 - cdf, cdf > 1 - 1e-5
    upper[far] = survival(far)
    return np.log(np.maximum(cdf, 1e-300)), np.log(np.maximum(upper, 1e-300))


def masked(column: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.broadcast_to(column, mask.shape)[mask]
