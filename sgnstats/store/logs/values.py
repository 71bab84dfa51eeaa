"""From a table to its sample: the chosen column's values, run by run."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sgnstats.store.logs import names
from sgnstats.store.logs.batches import Batch, Table
from sgnstats.store.logs.cells import decimal_mark, to_numbers
from sgnstats.store.logs.choice import Source, by_name, choose, listed
from sgnstats.store.logs.progress import carried_down, find_progress, find_steps
from sgnstats.store.logs.runs import label_rows, order_runs

Runs = dict[str, np.ndarray]
NO_NAMED_RUN = "it holds one run, which has no name. Leave out --run"
_MOST_SUMMARIES = 10  # rows below a table


class _Rows(NamedTuple):
    """The rows that have a value. The other columns are by their position in the table."""

    values: np.ndarray
    counters: dict[int, np.ndarray]
    labels: list[tuple[np.ndarray, list[str]]]  # codes, and the text of each code
    n_absent: int


def read_log(
    table: Table, column: str | None, decimal: str | None, run: str | None
) -> tuple[np.ndarray | Runs, list[str]]:
    """The values, by run if there are several, and notes on how they were read."""
    sources = choose(table, column)
    used = listed([source.metric or table.names[source.position] for source in sources])
    what = "metric" if sources[0].metric else "column" if len(sources) == 1 else "columns"
    notes = [] if table.names == ["1"] else [f"The values are those of {what} {used}."]
    notes += table.notes
    if sources[0].is_only_measurement:
        notes.append("No column is named as a gradient norm. This is the file's only measurement.")
    if table.is_printed and column is None:
        others = [name for j, name in enumerate(table.names) if j != sources[0].position]
        if norms := [name for name in others if names.gradient_norms([name])]:
            notes.append(f"Norms printed under other names are left out: {listed(norms)}.")
    runs: Runs = {}
    for source in sources:
        found, found_notes = _read_runs(table, source, decimal)
        runs |= found
        notes += found_notes
    notes = list(dict.fromkeys(notes))
    if not runs:
        raise ValueError(f"there is no value in {what} {used}")
    if run is not None:
        if list(runs) == [""]:
            raise ValueError(NO_NAMED_RUN)
        name = list(runs)[by_name(list(runs), run, "run")]
        return runs[name], [*notes, f"Only run {name!r} is used."]
    if len(runs) == 1:
        return next(iter(runs.values())), notes
    notes.append(
        f"The file holds {len(runs)} runs, which are kept apart: {listed(list(runs))}. "
        "Pick one with --run."
    )
    return runs, notes


def _read_runs(table: Table, source: Source, decimal: str | None) -> tuple[Runs, list[str]]:
    rows = _read_rows(table, source, decimal)
    notes = []
    if rows.n_absent:
        skipped = "row has no value and is" if rows.n_absent == 1 else "rows have no value and are"
        where = f"Run {source.run!r}: " if source.run else ""
        notes.append(f"{where}{rows.n_absent} {skipped} skipped.")
    if not len(rows.values):
        return {}, notes
    counters = {names.role(table.names[j]): counter for j, counter in rows.counters.items()}
    groups = {"": slice(None)} if not rows.labels else label_rows(rows.labels, len(rows.values))
    runs: Runs = {}
    for name, selected in groups.items():
        values = rows.values[selected]
        own = {role: counter[selected] for role, counter in counters.items()}
        # Settings, warnings and summaries have no step. An overflow is kept even so.
        if (stray := _lacks_its_step(own, table.is_printed) & np.isfinite(values)).any():
            values = values[~stray]
            own = {role: counter[~stray] for role, counter in own.items()}
            notes.append(f"Lines that give a value without a step are skipped: {stray.sum()}.")
        found, found_notes = order_runs(source.run + name, values, find_progress(own))
        runs |= found
        notes += found_notes
    if any(map(_echoes, runs.values())):
        notes.append(
            "Many values equal the one before, as when several processes log the same step. "
            "All of them are kept."
        )
    return runs, notes


def _lacks_its_step(counters: dict[str, np.ndarray], is_printed: bool) -> np.ndarray | bool:
    """In a table, a blank step may stand for the one above, but for a few at the very bottom."""
    steps = find_steps(counters)
    if steps is None:
        return False
    is_blank = np.isnan(steps)
    from_first_blank = is_blank[np.argmax(is_blank) :]
    are_summaries = len(from_first_blank) <= _MOST_SUMMARIES and from_first_blank.all()
    return is_blank if is_printed or are_summaries else False


def _echoes(values: np.ndarray) -> bool:
    return bool(np.sum(values[1:] == values[:-1]) > max(10, len(values) / 3))


def _batches(table: Table, source: Source, others: list[int]) -> Iterator[Batch]:
    """The source's column and the others, in the source's rows."""
    if source.metric_position is None:
        yield from table.read([source.position, *others])
        return
    for places, columns in table.read([source.position, *others, source.metric_position]):
        metrics = pc.utf8_trim_whitespace(columns.pop())
        yield Batch(places, columns).where(np.asarray(pc.equal(metrics, source.metric)))


def _companions(table: Table, source: Source) -> tuple[list[int], list[int]]:
    """The positions of the columns that may put the rows in order, and of those that name runs."""
    roles = {
        position: names.role(name)
        for position, name in enumerate(table.names)
        if position not in (source.position, source.metric_position)
        and names.split_run(name)[0] in ("", source.run)
    }
    counters = [
        position
        for position, role in roles.items()
        if any(kind.fullmatch(role) for kind in (names.STEP, names.EPOCH, names.BATCH))
    ]
    clocks = [position for position, role in roles.items() if names.CLOCK.fullmatch(role)]
    labels = [position for position, role in roles.items() if names.RUN.fullmatch(role)]
    return counters or clocks[:1], labels


def _read_rows(table: Table, source: Source, decimal: str | None) -> _Rows:
    cells = (batch.columns[0] for batch in _batches(table, source, []))
    mark = decimal or decimal_mark(cells, table.has_semicolons)
    counters, labels = _companions(table, source)
    values = array("d")
    absent = array("b")
    counts = {position: array("d") for position in counters}
    codes = {position: array("i") for position in labels}
    texts: dict[int, dict[str, int]] = {position: {"": 0} for position in labels}
    for places, (column, *others) in _batches(table, source, counters + labels):
        numbers = to_numbers(column, mark)
        if numbers.unreadable.any():
            row = np.argmax(numbers.unreadable)
            cell = column[row].as_py().strip()[:40]
            raise ValueError(f"{table.place} {places[row]} holds {cell!r}, which is not a number")
        values.frombytes(numbers.values.tobytes())
        absent.frombytes(numbers.absent.tobytes())
        for position, other in zip(counters + labels, others, strict=True):
            if position in counts:
                counts[position].frombytes(_counts(other, mark).tobytes())
            else:
                codes[position].frombytes(_codes(other, texts[position]).tobytes())
    is_absent = np.frombuffer(absent, bool)
    filled = ~is_absent if is_absent.any() else slice(None)
    rows = _Rows(np.asarray(values)[filled], {}, [], int(is_absent.sum()))
    # An epoch or a run may be written once, above its rows.
    for position in counters:
        counter = np.asarray(counts[position])
        if names.EPOCH.fullmatch(names.role(table.names[position])):
            counter = carried_down(counter, np.isnan(counter))
        rows.counters[position] = counter[filled]
    for position in labels:
        label = np.asarray(codes[position])
        if not table.is_printed:  # where "Saving model 3" names no run
            label = carried_down(label, label == 0)
        rows.labels.append((label[filled], list(texts[position])))
    return rows


def _codes(labels: pa.Array, known: dict[str, int]) -> np.ndarray:
    """The code of each label. New labels are added to ``known``."""
    encoded = pc.utf8_trim_whitespace(labels).dictionary_encode()
    codes = [known.setdefault(label, len(known)) for label in encoded.dictionary.to_pylist()]
    return np.array(codes, np.intc)[np.asarray(encoded.indices)]


def _counts(cells: pa.Array, mark: str) -> np.ndarray:
    """Numbers, or ISO dates as numbers. Any other cell gives NaN."""
    numbers = to_numbers(cells, mark)
    if not len(cells) or not numbers.unreadable.all():
        return np.where(np.isinf(numbers.values), np.nan, numbers.values)
    dates = pd.to_datetime(cells.to_pylist(), format="ISO8601", errors="coerce", utc=True)
    return np.asarray((dates - pd.Timestamp(0, tz="UTC")).total_seconds())
