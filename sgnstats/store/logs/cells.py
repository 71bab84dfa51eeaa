"""Numbers from cells of text, and the question of the decimal mark."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

ABSENT = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "undefined"})
ASK_FOR_MARK = "Say which mark is the decimal one: --decimal ',' or --decimal '.'"
_NUMBERLIKE = re.compile(
    r"[-+−]?(([\d.,'\s]*\d[\d.,]*)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE
)
# A number with grouped thousands, by its decimal mark.
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}'\s]\d{{3}})+(\{mark}\d*)?")
    for mark, other in (".,", ",.")
}
_WRAPPED = re.compile(
    r"""\b(?:(?:tf\.)?[tT]ensor|(?:Device)?[aA]rray|(?:np|numpy)\.(?:float|int)\d+)
    \(\[*\ *([-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf))\]*
    (?:,\s*\w+=(?:\([^()]*\)|[^(),])*)*  # such as device='cuda:0'
    \)""",
    re.VERBOSE,
)


class Numbers(NamedTuple):
    values: np.ndarray  # NaN also where a cell is absent or unreadable
    absent: np.ndarray
    unreadable: list[int]


def unwrap(text: str) -> str:
    """The text with the bare number in place of each printed tensor or NumPy scalar."""
    return _WRAPPED.sub(r"\1", text) if "(" in text else text


def is_number(cell: str) -> bool:
    return _NUMBERLIKE.fullmatch(cell) is not None


def is_absent(cell: str) -> bool:
    return cell.strip().lower() in ABSENT


def decimal_mark(cells: Iterable[str], has_semicolons: bool) -> str:
    """The mark that some cell shows to be the decimal one."""
    with_comma = ""
    with_point = ""
    point_may_group = has_semicolons
    for cell in cells:
        cell = unwrap(cell.strip())
        if not is_number(cell):
            continue
        mark = max(".,", key=cell.rfind)
        other = "." if mark == "," else ","
        if mark in cell and not _GROUPED[other].fullmatch(cell):
            return mark
        if "," in cell:
            with_comma = with_comma or cell
        elif "." in cell:
            with_point = with_point or cell
        elif len(cell) > 3 and not _GROUPED[","].fullmatch(cell):
            point_may_group = False  # these thousands are not grouped
    if with_comma or (with_point and point_may_group):
        example = with_comma or with_point
        raise ValueError(
            f"in {example!r} the mark may be decimal or group thousands. {ASK_FOR_MARK}"
        )
    return "."


def to_numbers(cells: list[str], mark: str) -> Numbers:
    absent = np.zeros(len(cells), bool)
    if mark == "." and "_" not in "".join(cells):
        with suppress(ValueError):  # most batches hold nothing but plain numbers
            return Numbers(np.fromiter(map(float, cells), float), absent, [])
    numbers = Numbers(np.full(len(cells), np.nan), absent, [])
    for row, cell in enumerate(cells):
        if is_absent(cell):
            absent[row] = True
            continue
        try:
            numbers.values[row] = _number(cell, mark)
        except ValueError:
            numbers.unreadable.append(row)
    return numbers


def _number(cell: str, mark: str) -> float:
    cell = unwrap(cell.strip()).replace("−", "-")
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^-+\d\{mark}]", "", cell)
    elif "_" in cell or (mark == "," and "." in cell):
        raise ValueError(cell)
    return float(cell.replace(",", ".") if mark == "," else cell)
