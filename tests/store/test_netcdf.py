import errno
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import sgnstats as sgn
from sgnstats.store.schema import noise_dataset, stack_steps


@pytest.fixture
def noise(rng):
    def capture(method, **more):
        arrays = {"norm": rng.random(5000), "layer_norm": rng.random((5000, 2)), **more}
        attrs = {"method": method, "seed": 2**62 + 1, "n_empty_batches": 1}
        return noise_dataset(arrays, {"layer": ["zweite", "α"]}, attrs)

    return stack_steps({0: capture("gram", trace=2.0), 9: capture("loop")})


def test_a_round_trip_keeps_everything(noise, tmp_path):
    noise["norm"][0, 0] = np.inf
    sgn.save(noise, tmp_path / "new" / "noise.nc")
    xr.testing.assert_identical(sgn.load(tmp_path / "new" / "noise.nc"), noise)


def test_steps_that_differ_say_so(noise):
    assert (noise.attrs["method"], noise.attrs["n_empty_batches"]) == ("gram | loop", 2)
    assert noise["step_method"].values.tolist() == ["gram", "loop"]
    np.testing.assert_array_equal(noise["trace"], [2, np.nan])


def test_a_full_disk_leaves_the_earlier_file_whole(noise, tmp_path, monkeypatch):
    sgn.save(noise, tmp_path / "noise.nc")
    write = Path.write_bytes

    def half(path, content):
        write(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(OSError, match="No space"):
        sgn.save(noise.isel(step=0), tmp_path / "noise.nc")
    assert [path.name for path in tmp_path.iterdir()] == ["noise.nc"]
    assert sgn.load(tmp_path / "noise.nc").identical(noise)


def test_damaged_foreign_and_newer_files(noise, tmp_path):
    path = tmp_path / "noise.nc"
    sgn.save(noise, path)
    whole = path.read_bytes()
    for content in (
        b"",
        whole[:5000],
        whole.replace(noise["norm"].values[0, 9].tobytes(), bytes(8)),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            sgn.load(path)
    for attrs, cause in (({}, "no format version"), ({"sgnstats_format": 99}, "Upgrade")):
        noise.assign_attrs(attrs).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
        with pytest.raises(ValueError, match=cause):
            sgn.load(tmp_path / "other.nc")


def test_a_stored_file_of_format_1_opens_whole():
    noise = sgn.load(Path(__file__).parent / "format-1.nc")
    assert (noise.attrs["model"], noise["step"].values.tolist()) == ("mlp", [0, 5, 10])
    assert {"batch", "spectrum", "projection", "coordinate", "batch_loss"} < set(noise)
    np.testing.assert_allclose((noise["layer_norm"] ** 2).sum("layer"), noise["norm"] ** 2)
    assert sgn.analyze(noise, n_resamples=19).gaussian.covariance == "exact"
