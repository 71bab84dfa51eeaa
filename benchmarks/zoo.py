"""method="auto" beside method="loop" on the models of the tests, to catch a wrong choice of path.

python -m benchmarks.zoo
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import sgnstats as sgn
from benchmarks.timing import best_of, header, processor, row
from tests.capture import zoo


def jobs() -> Iterator[tuple[str, nn.Module, Any]]:
    for name, (model, data) in (zoo.WITH_SITES | zoo.WITHOUT_SITES).items():
        yield name, model(), data()
    for name, model in zoo.COUPLED.items():
        yield name, model(), zoo.table()


def main() -> None:
    print(processor(), "\n")
    header("Draws", "Models", "Median time of auto over loop", "Worst", "Its model")
    for n_draws in (10, 100, 1000):
        ratios = {}
        torch.manual_seed(0)
        for name, model, data in jobs():
            options = {"batch_size": 6, "n_draws": n_draws, "rng": 0}
            capture = partial(sgn.capture_noise, model, nn.CrossEntropyLoss(), data, **options)
            capture()  # loads what is imported lazily
            auto, loop = best_of(capture, partial(capture, method="loop"), seconds=0.7)
            ratios[name] = auto / loop
        worst = max(ratios, key=ratios.__getitem__)
        row([n_draws, len(ratios), float(np.median(list(ratios.values()))), ratios[worst], worst])


if __name__ == "__main__":
    main()
