"""capture_noise beside a plain autograd loop and torch.func.vmap, set-up included.

    python -m benchmarks.capture [--device cuda] [NAME ...]

A baseline's time is its full gradient plus its time per draw, measured over a few seconds of
draws, times the number of draws. vmap gets the best of several chunk sizes; on a graph it shares
one forward pass within a chunk. sgnstats always runs the whole job.
"""

import argparse
import copy
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torchvision.models import resnet18

import sgnstats as sgn
from benchmarks.timing import best_of, header, processor, row
from sgnstats.workloads.gnns import graph_net
from sgnstats.workloads.networks import lenet, relu_net

LOSS = nn.CrossEntropyLoss()


@dataclass
class Job:
    name: str
    model: nn.Module
    data: Any
    batch_size: int
    n_draws: int

    def move_to(self, device: torch.device) -> None:
        self.model.to(device)
        if isinstance(self.data, Data):
            self.data = self.data.to(device)
        elif isinstance(self.data, tuple):
            self.data = tuple(part.to(device) for part in self.data)


class Baselines:
    """The code that a careful user would write."""

    def __init__(self, job: Job, noise: Any, device: torch.device) -> None:
        self.job, self.device = job, device
        self.batches = torch.as_tensor(noise["batch"].values, device=device).long()
        self.separable = noise.attrs["reference"] == "full"
        self.parameters = dict(job.model.named_parameters())
        self.mean = [torch.zeros_like(p) for p in self.parameters.values()]

    def loss(self, model: Callable[..., Tensor], index: Tensor) -> Tensor:
        data = self.job.data
        if isinstance(data, Data):
            return LOSS(model(data.x, data.edge_index)[index], data.y[index])
        if isinstance(data, list):
            batch = Batch.from_data_list([data[i] for i in index.tolist()]).to(self.device)
            return LOSS(model(batch.x, batch.edge_index, batch.batch), batch.y)
        return LOSS(model(data[0][index]), data[1][index])

    def gradient(self, index: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.loss(self.job.model, index), list(self.parameters.values()))

    def reference(self, batches: Tensor | None = None) -> None:
        data = self.job.data
        if batches is not None:
            chunks = list(batches)
        elif isinstance(data, Data):
            chunks = [data.train_mask.nonzero().flatten()]
        else:
            n = len(data if isinstance(data, list) else data[0])
            chunks = list(torch.arange(n, device=self.device).split(512))
        total, mean = sum(map(len, chunks)), [torch.zeros_like(m) for m in self.mean]
        for chunk in chunks:
            torch._foreach_add_(mean, self.gradient(chunk), alpha=len(chunk) / total)
        self.mean = mean
        self.mean[0].sum().item()

    def loop(self, batches: Tensor) -> Tensor:
        if not self.separable:
            self.reference(batches)
        return self.norms(batches)

    def norms(self, batches: Tensor) -> Tensor:
        squares = [
            sum(
                (g - m).square().sum() for g, m in zip(self.gradient(index), self.mean, strict=True)
            )
            for index in batches
        ]
        return torch.stack(squares).sqrt().cpu()

    def vmap(self, batches: Tensor) -> Tensor:
        def loss(values: dict[str, Tensor], index: Tensor) -> Tensor:
            return self.loss(
                lambda *x: torch.func.functional_call(self.job.model, values, x), index
            )

        values = {name: p.detach() for name, p in self.parameters.items()}
        parts = torch.func.vmap(torch.func.grad(loss), (None, 0))(values, batches).values()
        squares = sum(
            (g - m).square().flatten(1).sum(1) for g, m in zip(parts, self.mean, strict=True)
        )
        return squares.sqrt().cpu()

    def vmap_seconds(self) -> float:
        """Per draw, at the best chunk size; infinite if vmap cannot run the job."""
        if isinstance(self.job.data, list) or not self.separable:
            return np.inf
        size, best = sum(m.numel() for m in self.mean), np.inf
        for chunk in (2, 4, 16, 64, 256):
            if chunk * size < 1e8 and chunk <= 4 * len(self.batches):
                part = self.batches[:chunk]
                (seconds,) = best_of(lambda part=part: self.vmap(part), seconds=0.7)
                if seconds / len(part) > 1.5 * best:
                    break
                best = min(best, seconds / len(part))
        return best


def opacus_seconds(job: Job, peer: Baselines) -> float:
    """Per draw, from Opacus's per-example gradients of each batch; infinite where it does not run."""
    if (
        not isinstance(job.data, tuple)
        or not peer.separable
        or "ResNet" in job.name
        or "transformer" in job.name
    ):
        return np.inf
    from opacus import GradSampleModule

    model = GradSampleModule(copy.deepcopy(job.model))

    def draw() -> None:
        model.zero_grad(set_to_none=True)
        peer.loss(model, peer.batches[0]).backward()
        sum(
            (p.grad_sample.mean(0) - m).square().sum()
            for p, m in zip(model.parameters(), peer.mean, strict=True)
        ).item()

    with warnings.catch_warnings(action="ignore"):
        return best_of(draw, seconds=0.5)[0]


