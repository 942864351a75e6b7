"""Results have the values, gaps, axes and place that the whole-array result has."""

import os

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import rioxarray
import tifffile
import xarray as xr
import zarr
from rasterio.enums import ColorInterp
from tile_files import assert_same, field, load, notices, open_labelled, save

from daskrig import ConfigError
from daskrig._tiles.metadata import cf

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

ARRAY = field(6, 8)


@pytest.fixture
def run(in_process):
    def run(source, out=None, fn=np.copy, **options):
        with notices(in_process) as run.said:
            return in_process.tiles(fn, source, out, **{"size": 4, **options})

    return run


def curvilinear(shift=0.0):
    crs = {"grid_mapping_name": "polar_stereographic", "standard_parallel": 70.0 + shift}
    coordinates = {
        "lat": (("y", "x"), ARRAY + shift, {"units": "degrees_north"}),
        "lon": (("y", "x"), -ARRAY),
        "depth": ("z", [1.0, 5.0]),
        "x": np.arange(8.0) + shift,
        "time": np.datetime64("2020-01-02", "ns"),
    }
    values = (("z", "y", "x"), field(2, 6, 8), {"grid_mapping": "crs"})
    return xr.Dataset({"v": values, "crs": ((), 7, crs)}, coordinates)


@pytest.mark.slow
def test_an_unpacked_result_reads_back_as_it_was_computed(run):
    packing = {"scale_factor": 0.01, "add_offset": 273.15, "_FillValue": np.int16(-9)}
    packed = xr.DataArray(ARRAY.astype("i2"), name="t", attrs={"units": "K", **packing})
    real, same = run(packed, fn=lambda block: (block * 0.01 + 273.15, block))
    assert (real.attrs, same.attrs) == ({"units": "K"}, packed.attrs)
    for result in (real, same):
        result.to_netcdf("a.nc")
        np.testing.assert_allclose(xr.load_dataarray("a.nc"), packed.values * 0.01 + 273.15)


def widen_gaps(block):
    near = (block == 0) | np.pad(block[:, 1:] == 0, [(0, 0), (1, 0)])
    return np.where(near, 0, block + 1)


