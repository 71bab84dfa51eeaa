"""What every reader of logs gives: named columns of text, which are read in batches on demand."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

BATCH_ROWS = 20_000
Records = tuple[Sequence[int], list[dict[str, Any]]]  # the place of each record, and the records


class Batch(NamedTuple):
    places: np.ndarray  # of each row, for error messages
    columns: list[pa.Array]  # of strings, without nulls

    def where(self, kept: np.ndarray) -> "Batch":
        return Batch(self.places[kept], [column.filter(kept) for column in self.columns])


@dataclass(frozen=True)
class Table:
    names: list[str]
    read: Callable[[list[int]], Iterator[Batch]]  # the columns at these positions
    place: str = "row"  # what a batch's places count
    notes: tuple[str, ...] = ()
    is_aligned: bool = True  # all columns have the same length
    has_semicolons: bool = False  # as in countries where a point groups thousands
    is_printed: bool = False  # a program's output, in which not every line is a step


def as_text(cells: Iterable[Any]) -> pa.Array:
    """Python's text for a float gives the same float back."""
    return pa.array(["" if cell is None else str(cell) for cell in cells], pa.string())


def from_columns(columns: Mapping[str, Any]) -> Table:
    """Lists or arrays. Those of another length than the first one read are taken as blank."""
    lists = list(columns.values())

    def read(positions: list[int]) -> Iterator[Batch]:
        length = len(lists[positions[0]])
        for start in range(0, length, BATCH_ROWS):
            places = np.arange(start, min(start + BATCH_ROWS, length)) + 1
            batch = Batch(places, [])
            for position in positions:
                cells = lists[position][start : start + BATCH_ROWS]
                if isinstance(cells, np.ndarray):
                    cells = cells.tolist()
                is_aligned = len(lists[position]) == length
                batch.columns.append(as_text(cells if is_aligned else [None] * len(places)))
            yield batch

    return Table(list(columns), read, is_aligned=len(set(map(len, lists))) == 1)


def from_records(batches: Callable[[], Iterable[Records]], place: str) -> Table:
    """Records, each with keys of its own. ``batches`` starts a new pass over them."""
    keys: dict[str, Any] = {}
    for _, records in batches():
        for record in records:
            keys.update(record)
    names = list(keys)

    def read(positions: list[int]) -> Iterator[Batch]:
        for places, records in batches():
            columns = [as_text([record.get(names[j]) for record in records]) for j in positions]
            yield Batch(np.asarray(places), columns)

    return Table(names, read, place)
