"""Laws of finite variance that can pass for a power law over several decades."""

import numpy as np
from scipy import special, stats

from sgnstats.stats.fits import goodness
from sgnstats.stats.fits.fitting import FAMILIES
from sgnstats.stats.tails.alternatives import lognormal_tail
from sgnstats.stats.tails.estimators import gpd
from sgnstats.stats.tails.power_law import fit_offset

_RIVALS = {"lognormal": "lognormal", "weibull": "Weibull"}
# The 1% point of Anderson-Darling with fitted parameters is 1.035 for the normal law and 1.038 for
# the extreme-value law (D'Agostino and Stephens 1986, "Goodness-of-fit techniques", chapter 4).
_CRITICAL_AD = 1.04
# A larger sample would reject a law for a misfit in its body that says nothing of the tail.
_MOST_COUNTED = 1000
_SHORTFALL = 0.95  # of a lognormal's mean log-excess
_CLEAR_LEAD = 2.5  # twice the log-likelihood ratio
_ENDS_LEVEL = 0.005
_REFITS = 12  # after each, the values that are not trusted are filled in again


def fitting_law(descending: np.ndarray, n_tail: int, block: int, n_trimmed: int = 0) -> str:
    """The name of a law that fits the whole sample, its ends included, or nothing.

    ``block`` values count as one independent value. The ``n_trimmed`` smallest are not trusted,
    and are given the law's own quantiles.
    """
    n = len(descending)
    n_counted = min(n / block, _MOST_COUNTED)
    misfits = {}
    for name, title in _RIVALS.items():
        family = FAMILIES[name]
        rows = descending[None, ::-1].copy()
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


def fitting_shifted_law(descending: np.ndarray, n_tail: int, block: int) -> str:
    """The same behind an offset. Such a law comes close to its origin, so the minimum marks that.

    A power law, measured from its minimum, is easily taken for a lognormal. So the law must also
    be clearly likelier than that generalised Pareto law.
    """
    origin = 2 * descending[-1] - descending[-3]
    if not 0 < origin < descending[-1]:
        return ""
    shifted = descending - origin
    title = fitting_law(shifted, n_tail, block)
    if not title:
        return ""
    family = FAMILIES[title.lower()]
    log_likelihood = family.logpdf(shifted, family.fit(shifted[None, ::-1])).mean()
    power_law = gpd(shifted, 0)
    assert power_law.scale is not None
    lead = 2 * len(shifted) * (log_likelihood + np.log(power_law.scale) + power_law.xi + 1)
    return title if lead > 2 * _CLEAR_LEAD else ""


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


def lognormal_explains_tail(descending: np.ndarray, k: int, block: int) -> bool:
    """By either of two tests that need no law for the body."""
    depths = [min(multiple * k, len(descending) // 2) for multiple in (3, 6)]
    return _lognormal_reaches(descending, k) or any(
        _lognormal_lead(descending, m) > _CLEAR_LEAD * block for m in depths
    )


def _lognormal_lead(descending: np.ndarray, m: int) -> float:
    """Twice the log-likelihood ratio, on the m largest values, over a power law with an offset."""
    if not descending[0] > descending[m - 1] or not descending[m] > 0:
        return 0
    excess = np.log(descending[:m] / descending[m])
    plain_power_law = -m * (np.log(excess.mean()) + 1)
    lognormal = 2 * (lognormal_tail(excess).sum() - plain_power_law)
    return float(lognormal - max(fit_offset(descending**power, m).evidence for power in (1, 2)))


def _lognormal_reaches(descending: np.ndarray, k: int) -> bool:
    """Whether a lognormal through the values of ranks k and 4k has as large a tail as they.

    With z the normal score of rank k, the lognormal's mean
    log-excess is σ (φ(z) / (1 - Φ(z)) - z). A power law's exceeds that by a quarter or more.
    """
    n = len(descending)
    lower_rank = min(4 * k, n // 2)
    if descending[lower_rank] <= 0 or lower_rank <= k:
        return False
    score, lower_score = -special.ndtri((np.array([k, lower_rank]) + 0.5) / n)
    sigma = np.log(descending[k] / descending[lower_rank]) / (score - lower_score)
    expected = sigma * (stats.norm.pdf(score) / special.ndtr(-score) - score)
    return bool(np.log(descending[:k] / descending[k]).mean() < _SHORTFALL * expected)
