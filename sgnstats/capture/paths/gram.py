"""The Gram path: every draw is a sum over the inner products of its examples' gradients."""

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.costs import Shape
from sgnstats.capture.paths import gram_kernels
from sgnstats.capture.paths.shared import Sample, SharedPath
from sgnstats.capture.per_example.factors import Block
from sgnstats.capture.request import InnerProducts


class Gram(SharedPath):
    name = "gram"

    def _bytes(self) -> float:
        n = len(self.examples.positions)
        factored = [shape for shape in self.examples.shapes if shape.is_factored]
        workspace = 8 * max(map(self._workspace_entries, factored), default=0)
        return self.job.problem.dtype.itemsize * self._held_entries() + 32 * n * n + workspace

    def _workspace_entries(self, shape: Shape) -> int:
        costs = self.job.costs
        from_factors = costs.gram_from_factors(shape) <= costs.gram_written_out(shape)
        return shape.rows**2 if from_factors else shape.n * shape.size

    def _seconds(self) -> float:
        costs = self.job.costs
        n = len(self.examples.positions)
        draws = sum(len(b) * min(costs.gram_draw(n, b.shape[1])) for b in self.job.batches)
        per_layer = draws + 5 * n * n * costs.element
        matrices = sum(map(costs.gram, self.examples.shapes))
        return matrices + len(self.job.problem.parameters.layers) * per_layer

    def _fill_squares(
        self, layers: dict[int, dict[int, Block]], samples: list[Sample], squares: list[Tensor]
    ) -> InnerProducts:
        weights = [sample.weights for sample in samples]
        batches = [sample.batches for sample in samples]
        total = weights[0].new_zeros(len(weights[0]), len(weights[0]))
        mean_square = weights[0].new_zeros(())
        pairs = self._pairs()
        n_layers = len(self.job.problem.parameters.layers)
        example_squares = total.new_zeros(len(total), n_layers)
        pair_products = total.new_zeros(n_layers, len(pairs))
        for layer, blocks in layers.items():
            gram = gram_kernels.layer_gram(
                list(blocks.values()), weights, batches, self.job.problem.dtype, pairs
            )
            total += gram.centred
            mean_square += gram.mean_square
            example_squares[:, layer] = gram.example_squares
            pair_products[layer] = gram.pair_products
            for out, column in zip(squares, gram.draw_squares, strict=True):
                out[:, layer] = column
        return InnerProducts(
            squares=example_squares, pairs=pair_products, centred=total, mean_square=mean_square
        )

    def _pairs(self) -> Tensor:
        """The sample's pairs as places in the flat Gram matrix; none unless it covers them all."""
        positions = self.examples.positions
        sample = self.job.sample
        row, column = (np.searchsorted(positions, members) for members in sample.pairs())
        places = row * len(positions) + column
        is_covered = np.isin(sample.order, positions).all()
        return torch.as_tensor(places if is_covered else places[:0], device=self.job.problem.device)
