"""The rows of delimited text whose layout is known. Arrow does the work on each line."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sgnstats.store.logs import text
from sgnstats.store.logs.batches import Batch
from sgnstats.store.logs.cells import matches, unwrap

Row = list[str]
_PADDING = '[ "]*'
_SUMMARY = r"(?i:(grand )?(total|sum|mean|average)s?:?)"


class Layout(NamedTuple):
    separator: str | None  # None for one value a line
    width: int
    header: Row  # empty if there is none
    header_line: int  # the rows are below it


def split_line(line: str, separator: str | None) -> Row:
    """The cells of one line, of however many it has."""
    line = unwrap(line)
    if separator is None:
        return [line.strip().strip('"').strip()]
    line = line.strip() if separator == " " else line
    (row,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in row]


def read_rows(path: Path, layout: Layout, positions: list[int]) -> Iterator[Batch]:
    for first, chunk in text.chunks(path):
        numbers, lines = _data_lines(first, chunk, layout)
        if not len(lines):
            continue
        if layout.separator == " " and "  " in chunk:
            _refuse_gaps(numbers, lines, layout.width)
        if layout.separator is None:
            columns = [pc.utf8_trim(pc.utf8_trim_whitespace(lines), '"')] * len(positions)
        else:
            columns = _split(numbers, lines, layout.separator, layout.width, positions)
        yield Batch(numbers, columns)


def _data_lines(first: int, chunk: str, layout: Layout) -> tuple[np.ndarray, pa.Array]:
    """The numbers and the text of the lines that are no title, header, comment or filler."""
    lines = _unpadded_lines(unwrap(chunk), layout.separator)
    numbers = np.arange(first, first + len(lines))
    separator = re.escape(layout.separator or "\n")
    end_of_cell = f"{_PADDING}({separator}|$)"
    filler = f"^[{text.FILLER}]*$"
    comment = f"^{_PADDING}#( |{end_of_cell})"
    first_names = (_PADDING + re.escape(name) + end_of_cell for name in layout.header[:2])
    header_or_summary = f"^{_PADDING}{_SUMMARY}{end_of_cell}"
    if layout.header:
        header_or_summary += "|^" + "".join(first_names)
    is_below_header = numbers > layout.header_line
    if layout.separator and first <= layout.header_line:  # half of a row may pass for a header
        n_titles = layout.header_line - first + 1
        _refuse_open_quotes(numbers[:n_titles], lines[:n_titles], layout.separator)
    is_data = is_below_header & ~matches(lines, f"{filler}|{comment}|{header_or_summary}")
    others = np.flatnonzero(is_below_header & ~is_data)
    for row in others[matches(lines.take(others), header_or_summary)]:
        cells = split_line(lines[row].as_py(), layout.separator)
        is_data[row] = cells != layout.header
        if is_data[row] and re.fullmatch(_SUMMARY, cells[0]):
            raise ValueError(
                f"line {numbers[row]} is a summary ({cells[0]!r}), not a value. Delete it"
            )
    return numbers[is_data], lines.filter(is_data)


def _unpadded_lines(chunk: str, separator: str | None) -> pa.Array:
    """Without the spaces that Arrow would take for more columns, or that hide a quote from it."""
    lines = pc.split_pattern(chunk, "\n").values
    if separator == " ":
        lines = pc.utf8_trim_whitespace(lines)
        return pc.replace_substring_regex(lines, "  +", " ") if "  " in chunk else lines
    if separator and '"' in chunk and ' "' in chunk:
        return pc.replace_substring_regex(lines, f'(^|[{separator}]) +"', r'\1"')
    return lines


def _refuse_gaps(numbers: np.ndarray, lines: pa.Array, width: int) -> None:
    """Between spaces, a blank cell would move the cells after it into other columns."""
    n_cells = np.asarray(pc.count_substring(lines, " ")) + 1
    has_gap = (n_cells > 1) & (n_cells < width)
    if has_gap.any():
        row = np.argmax(has_gap)
        raise ValueError(
            f"line {numbers[row]} has {n_cells[row]} of the {width} cells, and spaces do not show "
            "which are blank. Write NA in blank cells"
        )


def _split(
    numbers: np.ndarray, lines: pa.Array, separator: str, width: int, positions: list[int]
) -> list[pa.Array]:
    names = [str(position) for position in range(width)]
    wanted = [names[position] for position in positions]
    ragged: list[pa.csv.InvalidRow] = []

    def set_aside(row: pa.csv.InvalidRow) -> str:
        ragged.append(row)
        return "skip"

    source = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()
    table = pa.csv.read_csv(
        source,
        pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=source.size + 1),
        pa.csv.ParseOptions(delimiter=separator, invalid_row_handler=set_aside),
        pa.csv.ConvertOptions(
            include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())
        ),
    )
    if len(table) == len(lines):
        return [column.combine_chunks() for column in table.columns]
    _refuse_open_quotes(numbers, lines, separator)
    is_ragged = np.isin(np.arange(len(lines)) + 1, [row.number for row in ragged])
    fitted = [_fitted(row, numbers[row.number - 1], separator) for row in ragged]
    lines = pc.replace_with_mask(lines, is_ragged, pa.array(fitted))
    return _split(numbers, lines, separator, width, positions)


def _refuse_open_quotes(numbers: np.ndarray, lines: pa.Array, separator: str) -> None:
    opened = '"([^"]|"")*'
    bare_text = f'([^"{separator}][^{separator}]*)?'
    is_open = matches(lines, f'^(({opened}")?{bare_text}[{separator}])*{opened}$')
    if is_open.any():
        raise ValueError(f"line {numbers[is_open][0]} has a quote that is not closed on that line")


def _fitted(row: pa.csv.InvalidRow, number: int, separator: str) -> str:
    """The row's text with blank cells added or taken away, up to the table's width."""
    width = row.expected_columns
    if row.actual_columns < width:
        return row.text + separator * (width - row.actual_columns)
    if any(split_line(row.text, separator)[width:]):
        raise ValueError(
            f"line {number} has {row.actual_columns} cells, but the table has {width} columns"
        )
    return row.text.rsplit(separator, row.actual_columns - width)[0]
