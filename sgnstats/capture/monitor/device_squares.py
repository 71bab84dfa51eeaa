"""Each example's squared norm from its factors, in ways for which the host never waits.

The host takes |Σₜ uₜvₜᵀ|² from the products of the factors in float32, looks whether that has lost
digits, and if so tries again. On a device it would wait for that answer at every layer. So the ways
here are those that cannot lose them.
"""

import torch
from torch import Tensor

from sgnstats.capture.costs import Costs
from sgnstats.capture.per_example import ghost
from sgnstats.capture.per_example.ghost import Ghost, Outer
from sgnstats.tensors.devices import has_float64, widened
from sgnstats.tensors.rows import pieces, squared_norms


def from_factors(gradients: Ghost, factors: Tensor | None) -> Tensor | None:
    """|factors ∘ gᵢ|², or None where the gᵢ should be written out."""
    first, *others = gradients.terms
    scaling = None if factors is None else factors.view(gradients.n_rows, -1)
    if first.has_tokens and not others:
        return _of_tokens(first, scaling)
    if gradients.n_positions == 1:
        return _of_one_position(first, scaling)
    if scaling is None and _is_cheaper_in_float64(gradients):
        width = gradients.n_positions**2 + gradients.entries_held // len(gradients)
        parts = (gradients.take(part) for part in pieces(len(gradients), 2 * width, first.right))
        return torch.cat([ghost.group_products(p.to(torch.float64), 1).flatten() for p in parts])
    return None


def _of_one_position(term: Outer, scaling: Tensor | None) -> Tensor:
    """|uvᵀ|² = |u|²|v|², and |D ∘ uvᵀ|² = (u ∘ u)ᵀ (D ∘ D) (v ∘ v). No term is negative."""
    left = term.left[:, 0]
    right = term.right[:, 0]
    if scaling is None:
        return squared_norms(left) * squared_norms(right)
    by_row = right.square() @ scaling.square().T
    return (widened(left).square() * widened(by_row)).sum(1)


def _of_tokens(term: Outer, scaling: Tensor | None) -> Tensor:
    """Only the rows of the table that an example touches. Equal tokens are added in one slot."""
    n, n_positions = term.left.shape
    tokens = term.left.contiguous()
    vectors = term.right if scaling is None else term.right * scaling[tokens]
    first_slot = n_positions * torch.arange(n, device=tokens.device)
    slot = first_slot[:, None] + torch.searchsorted(tokens.sort(1).values, tokens)
    rows = vectors.new_zeros(n * n_positions, vectors.shape[2])
    return squared_norms(rows.index_add_(0, slot.flatten(), vectors.flatten(0, 1)).view(n, -1))


def _is_cheaper_in_float64(gradients: Ghost) -> bool:
    """Whether T² products of the factors, in float64, take less than writing the gradients out."""
    like = gradients.terms[0].right
    if not has_float64(like.device):
        return False
    wide = Costs.on(like.device, torch.float64)
    n_products = gradients.n_positions * gradients.entries_held
    n_elements = 3 * len(gradients) * gradients.n_positions**2 + gradients.entries_held
    seconds = n_products * wide.product + n_elements * wide.element
    return seconds < Costs.on(like.device, like.dtype).written_out(gradients.shape)
