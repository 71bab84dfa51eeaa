"""Which slices of a tensor belong to which example."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.per_example.factors import Dense

VARIES = "the model runs differently on different batches"


@dataclass
class Rows:
    """Which slices of a node's result belong to which example: a list of (example, row) pairs."""

    n: int
    example: Tensor | None = None  # of each pair, ascending; None if slice i is example i
    row: Tensor | None = None  # of each pair; None if pair p is slice p
    axis: int = 0  # along which the slices lie
    dtype: torch.dtype | None = None  # in which numbers are picked, if not in their own
    run: int = 0  # the pairs of each example, where all are known to have as many

    def cast(self, tensor: Tensor) -> Tensor:
        is_kept = self.dtype in (None, tensor.dtype) or not tensor.is_floating_point()
        return tensor if is_kept else tensor.to(self.dtype)

    def example_of_pair(self, device: torch.device) -> Tensor:
        return torch.arange(self.n, device=device) if self.example is None else self.example

    def of_examples(self, chosen: Tensor) -> "Rows":
        """The pairs of these examples, which are ascending and are numbered anew."""
        example = self.example_of_pair(chosen.device)
        pairs = torch.isin(example, chosen).nonzero().flatten()
        return replace(
            self,
            n=len(chosen),
            example=torch.searchsorted(chosen, example[pairs]),
            row=pairs if self.row is None else self.row[pairs],
        )

    def only(self, example: int, tensor: Tensor) -> Tensor:
        """``tensor`` with zeros in all slices but those of one example."""
        pairs = (self.example_of_pair(tensor.device) == example).nonzero().flatten()
        row = pairs if self.row is None else self.row[pairs]
        own = tensor.index_select(self.axis, row)
        return torch.zeros_like(tensor).index_copy_(self.axis, row, own)

    def pick(self, tensor: Tensor) -> Tensor:
        """Each pair's slice of ``tensor``, along the first axis."""
        moved = tensor.detach().movedim(self.axis, 0) if self.axis else tensor.detach()
        return self.cast(moved if self.row is None else moved.index_select(0, self.row))

    def pick_operand(self, tensor: Tensor, ndim: int) -> Tensor:
        """Like ``pick``, for an operand that is broadcast to ``ndim`` dimensions."""
        padded = tensor.detach()[(None,) * (ndim - tensor.ndim)]
        if padded.shape[self.axis] == 1:  # all rows share it
            return padded.movedim(self.axis, 0)
        return self.pick(padded)

    def total(self, by_pair: Tensor) -> Dense:
        """The sum over each example's pairs."""
        flat = by_pair if by_pair.ndim == 2 else by_pair.reshape(len(by_pair), -1)
        if self.example is None:
            return Dense(flat)
        if self.run:
            return Dense(flat.unflatten(0, (self.n, self.run)).sum(1))
        return Dense(flat.new_zeros(self.n, flat.shape[1]).index_add_(0, self.example, flat))


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where the examples lie in a node's result."""

    axis: int
    name: str  # a key of Source.row_examples

    def rows(self, n: int, length: int, ways: dict[str, Tensor], dtype: torch.dtype) -> Rows:
        """``ways`` is what the source says of ``length`` rows in a batch of ``n``."""
        example = ways.get(self.name)
        if example is None:
            raise NotApplicable(VARIES)
        if length == n and self.name in ("blocks", "graphs"):
            return Rows(n, axis=self.axis, dtype=dtype)
        if self.name in ("blocks", "nodes"):
            return Rows(n, example, axis=self.axis, dtype=dtype)
        example, row = example.sort(stable=True)
        return Rows(n, example, row, self.axis, dtype)