@pytest.mark.parametrize("out", ["b.tif", "b.nc", "b.zarr/v", "two.zarr/v"])
@pytest.mark.parametrize(
    ("dtype", "nodata", "fn", "marked"),
    [
        ("u2", 0, lambda b: (b > 50).astype("u1"), []),
        ("u2", 0, lambda b: (b > 50).astype("u2"), []),
        ("u1", 255, lambda b: (b > 50) * np.uint8(255), []),
        ("u1", 0, lambda b: b // 30, []),
        ("u2", 0, lambda b: b * 2, [0]),
        ("u2", 0, lambda b: b * 0.5, [0]),
        ("u2", 0, lambda b: np.where(b > 50, b, 0), [0]),
        ("u2", 0, widen_gaps, [0]),
        ("u2", 0, lambda b: np.where(b == 0, np.nan, b // 30), []),
        ("i2", -9999, lambda b: np.where(b == -9999, np.nan, b), []),
        ("i2", -9999, lambda b: np.where(b < 30, -9999, b + 1), [-9999]),
        ("f4", -9999, lambda b: np.where(b > 80, np.nan, b), [-9999]),
    ],
)
def test_the_missing_pixels_are_marked_and_no_others(run, out, dtype, nodata, fn, marked):
    zarr.open_group("two.zarr", zarr_format=2)
    stored = (ARRAY + 1).astype(dtype)
    stored[1, 4] = stored[5, 0] = nodata
    run(save("a.tif", stored, nodata=nodata), out, fn, halo=1)
    expected = fn(stored)
    expected = np.where(np.isin(expected, marked), np.nan, expected)
    np.testing.assert_array_equal(open_labelled(out), expected)
    if out == "b.tif":
        with rasterio.open(out) as tif:
            assert np.array_equal(tif.read_masks(1) == 0, np.isnan(expected))


@pytest.mark.parametrize("colours", ["red green blue", "red green blue alpha", "blue green red"])
def test_unchanged_bands_keep_their_colours_and_names(run, colours):
    names = tuple(colours.split())
    with rasterio.open(save("a.tif", field(len(names), 6, 8, dtype="u1")), "r+") as tif:
        tif.colorinterp, tif.descriptions = [ColorInterp[name] for name in names], names
    run("a.tif", ("b.tif", "c.tif"), lambda block: (block, block / 2))
    assert run.said == []
    with rasterio.open("b.tif") as same, rasterio.open("c.tif") as other:
        assert tuple(each.name for each in same.colorinterp) == same.descriptions == names
        assert (other.colorinterp[0], other.descriptions[0]) == (ColorInterp.gray, None)


def test_a_palette_and_a_mask_band_are_kept(run):
    with rasterio.open(save("a.tif", ARRAY.astype("u1")), "r+") as tif:
        tif.write_colormap(1, {3: (10, 20, 30, 255)})
        tif.write_mask(ARRAY > 50)
    with rasterio.open(run("a.tif", "b.tif")) as result:
        assert result.colormap(1)[3] == (10, 20, 30, 255)
        assert np.array_equal(result.read_masks(1) > 0, ARRAY > 50)
    with pytest.raises(ConfigError, match=r"mask band.*decode=True"):
        run("a.tif", "b.nc")
    assert np.array_equal(open_labelled(run("a.tif", "b.nc", decode=True)).notnull(), ARRAY > 50)


@pytest.mark.filterwarnings("ignore:.* differ across bands")
def test_a_scaled_geotiff_needs_a_word_on_decoding(run):
    stored = field(2, 6, 8, dtype="u1")
    with rasterio.open(save("a.tif", stored), "r+") as tif:
        tif.scales = [0.5, 2]
        tif.offsets = [1, 0]
    with rasterio.open("a.tif") as tif:
        for source in ("a.tif", tif):
            with pytest.raises(ConfigError, match="decode=True"):
                run(source)
            assert_same(run(source, decode=False), stored)
            assert_same(run(source, decode=True), np.stack([stored[0] * 0.5 + 1, stored[1] * 2.0]))
    with pytest.raises(ConfigError, match="decode=True"):
        run(rioxarray.open_rasterio("a.tif"))
    for drop in (False, True):
        with pytest.raises(ConfigError, match="different scales"):
            run(rioxarray.open_rasterio("a.tif").sel(band=2, drop=drop), decode=True)
    with rasterio.open("a.tif", "r+") as tif:
        tif.scales = [2, 2]
        tif.offsets = [0, 0]
    with pytest.raises(ConfigError, match="decode=True"):
        run(rioxarray.open_rasterio("a.tif"))
    assert_same(run(rioxarray.open_rasterio("a.tif"), decode=True).values, stored * 2.0)


def test_a_netcdf4_variable_is_decoded_with_nan_for_gaps(run):
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -9999}
    array = xr.DataArray(np.where(ARRAY > 50, ARRAY, np.nan), name="v")
    array.to_netcdf("a.nc", encoding={"v": packing})
    expected = xr.load_dataarray("a.nc").values
    with netCDF4.Dataset("a.nc") as file:
        assert_same(run(file["v"], decode=True), expected)


def test_a_plain_zarr_array_is_unpacked_and_keeps_its_zeros(run):
    stored = (ARRAY // 30).astype("i2")
    zarr.open_array(save("a.zarr", stored, zarr_format=2)).attrs["scale_factor"] = 0.5
    assert_same(run("a.zarr"), stored * 0.5)
    assert_same(run("a.zarr", decode=False), stored)


@pytest.mark.parametrize("suffix", [".tif", ".nc", ".zarr"])
@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"transform": rasterio.Affine(30, 0, 5e5 + 300, 0, -30, 4e6)}, "10 pixels apart"),
        ({"transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}, "transforms"),
        ({"crs": "EPSG:32617"}, "EPSG:32616 and EPSG:32617"),
        ({"transform": rasterio.Affine(30, 0, 5e5 + 1e-6, 0, -30, 4e6)}, None),
    ],
)
def test_rasters_of_different_places_are_refused(run, options, word, suffix):
    sources = (ARRAY, save("a.tif", ARRAY), run(save("b.tif", ARRAY, **options), f"c{suffix}"))
    if word is None:
        assert_same(run(sources, fn=lambda a, b, c: b + c), 2 * ARRAY)
    else:
        with pytest.raises(ConfigError, match=f"(?s){word}.*reproject_match"):
            run(sources, fn=lambda a, b, c: b + c)


def test_arrays_with_different_coordinates_are_refused(run):
    array = curvilinear().v
    array.to_netcdf("a.nc")
    run(("a.nc", array), fn=np.add)
    days = np.arange(6) * np.timedelta64(1, "D") + np.datetime64("2020-01-01", "ns")
    dated = xr.DataArray(ARRAY, {"day": days}, ("day", "x"))
    square = xr.DataArray(ARRAY[:, :6], dims=("y", "x"))
    for pair in [
        ("a.nc", array[..., ::-1]),
        ("a.nc", array.assign_coords(lat=array.lat + 90)),
        (dated, dated.assign_coords(day=days + np.timedelta64(1, "D"))),
        (square, square.T),
    ]:
        with pytest.raises(ConfigError, match="don't match"):
            run(pair, fn=np.add)


@pytest.mark.parametrize("out", ["b.tif", "b.nc", "b.zarr/v"])
@pytest.mark.parametrize(
    ("change", "pixel"),
    [
        (lambda a: a[::2, 1::2], (60, 0, 500015, 0, -60, 4000015)),
        (lambda a: a.coarsen(x=2, y=3).mean(), (60, 0, 500000, 0, -90, 4000000)),
        (lambda a: a[::-1], (30, 0, 500000, 0, 30, 3999820)),
        (lambda a: a[2:3], (30, 0, 500000, 0, -30, 3999940)),
    ],
)
def test_a_data_array_lies_where_its_coordinates_say(run, out, change, pixel):
    source = change(rioxarray.open_rasterio(save("a.tif", ARRAY))[0])
    run(source, out)
    if out != "b.tif":
        assert tuple(open_labelled(out).rio.transform())[:6] == pixel or len(source) == 1
        out = run(out, "c.tif")
    with rasterio.open(out) as tif:
        assert (tif.crs, tuple(tif.transform)[:6]) == ("EPSG:32616", pixel)


@pytest.mark.parametrize("between", ["b.tif", "b.nc", "b.h5", "b.zarr", "b.zarr/v"])
@pytest.mark.parametrize(
    "options",
    [
        {"crs": "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=39.25 +lon_0=198 +R=6371229"},
        {"crs": "+proj=eqearth +lon_0=11 +datum=WGS84"},
        {"transform": rasterio.Affine(30, 4, 5e5, 3, -30, 4e6)},
    ],
)
def test_an_unusual_place_survives_a_trip_through_any_format(run, between, options):
    run(run(save("a.tif", ARRAY, **options), between), "c.tif")
    with rasterio.open("a.tif") as source, rasterio.open("c.tif") as result:
        assert source.crs
        assert (result.crs, result.transform) == (source.crs, source.transform)
    run(ARRAY, "c.tif", overwrite=True)
    assert not os.path.exists("c.tif.aux.xml")


def test_control_points_survive_a_trip_through_netcdf(run):
    points = [rasterio.control.GroundControlPoint(n, 2 * n, 10 + n, 50 - n, 0) for n in range(3)]
    run(run(save("a.tif", ARRAY, transform=None, gcps=points), "b.nc"), "c.tif")
    with rasterio.open("c.tif") as tif:
        assert [(p.row, p.col, p.x, p.y) for p in tif.gcps[0]][2] == (2, 4, 12, 48)
        assert tif.gcps[1] == "EPSG:32616"


@pytest.mark.parametrize(
    ("attrs", "units", "crs", "step"),
    [
        ({"crs": "+init=epsg:32616"}, ["m", "m"], "EPSG:32616", 2),
        ({"grid_mapping": "crs"}, ["km", "km"], "EPSG:32616", 2000),
        ({}, ["degrees_north", "degrees_east"], "EPSG:4326", 2),
    ],
)
def test_a_netcdf_files_place_is_understood_however_it_is_stated(run, attrs, units, crs, step):
    coordinates = {
        name: (name, np.arange(length) * 2.0, {"units": unit})
        for name, length, unit in zip("yx", ARRAY.shape, units, strict=True)
    }
    mapping = ((), 0, {"crs_wkt": rasterio.CRS.from_string(crs).to_wkt()})
    xr.Dataset({"v": (("y", "x"), ARRAY, attrs), "crs": mapping}, coordinates).to_netcdf("a.nc")
    with xr.open_dataset("a.nc") as data:
        for source in ("a.nc", data.v):
            with rasterio.open(run(source, "b.tif", overwrite=True)) as tif:
                assert (tif.crs, tif.transform.a, tif.transform.c) == (crs, step, -step / 2)


@pytest.mark.slow
def test_coordinates_that_a_format_cannot_hold_are_named(run):
    curvilinear().to_netcdf("a.nc")
    for out in ("b.tif", "b.zarr"):
        run("a.nc", out)
        assert [text.startswith(f"{out} has no room") for text in run.said] == [True]


@pytest.mark.parametrize("dims", [("lat", "lon", "time"), ("lat", "time", "lon"), ("time", "n")])
@pytest.mark.parametrize("options", [{"size": None}, {"size": 2}, {"size": None, "halo": (1, 1)}])
def test_time_stays_whole_unless_the_call_asks_to_cut_it(run, dims, options):
    array = xr.DataArray(field(*[6] * len(dims)), dims=dims)

    def anomaly(block):
        return block - block.max(axis=dims.index("time"), keepdims=True)

    assert_same(run(array, fn=anomaly, check_seams=False, **options).values, anomaly(array.values))
    with pytest.raises(ConfigError, match="Tiling changes"):
        run(array, fn=anomaly, size=(2,) * len(dims))


@pytest.mark.parametrize(
    ("fn", "dims"),
    [
        (lambda b: b * 2, ("time", "z")),
        (lambda b: b - np.ones((3, 1, 1, 1)), ("time", "z")),
        (lambda b: b.max(axis=0), ("z",)),
        (lambda b: b.swapaxes(0, 1), ("z", "time")),
        (lambda b: np.stack([b.min(0), b.max(0), b.sum(0)]), ("dim_0", "z")),
        (lambda b: np.stack([b.max((0, 1))] * 3), ("dim_0",)),
    ],
)
def test_an_axis_keeps_its_coordinates_only_if_it_remains(run, fn, dims):
    array = xr.DataArray(
        field(3, 3, 6, 8), {"time": [1, 2, 3], "z": [7, 8, 9]}, ["time", "z", "y", "x"]
    )
    result = run(array, fn=fn)
    assert result.dims == (*dims, "y", "x")
    assert set(result.coords) == set(dims) - {"dim_0"}


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_an_array_with_no_names_goes_into_a_store_that_xarray_still_opens(run, version):
    curvilinear().to_zarr("a.zarr", zarr_format=version)
    mask = (ARRAY > 50).astype("u1")
    run(mask, "a.zarr/u")
    run(ARRAY[:3], "a.zarr/u", overwrite=True)
    run(mask, "a.zarr/w")
    data = xr.open_zarr("a.zarr").load()
    assert_same(data.u.values, ARRAY[:3])
    assert_same(data.w.values, mask)
    assert data.v.identical(curvilinear().v)


@pytest.mark.parametrize("fill", [0, np.nan])
def test_empty_zarr_chunks_are_left_out(run, fill):
    source = zarr.create_array("a.zarr", shape=(8, 8), chunks=(4, 4), dtype="f4", fill_value=fill)
    source[5, 5] = 1
    result = zarr.open_array(run("a.zarr", "b.zarr", checkpoint="ckpt"))
    assert result.nchunks_initialized == 1
    assert_same(result[...], source[...])


@pytest.mark.parametrize("model", ["NETCDF4", "NETCDF4_CLASSIC"])
@pytest.mark.parametrize("dtype", ["f2", "c8", "i8", "u1", "u4", "bool", "M8[s]"])
def test_netcdf_gets_a_type_that_it_has_or_the_call_is_refused(run, model, dtype):
    xr.Dataset({"v": (("y", "x"), ARRAY)}).to_netcdf("a.nc", format=model)
    result = xr.DataArray(ARRAY.astype("i4").astype(dtype), {"n": np.arange(6)}, ("n", "x"))
    if dtype in ("c8", "M8[s]") or (dtype == "i8" and model != "NETCDF4"):
        with pytest.raises(ConfigError, match=r"NetCDF.*has no"):
            run(result, "a.nc:/w")
    else:
        assert open_labelled(run(result, "a.nc:/w")).equals(result)
    with netCDF4.Dataset("a.nc", "a") as file:
        assert file.data_model == model
        file.createVariable("later", "f4", ("y", "x"))[:] = file["v"][:]


def test_a_variable_is_as_long_as_its_unlimited_dimension(run):
    with netCDF4.Dataset("a.nc", "w") as file:
        for name, length in {"time": None, "y": 6, "x": 8}.items():
            file.createDimension(name, length)
        file.createVariable("long", "f4", ("time", "y", "x"))[:5] = 1
        file.createVariable("short", "i2", ("time", "y", "x"), fill_value=-1)[:2] = 1
    expected = xr.load_dataset("a.nc").short
    assert_same(run("a.nc:/short"), expected.values)
    assert open_labelled(run("a.nc:/short", "a.nc:/copy")).equals(expected)


def test_an_hdf5_file_with_a_broken_link_still_takes_a_result(run):
    with h5py.File("b.h5", "w") as file:
        file["gone"] = h5py.SoftLink("/nowhere")
    assert_same(load(run(save("a.tif", ARRAY), "b.h5:/v")), ARRAY)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "tile": (16, 16)}])
