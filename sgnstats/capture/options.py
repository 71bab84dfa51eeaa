"""The keywords of ``capture_noise``, checked as far as is possible without the model and data."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from sgnstats._checks import choice, count, positive
from sgnstats.capture.parameters import GroupBy
from sgnstats.capture.preconditioner import Preconditioner
from sgnstats.tensors.devices import spare_memory

DEFAULT_BATCH_SIZE = 64
DEFAULT_BUDGET = 4e9  # bytes
METHODS = ("auto", "gram", "factored", "vectorised", "loop")


@dataclass(frozen=True, kw_only=True)
class Options:
    batch_sizes: list[int] | None  # None for the data's own
    has_size_dimension: bool  # whether the sizes were given as a list
    n_draws: int
    batches: ArrayLike | None
    replace: bool | None
    method: str
    reference: str
    n_projections: int
    coordinates: int | ArrayLike | None
    spectrum: bool | None
    examples: int | None  # None for as many as are cheap beside the draws
    parameters: str | Sequence[str] | None
    group_by: GroupBy
    preconditioner: Preconditioner | None
    neighbours: list[int]
    separate: bool
    accumulate: int
    loss_scale: float
    dtype: torch.dtype | None
    budget: int  # bytes
    is_budget_given: bool  # if not, a GPU's free memory sets the budget for what lies on it
    consume: bool

    def budget_on(self, device: torch.device) -> int:
        """The bytes for what lies on ``device``."""
        spare = spare_memory(device)
        if spare is None:
            return self.budget
        return min(self.budget, spare) if self.is_budget_given else spare


def checked_options(given: dict[str, Any]) -> Options:
    """``given`` holds ``loss_fn`` and every keyword of ``capture_noise``."""
    method, reference = _method_and_reference(
        given["method"], given["reference"], given["spectrum"]
    )
    if given["dtype"] not in (None, torch.float64):
        raise ValueError(f"dtype must be None or torch.float64, got {given['dtype']}.")
    budget = DEFAULT_BUDGET if given["memory_budget"] is None else given["memory_budget"]
    if not isinstance(budget, Real) or not float(budget) > 0:
        raise ValueError(f"memory_budget must be a number of bytes, got {budget!r}.")
    for name in ("loss_fn", "forward"):
        if given[name] is not None and not callable(given[name]):
            raise TypeError(f"{name} must be a function or None, got {type(given[name]).__name__}.")
    if not isinstance(given["consume"], bool):
        raise TypeError(f"consume must be True or False, got {given['consume']!r}.")
    neighbours = [count("Each entry of neighbours", k) for k in given["neighbours"]]
    if neighbours and given["forward"] is not None:
        raise ValueError(
            "neighbours= samples the graph that the model is called on, and your forward= calls "
            "it on a graph of its own. Leave out one of the two."
        )
    batches = given["batches"]
    optimizer = given["precondition"]
    return Options(
        batch_sizes=_batch_sizes(given["batch_size"]),
        has_size_dimension=np.ndim(given["batch_size"]) > 0,
        n_draws=count("n_draws", given["n_draws"]),
        batches=batches.cpu() if isinstance(batches, torch.Tensor) else batches,
        replace=given["replace"],
        method=method,
        reference=reference,
        n_projections=count("n_projections", given["n_projections"], 0),
        coordinates=given["coordinates"],
        spectrum=given["spectrum"],
        examples=None if given["examples"] is None else count("examples", given["examples"], 0),
        parameters=given["parameters"],
        group_by=given["group_by"],
        preconditioner=None if optimizer is None else Preconditioner.of(optimizer),
        neighbours=neighbours,
        separate=given["separate"],
        accumulate=count("accumulate", given["accumulate"]),
        loss_scale=positive("loss_scale", given["loss_scale"]),
        dtype=given["dtype"],
        budget=int(min(float(budget), 2**62)),
        is_budget_given=given["memory_budget"] is not None,
        consume=given["consume"],
    )


def _method_and_reference(method: str, reference: str, spectrum: bool | None) -> tuple[str, str]:
    method = choice("method", "vectorised" if method == "vectorized" else method, METHODS)
    reference = choice("reference", reference, ["auto", "full", "draws"])
    if not spectrum:
        return method, reference
    if method not in ("auto", "gram") or reference == "draws":
        raise ValueError("spectrum=True needs method='gram' and reference='full'.")
    return "gram", "full"


def _batch_sizes(batch_size: int | Sequence[int] | None) -> list[int] | None:
    if batch_size is None:
        return None
    sizes = [count("batch_size", size) for size in np.atleast_1d(batch_size).tolist()]
    if not sizes or len(set(sizes)) < len(sizes):
        raise ValueError(f"batch_size must list distinct sizes, got {sizes}.")
    return sizes
