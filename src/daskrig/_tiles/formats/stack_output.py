"""Writing a TIFF of many pages through tifffile, with its axes and pixel sizes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from daskrig._tiles.formats.npy import RawFile
from daskrig._tiles.formats.stack_source import OME_SIZES, RESOLUTION_UNITS, Sizes
from daskrig._tiles.grid import SLAB_BYTES, Grid, Shape, slabs
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.paths import library

_OME_TYPES = {"i1", "i2", "i4", "u1", "u2", "u4", "f4", "f8", "c8", "c16"}
_IMAGEJ_TYPES = {"u1", "u2", "i2", "f4"}
_UNITS = {"um": "µm", "micron": "µm", "microns": "µm", "\\u00B5m": "µm", "inch": "in", "sec": "s"}
_OME_UNITS = {"m", "cm", "mm", "µm", "nm", "Å", "in", "h", "min", "s", "ms", "µs"}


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
        if letter in OME_SIZES and coordinate is not None and coordinate.shape[0] > 1:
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
        codes = {unit: code for code, unit in RESOLUTION_UNITS.items() if code <= 3}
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
                metadata |= {OME_SIZES[letter]: size, f"{OME_SIZES[letter]}Unit": unit}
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
        pieces = map(staged, Grid.plain(shape, piece).writes())
        imwrite(data=(each.reshape(each.shape[page_axes[0] :]).astype(dtype) for each in pieces))
        return
    # tifffile lays out an empty file, which is then filled a slab at a time.
    file = RawFile.in_c_order(path, imwrite(returnoffset=True)[0], shape, dtype)
    for window in slabs(shape, None, SLAB_BYTES // dtype.itemsize):
        file.write(window, staged(window).astype(dtype, copy=False))
