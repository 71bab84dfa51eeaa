"""What a training script prints: ``iter 7 grad_norm=1.2``, with other lines in between."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sgnstats.store.logs import names, text
from sgnstats.store.logs.batches import Records, Table, from_records
from sgnstats.store.logs.cells import unwrap

_UNNAMED = "unnamed number"
_PROGRESS_BAR = re.compile(r"\d \[[\d:]+<[^,\]]*,[^,\]]*,(?P<postfix>.*)\]")
_FAIRSEQ_EPOCH = re.compile(r'\| train \| (epoch \d+ \||\{"epoch")')
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_NUMBER = r"[-+−]?(?:(?:\d(?:[\d.,]*\d)?(?:\.(?=e))?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_FIELD = re.compile(
    rf"""(?<![\w./-])(?:
        (?P<name>
            # Words before a name are part of it only if they qualify it: not INFO.
            (?-i:(?!info|warning)[a-z][a-z\d]{{2,}}\ (?=grad))?
            (?:(?:grad|gradient|max|maximum|min|mean|avg|average|median|smoothed|total|global|l2
                |params?|parameter|weights?|clip|clipped|eval|val|learning)\ )*
            [a-z_][\w./-]*(?:\ ?\([a-z][\w\ -]*\)|\ (?:before|after)\ clip\w*)?
        )['"]?
        (?:
            (?:\s*[=:]\s*|\ +)['"]?(?:\[(?=\ *\d+[/\]]))?\ *
            (?P<number>{_NUMBER})(?![\w.,:-]?\d|[a-z_])
            | =['"]?(?P<word>[^\s,;|'"]+)
        )
        | (?P<unnamed>\d+\.\d+)
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_ASSIGNMENT = re.compile(rf"""(?<![\w-])[a-z_][\w./]*['"]? ?[=:] *['"]?{_NUMBER}""", re.IGNORECASE)
# A number that fills a cell, or two numbers side by side at the end.
_BARE_NUMBER = re.compile(
    rf'(^|[,;\t|])[ "]*{_NUMBER}[ "]*([,;\t|]|$)|(^|\s){_NUMBER}\s+{_NUMBER}\s*$', re.IGNORECASE
)


def is_printed(path: Path, head: list[str], tail: list[str]) -> bool:
    """Whether the numbers have their names beside them, and not in a header."""
    body = [_plain(line) for line in tail[len(tail) // 2 :] if re.search(r"\d", line)]
    prose = [line for line in body if not _BARE_NUMBER.search(line)]
    # A label such as lr=0.1 in a table's cell repeats, and a measurement does not.
    if len(set(_ASSIGNMENT.findall("\n".join(prose)))) > max(2, len(body) / 2):
        return True
    if "value" in head[0].lower().split() and not _ASSIGNMENT.search(head[0]):
        return False  # a long table, whose rows may read "grad_norm 1.2"
    n_norms = 0
    for _, chunk in text.chunks(path):
        if not re.search(r"norm['\"]?[ =:]", chunk.lower()):
            continue
        for line in chunk.split("\n"):
            n_norms += bool(names.gradient_norms(list(_fields(line))))
            if n_norms > 2:  # more than a title would hold
                return True
    return False


def read_printed(path: Path) -> Table:
    return replace(from_records(lambda: _records(path), "line"), is_printed=True)


def _records(path: Path) -> Iterator[Records]:
    last_postfix = ""
    for first, chunk in text.chunks(path):
        records = {}
        for number, line in text.numbered_lines(first, chunk):
            if bar := _PROGRESS_BAR.search(line):
                if bar["postfix"] == last_postfix:
                    continue  # tqdm has drawn the same values again
                last_postfix = bar["postfix"]
            if fields := _fields(line):
                records[number] = _of_epoch(fields) if _FAIRSEQ_EPOCH.search(line) else fields
        yield list(records), list(records.values())


def _of_epoch(fields: dict[str, str]) -> dict[str, str]:
    """fairseq prints an epoch's mean norm under the name of a step's norm."""
    return {name.replace("gnorm", "gnorm_epoch"): value for name, value in fields.items()}


def _plain(line: str) -> str:
    return unwrap(_COLOUR.sub("", line))


def _fields(line: str) -> dict[str, str]:
    """The values by name. Names that a line repeats are numbered by their place in it."""
    found = [
        (name or _UNNAMED, number or word or unnamed)
        for name, number, word, unnamed in _FIELD.findall(_plain(line))
    ]
    fields = dict(found)
    if len(fields) == len(found):
        return fields
    counts = Counter(name for name, _ in found)
    return {
        name if counts[name] == 1 else f"{name} #{place}": value
        for place, (name, value) in enumerate(found, 1)
    }
