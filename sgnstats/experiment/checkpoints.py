"""Users' checkpoints and runs with kept weights, sorted by their settings and widths."""

import argparse
import json
import pickle
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from sgnstats.stats.chaos.matrices import dense_array, named_matrices
from sgnstats.stats.labelled import KEPT_STEP, kept_weights
from sgnstats.store.arrays import read_arrays

Matrices = dict[str, Any]
# The settings in which runs may differ and still train the same net.
_NOT_OF_TRAINING = (
    "width seed device keep_weights measure_at n_draws n_projections coordinates method memory_budget"
).split()


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    matrices: Matrices
    start: Matrices | None = None
    settings: dict[str, Any] | None = None  # of a run, with the step

    @property
    def shapes(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        return tuple(sorted((name, tuple(w.shape)) for name, w in self.matrices.items()))


@dataclass(frozen=True)
class Family:
    """Checkpoints that differ only in width and seed."""

    title: str
    by_width: dict[int | None, list[Checkpoint]]  # the width of a lone shape may be unknown


def read_families(
    paths: list[Path], initial: list[Path], step: int | None, patterns: list[str]
) -> list[Family]:
    """``patterns`` choose the matrices by name, with wildcards. Without any, all are taken."""
    unique = dict.fromkeys(path.resolve() for path in paths)
    if len(unique) < len(paths):
        raise ValueError("A checkpoint is given twice.")
    checkpoints = [_chosen(found, patterns) for path in paths for found in _read(path, step)]
    n_runs = sum(checkpoint.settings is not None for checkpoint in checkpoints)
    if n_runs == 0:
        if step is not None:
            raise ValueError("--step applies to runs with kept weights, not to checkpoints.")
        starts = [start for path in initial for start in _read(path, None)]
        title = paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
        return [Family(title, _by_shape(_with_starts(checkpoints, starts)))]
    if n_runs < len(checkpoints) or initial:
        raise ValueError("Runs bring their own start, and cannot be mixed with other checkpoints.")
    return _families_of_runs(checkpoints)


def _chosen(checkpoint: Checkpoint, patterns: list[str]) -> Checkpoint:
    names = list(checkpoint.matrices)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"No matrix of {checkpoint.path} matches {pattern!r}. It has "
                f"{', '.join(names[:8])}{' and more' * (len(names) > 8)}."
            )
    chosen = [name for name in names if any(fnmatchcase(name, p) for p in patterns or ["*"])]
    return replace(checkpoint, matrices={name: checkpoint.matrices[name] for name in chosen})


def _read(path: Path, step: int | None) -> list[Checkpoint]:
    if path.is_dir():
        return _read_folder(path, step)
    suffix = path.suffix.lower()
    if suffix == ".nc":
        run = _read_run(path, step)
        if run is None:
            raise ValueError(f"{path} holds no weights. Run it with --keep-weights.")
        return [run]
    if suffix in (".npy", ".npz"):
        arrays = read_arrays(path)
        first, *others = arrays.values()
        content: Any = arrays if others else first
    else:
        content = _read_tensors(path)
    if hasattr(content, "ndim"):
        if content.ndim not in (2, 3):
            raise ValueError(
                f"{path} must hold a matrix or a stack (replica, row, column), and its array has "
                f"shape {tuple(content.shape)}."
            )
        if not named_matrices({"weights": content}) or content.ndim == 3:
            content = dense_array(content, str(path))
        stack = [content] if content.ndim == 2 else content
        return [Checkpoint(path, {"weights": matrix}) for matrix in stack]
    return [_named(path, content)]


def _named(path: Path, content: Any) -> Checkpoint:
    matrices = named_matrices(content) if isinstance(content, dict) else {}
    if not matrices:
        raise ValueError(
            f"{path} holds no floating-point matrix. Save the state_dict() of a model that is "
            "not packed or quantised."
        )
    return Checkpoint(path, matrices)


