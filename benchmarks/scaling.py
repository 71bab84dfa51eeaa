"""Every public function and command at a small size, a usual one and ten times that.

    python -m benchmarks.scaling [WORD ...]

Each row runs in a process of its own, after one warm call at the small size. The memory is what
the largest call adds to the process at its peak. The laws and shapes are in no other benchmark.
"""

import subprocess
import sys

from benchmarks.timing import header, processor, row

SAMPLE = "x = rng.gamma(3, size=n) / rng.gamma(2.5, size=n)"
SIGNED = "x = rng.laplace(size=n) / rng.gamma(3, size=n)"
VECTORS = "x = rng.logistic(size=(n, 37)) * rng.gamma(1, size=37)"
NET = (
    "import torch; from torch import nn; model = nn.Sequential(nn.Linear(47, 190), nn.GELU(), "
    "nn.LayerNorm(190), nn.Linear(190, 3)); "
    "data, loss = (torch.randn(n, 47), torch.randn(n, 3)), nn.HuberLoss()"
)
NOISE = (
    NET.replace("(n,", "(300,")
    + "; noise = sgn.capture_noise(model, loss, data, batch_size=24, n_draws=n)"
)
KERNEL = (
    "import networkx as nx; g = sgn.graphon; w = g.discretise(lambda u, v: (u + v) / 2.5, n); F = "
    "g.density(nx.cycle_graph(4)) - 0.2 * g.density(nx.path_graph(3))"
)
GRAPH = "import networkx as nx; graph = nx.connected_watts_strogatz_graph(n, 6, 0.3, seed=0)"
FILE = SAMPLE + (
    "; np.savetxt('x.csv', np.column_stack([np.arange(n), x]), '%.9g', ',', "
    "header='step,norm', comments='')"
)
AX = "from matplotlib.figure import Figure; "
VALUES, SIDES = (1000, 10_000, 100_000), (30, 100, 320)  # 320² is ten times 100²


def command(arguments: str) -> str:
    return (
        f"subprocess.run([sys.executable, '-m', 'sgnstats', *f'{arguments}'.split()], check=True, "
        f"capture_output=True)"
    )


