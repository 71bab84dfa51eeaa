"""The gradients of some consecutive examples, over all parameters.

A method that is given a preconditioner's flat ``scaling`` D answers for D ∘ gᵢ in place of gᵢ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example import ghost
from sgnstats.capture.per_example.factors import Dense, Term
from sgnstats.capture.per_example.ghost import Gradients
from sgnstats.capture.per_example.scaled import Scaled, scaled
from sgnstats.tensors.devices import wide_type
from sgnstats.tensors.rows import pieces


@dataclass(frozen=True)
class Chunk:
    n: int
    gradients: dict[int, Gradients]  # by position among the parameters; one that is unused has none

    @staticmethod
    def of_terms(n: int, terms: Mapping[int, Sequence[Term]]) -> "Chunk":
        return Chunk(n, {i: ghost.as_gradients(uses) for i, uses in terms.items()})

    @staticmethod
    def of_blocks(n: int, blocks: Mapping[int, ghost.Held]) -> "Chunk":
        gradients = {
            i: block if isinstance(block, ghost.Ghost) else ghost.as_gradients([block])
            for i, block in blocks.items()
        }
        return Chunk(n, gradients)

    @staticmethod
    def of_rows(rows: Tensor, parameters: Parameters) -> "Chunk":
        return Chunk(len(rows), {i: Dense(rows[:, s]) for i, s in enumerate(parameters.spans)})

    @staticmethod
    def joined(chunks: Sequence["Chunk"]) -> "Chunk":
        if len(chunks) == 1:
            return chunks[0]
        samples = {i: part for chunk in chunks for i, part in chunk.gradients.items()}
        gradients = {
            i: ghost.joined([chunk.or_zeros(i, sample) for chunk in chunks])
            for i, sample in samples.items()
        }
        return Chunk(sum(chunk.n for chunk in chunks), gradients)

    def or_zeros(self, i: int, sample: Gradients) -> Gradients:
        """Parameter i's gradients, or zeros like ``sample`` if these examples did not use it."""
        if i in self.gradients:
            return self.gradients[i]
        if isinstance(sample, ghost.Ghost):
            return sample.zeros(self.n)
        values = sample.dense().values
        return Dense(values.new_zeros(self.n, values.shape[1]))

    @property
    def entries_held(self) -> int:
        return sum(part.entries_held for part in self.gradients.values())

    def between(self, start: int, stop: int) -> "Chunk":
        here = slice(start, stop)
        return Chunk(stop - start, {i: part.take(here) for i, part in self.gradients.items()})

    def take(self, examples: Tensor) -> "Chunk":
        return Chunk(len(examples), {i: part.take(examples) for i, part in self.gradients.items()})

    def scaled(self, factors: Tensor) -> "Chunk":
        """Each example's gradient times its factor."""
        return Chunk(self.n, {i: part.scaled(factors) for i, part in self.gradients.items()})

    def gram(self, parameters: Parameters, like: Tensor, scaling: Tensor | None = None) -> Tensor:
        """gᵢ · gⱼ for all pairs and over all layers. Products have the type and device of ``like``."""
        dtype = like.dtype
        gram = like.new_zeros(self.n, self.n, dtype=wide_type(like.device))
        for i, part in self.gradients.items():
            piece = part.to(dtype)
            if scaling is None:
                gram += ghost.group_products(ghost.cheaper_form(piece, self.n, 0), self.n)[0]
            else:
                block = scaled(piece, scaling[parameters.spans[i]])
                gram += block.group_products(self.n, dtype)[0]
        return gram

    def combine(
        self, parameters: Parameters, weights: Tensor, out: Tensor, scaling: Tensor | None = None
    ) -> None:
        """Add Σᵢ ``weights[k, i]`` gᵢ to the flat row k of ``out``."""
        for i, part in self.gradients.items():
            span = parameters.spans[i]
            sums = weights.to(out.dtype) @ part.to(out.dtype).dense().values
            out[:, span] += sums if scaling is None else sums.mul_(scaling[span])

    def products(
        self,
        parameters: Parameters,
        group_size: int,
        directions: Tensor,
        scaling: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """gᵢ · gⱼ as (layer, group, i, j), and gᵢ · v as (example, direction).

        ``group_size`` divides the number of examples. Each parameter takes the cheaper way, from
        its factors or written out, a few groups at a time, in the type of the ``directions``.
        """
        dtype = directions.dtype
        n_groups = self.n // group_size
        shape = (len(parameters.layers), n_groups, group_size, group_size)
        within = directions.new_zeros(shape, dtype=wide_type(directions.device))
        along = within.new_zeros(self.n, len(directions))
        for i, part in self.gradients.items():
            span = parameters.spans[i]
            layer = within[parameters.layer_of[i]]
            width = group_size * ghost.workspace(part, group_size, len(directions))
            for groups in pieces(n_groups, width, within):
                examples = slice(groups.start * group_size, groups.stop * group_size)
                piece = part.take(examples).to(dtype)
                block: Gradients | Scaled
                if scaling is None:
                    block = ghost.cheaper_form(piece, group_size, len(directions))
                    layer[groups] += ghost.group_products(block, group_size)
                else:
                    block = scaled(piece, scaling[span])
                    layer[groups] += block.group_products(group_size, dtype)
                if len(directions):
                    along[examples] += block.dot(directions[:, span])
        return within, along
