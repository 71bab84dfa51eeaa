"""Batches and arguments, as nests of tuples, lists and mappings."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from sgnstats.tensors.devices import float64_device, has_float64, sent

T = TypeVar("T")


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """As :func:`map_leaves` on the tensors alone, and within dataclasses too."""

    def mapped(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if not is_dataclass(leaf) or isinstance(leaf, type):
            return leaf
        values = {field.name: getattr(leaf, field.name) for field in fields(leaf)}
        return replace(leaf, **map_tensors(function, values))

    return map_leaves(mapped, tree)


def moved(tree: T, device: torch.device) -> T:
    return map_tensors(lambda tensor: sent(tensor, device), tree)


def with_float64(function: Callable[..., T], device: torch.device, *arguments: Any) -> T:
    """Call a function that computes in float64 on tensors of ``device``.

    Where that has none, the host does the work, and the result comes back in float32.
    """
    if has_float64(device):
        return function(*arguments)
    return moved(function(*moved(arguments, float64_device(device))), device)


def map_leaves(function: Callable[[Any], Any], tree: Any, whole: tuple[type, ...] = ()) -> Any:
    """A nest of the same types, with ``function`` applied to each leaf.

    Nests of the types ``whole`` count as leaves.
    """
    if isinstance(tree, (Tensor, *whole)):
        return function(tree)
    if isinstance(tree, list | tuple):
        branches = [map_leaves(function, branch, whole) for branch in tree]
        is_named = hasattr(tree, "_fields")
        return type(tree)(*branches) if is_named else type(tree)(branches)
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, branch in tree.items():
            mapped[key] = map_leaves(function, branch, whole)
        return mapped
    return function(tree)
