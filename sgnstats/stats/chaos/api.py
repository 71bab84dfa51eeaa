"""``chaos_test``: are the entries of a random submatrix jointly independent?"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from sgnstats._checks import Rng, as_seed, choice, count
from sgnstats.stats.chaos import cautions, disjoint
from sgnstats.stats.chaos.effect import SquaredEffect, parts, squared_effect
from sgnstats.stats.chaos.features import rank_features
from sgnstats.stats.chaos.labels import as_labels
from sgnstats.stats.chaos.matrices import Source, is_symmetric, sources
from sgnstats.stats.chaos.moments import Shape, breakdown
from sgnstats.stats.chaos.null import null_law
from sgnstats.stats.results import Result
from sgnstats.stats.samples import UnusableSample, critical_value, monte_carlo_pvalue

METHODS = ("moments", "dhsic", "multivariance")
_MIN_ENTRIES = 20
_SKETCH = 4096  # entries by which chaos_rate sees whether seeds are copies of each other


@dataclass(frozen=True, repr=False, kw_only=True)
class ChaosTest(Result):
    """For a state_dict, ``table`` has a row per matrix, and the rest is that of ``matrix``."""

    pvalue: float  # for a state_dict, corrected for the number of matrices
    effect: float  # 0 under independence; about a low-rank signal's share of the variance
    ci: tuple[float, float]  # of the effect
    parts: dict[str, float]  # "rows", "columns", "low_rank" and "scale"
    matrix: str | None = None  # of a state_dict, the one with the strongest evidence
    method: str
    statistic: float
    n_samples: int  # entries; for the paper's protocol, submatrices in a split
    k: int
    tested: str  # "weights" or "increments", perhaps "given the labels"
    moved: float | None  # distance from the start, over the spread of the start's entries
    table: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()
    pvalues: np.ndarray = field(repr=False)  # of each split; the default method has one
    shape: tuple[int, int, int] = field(repr=False)  # replicas, rows, columns
    null_statistics: np.ndarray = field(repr=False)
    squared_effect: SquaredEffect = field(repr=False)
    sketch: np.ndarray = field(repr=False)  # the first feature at evenly spaced entries
    matrices: dict[str, "ChaosTest"] = field(default_factory=dict, repr=False)  # each one's test


@dataclass(frozen=True)
class _Options:
    increments: bool
    labels: Any
    k: int
    n_splits: int | None
    method: str
    n_resamples: int
    confidence: float
    seed: int


def chaos_test(
    weights: Any,
    *,
    initial: Any = None,
    increments: bool = False,
    labels: Any = None,
    k: int = 2,
    n_splits: int | None = None,
    method: str | None = None,
    n_resamples: int = 999,
    confidence: float = 0.95,
    rng: Rng = None,
) -> ChaosTest:
    """Test propagation of chaos, the joint independence of a matrix's entries, and measure its lack.

    Parameters
    ----------
    weights
        A matrix, a stack (replica, row, column), a path of ``graphon.sgd``, a run with
        ``keep_weights``, a model, a state_dict or checkpoint, or a list of those as replicas. A
        kernel (out, in, ...) of a state_dict is read as ``out`` rows, and three dimensions
        that end in two of 16 or more as a stack. Of a symmetric matrix, the
        entries above the diagonal are tested.
    initial
        The same before training. An independent start dilutes the dependence that training adds,
        so the result says how far the weights moved. A path or a run brings its own.
    increments
        Test ``weights - initial``.
    labels
        Each vertex's label, or a pair: the rows' labels and the columns'. The test is then of
        independence given the labels. Real labels with too few entries to a pair are grouped with
        their neighbours, which assumes that the entries' law changes smoothly with them.
    k
        The side of the submatrices. In an exchangeable array those of any side are independent
        exactly when those of side 2 are, so the default method is the same for every ``k``.
    n_splits
        For the paper's protocol, pair the groups of rows with those of columns in so many ways,
        which share no entry, and test the mean of their statistics. By default there are enough
        for 1,000 submatrices, and at most 16.
    method
        ``"moments"`` uses every entry, and is the default unless ``n_splits`` is given.
        ``"dhsic"`` is the paper's protocol: :func:`independence_test` on up to 2,000 submatrices
        that share no row or column. ``"multivariance"`` is the same with that statistic.
    n_resamples
        The least possible p-value is 1 / (1 + ``n_resamples``).
    confidence
        Of the effect's interval.

    Returns
    -------
    ChaosTest
        ``pvalue``, and ``effect`` with its interval ``ci`` and its ``parts``. The effect is the
        same for every method.

    Notes
    -----
    With ψ₁, ψ₂, ψ₃ the orthonormal polynomials of the entries' ranks, the effect is the root of
    Σ E[ψ(W₁₁) ψ(W₁₂) ψ(W₂₁) ψ(W₂₂)]. The test combines these four-cycle moments with those of two
    entries in a row and in a column. Its p-value comes from shuffling the entries, or above 5,000
    entries from the shuffles' limit law.

    Examples
    --------
    >>> g = np.random.default_rng(0)
    >>> signal = g.normal(size=(300, 1)) * g.normal(size=300)
    >>> result = chaos_test(g.normal(size=(300, 300)) + signal / 3, rng=0)
    >>> result.pvalue, round(result.effect, 1)
    (0.001, 0.1)
    """
    if method is None:
        method = "moments" if n_splits is None else "dhsic"
    if choice("method", method, METHODS) == "moments" and n_splits is not None:
        raise ValueError("n_splits belongs to method='dhsic'; 'moments' uses every entry.")
    critical_value(confidence)
    options = _Options(
        increments=increments,
        labels=labels,
        k=count("k", k, 2),
        n_splits=n_splits,
        method=method,
        n_resamples=count("n_resamples", n_resamples),
        confidence=confidence,
        seed=as_seed(rng),
    )
    found = sources(weights, initial)
    if increments and not any(source.before for source in found):
        raise ValueError("increments=True needs the weights before training, as initial=.")
    result = _test_layers(found, options) if found[0].is_layer else _test(found[0], options)
    if result.moved is None and result.pvalue > 0.05:
        note = "Without initial=, it is unknown whether the weights left an independent start."
        return replace(result, notes=(*result.notes, note))
    return result


def _test_layers(found: list[Source], options: _Options) -> ChaosTest:
    results = {}
    left_out = []
    for number, source in enumerate(found):
        try:
            results[source.name] = _test(source, options, stream=number)
        except UnusableSample as error:
            left_out.append(f"{source.name} is left out. {error}")
    if not results:
        raise UnusableSample(f"There is no matrix to test. {left_out[0]}")
    return _combined(results, left_out, options)


def _test(source: Source, options: _Options, stream: int = 0) -> ChaosTest:
    """Matrices need separate streams of resamples, since their largest statistic is used."""
    rng = np.random.default_rng([options.seed, stream])
    stack, moved, notes = _prepared(source, options.increments)
    n_replicas, height, width = stack.shape
    shape = Shape(n_replicas, height, width, is_symmetric(stack))
    _require_size(shape, options.k)
    labels = None
    if options.labels is not None:
        labels = as_labels(options.labels, stack.shape, shape.symmetric)
        if labels.is_grouped:
            notes.append(
                "Nearby labels were grouped, which assumes that the entries' law changes smoothly "
                "with them. If it jumps, give the classes as labels."
            )

    features = rank_features(stack, shape.symmetric, labels)
    if features.linked is not None:
        notes.append(
            "The replicas agree entry by entry, as the steps of one run or runs from one start do. "
            "They were shuffled together, and count for less than independent runs."
        )
    law = null_law(features, shape, rng)
    psi = features.observed()
    breakdowns = [breakdown(feature, shape) for feature in psi]
    observed = np.array([part.moments for part in breakdowns])
    squared = squared_effect(breakdowns, law)
    notes += cautions.on_dependence(psi, law.scores(observed), squared.effect)
    sketch = psi[0, 0].ravel()[:: height * width // _SKETCH + 1].copy()
    del psi

    # One row for each split: the statistic, and then its resamples.
    if options.method == "moments":
        n_samples = shape.n_entries
        splits = np.append(law.statistic(observed), law.draws(options.n_resamples, rng))[None]
    else:
        from sgnstats.stats.independence.joint_test import permuted_statistics

        if labels is not None:
            stack = disjoint.ranks_given(stack, labels, shape.symmetric, rng)
        samples = disjoint.submatrices(stack, options.k, shape.symmetric, options.n_splits, rng)
        n_samples = len(samples[0])
        splits = np.array(
            [permuted_statistics(s, options.method, options.n_resamples, rng) for s in samples]
        )
    statistics = splits.mean(0)
    tested = "increments" if options.increments else "weights"
    return ChaosTest(
        pvalue=_pvalue(statistics),
        effect=squared.effect,
        ci=squared.interval(options.confidence),
        parts=parts(breakdowns, law.mean),
        method=options.method,
        statistic=float(statistics[0]),
        n_samples=n_samples,
        k=options.k,
        tested=tested + " given the labels" * (labels is not None),
        moved=moved,
        notes=tuple(notes),
        pvalues=np.array([_pvalue(split) for split in splits]),
        shape=(n_replicas, height, width),
        null_statistics=statistics[1:],
        squared_effect=squared,
        sketch=sketch,
    )


def _pvalue(statistics: np.ndarray) -> float:
    """Of the first among the others. Products in float32 leave true ties up to 1e-4 apart."""
    return monte_carlo_pvalue(statistics[0] - 1e-4 * abs(statistics[0]), statistics[1:])


def _prepared(source: Source, increments: bool) -> tuple[np.ndarray, float | None, list[str]]:
    """The stack to test, how far the weights moved, and what to say of that."""
    after, before = source.stacks()
    if before is None:
        if increments:
            raise UnusableSample("initial lacks it.")
        return after, None, []
    change = after - before
    distance = float(np.sqrt(np.mean(np.square(change))))
    if increments and not distance:
        raise UnusableSample("The increments are constant: the weights equal their start.")
    moved = distance / float(before.std()) if np.ptp(before) else np.inf
    notes = cautions.on_start(after, before, moved, increments, source.rounding)
    return change if increments else after, moved, notes


def _require_size(shape: Shape, k: int) -> None:
    side = 2 * k if shape.symmetric else k
    size = f"A {'symmetric ' * shape.symmetric}{shape.height} × {shape.width} matrix"
    if min(shape.height, shape.width) < side:
        raise UnusableSample(f"{size} is too small: k = {k} needs {side} rows and columns.")
    if shape.n_entries < _MIN_ENTRIES:
        raise UnusableSample(
            f"{size} is too small: {_MIN_ENTRIES} entries are needed. Add replicas."
        )


def _combined(results: dict[str, ChaosTest], left_out: list[str], options: _Options) -> ChaosTest:
    corrected = _corrected(list(results.values()), options)
    rows = [
        {
            "shape": " × ".join(map(str, result.shape[result.shape[0] == 1 :])),
            "pvalue": result.pvalue,
            "corrected": adjusted,
            "effect": result.effect,
            "low": result.ci[0],
            "high": result.ci[1],
            **result.parts,
            "statistic": result.statistic,
            "n_samples": result.n_samples,
            "moved": result.moved,
        }
        for result, adjusted in zip(results.values(), corrected, strict=True)
    ]
    table = pd.DataFrame(rows, pd.Index(results, name="matrix"))
    strongest = min(results, key=lambda name: (results[name].pvalue, -results[name].statistic))
    notes = [f"{name}: {note}" for name, result in results.items() for note in result.notes]
    return replace(
        results[strongest],
        pvalue=float(corrected.min()),
        matrix=strongest,
        table=table,
        notes=(*left_out, *notes),
        matrices=results,
    )


def _corrected(results: list[ChaosTest], options: _Options) -> np.ndarray:
    """P-values that allow for the number of matrices.

    The default statistic has one scale for all, so each is set against the largest under
    independence (Westfall and Young 1993). Unlike Holm's, this can reject among hundreds.
    """
    if options.method != "moments":
        from statsmodels.stats.multitest import multipletests

        return multipletests([result.pvalue for result in results], method="holm")[1]
    largest = np.max([result.null_statistics for result in results], axis=0)
    return np.array([_pvalue(np.append(result.statistic, largest)) for result in results])
