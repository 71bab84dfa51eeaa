"""Numbers from cells of text, and the question of the decimal mark."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ASK_FOR_MARK = "Say which mark is the decimal one: --decimal ',' or --decimal '.'"
_ABSENT = ("", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "undefined")
_NULL = pa.scalar(None, pa.string())

# These patterns mean the same to Python's re and to Arrow's RE2.
_SPACES = "\\s\u00a0\u2007\u2009\u202f"
_FLOAT = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan(\(\w*\))?|inf|infinity)$"
_NUMBERLIKE = re.compile(
    rf"(?i)^[-+−]?(([\d.,'{_SPACES}]*\d[\d.,]*)(e[-+]?\d+)?|nan|inf|infinity)$"
)
# A number with grouped thousands, by its decimal mark.
_GROUPED = {
    ".": rf"^[-+]?[1-9]\d{{0,2}}([,'{_SPACES}]\d{{3}})+(\.\d*)?$",
    ",": rf"^[-+]?[1-9]\d{{0,2}}([.'{_SPACES}]\d{{3}})+(,\d*)?$",
}
_WRAPPED = re.compile(
    r"\b(?:(?:tf\.)?[tT]ensor|(?:Device)?[aA]rray|(?:np|numpy)\.(?:float|int)\d+)"
    r"\(\[* *([-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf))\]*"
    r"(?:, *\w+=(?:\([^()\n]*\)|[^(),\n])*)*"  # such as device='cuda:0'
    r"\)"
)


class Numbers(NamedTuple):
    values: np.ndarray  # NaN also where a cell is absent or unreadable
    absent: np.ndarray
    unreadable: np.ndarray


def unwrap(text: str) -> str:
    """The text with the bare number in place of each printed tensor or NumPy scalar."""
    return _WRAPPED.sub(lambda wrapped: wrapped[1], text) if "(" in text else text


def is_number(cell: str) -> bool:
    return _NUMBERLIKE.fullmatch(cell) is not None


def is_absent(cell: str) -> bool:
    return cell.strip().lower() in _ABSENT


def bare(cells: pa.Array) -> pa.Array:
    """The cells without padding or wrappers, and null where they are absent."""
    cells = pc.utf8_trim_whitespace(cells)
    if pc.any(pc.ends_with(cells, ")")).as_py():
        cells = pc.replace_substring_regex(cells, _WRAPPED.pattern, r"\1")
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(_ABSENT)), _NULL, cells)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Which cells hold the regular expression."""
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))


def decimal_mark(batches: Iterable[pa.Array], has_semicolons: bool) -> str:
    """The mark that some cell shows to be the decimal one."""
    with_comma: list[str] = []
    with_point: list[str] = []
    point_may_group = has_semicolons
    for cells in map(bare, batches):
        cells = cells.filter(matches(cells, _NUMBERLIKE.pattern))
        is_grouped_by_points = matches(cells, _GROUPED[","])
        shows_point = matches(cells, r"\.[^,]*$") & ~is_grouped_by_points
        shows_comma = matches(cells, r",[^.]*$") & ~matches(cells, _GROUPED["."])
        if shows_point.any() or shows_comma.any():
            return "." if shows_point[np.argmax(shows_point | shows_comma)] else ","
        with_comma = with_comma or cells.filter(matches(cells, ","))[:1].to_pylist()
        with_point = with_point or cells.filter(matches(cells, r"\."))[:1].to_pylist()
        if point_may_group and np.any(matches(cells, "^[^.,]{4,}$") & ~is_grouped_by_points):
            point_may_group = False  # these thousands are not grouped
    if with_comma or (with_point and point_may_group):
        (example,) = with_comma or with_point
        raise ValueError(
            f"in {example!r} the mark may be decimal or group thousands. {ASK_FOR_MARK}"
        )
    return "."


def to_numbers(cells: pa.Array, mark: str) -> Numbers:
    """The nearest double to each cell."""
    if mark == ".":
        with suppress(pa.ArrowInvalid):  # most batches hold only plain numbers and blanks
            is_blank = pc.equal(cells, "")
            values = pc.if_else(is_blank, _NULL, cells).cast(pa.float64())
            return Numbers(np.asarray(values), np.asarray(is_blank), np.zeros(len(cells), bool))
    cells = _in_plain_notation(bare(cells), mark)
    absent = np.asarray(cells.is_null())
    readable = matches(cells, _FLOAT)
    values = pc.if_else(readable, cells, _NULL).cast(pa.float64())
    return Numbers(np.asarray(values), absent, ~readable & ~absent)


def _in_plain_notation(cells: pa.Array, mark: str) -> pa.Array:
    cells = pc.replace_substring(cells, "−", "-")
    is_grouped = matches(cells, _GROUPED[mark])
    ungrouped = pc.replace_substring_regex(cells.filter(is_grouped), rf"[^-+\d{mark}]", "")
    cells = pc.replace_with_mask(cells, is_grouped, ungrouped)
    if mark == ".":
        return cells
    cells = pc.replace_substring(cells, ".", "?")  # a point that groups nothing is unreadable
    return pc.replace_substring(cells, ",", ".")
