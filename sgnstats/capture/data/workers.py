"""Processes that read batches as a DataLoader's workers do, each pass from the same state."""

import copy
import multiprocessing
import os
import pickle
import stat
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from sgnstats.capture.data.datasets import DatasetSource
from sgnstats.capture.data.source import HOST, Source
from sgnstats.capture.errors import CannotRestore, MissingInternal, NotApplicable
from sgnstats.capture.isolation import Isolation, Owner, observing_passes
from sgnstats.capture.isolation.randomness import Key, SharedGenerators
from sgnstats.capture.trace import internals

_OPEN_FILES = Path("/proc/self/fd")
_READING_TO_COMPARING = 5  # the least ratio of a worker's time on the two


@dataclass(frozen=True)
class Task:
    """The reads of one pass."""

    key: Key
    parts: list[np.ndarray]
    is_last: bool  # for its worker, which then compares all state


class Declined(Enum):
    """Why a worker gives no batches."""

    UNFIT = auto()  # it cannot read this pass as the calling process does
    DRIFTED = auto()  # its earlier passes may have started from a changed state


Result = list[Any] | Declined | Exception  # a batch for each part, if all went well


@dataclass(frozen=True, kw_only=True)
class Crew:
    """How many workers there are, and how far they run ahead."""

    n_workers: int
    prefetch_factor: int
    timeout: float


def watch_examples(source: Source, isolation: Isolation, positions: Tensor) -> None:
    if isolation.has_unwatched_examples:
        isolation.watch_examples(source.stored_keys(positions))


def start_method(loader: DataLoader) -> str:
    """Without fixing the default one, which a script may yet set."""
    if loader.multiprocessing_context is not None:
        return loader.multiprocessing_context.get_start_method()
    default = multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_start_method(allow_none=True) or default


class Workers:
    """One set of processes, with the settings of the user's loader but none of its state.

    Raises NotApplicable if they cannot be started.
    """

    def __init__(
        self,
        loader: DataLoader,
        source: DatasetSource,
        generators: SharedGenerators,
        crew: Crew,
        budget: int,
    ) -> None:
        self.crew = crew
        self._processes: list[Any] = []
        self._tasks: list[Task] = []
        self._results: Iterator[Result] | None = None
        method = start_method(loader)
        share = budget // crew.n_workers
        worker = _Worker(_sent((source, generators, loader.worker_init_fn), method, share), share)
        with warnings.catch_warnings(action="ignore"):  # of their number, as the user's loader has
            self._loader = DataLoader(
                worker,
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_unchanged,
                num_workers=crew.n_workers,
                prefetch_factor=crew.prefetch_factor,
                timeout=crew.timeout,
                pin_memory=loader.pin_memory and source.device.type == "cuda",
                multiprocessing_context=_keeping_processes(method, self._processes),
                generator=torch.Generator(HOST),
                persistent_workers=True,
            )

    def results(self, tasks: Sequence[Task]) -> Iterator[Result]:
        """In order. The workers take the tasks in turn."""
        self._tasks[:] = tasks
        try:
            with warnings.catch_warnings(action="ignore"):
                self._results = iter(self._loader)
        except OSError as error:
            raise NotApplicable(f"no process could be started ({error})") from None
        return self._results

    def close(self) -> None:
        try:
            if self._results is not None:
                with suppress(MissingInternal):
                    internals.stop_workers(self._results)
        finally:
            self._results = None
            del self._loader
            for process in self._processes:
                if process.is_alive():  # the start was cut short
                    process.kill()
                    process.join()


def _keeping_processes(method: str, processes: list[Any]) -> Any:
    """A multiprocessing context that lists the processes that it makes."""
    context: Any = copy.copy(multiprocessing.get_context(method))
    make = context.Process

    def process(*args: Any, **kwargs: Any) -> Any:
        processes.append(make(*args, **kwargs))
        return processes[-1]

    context.Process = process
    return context


def _unchanged(result: Result) -> Result:
    return result


