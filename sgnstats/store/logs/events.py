"""The scalars of TensorBoard's event files, as a long table."""

import sys
from array import array
from dataclasses import replace
from pathlib import Path
from typing import Any

from sgnstats.store.logs.batches import Table, from_columns

_FRAME_BYTES = 16  # the length and two checksums about each record


def is_event_file(path: Path) -> bool:
    if path.name.startswith("._"):  # macOS puts these beside files on other systems' disks
        return False
    return ".tfevents." in path.name and not path.name.endswith((".csv", ".json", ".txt"))


def read_events(files: list[Path], root: Path) -> Table:
    """Every scalar of the files. Each folder below ``root`` is a run."""
    # The loader gives every event, where tensorboard's accumulator keeps a random sample.
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    columns: dict[str, Any] = {"run": [], "tag": [], "step": array("q"), "value": array("d")}
    notes = []
    for file in sorted(files):  # their names begin with the time
        run = "/".join(file.parent.relative_to(root).parts) or root.resolve().name
        n_unread = file.stat().st_size
        for record in RawEventFileLoader(str(file.resolve())).Load():
            n_unread -= len(record) + _FRAME_BYTES
            event = Event.FromString(record)
            for entry in event.summary.value:
                if (value := _scalar(entry)) is not None:
                    columns["run"].append(run)
                    columns["tag"].append(sys.intern(entry.tag))
                    columns["step"].append(event.step)
                    columns["value"].append(value)
        if n_unread > 0:  # the loader stops at damage without a word
            notes.append(f"The last {n_unread} bytes of {file.name} are damaged or unfinished.")
    if not columns["value"]:
        raise ValueError("no scalar can be read from it")
    return replace(from_columns(columns), notes=tuple(notes))


def _scalar(entry: Any) -> float | None:
    from tensorboard.util.tensor_util import make_ndarray

    if entry.HasField("simple_value"):
        return entry.simple_value
    if not entry.HasField("tensor") or any(dim.size != 1 for dim in entry.tensor.tensor_shape.dim):
        return None
    tensor = make_ndarray(entry.tensor)
    return float(tensor.item()) if tensor.dtype.kind in "fiu" else None