def test_pages_that_were_written_one_by_one_are_a_stack(cluster, options):
    stack = field(5, 20, 30)
    with tifffile.TiffWriter("a.tif") as file:
        for page in stack:
            file.write(page, resolution=(50, 25), resolutionunit="centimeter", **options)
    with tifffile.TiffFile(cluster.tiles(np.negative, "a.tif", "b.tif", size=8)) as file:
        assert_same(file.asarray(), -stack)
        assert (len(file.pages), file.pages[0].resolution) == (5, (50, 25))


@pytest.mark.parametrize("between", ["b.tif", "b.nc", "b.zarr/v"])
def test_an_ome_tiff_keeps_its_axes_and_pixel_sizes(run, between):
    sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2.0}
    metadata = {"axes": "TZCYX", "Channel": {"Name": ["DAPI", "GFP"]}, **sizes}
    stack = field(2, 5, 2, 6, 8, dtype="u2")
    tifffile.imwrite("a.ome.tif", stack, metadata=metadata, compression="zlib")
    run(run("a.ome.tif", between, lambda block: block.max(axis=0)), "c.ome.tif")
    with tifffile.TiffFile("c.ome.tif") as file:
        assert file.series[0].axes == "ZCYX"
        assert_same(file.asarray(), stack.max(axis=0))
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    assert {key: pixels[key] for key in sizes} == sizes
    assert [channel["Name"] for channel in pixels["Channel"]] == ["DAPI", "GFP"]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 20, 40, 3), {"photometric": "rgb", "compression": "zlib", "rowsperstrip": 7}),
        ((2, 3, 20, 40), {"photometric": "rgb", "planarconfig": "separate", "tile": (16, 16)}),
        ((5, 20, 40), {"byteorder": ">", "compression": "lzw", "predictor": True}),
        ((2, 1, 5, 20, 40), {"compression": "zlib", "tile": (16, 32)}),
        ((2, 20, 20, 40), {"volumetric": True, "tile": (16, 16, 16)}),
        ((5, 20, 40), {"compression": "jpeg", "tile": (16, 16)}),
    ],
)
def test_a_stack_is_read_as_tifffile_reads_it(run, shape, options):
    tifffile.imwrite("a.tif", field(*shape, dtype="u1"), **options)
    assert_same(run("a.tif", size=(3, 9, 11)), tifffile.imread("a.tif"))


