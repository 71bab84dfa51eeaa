"""Tables of delimited text, as trackers, spreadsheets and people save them."""

import csv
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median

from sgnstats.store.logs import text
from sgnstats.store.logs.batches import Batch, Table
from sgnstats.store.logs.cells import ASK_FOR_MARK, is_absent, is_number, unwrap

Row = list[str]
_SUMMARY = re.compile(r"\s*(grand )?(total|sum|mean|average)s?:?\s*", re.IGNORECASE)
_MLFLOW_METRIC = re.compile(r"\d{13} \S+ -?\d+")
_NUMBERED = "The first line is taken for the header that pandas gives to unnamed columns."
_PERHAPS_NUMBERED = "The first line, 0, is taken for a value. If pandas wrote it, delete it."


def read_table(path: Path, head: list[str], tail: list[str], decimal: str | None) -> Table:
    """``tail`` holds the last lines, which show the layout because they are not a title."""
    separator = _separator(head, tail, decimal)
    last_rows = [_cells(line, separator) for line in tail]
    width = int(median(map(len, last_rows)))
    header_line, header = _find_header(path, separator, last_rows, width)
    names = _names(header, width)
    notes: tuple[str, ...] = ()
    if all(map(_MLFLOW_METRIC.fullmatch, head)):
        names = ["timestamp", "value", "step"]
    elif not header and _cells(head[0], separator) == [str(j) for j in range(width)]:
        if _has_fractional_column(last_rows[1:]):
            header_line, _ = next(text.lines(path))
            notes = (_NUMBERED,)
        elif width == 1:
            notes = (_PERHAPS_NUMBERED,)

    def read(positions: list[int]) -> Iterator[Batch]:
        for first, chunk in text.chunks(path):
            lines = text.numbered_lines(first, unwrap(chunk))
            rows = _split([line for _, line in lines], separator)
            if len(rows) != len(lines):
                start = next(number for number, line in lines if line.count('"') % 2)
                raise ValueError(f"line {start} has a quote that is not closed on that line")
            kept = {
                number: row
                for (number, _), row in zip(lines, rows, strict=True)
                if number > header_line and row != header and _holds_data(number, row, width)
            }
            columns = [[row[j] if j < len(row) else "" for row in kept.values()] for j in positions]
            yield Batch(list(kept), columns)

    return Table(names, read, "line", notes, has_semicolons=separator == ";")


def _split(lines: list[str], separator: str | None) -> list[Row]:
    if separator is None:
        return [[line.strip().strip('"')] for line in lines]
    source = map(str.strip, lines) if separator == " " else lines
    return list(csv.reader(source, delimiter=separator, skipinitialspace=True))


def _cells(line: str, separator: str | None) -> Row:
    return [cell.strip() for cell in _split([unwrap(line)], separator)[0]]


def _separator(head: list[str], tail: list[str], decimal: str | None) -> str | None:
    """The mark that most lines hold outside quotes, or None for one value a line."""
    body = [re.sub(r'"[^"]*"', '""', unwrap(line)) for line in tail if re.search(r"\d", line)]
    body = [line.strip(" ") for line in body[len(body) // 2 :]]
    common = (mark for mark in "\t;|, " if 2 * sum(mark in line for line in body) > len(body))
    separator = next(common, None)
    if separator != "," or not all(is_number(line) and ", " not in line for line in body):
        return separator
    # "3,14" is two columns or one number. A header, or the other lines, may tell.
    titles = [line for line in head if not is_number(unwrap(line).strip())]
    if titles and "," in titles[-1]:
        return ","
    if decimal == "," or (titles and not any("." in line for line in body)):
        return None
    if decimal is None and all(re.fullmatch(r"[-+]?\d+(,\d+([eE][-+]?\d+)?)?", x) for x in body):
        raise ValueError(
            f"{body[-1]!r} may be two columns or a number with a decimal comma. {ASK_FOR_MARK}"
        )
    return ","


def _find_header(
    path: Path, separator: str | None, last_rows: list[Row], width: int
) -> tuple[int, Row]:
    """The number and the cells of the line above the data, or 0 and none."""
    body = last_rows[len(last_rows) // 2 :]
    numeric = {j for row in body for j, cell in enumerate(row[:width]) if is_number(cell)}
    if not numeric:
        raise ValueError("it has no column of numbers")
    above: list[tuple[int, Row]] = [(0, [])]
    for number, line in text.lines(path):
        row = _cells(line, separator)
        header = above[-1][1]
        if not header and width > 1 and row == ["", *map(str, range(width - 1))]:
            return number, row  # pandas' index beside unnamed columns
        cells = [cell for j, cell in enumerate(row) if j in numeric and not is_absent(cell)]
        if len(row) >= width and cells and all(map(is_number, cells)):
            break
        lacks_its_values = not cells and len(row) >= width and len(header) >= width
        if not lacks_its_values and not all(map(is_absent, row)):
            above.append((number, row))
    else:
        return above[0]
    # Numbers below a header are a row with a bad cell, which is to be reported.
    for (_, header), (_, row) in reversed(list(pairwise(above))):
        n_numbers = sum(is_number(cell) for j, cell in enumerate(row) if j in numeric)
        if len(header) < width or 2 * n_numbers < len(numeric):
            break
        above.pop()
    return above[-1]


def _names(header: Row, width: int) -> list[str]:
    names = [cell.lstrip("# ") for cell in header]
    if names[:1] == [""] and len(names) == width + 1:  # "# step value"
        return names[1:]
    return names[:width] if len(names) >= width else [str(j + 1) for j in range(width)]


def _has_fractional_column(rows: list[Row]) -> bool:
    """Whether some column has no cell that is written as a whole number."""
    columns = zip(*rows, strict=False)
    return any(not any(cell.lstrip("-+").isdigit() for cell in column) for column in columns)


def _holds_data(number: int, row: Row, width: int) -> bool:
    if row[0].startswith("#") and row[0][1:2] in ("", " "):
        return False
    if len(row) > width and "".join(row[width:]).strip():
        raise ValueError(f"line {number} has {len(row)} cells, but the table has {width} columns")
    if width > 1 and _SUMMARY.fullmatch(row[0]):
        raise ValueError(f"line {number} is a summary ({row[0]!r}), not a value. Delete it")
    return True
