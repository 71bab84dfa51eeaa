"""Tell the user, once, if watching takes more of the training time than was promised."""

from collections import deque
from statistics import median
from time import perf_counter

import torch

from sgnstats.capture.notices import say

_MUCH = 0.1  # of the training time
_NOTICEABLE = 0.05  # seconds that a measured step adds
_FEWEST_TIMED = 7  # steps of each kind; the first of each also warms up


class Cost:
    """Compares the times between two updates, on measured steps and on the others."""

    def __init__(self, *, is_quiet: bool) -> None:
        self._is_done = is_quiet
        self._is_measured = False
        self._last = perf_counter()
        self._n_steps = 0
        self._n_plain_in_a_row = 0
        self._measured: list[float] = []
        self._plain: deque[float] = deque(maxlen=100)

    def wait_for(self, device: torch.device) -> None:
        """Before a measured step: what a device still has queued is the work of the steps before."""
        n_queued = min(self._n_plain_in_a_row, len(self._plain))
        if self._is_done or device.type == "cpu" or not n_queued:
            return
        start = perf_counter()
        torch.zeros((), device=device).item()
        waited = perf_counter() - start
        self._last += waited
        total = waited + sum(self._plain.pop() for _ in range(n_queued))
        self._plain.extend([total / n_queued] * n_queued)

    def note_measurement(self) -> None:
        self._is_measured = True

    def end_step(self, *, is_compiled: bool) -> None:
        if self._is_done:
            return
        now = perf_counter()
        (self._measured if self._is_measured else self._plain).append(now - self._last)
        self._last = now
        self._n_plain_in_a_row = 0 if self._is_measured else self._n_plain_in_a_row + 1
        self._is_measured = False
        self._n_steps += 1
        if min(len(self._measured), len(self._plain)) >= _FEWEST_TIMED:
            self._is_done = True
            self._tell(is_compiled)

    def _tell(self, is_compiled: bool) -> None:
        plain = median(self._plain)
        measured = median(self._measured)
        share = max(measured / plain - 1, 0) * (len(self._measured) - 1) / (self._n_steps - 1)
        if not is_compiled and (share < _MUCH or measured - plain < _NOTICEABLE):
            return
        uncompiled = (
            " Measured steps run without torch.compile, so their rounding and their dropout masks "
            "may differ from those of a compiled step."
        )
        say(
            f"a monitored step takes {measured:.3g} s and another {plain:.3g} s, which "
            f"adds {share:.0%} to the training time. A larger every= lowers that."
            f"{uncompiled if is_compiled else ''}"
        )
