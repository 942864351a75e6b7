import contextlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import fsspec
import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from tile_files import FILES, assert_same, blur, fail_late, field, load, notices, save
from waiting import until

from daskrig import ConfigError, DaskrigError
from daskrig._system import disk
from daskrig._tiles.formats import staging
from daskrig._tiles.formats.opening import open_outputs
from daskrig._tiles.grid import Grid
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.results import Layout

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

ARRAY = field(37, 45)
BLURRED = blur(ARRAY)


def tiling(cluster):
    def run(source, out=None, fn=blur, **options):
        return cluster.tiles(fn, source, out, **{"size": (16, 20), "halo": 1, **options})

    return run


@pytest.fixture
def run(cluster):
    return tiling(cluster)


@pytest.fixture
def run_here(in_process):
    return tiling(in_process)


@pytest.mark.slow
@pytest.mark.parametrize("source", FILES)
def test_workers_read_any_source_for_any_output(cluster, run, source):
    save(source, ARRAY, chunks=(13, 17))
    outs = tuple(name.replace("a.", "résumé 1/b c.") for name in FILES)
    with notices(cluster) as texts:
        assert run(source, outs, lambda block: (blur(block),) * len(outs)) == outs
    for out in outs:
        assert_same(load(out), BLURRED)
    assert texts == []
    assert sorted(os.listdir("résumé 1")) == sorted(Path(out.split(":")[0]).name for out in outs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "array", "options"),
    [
        ("a.NPY", np.asfortranarray(ARRAY), {}),
        ("a.npy", ARRAY.astype(">f4"), {}),
        ("a.HDF5:/x", ARRAY.astype(">f4"), {"compression": "gzip"}),
        ("a.Zarr", ARRAY.astype(">f4"), {"zarr_format": 2, "order": "F", "chunks": (5, 50)}),
        ("a.TIF", ARRAY, {"blockysize": 3, "compress": "lzw"}),
        ("a.tiff", ARRAY, {"endianness": "big", "tiled": True, "blockxsize": 16, "blockysize": 16}),
        ("a.tif", np.stack([ARRAY, -ARRAY]), {"interleave": "pixel"}),
    ],
)
def test_odd_files_give_clean_blocks(run, name, array, options):
    def fn(block):
        assert block.flags.c_contiguous and block.flags.writeable and block.dtype.isnative
        return blur(block)

    assert_same(run(save(name, array, **options), fn=fn), blur(array.astype("float32")))


