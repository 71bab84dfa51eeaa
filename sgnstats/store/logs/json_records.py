"""Logs in JSON and JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgnstats.store.logs import text
from sgnstats.store.logs.batches import Records, Table, from_columns, from_records

_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_UNIX_TIME = 1e9


def is_json(path: Path, head: list[str], tail: list[str]) -> bool:
    first = head[0].strip()
    if not first.startswith(("{", "[")):
        return False
    if _SUFFIXES.intersection(suffix.lower() for suffix in path.suffixes):
        return True
    is_indented = len(first) == 1 and tail[-1].strip() in ("}", "]")
    return is_indented or all(map(_is_whole, head + tail[:-1]))


def read_json(path: Path, head: list[str]) -> Table:
    if len(head) > 1 and _is_whole(head[0]):
        return from_records(lambda: _records_by_line(path), "line")
    with text.open_file(path) as file:
        document = _parse(file.read(), first_line=1)
    if isinstance(document, list):
        return _from_list(document)
    if isinstance(document.get("log_history"), list):  # the Hugging Face Trainer's state
        return _from_list(document["log_history"])
    lists = {key: value for key, value in flatten(document).items() if isinstance(value, list)}
    filled = {key: value for key, value in lists.items() if value}
    if len(filled) == 1:
        (only,) = filled.values()
        if isinstance(only[0], dict):
            return _from_list(only)
    return from_columns(lists)


def flatten(record: Any, prefix: str = "") -> dict[str, Any]:
    """Nested keys joined by slashes. The items of a row without keys are numbered."""
    if not isinstance(record, dict):
        items = record if isinstance(record, list) else [record]
        return {str(number): item for number, item in enumerate(items, 1)}
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if not isinstance(value, dict):
            flat[prefix + key] = value
        elif len(value) > 1 and all(map(str.isdecimal, value)):  # a column as pandas writes it
            is_sorted_as_text = list(value) == sorted(value)  # "10" before "2"
            rows = sorted(value, key=int) if is_sorted_as_text else value
            flat[prefix + key] = [value[row] for row in rows]
        else:
            flat |= flatten(value, f"{prefix}{key}/")
    return flat


def _parse(source: str, first_line: int) -> Any:
    try:
        return json.loads(source)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"line {line} is not valid JSON ({error.msg})") from None


def _is_whole(line: str) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _records_by_line(path: Path) -> Iterator[Records]:
    for first, chunk in text.chunks(path):
        lines = dict(text.numbered_lines(first, chunk))
        try:
            records = json.loads(f"[{','.join(lines.values())}]")
        except ValueError:
            records = []
        if len(records) != len(lines):  # some line is at fault, and this names it
            records = [_parse(line, number) for number, line in lines.items()]
        is_flat = chunk.count("{") == len(records) and set(map(type, records)) == {dict}
        yield list(lines), records if is_flat else list(map(flatten, records))


def _from_list(items: list[Any]) -> Table:
    if items and all(map(_is_tensorboard_point, items)):
        columns = zip(*items, strict=True)
        return from_columns(dict(zip(("Wall time", "Step", "Value"), columns, strict=True)))
    records = list(map(flatten, items))
    return from_records(lambda: [(range(1, len(records) + 1), records)], "item")


def _is_tensorboard_point(item: Any) -> bool:
    match item:
        case [float() | int() as wall_time, int(), _]:
            return wall_time > _UNIX_TIME
    return False
