"""A TOML file and flags, as the settings of one or several runs."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sgnstats._checks import choice
from sgnstats.workloads.settings import Settings, parse_settings

DEFAULT_FOLDER = Path("sgnstats-results")
_MAX_BYTES = 1e6


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is too large to be a configuration (the limit is 1 MB).")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None


def configure(path: Path | None, flags: Mapping[str, Any]) -> tuple[list[Settings], Path]:
    """One run per model, and the output folder. Flags win; paths in a file start from the file."""
    values = (
        {} if path is None else {k.lower().replace("-", "_"): v for k, v in read_toml(path).items()}
    )
    for key, value in values.items():
        choice("setting", key, [*Settings.model_fields, "out"])
        if path and isinstance(value, str) and (key == "out" or value.lower().endswith(".npz")):
            values[key] = str(path.parent / Path(value).expanduser())
    values.update({key: value for key, value in flags.items() if value is not None})
    folder, models = values.pop("out", DEFAULT_FOLDER), values.pop("model", None)
    if not isinstance(folder, str | Path):
        raise ValueError(f"out must be the path of a folder, got {folder!r}.")
    if not models:
        from sgnstats.workloads.datasets import holds_graphs

        models = ["gcn", "gin"] if holds_graphs(parse_settings(values).data) else ["mlp"]
    runs = [
        parse_settings({**values, "model": m})
        for m in (models if isinstance(models, list) else [models])
    ]
    return list(dict.fromkeys(runs)), Path(folder)
