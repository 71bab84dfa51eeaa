"""Parquet files, of which only the columns in use are read."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sgnstats.store.logs.batches import BATCH_ROWS, Batch, Table, as_text


def read_parquet(path: Path) -> Table:
    with path.open("rb") as file:
        names = pq.read_schema(file).names

    def read(positions: list[int]) -> Iterator[Batch]:
        wanted = [names[position] for position in positions]
        first = 1
        with path.open("rb") as file:
            for batch in pq.ParquetFile(file).iter_batches(BATCH_ROWS, columns=wanted):
                columns = [_text(batch[name]) for name in wanted]
                yield Batch(np.arange(first, first + len(batch)), columns)
                first += len(batch)

    # pandas stores an index without a name under this one.
    return Table(["index" if name == "__index_level_0__" else name for name in names], read)


def _text(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())  # whose text gives the same number back
    elif not pa.types.is_integer(column.type):
        return as_text(column.to_pylist())
    return column.cast(pa.string()).fill_null("")
