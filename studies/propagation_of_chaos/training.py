"""The nets and the graphon SGD whose matrices the study tests."""

from dataclasses import dataclass

import numpy as np

from sgnstats import graphon
from sgnstats.workloads.mantel import mantel_objective
from sgnstats.workloads.settings import Settings
from sgnstats.workloads.trainer import evaluate, fit, weight_matrices
from sgnstats.workloads.workload import Workload
from studies.common import cached_data

# A mean-field net first spends up to a few hundred steps on a plateau.
N_STEPS = {"standard": 1500, "mean-field": 3000}


@dataclass(frozen=True)
class Trained:
    before: list[np.ndarray]  # each layer's matrix
    after: list[np.ndarray]
    test_accuracy: float


def trained_net(quick: bool, data: str, parametrisation: str, width: int, seed: int) -> Trained:
    states = []

    def keep(step: int, workload: Workload) -> None:
        states.append(list(weight_matrices(workload.model).values()))

    n_steps = 100 if quick else N_STEPS[parametrisation]
    settings = Settings(
        model="mlp",
        parametrisation=parametrisation,
        width=width,
        depth=5,
        learning_rate=0.1,
        n_steps=n_steps,
        measure_at=(0, n_steps),
        seed=10 * width + seed,
    )
    workload, _ = fit(settings, cached_data(data), keep)
    return Trained(*states, evaluate(workload)["test_accuracy"])


def graphon_end(width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrix after noisy SGD on Mantel's objective from two blocks, and the blocks' labels."""
    labels = np.arange(width) % 2
    start = np.array([[0.2, 0.4], [0.4, 0.9]], np.float32)[np.ix_(labels, labels)]
    path = graphon.sgd(
        mantel_objective(),
        start,
        step_size=0.005,
        n_steps=100,
        noise_scale=0.2,
        batch_size=8,
        save=1,
        rng=10 * width + seed,
    )
    return path["weights"].values[-1], labels
