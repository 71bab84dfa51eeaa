"""The interface of every kind of data: positions in, a batch on the model's device out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sgnstats.capture.errors import NotSeparable
from sgnstats.capture.trees import leaves
from sgnstats.tensors.devices import sent

HOST = torch.device("cpu")
_MOST_EXAMPLES = 2**31 - 1


@dataclass(frozen=True)
class Use:
    """What the data is for, where the data alone leaves its examples open."""

    model: nn.Module
    loss_fn: Any
    has_forward: bool


class Numbers:
    """The ids 0 to n - 1, which take no memory until they are asked for as an array."""

    def __init__(self, n: int) -> None:
        if n > _MOST_EXAMPLES:
            raise ValueError(f"The data has {n:,} examples, past the limit of {_MOST_EXAMPLES:,}.")
        self._n = n

    def __len__(self) -> int:
        return self._n

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(positions)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.arange(self._n, dtype=dtype)


class Source(ABC):
    """A finite set of examples, numbered by position."""

    ids: np.ndarray | Numbers  # the user's number for each position, ascending
    index_device = HOST  # where `fetch` wants its positions
    fetch_seconds = 0.0  # rough cost of fetching one example, for the choice of path
    stackable = False  # whether `fetch` can run under vmap
    one_graph = False  # whether one forward pass over a graph serves all examples
    holds_ids = False  # whether an example is a few numbers, among them an integer
    neighbours: Sequence[int] = ()  # the edges that are sampled into a node, at each hop
    many_graphs = False  # whether each example is a graph
    has_read_examples = False  # whether choosing this source may have run the data set's code
    call = ""  # how `forward` called the model, where it had to choose the arguments

    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.device = device
        self.dtype = dtype
        self.lengths: dict[int, int] = {}  # the entries of the examples that an audit read alone

    def __len__(self) -> int:
        return len(self.ids)

    @abstractmethod
    def fetch(self, positions: Tensor) -> Any:
        """The batch that ``forward`` receives."""

    def index(self, positions: np.ndarray) -> Tensor:
        """Positions as :meth:`fetch` takes them."""
        return sent(torch.as_tensor(positions, dtype=torch.int64, device=HOST), self.index_device)

    def exposed(self) -> list[Any]:
        """What of the source's own the user's code gets to see, and so could write to."""
        return []

    def stored_keys(self, positions: Tensor) -> list[Any]:
        """Where a data set that keeps its examples in a list is likely to have these."""
        return []

    def audit(self, positions: Tensor, batch: Any) -> None:
        """Raise NotSeparable if an example in ``batch`` is not what it would be on its own."""
        return

    def lengths_of(self, positions: np.ndarray) -> np.ndarray:
        """The entries of each example on its own, as far as they are known."""
        return np.array([self.lengths.get(position, 0) for position in positions.tolist()])

    def forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        """Output and target, where the user gave no ``forward``."""
        if isinstance(batch, Mapping):
            return model(**batch), None
        if isinstance(batch, Tensor):
            return model(batch), None
        if len(batch) == 1:
            return model(batch[0]), None
        return model(*batch[:-1]), batch[-1]

    def owners(self, batch: Any, n: int) -> list[tuple[Tensor, np.ndarray]]:
        """Each tensor of a batch of ``n``, with the example that each entry belongs to."""
        return [
            (leaf, np.arange(n).reshape(-1, *[1] * (leaf.ndim - 1)))
            for leaf in example_tensors(batch, n)
        ]

    def structure(self, batch: Any) -> dict[str, Tensor]:
        """The tensors that say how the rows of a batch of graphs are wired, by name."""
        return {}

    def row_examples(self, batch: Any, n: int, rows: int) -> dict[str, Tensor]:
        """The ways in which ``rows`` rows of an activation may belong to ``n`` examples."""
        if rows % n:
            return {}
        row = torch.arange(rows, device=self.device)
        return {"blocks": row // (rows // n), "interleaved": row % n}

    def place(self, value: Any) -> Any:
        """Move a tensor to the device and, if a precision was asked for, widen floats to it."""
        if not isinstance(value, Tensor):
            return value
        value = sent(value, self.device)
        if self.dtype is None or not (value.is_floating_point() or value.is_complex()):
            return value
        return value.to(torch.promote_types(value.dtype, self.dtype))


def example_tensors(batch: Any, n: int) -> list[Tensor]:
    """The leaves of a batch, if each is a tensor with one row per example."""
    present = [leaf for leaf in leaves(batch) if leaf is not None]
    if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (n,) for leaf in present):
        raise NotSeparable("a batch holds something other than tensors with one row per example")
    return present


def same(a: Tensor, b: Tensor) -> bool:
    """Equality in which a missing value equals itself."""
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
