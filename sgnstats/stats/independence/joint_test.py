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


@dataclass(frozen=True, repr=False)
class IndependenceTest(Result):
    method: str
    statistic: float
    pvalue: float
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
        Permute blocks of consecutive rows, for trajectories. By default blocks are used if at
        least two variables are serially dependent.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).choice([-1, 1], (2, 100))
    >>> test = independence_test(x, y, x * y, pairwise=True, rng=0)
    >>> test.pvalue, test.higher_order_only
    (0.001, True)
    """
    choice("method", method, METHODS)
    arrays, seed = _checked(variables), as_seed(rng)
    n_resamples = 0 if method == "dhsic-gamma" else count("n_resamples", n_resamples)
    lengths = sorted(
        max(serial.block_length(column, block_size) for column in a.T[:3]) for a in arrays
    )
    block = block_size or serial.lengthened(lengths[-2], len(arrays[0]))
    if method == "dhsic-gamma":
        block = lengths[-2]
        arrays = [a[::block] for a in arrays]
    scaled = _scaled(arrays, method)
    statistic, pvalue, left_out = _test(scaled, method, n_resamples, block, seed)
    notes = serial.note(
        block, "one row is used in each block" if not n_resamples else "rows are permuted in blocks"
    )
    notes += [
        f"Variable {i} is constant, and so independent of all others."
        for i, v in enumerate(scaled)
        if v is None
    ]
    if left_out > 1e-4:
        notes.append(
            f"The statistic is that of low-rank kernels, which leave out up to {left_out:.2%} of "
            f"a trace. The p-value is valid for them."
        )
    pairs, higher_order_only = None, None
    if pairwise:
        from statsmodels.stats.multitest import multipletests

        index = pd.MultiIndex.from_tuples(
            combinations(range(len(arrays)), 2), names=["first", "second"]
        )
        rows = [
            _test([scaled[i], scaled[j]], method, n_resamples, block, seed)[:2] for i, j in index
        ]
        pairs = pd.DataFrame(rows, index, ["statistic", "pvalue"])
        pairs["corrected"] = multipletests(pairs["pvalue"], level, "holm")[1]
        # With many pairs, the correction can put every rejection out of the resamples' reach.
        least = max(level / len(pairs), 1 / (n_resamples + 1) if n_resamples else 0)
        higher_order_only = bool(pvalue <= level and (pairs["pvalue"] > least).all())
    return IndependenceTest(
        method,
        statistic,
        pvalue,
        len(arrays[0]),
        len(arrays),
        n_resamples,
        block,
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
    variables: list[Variable | None], method: str, n_resamples: int, block: int, seed: int
) -> tuple[float, float, float]:
    if (joint := _joint(variables)) is None:
        return 0.0, 1.0, 0.0
    found = _statistics(joint, n_resamples, block, np.random.default_rng(seed))
    if method == "dhsic-gamma":
        mean, variance = joint.null_moments()
        if not (mean > 0 and variance > 0):
            raise ValueError(
                "The gamma approximation needs more rows or more distinct values. Use method='dhsic'."
            )
        pvalue = float(special.gammaincc(mean**2 / variance, found[0] * mean / variance))
    else:
        pvalue = monte_carlo_pvalue(found[0], found[1:])
    return float(found[0]) / _n_terms(method, len(variables)), pvalue, joint.left_out