@pytest.mark.slow
@pytest.mark.parametrize("array", [ARRAY > 50, ARRAY * 1j, ARRAY[:1], ARRAY[:0], ARRAY * -0.0])
def test_odd_arrays_survive_being_written_and_read(run, array):
    if not array.size:
        with pytest.raises(ConfigError, match="no empty axis"):
            run(array, "a.tif", np.copy)
    refusing = {"a.tif": not array.size, "a.nc:/values": array.dtype.kind == "c"}
    names = tuple(name for name in FILES if not refusing.get(name))
    run(array, names, lambda block: (block,) * len(names))
    for name, result in zip(names, run(names, fn=lambda *blocks: blocks, size=None), strict=True):
        as_bytes = name == "a.tif" and array.dtype == bool
        assert_same(result, array.astype("uint8") if as_bytes else array)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_truncated_or_missing_file_is_named(run, name):
    with pytest.raises(ConfigError, match=r"Can't open .*a\."):
        run(name)
    save(name, ARRAY, chunks=(16, 16))
    chunk = "a.zarr/c/1/1"
    victim = chunk if name.endswith("zarr") else name.partition(":")[0]
    os.truncate(victim, os.path.getsize(victim) // 2)
    with pytest.raises(ConfigError, match=r"(?s)Can't read .*a\..*truncated"):
        run(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_an_output_appears_only_when_complete_and_replaces_only_when_asked(run, name):
    with pytest.raises(ZeroDivisionError):
        run(ARRAY, name, fail_late)
    assert os.listdir() == []
    save(name, ARRAY[:5])
    with pytest.raises(ConfigError, match="overwrite=True"):
        run(ARRAY, name)
    with pytest.raises(ZeroDivisionError):
        run(ARRAY, name, fail_late, overwrite=True)
    assert_same(load(name), ARRAY[:5])
    run(ARRAY, name, overwrite=True)
    assert_same(load(name), BLURRED)
    assert len(os.listdir()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_output_onto_the_source_is_refused_by_any_path(run, name):
    save(name, ARRAY)
    os.symlink(".", "here")
    with pytest.raises(ConfigError, match="its own source"):
        run(name, f"here/{name}", overwrite=True)
    with pytest.raises(ConfigError, match="Two results"):
        run(ARRAY, (name, f"here/{name}"), overwrite=True)


@pytest.mark.slow
def test_two_runs_cannot_write_one_output(cluster, run):
    def intrude(tile):
        with pytest.raises(ConfigError, match="Another run is writing"):
            run(ARRAY, "a.npy")

    run(ARRAY, "a.npy", affinity=intrude)
    assert_same(load("a.npy"), BLURRED)


@pytest.mark.slow
def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(ConfigError, match=r"daskrig\[geotiff\]"):
        run(ARRAY, "a.tif")


@pytest.mark.slow
def test_open_objects_are_sources(cluster, run):
    for name in FILES:
        save(name, ARRAY, chunks=(13, 17))
    np.save("wide.npy", np.stack([ARRAY, ARRAY[::-1]], axis=-1))
    with h5py.File("a.h5", "r+") as hdf, rasterio.open("a.tif") as tif, notices(cluster) as texts:
        sources = (
            np.load("a.npy", mmap_mode="r"),
            np.load("wide.npy", mmap_mode="r+")[::-1, :, 1],
            zarr.open_array("a.zarr"),
            zarr.array(ARRAY, chunks=(19, 23)),
            hdf["group/values"],
            tif,
            da.from_zarr("a.zarr"),
            da.from_array(hdf["group/values"], chunks=20),
            da.from_array(ARRAY, chunks=30).persist(),
        )
        results = run(sources, fn=lambda *blocks: tuple(map(blur, blocks)))
    for _, result in zip(sources, results, strict=True):
        assert_same(result, BLURRED)
    assert texts == []


@pytest.mark.slow
def test_an_open_object_counts_even_if_its_file_holds_something_else(run):
    for name in FILES:
        save(name, ARRAY)
    edited = np.load("a.npy", mmap_mode="c")
    edited *= 2
    assert_same(run(edited), blur(ARRAY * 2))
    with h5py.File("a.h5") as hdf, rasterio.open("a.tif") as tif:
        sources = [np.load("a.npy", mmap_mode="r"), hdf["group/values"], tif]
        for name in ("a.npy", "a.h5:/group/values", "a.tif"):
            os.unlink(name.partition(":")[0])
            save(name, -ARRAY)
        for source in sources:
            assert_same(run(source), BLURRED)


@pytest.mark.slow
def test_open_objects_are_outputs(run):
    for name in FILES:
        save(name, ARRAY * 0, chunks=(8, 10))
    with h5py.File("a.h5", "r+") as hdf, rasterio.open("a.tif", "r+") as tif:
        outs = (
            np.load("a.npy", mmap_mode="r+"),
            zarr.open_array(Path("a.zarr").absolute()),
            hdf["group/values"],
            tif,
            zarr.array(ARRAY * 0, chunks=(8, 10)),
            xr.DataArray(ARRAY * 0),
        )
        assert run(ARRAY, outs, lambda block: (blur(block),) * 6) is outs
        for source, out in ((da.from_zarr(outs[1]), outs[1]), ("a.npy", outs[0]), (tif, "a.tif")):
            with pytest.raises(ConfigError, match="its own source"):
                run(source, out, overwrite=True)
    for result in (*map(load, FILES[:4]), outs[4][...], outs[5].values):
        assert_same(result, BLURRED)


# Zarr


@pytest.mark.slow
@pytest.mark.parametrize("shards", [None, (32, 48)])
def test_workers_never_race_on_a_chunk_or_shard(run, shards):
    settings = {"shape": ARRAY.shape, "dtype": "f4", "chunks": (16, 16)}
    out = zarr.create_array(os.path.abspath("a.zarr"), shards=shards, **settings)
    run(ARRAY, out, size=(10, 12))
    assert_same(out[...], BLURRED)
    run("a.zarr", "b.zarr", size=(10, 12))
    assert_same(load("b.zarr"), blur(BLURRED))


@pytest.mark.parametrize("name", ["a.zarr", "a.npy"])
@pytest.mark.parametrize("published", [False, True])
def test_a_worker_that_outlives_its_call_leaves_no_trace(name, published):
    (output,), grid = open_outputs(name), Grid((64, 64), (64, 64), (0, 0))
    data, window = field(64, 64), grid.tile(0).write
    layout, model = Layout(data.shape, data.dtype, (0, 1)), Description(data.shape, data.dtype)
    output.stage.claim()
    output.stage.token = "0" * 32
    output.start(layout, grid, model)
    write, writes = output.writer(grid, local=True), []

    def zombie():
        with contextlib.suppress(FileNotFoundError):
            while write(layout, window, data):
                writes.append(True)

    with ThreadPoolExecutor() as threads:
        running = threads.submit(zombie)
        until(lambda: len(writes) > 2)
        if published:
            output.publish(layout, model)
        output.stage.release(keep=False)
        running.result()
    assert os.listdir() == [name] * published
    if published:
        assert_same(load(name), data)


def test_workers_cannot_keep_a_stage_from_being_published_by_taking_turns():
    (output,) = open_outputs("a.zarr")
    output.stage.token = "0" * 32
    output.stage.create()

    def turned_away():
        with contextlib.suppress(FileNotFoundError), staging.writing_in(output.stage.path):
            return False
        return True

    def publish():
        with staging.undisturbed(output.stage.path):
            pass

    with ThreadPoolExecutor() as threads, staging.writing_in(output.stage.path):
        threads.submit(publish)
        until(turned_away)


@pytest.mark.slow
def test_a_zarr_output_is_stored_like_its_source(run_here):
    save("two.zarr", ARRAY, chunks=(8, 10), zarr_format=2)
    zarr.create_array("three.zarr", data=ARRAY, chunks=(8, 10), shards=(16, 10))
    two = zarr.open_array(run_here("two.zarr", "a.zarr"))
    three = zarr.open_array(run_here("three.zarr", "b.zarr"))
    assert (two.metadata.zarr_format, two.chunks) == (2, (8, 10))
    assert (three.metadata.zarr_format, three.chunks, three.shards) == (3, (8, 10), (16, 20))
    assert_same(two[...], three[...])


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_a_result_goes_beside_its_source_in_a_zarr_group_that_xarray_still_opens(run, version):
    data = xr.Dataset({"height": (("y", "x"), ARRAY)}, {"x": np.arange(45)})
    data.to_zarr("a.zarr", zarr_format=version, consolidated=True)
    run("a.zarr", "a.zarr/smooth")
    run("a.zarr:/smooth", "a.zarr:/more/zero", np.zeros_like)
    assert xr.open_zarr("a.zarr").compute().equals(data.assign(smooth=(("y", "x"), BLURRED)))
    assert_same(zarr.open_group("a.zarr")["more/zero"][...], ARRAY * 0)
    with pytest.raises(ConfigError, match="/height, /more/zero, /smooth"):
        run("a.zarr")
    lazy = xr.open_zarr("a.zarr", chunks=None)["height"]
    assert_same(run(lazy).values, BLURRED)
    with pytest.raises(ConfigError, match="its own source"):
        run(lazy, "a.zarr/height", overwrite=True)
    with pytest.raises(ConfigError, match="is a Zarr group"):
        run(ARRAY, "a.zarr", overwrite=True)


@pytest.mark.parametrize("version", [2, 3])
def test_a_codec_that_is_missing_is_named_with_its_package(run_here, version):
    save("a.zarr", ARRAY, zarr_format=version)
    file = Path("a.zarr", "zarr.json" if version == 3 else ".zarray")
    metadata = json.loads(file.read_text())
    if version == 3:
        metadata["codecs"][-1] = {"name": "imagecodecs_future", "configuration": {}}
    else:
        metadata["compressor"] = {"id": "imagecodecs_future"}
    file.write_text(json.dumps(metadata))
    with pytest.raises(ConfigError, match=r"imagecodecs_future.*pip install imagecodecs"):
        run_here("a.zarr")


@pytest.mark.slow
def test_a_folder_that_is_no_zarr_array_is_never_overwritten(run):
    os.makedirs("a.zarr/thesis")
    with pytest.raises(ConfigError, match="never overwritten"):
        run(ARRAY, "a.zarr", overwrite=True)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["memory://", "file://"])
def test_zarr_urls_are_sources_and_outputs(run, tmp_path, prefix):
    first, second = f"{prefix}{tmp_path}/a.zarr", f"{prefix}{tmp_path}/b.zarr/x"
    run(ARRAY, first)
    run(ARRAY[:, ::-1], second, size=10)
    with pytest.raises(ConfigError, match="overwrite=True"):
        run(first, second)
    run(first, second, overwrite=True)
    assert_same(zarr.open_array(second, mode="r")[...], blur(BLURRED))
    assert zarr.open_array(second, mode="r").nchunks_initialized == 9
    assert not list(tmp_path.glob("*.partial"))


def test_an_output_at_a_url_deletes_nothing_but_its_own_array(run_here, tmp_path):
    files, base = MemoryFileSystem(), f"memory://{tmp_path}"
    files.pipe(f"{base}/s.zarr/notes.txt", b"mine")
    with pytest.raises(ConfigError, match="never overwritten"):
        run_here(ARRAY, f"{base}/s.zarr", overwrite=True)
    assert files.cat(f"{base}/s.zarr/notes.txt") == b"mine"
    for name in ("run1", "run[1]", "run[1]"):
        run_here(ARRAY, f"{base}/{name}.zarr", overwrite=True)
    assert_same(zarr.open_array(f"{base}/run1.zarr", mode="r")[...], BLURRED)


@pytest.mark.parametrize("consolidated", [False, True])
def test_a_group_at_a_url_that_caches_listings_shows_new_arrays(run_here, tmp_path, consolidated):
    class Caching(MemoryFileSystem):
        """Like s3fs, each instance notices only its own writes."""

        protocol = "caching"
        root_marker = "/"

        @classmethod
        def _strip_protocol(cls, path):
            return MemoryFileSystem._strip_protocol(path.removeprefix("caching://"))

        def ls(self, path, detail=True, **options):
            if not detail and path not in self.dircache:
                self.dircache[path] = super().ls(path, detail)
            return super().ls(path, detail) if detail else self.dircache[path]

        def invalidate_cache(self, path=None):
            self.dircache.clear()

    fsspec.register_implementation("caching", Caching, clobber=True)
    url = f"caching://{tmp_path}/a.zarr"
    xr.Dataset({"v": ("x", [1])}).to_zarr(f"memory://{tmp_path}/a.zarr", consolidated=consolidated)
    run_here(ARRAY, f"{url}/w")
    assert set(xr.open_zarr(url, consolidated=consolidated)) == {"v", "w"}


def test_a_copy_to_a_url_that_breaks_off_leaves_nothing_that_opens(run_here, tmp_path, monkeypatch):
    url, copy, copied = f"memory://{tmp_path}/a.zarr", MemoryFileSystem.cp_file, []

    def break_off(files, origin, target, **options):
        copied.append(target)
        if len(copied) == 5:
            raise ConnectionResetError
        copy(files, origin, target, **options)

    monkeypatch.setattr(MemoryFileSystem, "cp_file", break_off)
    with pytest.raises(DaskrigError, match="Can't write"):
        run_here(ARRAY, url)
    with pytest.raises((FileNotFoundError, ValueError)):
        zarr.open_array(url, mode="r")
    assert_same(zarr.open_array(run_here(ARRAY, url), mode="r")[...], BLURRED)


# HDF5 and NetCDF


def test_the_only_dataset_needs_no_name_and_several_are_listed(run_here):
    save("a.h5:/deep/one", ARRAY)
    assert run_here("a.h5", "b.h5") == "b.h5"
    assert_same(load("b.h5:/data"), BLURRED)
    save("a.h5:/two", ARRAY)
    for source, out in (("a.h5", None), ("a.h5:/three", None), (ARRAY, "a.h5")):
        with pytest.raises(ConfigError, match="/deep/one, /two"):
            run_here(source, out)
    with pytest.raises(ConfigError, match="is a group"):
        run_here(ARRAY, "a.h5:/deep", overwrite=True)


@pytest.mark.slow
@pytest.mark.parametrize("held", [None, "r", "r+"])
def test_a_result_goes_beside_its_source_in_an_hdf5_file(run, held):
    save("a.h5:/x", ARRAY, chunks=(13, 17))
    with h5py.File("a.h5", "a") as file:
        file.attrs["title"] = "survey"
    os.chmod("a.h5", 0o640)
    file = held and h5py.File("a.h5", held)
    run(file["x"] if held else "a.h5:/x", ("a.h5:/new/y", "a.h5:/z"), lambda b: (blur(b), -b))
    if held == "r+":
        file["later"] = [1]
    if held:
        file.close()
    with h5py.File("a.h5") as file:
        assert file.attrs["title"] == "survey"
        assert ("later" in file) == (held == "r+")
        assert_same(file["x"][...], ARRAY)
        assert_same(file["new/y"][...], BLURRED)
        assert_same(file["z"][...], -ARRAY)
    assert os.stat("a.h5").st_mode & 0o777 == 0o640


def test_a_dataset_that_another_run_adds_to_the_file_meanwhile_is_kept(run_here, monkeypatch):
    save("a.h5:/x", ARRAY)
    sync = disk.sync

    def sync_slowly(path):
        monkeypatch.setattr(disk, "sync", sync)
        save("a.h5:/theirs", -ARRAY)
        sync(path)

    monkeypatch.setattr(disk, "sync", sync_slowly)
    run_here(ARRAY, "a.h5:/ours")
    assert_same(load("a.h5:/ours"), BLURRED)
    assert_same(load("a.h5:/theirs"), -ARRAY)


def netcdf(name="a.nc", dtype="i2", **attributes):
    with netCDF4.Dataset(name, "w") as file:
        for dimension, length in {"time": None, "y": 37, "x": 45}.items():
            file.createDimension(dimension, length)
        file.createVariable("x", "f8", "x")[:] = np.arange(45) / 2
        file["x"].units = "km"
        fill = attributes.pop("_FillValue", None)
        values = file.createVariable("t", dtype, ("time", "y", "x"), zlib=True, fill_value=fill)
        values[:] = (field(3, 37, 45) - 50).astype(dtype)
        values.setncatts(attributes)
    return name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i2", {"scale_factor": 0.01, "add_offset": 273.15, "_FillValue": -9}),
        ("i2", {"scale_factor": np.float32(0.1), "add_offset": np.float32(1)}),
        ("i4", {"missing_value": 7}),
        ("i1", {"_Unsigned": "true", "_FillValue": -1, "scale_factor": np.float32(2)}),
        ("f4", {"_FillValue": np.nan}),
        ("f4", {"_FillValue": field(1)[0] - 50}),
        ("i4", {"_FillValue": -9, "scale_factor": np.float32(0.1)}),
        ("u1", {"missing_value": np.uint8([7, 8])}),
    ],
)
def test_netcdf_is_decoded_as_xarray_does_it(cluster, run, dtype, attributes):
    with xr.open_dataset(netcdf(dtype=dtype, **attributes)) as data:
        expected = data["t"].values
    with notices(cluster) as texts:
        assert_same(run("a.nc", fn=np.copy), expected)
    assert texts == []


