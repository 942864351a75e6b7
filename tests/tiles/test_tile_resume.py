import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import psutil
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
import zarr
from scipy import ndimage
from tile_files import (
    FILES,
    assert_same,
    blur,
    counted,
    field,
    load,
    notices,
    open_labelled,
    save,
    take_log,
)
from waiting import is_running, until

from daskrig import ConfigError, DaskrigError, TaskError
from daskrig._system import disk
from daskrig._tiles.assembly import identity
from daskrig._tiles.assembly.resume import ResumableAssembly
from daskrig._tiles.formats.npy import RawFile
from daskrig._tiles.formats.staging import Stage

ARRAY = field(24, 24)
BLURRED = blur(ARRAY)
ALL = list(range(9))


def resuming(cluster, tmp_path):
    """Blur with a checkpoint. With `stop`, the tile in the middle fails."""
    flag, log = str(tmp_path / "stop"), tmp_path / "log"
    noted = counted(blur, log)

    def fn(block, tile):
        if os.path.exists(flag) and all(part.start <= 12 < part.stop for part in tile.write):
            raise OSError("bad sector")
        return noted(block, tile)

    def run(source=ARRAY, out=None, stop=False, **options):
        options = {"size": 8, "halo": 1, "checkpoint": "ckpt", "errors": "return", **options}
        options.setdefault("check_seams", False)
        take_log(log)
        if not stop:
            return cluster.tiles(fn, source, out, **options), take_log(log)
        Path(flag).touch()
        with pytest.raises(TaskError, match="1 of"):
            cluster.tiles(fn, source, out, **options)
        return os.unlink(flag)

    return run


@pytest.fixture
def run(cluster, tmp_path):
    return resuming(cluster, tmp_path)


@pytest.fixture
def run_here(in_process, tmp_path):
    return resuming(in_process, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FILES, "memory://bucket/resumed.zarr"])
def test_a_rerun_does_only_the_missing_tiles_and_then_nothing(run, name):
    run(out=name, stop=True)
    assert not os.path.exists(name.partition(":")[0])
    assert run(out=name, size=None) == (name, [4])
    assert run(out=name) == (name, [])
    assert_same(zarr.open(name)[...] if "://" in name else load(name), BLURRED)
    assert not list(Path().glob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: np.zeros_like(ARRAY),
        lambda: zarr.open_array(Path("a.zarr").absolute(), mode="w", shape=(24, 24), dtype="f4"),
    ],
)
def test_results_that_go_to_no_path_come_back_from_the_checkpoint(run, make):
    run(out=make(), stop=True)
    for expected in ([4], []):
        result, done = run(out=make())
        assert done == expected
        assert_same(result[...], BLURRED)


@pytest.mark.parametrize("name", FILES[:4])
def test_tiles_are_computed_again_if_their_data_is_gone(in_process, run_here, name):
    run_here(out=name, stop=True)
    shutil.rmtree(next(Path().glob("*.partial")))
    with notices(in_process) as texts:
        assert run_here(out=name)[1] == ALL
    assert "removed or changed" in texts[0]
    save(name, ARRAY)
    with pytest.raises(ConfigError, match="already exists"):
        run_here(out=name)
    assert run_here(out=name, overwrite=True)[1] == ALL
    assert_same(load(name), BLURRED)


@pytest.mark.parametrize("name", FILES[:4])
@pytest.mark.parametrize(
    ("owner", "step"), [(os, "replace"), (ResumableAssembly, "_note_published"), (Stage, "release")]
)
def test_an_interruption_while_publishing_costs_no_tile(run_here, monkeypatch, name, owner, step):
    save(name, ARRAY)
    run_here(out=name, stop=True, overwrite=True)
    original = getattr(owner, step)
    file = "a.zarr/zarr.json" if name == "a.zarr" else name.partition(":")[0]

    def interrupt(*args, **kwargs):
        if owner is os and not str(args[1]).endswith(file):
            return original(*args, **kwargs)
        if owner is Stage:
            original(args[0], keep=True)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, interrupt)
        run_here(out=name, overwrite=True)
    assert run_here(out=name)[1] == []
    assert_same(load(name), BLURRED)
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize("largest_read", [identity.LARGEST_READ, 0])
@pytest.mark.parametrize("name", [*FILES[:4], None])
def test_a_changed_source_is_noticed(run_here, monkeypatch, name, largest_read):
    monkeypatch.setattr(identity, "LARGEST_READ", largest_read)
    changed = ARRAY.copy()
    changed[17, 3] += 1
    source = save(name, ARRAY) if name else ARRAY
    run_here(source, stop=True)
    assert run_here(source)[1] == [4]
    source = save(name, changed) if name else changed
    with pytest.raises(ConfigError, match="the data of the source changed"):
        run_here(source)
    assert_same(run_here(source, if_changed="restart")[0], blur(changed))


