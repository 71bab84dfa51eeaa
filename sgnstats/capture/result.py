"""From a capture's tensors to the noise dataset."""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from sgnstats.capture.data.batches import EMPTY_SLOT, mean_size
from sgnstats.capture.probe import Findings
from sgnstats.capture.problem import Problem, WeighsMicroBatches
from sgnstats.capture.request import Draws, Measurement, Request
from sgnstats.store.schema import noise_dataset
from sgnstats.tensors.rows import squared_norms

UNREPEATABLE = (
    "the same batch does not give the same gradient twice: the model or the data has randomness, "
    "or state, that a capture cannot reach"
)


@dataclass(frozen=True, kw_only=True)
class Examples:
    """What was measured of the examples on their own, or the reason why nothing was."""

    positions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # ascending
    held_out: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    by_size: list[dict[str, np.ndarray]] = field(default_factory=list)
    depends_on_size: bool = False  # if not, one set of variables serves all batch sizes
    method: str = ""
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    findings: Findings
    measurement: Measurement
    method: str
    method_reason: str
    reference: str
    reference_reason: str
    may_have_lost_digits: bool
    is_repeatable: bool
    examples: Examples = field(default_factory=Examples)


def _variance_of_mean(request: Request, batches: np.ndarray, squares: np.ndarray) -> float:
    """E|mean of the draws - expected batch gradient|², from the draws' |U|² about their mean.

    For n independent draws, Σ |U|² / (n (n - 1)) is unbiased. Given batches that share no example
    cover a share f of the data, and the variance is smaller by the factor 1 - f.
    """
    finite = squares[np.isfinite(squares)]
    if len(finite) < 2:
        return 0
    variance = finite.sum() / (len(finite) * (len(finite) - 1))
    if request.options.batches is not None and len(np.unique(batches)) == batches.size:
        return variance * (1 - batches.size / len(request.problem.source))
    return variance


def _arrays(request: Request, batches: np.ndarray, draws: Draws, reference: str) -> dict[str, Any]:
    n_projections = request.options.n_projections
    squares = draws.squares.cpu().numpy()
    features = draws.features.cpu().numpy()
    total = squares.sum(1)
    # An overflow is a draw too large to represent. Dropping it would censor the tail.
    total[~np.isfinite(total)] = np.inf
    squares[~np.isfinite(squares)] = np.inf
    mean_square = draws.mean_square
    if mean_square is None:
        mean_square = float(squared_norms(draws.reference[None]))
    if reference == "draws":
        mean_square -= _variance_of_mean(request, batches, total)
    arrays = {
        "norm": np.sqrt(total),
        "layer_norm": np.sqrt(squares, out=squares),
        "gradient_norm": np.sqrt(max(mean_square, 0)),
        "squared_gradient_norm": np.float64(mean_square),
    }
    if n_projections:
        arrays["projection"] = features[:, :n_projections]
    if len(request.coordinates):
        arrays["coordinate"] = features[:, n_projections:]
    if request.options.separate:
        masks = draws.per_draw["mask_squares"].cpu().numpy() if draws.per_draw else 0 * total
        unbiased = len(total) / (len(total) - 1) if masks.any() else 1  # centred on the draws' mean
        arrays["mask_norm"] = np.sqrt(masks)
        arrays["mask_variance"] = masks.mean()
        arrays["sampling_variance"] = unbiased * total.mean() - masks.mean()
    return arrays


def _n_empty(draws: Draws) -> int:
    """Batches whose loss is 0/0, with a gradient of zero."""
    if "loss" not in draws.per_draw:
        return 0
    return int((draws.per_draw["loss"].isnan() & draws.squares.isfinite().all(1)).sum())


