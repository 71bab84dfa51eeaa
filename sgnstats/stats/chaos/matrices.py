"""From arrays, models, checkpoints and paths to stacks of matrices (replica, row, column)."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgnstats.stats.labelled import is_dataset, kept_weights
from sgnstats.stats.samples import UnusableSample, as_array

# A training checkpoint holds the weights under one of these keys.
_WRAPPERS = "state_dict model_state_dict model model_state net network module weights".split()
# What DataParallel and torch.compile put before a name.
_PREFIXES = re.compile(r"^((module|_orig_mod)\.)+")
_TESTED_TYPES = re.compile(r"float|(?<!u)int8")  # others are indices and masks
# Three dimensions are a stack, such as one of experts, if the last two are no kernel's.
_STACKED_SIDE = 16
_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24}
MAX_ENTRIES = 300_000_000  # of one matrix with its replicas; the test takes about 80 bytes each


@dataclass(frozen=True)
class Source:
    """One matrix's replicas as the user holds them, so that only one is converted at a time."""

    name: str
    after: list[Any]
    before: list[Any]  # empty if the start is unknown
    is_layer: bool  # of a state_dict, where a kernel's further dimensions belong to the columns

    def stacks(self) -> tuple[np.ndarray, np.ndarray | None]:
        after = self._stack(self.after, self.name)
        if not self.before:
            return after, None
        before = self._stack(self.before, f"initial {self.name}")
        if before.shape[1:] != after.shape[1:] or len(before) not in (1, len(after)):
            raise ValueError(
                f"initial has shape {_shown(before)}, and {self.name} {_shown(after)}."
            )
        return after, before

    def _stack(self, replicas: list[Any], name: str) -> np.ndarray:
        shapes = list(dict.fromkeys(tuple(np.shape(replica)) for replica in replicas))
        if len(shapes) > 1:
            raise ValueError(
                f"Replicas must have one shape, and {name} has {shapes[0]} and {shapes[1]}. "
                "To compare widths, use chaos_rate."
            )
        (shape,) = shapes
        if len(shape) < 2 or (len(shape) > 3 and not self.is_layer):
            raise ValueError(
                f"{name} must be a matrix or a stack (replica, row, column), got shape {shape}."
            )
        size = len(replicas) * int(np.prod(shape))
        if not 0 < size <= MAX_ENTRIES:
            raise UnusableSample(f"{name} has {size:,} entries; 1 to {MAX_ENTRIES:,} are taken.")
        is_kernel = self.is_layer and not (len(shape) == 3 and min(shape[1:]) >= _STACKED_SIDE)
        layout = (1, shape[0], -1) if is_kernel else (-1, *shape[-2:])
        parts = [dense_array(replica, name).reshape(layout) for replica in replicas]
        stack = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if n_bad := stack.size - np.count_nonzero(np.isfinite(stack)):
            raise UnusableSample(f"{name} holds {n_bad} NaN or infinite values.")
        return stack

    @property
    def rounding(self) -> float:
        """The relative rounding error of the coarsest format among the weights and their start."""
        formats = {str(getattr(w, "dtype", "")).split(".")[-1] for w in (*self.after, *self.before)}
        return max(_ROUNDING.get(name, 0.0) for name in formats)


def dense_array(value: Any, name: str) -> np.ndarray:
    """Also of a sparse or a quantised tensor, or a sparse matrix of scipy."""
    if getattr(value, "is_meta", False) is True:
        raise ValueError(f"{name} is on the meta device, and has no values.")
    if hasattr(value, "detach"):
        value = value.dequantize() if value.is_quantized else value.detach().to_dense()
    elif hasattr(value, "toarray"):
        value = value.toarray()
    return as_array(value, name, finite=False)


def _shown(stack: np.ndarray) -> tuple[int, ...]:
    return stack.shape[1:] if len(stack) == 1 else stack.shape


