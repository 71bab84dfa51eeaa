"""Projected gradient descent, SGD and noisy SGD on symmetric matrices, in the n² scaling."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from sgnstats._checks import Rng, as_seed, positive
from sgnstats.dynamics.driver import Save, drive, saved_steps, trajectory
from sgnstats.graphon.kernels import Device, as_kernel, mirrored, replicated
from sgnstats.graphon.objectives import Objective
from sgnstats.graphon.objectives import objective as as_objective
from sgnstats.tensors.devices import has_float64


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


def _implicit(target: Tensor, rate: float) -> Tensor:
    """The w with w + ``rate`` logit(w) = ``target``, by Newton's method on the logit."""
    z = torch.zeros_like(target)
    for _ in range(10 + int(max(-np.log(rate), 0)) if len(z) else 0):
        w = z.sigmoid()
        z -= (w + rate * z - target) / (w * (1 - w) + rate)
    return z.sigmoid()


def _entropy_step(moved: Tensor, before: Tensor, rate: float) -> None:
    """Subtract ``rate`` logit(W). Near 0 and 1 that would overshoot, and the step is implicit."""
    after = moved - rate * before.logit()
    if rate > 0:
        is_stiff = (before * (1 - before) < rate) | (after <= 0) | (after >= 1)
        if moved.is_cpu:
            after[is_stiff] = _implicit(moved[is_stiff], rate)
        else:  # to pick entries, the host would wait for their number
            after = torch.where(is_stiff, _implicit(moved, rate), after)
        after = mirrored(after)  # vector and scalar sigmoids differ in the last bit
    moved.copy_(after)


@dataclass(frozen=True, kw_only=True)
class _Iteration:
    """One step on a stack (replica, n, n), in place."""

    smooth: Objective  # all terms but the entropy
    step_size: float
    entropy_rate: float  # τ times the entropy's weight
    spread: float  # σ √τ
    batch_size: int | None
    bounds: tuple[float, float]
    generator: torch.Generator

    def step(self, stack: Tensor) -> None:
        before = stack.clone() if self.entropy_rate else stack
        self._add_move(stack, stack)
        self._settle(stack, before)

    def compensated_step(self, stack: Tensor, lost: Tensor) -> None:
        """Kahan's summation: ``lost`` holds what rounding took from a step, and joins the next.

        Float32 rounds many small steps the same way, and drops those below 3e-8 altogether.
        """
        before = stack.clone()
        self._add_move(lost, before)
        self._settle(stack.add_(lost), before)
        if self.entropy_rate:
            lost.sub_(before.logit(), alpha=self.entropy_rate)
        lost.sub_(stack - before)
        # A larger difference comes from clipping or from the implicit step.
        rounding = torch.finfo(stack.dtype).eps * max(map(abs, self.bounds))
        lost.copy_(torch.where(lost.abs() <= rounding, lost, 0))

    def _add_move(self, out: Tensor, stack: Tensor) -> None:
        self.smooth.add_derivatives(out, -self.step_size, stack, self.batch_size, self.generator)
        if self.spread:  # float32 normals come several times as fast
            noise = torch.randn(
                stack.shape, generator=self.generator, dtype=torch.float32, device=stack.device
            )
            out.add_(mirrored(noise), alpha=self.spread)

    def _settle(self, moved: Tensor, before: Tensor) -> None:
        if self.entropy_rate:
            _entropy_step(moved, before, self.entropy_rate)
        moved.clamp_(*self.bounds)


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
    device: Device = None,
    rng: Rng = None,
) -> xr.Dataset:
    """Iterate W ← clip(W - τ DR(W) + σ √τ ξ), with ξ symmetric and standard normal.

    Parameters
    ----------
    objective
        An :class:`Objective`, or a torch function of one matrix.
    start
        A symmetric matrix, or one per replica. Its dtype, float32 or float64, is kept. A device
        without float64 works in float32, and carries each step's rounding error on to the next.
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
    objective = as_objective(objective)
    tau = positive("step_size", step_size)
    seed = as_seed(rng)
    weights, dims = replicated(as_kernel(start, "The start", device), n_replicas)
    smooth, entropy = objective.split_entropy()
    iteration = _Iteration(
        smooth=smooth,
        step_size=tau,
        entropy_rate=tau * entropy,
        bounds=checked_bounds(objective, weights, bounds),
        spread=positive("noise_scale", noise_scale, or_zero=True) * tau**0.5,
        batch_size=batch_size,
        generator=torch.Generator(weights.device).manual_seed(seed),
    )
    stack = weights.view(-1, *weights.shape[-2:])
    lost = None if has_float64(stack.device) else torch.zeros_like(stack)
    steps = saved_steps(n_steps, save, weights.nbytes, usual=11)
    values = []

    @torch.no_grad()
    def advance(k: int) -> None:
        for _ in range(k):
            if lost is None:
                iteration.step(stack)
            else:
                iteration.compensated_step(stack, lost)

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
        bounds=list(iteration.bounds),
        seed=seed,
        device=str(weights.device),
        torch_version=str(torch.__version__),
    )
