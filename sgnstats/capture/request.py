"""What a capture is asked for, with the batches drawn; and what a path hands back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.data.batches import draw_batches, given_batches
from sgnstats.capture.data.samplers import as_positions, sampled_batches
from sgnstats.capture.errors import gigabytes
from sgnstats.capture.options import DEFAULT_BATCH_SIZE, Options
from sgnstats.capture.problem import Key, Problem
from sgnstats.capture.ranks import Team
from sgnstats.tensors.directions import Directions, choose_coordinates

if TYPE_CHECKING:
    from sgnstats.capture.local.passes import LocalPasses
    from sgnstats.capture.per_example.ghost import Held

_NEVER_LEAN = 1 << 26  # bytes of one gradient


@dataclass(frozen=True, kw_only=True)
class Request:
    problem: Problem
    options: Options
    team: Team
    seed: int
    batches: list[np.ndarray]  # positions (draw, slot) of all ranks, one array for each batch size
    sampling: str  # their law, in words
    coordinates: np.ndarray
    scaling: Tensor | None  # the preconditioner's factor for each entry of a flat gradient
    budget: int  # the bytes that are left for a path
    is_lean: bool  # whether the model is so large that only one flat vector may be held
    may_widen: bool  # whether a doubt about rounding can be settled by starting again in float64

    @property
    def n_features(self) -> int:
        return self.options.n_projections + len(self.coordinates)

    @property
    def micro_batch_size(self) -> int:
        """The most examples that training runs at once."""
        return max(batches.shape[1] for batches in self.batches) // self.problem.accumulate

    @property
    def reference_obstacle(self) -> str:
        """Why the full-data gradient would not do, even for a separable loss."""
        scaled = "a scaled loss may overflow" if self.problem.loss_scale != 1 else ""
        return self.problem.law.obstacle or scaled

    @cached_property
    def directions(self) -> Directions:
        like = self.problem.empty(0)
        spans = self.problem.parameters.spans
        return Directions(self.options.n_projections, spans, self.seed, like)

    @cached_property
    def _columns(self) -> Tensor:
        return torch.as_tensor(self.coordinates, device=self.problem.device)

    @cached_property
    def coordinates_by_parameter(self) -> list[tuple[Tensor, Tensor]]:
        """For each parameter: its coordinates' columns among the features, and their places in it."""
        pairs = []
        for span in self.problem.parameters.spans:
            is_here = (self.coordinates >= span.start) & (self.coordinates < span.stop)
            columns = np.flatnonzero(is_here) + self.options.n_projections
            places = self.coordinates[is_here] - span.start
            device = self.problem.device
            pairs.append(
                (torch.as_tensor(columns, device=device), torch.as_tensor(places, device=device))
            )
        return pairs

    def precondition(self, gradients: Tensor) -> Tensor:
        """Make flat gradients those that are measured, in place."""
        return gradients if self.scaling is None else gradients.mul_(self.scaling)

    def features(self, noise: Tensor) -> Tensor:
        """The projections and then the coordinates of each row of flat noise."""
        return torch.cat([self.directions.along(noise), noise[:, self._columns]], dim=1)

    def key(self, batch_size: int, draw: int, repeat: int = 0) -> Key:
        """What seeds a draw, so that it can be repeated on any rank."""
        return self.seed, batch_size, repeat, draw


@dataclass(kw_only=True)
class Draws:
    """The noise U at one batch size, in float64 on the model's device."""

    squares: Tensor  # |U|² as (draw, layer)
    batch_squares: Tensor  # |g|² of the batch gradient g = U + reference, as (draw, layer)
    features: Tensor  # (draw, projection and then coordinate)
    reference: Tensor  # the flat vector that was subtracted from each batch gradient
    per_draw: dict[str, Tensor] = field(default_factory=dict)
    shrinkage: float = 1  # the factor by which the noise that was computed has been scaled
    mean_squares: Tensor | None = None  # of the reference by layer, once that has been given up
    error: float | None = None  # of norms that one pass has estimated, as measured on some
    is_repeatable: bool | None = None  # known where the path has repeated draws itself
    telling: list[int] = field(default_factory=list)  # further draws that the check must repeat


