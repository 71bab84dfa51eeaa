"""Projected gradient descent, SGD and noisy SGD on symmetric matrices, in the n² scaling."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from sgnstats._checks import Rng, as_seed, positive
from sgnstats.dynamics.driver import Save, drive, saved_steps, trajectory
from sgnstats.graphon.kernels import as_kernel, mirrored, replicated
from sgnstats.graphon.objectives import Objective
from sgnstats.graphon.objectives import objective as as_objective


def checked_bounds(
    objective: Objective, start: Tensor, bounds: tuple[float, float]
) -> tuple[float, float]:
    if np.shape(bounds) != (2,) or not -np.inf < bounds[0] < bounds[1] < np.inf:
        raise ValueError(f"bounds must be (low, high), such as (0, 1) or (-1, 1); got {bounds}.")
    low, high = map(float, bounds)
    least, most = start.detach().aminmax()
    if least < low or most > high:
        raise ValueError(
            f"The start has entries from {least:g} to {most:g}, outside bounds = {bounds}."
        )
    if objective.split_entropy()[1] and (low < 0 or high > 1):
        raise ValueError("The entropy needs bounds within (0, 1).")
    return low, high


def _entropy_step(moved: Tensor, before: Tensor, rate: float) -> None:
    """Subtract ``rate`` logit(W). Near 0 and 1 that would overshoot, and the step is implicit."""
    explicit = moved - rate * before.logit()
    if rate > 0:
        stiff = (before * (1 - before) < rate) | (explicit <= 0) | (explicit >= 1)
        target = moved[stiff]
        z = torch.zeros_like(target)
        for _ in range(10 + int(max(-np.log(rate), 0)) if len(z) else 0):  # Newton, on the logit
            w = z.sigmoid()
            z -= (w + rate * z - target) / (w * (1 - w) + rate)
        explicit[stiff] = z.sigmoid()
        explicit = mirrored(explicit)  # vector and scalar sigmoids differ in the last bit
    moved.copy_(explicit)


def sgd(
    objective: Any,
    start: Any,
    *,
    step_size: float,
    n_steps: int,
    noise_scale: float = 0.0,
    batch_size: int | None = None,
    bounds: tuple[float, float] = (0, 1),
    n_replicas: int | None = None,
    save: Save = None,
    device: str | torch.device | None = None,
    rng: Rng = None,
) -> xr.Dataset:
    """Iterate W ← clip(W - τ DR(W) + σ √τ ξ), with ξ symmetric and standard normal.

    Parameters
    ----------
    objective
        An :class:`Objective`, or a torch function of one matrix.
    start
        A symmetric matrix, or one per replica. Its dtype, float32 or float64, is kept.
    step_size, noise_scale
        τ and σ.
    batch_size
        Estimate the derivative from so many vertex tuples a step. By default it is exact.
    n_replicas
        Run so many independent copies of one start together.
    save
        How many iterates to keep, or at which steps. By default 11, or fewer past 250 MB. The last
        is always kept.
    device
        By default that of ``start``.

    Returns
    -------
    xarray.Dataset
        ``weights`` (time, row, column) and ``objective`` (time), with ``replica`` after ``time``
        if there are replicas. The time is the step times τ.

    Notes
    -----
    The entropy's derivative is infinite at 0 and 1. Entries for which its explicit step would be
    unstable take its implicit step, which has the same fixed points.
    """
    objective, tau, seed = as_objective(objective), positive("step_size", step_size), as_seed(rng)
    weights, dims = replicated(as_kernel(start, "The start", device), n_replicas)
    low, high = checked_bounds(objective, weights, bounds)
    spread = positive("noise_scale", noise_scale, or_zero=True) * tau**0.5
    stack, generator = (
        weights.view(-1, *weights.shape[-2:]),
        torch.Generator(weights.device).manual_seed(seed),
    )
    smooth, entropy = objective.split_entropy()
    steps, values = saved_steps(n_steps, save, weights.nbytes, usual=11), []

    @torch.no_grad()
    def advance(k: int) -> None:
        for _ in range(k):
            before = stack.clone() if entropy else stack
            smooth.add_derivatives(stack, -tau, stack, batch_size, generator)
            if spread:  # float32 normals come several times as fast
                noise = torch.randn(
                    stack.shape, generator=generator, dtype=torch.float32, device=stack.device
                )
                stack.add_(mirrored(noise), alpha=spread)
            if entropy:
                _entropy_step(stack, before, tau * entropy)
            stack.clamp_(low, high)

    @torch.no_grad()
    def observe() -> np.ndarray:
        values.append(objective.values(stack).view(weights.shape[:-2]).cpu().numpy())
        return weights.cpu().numpy()

    variables = {
        "weights": (dims, drive(advance, observe, steps)),
        "objective": (dims[:-2], np.stack(values)),
    }
    return trajectory(
        variables,
        steps,
        tau,
        objective=repr(objective),
        noise_scale=noise_scale,
        batch_size=batch_size or 0,
        bounds=[low, high],
        seed=seed,
        device=str(weights.device),
        torch_version=str(torch.__version__),
    )
