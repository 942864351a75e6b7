"""Arrays saved and loaded with each format's own library, and functions to tile."""

import contextlib
import os
import warnings

import numpy as np

from daskrig._events import Notice

FILES = ["a.npy", "a.zarr", "a.tif", "a.h5:/group/values", "a.nc:/values"]


def field(*shape, dtype="float32", seed=0):
    return (np.random.default_rng(seed).random(shape) * 100).astype(dtype)


def blur(block, radius=1, axes=(-2, -1)):
    """A lopsided filter with its own rule at the edge, the same to the last bit anywhere."""
    for axis in axes:
        places = np.arange(block.shape[axis])
        before = block.take(np.maximum(places - radius, 0), axis)
        after = block.take(np.minimum(places + radius, len(places) - 1), axis)
        block = block + 2 * before + 3 * after
    return block


def fail_late(block, tile):
    if tile.index == 8:
        raise ZeroDivisionError
    return block


def fft_box(block):
    """The sum of each 7 by 7 square, by FFT."""
    padded = [n + 6 for n in block.shape]
    box = np.fft.rfft2(np.ones((7, 7), block.dtype), padded, (0, 1))
    sums = np.fft.irfft2(np.fft.rfft2(block, padded, (0, 1)) * box, padded, (0, 1))
    return sums[3:-3, 3:-3].astype(block.dtype)


def holes(array):
    array[::7, ::5] = np.nan
    return array


def counted(fn, log):
    """`fn`, noting in the file `log` each tile that it finishes."""
    log = str(log)

    def run(block, tile):
        result = fn(block)
        with open(log, "a") as file:
            file.write(f"{tile.index}\n")
        return result

    return run


def take_log(log):
    indices = [int(line) for line in log.read_text().split()] if log.exists() else []
    log.unlink(missing_ok=True)
    return sorted(indices)


def save(path, array, chunks=None, **options):
    file, _, member = str(path).partition(":/")
    match os.path.splitext(file)[1].lower():
        case ".npy":
            with open(file, "wb") as stream:
                np.save(stream, array)
        case ".zarr":
            import zarr

            settings = {"shape": array.shape, "dtype": array.dtype, "chunks": chunks or array.shape}
            zarr.open_array(file, mode="w", **settings, **options)[...] = array
        case ".tif" | ".tiff":
            import rasterio

            bands = array.reshape(-1, *array.shape[-2:])
            settings = {
                **dict(zip(("count", "height", "width"), bands.shape, strict=True)),
                "crs": "EPSG:32616",
                "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6),
            }
            with rasterio.open(file, "w", "GTiff", dtype=array.dtype, **settings | options) as tif:
                tif.write(bands)
        case _:
            import h5py

            with h5py.File(file, "a") as hdf:
                hdf.pop(member, None)
                hdf.create_dataset(member, data=array, chunks=chunks, **options)
    return str(path)


def load(path):
    file, _, member = str(path).partition(":/")
    match os.path.splitext(file)[1].lower():
        case ".npy":
            return np.load(file)
        case ".tif" | ".tiff":
            import rasterio

            with warnings.catch_warnings(action="ignore"), rasterio.open(file) as tif:
                return tif.read(1) if tif.count == 1 else tif.read()
        case ".h5" | ".hdf5" | ".nc":
            import h5py

            with h5py.File(file) as hdf:
                return hdf[member][...]
    import zarr

    return zarr.open_array(file, mode="r")[...]


def open_labelled(path):
    """An output with its coordinates, and with NaN for its gaps."""
    import rioxarray
    import xarray

    if path.endswith(".tif"):
        with rioxarray.open_rasterio(path, masked=True) as array:
            return array.squeeze().load()
    if ".zarr" in path:
        store, _, name = path.rpartition("/")
        return xarray.open_zarr(store, consolidated=False, decode_coords="all")[name].load()
    file, _, name = path.partition(":/")
    return xarray.load_dataset(file, engine="netcdf4", decode_coords="all")[name or "data"]


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


@contextlib.contextmanager
def notices(cluster):
    texts = []

    def listen(event):
        if isinstance(event, Notice):
            texts.append(event.text)

    cluster._dispatcher.bus.subscribe(listen)
    try:
        yield texts
    finally:
        cluster._dispatcher.bus.unsubscribe(listen)
