"""``sgnstats chaos``: from families of checkpoints to a record, text and figures."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgnstats._text import printable_table
from sgnstats._version import __version__
from sgnstats.experiment.checkpoints import Checkpoint, Family
from sgnstats.report.chaos import effect_table, notes, rate_table, sentences
from sgnstats.stats.chaos.api import ChaosTest, chaos_test
from sgnstats.stats.chaos.rate import ChaosRate, chaos_rate
from sgnstats.stats.results import plain
from sgnstats.store.atomic import write_text
from sgnstats.store.export import cell

CHAOS_VERSION = 1


@dataclass(frozen=True)
class Finding:
    family: Family
    tests: dict[int | None, ChaosTest]  # by width, in rising order, of its replicas together
    rate: ChaosRate | None

    @property
    def widest(self) -> ChaosTest:
        return list(self.tests.values())[-1]


def examine(family: Family, increments: bool, seed: int) -> Finding:
    def test(replicas: list[Checkpoint], n_resamples: int = 999) -> ChaosTest:
        starts = [replica.start for replica in replicas if replica.start is not None]
        if increments and not starts:
            raise ValueError("--increments needs the weights before training, as --initial.")
        try:
            return chaos_test(
                [replica.matrices for replica in replicas],
                initial=starts or None,
                increments=increments,
                n_resamples=n_resamples,
                rng=seed,
            )
        except ValueError as error:
            raise ValueError(f"{replicas[0].path}: {error}") from None

    tests = {width: test(replicas) for width, replicas in family.by_width.items()}
    if len(tests) == 1:
        return Finding(family, tests, None)
    seeds: dict[Any, list[ChaosTest]] = {
        width: [tests[width]] if len(replicas) == 1 else [test([one], 1) for one in replicas]
        for width, replicas in family.by_width.items()
    }
    return Finding(family, tests, chaos_rate(seeds))


def as_record(findings: list[Finding], seed: int) -> dict[str, Any]:
    """The top level repeats the widest nets' test; of several families, the strongest one's."""
    lead = min(findings, key=lambda f: (f.widest.pvalue, -f.widest.statistic))
    return {
        "sgnstats_chaos": CHAOS_VERSION,
        "sgnstats_version": __version__,
        "seed": seed,
        **plain(lead.widest),
        "pvalue": min(1.0, lead.widest.pvalue * len(findings)),  # Bonferroni's correction
        "rate": plain(lead.rate),
        "families": [_family_record(finding) for finding in findings],
    }


def _family_record(finding: Finding) -> dict[str, Any]:
    widths = []
    for width, replicas in finding.family.by_width.items():
        files = list(dict.fromkeys(replica.path.name for replica in replicas))
        test = plain(finding.tests[width])
        widths.append({"width": width, "n_replicas": len(replicas), "files": files, **test})
    return {"title": finding.family.title, "widths": widths, "rate": plain(finding.rate)}


def as_json(record: dict[str, Any]) -> str:
    return json.dumps(record, indent=2, allow_nan=False)


def as_text(record: dict[str, Any]) -> str:
    blocks = []
    for family in record["families"]:
        tables = [effect_table(family), *([rate_table(family)] if family["rate"] else [])]
        blocks.append(family["title"])
        for table in tables:
            blocks.append(printable_table(table.astype(object).map(cell)).to_string(index=False))
        blocks.append("\n".join([*sentences(family), *(f"Note: {n}" for n in notes(family))]))
    return "\n\n".join(blocks)


def write(findings: list[Finding], record: dict[str, Any], folder: Path, venue: str) -> list[Path]:
    """The record and its figures, named by their content so that no earlier one is replaced."""
    from sgnstats.plot import save_figure
    from sgnstats.plot.chaos import effects_figure, rate_figure

    text = as_json(record)
    stem = folder / f"chaos-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    files = []
    for number, finding in enumerate(findings, 1):
        files += save_figure(effects_figure(finding.widest, venue), f"{stem}-{number}-effects")
        if finding.rate is not None:
            files += save_figure(rate_figure(finding.rate, venue), f"{stem}-{number}-rate")
    return [*files, write_text(f"{stem}.json", text + "\n")]
