"""The limits of graphon SGD as n grows and the step shrinks."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from scipy import special

from sgnstats._checks import count, positive
from sgnstats.dynamics import fokker_planck
from sgnstats.dynamics.driver import drive, trajectory
from sgnstats.graphon.descent import checked_bounds, sgd
from sgnstats.graphon.kernels import as_kernel
from sgnstats.graphon.objectives import objective as as_objective

_MOST_STEPS = 1 << 17
_WINDOW = 25  # steps over which Picard's iteration runs at a time
_MAX_CELLS = 256


def gradient_flow(
    objective: Any,
    start: Any,
    duration: float,
    *,
    bounds: tuple[float, float] = (0, 1),
    n_times: int = 11,
    tolerance: float = 1e-4,
) -> xr.Dataset:
    """Solve dW/dt = -DR(W) within the bounds. The result is laid out as that of :func:`sgd`.

    Euler's step is halved, and its results extrapolated, until they change by less than
    ``tolerance`` in root mean square at every time.
    """
    objective, intervals = as_objective(objective), count("n_times", n_times, 2) - 1
    n_steps = intervals * int(np.ceil(8 * positive("duration", duration) / intervals))
    coarse = estimate = None
    while n_steps <= _MOST_STEPS:
        path = sgd(
            objective,
            start,
            step_size=duration / n_steps,
            n_steps=n_steps,
            bounds=bounds,
            save=n_times,
            rng=0,
        )
        fine = path["weights"].values
        better = None if coarse is None else (2 * fine - coarse).clip(*bounds)
        if (
            estimate is not None
            and better is not None
            and np.mean((better - estimate) ** 2, (-2, -1)).max() < tolerance**2
        ):
            values = objective(as_kernel(better, device=path.attrs["device"])).detach()
            return path.copy(data={"weights": better, "objective": values.cpu().numpy()})
        coarse, estimate, n_steps = fine, better, 2 * n_steps
    raise ValueError(
        f"The flow has not settled to {tolerance} within {_MOST_STEPS} steps. Raise tolerance or "
        f"shorten duration."
    )


def mckean_vlasov(
    objective: Any,
    start: Any,
    duration: float,
    *,
    noise_scale: float = 1.0,
    bounds: tuple[float, float] = (0, 1),
    n_times: int = 11,
    n_points: int = 101,
    time_step: float | None = None,
) -> xr.Dataset:
    """The curve Γ(t)(u, v) = E X(t), where dX = -DR(Γ(t))(u, v) dt + σ dB is reflected at the bounds.

    Noisy SGD converges to it in cut distance. It is built by Picard's iteration: given a curve,
    each cell's law follows from the Fokker-Planck equation on ``n_points`` grid points, and their
    means are the next curve. An entropy term acts on X itself, as it does in SGD. Other terms must
    be continuous in the cut norm, as densities are.

    ``start`` is a step graphon of at most 256 cells a side, and X starts at its value. The result
    holds Γ as ``weights`` (time, row, column), and the ``variance`` of X, whose mean is the limit
    of the squared L² distance between SGD and Γ.
    """
    objective, first = (
        as_objective(objective),
        as_kernel(start, "The start").detach().cpu().double(),
    )
    if first.ndim != 2 or len(first) > _MAX_CELLS:
        raise ValueError(
            f"The start must be one matrix of at most {_MAX_CELLS} cells a side; a coarse one "
            f"serves for any n."
        )
    low, high = checked_bounds(objective, first, bounds)
    sigma, intervals = (
        positive("noise_scale (for 0, use gradient_flow)", noise_scale),
        count("n_times", n_times, 2) - 1,
    )
    longest = (
        1e-3 / max(1, (sigma / (high - low)) ** 2)
        if time_step is None
        else positive("time_step", time_step)
    )
    steps = np.arange(n_times) * int(np.ceil(positive("duration", duration) / intervals / longest))
    dt, grid, cells = (
        duration / steps[-1],
        np.linspace(low, high, count("n_points", n_points, 3)),
        np.triu_indices(len(first)),
    )
    smooth, entropy = objective.split_entropy()
    profile = (
        -entropy * special.logit((grid[1:] + grid[:-1]) / 2) if entropy else np.zeros(n_points - 1)
    )
    mass, iterations = fokker_planck.point_masses(first.numpy()[cells], grid), [0]

    def matrices(upper: np.ndarray) -> np.ndarray:
        out = np.empty((len(upper), *first.shape))
        out[:, cells[0], cells[1]] = out[:, cells[1], cells[0]] = upper
        return out

    def window(length: int) -> np.ndarray:
        curve = np.tile(mass @ grid, (length + 1, 1))
        for iteration in range(1, 200):
            drifts = -smooth.derivatives(
                torch.from_numpy(matrices((curve[1:] + curve[:-1]) / 2))
            ).numpy()
            after = mass.copy()
            means = fokker_planck.advance(
                after, np.ascontiguousarray(drifts[:, cells[0], cells[1]]), profile, grid, sigma, dt
            )
            change, curve[1:] = abs(means - curve[1:]).max(), means
            if change < 1e-8:
                iterations.append(iteration)
                return after
        raise ValueError(f"Picard's iteration does not converge. Lower time_step from {dt:.3g}.")

    def advance(k: int) -> None:
        for done in range(0, k, _WINDOW):
            mass[:] = window(min(_WINDOW, k - done))

    moments = drive(advance, lambda: matrices(np.stack([mass @ grid, mass @ grid**2])), steps)
    dims, mean = ("time", "row", "column"), moments[:, 0]
    variables = {
        "weights": (dims, mean),
        "variance": (dims, np.maximum(moments[:, 1] - mean**2, 0)),
    }
    return trajectory(
        variables,
        steps,
        dt,
        objective=repr(objective),
        noise_scale=sigma,
        picard_iterations=max(iterations),
    )
