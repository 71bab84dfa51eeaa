"""From a capture's tensors to the noise dataset."""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from sgnstats.capture.data.batches import EMPTY_SLOT, mean_size
from sgnstats.capture.moments import DrawMoments
from sgnstats.capture.probe import Findings
from sgnstats.capture.problem import Problem, WeighsMicroBatches
from sgnstats.capture.request import Draws, Measurement, Request
from sgnstats.store.schema import noise_dataset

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
    is_summed: bool = False  # whether a batch's gradient is their sum, and not their mean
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
    tokens_per_example: float | None = None


def _norms(squares: np.ndarray) -> np.ndarray:
    """An overflow is a draw too large to represent. Dropping it would censor the tail."""
    return np.sqrt(np.where(np.isfinite(squares), squares, np.inf))


def _arrays(
    request: Request, outcome: Outcome, batches: np.ndarray, draws: Draws
) -> dict[str, Any]:
    n_projections = request.options.n_projections
    squares = draws.squares.cpu().double().numpy()
    batch_squares = draws.batch_squares.cpu().double().numpy()
    features = draws.features.cpu().double().numpy()
    masks = np.zeros(len(squares))
    if "mask_squares" in draws.per_draw:
        masks = draws.per_draw["mask_squares"].cpu().double().numpy()
    reference_squares = draws.mean_squares
    if reference_squares is None:
        reference_squares = request.problem.parameters.layer_squares(draws.reference[None])[0]
    moments = DrawMoments(
        request=request,
        batches=batches,
        squares=squares,
        reference_squares=reference_squares.cpu().double().numpy(),
        mask_variance=masks.mean(),
        is_about_own_mean=outcome.reference == "draws",
        is_summed=outcome.examples.is_summed,
    )
    mean_square = moments.mean_squares.sum()
    arrays = {
        "norm": _norms(squares.sum(1)),
        "layer_norm": _norms(squares),
        "batch_gradient_norm": _norms(batch_squares.sum(1)),
        "batch_layer_norm": _norms(batch_squares),
        "gradient_norm": np.sqrt(max(mean_square, 0)),
        "squared_gradient_norm": mean_square,
        "layer_squared_gradient_norm": moments.mean_squares,
    }
    from_examples: list[dict[str, Any]] = [
        outcome.measurement.covariance,
        *outcome.examples.by_size,
    ]
    if not any("trace" in variables for variables in from_examples):
        arrays |= moments.trace_and_noise_scale()
    if n_projections:
        arrays["projection"] = features[:, :n_projections]
    if len(request.coordinates):
        arrays["coordinate"] = features[:, n_projections:]
    if request.options.separate:
        total = arrays["norm"] ** 2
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
        _arrays(request, outcome, batches, draws)
        for batches, draws in zip(request.batches, measurement.draws, strict=True)
    ]
    sizes = [mean_size(batches) for batches in request.batches]
    arrays = {name: value.cpu().double().numpy() for name, value in measurement.covariance.items()}
    by_size = {}
    if request.options.has_size_dimension:
        by_size = {name: np.stack([part[name] for part in parts]) for name in parts[0]}
    else:
        drawn = request.batches[0]
        ids = np.where(drawn == EMPTY_SLOT, EMPTY_SLOT, problem.source.ids[drawn]).astype(np.int32)
        arrays = {**parts[0], "batch": ids, **arrays}
    if outcome.tokens_per_example is not None:
        arrays["tokens_per_example"] = np.array(outcome.tokens_per_example)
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
    preconditioner = request.options.preconditioner
    optional = {
        "preconditioner": preconditioner and preconditioner.name,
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
