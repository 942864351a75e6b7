"""Whenever a write is cut off, what the user had is whole, and so is the old result or the new."""

import contextlib
import errno
import fcntl
import os
import shutil
import threading
import warnings

import h5py
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from tile_files import assert_same, field, load, save

from daskrig import ConfigError, DaskrigError
from daskrig._tiles.formats import staging
from daskrig._tiles.formats.npy import RawFile

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

OLD = xr.DataArray(field(6, 8), {"x": np.arange(8.0)}, ("y", "x"))
NEW = xr.DataArray(-field(4, 9), {"x": np.arange(9.0) + 50}, ("y", "x"))
STEPS = [
    *((os, name) for name in ("replace", "rename", "link", "unlink", "remove", "rmdir")),
    *((MemoryFileSystem, name) for name in ("cp_file", "rm_file", "pipe_file")),
    (RawFile, "__call__"),  # between the slabs of a file that is being filled
]


@contextlib.contextmanager
def before_every_step(look):
    """Call `look` wherever a kill could leave the files in a new state."""
    lock = threading.Lock()
    inside = threading.local()
    looks = []

    def watched(step):
        def run(*args, **kwargs):
            # Zarr's own thread can't read while it writes. It replaces one file at a time.
            if getattr(inside, "step", False) or threading.current_thread().name.startswith(
                "asyncio"
            ):
                return step(*args, **kwargs)
            with lock:
                inside.step = True
                try:
                    look()
                    looks.append(True)
                    return step(*args, **kwargs)
                finally:
                    inside.step = False

        return run

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in STEPS:
            patch.setattr(owner, name, watched(getattr(owner, name)))
        yield
    assert looks


def is_old_or_new(array):
    return any(np.array_equal(array, each) for each in (OLD, NEW))


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("prefix", ["", "memory://"])
def test_an_overwritten_zarr_array_is_never_missing(in_process, tmp_path, version, prefix):
    path = f"{prefix}{tmp_path}/a.zarr"
    zarr.create_array(path, data=OLD.values, chunks=(3, 4), zarr_format=version)

    def look():
        with warnings.catch_warnings(action="ignore"):
            assert is_old_or_new(zarr.open_array(path, mode="r")[...])

    with before_every_step(look):
        in_process.tiles(np.copy, NEW.values, path, size=5, overwrite=True)
    assert_same(zarr.open_array(path, mode="r")[...], NEW.values)


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_a_store_that_xarray_wrote_opens_at_every_moment(in_process, version):
    xr.Dataset({"v": OLD, "other": ("n", [1, 2])}).to_zarr("a.zarr", zarr_format=version)

    def look():
        data = xr.open_zarr("a.zarr", chunks=None)
        expected = OLD if data.v.shape == OLD.shape else NEW
        assert np.array_equal(data.v, expected)
        assert np.array_equal(data.v[data.v.dims[1]], expected.x)
        assert data.other.values.tolist() == [1, 2]

    with before_every_step(look):
        in_process.tiles(np.copy, NEW, "a.zarr/v", size=9, overwrite=True)
    assert xr.open_zarr("a.zarr").drop_vars("other").equals(xr.Dataset({"v": NEW}))


def test_other_files_in_an_overwritten_zarr_array_stay(in_process):
    with open(save("a.zarr", OLD.values) + "/notes.txt", "w") as notes:
        notes.write("mine")
    in_process.tiles(np.copy, NEW.values, "a.zarr", overwrite=True)
    assert sorted(os.listdir("a.zarr")) == ["c", "notes.txt", "zarr.json"]


def test_a_zarr_array_that_cannot_be_replaced_safely_is_refused(in_process):
    save("a.zarr", field(9), zarr_format=2)
    with pytest.raises(ConfigError, match="Remove it first"):
        in_process.tiles(
            np.copy, save("b.zarr", -field(9), zarr_format=2), "a.zarr", overwrite=True
        )
    assert_same(load("a.zarr"), field(9))


@pytest.mark.parametrize("held", [False, True])
def test_an_hdf5_file_is_never_written_while_it_is_at_its_path(in_process, held):
    save("a.h5:/other", OLD.values)
    save("a.h5:/v", OLD.values)

    def look():
        shutil.copyfile("a.h5", "seen.h5")
        assert_same(load("seen.h5:/other"), OLD.values)
        assert is_old_or_new(load("seen.h5:/v"))

    with h5py.File("a.h5", "r+") if held else contextlib.nullcontext(), before_every_step(look):
        in_process.tiles(np.copy, NEW, "a.h5:/v", overwrite=True)
    assert_same(load("a.h5:/v"), NEW.values)


def test_a_lock_that_stays_busy_stops_the_write(in_process, monkeypatch):
    monkeypatch.setattr(staging, "LOCK_SECONDS", 0.05)
    save("a.h5:/other", OLD.values)
    with staging.exclusive(os.path.realpath("a.h5")), pytest.raises(DaskrigError, match="has held"):
        in_process.tiles(np.copy, NEW, "a.h5:/v")
    with h5py.File("a.h5") as file:
        assert list(file) == ["other"]


def test_runs_keep_apart_on_a_file_system_without_locks(in_process, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    test_a_lock_that_stays_busy_stops_the_write(in_process, monkeypatch)
    assert_same(load(in_process.tiles(np.copy, NEW, "a.h5:/v")), NEW.values)
    assert os.listdir() == ["a.h5"]


POLE = "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p={} +lon_0=10 +datum=WGS84"


@pytest.mark.parametrize("new_crs", [POLE.format(20), "EPSG:32616"])
def test_a_geotiff_always_has_its_own_aux_xml(in_process, new_crs):
    def state(path):
        with rasterio.open(path) as file:
            return file.shape, file.crs

    states = [state(save("a.tif", OLD.values, crs=POLE.format(40)))]
    states.append(state(save("new.tif", NEW.values, crs=new_crs)))
    assert os.path.exists("a.tif.aux.xml")

    def look():
        assert state("a.tif") in states
        if os.path.islink("a.tif") and not os.path.exists("../killed"):
            shutil.copytree(".", "../killed", symlinks=True)

    os.mkdir("run")
    for name in set(os.listdir()) - {"run"}:
        os.rename(name, f"run/{name}")
    os.chdir("run")
    with before_every_step(look):
        in_process.tiles(np.copy, "new.tif", "a.tif", overwrite=True)
    finished = sorted(os.listdir())
    os.chdir("../killed")
    in_process.tiles(np.copy, "new.tif", "a.tif", overwrite=True)
    assert (state("a.tif"), state("../run/a.tif")) == (states[1],) * 2
    assert sorted(os.listdir()) == finished
    assert not any(map(os.path.islink, finished))
