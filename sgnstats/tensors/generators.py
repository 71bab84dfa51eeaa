"""Save, seed and rewind random generators of every kind."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True, eq=False)
class RandomSource:
    """One generator, whichever library it comes from."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]

    def fingerprint(self) -> bytes:
        """Two of these are equal if nothing was drawn in between."""
        state = self.get_state()
        return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def as_random_source(value: object) -> RandomSource | None:
    """None for anything but a generator with a state."""
    if isinstance(value, torch.Generator):
        return RandomSource(value.get_state, value.set_state, value.manual_seed)
    if isinstance(value, np.random.Generator):
        return as_random_source(value.bit_generator)
    if isinstance(value, np.random.BitGenerator):
        set_state = partial(setattr, value, "state")
        return RandomSource(
            get_state=lambda: value.state,
            set_state=set_state,
            seed=lambda seed: set_state(type(value)(seed).state),
        )
    if isinstance(value, np.random.RandomState):
        return RandomSource(partial(value.get_state, legacy=False), value.set_state, value.seed)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return RandomSource(value.getstate, value.setstate, value.seed)
    return None


def torch_sources(device: torch.device) -> list[RandomSource]:
    """Torch's global generators: the host's and that of ``device``, but no other device's."""
    host = torch.default_generator
    sources = [RandomSource(host.get_state, host.set_state, host.manual_seed)]
    if device.type == "cuda":
        # Setting the state of the generator itself would make cuDNN seed its dropout anew.
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        alias = torch.cuda.default_generators[index].graphsafe_get_state()
        sources.append(RandomSource(alias.get_state, alias.set_state, alias.manual_seed))
    elif device.type != "cpu":
        backend = torch.get_device_module(device)

        def set_state(state: torch.Tensor) -> None:
            backend.set_rng_state(state, device)

        def seed(number: int) -> None:
            set_state(torch.Generator(device).manual_seed(number).get_state())

        sources.append(RandomSource(partial(backend.get_rng_state, device), set_state, seed))
    return sources


def library_sources() -> list[RandomSource]:
    """The global generators of numpy and of Python."""
    return [
        RandomSource(np.random.get_state, np.random.set_state, np.random.seed),
        RandomSource(random.getstate, random.setstate, random.seed),
    ]


def seeds_from(key: tuple[int, ...], number: int) -> list[int]:
    """So many unrelated seeds. The first ones are the same for any ``number``."""
    return np.random.SeedSequence(key).generate_state(number).tolist()


@contextmanager
def seeded_globals(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global generators, and rewind them afterwards."""
    (number,) = seeds_from((seed,), 1)
    with ExitStack() as stack:
        for source in torch_sources(device) + library_sources():
            stack.callback(source.set_state, source.get_state())
            source.seed(number)
        yield
