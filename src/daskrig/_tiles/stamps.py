"""How a later run knows that its grid, its sources and its outputs are still the same."""

import ast
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from daskrig._checkpoint import digest, fingerprint, hashed, stored_identity
from daskrig._tiles.formats.zarr_stores import version_of
from daskrig._tiles.grid import SLAB_BYTES, Grid, Shape, Window, slab_grid, slabs
from daskrig._tiles.opening import open_location
from daskrig._tiles.output import FileOutput, Output
from daskrig._tiles.results import native, plain
from daskrig._tiles.shipping import zarr_arrays_in
from daskrig._tiles.source import Source
from daskrig._units import size_text

LARGEST_READ = 256 << 20
SAMPLES = 64
SAMPLE_ELEMENTS = 1 << 15
_EXTENT, _SIZE = "the tiled shape", "the tile size"


def identity(
    fn: Callable[..., Any],
    grid: Grid,
    axes: Shape,
    sources: Sequence[Source],
    outputs: Sequence[Output],
    notify: Callable[[str], None],
) -> dict[str, str]:
    parts = {
        _EXTENT: str(grid.extent),
        _SIZE: str(grid.size),
        "the halo": str(grid.halo),
        "the tiled axes": str(axes),
    }
    written = {output.place[0] for output in outputs if output.place}
    for number, source in enumerate(sources):
        name = f"source {number}" if len(sources) > 1 else "the source"
        shares_file = source.place is not None and source.place[0] in written
        parts[name] = f"{native(source.dtype)} of shape {source.shape}"
        parts[f"the data of {name}"] = hashed(_source_stamp(source, shares_file, notify))
    return parts | fingerprint(fn)


def stored_size(folder: Path, extent: Shape) -> Shape | None:
    """The tile size of the checkpoint in `folder`, if it tiles an array of this extent."""
    stored = stored_identity(folder) or {}
    if stored.get(_EXTENT) != str(extent) or _SIZE not in stored:
        return None
    return tuple(ast.literal_eval(stored[_SIZE]))


def _source_stamp(source: Source, file_changes: bool, notify: Callable[[str], None]) -> bytes:
    """By content where that is quick, so that a copied file is no change; else by file times.

    `file_changes` says that the call itself writes to the source's file.
    """
    elements = math.prod(source.shape)
    size = elements * source.dtype.itemsize
    if source.version and not file_changes and (size > LARGEST_READ or source.costly):
        stores = [version_of(array) for array in zarr_arrays_in(source.remote)]
        return digest((source.version(), stores))
    if size > 8 * LARGEST_READ:
        notify(f"Reading {source.name} ({size_text(size)}), so that the checkpoint can know it.")
    step = min(SLAB_BYTES // max(1, source.dtype.itemsize), elements // 16)
    return _content(source, slabs(source.shape, source.chunks, step))


def output_stamp(file: FileOutput) -> bytes:
    """From samples all over the array. Checkpoints store it, so it must never change."""
    output = open_location(file.location)
    grid = slab_grid(output.shape, None, SAMPLE_ELEMENTS)
    count = len(grid) if math.prod(output.shape) else 0
    chosen = {number * (count - 1) // (SAMPLES - 1) for number in range(SAMPLES if count else 0)}
    return _content(output, (grid.tile(index).write for index in sorted(chosen)))


def _content(source: Source, windows: Iterable[Window]) -> bytes:
    content = hashlib.sha256(repr(source.shape).encode())
    for window in windows:
        block = plain(source.read(window))
        if block.dtype.hasobject or hasattr(block, "mask"):
            content.update(digest(block.tolist()))
        else:
            content.update(block.reshape(-1).view(np.uint8).data)
    return content.digest()[:16]
