"""How a later run knows that its grid, its sources and its outputs are still the same."""

import ast
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from daskrig._checkpoint import digest, hashed, stored_identity
from daskrig._tiles import cf
from daskrig._tiles.description import Description
from daskrig._tiles.formats.arrays import is_like
from daskrig._tiles.formats.zarr_stores import version_of
from daskrig._tiles.grid import SLAB_BYTES, Grid, Shape, Window, slab_grid, slabs
from daskrig._tiles.opening import behind, open_location
from daskrig._tiles.output import Destination, FileOutput
from daskrig._tiles.pickling import zarr_arrays_in
from daskrig._tiles.results import native, plain
from daskrig._tiles.source import Source
from daskrig._units import size_text

LARGEST_READ = 256 << 20
SAMPLES = 64
SAMPLE_ELEMENTS = 1 << 15
_EXTENT = "the tiled shape"
_SIZE = "the tile size"


def data_identity(
    grid: Grid,
    axes: Shape,
    sources: Sequence[Source],
    outputs: Sequence[Destination],
    notify: Callable[[str], None],
) -> dict[str, str]:
    """All that the tiles in a checkpoint depend on, apart from the function."""
    parts = {
        _EXTENT: str(grid.extent),
        _SIZE: str(grid.size),
        "the halo": str(grid.halo),
        "the tiled axes": str(axes),
    }
    # Only where they are used, so that the checkpoints of other calls stay as they were.
    if grid.boundary:
        parts["the boundary"] = str(grid.boundary)
    if grid.scale:
        parts["the scale"] = ", ".join(map(str, grid.scale))
    written = {output.address[0] for output in outputs if output.address}
    for number, source in enumerate(sources):
        name = f"source {number}" if len(sources) > 1 else "the source"
        shares_file = source.address is not None and source.address[0] in written
        parts[name] = f"{native(source.dtype)} of shape {source.shape}"
        parts[f"the data of {name}"] = hashed(_source_digest(source, shares_file, notify))
    return parts


def stored_size(folder: Path, extent: Shape) -> Shape | None:
    """The tile size of the checkpoint in `folder`, if it tiles an array of this extent."""
    stored = stored_identity(folder) or {}
    if stored.get(_EXTENT) != str(extent) or _SIZE not in stored:
        return None
    return tuple(ast.literal_eval(stored[_SIZE]))


def _source_digest(source: Source, file_changes: bool, notify: Callable[[str], None]) -> bytes:
    """By content where that is quick, so that a copied file is no change; else by file times.

    `file_changes` says that the call itself writes to the source's file.
    """
    elements = math.prod(source.shape)
    size = elements * source.dtype.itemsize
    if source.version and not file_changes and (size > LARGEST_READ or source.costly):
        versions = [version_of(array) for array in zarr_arrays_in(source.remote)]
        for each in behind(source):
            if each.address and not is_like(each.holder, "zarr", "Array"):
                versions.append(each.version() if each.version else None)
        if None not in versions:
            return digest((source.version(), versions))
    if size > 8 * LARGEST_READ:
        notify(f"Reading {source.name} ({size_text(size)}), so that the checkpoint can know it.")
    step = min(SLAB_BYTES // max(1, source.dtype.itemsize), elements // 16)
    return _content(source, slabs(source.shape, source.chunks, step))


def output_digest(file: FileOutput) -> bytes:
    """From samples all over the array. Checkpoints store it, so it must never change."""
    output = open_location(file.location, decode=False)
    grid = slab_grid(output.shape, None, SAMPLE_ELEMENTS)
    count = len(grid) if math.prod(output.shape) else 0
    chosen = {number * (count - 1) // (SAMPLES - 1) for number in range(SAMPLES if count else 0)}
    return _content(output, (grid.tile(index).write for index in sorted(chosen)))


def description_digest(array: Description) -> bytes:
    """Changes when an output would have to say something else about its gaps, axes or place."""
    parts: list[object] = [array.dims, str(array.nodata), array.grid_mapping]
    if (place := array.place) is not None:
        points = [(point.row, point.col, point.x, point.y) for point in place.gcps]
        parts += [place.crs, place.transform, points, place.rpcs and place.rpcs.to_dict()]
    content = hashlib.sha256(repr(parts).encode())
    for name, coordinate in sorted(array.coordinates.items()):
        content.update(f"{name} {cf.as_text(coordinate.attrs)}".encode())
        for window in cf.windows(coordinate.shape):
            content.update(coordinate.read(window).tobytes())
    return content.digest()[:16]


def _content(source: Source, windows: Iterable[Window]) -> bytes:
    content = hashlib.sha256(repr(source.shape).encode())
    for window in windows:
        block = plain(source.read(window))
        if block.dtype.hasobject or hasattr(block, "mask"):
            content.update(digest(block.tolist()))
        else:
            content.update(block.reshape(-1).view(np.uint8).data)
    return content.digest()[:16]
