"""The readers of training logs, beside pandas on the same files.

python -m benchmarks.logs [SECTION ...]
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.timing import header, row, run_sections

COLUMNS = ("File", "Size (MB)", "Values", "sgnstats (s)", "pandas (s)", "Peak memory (MB)")
SCRIPT = """
import pathlib, sys, time, pandas
from sgnstats.store.samples import read_sample
path = pathlib.Path(sys.argv[1])
start = time.process_time()
{job}
print(time.process_time() - start, pathlib.Path("/proc/self/status").read_text())
"""


def measure(job: str, path: Path) -> tuple[float, int]:
    """The processor seconds of a job, and the peak megabytes of its own process (Linux)."""
    command = [sys.executable, "-c", SCRIPT.format(job=job), str(path)]
    output = subprocess.check_output(command, text=True)
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", output)
    return float(output.split()[0]), round(int(kilobytes) * 1024 / 1e6)


def compare(title: str, first_line: str, template: str, n_rows: int, peer: str | None) -> None:
    """``template`` is a line with % fields for the step and the norm."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.txt")
        with path.open("w") as file:
            file.write(first_line)
            file.writelines(lines(template, n_rows))
        seconds, peak = measure(f"assert len(read_sample(path)[0]) == {n_rows}", path)
        peer_seconds = measure(peer, path)[0] if peer else "none"
        row([title, round(path.stat().st_size / 1e6), f"{n_rows:,}", seconds, peer_seconds, peak])


def lines(template: str, n_rows: int) -> Iterable[str]:
    norms = np.random.default_rng(0).lognormal(size=n_rows).tolist()
    return (template % (step, norm) for step, norm in enumerate(norms))


def delimited() -> None:
    peer = "pandas.read_csv(path)"
    others = "".join(f",metric{j}" for j in range(99))
    header(*COLUMNS)
    compare("CSV of 2 columns", "step,grad_norm\n", "%d,%.6f\n", 4_000_000, peer)
    compare("The same, quoted", '"step","grad_norm"\n', '"%d","%.6f"\n', 4_000_000, peer)
    wide_row = "%d,%.6f" + ",0.123456" * 99 + "\n"
    compare("CSV of 101 columns", f"step,grad_norm{others}\n", wide_row, 74_000, peer)


def records() -> None:
    record = '{"step": %d, "loss": 2.345678, "lr": 0.0003, "grad_norm": %.6f}\n'
    printed = "step %d | loss: 2.345678 | lr: 0.0003 | grad norm: %.6f\n"
    header(*COLUMNS)
    compare("JSON Lines of 4 keys", "", record, 1_000_000, "pandas.read_json(path, lines=True)")
    compare("Printed lines of 4 values", "", printed, 200_000, None)


if __name__ == "__main__":
    run_sections(__doc__, delimited, records)