def test_a_hyperstack_stays_one(run):
    metadata = {"axes": "ZYX", "spacing": 3.0, "unit": "um"}
    tifffile.imwrite("a.tif", field(3, 6, 8), imagej=True, resolution=(4, 4), metadata=metadata)
    with tifffile.TiffFile(run("a.tif", "b.tif")) as file:
        assert (file.series[0].axes, file.pages[0].resolution) == ("ZYX", (4, 4))
        assert (file.imagej_metadata["spacing"], file.imagej_metadata["unit"]) == (3, "um")


def test_one_of_several_images_must_be_named(run):
    with tifffile.TiffWriter("a.ome.tif") as file:
        file.write(ARRAY)
        file.write(-ARRAY)
    with pytest.raises(ConfigError, match=r"a\.ome\.tif:/0"):
        run("a.ome.tif")
    assert_same(run("a.ome.tif:/1"), -ARRAY)


def test_a_stack_on_a_map_keeps_its_place(run):
    run(save("a.tif", ARRAY), "b.tif", lambda block: block * np.ones((2, 5, 1, 1), "f4"))
    run("b.tif", "c.tif", lambda block: block[1, 4])
    with rasterio.open("a.tif") as source, rasterio.open("c.tif") as result:
        assert (result.crs, result.transform) == (source.crs, source.transform)
        assert_same(result.read(1), ARRAY)


