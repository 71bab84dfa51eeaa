"""Parquet files, of which only the columns in use are read."""

from collections.abc import Iterator
from pathlib import Path

from sgnstats.store.logs.batches import BATCH_ROWS, Batch, Table, as_text


def read_parquet(path: Path) -> Table:
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        names = pq.read_schema(file).names

    def read(positions: list[int]) -> Iterator[Batch]:
        wanted = [names[position] for position in positions]
        first = 1
        with path.open("rb") as file:
            for batch in pq.ParquetFile(file).iter_batches(BATCH_ROWS, columns=wanted):
                columns = [as_text(batch[name].to_pylist()) for name in wanted]
                yield Batch(range(first, first + len(batch)), columns)
                first += len(batch)

    # pandas stores an index without a name under this one.
    return Table(["index" if name == "__index_level_0__" else name for name in names], read)
