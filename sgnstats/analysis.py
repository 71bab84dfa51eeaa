"""``analyze``: noise in, tables and a verdict out."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from html import escape
from itertools import product
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from sgnstats._checks import Rng, as_seed
from sgnstats.stats.fits.fitting import compare_fits, is_signed
from sgnstats.stats.gaussian.baseline import (
    GaussianBaseline,
    NormalityTest,
    gaussian_baseline,
    has_spectrum,
    normality_test,
)
from sgnstats.stats.results import Result, brief
from sgnstats.stats.samples import UnusableSample, as_array, as_sample
from sgnstats.stats.stable.index import StableIndex, stable_index
from sgnstats.stats.tails.index import TailIndex, tail_index
from sgnstats.stats.tails.verdict import Verdict, judge

T = TypeVar("T")
_STAGES = ("step", "batch_size")  # the dimensions that may stand before "draw"
_MOST_COORDINATES = 200  # that get a stable index
_FIT_COLUMNS = ["delta_aic", "statistic", "pvalue", "rejected", "parameters"]
_MOST_CAUSES = 5  # of failed or dead steps, that get a note each


@dataclass(frozen=True, repr=False)
class Analysis:
    """The analysis of one sample. With several steps it is that of the last that has noise.

    ``stages`` then holds each step's own analysis, keyed as ``table`` is indexed. That of a dead
    step, whose norms are constant or not finite, is "inconclusive" and has no fits.
    """

    verdict: str  # "heavy", "not-heavy" or "inconclusive"
    reason: str
    n: int
    n_nonfinite: int
    values: np.ndarray  # the finite ones
    fits: pd.DataFrame
    tail: TailIndex | None
    stable: StableIndex | None
    gaussian: GaussianBaseline | None
    normality: NormalityTest | None
    notes: tuple[str, ...]
    label: str = ""  # which stage this is
    stages: dict[Any, "Analysis"] = field(default_factory=dict)
    table: pd.DataFrame | None = None  # one row per step and batch size
    layers: pd.DataFrame | None = None  # one row per step, batch size and layer

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON. NaN is None, and infinity is the text "inf"."""
        shown = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "values"}
        return plain({**shown, "stages": [stage.to_dict() for stage in self.stages.values()]})

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def _sections(self) -> Iterator[str | pd.DataFrame]:
        yield f"Verdict{self.label and ' at '}{self.label}: {self.verdict}. {self.reason}"
        lines = [f"Values: {self.n:,}"]
        if self.tail is not None:
            t = self.tail
            lines.append(
                f"Tail index (Hill, {t.n_tail:,} values above {t.threshold:.4g}): {t.alpha:.3g}, "
                f"95% interval {t.ci[0]:.3g} to {t.ci[1]:.3g}"
            )
        if self.stable is not None:
            s = self.stable
            spread = (
                f", 95% interval {s.ci[0]:.3g} to {s.ci[1]:.3g}"
                if np.ndim(s.alpha) == 0
                else f" (median of {np.isfinite(s.alpha).sum()} directions)"
            )
            lines.append(f"Stable index: {np.nanmedian(s.alpha):.3g}{spread}")
        if self.gaussian is not None:
            lines.append(
                f"Gaussian baseline ({self.gaussian.covariance} covariance): p = "
                f"{self.gaussian.pvalue:.3g}"
            )
        if self.normality is not None:
            lines.append(
                f"Normality over {self.normality.n_directions} directions: corrected p = "
                f"{self.normality.pvalue:.3g}"
            )
        yield "\n".join(lines)
        if not self.fits.empty:
            yield self.fits[_FIT_COLUMNS].rename(columns={"statistic": "AD"})
        if self.table is not None:
            yield self.table.drop(columns=["reason", "not_rejected"])
        if self.layers is not None:
            shown = self.layers
            if self.stages:
                own_key = [key for key, stage in self.stages.items() if stage.label == self.label]
                shown = shown[shown.index.droplevel("layer").isin(own_key)]
            yield shown.drop(columns="reason")
        if self.notes:
            yield "\n".join(f"Note: {note}" for note in self.notes)

    def __repr__(self) -> str:
        return "\n\n".join(
            s if isinstance(s, str) else s.to_string(float_format=brief) for s in self._sections()
        )

    def _repr_html_(self) -> str:
        return "".join(
            f'<p style="white-space:pre-wrap">{escape(s)}</p>'
            if isinstance(s, str)
            else s.to_html(float_format=brief)
            for s in self._sections()
        )


def plain(value: Any) -> Any:
    if isinstance(value, Result):
        value = {f.name: getattr(value, f.name) for f in fields(value) if f.repr}  # type: ignore[arg-type]
    elif isinstance(value, pd.DataFrame):
        value = value.reset_index().to_dict("records")
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is pd.NA or (isinstance(value, float) and not np.isfinite(value)):
        return None if pd.isna(value) else str(value)
    return value


