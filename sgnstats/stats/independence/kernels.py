"""Kernel matrices of one variable, whole or as low-rank factors."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist, pdist

_SUBSAMPLE = 2000  # rows from which a long variable's bandwidth and mean distance are taken
_TOLERANCE = 1e-5  # share of a kernel's trace that a factor may leave out


@dataclass
class Variable:
    """Its rows are scaled, so that the kernel is exp(-d²) or 1 minus the centred distance d."""

    rows: np.ndarray
    gaussian: bool

    @staticmethod
    def of(x: np.ndarray, gaussian: bool) -> "Variable":
        """Each variable has its own scale: the median squared distance, or the mean distance."""
        x = x - np.median(x, axis=0)
        x = x / (abs(x).max() or 1)
        # Evenly by rank, so that the scale does not depend on the order of the rows.
        some = (
            x
            if len(x) <= _SUBSAMPLE
            else x[np.lexsort(x.T)][np.linspace(0, len(x) - 1, _SUBSAMPLE).astype(int)]
        )
        squares = pdist(some, "sqeuclidean")
        middle = np.median(squares) or (np.median(squares[squares > 0]) if squares.any() else 1)
        return Variable(x / np.sqrt(middle), gaussian)

    def matrix(self) -> np.ndarray:
        if self.gaussian:
            squares = cdist(self.rows, self.rows, "sqeuclidean")
            return np.exp(np.negative(squares, out=squares), out=squares)
        distances = cdist(self.rows, self.rows)
        distances /= -distances.mean()
        means = distances.mean(1)
        distances -= means[:, None]
        distances -= means  # the overall mean, -1, and the 1 that is added cancel
        return distances

    def factor(self, most: int) -> tuple[np.ndarray, float]:
        """F, of at most ``most`` columns, with F Fᵀ near the matrix; and the share left out.

        Pivoted Cholesky. No choice depends on the order of the rows, so a permutation test on
        the factors is exact however much is left out.
        """
        order = np.lexsort(self.rows.T)
        rows, n = self.rows[order], len(self.rows)
        norms = np.linalg.norm(rows, axis=1)
        residual = np.ones(n) if self.gaussian else 2 * norms
        total, columns = residual.sum(), np.empty((min(max(4 * most, 64), 300, n), n))
        rng, rank = np.random.default_rng(0), 0
        while rank < len(columns) and residual.sum() > _TOLERANCE * total / 10:
            pivot = rng.choice(n, p=residual / residual.sum())  # the largest would chase outliers
            squares = cdist(rows[[pivot]], rows, "sqeuclidean")[0]
            column = np.exp(-squares) if self.gaussian else norms + norms[pivot] - np.sqrt(squares)
            columns[rank] = (column - columns[:rank, pivot] @ columns[:rank]) / np.sqrt(
                residual[pivot]
            )
            residual = np.maximum(residual - columns[rank] ** 2, 0)
            residual[residual < 1e-12] = 0
            rank += 1
        factor = np.empty((n, rank))
        factor[order] = columns[:rank].T
        if not self.gaussian:
            factor -= factor.mean(0)
            total = np.sum(factor**2) + residual.sum()  # n times the mean distance
            factor = np.column_stack([np.ones(n), factor * np.sqrt(n / total)])
            total = 2.0 * n
        values, vectors = np.linalg.eigh(factor.T @ factor)
        left_out = 1 - values[::-1].cumsum() / total
        kept = min(most, len(values), int(np.count_nonzero(left_out > _TOLERANCE)) + 1)
        return factor @ vectors[:, ::-1][:, :kept], max(float(left_out[kept - 1]), 0)
