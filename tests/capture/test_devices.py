"""Several processes, and neighbour sampling."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_geometric.nn as gnn
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torch_geometric.data import Data

import sgnstats as sgn
from tests.capture import zoo
from tests.device import DEVICE
from tests.oracle import gradients, noise_vectors

CE = nn.CrossEntropyLoss()
PATHS = ["gram", "factored", "vectorised", "loop"]
RUNS = [(m, r, False) for m in PATHS for r in ("full", "draws")] + [("auto", "auto", True)]


def problem(dropout):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.3 * dropout), nn.Linear(8, 3))
    return model, (torch.randn(31, 4), torch.randint(3, (31,)))


def options(method, reference):
    return {
        "batch_size": 5,
        "n_draws": 9,
        "rng": 1,
        "n_projections": 2,
        "method": method,
        "reference": reference,
    }


def pending_backward_pass(rank):
    """DDP must not hear a measured pass, even where it takes a whole ``.backward()``."""
    for reentrant in (False, True):
        net, (x, y) = problem(False)
        decayed = {net[0].weight}

        def run(m, x, reentrant=reentrant):
            return (
                checkpoint(m.net, x.requires_grad_(), use_reentrant=True) if reentrant else m.net(x)
            )

        def loss(output, target, net=net, decayed=decayed):
            return CE(output, target) * (1 + sum(p in decayed for p in net.parameters()))

        wrapped = nn.parallel.DistributedDataParallel(zoo.Net(run, net=net))
        pending = CE(wrapped(x[rank:30:2]), y[rank:30:2])
        noise = sgn.capture_noise(
            wrapped, CE if reentrant else loss, (x, y), **options("auto", "draws")
        )
        pending.backward()
        averaged = torch.cat([p.grad.flatten() for p in net.parameters()])
        np.testing.assert_allclose(averaged, gradients(net, CE, (x, y), [range(30)])[0], atol=1e-6)
        exact = noise_vectors(net, CE, (x, y), noise["batch"].values, "draws") * (
            1 if reentrant else 2
        )
        np.testing.assert_allclose(noise["norm"], np.linalg.norm(exact, axis=1), rtol=1e-4)


def failure_on_one_rank(rank):
    model, data = problem(True)

    def loss(output, target):
        return CE(output, target) / (1 // (1 - rank))

    with pytest.raises(RuntimeError, match="Rank 1 failed with ZeroDivisionError"):
        sgn.capture_noise(model, loss, data, batch_size=5, n_draws=4)


def one_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for i, (method, reference, dropout) in enumerate(RUNS):
        model, data = problem(dropout)
        dataset = TensorDataset(*data)
        loader = DataLoader(dataset, 5, sampler=DistributedSampler(dataset))
        wrapped = nn.parallel.DistributedDataParallel(model)
        sgn.NoiseRecorder(
            wrapped, CE, loader, folder=folder / str(i), **options(method, reference)
        ).step()
        CE(wrapped(data[0]), data[1]).backward()  # DDP still works
    pending_backward_pass(rank)
    failure_on_one_rank(rank)
    with pytest.raises(ValueError, match="different data"):
        sgn.capture_noise(model, CE, tuple(t[rank : 20 + 3 * rank] for t in data), batch_size=5)
    dist.destroy_process_group()


def test_two_gloo_processes_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path,), nprocs=2)
    for i, (method, reference, dropout) in enumerate(RUNS):
        model, data = problem(dropout)
        alone, shared = (
            sgn.capture_noise(model, CE, data, **options(method, reference)),
            sgn.load(tmp_path / str(i)),
        )
        for name in ("layer_norm", "projection", "gradient_norm", "example_norm"):
            np.testing.assert_allclose(shared[name][0], alone[name], rtol=1e-5, atol=1e-7)


def graph():
    return Data(
        x=torch.randn(30, 4),
        edge_index=torch.randint(30, (2, 120)),
        y=torch.randint(3, (30,)),
        train_mask=torch.arange(30) < 20,
    )


def test_neighbour_sampling_and_its_own_share_of_the_noise():
    data, model = graph(), gnn.GraphSAGE(4, 8, 2, 3).to(DEVICE)
    chosen = {"batch_size": 5, "rng": 0, "separate": True}
    every = sgn.capture_noise(model, CE, data, neighbours=[99, 99], n_draws=8, **chosen)
    exact = gradients(model, CE, data, every["batch"].values, lambda m, g: m(g.x, g.edge_index))
    np.testing.assert_allclose(
        every["norm"], np.linalg.norm(exact - exact.mean(0), axis=1), rtol=1e-4
    )
    assert every["mask_variance"] < 1e-10
    # With every node in the batch, all of the noise is that of the neighbours.
    few = sgn.capture_noise(
        model, CE, data, neighbours=[1, 1], n_draws=300, **{**chosen, "batch_size": 20}
    )
    assert abs(few["sampling_variance"]) < 0.15 * few["mask_variance"]
