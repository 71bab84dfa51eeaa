"""Graphon SGD, node dynamics, sweeps, and the memory of large captures.

python -m benchmarks.systems [--device cuda] [SECTION ...]
"""

import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import torch

from benchmarks.timing import best_of, header, isolated, row, run_sections
from sgnstats import dynamics, graphon
from sgnstats.tensors.devices import wide_type
from sgnstats.workloads.mantel import mantel_objective, uniform_start


def graphon_step(device: str) -> None:
    header(
        "Triangle step, n = 1,024",
        "sgnstats (ms)",
        "Autograd on tr W³ (ms)",
        "Autograd on Σ W²∘W (ms)",
        "One product (ms)",
    )
    for dtype in dict.fromkeys([torch.float32, wide_type(torch.device(device))]):
        w, n_steps = (
            torch.tensor(uniform_start(1024, np.random.default_rng(0)), dtype=dtype, device=device),
            40,
        )

        def autograd(density, w=w) -> None:
            leaf = w.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(density(leaf) / 1024**3 - 0.1 * leaf.mean(), leaf)
            (w - 0.5 * 1024**2 * gradient).clamp_(0, 1).sum().item()

        seconds = best_of(
            partial(graphon.sgd, mantel_objective(), w, step_size=0.5, n_steps=n_steps, save=1),
            partial(autograd, lambda x: (x @ x @ x).trace()),
            partial(autograd, lambda x: (x @ x * x).sum()),
            lambda w=w: (w @ w)[0, 0].item(),
            seconds=6,
        )
        row(
            [
                str(dtype).removeprefix("torch."),
                1e3 * seconds[0] / n_steps,
                *(1e3 * s for s in seconds[1:]),
            ]
        )


def node_dynamics() -> None:
    from ndlib.models import ModelConfig, opinions

    header(
        "Voter updates on a graph of degree 8", "sgnstats (ns)", "Python loop (ns)", "NDlib (ns)"
    )
    for n in (10_000, 100_000, 1_000_000):
        graph = nx.gnm_random_graph(n, 4 * n, seed=0)
        neighbours, states = [list(graph[node]) for node in graph], [node % 2 for node in graph]
        matrix = nx.to_scipy_sparse_array(graph)

        def loop(n=n, neighbours=neighbours, states=states) -> None:
            for _ in range(200_000):
                if own := neighbours[node := random.randrange(n)]:
                    states[node] = int(
                        random.random() < sum(states[other] for other in own) / len(own)
                    )

        ours, plain = best_of(
            partial(dynamics.on_graph, "voter", matrix, n_paths=1, n_steps=10**7, rng=0), loop
        )
        peer = "not run"
        if n <= 100_000:
            model, settings = (
                opinions.VoterModel(
                    graph.subgraph(max(nx.connected_components(graph), key=len)).copy()
                ),
                ModelConfig.Configuration(),
            )
            settings.add_model_parameter("fraction_infected", 0.5)
            model.set_initial_status(settings)
            model.iteration()
            peer = f"{best_of(partial(model.iteration_bunch, 20, node_status=False))[0] / 20 * 1e9:,.0f}"
        row([f"n = {n:,}", ours * 100, f"{plain * 5000:,.0f}", peer])


def sweeps() -> None:
    header("24 runs of a ReLU net on the digits", "Seconds")
    for jobs in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "grid.toml").write_text(
                f"model = 'mlp'\nwidth = 128\nout = 'out'\nseed = {list(range(24))}"
            )
            command = [sys.executable, "-m", "sgnstats", "sweep", path, "--jobs", str(jobs)]
            row(
                [
                    f"`--jobs {jobs}`",
                    *best_of(
                        partial(subprocess.run, command, check=True, capture_output=True), most=1
                    ),
                ]
            )


def memory() -> None:
    cora = (
        "import torch, torch_geometric.nn as gnn; data, model = sgn.load_data('cora').train, "
        "gnn.GCN(1433, 16, 2, 7)"
    )
    gpt = (
        "import torch, transformers; model = "
        "transformers.AutoModelForCausalLM.from_pretrained('distilbert/distilgpt2').train()\n"
        "ids = torch.randint(50000, (64, 64)); mask = torch.arange(64) < torch.randint(8, 65, (64, 1))\n"
        "data = dict(input_ids=ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100))"
    )
    matrix = "from sgnstats.workloads.mantel import *; w = uniform_start(4096, rng)"
    header("Job", "Seconds", "Peak of the process (GB)")
    for name, set_up, job in (
        ("Cora and a GCN, loaded", cora, "pass"),
        (
            "A million draws of 16 from it",
            cora,
            "sgn.capture_noise(model, torch.nn.CrossEntropyLoss(), data, batch_size=16, n_draws=10**6)",
        ),
        (
            "distilgpt2: one step of plain SGD on 4 × 64 tokens",
            gpt,
            "model(**{k: v[:4] for k, v in data.items()}).loss.backward(); "
            "torch.optim.SGD(model.parameters()).step()",
        ),
        (
            "distilgpt2: 5 draws of that size",
            gpt,
            "sgn.capture_noise(model, None, data, batch_size=4, n_draws=5)",
        ),
        (
            "Graphon SGD with noise, n = 4,096, float64, 10 steps",
            matrix,
            "sgn.graphon.sgd(mantel_objective(), w, step_size=0.5, n_steps=10, noise_scale=0.1)",
        ),
    ):
        seconds, gigabytes = isolated(set_up, job)
        row([name, round(seconds, 1), gigabytes])


if __name__ == "__main__":
    run_sections(__doc__, graphon_step, node_dynamics, sweeps, memory)
