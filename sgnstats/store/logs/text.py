"""The lines of a text file, plain or gzipped, a few at a time."""

import gzip
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

MAX_BYTES = 10**9  # unpacked
FILLER = ' \t;,|"\x1a'  # a line of nothing else is empty
_CHUNK_CHARACTERS = 2**18


def open_file(path: Path, mode: str = "rt") -> Any:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, encoding="utf-8-sig" if mode == "rt" else None)


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """The path or, of a pipe, a copy that is cut off just past the limit."""
    if not path.is_fifo():
        yield path
        return
    with TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        with path.open("rb") as pipe, copy.open("wb") as file:
            while file.tell() <= MAX_BYTES and (block := pipe.read(_CHUNK_CHARACTERS)):
                file.write(block)
        yield copy


def check_size(path: Path) -> None:
    with open_file(path, "rb") as file:
        file.seek(MAX_BYTES)  # a .gz is unpacked this far, and nothing of it is kept
        if file.read(1):
            raise ValueError(
                f"its text is past the limit of {MAX_BYTES / 1e9:g} GB. Save the values as .npy "
                "or Parquet"
            )


def chunks(path: Path) -> Iterator[tuple[int, str]]:
    """Pieces of whole lines, each with the number of its first line."""
    number = 1
    with open_file(path) as file:
        while chunk := file.read(_CHUNK_CHARACTERS) + file.readline():
            yield number, chunk
            number += chunk.count("\n")


def numbered_lines(first: int, chunk: str) -> list[tuple[int, str]]:
    """The lines that hold more than separators."""
    lines = enumerate(chunk.split("\n"), first)
    return [(number, line) for number, line in lines if line.strip(FILLER)]


def lines(path: Path) -> Iterator[tuple[int, str]]:
    for first, chunk in chunks(path):
        yield from numbered_lines(first, chunk)


def last_lines(path: Path, count: int) -> list[str]:
    last_chunks: deque[tuple[int, str]] = deque()
    for first, chunk in chunks(path):
        if not chunk.strip(FILLER + "\n"):
            continue
        last_chunks.append((first, chunk))
        while len(last_chunks) > 2 and first - last_chunks[1][0] > count:
            last_chunks.popleft()
    return [line for piece in last_chunks for _, line in numbered_lines(*piece)][-count:]