def _stacked(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The examples' variables by batch size, with the axes that all sizes have."""
    stacked = {}
    for name in parts[0]:
        values = [part[name] for part in parts if name in part]
        if len(values) == len(parts):
            shared = tuple(map(slice, np.min([value.shape for value in values], axis=0)))
            stacked[name] = np.stack([value[shared] for value in values])
    return stacked


def to_dataset(request: Request, outcome: Outcome) -> xr.Dataset:
    problem = request.problem
    measurement = outcome.measurement
    parts = [
        _arrays(request, batches, draws, outcome.reference)
        for batches, draws in zip(request.batches, measurement.draws, strict=True)
    ]
    sizes = [mean_size(batches) for batches in request.batches]
    arrays = {name: value.cpu().numpy() for name, value in measurement.covariance.items()}
    by_size = {}
    if request.options.has_size_dimension:
        by_size = {name: np.stack([part[name] for part in parts]) for name in parts[0]}
    else:
        drawn = request.batches[0]
        ids = np.where(drawn == EMPTY_SLOT, EMPTY_SLOT, problem.source.ids[drawn]).astype(np.int32)
        arrays = {**parts[0], "batch": ids, **arrays}
    examples = outcome.examples
    if examples.depends_on_size and request.options.has_size_dimension:
        by_size |= _stacked(examples.by_size)
    elif examples.by_size:
        arrays |= examples.by_size[0]
    n_shares = len(arrays.get("example_share", ()))  # the Gram path has them for all
    measured = examples.positions if examples.by_size else np.arange(n_shares)
    labels: dict[str, Any] = {
        "layer": problem.parameters.layers,
        "index": request.coordinates,
        "example": problem.source.ids[measured],
        "held_out": problem.source.ids[examples.held_out],
        "batch_size": sizes,
    }
    errors = [draws.error for draws in measurement.draws if draws.error is not None]
    attrs = {
        "method": outcome.method,
        "method_reason": outcome.method_reason
        + ("" if outcome.is_repeatable else f"; {UNREPEATABLE}"),
        "reference": outcome.reference,
        "reference_reason": outcome.reference_reason,
        "reduction": outcome.findings.reduction or "other",
        "batch_size": sizes if request.options.has_size_dimension else sizes[0],
        "n_nonfinite_draws": sum(int(np.isinf(part["norm"]).sum()) for part in parts),
        **({"one_pass_error": max(errors)} if errors else {}),
        "n_empty_batches": sum(map(_n_empty, measurement.draws)),
        **(
            {"example_method": examples.method}
            if examples.by_size
            else {"example_reason": examples.reason}
        ),
        **({"example_mixing": "BatchNorm"} if _mixes_by_batch_norm(problem, examples) else {}),
        **_provenance(request),
    }
    return noise_dataset(arrays, labels, attrs, by_batch_size=by_size)


def _mixes_by_batch_norm(problem: Problem, examples: Examples) -> bool:
    """On one graph an example's gradient is that of its own loss, which no other enters."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    modules = problem.model.modules()
    uses_batch_statistics = any(isinstance(module, kinds) and module.training for module in modules)
    return uses_batch_statistics and examples.depends_on_size and not problem.source.one_graph


def _accumulation(problem: Problem) -> str:
    if isinstance(problem.forward, WeighsMicroBatches):
        return "weighted by the framework"
    return "added" if problem.adds_micro_batches else "averaged"


def _provenance(request: Request) -> dict[str, Any]:
    problem = request.problem
    modes = {module.training for module in problem.model.modules()}
    homes = [type(part).__module__ for part in (problem.source, *problem.model.modules())]
    uses_pyg = any(
        home.startswith(
            ("torch_geometric", f"{__package__}.data.graphs", f"{__package__}.data.one_graph")
        )
        for home in homes
    )
    optional = {
        "torch_geometric_version": uses_pyg and sys.modules["torch_geometric"].__version__,
        "loss": problem.backward.has_cross_entropy and "cross-entropy",
        "call": problem.source.call,
        "autocast": problem.autocast and str(problem.autocast).removeprefix("torch."),
        "loss_scale": problem.loss_scale != 1 and problem.loss_scale,
        "accumulate": problem.accumulate != 1 and problem.accumulate,
        "accumulation": problem.accumulate != 1 and _accumulation(problem),
        "neighbours": ",".join(map(str, problem.source.neighbours)),
    }
    return {
        "mode": "mixed" if len(modes) > 1 else "train" if problem.model.training else "eval",
        "sampling": request.sampling,
        "n_examples": len(problem.source),
        "n_parameters": problem.parameters.size,
        "device": str(problem.device),
        "dtype": str(problem.parameters.tensors[0].dtype).removeprefix("torch."),
        "seed": request.seed,
        "torch_version": str(torch.__version__),
        **{name: value for name, value in optional.items() if value},
    }
