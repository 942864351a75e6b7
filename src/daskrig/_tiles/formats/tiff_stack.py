"""TIFF files of many pages, such as OME-TIFF and ImageJ's hyperstacks, through tifffile.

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
from daskrig._tiles import cf
from daskrig._tiles.description import Array, Description, Storage, Variable
from daskrig._tiles.formats.npy import RawFile
from daskrig._tiles.grid import SLAB_BYTES, Grid, Shape, Window, lengths, overlap, slabs, within
from daskrig._tiles.paths import Location, library
from daskrig._tiles.source import Source, file_version, reading

_OME_SIZES = {
    "X": "PhysicalSizeX",
    "Y": "PhysicalSizeY",
    "Z": "PhysicalSizeZ",
    "T": "TimeIncrement",
}
_BUILT_IN = (1, 8, 32773, 32946, 34925)  # none, and the compressions that Python itself has
_OME_TYPES = {"i1", "i2", "i4", "u1", "u2", "u4", "f4", "f8", "c8", "c16"}
_IMAGEJ_TYPES = {"u1", "u2", "i2", "f4"}
_RESOLUTION_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "µm"}
_UNITS = {"um": "µm", "micron": "µm", "microns": "µm", "\\u00B5m": "µm", "inch": "in", "sec": "s"}
_OME_UNITS = {"m", "cm", "mm", "µm", "nm", "Å", "in", "h", "min", "s", "ms", "µs"}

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
        place = [part.start + step for part, step in zip(window, position, strict=False)]
        page = series[int(np.ravel_multi_index(place, series.shape[:outer])) if outer else 0]
        if page is None:
            raise OSError(f"the page at {place} is missing")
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
    segments = Grid(first.shaped, cell, (0,) * len(cell))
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
        for letter, key in _OME_SIZES.items():
            if key in pixels:
                sizes[letter] = (
                    pixels[key],
                    pixels.get(f"{key}Unit", "s" if letter == "T" else "µm"),
                )
        channels = pixels.get("Channel")
        names = [each.get("Name") for each in channels] if isinstance(channels, list) else []
        if all(names) and len(names) == length_of.get("C"):
            found["C"] = Variable.of(["C"], list(map(str, names)), {})
    else:
        page = file.series[number].keyframe
        stated = file.imagej_metadata or {}
        unit = stated.get("unit") or _RESOLUTION_UNITS.get(page.resolutionunit, "")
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


def _letters(result: Description, tiled: Sequence[int]) -> str:
    """tifffile's letter for each axis. Q is for one that has none."""
    letters = []
    for axis in range(len(result.shape)):
        name = result.dim(axis) or ""
        known = {"z": "Z", "c": "C", "channel": "C", "band": "C"}.get(name, "Q")
        letters.append(name if len(name) == 1 and name.isupper() else known)
    for role, letter in (("time", "T"), ("y", "Y"), ("x", "X")):
        for axis in result.axes_of(role)[:1]:  # type: ignore[arg-type]
            letters[axis] = letter
    # A page is the last two axes, or the two before the samples of its pixels.
    last = len(letters) - 1
    has_samples = last > 1 and (
        letters[-3:-1] == ["Y", "X"] or list(tiled[-2:]) == [last - 2, last - 1]
    )
    plane = ["Y", "X", "S"] if has_samples else ["Y", "X"]
    outer = letters[: -len(plane)]
    return "".join(
        ["Q" if each in plane or outer.count(each) > 1 else each for each in outer] + plane
    )


def _ome_letters(letters: str) -> str | None:
    free = [each for each in "ZTC" if each not in letters]
    named = ""
    for each in reversed(letters):
        if each not in "TZCYXS":
            if not free:
                return None
            each = free.pop(0)
        named = each + named
    return named


def fits_ome(result: Description, dtype: np.dtype[Any], tiled: Sequence[int]) -> bool:
    return dtype.str[1:] in _OME_TYPES and _ome_letters(_letters(result, tiled)) is not None


