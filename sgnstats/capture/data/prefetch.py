"""Read the batches of a pass: in this process, or ahead of time in the loader's workers.

Each read is seeded by its pass's key and its place in the pass, apart from the model's own random
numbers. So it gives the same batch in any process, and workers change only the time it takes.
"""

import shutil
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from statistics import median_low
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from sgnstats.capture.data.contents import Contents, contents_of
from sgnstats.capture.data.datasets import DatasetSource
from sgnstats.capture.data.source import Source
from sgnstats.capture.data.workers import (
    Crew,
    Declined,
    Result,
    Task,
    Workers,
    start_method,
    watch_examples,
)
from sgnstats.capture.errors import NotApplicable, StateDrifted
from sgnstats.capture.isolation import Isolation
from sgnstats.capture.isolation.randomness import Key, Randomness

Pass = tuple[Key, list[Tensor]]  # its key, and the positions of its reads in their order

_FORK_SECONDS = 0.1  # to start and stop one worker
_SPAWN_SECONDS = 8.0  # for all, since they import their modules side by side
_SECONDS_A_TENSOR = 1e-3  # to receive it from a worker
_SECONDS_A_BYTE = 5e-10
_N_TIMED = 5  # the latest reads
_SHARED_MEMORY = "/dev/shm"
# A worker_init_fn that names nothing else only seeds, and each read is seeded anew.
_SEEDING_NAMES = frozenset(
    "torch np numpy random seed manual_seed initial_seed get_state set_seed int".split()
)
_SEEDING_FUNCTIONS = ("seed_worker", "pl_worker_init_function")
_SEEDING_PACKAGES = ("transformers", "lightning", "lightning_fabric")
_DIFFERS = (
    "The loader's workers read other values than the calling process does, so the data set "
    "depends on worker_init_fn or get_worker_info(). A capture reads examples in its own process "
    "too, where neither applies. "
)


