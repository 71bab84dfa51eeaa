"""How results print, in a terminal and in a notebook."""

from dataclasses import fields
from html import escape
from typing import Any

import numpy as np


def brief(value: Any) -> str:
    """A value in four significant digits."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(brief, value)) + ")"
    if isinstance(value, dict):
        return ", ".join(f"{name} = {brief(item)}" for name, item in value.items())
    if isinstance(value, np.ndarray):
        return np.array2string(value, precision=3, threshold=6, max_line_width=200)
    return str(value)


class Result:
    """Base of the result dataclasses, which set ``repr=False``."""

    def _lines(self) -> list[tuple[str, str]]:
        shown = [(f.name, getattr(self, f.name)) for f in fields(self) if f.repr]  # type: ignore[arg-type]
        lines = [
            (name, brief(value)) for name, value in shown if value is not None and name != "notes"
        ]
        return lines + [("note", note) for note in getattr(self, "notes", ())]

    def __repr__(self) -> str:
        lines = self._lines()
        width = max(len(name) for name, _ in lines) + 2
        indent = "\n" + " " * (width + 2)
        return "\n".join(
            [type(self).__name__] + [f"{n:>{width}}: " + t.replace("\n", indent) for n, t in lines]
        )

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left;white-space:pre-wrap">'
        rows = "".join(
            f"<tr><th>{name}</th>{cell}{escape(text)}</td></tr>" for name, text in self._lines()
        )
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"
