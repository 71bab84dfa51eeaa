import json
import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import sgnstats as sgn
from sgnstats.experiment.folder import write_report
from sgnstats.store.export import latex
from sgnstats.store.schema import noise_dataset

NAME = "=1+1 <script>document.title='run'<script> 5% a_b"


def noise(norm):
    return noise_dataset({"norm": norm, "layer_norm": norm[:, None]}, {"layer": [NAME]}, {})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("report")
    sgn.save(noise(np.random.default_rng(0).pareto(1, 500) + 1), home / f"{NAME}.nc")
    (home / "broken.nc").write_text("not netCDF")
    (home / f"{NAME}.json").write_text('"my own notes"')
    write_report(home)
    return home


def test_names_stay_text_and_other_files_stay_whole(folder):
    page = (folder / "report.html").read_text()
    assert "<script" not in page
    assert "http" not in page.replace("http-equiv", "").split("base64")[0]
    assert (
        page.index("The tail is heavy")
        < page.index("Left out: broken.nc")
        < page.index("<img")
        < page.index("<table")
        < page.index("Methods")
    )
    assert pd.read_csv(folder / f"tables/{NAME}-analysis-layers.csv")["layer"][0] == f"'{NAME}"
    assert (
        r"\textless{}script\textgreater{} 5\% a\_b"
        in (folder / f"tables/{NAME}-analysis-summary.tex").read_text()
    )
    assert (folder / f"{NAME}.json").read_text() == '"my own notes"'
    assert r"{[}\textbackslash{}input\{x\} & 1234 \\" in latex(
        pd.DataFrame({"a": [r"[\input{x}"], "b": [1234.4]})
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_page_in_chromium(folder, tmp_path):
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync dump-dom"
    )
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}",
        (folder / "report.html").as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True).stdout
    assert "<title>Gradient noise report</title>" in page
    assert "&lt;script&gt; 5% a_b</h2>" in page


def test_a_changed_noise_file_is_analysed_again(tmp_path, rng):
    for norm, words in (
        (rng.pareto(1, 500) + 1, "is heavy"),
        (rng.normal(9, 1, 500), "is not heavy"),
    ):
        sgn.save(noise(norm), tmp_path / "noise.nc")
        assert f"The tail {words}" in write_report(tmp_path).read_text()


def test_an_empty_folder(tmp_path):
    with pytest.raises(ValueError, match="holds no noise file"):
        write_report(tmp_path)


@pytest.mark.parametrize(
    ("venue", "half", "width"),
    [
        ("icml", False, 6.75),
        ("icml", True, 3.25),
        ("neurips", False, 5.5),
        ("iclr", False, 5.5),
        ("jmlr", False, 6),
    ],
)
def test_a_venues_width_and_the_data_beside_the_figure(tmp_path, rng, venue, half, width):
    x = rng.normal(size=50)
    with sgn.plot.paper(venue, half=half):
        figure = Figure()
        sgn.plot.qq(x, ax=figure.subplots())
    pdf, _, table = sgn.plot.save_figure(figure, tmp_path / "figure")
    assert f"/MediaBox [ 0 0 {72 * width:g} ".encode() in pdf.read_bytes()
    np.testing.assert_allclose(
        pd.read_csv(table).query("kind == 'points'")["y"], np.sort(x), rtol=1e-6
    )


def test_the_record_of_another_release_is_made_again(tmp_path, rng):
    sgn.save(noise(rng.normal(9, 1, 500)), tmp_path / "noise.nc")
    write_report(tmp_path)
    record = json.loads((tmp_path / "noise.json").read_text())
    stale = {**record, "sgnstats_version": "0.1.0", "verdict": "heavy"}
    (tmp_path / "noise.json").write_text(json.dumps(stale))
    assert "The tail is not heavy" in write_report(tmp_path).read_text()
