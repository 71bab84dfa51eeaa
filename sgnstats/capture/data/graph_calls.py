"""Call a model on a PyG graph as its signature asks, leaving out no edge data in silence."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, NoReturn

from torch import Tensor, nn
from torch_geometric.data import Data

_WHOLE_GRAPH = ("data", "graph", "g", "batch", "batched_data")
_SHORT_EDGE_NAMES = ("w", "weight", "weights", "ew", "e", "ea", "attr")
_NOT_FOR_EDGES = re.compile("batch|size|ptr|num_|mask|label|index|return|node|pos|^y$|^edge_")


@dataclass(frozen=True)
class Argument:
    """An attribute of the graph, or the graph itself if ``key`` is None."""

    key: str | None
    flattened: bool = False  # from one column to one number an edge

    def of(self, graph: Data) -> Any:
        if self.key is None:
            return graph
        value = graph.get(self.key)
        return value.flatten() if self.flattened else value

    def __str__(self) -> str:
        return "data" if self.key is None else f"data.{self.key}" + ".flatten()" * self.flattened


@dataclass(frozen=True)
class GraphCall:
    positional: list[Argument]
    keywords: dict[str, Argument]

    def __call__(self, model: Callable[..., Any], graph: Data, **more: Any) -> Any:
        keywords = {name: argument.of(graph) for name, argument in self.keywords.items()}
        return model(*[argument.of(graph) for argument in self.positional], **keywords, **more)

    def __str__(self) -> str:
        keywords = [f"{name}={argument}" for name, argument in self.keywords.items()]
        return f"model({', '.join([*map(str, self.positional), *keywords])})"

    @staticmethod
    def of(model: nn.Module, graph: Data) -> "GraphCall":
        """Match the parameters of ``model.forward`` with the graph's attributes.

        Equal names come first. Then a parameter for edge data takes the only edge data left. The
        first three are otherwise the features, the edges and each node's graph.
        """
        parameters = list(inspect.signature(model.forward).parameters.values())
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if takes_whole_graph(model.forward):
            return GraphCall([Argument(None)], {})
        usual = ["x", "edge_index" if "edge_index" in graph else "adj_t"]
        usual += ["batch"] if "batch" in graph else []
        required = [p.name for p in named if p.default is p.empty and p.kind != p.KEYWORD_ONLY]
        chosen = {p.name: Argument(p.name) for p in named if p.name in graph}
        if "y" not in required:  # a model that may be given its labels mostly returns its loss then
            chosen.pop("y", None)
        for name, key in zip(required[:2], usual, strict=False):
            chosen.setdefault(name, Argument(key))
        takes_anything = len(named) < len(parameters)
        chosen |= _edge_arguments(model, graph, named, chosen, takes_anything)
        if not named:
            return GraphCall([Argument(key) for key in usual], {})
        for name, key in zip(required, usual, strict=False):
            if not _is_for_edges(name):
                chosen.setdefault(name, Argument(key))
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in chosen:
                _refuse(
                    f"The model's forward takes {parameter.name!r}, which the graph does not hold."
                )
        return GraphCall([chosen.pop(name) for name in required], chosen)


def takes_whole_graph(function: Any) -> bool:
    return next(iter(inspect.signature(function).parameters), "") in _WHOLE_GRAPH


def _refuse(problem: str) -> NoReturn:
    raise ValueError(
        f"{problem} Say how the model is called: forward=lambda model, batch: (output, target)."
    )


def _is_for_edges(name: str) -> bool:
    is_other = "index" in name or "label" in name or "mask" in name or name.startswith("num_")
    return name in _SHORT_EDGE_NAMES or ("edge" in name and not is_other)


def _is_read(model: nn.Module, name: str) -> bool:
    """PyG's stock networks accept all edge data, and say which their layers read."""
    return getattr(model, f"supports_{name}", True) is not False


def _edge_arguments(
    model: nn.Module,
    graph: Data,
    named: list[Parameter],
    chosen: dict[str, Argument],
    takes_anything: bool,
) -> dict[str, Argument]:
    """The edge data that the graph holds under another name than ``forward`` gives it."""
    passed = {argument.key for name, argument in chosen.items() if _is_read(model, name)}
    spare = [
        key
        for key, value in graph
        if isinstance(value, Tensor)
        and _is_for_edges(key)
        and value.shape[:1] == (graph.num_edges,)
        and key not in passed
    ]
    slots = [
        p.name
        for p in named
        if _is_for_edges(p.name)
        and p.name not in chosen
        and (p.default is None or p.default is p.empty)
        and _is_read(model, p.name)
    ]
    unknown = [
        p.name
        for p in named
        if p.default is None and p.name not in chosen and not _NOT_FOR_EDGES.search(p.name)
    ]
    if not spare or not (slots or unknown or takes_anything):
        return {}
    held = f"The graph holds {' and '.join(spare)}"
    if len(spare) > 1 or len(slots) != 1:
        places = " or ".join(slots or unknown or ["**kwargs"])
        _refuse(f"{held}, which the model's forward could take as {places}.")
    values = graph[spare[0]]
    if "attr" in slots[0] or "feat" in slots[0] or slots[0] in ("e", "ea"):
        return {slots[0]: Argument(spare[0])}
    wants_integers = "type" in slots[0]
    if values.numel() == len(values) and values.is_floating_point() != wants_integers:
        return {slots[0]: Argument(spare[0], flattened=values.ndim > 1)}
    if hasattr(model, f"supports_{slots[0]}"):  # a stock network, which has no use for features
        return {}
    _refuse(f"{held} of shape {tuple(values.shape)}, and the model's forward takes {slots[0]}.")
