"""From all ranks' shares of a step to the variables of the noise dataset.

The gradient that the optimizer gets is a sum of one term tᵢ for each of the n examples. Example i's
gradient is gᵢ = c tᵢ, where c undoes the averaging, and ḡ is the mean of the gᵢ. If that sum falls
into m independent parts sᵤ of equal size, then

    |G|² ≈ (c / n)² (|Σ sᵤ|² - Σ |sᵤ|²) m / (m - 1)   and   tr Σ ≈ n ((c / n)² |Σ sᵤ|² - |G|²)

are unbiased (McCandlish et al. 2018, appendix A). The parts are the examples, unless they interact.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.monitor.share import MicroBatch, Share
from sgnstats.capture.monitor.sites import ACROSS_RANKS, BATCH_NORM
from sgnstats.capture.parameters import Parameters

_MOST_GROWTH = 1.5  # of the gradient's norm before the update, as from a little added noise
_MOST_NAMED = 5  # parameters in a message


@dataclass(frozen=True, kw_only=True)
class Step:
    arrays: dict[str, Any]
    layers: list[str]
    attrs: dict[str, Any]
    cautions: list[str]


class _Layers:
    """The layers that have a measured parameter."""

    def __init__(self, parameters: Parameters, left_out: set[int]) -> None:
        is_measured = ~np.isin(np.arange(len(parameters.names)), list(left_out))
        self.n_parameters = int(np.dot(is_measured, [t.numel() for t in parameters.tensors]))
        layers = np.unique(np.compress(is_measured, parameters.layer_of))
        self.names = [parameters.layers[layer] for layer in layers]
        self._members = (np.equal.outer(layers, parameters.layer_of) & is_measured).T

    def sums(self, by_parameter: np.ndarray) -> np.ndarray:
        """An overflow is a value too large to represent, and stays within its layer."""
        is_finite = np.isfinite(by_parameter)
        sums = np.where(is_finite, by_parameter, 0).clip(min=0) @ self._members
        return np.where(~is_finite @ self._members, np.inf, sums)


@np.errstate(invalid="ignore")  # a step that has overflowed has no parts
def combined(shares: list[Share], parameters: Parameters, reduction: str | None) -> Step:
    first = shares[0]
    micro_batches = [part for share in shares for part in share.micro_batches]
    refusals = dict(sorted(item for part in micro_batches for item in part.refusals.items()))
    mixing = set().union(*(part.mixing for part in micro_batches))
    layers = _Layers(parameters, {*refusals, *set.intersection(*(p.frozen for p in micro_batches))})
    # The ranks' gradients are averaged, and the loss scale is taken out.
    to_term = 1 / (len(shares) * first.loss_scale)
    terms = layers.sums(np.concatenate([part.squares for part in micro_batches])) * to_term**2
    if refusals and not terms.any():
        raise NotApplicable(f"no parameter can be measured: {_unmeasured(refusals, parameters)}")
    batch_squares = layers.sums(np.sum([s.squares for s in shares], 0)) / first.loss_scale**2

    n = len(terms)
    together = batch_squares
    is_repeated = _repeats_its_batch(micro_batches)
    if is_repeated:
        n_parts = 1
        apart = together
    elif not mixing:
        n_parts = n
        apart = terms.sum(0)
    elif isinstance(first.halves, np.ndarray):
        n_parts = 2
        apart, together = layers.sums(first.halves) * to_term**2
    else:
        n_parts = 1 if ACROSS_RANKS in mixing else len(micro_batches)
        apart = layers.sums(np.sum([part.batch_squares for part in micro_batches], 0)) * to_term**2
    is_summed = first.is_summed if reduction is None else reduction == "sum"
    to_example = _to_example(shares, n, is_summed)
    traces, mean_squares = np.array(_unbiased(together, apart, n_parts, n)) * (to_example / n) ** 2

    arrays = {
        "example_norm": np.sqrt(terms.sum(1)) * to_example,
        "example_layer_norm": np.sqrt(terms) * to_example,
        "example_key": np.concatenate([part.keys for part in micro_batches]).astype(float),
        "batch_gradient_norm": np.sqrt(batch_squares.sum()),
        "batch_layer_norm": np.sqrt(batch_squares),
        "trace": traces.sum(),
        "layer_trace": traces,
        "squared_gradient_norm": mean_squares.sum(),
        "layer_squared_gradient_norm": mean_squares,
        "clip_factor": _clip_factor(shares),
        **_tokens(micro_batches, n),
    }
    optional = {
        "accumulate": len(first.micro_batches) > 1 and len(first.micro_batches),
        "world_size": len(shares) > 1 and len(shares),
        "example_mixing": not mixing.isdisjoint({BATCH_NORM, ACROSS_RANKS}) and "BatchNorm",
        "calls": micro_batches[0].n_calls > 1 and micro_batches[0].n_calls,
        "noise_scale_reason": n_parts == 1 and _no_noise_scale(is_repeated, mixing, first),
        "unmeasured": ", ".join(parameters.names[i] for i in refusals),
    }
    attrs = {
        "batch_size": n,
        "n_parameters": layers.n_parameters,
        "device": str(parameters.tensors[0].device),
        "dtype": str(parameters.tensors[0].dtype).removeprefix("torch."),
        "reduction": "sum" if is_summed else "mean",
        **first.facts,
        **{name: value for name, value in optional.items() if value},
    }
    cautions = [f"The norms leave out {_unmeasured(refusals, parameters)}."] if refusals else []
    return Step(arrays=arrays, layers=layers.names, attrs=attrs, cautions=cautions)


def _repeats_its_batch(micro_batches: list[MicroBatch]) -> bool:
    """Inputs that differ within a batch, and are the same in another, are the same examples."""
    distinct = [part.keys.tobytes() for part in micro_batches if len(set(part.keys)) > 2]
    return len(set(distinct)) < len(distinct)


def _to_example(shares: list[Share], n_examples: int, is_summed: bool) -> float:
    """The factor c."""
    if is_summed:
        return len(shares)
    return n_examples / len(shares[0].micro_batches) if shares[0].adds_means else n_examples


def _unbiased(
    together: np.ndarray, apart: np.ndarray, n_parts: int, n_examples: int
) -> tuple[np.ndarray, np.ndarray]:
    """tr Σ and |G|², but for the factor (c / n)², from |Σ sᵤ|² and Σ |sᵤ|²."""
    mean_squares = (together - apart) * (n_parts / (n_parts - 1) if n_parts > 1 else np.nan)
    return n_examples * (together - mean_squares), mean_squares


def _clip_factor(shares: list[Share]) -> float:
    before = sum(share.square_before_clipping for share in shares) / shares[0].loss_scale ** 2
    after = sum(share.square_after_clipping for share in shares)
    if not np.isfinite(before):
        return np.nan
    factor = float(np.sqrt(after / before)) if before else 1.0
    if factor > _MOST_GROWTH:
        raise NotApplicable("the gradient was replaced or enlarged after the last backward pass")
    n_added = len(shares[0].micro_batches) if shares[0].adds_means else 1
    return 1.0 if np.isclose(factor * n_added, 1, rtol=1e-5) else factor  # it was only averaged


def _tokens(parts: list[MicroBatch], n_examples: int) -> dict[str, float]:
    counts = [part.n_tokens for part in parts if part.n_tokens is not None]
    return {"tokens_per_example": sum(counts) / n_examples} if len(counts) == len(parts) else {}


def _unmeasured(refusals: dict[int, str], parameters: Parameters) -> str:
    names = [parameters.names[i] for i in refusals]
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f" and {len(names) - _MOST_NAMED} more"
    return f"{listed} ({names[0]}: {next(iter(refusals.values()))})"


def _no_noise_scale(is_repeated: bool, mixing: set[str], share: Share) -> str:
    if is_repeated:
        return "several backward passes of a step have the same inputs. Add their losses first"
    if not mixing:
        return "a step has one example. Use more, or accumulate gradients"
    halves = f", and its halves cannot be run apart ({share.halves})" if share.halves else ""
    accumulate = "" if ACROSS_RANKS in mixing else "accumulate two or more micro-batches, or "
    return (
        f"the examples of a batch interact through {' and '.join(sorted(mixing))}{halves}. For a "
        f"noise scale, {accumulate}use NoiseRecorder"
    )