def test_a_change_behind_a_large_dask_array_is_noticed(run_here, monkeypatch):
    monkeypatch.setattr(identity, "LARGEST_READ", 0)
    run_here(da.from_zarr(save("a.zarr", ARRAY)), stop=True)
    assert run_here(da.from_zarr("a.zarr"))[1] == [4]
    zarr.open_array("a.zarr")[3, 3] = 0
    with pytest.raises(ConfigError, match="the data of the source changed"):
        run_here(da.from_zarr("a.zarr"))


def test_a_change_behind_a_large_hdf5_dataset_or_vrt_is_noticed(run_here, monkeypatch):
    monkeypatch.setattr(identity, "LARGEST_READ", 0)
    ARRAY.tofile("raw.bin")
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", ARRAY.shape, "f4", external=os.path.abspath("raw.bin"))
    rasterio.shutil.copy(save("a.tif", ARRAY), "a.vrt", driver="VRT")
    sources = {"h5": "a.h5", "vrt": "a.vrt"}
    for name, source in sources.items():
        run_here(source, checkpoint=name)
    (-ARRAY).tofile("raw.bin")
    save("a.tif", -ARRAY)
    for name in sources:
        with pytest.raises(ConfigError, match="the data of the source changed"):
            run_here(sources[name], checkpoint=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.zarr", "a.tif"])
def test_a_change_to_a_large_source_over_http_is_noticed(run_here, monkeypatch, served, name):
    monkeypatch.setattr(identity, "LARGEST_READ", 0)
    save(name, ARRAY)
    assert_same(run_here(f"{served}/{name}")[0], BLURRED)
    assert run_here(f"{served}/{name}")[1] == []
    save(name, -ARRAY)
    assert_same(run_here(f"{served}/{name}", if_changed="restart")[0], -BLURRED)


def test_another_decoding_of_a_large_source_is_a_change(run_here, monkeypatch):
    monkeypatch.setattr(identity, "LARGEST_READ", 0)
    run_here(save("a.tif", ARRAY, nodata=-1))
    with pytest.raises(ConfigError, match="the data of the source changed"):
        run_here("a.tif", decode=True)


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize("out", ["b.tif", "b.nc", "b.zarr/v"])
def test_a_corrected_crs_reaches_the_output(run_here, out, stop):
    run_here(save("a.tif", ARRAY), out, stop=stop)
    with rasterio.open("a.tif", "r+") as tif:
        tif.crs = "EPSG:4326"
        tif.transform = rasterio.Affine(0.5, 0, 10, 0, -0.5, 50)
    assert run_here("a.tif", out)[1] == ([4] if stop else ALL)
    result = open_labelled(out)
    assert (result.rio.crs, result.rio.transform()) == (tif.crs, tif.transform)
    assert set(result.coords) - {"band"} == {"x", "y", "spatial_ref"}
    assert run_here("a.tif", out)[1] == []


def test_gaps_in_restored_tiles_are_marked(run_here):
    source = ARRAY.copy()
    source[0, 0] = np.nan
    run_here(source, "a.tif", stop=True)
    run_here(source, "a.tif")
    with rasterio.open("a.tif") as tif:
        assert tif.read(1, masked=True).mask[0, 0]


def test_a_resumed_call_does_not_check_the_seams_again(run_here):
    run_here(stop=True, check_seams=True)
    assert run_here(check_seams=True)[1] == [4]


def test_saving_the_same_small_source_again_is_no_change(run_here):
    run_here(save("a.npy", ARRAY), stop=True)
    assert run_here(save("b.tif", ARRAY))[1] == [4]


@pytest.mark.slow
def test_a_result_beside_its_source_is_no_change_of_the_source(run, monkeypatch):
    monkeypatch.setattr(identity, "LARGEST_READ", 0)
    save("a.h5:/x", ARRAY)
    assert [run("a.h5:/x", "a.h5:/y")[1] for _ in range(2)] == [ALL, []]


def test_another_grid_or_function_is_an_error_that_says_what_changed(in_process, run_here):
    run_here(stop=True)
    with pytest.raises(ConfigError, match=r"tile size changed from \(8, 8\) to \(6, 6\)"):
        run_here(size=6)
    with pytest.raises(ConfigError, match="halo changed"):
        run_here(halo=2)
    with pytest.raises(ConfigError, match="if_changed"):
        in_process.tiles(blur, ARRAY, size=8, halo=1, checkpoint="ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.zarr", "a.npy", None])
