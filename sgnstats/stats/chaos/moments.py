"""U-statistics of a centred feature Ψ over all pairs and all 2 × 2 submatrices.

    same row     E[ψ_ij ψ_ij']                    the variance of the rows' effects
    same column  E[ψ_ij ψ_i'j]                    the variance of the columns' effects
    four-cycle   E[ψ_ij ψ_ij' ψ_i'j ψ_i'j']       Σ σ⁴ over the singular values of g

with i ≠ i' and j ≠ j', where g(u, v) is the mean of ψ given its row u and column v. The four-cycle
moment vanishes only if g does, which is the quasi-randomness condition of graphon theory (Chung,
Graham and Wilson 1989). A symmetric Ψ has a zero diagonal, so only distinct vertices count.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Shape:
    n_replicas: int
    height: int
    width: int
    symmetric: bool

    @property
    def row_length(self) -> int:
        return self.width - self.symmetric

    @property
    def column_length(self) -> int:
        return self.height - self.symmetric

    @property
    def n_entries(self) -> int:
        return self.n_replicas * self.height * self.row_length // (1 + self.symmetric)

    @property
    def n_terms(self) -> np.ndarray:
        """The ordered index tuples in each of the three moments."""
        n, m = float(self.height), float(self.width)
        cycles = n * (n - 1) * ((n - 2) * (n - 3) if self.symmetric else m * (m - 1))
        same_row = n * self.row_length * (self.row_length - 1)
        same_column = m * self.column_length * (self.column_length - 1)
        return self.n_replicas * np.array([same_row, same_column, cycles])

    @property
    def n_products(self) -> np.ndarray:
        """The distinct products among those terms."""
        return self.n_terms / [2, 2, 8 if self.symmetric else 4]


@dataclass(frozen=True)
class Breakdown:
    """One feature's moments within each row and each column, as (replica, row or column)."""

    same_row: np.ndarray
    same_column: np.ndarray
    cycles_by_row: np.ndarray
    cycles_by_column: np.ndarray

    @property
    def moments(self) -> np.ndarray:
        return np.array([self.same_row.mean(), self.same_column.mean(), self.cycles_by_row.mean()])


def moments(psi: np.ndarray, shape: Shape) -> np.ndarray:
    """The three moments of Ψ (..., replica, row, column), as (..., 3)."""
    squares = np.square(psi)
    # With G the Gram matrix of the shorter side, Σ_{i≠i'} G_ii'² holds every four-cycle, and also
    # the terms with j = j', which are Σ_j (Σ_i ψ_ij²)² - Σ ψ_ij⁴.
    is_wide = shape.height <= shape.width
    gram = _hollow_gram(psi if is_wide else psi.mT)
    long_squares = squares.sum(-2 if is_wide else -1, dtype=np.float64)
    cycles = _sum_of_squares(gram) - np.square(long_squares).sum((-2, -1))
    cycles += _sum_of_squares(squares)
    total = long_squares.sum((-2, -1))
    same_row = np.square(psi.sum(-1, dtype=np.float64)).sum((-2, -1)) - total
    same_column = np.square(psi.sum(-2, dtype=np.float64)).sum((-2, -1)) - total
    return np.stack([same_row, same_column, cycles], axis=-1) / shape.n_terms


def breakdown(psi: np.ndarray, shape: Shape) -> Breakdown:
    """The moments of one Ψ (replica, row, column), with each row's and column's part in them."""
    squares = np.square(psi)
    row_squares = squares.sum(2, dtype=np.float64)
    column_squares = squares.sum(1, dtype=np.float64)
    # The cycles through entry ij are ψ_ij [(G Ψ)_ij - ψ_ij Σ_{i'≠i} ψ_i'j²], with G hollow.
    if shape.height <= shape.width:
        cycles = _hollow_gram(psi) @ psi
        others = column_squares[:, None, :].astype(psi.dtype) - squares
    else:
        cycles = psi @ _hollow_gram(psi.mT)
        others = row_squares[:, :, None].astype(psi.dtype) - squares
    cycles *= psi
    others *= squares
    cycles -= others
    row_terms, column_terms, cycle_terms = shape.n_terms / shape.n_replicas
    same_row = np.square(psi.sum(2, dtype=np.float64)) - row_squares
    same_column = np.square(psi.sum(1, dtype=np.float64)) - column_squares
    return Breakdown(
        same_row=same_row * shape.height / row_terms,
        same_column=same_column * shape.width / column_terms,
        cycles_by_row=cycles.sum(2, dtype=np.float64) * shape.height / cycle_terms,
        cycles_by_column=cycles.sum(1, dtype=np.float64) * shape.width / cycle_terms,
    )


def _hollow_gram(psi: np.ndarray) -> np.ndarray:
    """Ψ Ψᵀ with a zero diagonal."""
    gram = psi @ psi.mT
    np.einsum("...ii->...i", gram)[...] = 0
    return gram


def _sum_of_squares(stack: np.ndarray) -> np.ndarray:
    return np.square(stack).sum((-3, -2, -1), dtype=np.float64)
