"""Text for streams that are not UTF-8, such as a pipe on Windows: what one lacks is spelled out."""

import codecs
import io
import re
import sys
import unicodedata
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    import pandas as pd

_ERROR_HANDLER = "sgnstats.spell"
_SYMBOLS = {
    "≤": "<=",
    "≥": ">=",
    "≠": "!=",
    "≈": "~",
    "∝": "~",
    "±": "+/-",
    "−": "-",
    "–": "-",
    "×": "x",
    "·": "*",
    "√": "sqrt ",
    "∞": "inf",
    "…": "...",
    "′": "'",
    "‖": "||",
    "λ": "lambda",  # Unicode's name for it is "lamda"
    "Λ": "Lambda",
}
_SCRIPT_MARKS = {"<super>": "^", "<sub>": "_"}


def printable(text: str, stream: TextIO | None = None) -> str:
    """The text as ``stream``, by default stdout, can write it.

    >>> printable("χ² fits, p ≤ 0.05", io.TextIOWrapper(io.BytesIO(), "ascii"))
    'chi^2 fits, p <= 0.05'
    """
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, _ERROR_HANDLER).decode(encoding, "backslashreplace")


def printable_table(table: "pd.DataFrame") -> "pd.DataFrame":
    """Spelled for stdout cell by cell, so that its columns are still aligned when it is printed."""

    def spelled(value: Any) -> Any:
        return printable(value) if isinstance(value, str) else value

    shown = table.rename(index=spelled, columns=spelled)
    for position, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            shown.isetitem(position, shown.iloc[:, position].map(spelled))
    return shown


def spell_standard_streams() -> None:
    """For a program, not for a library: from now on no character stops stdout or stderr."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ERROR_HANDLER)


def _spell_failure(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object
    end = error.start + 1
    if "\udc80" <= text[error.start] <= "\udcff":  # a byte of a file's name, which stays as it is
        return text[error.start].encode("ascii", "surrogateescape"), end
    mark = _script_mark(text[error.start])
    while mark and end < len(text) and _script_mark(text[end]) == mark:  # 10⁻¹² is 10^-12
        end += 1
    return mark + "".join(map(_spelled, text[error.start : end])), end


def _script_mark(character: str) -> str:
    return _SCRIPT_MARKS.get(unicodedata.decomposition(character).partition(" ")[0], "")


def _spelled(character: str) -> str:
    """In ASCII. A character with no spelling, as in a user's Chinese name, keeps its escape."""
    plain = unicodedata.normalize("NFKC", character)  # ² is 2
    name = unicodedata.name(plain[0], "")
    if symbol := _SYMBOLS.get(character) or _SYMBOLS.get(plain):
        return symbol
    if plain.isascii():
        return plain
    if letter := re.fullmatch(r"(?:GREEK|LATIN) (SMALL|CAPITAL) LETTER (\w+)(?: WITH .*)?", name):
        return letter[2].lower() if letter[1] == "SMALL" else letter[2].capitalize()
    return character.encode("ascii", "backslashreplace").decode()


codecs.register_error(_ERROR_HANDLER, _spell_failure)
