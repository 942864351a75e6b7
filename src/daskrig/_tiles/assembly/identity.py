"""How a later run knows that its grid, its sources and its outputs are still the same."""

import ast
import contextlib
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from daskrig._checkpoint import Store, digest, fingerprint, hashed, stored_identity
from daskrig._checkpoint.inputs import Inputs
from daskrig._dispatch.dispatcher import Dispatcher, name_of
from daskrig._dispatch.options import Options
from daskrig._events import Notice
from daskrig._tiles.formats.arrays import is_like
from daskrig._tiles.formats.opening import behind, open_location
from daskrig._tiles.formats.output import Destination, FileOutput
from daskrig._tiles.formats.pickling import zarr_arrays_in
from daskrig._tiles.formats.source import Source
from daskrig._tiles.formats.zarr_stores import version_of
from daskrig._tiles.grid import SLAB_BYTES, Array, Grid, Shape, Window, slab_grid, slabs
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.results import native, plain, raw_bytes
from daskrig._tiles.worker.work import Returns
from daskrig._units import size_text

LARGEST_READ = 256 << 20
SAMPLES = 64
SAMPLE_ELEMENTS = 1 << 15
_EXTENT = "the tiled shape"
_SIZE = "the tile size"


@contextlib.contextmanager
def open_checkpoint(
    dispatcher: Dispatcher,
    fn: Callable[..., Any],
    data: dict[str, str],
    outputs: Sequence[Destination],
    options: Options,
) -> Iterator[tuple[Store, Inputs]]:
    """`data` is all that its tiles depend on, apart from the function and the files it reads."""

    def warn(text: str) -> None:
        dispatcher.bus.emit(Notice(text))

    assert options.checkpoint is not None
    function = fingerprint(dispatcher.snapshot(fn, name_of(fn)))
    written = [str(dispatcher.spec.runs_dir), *_files_of(outputs)]
    with Store(options.checkpoint, data | function.parts, options.if_changed, warn) as opened:
        inputs = Inputs(opened, function, options.if_changed == "keep", written, warn)
        if file := inputs.changed_in_any_run():
            warn(
                f"All tiles in the checkpoint {opened.folder} will be run again, because {file} "
                'has changed. To use such results anyway, pass if_changed="keep".'
            )
            opened.clear()
        yield opened, inputs


def of_grid(grid: Grid, axes: Shape, kept: Array, returns: Returns) -> dict[str, str]:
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
    if returns != "arrays":
        parts["`labels=True`" if returns == "labels" else "`combine`"] = "used"
    if not kept.all():
        mask = hashlib.sha256(kept.tobytes()).hexdigest()[:16]
        parts["the choice of tiles by `where`"] = f"#{mask}"
    return parts


def of_sources(
    sources: Sequence[Source], outputs: Sequence[Destination], emit: Callable[[Notice], None]
) -> dict[str, str]:
    parts = {}
    for number, source in enumerate(sources):
        name = f"source {number}" if len(sources) > 1 else "the source"
        shares_file = source.address is not None and source.address[0] in _files_of(outputs)
        parts[name] = f"{native(source.dtype)} of shape {source.shape}"
        parts[f"the data of {name}"] = hashed(_source_digest(source, shares_file, emit))
    return parts


def _files_of(outputs: Sequence[Destination]) -> list[str]:
    return [output.address[0] for output in outputs if output.address]


def stored_size(folder: Path, extent: Shape) -> Shape | None:
    """The tile size of the checkpoint in `folder`, if it tiles an array of this extent."""
    stored = stored_identity(folder) or {}
    if stored.get(_EXTENT) != str(extent) or _SIZE not in stored:
        return None
    return tuple(ast.literal_eval(stored[_SIZE]))


def _source_digest(source: Source, file_changes: bool, emit: Callable[[Notice], None]) -> bytes:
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
        text = f"Reading {source.name} ({size_text(size)}), so that the checkpoint can know it."
        emit(Notice(text, "info"))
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
            content.update(raw_bytes(block))
    return content.digest()[:16]
