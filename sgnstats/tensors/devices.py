"""Devices by name, and the way to them."""

import torch
from torch import Tensor


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    present = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    present += [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if name not in present:
        raise ValueError(
            f"There is no device {name!r} here. Choose from: auto, {', '.join(present)}."
        )
    return torch.device(name)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``, without waiting for the work that a GPU has queued.

    CUDA has read ordinary memory by the time the call returns. Pinned memory it reads later, so
    that must not be written to in the meantime.
    """
    return tensor.to(device, non_blocking=device.type == "cuda" and tensor.is_cpu)
