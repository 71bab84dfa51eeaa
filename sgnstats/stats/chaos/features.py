"""The features ψ of the entries: orthonormal polynomials of their ranks.

Without ties these are the first three Legendre polynomials, which respond to an entry's level, its
size and its skew. Tied entries share their mean rank, and the polynomials are orthonormal under the
entries' own law, so a 0/1 matrix has one feature. Given labels, all this is done within each cell.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from sgnstats.stats.chaos.labels import Labels
from sgnstats.stats.samples import UnusableSample

N_FEATURES = 3
_LINKED = 4.0  # standard errors by which the replicas' correlation passes 0
# Shares of the first feature's variance that may be trend, within the cells of real labels.
_SMALL_TREND = 0.05
_MOST_TREND = 0.15  # past this, false rejections pass 7%


@dataclass(frozen=True)
class Features:
    values: np.ndarray  # (feature, entry) in the order of cell and rank, and then a column of zeros
    slots: np.ndarray  # (replica, row, column): which entry lies there
    cell_sizes: np.ndarray
    symmetric: bool  # the diagonal then holds the zeros
    trend_bases: tuple[np.ndarray, np.ndarray] | None  # of the rows and of the columns
    # Of correlated replicas: the entry at each (replica, position), the positions in cell order.
    linked: np.ndarray | None = None

    @property
    def n_entries(self) -> int:
        return self.values.shape[1] - 1

    def observed(self) -> np.ndarray:
        """Ψ as (feature, replica, row, column)."""
        return self._detrended(self.values.take(self.slots, axis=1))

    def shuffled(self, n_shuffles: int, rng: np.random.Generator) -> np.ndarray:
        """Ψ as (feature, shuffle, replica, row, column), with each cell's entries in random order.

        Correlated replicas all get the same order, which keeps their correlation.
        """
        orders = np.tile(np.arange(self.n_entries + 1), (n_shuffles, 1))
        if self.linked is None:
            _shuffle_cells(orders[:, :-1], self.cell_sizes, rng)
        else:
            positions = orders[:, : self.linked.shape[1]].copy()
            _shuffle_cells(positions, self.cell_sizes // len(self.linked), rng)
            orders[:, self.linked] = self.linked[:, positions].swapaxes(0, 1)
        return self._detrended(self.values.take(orders.take(self.slots, axis=1), axis=1))

    def _detrended(self, psi: np.ndarray) -> np.ndarray:
        """Without each cell's smooth trend in real labels, and again of unit variance."""
        if self.trend_bases is None:
            return psi
        left, right = self.trend_bases
        psi -= left @ (left.T @ psi.mean(-3, keepdims=True) @ right) @ right.T
        if self.symmetric:
            np.einsum("...ii->...i", psi)[...] = 0
        squares = np.square(psi).sum((-3, -2, -1), keepdims=True, dtype=np.float64)
        n_filled = self.n_entries * (2 if self.symmetric else 1)
        psi *= np.sqrt(n_filled / squares.clip(1e-12)).astype(psi.dtype)
        return psi

    def trend_share(self) -> float:
        """The share of the first feature's variance that the trends take, beyond chance."""
        if self.trend_bases is None:
            return 0.0
        left, right = self.trend_bases
        psi = self.values[0].take(self.slots)
        trend = left.T @ psi.mean(0) @ right
        share = np.square(trend).sum() / np.square(psi).sum() * len(psi)
        n_free = max(trend.size - len(self.cell_sizes), 0)
        chance = n_free / psi.size
        margin = 3 * np.sqrt(2 * n_free) / psi.size
        return float((share - chance - margin) / max(1 - chance, 1e-6))


def _shuffle_cells(orders: np.ndarray, cell_sizes: np.ndarray, rng: np.random.Generator) -> None:
    """Shuffle each row in place, within consecutive stretches of these sizes."""
    if len(cell_sizes) == 1:
        rng.permuted(orders, axis=1, out=orders)
        return
    starts = cell_sizes.cumsum() - cell_sizes
    for size in np.unique(cell_sizes):
        members = starts[cell_sizes == size, None] + np.arange(size)
        orders[:, members] = rng.permuted(orders[:, members], axis=2)


def rank_features(stack: np.ndarray, symmetric: bool, labels: Labels | None) -> Features:
    """Real labels are grouped more finely until the entries change little within a cell."""
    features = _features(stack, symmetric, labels)
    fineness = 1
    while labels is not None and features.trend_share() > _SMALL_TREND:
        fineness *= 2
        finer = labels.grouped(fineness)
        if finer.cells(False).max() == labels.cells(False).max():
            break
        labels = finer
        features = _features(stack, symmetric, labels)
    if features.trend_share() > _MOST_TREND:
        raise UnusableSample(
            "The entries follow the real labels so closely that neighbouring labels cannot stand "
            "in for each other. Subtract the kernel, or add replicas with the same labels."
        )
    return features


