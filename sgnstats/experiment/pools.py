"""Run tasks on this machine's cores and GPUs, and hand back each as it ends."""

import shutil
from collections import Counter, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

from joblib import cpu_count
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from joblib.externals.loky.process_executor import ShutdownExecutorError

from sgnstats.experiment import gpus
from sgnstats.experiment.task import DIED, Outcome, Task, work

_IDLE_SECONDS = 60  # after which a worker ends, so that a killed driver leaves none for long
_ONE_THREAD = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")},
    "VECLIB_MAXIMUM_THREADS": "1",
}


def locally(
    tasks: Sequence[Task], files: Mapping[str, Path], jobs: int | None
) -> Generator[Outcome, None, None]:
    """``files`` are the user's data, by ``Task.data_key``. One job on the CPU needs no worker."""
    requests = dict.fromkeys(task.settings.device for task in tasks)
    candidates = {requested: gpus.candidates(requested) for requested in requests}
    with TemporaryDirectory(prefix="sgnstats-", ignore_cleanup_errors=True) as scratch:
        data_folder = Path(scratch)
        for key, path in files.items():  # copies, since the user may change a file meanwhile
            (data_folder / key).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, data_folder / key)
        if jobs == 1 and all(devices == ["cpu"] for devices in candidates.values()):
            yield from (work(task, "cpu", data_folder) for task in tasks)
            return
        with closing(_Workers(tasks, candidates, jobs, data_folder)) as workers:
            yield from workers.outcomes()
        # A death ends all runs on that device. They go again one by one, which finds the killer.
        with closing(_Workers(workers.interrupted, candidates, 1, data_folder)) as alone:
            yield from alone.outcomes()
        yield from (Outcome(task.name, error=DIED) for task in alone.interrupted)


class _Workers:
    """A pool of processes for each device, so that no process holds memory on two GPUs.

    A task waits here until it can start, and then goes to the least busy of its ``candidates``.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        candidates: Mapping[str, list[str]],
        jobs: int | None,
        data_folder: Path,
    ) -> None:
        self.interrupted: list[Task] = []  # by the end of their pool
        self._candidates = candidates
        self._most_running = jobs or len(tasks)
        self._data_folder = data_folder
        self._waiting: dict[str, deque[Task]] = {}
        for task in tasks:
            self._waiting.setdefault(task.settings.device, deque()).append(task)
        self._sizes = self._pool_sizes(jobs)
        self._pools: dict[str, ProcessPoolExecutor] = {}
        self._running: dict[Future[Outcome], tuple[Task, str]] = {}

    def outcomes(self) -> Iterator[Outcome]:
        self._start_what_fits()
        while self._running:
            ended = wait(self._running, return_when=FIRST_COMPLETED).done
            outcomes = [self._collect(future) for future in ended]
            self._start_what_fits()
            yield from filter(None, outcomes)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(kill_workers=bool(self._running))

    def _pool_sizes(self, jobs: int | None) -> dict[str, int]:
        """By default one process a GPU and one a core. ``jobs`` is split evenly over the GPUs."""
        sizes: Counter[str] = Counter()
        for requested, queue in self._waiting.items():
            devices = self._candidates[requested]
            share = ceil(min(len(queue), self._most_running) / len(devices))
            sizes.update(dict.fromkeys(devices, share))
        return {
            device: min(size, jobs or (cpu_count() if device == "cpu" else 1))
            for device, size in sizes.items()
        }

    def _start_what_fits(self) -> None:
        while len(self._running) < self._most_running:
            load = Counter(device for _, device in self._running.values())
            # Of equally busy devices, one goes first to a task that has no other choice.
            options = [
                (load[device], len(self._candidates[requested]), device, requested)
                for requested, queue in self._waiting.items()
                for device in self._candidates[requested]
                if queue and load[device] < self._sizes[device]
            ]
            if not options:
                return
            *_, device, requested = min(options)
            task = self._waiting[requested].popleft()
            self._running[self._submit(task, device)] = (task, device)

    def _submit(self, task: Task, device: str) -> Future[Outcome]:
        if device not in self._pools:
            self._pools[device] = ProcessPoolExecutor(
                self._sizes[device], timeout=_IDLE_SECONDS, env=_ONE_THREAD
            )
        try:
            return self._pools[device].submit(work, task, device, self._data_folder)
        except BrokenProcessPool:
            self._pools.pop(device).shutdown()
            return self._submit(task, device)

    def _collect(self, future: Future[Outcome]) -> Outcome | None:
        task, device = self._running.pop(future)
        try:
            outcome = future.result()
        except (BrokenProcessPool, ShutdownExecutorError):
            self.interrupted.append(task)
            return None
        # After such an error, every later use of CUDA in that process may fail.
        if "CUDA error" in outcome.error and device in self._pools:
            self._pools.pop(device).shutdown(kill_workers=True)
        return outcome