@pytest.mark.slow
def test_a_netcdf_result_has_the_dimensions_of_its_source(run_here):
    netcdf()
    for _ in range(2):
        outs = ("a.nc:/copy", "a.nc:/highest", "b.nc:/highest")
        run_here("a.nc:/t", outs, lambda b: (b, b.max(axis=0), b.max(axis=0)), overwrite=True)
    with xr.open_dataset("a.nc") as same, xr.open_dataset("b.nc") as other:
        assert same["copy"].equals(same["t"])
        assert same["highest"].equals(same["t"].max("time"))
        assert other["highest"].identical(same["highest"])
    with netCDF4.Dataset("b.nc", "a") as file:
        file.title = "still writable"


@pytest.mark.slow
def test_a_virtual_dataset_is_a_source(run):
    save("part.h5:/x", ARRAY)
    layout = h5py.VirtualLayout(ARRAY.shape, ARRAY.dtype)
    layout[...] = h5py.VirtualSource("part.h5", "x", ARRAY.shape)
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("x", layout).attrs["missing_value"] = "none"
    assert_same(run("a.h5"), BLURRED)


def test_numbers_that_are_stored_as_text_still_decode(run_here):
    with h5py.File(save("a.h5:/x", np.int16([[2, -9]])).partition(":")[0], "a") as file:
        file["x"].attrs.update(missing_value="-9", scale_factor="0.5")
    assert_same(run_here("a.h5", fn=np.copy), np.array([[1, np.nan]]))