def test_finished_tiles_can_be_kept_under_a_smaller_size(run, name):
    run(out=name, stop=True)
    result, done = run(out=name, size=5, if_changed="keep")
    assert done == [6, 7, 8, 11, 12, 13, 16, 17, 18]
    assert_same(load(name) if name else result, BLURRED)


def test_keeping_never_mixes_arrays_or_outputs(run_here):
    run_here(out="a.npy", stop=True)
    assert run_here(out="b.npy")[1] == ALL
    assert_same(run_here()[0], BLURRED)
    assert_same(run_here(ARRAY[:20], if_changed="keep")[0], blur(ARRAY[:20]))


@pytest.mark.parametrize(("name", "again"), [(None, [2]), ("a.npy", ALL)])
def test_a_tile_whose_key_changes_is_computed_again(run_here, name, again):
    run_here(out=name, key=lambda tile: 0)
    result, done = run_here(out=name, key=lambda tile: int(tile.index == 2))
    assert done == again
    assert_same(load(name) if name else result, BLURRED)


def test_a_full_disk_is_a_clear_error_and_the_checkpoint_still_resumes(run_here, monkeypatch):
    run_here(out="a.tif", stop=True)

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(RawFile, "__call__", full)
        with pytest.raises(DaskrigError, match=r"(?s)a\.tif.*No space left.*run again"):
            run_here(out="a.tif")
    assert run_here(out="a.tif")[1] == []
    assert_same(load("a.tif"), BLURRED)


@pytest.mark.parametrize("name", FILES[:2])
def test_a_tile_counts_as_finished_only_once_its_data_is_on_the_disk(run_here, monkeypatch, name):
    def fail(path):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(DaskrigError, match="Input/output"):
        patch.setattr(disk, "sync", fail)
        run_here(out=name)
    assert run_here(out=name)[1] == ALL


