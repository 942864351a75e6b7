"""Reading TIFF files of many pages, such as OME-TIFF and ImageJ's hyperstacks, through tifffile.

A pixel size is described as a coordinate that starts at 0, so that every format can hold it.
"""

import contextlib
import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats.npy import RawFile
from daskrig._tiles.formats.source import Source, file_version, reading
from daskrig._tiles.grid import Array, Grid, Window, lengths, overlap, within
from daskrig._tiles.metadata.description import Description, Storage, Variable
from daskrig._tiles.paths import Location, library

OME_SIZES = {
    "X": "PhysicalSizeX",
    "Y": "PhysicalSizeY",
    "Z": "PhysicalSizeZ",
    "T": "TimeIncrement",
}
_BUILT_IN = (1, 8, 32773, 32946, 34925)  # none, and the compressions that Python itself has
RESOLUTION_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "µm"}

Sizes = dict[str, tuple[float, str]]  # for the letter of an axis, its pixel size and unit


class _Pages:
    """Reads windows of a stack. It keeps the file open, because finding every page is slow."""

    def __init__(self, path: str, numbers: Sequence[int]) -> None:
        self._path = path
        self._numbers = numbers  # of tifffile's series; several are stacked
        self._arrays: list[Any] = []
        self._opening = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pages, (self._path, self._numbers)

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):
            self._file.close()

    def __call__(self, window: Window) -> Array:
        with self._opening, reading(self._path):
            if not self._arrays:
                self._file = library("tifffile", self._path).TiffFile(self._path)
                self._arrays = [self._reader(self._file.series[n]) for n in self._numbers]
            if len(self._arrays) == 1:
                return np.asarray(self._arrays[0](window))
            return np.stack([read(window[1:]) for read in self._arrays[window[0]]])

    def _reader(self, series: Any) -> Any:
        if series.dataoffset is not None and not series.is_multifile:
            dtype = series.dtype.newbyteorder(self._file.byteorder)
            return RawFile.in_c_order(self._path, series.dataoffset, series.shape, dtype)
        if series.keyframe.compression not in _BUILT_IN:
            library("imagecodecs", f"The compression of {self._path}")
        return partial(_read_pages, series)


def _read_pages(series: Any, window: Window) -> Array:
    """tifffile's own way to read a window is a Zarr store, which suits few versions of zarr."""
    block = np.empty(lengths(window), series.dtype)
    if not block.size:
        return block
    # The first axes count pages. The others are those of a page, which tifffile pads to five.
    shaped = series.keyframe.shaped
    outer = next(n for n in range(block.ndim) if math.prod(series.shape[n:]) == math.prod(shaped))
    sides = iter(
        part for part, n in zip(window[outer:], series.shape[outer:], strict=True) if n > 1
    )
    inner = tuple(next(sides) if n > 1 else slice(0, 1) for n in shaped)
    for position in np.ndindex(block.shape[:outer]):
        at = [part.start + step for part, step in zip(window, position, strict=False)]
        page = series[int(np.ravel_multi_index(at, series.shape[:outer])) if outer else 0]
        if page is None:
            raise OSError(f"the page at {at} is missing")
        block[position] = _read_page(page, inner).reshape(block.shape[outer:])
    return block


def _read_page(page: Any, window: Window) -> Array:
    """Decode only the strips or tiles that the window touches."""
    first = page.keyframe
    path = page.parent.filehandle.path
    if first.is_final:
        dtype = first.dtype.newbyteorder(page.parent.byteorder)
        return RawFile.in_c_order(path, page.dataoffsets[0], first.shaped, dtype)(window)
    rows = first.tilelength or first.rowsperstrip
    cell = (1, first.tiledepth, rows, first.tilewidth or first.imagewidth, first.shaped[-1])
    segments = Grid.plain(first.shaped, cell)
    block = np.zeros(lengths(window), first.dtype)
    with open(path, "rb") as file:
        for index in segments.touching(window):
            file.seek(page.dataoffsets[index])
            data = file.read(page.databytecounts[index]) or None
            segment = first.decode(data, index, jpegtables=page.jpegtables)[0]
            if segment is not None:
                span = segments.tile(index).write
                shared = overlap(span, window)
                block[within(shared, window)] = segment[np.newaxis][within(shared, span)]
    return block


def is_geotiff(location: Location) -> bool:
    with library("tifffile", location.text).TiffFile(location.link) as file:
        return bool(file.is_geotiff)


