"""``chaos_rate``: how fast the dependence between entries falls with width."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from sgnstats._checks import Rng, as_seed, positive
from sgnstats.stats.chaos.api import ChaosTest, chaos_test
from sgnstats.stats.chaos.cautions import BARELY
from sgnstats.stats.chaos.effect import SquaredEffect, mean_over_layers, mean_over_seeds
from sgnstats.stats.chaos.matrices import seeds_of
from sgnstats.stats.chaos.power_law import NO_FIT, fit_power_law
from sgnstats.stats.results import Result
from sgnstats.stats.samples import UnusableSample

_CLEAR = 4.0  # standard errors under independence, which some width's effect must pass


@dataclass(frozen=True, repr=False, kw_only=True)
class ChaosRate(Result):
    """effect ≈ prefactor × width^exponent. For state_dicts, of the matrices' root mean square."""

    exponent: float  # NaN if no width shows an effect
    ci: tuple[float, float]  # of the exponent; infinite where the data set no bound
    prefactor: float
    verdict: str  # the dependence "falls", "grows", is "flat", "unresolved" or "absent"
    tested: str
    table: pd.DataFrame  # by width: the effect over the seeds, its interval, and perhaps moved
    layers: pd.DataFrame | None = None  # by matrix of a state_dict: the exponent, and its interval
    notes: tuple[str, ...] = ()
    seed_effects: dict[float, list[float]] = field(repr=False)
    matrices: dict[str, "ChaosRate"] = field(default_factory=dict, repr=False)  # each one's rate


def chaos_rate(
    weights: Mapping[float, Any],
    *,
    initial: Mapping[float, Any] | None = None,
    increments: bool = False,
    labels: Mapping[float, Any] | None = None,
    confidence: float = 0.95,
    rng: Rng = None,
) -> ChaosRate:
    """Fit effect ≈ prefactor × width^exponent to the effects of :func:`chaos_test`.

    Parameters
    ----------
    weights
        By width, whatever :func:`chaos_test` takes, or its results. A list or a stack holds seeds:
        each is measured apart, and their spread enters the intervals.
    initial, labels
        By width, as in :func:`chaos_test`.

    Returns
    -------
    ChaosRate
        ``exponent`` and ``ci``. The ``verdict`` is ``"flat"`` if the interval lies within ±0.1,
        else ``"falls"`` or ``"grows"`` if it leaves out 0, else ``"unresolved"``; it is ``"absent"``
        if no width shows an effect. :func:`sgnstats.plot.chaos_rate` draws it.

    Examples
    --------
    >>> g = np.random.default_rng(0)
    >>> def planted(n):  # the signal's share of the variance is about 10 / n
    ...     signal = g.normal(size=(5, n, 1)) * g.normal(size=(5, 1, n))
    ...     return (10 / n) ** 0.5 * signal + (1 - 10 / n) ** 0.5 * g.normal(size=(5, n, n))
    >>> rate = chaos_rate({n: planted(n) for n in (128, 256, 512)}, rng=0)
    >>> round(rate.exponent), rate.verdict
    (-1, 'falls')
    """
    if not isinstance(weights, Mapping) or len(weights) < 2:
        raise ValueError(
            "chaos_rate needs two or more widths, as in {32: w32, 64: w64, 128: w128}."
        )
    for width in weights:
        positive("A width", width)
    for role, given in (("initial", initial), ("labels", labels)):
        if given is not None and not (isinstance(given, Mapping) and set(weights) <= set(given)):
            raise ValueError(f"{role} must map each width to its own, as weights does.")
    seed = as_seed(rng)
    tests = {}
    for width in sorted(weights):
        options = {
            "increments": increments,
            "labels": None if labels is None else labels[width],
            "n_resamples": 1,  # only the effects are used
            "rng": seed,
        }
        try:
            tests[width] = _tests(weights[width], initial and initial[width], options)
        except ValueError as error:
            raise type(error)(f"At width {width}: {error}") from None
    return _rate_of_tests(tests, confidence)


def _tests(weights: Any, initial: Any, options: dict[str, Any]) -> list[ChaosTest]:
    given = weights if isinstance(weights, list | tuple) else [weights]
    if given and all(isinstance(test, ChaosTest) for test in given):
        return list(given)
    ends = seeds_of(weights)
    starts = [None] if initial is None else seeds_of(initial)
    if len(starts) not in (1, len(ends)):
        raise ValueError(f"There are {len(ends)} seeds, and {len(starts)} starts in initial.")
    starts *= len(ends) // len(starts)
    return [
        chaos_test(end, initial=start, **options) for end, start in zip(ends, starts, strict=True)
    ]


