"""What every reader of logs gives: named columns of text, which are read in batches on demand."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

BATCH_ROWS = 5000


class Batch(NamedTuple):
    places: Sequence[int]  # of each row, for error messages
    columns: list[list[str]]


@dataclass(frozen=True)
class Table:
    names: list[str]
    read: Callable[[list[int]], Iterator[Batch]]  # the columns at these positions
    place: str = "row"  # what a batch's places count
    notes: tuple[str, ...] = ()
    is_aligned: bool = True  # all columns have the same length
    has_semicolons: bool = False  # as in countries where a point groups thousands
    is_printed: bool = False  # a program's output, in which not every line is a step


def as_text(cells: Iterable[Any]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in cells]


def from_columns(columns: Mapping[str, Any]) -> Table:
    """Lists or arrays. Those of another length than the first one read are taken as blank."""
    lists = list(columns.values())

    def read(positions: list[int]) -> Iterator[Batch]:
        length = len(lists[positions[0]])
        for start in range(0, length, BATCH_ROWS):
            places = range(start + 1, min(start + BATCH_ROWS, length) + 1)
            batch = Batch(places, [])
            for position in positions:
                cells = lists[position][start : start + BATCH_ROWS]
                if isinstance(cells, np.ndarray):
                    cells = cells.tolist()
                is_aligned = len(lists[position]) == length
                batch.columns.append(as_text(cells) if is_aligned else [""] * len(places))
            yield batch

    return Table(list(columns), read, is_aligned=len(set(map(len, lists))) == 1)


def from_records(
    records: Callable[[], Iterator[tuple[int, dict[str, Any]]]], place: str = "row"
) -> Table:
    """Numbered records, each with keys of its own. ``records`` starts a new pass over them."""
    names = list({name: None for _, record in records() for name in record})

    def read(positions: list[int]) -> Iterator[Batch]:
        wanted = [names[position] for position in positions]
        rows = ((number, *map(record.get, wanted)) for number, record in records())
        while batch := list(islice(rows, BATCH_ROWS)):
            places, *columns = zip(*batch, strict=True)
            yield Batch(places, [as_text(column) for column in columns])

    return Table(names, read, place)
