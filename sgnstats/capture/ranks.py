"""Share the draws of a capture between the processes of torch.distributed."""

import itertools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_WAIT = timedelta(minutes=2)
_meetings = itertools.count()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def meet() -> None:
    """Wait for all ranks. A collective would hang, or pair with DDP's, if one never came."""
    store, name = dist.distributed_c10d._get_default_store(), f"sgnstats/{next(_meetings)}"
    store.set(f"{name}/{rank()}", "")
    try:
        store.wait([f"{name}/{other}" for other in range(world_size())], _WAIT)
    except RuntimeError as error:
        raise RuntimeError(
            "Under torch.distributed every rank must measure at the same point, and some did not "
            "arrive. To measure on one rank alone, pass distributed=False."
        ) from error


def gathered(value: Any) -> list[Any]:
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def share(length: int) -> slice:
    return slice(length * rank() // world_size(), length * (rank() + 1) // world_size())


def joined(rows: Tensor) -> Tensor:
    """Every rank's rows, in order."""
    return torch.cat(gathered(rows.cpu())).to(rows.device)


def add_up(values: Tensor) -> None:
    dist.all_reduce(values)