def sources(weights: Any, initial: Any) -> list[Source]:
    """One source for an array or a path, and one for each matrix of a state_dict."""
    ends, own_starts = zip(*map(_end_and_start, replicas_of(weights)), strict=True)
    if initial is not None:
        starts = [_end_and_start(replica)[0] for replica in replicas_of(initial)]
    else:
        starts = [] if any(start is None for start in own_starts) else list(own_starts)
    kinds = {isinstance(value, Mapping) for value in (*ends, *starts)}
    if len(kinds) > 1:
        raise ValueError("weights and initial must be all arrays, or all state_dicts and models.")
    if kinds == {False}:
        return [Source("weights", list(ends), starts, is_layer=False)]
    names = list(dict.fromkeys(name for layers in ends for name in layers))
    if missing := [name for name in names for layers in ends if name not in layers]:
        raise ValueError(f"Replicas must have the same matrices, and one lacks {missing[0]}.")
    if not names:
        raise UnusableSample("There is no floating-point matrix to test.")
    # A start may lack some matrices, such as tied weights and adapters.
    started = [name for name in names if all(name in layers for layers in starts)]
    if not started:
        raise ValueError(f"initial must have the same matrices, and it lacks {names[0]}.")
    return [
        Source(
            name,
            [end[name] for end in ends],
            [start[name] for start in starts] if name in started else [],
            is_layer=True,
        )
        for name in names
    ]


def replicas_of(value: Any) -> list[Any]:
    """A list is one of replicas, unless it holds the rows of a matrix."""
    if isinstance(value, list | tuple) and value:
        first = value[0]
        is_model = hasattr(first, "state_dict") or isinstance(first, Mapping | str | os.PathLike)
        if is_model or np.ndim(first) >= 2:
            return list(value)
    return [value]


def seeds_of(value: Any) -> list[Any]:
    """The replicas of a list, a stack or a path, one by one."""
    seeds = []
    for replica in replicas_of(value):
        if is_dataset(replica) and "replica" in replica.dims:
            seeds += [replica.isel(replica=i) for i in range(replica.sizes["replica"])]
        elif getattr(replica, "ndim", 0) == 3:
            seeds += list(replica)
        else:
            seeds.append(replica)
    return seeds


def _end_and_start(value: Any) -> tuple[Any, Any]:
    """An array or named matrices; and their start, if the value brings it along."""
    if isinstance(value, str | os.PathLike):
        raise ValueError(
            "Pass a checkpoint's content, not its path: chaos_test(torch.load(path)). "
            "The command `sgnstats chaos` takes paths."
        )
    if is_dataset(value):
        if "weights" not in value:
            return kept_weights(value)
        path = value["weights"]
        if "time" not in path.dims:
            return path.values, None
        from_start = path["time"].values[0] == 0 and path.sizes["time"] > 1
        return path.values[-1], path.values[0] if from_start else None
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    return (named_matrices(value) if isinstance(value, Mapping) else value), None


def named_matrices(checkpoint: Mapping[Any, Any]) -> dict[str, Any]:
    """The floating-point and int8 arrays of two or more dimensions in a state_dict or a checkpoint."""
    wrapper = next((key for key in _WRAPPERS if isinstance(checkpoint.get(key), Mapping)), None)
    matrices: dict[str, Any] = {}
    for key, value in checkpoint.items():
        if isinstance(value, Mapping):
            if "param_groups" not in value and "optim" not in str(key).lower():
                prefix = "" if key == wrapper else f"{key}."
                matrices |= {prefix + name: inner for name, inner in named_matrices(value).items()}
        elif getattr(value, "ndim", 0) >= 2 and _TESTED_TYPES.search(str(value.dtype)):
            matrices[str(key)] = value
    # The prefixes go only where every name has one, so that no two names can merge.
    if matrices and all(_PREFIXES.match(name) for name in matrices):
        return {_PREFIXES.sub("", name): value for name, value in matrices.items()}
    return matrices


def is_symmetric(stack: np.ndarray) -> bool:
    """Up to the rounding of float32. A few huge entries do not hide the others' differences."""
    if stack.shape[1] != stack.shape[2]:
        return False
    rounding = 1e-5 * np.median(abs(stack[0, :64] - np.median(stack[0, :64])))
    blocks = (slice(start, start + 64) for start in range(0, stack.shape[1], 64))
    return all(
        np.allclose(stack[:, block], stack[:, :, block].mT, rtol=5e-7, atol=rounding)
        for block in blocks
    )
