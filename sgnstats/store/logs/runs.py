"""The runs that a log stacks, each in the order of its steps."""

import numpy as np

from sgnstats.store.logs.progress import Progress

_MOST_INTERLEAVED = 32
_ROWS_OF_A_RUN = 20  # with this many rows for each, any number of labels are runs


def label_rows(labels: list[tuple[np.ndarray, list[str]]], n_rows: int) -> dict[str, np.ndarray]:
    """The rows of each named run. A column of labels is given as codes and the text of each code."""
    groups = {"": np.arange(n_rows)}
    constant = []
    for codes, texts in labels:
        present = np.unique(codes)
        if len(present) == 1:
            constant.append(texts[present[0]])
        if n_rows < len(present) * min(len(present), _ROWS_OF_A_RUN):
            continue  # too few rows for each: these name examples or draws
        finer = {}
        for name, rows in groups.items():
            by_label = rows[np.argsort(codes[rows], kind="stable")]
            for part in np.split(by_label, np.flatnonzero(np.diff(codes[by_label])) + 1):
                finer[_joined(name, texts[codes[part[0]]] or "unnamed")] = part
        if len(finer) > len(groups):
            groups = finer
    return {constant[0]: groups[""]} if constant and "" in groups else groups


def order_runs(
    name: str, values: np.ndarray, progress: Progress | None
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The runs that the counter shows among rows of one name, and notes on what was done."""
    if progress is None or np.all(progress.position[1:] > progress.position[:-1]):
        return {name: values}, []
    position = progress.position
    notes = []
    n_falls = np.sum(position[1:] < position[:-1])
    n_rises = np.sum(position[1:] > position[:-1])
    if min(n_falls, n_rises) > len(position) / 3:
        order = np.argsort(position, kind="stable")
        position = position[order]
        values = values[order]
        notes.append("The rows are in no order, and are put in the order of their steps.")
    elif n_falls > n_rises:
        position = position[::-1]
        values = values[::-1]
        notes.append("The rows are newest first, and are put in the order of their steps.")
    starts = _restarts(position)
    if starts:
        notes.append("A new run begins wherever the counter starts again.")
    runs = []
    for steps, part in zip(np.split(position, starts), np.split(values, starts), strict=True):
        if progress.counts_steps:
            found, note = _settle_repeats(steps, part, progress.is_one_sequence)
        else:
            found = [part]
            note = "The counter goes back, as after a resume. All rows are kept, in their order."
            note = note if np.any(steps[1:] < steps[:-1]) else ""
        runs += found
        if note:
            notes.append(f"Run {name!r}: {note}" if name else note)
    if len(runs) == 1:
        return {name: runs[0]}, notes
    return {_joined(name, str(number)): run for number, run in enumerate(runs, 1)}, notes


def _joined(name: str, part: str) -> str:
    return f"{name}/{part}" if name else part


def _restarts(position: np.ndarray) -> list[int]:
    """The rows at which the counter falls more than half of the way back to its run's start."""
    starts = []
    origin = position[0]
    for row in np.flatnonzero(position[1:] < position[:-1]) + 1:
        if position[row] < (origin + position[row - 1]) / 2:
            starts.append(int(row))
            origin = position[row]
    return starts


def _settle_repeats(
    steps: np.ndarray, values: np.ndarray, is_one_sequence: bool
) -> tuple[list[np.ndarray], str]:
    """One run in step order, or the runs that take turns in these rows, and a note."""
    if np.all(steps[1:] > steps[:-1]):
        return [values], ""
    takes_turns = np.sum(steps[1:] == steps[:-1]) > 2  # a resume repeats one step in a row at most
    order = np.argsort(steps, kind="stable")
    steps = steps[order]
    values = values[order]
    repeated = np.flatnonzero(steps[1:] == steps[:-1])
    if not len(repeated):
        return [values], "Some rows are out of order, and are put in the order of their steps."
    if steps[0] == steps[-1]:
        return [values], ""
    are_copies = np.array_equal(values[repeated], values[repeated + 1], equal_nan=True)
    if are_copies or not takes_turns:
        return [np.delete(values, repeated)], (
            "Some steps are logged again, as after a resume. The last value of each is kept, "
            f"which leaves out {len(repeated)} of the {len(values)} rows."
        )
    _, firsts, counts = np.unique(steps, return_index=True, return_counts=True)
    start_together = np.all(counts[1:] <= counts[:-1])
    if start_together and not is_one_sequence and counts[0] <= min(_MOST_INTERLEAVED, len(counts)):
        runs = [values[firsts[counts > turn] + turn] for turn in range(counts[0])]
        return (
            runs,
            f"Steps have up to {counts[0]} rows each, which are taken for interleaved runs.",
        )
    return [values], f"{len(repeated)} rows repeat a step. All of them are kept."