class Reader:
    """Gives each pass its batches. :meth:`close` stops any workers."""

    def __init__(
        self, source: Source, data: Any, isolation: Isolation, randomness: Randomness, budget: int
    ) -> None:
        self._source = source
        self._isolation = isolation
        self._randomness = randomness
        self._prefetcher = None
        if isinstance(source, DatasetSource) and isinstance(data, DataLoader) and data.num_workers:
            self._prefetcher = _Prefetcher(data, source, isolation, randomness, budget)

    def fetch(self, positions: Tensor) -> Any:
        """Within a pass, its next batch."""
        source = self._source
        watch_examples(source, self._isolation, positions)
        if not isinstance(source, DatasetSource):
            return source.fetch(positions)
        if self._prefetcher is not None:
            return self._prefetcher.fetch(positions)
        with self._randomness.reading():
            batch = source.read(positions)
        return source.placed(batch)

    def ahead(self, passes: Iterable[Pass]) -> Iterable[Pass]:
        """The same passes. When one is yielded, :meth:`fetch` may find its batches ready.

        Call it, and advance it, outside any pass.
        """
        return passes if self._prefetcher is None else self._prefetcher.ahead(list(passes))

    def chunks_ahead(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """As :meth:`ahead`, for passes with the default key that each read one chunk."""
        return (chunk for _, (chunk,) in self.ahead(((0,), [chunk]) for chunk in chunks))

    def require_same_in_workers(self, first: Pass) -> None:
        """After the first pass, ask the workers for it too if they may set up the data set."""
        if self._prefetcher is not None:
            self._prefetcher.require_same_in_workers(first)

    def close(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()


def _only_seeds(worker_init_fn: Any) -> bool:
    function = worker_init_fn.func if isinstance(worker_init_fn, partial) else worker_init_fn
    code = getattr(function, "__code__", None)
    if code is None:
        return function is None
    if str(function.__module__).partition(".")[0] in _SEEDING_PACKAGES:
        return function.__name__ in _SEEDING_FUNCTIONS
    return not code.co_freevars and _SEEDING_NAMES.issuperset(code.co_names)


def _n_examples(one: Pass) -> int:
    return sum(map(len, one[1]))


def _tasks(passes: Sequence[Pass], n_workers: int) -> list[Task]:
    return [
        Task(key, [part.numpy() for part in parts], is_last=number >= len(passes) - n_workers)
        for number, (key, parts) in enumerate(passes)
    ]


class _Differs(NotApplicable):
    """The workers' batches are not this process's, although those repeat."""


class _Prefetcher:
    def __init__(
        self,
        loader: DataLoader,
        source: DatasetSource,
        isolation: Isolation,
        randomness: Randomness,
        budget: int,
    ) -> None:
        self._loader = loader
        self._source = source
        self._isolation = isolation
        self._randomness = randomness
        self._budget = budget
        self._ready: dict[tuple[Key, int], tuple[Tensor, Any]] = {}  # by pass and number of read
        self._started: list[Workers] = []
        self._idle: list[Workers] = []
        self._generators = randomness.shared()  # as the workers have them
        self._may_start = True
        self._has_compared = False
        self._seconds: deque[float] = deque(maxlen=_N_TIMED)  # to read an example here
        self._bytes_an_example = 0.0
        self._n_tensors = 1  # of a pass

    def fetch(self, positions: Tensor) -> Any:
        expected, batch = self._ready.pop(self._randomness.next_read, (None, None))
        if expected is not None and torch.equal(expected, positions):
            self._randomness.skip_read()
            return self._source.placed(batch, may_be_reused=False)
        return self._source.placed(self._read(positions))

    def _read(self, positions: Tensor) -> Any:
        with self._randomness.reading():
            start = time.perf_counter()
            batch = self._source.read(positions)
            self._seconds.append((time.perf_counter() - start) / max(len(positions), 1))
        return batch

    def close(self) -> None:
        self._ready = {}
        self._idle = []
        if self._started:
            try:
                self._started.pop().close()
            finally:
                self.close()

    def _stop(self, workers: Workers) -> None:
        if workers in self._started:
            self._started.remove(workers)
            workers.close()

    # Whether workers pay

    def _start_seconds(self) -> float:
        if self._idle:
            return 0
        is_forked = start_method(self._loader) == "fork"
        return _FORK_SECONDS * self._loader.num_workers if is_forked else _SPAWN_SECONDS

    def _would_pay(self, n_passes: int, n_examples: int) -> bool:
        if not (self._may_start and self._seconds):
            return False
        n_at_once = min(self._loader.num_workers + 1, n_passes)  # the model's pass counts as one
        n_tested = 0 if self._idle else min(n_examples / n_passes, self._loader.batch_size or inf)
        saved = median_low(self._seconds) * (n_examples * (1 - 1 / n_at_once) - 2 * n_tested)
        receiving = n_passes * self._n_tensors * _SECONDS_A_TENSOR
        receiving += n_examples * self._bytes_an_example * _SECONDS_A_BYTE
        return saved > receiving + self._start_seconds()

    def _crew(self, n_examples: int) -> Crew:
        """For passes of this size, which may be far larger than the loader's batches."""
        loader = self._loader
        room = self._budget // 4
        with suppress(OSError):
            room = min(room, shutil.disk_usage(_SHARED_MEMORY).free // 2)
        n_held = int(room / max(self._bytes_an_example * n_examples, 1)) - 1
        if n_held < 1:
            raise NotApplicable("the batches that workers hold would not fit in memory")
        n_workers = min(loader.num_workers, n_held)
        return Crew(
            n_workers=n_workers,
            prefetch_factor=min(loader.prefetch_factor or 1, n_held // n_workers),
            timeout=loader.timeout * max(1, n_examples / (loader.batch_size or 1)),
        )

    # Starting them

    def _read_here(self, one: Pass) -> Contents:
        """It leaves the state as a pass finds it, for workers to be started from."""
        key, parts = one
        batches = []
        with self._isolation.fresh_pass(key):
            for part in parts:
                watch_examples(self._source, self._isolation, part)
                batches.append(self._read(part))
        contents = contents_of(batches)
        self._isolation.fresh_pass(key)
        self._bytes_an_example = contents.n_bytes / _n_examples(one)
        self._n_tensors = max(len(contents.arrays), 1)
        return contents

    def _tested_workers(self, crew: Crew, one: Pass, expected: Contents) -> Workers:
        """New workers, each of which has read this pass as the calling process does."""
        workers = Workers(self._loader, self._source, self._generators, crew, self._budget)
        self._started.append(workers)
        try:
            results = list(workers.results(_tasks([one] * crew.n_workers, crew.n_workers)))
            for result in results:
                self._require_as_expected(result, one, expected)
        except NotApplicable:
            self._stop(workers)
            raise
        return workers

    def _require_as_expected(self, result: Result, one: Pass, expected: Contents) -> None:
        if isinstance(result, Exception):
            raise result
        if isinstance(result, Declined):
            raise NotApplicable("a worker cannot read the data set as the calling process does")
        if self._isolation.draws_entropy or contents_of(result).agrees_with(expected):
            return
        if self._read_here(one).agrees_with(expected):
            raise _Differs
        raise NotApplicable("a batch does not repeat")

    def _forget_if_more_is_random(self) -> None:
        generators = self._randomness.shared()
        if generators.numbers != self._generators.numbers:
            self.close()
            self._generators = generators
            self._may_start = True

    def require_same_in_workers(self, first: Pass) -> None:
        may_differ = self._randomness.asks_for_worker or not _only_seeds(
            self._loader.worker_init_fn
        )
        if self._has_compared or not may_differ or not _n_examples(first):
            return
        self._has_compared = True
        self._forget_if_more_is_random()
        try:
            expected = self._read_here(first)
            self._idle.append(self._tested_workers(self._crew(_n_examples(first)), first, expected))
        except _Differs:
            key, parts = first
            # Augmentation may only be seeded in another way there, which keeps its law.
            if self._read_here(((*key, 1), parts)).agrees_with(expected):
                raise ValueError(
                    _DIFFERS + "Pass a loader with num_workers=0 over a data set that is set up."
                ) from None
            self._give_up_as_different()
        except NotApplicable as reason:
            self._may_start = False
            warnings.warn(
                "The examples are read in the calling process, without worker_init_fn and with "
                "get_worker_info() as None. Whether that changes them is not known, because "
                f"{reason}.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _give_up_as_different(self) -> None:
        self._may_start = False
        warnings.warn(
            _DIFFERS + "All were read there. The numbers hold if the workers only seed otherwise.",
            RuntimeWarning,
            stacklevel=2,
        )

    def _workers_for(self, passes: Sequence[Pass]) -> Workers | None:
        """None if they cannot be had, or if the size of a batch shows that they would not pay."""
        sizes = list(map(_n_examples, passes))
        key, parts = next(one for one, size in zip(passes, sizes, strict=True) if size)
        tested = key, [part[: self._loader.batch_size] for part in parts]
        try:
            if self._idle and self._idle[-1].crew == self._crew(max(sizes)):
                return self._idle.pop()
            while self._idle:
                self._stop(self._idle.pop())
            expected = self._read_here(tested)
            if self._would_pay(len(passes), sum(sizes)):
                return self._tested_workers(self._crew(max(sizes)), tested, expected)
        except _Differs:
            self._give_up_as_different()
        except NotApplicable:
            self._may_start = False
        return None

    # Reading ahead

    def ahead(self, passes: list[Pass]) -> Iterator[Pass]:
        self._forget_if_more_is_random()
        n_examples = sum(map(_n_examples, passes))
        for number, one in enumerate(passes):
            # The first few are timed, in case the earlier reads were not like them.
            if number <= _N_TIMED and self._would_pay(len(passes) - number, n_examples):
                workers = self._workers_for(passes[number:])
                if workers is not None:
                    yield from self._from_workers(workers, passes[number:])
                    return
            n_examples -= _n_examples(one)
            yield one

    def _from_workers(self, workers: Workers, passes: list[Pass]) -> Iterator[Pass]:
        results = workers.results(_tasks(passes, workers.crew.n_workers))
        n_due = len(passes)
        try:
            for (key, parts), result in zip(passes, results, strict=False):
                n_due -= 1
                if result is Declined.DRIFTED:
                    self._may_start = False
                    raise StateDrifted
                if isinstance(result, list):
                    reads = enumerate(zip(parts, result, strict=True))
                    self._ready = {(key, number): read for number, read in reads}
                if not n_due:
                    self._idle.append(workers)
                yield key, parts
                self._ready = {}
                # The pass has read for itself, and so has raised any error that is not the worker's.
                if isinstance(result, Exception):
                    raise result
        finally:
            if n_due:
                self._stop(workers)
