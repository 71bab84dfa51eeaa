"""Write a file whole or not at all."""

import errno
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_WAITS = (0, 0.01, 0.03, 0.1, 0.3, 1)  # seconds before each try


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary name with the same suffix, which replaces ``path`` once it is written."""
    final = Path(path)
    final.parent.mkdir(parents=True, exist_ok=True)
    temporary = final.with_name(f".{uuid.uuid4().hex}.partial{final.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        _replace(temporary, final)
    finally:
        temporary.unlink(missing_ok=True)


def _replace(temporary: Path, final: Path) -> None:
    """Windows refuses while either is open: briefly in a virus scanner, for long in a spreadsheet."""
    if sys.platform != "win32":
        temporary.replace(final)
        return
    for seconds in _WAITS:
        time.sleep(seconds)
        with suppress(PermissionError):
            temporary.replace(final)
            return
    advice = "It cannot be replaced. If another program has it open, close it there"
    raise PermissionError(errno.EACCES, advice, str(final))


def write_text(path: str | os.PathLike[str], text: str) -> Path:
    with atomic_path(path) as temporary:
        # A file's name that the locale could not decode is written as the bytes that it has.
        temporary.write_text(text, encoding="utf-8", errors="surrogateescape", newline="")
    return Path(path)
