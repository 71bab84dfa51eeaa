"""The layout of delimited text, as trackers, spreadsheets and people save it."""

import re
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from sgnstats.store.logs import text
from sgnstats.store.logs.batches import Table
from sgnstats.store.logs.cells import ASK_FOR_MARK, is_absent, is_number, unwrap
from sgnstats.store.logs.delimited import Layout, Row, read_rows, split_line

_MLFLOW_METRIC = re.compile(r"\d{13} \S+ -?\d+")
_SPACED_NAME = re.compile(
    r"(?:(?:global|train|val|wall|learning|grad|gradient) )*\S+(?: \(\S+\))?", re.IGNORECASE
)
_NUMBERED = "The first line is taken for the header that pandas gives to unnamed columns."
_PERHAPS_NUMBERED = "The first line, 0, is taken for a value. If pandas wrote it, delete it."


def read_table(path: Path, head: list[str], tail: list[str], decimal: str | None) -> Table:
    """``tail`` holds the last lines, which show the layout because they are not a title."""
    separator = _separator(head, tail, decimal)
    last_rows = [split_line(line, separator) for line in tail]
    width = int(median(map(len, last_rows)))
    header_line, header = _find_header(path, separator, last_rows, width)
    names = _names(header, width, separator)
    notes: tuple[str, ...] = ()
    if all(map(_MLFLOW_METRIC.fullmatch, head)):
        names = ["timestamp", "value", "step"]
    elif not header and split_line(head[0], separator) == [str(j) for j in range(width)]:
        if _has_fractional_column(last_rows[1:]):
            header_line, _ = next(text.lines(path))
            notes = (_NUMBERED,)
        elif width == 1:
            notes = (_PERHAPS_NUMBERED,)
    read = partial(read_rows, path, Layout(separator, width, header, header_line))
    return Table(names, read, "line", notes, has_semicolons=separator == ";")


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
        row = split_line(line, separator)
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


def _names(header: Row, width: int, separator: str | None) -> list[str]:
    names = [cell.lstrip("# ") for cell in header]
    if names[:1] == [""] and len(names) == width + 1:  # "# step value"
        return names[1:]
    if separator == " " and len(names) > width:
        joined = _SPACED_NAME.findall(" ".join(names))
        if len(joined) == width:
            return joined
        if width > 2:
            names = []  # nothing shows which word is above which column
    return names[:width] if len(names) >= width else [str(j + 1) for j in range(width)]


def _has_fractional_column(rows: list[Row]) -> bool:
    """Whether some column has no cell that is written as a whole number."""
    columns = zip(*rows, strict=False)
    return any(not any(cell.lstrip("-+").isdigit() for cell in column) for column in columns)