@dataclass(kw_only=True)
class InnerProducts:
    """What the Gram path knows of its examples' gradients gᵢ, in float64."""

    squares: Tensor  # |gᵢ|² as (example, layer)
    pairs: Tensor  # gᵢ · gⱼ as (layer, pair), over the pairs of the sample of examples
    centred: Tensor  # (gᵢ - m) · (gⱼ - m) over all layers, for a reference m
    mean_square: Tensor  # |m|²


@dataclass(frozen=True, kw_only=True)
class SharedGradients:
    """The per-example gradients that a path has made for its draws."""

    positions: np.ndarray  # ascending
    is_from_layers: bool  # and not from a backward pass each
    blocks: dict[int, "Held"]  # before any preconditioner; none where products stand for them
    products: InnerProducts | None
    weights: Tensor | None  # of the examples, in a loss that is a ratio


@dataclass(frozen=True)
class Measurement:
    draws: list[Draws]
    covariance: dict[str, Tensor] = field(default_factory=dict)
    shared: SharedGradients | None = None
    local: "LocalPasses | None" = None  # where the draws ran on their receptive fields
    # Where a path has made the dropout masks: gives a plain pass those of (batches, draw).
    same_masks: Callable[[np.ndarray, int], AbstractContextManager[None]] | None = None


def make_request(
    problem: Problem, options: Options, team: Team, seed: int, *, may_widen: bool
) -> Request:
    """Check the options against the model and the data, and draw the batches."""
    given = (
        None
        if options.batches is None
        else given_batches(options.batches, np.asarray(problem.source.ids))
    )
    sizes = _batch_sizes(problem, options, given)
    n_draws = options.n_draws if given is None else len(given)
    coordinates = choose_coordinates(options.coordinates, problem.parameters.size, seed)
    budget = min(team.gathered(options.budget_on(problem.device)))
    needed = _require_room(problem, options, budget, len(coordinates), n_draws, sizes)
    if given is not None:
        batches = [given]
        sampling = "given"
    elif problem.law.batches is not None:
        batches = problem.law.batches
        sampling = "from a stream" if problem.law.is_sample else "from a finite stream"
    elif problem.law.sampler is not None:
        batches = _from_sampler(problem, options, team, seed, sizes)
        sampling = f"by the loader's {problem.law.name}"
    else:
        batches, sampling = _from_closed_form(problem, options, seed, sizes)
    return Request(
        problem=problem,
        options=options,
        team=team,
        seed=seed,
        batches=batches,
        sampling=sampling,
        coordinates=coordinates,
        scaling=_scaling(problem, options, team),
        budget=budget - needed,
        is_lean=_is_lean(problem, options, budget),
        may_widen=may_widen and problem.dtype == torch.float32,
    )


def _scaling(problem: Problem, options: Options, team: Team) -> Tensor | None:
    """Read before any pass, since an optimizer may step within the backward pass."""
    if options.preconditioner is None:
        return None
    scaling = problem.empty(problem.parameters.size)
    options.preconditioner.write_factors(problem.originals, scaling)
    sums = team.gathered([float(scaling[span].sum()) for span in problem.parameters.spans])
    if not np.allclose(sums, sums[0], rtol=1e-4, atol=0):
        raise ValueError(
            "The ranks' optimizers in precondition= differ in their state. To measure on one rank "
            "alone, pass distributed=False."
        )
    return scaling


