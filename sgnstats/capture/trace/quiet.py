"""Run a model with its random numbers held constant, so that none belongs to a row."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sgnstats.capture.trace import internals

# It keeps a unit both where `rand > p` and where `rand < 1 - p` makes the mask, for the usual p.
_CONSTANT = 0.6
_REAL_SAMPLERS = ("rand", "rand_like", "randn", "randn_like", "uniform", "normal", "exponential")


@contextmanager
def without_noise() -> Iterator[None]:
    """Dropout keeps every unit, and noise is the same in every entry. The graph stays the same."""
    with sdpa_kernel(SDPBackend.MATH), internals.dispatch_mode(_run):  # fused kernels hide dropout
        yield


def _run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = operator(*args, **kwargs)
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return result
    name = operator.overloadpacket.__name__.rstrip("_")
    if name == "native_dropout":
        values, p, is_training = args
        scale = 1 if is_training is False or p == 1 else 1 / (1 - p)  # as its backward pass has it
        return values * scale, result[1].fill_(True)
    if not isinstance(result, Tensor) or not result.numel():
        return result
    if name == "bernoulli":
        return result.fill_(1)
    if name in ("randint", "randint_like"):
        return result.fill_(result.flatten()[0].item())
    return result.fill_(_CONSTANT) if name in _REAL_SAMPLERS else result