def jobs() -> Iterator[Job]:
    cora = sgn.load_data("cora")
    graph, every = cora.train, copy.copy(cora.train)
    every.train_mask = ~cora.test.train_mask
    every.train_mask[140:640] = False  # the validation nodes
    for name, family in (("GCN", gnn.GCN), ("GIN", gnn.GIN)):
        yield Job(f"Cora, {name}", family(1433, 16, 2, 7), graph, 16, 1000)
        yield Job(f"Cora, {name}, width 64", family(1433, 64, 2, 7), graph, 16, 1000)
        yield Job(f"Cora, {name}, 1,208 training nodes", family(1433, 16, 2, 7), every, 16, 1000)
        yield Job(f"Cora, {name}, 3 layers", family(1433, 16, 3, 7), graph, 16, 1000)
    yield Job("Cora, GraphSAGE", gnn.GraphSAGE(1433, 16, 2, 7), graph, 16, 1000)
    yield Job("Cora, GAT, 8 heads of 8", gnn.GAT(1433, 64, 2, 7, heads=8), graph, 16, 1000)
    molecules = sgn.load_data("mutag")
    gin = graph_net("gin", 7, 32, 3, 2, dropout=0, pooled=True)
    yield Job("MUTAG, GIN", gin, molecules.train + molecules.test, 32, 1000)
    x, y = sgn.load_data("fashion-mnist").train
    for width in (256, 1024):
        yield Job(
            f"Fashion-MNIST, ReLU net, width {width}",
            relu_net([784, *[width] * 4, 10]),
            (x, y),
            64,
            10_000,
        )
    yield Job("1,200 images, LeNet", lenet((1, 28, 28), 10), (x[:1200], y[:1200]), 100, 1000)
    layers = [nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)]
    text = torch.randint(200, (2000, 16)), y[:2000]
    yield Job(
        "2,000 sequences, transformer",
        nn.Sequential(nn.Embedding(200, 64), *layers, nn.Flatten(), nn.Linear(1024, 10)),
        text,
        32,
        1000,
    )
    colour = tuple(part[:256] for part in sgn.load_data("cifar10-subset").train)
    yield Job("256 images, ResNet-18, training mode", resnet18(num_classes=10), colour, 16, 20)
    yield Job(
        "256 images, ResNet-18, evaluation mode", resnet18(num_classes=10).eval(), colour, 16, 100
    )
    small = tuple(sgn.load_data("digits").train)
    for n_draws in (10, 100):
        yield Job("Few draws: Cora, GCN", gnn.GCN(1433, 16, 2, 7), graph, 16, n_draws)
        yield Job(
            "Few draws: Cora, GIN, 1,208 training nodes",
            gnn.GIN(1433, 16, 2, 7),
            every,
            16,
            n_draws,
        )
        yield Job(
            "Few draws: Fashion-MNIST, width 256",
            relu_net([784, *[256] * 4, 10]),
            (x, y),
            64,
            n_draws,
        )
        yield Job("Few draws: LeNet", lenet((1, 28, 28), 10), (x[:1200], y[:1200]), 100, n_draws)
        yield Job("Few draws: digits, width 32", relu_net([64, 32, 32, 10]), small, 32, n_draws)


def compare(job: Job, device: torch.device) -> None:
    job.move_to(device)
    results = []

    def ours(method: str = "auto") -> None:
        options = {"batch_size": job.batch_size, "n_draws": job.n_draws, "rng": 0}
        results.append(sgn.capture_noise(job.model, LOSS, job.data, method=method, **options))

    (seconds,) = best_of(ours)
    noise = results[0]
    peer = Baselines(job, noise, device)
    set_up = best_of(peer.reference, seconds=1)[0] if peer.separable else 0
    start = time.perf_counter()
    peer.loop(peer.batches[:2])
    some = peer.batches[
        : max(4, int(2 / (time.perf_counter() - start))) if peer.separable else None
    ]
    loop = set_up + best_of(lambda: peer.loop(some))[0] * job.n_draws / len(some)
    # The peers are timed as torch runs them, with convolutions in TF32, which has three digits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if peer.separable and device.type == "cuda":
            peer.reference()
        error = np.median(abs(peer.loop(some).numpy() / noise["norm"].values[: len(some)] - 1))
    assert error < 1e-4, f"{job.name}: the baseline disagrees by {error}"
    vmap = set_up + peer.vmap_seconds() * job.n_draws
    opacus = set_up + opacus_seconds(job, peer) * job.n_draws
    own_loop = ""
    if job.name.startswith("Few"):
        seconds, looped = best_of(ours, lambda: ours("loop"))
        own_loop = f"{looped / seconds:.2f}"
    cells = [job.name, f"{job.n_draws:,} × {job.batch_size}", noise.attrs["method"], seconds, loop]
    row(
        [
            *cells,
            *(t if t < np.inf else "n/a" for t in (vmap, opacus)),
            min(loop, vmap, opacus) / seconds,
            own_loop,
        ]
    )


def table(names: list[str], device: torch.device) -> None:
    """The jobs whose name holds one of ``names``, or all."""
    warnings.filterwarnings("ignore", "There is a performance drop")
    torch.manual_seed(0)
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
    print(f"{machine}, {device.type}, torch {torch.__version__}\n")
    header(
        "Job",
        "Draws × batch",
        "Path",
        "sgnstats (s)",
        "Loop (s)",
        "vmap (s)",
        "Opacus (s)",
        "Ratio to the fastest",
        'Ratio to `method="loop"`',
    )
    for job in jobs():
        if not names or any(name in job.name for name in names):
            compare(job, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the jobs whose name holds one of these")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    table(arguments.names, torch.device(arguments.device))


if __name__ == "__main__":
    main()
