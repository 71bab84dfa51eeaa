"""NumPy arrays that are a log, with a column of steps, and not a sample or noise vectors."""

import numpy as np

from sgnstats.store.logs import names
from sgnstats.store.logs.batches import Table, from_columns
from sgnstats.store.logs.choice import is_whole, moves_one_way

_MOST_COLUMNS = 16  # an array with more holds vectors


def table_of_arrays(arrays: dict[str, np.ndarray]) -> Table | None:
    """The arrays as columns, if one of them is named as a step or a run."""
    roles = map(names.role, arrays)
    has_steps = any(names.STEP.fullmatch(role) or names.RUN.fullmatch(role) for role in roles)
    are_columns = len(arrays) > 1 and all(array.ndim == 1 for array in arrays.values())
    return from_columns(arrays) if has_steps and are_columns else None


def table_of_array(array: np.ndarray) -> Table | None:
    """The array's fields or, if one of them counts, its columns."""
    if array.dtype.names:
        return from_columns({name: array[name].ravel() for name in array.dtype.names})
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        return None
    columns = array.T if len(array) > array.shape[1] else array
    if not 1 < len(columns) <= _MOST_COLUMNS:
        return None
    counters = [j for j, column in enumerate(columns) if _counts(column.astype(float))]
    if not counters:
        return None
    whole = [j for j in counters if is_whole(columns[j])]
    step = min(whole, key=lambda j: columns[j].max(), default=None)  # a clock's numbers are larger
    return from_columns({"step" if j == step else str(j + 1): c for j, c in enumerate(columns)})


def _counts(column: np.ndarray) -> bool:
    """Whether it moves one way through more values than noise would by chance."""
    return moves_one_way(column) and len(np.unique(column)) >= (5 if is_whole(column) else 50)
