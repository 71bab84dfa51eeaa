"""The instrumented trainer: ordinary training, with the noise measured at chosen steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xarray as xr
from rich.console import Console
from rich.progress import track
from torch import Tensor

from sgnstats.capture import capture_noise
from sgnstats.capture.batches import draw_batches
from sgnstats.capture.sources import Source, as_source
from sgnstats.capture.state import RandomState, resolve_device, seed_globals
from sgnstats.store.schema import stack_steps
from sgnstats.workloads.catalogue import Workload, build
from sgnstats.workloads.examples import Examples
from sgnstats.workloads.settings import Settings, parse_settings

_SPECTRUM_UP_TO = 2000  # examples; the Gaussian baseline needs the spectrum
_BLOCK = 1000  # steps whose batches are drawn, and whose losses are checked, at a time


def train(
    model: str = "gcn", data: str | None = None, *, progress: bool = True, **settings: Any
) -> xr.Dataset:
    """Train a named model on named data, and measure its gradient noise along the way.

    The keywords are those of a run's TOML file. The result has a leading ``step`` dimension, the
    loss and accuracy, and the full settings as JSON in ``attrs["config"]``.

    >>> noise = train("mlp", "digits", width=16, n_steps=20, n_draws=50, progress=False)
    >>> noise["norm"].shape, noise["step"].values.tolist()
    ((3, 50), [0, 10, 20])
    """
    named = {"model": model} if data is None else {"model": model, "data": data}
    return noise_of(parse_settings({**named, **settings}), progress=progress)


def noise_of(settings: Settings, *, progress: bool = False) -> xr.Dataset:
    if settings.model == "graphon":  # projected SGD on one matrix, not a network
        from sgnstats.workloads.mantel import run_mantel

        return run_mantel(settings)
    return run_workload(settings, progress=progress)[0]


def run_workload(
    settings: Settings, examples: Examples | None = None, *, progress: bool = False
) -> tuple[xr.Dataset, Workload]:
    """The noise and the trained workload. ``examples`` stands in for ``settings.data``."""
    device = resolve_device(settings.device)
    state = RandomState(device)
    try:
        seed_globals(device, settings.seed)
        workload = build(settings, examples)
        workload.model.to(device)
        with torch.enable_grad():
            return _train(workload, progress), workload
    finally:
        state.restore()


def _optimizer(workload: Workload) -> torch.optim.Optimizer:
    s = workload.settings
    options: dict[str, Any] = {"lr": s.learning_rate, "weight_decay": s.weight_decay, "fused": True}
    if s.optimizer == "adam":
        return torch.optim.Adam(workload.model.parameters(), **options)
    return torch.optim.SGD(
        workload.model.parameters(), momentum=0.9 * (s.optimizer == "momentum"), **options
    )


def _batches(source: Source, s: Settings) -> Iterator[Tensor]:
    """Training draws its batches from the same law whose noise is measured."""
    rng = np.random.default_rng([s.seed, 3])
    while True:
        block = draw_batches(len(source), s.batch_size or 0, _BLOCK, replace=s.replace, rng=rng)
        yield from torch.as_tensor(block, device=source.index_device).long()


def _scores(workload: Workload, output: Tensor, target: Tensor, loss: Tensor) -> Tensor:
    hits = (output.argmax(1) == target).float().mean() if workload.examples.classifies else loss
    return torch.stack([loss, hits]).detach()


@torch.no_grad()
def _evaluate(workload: Workload, source: Source) -> list[float]:
    """Loss and accuracy over all of ``source``."""
    workload.model.eval()
    total = []
    for positions in torch.arange(len(source), device=source.index_device).split(
        len(source) if source.one_graph else 2048
    ):
        output, target = source.forward(workload.model, source.fetch(positions))
        total.append(
            _scores(workload, output, target, workload.loss_fn(output, target)) * len(positions)
        )
    workload.model.train()
    return (torch.stack(total).sum(0) / len(source)).tolist()


def _measure(workload: Workload, sources: dict[str, Source]) -> xr.Dataset:
    s, n = workload.settings, len(sources["train"])
    small = n <= _SPECTRUM_UP_TO and s.method in ("auto", "gram") and not s.dropout
    noise = capture_noise(
        workload.model,
        workload.loss_fn,
        workload.examples.train,
        batch_size=s.batch_size,
        n_draws=s.n_draws,
        replace=s.replace,
        rng=s.seed,
        method=s.method,
        spectrum=True if small else None,
        n_projections=s.n_projections,
        coordinates=s.coordinates,
        memory_budget=s.memory_budget,
        distributed=False,
    )
    for part, source in sources.items():
        noise[f"{part}_loss"], accuracy = _evaluate(workload, source)
        if workload.examples.classifies:
            noise[f"{part}_accuracy"] = accuracy
    return noise


def _train(workload: Workload, progress: bool) -> xr.Dataset:
    s, model, examples = workload.settings, workload.model, workload.examples
    like, n_steps, moments = next(model.parameters()), s.n_steps or 0, set(s.measure_at or ())
    parts = {"train": examples.train, "test": examples.test}
    sources = {
        k: as_source(v, like, None, int(s.memory_budget)) for k, v in parts.items() if v is not None
    }
    optimizer, source = _optimizer(workload), sources["train"]
    batches, log, captures = _batches(source, s), like.new_zeros(n_steps, 2), {}
    console, title = Console(stderr=True), f"{s.model} on {examples.title}"
    hidden = not (progress and (console.is_terminal or console.is_jupyter))
    for step in track(
        range(n_steps + 1),
        title.replace("[", r"\["),
        console=console,
        transient=True,
        disable=hidden,
    ):
        if (step in moments or step % _BLOCK == 0 or step == n_steps) and not bool(
            log[:step].isfinite().all()
        ):
            first = int(log[:step, 0].isfinite().cumprod(0).sum())
            raise ValueError(
                f"Training diverged at step {first}. Lower learning_rate from {s.learning_rate}."
            )
        if step in moments:
            captures[step] = _measure(workload, sources)
        if step < n_steps:
            output, target = source.forward(model, source.fetch(next(batches)))
            loss = workload.loss_fn(output, target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log[step] = _scores(workload, output, target, loss)
    noise, history = stack_steps(captures), log.cpu().numpy()
    noise["batch_loss"] = "training_step", history[:, 0]
    if examples.classifies:
        noise["batch_accuracy"] = "training_step", history[:, 1]
    return noise.assign_attrs(model=s.model, data=examples.title, config=s.model_dump_json())