def _features(stack: np.ndarray, symmetric: bool, labels: Labels | None) -> Features:
    n_replicas, height, _ = stack.shape
    upper = ~np.tri(height, dtype=bool) if symmetric else None

    def flat(matrices: np.ndarray) -> np.ndarray:
        return (matrices if upper is None else matrices[:, upper]).ravel()

    entries = flat(stack)
    order = np.argsort(entries)
    cell_sizes = np.array([len(entries)])
    if labels is not None:
        cells = flat(np.broadcast_to(labels.cells(symmetric), stack.shape))
        order = order[np.argsort(cells[order], kind="stable")]
        cell_sizes = np.bincount(cells)
        cell_sizes = cell_sizes[cell_sizes > 0]
    places = np.empty(len(entries), np.int32)
    places[order] = np.arange(len(entries), dtype=np.int32)
    entries = entries[order]
    del order
    ranks, n_distinct = _mean_ranks(entries, cell_sizes)
    del entries
    if n_distinct.max() < 2:
        where = " off the diagonal" * symmetric + " given the labels" * (labels is not None)
        raise UnusableSample(f"The entries are constant{where}.")
    values = _orthonormal_polynomials(ranks, cell_sizes, n_distinct)
    if upper is None:
        slots = places.reshape(stack.shape)
    else:
        slots = np.full(stack.shape, len(places), np.int32)
        slots[:, upper] = places.reshape(n_replicas, -1)
        slots = np.minimum(slots, slots.mT)
    bases = None
    if labels is not None and labels.is_grouped:
        bases = labels.rows.trend_basis(), labels.columns.trend_basis()
    features = Features(values, slots, cell_sizes, symmetric, bases)
    if n_replicas == 1 or not _are_correlated(features):
        return features
    linked = places.reshape(n_replicas, -1)
    return replace(features, linked=linked[:, np.argsort(linked[0])])


def _are_correlated(features: Features) -> bool:
    """Whether replicas agree entry by entry, as the steps of one run or runs from one start do.

    Otherwise R times the variance of their mean is χ²(P) / P, for R replicas of P positions.
    """
    psi = features.observed()[0]
    n_positions = features.n_entries / len(psi)
    ratio = len(psi) * np.square(psi.mean(0)).mean() / max(np.square(psi).mean(), 1e-12)
    return bool(special.chdtrc(n_positions, n_positions * ratio) < special.ndtr(-_LINKED))


def _mean_ranks(ordered: np.ndarray, cell_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's position, averaged over its ties; and the distinct values in each cell."""
    cell_starts = cell_sizes.cumsum() - cell_sizes
    is_new = np.append(True, ordered[1:] != ordered[:-1])
    is_new[cell_starts] = True
    starts = np.flatnonzero(is_new)
    n_distinct = np.diff(np.searchsorted(starts, cell_starts), append=len(starts))
    n_tied = np.diff(starts, append=len(ordered))
    return (starts + n_tied / 2).repeat(n_tied), n_distinct


def _orthonormal_polynomials(
    ranks: np.ndarray, cell_sizes: np.ndarray, n_distinct: np.ndarray
) -> np.ndarray:
    """Gram-Schmidt on the powers of the ranks in each cell. With d distinct values, d - 1 exist."""
    cell_starts = cell_sizes.cumsum() - cell_sizes

    def cell_means(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, cell_starts) / cell_sizes

    def by_entry(values: np.ndarray) -> np.ndarray:
        return values if len(cell_sizes) == 1 else values.repeat(cell_sizes)

    ranks -= by_entry(cell_means(ranks))
    polynomials: list[np.ndarray] = []
    for degree in range(1, min(N_FEATURES + 1, n_distinct.max())):
        new = ranks * (polynomials[-1] if polynomials else 1)
        for lower in reversed(polynomials):
            new -= by_entry(cell_means(new * lower)) * lower
        new -= by_entry(cell_means(new))
        squares = np.where(n_distinct > degree, cell_means(new * new), np.inf)
        new /= by_entry(np.sqrt(squares))
        polynomials.append(new)
    values = np.zeros((len(polynomials), len(ranks) + 1), np.float32)
    for row, polynomial in zip(values, polynomials, strict=True):
        row[:-1] = polynomial
    return values
