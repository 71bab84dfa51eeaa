"""Run tasks on this machine's cores or on a Dask cluster, and hand back each as it ends."""

from collections.abc import Iterator, Sequence

from joblib import Parallel, delayed
from joblib.externals.loky.process_executor import TerminatedWorkerError

from sgnstats.experiment.task import Outcome, Task, work

_DIED = "Its worker died each time that it ran, perhaps for lack of memory."


def locally(tasks: Sequence[Task], jobs: int) -> Iterator[Outcome]:
    pending = {task.name: task for task in tasks}

    def run(names: list[str], n_jobs: int) -> Iterator[Outcome]:
        pool = Parallel(
            n_jobs, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs"
        )
        for outcome in pool([delayed(work)(pending[name]) for name in names]):
            del pending[outcome.name]
            yield outcome

    while pending:
        try:
            yield from run(list(pending), min(jobs, max(len(pending), 2)))
        except TerminatedWorkerError:
            # Those that were running go again one by one, which finds the one that kills.
            for name in list(pending)[:jobs]:
                try:
                    yield from run([name], 2)
                except TerminatedWorkerError:
                    yield Outcome(pending.pop(name).name, None, [], _DIED)


def on_dask(tasks: Sequence[Task], address: str) -> Iterator[Outcome]:
    """Dask itself gives a dead worker's tasks to the others."""
    try:
        from distributed import Client, KilledWorker, as_completed
    except ModuleNotFoundError:
        raise ValueError(
            "A scheduler needs Dask. Install sgnstats with the extra 'cluster'."
        ) from None

    with Client(address, set_as_default=False) as client:
        names = {client.submit(work, task, pure=False): task.name for task in tasks}
        for future in as_completed(names, loop=client.loop):
            name = names.pop(future)
            try:
                yield future.result()
            except KilledWorker:
                yield Outcome(name, None, [], _DIED)
            future.release()
