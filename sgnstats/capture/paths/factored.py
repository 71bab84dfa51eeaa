"""The factored path: every draw is formed from its examples' inputs and output gradients."""

from torch import Tensor

from sgnstats.capture.paths import factored_kernels
from sgnstats.capture.paths.shared import Sample, SharedPath
from sgnstats.capture.per_example.factors import Block, Product


class Factored(SharedPath):
    """Factors are kept where an example has one pair of them. Other blocks are written out."""

    name = "factored"

    def _bytes(self) -> float:
        shapes = self.examples.shapes
        # A bias is held once, as the left factor of its weight.
        bias_widths = {
            shape.left for shape in shapes if shape.is_factored and shape.pairs == shape.n
        }
        shared = sum(s.n * s.left for s in shapes if not s.is_factored and s.left in bias_widths)
        written_out = sum(s.n * s.size for s in shapes if s.is_factored and s.pairs != s.n)
        return self.job.problem.dtype.itemsize * (self._held_entries() - shared + written_out)

    def _seconds(self) -> float:
        costs = self.job.costs
        shapes = self.examples.shapes
        writing_out = sum(costs.written_out(shape) for shape in shapes if shape.pairs != shape.n)
        return writing_out + sum(
            len(batches) * costs.factored_draw(shape, batches.shape[1])
            for batches in self.job.batches
            for shape in shapes
        )

    def _prepared(self, blocks: dict[int, Block]) -> dict[int, Block]:
        return {
            i: block if _has_one_pair_each(block) else block.dense() for i, block in blocks.items()
        }

    def _fill_squares(
        self, layers: dict[int, dict[int, Block]], samples: list[Sample], squares: list[Tensor]
    ) -> None:
        for layer, blocks in layers.items():
            for sample, out in zip(samples, squares, strict=True):
                means = [sample.means[i] for i in blocks]
                out[:, layer] = factored_kernels.layer_squares(
                    list(blocks.values()), means, sample.batches
                )


def _has_one_pair_each(block: Block) -> bool:
    is_product = isinstance(block, Product) and block.example is None
    return is_product and block.shape.pairs == block.shape.rows == block.shape.n
