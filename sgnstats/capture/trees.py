"""Batches and arguments, as nests of tuples, lists and mappings."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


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