def test_overviews_and_masks_are_not_pages(run):
    with rasterio.open(save("a.tif", field(600, 600)), "r+") as tif:
        tif.write_mask(True)
    rasterio.shutil.copy("a.tif", "cog.tif", driver="COG", blocksize=128)
    assert_same(run("cog.tif", size=None), field(600, 600))


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_coordinates_and_bounds_do_not_count_as_datasets(run, name):
    data = curvilinear().assign(edges=(("x", "side"), np.zeros((8, 2))))
    data.x.attrs["bounds"] = "edges"
    (data.to_netcdf if name == "a.nc" else data.to_zarr)(name)
    assert_same(run(name), data.v.values)


@pytest.mark.slow
@pytest.mark.parametrize("opened", [False, True])
def test_a_curvilinear_result_keeps_its_coordinates_and_grid_mapping(run, monkeypatch, opened):
    monkeypatch.setattr(cf, "SLAB_VALUES", 20)
    curvilinear().to_netcdf("a.nc")
    curvilinear(shift=1).to_netcdf("other.nc")
    before = xr.load_dataset("a.nc", decode_coords="all")
    outs = ("a.nc:/w", "b.nc:/w", "b.nc:/top", "other.nc:/w")
    run(before.v if opened else "a.nc:/v", outs, lambda b: (b, b, b[0], b))
    assert run.said == []
    same, new, other = (
        xr.load_dataset(name, decode_coords="all") for name in ("a.nc", "b.nc", "other.nc")
    )
    assert set(same.variables) == {*before.variables, "w"}
    assert set(new.coords) == set(before.coords)
    for result in (same.w, new.w, new.top):
        assert result.encoding["grid_mapping"] == "crs"
        assert {"lat", "lon", "time"} <= set(result.encoding["coordinates"].split())
        assert result.lat.variable.identical(before.lat.variable)
        assert result.time == before.time
        assert result.crs.attrs == before.crs.attrs
    assert "depth" not in new.top.encoding["coordinates"]
    assert other[other.w.encoding["grid_mapping"]].attrs == before.crs.attrs
    assert "lat_" in other.w.encoding["coordinates"].split()
    assert_same(other.lat_.values, ARRAY)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_an_overwritten_tiffs_world_file_does_not_place_the_new_one(in_process, tmp_path):
    out = tmp_path / "w.tif"
    in_process.tiles(np.negative, np.ones((8, 8), "float32"), out)
    (tmp_path / "w.tfw").write_text("2\n0\n0\n-2\n100\n200\n")
    in_process.tiles(np.negative, np.ones((8, 8), "float32"), out, overwrite=True)
    with rasterio.open(out) as written:
        assert written.transform.is_identity


