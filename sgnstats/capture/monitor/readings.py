"""Choose among the ways to read a batch: the first that no operator of the graph contradicts."""

from collections.abc import Collection, Iterator, Sequence

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.monitor.batch import Batch
from sgnstats.capture.monitor.entries import Reading
from sgnstats.capture.monitor.sites import INTERACTION, Survey, walked
from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example.nodes import Node


def survey(
    nodes: Sequence[Node],
    parameters: Parameters,
    batches: Sequence[Batch],
    outputs: Collection[Node],
) -> Survey:
    """``nodes`` has operands first. ``outputs`` are those of the model, and surely hold the batch."""
    for batch in batches:
        first = None
        for reading in _readings(batch):
            found = walked(reading, nodes, parameters, outputs)
            if found is not None and INTERACTION not in found.mixing:
                return found
            first = first or found
        if first is not None and batch is batches[0]:
            return first
    raise NotApplicable(
        "the layers do not get a row for each example, along either of the first two axes of the "
        "model's input. If the examples lie along another axis, pass batch_dim="
    )


def _readings(batch: Batch) -> Iterator[Reading]:
    """Where sizes coincide, examples seem to interact under a wrong guess. So each is doubted."""
    likeliest = Reading(batch=batch, leading_axis=batch.axis)
    yield likeliest
    if batch.axis == 0:
        yield Reading(batch=batch, leading_axis=1)
    if likeliest.flat:
        yield Reading(batch=batch, leading_axis=batch.axis, turned=likeliest.flat)
    guessed = {entry for entry in likeliest.entries if not likeliest.is_certain(entry)}
    if guessed and guessed != likeliest.entries:
        yield Reading(batch=batch, leading_axis=batch.axis, withdrawn=guessed)
