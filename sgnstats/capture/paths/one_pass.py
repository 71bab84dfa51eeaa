"""The noise about the mean of the draws, from one pass a draw and one flat vector.

Draw k has the gradient gₖ. Welford's update keeps the mean mₖ of the first k, through
dₖ = gₖ - mₖ₋₁ and mₖ = mₖ₋₁ + dₖ / k. With m the mean of all draws,

    Uₖ = gₖ - m = aₖdₖ - eₖ,   aₖ = 1 - 1 / k,   eₖ = Σ dⱼ / j over j > k,

and |dₖ|² is known exactly. The rest comes from sketches S of the dⱼ:

    |Uₖ|² ≈ aₖ² (|dₖ|² - |Sdₖ|²) + |SUₖ|².

Since |eₖ| is about |U| / √k, the relative error of a norm is about 1 / √(ks) for s buckets. So the
first few draws are computed again, exactly, and so is the largest. After a huge draw, eₖ stays
large for long, so any draw whose error could pass 1% is computed again as well. The repeated draws
also show whether those errors were judged rightly.
"""

from math import ceil

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.paths.job import Job
from sgnstats.capture.paths.running_mean import PartStream, Seen, Stream, running_mean
from sgnstats.capture.request import Draws
from sgnstats.tensors.rows import pieces, squared_norms, squared_norms_of_parts, workspace

_REPEATED = 0.03  # the share of the draws that are computed again
_MOST_AT_ONCE = 256  # draws whose sketches are finished by one product
_MOST_LARGEST = 8  # draws that may in turn prove to be the largest
_STANDARD_ERRORS = 3
_MOST_ERROR = 0.01  # of a norm, at so many standard errors
_ROUNDING = 1e-5  # of a norm; a smaller error is not the sketch's
_SAME = 1e-3  # of the noise, by which a repeated draw's sketch may differ


def one_pass(job: Job, batches: np.ndarray, stream: Stream, parts: PartStream | None) -> Draws:
    """``parts`` gives the same gradients as ``stream``, without a flat copy."""
    return _OnePass(job, batches, stream, parts).run()


def _understatement(estimates: Tensor, exact: Tensor, errors: Tensor) -> float:
    """By how much the repeated draws were further off than their standard ``errors`` allow.

    Those are an average over all sketches. In a rare one, two dominant entries share a bucket.
    """
    scores = (((estimates / exact).sqrt() - 1).abs() / errors)[errors > _ROUNDING]
    if not len(scores) or float(scores.max()) <= _STANDARD_ERRORS:
        return 1
    return float(scores.max())


