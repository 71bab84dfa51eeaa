"""Whether float32 may have lost the fourth digit of a norm."""

import numpy as np
import torch
from torch import Tensor, nn

from sgnstats.capture.probe import Findings, Rounding
from sgnstats.capture.problem import Problem
from sgnstats.capture.request import Draws, Measurement, Request
from sgnstats.tensors.rows import squared_norms

_MEAN_OVER_NOISE = 100  # float32 gradients are good to about 3e-7 of the mean
_SMALLEST_SQUARE = 1e-26  # below and above these, squares underflow or overflow in float32
_LARGEST_SQUARE = 1e30
# The loss over the mean square of the output, below which a fit counts as nearly perfect:
_PERFECT_REGRESSION = 1e-3
_PERFECT_CLASSIFICATION = 1e-5
_MOST_ROUNDING = 2e-5  # of a layer's squared norm
_NEARLY_ONE = 1.0007  # a factor that changes every rounding, and hardly what a hook does


def can_be_widened(problem: Problem, findings: Findings) -> bool:
    """Without the rounding to half precision, float64 would measure another quantity."""
    is_half = findings.trace is not None and findings.trace.tape.half_precision is not None
    is_single = all(p.dtype.to_real() == torch.float32 for p in problem.parameters.tensors)
    return is_single and not (is_half or problem.autocast)


def is_known_to_lose_digits(problem: Problem, findings: Findings) -> bool:
    """What can be told before any draw is measured."""
    rounding = findings.rounding
    if rounding is not None and _is_spoilt(rounding, rounding.squares):
        return True
    return _normalises_over_nodes(problem) or bool(perfect_fit_scale(problem, findings))


def magnified_rounding(request: Request) -> Rounding | None:
    """Run the first batch twice, with another rounding in the backward pass.

    Where a gradient is zero by symmetry, as for a bias before BatchNorm, float32 leaves rounding
    errors. The optimizer has seen only those too, so its factors there are near 1 / ε.
    """
    problem = request.problem
    if request.scaling is None or problem.isolation.draws_entropy:
        return None
    batches = request.batches[0]
    micro_batches = problem.micro_batches(batches[0])
    key = request.key(batches.shape[1], 0)
    one: list[Tensor] = []
    other: list[Tensor] = []
    problem.batch_gradient(micro_batches, other, key, magnified=_NEARLY_ONE)
    problem.batch_gradient(micro_batches, one, key)
    by_tensor = []
    for part, again, span in zip(one, other, problem.parameters.spans, strict=True):
        error = squared_norms((again - part).mul_(request.scaling[span])[None])
        by_tensor.append(torch.cat([error, squared_norms((part * request.scaling[span])[None])]))
    errors, squares = problem.parameters.by_layer(torch.stack(by_tensor, 1)).cpu().numpy()
    return Rounding(errors=errors, squares=squares)


def _is_spoilt(rounding: Rounding, squares: np.ndarray) -> bool:
    """Rounding errors are independent of the gradient, so they add to its square."""
    return bool((rounding.errors > _MOST_ROUNDING * squares).any())


def _normalises_over_nodes(problem: Problem) -> bool:
    """BatchNorm's statistics over a batch of graphs are good to only 1e-5 in float32.

    Many nodes have equal values, and that error moves them across a ReLU's kink together.
    """
    return problem.source.many_graphs and any(
        isinstance(module, nn.BatchNorm1d) and module.training for module in problem.model.modules()
    )


def perfect_fit_scale(problem: Problem, findings: Findings) -> float:
    """The mean square of the output if the loss is tiny beside it, and otherwise 0.

    The residual is then the difference of two nearly equal numbers.
    """
    trace = findings.trace
    if trace is None or problem.steadies_softmax(trace.output):
        return 0
    if not (isinstance(trace.output, Tensor) and trace.output.is_floating_point()):
        return 0
    is_summed = getattr(problem.loss_fn, "reduction", None) == "sum"
    loss = abs(float(trace.loss.detach())) / (len(trace.positions) if is_summed else 1)
    mean_square = float(trace.output.detach().square().mean())
    has_labels = isinstance(trace.target, Tensor) and not trace.target.is_floating_point()
    bound = _PERFECT_CLASSIFICATION if has_labels else _PERFECT_REGRESSION
    is_exact = loss == 0 and not has_labels  # a classifier's loss may have been rounded to 0
    return mean_square if loss < bound * mean_square and not is_exact else 0


def is_ill_conditioned(problem: Problem, findings: Findings, measurement: Measurement) -> bool:
    """Whether a layer's mean gradient or rounding is large beside its noise, or it leaves the range."""
    first = measurement.draws[0]
    if findings.rounding is not None and first.shrinkage:
        noise = first.squares[:1001].cpu().nanmean(0).numpy()
        if _is_spoilt(findings.rounding, noise):
            return True
    return any(
        _has_doubtful_layer(problem, draws) for draws in measurement.draws if draws.shrinkage
    )


def _has_doubtful_layer(problem: Problem, draws: Draws) -> bool:
    layer_squares = problem.parameters.layer_squares
    mean_squares = layer_squares(draws.reference[None])[0].cpu()
    # On the host, since CUDA has no deterministic median along an axis.
    typical = draws.squares[:1001].cpu().nanmedian(0).values / draws.shrinkage**2
    size = torch.maximum(typical, mean_squares)
    has_gradient = size > 0
    if not bool(has_gradient.all()):  # a square may have underflowed to nothing
        has_gradient |= layer_squares(draws.reference.sign()[None])[0].cpu() > 0
    out_of_range = has_gradient & ((size < _SMALLEST_SQUARE) | (size > _LARGEST_SQUARE))
    return bool((out_of_range | (mean_squares > _MEAN_OVER_NOISE**2 * typical)).any())