def _read_tensors(path: Path) -> Any:
    """No code in the file is run."""
    import torch
    from safetensors.torch import load_file

    path.stat()  # a missing file is reported as such
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        # Plain records that training scripts save beside the weights.
        numbers = [np.dtype(name) for name in ("float32", "float64", "int32", "int64", "bool")]
        harmless: list[Any] = [argparse.Namespace, np.dtype, np.float64(0).__reduce__()[0]]
        with torch.serialization.safe_globals([*harmless, *map(type, numbers)]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # which one depends on where the damage lies
        if isinstance(error, pickle.UnpicklingError) and re.search(
            "GLOBAL|allowlisted", str(error)
        ):
            raise ValueError(
                f"{path} holds Python objects besides tensors, and those are never unpickled. "
                "Save the weights alone: torch.save(model.state_dict(), path)."
            ) from None
        raise ValueError(
            f"{path} is damaged, or is not a PyTorch state_dict, a safetensors or a .npy file."
        ) from None


def _read_folder(folder: Path, step: int | None) -> list[Checkpoint]:
    files = sorted([*folder.glob("[!.]*.nc"), *folder.glob("runs/[!.]*.nc")])
    if runs := [run for path in files if (run := _read_run(path, step))]:
        return runs
    tensors: dict[str, Any] = {}
    for shard in sorted(folder.glob("[!.]*.safetensors")):
        part = _read_tensors(shard)
        if not tensors.keys().isdisjoint(part):
            raise ValueError(f"{folder} holds several models. Name their files.")
        tensors |= part
    if not tensors:
        raise ValueError(
            f"{folder} holds no run with kept weights and no safetensors model. Run with "
            "--keep-weights (keep_weights = true in a sweep), or name the checkpoint files."
        )
    return [_named(folder, tensors)]


def _read_run(path: Path, step: int | None) -> Checkpoint | None:
    from sgnstats.store.netcdf import load

    run = load(path)
    if KEPT_STEP not in run.coords:
        return None
    steps = run[KEPT_STEP].values.tolist()
    if step is not None and step not in steps:
        raise ValueError(f"{path} kept the steps {', '.join(map(str, steps))}, and not {step}.")
    chosen = steps[-1] if step is None else step
    matrices, start = kept_weights(run.sel({KEPT_STEP: sorted({steps[0], chosen})}))
    settings = json.loads(run.attrs["config"]) | {"step": chosen}
    settings["data"] = Path(settings["data"]).name
    return Checkpoint(path, matrices, start or matrices, settings)


def _with_starts(checkpoints: list[Checkpoint], starts: list[Checkpoint]) -> list[Checkpoint]:
    """Among those of one shape, starts and checkpoints pair up in the order given."""
    if not starts:
        return checkpoints
    paired = []
    for shapes in dict.fromkeys(checkpoint.shapes for checkpoint in checkpoints):
        ends = [checkpoint for checkpoint in checkpoints if checkpoint.shapes == shapes]
        own = [start for start in starts if _fits(start, ends[0])]
        if len(own) not in (1, len(ends)):
            raise ValueError(
                f"{len(own)} of the --initial files have the matrices and shapes of {ends[0].path}. "
                f"Give one{f', or one for each of its {len(ends)} replicas' * (len(ends) > 1)}."
            )
        own *= len(ends) // len(own)
        paired += [replace(end, start=start.matrices) for end, start in zip(ends, own, strict=True)]
    return paired


def _fits(start: Checkpoint, end: Checkpoint) -> bool:
    shared = start.matrices.keys() & end.matrices.keys()
    return bool(shared) and all(start.matrices[n].shape == end.matrices[n].shape for n in shared)


def _by_shape(checkpoints: list[Checkpoint]) -> dict[int | None, list[Checkpoint]]:
    """The width is the commonest of the sides that differ between the shapes."""
    groups = defaultdict(list)
    for checkpoint in checkpoints:
        groups[checkpoint.shapes].append(checkpoint)
    if len(groups) == 1:
        return {None: checkpoints}
    layouts = {tuple((name, len(shape)) for name, shape in shapes) for shapes in groups}
    if len(layouts) > 1:
        raise ValueError("The checkpoints hold different matrices. Test each model on its own.")
    sides = np.array([[side for _, shape in shapes for side in shape] for shapes in groups])
    varying = sides[:, np.ptp(sides, axis=0) > 0]
    counts = Counter(map(tuple, varying.T))
    widths = np.array(min(counts, key=lambda sizes: (-counts[sizes], sum(sizes))))
    ordered = varying[widths.argsort()]
    if len(set(widths)) < len(widths) or (np.diff(ordered, axis=0) < 0).any():
        raise ValueError("The checkpoints' shapes do not grow with one width. Test them apart.")
    return dict(sorted(zip(widths.tolist(), groups.values(), strict=True)))


def _families_of_runs(runs: list[Checkpoint]) -> list[Family]:
    groups: dict[tuple[tuple[str, Any], ...], dict[Any, list[Checkpoint]]] = {}
    seen = set()
    for run in sorted(runs, key=lambda run: (run.settings or {})["width"] or 0):
        settings = run.settings or {}
        key = tuple(sorted((k, v) for k, v in settings.items() if k not in _NOT_OF_TRAINING))
        # Runs that differ only in what they measured hold the same weights.
        if (identity := (key, settings["width"], settings["seed"])) not in seen:
            seen.add(identity)
            groups.setdefault(key, {}).setdefault(settings["width"], []).append(run)
    shared = set.intersection(*map(set, groups))
    families = []
    for key, by_width in groups.items():
        named = dict(key)
        own = [
            f"{name.replace('_', ' ')} {value}"
            for name, value in key
            if (name, value) not in shared and name not in ("model", "data", "step")
        ]
        title = ", ".join([f"{named['model']} on {named['data']}", *own, f"step {named['step']}"])
        families.append(Family(title, by_width))
    return sorted(families, key=lambda family: family.title)
