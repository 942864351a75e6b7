"""Writing TIFF: a GeoTIFF through rasterio, or a stack of pages through tifffile."""

import io
import math
import numbers
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.choices import check_choices, compression_of
from daskrig._tiles.formats import raster_source, stack_output, staging
from daskrig._tiles.formats.arrays import GivenArray, refuse_packed, refuse_read_only
from daskrig._tiles.formats.npy import NpyOutput
from daskrig._tiles.formats.output import Destination
from daskrig._tiles.formats.raster_source import bands, bounds, gdal
from daskrig._tiles.grid import SLAB_BYTES, Array, Shape, Window, lengths, pick, slabs
from daskrig._tiles.metadata.description import Description, Place
from daskrig._tiles.metadata.place import place_of
from daskrig._tiles.paths import Location, library
from daskrig._tiles.results import Layout

BLOCK = 256
COG_BLOCK = 512
_STORED_AS = {"bool": "uint8", "float16": "float32"}
_STACK_CODECS = {"deflate": "zlib", "lzma": "lzma"}
_WRITING = {"bigtiff": "if_safer", "num_threads": min(4, os.cpu_count() or 1)}
# The pixel scale, tie points, transform, three for the CRS, GDAL's nodata, and RPCs.
_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 42113, 50844)


class TiffOutput(NpyOutput):
    """A half-written TIFF can't be resumed, so it is assembled from the stage at the end."""

    is_described = True
    honours = ("nodata", "chunks", "cog", "attrs")
    compressions = ("deflate", "lzw", "zstd", "lzma", "packbits")
    attribute_kinds = "text or a number"

    def __init__(self, location: Location) -> None:
        if location.is_url or location.member or not location.suffix.startswith("tif"):
            raise ConfigError(
                f"{location.text} can only be read. Write a .tif file on a disk, or Zarr to a URL."
            )
        library("rasterio", location.text)
        if staging.settle(location.link):
            location = replace(location, path=os.path.realpath(location.link))
        super().__init__(location)
        self._is_ome = location.link.lower().endswith((".ome.tif", ".ome.tiff"))

    def plan(self, source: Description, axes: Shape) -> None:
        super().plan(source, axes)
        if self._is_ome or source.storage.stack is not None:
            self._check_stack_choices()
        if self.unit is not None and len(axes) > 1:
            self._check_blocks(self.unit[-2:])
        compression = compression_of(self.choices)
        if self.choices.cog and compression == "packbits":
            raise ConfigError(f"With cog=True, {self.name} can't have packbits. Use 'deflate'.")

    def holds_attribute(self, key: str, value: Any) -> bool:
        is_name = key not in ("ns", "bidx") and "=" not in key
        return is_name and isinstance(value, str | numbers.Real)

    def _check_stack_choices(self) -> None:
        name = f"The stack {self.name}"
        check_choices(self.choices, name, ("nodata", "chunks"), _STACK_CODECS)

    def _check_blocks(self, blocks: Shape) -> None:
        if any(n % 16 for n in blocks) or (self.choices.cog and len(set(blocks)) > 1):
            raise ConfigError(
                f"{self.name} can't have chunks={self.choices.chunks}. A TIFF's are multiples of "
                "16 along both y and x, and square with cog=True."
            )

    def _blocks(self, layout: Layout, result: Description) -> Shape | None:
        """The chunks that the caller chose, along y and x. A TIFF has no others."""
        if (chunks := self.chunks(layout, result)) is None:
            return None
        axes = _order(layout, place_of(result))[-2:]
        if self._is_stack(result):
            axes = stack_output.page_axes(result, layout.axes)
        return pick(chunks, axes)

    def check(self, layout: Layout, result: Description) -> None:
        dtype = _stored_dtype(layout)
        is_number = library("rasterio", self.name).dtypes.check_dtype(dtype.name)
        if len(layout.shape) < 2 or not math.prod(layout.shape) or not is_number:
            raise ConfigError(
                f"The TIFF {self.name} can't hold {layout}. It takes numbers on two axes or "
                "more, with no empty axis. Write .zarr, .h5 or .npy instead."
            )
        if self._is_ome and not stack_output.fits_ome(result, dtype, layout.axes):
            raise ConfigError(
                f"The OME-TIFF {self.name} can't hold {layout}. It takes up to five axes, and "
                "integers of up to 32 bits. Return `result.astype('int32')`, or write a plain .tif."
            )
        super().check(layout, result)
        if self._is_stack(result):
            self._check_stack_choices()
        self._check_blocks(self._blocks(layout, result) or ())
        place_of(result)  # to name a missing library now, and not after the last tile

    def publish(self, layout: Layout, result: Description) -> str | None:
        finished = f"{self.stage.path}/finished"
        place = place_of(result)
        is_lost = False
        if self._is_stack(result):
            self._write_stack(finished, layout, result, place)
        else:
            self._write_raster(finished, layout, result, place)
            is_lost = place is None and any(each.dims for each in result.coordinates.values())
        self._move_into_place(finished)
        return (
            "coordinates that are no regular grid of y and x. A .nc file has" if is_lost else None
        )

    def holds_mask(self, result: Description) -> bool:
        return not self._is_stack(result)

    def _is_stack(self, result: Description) -> bool:
        return self._is_ome or result.storage.stack is not None or len(result.shape) > 3

    def _write_stack(
        self, path: str, layout: Layout, result: Description, place: Place | None
    ) -> None:
        assert self.file is not None
        last = len(layout.shape) - 1
        # Without a CRS, its coordinates are pixel sizes, and on no map.
        if place and (place.axes != (last - 1, last) or not (place.crs or result.place)):
            place = None
        dtype = _stored_dtype(layout)
        options = stack_output.options_for(result, dtype, layout.axes, self._is_ome) | {
            "extratags": _geotiff_tags(place, result.nodata, dtype),
            "tile": self._blocks(layout, result),
            "compression": _STACK_CODECS.get(compression_of(self.choices) or ""),
        }
        page_axes = stack_output.page_axes(result, layout.axes)
        stack_output.write(path, self.file, dtype, page_axes, options)

    def _write_raster(
        self, path: str, layout: Layout, result: Description, place: Place | None
    ) -> None:
        if not self.choices.cog:
            self._write_geotiff(path, layout, result, place)
            return
        # GDAL makes a cloud-optimised file only as a copy of another.
        plain = f"{self.stage.path}/plain"
        self._write_geotiff(plain, layout, result, place)
        with gdal(self.name, GDAL_TIFF_INTERNAL_MASK=True):
            library("rasterio.shutil", self.name).copy(
                plain,
                path,
                driver="COG",
                compress=compression_of(self.choices) or "deflate",
                blocksize=(self._blocks(layout, result) or (COG_BLOCK,))[0],
                # Integers may be classes or labels, which have nothing between them.
                resampling="average" if layout.dtype.kind == "f" else "nearest",
                **_WRITING,
            )
        _check_written(path, self.name)

    def _write_geotiff(
        self, path: str, layout: Layout, result: Description, place: Place | None
    ) -> None:
        order = _order(layout, place)
        shape = pick(layout.shape, order)
        dtype = _stored_dtype(layout)
        storage = result.storage
        blocks = self._blocks(layout, result) or (BLOCK, BLOCK)
        compression = None if self.choices.cog else compression_of(self.choices)
        profile = {
            "driver": "GTiff",
            "count": shape[0] if len(shape) == 3 else 1,
            "height": shape[-2],
            "width": shape[-1],
            "dtype": dtype.name,
            "nodata": result.nodata,
            "tiled": True,
            "blockxsize": blocks[1],
            "blockysize": blocks[0],
            "interleave": "band",
            "compress": compression or "deflate",
            "zlevel": 1,
            **_WRITING,
            **_georeference(place),
        }
        colours = [each.name for each in storage.bands.get("colorinterp", ())]
        if colours[:3] == ["red", "green", "blue"]:
            profile["photometric"] = "rgb"
        elif order[0] == 0:
            # GDAL would take the fourth band of any bytes for transparency.
            profile["photometric"] = "minisblack"

        def read(window: Window) -> Array:
            staged = tuple(window[order.index(axis)] for axis in range(len(shape)))
            data = self.read(staged).transpose(order).astype(dtype, order="C", copy=False)
            if dtype.kind == "f" and result.nodata is not None and not math.isnan(result.nodata):
                data[np.isnan(data)] = result.nodata  # A GeoTIFF has only one value for gaps.
            return data

        with (
            gdal(self.name, GDAL_TIFF_INTERNAL_MASK=True) as rasterio,
            rasterio.open(path, "w", **profile) as dataset,
        ):
            dataset.update_tags(**{**storage.tags, **(self.choices.attrs or {})})
            if storage.palette:
                dataset.write_colormap(1, storage.palette)
            for key, value in storage.bands.items():
                setattr(dataset, key, value)
            unit = (1, *blocks)[-len(shape) :]
            for window in slabs(shape, unit, SLAB_BYTES // dtype.itemsize):
                dataset.write(read(window), bands(window), window=bounds(window))
            if result.valid is not None:
                _write_mask(dataset, result, shape, read)
        _check_written(path, self.name)

    def _move_into_place(self, finished: str) -> None:
        """GDAL keeps a CRS that a TIFF can't state, such as a rotated pole, in PATH.aux.xml."""
        path = self.location.path
        link = Path(self.location.link)  # GDAL looks beside the name as it was typed.
        is_new = not os.path.exists(path)
        # GDAL would apply the old file's overviews, mask and world file to the new one.
        old = [f"{link.name}{suffix}" for suffix in (".aux.xml", ".ovr", ".msk")]
        old += [] if is_new else [f"{link.stem}{suffix}" for suffix in (".tfw", ".tifw", ".tiffw")]
        companions: dict[str, str | None] = {n: None for n in old if link.with_name(n).exists()}
        if os.path.exists(f"{finished}.aux.xml"):
            companions[old[0]] = f"{finished}.aux.xml"
        if not is_new:
            files = {link.name: finished, **companions}
            if (
                companions
                and str(link) == path
                and staging.replace_together(path, files, self.is_durable)
            ):
                return
            staging.replace_file(finished, path, self.is_durable)
        for name, new in companions.items():
            if new is None:
                link.with_name(name).unlink()
            else:
                staging.replace_file(new, str(link.with_name(name)), self.is_durable)
        if is_new:  # It appears last.
            staging.replace_file(finished, path, self.is_durable)


def _stored_dtype(layout: Layout) -> np.dtype[Any]:
    return np.dtype(_STORED_AS.get(layout.dtype.name, layout.dtype))


def _order(layout: Layout, place: Place | None) -> Shape:
    """A result's axes as the file has them, with any bands first."""
    pixels = place.axes if place else sorted(layout.axes)
    if len(layout.shape) == 3 and len(pixels) == 2:
        return (*{0, 1, 2}.difference(pixels), *pixels)
    return tuple(range(len(layout.shape)))


def _georeference(place: Place | None) -> dict[str, Any]:
    if place is None:
        return {}
    transform = place.transform and library("rasterio", "A CRS").Affine(*place.transform)
    return {
        "crs": place.crs,
        "transform": transform,
        "gcps": place.gcps or None,
        "rpcs": place.rpcs,
    }


def _geotiff_tags(place: Place | None, nodata: Any, dtype: np.dtype[Any]) -> list[Any]:
    """The tags in which GDAL would state a place and a nodata, for tifffile to copy."""
    if place is None and nodata is None:
        return []
    with gdal("A stack") as rasterio, rasterio.MemoryFile() as memory:
        profile = {"width": 1, "height": 1, "count": 1, "dtype": dtype.name, "nodata": nodata}
        memory.open(driver="GTiff", **profile, **_georeference(place)).close()
        content = memory.read()
    with library("tifffile", "A stack").TiffFile(io.BytesIO(content)) as file:
        tags = [tag for tag in file.pages[0].tags if tag.code in _GEOTIFF_TAGS]
        return [(tag.code, tag.dtype, tag.count, tag.value, False) for tag in tags]


def _write_mask(
    dataset: Any, result: Description, shape: Shape, read: Callable[[Window], Array]
) -> None:
    """Copy the source's mask band. It hides nodata from readers, so it must mark that too."""
    assert result.valid is not None
    depth = shape[0] if len(shape) == 3 else 1
    every_band = (slice(0, depth),) * (len(shape) - 2)
    for window in slabs(shape[-2:], (BLOCK, BLOCK), SLAB_BYTES // 8 // depth):
        valid = result.valid(window)
        if result.nodata is not None:
            data = read((*every_band, *window)).reshape(depth, *valid.shape)
            valid &= ~(np.isnan(data) | (data == result.nodata)).all(axis=0)
        dataset.write_mask(valid, window=bounds(window))


def _check_written(path: str, name: str) -> None:
    """GDAL writes its last blocks as it closes, and only logs it if the disk is then full."""
    size = os.path.getsize(path)
    with gdal(name) as rasterio, rasterio.open(path) as dataset:
        for band in dataset.indexes:
            for (row, column), _ in dataset.block_windows(band):
                offset, length = raster_source.block_bytes(dataset, band, row, column)
                if not length or offset + length > size:
                    raise OSError("GDAL could not write every block")


class _Sliced:
    """An open rasterio dataset, to be written like an array."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.shape = raster_source.shape_of(dataset)
        self.dtype = raster_source.dtype_of(dataset)
        self.chunks = (*self.shape[:-2], *dataset.block_shapes[0])

    def __setitem__(self, window: Window, data: Array) -> None:
        if math.prod(lengths(window)):
            data = data.astype(self.dtype)
            if self.dtype.kind == "f" and self._dataset.nodata is not None:
                data[np.isnan(data)] = self._dataset.nodata
            self._dataset.write(data, bands(window), window=bounds(window))


def given_output(dataset: Any, name: str) -> Destination:
    refuse_read_only(dataset.name, dataset.closed or dataset.mode == "r")
    refuse_packed(dataset.name, raster_source.is_scaled(dataset))
    return GivenArray(_Sliced(dataset), name, raster_source.address_of(dataset), dataset.nodata)
