"""What a recorder says on stderr: its cost, and the progress of a long measurement."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import perf_counter

from sgnstats._text import printable
from sgnstats.capture.isolation import observing_passes
from sgnstats.capture.schedule import Schedule

_PATIENCE = 5  # seconds for which a measurement is silent
_REDRAW = 0.25  # seconds
_GROWTH = 4  # of the time between two lines in a log
_BAR = 20  # characters


def say(text: str) -> None:
    _write(f"sgnstats: {text}\n")


def _write(text: str) -> None:
    with suppress(Exception):  # a closed pipe must not end the training
        sys.stderr.write(printable(text, sys.stderr))
        sys.stderr.flush()


def first_cost(seconds: float) -> str:
    return (
        f"the first measurement of the noise took {_duration(seconds)}. Later ones may be quicker. "
        "verbose=False hides these lines."
    )


def share_on_schedule(schedule: Schedule, cost: float, seconds_a_step: float) -> str:
    if schedule.period is None:
        listed = schedule.listed
        last = max(listed[0], listed[-1]) if isinstance(listed, range) else max(listed)
        steps_between = max(last, 1) / len(listed)
        when = f"at the {len(listed):,} listed steps"
    else:
        steps_between = schedule.period
        when = f"at every={schedule.period}"
    percent = 100 * cost / (steps_between * seconds_a_step)
    return (
        f"a training step takes {_duration(seconds_a_step)}, so {when} measuring adds about "
        f"{_rounded(percent)}% to the training time. To lower that, lower n_draws, or pass "
        "overhead=0.05 in place of every."
    )


def steps_at_overhead(overhead: float, cost: float, seconds_a_step: float) -> str:
    steps_between = max(round(cost / (overhead * seconds_a_step)), 1)
    return (
        f"a training step takes {_duration(seconds_a_step)}, so overhead={overhead:g} allows a "
        f"measurement about every {steps_between:,} steps. For more of them, lower n_draws."
    )


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _duration(seconds: float) -> str:
    return f"{_rounded(seconds)} s" if seconds >= 1 else f"{_rounded(1000 * seconds)} ms"


@contextmanager
def showing_progress(step: int, expected_seconds: float | None) -> Iterator[None]:
    """Within it, the passes of a capture that takes long are shown."""
    progress = _Progress(step, expected_seconds)
    try:
        with observing_passes(progress.count_pass):
            yield
    finally:
        progress.erase()


class _Progress:
    """One line that is written over, or on a pipe a few lines, further and further apart.

    Nothing that the model can reach may hold it, or a capture would put its counter back. It does
    without rich, which draws from Python's global generator and needs ipywidgets in a notebook.
    """

    def __init__(self, step: int, expected_seconds: float | None) -> None:
        self._step = step
        self._expected_seconds = expected_seconds
        self._start = perf_counter()
        self._next: float = _PATIENCE
        self._n_passes = 0
        self._width = 0

    def count_pass(self) -> None:
        self._n_passes += 1
        seconds = perf_counter() - self._start
        if seconds < self._next:
            return
        of = f" of about {self._expected_seconds:.0f}" if self._expected_seconds else ""
        text = f"measuring step {self._step}: {seconds:.0f}{of} s, {self._n_passes:,} passes"
        if _is_on_screen():
            line = f"sgnstats: {self._bar(seconds)}{text}"
            _write(f"\r{line:{self._width}}")
            self._width = max(self._width, len(line))
            self._next = seconds + _REDRAW
        else:
            say(text)
            self._next = seconds * _GROWTH

    def _bar(self, seconds: float) -> str:
        """The first measurement has none, since its length is not known."""
        if not self._expected_seconds:
            return ""
        n_filled = min(int(_BAR * seconds / self._expected_seconds), _BAR - 1)
        return f"[{'#' * n_filled:{_BAR}}] "

    def erase(self) -> None:
        if self._width:
            _write(f"\r{' ' * self._width}\r")


def _is_on_screen() -> bool:
    with suppress(Exception):
        return "ipykernel" in type(sys.stderr).__module__ or sys.stderr.isatty()
    return False
