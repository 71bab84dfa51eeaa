"""Torch's global switches, set for a measurement and put back after it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from sgnstats.capture.trace import internals


@contextmanager
def eager_and_exact(device: torch.device) -> Iterator[None]:
    """Let models run with gradients, uncompiled, and with float32 products in full precision."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if internals.COMPILER_MODULE in sys.modules:  # nothing can have been compiled otherwise
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_full_precision(device))
        yield


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Turn off the switches by which float32 products may run in TF32 or bfloat16.

    Each has an older form as well. Torch raises an error if that is read while the two disagree,
    and ``cudnn.flags()`` reads it.
    """
    backends: Any = torch.backends
    mkldnn = backends.mkldnn
    cudnn = backends.cudnn
    switches = [backends.cuda.matmul, mkldnn.matmul]
    if device.type == "cuda":
        switches += [cudnn.conv, cudnn.rnn]
    else:
        switches += [mkldnn.conv, mkldnn.rnn]
    with ExitStack() as stack:
        stack.callback(_inherit_again, [(switch, switch.fp32_precision) for switch in switches])
        # A switch that is not set reads as the one above it, and must not be put back as that.
        for switch in (backends, cudnn, *switches):
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "none"
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if device.type == "cuda":
            stack.callback(setattr, cudnn, "allow_tf32", _cudnn_allowed_tf32())
            cudnn.allow_tf32 = False
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield


def _cudnn_allowed_tf32() -> bool:
    """The older switch, once the newer ones are off."""
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with them
        return True


def _inherit_again(readings: list[tuple[Any, str]]) -> None:
    """Unset a switch that reads otherwise than it did, since it had followed the one above it.

    That is how cuDNN's begin in some releases of torch, and they read as TF32 if nothing is set.
    """
    for switch, before in readings:
        if switch.fp32_precision != before:
            switch.fp32_precision = "none"
            if switch.fp32_precision != before:
                switch.fp32_precision = before
