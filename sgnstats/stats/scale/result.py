"""What ``noise_scale`` returns, and how it prints."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from sgnstats._text import printable_table
from sgnstats.stats.results import Result, brief, plain
from sgnstats.stats.scale.ratio import Scale

_SHOWN_ROWS = 10


@dataclass(frozen=True, repr=False, kw_only=True)
class NoiseScale(Result):
    """The noise scale of the last step that has one, in examples."""

    estimate: float  # infinite if |G|² is estimated at 0 or below
    ci: tuple[float, float]  # its upper end may be infinite
    confidence: float
    trace: float  # tr Σ, unbiased
    squared_gradient_norm: float  # |G|², unbiased, and so at times negative
    tokens: float | None = None  # the estimate in tokens
    tokens_ci: tuple[float, float] | None = None
    of: str  # "population" or "data"
    label: str = ""  # the step, or a monitor's window of steps
    layers: pd.DataFrame = field(repr=False)  # at that step; empty if the file cannot tell
    table: pd.DataFrame = field(repr=False)  # one row per step and batch size
    notes: tuple[str, ...] = ()

    @property
    def has_steps(self) -> bool:
        index = self.table.index
        return "step" in index.names and len(index.unique("step")) > 1

    def sentence(self) -> str:
        return scale_sentence(plain(self))

    def _lines(self) -> list[tuple[str, str]]:
        lines = [
            ("estimate", self.sentence()),
            ("of", f"the {self.of}{self.label and ', at '}{self.label}"),
            ("trace", brief(self.trace)),
            ("squared_gradient_norm", brief(self.squared_gradient_norm)),
        ]
        for name, table in (("table", self.table), ("layers", self.layers)):
            if len(table) > 1:
                shown = printable_table(table[["estimate", "low", "high"]])
                lines.append((name, shown.to_string(float_format=brief, max_rows=_SHOWN_ROWS)))
        return lines + [("note", note) for note in self.notes]


def size_text(value: float) -> str:
    """Three significant digits, with no exponent for the sizes that batches have."""
    if np.isinf(value):
        return "infinity"
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if 1000 <= rounded < 1e12 else f"{rounded:g}"


def scale_sentence(record: Mapping[str, Any]) -> str:
    """``record`` is a result in plain values, as an analysis record stores it."""
    estimate = float(record["estimate"])
    low, high = map(float, record["ci"])
    text = "too large to resolve" if np.isinf(estimate) else f"{size_text(estimate)} examples"
    if np.isclose(low, high, rtol=1e-6):
        text += ", exact"
    else:
        level = f"{100 * record['confidence']:g}%"
        text += f", {level} interval {size_text(low)} to {size_text(high)}"
    if record["tokens"] is None:
        return text
    in_tokens = (size_text(float(value)) for value in (record["tokens"], *record["tokens_ci"]))
    return text + "; in tokens {} ({} to {})".format(*in_tokens)


def scale_row(scale: Scale) -> dict[str, Any]:
    return {
        **scale.interval._asdict(),
        "trace": float(scale.trace.estimate),
        "squared_gradient_norm": float(scale.square.estimate),
    }


def labelled_table(rows: dict[Any, dict[str, Any]], dims: list[str]) -> pd.DataFrame:
    """Without dimensions, the one row is numbered 0."""
    if not dims:
        return pd.DataFrame(list(rows.values()))
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(dims)