def _is_lean(problem: Problem, options: Options, budget: int) -> bool:
    """The analysis and the check hold about eight gradients, which may fill half the budget."""
    is_open = options.method == "auto" and options.reference != "full" and not options.separate
    size = problem.parameters.size * problem.dtype.itemsize
    return is_open and size > max(budget // 16, _NEVER_LEAN)


def _batch_sizes(problem: Problem, options: Options, given: np.ndarray | None) -> list[int]:
    law = problem.law
    if given is not None:
        sizes = [given.shape[1]]
        if options.batch_sizes not in (None, sizes):
            raise ValueError(
                f"batch_size is {options.batch_sizes}, but batches has {sizes[0]} columns."
            )
    elif law.yields_batches:
        return [DEFAULT_BATCH_SIZE]  # a guess, for the estimate of memory
    else:
        sizes = options.batch_sizes or [law.batch_size or DEFAULT_BATCH_SIZE]
    if any(size % options.accumulate for size in sizes):
        raise ValueError(f"accumulate={options.accumulate} does not divide the batch size {sizes}.")
    return sizes


def _from_closed_form(
    problem: Problem, options: Options, seed: int, sizes: list[int]
) -> tuple[list[np.ndarray], str]:
    weights = problem.law.weights
    replace = problem.law.replace if options.replace is None else options.replace
    batches = [
        draw_batches(
            len(problem.source),
            size,
            options.n_draws,
            replace=replace,
            weights=weights,
            rng=np.random.default_rng([seed, 0, size]),
        )
        for size in sizes
    ]
    sampling = "with replacement" if replace else "without replacement"
    return batches, sampling if weights is None else f"weighted, {sampling}"


def _from_sampler(
    problem: Problem, options: Options, team: Team, seed: int, sizes: list[int]
) -> list[np.ndarray]:
    law = problem.law
    if options.replace is not None:
        raise ValueError(
            f"The loader's {law.name} decides whether examples repeat. Leave out replace, or pass "
            "loader.dataset as data to draw uniformly."
        )
    share = team.share(options.n_draws)  # each rank's sampler has its own shard of the data
    drawn = []
    for size in sizes:
        mine = sampled_batches(
            law,
            size=options.accumulate if law.yields_batches else size,
            n_draws=share.stop - share.start,
            n_examples=len(problem.source),
            key=(seed, 0, size, team.rank),
            budget=options.budget,
        )
        drawn += [batch for part in team.gathered(mine) for batch in part]
    if law.yields_batches:  # each of them is one micro-batch, and an epoch may have too few
        drawn = [batch for run in drawn for batch in run + [[]] * (options.accumulate - len(run))]
    positions = as_positions(drawn, problem.source)
    if not law.yields_batches:
        parts = np.split(positions, len(sizes))
        return [part[:, :size] for part, size in zip(parts, sizes, strict=True)]
    positions = positions.reshape(options.n_draws, -1)
    if options.batch_sizes not in (None, [positions.shape[1]]):
        raise ValueError(
            f"The loader's sampler ({law.name}) makes whole batches, so batch_size cannot be chosen. "
            "Leave it out, or pass loader.dataset as data to draw uniformly."
        )
    return [positions]


def _require_room(
    problem: Problem,
    options: Options,
    budget: int,
    n_coordinates: int,
    n_draws: int,
    sizes: list[int],
) -> int:
    """The bytes that every path needs. Refuses, before any work, what cannot fit."""
    n_parameters = problem.parameters.size
    item = problem.dtype.itemsize
    n_columns = 2 * len(problem.parameters.layers) + options.n_projections + n_coordinates + 2
    per_draw = 16 * n_columns * len(sizes) + 8 * sum(sizes)
    each = 1.5 * item if _is_lean(problem, options, budget) else 8 + 2 * item
    needs = {
        "the draws (lower n_draws, n_projections or coordinates)": n_draws * per_draw,
        "the directions (lower n_projections)": item
        * Directions.entries(options.n_projections, problem.parameters.spans),
        "the reference gradient (choose fewer parameters=)": n_parameters * each,
    }
    if options.preconditioner is not None:
        needs["the optimizer's scaling (choose fewer parameters=)"] = n_parameters * item
    total = int(sum(needs.values()))
    if total <= budget:
        return total
    largest = max(needs, key=lambda name: needs[name])
    if budget == options.budget:
        limit = f"memory_budget={budget:.3g} bytes. Most goes to {largest}. Or raise memory_budget"
    else:
        limit = f"half of the device's free memory ({gigabytes(budget)}). Most goes to {largest}"
    raise MemoryError(f"This capture needs about {gigabytes(total)}, above {limit}.")