@pytest.mark.slow
def test_a_checkpoint_in_format_1_still_resumes(cluster, tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as sample:
        sample.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        sample.extractall()
    source = np.arange(36, dtype="int16").reshape(6, 6)

    def fn(block):
        return block * 0, block * 0

    cluster.tiles(np.copy, source, "finished.npy", checkpoint="finished.ckpt", if_changed="keep")
    assert_same(np.load("finished.npy"), source + 1)

    out = ("staged.npy", None)
    _, kept = cluster.tiles(fn, source, out, checkpoint="format-1.ckpt", if_changed="keep")
    # The sample holds the source and its negative, for all but the last tile.
    source[3:, 3:] = 0
    assert_same(np.load("staged.npy"), source)
    assert_same(kept, -source)


SCRIPT = """
import os, sys, time
import daskrig
from tile_files import blur, counted

def slow_blur(block, tile):
    while tile.index >= 20 and os.path.exists("hold"):
        time.sleep(0.02)
    return counted(blur, "log")(block, tile)

with daskrig.Cluster(workers=2, progress=False) as cluster:
    out = tuple(sys.argv[1:])
    fn = lambda block, tile: (slow_blur(block, tile),) * len(out)
    cluster.tiles(fn, "source.npy", out, size=4, halo=1, checkpoint="ckpt", check_seams=False)
"""


@pytest.mark.slow
def test_a_killed_driver_resumes_every_format_bit_for_bit():
    save("source.npy", ARRAY)
    save("a.h5:/other", ARRAY)
    Path("script.py").write_text(SCRIPT)
    Path("hold").touch()
    command = [sys.executable, "script.py", *FILES]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    records = Path("ckpt/daskrig-results.bin")

    def saved():
        content = records.read_bytes() if records.exists() else b""
        tokens = [path.parent.name for path in Path().glob("a.npy.partial/*/data")]
        keys = [f"{token}:tile:4x4:{index}:".encode() for token in tokens for index in range(36)]
        return sum(hashlib.sha256(key).digest()[:16] in content for key in keys)

    with subprocess.Popen(command, env=environment) as driver:
        try:
            until(lambda: saved() >= 5, 120)
            workers = psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.send_signal(signal.SIGKILL)
    # Workers outlive their driver for a moment, and would log tiles as if the next run had.
    until(lambda: not any(is_running(worker.pid) for worker in workers), 60)
    kept = saved()
    assert [name for name in FILES if os.path.exists(name.partition(":")[0])] == [FILES[3]]
    os.unlink("hold")
    take_log(Path("log"))
    subprocess.run(command, env=environment, check=True, timeout=150)
    # The kill may have torn the last record.
    assert 36 - kept <= len(take_log(Path("log"))) <= 36 - kept + 1
    for name in FILES:
        assert_same(load(name), BLURRED)
    assert_same(load("a.h5:/other"), ARRAY)
    assert not list(Path().glob("*.partial"))


@pytest.mark.slow
def test_a_resumed_call_knows_which_axes_remain_and_notices_other_coordinates(in_process):
    def statistics(block):
        return np.stack([block.min(0), block.max(0), block.mean(0)])

    options = {"size": 4, "checkpoint": "ckpt"}
    source = xr.DataArray(field(3, 8, 8), {"time": [1, 2, 3], "y": range(8), "x": range(8)})
    for shift, is_new in ((0, False), (0, False), (5, True)):
        with notices(in_process) as said:
            in_process.tiles(
                statistics, source.assign_coords(x=source.x + shift), "a.nc", **options
            )
        assert any("coordinates or nodata have changed" in text for text in said) == is_new
        found = open_labelled("a.nc")
        assert "time" not in found.dims and found.x[0] == shift


@pytest.mark.slow
def test_a_file_that_the_function_reads_is_watched(in_process):
    def add(block):
        return block + int(Path("offset").read_text())

    for offset in (1, 20):
        Path("offset").write_text(str(offset))
        assert_same(in_process.tiles(add, ARRAY, size=8, checkpoint="ckpt"), ARRAY + offset)


@pytest.mark.slow
def test_a_tile_that_is_labelled_again_renumbers_the_finished_file(in_process):
    def label(block):
        return ndimage.label(block)[0]

    mask = ARRAY > 60
    options = {"size": 8, "halo": 1, "labels": True, "checkpoint": "ckpt", "if_changed": "keep"}
    in_process.tiles(label, mask, "a.npy", key=lambda tile: 0, **options)
    mask[1:6, 1:6] = True
    in_process.tiles(label, mask, "a.npy", key=lambda tile: int(tile.index == 0), **options)
    assert_same(load("a.npy"), label(mask))


@pytest.mark.slow
def test_another_part_of_a_large_lazy_data_array_is_a_change(in_process, monkeypatch):
    monkeypatch.setattr(identity, "LARGEST_READ", 0)
    xr.DataArray(field(2, 8, 8), dims=("t", "y", "x")).to_netcdf("in.nc")
    with xr.open_dataarray("in.nc", cache=False) as array:
        for _ in range(2):
            in_process.tiles(np.copy, array[0], size=4, checkpoint="ckpt")
        with pytest.raises(ConfigError, match="the data of the source"):
            in_process.tiles(np.copy, array[1], size=4, checkpoint="ckpt")
