"""Which examples are measured on their own. Nothing here depends on the path."""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from sgnstats.capture.data.batches import filled, mean_size
from sgnstats.capture.request import Request

_MOST_FOR_ALL = 12_000  # with the reference "full", up to so many examples are all measured
_MOST = 10_000
_FEWEST = 200
_DRAWN_PER_MEASURED = 7  # examples in the draws for each that is measured on its own
_DRAWN_PER_DEAR = 16  # the same for a large model, whose terms cost 2.5 training steps a batch
_LARGE_MODEL = 1e6  # parameters
_CHEAP_ENTRIES = 2e9  # examples times parameters that are affordable however few the draws
_CHEAP_BATCHES = 128  # and the same for passes over real batches
_DRAWS_PER_BACKWARD_PASS = 4  # where each example of a real batch needs its own
_LARGEST_GROUP = 16
_COPIES = 6  # of a group's gradients, that the budget must have room for


@dataclass(frozen=True, kw_only=True)
class ExampleSample:
    order: np.ndarray  # distinct positions, in the seeded order
    stream: np.ndarray  # the positions that real batches are cut from, with any repeats
    drawn: np.ndarray | None  # those batches at the first size, if the sampler is not uniform
    group_size: int  # consecutive examples among which all products are taken
    n_largest: int  # pilot gradients that span the leading directions

    @property
    def n_pilot(self) -> int:
        return len(self.order) // 4

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions of every two examples that share a group."""
        starts = np.arange(0, len(self.order), self.group_size)[:, None]
        earlier, later = (starts + member for member in np.triu_indices(self.group_size, 1))
        exists = later < len(self.order)
        return self.order[earlier[exists]], self.order[later[exists]]

    def real_batches(self, like: np.ndarray, *, is_first_size: bool) -> list[np.ndarray]:
        """Batches as large as the draws ``like``, in which the examples first come in order."""
        if self.drawn is not None and is_first_size:
            return list(self.drawn)
        size = like.shape[1]
        return list(np.resize(self.stream, (ceil(len(self.stream) / size), size)))


def choose_examples(request: Request, reference: str) -> ExampleSample:
    problem = request.problem
    n_examples = len(problem.source)
    given = request.options.examples
    wanted = _default_count(request, reference) if given is None else given
    drawn = None
    if problem.law.obstacle:
        drawn = request.batches[0]
        if given is None:  # rare examples would take many more batches to come up
            drawn = drawn[: ceil(wanted / mean_size(drawn))]
        stream = filled(drawn.ravel())
        _, first_places = np.unique(stream, return_index=True)
        order = stream[np.sort(first_places)]
    else:
        n_spare = max(batches.shape[1] for batches in request.batches)  # to fill the last batch
        length = min(n_examples, wanted + n_spare)
        stream = np.random.default_rng([request.seed, 2]).choice(n_examples, length, replace=False)
        order = stream
    gradient_bytes = problem.parameters.size * problem.dtype.itemsize
    room = min(request.budget // (_COPIES * gradient_bytes), _LARGEST_GROUP)
    if request.is_lean:  # a leading direction, or a group, would take as much memory as a gradient
        room = 0
    return ExampleSample(
        order=order[:wanted],
        stream=stream,
        drawn=drawn,
        group_size=1 if request.is_lean else max(room, 2),
        n_largest=room,
    )


def _default_count(request: Request, reference: str) -> int:
    problem = request.problem
    if reference == "full" and len(problem.source) <= _MOST_FOR_ALL:
        return len(problem.source)
    size = min(map(mean_size, request.batches))
    cheap = _CHEAP_ENTRIES / problem.parameters.size
    if reference != "full":
        cheap = min(cheap, _CHEAP_BATCHES * size)
    is_dear = reference != "full" and problem.parameters.size > _LARGE_MODEL
    beside_draws = (
        len(request.batches[0]) * size / (_DRAWN_PER_DEAR if is_dear else _DRAWN_PER_MEASURED)
    )
    return int(min(_MOST, max(beside_draws, cheap, _FEWEST)))


def for_one_by_one(request: Request, sample: ExampleSample) -> ExampleSample:
    """Fewer examples by default, where each takes a backward pass over a whole batch."""
    if request.options.examples is not None:
        return sample
    affordable = max(len(request.batches[0]) // _DRAWS_PER_BACKWARD_PASS, _FEWEST)
    return replace(sample, order=sample.order[:affordable])
