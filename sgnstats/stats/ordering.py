"""Order the vertices of a symmetric matrix so that its structure shows."""

import numpy as np
from scipy.cluster import hierarchy
from scipy.sparse.linalg import eigsh


def leading_eigenpairs(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k eigenvalues of largest size, largest first, and their vectors as columns."""
    if len(matrix) <= 300 or not matrix.any():
        values, vectors = np.linalg.eigh(matrix)
    else:
        values, vectors = eigsh(
            matrix, k, v0=np.random.default_rng(0).normal(size=len(matrix)), tol=1e-10
        )
    order = np.argsort(-abs(values), kind="stable")[:k]
    return values[order], vectors[:, order]


def vertex_orders(matrix: np.ndarray) -> list[np.ndarray]:
    """Candidates: by degree, by each leading eigenvector, and by clusters of those."""
    values, vectors = leading_eigenpairs(matrix - matrix.mean(), 6)
    orders = [np.argsort(key, kind="stable") for key in (matrix.sum(1), *vectors.T[:2])]
    return orders + (
        [hierarchy.leaves_list(hierarchy.ward(vectors * values))] if len(matrix) > 6 else []
    )


def vertex_order(matrix: np.ndarray) -> np.ndarray:
    """The candidate under which averages over blocks of neighbours keep most of the matrix."""
    starts = np.arange(0, len(matrix), max(2, len(matrix) // 16))
    sizes = np.diff(starts, append=len(matrix))

    def kept(order: np.ndarray) -> float:
        sums = np.add.reduceat(np.add.reduceat(matrix[order], starts)[:, order], starts, axis=1)
        return float(np.sum(sums**2 / np.outer(sizes, sizes)))

    return max(vertex_orders(matrix), key=kept)
