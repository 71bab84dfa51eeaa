"""Build docs/api.md from the docstrings: python -m docs.reference"""

import inspect
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import sgnstats as sgn

PAGE = Path(__file__).with_name("api.md")


def _markdown(docstring: str) -> str:
    text = re.sub(r":\w+:`([^`]+)`", r"`\1`", docstring).replace("``", "`")
    text = re.sub(r"^(\w+)\n-{4,}\n", r"**\1**\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^(?!>>>|\.\.\.)(\S.*)\n {4}(?=\S)", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(
        r"^>>>.*",
        lambda example: f"```pycon\n{example[0]}\n```",
        text,
        count=1,
        flags=re.MULTILINE | re.DOTALL,
    )


def _entry(name: str, value: Any, level: int = 3) -> Iterator[str]:
    signature = inspect.signature(value)
    plain = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    yield f"{'#' * level} `{name}`"
    yield f"`{name.split('.')[-1]}{signature.replace(parameters=plain, return_annotation=signature.empty)}`"
    yield _markdown(inspect.getdoc(value) or "")
    if is_dataclass(result := signature.return_annotation):
        yield f"The result has {', '.join(f'`{field.name}`' for field in fields(result))}."
    for method in vars(value) if inspect.isclass(value) else ():
        member = getattr(value, method)
        if not method.startswith("_") and inspect.isfunction(member) and member.__doc__:
            yield from _entry(f"{name}.{method}", member, level + 1)


def _module(module: Any) -> Iterator[str]:
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
    members = {
        name: getattr(module, name)
        for name in getattr(module, "__all__", own)
        if not name.startswith("_")
    }
    entries = [
        part for name, value in members.items() if callable(value) for part in _entry(name, value)
    ]
    yield from [f"## `{module.__name__}`", *entries] if entries else ()
    for value in filter(inspect.ismodule, members.values()):
        yield from _module(value)


def build() -> str:
    parts = [
        "# API reference",
        "Built from the docstrings by `python -m docs.reference`.",
        *_module(sgn),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
