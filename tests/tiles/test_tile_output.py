"""The choices of `Output`, read back with each format's own library."""

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from tile_files import assert_same, field, holes, load, open_labelled, save, take_log

from daskrig import ConfigError, Output

pytestmark = pytest.mark.slow
ARRAY = field(70, 90)
ATTRS = {"units": "m", "year": 2020}


@pytest.mark.parametrize("compression", ["none", "gzip", "LZW", "zstd", "lzma", "packbits"])
def test_a_geotiff_has_them(in_process, compression):
    out = Output("a.tif", compression=compression, chunks=(16, 32), attrs=ATTRS, nodata=-1)
    assert in_process.tiles(np.positive, ARRAY, out, size=25) is out
    with rasterio.open(out) as file:
        stored = file.profile.get("compress", "none")
        assert stored == compression.lower().replace("gzip", "deflate")
        assert (file.block_shapes, file.nodata) == ([(16, 32)], -1)
        assert file.tags().items() >= {"units": "m", "year": "2020"}.items()
        assert_same(file.read(1), ARRAY)


def test_a_cloud_optimised_geotiff_has_overviews_and_its_place(in_process):
    image = holes(field(2, 1100, 600))
    out = Output("a.tif", cog=True, compression="zstd", attrs=ATTRS)
    in_process.tiles(np.positive, save("in.tif", image), out)
    with rasterio.open("a.tif") as file, rasterio.open("in.tif") as source:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (file.overviews(1), file.compression.name) == ([2, 4], "zstd")
        assert (file.crs, file.transform) == (source.crs, source.transform)
        assert np.isnan(file.nodata) and file.tags()["units"] == "m"
        assert_same(file.read(), image)


@pytest.mark.parametrize(
    "choices",
    [{"chunks": 32}, {"compression": "deflate"}, {"chunks": (1, 16, 48), "compression": "lzma"}],
)
def test_a_stack_has_them(in_process, choices):
    image = field(3, 70, 90)
    in_process.tiles(np.positive, image, Output("a.ome.tif", **choices), size=25)
    with tifffile.TiffFile("a.ome.tif") as file:
        assert file.pages[0].is_tiled == ("chunks" in choices)
        assert (file.pages[0].compression != 1) == ("compression" in choices)
        assert_same(file.asarray(), image)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("compression", "shown"),
    [("zstd",) * 2, ("zlib", "gzip"), ("lz4",) * 2, ("blosc",) * 2, ("none", "()")],
)
def test_zarr_has_them(cluster, version, compression, shown):
    out = Output(
        "a.zarr", compression=compression, chunks=(20, 7), attrs=ATTRS | {"more": {"a": 1}}
    )
    cluster.tiles(np.positive, save("in.zarr", ARRAY, zarr_format=version), out, size=25)
    array = zarr.open_array("a.zarr")
    assert shown in str(array.compressors).lower()
    assert (array.chunks, dict(array.attrs)) == ((20, 7), out.attrs)
    assert_same(array[...], ARRAY)


def test_hdf5_and_netcdf_have_them(in_process):
    source = xr.DataArray(field(3, 70, 90), dims=("time", "y", "x"))
    choices = {"compression": "gzip", "chunks": {"time": 1, "x": 200, "y": 8}, "attrs": ATTRS}
    for name in ("a.h5", "a.nc"):
        in_process.tiles(np.positive, source, Output(name, **choices))
        with h5py.File(name) as file:
            assert (file["data"].compression, file["data"].chunks) == ("gzip", (1, 8, 90))
            assert_same(file["data"][...], source.values)
        with netCDF4.Dataset(name) as file:
            assert (file["data"].units, file["data"].year) == ("m", 2020)


@pytest.mark.parametrize("name", ["a.tif", "a.nc", "a.h5", "a.zarr/a", "two.zarr/a"])
@pytest.mark.parametrize("nodata", [-1, -32768])
@pytest.mark.parametrize("decode", [False, True])
def test_every_gap_gets_the_chosen_nodata_and_nothing_else_does(cluster, name, nodata, decode):
    zarr.open_group("two.zarr", zarr_format=2)
    array = field(40, 40, dtype="int16")
    array[3:25, 5] = -9999
    out = Output(name, nodata=nodata)
    source = save("in.tif", array, nodata=-9999)
    cluster.tiles(np.positive, source, out, size=10, decode=decode, where=lambda t: t.index != 15)
    array[30:, 30:] = -9999
    assert np.array_equal(open_labelled(name).isnull(), array == -9999)
    stored = load(name if name[-2:] not in ("nc", "h5") else f"{name}:/data")
    assert np.array_equal(stored, np.where(array == -9999, nodata, array))


@pytest.mark.parametrize("size", [200, 400])
@pytest.mark.parametrize(
    ("fn", "out", "error"),
    [
        (np.uint8, Output("a.tif", nodata=-1), "can't hold the nodata"),
        (np.isnan, Output("a.zarr", nodata=0), "can't hold the nodata"),
        (np.positive, Output("a.zarr", chunks=(1, 8, 8)), "doesn't fit"),
        (lambda b: b[None, None], Output("a.tif", cog=True), "can't have `cog`"),
        (np.complex64, Output("a.nc", compression="gzip"), "no type for"),
    ],
)
def test_a_choice_that_does_not_suit_the_result_is_refused_before_any_tile(
    in_process, tmp_path, fn, out, error, size
):
    def noting(block):
        with open(tmp_path / "log", "a") as log:
            print(block.size, file=log)
        return fn(block)

    with pytest.raises(ConfigError, match=error):
        in_process.tiles(noting, field(400, 400), out, size=size, checkpoint="ckpt")
    assert max(take_log(tmp_path / "log")) < size**2
    assert not list(tmp_path.glob("a.*"))
    with pytest.raises(ConfigError, match=error):
        in_process.tiles(noting, field(400, 400), out, size=size, check_seams=False)


def test_a_checkpoint_does_not_pass_off_an_output_with_other_choices(in_process):
    in_process.tiles(np.positive, ARRAY, "a.tif", checkpoint="ckpt")
    in_process.tiles(
        np.positive, ARRAY, Output("a.tif", nodata=-1), checkpoint="ckpt", overwrite=True
    )
    with rasterio.open("a.tif") as file:
        assert file.nodata == -1
