"""Dropout masks that are made for many draws at once, and can be given to any one of them again.

The k-th mask that a pass asks for is its k-th site. A site's masks come in blocks of consecutive
draws, each block from a seed of its own. So a draw has the same masks whichever draws run with it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.request import Request
from sgnstats.capture.trace import internals
from sgnstats.tensors.generators import seeds_from

_BLOCK_ENTRIES = 1 << 22
_MOST_IN_A_BLOCK = 256  # draws
_aten = torch.ops.aten


def require_independent_masks(request: Request) -> None:
    """Raise NotApplicable if the user's code seeds or rewinds a generator to repeat a mask.

    Then two sites, of one pass or of two, find the generators in the same state.
    """
    problem = request.problem
    positions = problem.micro_batches(request.batches[0][0])[0]
    states = []

    def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in operator.tags:
            if kwargs.get("generator") is not None:
                raise NotApplicable("the model draws from a generator of its own")
            states.append(hash(tuple(problem.isolation.randomness.fingerprints())))
        return operator(*args, **kwargs)

    for draw in range(2):
        key = request.key(len(positions), draw)
        with problem.fresh_pass(key), sdpa_kernel(SDPBackend.MATH), internals.dispatch_mode(run):
            problem.loss(positions)
    if len(set(states)) < len(states):
        raise NotApplicable("the model repeats its random numbers on purpose")


@contextmanager
def given_masks(request: Request, batch_size: int, draws: range, repeat: int) -> Iterator[None]:
    """Within vmap over these draws, dropout gets their masks and draws from no generator."""
    sites = count()

    def masks(like: Tensor, keep: float) -> Tensor:
        if like.shape[:1] != (len(draws),):
            raise NotApplicable("a dropout mask has no axis for the draws")
        key = request.key(batch_size, next(sites), repeat)
        return _uniform(key, draws, like.shape[1:], like.device) < keep

    with _masked_by(masks):
        yield


@contextmanager
def same_masks(request: Request, batches: np.ndarray, draw: int) -> Iterator[None]:
    """A plain pass gets the masks that this draw had under vmap."""
    sites = count()

    def masks(like: Tensor, keep: float) -> Tensor:
        key = request.key(batches.shape[1], next(sites))
        return _uniform(key, range(draw, draw + 1), like.shape, like.device)[0] < keep

    with _masked_by(masks):
        yield


def _uniform(key: tuple[int, ...], draws: range, shape: torch.Size, device: torch.device) -> Tensor:
    """One site's uniform numbers, as (draw, *shape)."""
    height = min(max(_BLOCK_ENTRIES // max(prod(shape), 1), 1), _MOST_IN_A_BLOCK)
    generator = torch.Generator(device)
    parts = []
    for start in range(draws.start // height * height, draws.stop, height):
        generator.manual_seed(*seeds_from((*key, start), 1))
        block = torch.rand(height, *shape, generator=generator, dtype=torch.float32, device=device)
        parts.append(block[max(draws.start - start, 0) : draws.stop - start])
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@contextmanager
def _masked_by(masks: Callable[[Tensor, float], Tensor]) -> Iterator[None]:
    """``masks(like, keep)`` says which entries are kept, each with the probability ``keep``."""

    def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is _aten.bernoulli_.float:
            return args[0].copy_(masks(args[0], args[1] if len(args) > 1 else 0.5))
        if operator is _aten.bernoulli.p:
            return masks(*args).to(args[0].dtype)
        if operator is _aten.native_dropout.default and args[2] is not False:
            keep = 1 - args[1]
            is_kept = masks(args[0], keep)
            return args[0] * is_kept / keep, is_kept
        return operator(*args, **kwargs)

    with sdpa_kernel(SDPBackend.MATH), internals.dispatch_mode(run):  # fused kernels hide dropout
        yield
