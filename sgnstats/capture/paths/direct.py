"""What the loop and the vectorised path share: from batch gradients to their noise."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from math import ceil

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.paths.job import Job
from sgnstats.capture.paths.one_pass import one_pass
from sgnstats.capture.paths.running_mean import Chunks, PartStream, Stream
from sgnstats.capture.probe import Passes, chunk_size, record_chunk
from sgnstats.capture.problem import Problem
from sgnstats.capture.request import Draws, Measurement
from sgnstats.tensors.rows import WORKSPACE, large_empty, squared_norms

_FEWEST_IN_ONE_PASS = 16


@dataclass(frozen=True, kw_only=True)
class FullGradient:
    mean: Tensor  # of the per-example gradients as they are measured, in float64
    trace: float  # a rough estimate of tr Σ, or 0 if the pass was one chunk


def on_device(problem: Problem, batches: np.ndarray, n_rows: int) -> Iterator[Tensor]:
    """The batches, ``n_rows`` at a time. They go to the device in far larger blocks."""
    block = n_rows * max(1, WORKSPACE // (n_rows * batches.shape[1]))
    for start in range(0, len(batches), block):
        yield from problem.source.index(batches[start : start + block]).split(n_rows)


def reduction_seconds(job: Job) -> float:
    """Turning one flat gradient into its norms and projections."""
    projections = job.request.options.n_projections * job.costs.sparse_product
    n_sweeps = 5 if job.request.scaling is None else 6
    return job.problem.parameters.size * (n_sweeps * job.costs.element + projections)


def _most_kept(job: Job) -> int:
    """The draws whose gradients may be held until their mean is known."""
    problem = job.problem
    return job.request.budget // 16 // (problem.parameters.size * problem.dtype.itemsize)


def _takes_one_pass(job: Job) -> bool:
    """Naming a path asks for its exact numbers. Few draws of a small model cost little twice."""
    request = job.request
    if job.reference == "full" or request.options.method != "auto" or request.options.separate:
        return False
    n_draws = len(job.batches[0])
    return request.is_lean or n_draws >= max(_FEWEST_IN_ONE_PASS, 1.1 * _most_kept(job))


def _preconditioned(job: Job, stream: Stream) -> Stream:
    def scaled(batches: np.ndarray, first: int, repeat: int) -> Chunks:
        for gradients, losses in stream(batches, first, repeat):
            yield job.request.precondition(gradients), losses

    return scaled


def _preconditioned_parts(job: Job, stream: PartStream) -> PartStream:
    """Not in place, since a part may share its memory. Each is freed as it is replaced."""
    scaling = job.request.scaling
    if scaling is None:
        return stream

    def scaled(batches: np.ndarray, first: int) -> Iterator[tuple[list[Tensor], Tensor]]:
        for parts, loss in stream(batches, first):
            for i, span in enumerate(job.problem.parameters.spans):
                parts[i] = parts[i] * scaling[span]
            yield parts, loss

    return scaled


def measure(
    job: Job, stream: Stream, passes: Passes, parts: PartStream | None = None
) -> Measurement:
    """``stream`` gives the batch gradients, and ``passes`` the full-data gradient.

    ``parts`` gives the same gradients without a flat copy. All are preconditioned here.
    """
    request = job.request
    stream = _preconditioned(job, stream)
    if _takes_one_pass(job):
        parts = parts and _preconditioned_parts(job, parts)
        return Measurement([one_pass(job, b[job.share], stream, parts) for b in job.batches])
    full = full_gradient(job, passes) if job.reference == "full" else None
    results = []
    for all_batches in job.batches:
        batches = all_batches[job.share]
        if full is None:
            reference, chunks = _mean_of_draws(job, batches, stream)
        else:
            reference = full.mean * job.findings.scale(batches.shape[1])
            chunks = stream(batches, job.share.start, 0)
        runs_twice = request.options.separate and job.findings.is_random
        again = stream(batches, job.share.start, 1) if runs_twice else None
        draws, total = _noise(job, len(batches), chunks, again, reference)
        if full is not None:
            _check_scatter(job, batches, draws, total, full)
        results.append(draws)
    return Measurement(results)


def _check_scatter(
    job: Job, batches: np.ndarray, draws: Draws, total: Tensor, full: FullGradient
) -> None:
    """The draws may have missed a rare, large example, and then understate their own spread."""
    if job.request.options.batches is not None or not len(batches):  # given ones follow no law
        return
    if not full.trace and len(np.unique(batches)) < len(job.problem.source):
        return
    size = batches.shape[1]
    expected = full.trace * job.findings.scale(size) ** 2 / size
    variance = max(float(draws.squares.sum(1).mean()), expected)
    job.check.scatter(total, len(batches), variance, draws.reference)


def _add(total: Tensor, rows: Tensor, weight: float = 1) -> None:
    """Add the rows to a float64 vector, without a float64 copy of them all."""
    wide = total.new_empty(min(len(total), WORKSPACE // 16 if total.is_cpu else 16 * WORKSPACE))
    for part, columns in zip(total.split(len(wide)), rows.split(len(wide), dim=1), strict=True):
        if len(rows) == 1:
            part.add_(wide[: len(part)].copy_(columns[0]), alpha=weight)
        else:
            part.add_(columns.sum(0, dtype=part.dtype), alpha=weight)


def _n_chunks(job: Job) -> int:
    """Of a full pass. A chunk may always be as large as a real micro-batch."""
    problem = job.problem
    if problem.source.one_graph:
        return 1
    real = job.request.batches[0].shape[1] // problem.accumulate
    return ceil(
        len(problem.source) / max(real, chunk_size(problem, job.probed, job.request.budget))
    )


def _recorded_gradient(job: Job, chunk: Tensor, out: Tensor) -> None:
    problem = job.problem
    with problem.fresh_pass():
        problem.gradient_of(lambda: [record_chunk(problem, job.findings, chunk).loss], out)


def full_gradient(job: Job, passes: Passes) -> FullGradient:
    """G = Σ m_c g_c / N, from the mean gradients g_c of C chunks of m_c examples each.

    Σ m_c |g_c - G|² / (C - 1) estimates tr Σ, as in an analysis of variance.
    """
    problem = job.problem
    team = job.request.team
    n_examples = len(problem.source)
    n_chunks = _n_chunks(job)
    size = ceil(n_examples / n_chunks)
    # Every chunk takes examples from all over the data, which may be sorted.
    order = np.argsort(np.arange(n_examples) % n_chunks, kind="stable")
    # The last two entries are Σ m_c |g_c|² / N: as the passes give g_c, and preconditioned.
    sums = problem.empty(problem.parameters.size + 2, dtype=problem.wide).zero_()
    row = problem.empty(1, problem.parameters.size)
    chunks = problem.source.index(order).tensor_split(n_chunks)[team.share(n_chunks)]
    for chunk in problem.reader.chunks_ahead(chunks):
        if problem.source.one_graph:  # the probe has already recorded all nodes
            passes.gradient(chunk, row[0])
        else:
            _recorded_gradient(job, chunk, row[0])
        scale = job.findings.scale(len(chunk))
        share = len(chunk) / n_examples
        _add(sums[:-2], row, share / scale)
        sums[-2] += squared_norms(row)[0] * (share / scale**2)
        sums[-1] += squared_norms(job.request.precondition(row))[0] * (share / scale**2)
    team.add_up(sums)
    mean = sums[:-2]

    def trace(second_moment: Tensor) -> float:
        between_chunks = max(0.0, float(second_moment - mean @ mean)) * n_examples
        return between_chunks / (n_chunks - 1) if n_chunks > 1 else 0.0

    if bool(mean.isfinite().all()):  # otherwise the capture ends as diverged
        job.check.chunks(passes, job.findings, mean, size, trace(sums[-2]) ** 0.5)
    job.request.precondition(mean)
    return FullGradient(mean=mean, trace=trace(sums[-1]))


def _is_finite(gradients: Tensor) -> Tensor:
    return (gradients.amin(1) > -torch.inf) & (gradients.amax(1) < torch.inf)


def _mean_of_draws(job: Job, batches: np.ndarray, stream: Stream) -> tuple[Tensor, Chunks]:
    """The mean of the finite draws, and the draws again: the first few kept, the rest recomputed."""
    problem = job.problem
    # The last entry counts the finite draws.
    sums = problem.empty(problem.parameters.size + 1, dtype=problem.wide).zero_()
    most_kept = _most_kept(job)
    kept = []
    n_seen = 0
    n_kept = 0
    for gradients, losses in stream(batches, job.share.start, 0):
        n_seen += len(losses)
        if n_seen <= most_kept:
            kept.append((large_empty(*gradients.shape, like=gradients).copy_(gradients), losses))
            n_kept = n_seen
        finite = _is_finite(gradients)
        _add(sums[:-1], gradients.nan_to_num_(0, 0, 0).mul_(finite[:, None]))
        sums[-1] += finite.sum()
    job.request.team.add_up(sums)
    rest = stream(batches[n_kept:], job.share.start + n_kept, 0) if n_kept < n_seen else ()
    return sums[:-1].div_(sums[-1]), chain(kept, rest)


def _noise(
    job: Job, n_draws: int, chunks: Chunks, again: Chunks | None, reference: Tensor
) -> tuple[Draws, Tensor]:
    """The draws, and the sum of their noise vectors where the check needs it."""
    problem = job.problem
    request = job.request
    centre = reference.to(problem.dtype)
    total = problem.empty(len(centre) if job.reference == "full" else 0).zero_()
    layer_squares = problem.parameters.layer_squares
    no_rows = problem.empty(0, len(problem.parameters.layers), dtype=problem.wide)
    squares = [no_rows]
    batch_squares = [no_rows]
    features = [no_rows.new_empty(0, request.n_features)]
    all_losses = [no_rows.new_empty(0)]
    mask_squares = [no_rows.new_empty(0)]
    for gradients, losses in chunks:
        if again is not None:
            second_run, _ = next(again)
            mask_squares.append(squared_norms(second_run.sub_(gradients)) / 2)
        batch_squares.append(layer_squares(gradients))
        noise = gradients.sub_(centre)
        squares.append(layer_squares(noise))
        all_losses.append(losses)
        if request.n_features:
            features.append(request.features(noise))
        if len(total):
            total += noise[0] if len(noise) == 1 else noise.sum(0)
    per_draw = {"loss": torch.cat(all_losses)}
    if request.options.separate:
        is_random = again is not None
        per_draw["mask_squares"] = (
            torch.cat(mask_squares) if is_random else no_rows.new_zeros(n_draws)
        )
    draws = Draws(
        squares=torch.cat(squares),
        batch_squares=torch.cat(batch_squares),
        features=torch.cat(features) if request.n_features else no_rows.new_empty(n_draws, 0),
        reference=reference,
        per_draw=per_draw,
    )
    return draws, total
