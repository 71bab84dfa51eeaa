"""One column of numbers from a text file, as trackers, spreadsheets and people save it."""

import csv
import re
from pathlib import Path

import numpy as np

MAX_BYTES = 1e9
_LOOKED_AT = 200  # lines from which the layout is taken
_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none", "-", "undefined"})
# What trackers and pandas write beside the values. W&B adds __MIN and __MAX columns.
_BOOKKEEPING = re.compile(
    r"|unnamed: ?\d+|index|id|idx|draw|batch|row|date|datetime|run[ _]?id|.*__(min|max)"
    r"|(.*[ _/.-])?(step|epoch|iter|iteration|time|timestamp|runtime|walltime)s?( ?\(.*\))?"
)
_NUMBERLIKE = re.compile(
    r"[-+−]?(([\d.,'\s]*\d[\d.,]*)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE
)
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}'\s]\d{{3}})+(\{mark}\d*)?")
    for mark, other in (".,", ",.")
}


def _is_number(cell: str) -> bool:
    return _NUMBERLIKE.fullmatch(cell) is not None


def _split(lines: list[str], separator: str | None) -> list[list[str]]:
    if separator is None:
        return [[line.strip().strip('"')] for line in lines]
    source = (line.strip() for line in lines) if separator == " " else lines
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in reader]
    if len(rows) != len(lines):
        raise ValueError("a quoted cell spans several lines, or a quote is not closed")
    return rows


