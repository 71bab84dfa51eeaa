"""Losses that are ratios: Σ sᵢ / Σ wᵢ, where sᵢ and wᵢ each depend on example i alone.

Ignored targets, class weights, masks and means over the nodes of graphs all have that form. With
gᵢ = ∇sᵢ / wᵢ, the gradient of example i on its own, a batch has the gradient Σ wᵢgᵢ / Σ wᵢ.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.trace.tape import Call, Tape, describe

IGNORES = "ignored targets make the loss's denominator depend on the batch"
CLASS_WEIGHTS = "class weights make the loss's denominator depend on the batch"
OVER_NODES = "the loss runs over nodes or edges, whose number varies by batch"
DIVIDES = "the loss is divided by a sum over the batch"


@dataclass(frozen=True, kw_only=True)
class Denominator:
    """The operator call whose terms add up to Σ wᵢ."""

    call: Call  # as the probe saw it
    bits: np.ndarray  # of its terms
    counts_terms: bool  # a mean divides by the number of its terms, not by their sum

    def terms(self, probed: Tape, tape: Tape) -> Tensor:
        """The same call's terms in another pass. It is found by counting from the end."""
        from_end = next(k for k, call in enumerate(probed.reductions[::-1]) if call is self.call)
        call = tape.reductions[-1 - from_end]
        if call.op != self.call.op:
            raise LookupError("the loss is reduced differently on different batches")
        if not describe(call.op).name.startswith("nll_loss"):
            terms = call.inputs[0].detach()
            return torch.ones_like(terms) if self.counts_terms else terms
        target = call.arguments["target"]
        is_kept = target != call.arguments["ignore_index"]
        weights = call.arguments["weight"]
        return is_kept if weights is None else weights.detach()[target * is_kept] * is_kept
