"""The generators that a pass may draw from: which ones it does, and how they are seeded."""

import os
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch

from sgnstats.capture.isolation.code import is_users_file
from sgnstats.tensors.generators import RandomSource, library_sources, seeds_from, torch_sources

_TORCH_ONLY = ContextVar("torch_only", default=False)


@contextmanager
def draws_from_torch_only() -> Iterator[None]:
    """Vouch that the model and data use neither numpy's nor Python's global generator.

    Other threads, such as a Dask worker's, advance those, which would pass for a random model.
    """
    token = _TORCH_ONLY.set(True)
    try:
        yield
    finally:
        _TORCH_ONLY.reset(token)


def _seeds_from_system(frame: FrameType) -> bool:
    return frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None


def _is_called_by_user(frame: FrameType) -> bool:
    """Libraries also use entropy for other ends, such as the names of temporary files."""
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_globals.get("__name__") not in ("random", "secrets"):
            return is_users_file(caller.f_code.co_filename)
    return False


class Randomness:
    """The global generators, and those that the model, the loss or the data hold as their own.

    Unlike other state, a generator is not rewound between passes, which would give every draw the
    same dropout mask. It is seeded by the draw's number, so that any draw can be repeated.
    """

    def __init__(self, device: torch.device) -> None:
        self._users_states: dict[RandomSource, Any] = {}
        self._idle: dict[RandomSource, bytes] = {}  # not drawn from so far, with their fingerprints
        self._in_use: set[RandomSource] = set()
        for source in torch_sources(device) + ([] if _TORCH_ONLY.get() else library_sources()):
            self.add(source)
        self._n_global = len(self._users_states)
        self.draws_entropy = False  # whether a pass makes a generator without a seed

    @property
    def is_used(self) -> bool:
        return bool(self._in_use) or self.draws_entropy

    def add(self, source: RandomSource) -> None:
        self._users_states[source] = source.get_state()

    @contextmanager
    def noticing_entropy(self) -> Iterator[None]:
        """Notice ``default_rng()`` and its kin, which leave no state behind to be compared."""

        def profile(frame: FrameType, event: str, callee: Any) -> None:
            if event == "c_call" and (callee is os.urandom or _seeds_from_system(frame)):
                self.draws_entropy |= _is_called_by_user(frame)

        if sys.getprofile() is not None:  # a profiler is running, and could not be put back
            yield
            return
        sys.setprofile(profile)
        try:
            yield
        finally:
            sys.setprofile(None)

    def seed(self, key: tuple[int, ...], *, idle_too: bool = False) -> None:
        if not (self._in_use or idle_too):
            return
        # The global generators differ in their algorithms, so they can share a seed.
        shared, *separate = seeds_from(key, 1 + len(self._users_states) - self._n_global)
        seeds = [shared] * self._n_global + separate
        for source, seed in zip(self._users_states, seeds, strict=True):
            if idle_too or source in self._in_use:
                source.seed(seed)
        if idle_too:
            idle = (source for source in self._users_states if source not in self._in_use)
            self._idle = {source: source.fingerprint() for source in idle}

    def fingerprints(self) -> list[bytes]:
        return [source.fingerprint() for source in self._users_states]

    def learn(self) -> bool:
        """Note the generators that were drawn from. True if any is new."""
        moved = [source for source, before in self._idle.items() if source.fingerprint() != before]
        for source in moved:
            self._in_use.add(source)
            del self._idle[source]
        return bool(moved)

    def restore(self) -> None:
        self._idle = {}
        # A global generator may also have been met as the user's own, later and already seeded.
        for source, state in reversed(self._users_states.items()):
            source.set_state(state)
