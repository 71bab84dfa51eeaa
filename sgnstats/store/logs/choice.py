"""Which column of a table holds the sample. Where nothing says so, the user is asked."""

import re
from typing import NamedTuple

import numpy as np

from sgnstats.store.logs import names
from sgnstats.store.logs.batches import Table, as_text
from sgnstats.store.logs.cells import bare, is_number, to_numbers

_LOOKED_AT = 500  # filled cells of a column, from which its kind is taken
_LISTED = 40
# A number in brackets, in a call or before a unit. A date is none.
_HOLDS_A_NUMBER = re.compile(r"[\w.]*[(\[]+\s*-?\d|[^\w\s]?\s*-?\d+\.\d+(?![\d.:/-])")
_ASSIGNS_A_NUMBER = re.compile(r"[^\d\s] ?[=:] ?-?\d+\.\d")


class Source(NamedTuple):
    """Where values lie: in a column, and in a long table only in the rows of one metric."""

    position: int
    metric_position: int | None = None
    metric: str = ""
    run: str = ""  # where each run has a column of its own
    is_only_measurement: bool = False  # and chosen for that, not for its name


def choose(table: Table, column: str | None) -> list[Source]:
    """One source, or one for each run of a W&B chart."""
    if not table.names:
        raise ValueError("it has no column of numbers")
    norms = names.gradient_norms(table.names)
    if not norms and (long := _in_long_table(table, column)):
        return [long]
    found = norms if column is None else _matches(table.names, column)
    numbers = [str(position + 1) for position in range(len(table.names))]
    if not found and column in numbers:
        return [Source(numbers.index(column))]
    runs, metrics = zip(*map(names.split_run, table.names), strict=True)
    is_one_metric = len({metrics[j] for j in found}) == 1
    if is_one_metric and len({runs[j] for j in found} - {""}) == len(found):
        return [Source(j, run=runs[j]) for j in found]
    if column is not None or found:
        return [Source(by_name(table.names, column, "column"))]
    return [_only_measurement(table)]


def by_name(choices: list[str], wanted: str | None, what: str) -> int:
    """The position of the wanted name or, if none is wanted, of the gradient norm."""
    if wanted is not None:
        found = _matches(choices, wanted)
        if len(found) != 1:
            raise ValueError(f"it has no single {what} {wanted!r}. It has: {listed(choices)}")
        return found[0]
    found = names.gradient_norms(choices) if len(choices) > 1 else [0]
    if len(found) != 1:
        likeliest_first = [choices[j] for j in found] + choices
        raise ValueError(f"choose one {what} with --column: {listed(likeliest_first)}")
    return found[0]


def listed(choices: list[str]) -> str:
    distinct = list(dict.fromkeys(choices))
    more = f" and {len(distinct) - _LISTED} more" if len(distinct) > _LISTED else ""
    return ", ".join(map(repr, distinct[:_LISTED])) + more


def moves_one_way(values: np.ndarray) -> bool:
    """Whether nearly all changes have one sign, as those of a counter do that may start again."""
    moves = np.diff(values[np.isfinite(values)])
    return max(np.sum(moves > 0), np.sum(moves < 0)) >= 0.8 * np.count_nonzero(moves)


def is_whole(values: np.ndarray) -> bool:
    return bool(np.all(values == np.round(values)))


def _matches(choices: list[str], wanted: str) -> list[int]:
    loose = wanted.strip().lower()
    return (
        [j for j, name in enumerate(choices) if name == wanted]
        or [j for j, name in enumerate(choices) if name.lower() == loose]
        or [j for j, name in enumerate(choices) if names.split_run(name)[1].lower() == loose]
    )


def _in_long_table(table: Table, column: str | None) -> Source | None:
    """The rows of one metric, if the table has a row for each metric and step."""
    named = [j for j, name in enumerate(table.names) if names.VALUE.fullmatch(names.role(name))]
    values = named[:1] or _measurements(table)
    if len(values) != 1:
        return None
    (value,) = values
    key = _metric_column(table, value)
    if key is None:
        return None
    metrics = _labels(table, key)
    if column is None and len(metrics) == 1:
        _refuse_other_quantity(metrics[0])
    if column is not None and not _matches(metrics, column):
        wanted = _matches(table.names, column)
        if wanted and wanted != [value]:
            return None
        column = None if wanted else column
    return Source(value, key, metrics[by_name(metrics, column, "metric")])


