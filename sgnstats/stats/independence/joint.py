"""The squared distance between a joint law and the product of its margins, under permutations.

With one kernel matrix per variable it is mean ΠK_j + Π mean K_j - 2 mean_i Π mean_l K_j[i, l].
"""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from sgnstats._compiled import compiled, in_threads
from sgnstats.stats.independence.kernels import Variable

_DENSE_BYTES = 6e8
_ALWAYS_DENSE = 3000  # rows
_WORTH_THREADS = 1e7  # look-ups
_FEATURES = 30_000  # the most that the product of the factors' ranks may be


@compiled(nogil=True, fastmath=True)
def _product_sums(matrices: np.ndarray, orders: np.ndarray) -> np.ndarray:  # pragma: no cover
    """Σ_il Π_j K_j[order_j[i], order_j[l]] for each resample; variable 0 keeps its order."""
    n_resamples, n_others, n = orders.shape
    out = np.zeros(n_resamples)
    for r in range(n_resamples):
        terms, total = np.empty(n), 0.0
        for i in range(n):
            own, order = matrices[0, i], orders[r, 0]
            row = matrices[1, order[i]]
            for k in range(i + 1):
                terms[k] = np.float64(own[k]) * row[order[k]]
            for j in range(1, n_others):
                order = orders[r, j]
                row = matrices[j + 1, order[i]]
                for k in range(i + 1):
                    terms[k] *= row[order[k]]
            total += 2 * terms[:i].sum() + terms[i]
        out[r] = total
    return out


def _columns(factors: Sequence[np.ndarray]) -> np.ndarray:
    """Row by row, all products of one entry from each factor."""
    return reduce(lambda a, b: (a[:, :, None] * b[:, None, :]).reshape(len(a), -1), factors)


class Joint:
    """The kernels are built once; a resample only reorders them."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.n, d = len(variables[0].rows), len(variables)
        self.left_out, self.factors = 0.0, []
        fits = (4 * d + 8) * self.n**2 <= _DENSE_BYTES
        if self.n > _ALWAYS_DENSE or not fits:
            most = min(int(_FEATURES ** (1 / d)), 200)
            if most < 2 and not fits:
                raise ValueError(
                    f"{d} variables of {self.n} rows are past the limit; use at most "
                    f"{int(np.sqrt(_DENSE_BYTES / (4 * d + 8)))} rows."
                )
            self.factors, shares = map(list, zip(*(v.factor(most) for v in variables), strict=True))
            self.left_out = max(shares)
        if self.factors and (not fits or self.left_out < 1e-4):
            self.means = np.array([f @ f.mean(0) for f in self.factors])
            self.diagonals = np.array([np.sum(f**2, axis=1) for f in self.factors])
            self.squares = np.array([np.sum((f.T @ f) ** 2) for f in self.factors])
            return
        self.left_out, self.factors, self.matrices = (
            0.0,
            [],
            np.empty((d, self.n, self.n), np.float32),
        )
        for matrix, variable in zip(self.matrices, variables, strict=True):
            matrix[:] = variable.matrix()
        # Entries are rounded to float32, which keeps them in the cache. All sums are in float64,
        # so this is the exact statistic of kernels that are off by 1e-8.
        self.means = self.matrices.mean(2, dtype=np.float64)
        self.diagonals = self.matrices.diagonal(0, 1, 2).astype(np.float64)
        self.squares = np.einsum("jik,jik->j", self.matrices, self.matrices, dtype=np.float64)

    def statistics(self, orders: np.ndarray) -> np.ndarray:
        """``orders`` is (resample, variable after the first, row)."""
        if self.factors:
            sums = np.array([self._from_factors(order) for order in orders])
        elif orders.size * self.n < _WORTH_THREADS:
            sums = _product_sums(self.matrices, orders.astype(np.uint32))
        else:
            sums = in_threads(partial(_product_sums, self.matrices), orders.astype(np.uint32))
        cross = self.means[0] * np.take_along_axis(self.means[None, 1:], orders, axis=2).prod(1)
        return sums / self.n**2 + self.means.mean(1).prod() - 2 * cross.mean(1)

    def _from_factors(self, orders: np.ndarray) -> float:
        half, total = len(self.factors) // 2, 0.0
        for start in range(0, self.n, 1024):
            rows = slice(start, start + 1024)
            parts = [
                self.factors[0][rows],
                *(f[o[rows]] for f, o in zip(self.factors[1:], orders, strict=True)),
            ]
            total = total + _columns(parts[:half]).T @ _columns(parts[half:])
        return float(np.sum(total**2))

    def null_moments(self) -> tuple[float, float]:
        """The mean and variance of the statistic under independence, for the gamma approximation.

        Write each variable's feature as its mean plus a fluctuation. The statistic is the squared
        length of the mean of the products with at least two fluctuations.
        """
        n, own = self.n, self.diagonals
        rows, squares = n * self.means - own, self.squares - np.sum(own**2, axis=1)
        # Unbiased estimates of E k(X, Y), E k(X, Y)², E k(X, Y) k(X, Z) and (E k(X, Y))².
        a, b = rows.sum(1) / (n * (n - 1)), squares / (n * (n - 1))
        paths = np.sum(rows**2, axis=1) - squares
        c = paths / (n * (n - 1) * (n - 2))
        a2 = (rows.sum(1) ** 2 - 4 * paths - 2 * squares) / (n * (n - 1) * (n - 2) * (n - 3))
        more, same = (
            np.array([[0, 0, 0], [1, 0, 0], [0, 1, 1]]),
            np.eye(3),
        )  # counts 0, 1, 2 or more
        mean, square = same[0], np.outer(same[0], same[0])
        for j in range(len(a)):
            mean = (a[j] * same + (own[j].mean() - a[j]) * more) @ mean
            mixed = (c[j] - a2[j]) * (more @ square + square @ more.T)
            square = a2[j] * square + mixed + (b[j] - 2 * c[j] + a2[j]) * more @ square @ more.T
        return float(mean[2] / n), float(2 * square[2, 2] / n**2)
