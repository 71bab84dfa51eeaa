"""One run from settings to files: noise, tables and the QQ grid."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import xarray as xr

from sgnstats._version import __version__
from sgnstats.analysis import Analysis, analyze
from sgnstats.plot import figures, save_figure
from sgnstats.store.atomic import atomic_path
from sgnstats.store.netcdf import load, save
from sgnstats.workloads.settings import Settings


@dataclass(frozen=True)
class Run:
    title: str
    noise: xr.Dataset
    analysis: Analysis
    files: list[Path]
    reused: bool


def run_name(settings: Settings) -> str:
    """Other settings or other data give another name, so a used folder loses nothing."""
    digest = hashlib.sha256((settings.model_dump_json() + __version__).encode())
    if settings.data.lower().endswith(".npz"):
        with Path(settings.data).expanduser().open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    data = re.sub(r"[^\w-]+", "-", Path(settings.data).stem.lower())[:40]
    return f"{settings.model}-{data}-{digest.hexdigest()[:8]}"


def run(settings: Settings, folder: Path, *, progress: bool = True) -> Run:
    """Train and measure, unless the folder already holds this run; then analyse and draw."""
    name = run_name(settings)
    path = folder / f"{name}.nc"
    reused = path.exists()
    if reused:
        noise = load(path)
    else:
        from sgnstats.workloads.trainer import run_workload

        folder.mkdir(parents=True, exist_ok=True)  # fail before the training, not after it
        noise = run_workload(settings, progress=progress)[0]
        save(noise, path)
    analysis = analyze(noise, families=figures.FAMILIES, rng=settings.seed)
    model = {"mlp": "ReLU net", "lenet": "LeNet"}.get(
        settings.model, settings.model.upper().replace("-LEE", " (Lee et al.)")
    )
    title = f"{model} on {noise.attrs['data']}, batches of {noise.attrs['batch_size']}"
    grid = save_figure(figures.qq_grid(analysis, title=title), folder / f"{name}-qq")
    return Run(title, noise, analysis, [path, *grid, _write_json(analysis, folder / name)], reused)


def _write_json(analysis: Analysis, stem: Path) -> Path:
    path = Path(f"{stem}.json")
    with atomic_path(path) as temporary:
        temporary.write_text(analysis.to_json() + "\n", encoding="utf-8")
    return path


def write_analysis(analysis: Analysis, stem: Path) -> list[Path]:
    """The JSON, the overview and, with several stages, the QQ grid."""
    files = [_write_json(analysis, stem), *save_figure(figures.overview(analysis), stem)]
    return files + (save_figure(figures.qq_grid(analysis), f"{stem}-qq") if analysis.stages else [])
