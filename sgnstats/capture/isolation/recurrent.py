"""Run recurrent layers on a GPU as they run on the host.

cuDNN's have no backward pass in evaluation mode, move the weights to other memory, and draw their
dropout masks from a state that can be neither seeded nor put back.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


class _LengthsOnHost(TorchFunctionMode):
    """A capture moves the whole batch to the device, and packing reads the lengths on the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "_pack_padded_sequence" and len(args) > 1:
            args = (args[0], args[1].cpu(), *args[2:])
        return func(*args, **(kwargs or {}))


@contextmanager
def recurrent_as_on_host(modules: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Changes nothing on the host, or without a recurrent layer."""
    layers = nn.ModuleList(modules).modules()
    with ExitStack() as stack:
        if device.type != "cpu" and any(isinstance(layer, nn.RNNBase) for layer in layers):
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
            stack.enter_context(_LengthsOnHost())
        yield
