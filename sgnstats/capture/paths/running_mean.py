"""Centre each draw on the mean of those before it, and keep its norms and its sketch.

This is Welford's update: dₖ = gₖ - mₖ₋₁ and mₖ = mₖ₋₁ + dₖ / k. A draw that has overflowed is not
counted. The host goes draw by draw, in blocks that stay in its cache. A device takes several
draws at once, in a few operators however many parameters they have.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.paths.job import Job
from sgnstats.capture.paths.sketch import Sketch
from sgnstats.capture.request import Request
from sgnstats.tensors.rows import squared_norms_of_parts

# Gradients (draw, parameter) and losses (draw,). The next chunk overwrites the gradients.
Chunks = Iterator[tuple[Tensor, Tensor]]
# From batches, the number of the first draw, and which run of these batches it is.
Stream = Callable[[np.ndarray, int, int], Chunks]
# From batches and the number of the first: each draw's gradient by parameter, and its loss.
PartStream = Callable[[np.ndarray, int], Iterator[tuple[list[Tensor], Tensor]]]

_SKETCH_BYTES = 1.6e8  # for all draws
_MOST_BUCKETS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Seen:
    """What the pass leaves of each draw."""

    sketches: Tensor  # Sdₖ
    squares: Tensor  # |dₖ|² as (draw, parameter)
    batch_squares: Tensor  # |gₖ|², likewise
    features: Tensor  # of gₖ
    losses: Tensor
    rates: Tensor  # 1 / k, or 0 for a draw that has overflowed

    @staticmethod
    def room(request: Request, n_draws: int, n_buckets: int) -> "Seen":
        problem = request.problem
        n_tensors = len(problem.parameters.tensors)
        return Seen(
            sketches=problem.empty(n_draws, n_buckets).zero_(),
            squares=problem.empty(n_draws, n_tensors, dtype=problem.wide),
            batch_squares=problem.empty(n_draws, n_tensors, dtype=problem.wide),
            features=problem.empty(n_draws, request.n_features, dtype=problem.wide),
            losses=problem.empty(n_draws, dtype=problem.wide),
            rates=problem.empty(n_draws),
        )

    @staticmethod
    def joined(parts: list["Seen"]) -> "Seen":
        names = [field.name for field in fields(Seen)]
        return Seen(**{name: torch.cat([getattr(part, name) for part in parts]) for name in names})


def running_mean(job: Job, stream: Stream, parts: PartStream | None) -> "RunningMean":
    if job.problem.device.type != "cpu" and not job.request.is_lean:
        return _ChunkByChunk(job, stream)

    def split(batches: np.ndarray, first: int) -> Iterator[tuple[list[Tensor], Tensor]]:
        for gradients, losses in stream(batches, first, 0):
            for row, loss in zip(gradients, losses, strict=True):
                yield list(row.split(job.problem.parameters.widths)), loss

    return _DrawByDraw(job, parts or split)


class RunningMean(ABC):
    def __init__(self, job: Job) -> None:
        self.request = job.request
        problem = job.problem
        self.widths = problem.parameters.widths
        self.mean = problem.empty(problem.parameters.size).zero_()
        self.means = list(self.mean.split(self.widths))  # by parameter
        n_all = len(job.batches[0])  # so that all ranks make the same sketch
        room = min(int(_SKETCH_BYTES), job.request.budget // 8) // (n_all * problem.dtype.itemsize)
        self.sketch = Sketch(self.widths, min(room, _MOST_BUCKETS), job.request.seed, self.mean)

    @abstractmethod
    def take_in(self, batches: np.ndarray, first: int) -> Seen:
        """Make the mean that of these draws, which are numbered from ``first``."""

    @abstractmethod
    def about_mean(self, batches: np.ndarray, first: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For some draws at a time: |g - mean|² as (draw, parameter), and the sketch of g - mean."""


