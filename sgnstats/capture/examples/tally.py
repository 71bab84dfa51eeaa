"""Reduce the examples' gradients as they come, so that none need be kept."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgnstats.capture.examples.chunk import Chunk
from sgnstats.capture.examples.summary import Moments, Summary, direction_weights, largest
from sgnstats.capture.paths import gram_kernels
from sgnstats.capture.per_example import ghost
from sgnstats.capture.per_example.sample import ExampleSample
from sgnstats.capture.request import Request
from sgnstats.capture.trees import moved
from sgnstats.tensors.devices import float64_device, wide_type
from sgnstats.tensors.rows import WORKSPACE

_MOST_WAITING = 2048  # examples
_MOST_FOR_ALL_PAIRS = 512


class Tally:
    """Give :meth:`add` the sample's examples in order, in chunks of any size.

    They are preconditioned here. ``mean`` is the mean gradient of all data as it is measured, if
    that is the reference. Products are in ``dtype``, on the host if the device lacks that.
    """

    def __init__(
        self, request: Request, sample: ExampleSample, mean: Tensor | None, dtype: torch.dtype
    ) -> None:
        problem = request.problem
        self._request = request
        self._parameters = problem.parameters
        self._sample = sample
        device = float64_device(problem.device) if dtype == torch.float64 else problem.device
        self._is_elsewhere = device != problem.device
        self._scaling = moved(request.scaling, device)
        self._mean = None if mean is None else mean.to(device).to(wide_type(device))
        self._room = request.budget // (8 * dtype.itemsize)  # entries
        self._waiting: list[Chunk] = []
        self._n_waiting = 0
        self._entries_waiting = 0
        self._n_done = 0
        self._squares: list[Tensor] = []
        self._moments: list[Moments] = []
        self._along_mean: list[Tensor] = []
        self._projections: list[Tensor] = []
        self._spanning = Chunk(0, {})  # the largest of the pilot
        self._spanning_squares = torch.empty(0, dtype=wide_type(device), device=device)
        # The rows along which each gradient is taken: the mean, if any, and later the axes.
        no_row = torch.empty(0, problem.parameters.size, dtype=dtype, device=device)
        self._directions = no_row if self._mean is None else self._mean[None].to(dtype)
        self._n_means = len(self._directions)
        self._has_axes = False
        is_whole = len(sample.order) == len(problem.source) <= _MOST_FOR_ALL_PAIRS
        has_all_pairs = is_whole and mean is not None
        if request.scaling is not None:  # they do not factor, and cost n² P
            has_all_pairs &= len(sample.order) * problem.parameters.size <= self._room
        self._all: list[Chunk] | None = [] if has_all_pairs else None

    def add(self, chunk: Chunk) -> None:
        """Small chunks wait for others, since each reduction launches many operators."""
        self._waiting.append(moved(chunk, self._directions.device) if self._is_elsewhere else chunk)
        self._n_waiting += chunk.n
        self._entries_waiting += chunk.entries_held
        is_full = self._entries_waiting >= min(WORKSPACE, self._room)
        if (is_full or self._n_waiting >= _MOST_WAITING) and (
            self._n_waiting >= self._sample.group_size
        ):
            self._reduce_whole_groups()

    def _products(self, chunk: Chunk, group_size: int, directions: Tensor) -> tuple[Tensor, Tensor]:
        return chunk.products(self._parameters, group_size, directions, self._scaling)

    def _gram(self, chunk: Chunk) -> Tensor:
        return chunk.gram(self._parameters, self._directions, self._scaling)

    def _reduce_whole_groups(self) -> None:
        chunk = Chunk.joined(self._waiting)
        self._n_waiting = chunk.n % self._sample.group_size
        end = chunk.n - self._n_waiting
        self._waiting = [chunk.between(end, chunk.n)] if self._n_waiting else []
        self._entries_waiting = sum(rest.entries_held for rest in self._waiting)
        if end:
            self._reduce(chunk.between(0, end), self._sample.group_size)

    def _reduce(self, chunk: Chunk, group_size: int) -> None:
        n_pilot = min(max(self._sample.n_pilot - self._n_done, 0), chunk.n)
        if not n_pilot:
            self._find_axes()
        within, along = self._products(chunk, group_size, self._directions)
        squares = within.diagonal(dim1=2, dim2=3).flatten(1).T.contiguous()
        self._squares.append(squares)
        if group_size > 1:
            earlier, later = torch.triu_indices(group_size, group_size, 1, device="cpu").to(
                within.device
            )
            self._moments.append(Moments.of(within[:, :, earlier, later].flatten(1)))
        self._along_mean.append(along[:, : self._n_means])
        if not n_pilot:
            self._projections.append(along[:, self._n_means :])
        else:
            self._keep_largest(chunk, squares[:n_pilot].sum(1))
        if 0 < n_pilot < chunk.n:
            self._find_axes()
            axes = self._directions[self._n_means :]
            held_out = chunk.between(n_pilot, chunk.n)
            self._projections.append(self._products(held_out, 1, axes)[1])
        self._n_done += chunk.n
        if self._all is not None:
            self._all.append(chunk)
            if sum(kept.entries_held for kept in self._all) > self._room:
                self._all = None

    def _keep_largest(self, chunk: Chunk, squares: Tensor) -> None:
        n_kept = self._spanning.n
        candidates = torch.cat([self._spanning_squares, squares])
        places = largest(candidates, self._sample.n_largest).sort().values
        is_new = places >= n_kept
        if bool(is_new.any()):
            parts = [self._spanning.take(places[~is_new]), chunk.take(places[is_new] - n_kept)]
            self._spanning = Chunk.joined([part for part in parts if part.n])
            self._spanning_squares = candidates[places]

    def _find_axes(self) -> None:
        if self._has_axes:
            return
        self._has_axes = True
        weights = direction_weights(self._gram(self._spanning))
        self._directions = pad(self._directions, (0, 0, 0, len(weights)))
        axes = self._directions[self._n_means :]
        self._spanning.combine(self._parameters, weights, axes, self._scaling)
        self._spanning = Chunk(0, {})

    def summary(self) -> Summary:
        if self._waiting:
            self._reduce_whole_groups()
        for rest in self._waiting:
            self._reduce(rest, rest.n)
        squares = torch.cat(self._squares)
        return Summary(
            squares=squares,
            moments=self._moments,
            projections=torch.cat(self._projections),
            covariance={} if self._mean is None else self._covariance(squares.sum(1), self._mean),
        )

    def _covariance(self, squares: Tensor, mean: Tensor) -> dict[str, Tensor]:
        """From all pairs if they fit, and otherwise from |gᵢ - m|² = |gᵢ|² - 2 gᵢ · m + |m|²."""
        mean_square = mean @ mean
        gram = self._all_pairs()
        if gram is None:
            centred_squares = squares - 2 * torch.cat(self._along_mean)[:, 0] + mean_square
            return gram_kernels.variance_facts(centred_squares, mean_square)
        gram_kernels.centre(gram, gram.new_full((len(gram),), 1 / len(gram)))
        return gram_kernels.covariance(gram, mean_square, self._request.options.spectrum)

    def _all_pairs(self) -> Tensor | None:
        if self._all is None:
            return None
        chunk = Chunk.joined(self._all)
        n = chunk.n
        if any(n * ghost.workspace(part, n, 0) > self._room for part in chunk.gradients.values()):
            return None
        return self._gram(chunk)
