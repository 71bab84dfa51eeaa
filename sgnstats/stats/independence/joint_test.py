"""``independence_test``: are two or more variables jointly independent?"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from sgnstats._checks import Rng, as_seed, choice, count
from sgnstats.stats import serial
from sgnstats.stats.independence.joint import Joint
from sgnstats.stats.independence.kernels import Variable
from sgnstats.stats.results import Result
from sgnstats.stats.samples import as_array, monte_carlo_pvalue

METHODS = ("dhsic", "dhsic-gamma", "multivariance")
MAX_ROWS = 200_000
_COLUMNS = 16  # of each variable, in which serial dependence is looked for
_MIN_BLOCKS = 8  # they have 40,320 orders
_SHORTEST_BLOCK = 12  # keeps dependence that is too weak to be detected


@dataclass(frozen=True, repr=False)
class IndependenceTest(Result):
    method: str
    statistic: float
    pvalue: float  # NaN if two variables trend or wander slowly: see the notes
    n: int
    n_variables: int
    n_resamples: int
    block_size: int
    pairs: pd.DataFrame | None  # on request: each pair's statistic, p-value and Holm's correction
    higher_order_only: bool | None  # rejected jointly, while no pair is
    notes: tuple[str, ...]


def independence_test(
    *variables: Any,
    method: str = "dhsic",
    n_resamples: int = 999,
    pairwise: bool = False,
    level: float = 0.05,
    block_size: int | None = None,
    rng: Rng = None,
) -> IndependenceTest:
    """Test the joint independence of variables, each of shape (n,) or (n, d).

    Parameters
    ----------
    method
        ``"dhsic"`` (Pfister, Bühlmann, Schölkopf and Peters 2018; Gaussian kernels, each with its
        own median bandwidth) or normalised total distance ``"multivariance"`` (Böttcher,
        Keller-Ressel and Schilling 2019), both with whole rows permuted. ``"dhsic-gamma"``
        replaces the permutations by a gamma law, which is quick but approximate.
    pairwise
        Also test each pair, to show whether the dependence is only of higher order, at ``level``.
    block_size
        Permute blocks of consecutive rows, for trajectories. By default blocks are used if a
        variable is serially dependent, and the p-value is NaN if two variables trend or hold too
        few independent stretches.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).choice([-1, 1], (2, 100))
    >>> test = independence_test(x, y, x * y, pairwise=True, rng=0)
    >>> test.pvalue, test.higher_order_only
    (0.001, True)
    """
    choice("method", method, METHODS)
    arrays = _checked(variables)
    seed = as_seed(rng)
    n_resamples = 0 if method == "dhsic-gamma" else count("n_resamples", n_resamples)
    dependences, notes = _dependences(arrays, block_size)
    n = len(arrays[0])
    whole = _plan(dependences, n, method, block_size)
    if method == "dhsic-gamma" and not whole.obstacle:
        arrays = [a[:: whole.block] for a in arrays]
    scaled = _scaled(arrays, method)
    statistic, pvalue, left_out = _test(scaled, method, n_resamples, whole, seed)
    notes += whole.notes(
        "rows are permuted in blocks" if n_resamples else "one row is used in each block"
    )
    notes += [
        f"Variable {i} is constant, and so independent of all others."
        for i, v in enumerate(scaled)
        if v is None
    ]
    if left_out > 1e-4 and not whole.obstacle:
        notes.append(
            f"The statistic is that of low-rank kernels, which leave out up to {left_out:.2%} of "
            f"a trace. The p-value is valid for them."
        )
    pairs = None
    higher_order_only = None
    if pairwise:
        from statsmodels.stats.multitest import multipletests

        index = pd.MultiIndex.from_tuples(
            combinations(range(len(arrays)), 2), names=["first", "second"]
        )
        rows = []
        for i, j in index:
            plan = _plan([dependences[i], dependences[j]], n, method, block_size)
            pair = [scaled[i], scaled[j]]
            if method == "dhsic-gamma" and whole.obstacle and not plan.obstacle:
                pair = _scaled([arrays[i][:: plan.block], arrays[j][:: plan.block]], method)
            rows.append(_test(pair, method, n_resamples, plan, seed)[:2])
        pairs = pd.DataFrame(rows, index, ["statistic", "pvalue"])
        pairs["corrected"] = multipletests(pairs["pvalue"].fillna(1), level, "holm")[1]
        pairs["corrected"] = pairs["corrected"].where(pairs["pvalue"].notna())
        # With many pairs, the correction can put every rejection out of the resamples' reach.
        least = max(level / len(pairs), 1 / (n_resamples + 1) if n_resamples else 0)
        if not whole.obstacle:
            higher_order_only = bool(pvalue <= level and (pairs["pvalue"] > least).all())
    return IndependenceTest(
        method,
        statistic,
        pvalue,
        len(arrays[0]),
        len(arrays),
        n_resamples,
        whole.block,
        pairs,
        higher_order_only,
        tuple(notes),
    )


def _checked(variables: tuple[Any, ...]) -> list[np.ndarray]:
    if len(variables) < 2:
        raise ValueError(
            "Give at least two variables. For the columns of a matrix: "
            "independence_test(*matrix.T)."
        )
    arrays = [as_array(v, f"Variable {i}") for i, v in enumerate(variables)]
    shapes = [a.shape for a in arrays]
    if (
        any(a.ndim not in (1, 2) or a.size == 0 for a in arrays)
        or len({shape[0] for shape in shapes}) > 1
    ):
        raise ValueError(f"Each variable must have shape (n,) or (n, d) with one n, got {shapes}.")
    if not 5 <= shapes[0][0] <= MAX_ROWS:
        raise ValueError(f"The test takes from 5 to {MAX_ROWS:,} rows, got {shapes[0][0]:,}.")
    return [a.reshape(len(a), -1) for a in arrays]


def _dependences(
    arrays: list[np.ndarray], block_size: int | None
) -> tuple[list[serial.Dependence], list[str]]:
    """Each variable's serial dependence, and a note if the rows are sorted.

    In a table that is sorted by one variable, the trend of another is the very dependence that
    is tested. Only what is left about the trend then counts as serial.
    """
    columns = [a.T[:: -(-a.shape[1] // _COLUMNS)] for a in arrays]
    keys = [i for i, a in enumerate(arrays) if any(map(_orders_the_rows, a.T))]
    if block_size is not None or not keys:
        found = [[serial.dependence(column, block_size) for column in own] for own in columns]
        return [serial.strongest(own) for own in found], []
    blocks = [max(map(serial.block_length_about_trend, own)) for own in columns]
    note = (
        f"The rows are sorted by variable {keys[0]}, so a trend in another variable counts as "
        "dependence on it. If the rows are steps of a run, slow wandering does so too."
    )
    return [serial.Dependence(block) for block in blocks], [note]


def _orders_the_rows(column: np.ndarray) -> bool:
    """Whether it is sorted, and hardly by chance, as a column of nearly all ties can be."""
    if column[0] == column[-1] or not serial.is_sorted(column):
        return False
    counts = np.unique(column, return_counts=True)[1]
    log_arrangements = special.gammaln(len(column) + 1) - special.gammaln(counts + 1).sum()
    return bool(log_arrangements > np.log(1e6))


def _plan(
    dependences: list[serial.Dependence], n: int, method: str, block_size: int | None
) -> serial.Dependence:
    """The test's blocks. One variable can stay in place, so the second most dependent decides."""
    if block_size is not None:
        return serial.Dependence(block_size)
    second, first = sorted(dependences, key=serial.severity)[-2:]
    if second.obstacle or method == "dhsic-gamma" or first.block == 1:
        return second
    # Permuting cuts the dependence at the edges of blocks, so it takes longer ones.
    return serial.Dependence(min(max(4 * second.block, _SHORTEST_BLOCK), n // _MIN_BLOCKS))


def _orders(shape: tuple[int, int], n: int, block: int, rng: np.random.Generator) -> np.ndarray:
    """Random orders of n rows that keep blocks together. The last block may be short."""
    n_blocks = -(-n // block)
    blocks = rng.permuted(np.broadcast_to(np.arange(n_blocks), (*shape, n_blocks)), axis=2)
    if block == 1:
        return blocks
    rows = blocks[..., None] * block + np.arange(block)
    return rows[rows < n].reshape(*shape, n)


def _scaled(arrays: list[np.ndarray], method: str) -> list[Variable | None]:
    return [
        Variable.of(a, method != "multivariance") if np.ptp(a, axis=0).any() else None
        for a in arrays
    ]


def _joint(variables: list[Variable | None]) -> Joint | None:
    varying = [v for v in variables if v is not None]
    # An order of their own, so that a seed gives one p-value however they are listed or scaled.
    varying.sort(key=lambda v: np.linalg.norm(v.rows[:64] - v.rows[0], axis=1).round(6).tolist())
    return Joint(varying) if len(varying) > 1 else None


def _statistics(joint: Joint, n_resamples: int, block: int, rng: np.random.Generator) -> np.ndarray:
    """The observed one, and then each resample's. Those that tie with it within rounding equal it."""
    others = len(joint.means) - 1
    step = max(2, 2**20 // (joint.n * (others + 1)) // 2 * 2)
    sizes = [min(step, n_resamples - start) for start in range(0, n_resamples, step)]
    observed = joint.statistics(np.tile(np.arange(joint.n), (1, others, 1))).clip(0)
    found = np.concatenate(
        [
            observed,
            *(joint.statistics(_orders((size, others), joint.n, block, rng)) for size in sizes),
        ]
    )
    return np.where(abs(found - observed) < 1e-12 * joint.means.mean(1).prod(), observed, found)


def _n_terms(method: str, n_variables: int) -> float:
    return 2.0**n_variables - n_variables - 1 if method == "multivariance" else 1


def permuted_statistics(
    samples: np.ndarray, method: str, n_resamples: int, rng: np.random.Generator
) -> np.ndarray:
    """Of the columns of independent rows: the observed statistic, and then each resample's."""
    joint = _joint(_scaled(list(samples.T[..., None]), method))
    return (
        np.zeros(1 + n_resamples)
        if joint is None
        else _statistics(joint, n_resamples, 1, rng) / _n_terms(method, samples.shape[1])
    )


def _test(
    variables: list[Variable | None],
    method: str,
    n_resamples: int,
    plan: serial.Dependence,
    seed: int,
) -> tuple[float, float, float]:
    """The statistic, its p-value, and the share of a trace that low-rank kernels leave out."""
    if (joint := _joint(variables)) is None:
        return 0.0, 1.0, 0.0
    rng = np.random.default_rng(seed)
    found = _statistics(joint, 0 if plan.obstacle else n_resamples, plan.block, rng)
    if plan.obstacle:
        pvalue = np.nan
    elif method == "dhsic-gamma":
        mean, variance = joint.null_moments()
        if not (mean > 0 and variance > 0):
            raise ValueError(
                "The gamma approximation needs more rows or more distinct values. Use method='dhsic'."
            )
        pvalue = float(special.gammaincc(mean**2 / variance, found[0] * mean / variance))
    else:
        pvalue = monte_carlo_pvalue(found[0], found[1:])
    return float(found[0]) / _n_terms(method, len(variables)), pvalue, joint.left_out
