"""Labelled examples of three kinds, and how plain arrays become them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Examples:
    """``train`` and ``test`` are data as ``capture_noise`` takes it."""

    title: str
    kind: Literal["rows", "nodes", "graphs"]
    train: Any
    test: Any  # None if there is no test set
    shape: tuple[int, ...]  # of one input, or of one node's features
    n_outputs: int
    classifies: bool


def encode_targets(y: np.ndarray, task: str) -> tuple[Tensor, int, bool]:
    """Classes numbered from 0 or a column per real target; their number; and which it is."""
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise ValueError("The targets hold NaN or infinity.")
    names, codes = np.unique(y, return_inverse=True)
    if task == "auto":
        whole = y.dtype.kind != "f" or bool((names == names.round()).all())
        usual = len(names) <= (100 if y.dtype.kind == "f" else max(20, len(y) // 4))
        if whole and y.dtype.kind in "fiu" and usual == (y.dtype.kind == "f"):
            raise ValueError(
                f"The targets are {len(names)} whole numbers of type {y.dtype}, which could be "
                f"classes or "
                "quantities. Set task to classification or regression."
            )
        task = "regression" if y.dtype.kind == "f" else "classification"
    if task == "regression":
        columns = torch.tensor(y.astype(np.float32)).reshape(len(y), -1)
        return columns, columns.shape[1], False
    if y.ndim != 1 or len(names) < 2:
        raise ValueError(
            f"Classification needs one label per example and at least two classes; got "
            f"{len(names)} in shape {y.shape}."
        )
    return torch.tensor(codes), len(names), True


def _features(x: np.ndarray) -> Tensor:
    if x.dtype.kind not in "fiub" or (x.dtype.kind == "f" and not np.isfinite(x).all()):
        raise ValueError("The inputs must be finite numbers.")
    return torch.from_numpy(x.astype(np.float32).reshape(x.shape if x.ndim > 1 else (-1, 1)))


def from_arrays(title: str, arrays: Mapping[str, np.ndarray], task: str = "auto") -> Examples:
    """Rows, one graph or a set of graphs, according to which arrays there are."""
    named = {
        name.lower().replace("x_train", "x").replace("y_train", "y"): a
        for name, a in arrays.items()
    }
    if len(named) < len(arrays) or not all(name in named and named[name].ndim for name in "xy"):
        raise ValueError(
            f"{title} must hold arrays x and y (or x_train and y_train), each once; it holds "
            f"{', '.join(arrays)}."
        )
    if "edge_index" not in named:
        return _rows(title, named, task)
    x, edges = _features(named["x"]).flatten(1), named["edge_index"]
    if edges.ndim != 2 or 2 not in edges.shape or edges.dtype.kind not in "iu":
        raise ValueError(
            f"edge_index must be integers of shape (2, edges), got {edges.dtype} {edges.shape}."
        )
    if ((edges < 0) | (edges >= len(x))).any():
        raise ValueError(f"edge_index must number the nodes from 0 to {len(x) - 1}.")
    edge_index = torch.tensor((edges if len(edges) == 2 else edges.T).astype(np.int64))
    return (_graphs if "batch" in named else _nodes)(title, x, edge_index, named, task)


def _require_length(name: str, array: np.ndarray, n: int) -> None:
    if array.shape[:1] != (n,):
        raise ValueError(f"{name} must have {n} rows, but its shape is {array.shape}.")


def _rows(title: str, named: Mapping[str, np.ndarray], task: str) -> Examples:
    if ("x_test" in named) != ("y_test" in named):
        raise ValueError(f"{title} must hold both x_test and y_test, or neither.")
    suffixes = ["", "_test"] if "x_test" in named else [""]
    for suffix in suffixes:
        _require_length(f"y{suffix}", named[f"y{suffix}"], len(named[f"x{suffix}"]))
    inputs = [_features(named[f"x{suffix}"]) for suffix in suffixes]
    if inputs[-1].shape[1:] != inputs[0].shape[1:]:
        raise ValueError(
            f"A test input has shape {tuple(inputs[-1].shape[1:])}, a training input "
            f"{tuple(inputs[0].shape[1:])}."
        )
    if named["x"].dtype == np.uint8 and named["x"].ndim > 2:  # pixels
        spread, mean = torch.std_mean(inputs[0])
        inputs = [x.sub_(mean).div_(spread) for x in inputs]
    if inputs[0].ndim == 3:
        inputs = [x[:, None] for x in inputs]
    elif inputs[0].ndim == 4 and inputs[0].shape[3] in (1, 3) and inputs[0].shape[1] not in (1, 3):
        inputs = [x.movedim(3, 1).contiguous() for x in inputs]
    y, n_outputs, classifies = encode_targets(
        np.concatenate([named[f"y{s}"] for s in suffixes]), task
    )
    train, *test = zip(inputs, y.split([len(x) for x in inputs]), strict=True)
    return Examples(
        title,
        "rows",
        train,
        test[0] if test else None,
        tuple(inputs[0].shape[1:]),
        n_outputs,
        classifies,
    )


def _masks(named: Mapping[str, np.ndarray], n: int) -> tuple[np.ndarray, np.ndarray]:
    for name in {"train_mask", "val_mask", "test_mask"} & set(named):
        if named[name].shape != (n,) or not np.isin(named[name], (0, 1)).all():
            raise ValueError(f"{name} must hold {n} booleans, one per target.")
    test, held = (named.get(name, np.zeros(n)).astype(bool) for name in ("test_mask", "val_mask"))
    train = named.get("train_mask", ~test & ~held).astype(bool)
    if (train & test).any():
        raise ValueError("train_mask and test_mask overlap.")
    return train, test


def _nodes(
    title: str, x: Tensor, edge_index: Tensor, named: Mapping[str, np.ndarray], task: str
) -> Examples:
    from torch_geometric.data import Data

    _require_length("y", named["y"], len(x))
    train, test = _masks(named, len(x))
    used = named["y"][train | test]
    known, n_outputs, classifies = encode_targets(used, task)
    if classifies and n_outputs > 2 and used.dtype.kind in "if" and (used == -1).any():
        raise ValueError(
            "Some training or test nodes have the label -1. Leave unlabelled nodes out of "
            "train_mask and test_mask."
        )
    y = known.new_zeros(len(x), *known.shape[1:])
    y[train | test] = known
    graphs = [
        Data(x=x, edge_index=edge_index, y=y, train_mask=torch.tensor(m)) for m in (train, test)
    ]
    return Examples(
        title,
        "nodes",
        graphs[0],
        graphs[1] if test.any() else None,
        (x.shape[1],),
        n_outputs,
        classifies,
    )


def _graphs(
    title: str, x: Tensor, edge_index: Tensor, named: Mapping[str, np.ndarray], task: str
) -> Examples:
    from torch_geometric.data import Data

    _require_length("batch", named["batch"], len(x))
    owner = torch.tensor(np.unique(named["batch"], return_inverse=True)[1])
    if (owner.diff() < 0).any() or (owner[edge_index[0]] != owner[edge_index[1]]).any():
        raise ValueError(
            "batch must list the nodes graph after graph, and no edge may join two graphs."
        )
    sizes = owner.bincount()
    _require_length("y", named["y"], len(sizes))
    y, n_outputs, classifies = encode_targets(named["y"], task)
    edge_owner, order = owner[edge_index[0]].sort(stable=True)
    local = edge_index[:, order] - (sizes.cumsum(0) - sizes)[edge_owner]
    edges = local.split(edge_owner.bincount(minlength=len(sizes)).tolist(), dim=1)
    graphs = [
        Data(x=a, edge_index=e, y=t[None])
        for a, e, t in zip(x.split(sizes.tolist()), edges, y, strict=True)
    ]
    train, test = ([graphs[i] for i in np.flatnonzero(mask)] for mask in _masks(named, len(graphs)))
    return Examples(title, "graphs", train, test or None, (x.shape[1],), n_outputs, classifies)


def altered(
    examples: Examples, n_train: int | None, n_relabelled: int, rng: np.random.Generator
) -> Examples:
    """A random subset of the training examples, some of which get a class drawn at random."""
    if n_train is None and not n_relabelled:
        return examples
    data, kind = examples.train, examples.kind
    ids = (
        data.train_mask.nonzero().flatten()
        if kind == "nodes"
        else torch.arange(len(data[0] if kind == "rows" else data))
    )
    n = n_train or len(ids)
    if not n_relabelled <= n <= len(ids) or (n_relabelled and not examples.classifies):
        raise ValueError(
            f"n_train may be at most {len(ids)}, and n_relabelled at most n_train, for "
            f"classes only."
        )
    kept = ids[rng.permutation(len(ids))[:n]]
    labels = torch.tensor(rng.integers(examples.n_outputs, size=n_relabelled))
    if kind == "rows":
        data = (data[0][kept], data[1][kept])
        data[1][:n_relabelled] = labels.view(-1, *[1] * (data[1].ndim - 1))
    elif kind == "nodes":
        data = copy.copy(data)
        data.train_mask = torch.zeros_like(data.train_mask).index_fill_(0, kept, True)
        data.y = data.y.index_put((kept[:n_relabelled],), labels) if n_relabelled else data.y
    else:
        data = [copy.copy(data[i]) for i in kept]
        for graph, label in zip(data, labels, strict=False):
            graph.y = label[None]
    return replace(examples, train=data)
