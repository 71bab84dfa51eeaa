"""One section of a report. Its tables are also written as LaTeX and CSV."""

import base64
from pathlib import Path
from typing import Any

import pandas as pd

from sgnstats.store.atomic import write_text
from sgnstats.store.export import cell, latex, write_csv

_MOST_ROWS = 300  # on the page; the files hold all


def section(
    folder: Path,
    name: str,
    figures: dict[str, Path],
    tables: dict[str, pd.DataFrame],
    captions: dict[str, str],
    **text: Any,
) -> dict[str, Any]:
    """``captions`` has one for each kind of figure and of table."""
    shown = []
    for kind, table in tables.items():
        stem = folder / "tables" / f"{name}-{kind}"
        write_csv(table, Path(f"{stem}.csv"))
        write_text(f"{stem}.tex", latex(table))
        part = table.drop(columns="run", errors="ignore").head(_MOST_ROWS)
        shown.append(
            {
                "caption": captions[kind]
                + (
                    f" (the first {_MOST_ROWS} of {len(table)} rows)"
                    if len(table) > _MOST_ROWS
                    else ""
                ),
                "file": f"tables/{stem.name}",
                "columns": [(str(title), part[title].dtype.kind in "fiu") for title in part],
                "rows": [[cell(value) for value in row] for row in part.itertuples(index=False)],
            }
        )
    images = [
        (captions[kind], base64.b64encode(path.read_bytes()).decode())
        for kind, path in figures.items()
        if path.exists()
    ]
    return {"name": name, "figures": images, "tables": shown, **text}
