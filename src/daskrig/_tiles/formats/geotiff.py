"""GeoTIFF, through rasterio."""

import contextlib
import dataclasses
import math
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles import staging
from daskrig._tiles.formats.arrays import GivenArray, read_only
from daskrig._tiles.formats.npy import NpyOutput
from daskrig._tiles.grid import SLAB_BYTES, Shape, Window, lengths, slabs
from daskrig._tiles.locations import Location, library
from daskrig._tiles.output import Model, Output
from daskrig._tiles.results import Array, Layout
from daskrig._tiles.source import Labels, Place, Source, file_version, reading

BLOCK = 256
GDAL_CACHE_BYTES = 16 << 20
_STORED_AS = {"bool": "uint8", "float16": "float32"}
_GDAL = threading.RLock()  # its cache size and Python's warning filters are both global


@contextlib.contextmanager
def _gdal(name: str) -> Iterator[Any]:
    rasterio = library("rasterio", name)
    # GDAL would keep blocks up to 5% of the machine's memory, whatever the worker's limit.
    settings = {} if "GDAL_CACHEMAX" in os.environ else {"GDAL_CACHEMAX": GDAL_CACHE_BYTES}
    with _GDAL, warnings.catch_warnings(), rasterio.Env(**settings):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        yield rasterio


def _bounds(window: Window) -> tuple[tuple[int, int], ...]:
    return tuple((part.start, part.stop) for part in window[-2:])


def _bands(window: Window) -> int | list[int]:
    return 1 if len(window) == 2 else list(range(window[0].start + 1, window[0].stop + 1))


def _read(dataset: Any, window: Window) -> Array:
    block: Array = dataset.read(_bands(window), window=_bounds(window))
    return block


def _read_file(path: str, window: Window) -> Array:
    with _gdal(path) as rasterio, reading(path), rasterio.open(path) as dataset:
        return _read(dataset, window)


def open_path(location: Location) -> Source:
    with _gdal(location.text) as rasterio, reading(location.text):
        os.stat(location.path)
        with rasterio.open(location.path) as dataset:
            _check_length(dataset, location.path)
            source = _in_file(_describe(dataset, location.text), location.path)
    return dataclasses.replace(source, read=partial(_read_file, location.path))


