"""What the Gram and the factored path share: per-example gradients, made once for all draws."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.costs import Shape, held_entries
from sgnstats.capture.errors import NotApplicable, gigabytes
from sgnstats.capture.paths import direct, gram_kernels
from sgnstats.capture.paths.examples import Examples, OneByOne
from sgnstats.capture.paths.job import Job
from sgnstats.capture.per_example.ghost import Held
from sgnstats.capture.per_example.scaled import Measured, Scaled
from sgnstats.capture.request import Draws, InnerProducts, Measurement, SharedGradients
from sgnstats.tensors.rows import batch_means, pieces

SET_UP = 4e-3  # seconds that sharing work costs at the least
_FOR_CHUNKS = 0.2  # the share of the budget for the passes that make the blocks
_FOR_SMALL_CHUNKS = 6e7  # bytes that those take however few examples they hold
T = TypeVar("T")


def sharing_obstacle(job: Job) -> str:
    """Why no batch gradient is the sum of per-example gradients made beforehand."""
    problem = job.problem
    if job.findings.reduction is None and not job.findings.uneven:
        return job.findings.coupling
    # Whether float16 underflows depends on the whole batch. bfloat16 has float32's range.
    half = job.probed.tape.half_precision
    is_mixed = half == problem.autocast == torch.bfloat16
    is_mixed &= all(tensor.dtype == torch.float32 for tensor in problem.parameters.tensors)
    if (half and not is_mixed) or problem.loss_scale != 1:
        return "half-precision rounding belongs to the batch, not to its examples"
    if any(tensor.is_complex() for tensor in problem.parameters.tensors):
        return "a parameter is complex"
    return ""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The draws at one batch size, in terms of the examples that the blocks cover."""

    batches: Tensor  # (draw, slot)
    shares: Tensor | None  # b wᵢ / Σ w of each slot, in a loss that is a ratio
    weights: Tensor  # of each example in the reference, which add up to 1
    telling: list[int]  # the draws of all ranks in which a wrong weighting would show most


