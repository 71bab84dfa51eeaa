"""From settings to a workload: a model, its loss and its data."""

from math import prod
from typing import Any

import numpy as np
from torch import nn

from sgnstats.workloads.datasets import load_data
from sgnstats.workloads.examples import Examples, altered
from sgnstats.workloads.networks import lenet, make_mean_field, relu_net
from sgnstats.workloads.settings import EMBEDDINGS, GRAPH_MODELS, Settings
from sgnstats.workloads.workload import Workload

_DEFAULTS: dict[str, dict[str, Any]] = {
    "nodes": {
        "width": 16,
        "depth": 2,
        "batch_size": 16,
        "n_steps": 400,
        "optimizer": "adam",
        "weight_decay": 5e-4,
    },
    "graphs": {
        "width": 32,
        "depth": 3,
        "batch_size": 32,
        "n_steps": 600,
        "optimizer": "adam",
        "weight_decay": 0.0,
    },
    "rows": {
        "width": 256,
        "depth": 5,
        "batch_size": 64,
        "n_steps": 2000,
        "optimizer": "sgd",
        "weight_decay": 0.0,
    },
}
_EXCEPTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("lenet", "rows"): {"width": None, "depth": None},
    # At width 16, most units of GIN's MLPs die on sparse features.
    ("gin", "nodes"): {"width": 64},
    ("gin-lee", "nodes"): {"width": 64, "learning_rate": 0.003},
    **{
        (name, "graphs"): {"width": 64, "n_steps": 1000, "schedule": "cosine"}
        for name in EMBEDDINGS
    },
}


def build(settings: Settings, examples: Examples | None = None) -> Workload:
    """The model is initialised from torch's global generator."""
    if settings.model != "mlp":
        settings.require_unset("parametrisation")
    if settings.model in ("vin", "grid-cnn"):
        from sgnstats.workloads.planning import build_planner

        return build_planner(settings)
    if settings.model in ("dad", "s2v-dqn"):
        from sgnstats.workloads.solvers import build_solver

        return build_solver(settings)
    settings.require_unset("features", "loss", "n_heads")
    on_graph = settings.model in GRAPH_MODELS
    examples = examples or load_data(settings.data, as_graph=on_graph, task=settings.task)
    if on_graph != (examples.kind != "rows"):
        fitting = "mlp, lenet" if on_graph else ", ".join(GRAPH_MODELS)
        raise ValueError(
            f"The model {settings.model} does not take {examples.title}. For this data choose "
            f"from: {fitting}."
        )
    if settings.model == "lenet" and (settings.width or settings.depth):
        raise ValueError("lenet has a fixed width and depth.")
    if on_graph and not settings.bias:
        raise ValueError("bias = false applies to mlp and lenet only.")
    examples = altered(
        examples, settings.n_train, settings.n_relabelled, np.random.default_rng([settings.seed, 2])
    )
    defaults = _DEFAULTS[examples.kind] | _EXCEPTIONS.get((settings.model, examples.kind), {})
    settings = settings.filled(**defaults)
    rates = {
        "sgd": 0.05 if examples.classifies else 0.005,
        "momentum": 0.01 if examples.classifies else 0.001,
        "adam": {"nodes": 0.01, "graphs": 0.003, "rows": 0.001}[examples.kind],
    }
    settings = settings.filled(learning_rate=rates[str(settings.optimizer)]).scheduled()
    loss_fn = nn.CrossEntropyLoss() if examples.classifies else nn.MSELoss()
    # Belief propagation sorts the edges of a whole batch, which hides that graphs stay apart.
    separable = not settings.dropout and settings.model != "structure2vec-bp"
    workload = Workload(
        settings, _model(settings, examples), loss_fn, examples, separable=separable
    )
    if settings.parametrisation == "mean-field":
        if settings.optimizer == "adam":
            raise ValueError("The mean-field rates are those of sgd and momentum, not of adam.")
        assert isinstance(workload.model, nn.Sequential)
        assert settings.width is not None
        workload.rate_factors = make_mean_field(workload.model, settings.width)
    return workload


def _model(s: Settings, examples: Examples) -> nn.Module:
    if s.model == "lenet":
        return lenet(examples.shape, examples.n_outputs, bias=s.bias, dropout=s.dropout)
    assert s.width is not None
    assert s.depth is not None
    n_inputs = prod(examples.shape)
    size = s.width * (n_inputs + s.width * (s.depth - 1))
    if 16 * size > s.memory_budget:
        raise MemoryError(
            f"A model of about {size:.2g} parameters does not fit memory_budget = "
            f"{s.memory_budget:.3g} bytes."
        )
    if s.model == "mlp":
        return relu_net(
            [n_inputs, *[s.width] * (s.depth - 1), examples.n_outputs],
            bias=s.bias,
            dropout=s.dropout,
        )
    from sgnstats.workloads.gnns import graph_net  # PyG takes seconds to import

    pooled = examples.kind == "graphs"
    return graph_net(
        s.model, n_inputs, s.width, s.depth, examples.n_outputs, dropout=s.dropout, pooled=pooled
    )
