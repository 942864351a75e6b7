"""Digests by which a later run knows that a source or an output is still the same."""

import hashlib
import math
from collections.abc import Callable, Iterable

import numpy as np

from daskrig._checkpoint import digest
from daskrig._tiles.formats.zarr_stores import version_of
from daskrig._tiles.grid import Window, slab_grid, slabs
from daskrig._tiles.results import plain
from daskrig._tiles.shipping import zarr_arrays_in
from daskrig._tiles.source import Source
from daskrig._units import size_text

LARGEST_READ = 256 << 20
SLAB_BYTES = 8 << 20
SAMPLES = 64
SAMPLE_ELEMENTS = 1 << 15


def source_stamp(source: Source, file_changes: bool, notify: Callable[[str], None]) -> bytes:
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


def output_stamp(output: Source) -> bytes:
    """From samples all over the array. Checkpoints store it, so it must never change."""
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
