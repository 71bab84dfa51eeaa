"""Measure the examples, once the draws are final. A failure here only leaves variables out."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.data.batches import mean_size
from sgnstats.capture.errors import NotApplicable, one_line
from sgnstats.capture.examples import terms
from sgnstats.capture.examples.chunk import Chunk
from sgnstats.capture.examples.layouts import Experiment, shuffled_twice
from sgnstats.capture.examples.passes import forward_pass, micro_passes, quiet_pass
from sgnstats.capture.examples.summary import Summary, from_gram
from sgnstats.capture.examples.tally import Tally
from sgnstats.capture.examples.terms import Splitter
from sgnstats.capture.local.passes import LocalPasses
from sgnstats.capture.paths.examples import own_gradients
from sgnstats.capture.paths.job import Job
from sgnstats.capture.paths.plan import direct_paths
from sgnstats.capture.per_example.factors import Product
from sgnstats.capture.per_example.ghost import Held
from sgnstats.capture.per_example.sample import ExampleSample, for_one_by_one
from sgnstats.capture.per_example.tabled import Tabled
from sgnstats.capture.probe import N_PROBED, chunk_size
from sgnstats.capture.problem import Problem, is_stock_criterion
from sgnstats.capture.request import Measurement, SharedGradients
from sgnstats.capture.result import Examples

_REPEAT = 2  # in the key of a pass; the draws take 0 and 1
_TAKEN = 1 << 23  # entries of a path's gradients that are reduced at a time
_NODES_AT_ONCE = 256
_MEAN_OVER_TRACE = 10  # above this, centring on the mean takes too many of float32's digits


def measure_examples(job: Job, measurement: Measurement) -> Examples:
    """The first rank measures them for all."""
    team = job.request.team
    examples = _Stage(job, measurement).run() if team.rank == 0 else None
    return team.gathered(examples)[0]


@dataclass(frozen=True)
class _Stage:
    job: Job
    measurement: Measurement

    @property
    def problem(self) -> Problem:
        return self.job.problem

    @property
    def is_separable(self) -> bool:
        return self.job.findings.reduction is not None

    def run(self) -> Examples:
        examples = self._first_that_works()
        with suppress(NotApplicable):  # nothing shows that it is a sum
            return replace(examples, is_summed=self._is_summed)
        return examples

    def _first_that_works(self) -> Examples:
        if not len(self.job.sample.order):
            return Examples(reason="examples=0 asks for none")
        reason = ""
        for way in self._ways():
            try:
                examples = way()
                # Examples that no draw held may have changed state, which is reset from now on.
                return way() if self.problem.isolation.learn() else examples
            except NotApplicable as refusal:
                reason = str(refusal)
            except Exception as error:  # the draws stand, whatever goes wrong here
                reason = f"splitting a batch by example failed ({one_line(error)})"
            self.problem.isolation.learn()  # a pass that broke off may leave more behind
        return Examples(reason=reason)

    def _ways(self) -> Iterator[Callable[[], Examples]]:
        job = self.job
        shared = self.measurement.shared
        if shared is not None and np.isin(job.sample.order, shared.positions).all():
            yield partial(self._terms_from_path if job.findings.uneven else self._from_path, shared)
        if self.measurement.local is not None and not self.is_separable:
            yield partial(self._from_local, self.measurement.local)
        quickest = terms.by_receptive_fields if self.problem.source.one_graph else terms.by_layers
        yield partial(self._from_batches, quickest)
        if self.is_separable:
            for path in direct_paths(job, [(len(job.sample.order), 2)]):
                yield partial(self._from_rows, partial(own_gradients, job, path, job.sample.order))
        elif not job.request.is_lean:
            yield partial(self._from_batches, terms.one_by_one)

    def _tally(self, sample: ExampleSample) -> Tally:
        job = self.job
        if job.reference != "full":
            return Tally(job.request, sample, None, self.problem.dtype)
        draws = self.measurement.draws[0]
        size = job.request.batches[0].shape[1]
        rough_trace = size * draws.squares.sum(1).median()  # both times the loss's scale squared
        is_cancelling = draws.reference @ draws.reference > _MEAN_OVER_TRACE * rough_trace
        dtype = torch.float64 if is_cancelling else self.problem.dtype
        return Tally(job.request, sample, draws.reference / job.findings.scale(size), dtype)

    def _from_path(self, shared: SharedGradients) -> Examples:
        """The Gram and the factored path have made the gradients already."""
        sample = self.job.sample
        places = np.searchsorted(shared.positions, sample.order)
        positions = torch.as_tensor(places, device=self.problem.device)
        summary = self._summary(shared, positions, None)
        how = "ghost norms" if shared.is_from_layers else "one by one"
        return _examples(sample, [summary], f"own gradients, {how}")

    def _summary(
        self, shared: SharedGradients, positions: Tensor, shares: Tensor | None
    ) -> Summary:
        """Of the path's gradients at these places, each times its share."""
        sample = self.job.sample
        if shared.products is not None:
            has_reference = self.job.reference == "full"
            return from_gram(
                shared.products, positions, sample, has_reference=has_reference, shares=shares
            )
        tally = self._tally(sample)
        start = 0
        for chunk in self._chunks_of(shared.blocks, positions):
            tally.add(chunk if shares is None else chunk.scaled(shares[start : start + chunk.n]))
            start += chunk.n
        return tally.summary()

    def _chunks_of(self, blocks: dict[int, Held], positions: Tensor) -> Iterator[Chunk]:
        budget = self.job.request.budget
        group_size = self.job.sample.group_size
        tabled = {
            i: Tabled(block)
            for i, block in blocks.items()
            if isinstance(block, Product) and block.example is not None
        }
        kept = {i for i, block in tabled.items() if Tabled.pays_off(block.product, budget)}
        width = 0
        for i, block in blocks.items():
            shape = block.shape
            if i in kept:
                width += shape.pairs * shape.left // shape.n
            else:
                width += shape.size if i in tabled else shape.held // shape.n
        entries = min(budget // (32 * self.problem.dtype.itemsize), _TAKEN)
        for part in positions.split(max(1, entries // max(width * group_size, 1)) * group_size):
            others = {i: block.take(part) for i, block in blocks.items() if i not in tabled}
            chunk = Chunk.of_blocks(len(part), others)
            for i, pairs in tabled.items():
                chunk.gradients[i] = pairs.take(part) if i in kept else pairs.take(part).dense()
            yield chunk

    def _terms_from_path(self, shared: SharedGradients) -> Examples:
        """In a real batch, b times an example's term is its own gradient times b wᵢ / Σ w."""
        job = self.job
        sample = job.sample
        if self.problem.accumulate > 1 or sample.drawn is not None:
            raise NotApplicable("the path's gradients are not those of real batches")
        device = self.problem.device
        positions = torch.as_tensor(np.searchsorted(shared.positions, sample.order), device=device)
        summaries = []
        for k, like in enumerate(job.request.batches):
            real = np.array(sample.real_batches(like, is_first_size=k == 0))
            if not np.isin(real, shared.positions).all():
                raise NotApplicable("the path has not met all examples of the real batches")
            weights = torch.ones(real.shape, dtype=self.problem.wide, device=device)
            if shared.weights is not None:
                places = torch.as_tensor(np.searchsorted(shared.positions, real), device=device)
                weights = shared.weights[places]
            shares = (weights / weights.mean(1, keepdim=True)).nan_to_num(0).flatten()
            summaries.append(self._summary(shared, positions, shares[: len(positions)]))
        assert job.findings.uneven is not None
        whole = "a summed batch" if job.findings.uneven.is_summed else "a batch"
        how = "ghost norms" if shared.is_from_layers else "one by one"
        examples = _examples(sample, summaries, f"terms of {whole}, {how}")
        return replace(examples, depends_on_size=True)

    def _from_local(self, local: LocalPasses) -> Examples:
        """The draws have passed the check, and a term is made by the same rules as they are."""
        job = self.job
        sample = job.sample
        is_summed = self._is_summed
        summaries = []
        for k, like in enumerate(job.request.batches):
            tally = self._tally(sample)
            awaited = set(sample.order.tolist())
            for number, batch in enumerate(sample.real_batches(like, is_first_size=k == 0)):
                slots = _first_seen(batch.tolist(), awaited)
                if len(slots):
                    key = job.request.key(len(batch), number, _REPEAT)
                    blocks = local.terms(batch, key, slots, 1 if is_summed else len(batch))
                    tally.add(Chunk.of_blocks(len(slots), blocks))
            summaries.append(tally.summary())
        whole = "a summed batch" if is_summed else "a batch"
        examples = _examples(sample, summaries, f"terms of {whole}, ghost norms")
        return replace(examples, depends_on_size=True)

    def _from_rows(self, rows: Callable[[], Iterator[Tensor]]) -> Examples:
        sample = self.job.sample
        _require_room_to_write_out(sample)
        tally = self._tally(sample)
        for gradients in rows():
            tally.add(Chunk.of_rows(gradients, self.problem.parameters))
        return _examples(sample, [tally.summary()], "own gradients, one by one")

    def _from_batches(self, way: Callable[[Problem, Experiment, int], Splitter]) -> Examples:
        job = self.job
        problem = self.problem
        experiment = self._experiment(with_sites=way is terms.by_layers)
        splitter = way(problem, experiment, job.request.budget)
        del experiment  # and its graph
        sample = job.sample
        if splitter.from_outputs:
            _require_room_to_write_out(sample)
        if self.is_separable:
            if splitter.from_outputs:
                raise NotApplicable("a pass over one example costs less than one over its batch")
            summary = self._split(splitter, sample, self._any_batches(splitter), self._is_summed)
            return _examples(sample, [summary], f"own gradients, {splitter.how}")
        if splitter.is_one_by_one:
            sample = for_one_by_one(job.request, sample)
        is_summed = self._is_summed
        summaries = [
            self._split(
                splitter, sample, sample.real_batches(like, is_first_size=k == 0), is_summed
            )
            for k, like in enumerate(job.request.batches)
        ]
        whole = "a summed batch" if is_summed else "a batch"
        examples = _examples(sample, summaries, f"terms of {whole}, {splitter.how}")
        return replace(examples, depends_on_size=True)

    def _some_positions(self, n: int) -> np.ndarray:
        return np.resize(self.job.sample.stream, n)

    def _experiment(self, *, with_sites: bool) -> Experiment:
        """On a few examples, or on a real micro-batch if the model runs on no other."""
        problem = self.problem
        is_lean = self.job.request.is_lean  # its passes may take little more than a real one
        few = min(max(self._micro_batch_size, 3), N_PROBED) if is_lean else N_PROBED
        few = min(few, problem.most_examples)
        with suppress(Exception):
            return shuffled_twice(problem, self._some_positions(few), with_sites=with_sites)
        problem.isolation.learn()
        real = self._some_positions(self._micro_batch_size)
        return shuffled_twice(problem, real, with_sites=with_sites)

    def _any_batches(self, splitter: Splitter) -> list[np.ndarray]:
        """For a separable loss, in which the size of a batch changes no example's gradient."""
        job = self.job
        problem = self.problem
        size = job.request.batches[0].shape[1] // problem.accumulate
        # Only the pass for the full gradient shows that the loss is separable on all the data.
        if job.reference == "full" and not problem.is_half:
            larger = chunk_size(problem, job.probed, job.request.budget)
            size = max(size, _NODES_AT_ONCE if problem.source.one_graph else larger)
        if splitter.is_one_by_one:
            size = min(size, job.sample.group_size)
        order = job.sample.order
        n_parts = ceil(len(order) / (size * problem.accumulate)) * problem.accumulate
        # A part of one example would meet the user's squeeze().
        size = max(ceil(len(order) / n_parts), min(size, 2))
        return list(np.resize(order, (n_parts // problem.accumulate, size * problem.accumulate)))

    @property
    def _micro_batch_size(self) -> int:
        return max(mean_size(self.job.request.batches[0]) // self.problem.accumulate, 1)

    @cached_property
    def _is_summed(self) -> bool:
        """Whether a batch that is given twice has twice the gradient, and not the same."""
        problem = self.problem
        if self.is_separable or self.measurement.shared is not None:  # the check has confirmed it
            return self.job.findings.is_summed
        if problem.adds_micro_batches or is_stock_criterion(problem.loss_fn):
            return problem.adds_micro_batches
        if problem.most_examples == 1:  # whose mean is its sum
            return False
        half = max(self._micro_batch_size // 2, 1 if self.job.request.is_lean else 3)
        few = self._some_positions(min(half, problem.most_examples // 2))
        sizes = []
        try:
            for positions in (few, np.tile(few, 2)):
                with problem.fresh_pass():
                    batch = problem.fetch(problem.source.index(positions))
                    sizes.append(quiet_pass(problem, batch, len(positions)).gradient_size())
        except Exception:  # it runs at no other size, so a mean and a sum are not different models
            problem.isolation.learn()
            return False
        if not (0 < sizes[0] < np.inf):
            raise NotApplicable("a batch has no gradient to show how its examples are weighted")
        return sizes[1] > 2**0.5 * sizes[0]

    def _split(
        self, splitter: Splitter, sample: ExampleSample, batches: list[np.ndarray], is_summed: bool
    ) -> Summary:
        """Each example counts where it first comes. One batch is always checked."""
        problem = self.problem
        tally = self._tally(sample)
        awaited = set(sample.order.tolist())
        is_checked = not self.job.request.is_lean
        if not is_checked:  # the check holds a gradient more, so it takes half a batch
            few = problem.source.index(self._some_positions(max(self._micro_batch_size // 2, 2)))
            with problem.fresh_pass():
                run = forward_pass(problem, problem.fetch(few), len(few))
                list(splitter.chunks(run, np.arange(0), 1, is_checked=True))
            del run
        unseen = set(awaited)
        passes = (
            (self.job.request.key(len(batch), number, _REPEAT), problem.micro_batches(batch))
            for number, batch in enumerate(batches)
            if len(_first_seen(batch.tolist(), unseen))
        )
        for key, parts in problem.reader.ahead(passes):
            scale = 1 if is_summed else sum(map(len, parts))
            with problem.fresh_pass(key):
                for part, run in zip(parts, micro_passes(problem, parts), strict=True):
                    wanted = _first_seen(part.tolist(), awaited)
                    for chunk in splitter.chunks(run, wanted, scale, is_checked=is_checked):
                        tally.add(chunk)
            # A hook may act on rare batches only, and only the sites' gradients have passed it.
            is_checked = splitter.needs_outputs
        return tally.summary()


def _first_seen(positions: list[int], awaited: set[int]) -> np.ndarray:
    """The slots of the awaited examples, which are then awaited no more."""
    slots = []
    for slot, position in enumerate(positions):
        if position in awaited:
            awaited.remove(position)
            slots.append(slot)
    return np.array(slots, dtype=np.int64)


def _require_room_to_write_out(sample: ExampleSample) -> None:
    if not sample.n_largest:
        raise NotApplicable("memory_budget leaves no room to write out the examples' gradients")


def _examples(sample: ExampleSample, summaries: list[Summary], method: str) -> Examples:
    """With the examples in ascending order."""
    held_out = sample.order[sample.n_pilot :]
    sorting = {
        **dict.fromkeys(
            ("example_norm", "example_layer_norm", "example_share"), np.argsort(sample.order)
        ),
        "example_projection": np.argsort(held_out),
    }
    by_size = [
        {
            name: values.cpu().double().numpy()[sorting.get(name, ...)]
            for name, values in summary.variables().items()
        }
        for summary in summaries
    ]
    return Examples(
        positions=np.sort(sample.order), held_out=np.sort(held_out), by_size=by_size, method=method
    )
