"""Tables as CSV and LaTeX, in which text stays text."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sgnstats.store.atomic import write_text

_LATEX = str.maketrans(
    {
        **{c: f"\\{c}" for c in "&%$#_{}"},
        **{c: f"{{{c}}}" for c in "[]*"},  # after \\ they would be read as its arguments
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
    }
)


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe stands before it."""
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value


def write_csv(table: pd.DataFrame, path: Path, digits: int | None = None) -> Path:
    """The columns, without the index."""
    safe = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        safe[name] = table[name].map(_inert)
    form = None if digits is None else f"%.{digits}g"
    return write_text(
        path,
        safe.rename(columns=_inert).to_csv(index=False, float_format=form, lineterminator="\n"),
    )


def cell(value: Any) -> str:
    """A value as a reader wants it: three significant digits, and nothing for a missing one."""
    if value is None or value is pd.NA or (isinstance(value, float) and np.isnan(value)):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.0f}" if 999 < abs(value) < 1e7 else f"{value:.3g}"
    return str(value)


def latex(table: pd.DataFrame) -> str:
    """A tabular for the booktabs package."""
    sides = "".join("r" if table[name].dtype.kind in "fiu" else "l" for name in table)
    rows = [table.columns, *table.itertuples(index=False)]
    head, *body = (
        " & ".join(cell(value).translate(_LATEX) for value in row) + r" \\" for row in rows
    )
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{sides}}}",
            r"\toprule",
            head,
            r"\midrule",
            *body,
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )
