"""The sequential loops of the classical methods.

In a covering problem, row i of the CSR matrix (``starts``, ``items``) lists the constraints that
node i meets. For a cut, it lists its neighbours.
"""

import heapq

import numpy as np

from sgnstats._compiled import compiled


@compiled()
def greedy_cover(
    starts: np.ndarray, items: np.ndarray, n_constraints: int, pairs: np.ndarray, ties: np.ndarray
) -> np.ndarray:  # pragma: no cover
    """Take each of ``pairs`` whose nodes both meet something new; then the node that meets most."""
    chosen, met = np.zeros(len(ties), np.bool_), np.zeros(n_constraints, np.bool_)
    for u, v in pairs:
        if not (
            met[items[starts[u] : starts[u + 1]]].all()
            or met[items[starts[v] : starts[v + 1]]].all()
        ):
            for node in (u, v):
                chosen[node], met[items[starts[node] : starts[node + 1]]] = True, True
    heap = [(np.int64(starts[i] - starts[i + 1]), ties[i], i) for i in range(len(ties))]
    heapq.heapify(heap)
    while heap:
        stale, tie, node = heapq.heappop(heap)
        own = items[starts[node] : starts[node + 1]]
        gain = np.int64(len(own) - met[own].sum())
        if gain and gain == -stale:
            chosen[node], met[own] = True, True
        elif gain:
            heapq.heappush(heap, (-gain, tie, node))
    return chosen


@compiled()
def drop_needless(
    starts: np.ndarray, items: np.ndarray, counts: np.ndarray, order: np.ndarray
) -> np.ndarray:  # pragma: no cover
    """From all nodes, drop each in ``order`` whose constraints stay met. ``counts`` are their sizes."""
    chosen = np.ones(len(order), np.bool_)
    for node in order:
        own = items[starts[node] : starts[node + 1]]
        if (counts[own] > 1).all():
            chosen[node] = False
            counts[own] -= 1
    return chosen


@compiled()
def anneal_cover(
    starts: np.ndarray,
    items: np.ndarray,
    n_constraints: int,
    n_sweeps: int,
    rng: np.random.Generator,
) -> np.ndarray:  # pragma: no cover
    """Flip nodes at a falling temperature. A node and an unmet constraint each cost 1."""
    chosen, counts = np.zeros(len(starts) - 1, np.bool_), np.zeros(n_constraints, np.int32)
    for temperature in np.linspace(0.3, 0.06, n_sweeps):
        for node in range(len(chosen)):
            sign, alone = 1 - 2 * int(chosen[node]), 0
            for k in range(starts[node], starts[node + 1]):
                alone += counts[items[k]] == chosen[node]
            if sign * (1 - alone) < temperature * rng.logistic():
                chosen[node] = not chosen[node]
                for k in range(starts[node], starts[node + 1]):
                    counts[items[k]] += sign
    return chosen


@compiled()
def settle_spins(
    starts: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray,
    spins: np.ndarray,
    order: np.ndarray,
    temperatures: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:  # pragma: no cover
    """In one sweep per temperature, turn each spin against its neighbours'. They may start fractional."""
    for temperature in temperatures:
        for node in order:
            pull = temperature * rng.logistic() if temperature else 0.0
            for k in range(starts[node], starts[node + 1]):
                pull -= weights[k] * spins[items[k]]
            spins[node] = 1 if (pull if pull else spins[node]) >= 0 else -1
    return spins > 0


@compiled()
def greedy_cut(
    starts: np.ndarray, items: np.ndarray, weights: np.ndarray, gains: np.ndarray, ties: np.ndarray
) -> np.ndarray:  # pragma: no cover
    """From an empty side, move the node that gains most until none gains. ``gains`` are the degrees."""
    side, least = np.zeros(len(gains), np.bool_), 1e-12 * gains.max()
    heap = [(-gains[i], ties[i], i) for i in range(len(gains))]
    heapq.heapify(heap)
    while heap:
        stale, _, node = heapq.heappop(heap)
        if -stale == gains[node] > least:
            side[node], gains[node] = not side[node], stale
            for k in range(starts[node], starts[node + 1]):
                other: int = items[k] + 0  # widened to the type of the heap's entries
                gains[other] += 2 * weights[k] * (1 if side[other] == side[node] else -1)
                heapq.heappush(heap, (-gains[other], ties[other], other))
    return side


@compiled(fastmath=True)
def relax_cut(
    starts: np.ndarray, items: np.ndarray, weights: np.ndarray, vectors: np.ndarray
) -> None:  # pragma: no cover
    """Solve the semidefinite relaxation in low rank: turn each unit vector against its neighbours'."""
    pull = np.empty(vectors.shape[1])
    for _ in range(1000):
        gained = 0.0
        for node in range(len(vectors)):
            pull[:] = 0
            for k in range(starts[node], starts[node + 1]):
                for axis in range(len(pull)):
                    pull[axis] -= weights[k] * vectors[items[k], axis]
            size = np.sqrt(np.sum(pull * pull))
            if size > 0:
                gained += size - (pull * vectors[node]).sum()
                vectors[node] = pull / size
        if gained <= 1e-7 * weights.sum():
            break
