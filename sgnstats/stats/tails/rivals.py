"""Laws of finite variance that can pass for a power law over several decades."""

import numpy as np
from scipy import special, stats

from sgnstats.stats.fits import goodness
from sgnstats.stats.fits.fitting import FAMILIES

_RIVALS = {"lognormal": "lognormal", "weibull": "Weibull"}
# The 1% point of Anderson-Darling with fitted parameters is 1.035 for the normal law and 1.038 for
# the extreme-value law (D'Agostino and Stephens 1986, "Goodness-of-fit techniques", chapter 4).
_CRITICAL_AD = 1.04
# A larger sample would reject a law for a misfit in its body that says nothing of the tail.
_MOST_COUNTED = 1000
_SHORTFALL = 0.95  # of a lognormal's mean log-excess
_ENDS_LEVEL = 0.005
_REFITS = 12  # after each, the values that are not trusted are filled in again


def fitting_law(ascending: np.ndarray, n_tail: int, block: int, n_trimmed: int = 0) -> str:
    """The name of a law that fits the whole sample, its ends included, or nothing.

    ``block`` values count as one independent value. The ``n_trimmed`` smallest are not trusted,
    and are given the law's own quantiles.
    """
    n = len(ascending)
    n_counted = min(n / block, _MOST_COUNTED)
    misfits = {}
    for name, title in _RIVALS.items():
        family = FAMILIES[name]
        rows = ascending[None].copy()
        parameters = family.fit(rows)
        for _ in range(_REFITS if n_trimmed else 0):
            levels = (np.arange(n_trimmed) + 0.5) / n
            rows[0, :n_trimmed] = np.minimum(family.ppf(levels, parameters), rows[0, n_trimmed])
            parameters = family.fit(rows)
        log_tails = family.log_tails(rows, parameters)
        misfit = float(goodness.statistic("ad", log_tails)[0]) * n_counted / n
        if misfit < _CRITICAL_AD and _ends_fit(log_tails[1][0], n_tail, block, n_counted):
            misfits[title] = misfit
    return min(misfits, key=lambda title: misfits[title], default="")


def _ends_fit(log_survival: np.ndarray, k: int, block: int, n_counted: float) -> bool:
    """Two tests that see a power law's far values sooner than Anderson-Darling does.

    Under the law, -log P(X > x) is exponential, so k excesses of it add up to a Gamma(k). And the
    normal scores have an excess kurtosis of 0, with variance 24 / n.
    """
    excess = np.sum(log_survival[-k - 1] - log_survival[-k:])
    if special.gammaincc(k / block, excess / block) < _ENDS_LEVEL:
        return False
    scores = special.ndtri_exp(np.minimum(log_survival, -1e-300))
    # The sample kurtosis is skewed: its 0.5% point lies near 3.3 standard errors.
    return bool(stats.kurtosis(scores) < 3.3 * np.sqrt(24 / n_counted))


def lognormal_reaches(descending: np.ndarray, k: int, n: int) -> bool:
    """Whether a lognormal through the values of ranks k and 4k, of n, has as large a tail as they.

    This needs no law for the body. With z the normal score of rank k, the lognormal's mean
    log-excess is σ (φ(z) / (1 - Φ(z)) - z). A power law's exceeds that by a quarter or more.
    """
    lower_rank = min(4 * k, n // 2)
    if descending[lower_rank] <= 0 or lower_rank <= k:
        return False
    score, lower_score = -special.ndtri((np.array([k, lower_rank]) + 0.5) / n)
    sigma = np.log(descending[k] / descending[lower_rank]) / (score - lower_score)
    expected = sigma * (stats.norm.pdf(score) / special.ndtr(-score) - score)
    return bool(np.log(descending[:k] / descending[k]).mean() < _SHORTFALL * expected)