def virtual(path, part):
    layout = h5py.VirtualLayout(ARRAY.shape, ARRAY.dtype)
    layout[...] = h5py.VirtualSource(part, "x", ARRAY.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    return path


@pytest.mark.slow
def test_the_parts_of_a_virtual_dataset_are_found_beside_its_link(run):
    os.mkdir("cache")
    os.mkdir("data")
    save("data/part.h5:/x", ARRAY)
    os.symlink(os.path.abspath(virtual("cache/1f3a", "part.h5")), "data/a.h5")
    assert_same(run("data/a.h5"), BLURRED)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_virtual_dataset_is_read_while_the_script_has_a_part_open(run, mode):
    save("part.h5:/x", ARRAY)
    with h5py.File("part.h5", mode):
        assert_same(run(virtual("a.h5", "part.h5")), BLURRED)


def test_an_hdf5_file_that_another_process_is_writing_is_refused(run_here):
    save("a.h5:/x", ARRAY)
    script = "import h5py; file = h5py.File('a.h5', 'r+'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as writer:
        writer.stdout.readline()
        for source, out in (("a.h5", None), (ARRAY, "a.h5:/y")):
            with pytest.raises(ConfigError, match="open for writing elsewhere"):
                run_here(source, out)
        writer.communicate(b"\n")


@pytest.mark.slow
def test_hdf5_with_a_plugins_filter_is_read(cluster, run):
    script = "import h5py, hdf5plugin, numpy; h5py.File('a.h5', 'w').create_dataset"
    script += "('x', data=numpy.load('a.npy'), **hdf5plugin.Bitshuffle())"
    save("a.npy", ARRAY)
    subprocess.run([sys.executable, "-c", script], check=True)
    with notices(cluster) as texts:
        assert_same(run("a.h5"), BLURRED)
    assert texts == []


def test_netcdf_3_is_told_apart_from_damage(run_here):
    netCDF4.Dataset("a.nc", "w", format="NETCDF3_CLASSIC").close()
    with pytest.raises(ConfigError, match="NetCDF-3"):
        run_here("a.nc")


# GeoTIFF


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("float32", -9999), ("int16", -9999), ("uint8", None), ("bool", None)]
)
def test_a_geotiff_keeps_its_place_on_earth_and_its_nodata_where_that_fits(run_here, dtype, nodata):
    save("a.tif", ARRAY, nodata=-9999)
    run_here("a.tif", "b.tif", lambda block: block.astype(dtype))
    with rasterio.open("a.tif") as source, rasterio.open("b.tif") as result:
        assert (result.crs, result.transform) == (source.crs, source.transform)
        assert result.nodata == nodata
        assert result.block_shapes == [(256, 256)]
        assert result.compression is not None


