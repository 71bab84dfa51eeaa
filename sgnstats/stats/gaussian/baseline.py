"""Is the noise Gaussian? The law that its norm would then have, and tests on projections."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import linalg, stats

from sgnstats._checks import Rng, as_seed, count
from sgnstats.stats import labelled, serial
from sgnstats.stats.fits import goodness
from sgnstats.stats.fits.qq import QQ, band
from sgnstats.stats.gaussian.chi_square_sum import GaussianNorm
from sgnstats.stats.results import Result
from sgnstats.stats.samples import (
    MIN_VALUES,
    UnusableSample,
    as_array,
    as_sample,
    monte_carlo_pvalue,
)

_COMPONENTS = 16  # principal components that the rotation test looks at


@dataclass(frozen=True, repr=False)
class GaussianBaseline(Result):
    dist: GaussianNorm = field(repr=False)  # of the norm, if the noise were Gaussian
    norms: np.ndarray = field(repr=False)  # those observed, one per block
    covariance: str  # "exact" or "estimated"
    effective_rank: float
    statistic: float  # Anderson-Darling
    pvalue: float  # NaN if the draws trend or wander slowly
    n: int
    notes: tuple[str, ...]

    def qq_points(
        self, *, confidence: float = 0.95, n_resamples: int | None = None, rng: Rng = 0
    ) -> QQ:
        """Quantiles against the baseline. The band takes the covariance as known."""
        return band(
            "gaussian",
            self.dist,
            self.norms,
            None,
            confidence,
            n_resamples,
            rng,
            list(self.notes),
            withheld=bool(np.isnan(self.pvalue)),
        )


@dataclass(frozen=True, repr=False)
class NormalityTest(Result):
    test: str
    pvalue: float  # of all directions being normal: the smallest corrected p-value
    n_directions: int
    n_rejected: int  # after the correction; 0 where the p-values are NaN
    share_rejected: float  # before it; about `level` for Gaussian noise
    correction: str
    pvalues: np.ndarray = field(repr=False)
    corrected: np.ndarray = field(repr=False)
    notes: tuple[str, ...]


def _vectors(x: Any) -> np.ndarray:
    projections = labelled.variable(x, "projection")
    if projections is None:
        raise UnusableSample(
            "This needs signed noise. Capture with n_projections=, or with spectrum=True for the "
            "Gaussian baseline."
        )
    vectors = as_array(projections)
    vectors = vectors[:, None] if vectors.ndim == 1 else vectors
    if vectors.ndim != 2 or len(vectors) < MIN_VALUES:
        raise ValueError(
            f"Expected one step's noise as (draw, coordinate) with at least {MIN_VALUES} draws, "
            f"got shape {vectors.shape}."
        )
    if not np.ptp(vectors, axis=0).any():
        raise UnusableSample("The noise is constant.")
    return vectors


def gaussian_baseline(
    x: Any, *, n_resamples: int = 999, block_size: int | None = None, rng: Rng = None
) -> GaussianBaseline:
    """The law of the norm if the noise were Gaussian with its own covariance, and a test of it.

    This, and not a chi² law, is what Gaussian noise looks like in a QQ plot.

    ``x`` is one step of a noise dataset, or noise vectors as (draw, coordinate). With a
    ``spectrum`` the covariance is exact, and the norms are tested against the law. Otherwise it
    is estimated from the vectors or the projections. The test then conditions on the estimate:
    it compares the norms within the leading principal components with those of random rotations
    of the draws, which Gaussian noise does not notice.
    """
    n_resamples = count("n_resamples", n_resamples)
    seed = as_seed(rng)
    variances = labelled.exact_variances(x)
    if variances is None:
        vectors = _vectors(x)
        whole_norms = as_sample(x) if labelled.is_dataset(x) else None
        return _estimated(vectors, whole_norms, n_resamples, block_size, seed)
    norms = as_sample(x)
    law = GaussianNorm(variances)
    observed = float(goodness.statistic("ad", law.log_tails(np.sort(norms))))
    null = goodness.null_statistics(law, (), "ad", len(norms), n_resamples, seed)
    rank = float(variances.sum() ** 2 / (variances @ variances))
    return GaussianBaseline(
        law, norms, "exact", rank, observed, monte_carlo_pvalue(observed, null), len(norms), ()
    )


def _independent_draws(
    vectors: np.ndarray, block_size: int | None
) -> tuple[slice, serial.Dependence]:
    """One draw of each block; or all, if no test is valid and they are only described."""
    summaries = np.linalg.norm(vectors, axis=1), vectors.sum(1)
    dependence = serial.strongest([serial.dependence(v, block_size) for v in summaries])
    return slice(None, None, 1 if dependence.obstacle else dependence.block), dependence


def _estimated(
    vectors: np.ndarray,
    whole_norms: np.ndarray | None,
    n_resamples: int,
    block_size: int | None,
    seed: int,
) -> GaussianBaseline:
    used, dependence = _independent_draws(vectors, block_size)
    vectors = vectors[used] - vectors[used].mean(0)
    n, width = vectors.shape
    left, singular, _ = linalg.svd(vectors, full_matrices=False)
    variances = singular**2 / n
    # The sample overstates tr Σ². This estimate of it is unbiased for Gaussian noise.
    trace = variances.sum()
    m = n - 1
    square = max(
        m**2 / ((m - 1) * (m + 2)) * (variances @ variances - trace**2 / m), trace**2 / width
    )
    if whole_norms is None:
        norms = np.linalg.norm(vectors, axis=1)
        shrink = square / (variances @ variances)
        law = GaussianNorm(variances * shrink, np.full(len(variances), 1 / shrink))
        rank = trace**2 / square
    else:
        # Random directions u and v have E (u'Σv)² / (E u'Σu)² = tr Σ² / (tr Σ)².
        if width < 2:
            raise UnusableSample("Estimating the covariance takes at least 2 projections.")
        own = np.mean(vectors**2, axis=0)
        across = (variances @ variances - own @ own) / (trace**2 - own @ own)
        norms = whole_norms[used]
        rank = 1 / max(across - 1 / m, 0.1 / m)
        law = GaussianNorm(np.array([np.mean(norms**2) / rank]), np.array([rank]))
    k = min(_COMPONENTS, n // 4, np.count_nonzero(singular > 1e-8 * singular[0]))
    leading = GaussianNorm(variances[:k])
    generator = np.random.default_rng(seed)

    def statistic(basis: np.ndarray) -> np.ndarray:
        lengths = np.sqrt(basis**2 @ variances[:k] * basis.shape[-2])
        return goodness.statistic("ad", leading.log_tails(np.sort(lengths)))

    observed = float(statistic(left[:, :k]))
    size = min(n, goodness.MAX_RESAMPLE_SIZE)
    null = []
    for start in range(0, n_resamples, 16):
        normal = generator.standard_normal((min(16, n_resamples - start), size, k))
        normal -= normal.mean(1, keepdims=True)
        null.append(statistic(normal @ np.linalg.inv(np.linalg.cholesky(normal.mT @ normal)).mT))
    notes = [f"The covariance is estimated; the test is on the {k} leading principal components."]
    notes += dependence.notes("one value is used in each block")
    pvalue = np.nan if dependence.obstacle else monte_carlo_pvalue(observed, np.concatenate(null))
    return GaussianBaseline(law, norms, "estimated", float(rank), observed, pvalue, n, tuple(notes))


def normality_test(
    x: Any,
    *,
    n_projections: int = 100,
    level: float = 0.05,
    correction: str = "holm",
    block_size: int | None = None,
    rng: Rng = None,
) -> NormalityTest:
    """Test the normality of the noise along many directions, corrected for their number.

    ``x`` is one step of a noise dataset with projections, or noise vectors as (draw, coordinate),
    which are projected on ``n_projections`` random directions. The test is Shapiro-Wilk up to
    5,000 draws, and D'Agostino's K² beyond. ``correction`` is a method of statsmodels'
    ``multipletests``. Correlated directions make the corrected test conservative.
    """
    from statsmodels.stats.multitest import multipletests

    vectors = _vectors(x)
    used, dependence = _independent_draws(vectors, block_size)
    vectors = vectors[used]
    if not labelled.is_dataset(x) and vectors.shape[1] > 1:
        shape = vectors.shape[1], count("n_projections", n_projections)
        vectors = vectors @ np.random.default_rng(as_seed(rng)).standard_normal(shape)
    vectors = (vectors - vectors.mean(0)) / np.ptp(vectors, axis=0)
    name, test = (
        ("Shapiro-Wilk", stats.shapiro)
        if len(vectors) <= 5000
        else ("D'Agostino", stats.normaltest)
    )
    groups = np.array_split(
        vectors.T, min(vectors.shape[1], 1 + vectors.size // 2**18)
    )  # for the cache
    pvalues = np.concatenate([test(np.ascontiguousarray(group), axis=1).pvalue for group in groups])
    rejected, corrected, _, _ = multipletests(pvalues, level, correction)
    share_rejected = float(np.mean(pvalues <= level))
    if dependence.obstacle:
        pvalues[:] = np.nan
        corrected[:] = np.nan
        rejected[:] = False
        share_rejected = np.nan
    notes = tuple(dependence.notes("one value is used in each block"))
    return NormalityTest(
        name,
        float(corrected.min()),
        len(pvalues),
        int(rejected.sum()),
        share_rejected,
        correction,
        pvalues,
        corrected,
        notes,
    )