class _OnePass:
    def __init__(
        self, job: Job, batches: np.ndarray, stream: Stream, parts: PartStream | None
    ) -> None:
        self.job = job
        self.batches = batches
        self.running = running_mean(job, stream, parts)
        self.mean = self.running.mean
        self.sketch = self.running.sketch

    def run(self) -> Draws:
        team = self.job.request.team
        by_layer = self.job.problem.parameters.by_layer
        seen = self.running.take_in(self.batches, self.job.share.start)
        squares = seen.squares
        is_finite = seen.rates > 0
        later = self._share_mean(is_finite.sum(dtype=self.mean.dtype))
        rounding = self._rounding(seen)
        errors = self._finish(seen.sketches, squares, seen.rates, later)
        errors = errors.nan_to_num(0).masked_fill(~is_finite, 0)
        squares[~is_finite] = torch.inf
        features = self._about_their_mean(seen.features, is_finite)
        is_repeatable = self._repeat_some(seen.sketches, squares, errors, rounding)
        error = _STANDARD_ERRORS * max(errors.tolist(), default=0.0)
        return Draws(
            squares=by_layer(squares),
            batch_squares=by_layer(seen.batch_squares),
            features=features,
            reference=self.mean,
            per_draw={"loss": seen.losses},
            error=max(team.gathered(error)),
            is_repeatable=is_repeatable,
        )

    def _rounding(self, seen: Seen) -> Tensor:
        """A squared distance. Every sketch holds the rounding of the mean's largest step."""
        problem = self.job.problem
        unit = torch.finfo(torch.bfloat16 if problem.is_half else problem.dtype).eps
        steps = seen.squares.sum(1).nan_to_num(0, 0, 0) * seen.rates.to(problem.wide).square()
        return unit**2 * max(len(steps), 256) * (squared_norms(self.mean[None])[0] + steps.sum())

    def _about_their_mean(self, features: Tensor, is_finite: Tensor) -> Tensor:
        """The mean is that of all ranks' finite draws."""
        sums = torch.cat([features[is_finite].sum(0), is_finite.sum()[None]])
        self.job.request.team.add_up(sums)
        return features.sub_(sums[:-1] / sums[-1])

    def _share_mean(self, count: Tensor) -> Tensor:
        """Make the mean that of all ranks' draws, and return the sketch of how it has moved."""
        team = self.job.request.team
        if team.size == 1:
            return self.mean.new_zeros(self.sketch.size)
        before = self.sketch.of(self.running.means)
        total = count.clone()
        team.add_up(total)
        team.add_up(self.mean.mul_(count / total))
        return self.sketch.of(self.running.means) - before

    def _finish(self, sketches: Tensor, squares: Tensor, rates: Tensor, later: Tensor) -> Tensor:
        """From Sdₖ and |dₖ|² to SUₖ and |Uₖ|², in place. ``later`` is Seₖ of the last draw.

        Returns each norm's relative standard error. A parameter with s buckets adds the variance
        (4 |dₖ|²|eₖ|² + 2 |eₖ|⁴) / s to |Uₖ|².
        """
        widths = [span.stop - span.start for span in self.sketch.spans]
        is_sketched = [size > self.sketch.n_buckets for size in self.job.problem.parameters.widths]
        own = squared_norms_of_parts(sketches, widths)
        variances = torch.empty_like(squares)
        width = max(sketches.shape[1], workspace(sketches.device) // _MOST_AT_ONCE)
        for part in reversed(pieces(len(sketches), width, sketches)):
            is_later = rates.new_ones(2 * [part.stop - part.start]).triu_(1)
            ahead = torch.addmm(later, is_later * rates[part], sketches[part])  # the Seₖ
            later = ahead[0] + rates[part.start] * sketches[part.start]
            sketches[part].mul_(1 - rates[part, None]).sub_(ahead)
            ahead = squared_norms_of_parts(ahead, widths)
            variances[part] = (4 * squares[part] + 2 * ahead) * ahead / self.sketch.n_buckets
        squares.sub_(own).mul_((1 - rates[:, None].to(squares.dtype)).square())
        squares.add_(squared_norms_of_parts(sketches, widths)).clamp_(min=0)
        return variances[:, is_sketched].sum(1).sqrt() / (2 * squares.sum(1))

    def _repeat_some(
        self, sketches: Tensor, squares: Tensor, errors: Tensor, rounding: Tensor
    ) -> bool:
        """Make exact the first draws, the doubtful ones and the largest, and their ``errors`` 0.

        Returns whether each came out as it had before, up to the squared distance ``rounding``.
        """
        agreements = [torch.ones(1, dtype=torch.bool, device=squares.device)]
        repeated: set[int] = set()
        estimates = squares.sum(1)
        expected_errors = errors.clone()

        def repeat(start: int, stop: int) -> None:
            repeated.update(range(start, stop))
            first = self.job.share.start + start
            for exact, buckets in self.running.about_mean(self.batches[start:stop], first):
                here = slice(start, start + len(exact))
                distances = squared_norms(buckets - sketches[here])
                # Another draw in the place of a large one would censor the tail.
                is_same = distances <= _SAME**2 * exact.sum(1) + rounding
                squares[here] = torch.where(is_same[:, None], exact, squares[here])
                errors[here].masked_fill_(is_same, 0)
                agreements.append(is_same)
                start = here.stop

        def repeat_doubtful(n_first: int) -> None:
            is_due = errors > _MOST_ERROR / _STANDARD_ERRORS
            is_due[:n_first] = True
            is_due &= squares.isfinite().all(1)
            changes = np.flatnonzero(np.diff(is_due.cpu().numpy(), prepend=False, append=False))
            for start, stop in changes.reshape(-1, 2).tolist():  # consecutive draws run together
                repeat(start, stop)

        repeat_doubtful(max(ceil(_REPEATED * len(squares)), 2))
        factor = _understatement(estimates, squares.sum(1), expected_errors - errors)
        if factor > 1:
            errors *= factor
            repeat_doubtful(0)
        for _ in range(_MOST_LARGEST):
            totals = squares.sum(1).nan_to_num(0, 0, 0)
            if not bool(totals.any()) or (largest := int(totals.argmax())) in repeated:
                break
            repeat(largest, largest + 1)
        return bool(torch.cat(agreements).all())
