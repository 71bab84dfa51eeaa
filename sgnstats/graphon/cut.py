"""The cut norm, and distances between step graphons after alignment, as bounds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize

from sgnstats._checks import Rng
from sgnstats.graphon.kernels import as_kernel
from sgnstats.stats.ordering import leading_eigenpairs, vertex_orders
from sgnstats.stats.results import Result

EXACT_UP_TO = 20
_MATCHED_UP_TO = 600  # vertices; each matching step solves an assignment problem
_N_STARTS = 64


@dataclass(frozen=True, repr=False)
class Bounds(Result):
    """The true value lies from ``lower`` to ``upper``."""

    lower: float
    upper: float
    exact: bool


def _bounds(lower: float, upper: float) -> Bounds:
    return Bounds(float(min(lower, upper)), float(upper), bool(upper - lower <= 1e-12 * upper))


def _matrix(w: Any) -> np.ndarray:
    matrix = as_kernel(w).detach().cpu().double().numpy()
    if matrix.ndim != 2:
        raise ValueError(f"Expected one matrix, got shape {matrix.shape}.")
    return matrix


def cut_norm(w: Any, *, rng: Rng = 0) -> Bounds:
    """The largest |Σ W[i, j]| / n² over a set of rows and a set of columns.

    It is exact up to 20 vertices. Beyond, the lower bound is the best cut found by alternating
    between rows and columns, and the upper bound comes from the spectral norm.

    >>> cut_norm([[1, -1], [-1, 1]]).upper
    0.25
    """
    matrix = _matrix(w)
    return _weighted_cut_norm(matrix, np.full(len(matrix), 1 / len(matrix)), rng)


def _subset_sums(rows: np.ndarray) -> np.ndarray:
    return (np.arange(2 ** len(rows))[:, None] >> np.arange(len(rows)) & 1) @ rows


def _best_columns(sums: np.ndarray) -> float:
    return float((abs(sums).sum(-1) + abs(sums.sum(-1))).max() / 2)


def _weighted_cut_norm(w: np.ndarray, mass: np.ndarray, rng: Rng) -> Bounds:
    a = w * mass * mass[:, None]
    if len(a) <= EXACT_UP_TO:
        first = _subset_sums(a[:12])
        value = max(_best_columns(first + rest) for rest in _subset_sums(a[12:]))
        return _bounds(value, value)
    values, vectors = leading_eigenpairs(a / np.sqrt(mass) / np.sqrt(mass)[:, None], 2)
    starts = np.vstack(
        [
            np.ones(len(a)),
            vectors.T > 0,
            vectors.T < 0,
            np.random.default_rng(rng).random((_N_STARTS, len(a))) < 0.5,
        ]
    )
    signs, sets, lower = np.repeat([1, -1], len(starts))[:, None], np.vstack([starts, starts]), 0.0
    for _ in range(100):
        sums = sets @ a
        if (found := _best_columns(sums)) <= lower * (1 + 1e-6):
            break
        lower, sets = found, signs * sums > 0
    # A set is (1 + x) / 2 for a vector x of signs, which splits a cut into four terms.
    split = (abs(a.sum()) + 2 * abs(a.sum(0)).sum() + abs(values[0])) / 4
    return _bounds(lower, min(abs(values[0]), split, (abs(a).sum() + abs(a.sum())) / 2))


def _overlay(n: int, m: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells of n and of m equal parts laid over each other, and their lengths."""
    cuts = np.union1d(np.arange(n + 1) * m, np.arange(m + 1) * n)
    return cuts[:-1] // m, cuts[:-1] // n, np.diff(cuts) / (n * m)


def _aligned_difference(a: np.ndarray, b: np.ndarray, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """The difference of least L² norm that is found, on the overlay, and its cells' lengths."""
    a, b = sorted((a, b), key=len, reverse=True)
    i, j, mass = _overlay(len(a), len(b))
    pairs = [
        (np.arange(len(a)), np.arange(len(b))),
        *zip(vertex_orders(a), vertex_orders(b), strict=False),
    ]

    def difference(pair: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return a[np.ix_(pair[0][i], pair[0][i])] - b[np.ix_(pair[1][j], pair[1][j])]

    def cost(pair: tuple[np.ndarray, np.ndarray]) -> float:
        return mass @ difference(pair) ** 2 @ mass

    pairs += [(first[::-1], second) for first, second in pairs[1:]]
    first, second = min(pairs, key=cost)
    stretched = second[((np.arange(len(a)) + 0.5) * len(b) / len(a)).astype(int)]
    target, generator = b[np.ix_(stretched, stretched)], np.random.default_rng(rng)
    for guess in (
        [np.eye(len(a))[first], "barycenter", *["randomized"] * (200 // len(a))]
        if 1 < len(a) <= _MATCHED_UP_TO
        else ()
    ):
        match = optimize.quadratic_assignment(
            target, a, options={"maximize": True, "P0": guess, "rng": generator}
        )
        pairs.append((match.col_ind, second))
    return difference(min(pairs, key=cost)), mass


def _spectral_gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Differences of the ordered spectra. No alignment makes a Schatten norm smaller than theirs."""
    spectra = [
        np.sort(np.append(np.linalg.eigvalsh(x) / len(x), np.zeros(len(y))))
        for x, y in ((a, b), (b, a))
    ]
    return spectra[0] - spectra[1]


def cut_distance(first: Any, second: Any, *, rng: Rng = 0) -> Bounds:
    """Bounds on the cut distance, the least cut norm of the difference over all alignments.

    The sizes may differ. The upper bound is that of the best alignment found. The lower bound comes
    from the degrees and the spectra, which no alignment changes.
    """
    a, b = _matrix(first), _matrix(second)
    i, j, mass = _overlay(len(a), len(b))
    degrees = _best_columns((np.sort(a.mean(1))[i] - np.sort(b.mean(1))[j]) * mass)
    span = max(a.max() - b.min(), b.max() - a.min()) or 1
    # The density of four-cycles in a kernel of at most 1 is at most 4 times its cut norm.
    lower = max(degrees, np.sum(_spectral_gaps(a, b) ** 4) / (4 * span**3))
    as_given = a[np.ix_(i, i)] - b[np.ix_(j, j)], mass
    return _bounds(
        lower,
        min(
            _weighted_cut_norm(pair[0], pair[1], rng).upper
            for pair in (as_given, _aligned_difference(a, b, rng))
        ),
    )


def l2_distance(first: Any, second: Any, *, rng: Rng = 0) -> Bounds:
    """Bounds on δ₂, the least L² distance over all alignments. See :func:`cut_distance`."""
    a, b = _matrix(first), _matrix(second)
    difference, mass = _aligned_difference(a, b, rng)
    return _bounds(
        float(np.linalg.norm(_spectral_gaps(a, b))), np.sqrt(mass @ difference**2 @ mass)
    )
