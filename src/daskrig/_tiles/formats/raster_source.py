"""Reading GeoTIFF, VRT and JPEG 2000, through rasterio."""

import contextlib
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats import stack_source
from daskrig._tiles.formats.decoding import decoded
from daskrig._tiles.formats.source import Address, Source, ask_for_decode, file_version, reading
from daskrig._tiles.grid import Array, Shape, Window
from daskrig._tiles.metadata.description import Description, Place, Storage
from daskrig._tiles.paths import Location, file_system, is_shared, is_url, library, public

GDAL_CACHE_BYTES = 16 << 20
_GDAL_SCHEMES = ("http", "https", "ftp", "s3", "gs", "az", "zip", "tar")
_KEPT_TAGS = (
    "AREA_OR_POINT",
    *(f"TIFFTAG_{n}" for n in ("XRESOLUTION", "YRESOLUTION", "RESOLUTIONUNIT")),
)
_GDAL = threading.RLock()  # its cache size and Python's warning filters are both global

# Opens a dataset, or lends the caller's, for the time of a `with`.
Opener = Callable[[], contextlib.AbstractContextManager[Any]]


@contextlib.contextmanager
def gdal(name: str, **settings: Any) -> Iterator[Any]:
    rasterio = library("rasterio", name)
    # GDAL would keep blocks up to 5% of the machine's memory, whatever the worker's limit.
    if "GDAL_CACHEMAX" not in os.environ:
        settings["GDAL_CACHEMAX"] = GDAL_CACHE_BYTES
    with _GDAL, warnings.catch_warnings(), rasterio.Env(**settings):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        yield rasterio


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    name = public(path)
    options = {}
    if is_url(path) and not path.startswith(_GDAL_SCHEMES):
        options["opener"], path = file_system(path)
    # GDAL would go on reading its cached copy of a URL whose file has changed.
    settings = {"CPL_VSIL_CURL_NON_CACHED": "/vsi"} if is_url(path) else {}
    with gdal(name, **settings) as rasterio, reading(name), rasterio.open(path, **options) as file:
        yield file


@contextlib.contextmanager
def _lent(dataset: Any) -> Iterator[Any]:
    with gdal(public(dataset.name)), reading(public(dataset.name)):
        yield dataset


def bounds(window: Window) -> tuple[tuple[int, int], ...]:
    return tuple((part.start, part.stop) for part in window[-2:])


def bands(window: Window) -> int | list[int]:
    return 1 if len(window) == 2 else list(range(window[0].start + 1, window[0].stop + 1))


def shape_of(dataset: Any) -> Shape:
    return tuple(dataset.shape) if dataset.count == 1 else (dataset.count, *dataset.shape)


def dtype_of(dataset: Any) -> np.dtype[Any]:
    return np.dtype("complex64" if dataset.dtypes[0] == "complex_int16" else dataset.dtypes[0])


def address_of(dataset: Any) -> Address | None:
    return (os.path.realpath(dataset.name), "") if os.path.isfile(dataset.name) else None


def is_scaled(dataset: Any) -> bool:
    return set(dataset.scales) != {1} or set(dataset.offsets) != {0}


def block_bytes(dataset: Any, band: int, row: int, column: int) -> list[int]:
    """Where a block starts in its file, and how long it is."""
    tags = (f"BLOCK_{item}_{column}_{row}" for item in ("OFFSET", "SIZE"))
    return [int(dataset.get_tag_item(tag, "TIFF", bidx=band) or 0) for tag in tags]


def _read(opener: Opener, real: np.dtype[Any] | None, window: Window) -> Array:
    """Stored values, or real ones of the dtype `real`."""
    with opener() as dataset:
        indexes = bands(window)
        block = dataset.read(indexes, window=bounds(window), masked=real is not None)
        if real is None:
            return np.asarray(block)
        values: Array = block.astype(real).filled(np.nan)
        if is_scaled(dataset):
            for band, plane in zip(
                np.ravel(indexes), values.reshape(-1, *values.shape[-2:]), strict=True
            ):
                plane *= dataset.scales[band - 1]
                plane += dataset.offsets[band - 1]
        return values


def _read_valid(opener: Opener, window: Window) -> Array:
    with opener() as dataset:
        return np.asarray(dataset.read_masks(1, window=bounds(window)) > 0)


def open_path(location: Location, decode: bool | None) -> Source:
    opener = partial(_opened, location.link)
    if not location.is_url:
        with reading(location.text):
            os.stat(location.path)
        if location.suffix.startswith("tif") and (stack := stack_source.open_path(location)):
            return (
                _with_place(stack, opener, decode) if stack_source.is_geotiff(location) else stack
            )
    with opener() as dataset:
        if location.is_url and dataset.subdatasets:
            raise ConfigError(f"{location.text} is a stack of pages. Download the file first.")
        source = _describe(dataset, location.text, opener, decode)
        if location.is_url:
            return replace(source, remote=source.read if is_shared(location.path) else None)
        _check_length(dataset, location.path)
        return _in_file(source, dataset, location.link, decode)