def _sent(contents: tuple[Any, ...], method: str, room: int) -> tuple[Any, ...] | bytes:
    """What a worker is given. Torch's own way would move the user's tensors to shared memory."""
    if multiprocessing.current_process().daemon:
        raise NotApplicable("a daemonic process cannot have workers")
    if method == "fork":
        if not _OPEN_FILES.exists():
            raise NotApplicable("forked workers would share the places in open files")
        return contents
    file = _LimitedFile(room)
    try:
        pickle.dump(contents, file, pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # a class may refuse in any way
        raise NotApplicable(f"the data set cannot be sent to a worker ({error})") from None
    return b"".join(file.pieces)


class _LimitedFile:
    def __init__(self, room: int) -> None:
        self.pieces: list[Any] = []
        self._room = room

    def write(self, piece: Any) -> None:
        self._room -= memoryview(piece).nbytes
        if self._room < 0:
            raise MemoryError("a copy for each worker exceeds memory_budget")
        self.pieces.append(bytes(piece))


def _open_files_anew() -> None:
    """A forked process shares its place in each open file with its parent and its siblings."""
    assert sys.platform != "win32"
    import fcntl

    for link in list(_OPEN_FILES.iterdir()):
        descriptor = int(link.name)
        with suppress(OSError):
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if mode == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                with link.open("rb", buffering=0) as own:
                    own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), descriptor)


def _portable(error: Exception) -> Exception:
    """An error that can be sent to the calling process, with its traceback as a note."""
    note = "In a worker of the DataLoader:\n" + "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error


class _Worker(Dataset):
    """The data set that torch's workers are given. Its indices are tasks."""

    def __init__(self, contents: tuple[Any, ...] | bytes, budget: int) -> None:
        self._contents = contents
        self._budget = budget
        self._read: Callable[[Task], Result] | None = None

    def __getitem__(self, task: Task) -> Result:
        with observing_passes(lambda: None):  # a fork inherits the calling process's observer
            try:
                self._read = self._read or self._set_up()
                return self._read(task)
            except (NotApplicable, CannotRestore):
                return Declined.UNFIT
            except Exception as error:
                is_locked_array = isinstance(error, ValueError) and "read-only" in str(error)
                return Declined.UNFIT if is_locked_array else _portable(error)

    def _set_up(self) -> Callable[[Task], Result]:
        if isinstance(self._contents, bytes):
            try:
                self._contents = pickle.loads(self._contents)
            except Exception:  # such as a class that a notebook has defined
                raise NotApplicable from None
        else:
            _open_files_anew()
        assert isinstance(self._contents, tuple)
        source, generators, worker_init_fn = self._contents
        info = get_worker_info()
        assert info is not None
        object.__setattr__(info, "dataset", source.dataset)
        if worker_init_fn is not None:
            worker_init_fn(info.id)
        return _IsolatedReads(source, generators, self._budget)


class _IsolatedReads:
    """Within a worker, what reading changes is put back before each pass, as it is outside."""

    def __init__(self, source: DatasetSource, generators: SharedGenerators, budget: int) -> None:
        self._source = source
        self._generators = generators
        self._isolation = Isolation(HOST, budget)  # never left: the process ends with it
        self._isolation.watch({Owner.DATA: [source.dataset, source.collate]})
        self._isolation.reset_tallies_too()
        self._n_uncompared = 0  # passes
        self._next_comparison = 0.0

    def __call__(self, task: Task) -> Result:
        isolation = self._isolation
        batches = []
        for number, part in enumerate(task.parts):
            positions = torch.from_numpy(part)
            with ExitStack() as stack:
                stack.enter_context(isolation.guarded() if number else isolation.fresh_pass((0,)))
                watch_examples(self._source, isolation, positions)
                stack.enter_context(isolation.without_draws())
                stack.enter_context(self._generators.seeded_for_read(task.key, number))
                batches.append(self._source.read(positions))
        if self._has_drifted(task):
            return Declined.DRIFTED
        # A batch is sent while the next pass is read, and may share memory with what that resets.
        return copy.deepcopy(batches) if isolation.writes_tensors(()) else batches

    def _has_drifted(self, task: Task) -> bool:
        """Learn what reading changes: after each pass if that is cheap, or else now and then."""
        self._n_uncompared += 1
        start = time.perf_counter()
        if start < self._next_comparison and not task.is_last:
            return False
        has_drifted = self._isolation.learn() and self._n_uncompared > 1
        self._n_uncompared = 0
        end = time.perf_counter()
        self._next_comparison = end + _READING_TO_COMPARING * (end - start)
        return has_drifted
