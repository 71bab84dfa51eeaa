"""Run tasks on a Dask cluster, and hand back each as it ends.

Dask places the tasks, and gives a dead worker's to the others. Which GPU a worker is using is noted
in the scheduler's own record of that worker, so the note goes when the worker dies.
"""

import shutil
import uuid
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distributed import (
    Client,
    KilledWorker,
    Scheduler,
    Worker,
    WorkerPlugin,
    as_completed,
    get_client,
    get_worker,
)

from sgnstats.experiment import gpus
from sgnstats.experiment.task import DIED, ONE_AT_A_TIME, Outcome, Task, work

_PIECE_BYTES = 2**28  # a plugin is one string of a message, and msgpack limits those
_IN_USE = "sgnstats_gpu"
_LAST_USED = "sgnstats_last_gpu"


def on_dask(
    tasks: Sequence[Task], files: Mapping[str, Path], address: str
) -> Generator[Outcome, None, None]:
    """``files`` are the user's data, by ``Task.data_key``."""
    folder_name = f"sgnstats-{uuid.uuid4().hex}"
    with Client(address, set_as_default=False) as client, ExitStack() as registered:
        for piece in _pieces(files, folder_name):
            registered.callback(_unregister, client, piece.name)
            client.register_plugin(piece)
        names = {client.submit(_work, task, folder_name, pure=False): task.name for task in tasks}
        for future in as_completed(names, loop=client.loop):
            name = names.pop(future)
            try:
                yield future.result()
            except KilledWorker:
                yield Outcome(name, error=DIED)
            future.release()


class _Piece(WorkerPlugin):
    """Part of a data file. The scheduler gives it once to each worker, also to one that joins later."""

    def __init__(self, folder_name: str, key: str, offset: int, content: bytes) -> None:
        self.name = f"{folder_name}/{key}@{offset}"
        self.folder_name = folder_name
        self.key = key
        self.offset = offset
        self.content = content

    def setup(self, worker: Worker) -> None:
        path = Path(worker.local_directory, self.folder_name, self.key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        with path.open("rb+") as file:
            file.seek(self.offset)
            file.write(self.content)
        self.content = b""  # the worker keeps its plugins in memory

    def teardown(self, worker: Worker) -> None:
        shutil.rmtree(Path(worker.local_directory, self.folder_name), ignore_errors=True)


def _pieces(files: Mapping[str, Path], folder_name: str) -> Iterator[_Piece]:
    for key, path in files.items():
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, _PIECE_BYTES):
                yield _Piece(folder_name, key, offset, file.read(_PIECE_BYTES))


def _unregister(client: Client, name: str) -> None:
    with suppress(Exception):  # a worker that leaves just now must not fail a finished sweep
        client.unregister_worker_plugin(name)


def _work(task: Task, folder_name: str) -> Outcome:
    with ONE_AT_A_TIME, _lent_device(task.settings.device) as device:
        return work(task, device, Path(get_worker().local_directory, folder_name))


@contextmanager
def _lent_device(requested: str) -> Iterator[str]:
    """The least busy of this worker's devices that meet the setting."""
    candidates = gpus.candidates(requested)
    present = gpus.uuids() if candidates[0].startswith("cuda") else {}
    by_uuid = {present[device]: device for device in candidates if device in present}
    if not by_uuid:
        yield candidates[0]
        return
    client = get_client()
    address = get_worker().address
    try:
        yield by_uuid[client.run_on_scheduler(_take_gpu, address, list(by_uuid))]
    finally:
        client.run_on_scheduler(_return_gpu, address)


def _take_gpu(address: str, uuids: list[str], dask_scheduler: Scheduler) -> str:
    """Of equally busy GPUs a worker keeps its last, or takes its first, as dask-cuda expects."""
    load = Counter(worker.extra.get(_IN_USE) for worker in dask_scheduler.workers.values())
    notes = dask_scheduler.workers[address].extra
    chosen = min(uuids, key=lambda gpu: (load[gpu], gpu != notes.get(_LAST_USED)))
    notes[_IN_USE] = chosen
    notes[_LAST_USED] = chosen
    return chosen


def _return_gpu(address: str, dask_scheduler: Scheduler) -> None:
    dask_scheduler.workers[address].extra.pop(_IN_USE, None)
