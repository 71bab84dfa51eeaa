"""The generators that a pass may draw from: which ones it does, and how they are seeded."""

import os
import random
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import blake2s
from types import FrameType
from typing import Any

import torch
from torch.utils.data import get_worker_info

from sgnstats.capture.isolation.code import is_users_file
from sgnstats.tensors.generators import (
    RandomSource,
    as_random_source,
    library_sources,
    seeds_from,
    torch_sources,
)

Key = tuple[int, ...]  # seeds a pass
_HOST = torch.device("cpu")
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


def _asks_for_worker(frame: FrameType) -> bool:
    """Torch's own collation asks too, only to know where it should put the batch."""
    if frame.f_code is not get_worker_info.__code__ or frame.f_back is None:
        return False
    package = str(frame.f_back.f_globals.get("__name__")).partition(".")[0]
    return package not in ("torch", "torch_geometric")


class _SeededRead:
    """Seeds the generators, each by its number, for one read of a pass.

    They are rewound afterwards, so the model draws the same wherever its batch was read.
    """

    def __init__(self, numbers: Mapping[RandomSource, int], key: Key, read: int) -> None:
        self._numbers = numbers
        self._name = " ".join(map(str, (*key, read)))

    def __enter__(self) -> None:
        self._states = [(source, source.get_state()) for source in self._numbers]
        for source, number in self._numbers.items():
            digest = blake2s(f"{self._name} {number}".encode(), digest_size=4).digest()
            source.seed(int.from_bytes(digest))

    def __exit__(self, *exception: Any) -> None:
        for source, state in self._states:
            source.set_state(state)


@dataclass(frozen=True)
class SharedGenerators:
    """The host's generators that are in use, in a form that can go to a worker with the data."""

    global_places: list[int]  # among torch's, numpy's and Python's
    own: dict[int, Any]  # by the number of the seed

    @property
    def numbers(self) -> tuple[list[int], list[int]]:
        return self.global_places, list(self.own)

    def seeded_for_read(self, key: Key, read: int) -> AbstractContextManager[None]:
        """As :meth:`Randomness.reading` does in the process that made this."""
        global_sources = torch_sources(_HOST) + library_sources()
        numbers = {global_sources[place]: 0 for place in self.global_places}
        for number, generator in self.own.items():
            source = as_random_source(generator)
            assert source is not None
            numbers[source] = number
        return _SeededRead(numbers, key, read)


class Randomness:
    """The global generators, and those that the model, the loss or the data hold as their own.

    Unlike other state, a generator is not rewound between passes, which would give every draw the
    same dropout mask. It is seeded by the draw's number, so that any draw can be repeated.
    """

    def __init__(self, device: torch.device) -> None:
        self._users_states: dict[RandomSource, Any] = {}
        self._idle: dict[RandomSource, bytes] = {}  # not drawn from so far, with their fingerprints
        self._in_use: set[RandomSource] = set()
        self._drawn_in_reads: set[RandomSource] = set()  # of the idle ones
        self._generators: dict[RandomSource, Any] = {}  # the user's own on the host
        host, *on_device = torch_sources(device)
        libraries = [] if _TORCH_ONLY.get() else library_sources()
        self._host_globals = [host, *libraries]
        # The global generators differ in their algorithms, so they can share a seed.
        self._numbers = dict.fromkeys([host, *on_device, *libraries], 0)
        self._n_global = len(self._numbers)
        self._users_states.update((source, source.get_state()) for source in self._numbers)
        self._seeded: dict[RandomSource, int] = {}  # by the present pass
        self.next_read: tuple[Key, int] = ((0,), 0)  # the pass, and how many reads it has made
        self.asks_for_worker = False  # whether a pass calls get_worker_info()
        self.draws_entropy = False  # whether a pass makes a generator without a seed

    @property
    def is_used(self) -> bool:
        return bool(self._in_use) or self.draws_entropy

    def add(self, source: RandomSource, generator: Any = None) -> None:
        """A worker can seed it only if it is given the ``generator`` behind it."""
        self._users_states[source] = source.get_state()
        self._numbers[source] = len(self._users_states) - self._n_global
        if generator is not None and getattr(generator, "device", _HOST) == _HOST:
            self._generators[source] = generator

    def shared(self) -> SharedGenerators:
        in_use = self._in_use
        return SharedGenerators(
            [place for place, source in enumerate(self._host_globals) if source in in_use],
            {self._numbers[s]: own for s, own in self._generators.items() if s in in_use},
        )

    @contextmanager
    def noticing_entropy(self) -> Iterator[None]:
        """Notice ``default_rng()`` and its kin, which leave no state behind to be compared."""

        def profile(frame: FrameType, event: str, callee: Any) -> None:
            if event == "c_call" and (callee is os.urandom or _seeds_from_system(frame)):
                self.draws_entropy |= _is_called_by_user(frame)
            elif event == "call":
                self.asks_for_worker |= _asks_for_worker(frame)

        if sys.getprofile() is not None:  # a profiler is running, and could not be put back
            yield
            return
        sys.setprofile(profile)
        try:
            yield
        finally:
            sys.setprofile(None)

    def seed(self, key: Key, *, idle_too: bool = False) -> None:
        self.next_read = (key, 0)
        self._seeded = {s: n for s, n in self._numbers.items() if idle_too or s in self._in_use}
        if self._seeded:
            seeds = seeds_from(key, 1 + max(self._seeded.values()))
            for source, number in self._seeded.items():
                source.seed(seeds[number])
        if idle_too:
            idle = (source for source in self._users_states if source not in self._in_use)
            self._idle = {source: source.fingerprint() for source in idle}

    def skip_read(self) -> None:
        """Count a read that was made elsewhere."""
        key, number = self.next_read
        self.next_read = (key, number + 1)

    def reading(self) -> AbstractContextManager[None]:
        """Around the reading of one batch, which has seeds of its own within its pass."""
        seeded = _SeededRead(self._seeded, *self.next_read)
        self.skip_read()
        return seeded if self._in_use.issuperset(self._seeded) else self._noticing_idle(seeded)

    @contextmanager
    def _noticing_idle(self, seeded: _SeededRead) -> Iterator[None]:
        """Once a generator is rewound, :meth:`learn` cannot see that the read drew from it."""
        with seeded:
            idle = {s: s.fingerprint() for s in self._seeded if s not in self._in_use}
            yield
            self._drawn_in_reads.update(s for s in idle if s.fingerprint() != idle[s])

    def fingerprints(self) -> list[bytes]:
        return [source.fingerprint() for source in self._users_states]

    def learn(self) -> bool:
        """Note the generators that were drawn from. True if any is new."""
        moved = [
            source
            for source, before in self._idle.items()
            if source in self._drawn_in_reads or source.fingerprint() != before
        ]
        for source in moved:
            self._in_use.add(source)
            del self._idle[source]
        return bool(moved)

    def restore(self) -> None:
        self._idle = {}
        # A global generator may also have been met as the user's own, later and already seeded.
        for source, state in reversed(self._users_states.items()):
            source.set_state(state)
