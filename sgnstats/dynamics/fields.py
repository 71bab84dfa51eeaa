"""The mean-field equation x' = F(x), and its fixed points."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import integrate, optimize
from scipy.stats import qmc

from sgnstats._checks import count, positive
from sgnstats.stats.results import Result
from sgnstats.stats.samples import as_array

Field = Callable[[np.ndarray], np.ndarray]  # from (point, dimension) to the same shape


def evaluate(field: Field, x: np.ndarray, name: str = "field") -> np.ndarray:
    value = np.asarray(field(x))
    if value.shape != x.shape:
        raise ValueError(
            f"The {name} must keep the shape (point, dimension) = {x.shape}, but gave {value.shape}."
        )
    return value


def mean_field(
    field: Field, start: ArrayLike, duration: float, *, n_times: int = 101
) -> xr.Dataset:
    """Solve x' = F(x), which a reinforced walk follows as n grows. Gives ``state`` (time, dimension)."""
    times = np.linspace(0, positive("duration", duration), count("n_times", n_times, 2))
    solution = integrate.solve_ivp(
        lambda _, x: evaluate(field, x[None])[0],
        times[[0, -1]],
        as_array(start, "start").ravel(),
        "DOP853",
        times,
        rtol=1e-9,
        atol=1e-12,
    )
    if not solution.success:
        raise ValueError(f"The solution does not reach time {duration}: {solution.message}")
    return xr.Dataset({"state": (("time", "dimension"), solution.y.T)}, {"time": times})


@dataclass(frozen=True, repr=False)
class FixedPoint(Result):
    point: np.ndarray
    kind: str  # "attracting", "saddle", "repelling" or "non-hyperbolic"
    eigenvalues: np.ndarray  # of the Jacobian, largest real part first


def fixed_points(field: Field, bounds: ArrayLike, *, n_starts: int = 256) -> list[FixedPoint]:
    """The zeros of F within ``bounds``, one (low, high) per dimension, in ascending order.

    They are found from ``n_starts`` evenly spread starts, so one with a very small basin can be
    missed. F is evaluated within the bounds only.

    >>> [p.kind for p in fixed_points(lambda x: x - x**3, [(-2, 2)])]
    ['attracting', 'repelling', 'attracting']
    """
    box = np.atleast_2d(as_array(bounds, "bounds"))
    if box.ndim != 2 or box.shape[1] != 2 or (box[:, 0] >= box[:, 1]).any():
        raise ValueError("bounds must hold one pair (low, high) per dimension.")
    low, width = box[:, 0], box[:, 1] - box[:, 0]
    starts = qmc.Halton(len(box), scramble=False).random(count("n_starts", n_starts))

    def scaled(u: np.ndarray) -> np.ndarray:
        return evaluate(field, low + width * np.atleast_2d(u)) / width

    speed = float(np.median(abs(scaled(starts)).max(1)))
    if not speed > 0:
        raise ValueError(
            "The field is zero or NaN in most of the box, so it has no isolated fixed points."
        )

    def residual(u: np.ndarray) -> np.ndarray:
        # Continued linearly past the walls, where the field may be undefined.
        inside = u.clip(0, 1)
        return np.append(scaled(inside)[0] / speed, u - inside)

    found: list[np.ndarray] = []
    for start in starts:
        u = optimize.least_squares(residual, start, method="lm", xtol=1e-14, ftol=1e-14).x.clip(
            0, 1
        )
        if abs(residual(u)).max() < 1e-9 and all(abs(u - other).max() > 1e-4 for other in found):
            found.append(u)
    found.sort(key=lambda u: u.round(6).tolist())
    return [_classified(low + width * u, _jacobian(scaled, u), speed) for u in found]


def _jacobian(field: Field, u: np.ndarray) -> np.ndarray:
    """By second-order differences towards the middle of the unit box."""
    h = np.where(u < 0.5, 1e-6, -1e-6)
    return (
        (4 * field(u + np.diag(h)) - field(u + 2 * np.diag(h)) - 3 * field(u)) / (2 * h[:, None])
    ).T


def _classified(point: np.ndarray, jacobian: np.ndarray, speed: float) -> FixedPoint:
    eigenvalues = np.linalg.eigvals(jacobian)
    eigenvalues = eigenvalues[np.argsort(-eigenvalues.real)]
    rates = eigenvalues.real
    kind = "attracting" if rates[0] < 0 else "repelling" if rates[-1] > 0 else "saddle"
    return FixedPoint(
        point, "non-hyperbolic" if abs(rates).min() < 1e-5 * speed else kind, eigenvalues
    )