@dataclass(frozen=True)
class SharedPath(ABC):
    job: Job
    examples: Examples

    @property
    def how(self) -> str:
        how = f"per-example gradients from {self.examples.how}"
        if len(self._waves) > 1:
            how += f", in {len(self._waves)} passes over the data to fit memory_budget"
        return how

    @cached_property
    def _shapes(self) -> dict[int, Shape]:
        is_scaled = self.job.request.scaling is not None
        return {i: s._replace(is_scaled=is_scaled) for i, s in self.examples.shapes.items()}

    @property
    def _lacks_examples(self) -> bool:
        """Whether the full-data gradient takes a pass of its own."""
        n_examples = len(self.job.problem.source)
        return self.job.reference == "full" and len(self.examples.positions) < n_examples

    @cached_property
    def _full_mean(self) -> Tensor:
        return direct.full_gradient(self.job, self.job.problem).mean

    @cached_property
    def _room(self) -> float:
        """The bytes for one wave's blocks."""
        job = self.job
        n = len(self.examples.positions)
        needed = self._working_bytes() + 16 * n * job.request.options.n_projections
        budget = job.request.budget
        return budget - max(_FOR_CHUNKS * budget, min(budget / 3, _FOR_SMALL_CHUNKS)) - needed

    def _bytes_of(self, wanted: list[int]) -> float:
        shapes = [self.examples.shapes[i] for i in wanted]
        return self.job.problem.dtype.itemsize * self._held_entries(shapes)

    @cached_property
    def _waves(self) -> list[list[int]]:
        """Whole layers, as many at a time as fit."""
        every = sorted(self.examples.shapes)
        if not self.examples.is_divisible or self._bytes_of(every) <= self._room:
            return [every]
        waves: list[list[int]] = [[]]
        for layer in self._by_layer(dict.fromkeys(every)).values():
            if waves[-1] and self._bytes_of([*waves[-1], *layer]) > self._room:
                waves.append([])
            waves[-1] += layer
        return waves

    def _by_layer(self, blocks: dict[int, T]) -> dict[int, dict[int, T]]:
        layers: dict[int, dict[int, T]] = defaultdict(dict)
        for i in sorted(blocks):
            layers[self.job.problem.parameters.layer_of[i]][i] = blocks[i]
        return layers

    def obstacle(self) -> str:
        budget = self.job.request.budget
        missing = max(map(self._bytes_of, self._waves)) - self._room
        if missing <= 0:
            return ""
        return (
            f"they need about {gigabytes(budget + missing)}, and memory_budget leaves "
            f"{gigabytes(budget)}"
        )

    def cost(self) -> float:
        request = self.job.request
        costs = self.job.costs
        entries = sum(
            (shape.n if shape.is_ghost else max(shape.pairs, shape.n)) * shape.size
            for shape in self.examples.shapes.values()
        )
        projecting = entries * request.options.n_projections * costs.product
        averaging = sum(b.size for b in self.job.batches) * request.n_features * costs.element
        more_passes = (len(self._waves) - 1) * self.job.pass_seconds(len(self.examples.positions))
        making = self.examples.seconds + more_passes
        return SET_UP + making + projecting + averaging + self._seconds()

    def run(self) -> Measurement:
        job = self.job
        n_layers = len(job.problem.parameters.layers)
        samples: list[Sample] = []
        draws: list[Draws] = []
        products = None
        for wanted in self._waves:
            blocks: dict[int, Held] = {}  # the wave before must go before this one is made
            blocks, weights = self.examples.wave(wanted, self._room)
            blocks = self._prepared(blocks)
            samples = samples or self._samples(weights)
            draws = draws or [self._no_draws(sample, n_layers) for sample in samples]
            measured = self._preconditioned(blocks)
            products = self._fill_squares(self._by_layer(measured), samples, draws, products)
            self._add_features(measured, samples, [part.features for part in draws])
            del measured
        for sample, part in zip(samples, draws, strict=True):
            if self._lacks_examples and job.request.n_features:
                part.features -= job.request.features(part.reference.to(job.problem.dtype)[None])
            scale = job.findings.scale(sample.batches.shape[1])
            part.squares.mul_(scale**2)
            part.batch_squares.mul_(scale**2)
            part.features.mul_(scale)
            part.reference.mul_(scale)
        self._check_padding(weights)
        is_whole = products is not None or len(self._waves) == 1
        shared = SharedGradients(
            positions=self.examples.positions,
            is_from_layers=not isinstance(self.examples, OneByOne),
            blocks=blocks if products is None else {},
            products=products,
            weights=weights,
        )
        return Measurement(draws, self._covariance(products), shared if is_whole else None)

    def _preconditioned(self, blocks: dict[int, Held]) -> dict[int, Measured]:
        scaling = self.job.request.scaling
        if scaling is None:
            return dict(blocks)
        spans = self.job.problem.parameters.spans
        return {i: Scaled(block, scaling[spans[i]]) for i, block in blocks.items()}

    def _no_draws(self, sample: Sample, n_layers: int) -> Draws:
        like = sample.weights
        return Draws(
            squares=like.new_zeros(len(sample.batches), n_layers),
            batch_squares=like.new_zeros(len(sample.batches), n_layers),
            features=like.new_zeros(len(sample.batches), self.job.request.n_features),
            reference=like.new_zeros(self.job.problem.parameters.size),
            telling=sample.telling,
        )

    def _covariance(self, products: InnerProducts | None) -> dict[str, Tensor]:
        if products is None or self.job.reference != "full":
            return {}
        spectrum = self.job.request.options.spectrum
        return gram_kernels.covariance(products.centred, products.mean_square, spectrum)

    def _held_entries(self, shapes: list[Shape]) -> int:
        return held_entries(shapes)

    @abstractmethod
    def _working_bytes(self) -> float:
        """What the work on the blocks takes beside them."""

    @abstractmethod
    def _seconds(self) -> float:
        """The time from the blocks to the norms."""

    def _prepared(self, blocks: dict[int, Held]) -> dict[int, Held]:
        return blocks

    @abstractmethod
    def _fill_squares(
        self,
        layers: dict[int, dict[int, Measured]],
        samples: list[Sample],
        draws: list[Draws],
        products: InnerProducts | None,
    ) -> InnerProducts | None:
        """Write these layers' |U|², their |g|² and their means into the draws.

        Returns ``products`` with those that it took added, if it took all.
        """

    def _samples(self, example_weights: Tensor | None) -> list[Sample]:
        job = self.job
        device = job.problem.device
        wide = job.problem.wide
        positions = self.examples.positions
        n = len(positions)
        uniform = torch.full((n,), 1 / n, dtype=wide, device=device)
        samples: list[Sample] = []
        for batches in job.batches:
            is_whole = n == len(job.problem.source)
            local = batches if is_whole else np.searchsorted(positions, batches).astype(np.int32)
            shares, telling = self._shares(local, example_weights)
            weights = uniform
            if job.reference != "full":
                counts = np.bincount(local.ravel(), None if shares is None else shares.ravel(), n)
                weights = torch.as_tensor(counts / counts.sum(), dtype=wide, device=device)
            samples.append(
                Sample(
                    batches=torch.as_tensor(local[job.share], device=device),
                    shares=None
                    if shares is None
                    else torch.as_tensor(shares[job.share], dtype=wide, device=device),
                    weights=weights,
                    telling=telling,
                )
            )
        return samples

    def _shares(
        self, batches: np.ndarray, weights: Tensor | None
    ) -> tuple[np.ndarray | None, list[int]]:
        """Each micro-batch has its own denominator. Also the draws with the least and the most."""
        if weights is None:
            return None, []
        parts = (
            weights.cpu().numpy()[batches].reshape(len(batches), self.job.problem.accumulate, -1)
        )
        means = parts.mean(2, keepdims=True)
        if not means.all():
            raise NotApplicable("the loss of some batches is 0 / 0")
        extremes = [int(means.min((1, 2)).argmin()), int(means.max((1, 2)).argmax())]
        return (parts / means).reshape(batches.shape), extremes

    def _check_padding(self, weights: Tensor | None) -> None:
        """Examples were padded as in their chunks, and not as in the draws."""
        positions = self.examples.positions
        lengths = self.job.problem.source.lengths_of(positions)
        if not np.ptp(lengths):
            return
        own = np.ones(len(positions)) if weights is None else weights.cpu().numpy()
        shortest = np.where(own > 0, lengths, np.inf).argmin()
        others = np.array([lengths.argmax(), own.argmax(), len(own) // 3, 2 * len(own) // 3])
        share = own[shortest] / (own[shortest] + own[others].sum())
        self.job.check.padding(self.job.findings, positions[shortest], positions[others], share)

    def _add_features(
        self, blocks: dict[int, Measured], samples: list[Sample], features: list[Tensor]
    ) -> None:
        """Projections and coordinates are linear, so a draw's are the mean of its examples'."""
        request = self.job.request
        like = samples[0].weights
        spans = self.job.problem.parameters.spans
        n_projections = request.options.n_projections

        def add(columns: Tensor | slice, by_example: Tensor) -> None:
            for out, sample in zip(features, samples, strict=True):
                centred = by_example - (0 if self._lacks_examples else sample.weights @ by_example)
                out[:, columns] += batch_means(centred, sample.batches, sample.shares)

        if n_projections:
            projections = like.new_zeros(len(like), n_projections)
            for i, block in blocks.items():
                for some, directions in request.directions.of_span(spans[i]):
                    projections[:, some] += block.dot(directions)
            add(slice(n_projections), projections)
        for i, block in blocks.items() if len(request.coordinates) else ():
            columns, places = request.coordinates_by_parameter[i]
            width = max(len(like), block.shape.pairs + block.shape.tokens)
            for part in pieces(len(places), width, like):
                add(columns[part], block.entries(places[part]).to(like.dtype))