class _DrawByDraw(RunningMean):
    """Holds no flat gradient, and so also serves a model that nearly fills a device."""

    def __init__(self, job: Job, stream: PartStream) -> None:
        super().__init__(job)
        self._stream = stream
        self._scratch = job.problem.empty(self.sketch.block)

    def take_in(self, batches: np.ndarray, first: int) -> Seen:
        seen = Seen.room(self.request, len(batches), self.sketch.size)
        count = self.mean.new_zeros(())
        for draw, (parts, loss) in enumerate(self._stream(batches, first)):
            sums = torch.stack([part.sum(dtype=self.mean.dtype) for part in parts])
            is_finite = sums.isfinite().all()
            count += is_finite
            seen.rates[draw] = is_finite / count.clamp(min=1)
            squares = self._centred(parts, seen.sketches[draw], seen.rates[draw])
            seen.squares[draw], seen.batch_squares[draw] = squares
            seen.losses[draw] = loss
            if self.request.n_features:
                seen.features[draw] = self._features(parts)
            # Memory that is freed before the next pass goes back to the system, and is slow to get.
            if self.request.is_lean:
                parts.clear()
        return seen

    def about_mean(self, batches: np.ndarray, first: int) -> Iterator[tuple[Tensor, Tensor]]:
        for parts, _ in self._stream(batches, first):
            buckets = self.mean.new_zeros(self.sketch.size)
            squares, _ = self._centred(parts, buckets, None)
            parts.clear()
            yield squares[None], buckets[None]

    def _centred(self, parts: list[Tensor], buckets: Tensor, rate: Tensor | None) -> Tensor:
        """|g - mean|² and |g|² as (2, parameter).

        Sketches g - mean, and moves the mean ``rate`` of the way to g.
        """
        block = self.sketch.block
        # Elsewhere, reading the rate would wait for the device.
        is_finite = rate is not None and rate.is_cpu and bool(rate > 0)

        def centred_blocks(part: Tensor, means: Tensor, terms: list[Tensor]) -> Iterator[Tensor]:
            for entries, mean in zip(part.split(block), means.split(block), strict=True):
                gradient = entries.to(mean.dtype)
                centred = torch.sub(gradient, mean, out=self._scratch[: len(mean)])
                terms += [centred @ centred, gradient @ gradient]
                yield centred if is_finite else centred.nan_to_num_(0, 0, 0)
                if rate is not None:
                    mean.addcmul_(centred, rate)

        squares = []
        for part, means, own in zip(parts, self.means, self.sketch.spans, strict=True):
            terms: list[Tensor] = []
            self.sketch.write(centred_blocks(part, means, terms), buckets[own])
            squares.append(torch.stack(terms).view(-1, 2).sum(0, dtype=self.request.problem.wide))
        return torch.stack(squares, 1)

    def _features(self, parts: list[Tensor]) -> Tensor:
        """They are linear, so the mean can be taken out of them at the end."""
        request = self.request
        features = self.mean.new_zeros(request.n_features, dtype=request.problem.wide)
        n_projections = request.options.n_projections
        for part, span, (columns, places) in zip(
            parts, request.problem.parameters.spans, request.coordinates_by_parameter, strict=True
        ):
            if n_projections:
                rows = part.to(self.mean.dtype)[None]
                features[:n_projections] += request.directions.along_part(rows, span)[0]
            if len(columns):
                features[columns] = part[places].to(features.dtype)
        return features


class _ChunkByChunk(RunningMean):
    def __init__(self, job: Job, stream: Stream) -> None:
        super().__init__(job)
        self._stream = stream
        self._places = self.sketch.places(self.widths)

    def take_in(self, batches: np.ndarray, first: int) -> Seen:
        request = self.request
        parts = [Seen.room(request, 0, self.sketch.size)]
        count = self.mean.new_zeros(())
        for gradients, losses in self._stream(batches, first, 0):
            features = request.features(gradients) if request.n_features else gradients[:, :0]
            batch_squares = squared_norms_of_parts(gradients, self.widths)
            is_finite = gradients.sum(1).abs() < torch.inf  # also where a square overflows
            counts = count + is_finite.cumsum(0)
            count = counts[-1]
            rates = is_finite / counts.clamp(min=1)
            centred = self._centred(gradients, is_finite, counts)
            self.mean.addmv_(centred.T, rates)
            seen = Seen(
                sketches=self.sketch.of_rows(centred, self._places),
                squares=squared_norms_of_parts(centred, self.widths),
                batch_squares=batch_squares,
                features=features,
                losses=losses,
                rates=rates,
            )
            parts.append(seen)
        return Seen.joined(parts)

    def _centred(self, gradients: Tensor, is_finite: Tensor, counts: Tensor) -> Tensor:
        """dₖ = cₖ - Σ cⱼ / (k - 1) over the chunk's draws j < k, where c is g less the mean so far."""
        about_mean = gradients.sub_(self.mean).nan_to_num_(0, 0, 0)
        weights = (is_finite / (counts - 1).clamp_(min=1)[:, None]).tril_(-1)
        return torch.addmm(about_mean, weights, about_mean, alpha=-1)

    def about_mean(self, batches: np.ndarray, first: int) -> Iterator[tuple[Tensor, Tensor]]:
        for gradients, _ in self._stream(batches, first, 0):
            noise = gradients.sub_(self.mean)
            squares = squared_norms_of_parts(noise, self.widths)
            yield squares, self.sketch.of_rows(noise, self._places)
