"""Check sgnstats on this machine's GPU, and then time it beside a plain loop on the same card.

    python -m benchmarks.device [cuda | cuda:1 | mps]

The check is the tests that CI runs on a stand-in. Nothing is timed if one of them fails.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch_geometric.nn as gnn
from torch import nn

import sgnstats as sgn
from benchmarks import capture, systems
from benchmarks.capture import LOSS, Baselines, Job
from benchmarks.timing import best_of, header, row
from sgnstats.tensors.devices import resolve_device

SHARED_JOBS = ["Cora, G", "Fashion-MNIST, ReLU net", "1,200 images", "2,000 sequences"]
N_TIMED_STEPS = 200


def unshared_jobs() -> Iterator[Job]:
    graph = sgn.load_data("cora").train
    for family in (gnn.GCN, gnn.GIN):
        model = family(1433, 16, 2, 7, dropout=0.5)
        yield Job(f"Cora, {family.__name__}, dropout", model, graph, 16, 1000)
    images = tuple(sgn.load_data("fashion-mnist").train)
    for name, layer in (("dropout", nn.Dropout(0.2)), ("BatchNorm", nn.BatchNorm1d(256))):
        model = nn.Sequential(
            nn.Flatten(), nn.Linear(784, 256), layer, nn.ReLU(), nn.Linear(256, 10)
        )
        yield Job(f"Fashion-MNIST, {name}", model, images, 64, 10_000)


def beside_training_steps(job: Job, device: torch.device) -> None:
    """The peer takes one backward pass a draw, and is spared the search for their mean."""
    job.move_to(device)
    options = {"batch_size": job.batch_size, "n_draws": job.n_draws, "rng": 0}
    noise = sgn.capture_noise(job.model, LOSS, job.data, **options)
    peer = Baselines(job, noise, device)
    batches = peer.batches[:N_TIMED_STEPS]
    ours, steps = best_of(
        lambda: sgn.capture_noise(job.model, LOSS, job.data, **options), lambda: peer.norms(batches)
    )
    steps *= job.n_draws / len(batches)
    size = f"{job.n_draws:,} × {job.batch_size}"
    row([job.name, size, noise.attrs["method"], ours, steps, steps / ours])


def passes_check(name: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "tests/devices"]
    environment = {**os.environ, "SGNSTATS_TEST_DEVICE": name}
    return not subprocess.call(command, cwd=Path(__file__).parents[1], env=environment)


def benchmark(device: torch.device) -> None:
    capture.table(SHARED_JOBS, device)
    print()
    header("Job", "Draws × batch", "Path", "sgnstats (s)", "One step a draw (s)", "Ratio")
    for job in unshared_jobs():
        beside_training_steps(job, device)
    print()
    systems.graphon_step(str(device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", help="by default the machine's first GPU")
    name = parser.parse_args().device or torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        parser.error("Torch finds no GPU on this machine.")
    try:
        device = resolve_device(str(name))
    except ValueError as error:
        parser.error(str(error))
    if not passes_check(str(device)):
        sys.exit(f"The check has failed on {device}. Do not rely on its numbers.")
    benchmark(device)


if __name__ == "__main__":
    main()
