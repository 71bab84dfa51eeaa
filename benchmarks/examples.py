"""What measuring the examples adds to a capture: default settings against ``examples=0``.

    python -m benchmarks.examples [graphs] [dropout] [batch_norm] [deep] [separable]

Times are the process's CPU seconds, the shortest of a few runs.
"""

import time
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch_geometric.nn as gnn
from torch import nn

import sgnstats as sgn
from benchmarks.timing import header, row, run_sections

LOSS = nn.CrossEntropyLoss()
SECONDS = 3  # for each job
Job = tuple[str, nn.Module, Any, dict[str, Any]]  # a name, the model, the data and the keywords


def cpu_seconds(**keywords: Any) -> float:
    start = time.process_time()
    sgn.capture_noise(**keywords)
    return time.process_time() - start


def table(jobs: Iterator[Job]) -> None:
    torch.manual_seed(0)
    header("Job", "Batch", "Path", "Examples", "Without (s)", "With (s)", "Added")
    for name, model, data, keywords in jobs:
        keywords = {"model": model, "loss_fn": LOSS, "data": data, "rng": 0, **keywords}
        noise = sgn.capture_noise(**keywords)
        runs: list[tuple[float, float]] = []
        while sum(map(sum, runs)) < SECONDS:  # they take turns, so a busy moment is not one's alone
            runs.append((cpu_seconds(**keywords, examples=0), cpu_seconds(**keywords)))
        without, default = map(min, zip(*runs, strict=True))
        how = [noise.attrs["batch_size"], noise.attrs["method"], noise.sizes["example"]]
        row([name, *how, without, default, f"{default / without - 1:.0%}"])


def graphs() -> None:
    def jobs() -> Iterator[Job]:
        cora = sgn.load_data("cora").train
        yield "Cora, GCN", gnn.GCN(1433, 16, 2, 7), cora, {"batch_size": 16}
        yield "Cora, GIN", gnn.GIN(1433, 16, 2, 7), cora, {"batch_size": 16}
        yield "Cora, GCN, dropout", gnn.GCN(1433, 16, 2, 7, dropout=0.5), cora, {"batch_size": 16}

    table(jobs())


def _mlps(name: str, layer: nn.Module, **keywords: Any) -> Iterator[Job]:
    model = nn.Sequential(nn.Linear(100, 64), layer, nn.ReLU(), nn.Linear(64, 10))
    for n, size in product((500, 2000, 60_000), (16, 64, 512)):
        data = torch.randn(n, 100), torch.randint(10, (n,))
        if size < n:
            yield f"MLP, {name}, {n:,} examples", model, data, {"batch_size": size, **keywords}


def dropout() -> None:
    table(_mlps("dropout", nn.Dropout()))


def batch_norm() -> None:
    table(_mlps("BatchNorm", nn.BatchNorm1d(64)))


def separable() -> None:
    table(_mlps("plain", nn.Identity()))


def deep() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    def block(n_in: int, n_out: int) -> list[nn.Module]:
        return [nn.Conv2d(n_in, n_out, 3), nn.BatchNorm2d(n_out), nn.ReLU(), nn.MaxPool2d(2)]

    def jobs() -> Iterator[Job]:
        cnn = nn.Sequential(*block(1, 8), *block(8, 16), nn.Flatten(), nn.Linear(400, 10))
        images = torch.randn(10_000, 1, 28, 28), torch.randint(10, (10_000,))
        yield "CNN, BatchNorm, 10,000 images", cnn, images, {"batch_size": 32}
        config = LlamaConfig(
            vocab_size=1000,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
        )
        tokens = torch.randint(1000, (2000, 32))
        is_token = torch.arange(32) < torch.randint(8, 33, (2000, 1))
        text = {
            "input_ids": tokens,
            "attention_mask": is_token.long(),
            "labels": tokens.masked_fill(~is_token, -100),
        }
        keywords = {"batch_size": 8, "loss_fn": None}
        yield "Llama, 2,000 padded sequences", LlamaForCausalLM(config), text, keywords

    table(jobs())


if __name__ == "__main__":
    run_sections(__doc__, graphs, dropout, batch_norm, deep, separable)