def _sizes(result: Description, letters: str) -> Sizes:
    sizes = {}
    for axis, letter in enumerate(letters):
        coordinate = result.coordinate(axis)
        if letter in _OME_SIZES and coordinate is not None and coordinate.shape[0] > 1:
            values = cf.real_values(coordinate)
            if values.dtype.kind in "iuf" and np.allclose(np.diff(values), values[1] - values[0]):
                size = abs(float(values[1] - values[0]))
                sizes[letter] = size, str(coordinate.attrs.get("units", ""))
    return sizes


def page_axes(result: Description, tiled: Sequence[int]) -> Shape:
    letters = _letters(result, tiled)
    return letters.index("Y"), letters.index("X")


def options_for(result: Description, dtype: np.dtype[Any], tiled: Sequence[int], ome: bool) -> Any:
    """How `imwrite` is to state the axes and pixel sizes: as the source did, if it can."""
    letters = _letters(result, tiled)
    sizes = _sizes(result, letters)
    metadata: dict[str, Any] = {"axes": letters}
    options: dict[str, Any] = {"metadata": metadata, "photometric": "minisblack", "ome": False}
    is_rgb = letters.endswith("S") and result.shape[-1] in (3, 4)
    if letters.endswith("S"):
        options |= {"planarconfig": "contig", "photometric": "rgb" if is_rgb else "minisblack"}
    if "X" in sizes and "Y" in sizes:
        codes = {unit: code for code, unit in _RESOLUTION_UNITS.items() if code <= 3}
        options["resolution"] = (1 / sizes["X"][0], 1 / sizes["Y"][0])
        options["resolutionunit"] = codes.get(sizes["X"][1], 1)

    fits_imagej = (
        dtype.str[1:] in _IMAGEJ_TYPES
        and letters == "".join(each for each in "TZCYXS" if each in letters)
        and (not letters.endswith("S") or (is_rgb and dtype == "u1"))
    )
    kind = "ome" if ome else result.storage.stack
    if kind == "imagej" and fits_imagej:
        options["imagej"] = True
        keys = {"X": (None, "unit"), "Z": ("spacing", "zunit"), "T": ("finterval", "tunit")}
        for letter, (size_key, unit_key) in keys.items():
            if letter in sizes:
                size, unit = sizes[letter]
                metadata |= {size_key: size} if size_key else {}
                metadata |= {unit_key: unit.replace("µm", "um")} if unit else {}
    elif (kind == "ome" or (sizes and kind != "plain")) and fits_ome(result, dtype, tiled):
        options["ome"] = True
        metadata["axes"] = _ome_letters(letters)
        for letter, (size, unit) in sizes.items():
            if (unit := _UNITS.get(unit, unit)) in _OME_UNITS:
                metadata |= {_OME_SIZES[letter]: size, f"{_OME_SIZES[letter]}Unit": unit}
        names = result.coordinate(letters.index("C")) if "C" in letters else None
        if names is not None and names.dtype.kind == "U":
            metadata["Channel"] = {"Name": names.values.tolist()}
    return options


def write(
    path: str, staged: RawFile, dtype: np.dtype[Any], page_axes: Shape, options: dict[str, Any]
) -> None:
    shape = staged.shape
    imwrite = partial(library("tifffile", path).imwrite, path, shape=shape, dtype=dtype, **options)
    if options.get("tile") or options.get("compression"):
        # tifffile takes one tile or page at a time, and pads those at the edge.
        piece = [1 if axis < page_axes[0] else n for axis, n in enumerate(shape)]
        for axis, side in zip(page_axes, options["tile"] or (), strict=False):
            piece[axis] = side
        grid = Grid(shape, tuple(piece), (0,) * len(shape))
        pieces = (staged(grid.tile(index).write) for index in range(len(grid)))
        imwrite(data=(each.reshape(each.shape[page_axes[0] :]).astype(dtype) for each in pieces))
        return
    # tifffile lays out an empty file, which is then filled a slab at a time.
    file = RawFile.in_c_order(path, imwrite(returnoffset=True)[0], shape, dtype)
    for window in slabs(shape, None, SLAB_BYTES // dtype.itemsize):
        file.write(window, staged(window).astype(dtype, copy=False))
