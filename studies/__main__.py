"""Run a study, store its results, and draw its figures."""

import argparse
import tempfile
import time
from importlib import import_module
from pathlib import Path

import pandas as pd

import sgnstats as sgn
from sgnstats._text import spell_standard_streams
from sgnstats.stats.results import brief
from sgnstats.store.export import write_csv

HOME = Path(__file__).parent
NAMES = sorted(path.parent.name for path in HOME.glob("*/study.py"))


def main(arguments: list[str] | None = None) -> Path:
    parser = argparse.ArgumentParser("python -m studies", description=__doc__)
    parser.add_argument("name", choices=NAMES)
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        "--quick", action="store_true", help="a tiny version on embedded data, in a scratch folder"
    )
    how.add_argument("--redraw", action="store_true", help="only draw, from the stored results")
    parser.add_argument("--out", type=Path, help="write everything here, not into the checkout")
    parser.add_argument("--venue", default="icml", choices=["icml", "neurips", "iclr", "jmlr"])
    options = parser.parse_args(arguments)
    study, start = import_module(f"studies.{options.name}.study"), time.perf_counter()
    out = options.out or (
        Path(tempfile.mkdtemp(prefix="sgnstats-study-")) if options.quick else None
    )
    folder = HOME / options.name if options.redraw or not out else out
    if not options.redraw:
        table, datasets = study.run(options.quick)
        write_csv(table, folder / "results.csv", digits=6)
        for name, dataset in datasets.items():
            sgn.save(dataset, folder / f"{name}.nc")
    # Figures and summaries always come from the files, so a redraw gives the same.
    table = pd.read_csv(folder / "results.csv")
    datasets = {path.stem: sgn.load(path) for path in sorted(folder.glob("*.nc"))}
    with sgn.plot.paper(options.venue):
        for name, figure in study.draw(table, datasets, options.venue):
            print("Wrote", sgn.plot.save_figure(figure, (out or HOME.parent / "figures") / name)[0])
    for summary in study.summarise(table):
        text = summary if isinstance(summary, str) else summary.to_string(float_format=brief)
        print(f"\n{text}")
    print(f"\nResults are in {folder} ({time.perf_counter() - start:.0f} s).")
    return folder


if __name__ == "__main__":
    spell_standard_streams()
    main()