def analyze(
    x: Any, *, families: Sequence[str] | None = None, n_resamples: int = 999, rng: Rng = 0
) -> Analysis:
    """Fit the families, estimate the indices, and say whether the tail is heavy.

    "heavy" means that over the observed range the tail falls as a power with index below 2.
    Values that are not finite are counted, and rule out "not-heavy".

    Parameters
    ----------
    x
        A noise dataset, analysed per step, batch size and layer; a 1-D sample; or noise vectors
        as (draw, coordinate), whose norms about their mean are analysed.
    families, n_resamples
        As in :func:`compare_fits`.
    rng
        The default is fixed, so that the same values give the same numbers.

    Examples
    --------
    >>> analyze(np.random.default_rng(0).standard_cauchy(1000), families=["t"]).verdict
    'heavy'
    """
    seed = as_seed(rng)

    def one(values: np.ndarray, vectors: Any) -> Analysis:
        return _analyse_sample(values, vectors, families, n_resamples, seed)

    if hasattr(x, "data_vars"):
        return _analyse_dataset(x, one, seed)
    if getattr(x, "ndim", 0) > 1 and any(
        dim in getattr(x, "dims", ()) for dim in (*_STAGES, "layer")
    ):
        raise ValueError("Pass the whole noise dataset, or one step and layer of it.")
    array = as_array(x, finite=False).squeeze()
    if array.ndim < 2:
        return one(array.ravel(), None)
    if array.ndim > 2:
        raise ValueError(
            f"Expected a sample, or noise vectors as (draw, coordinate); got shape {array.shape}."
        )
    finite = np.isfinite(array).all(1)
    vectors, norms = array[finite], np.full(len(array), np.inf)
    norms[finite] = np.linalg.norm(vectors - vectors.sum(0) / max(len(vectors), 1), axis=1)
    result = one(norms, vectors)
    return replace(
        result,
        notes=(
            f"The values are the norms of {len(array)} centred vectors of {array.shape[1]} "
            f"coordinates.",
            *result.notes,
        ),
    )