@pytest.mark.slow
def test_a_slice_with_its_whole_files_control_points_is_refused(in_process):
    points = [rasterio.control.GroundControlPoint(r, c, c, r) for r, c in [(0, 0), (8, 4), (2, 8)]]
    with rioxarray.open_rasterio(save("in.tif", field(9, 9), gcps=points, transform=None)) as whole:
        in_process.tiles(np.copy, whole, "whole.tif")
        part = whole[:, 2:]
        with pytest.raises(ConfigError, match="are those of a whole file"):
            in_process.tiles(np.copy, part, "a.tif")
        bare = whole.drop_vars(["x", "y"], errors="ignore")
        in_process.tiles(np.copy, bare[0], "bare.tif")
        for flipped in (
            whole[:, ::-1],
            bare[:, ::-1],
            bare[0, :, ::-1],
            bare[:, ::-1, ::-1].load(),
        ):
            with pytest.raises(ConfigError, match="cut or flipped"):
                in_process.tiles(np.copy, flipped, "a.tif")
        for point in points:
            point.row -= 2
        in_process.tiles(np.copy, part.rio.write_gcps(points, "EPSG:32616"), "a.tif")
    with rasterio.open("a.tif") as file:
        assert [point.row for point in file.gcps[0]] == [-2, 6, 0]