def test_any_source_can_give_a_geotiff_its_place(run_here):
    run_here((ARRAY, save("a.tif", ARRAY)), "b.tif", np.add)
    with rasterio.open("b.tif") as result:
        assert result.crs == "EPSG:32616"


@pytest.mark.slow
def test_other_rasters_and_urls_are_sources(cluster, run, served):
    image = field(37, 45, dtype="uint8")
    rasterio.shutil.copy(save("a.tif", image), "a.vrt", driver="VRT")
    rasterio.shutil.copy("a.tif", "a.jp2", driver="JP2OpenJPEG", reversible=True, quality=100)
    MemoryFileSystem().put_file("a.tif", "/rasters/a.tif")
    urls = (f"{served}/a.tif", f"{served}/a.tif?signature=1", "memory://rasters/a.tif")
    for source in ("a.vrt", "a.jp2", *urls):
        with notices(cluster) as texts, rasterio.open(run(source, "b.tif", overwrite=True)) as tif:
            assert_same(tif.read(1), blur(image))
            assert (tif.crs, texts) == ("EPSG:32616", [])


def test_channels_become_bands(run_here):
    image = field(37, 45, 3, dtype="uint8")
    assert_same(load(run_here(image, "a.tif", np.copy, axes=(0, 1))), np.moveaxis(image, 2, 0))


