"""Devices by name, what they can do, and the way to them."""

import torch
from torch import Tensor


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    present = ["cpu"]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        n_devices = torch.get_device_module(accelerator).device_count()
        present += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(n_devices))]
    if name not in present:
        raise ValueError(
            f"There is no device {name!r} here. Choose from: auto, {', '.join(present)}."
        )
    return torch.device(name)


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs have none. A device that is not known here is asked."""
    if device.type in ("cpu", "cuda", "mps"):
        return device.type != "mps"
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def wide_type(device: torch.device) -> torch.dtype:
    """The type in which long sums are added up: float64, where the device has it."""
    return torch.float64 if has_float64(device) else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """In its device's :func:`wide_type`."""
    return tensor.to(wide_type(tensor.device))


def float64_device(device: torch.device) -> torch.device:
    """Where work that needs float64 is done: on the device itself if it can, or else on the host."""
    return device if has_float64(device) else torch.device("cpu")


def as_float64(tensor: Tensor) -> Tensor:
    """In float64, on its :func:`float64_device`."""
    return tensor.to(float64_device(tensor.device)).double()


def spare_memory(device: torch.device) -> int | None:
    """Half of the bytes that a GPU has free, which leaves the rest to the model's own passes.

    None for the host, and for a device that does not tell.
    """
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return None
    cached = backend.memory_reserved(device) - backend.memory_allocated(device)
    return (backend.mem_get_info(device)[0] + cached) // 2


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``, without waiting for the work that a GPU has queued.

    CUDA has read ordinary memory by the time the call returns. Pinned memory it reads later, so
    that must not be written to in the meantime. A device without float64 gets float32 for it.
    """
    if tensor.dtype.to_real() == torch.float64 and not has_float64(device):
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return tensor.to(device, non_blocking=device.type == "cuda" and tensor.is_cpu)