def open_dataset(dataset: Any, name: str, decode: bool | None) -> Source:
    name = public(dataset.name)
    if dataset.closed:
        raise ConfigError(f"{name} is closed. Call `tiles` while it is open.")
    with _lent(dataset):
        source = _describe(dataset, name, partial(_lent, dataset), decode)
    source = replace(source, holder=dataset, address=address_of(dataset))
    if type(dataset).__name__ != "DatasetReader" or source.address is None:
        return source
    # It may have been opened at an overview, or its file may have been replaced since.
    path = os.path.abspath(dataset.name)
    with _opened(path) as again:
        other = _describe(again, name, partial(_opened, path), decode or False)
        if (other.shape, other.dtype) != (source.shape, source.dtype):
            return source
        middle = tuple(slice(n // 2, min(n, n // 2 + 64)) for n in source.shape)
        if other.read(middle).tobytes() != source.read(middle).tobytes():
            return source
        return replace(_in_file(other, again, path, decode), read=source.read, holder=dataset)


def _place(dataset: Any, ndim: int) -> Place:
    points, points_crs = dataset.gcps
    transform = None if dataset.transform.is_identity else tuple(dataset.transform)[:6]
    crs = points_crs if points and transform is None else dataset.crs
    return Place(
        (ndim - 2, ndim - 1),
        crs.to_wkt() if crs else None,
        transform,
        points if transform is None else (),
        dataset.rpcs,
    )


def _with_place(stack: Source, opener: Opener, decode: bool | None) -> Source:
    """A stack whose first page is a GeoTIFF."""
    with opener() as page:
        place = _place(page, len(stack.shape) - (stack.description.dim(-1) == "S"))
        attrs = {"_FillValue": page.nodata} if page.nodata is not None else {}
        if is_scaled(page):
            if decode is None:
                raise ask_for_decode(stack.name, "a scale or offset")
            attrs |= {"scale_factor": page.scales[0], "add_offset": page.offsets[0]}
        description = replace(stack.description, place=place, nodata=page.nodata, coordinates={})
    stack = replace(stack, description=description)
    return decoded(stack, attrs).read_as("decoded") if decode else stack


def _describe(dataset: Any, name: str, opener: Opener, decode: bool | None) -> Source:
    if decode is None and is_scaled(dataset):
        scale = f"a scale of {dataset.scales[0]:g} and an offset of {dataset.offsets[0]:g}"
        raise ask_for_decode(name, scale if dataset.count == 1 else "scales or offsets")
    shape = shape_of(dataset)
    flags = {flag.name for band in dataset.mask_flag_enums for flag in band}
    real = None
    if decode and (is_scaled(dataset) or flags != {"all_valid"}):
        # The same choice as xarray's.
        real = np.result_type(dtype_of(dataset), "f8" if is_scaled(dataset) else "f4")
    palette = None
    with contextlib.suppress(ValueError):  # it has none
        palette = dataset.colormap(1)
    storage = Storage(
        chunks=(*shape[:-2], *dataset.block_shapes[0]),
        tags={key: value for key, value in dataset.tags().items() if key in _KEPT_TAGS},
        bands={"colorinterp": dataset.colorinterp, "descriptions": dataset.descriptions},
        palette=None if real else palette,
    )
    # The function sees nodata and an alpha band for itself, but not a mask band.
    has_mask = flags == {"per_dataset"} and decode is None
    description = Description(
        shape,
        real or dtype_of(dataset),
        nodata=math.nan if real else dataset.nodata,
        valid=partial(_read_valid, opener) if has_mask else None,
        dims=("band", "y", "x")[-len(shape) :],
        place=_place(dataset, len(shape)),
        storage=storage,
    )
    return Source(name, description, partial(_read, opener, real))


def _in_file(source: Source, dataset: Any, path: str, decode: bool | None) -> Source:
    source = replace(
        source,
        remote=source.read,
        witness=path,
        address=(os.path.realpath(path), ""),
        # A VRT's data lies in other files, which may name further ones.
        version=None if dataset.driver == "VRT" else partial(file_version, path),
    )
    if not decode:
        return source
    # The files beside it may hold its scale, its nodata and its mask.
    masks = [file_version(name) for name in dataset.files if name.endswith(".msk")]
    return source.read_as(("decoded", dataset.scales, dataset.offsets, str(dataset.nodata), masks))


def _check_length(dataset: Any, path: str) -> None:
    """Find a truncated file now, not at its last tile."""
    sides = zip(dataset.shape, dataset.block_shapes[0], strict=True)
    row, column = ((length - 1) // block for length, block in sides)
    end = sum(block_bytes(dataset, dataset.count, row, column))
    if end > os.path.getsize(path):
        raise OSError(f"it has {os.path.getsize(path):,} bytes, and needs at least {end:,}")
