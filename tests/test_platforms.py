"""Machines without a home folder, streams that are not UTF-8, and what Windows and macOS do."""

import ast
import io
import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import sgnstats as sgn
from sgnstats import _compiled, _folders, cli
from sgnstats._text import printable, printable_table
from sgnstats.experiment.checkpoints import read_families
from sgnstats.store import atomic
from sgnstats.store.logs.events import is_event_file
from sgnstats.workloads import files

PACKAGE = Path(sgn.__file__).parent
WITHOUT_A_USER = """
import importlib, pkgutil, pwd, sys
def no_entry(uid):
    raise KeyError(uid)
pwd.getpwuid = no_entry
import sgnstats.cli
try:
    sgnstats.cli.main()
finally:
    for module in pkgutil.iter_modules(sgnstats.__path__, "sgnstats."):
        importlib.import_module(module.name)
    print(sgnstats.__file__)
"""


def stream(encoding):
    return io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)


@pytest.fixture
def homeless(monkeypatch, tmp_path):
    """No HOME, and no entry in the password database."""
    pwd = pytest.importorskip("pwd")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    kept = {name: os.environ[name] for name in ("PATH", "OMP_NUM_THREADS") if name in os.environ}
    monkeypatch.setattr(os, "environ", kept)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("model", "home"),
    [("graphon", None), pytest.param("gcn", "/dev/null/home", marks=pytest.mark.slow)],
)
def test_a_run_from_a_read_only_install_without_a_home_into_an_ascii_pipe(tmp_path, model, home):
    """Permissions do not bind root, so a file stands where each cache folder would be made."""
    pytest.importorskip("pwd")
    copy = shutil.copytree(
        PACKAGE, tmp_path / "install/sgnstats", ignore=shutil.ignore_patterns("__pycache__")
    )
    for module in list(copy.rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    (tmp_path / "work").mkdir()
    environment = {
        "PYTHONPATH": str(copy.parent),
        "PYTHONIOENCODING": "ascii",
        "OMP_NUM_THREADS": "1",
        **({"HOME": home} if home else {}),
    }
    arguments = f"run --model {model} --width 8 --n-steps 0 --n-draws 100".split()
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_USER, *arguments],
        cwd=tmp_path / "work",
        env=environment,
        capture_output=True,
        encoding="ascii",
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert str(copy) in result.stdout
    assert os.listdir(tmp_path / "work") == ["sgnstats-results"]
    assert "p <= 0.05" in " ".join(result.stdout.split())
    assert "p, chi^2 (norm)" in result.stdout
    assert len({len(line) for line in result.stdout.splitlines() if line[:1] == "|"}) == 1


def test_a_kernel_is_cached_where_it_can_be_and_runs_where_it_cannot(tmp_path, monkeypatch):
    def kernel(folder):
        source = folder / "kernel.py"
        source.write_bytes(b"def double(x): return 2 * x")
        names = {"__name__": __name__}
        exec(compile(source.read_bytes(), source, "exec"), names)
        return _compiled.compiled()(names["double"])

    monkeypatch.setattr(_compiled.numba.config, "CACHE_DIR", "")
    (tmp_path / "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "__pycache__"))
    uncached = kernel(tmp_path)
    assert (uncached.stats.cache_path, uncached(2)) == (None, 4)
    (tmp_path / "__pycache__").unlink()
    assert kernel(tmp_path).stats.cache_path == str(tmp_path / "__pycache__")


@pytest.mark.usefixtures("homeless")
@pytest.mark.parametrize("home", [None, "/dev/null/home"])
def test_data_is_fetched_without_a_cache_folder(tmp_path, home):
    def download(root):
        (root / "set").mkdir()
        (root / "set/part").touch()

    os.environ.update({"HOME": home} if home else {})
    root = files.locate("set", ["part"], download)
    assert (root, files.locate("set", ["part"], None)) == (_folders.scratch_folder(),) * 2
    shutil.rmtree(root / "set")
    assert not os.listdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"Put part into \$SGNSTATS_DATA.set\."):
        files.locate("set", ["part"], None)


@pytest.mark.usefixtures("homeless")
def test_a_cache_that_cannot_be_written_to_is_still_read(tmp_path, monkeypatch):
    def refuse(**_):
        raise PermissionError

    (tmp_path / "set").mkdir()
    (tmp_path / "set/part").touch()
    monkeypatch.setattr(files, "user_cache_path", lambda name: tmp_path)
    assert files.roots() == [tmp_path]
    monkeypatch.setattr(files.tempfile, "TemporaryFile", refuse)
    assert files.roots() == [tmp_path, _folders.scratch_folder()]
    assert files.locate("set", ["part"], None) == tmp_path


@pytest.mark.usefixtures("homeless")
def test_libraries_are_lent_folders_only_where_they_lack_them(tmp_path):
    before = dict(os.environ)
    _folders.lend_folders_to_libraries()
    assert os.environ.keys() - before.keys() == {"MPLCONFIGDIR", "TORCHINDUCTOR_CACHE_DIR"}
    os.environ.clear()
    os.environ.update(HOME=str(tmp_path), USER="someone")
    _folders.lend_folders_to_libraries()
    assert os.environ.keys() == {"HOME", "USER"}


