"""What the benchmarks share: the clock, the table and the machine's description."""

import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def best_of(*jobs: Callable[[], Any], seconds: float = 3, most: int = 15) -> list[float]:
    """Each job's shortest run. They take turns, so that a busy moment is not one job's alone."""
    best, start = [float("inf")] * len(jobs), time.perf_counter()
    for _ in range(most):
        for i, job in enumerate(jobs):
            before = time.perf_counter()
            job()
            best[i] = min(best[i], time.perf_counter() - before)
        if time.perf_counter() - start > seconds:
            break
    return best


def row(cells: Sequence[Any]) -> None:
    """One row of a Markdown table, printed at once."""
    print(
        "|",
        " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def header(*titles: str) -> None:
    row(titles)
    row(["---"] * len(titles))


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{len(names)} cores of {names[0]}" if names else platform.processor()
