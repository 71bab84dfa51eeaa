"""What the trainer needs to know of a model and its task."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from sgnstats.capture.problem import Forward, LossFn
from sgnstats.workloads.examples import Examples
from sgnstats.workloads.settings import Settings


@dataclass
class Workload:
    settings: Settings  # with every default filled in
    model: nn.Module
    loss_fn: LossFn
    examples: Examples
    forward: Forward | None = None  # as capture_noise takes it
    score: Callable[[nn.Module], dict[str, float]] | None = None  # beyond loss and accuracy
    prepare: Callable[[int, "Workload"], None] | None = (
        None  # before a step; may replace the examples
    )
