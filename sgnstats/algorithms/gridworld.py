"""Grid worlds with eight moves, exact value iteration, and networks that learn to plan in them."""

import numpy as np
import torch
from torch import Tensor, nn

MOVES = np.array([(r, c) for r in (-1, 0, 1) for c in (-1, 0, 1) if r or c])


def random_maps(n_maps: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """(map, obstacle or goal, row, column): a wall around up to size² / 6 blocks of side 1 or 2."""
    walls = np.ones((n_maps, size, size), bool)
    walls[:, 1:-1, 1:-1] = False
    every, cells, n_blocks = (
        np.arange(n_maps),
        np.arange(size),
        rng.integers(size**2 // 6 + 1, size=n_maps),
    )
    for block in range(size**2 // 6):
        corner, side = rng.integers(size, size=(2, n_maps, 1)), rng.integers(1, 3, (2, n_maps, 1))
        rows, columns = (corner <= cells) & (cells < corner + side)
        walls |= rows[:, :, None] & columns[:, None, :] & (block < n_blocks)[:, None, None]
    goals, (row, column) = np.zeros_like(walls), rng.integers(1, size - 1, (2, n_maps))
    goals[every, row, column] = True
    walls[every, row, column] = walls[every, row, np.where(column > 1, column - 1, 2)] = (
        False  # never shut in
    )
    return np.stack([walls, goals], axis=1)


def value_iteration(maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's distance to the goal, with diagonal moves at √2; and its optimal moves.

    The moves are (map, move, row, column). Walls, goals and cells cut off from the goal have none.
    """
    distance = np.where(maps[:, 1], 0, np.inf).astype(np.float32)

    def through(move: np.ndarray) -> np.ndarray:
        return np.roll(distance, -move, (1, 2)) + np.float32(np.hypot(*move))

    while True:
        before = distance.copy()
        for move in MOVES:
            np.minimum(distance, through(move), out=distance, where=~maps[:, 0])
        if np.array_equal(before, distance):
            return distance, np.stack(
                [np.isfinite(distance) & (through(move) < distance + 1e-3) for move in MOVES],
                axis=1,
            )


def success_rate(maps: np.ndarray, policy: np.ndarray) -> float:
    """The mean over maps of the share of starts from which ``policy`` (map, row, column) succeeds.

    It must reach the goal, without meeting a wall, within twice the shortest path's length.
    """
    distance = value_iteration(maps)[0]
    world, row, column = np.nonzero(np.isfinite(distance) & (distance > 0))
    left, running = 2 * distance[world, row, column] + 1e-3, np.ones(len(world), bool)
    while running.any():
        step = MOVES[policy[world, row, column]] * running[:, None]
        row, column, left = row + step[:, 0], column + step[:, 1], left - np.hypot(*step.T)
        running = ~maps[world, :, row, column].any(1) & (left >= 0)
    return float(
        np.mean(np.bincount(world, maps[world, 1, row, column] & (left >= 0)) / np.bincount(world))
    )


def imitation_loss(logits: Tensor, optimal: Tensor) -> Tensor:
    """Minus the log chance of an optimal move: the mean over a map's cells, then over the maps."""
    counted = optimal.amax(1)
    terms = logits.logsumexp(1) - (logits - 1e4 * (1 - optimal)).logsumexp(1)
    return ((terms * counted).sum((1, 2)) / counted.sum((1, 2))).mean()


class ValueIterationNetwork(nn.Module):
    """Tamar et al. (2016): Q = P (R + max Q) + b, unrolled ``depth`` times as a convolution.

    Each of the 10 channels has a learnt law P over a cell's neighbourhood, so values neither
    explode nor fade. The laws start near the nine moves; from a random start, training often
    misses a direction. The policy reads Q - max Q.
    """

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.hidden, self.reward = (
            nn.Conv2d(2, width, 3, padding=1),
            nn.Conv2d(width, 1, 1, bias=False),
        )
        self.transitions = nn.Parameter(
            8 * torch.eye(9).repeat(2, 1)[:10] + 0.5 * torch.randn(10, 9)
        )
        self.bonus = nn.Parameter(torch.zeros(10))
        self.head, self.depth = nn.Conv2d(10, len(MOVES), 1, bias=False), depth

    def forward(self, maps: Tensor) -> Tensor:
        law = self.transitions.softmax(1).view(10, 1, 3, 3)
        by_channel = torch.linspace(
            1, 10, 2, dtype=maps.dtype, device=maps.device
        )  # the goal is 10
        reward = self.reward(self.hidden(maps * by_channel.view(2, 1, 1)))
        value = torch.zeros_like(reward)
        for _ in range(self.depth + 1):
            q = nn.functional.conv2d(reward + value, law, self.bonus, padding=1)
            value = q.amax(1, keepdim=True)
        return self.head(q - value)


class ReactiveNetwork(nn.Module):
    """The baseline: a plain CNN, which is also told in which direction the goal lies."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        layers = [
            part
            for i in range(depth)
            for part in (nn.Conv2d(width if i else 4, width, 3, padding=1), nn.ReLU())
        ]
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, len(MOVES), 1))

    def forward(self, maps: Tensor) -> Tensor:
        cells = torch.arange(maps.shape[-1], device=maps.device, dtype=maps.dtype)
        places = torch.stack(torch.meshgrid(cells, cells, indexing="ij"))
        offsets = (maps[:, 1:] * places).sum((2, 3), keepdim=True) - places
        return self.layers(torch.cat([maps, offsets.asinh()], dim=1))
