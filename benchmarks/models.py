"""capture_noise on transformers, ResNets and graphs, beside one plain training step a draw.

    python -m benchmarks.models [--draws 1000] [NAME ...]

A step is a forward and a backward pass and nothing else. It is timed on the capture's own batches.
sgnstats runs the whole job, set-up and check included.
"""

import argparse
import time
from typing import Any

import numpy as np
import torch
import xarray as xr

import sgnstats as sgn
from benchmarks.timing import header, processor, row
from benchmarks.workloads import JOBS, Job

_SECONDS = 6  # of plain steps


def step_seconds(job: Job, batches: np.ndarray) -> float:
    parameters = [p for p in job.model.parameters() if p.requires_grad]
    times = []
    for batch in torch.as_tensor(batches).long():
        start = time.perf_counter()
        torch.autograd.grad(job.loss(batch), parameters)
        times.append(time.perf_counter() - start)
        if sum(times) > _SECONDS and len(times) > 5:
            break
    return float(np.mean(times[1:]))


def compare(name: str, job: Job, n_draws: int) -> None:
    def capture(n_draws: int, **more: Any) -> xr.Dataset:
        options = {"batch_size": job.batch_size, "n_draws": n_draws, "rng": 0, **job.options}
        return sgn.capture_noise(job.model, job.loss_fn, job.data, **options, **more)

    capture(2, examples=0, reference="draws")  # loads what is imported lazily
    start = time.perf_counter()
    noise = capture(n_draws)
    seconds = time.perf_counter() - start
    plain = n_draws * step_seconds(job, noise["batch"].values)
    assert "example_norm" in noise, noise.attrs["example_reason"]
    error = noise.attrs.get("one_pass_error")
    path = noise.attrs["method"] + ("" if error is None else f", one pass ({error:.0e})")
    path += ", receptive fields" * ("its receptive field" in noise.attrs["method_reason"])
    row([name, job.batch_size, path, seconds, plain, plain / seconds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the jobs whose name holds one of these")
    parser.add_argument("--draws", type=int, default=1000)
    arguments = parser.parse_args()
    print(processor(), f"torch {torch.__version__}\n")
    header("Job", "Batch", "Path", "sgnstats (s)", "Plain steps (s)", "Ratio")
    for name, make in JOBS.items():
        if not arguments.names or any(part in name for part in arguments.names):
            torch.manual_seed(0)
            compare(name, make(), arguments.draws)


if __name__ == "__main__":
    main()
