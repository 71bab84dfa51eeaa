"""What the Gram and the factored path share: per-example gradients, made once for all draws."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.errors import gigabytes
from sgnstats.capture.paths import gram_kernels
from sgnstats.capture.paths.examples import Examples, OneByOne
from sgnstats.capture.paths.job import Job
from sgnstats.capture.per_example.factors import Block
from sgnstats.capture.request import Draws, InnerProducts, Measurement, SharedGradients
from sgnstats.tensors.rows import batch_means, pieces

SET_UP = 4e-3  # seconds that sharing work costs at the least


def sharing_obstacle(job: Job) -> str:
    """Why no batch gradient is the sum of per-example gradients made beforehand."""
    problem = job.problem
    if job.findings.reduction is None:
        return job.findings.coupling
    if job.probed.tape.half_precision or problem.loss_scale != 1:
        return "half-precision rounding belongs to the batch, not to its examples"
    if any(tensor.is_complex() for tensor in problem.parameters.tensors):
        return "a parameter is complex"
    return ""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The draws at one batch size, in terms of the examples that the blocks cover."""

    batches: Tensor  # (draw, slot)
    weights: Tensor  # of each example in the reference, which add up to 1
    means: dict[int, Tensor]  # each parameter's weighted mean gradient


@dataclass(frozen=True)
class SharedPath(ABC):
    job: Job
    examples: Examples

    @property
    def how(self) -> str:
        return f"per-example gradients from {self.examples.how}"

    def obstacle(self) -> str:
        n = len(self.examples.positions)
        needed = self._bytes() + 16 * n * self.job.request.options.n_projections
        if needed <= self.job.request.budget:
            return ""
        return (
            f"they need about {gigabytes(needed)}, and memory_budget leaves "
            f"{gigabytes(self.job.request.budget)}"
        )

    def cost(self) -> float:
        request = self.job.request
        costs = self.job.costs
        entries = sum(max(shape.pairs, shape.n) * shape.size for shape in self.examples.shapes)
        projecting = entries * request.options.n_projections * costs.product
        averaging = sum(b.size for b in self.job.batches) * request.n_features * costs.element
        return SET_UP + self.examples.seconds + projecting + averaging + self._seconds()

    def run(self) -> Measurement:
        blocks = self._prepared(self.examples.blocks())
        samples = self._samples(blocks)
        layers: dict[int, dict[int, Block]] = defaultdict(dict)
        for i, block in blocks.items():
            layers[self.job.problem.parameters.layer_of[i]][i] = block
        n_layers = len(self.job.problem.parameters.layers)
        squares = [sample.weights.new_zeros(len(sample.batches), n_layers) for sample in samples]
        products = self._fill_squares(layers, samples, squares)
        features = self._features(blocks, samples)
        draws = []
        for k, sample in enumerate(samples):
            scale = self.job.findings.scale(sample.batches.shape[1])
            draws.append(
                Draws(
                    squares=squares[k].mul_(scale**2),
                    features=features[k].mul_(scale),
                    reference=self._flat(sample.means).mul_(scale),
                )
            )
        shared = SharedGradients(
            positions=self.examples.positions,
            is_from_layers=not isinstance(self.examples, OneByOne),
            blocks=blocks if products is None else {},
            products=products,
        )
        return Measurement(draws, self._covariance(products), shared)

    def _covariance(self, products: InnerProducts | None) -> dict[str, Tensor]:
        if products is None or self.job.reference != "full":
            return {}
        spectrum = self.job.request.options.spectrum
        return gram_kernels.covariance(products.centred, products.mean_square, spectrum)

    def _held_entries(self) -> int:
        return sum(
            shape.pairs * shape.left + shape.rows * shape.right
            if shape.is_factored
            else shape.n * shape.left
            for shape in self.examples.shapes
        )

    @abstractmethod
    def _bytes(self) -> float:
        """What the blocks and the work on them take."""

    @abstractmethod
    def _seconds(self) -> float:
        """The time from the blocks to the norms."""

    def _prepared(self, blocks: dict[int, Block]) -> dict[int, Block]:
        return blocks

    @abstractmethod
    def _fill_squares(
        self, layers: dict[int, dict[int, Block]], samples: list[Sample], squares: list[Tensor]
    ) -> InnerProducts | None:
        """Write each sample's |U|² as (draw, layer). Returns the products that it took, if all."""

    def _samples(self, blocks: dict[int, Block]) -> list[Sample]:
        job = self.job
        positions = self.examples.positions
        is_whole = len(positions) == len(job.problem.source)
        samples: list[Sample] = []
        for batches in job.batches:
            local = batches if is_whole else np.searchsorted(positions, batches).astype(np.int32)
            mine = torch.as_tensor(local[job.share], device=job.problem.device)
            if job.reference == "full" and samples:
                samples.append(
                    Sample(batches=mine, weights=samples[0].weights, means=samples[0].means)
                )
                continue
            if job.reference == "full":
                counts = np.ones(len(positions), dtype=np.int64)
            else:
                counts = np.bincount(local.ravel(), minlength=len(positions))
            weights = torch.as_tensor(counts / counts.sum(), device=job.problem.device)
            means = {i: block.weighted_sum(weights) for i, block in blocks.items()}
            samples.append(Sample(batches=mine, weights=weights, means=means))
        return samples

    def _flat(self, parts: dict[int, Tensor]) -> Tensor:
        parameters = self.job.problem.parameters
        flat = self.job.problem.empty(parameters.size, dtype=torch.float64).zero_()
        for i, part in parts.items():
            flat[parameters.spans[i]] = part
        return flat

    def _features(self, blocks: dict[int, Block], samples: list[Sample]) -> list[Tensor]:
        """Projections and coordinates are linear, so a draw's are the mean of its examples'."""
        request = self.job.request
        like = samples[0].weights
        spans = self.job.problem.parameters.spans
        n_projections = request.options.n_projections
        features = [like.new_zeros(len(sample.batches), request.n_features) for sample in samples]

        def fill(columns: Tensor | slice, by_example: Tensor) -> None:
            for out, sample in zip(features, samples, strict=True):
                centred = by_example - sample.weights @ by_example
                out[:, columns] = batch_means(centred, sample.batches)

        if n_projections:
            projections = like.new_zeros(len(like), n_projections)
            for i, block in blocks.items():
                projections += block.dot(request.directions[:, spans[i]])
            fill(slice(n_projections), projections)
        for i, block in blocks.items():
            is_here = (request.coordinates >= spans[i].start) & (
                request.coordinates < spans[i].stop
            )
            if not is_here.any():
                continue
            columns = torch.as_tensor(np.flatnonzero(is_here) + n_projections, device=like.device)
            places = torch.as_tensor(
                request.coordinates[is_here] - spans[i].start, device=like.device
            )
            for part in pieces(len(places), max(len(like), block.shape.pairs), like):
                fill(columns[part], block.entries(places[part]).double())
        return features
