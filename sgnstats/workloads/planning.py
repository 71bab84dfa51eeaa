"""The value iteration network and its CNN baseline, which imitate exact value iteration."""

import re

import numpy as np
import torch
from torch import nn

from sgnstats.algorithms import gridworld
from sgnstats.workloads.examples import Examples
from sgnstats.workloads.settings import Settings
from sgnstats.workloads.workload import Workload


def build_planner(settings: Settings) -> Workload:
    named = re.fullmatch(r"gridworld(?::(\d+))?", settings.data.lower())
    if not named or not 5 <= (size := int(named[1] or 8)) <= 64:
        raise ValueError(
            f"The model {settings.model} takes the data gridworld (8 × 8), or gridworld:N with N "
            f"from 5 to 64."
        )
    settings.require_unset("task", "n_relabelled", "bias", "dropout", "features", "loss", "n_heads")
    is_vin = settings.model == "vin"
    own = (
        {"width": 150, "depth": size * 5 // 4, "learning_rate": 0.01}
        if is_vin
        else {"width": 32, "depth": 5, "learning_rate": 0.003}
    )
    s = settings.filled(
        **own,
        n_train=5000,
        batch_size=16,
        n_steps=4000,
        optimizer="adam",
        schedule="cosine",
        weight_decay=0.0,
    ).scheduled()
    train, test = (
        gridworld.random_maps(n or 0, size, np.random.default_rng(key))
        for n, key in ((s.n_train, [s.seed, 4]), (1000, [0, 5]))
    )
    pairs = [
        (torch.tensor(maps).float(), torch.tensor(gridworld.value_iteration(maps)[1]).float())
        for maps in (train, test)
    ]
    examples = Examples(
        f"{size} × {size} grid worlds", "rows", pairs[0], pairs[1], train.shape[1:], 8, False
    )
    model = (gridworld.ValueIterationNetwork if is_vin else gridworld.ReactiveNetwork)(
        s.width or 0, s.depth or 0
    )

    def score(model: nn.Module) -> dict[str, float]:
        device = next(model.parameters()).device
        policy = torch.cat([model(maps.to(device)).argmax(1) for maps in pairs[1][0].split(100)])
        return {"test_success": gridworld.success_rate(test, policy.cpu().numpy())}

    return Workload(s, model, gridworld.imitation_loss, examples, score=score)
