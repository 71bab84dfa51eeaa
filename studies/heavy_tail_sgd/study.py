"""The tail index of SGD's iterates on linear regression, estimated and exact."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, stats

import sgnstats as sgn
from sgnstats.plot.facets import lines, shared_legend
from studies.common import (
    GUIDE,
    Datasets,
    Figures,
    Results,
    Row,
    each,
    panels,
    part,
    results,
    seeds,
    spread,
)

D = 4


@cache
def _squares(degrees: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a mean over a chi² law, by midpoints in its root."""
    roots = (np.arange(600) + 0.5) * (np.sqrt(degrees) + 8) / 600
    weights = stats.chi.pdf(roots, degrees) if degrees else np.eye(1, 600)[0]
    return roots**2 * (degrees > 0), weights / weights.sum()


def log_moment(alpha: float, rate: float, batch_size: int, d: int = D) -> float:
    """log E ((1 - cX)² + c²XY)^(α/2), which is 0 at the iterates' tail index."""
    (x, p), (y, q), c = _squares(batch_size), _squares(d - 1), rate / batch_size
    return float(np.log(p @ ((1 - c * x[:, None]) ** 2 + c**2 * np.outer(x, y)) ** (alpha / 2) @ q))


def iterates(quick: bool, batch_size: int, exact: float, seed: int) -> Iterator[Row]:
    rate = optimize.brentq(lambda rate: log_moment(exact, rate, batch_size), 1e-3, 5)

    def sampling_noise(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Minus the batch gradient, less its mean -x. The true weights are 0."""
        features = rng.standard_normal((len(x), batch_size, D), np.float32)
        residuals = np.einsum("pbd,pd->pb", features, x) - rng.standard_normal((len(x), batch_size))
        return x - np.einsum("pbd,pb->pd", features, residuals) / batch_size

    paths = sgn.dynamics.reinforced_walk(
        np.negative,
        np.zeros(D),
        1 / rate,
        noise=sampling_noise,
        n_steps=400,
        n_paths=50 if quick else 2000,
        save=range(175, 401, 25),
        rng=[batch_size, int(10 * exact), seed],
    )
    tail = sgn.tail_index(np.linalg.norm(paths["state"], axis=2).T.ravel(), rng=0)
    yield {"rate": rate, "alpha": tail.alpha, "alpha_low": tail.ci[0], "alpha_high": tail.ci[1]}


def run(quick: bool) -> Results:
    return results(
        each(
            iterates,
            quick,
            batch_size=[1, 4, 16],
            exact=[1, 3] if quick else [1, 1.5, 2, 3, 4, 6],
            seed=seeds(quick),
        )
    )


def draw(table: pd.DataFrame, datasets: Datasets, venue: str) -> Figures:
    rows = part(table, "iterates")
    rows = rows.assign(batch=rows["batch_size"].map("batch size {}".format))
    figure, (left, right) = panels(1, 2, 2.3, sharey=True)
    lines(rows, "rate", "alpha", "batch", left).set(
        xlabel="Step size η", ylabel="Estimated tail index α"
    )
    for _, some in rows.groupby("batch_size"):
        left.plot(some.groupby("rate")["exact"].first(), label="exact", **GUIDE)
    lines(rows, "exact", "alpha", "batch", right).set(xlabel="Exact tail index α")
    right.plot([0.8, 6.2], [0.8, 6.2], **GUIDE)
    shared_legend(figure)
    yield "heavy_tail_sgd", figure


def summarise(table: pd.DataFrame) -> Iterator[Any]:
    rows = part(table, "iterates").eval("covered = alpha_low <= exact <= alpha_high")
    yield spread(rows, ["batch_size", "exact"], "rate", "alpha").assign(
        covered=rows.groupby(["batch_size", "exact"])["covered"].sum()
    )
    yield f"{rows['covered'].sum()} of {len(rows)} intervals hold the exact index."
