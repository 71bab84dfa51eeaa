"""The numerical check. The operator analysis proposes; the user's own passes dispose.

A *plain pass* is the user's forward and ``.backward()`` on a real batch, without the tape and
without anything kept from another pass. The check is the same on every path:

1. Before the loss counts as separable, a plain pass must equal the weighted sum of its halves.
2. Before the full-data gradient is subtracted from batch gradients, it must not depend on the size
   of the chunks that it was summed from, and the draws must scatter about it.
3. The reported numbers of some draws, the largest among them, must equal those of plain passes.

Gradients are compared with each other before any preconditioner, whose largest factors would
hide all other entries. The draws are checked after it.
"""

from dataclasses import dataclass
from math import ceil, inf

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.backward import Out
from sgnstats.capture.errors import CheckFailed, LostDigits
from sgnstats.capture.probe import Findings, Passes, even_chunks, failures_as
from sgnstats.capture.problem import Problem, is_stock_criterion
from sgnstats.capture.request import Draws, Measurement, Request

NOT_A_SUM = "a batch gradient differs from the sum of its examples' gradients"
_PROMISED = 1e-4  # the relative error of a reported norm
_ROUNDINGS = 16  # how many units in the last place a sum of many terms may be off
# In float32, an activation within rounding of a ReLU's kink may fall on either side of it. That
# moves a gradient by up to _KINK of its noise, hardly changes a norm, and leaves the loss alone.
_KINK = 1e-2
_WORST_KINK = 0.3  # a small network's can be this large; float64 then decides
_MAGNIFICATION = 2.0**32  # a power of two changes no digit of a linear backward pass
_MOST_STANDARD_ERRORS = 6
_SMALLEST_NORM = 1e-35  # of a float32 gradient that has not underflowed


@dataclass(frozen=True, kw_only=True)
class PlainPass:
    gradient: Tensor  # empty for a model too large to hold it
    loss: float


def plain_pass(request: Request, batches: np.ndarray, draw: int) -> PlainPass:
    problem = request.problem
    gradient = problem.empty(0 if request.is_lean else problem.parameters.size)
    key = request.key(batches.shape[1], draw)
    out: Out = [] if request.is_lean else gradient
    loss = problem.batch_gradient(problem.micro_batches(batches[draw]), out, key)
    return PlainPass(gradient=gradient, loss=float(loss))