# name: (what n counts, its values, the set-up, the call)
JOBS = {
    "tail_index": ("values", VALUES, SAMPLE, "sgn.tail_index(x)"),
    "tail_index, gpd": ("values", VALUES, SAMPLE, "sgn.tail_index(x, 'gpd')"),
    "tail_index, plfit, 99 resamples": (
        "values",
        VALUES,
        SAMPLE,
        "sgn.tail_index(x, 'plfit', n_resamples=99, compare=True)",
    ),
    "stable_index": ("values", VALUES, SIGNED, "sgn.stable_index(x)"),
    "fit, Weibull": ("values", VALUES, SAMPLE, "sgn.fit(x, 'weibull')"),
    "compare_fits": ("values", VALUES, SAMPLE, "sgn.compare_fits(x)"),
    "compare_fits, signed": ("values", VALUES, SIGNED, "sgn.compare_fits(x)"),
    "gaussian_baseline": ("vectors", VALUES, VECTORS, "sgn.gaussian_baseline(x)"),
    "normality_test": ("vectors", VALUES, VECTORS, "sgn.normality_test(x)"),
    "independence_test, 3 variables": (
        "rows",
        (100, 1000, 10_000),
        VECTORS,
        "sgn.independence_test(*x.T[:3])",
    ),
    "analyze": ("values", VALUES, SAMPLE, "sgn.analyze(x)"),
    "plot.qq": ("values", VALUES, AX + SAMPLE, "sgn.plot.qq(x, 'chi2', ax=Figure().subplots())"),
    "plot.overview, saved": (
        "values",
        VALUES,
        SAMPLE + "; a = sgn.analyze(x, n_resamples=0)",
        "sgn.plot.save_figure(sgn.plot.overview(a), 'f')",
    ),
    "capture_noise": (
        "examples",
        VALUES,
        NET,
        "sgn.capture_noise(model, loss, data, batch_size=24)",
    ),
    "NoiseRecorder, to a folder": (
        "measurements",
        (2, 20, 200),
        NET.replace("(n,", "(300,"),
        "r = sgn.NoiseRecorder(model, loss, data, every=1, folder=tempfile.mkdtemp(dir='.')); "
        "[r.step() for _ in range(n)]; r.to_dataset()",
    ),
    "attribute": ("draws", VALUES, NOISE, "sgn.attribute(noise, by={'class': np.arange(300) % 7})"),
    "save and load": ("draws", VALUES, NOISE, "sgn.save(noise, 'n.nc'); sgn.load('n.nc')"),
    "train, ReLU net": (
        "steps",
        (30, 300, 3000),
        "",
        "sgn.train('mlp', width=48, n_steps=n, progress=False)",
    ),
    "graphon.sgd, 100 steps": (
        "vertices",
        SIDES,
        KERNEL,
        "g.sgd(F, w, step_size=0.1, n_steps=100, noise_scale=0.1)",
    ),
    "graphon.capture_noise": ("vertices", SIDES, KERNEL, "g.capture_noise(F, w)"),
    "graphon.gradient_flow": ("vertices", SIDES, KERNEL, "g.gradient_flow(F, w, 1)"),
    "graphon.mckean_vlasov": ("cells", (3, 10, 32), KERNEL, "g.mckean_vlasov(F, w, 1)"),
    "graphon.cut_norm": (
        "vertices",
        SIDES,
        KERNEL + "; w = w - nx.to_numpy_array(g.sample_graph(w, n))",
        "g.cut_norm(w)",
    ),
    "graphon.cut_distance": (
        "vertices",
        SIDES,
        KERNEL + "; graph = g.sample_graph(w, n)",
        "g.cut_distance(w, graph)",
    ),
    "graphon.edge_dropping, 100 steps": (
        "vertices",
        SIDES,
        KERNEL + "; graph = g.sample_graph(w, n)",
        "g.edge_dropping(graph, step_size=0.1, n_steps=100)",
    ),
    "graphon.metropolis, 100,000 steps": (
        "vertices",
        SIDES,
        KERNEL,
        "g.metropolis(g.density(nx.cycle_graph(3)), 0 * w, n_steps=10**5)",
    ),
    "dynamics.reinforced_walk": (
        "steps",
        VALUES,
        "",
        "sgn.dynamics.reinforced_walk(np.sin, [1, 2, 3], 50, n_steps=n)",
    ),
    "dynamics.replicator": (
        "steps",
        VALUES,
        "",
        "sgn.dynamics.replicator(-np.eye(3), [0.2, 0.3, 0.5], 500, n_steps=n)",
    ),
    "dynamics.two_communities": (
        "nodes",
        (100, 1000, 10_000),
        "",
        "sgn.dynamics.two_communities('5-majority', n, 0.4)",
    ),
    "dynamics.on_graph": (
        "nodes",
        (100, 1000, 10_000),
        GRAPH,
        "sgn.dynamics.on_graph('5-majority', graph, n_steps=20 * n)",
    ),
    "dynamics.fixed_points": (
        "dimensions",
        (1, 2, 20),
        "",
        "sgn.dynamics.fixed_points(lambda x: 0.3 - np.tanh(x), [(-2, 2)] * n)",
    ),
    "dynamics.interacting_diffusions": (
        "particles",
        SIDES,
        "",
        "sgn.dynamics.interacting_diffusions(np.arctan, np.zeros((10, n)), step_size=0.01, n_steps=100)",
    ),
    "algorithms.solve, greedy": (
        "nodes",
        VALUES,
        GRAPH,
        "sgn.algorithms.solve('max-cut', graph, 'greedy')",
    ),
    "Solver.solve, dad": (
        "nodes",
        (100, 1000, 10_000),
        GRAPH
        + "; s = sgn.algorithms.Solver.load(sgn.train('dad', n_steps=0, n_train=8, n_draws=20))",
        "s.solve(graph)",
    ),
    "sgnstats analyze": ("rows", VALUES, FILE, command("analyze x.csv")),
    "sgnstats run": (
        "draws",
        (100, 1000, 10_000),
        "",
        command("run --model gcn --n-draws {n} --out {tempfile.mkdtemp(dir=chr(46))}"),
    ),
    "sgnstats report": (
        "draws",
        VALUES,
        NOISE + "; sgn.save(noise, (d := tempfile.mkdtemp(dir='.')) + '/n.nc')",
        command("report {d}"),
    ),
}
PROGRAM = """
import os, re, resource, subprocess, sys, tempfile, time, warnings, numpy as np, sgnstats as sgn
warnings.simplefilter("ignore")
rng, scratch = np.random.default_rng(0), tempfile.TemporaryDirectory()
os.chdir(scratch.name)
status = lambda key: int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
for n in {sizes}:
    {set_up}
    open("/proc/self/clear_refs", "w").write("5")
    before, start = status("VmRSS"), time.perf_counter()
    {call}
    print(time.perf_counter() - start, end=" ")
child = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print((child if {is_command} else status("VmHWM") - before) / 1000)
"""


def main() -> None:
    print(processor(), end="\n\n")
    header("Call", "Sizes", "Small (s)", "Usual (s)", "Ten times (s)", "Memory (MB)")
    for name, (unit, sizes, set_up, call) in JOBS.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            is_command = name.startswith("sgnstats")
            code = PROGRAM.format(
                sizes=sizes[: not is_command] + sizes,
                set_up=set_up or "pass",
                call=call,
                is_command=is_command,
            )
            *seconds, megabytes = map(
                float, subprocess.check_output([sys.executable, "-c", code], text=True).split()[-4:]
            )
            row(
                [
                    f"`{name}`",
                    f"{' / '.join(f'{n:,}' for n in sizes)} {unit}",
                    *(f"{s:.2g}" for s in seconds),
                    round(megabytes),
                ]
            )


if __name__ == "__main__":
    main()
