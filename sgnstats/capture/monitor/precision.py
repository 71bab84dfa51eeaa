"""Keep the monitor's own products in float32, where training's run in TF32 or bfloat16."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sgnstats.capture.isolation.settings import eager_and_exact


def may_round(device: torch.device, *, convolves: bool) -> bool:
    """Whether torch's switches let matrix products, or convolutions, drop digits of float32."""
    backends: Any = torch.backends
    if device.type == "cuda":
        switches = [backends.cuda.matmul, backends.cudnn.conv]
    else:
        switches = [backends.mkldnn.matmul, backends.mkldnn.conv]
    used = switches if convolves else switches[:1]
    return any(switch.fp32_precision in ("tf32", "bf16") for switch in used)


@contextmanager
def exact(device: torch.device) -> Iterator[None]:
    """Without gradients, and with those switches off. They are then put back as they were."""
    with eager_and_exact(device), torch.no_grad():
        yield