class Check:
    """The comparisons for one request. ``first`` is the plain pass on its first batch."""

    def __init__(
        self, request: Request, first: PlainPass, half_precision: torch.dtype | None
    ) -> None:
        self.request = request
        self.problem = request.problem
        self.first = first
        is_half = half_precision is not None
        self._has_kinks = self.problem.dtype == torch.float32 and not is_half
        unit = torch.finfo(half_precision or self.problem.dtype).eps
        self._rounding = unit if is_half else _ROUNDINGS * unit  # of a gradient's own size
        self._tolerance = max(_PROMISED, 4 * unit)  # of its noise
        # The gradient of nearly all data may cancel to nothing, but its rounding does not.
        self._size_of_halves = 0.0
        self._magnification = 1 if half_precision == torch.float16 else _MAGNIFICATION

    def _norms(self, vector: Tensor) -> np.ndarray:
        """The norm of a flat vector, and then that of each layer."""
        return _with_total(self.problem.parameters.layer_squares(vector[None])[0])

    def _gains(self, gradient: Tensor) -> np.ndarray:
        """The factors by which preconditioning changes those norms; NaN where they were 0."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._norms(self.request.precondition(gradient.clone())) / self._norms(gradient)

    def _pass(self, passes: Passes, positions: Tensor, magnified: float = 1) -> PlainPass:
        gradient = self.problem.empty(self.problem.parameters.size)
        with failures_as(CheckFailed, "the model does not run at other batch sizes"):
            loss = passes.gradient(positions, gradient, magnified=magnified)
        return PlainPass(gradient=gradient, loss=float(loss))

    def _mismatch(self, difference: Tensor, noise: np.ndarray, size: np.ndarray) -> float:
        """A difference of two gradients beyond rounding, as a share of the noise.

        A layer's own share counts a tenth, since a kink weighs more within one layer.
        """
        excess = np.maximum(self._norms(difference) - self._rounding * size[0], 0)
        if not np.isfinite(excess).all():
            return inf
        scale = np.append(noise[0], 10 * noise[1:] + _KINK * noise[0])
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(np.where(excess > 0, excess / scale, 0).max())

    def _require_small(self, mismatch: float, losses_agree: bool, reason: str) -> None:
        may_be_kink = self._has_kinks and losses_agree
        if mismatch <= (_KINK if may_be_kink else self._tolerance):
            return
        if may_be_kink and mismatch <= _WORST_KINK and self.request.may_widen:
            raise LostDigits
        raise CheckFailed(reason)

    def _losses_agree(self, one: float, other: float) -> bool:
        return abs(one - other) <= self._rounding * abs(one)

    def reduction(self, passes: Passes) -> str:
        """Whether the examples' terms are averaged or summed. Raises CheckFailed if neither.

        With a batch B cut into parts A, a mean has g(B) = Σ |A| g(A) / |B| and a sum has
        g(B) = Σ g(A). The parts are two halves and, to meet a branch on the batch's size, a pair.
        One half's backward pass is magnified and the other's shrunk, so that any threshold in it
        acts on one of them, however rarely it would otherwise.
        """
        problem = self.problem
        batch = problem.micro_batches(self.request.batches[0][0])[0]
        is_small = len(batch) < 4  # a half of one example would meet the user's squeeze()
        if is_small:
            batch = torch.cat([batch, (batch + 1) % len(problem.source)])
        is_first = problem.accumulate == 1 and not is_small
        whole = self.first if is_first else self._pass(problem, batch)
        n_apart = 2 if len(batch) >= 8 and passes is problem else 0  # a kept pass has its own size
        members = [*batch[n_apart:].tensor_split(2), *([batch[:n_apart]] if n_apart else [])]
        factors = [self._magnification, 1 / self._magnification**0.5, 1]
        parts = [self._pass(passes, *pair) for pair in zip(members, factors, strict=False)]
        shares = np.array([len(positions) / len(batch) for positions in members])
        weights = {"mean": shares, "sum": np.ones(len(parts))}
        size = np.max([self._norms(part.gradient) for part in (whole, *parts[:2])], axis=0)
        self._size_of_halves = size[0]
        mismatches = {}
        for name, (left, right, *_) in weights.items():
            difference = whole.gradient.clone()
            for weight, part in zip(weights[name], parts, strict=True):
                difference.sub_(part.gradient, alpha=weight)
            # Each half, scaled up to the whole, is off the whole by about its noise.
            apart = left / shares[0] * parts[0].gradient - right / shares[1] * parts[1].gradient
            mismatches[name] = self._mismatch(difference, self._norms(apart) / 2, size)
        if max(mismatches.values()) <= self._tolerance:
            return _declared_reduction(problem)
        name = min(mismatches, key=lambda name: mismatches[name])
        combined = float(np.dot(weights[name], [part.loss for part in parts]))
        self._require_small(mismatches[name], self._losses_agree(whole.loss, combined), NOT_A_SUM)
        return name

    def chunks(
        self, passes: Passes, findings: Findings, mean: Tensor, chunk_size: int, spread: float
    ) -> None:
        """Require that a batch gives the same gradient when it is run in chunks of this size.

        ``mean`` is the full-data gradient, and ``spread`` the root of tr Σ about it.
        """
        problem = self.problem
        for k, batches in enumerate(self.request.batches):
            batch_size = batches.shape[1]
            whole = self.first if k == 0 else plain_pass(self.request, batches, 0)
            repeated = np.tile(batches[0], ceil(chunk_size / batch_size))
            piece = len(repeated) if chunk_size >= batch_size else chunk_size
            difference = whole.gradient.clone()
            loss = 0.0
            for chunk in even_chunks(problem, repeated, piece):
                part = self._pass(passes, chunk)
                weight = len(chunk) / len(repeated) * findings.scale(batch_size)
                difference.sub_(part.gradient, alpha=weight / findings.scale(len(chunk)))
                loss += part.loss * weight / findings.scale(len(chunk))
            scale = findings.scale(batch_size)
            noise = self._norms(whole.gradient - mean * scale)
            noise[0] = max(noise[0], spread * scale / batch_size**0.5)
            mismatch = self._mismatch(difference, noise, self._norms(whole.gradient))
            self._require_small(
                mismatch,
                self._losses_agree(whole.loss, loss),
                "the gradient of the same examples depends on the size of their batch",
            )

    def padding(self, findings: Findings, short: int, others: np.ndarray, share: float) -> None:
        """Require that a short example has the same gradient alone and beside longer ones.

        It has this ``share`` of the weight in their common batch.
        """
        index = self.problem.source.index
        alone, rest, together = (
            self._pass(self.problem, index(np.array(batch))).gradient / findings.scale(len(batch))
            for batch in ([short, short], others, [short, *others])
        )
        own = self._norms(alone.mul_(share))[0]
        size = self._norms(together)[0]
        difference = self._norms(together.sub_(alone).sub_(rest, alpha=1 - share))[0]
        if not difference <= self._tolerance * own + self._rounding * size:
            raise CheckFailed("an example's gradient depends on how far it is padded")

    def scatter(self, total: Tensor, n_draws: int, variance: float, reference: Tensor) -> None:
        """Require that the mean of the noise is as near zero as its spread allows.

        ``total`` is the sum of ``n_draws`` independent noise vectors with E|U|² = ``variance``,
        so E|total|² = n_draws · variance if the reference is the expected batch gradient.
        """
        allowed = _MOST_STANDARD_ERRORS * (n_draws * variance) ** 0.5
        allowed += n_draws * (self._rounding * self._norms(reference)[0])
        if self._norms(total)[0] > allowed:
            raise CheckFailed("the drawn gradients do not scatter about the full-data gradient")

    def draws(self, measurement: Measurement, path: str) -> None:
        """Require that some draws, the largest among them, equal their plain passes."""
        for k, (batches, draws) in enumerate(
            zip(self.request.batches, measurement.draws, strict=True)
        ):
            if draws.is_repeatable is False:
                raise CheckFailed(f"a draw on the {path} path differs from its repeat")
            if self.request.is_lean:  # its draws were plain passes, and it has repeated some
                continue
            for draw in self._chosen(draws, is_first_size=k == 0):
                if measurement.same_masks is not None:
                    with measurement.same_masks(batches, draw):
                        plain = plain_pass(self.request, batches, draw)
                else:
                    is_first = k == 0 and draw == 0
                    plain = self.first if is_first else plain_pass(self.request, batches, draw)
                excess = self._excess(plain.gradient, draws, draw)
                if excess <= 1:
                    continue
                may_be_kink = self._has_kinks and excess <= _KINK / (_PROMISED / 2)
                if may_be_kink and self.request.may_widen:
                    raise LostDigits
                raise CheckFailed(
                    f"draw {draw} on the {path} path differs from a plain backward pass on its batch"
                )

    def same_loss(self, wide: PlainPass, single: PlainPass, fit_scale: float) -> None:
        """Require that float64 has not made another function of the model than float32 runs.

        It does where a value is compared with a constant, or a kernel assumes four-byte numbers.
        ``fit_scale`` is the mean square of a nearly perfect output, and otherwise 0.
        """
        allowed = _PROMISED * abs(single.loss)
        if fit_scale:
            allowed += _ROUNDINGS * torch.finfo(torch.float32).eps * max(fit_scale, 1)
        if abs(wide.loss - single.loss) > allowed:
            raise ValueError("it gives another loss than float32")

    def same_gradient(self, wide: PlainPass, single: PlainPass, draws: Draws) -> None:
        """As :meth:`same_loss`, for the backward pass. ``draws`` tell how large the noise is."""
        if not (len(wide.gradient) and len(single.gradient)):
            return
        noise = float(draws.squares[0].sum().sqrt())
        if self.request.scaling is not None:
            gain = self._gains(wide.gradient)[0]
            noise = noise / gain if gain > 0 else inf
        allowed = _WORST_KINK * noise + _PROMISED * self._norms(wide.gradient)[0] + _SMALLEST_NORM
        if self._norms(wide.gradient - single.gradient.to(wide.gradient.device))[0] > allowed:
            raise ValueError("it gives another gradient than float32")

    def _chosen(self, draws: Draws, *, is_first_size: bool) -> list[int]:
        largest = int(draws.squares.sum(1).nan_to_num(0, 0, 0).argmax())
        return list(dict.fromkeys([*[0] * is_first_size, largest, *draws.telling]))

    def _gain_and_shares(self, gradient: Tensor) -> tuple[float, np.ndarray]:
        """The gain over all layers, and each layer's as a share of it, up to 1.

        A layer may be off by a little of the whole norm. That shrinks by its share, or else huge
        factors in one layer would excuse any error in the others.
        """
        ones = np.ones(len(self.problem.parameters.layers))
        if self.request.scaling is None:
            return 1, ones
        gains = self._gains(gradient)
        if not gains[0] > 0:
            return 1, ones
        return gains[0], np.where(gains[1:] > 0, np.fmin(gains[1:] / gains[0], 1), ones)

    def _excess(self, gradient: Tensor, draws: Draws, draw: int) -> float:
        """The largest error among a draw's numbers, in units of what is allowed."""
        noise = self.request.precondition(gradient.clone())
        plain_batch = self._norms(noise)
        plain = self._norms(noise.sub_(draws.reference.to(noise.dtype)))
        reported = _with_total(draws.squares[draw])
        reported_batch = _with_total(draws.batch_squares[draw])
        if not (np.isfinite(plain[0]) and np.isfinite(reported[0])):
            return 0 if np.isfinite(plain[0]) == np.isfinite(reported[0]) else inf
        gain, shares = self._gain_and_shares(gradient)
        size = max(plain_batch[0], gain * self._size_of_halves if draws.shrinkage < 1 else 0)
        floor = self._rounding * size + np.finfo(float).tiny
        errors = abs(np.stack([reported - plain, reported_batch - plain_batch]))
        # A batch gradient that is far smaller than its noise is rounded as its examples' are.
        scales = np.stack([plain, np.maximum(plain_batch, plain)])
        # Half of what is promised, since draws that are not checked may be further off.
        of_total = self._tolerance * scales[:, :1] / 2 + floor
        slack = shares * (self._tolerance * scales[:, :1] / 10 + floor) + np.finfo(float).tiny
        allowed = np.hstack([of_total, 5 * self._tolerance * scales[:, 1:] + slack])
        excess = float((errors / allowed).max()) if np.isfinite(errors).all() else inf
        if self.request.n_features:
            features = self.request.features(noise[None])[0]
            error = float((features - draws.features[draw]).abs().max())
            excess = max(excess, error / (max(_KINK, self._tolerance) * plain[0] + floor))
        return excess


def _with_total(layer_squares: Tensor) -> np.ndarray:
    """The norm over all layers, and then that of each."""
    squares = layer_squares.cpu().double().numpy()
    return np.sqrt([squares.sum(), *squares])


def _declared_reduction(problem: Problem) -> str:
    """Where a gradient of zero fits a mean and a sum alike, a stock criterion is believed."""
    if not is_stock_criterion(problem.loss_fn):
        raise CheckFailed("the first batch has no gradient to show how its examples are weighted")
    return "sum" if getattr(problem.loss_fn, "reduction", "") == "sum" else "mean"