def open_path(location: Location) -> Source | None:
    """None if the file is one ordinary image, which is rasterio's to read."""
    tifffile = library("tifffile", location.text)
    with reading(location.text), contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tifffile.TiffFile(location.link))
        except tifffile.TiffFileError:
            return None  # GDAL may know what it is, or else say what is wrong with it.
        # GDAL copies a stack's description into a file of one page, where it misleads tifffile.
        if file.is_geotiff and sum(not page.subfiletype for page in file.pages) == 1:
            return None
        numbers = _images(file, location)
        if not numbers:
            return None
        series = file.series[numbers[0]]
        page = series.keyframe
        is_one_page = len(numbers) == 1 and math.prod(series.shape) == math.prod(page.shape)
        is_labelled = file.is_ome or (file.is_imagej and series.ndim == 2)
        if is_one_page and not location.member and not is_labelled:
            return None

        stacked = (len(numbers),) if len(numbers) > 1 else ()
        shape = (*stacked, *series.shape)
        letters = "I" * len(stacked) + series.axes
        is_raw = series.dataoffset is not None and not series.is_multifile
        sides = {"Y": page.tilelength or page.rowsperstrip, "X": page.tilewidth or page.imagewidth}
        sides["S"] = page.samplesperpixel
        description = Description(
            shape,
            series.dtype,
            dims=tuple(
                each if letters.count(each) == 1 and each != "Q" else None for each in letters
            ),
            coordinates=_coordinates(file, numbers[0], dict(zip(letters, shape, strict=True))),
            storage=Storage(
                chunks=None if is_raw else tuple(max(1, sides.get(each, 1)) for each in letters),
                stack="ome" if file.is_ome else "imagej" if file.is_imagej else "plain",
            ),
        )
        is_one_file = not series.is_multifile
    read = _Pages(location.link, numbers)
    return Source(
        location.text,
        description,
        read,
        # A worker is known to see only the first of several files as the driver does.
        remote=read if is_one_file else None,
        witness=location.link,
        rows_along=letters.index("X") if is_raw else None,
        address=(location.path, ""),
        version=(lambda: (file_version(location.path), numbers)) if is_one_file else None,
    )


def _images(file: Any, location: Location) -> list[int]:
    """Which of tifffile's series make up the array. Overviews and masks don't count."""
    found = {
        number: series
        for number, series in enumerate(file.series)
        if not (series.keyframe.is_reduced or series.keyframe.is_mask)
    }
    listed = ", ".join(f"{number} of shape {series.shape}" for number, series in found.items())
    if location.member:
        if int(location.member) not in found:
            raise ConfigError(f"{location.text} names no image. The file holds: {listed[:400]}.")
        return [int(location.member)]
    kinds = {(series.shape, series.dtype) for series in found.values()}
    if len(kinds) > 1 or (file.is_ome and len(found) > 1):
        raise ConfigError(
            f"{location.text} holds several images: {listed[:400]}. "
            f"Name one, as in {location.text + ':/0'!r}."
        )
    # Pages that were written one at a time are a series each.
    return list(found)


def _coordinates(file: Any, number: int, length_of: dict[str, int]) -> dict[str, Variable]:
    sizes: Sizes = {}
    found = {}
    if file.is_ome:
        image = library("tifffile", "A stack").xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (image[number] if isinstance(image, list) else image)["Pixels"]
        for letter, key in OME_SIZES.items():
            if key in pixels:
                unit = pixels.get(f"{key}Unit", "s" if letter == "T" else "µm")
                sizes[letter] = pixels[key], unit
        channels = pixels.get("Channel")
        names = [each.get("Name") for each in channels] if isinstance(channels, list) else []
        if all(names) and len(names) == length_of.get("C"):
            found["C"] = Variable.of(["C"], list(map(str, names)), {})
    else:
        page = file.series[number].keyframe
        stated = file.imagej_metadata or {}
        unit = stated.get("unit") or RESOLUTION_UNITS.get(page.resolutionunit, "")
        if all(page.resolution) and (page.resolution != (1, 1) or "unit" in stated):
            sizes = {each: (1 / n, unit) for each, n in zip("XY", page.resolution, strict=True)}
        if "spacing" in stated:
            sizes["Z"] = stated["spacing"], stated.get("zunit", unit)
        if "finterval" in stated:
            sizes["T"] = stated["finterval"], stated.get("tunit", "sec")
    for letter, (size, unit) in sizes.items():
        if letter in length_of:
            values = np.arange(length_of[letter]) * float(size)
            found[letter] = Variable.of([letter], values, {"units": unit} if unit else {})
    return found