def open_dataset(dataset: Any, name: str) -> Source:
    if dataset.closed:
        raise ConfigError(f"{dataset.name} is closed. Call `tiles` while it is open.")
    with _gdal(name) as rasterio, reading(dataset.name):
        source = _describe(dataset, dataset.name)
        source = dataclasses.replace(source, holder=dataset, place=_place(dataset))
        if type(dataset).__name__ != "DatasetReader" or source.place is None:
            return source
        # It may have been opened at an overview, or its file may have been replaced since.
        path = source.place[0]
        middle = tuple(slice(n // 2, min(n, n // 2 + 64)) for n in source.shape)
        with rasterio.open(path) as again:
            same = (again.shape, again.dtypes) == (dataset.shape, dataset.dtypes)
            same = same and _read(again, middle).tobytes() == _read(dataset, middle).tobytes()
        return _in_file(source, path) if same else source


def _place(dataset: Any) -> Place | None:
    return (os.path.realpath(dataset.name), "") if os.path.isfile(dataset.name) else None


def _shape(dataset: Any) -> Shape:
    return tuple(dataset.shape) if dataset.count == 1 else (dataset.count, *dataset.shape)


def _dtype(dataset: Any) -> np.dtype[Any]:
    return np.dtype("complex64" if dataset.dtypes[0] == "complex_int16" else dataset.dtypes[0])


def _describe(dataset: Any, name: str) -> Source:
    def read(window: Window) -> Array:
        with _gdal(name), reading(name):
            return _read(dataset, window)

    points, points_crs = dataset.gcps
    georeference = {"gcps": points, "crs": points_crs} if points else {"crs": dataset.crs}
    if not dataset.transform.is_identity:
        georeference = {"crs": dataset.crs, "transform": dataset.transform}
    if dataset.rpcs:
        georeference["rpcs"] = dataset.rpcs
    tags = {key: value for key, value in dataset.tags().items() if key == "AREA_OR_POINT"}
    notices = []
    if set(dataset.scales) != {1} or set(dataset.offsets) != {0}:
        notices.append(
            f"{name} has scale {dataset.scales[0]:g} and offset {dataset.offsets[0]:g}. "
            "The function gets the stored values, and outputs get no scale or offset."
        )
    if [flag.name for flag in dataset.mask_flag_enums[0]] == ["per_dataset"]:
        notices.append(
            f"{name} has a mask band, which neither the function nor the outputs get. "
            "To use it, pass rasterio's `dataset_mask()` as another source."
        )
    bands = {"colorinterp": dataset.colorinterp, "descriptions": dataset.descriptions}
    palette = None
    with contextlib.suppress(ValueError):  # it has none
        palette = dataset.colormap(1)
    shape = _shape(dataset)
    return Source(
        name,
        shape,
        _dtype(dataset),
        read,
        chunks=(*shape[:-2], *dataset.block_shapes[0]),
        labels=Labels(
            georeference=georeference,
            tags=tags,
            bands=bands,
            palette=palette,
            nodata=dataset.nodata,
        ),
        notices=tuple(notices),
    )


def _in_file(source: Source, path: str) -> Source:
    return dataclasses.replace(
        source,
        remote=partial(_read_file, path),
        witness=path,
        place=(path, ""),
        version=lambda: file_version(path),
    )


def _block_bytes(dataset: Any, band: int, row: int, column: int) -> list[int]:
    """Where a block starts in its file, and how long it is."""
    tags = (f"BLOCK_{item}_{column}_{row}" for item in ("OFFSET", "SIZE"))
    return [int(dataset.get_tag_item(tag, "TIFF", bidx=band) or 0) for tag in tags]


def _check_length(dataset: Any, path: str) -> None:
    """Find a truncated file now, not at its last tile."""
    row, column = (
        (n - 1) // m for n, m in zip(dataset.shape, dataset.block_shapes[0], strict=True)
    )
    end = sum(_block_bytes(dataset, dataset.count, row, column))
    if end > os.path.getsize(path):
        raise OSError(f"it has {os.path.getsize(path):,} bytes, and needs at least {end:,}")


class GeoTiffOutput(NpyOutput):
    """A half-written GeoTIFF can't be resumed, so it is assembled from the stage at the end."""

    def __init__(self, location: Location) -> None:
        library("rasterio", location.text)
        super().__init__(location)

    def check(self, layout: Layout) -> None:
        storable = library("rasterio", self.name).dtypes.check_dtype
        if (
            len(layout.shape) not in (2, 3)
            or not math.prod(layout.shape)
            or not storable(_STORED_AS.get(layout.dtype.name, layout.dtype.name))
        ):
            raise ConfigError(
                f"The GeoTIFF {self.name} can't hold {layout}. It takes numbers of shape (y, x) "
                "or (band, y, x), with no empty axis. Write .zarr, .h5 or .npy instead."
            )

    def caveats(self, layout: Layout, source: Source) -> list[str]:
        nodata, found = source.labels.nodata, []
        if not any(_georeference(layout, source).values()):
            found += super().caveats(layout, source)
        is_likely = layout.dtype.kind in "iu" or nodata == 0
        if is_likely and layout.dtype != source.dtype and _can_hold(layout.dtype, nodata):
            found.append(
                f"{self.name} is {layout.dtype}, and inherits nodata={nodata:g} from "
                f"{source.name}, so every {nodata:g} in it will read as missing. If that is "
                'wrong, open it with rasterio in mode "r+" and set `nodata`.'
            )
        return found

    def publish(self, layout: Layout, model: Model, durable: bool) -> None:
        assert self.file is not None
        order = _order(layout)
        shape = tuple(layout.shape[axis] for axis in order)
        dtype = np.dtype(_STORED_AS.get(layout.dtype.name, layout.dtype))
        labels = model.labels
        alike = model.source and (model.source.shape, model.source.dtype) == (shape, layout.dtype)
        bands = labels.bands if alike else {}
        profile = {
            "driver": "GTiff",
            "count": shape[0] if len(shape) == 3 else 1,
            "height": shape[-2],
            "width": shape[-1],
            "dtype": dtype.name,
            "nodata": labels.nodata if _can_hold(layout.dtype, labels.nodata) else None,
            "tiled": True,
            "blockxsize": BLOCK,
            "blockysize": BLOCK,
            "interleave": "band",
            "compress": "deflate",
            "zlevel": 1,
            "bigtiff": "if_safer",
            "num_threads": min(4, os.cpu_count() or 1),
            **(_georeference(layout, model.source) if model.source else {}),
        }
        if [each.name for each in bands.get("colorinterp", ())[:3]] == ["red", "green", "blue"]:
            profile["photometric"] = "rgb"
        elif order[0] == 0:
            # GDAL would take the fourth band of any bytes for transparency.
            profile["photometric"] = "minisblack"
        finished = f"{self.stage.path}/finished"
        with _gdal(self.name) as rasterio, rasterio.open(finished, "w", **profile) as dataset:
            dataset.update_tags(**labels.tags)
            if alike and labels.palette:
                dataset.write_colormap(1, labels.palette)
            for key, value in bands.items():
                setattr(dataset, key, value)
            unit = (1, BLOCK, BLOCK)[-len(shape) :]
            for window in slabs(shape, unit, SLAB_BYTES // dtype.itemsize):
                staged = tuple(window[order.index(axis)] for axis in range(len(shape)))
                data = self.file(staged).transpose(order).astype(dtype, order="C", copy=False)
                dataset.write(data, _bands(window), window=_bounds(window))
        _check_written(finished, self.name)
        # GDAL would apply the old file's statistics, overviews and mask to the new one.
        for sidecar in (".aux.xml", ".ovr", ".msk"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.location.path + sidecar)
        staging.replace(finished, self.location.path, durable)


def _order(layout: Layout) -> Shape:
    """A result's axes as the file has them, with any channels first."""
    channels_last = len(layout.shape) == 3 and set(layout.axes) == {0, 1}
    return (2, 0, 1) if channels_last else tuple(range(len(layout.shape)))


def _georeference(layout: Layout, source: Source) -> Mapping[str, Any]:
    pixels = tuple(layout.shape[axis] for axis in _order(layout)[-2:])
    return source.labels.georeference if pixels == source.shape[-2:] else {}


def _check_written(path: str, name: str) -> None:
    """GDAL writes its last blocks as it closes, and only logs it if the disk is then full."""
    size = os.path.getsize(path)
    with _gdal(name) as rasterio, rasterio.open(path) as dataset:
        for band in dataset.indexes:
            for (row, column), _ in dataset.block_windows(band):
                offset, length = _block_bytes(dataset, band, row, column)
                if not length or offset + length > size:
                    raise OSError("GDAL could not write every block")


def _can_hold(dtype: np.dtype[Any], value: float | None) -> bool:
    if value is None or dtype.kind == "b":
        return False
    dtype = np.dtype(_STORED_AS.get(dtype.name, dtype))
    if dtype.kind in "iu":
        return float(value).is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)


class _Sliced:
    """An open rasterio dataset, to be written like an array."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.shape = _shape(dataset)
        self.dtype = _dtype(dataset)
        self.chunks = (*self.shape[:-2], *dataset.block_shapes[0])

    def __setitem__(self, window: Window, data: Array) -> None:
        if math.prod(lengths(window)):
            self._dataset.write(data.astype(self.dtype), _bands(window), window=_bounds(window))


def given_output(dataset: Any, name: str) -> Output:
    if dataset.closed or dataset.mode == "r":
        raise read_only(dataset.name)
    return GivenArray(_Sliced(dataset), name, _place(dataset))
