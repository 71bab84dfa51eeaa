"""Checks of arguments that every part of the package words the same way."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real

import numpy as np

Rng = int | np.random.Generator | None


def choice(what: str, value: object, choices: Iterable[str]) -> str:
    """Return ``value`` if it is one of ``choices``; otherwise raise an error that lists them."""
    valid = list(choices)
    if isinstance(value, str) and value in valid:
        return value
    close = get_close_matches(str(value).lower(), valid, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(valid)}.")


def count(what: str, value: object, minimum: int = 1) -> int:
    """Return ``value`` as an int, if it is a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{what} must be a whole number of at least {minimum}, got {value!r}.")
    return int(value)


def as_seed(rng: Rng) -> int:
    """Turn ``rng`` into an integer that can be stored, and that repeats the call if given back."""
    if isinstance(rng, Integral) and 0 <= int(rng) < 2**63:
        return int(rng)
    return int(np.random.default_rng(rng).integers(2**63))


def positive(what: str, value: object, *, or_zero: bool = False) -> float:
    """Return ``value`` as a float, if it is finite and above zero."""
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf or not (value or or_zero):
        raise ValueError(
            f"{what} must be a finite number {'from 0 up' if or_zero else 'above 0'}, got {value!r}."
        )
    return float(value)
