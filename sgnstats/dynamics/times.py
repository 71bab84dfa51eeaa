"""Escape and hitting times, with the paths that met the step limit censored, and their growth."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import optimize

from sgnstats.stats.labelled import is_dataset
from sgnstats.stats.results import Result
from sgnstats.stats.samples import as_array, critical_value

# The log of the median time, given n and the parameters.
_LAWS: dict[str, tuple[str, Callable[..., np.ndarray]]] = {
    "n": ("a n", lambda n, a: np.log(np.maximum(a * n, 1e-300))),
    "n log n": (
        "n (a log n + b)",
        lambda n, a, b: np.log(np.maximum(n * (a * np.log(n) + b), 1e-300)),
    ),
    "n^2": ("a n²", lambda n, a: np.log(np.maximum(a * n**2, 1e-300))),
    "exponential": ("exp(a n + b)", lambda n, a, b: a * n + b),
}
_PENALTY = 4  # per parameter: a second one must be significant at about 5%


@dataclass(frozen=True, repr=False)
class HittingTime(Result):
    """In steps. A quantile that the step limit hides is infinite."""

    median: float
    ci: tuple[float, float]  # for the median
    mean: float  # NaN if any path is censored
    mean_error: float  # its standard error
    n_paths: int
    n_censored: int
    longest: float
    survival: pd.DataFrame = field(repr=False)  # Kaplan-Meier: the share still running, by step


def hitting_time(
    paths: Any, stopped: ArrayLike | None = None, *, confidence: float = 0.95
) -> HittingTime:
    """Summarise when paths stopped. ``paths`` is a simulation's result, or times with ``stopped``."""
    from statsmodels.duration.survfunc import SurvfuncRight

    if is_dataset(paths):
        paths, stopped = paths["n_steps"], paths["stopped"]
    times, z = as_array(paths, "times"), critical_value(confidence)
    ended = np.ones(times.shape, bool) if stopped is None else np.asarray(stopped, bool)
    if times.ndim != 1 or len(times) < 2 or ended.shape != times.shape or times.min() < 0:
        raise ValueError(
            "Give at least 2 times that are not negative, and one stopped flag for each."
        )
    curve = pd.DataFrame({"survival": [], "error": []}, pd.Index([], name="step"))
    if ended.any():
        estimate = SurvfuncRight(times, ended)
        columns = {"survival": estimate.surv_prob, "error": np.nan_to_num(estimate.surv_prob_se)}
        curve = pd.DataFrame(columns, pd.Index(estimate.surv_times, name="step"))

    def first_below(margin: float) -> float:  # Brookmeyer and Crowley's interval
        reached = curve.index[curve["survival"] + margin * curve["error"] <= 0.5 + 1e-12]
        return float(reached[0]) if len(reached) else np.inf

    mean, error = (
        (times.mean(), times.std(ddof=1) / np.sqrt(len(times))) if ended.all() else (np.nan, np.nan)
    )
    ci = min(first_below(-z), float(times.max())), first_below(z)
    return HittingTime(
        first_below(0),
        ci,
        float(mean),
        float(error),
        len(times),
        int((~ended).sum()),
        float(times.max()),
        curve,
    )


def fit_scaling(runs: Any, *, confidence: float = 0.95) -> pd.DataFrame:
    """Compare laws for the growth of the median time with n: n, n log n, n² and exponential.

    ``runs`` are simulations at three or more sizes, or a mapping from n to what
    :func:`hitting_time` takes or gives. The log medians are fitted by weighted least squares. A
    size whose median lies past the step limit counts against a law only if the law stays below
    that limit. Rows come best first by ``score``, the ``chi2`` plus 4 per parameter. The interval
    of ``a`` is widened by the lack of fit.
    """
    pairs = list(runs.items()) if isinstance(runs, Mapping) else [(r.attrs["n"], r) for r in runs]
    n = np.array([size for size, _ in pairs], float)
    found = [r if isinstance(r, HittingTime) else hitting_time(r) for _, r in pairs]
    hidden = np.array([np.isinf(t.median) for t in found], bool)
    if len(np.unique(n[~hidden])) < 3 or min(t.ci[0] for t in found) <= 0:
        raise ValueError(
            "A scaling law needs positive median times, within the step limit, at 3 or more sizes."
        )
    y = np.log([t.longest if h else t.median for t, h in zip(found, hidden, strict=True)])
    low, high = np.log([t.ci for t in found]).T
    error = np.maximum(np.where(np.isinf(high), y - low, (high - low) / 2) / 1.96, 1e-3)
    error[hidden] = np.median(error[~hidden])
    seen = ~hidden
    guesses = {
        "n": [np.exp(np.mean(y - np.log(n)))],
        "n log n": [0, np.exp(np.mean(y - np.log(n)))],
        "n^2": [np.exp(np.mean(y - 2 * np.log(n)))],
        "exponential": np.polyfit(n[seen], y[seen], 1),
    }
    rows = {}
    for name, (formula, law) in _LAWS.items():

        def residuals(p: np.ndarray, law: Callable[..., np.ndarray] = law) -> np.ndarray:
            gaps = (y - law(n, *p)) / error
            return np.where(hidden, np.maximum(gaps, 0), gaps)

        fitted = optimize.least_squares(
            residuals, guesses[name], jac="3-point", x_scale="jac", diff_step=1e-6
        )
        p, chi2 = fitted.x, 2 * fitted.cost
        variance = np.linalg.pinv(fitted.jac.T @ fitted.jac)[0, 0] * max(
            1, chi2 / (seen.sum() - len(p))
        )
        margin = critical_value(confidence) * np.sqrt(variance)
        rows[name] = {
            "formula": formula,
            "a": p[0],
            "a_low": p[0] - margin,
            "a_high": p[0] + margin,
            "b": p[1] if len(p) > 1 else np.nan,
            "chi2": chi2,
            "score": chi2 + _PENALTY * len(p) if p[0] > 0 else np.inf,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("law").sort_values("score")