@pytest.mark.slow
@pytest.mark.parametrize("out", ["a.nc", "a.tif"])
def test_a_netcdf4_variable_keeps_its_coordinates(in_process, out):
    axes = {"lat": np.arange(6.0, 0, -1), "lon": np.arange(8.0)}
    array = xr.DataArray(field(6, 8), axes, name="v").assign_coords(row=("lat", list("abcdef")))
    array.to_netcdf(
        "in.nc", encoding={"lon": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    )
    with netCDF4.Dataset("in.nc") as file:
        in_process.tiles(np.copy, file["v"], out, size={"lat": 2}, decode=True)
    found = open_labelled(out)
    for dim, expected in zip(found.dims, axes.values(), strict=True):
        assert np.array_equal(found[dim], expected)


@pytest.mark.parametrize("step", [1, 2])
def test_a_plain_tiff_keeps_its_resolution(in_process, step):
    tifffile.imwrite("in.tif", field(8, 8), resolution=(300, 200), resolutionunit="CENTIMETER")
    in_process.tiles(lambda block: block[::step, ::step], "in.tif", "a.tif", scale=1 / step)
    with tifffile.TiffFile("a.tif") as file:
        assert file.pages[0].resolution == (300 / step, 200 / step)
        assert file.pages[0].resolutionunit == 3


POINTS = [rasterio.control.GroundControlPoint(r, c, c, r) for r, c in [(0, 0), (8, 4), (2, 8)]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["points", "points in NetCDF", "transform"])
def test_a_place_that_counts_pixels_is_right_or_refused_after_any_slice(in_process, kind):
    points = {"gcps": POINTS, "transform": None} if "points" in kind else {}
    path = save("in.tif", field(9, 9), **points)
    if kind == "points in NetCDF":
        opened = xr.open_dataarray(in_process.tiles(np.copy, path, "in.nc"))
    else:
        opened = rioxarray.open_rasterio(path, parse_coordinates=False)
    with opened as whole:
        in_process.tiles(np.copy, whole, "whole.tif")
        with rasterio.open("whole.tif") as ours, rasterio.open(path) as theirs:
            assert (ours.transform, len(ours.gcps[0])) == (theirs.transform, len(theirs.gcps[0]))
        for part in (whole[..., 2:], whole[..., ::-1], whole[..., ::-1, :], whole.T):
            for source in (part, part * np.float32(2)):  # The second has forgotten its file.
                with pytest.raises(ConfigError, match="cut or flipped"):
                    in_process.tiles(np.copy, source, "a.tif")
                assert_same(in_process.tiles(np.copy, source).values, source.values)


@pytest.mark.slow
def test_a_place_that_the_caller_wrote_is_believed(in_process):
    bare = xr.DataArray(field(9, 9), dims=("y", "x"))
    in_process.tiles(np.copy, bare.rio.write_gcps(POINTS, "EPSG:32616") * 2, "points.tif")
    transform = rasterio.Affine(2, 0, 10, 0, -2, 50)
    in_process.tiles(np.copy, bare.rio.write_transform(transform) * 2, "transform.tif")
    with rasterio.open("points.tif") as points, rasterio.open("transform.tif") as other:
        assert (len(points.gcps[0]), other.transform) == (3, transform)


@pytest.mark.slow
def test_gaps_come_from_whichever_source_has_them(run):
    data = field(6, 8, dtype="u1") + 1
    data[2, 3] = 0
    save("masked.tif", data)
    with rasterio.open("masked.tif", "r+") as file:
        file.write_mask(np.arange(48).reshape(6, 8) != 5)
    sources = (save("plain.tif", data), save("gaps.tif", data, nodata=0), "masked.tif")
    with rasterio.open(run(sources, "a.tif", fn=lambda a, b, c: b)) as file:
        assert file.nodata == 0
        assert np.flatnonzero(file.read(1, masked=True).mask).tolist() == [5, 19]
    with pytest.raises(ConfigError, match="can't follow `scale`"):
        run("masked.tif", "b.tif", fn=lambda block: block[::2, ::2], scale=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("between", ["b.tif", "b.nc"])
def test_control_points_and_rpcs_follow_scale_in_either_form(run, between):
    terms = {f"{a}_{b}_coeff": [1.0] + [0.0] * 19 for a in ("line", "samp") for b in ("num", "den")}
    names = ("height", "lat", "long", "line", "samp")
    terms |= {f"{name}_{part}": 3.5 for name in names for part in ("off", "scale")}
    source = save("a.tif", ARRAY, transform=None, gcps=POINTS, rpcs=rasterio.rpc.RPC(**terms))
    run(run(source, between), "c.tif", fn=lambda block: block[::2], scale=(0.5, 1))
    with rasterio.open("c.tif") as file:
        assert [(p.row, p.col) for p in file.gcps[0]] == [(0, 0), (4, 4), (1, 8)]
        assert (file.rpcs.line_off, file.rpcs.line_scale, file.rpcs.samp_off) == (1.5, 1.75, 3.5)


@pytest.mark.slow
def test_one_crs_may_be_written_in_two_ways(run):
    other = rasterio.CRS.from_proj4("+proj=tmerc +lon_0=-87 +k=0.9996 +x_0=500000 +ellps=WGS84")
    assert_same(run((save("a.tif", ARRAY), save("b.tif", ARRAY, crs=other)), fn=np.add), 2 * ARRAY)


@pytest.mark.slow
def test_a_transposed_raster_keeps_every_pixel_where_it_was(run):
    with rioxarray.open_rasterio(save("a.tif", ARRAY)) as array:
        run(array[0].T, "b.tif")
    with rasterio.open("b.tif") as file:
        assert file.read(1)[file.index(float(array.x[6]), float(array.y[1]))] == ARRAY[1, 6]
