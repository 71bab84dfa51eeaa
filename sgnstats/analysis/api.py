"""``analyze``: sort out what was passed, and analyse each of its stages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from sgnstats._checks import Rng, as_seed
from sgnstats.analysis import gaps
from sgnstats.analysis.result import Analysis
from sgnstats.analysis.rows import TABLE_COLUMNS
from sgnstats.analysis.sample import Analyst, dead_stage
from sgnstats.stats import labelled
from sgnstats.stats.samples import MIN_VALUES, UnusableSample, as_array


def analyze(
    x: Any, *, families: Sequence[str] | None = None, n_resamples: int = 999, rng: Rng = 0
) -> Analysis:
    """Say whether the tail is heavy, estimate its index, and fit families of laws.

    "heavy" means that over the observed range the tail falls as a power with index below 2, and
    that no lognormal or Weibull law explains it. Values that are not finite are counted, and rule
    out "not-heavy".

    Of a noise dataset, the verdict and the tail index come from the examples' gradient norms, and
    the fits from the draws. Of a log with a trend, all come from the values about that trend.

    Parameters
    ----------
    x
        A noise dataset, analysed per step, batch size and layer; a 1-D sample or log; a mapping
        from the names of runs to their logs; or noise vectors as (draw, coordinate).
    families, n_resamples
        As in :func:`compare_fits`.
    rng
        The default is fixed, so that the same values give the same numbers.

    Examples
    --------
    >>> analyze(np.random.default_rng(0).standard_cauchy(1000), families=["t"]).verdict
    'heavy'
    """
    analyst = Analyst(families=families, n_resamples=n_resamples, seed=as_seed(rng))
    if labelled.is_dataset(x):
        return _of_dataset(x, analyst)
    if isinstance(x, Mapping) and "norm" not in x:
        return _of_runs(x, analyst)
    dims = labelled.dims_of(x)
    if len(dims) > 1 and not set(dims).isdisjoint((*labelled.STAGES, "layer")):
        raise ValueError("Pass the whole noise dataset, or one step and layer of it.")
    if dims == ("example",):
        return analyst.of_examples(as_array(x.dropna("example"), finite=False))
    analysis = _of_array(x, analyst)
    if dims == ("draw",):
        note = "Draws may reuse examples, which hides a heavy tail. Pass the whole noise dataset."
        return replace(analysis, notes=(note, *analysis.notes))
    return analysis


def _of_array(x: Any, analyst: Analyst) -> Analysis:
    array = as_array(x, finite=False).squeeze()
    if array.ndim > 2:
        raise ValueError(
            f"Expected a sample, or noise vectors as (draw, coordinate); got shape {array.shape}."
        )
    if array.ndim < 2:
        return analyst.of_log(array.ravel())
    is_counter = (np.diff(array, axis=0) > 0).all(0) & (array == array.round()).all(0)
    if len(array) >= MIN_VALUES and is_counter.any():
        raise ValueError(
            f"Column {is_counter.argmax() + 1} counts steps, so these are no noise vectors. Pass "
            "the column of the norms alone."
        )
    return analyst.of_vectors(array)


def _of_runs(runs: Mapping[Any, Any], analyst: Analyst) -> Analysis:
    if not runs:
        raise ValueError("The mapping holds no run.")
    stages = {}
    for name, values in runs.items():
        label = f"run {name}"
        try:
            stages[name] = replace(_of_array(values, analyst), label=label)
        except UnusableSample as error:
            stages[name] = dead_stage(as_array(values, finite=False).ravel(), label, error)
    return _joined(stages, ["run"], [])


def _of_dataset(noise: Any, analyst: Analyst) -> Analysis:
    from sgnstats.store.schema import unpadded  # a plain sample does without xarray

    if "norm" not in noise:
        raise ValueError(
            f"A noise dataset has a variable 'norm'; this one has "
            f"{', '.join(map(str, noise.data_vars))}."
        )
    dims = [dim for dim in labelled.STAGES if dim in noise["norm"].dims]
    stages = {}
    layers = {}
    for labels in product(*(noise[dim].values.tolist() for dim in dims)):
        place = dict(zip(dims, labels, strict=True))
        stage = unpadded(noise.sel(place))
        key = labels[0] if len(dims) == 1 else labels
        label = ", ".join(f"{dim.replace('_', ' ')} {value}" for dim, value in place.items())
        try:
            stages[key] = replace(analyst.of_stage(stage), label=label)
        except UnusableSample as error:
            stages[key] = dead_stage(stage["norm"].values, label, error)
        for name, row in analyst.layer_rows(stage).items():
            layers[(*labels, name) if dims else name] = row
    missing = gaps.notes_on_missing_steps(noise.attrs)
    if not stages:
        raise ValueError(" ".join(["The dataset has no steps.", *missing]))
    analysis = _joined(stages, dims, missing)
    return replace(analysis, layers=_table(layers, [*dims, "layer"]) if layers else None)


def _joined(stages: dict[Any, Analysis], dims: list[str], missing: list[str]) -> Analysis:
    """The last stage that has noise, with all the stages and their table."""
    live = [stage for stage in stages.values() if stage.tail_sample]
    dead = [stage.reason for stage in stages.values() if not stage.tail_sample]
    if not live:
        raise UnusableSample(" ".join([dead[0], *missing]))
    last = replace(live[-1], notes=(*missing, *gaps.shortened(dead), *live[-1].notes))
    if not dims:
        return last
    rows = {key: stage.row() for key, stage in stages.items()}
    return replace(last, stages=stages, table=_table(rows, dims)[TABLE_COLUMNS])


def _table(rows: dict[Any, dict[str, Any]], dims: list[str]) -> pd.DataFrame:
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(dims)
    return table.astype({"n_tail": "Int64", "n_half": "Int64"})
