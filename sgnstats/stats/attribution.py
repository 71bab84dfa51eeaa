"""``attribute``: which examples, classes and node degrees make the extreme draws."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from sgnstats._text import printable_table
from sgnstats.stats.results import Result, brief

_MOST_CLASSES = 1000
_BINS = 5  # of a quantity, such as the degree


@dataclass(frozen=True, repr=False)
class Attribution(Result):
    """Tables with the most over-represented first, except that quantities keep their order.

    ``lift`` is how many times as often something occurs in an extreme draw as in any draw.
    ``pvalue`` is one-sided, and ``corrected`` is Holm's correction within the table. ``share`` is
    the exact share of the noise's variance, where the capture has it for every example.
    """

    threshold: float  # draws with at least this norm are extreme
    n_extreme: int
    examples: pd.DataFrame
    groups: dict[str, pd.DataFrame]

    def _lines(self) -> list[tuple[str, str]]:
        tables = {"examples": self.examples, **self.groups}
        shown = [
            (name, printable_table(table.head(10)).to_string(float_format=brief))
            for name, table in tables.items()
        ]
        return [("extreme", f"{self.n_extreme} draws from {self.threshold:.4g}"), *shown]


def _host(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)


def _properties(data: Any) -> dict[str, np.ndarray]:
    """Targets and, on a graph, degrees, indexed by example."""
    if hasattr(data, "edge_index") and hasattr(data, "num_nodes"):
        degree = np.bincount(_host(data.edge_index)[1], minlength=data.num_nodes)
        return {**({} if data.y is None else _properties((data.y,))), "degree": degree}
    if not isinstance(data, tuple):
        raise TypeError("data must be (X, y) or a PyG Data. Otherwise pass by={'class': labels}.")
    target = _host(data[-1]).squeeze()
    return {"target" if target.dtype.kind == "f" else "class": target} if target.ndim == 1 else {}


def _n_examples(noise: Any) -> int:
    """In the data, or 0 if that is not stored. It may differ between the steps of a stack."""
    is_by_step = "step_n_examples" in noise.coords
    return int(noise["step_n_examples"].item() if is_by_step else noise.attrs.get("n_examples", 0))


def _shares(noise: Any) -> pd.Series | None:
    """Each example's share of the variance, if all have one.

    A sample's shares would leave out drawn examples. In a stack, a step holds NaN for what it lacks.
    """
    if "example_share" not in noise:
        return None
    shares = noise["example_share"].to_series().dropna()
    is_sample = len(shares) < _n_examples(noise)
    return None if is_sample or shares.empty else shares


def attribute(
    noise: Any, data: Any = None, *, top: float = 0.05, by: Mapping[str, Any] | None = None
) -> Attribution:
    """Find what is over-represented in the draws with the largest noise.

    Parameters
    ----------
    noise
        One step of a noise dataset, at one batch size. In its ``batch``, -1 is an empty slot.
    data
        The ``(X, y)`` or PyG ``Data`` that was measured, for its classes and node degrees.
    top
        The share of the draws that count as extreme.
    by
        Further properties, each an array indexed by example. Floats and degrees are cut into
        fifths; anything else names classes.
    """
    if "batch" not in noise or noise["batch"].ndim != 2 or (noise["batch"] < 0).all():
        raise ValueError(
            "Attribution needs one step, as in noise.isel(step=-1), of a capture at one batch size."
        )
    if not 0 < top < 1:
        raise ValueError(f"top is a share of the draws, between 0 and 1; got {top}.")
    norm, batches = noise["norm"].values, noise["batch"].values
    threshold = np.sort(norm)[-max(1, round(top * len(norm)))]
    extreme = norm >= threshold
    if extreme.all():
        raise ValueError("No draw stands out: all reach the threshold.")
    share = _shares(noise)
    groups = {}
    for name, values in {**({} if data is None else _properties(data)), **(by or {})}.items():
        values = _host(values)
        if values.ndim != 1 or len(values) <= max(
            batches.max(), 0 if share is None else share.index.max()
        ):
            raise ValueError(f"{name} must hold one value for each example of the data.")
        groups[name] = _by_group(name, values, batches, extreme, share)
    return Attribution(
        float(threshold), int(extreme.sum()), _by_example(batches, extreme, share), groups
    )


def _table(
    index: pd.Index,
    in_all: np.ndarray,
    in_extreme: np.ndarray,
    extreme: np.ndarray,
    pvalue: np.ndarray,
) -> pd.DataFrame:
    from statsmodels.stats.multitest import multipletests

    columns = {
        "in_draws": in_all,
        "in_extreme": in_extreme,
        "lift": in_extreme / in_all / extreme.mean(),
        "pvalue": pvalue,
        "corrected": multipletests(pvalue, method="holm")[1],
    }
    return pd.DataFrame(columns, index)


def _by_example(batches: np.ndarray, extreme: np.ndarray, share: pd.Series | None) -> pd.DataFrame:
    ordered = np.sort(batches, axis=1)
    first = np.diff(ordered, axis=1, prepend=-1) > 0  # each example once, and no empty slot
    ids, in_all = np.unique(ordered[first], return_counts=True)
    places = np.searchsorted(ids, ordered[first & extreme[:, None]])
    in_extreme = np.bincount(places, minlength=len(ids))
    pairs, inverse = np.unique([in_extreme, in_all], axis=1, return_inverse=True)
    pvalue = stats.hypergeom.sf(pairs[0] - 1, len(extreme), extreme.sum(), pairs[1])[inverse]
    table = _table(
        pd.Index(ids.astype(np.int64), name="example"), in_all, in_extreme, extreme, pvalue
    )
    return (table if share is None else table.assign(share=share)).sort_values(
        "pvalue", kind="stable"
    )


def _by_group(
    name: str, values: np.ndarray, batches: np.ndarray, extreme: np.ndarray, share: pd.Series | None
) -> pd.DataFrame:
    filled = batches >= 0
    ids = np.unique(batches[filled]) if share is None else share.index.to_numpy()
    own, is_quantity = pd.Series(values[ids], ids), values.dtype.kind == "f" or name == "degree"
    if own.isna().any():
        raise ValueError(f"{name} has missing values.")
    if is_quantity:
        fifth = ((own.rank(method="min") - 1) * _BINS // len(own)).astype(int)
        spans = own.groupby(fifth).agg(lambda v: f"{v.min():g} to {v.max():g}")
        codes, labels = pd.factorize(fifth, sort=True)[0], spans.to_numpy()
    else:
        codes, labels = pd.factorize(own, sort=True)
    if len(labels) > _MOST_CLASSES:
        raise ValueError(f"{name} has {len(labels)} classes, past the limit of {_MOST_CLASSES}.")
    drawn = np.where(filled, codes[np.searchsorted(ids, batches)], -1)
    seen = np.unique(drawn[filled])
    counts = np.stack([(drawn == code).sum(1) for code in seen], axis=1)
    varies, pvalue = np.ptp(counts, axis=0) > 0, np.ones(len(seen))
    if varies.any():
        samples = counts[extreme][:, varies], counts[~extreme][:, varies]
        pvalue[varies] = stats.mannwhitneyu(
            *samples, alternative="greater", method="asymptotic"
        ).pvalue
    table = _table(
        pd.Index(labels[seen], name=name), counts.sum(0), counts[extreme].sum(0), extreme, pvalue
    )
    table.insert(0, "n_examples", np.bincount(codes)[seen])
    if share is not None:
        table["share"] = np.bincount(codes, share.to_numpy())[seen]
    return table if is_quantity else table.sort_values("lift", ascending=False, kind="stable")