# xarray and Dask


@pytest.mark.slow
@pytest.mark.parametrize("opened", ["loaded", "lazy", "dask"])
def test_a_data_array_comes_back_with_its_coordinates_and_attributes(cluster, run, opened):
    netcdf(scale_factor=0.5, units="K")
    with xr.open_dataset("a.nc", chunks={"time": 1} if opened == "dask" else None) as data:
        array = data["t"].assign_coords(time=[1, 2, 3], height=2.0)
        array = array.load() if opened == "loaded" else array
        with notices(cluster) as texts:
            same, highest = run(array, fn=lambda block: (blur(block), block.max(axis=0)))
        assert texts == []
        assert array.variable._in_memory == (opened == "loaded")
        assert same.identical(array.copy(data=blur(array.values)))
        assert highest.identical(array.max("time", keep_attrs=True))


@pytest.mark.slow
def test_a_dask_array_larger_than_memory_is_only_computed_near_each_tile(run):
    def chunk(block_info):
        (top, _), (left, _) = block_info[None]["array-location"]
        Path(folder, f"{top}-{left}-{os.getpid()}").touch()
        return np.ones((200, 200))

    folder = os.getcwd()
    lazy = da.map_blocks(chunk, chunks=((200,) * 4, (200,) * 4), meta=np.empty((0, 0)))
    with pytest.raises(ZeroDivisionError):
        run(lazy, fn=lambda block: 1 / 0, size=100, halo=0, check_seams=False)
    assert 0 < len(os.listdir()) < 16
    assert not any(name.endswith(f"-{os.getpid()}") for name in os.listdir())


