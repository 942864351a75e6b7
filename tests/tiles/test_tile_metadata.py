"""What results keep of their sources' metadata, and what is said when they can't."""

import numpy as np
import pytest
import rasterio
import xarray as xr
from rasterio.enums import ColorInterp
from tile_files import assert_same, field, notices, save

from daskrig._tiles.formats import netcdf

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

ARRAY = field(6, 8)


@pytest.fixture
def run(in_process):
    def run(source, out=None, fn=np.copy):
        with notices(in_process) as run.said:
            return in_process.tiles(fn, source, out, size=4)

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


def test_an_unpacked_result_reads_back_as_it_was_computed(run):
    packing = {"scale_factor": 0.01, "add_offset": 273.15, "_FillValue": np.int16(-9)}
    packed = xr.DataArray(ARRAY.astype("i2"), name="t", attrs={"units": "K", **packing})
    real, same = run(packed, fn=lambda block: (block * 0.01 + 273.15, block))
    assert ["packed" in text for text in run.said] == [True]
    assert (real.attrs, same.attrs) == ({"units": "K"}, packed.attrs)
    for result in (real, same):
        result.to_netcdf("a.nc")
        np.testing.assert_allclose(xr.load_dataarray("a.nc"), packed.values * 0.01 + 273.15)


@pytest.mark.parametrize(("dtype", "count"), [("u1", 1), ("f4", 1), ("u2", 0), ("bool", 0)])
def test_nodata_that_may_hide_real_values_gets_a_notice(run, dtype, count):
    run(save("a.tif", ARRAY.astype("u2"), nodata=0), "b.tif", lambda b: (b > 50).astype(dtype))
    assert ["inherits nodata=0" in text for text in run.said] == [True] * count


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


def test_a_palette_is_kept_and_a_lost_mask_or_scale_is_named(run):
    with rasterio.open(save("a.tif", ARRAY.astype("u1")), "r+") as tif:
        tif.write_colormap(1, {3: (10, 20, 30, 255)})
        tif.write_mask(ARRAY > 50)
        tif.scales = [0.5]
    run("a.tif", "b.tif")
    scale, mask = run.said
    assert "outputs get no scale" in scale and "mask band" in mask
    with rasterio.open("b.tif") as result:
        assert result.colormap(1)[3] == (10, 20, 30, 255)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"transform": rasterio.Affine(30, 0, 9e5, 0, -30, 4e6)}, "transforms"),
        ({"transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}, "transforms"),
        ({"crs": "EPSG:32617"}, "CRSs"),
        ({"transform": rasterio.Affine(30, 0, 5e5 + 1e-6, 0, -30, 4e6)}, None),
    ],
)
def test_rasters_of_different_places_get_a_notice(run, options, word):
    run((ARRAY, save("a.tif", ARRAY), save("b.tif", ARRAY, **options)), fn=lambda a, b, c: b + c)
    assert [text.split()[1] for text in run.said] == ([word] if word else [])


def test_arrays_with_different_coordinates_get_a_notice(run):
    array = curvilinear().v
    array.to_netcdf("a.nc")
    run(("a.nc", array, array[..., ::-1]), fn=lambda a, b, c: a)
    assert [text.partition(" differ")[0] for text in run.said] == [
        "The coordinates of a.nc and source 2"
    ]


def test_georeferencing_that_a_format_loses_is_named(run):
    curvilinear().to_netcdf("a.nc")
    for source, out, lost in [
        (save("a.tif", ARRAY, nodata=0), "b.nc", "georeferencing and nodata"),
        ("a.nc", "b.tif", "coordinates"),
        (curvilinear().v, "c.nc", "grid mapping"),
    ]:
        run(source, out)
        assert [text.startswith(f"{out} will lack the {lost} of") for text in run.said] == [True]


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_coordinates_and_bounds_do_not_count_as_datasets(run, name):
    data = curvilinear().assign(edges=(("x", "side"), np.zeros((8, 2))))
    data.x.attrs["bounds"] = "edges"
    (data.to_netcdf if name == "a.nc" else data.to_zarr)(name)
    assert_same(run(name), data.v.values)


@pytest.mark.parametrize("opened", [False, True])
def test_a_curvilinear_result_keeps_its_coordinates_and_grid_mapping(run, monkeypatch, opened):
    monkeypatch.setattr(netcdf, "_SLAB_VALUES", 20)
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
