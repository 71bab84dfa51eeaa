"""In place of a sweep's runs: tasks that take no time, and say where and when they were.

Worker processes import this, so it imports no large library.
"""

import os
import time
from pathlib import Path

from sgnstats.experiment.task import Outcome, Task
from sgnstats.workloads.settings import Settings


def tasks(folder, devices, *, together=1, names=(), data_key=None):
    """Each waits until ``together`` have begun. A name may tell it to fail."""
    names = [*names, *map(str, range(len(names), len(devices)))]
    return [
        Task(name, Settings(data=str(folder), device=device), together, data_key)
        for name, device in zip(names, devices, strict=True)
    ]


def work(task, device, data_folder):
    start = time.time()
    folder = Path(task.settings.data)
    mark = folder / f"{task.name}.begun"
    is_first_try = not mark.exists()
    mark.touch()
    while len(list(folder.glob("*.begun"))) < task.seed:
        assert time.time() < start + 60, "too few tasks run at a time"
        time.sleep(0.01)
    if task.name == "dies" or (task.name == "dies-once" and is_first_try):
        os._exit(1)
    time.sleep(0.03)
    row = {"pid": os.getpid(), "start": start, "end": time.time()}
    if task.data_key:
        path = data_folder / task.data_key
        row |= {"path": path, "written": path.stat().st_mtime_ns, "content": path.read_bytes()}
    error = "AcceleratorError: CUDA error: device-side assert" if task.name == "asserts" else ""
    return Outcome(task.name, rows=[row], error=error, device=device)


def most_at_once(outcomes):
    """By device, the most tasks that were on it at one time."""
    most = {}
    for outcome in outcomes:
        moment = outcome.rows[0]["start"]
        others = [other.rows[0] for other in outcomes if other.device == outcome.device]
        n_running = sum(other["start"] <= moment < other["end"] for other in others)
        most[outcome.device] = max(most.get(outcome.device, 0), n_running)
    return most
