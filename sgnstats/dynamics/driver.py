"""The one driver: advance a state, keep it at the steps that a save rule names, and stop paths."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from sgnstats._checks import count
from sgnstats._version import __version__

# How many states to keep, evenly from the first to the last; or the steps at which to keep one.
Save = int | Sequence[int] | None
Stop = Callable[[np.ndarray], np.ndarray]
_USUAL_BYTES = 2.5e8
MAX_BYTES = 8e9


def saved_steps(n_steps: int, save: Save, state_bytes: int, usual: int = 101) -> np.ndarray:
    """The last step is always among them. By default there are ``usual``, or fewer large states."""
    n_steps = count("n_steps", n_steps, 0)
    if save is None:
        save = int(np.clip(_USUAL_BYTES // state_bytes, 2, usual))
    steps = np.asarray(save)
    if steps.ndim == 0:
        steps = (
            np.linspace(n_steps, 0, min(count("save", save), n_steps + 1)).round().astype(np.int64)
        )
    if steps.dtype.kind not in "iu" or ((steps < 0) | (steps > n_steps)).any():
        raise ValueError(f"save must be a count, or whole steps from 0 to {n_steps}.")
    steps = np.unique(np.append(steps, n_steps))
    if len(steps) * state_bytes > MAX_BYTES:
        raise MemoryError(
            f"Keeping {len(steps)} states takes {len(steps) * state_bytes / 1e9:.3g} GB, past the "
            f"limit of {MAX_BYTES / 1e9:.0f} GB. Lower save."
        )
    return steps


def drive(
    advance: Callable[[int], Any], observe: Callable[[], np.ndarray], steps: np.ndarray
) -> np.ndarray:
    """What ``observe`` sees at each of ``steps``. ``advance(k)`` takes k steps."""
    states = None
    for i, gap in enumerate(np.diff(steps, prepend=0).tolist()):
        advance(gap)
        state = observe()
        if not np.isfinite(state).all():
            raise ValueError(
                f"The state is NaN or infinite by step {steps[i]}. Take smaller steps, or stop "
                f"the paths earlier."
            )
        states = np.empty((len(steps), *state.shape), state.dtype) if states is None else states
        states[i] = state
    assert states is not None
    return states


def trajectory(
    variables: Mapping[str, Any], steps: np.ndarray, step_size: float, **attrs: Any
) -> xr.Dataset:
    """Variables along ``time``, which is the step times ``step_size``."""
    coords = {"time": steps * step_size, "step": ("time", steps)}
    return xr.Dataset(
        variables, coords, {"step_size": step_size, **attrs, "sgnstats_version": __version__}
    )


def paths(
    states: np.ndarray,
    lengths: np.ndarray,
    stopped: np.ndarray,
    steps: np.ndarray,
    step_size: float,
    dims: Sequence[str] = ("dimension",),
    **attrs: Any,
) -> xr.Dataset:
    """Paths that ran for ``n_steps`` each. One that has not ``stopped`` met the step limit."""
    variables = {
        "state": (("time", "path", *dims), states),
        "n_steps": ("path", lengths),
        "stopped": ("path", stopped),
    }
    return trajectory(variables, steps, step_size, **attrs)


def walk(
    move: Callable[[np.ndarray], np.ndarray],
    start: np.ndarray,
    n_steps: int,
    save: Save,
    stop: Stop | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Apply ``move`` to all running paths at once. A path that stops keeps its last state.

    Returns the first four arguments of :func:`paths`.
    """
    steps = saved_steps(n_steps, save, start.nbytes)
    every, running, x = start.copy(), np.arange(len(start)), start.copy()
    lengths, stopped, now = np.full(len(start), n_steps), np.zeros(len(start), bool), 0

    def retire() -> None:
        nonlocal running, x
        if stop is None:
            return
        done = np.asarray(stop(x))
        if done.size != len(x) or done.dtype != bool:
            raise ValueError(
                f"stop must give one boolean per path for states of shape {x.shape}, got "
                f"{done.dtype} {done.shape}."
            )
        if done.any():
            done = done.ravel()
            ended = running[done]
            every[ended], lengths[ended], stopped[ended] = x[done], now, True
            running, x = running[~done], x[~done]

    def advance(k: int) -> None:
        nonlocal now, x
        for _ in range(k):
            if not len(x):
                break
            x, now = move(x), now + 1
            retire()
        every[running] = x

    retire()
    with np.errstate(over="ignore", invalid="ignore"):  # drive reports what is not finite
        return drive(advance, lambda: every, steps), lengths, stopped, steps
