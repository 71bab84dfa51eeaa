"""On a device, the built-in models train to the host's numbers, and a step never waits."""

import json

import networkx as nx
import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import sgnstats as sgn
from sgnstats.algorithms.solver import Solver, solver_network
from sgnstats.workloads import solvers
from sgnstats.workloads.examples import from_arrays
from sgnstats.workloads.settings import parse_settings
from sgnstats.workloads.trainer import fit, run_workload
from tests.device import DEVICE, IS_STAND_IN

SMALL = {"width": 4, "depth": 2}
RUNS = {
    "mlp": {"data": "rows", **SMALL},
    "lenet": {"data": "rows", "optimizer": "momentum"},
    "gcn": {"data": "nodes", **SMALL},
    "gin": {"data": "graphs", **SMALL},
    "gcn-lee": {"data": "graphs", **SMALL},
    "gin-lee": {"data": "nodes", **SMALL},
    "structure2vec": {"data": "nodes", **SMALL},
    "structure2vec-bp": {"data": "graphs", **SMALL},
    "vin": {"data": "gridworld:5", "n_train": 12, **SMALL},
    "grid-cnn": {"data": "gridworld:5", "n_train": 12, **SMALL},
    "dad": {"data": "vertex-cover", "n_train": 6, "features": "random", **SMALL},
    "s2v-dqn": {"data": "vertex-cover", "width": 4, "depth": 1},
}


@pytest.fixture(autouse=True)
def few_small_graphs(monkeypatch):
    make = solvers._graphs
    monkeypatch.setattr(solvers, "_graphs", lambda p, n, _, rng: make(p, min(n, 6), (6, 8), rng))
    monkeypatch.setattr(solvers, "_KEPT", 1)


def examples(kind):
    rng = np.random.default_rng(0)
    if kind == "rows":
        return from_arrays(kind, {"x": rng.normal(size=(12, 1, 4, 4)), "y": np.arange(12) % 3})
    edges = rng.integers(3, size=(2, 60)) + np.arange(60) // 5 * 3
    graph = {"x": rng.normal(size=(36, 3)), "edge_index": edges}
    if kind == "nodes":
        return from_arrays(kind, {**graph, "y": np.arange(36) % 3})
    graphs = {**graph, "y": np.arange(12) % 3, "batch": np.arange(36) // 3}
    return from_arrays(kind, graphs) if kind == "graphs" else None


def arguments(model, device=DEVICE, **more):
    quick = {"n_steps": 3, "measure_at": [3], "n_draws": 20, "batch_size": 4}
    settings = parse_settings(
        {"model": model, "device": str(device), **quick, **RUNS[model], **more}
    )
    return settings, examples(settings.data)


on_host = {}
RULES = [
    "as mps" if IS_STAND_IN else "plain",
    pytest.param("deterministic", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("rules", RULES, indirect=True)
@pytest.mark.parametrize("model", RUNS)
def test_each_model_gives_the_hosts_numbers(model, rules):
    if model not in on_host:
        on_host[model], _ = run_workload(*arguments(model, "cpu"))
    noise, _ = run_workload(*arguments(model))
    assert noise.attrs["device"].startswith(DEVICE.type)
    for name in ("batch_loss", "train_loss", "norm", "gradient_norm"):
        np.testing.assert_allclose(noise[name], on_host[model][name], rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("model", RUNS)
def test_a_step_does_not_wait(model, waits):
    counts = []
    for n_steps in (1, 3):
        with waits() as places:
            fit(*arguments(model, n_steps=n_steps, measure_at=[n_steps]))
        counts.append(sum("tensors/devices.py" not in place for place in places))  # a batch is sent
    assert counts[1] == counts[0]


def test_a_seed_repeats_its_dropout_and_leaves_the_devices_generator_alone():
    backend = torch.get_device_module(DEVICE)
    runs = []
    for measure_at in ([3], [0, 1, 3]):
        torch.rand(1, device=DEVICE)
        state = backend.get_rng_state(DEVICE)
        runs.append(run_workload(*arguments("mlp", dropout=0.5, measure_at=measure_at))[0])
        assert torch.equal(backend.get_rng_state(DEVICE), state)
    np.testing.assert_array_equal(runs[0]["batch_loss"], runs[1]["batch_loss"])


def test_training_is_in_full_precision():
    seen = []
    matmul = torch.backends.cuda.matmul
    torch.set_float32_matmul_precision("high")
    try:
        with register_optimizer_step_post_hook(lambda *_: seen.append(matmul.fp32_precision)):
            fit(*arguments("lenet"))
        assert seen == ["ieee"] * 3
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_graphon_sgd_as_a_run(rules):
    noise = sgn.train("graphon", width=6, n_steps=0, n_draws=4000, device=str(DEVICE))
    exact = sgn.train("graphon", width=6, n_steps=0, n_draws=4000, device="cpu")
    np.testing.assert_allclose(noise["gradient_norm"], exact["gradient_norm"], rtol=1e-4)
    np.testing.assert_allclose(noise["trace"], exact["trace"], rtol=0.1)


@pytest.mark.slow
def test_the_command_line_records_its_device(cli, tmp_path):
    options = {
        "device": DEVICE,
        "model": "mlp",
        "width": 4,
        "depth": 2,
        "n-steps": 2,
        "n-draws": 20,
    }
    result = cli("run", *(f"--{name}={value}" for name, value in options.items()), "--out=results")
    assert result.exit_code == 0, result.output
    noise = sgn.load(next((tmp_path / "results").rglob("*.nc")))
    assert noise.attrs["device"].startswith(DEVICE.type)
    assert json.loads(noise.attrs["config"])["device"] == str(DEVICE)


def test_a_solver_solves_and_explains(rules):
    config = {"model": "dad", "data": "max-cut", "features": "random", "n_heads": 2, **SMALL}
    solver = Solver(solver_network(config), config)
    graph = nx.petersen_graph()
    expected = solver.solve(graph).nodes, solver.explain(graph, 0, n_steps=1).decision
    solver.network.to(DEVICE)
    explanation = solver.explain(graph, 0, n_steps=1)
    assert (solver.solve(graph).nodes, explanation.decision) == expected
    assert len(explanation.nodes) == 5
    assert all(graph.has_edge(*edge) for edge in explanation.edges)