def _analyse_sample(
    values: np.ndarray, vectors: Any, families: Sequence[str] | None, n_resamples: int, seed: int
) -> Analysis:
    """``vectors`` is a dataset or an array that may hold the signed noise."""
    finite, notes = as_sample(values[np.isfinite(values)]), []
    n_nonfinite = len(values) - len(finite)
    if n_nonfinite:
        notes.append(f"{n_nonfinite} values are not finite; fits and indices describe the rest.")

    def attempt(compute: Callable[[], T]) -> T | None:
        try:
            result = compute()
        except UnusableSample as error:
            notes.append(str(error))
            return None
        notes.extend(getattr(result, "notes", ()))
        return result

    fits = compare_fits(finite, families, n_resamples=n_resamples, rng=seed)
    notes += fits.attrs["notes"]
    tail = attempt(lambda: tail_index(finite, rng=seed))
    signed, projected, gaussian = vectors, vectors, None
    if hasattr(vectors, "data_vars"):
        vectors = vectors.isel(draw=np.isfinite(values))
        signed = vectors.get("coordinate", vectors.get("projection"))
        projected = vectors if "projection" in vectors else None
    if n_resamples and (projected is not None or (vectors is not None and has_spectrum(vectors))):
        gaussian = attempt(lambda: gaussian_baseline(vectors, n_resamples=n_resamples, rng=seed))
    if signed is not None:
        signed = np.asarray(signed)[:, :: -(-signed.shape[1] // _MOST_COORDINATES)]
    elif is_signed(finite):
        signed = finite
    stable = None if signed is None else attempt(lambda: stable_index(signed, rng=seed))
    normality = None if projected is None else attempt(lambda: normality_test(projected, rng=seed))
    verdict = judge(finite, n_nonfinite)
    return Analysis(
        verdict.word,
        verdict.reason,
        len(finite),
        n_nonfinite,
        finite,
        fits,
        tail,
        stable,
        gaussian,
        normality,
        tuple(dict.fromkeys(notes)),
    )


def _row(verdict: Verdict, tail: TailIndex | None) -> dict[str, Any]:
    alpha, low, high = (np.nan,) * 3 if tail is None else (tail.alpha, *tail.ci)
    return {
        "verdict": verdict.word,
        "alpha": alpha,
        "alpha_low": low,
        "alpha_high": high,
        "reason": verdict.reason,
    }


def _layer_row(values: np.ndarray, seed: int) -> dict[str, Any]:
    finite, tail = values[np.isfinite(values)], None
    fault = "constant" if len(finite) else "not finite"
    verdict = Verdict("inconclusive", f"The layer's noise is {fault}.")
    try:
        verdict = judge(finite, len(values) - len(finite))
        tail = tail_index(finite, rng=seed)
    except UnusableSample:
        pass
    return _row(verdict, tail)


def _analyse_dataset(noise: Any, one: Callable[[np.ndarray, Any], Analysis], seed: int) -> Analysis:
    from sgnstats.store.schema import unpadded  # a plain sample does without xarray

    if "norm" not in noise:
        raise ValueError(
            f"A noise dataset has a variable 'norm'; this one has "
            f"{', '.join(map(str, noise.data_vars))}."
        )
    dims = [dim for dim in _STAGES if dim in noise["norm"].dims]
    stages = {}
    layers = {}
    for labels in product(*(noise[dim].values.tolist() for dim in dims)):
        place = dict(zip(dims, labels, strict=True))
        stage = unpadded(noise.sel(place))
        key = labels[0] if len(dims) == 1 else labels
        label = ", ".join(f"{dim.replace('_', ' ')} {value}" for dim, value in place.items())
        try:
            stages[key] = replace(one(stage["norm"].values, stage), label=label)
        except UnusableSample as error:
            stages[key] = _dead_stage(stage["norm"].values, label, error)
        if "layer_norm" in stage:
            for name, values in zip(
                stage["layer"].values.tolist(),
                stage["layer_norm"].transpose("layer", ...).values,
                strict=True,
            ):
                layers[(*labels, name) if dims else name] = _layer_row(values, seed)
    missing = _notes_on_missing_steps(noise.attrs)
    if not stages:
        raise ValueError(" ".join(["The dataset has no steps.", *missing]))
    live = [stage for stage in stages.values() if not stage.fits.empty]
    dead = [stage.reason for stage in stages.values() if stage.fits.empty]
    if not live:
        raise UnusableSample(" ".join([dead[0], *missing]))
    if len(dead) > _MOST_CAUSES:
        dead[_MOST_CAUSES:] = [f"Nor can {len(dead) - _MOST_CAUSES} more; the table has them."]
    rows = {key: _stage_row(stage) for key, stage in stages.items()}
    return replace(
        live[-1],
        notes=(*missing, *dead, *live[-1].notes),
        stages=stages if dims else {},
        table=pd.DataFrame.from_dict(rows, orient="index").rename_axis(dims) if dims else None,
        layers=pd.DataFrame.from_dict(layers, orient="index").rename_axis([*dims, "layer"])
        if layers
        else None,
    )


def _dead_stage(norms: np.ndarray, label: str, error: UnusableSample) -> Analysis:
    finite = norms[np.isfinite(norms)]
    n_nonfinite = len(norms) - len(finite)
    cause = str(error) if len(finite) else f"None of the {len(norms)} is finite."
    if len(finite) and n_nonfinite:
        cause += f" {n_nonfinite} more are not finite."
    return Analysis(
        verdict="inconclusive",
        reason=f"The norms{label and ' at '}{label} cannot be analysed. {cause}",
        n=len(finite),
        n_nonfinite=n_nonfinite,
        values=finite,
        fits=pd.DataFrame(index=pd.Index([], name="family"), columns=_FIT_COLUMNS),
        tail=None,
        stable=None,
        gaussian=None,
        normality=None,
        notes=(),
        label=label,
    )


def _stage_row(stage: Analysis) -> dict[str, Any]:
    rejected = stage.fits["rejected"].astype("boolean").fillna(True)
    return {
        **_row(Verdict(stage.verdict, stage.reason), stage.tail),
        "best_fit": next(iter(stage.fits.index), ""),
        "not_rejected": ", ".join(stage.fits.index[~rejected]),
        "gaussian_pvalue": np.nan if stage.gaussian is None else stage.gaussian.pvalue,
    }


def _notes_on_missing_steps(attrs: Mapping[str, Any]) -> list[str]:
    """What a recorder could not measure, and what could not be read from its folder."""
    causes = json.loads(attrs.get("failure_causes", "{}"))
    steps_by_cause = defaultdict(list)
    for step in _listed(attrs, "failed_steps"):
        steps_by_cause[causes.get(step, "")].append(step)
    groups = list(steps_by_cause.items())
    if len(groups) > _MOST_CAUSES:
        others = [step for _, steps in groups[_MOST_CAUSES:] for step in steps]
        groups[_MOST_CAUSES:] = [("The causes are in the attribute failure_causes.", others)]
    notes = [
        f"The measurement failed at {_named(steps)}. {cause}".strip() for cause, steps in groups
    ]
    if damaged := _listed(attrs, "damaged_steps"):
        notes.append(f"Left out, because the file is damaged: {_named(damaged)}.")
    return notes


def _listed(attrs: Mapping[str, Any], name: str) -> list[str]:
    return [step for step in str(attrs.get(name, "")).split(",") if step]


def _named(steps: list[str]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {', '.join(steps)}"