def _separator(lines: list[str], decimal: str | None) -> str | None:
    """The separator of the last lines, which are data and not a title."""
    body = [line for line in lines[-_LOOKED_AT:] if re.search(r"\d", line)]
    body = [re.sub(r'"[^"]*"', '""', line) for line in body[len(body) // 2 :]]
    for separator in "\t;|, ":
        if 2 * sum(
            separator in (line if separator != " " else line.strip()) for line in body
        ) > len(body):
            break
    else:
        return None
    if separator == "," and all(_is_number(line.strip()) and ", " not in line for line in body):
        # "3,14" is two columns or one number. A header, or the other lines, may tell.
        titles = [line for line in lines[:_LOOKED_AT] if not _is_number(line.strip())]
        if titles and "," in titles[-1]:
            return ","
        if decimal == "," or (titles and not any("." in line for line in body)):
            return None
        if decimal is None and all(
            re.fullmatch(r"[-+]?\d+(,\d+([eE][-+]?\d+)?)?", line.strip()) for line in body
        ):
            raise ValueError(
                f"{body[-1].strip()!r} may be two columns or a number with a decimal comma. Say "
                "which mark is the decimal one: --decimal ',' or --decimal '.'"
            )
    return separator


def _layout(rows: list[list[str]]) -> tuple[int, list[str]]:
    """Where the data starts, and the names of the columns."""
    last = rows[-_LOOKED_AT:]
    width = int(np.median([len(row) for row in last]))
    numeric = [
        j
        for j in range(width)
        if any(j < len(row) and _is_number(row[j]) for row in last[len(last) // 2 :])
    ]
    if not numeric:
        raise ValueError("it has no column of numbers")

    def is_data(row: list[str]) -> bool:
        cells = [row[j] for j in numeric if j < len(row) and row[j].lower() not in _MISSING]
        return len(row) >= width and bool(cells) and all(map(_is_number, cells))

    start = next((i for i, row in enumerate(rows) if is_data(row)), 0)
    while (
        start > 1
        and len(rows[start - 2]) >= width
        and 2 * sum(map(_is_number, rows[start - 1])) > width
    ):
        start -= 1  # mostly numbers, below a header: a row with a bad cell, which is reported
    if len(rows) > 1 and rows[0] == ["", *map(str, range(width - 1))] and width > 1:
        return 1, rows[0]  # pandas numbers unnamed columns
    above = [i for i in range(start) if any(cell.lower() not in _MISSING for cell in rows[i])]
    header = [cell.lstrip("# ") for cell in rows[above[-1]]] if above else []
    if header[:1] == [""] and len(header) == width + 1:  # "# step value"
        header = header[1:]
    if width == 1 or len(header) >= width:
        return start, header[:width] if len(header) >= width else ["1"]
    return start, [str(j + 1) for j in range(width)]


def _choose(names: list[str], rows: list[list[str]], column: str | None) -> int:
    if column is not None:
        for matches in (
            lambda name: name == column,
            lambda name: name.lower() == column.strip().lower(),
        ):
            found = [j for j, name in enumerate(names) if matches(name)]
            if len(found) == 1:
                return found[0]
        raise ValueError(
            f"it has no single column {column!r}. Its columns are: {', '.join(map(repr, names))}"
        )
    numeric = [
        j for j in range(len(names)) if any(j < len(row) and _is_number(row[j]) for row in rows)
    ]
    values = (
        [j for j in numeric if not _BOOKKEEPING.fullmatch(names[j].lower())]
        if len(names) > 1
        else numeric
    )
    if not values:
        listed = ", ".join(repr(names[j]) for j in numeric)
        raise ValueError(
            f"its only numbers are steps, times or indices ({listed}). To use one, give --column"
        )
    if len(values) != 1:
        raise ValueError(
            f"choose a column with --column: {', '.join(repr(names[j]) for j in values)}"
        )
    return values[0]


def _decimal_mark(cells: list[str], separator: str | None) -> str:
    """The mark that some cell shows to be the decimal one."""
    text = "\n".join(cells)
    if "," not in text:
        doubtful = separator == ";" and all(_GROUPED[","].fullmatch(c) or len(c) < 4 for c in cells)
        if not (doubtful and "." in text):
            return "."
    for cell in cells:
        mark = max(".,", key=cell.rfind)
        if mark in cell and not _GROUPED["." if mark == "," else ","].fullmatch(cell):
            return mark
    example = next(cell for cell in cells if "," in cell or "." in cell)
    raise ValueError(
        f"in {example!r} the mark may be decimal or group thousands. Say which mark is the "
        f"decimal one: --decimal ',' or --decimal '.'"
    )


def _number(cell: str, mark: str) -> float:
    cell = cell.replace("−", "-")
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^-+\d\{mark}]", "", cell)
    elif "_" in cell or (mark == "," and "." in cell):
        raise ValueError(cell)
    return float(cell.replace(",", ".") if mark == "," else cell)


def read_column(
    path: Path, column: str | None = None, decimal: str | None = None
) -> tuple[np.ndarray, list[str]]:
    """The values, and notes on how they were read. Blank cells are skipped; other text is an error."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark must be '.' or ',', got {decimal!r}.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(
            f"{path} is past the limit of {MAX_BYTES / 1e9:.0f} GB for text. Save the values "
            f"as .npy."
        )
    try:
        return _read(path.read_text(encoding="utf-8-sig"), column, decimal)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', or as .npy.") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}.") from None


def _read(text: str, column: str | None, decimal: str | None) -> tuple[np.ndarray, list[str]]:
    every = text.split("\n")
    numbers = [i for i, line in enumerate(every) if line.strip(' \t;,|"\x1a')]
    if not numbers:
        raise ValueError("it is empty")
    lines = [every[i] for i in numbers]
    separator = _separator(lines, decimal)
    rows = _split(lines, separator)
    start, names = _layout(rows)
    j = _choose(names, rows[start:], column)
    cells, places, n_blank = [], [], 0
    for number, row in zip(numbers[start:], rows[start:], strict=True):
        if row[0].startswith("#") and row[0][1:2] in ("", " "):
            continue
        if any(row[len(names) :]):
            raise ValueError(
                f"line {number + 1} has {len(row)} cells, but the table has {len(names)} columns"
            )
        if len(names) > 1 and re.fullmatch(
            r"(grand )?(total|sum|mean|average)s?:?", row[0], re.IGNORECASE
        ):
            raise ValueError(f"line {number + 1} is a summary ({row[0]!r}), not a value. Delete it")
        if j < len(row) and row[j].lower() not in _MISSING:
            cells.append(row[j])
            places.append(number + 1)
        else:
            n_blank += 1
    mark, values = decimal or _decimal_mark(cells, separator), np.empty(len(cells))
    for i, cell in enumerate(cells):
        try:
            values[i] = _number(cell, mark)
        except ValueError:
            raise ValueError(
                f"line {places[i]} holds {cell[:40]!r}, which is not a number"
            ) from None
    notes = [f"The values are those of column {names[j]!r}."] if len(names) > 1 else []
    return values, notes + ([f"{n_blank} rows have no value and are skipped."] if n_blank else [])
