"""A callback numbers the trainings that it has seen from 1, and keeps each apart."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sgnstats._checks import count

Run = TypeVar("Run")


def in_own_folder(options: Mapping[str, Any], run: int) -> dict[str, Any]:
    """The first run is written to ``options["folder"]``, and later ones to folders in it."""
    if run == 1 or options.get("folder") is None:
        return dict(options)
    return {**options, "folder": Path(options["folder"], f"run-{run}")}


def chosen_run(runs: Sequence[Run], run: int | None) -> Run:
    """By default the latest."""
    if not runs:
        raise ValueError("Nothing has been recorded. Give the callback to a Trainer and train.")
    number = len(runs) if run is None else count("run", run)
    if number > len(runs):
        raise ValueError(f"run={run}, but the callback has seen {len(runs)} runs.")
    return runs[number - 1]
