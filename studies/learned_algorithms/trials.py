"""Training and testing: the solvers and their baselines, the planners, and structure2vec."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import networkx as nx
import numpy as np
from sklearn.model_selection import StratifiedKFold

from sgnstats.algorithms import Solver, solve
from sgnstats.algorithms.instance import Instance, barabasi_albert
from sgnstats.algorithms.problems import METHODS, PROBLEMS, Solution, as_solution
from sgnstats.workloads.settings import parse_settings
from sgnstats.workloads.trainer import evaluate, fit
from studies.common import Row, cached_data

TINY = {"n_steps": 3, "width": 8}
SIZES = {"50 to 100": (50, 100, 50), "256": (256, 256, 3), "1,024": (1024, 1024, 3)}


@cache
def test_graphs(size: str, quick: bool) -> list[nx.Graph]:
    low, high, number = (12, 12 + SIZES[size][0] // 100, 2) if quick else SIZES[size]
    return [barabasi_albert(low, high, np.random.default_rng([99, high, i])) for i in range(number)]


def _tested(
    method: str, solver: Callable[[nx.Graph], Solution], size: str, quick: bool
) -> Iterator[Row]:
    solver(nx.path_graph(5))  # compiles what it needs
    for i, graph in enumerate(test_graphs(size, quick)):
        start = time.perf_counter()
        found = solver(graph)
        yield {
            "method": method,
            "size": size,
            "graph": i,
            "value": found.value,
            "optimal": found.optimal,
            "seconds": time.perf_counter() - start,
        }


def _decoded_greedy(problem: str, graph: nx.Graph) -> Solution:
    """The baseline with the help that dad gets: its decoder, and the best of 8 tries."""
    p, g, rng = PROBLEMS[problem], Instance.of(graph), np.random.default_rng(0)
    return as_solution(
        p, graph, g, p.best(g, [p.decode(g, 1.0 * p.greedy(g, False, rng)) for _ in range(8)])
    )


def classical(quick: bool, problem: str, size: str) -> Iterator[Row]:
    provable = problem != "max-cut" and size == "50 to 100"
    for method in METHODS[not provable : None if problem == "max-cut" else -1]:
        yield from _tested(method, partial(solve, problem, method=method, rng=0), size, quick)
    yield from _tested("greedy, decoded, best of 8", partial(_decoded_greedy, problem), size, quick)


def _trained(quick: bool, **settings: Any) -> tuple[Solver, float]:
    start, few = time.perf_counter(), {"n_train": 10} if settings["model"] == "dad" else {}
    workload = fit(parse_settings({**settings, **({**TINY, **few} if quick else {})}))[0]
    return Solver(workload.model, workload.settings.model_dump()), time.perf_counter() - start


def learned(quick: bool, problem: str, solver: str) -> Iterator[Row]:
    model, _, loss = solver.partition(", ")
    trained, seconds = _trained(
        quick, model=model, data=problem, **({"loss": loss} if loss else {})
    )
    for size in SIZES:
        for method, n_tries in [
            (solver, 8),
            *([(f"{solver}, 1 try", 1)] if loss == "unsupervised" else []),
        ]:
            yield from (
                {**row, "training_seconds": seconds}
                for row in _tested(method, partial(trained.solve, n_tries=n_tries), size, quick)
            )
    if (loss, problem) == ("unsupervised", "vertex-cover"):
        graph = test_graphs("50 to 100", quick)[0]
        for node in list(graph)[: 2 if quick else 60]:
            by_node, by_feature = (
                trained.explain(graph, node, features=f, n_steps=2 if quick else 50)
                for f in (False, True)
            )
            yield {
                "part": "explanation",
                "node": node,
                "degree": graph.degree[node],
                "in_cover": by_node.decision,
                "nodes": " ".join(map(str, by_node.nodes)),
                "features": ";".join(by_feature.features),
                "fidelity": by_node.fidelity,
                "random_fidelity": by_node.random_fidelity,
                "feature_fidelity": by_feature.fidelity,
                "random_feature_fidelity": by_feature.random_fidelity,
            }


def ablation(quick: bool, problem: str, features: str) -> Iterator[Row]:
    trained = _trained(
        quick,
        model="dad",
        data=problem,
        features=features,
        loss="unsupervised",
        n_steps=1500,
        n_train=500,
    )[0]
    yield from _tested(features, partial(trained.solve, n_tries=1), "50 to 100", quick)


def planner(quick: bool, side: int, model: str) -> Iterator[Row]:
    settings = {
        "model": model,
        "data": f"gridworld:{side}",
        **({**TINY, "n_train": 20} if quick else {}),
    }
    yield {"success": evaluate(fit(parse_settings(settings))[0])["test_success"]}


def embedding(quick: bool, data: str, model: str, fold: int) -> Iterator[Row]:
    """A stratified tenth of MUTAG is held out in turn. FreeSolv keeps its split; the fold is the seed."""
    examples = cached_data("digits" if quick else data, True)
    if examples.kind == "graphs" and examples.classifies:
        graphs = examples.train + examples.test
        parts = list(
            StratifiedKFold(10, shuffle=True, random_state=0).split(
                graphs, [int(g.y) for g in graphs]
            )
        )[fold]
        examples = replace(
            examples, train=[graphs[i] for i in parts[0]], test=[graphs[i] for i in parts[1]]
        )
    scores = evaluate(
        fit(parse_settings({"model": model, "seed": fold, **(TINY if quick else {})}), examples)[0]
    )
    yield {"score": scores.get("test_accuracy", scores["test_loss"] ** 0.5)}
