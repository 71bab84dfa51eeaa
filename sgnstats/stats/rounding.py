"""Rounded values: counts, logs with few decimals or digits, and short floating-point types.

A rounded value stands for an interval, its cell. Values are taken to be rounded to the nearest.
"""

import numpy as np

_SCREENED = 4096  # values among which rounding that matters leaves a tie
_FLOAT32_ERROR = 2.0**-23  # relative
_FLOAT64_ERROR = 2.0**-48  # relative, after a few operations
_MOST_DIGITS = {2: 24, 10: 6}  # by base
# A cell of probability p moves a distribution function by p / 2, and chance moves it by about
# 1 / (2 √n). Rounding matters where p √n exceeds this.
_NEGLIGIBLE = 0.02
_DECISIVE_ODDS = 1e4  # for significant digits over a fixed grid
_MOST_VOTES = 10  # of one cell, so that a pile of clipped values does not decide

Cells = tuple[np.ndarray, np.ndarray]  # lower and upper edges


def spacing(x: np.ndarray) -> np.ndarray | None:
    """The width of each value's cell, or None if there is no rounding that matters."""
    edges = cells(x)
    return None if edges is None else edges[1] - edges[0]


def dithered(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each value spread uniformly over its cell. Zeros stay, and so does unrounded ``x``."""
    edges = cells(x)
    if edges is None:
        return x
    return np.where(x == 0, 0.0, rng.uniform(*edges))


def cells(x: np.ndarray) -> Cells | None:
    """The edges of each finite value's cell, or None if there is no rounding that matters.

    Ties alone are not rounding: clipping and duplicates make them too. The values must lie on a
    fixed grid or have a fixed number of significant digits, and fill neighbouring cells.
    """
    x = np.asarray(x, dtype=np.float64)
    start = max(0, (x.size - _SCREENED) // 2)
    screened = x.ravel()[start : start + _SCREENED]
    if len(np.unique(screened)) == len(screened):
        return None
    distinct, counts = np.unique(x, return_counts=True)
    edges = _likeliest_cells(distinct, counts) if len(distinct) > 1 else None
    if edges is None or not _matters(edges, counts):
        return None
    places = np.searchsorted(distinct, x)
    return edges[0][places], edges[1][places]


def _likeliest_cells(distinct: np.ndarray, counts: np.ndarray) -> Cells | None:
    """Of the roundings that give these values, that with the widest cells is the likeliest."""
    candidates = [
        (_fixed_grid(distinct, _FLOAT64_ERROR), np.log(_DECISIVE_ODDS)),
        (_fixed_grid(distinct, _FLOAT32_ERROR), np.log(_DECISIVE_ODDS)),
        (_significant_digits(distinct, 10), 0.0),
        (_significant_digits(distinct, 2), 0.0),
    ]
    # No gap beyond the largest value shows how wide its cell is.
    voting = (distinct != 0) & (abs(distinct) < abs(distinct).max())
    votes = np.minimum(counts[voting], _MOST_VOTES)
    best = None
    best_log_odds = -np.inf
    for edges, log_prior in candidates:
        if edges is None:
            continue
        widths = (edges[1] - edges[0])[voting]
        # A value can be too large for float64 to hold the edges of its cell.
        widths = np.maximum(widths, abs(np.spacing(distinct[voting])))
        log_odds = log_prior + votes @ np.log(widths)
        if log_odds > best_log_odds:
            best = edges
            best_log_odds = log_odds
    return best


def _fixed_grid(distinct: np.ndarray, relative_error: float) -> Cells | None:
    """Cells of one width, if every gap is a multiple of the smallest."""
    gaps = np.diff(distinct)
    errors = relative_error * (abs(distinct[:-1]) + abs(distinct[1:]))
    single_steps = np.flatnonzero(gaps < 1.5 * gaps.min())
    sharpest = single_steps[errors[single_steps].argmin()]
    step = gaps[sharpest]
    if step < 20 * errors[sharpest] or step < 1e-100 * gaps.max():
        return None
    multiples = np.round(gaps / step)
    if (abs(gaps - multiples * step) > errors + multiples * errors[sharpest]).any():
        return None
    return distinct - step / 2, distinct + step / 2


def _significant_digits(distinct: np.ndarray, base: int) -> Cells | None:
    """Cells for the fewest significant digits in this base that hold every value."""
    sizes = np.where(distinct == 0, 1, abs(distinct))
    if sizes.min() < 1e-290:
        return None
    error = 0 if base == 2 else _FLOAT32_ERROR
    exponents = np.frexp(sizes)[1] - 1.0 if base == 2 else np.floor(np.log10(sizes) + error)
    for digits in range(1, _MOST_DIGITS[base] + 1):
        last_place = float(base) ** (exponents - digits + 1)
        units = sizes / last_place
        if (abs(units - units.round()) <= error * units).all():
            outward = np.where(distinct == 0, 0, last_place / 2)
            # Just below a power of the base, the last digit is one place finer.
            inward = np.where(units.round() == base ** (digits - 1), outward / base, outward)
            below = np.where(distinct > 0, inward, outward)
            above = np.where(distinct > 0, outward, inward)
            return distinct - below, distinct + above
    return None


def _matters(edges: Cells, counts: np.ndarray) -> bool:
    """The chance that two values lie in neighbouring cells is a typical cell's probability."""
    low, high = edges
    touching = low[1:] - high[:-1] < (high - low)[1:] / 20
    shares = counts / counts.sum()
    probability = np.sum(shares[:-1] * shares[1:] * touching)
    return bool(probability * np.sqrt(counts.sum()) > _NEGLIGIBLE)