@pytest.mark.usefixtures("homeless")
@pytest.mark.parametrize("arguments", [["--data", "~/mine.npz"], ["job.toml"]])
def test_a_tilde_without_a_home_is_one_line(cli, arguments):
    Path("job.toml").write_bytes(b"out = '~/results'")
    assert cli("run", *arguments).stderr.startswith("Error: The home folder in ~/")


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("utf-8", "α ≤ −2 × 10⁻⁴; χ², Σ, λ, gᵢ, Barabási, 損"),
        ("cp1252", "alpha <= -2 × 10^-4; chi², Sigma, lambda, g_i, Barabási, \\u640d"),
        ("ascii", "alpha <= -2 x 10^-4; chi^2, Sigma, lambda, g_i, Barabasi, \\u640d"),
    ],
)
def test_what_a_stream_lacks_is_spelled(encoding, expected):
    assert printable("α ≤ −2 × 10⁻⁴; χ², Σ, λ, gᵢ, Barabási, 損", stream(encoding)) == expected


def test_every_message_has_a_spelling_and_every_text_file_an_encoding():
    pipe = stream("ascii")
    unspelled = set()
    without_encoding = []
    for path in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                text = node.value if isinstance(node.value, str) else ""
                unspelled |= {c for c in text if not c.isascii() and "\\" in printable(c, pipe)}
            elif isinstance(node, ast.Call) and opens_text_by_locale(node):
                without_encoding.append(f"{path.name}:{node.lineno}")
    assert (unspelled - set("\udc80\udcff"), without_encoding) == (set(), [])


def opens_text_by_locale(call):
    name = ast.unparse(call.func) if isinstance(call.func, ast.Name | ast.Attribute) else ""
    is_file_call = name == "open" or name.endswith((".open", ".read_text", ".write_text"))
    modes = [argument.value for argument in call.args if isinstance(argument, ast.Constant)]
    is_binary = name == "os.open" or any("b" in str(mode) for mode in modes)
    return is_file_call and not is_binary and "encoding" not in [k.arg for k in call.keywords]


def test_a_spelled_table_is_aligned_and_keeps_its_numbers(monkeypatch):
    table = pd.DataFrame(
        {"layer": ["α", "plain"], "step": [1, 2], "shape": ["2 × 2", None], "σ": [0.25, np.nan]}
    ).set_index(["layer", "step"])
    table["count"] = pd.array([3, None], "Int64")
    assert printable_table(table).to_string() == table.to_string()
    monkeypatch.setattr(sys, "stdout", stream("ascii"))
    expected = table.rename(index={"α": "alpha"}, columns={"σ": "sigma"}).replace("2 × 2", "2 x 2")
    assert printable_table(table).to_string() == expected.to_string()


def test_results_print_to_an_ascii_stream(monkeypatch, rng):
    monkeypatch.setattr(sys, "stdout", stream("ascii"))
    weights = {name: rng.normal(size=(8, 8)) for name in ("α", "β")}
    print(sgn.chaos_test(weights, n_resamples=9, rng=0))
    print(sgn.analyze({"η = 1": rng.lognormal(size=30)}, families=["lognormal"], rng=0))
    printed = sys.stdout.buffer.getvalue().decode()
    assert all(text in printed for text in ("beta", "8 x 8", "Verdict at run eta = 1"))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the whole program, and returns its stdout and stderr as ASCII streams took them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(cli, "lend_folders_to_libraries", lambda: None)

    def run(*arguments):
        streams = {"stdout": stream("ascii"), "stderr": stream("ascii")}
        with monkeypatch.context() as patch:
            for name, value in {**streams, "argv": ["sgnstats", *arguments]}.items():
                patch.setattr(sys, name, value)
            patch.setattr(sys, "excepthook", sys.excepthook)
            with pytest.raises(SystemExit):
                cli.main()
        return [written.buffer.getvalue().decode() for written in streams.values()]

    return run


def test_commands_print_to_ascii_streams(command, rng):
    assert "mps" in command("run", "--help")[0]
    assert "gridworld (8 x 8)" in command("run", "--model", "vin", "--data", "other")[1]
    np.savez("α.npz", **{name: rng.normal(size=(8, 8)) for name in ("β", "b")})
    title, table, *_ = command("chaos", "α.npz")[0].split("\n\n")
    assert (title, len(set(map(len, table.splitlines())))) == ("alpha.npz", 1)
    assert json.loads(command("chaos", "α.npz", "--json")[0])["families"][0]["title"] == "α.npz"


def test_a_name_that_the_locale_could_not_decode_keeps_its_bytes(command, tmp_path):
    name = "é".encode().decode("ascii", "surrogateescape")
    assert command("analyze", f"{name}.csv")[1].startswith("Error: é.csv: No such file")
    assert atomic.write_text(tmp_path / "page", f"{name}\n").read_bytes() == "é\n".encode()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_with_such_a_name_gets_a_report(command, rng):
    np.save("norms\udce9.npy", rng.lognormal(size=30))
    assert "report.html" in command("analyze", "norms\udce9.npy", "--out", "out")[1]


def test_on_windows_a_file_that_is_open_elsewhere_is_waited_for(tmp_path, monkeypatch):
    refusals = []
    replace = Path.replace

    def refusing(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    path = tmp_path / "results.csv"
    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr(atomic, "_WAITS", [0] * 3)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        refusals += [PermissionError] * 2
        atomic.write_text(path, "first")
        refusals += [PermissionError] * 3
        with pytest.raises(PermissionError, match=r"close it there: .*results\.csv"):
            atomic.write_text(path, "second")
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"first", ["results.csv"])


def test_the_files_that_macos_adds_are_not_read(tmp_path, rng):
    save_file({"weight": rng.normal(size=(8, 8))}, tmp_path / "model.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"\x00\x05\x16\x07")
    (family,) = read_families([tmp_path], [], None, [])
    assert list(family.by_width[None][0].matrices) == ["weight"]
    assert not is_event_file(tmp_path / "._events.out.tfevents.1.host")
