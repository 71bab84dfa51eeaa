"""The factored path: every draw is formed from its examples' inputs and output gradients."""

from sgnstats.capture.costs import Shape
from sgnstats.capture.paths import factored_kernels
from sgnstats.capture.paths.shared import Sample, SharedPath
from sgnstats.capture.per_example.factors import Product
from sgnstats.capture.per_example.ghost import Ghost, Held
from sgnstats.capture.request import Draws, InnerProducts


class Factored(SharedPath):
    """Ghosts and single pairs are kept in factors. Other blocks are written out."""

    name = "factored"

    def _held_entries(self, shapes: list[Shape]) -> int:
        # A bias is held once, as the left factor of its weight.
        bias_widths = {s.left for s in shapes if s.pairs == s.n and not s.is_ghost}
        shared = sum(s.n * s.left for s in shapes if not s.is_factored and s.left in bias_widths)
        written_out = sum(s.n * s.size for s in shapes if _is_written_out(s))
        return sum(shape.held for shape in shapes) - shared + written_out

    def _working_bytes(self) -> float:
        ghosts = [shape for shape in self.examples.shapes.values() if shape.is_ghost]
        batch_size = max(batches.shape[1] for batches in self.job.batches)
        return 8 * max((s.size + s.held * batch_size / s.n for s in ghosts), default=0)

    def _seconds(self) -> float:
        costs = self.job.costs
        shapes = self.examples.shapes.values()
        writing_out = sum(costs.written_out(shape) for shape in shapes if _is_written_out(shape))
        return writing_out + sum(
            len(batches) * costs.factored_draw(shape, batches.shape[1])
            for batches in self.job.batches
            for shape in shapes
        )

    def _prepared(self, blocks: dict[int, Held]) -> dict[int, Held]:
        return {
            i: block if _stays_factored(block) else block.dense() for i, block in blocks.items()
        }

    def _fill_squares(
        self,
        layers: dict[int, dict[int, Held]],
        samples: list[Sample],
        draws: list[Draws],
        products: InnerProducts | None,
    ) -> None:
        spans = self.job.problem.parameters.spans
        for layer, blocks in layers.items():
            for sample, part in zip(samples, draws, strict=True):
                means = [part.reference[spans[i]] for i in blocks]
                part.squares[:, layer] = factored_kernels.layer_squares(
                    list(blocks.values()), means, sample.batches, sample.shares
                )


def _is_written_out(shape: Shape) -> bool:
    return shape.is_factored and not shape.is_ghost and shape.pairs != shape.n


def _stays_factored(block: Held) -> bool:
    is_product = isinstance(block, Product) and block.example is None
    has_one_pair_each = is_product and block.shape.pairs == block.shape.rows == block.shape.n
    return has_one_pair_each or isinstance(block, Ghost)
