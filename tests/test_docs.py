"""The examples of the manual run, its links lead somewhere, and the reference is current."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from typer.testing import CliRunner

from docs import reference
from sgnstats.cli import app

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("[dfs]*/**/*.md")])
BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("ignore::Warning:lightning", "ignore:'pin_memory' argument")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    names = {"__name__": __name__}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path(code.split()[1]).write_text(code)
        else:
            for line in code.splitlines():
                result = CliRunner().invoke(app, line.split()[1:], catch_exceptions=False)
                assert result.exit_code == 0, result.output
    plt.close("all")


def test_links():
    links = [
        (page, target)
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([\w./-]+)[#)]", page.read_text("utf-8"))
    ]
    assert links
    assert [
        (page.name, target) for page, target in links if not (page.parent / target).exists()
    ] == []


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.build(), "Run python -m docs.reference"
