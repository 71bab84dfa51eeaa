"""How far training had come at each row of a log, from its steps, epochs and clocks."""

from typing import NamedTuple

import numpy as np

from sgnstats.store.logs import names
from sgnstats.store.logs.choice import is_whole


class Progress(NamedTuple):
    position: np.ndarray
    counts_steps: bool  # and not epochs, of which each has many rows
    is_one_sequence: bool = False  # another counter rises at every row


def find_progress(counters: dict[str, np.ndarray]) -> Progress | None:
    """From the counters and clocks of a log, by the role of their names."""
    steps = find_steps(counters)
    epochs = next((c for role, c in counters.items() if names.EPOCH.fullmatch(role)), None)
    if epochs is not None:
        epochs = np.nan_to_num(epochs, nan=-1)
    if steps is None:
        if epochs is not None and epochs.min() < epochs.max():
            return Progress(epochs, counts_steps=False)
        # Batches and clocks start again within a run, so they only show rows to be newest first.
        falling = (c for c in counters.values() if len(c) > 4 and np.all(c[1:] <= c[:-1]))
        return next((Progress(counter, counts_steps=False) for counter in falling), None)
    is_blank = np.isnan(steps)
    has_batches = any(map(names.BATCH.fullmatch, counters)) and np.any(steps[1:] == steps[:-1])
    if is_blank.any():
        steps = np.nan_to_num(carried_down(steps, is_blank), nan=np.nanmin(steps))
    counts_steps = is_whole(steps) and not is_blank.any() and not has_batches
    if epochs is not None and np.any(np.diff(steps) * np.diff(epochs) < 0):
        # The steps start again in each epoch.
        steps = np.unique(epochs, return_inverse=True)[1] * (np.ptp(steps) + 1) + steps
    own_counts = (counter for role, counter in counters.items() if names.STEP.fullmatch(role))
    is_one_sequence = any(np.all(counter[1:] > counter[:-1]) for counter in own_counts)
    return Progress(steps, counts_steps, is_one_sequence)


def find_steps(counters: dict[str, np.ndarray]) -> np.ndarray | None:
    """The global step or, failing that, the count of steps that falls least often."""
    ranked = {
        role: ("global" not in role, np.sum(counter[1:] < counter[:-1]))
        for role, counter in counters.items()
        if names.STEP.fullmatch(role)
        and np.isnan(counter).mean() < 0.5
        and np.nanmin(counter) < np.nanmax(counter)
    }
    return counters[min(ranked, key=ranked.__getitem__)] if ranked else None


def carried_down(column: np.ndarray, is_blank: np.ndarray) -> np.ndarray:
    """The column with each blank cell filled from the nearest above."""
    if not is_blank.any():
        return column
    return column[np.maximum.accumulate(np.where(is_blank, 0, np.arange(len(column))))]