# Workers that see other files than the driver


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "opened"),
    [
        *((name, str) for name in FILES[:4]),
        ("a.zarr", da.from_zarr),
    ],
)
@pytest.mark.parametrize("there", ["nothing", "another file"])
def test_data_goes_through_the_driver_if_workers_cannot_see_it(
    cluster, run, monkeypatch, name, opened, there
):
    # For each process, /proc/self is its own folder.
    if not os.path.exists("/proc/self/cwd"):
        pytest.skip("needs /proc")
    os.mkdir("theirs")
    save(name, ARRAY, chunks=(13, 17))
    if there == "another file":
        save(f"theirs/{name}", -ARRAY[::-1], chunks=(17, 13))
    theirs = os.path.abspath("theirs")
    monkeypatch.setattr(os.path, "realpath", os.path.abspath)
    out = name.replace("a.", "b.")

    class InTheirFolder:
        def __call__(self, block):
            raise AssertionError("workers get `blur` instead")

        def __reduce__(self):
            return (lambda: os.chdir(theirs) or blur), ()

    with notices(cluster) as texts:
        run(opened(f"/proc/self/cwd/{name}"), f"/proc/self/cwd/{out}", InTheirFolder())
    assert_same(load(out), BLURRED)
    assert ["through the driver" in text for text in texts] == [True]
    assert not [each for each in os.listdir("theirs") if each.startswith("b.")]
    shutil.rmtree("theirs")


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "error"), [("r", "read-only"), ("r+", "is packed")])
def test_an_open_output_that_cannot_take_plain_values_is_refused(in_process, mode, error):
    for name in ("a.zarr", "a.h5:/data", "a.tif"):
        save(name, ARRAY)
    zarr.open_array("a.zarr", mode="r+").attrs["scale_factor"] = 2
    with h5py.File("a.h5", "r+") as file, rasterio.open("a.tif", "r+") as raster:
        file["data"].attrs["scale_factor"] = 2
        raster.scales = (2,)
    with h5py.File("a.h5", mode) as file, rasterio.open("a.tif", mode) as raster:
        for out in (zarr.open_array("a.zarr", mode=mode), file["data"], raster):
            with pytest.raises(ConfigError, match=error):
                in_process.tiles(np.copy, ARRAY, out)


def test_a_result_that_is_none_leaves_its_path_unwritten(in_process):
    with notices(in_process) as said:
        found = in_process.tiles(lambda block: (None, block, None), ARRAY, ("a.npy", None, None))
    assert (found[0], found[2], os.listdir()) == ("a.npy", None, [])
    assert said == ["Result 0 is None, so a.npy was not written."]
    assert_same(found[1], ARRAY)