def _rate_of_tests(tests: dict[float, list[ChaosTest]], confidence: float) -> ChaosRate:
    every = [test for seeds in tests.values() for test in seeds]
    kinds = {(test.tested, bool(test.matrices)) for test in every}
    if len(kinds) > 1:
        raise ValueError("Every width must be tested alike: all arrays or all state_dicts.")
    ((tested, has_layers),) = kinds
    if not has_layers:
        estimates = {width: _estimates(seeds) for width, seeds in tests.items()}
        return _with_movement(rate_of_estimates(estimates, tested, confidence), tests)

    names = list(dict.fromkeys(name for test in every for name in test.matrices))
    shared = [name for name in names if all(name in test.matrices for test in every)]
    if not shared:
        raise UnusableSample("No matrix has the same name at every width.")
    matrices = {
        name: _rate_of_tests(
            {w: [test.matrices[name] for test in seeds] for w, seeds in tests.items()}, confidence
        )
        for name in shared
    }
    estimates = {}
    for width, seeds in tests.items():
        by_layer = [_estimates([test.matrices[name] for test in seeds]) for name in shared]
        estimates[width] = [mean_over_layers(layers) for layers in zip(*by_layer, strict=True)]
    whole = rate_of_estimates(estimates, tested, confidence)
    layers = pd.DataFrame(
        [[rate.exponent, *rate.ci, rate.verdict] for rate in matrices.values()],
        pd.Index(shared, name="matrix"),
        ["exponent", "low", "high", "verdict"],
    )
    notes = (
        *whole.notes,
        *(f"{name} is left out: not every run has it." for name in names if name not in shared),
        *(f"{name}: {note}" for name, rate in matrices.items() for note in rate.notes),
    )
    return replace(whole, layers=layers, matrices=matrices, notes=notes)


def _estimates(seeds: list[ChaosTest]) -> list[SquaredEffect]:
    """S seeds whose entries have the correlation ρ count as S / (1 + (S - 1) ρ)."""
    if len({test.shape[1:] for test in seeds}) > 1:
        raise ValueError("The seeds of one width must have one shape.")
    sketches = np.array([test.sketch for test in seeds], float)
    inflation = np.square(sketches.sum(0)).sum() / max(np.square(sketches).sum(), 1e-12)
    if inflation < 1 + _CLEAR * np.sqrt(2 / sketches.shape[1]):
        inflation = 1
    return [
        replace(
            estimate,
            null_variance=estimate.null_variance * inflation,
            extra_variance=estimate.extra_variance * inflation,
            degrees=estimate.degrees / inflation,
            gaussian_error=estimate.gaussian_error * inflation**0.5,
        )
        for estimate in (test.squared_effect for test in seeds)
    ]


def _with_movement(rate: ChaosRate, tests: dict[float, list[ChaosTest]]) -> ChaosRate:
    if any(test.moved is None for seeds in tests.values() for test in seeds):
        return rate
    moved = [np.mean([test.moved or 0 for test in seeds]) for seeds in tests.values()]
    notes = rate.notes
    if rate.tested.startswith("weights") and moved[-1] < min(BARELY, moved[0] * 0.8):
        notes += ("Wide nets moved less, so their start dilutes more of what training added.",)
    elif rate.tested.startswith("weights") and rate.verdict == "absent" and moved[-1] < BARELY:
        notes += ("The weights barely left their start. Test the increments too.",)
    return replace(rate, table=rate.table.assign(moved=moved), notes=notes)


def rate_of_estimates(
    estimates: Mapping[float, Sequence[SquaredEffect]], tested: str, confidence: float = 0.95
) -> ChaosRate:
    """From each width's seeds."""
    means = {width: mean_over_seeds(seeds) for width, seeds in estimates.items()}
    # The root of pure noise falls as 1 / width, and must not pass for a rate.
    is_present = any(mean.value > _CLEAR * mean.null_variance**0.5 for mean in means.values())
    law = fit_power_law(means, confidence) if is_present else NO_FIT
    notes = []
    if not is_present:
        notes.append("No width shows a clear effect, so there is no rate to fit.")
    if law.misfit_pvalue < 0.05:
        notes.append(
            "The effects do not follow one power of the width. The exponent is their average "
            "slope, and its interval is widened by their scatter."
        )
    table = pd.DataFrame(
        [[m.effect, *m.interval(confidence), len(estimates[w])] for w, m in means.items()],
        pd.Index(means, name="width"),
        ["effect", "low", "high", "n_seeds"],
    )
    return ChaosRate(
        exponent=law.exponent,
        ci=law.ci,
        prefactor=law.prefactor,
        verdict=_verdict(*law.ci),
        tested=tested,
        table=table,
        notes=tuple(notes),
        seed_effects={w: [seed.effect for seed in seeds] for w, seeds in estimates.items()},
    )


def _verdict(low: float, high: float) -> str:
    if np.isnan(low):
        return "absent"
    if low > -0.1 and high < 0.1:
        return "flat"
    if high < 0:
        return "falls"
    return "grows" if low > 0 else "unresolved"
