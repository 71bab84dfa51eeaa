"""Choose the parameters to measure and group them into layers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate, compress

import numpy as np
import torch
from torch import Tensor, nn

from sgnstats._checks import choice, count
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.internals import without_compile_wrappers as _plain
from sgnstats.tensors.rows import squared_norms_of_parts

_FEW_ENTRIES = 1 << 15
GroupBy = str | int | Callable[[str], str]


@dataclass(frozen=True)
class Slots:
    """Room for one flat gradient, which one operator can fill with those of all tensors."""

    row: Tensor
    parts: tuple[Tensor, ...]

    def fill(self, gradients: list[Tensor | None]) -> None:
        """None stands for zeros."""
        is_present = [gradient is not None for gradient in gradients]
        if not all(is_present):
            self.row.zero_()
        if any(is_present):
            present = [gradient for gradient in gradients if gradient is not None]
            torch._foreach_copy_(list(compress(self.parts, is_present)), present)


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """The measured parameters, laid end to end in the model's order.

    A complex entry takes two places: its real and its imaginary part.
    """

    names: list[str]
    tensors: list[Tensor]
    layers: list[str]
    layer_of: list[int]  # for each tensor
    spans: list[slice]  # of each tensor in the flat vector

    @property
    def size(self) -> int:
        return self.spans[-1].stop

    @cached_property
    def widths(self) -> list[int]:
        """The places that each tensor takes."""
        return [span.stop - span.start for span in self.spans]

    @cached_property
    def places(self) -> dict[int, int]:
        """Each tensor's position among the parameters, by its id."""
        return {id(tensor): i for i, tensor in enumerate(self.tensors)}

    @cached_property
    def _members(self) -> Tensor:
        """Each layer's tensors as a row, which is filled up with the number of tensors."""
        table = np.full((len(self.layers), np.bincount(self.layer_of).max()), len(self.tensors))
        for layer, row in enumerate(table):
            members = np.flatnonzero(np.equal(self.layer_of, layer))
            row[: len(members)] = members
        return torch.as_tensor(table, device=self.tensors[0].device)

    @cached_property
    def _layer_of_entry(self) -> Tensor:
        return torch.as_tensor(np.repeat(self.layer_of, self.widths), device=self.tensors[0].device)

    def layer_squares(self, rows: Tensor) -> Tensor:
        """The squared norm of each flat row within each layer, in the wide type."""
        # Where launching operators is most of the time. A GPU would scatter in no fixed order.
        if rows.is_cpu and rows.numel() <= _FEW_ENTRIES:
            totals = rows.new_zeros(len(rows), len(self.layers), dtype=torch.float64)
            index = self._layer_of_entry.expand_as(rows)
            return totals.scatter_add_(1, index, rows.double().square())
        return self.by_layer(squared_norms_of_parts(rows, self.widths))

    def slots(self, buffer: Tensor) -> list[Slots]:
        """Each flat row of ``buffer``, with a view of it in the shape of each tensor."""
        by_tensor = [
            columns.unflatten(1, (1, *tensor.shape, *[2] * tensor.is_complex())).squeeze(1).unbind()
            for tensor, columns in zip(self.tensors, buffer.split(self.widths, 1), strict=True)
        ]
        return list(map(Slots, buffer.unbind(), zip(*by_tensor, strict=True)))

    def by_layer(self, by_tensor: Tensor) -> Tensor:
        """From (row, tensor) to the sums as (row, layer)."""
        return nn.functional.pad(by_tensor, (0, 1))[:, self._members].sum(2)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside torch.compile and (Distributed)DataParallel, whose gradients are local."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = internals.compiled_original(model)
    return model if inner is None else unwrap(inner)


def select(
    model: nn.Module,
    patterns: str | Sequence[str] | None,
    group_by: GroupBy,
    among: Collection[int] | None = None,
) -> Parameters:
    """The trainable parameters that match ``patterns``. A tied parameter counts once.

    ``among`` are the ids of an optimizer's parameters, if those count instead, frozen or not.
    """
    if among is None:
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        absence = "The model has no trainable parameter: all are frozen, or it has none."
    else:
        named = {name: p for name, p in model.named_parameters() if id(p) in among}
        absence = "The optimizer holds none of the model's parameters."
    if not named:
        raise ValueError(absence)
    if any(nn.parameter.is_lazy(p) for p in named.values()):
        raise ValueError("The model has lazy parameters. Run it once on a batch to create them.")
    if patterns is not None:
        matches = [
            _matching(p, named) for p in ([patterns] if isinstance(patterns, str) else patterns)
        ]
        named = {name: p for name, p in named.items() if any(name in names for names in matches)}
        if not named:
            raise ValueError("parameters= is empty: name at least one parameter or module.")
    if len(devices := {str(p.device) for p in named.values()}) > 1:
        raise ValueError(
            f"The parameters lie on several devices ({', '.join(sorted(devices))}). "
            "Measure one device's at a time with parameters=."
        )
    labels = [_plain(_label(model, name, group_by)) for name in named]
    layers = {label: i for i, label in enumerate(dict.fromkeys(labels))}
    ends = list(accumulate(p.numel() * (2 if p.is_complex() else 1) for p in named.values()))
    return Parameters(
        names=list(named),
        tensors=list(named.values()),
        layers=list(layers),
        layer_of=[layers[label] for label in labels],
        spans=[slice(start, end) for start, end in zip([0, *ends], ends, strict=False)],
    )


def _matching(pattern: str, named: dict[str, nn.Parameter]) -> set[str]:
    matches = {
        name
        for name in named
        if fnmatchcase(_plain(name), pattern) or fnmatchcase(_plain(name), pattern + ".*")
    }
    if not matches:
        choice("trainable parameter", pattern, map(_plain, named))
    return matches


def _label(model: nn.Module, name: str, group_by: GroupBy) -> str:
    if callable(group_by):
        return str(group_by(_plain(name)))
    if not isinstance(group_by, str):
        return ".".join(_plain(name).split(".")[: count("group_by", group_by)])
    if choice("group_by", group_by, ["module", "parameter"]) == "parameter":
        return name
    # A layer is the outermost submodule that owns a parameter or passes messages.
    *path, _ = name.split(".")
    module = model
    for depth, part in enumerate(path, start=1):
        module = getattr(module, part)
        if hasattr(module, "propagate") or list(module.parameters(recurse=False)):
            return ".".join(path[:depth])
    return name
