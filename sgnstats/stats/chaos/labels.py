"""Labels of rows and columns. Entries with the same pair of classes make a cell."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from sgnstats.stats.samples import as_array

_MIN_CELL = 5  # entries
_TREND_DEGREE = 2
_MIN_CLASS = 2 * (_TREND_DEGREE + 1)  # rows that share a real label's class, and so its trend


@dataclass(frozen=True)
class Side:
    """The rows' or the columns' labels."""

    values: np.ndarray
    classes: np.ndarray  # from 0

    @property
    def n_classes(self) -> int:
        return int(self.classes.max()) + 1

    @property
    def typical_size(self) -> float:
        return float(np.median(np.bincount(self.classes)[self.classes]))

    @property
    def is_real(self) -> bool:
        return self.values.dtype.kind == "f"

    def grouped(self, fineness: int) -> "Side":
        """Real labels in ``fineness`` × √n classes of equal size. Equal labels stay together."""
        if not self.is_real:
            return self
        n = len(self.values)
        n_classes = max(min(fineness * round(n**0.5), n // _MIN_CLASS), 1)
        n_below = np.searchsorted(np.sort(self.values), self.values)
        return Side(self.values, np.unique(n_below * n_classes // n, return_inverse=True)[1])

    def trend_basis(self) -> np.ndarray:
        """Orthonormal columns that span the quadratics in the label within each class."""
        columns = []
        for number in range(self.n_classes):
            members = self.classes == number
            label = self.values[members].astype(float) if self.is_real else np.zeros(members.sum())
            label = (label - label.mean()) / (np.ptp(label) or 1)
            within = linalg.orth(np.vander(label, _TREND_DEGREE + 1), rcond=1e-8)
            block = np.zeros((len(members), within.shape[1]), np.float32)
            block[members] = within
            columns.append(block)
        return np.hstack(columns)


@dataclass(frozen=True)
class Labels:
    rows: Side
    columns: Side
    is_grouped: bool = False  # a class then holds nearby labels, not equal ones

    def cells(self, symmetric: bool) -> np.ndarray:
        """The number of each entry's cell, as (row, column)."""
        first = self.rows.classes[:, None]
        second = self.columns.classes
        if symmetric:
            first, second = np.minimum(first, second), np.maximum(first, second)
        cells = first * self.columns.n_classes + second
        return cells.astype(np.min_scalar_type(cells.max()))  # short integers sort faster

    def grouped(self, fineness: int) -> "Labels":
        return Labels(self.rows.grouped(fineness), self.columns.grouped(fineness), is_grouped=True)


def as_labels(labels: Any, shape: tuple[int, ...], symmetric: bool) -> Labels:
    """``labels`` has one for each vertex, or is a pair: those of the rows and of the columns."""
    n_replicas, height, width = shape
    is_pair = isinstance(labels, list | tuple) and len(labels) == 2 and np.ndim(labels[0]) == 1
    rows, columns = (_side(values) for values in (labels if is_pair else (labels, labels)))
    if (len(rows.values), len(columns.values)) != (height, width):
        raise ValueError(
            f"labels needs one label per vertex of a square matrix, or a pair (rows' labels, "
            f"columns' labels); got {len(rows.values)} and {len(columns.values)} for a "
            f"{height} × {width} matrix."
        )
    if symmetric and not np.array_equal(rows.values, columns.values):
        raise ValueError("The rows and the columns of a symmetric matrix have the same labels.")
    exact = Labels(rows, columns)
    if n_replicas * rows.typical_size * columns.typical_size >= _MIN_CELL:
        return exact
    if not (rows.is_real or columns.is_real):
        raise ValueError(
            f"Most pairs of labels have under {_MIN_CELL} entries. Use fewer labels or more replicas."
        )
    return exact.grouped(1)


def _side(labels: Any) -> Side:
    if hasattr(labels, "detach"):
        labels = as_array(labels, "labels") if labels.is_floating_point() else labels.cpu()
    values = np.asarray(labels)
    if values.ndim != 1:
        raise ValueError(f"labels needs one label per vertex, got shape {values.shape}.")
    classes, _ = pd.factorize(values)
    if (classes < 0).any() or (values.dtype.kind == "f" and np.isinf(values).any()):
        raise ValueError("labels has missing or infinite values.")
    return Side(values, classes)
