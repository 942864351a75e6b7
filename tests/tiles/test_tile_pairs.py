"""Every pair of formats, written and read by each format's usual library."""

import itertools
import tempfile
from dataclasses import dataclass

import numpy as np
import pytest
import rasterio
import rioxarray  # noqa: F401
import tifffile
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from tile_files import blur, field, notices, open_labelled

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

FORMATS = {
    "npy": "a.npy",
    "geotiff": "a.tif",
    "stack": "a.ome.tif",
    "netcdf": "a.nc:/v",
    "hdf5": "a.h5:/v",
    "zarr2": "a.zarr/v",
    "zarr3": "a.zarr/v",
}
WITHOUT_PLACE = {"npy", "stack"}
FUNCTIONS = {
    "blur": blur,
    "highest": lambda block: blur(block).reshape(-1, *block.shape[-2:]).max(axis=0),
    "mask": lambda block: (block > 20).astype("u1"),
    "more gaps": lambda block: np.where(block > 20, np.nan, block),
}


@dataclass
class Scene:
    stored: np.ndarray
    nodata: int | None
    scale: float | None
    crs: str
    transform: rasterio.Affine

    @property
    def real(self):
        return np.where(self.stored == self.nodata, np.nan, self.stored) * (self.scale or 1.0)


@st.composite
def scenes(draw):
    shape = (
        *draw(st.sampled_from([(), (2,), (5,)])),
        draw(st.integers(2, 20)),
        draw(st.integers(5, 20)),
    )
    dtype, nodata = draw(st.sampled_from([("i2", -9999), ("u2", 0), ("f4", -9999), ("f4", None)]))
    stored = field(*shape, seed=draw(st.integers(0, 99))).round().astype(dtype)
    if nodata is not None:
        stored[field(*shape, seed=100) < 10] = nodata
    crs, step, x, y = draw(
        st.sampled_from([("EPSG:32616", 30, 5e5, 4e6), ("EPSG:4326", 0.1, -84.3, 36.7)])
    )
    transform = rasterio.Affine(step, 0, x, 0, step * draw(st.sampled_from([-1, 2])), y)
    return Scene(stored, nodata, draw(st.sampled_from([None, 0.5])), crs, transform)


def write(kind, path, scene):
    if kind == "npy":
        return np.save(path, scene.real)
    if kind == "stack":
        axes = "ZYX"[-scene.stored.ndim :]
        return tifffile.imwrite(path, scene.real, metadata={"axes": axes})
    height, width = scene.stored.shape[-2:]
    if kind == "geotiff":
        bands = scene.stored.reshape(-1, height, width)
        shape = (width, height, len(bands))
        place = (scene.crs, scene.transform)
        with rasterio.open(path, "w", "GTiff", *shape, *place, bands.dtype, scene.nodata) as tif:
            tif.write(bands)
            tif.scales = [scene.scale or 1] * len(bands)
        return None
    coordinates = {
        "x": scene.transform.c + scene.transform.a * (np.arange(width) + 0.5),
        "y": scene.transform.f + scene.transform.e * (np.arange(height) + 0.5),
    }
    array = xr.DataArray(scene.real, coordinates, ("time", "y", "x")[-scene.stored.ndim :], "v")
    array = array.rio.write_crs(scene.crs)
    array.encoding |= {"dtype": scene.stored.dtype, "_FillValue": scene.nodata}
    array.encoding |= {"scale_factor": scene.scale} if scene.scale else {}
    if kind.startswith("zarr"):
        return array.to_zarr(path.removesuffix("/v"), zarr_format=int(kind[-1]))
    return array.to_netcdf(
        path.removesuffix(":/v"), engine="netcdf4" if kind == "netcdf" else "h5netcdf"
    )


def read(kind, path):
    """The values, with NaN for exactly the pixels that are marked as gaps; and the place."""
    if kind == "npy":
        return np.load(path), None
    if kind == "stack":
        return tifffile.imread(path), None
    if kind == "geotiff":
        with rasterio.open(path) as tif:
            values = tif.read(1 if tif.count == 1 else None, masked=True)
            assert not np.isnan(values.compressed()).any()
            return values.astype(float).filled(np.nan), (tif.crs, tif.transform)
    array = open_labelled(path)
    return array.values, (array.rio.crs, array.rio.transform(recalc=True))


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.slow
@pytest.mark.parametrize("source", FORMATS)
@settings(max_examples=5)
@given(
    scenes(), st.sampled_from(list(FUNCTIONS)), st.tuples(st.integers(3, 12), st.integers(3, 12))
)
def test_every_pair_of_formats_keeps_values_gaps_and_place(in_process, source, scene, name, size):
    fn = FUNCTIONS[name]
    with tempfile.TemporaryDirectory() as folder:
        write(source, f"{folder}/{FORMATS[source]}", scene)
        outs = tuple(f"{folder}/{kind}-{path}" for kind, path in FORMATS.items())
        xr.Dataset().to_zarr(f"{folder}/zarr2-a.zarr", zarr_format=2)
        xr.Dataset().to_zarr(f"{folder}/zarr3-a.zarr", zarr_format=3)
        with notices(in_process) as said:
            in_process.tiles(
                lambda block: tuple(itertools.repeat(fn(block), len(outs))),
                f"{folder}/{FORMATS[source]}",
                outs,
                size=size,
                halo=1,
                decode=True,
            )
        assert said == []
        for kind, out in zip(FORMATS, outs, strict=True):
            # A stack stays one, whatever its name.
            values, place = read("stack" if (source, kind) == ("stack", "geotiff") else kind, out)
            np.testing.assert_array_equal(values, fn(scene.real), err_msg=kind)
            if not WITHOUT_PLACE & {source, kind}:
                assert place[0] == scene.crs, kind
                assert place[1].almost_equals(scene.transform, 1e-9), kind