def _metric_column(table: Table, value: int) -> int | None:
    """The column that says what each row of the column of values holds."""
    roles = [names.role(name) for name in table.names]
    others = [j for j in range(len(roles)) if j != value]
    others.sort(key=lambda j: roles[j] == "name")  # beside a metric, that is the run's name
    for key, cells in _previews(table, others).items():
        if not cells or any(map(is_number, cells)):
            continue
        if 1 < len(cells) == len(set(cells)) and roles[key] not in ("metric", "tag"):
            continue  # each row has a name of its own
        if names.VALUE.fullmatch(roles[value]):
            if names.METRIC.fullmatch(roles[key]) or names.gradient_norms(_labels(table, key)):
                return key
        elif not names.RUN.fullmatch(roles[key]) and any(map(names.is_metric, set(cells))):
            return key
    return None


def _labels(table: Table, position: int) -> list[str]:
    """The distinct filled cells of a column."""
    distinct = (batch.columns[0].unique().to_pylist() for batch in table.read([position]))
    return list(dict.fromkeys(cell.strip() for cells in distinct for cell in cells if cell.strip()))


def _measurements(table: Table) -> list[int]:
    """The columns that are not shown to hold labels, counters or clocks."""
    bands = ("__min", "__max")  # which W&B writes beside each line of a chart
    found = [j for j, name in enumerate(table.names) if not name.lower().endswith(bands)]
    previews = _previews(table, found)
    return [j for j in found if _may_be_measured(table.names[j], previews[j])]


def _only_measurement(table: Table) -> Source:
    if len(table.names) == 1:
        return Source(0)
    found = _measurements(table)
    if not found:
        raise ValueError(
            "its only numbers are steps, times or indices. To use one, give --column: "
            + listed(table.names)
        )
    if len(found) > 1:
        choices = listed([table.names[j] for j in found])
        raise ValueError(f"no gradient norm is found. Choose a column with --column: {choices}")
    _refuse_other_quantity(table.names[found[0]])
    return Source(found[0], is_only_measurement=True)


def _refuse_other_quantity(name: str) -> None:
    if names.is_other_quantity(name):
        raise ValueError(
            f"no gradient norm is found, only {name!r}. To analyse that, give --column {name!r}"
        )


def _previews(table: Table, positions: list[int]) -> dict[int, list[str]]:
    """The first filled cells of each column."""
    previews: dict[int, list[str]] = {position: [] for position in positions}
    # Columns of unequal lengths cannot be read together.
    groups = [positions] if table.is_aligned else [[position] for position in positions]
    for group in filter(None, groups):
        for batch in table.read(group):
            for position, cells in zip(group, batch.columns, strict=True):
                if room := _LOOKED_AT - len(previews[position]):
                    previews[position] += bare(cells).drop_null()[:room].to_pylist()
            if all(len(previews[position]) == _LOOKED_AT for position in group):
                break
    return previews


def _may_be_measured(name: str, cells: list[str]) -> bool:
    """False if the column is text or, by name and content, a counter, a clock or a run's label."""
    said = names.role(name)
    if not any(map(is_number, cells)):
        is_label = names.RUN.fullmatch(said) or names.CLOCK.fullmatch(said)
        assigns_values = len(set(filter(_ASSIGNS_A_NUMBER.search, cells))) > len(cells) / 2 > 1
        return not is_label and (assigns_values or any(map(_HOLDS_A_NUMBER.match, cells)))
    readings = [to_numbers(as_text(cells), mark).values for mark in ".,"]
    values = max((reading[np.isfinite(reading)] for reading in readings), key=len)
    if names.CLOCK.fullmatch(said):
        return bool(np.any(values < 0))
    if names.STEP.fullmatch(said) or names.EPOCH.fullmatch(said) or names.INDEX.fullmatch(said):
        return not (is_whole(values) or moves_one_way(values))
    if names.RUN.fullmatch(said):
        return not is_whole(values) and len(values) == len(cells)
    if names.COUNT_OF_STEPS.fullmatch(said):
        return not (is_whole(values) and moves_one_way(values))
    return True
