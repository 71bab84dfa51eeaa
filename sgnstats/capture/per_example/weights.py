"""Which rows of a recorded tensor are whose, and each example's weight in a loss that is a ratio."""

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.per_example.pairs import Layout, Rows
from sgnstats.capture.probe import Findings, Trace
from sgnstats.capture.problem import Problem
from sgnstats.capture.trace.dependence import merged
from sgnstats.capture.trace.separability import bit


def layout_of(
    problem: Problem, probed: Trace, bits: np.ndarray, shape: tuple[int, ...]
) -> Layout | None:
    """From the examples that the analysis found each entry of a tensor to depend on."""
    bits = bits.reshape((1,) * (len(shape) - bits.ndim) + bits.shape)
    for axis, length in enumerate(shape):
        rows = merged(bits, [a for a in range(len(shape)) if a != axis]).ravel()
        ways = problem.source.row_examples(probed.batch, len(probed.positions), length)
        for name, example in ways.items():
            # A row that depends on no example yet, such as a class token, fits any.
            if rows.any() and ((rows == bit(example.cpu().numpy())) | (rows == 0)).all():
                return Layout(axis=axis, name=name)
    return None


def rows_of(problem: Problem, trace: Trace, layout: Layout, shape: tuple[int, ...]) -> Rows:
    n = len(trace.positions)
    length = shape[layout.axis]
    ways = problem.source.row_examples(trace.batch, n, length)
    return layout.rows(n, length, ways, problem.dtype)


def example_weights(problem: Problem, findings: Findings, trace: Trace) -> Tensor | None:
    """The wᵢ of a recorded batch in float64, or None if the loss has no denominator of its own."""
    denominator = findings.uneven.denominator if findings.uneven else None
    if denominator is None:
        return None
    probed = findings.trace
    assert probed is not None
    shape = tuple(denominator.terms(probed.tape, probed.tape).shape)
    layout = layout_of(problem, probed, denominator.bits, shape)
    if layout is None:
        raise NotApplicable("the terms of the loss's denominator cannot be told apart by example")
    terms = denominator.terms(probed.tape, trace.tape)
    rows = rows_of(problem, trace, layout, tuple(terms.shape))
    weights = rows.total(rows.pick(terms).to(problem.wide)).values.sum(1)
    if not bool((weights >= 0).all() & weights.isfinite().all() & weights.any()):
        raise NotApplicable("the loss's denominator is not positive on all the data")
    return weights


def as_own(delta: Tensor, rows: Rows, weights: Tensor | None) -> Tensor:
    """From δ of n times a batch's loss, that of each example's own: n wᵢ / Σ w is taken out."""
    if weights is None:
        return delta
    by_pair = weights[rows.example_of_pair(delta.device)]
    if bool(delta[by_pair == 0].any()):
        raise NotApplicable("an example adds to the loss but not to its denominator")
    factors = torch.where(by_pair > 0, weights.mean() / by_pair, 0).to(delta.dtype)
    return delta * factors.view(-1, *[1] * (delta.ndim - 1))
