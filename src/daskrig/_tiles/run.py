"""One call of `Cluster.tiles`, from its arguments to its result."""

import contextlib
import dataclasses
import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from daskrig._dispatch.dispatcher import Dispatcher, name_of
from daskrig._dispatch.options import Options
from daskrig._errors import ConfigError
from daskrig._events import Notice
from daskrig._tiles import combining, filling, labelling
from daskrig._tiles.alignment import refuse_misaligned
from daskrig._tiles.assembly import Assembly
from daskrig._tiles.axes import Axes, read_arguments, whole_numbers
from daskrig._tiles.boundary import refuse_unfit
from daskrig._tiles.call import Call
from daskrig._tiles.description import Description
from daskrig._tiles.formats import lazy
from daskrig._tiles.formats.arrays import NewArray
from daskrig._tiles.formats.npy import NpyOutput
from daskrig._tiles.gaps import Survey
from daskrig._tiles.grid import Grid, Shape, round_up
from daskrig._tiles.inheritance import Inheritance
from daskrig._tiles.opening import open_outputs, open_sources, refuse_overlaps
from daskrig._tiles.output import Destination
from daskrig._tiles.sender import TileSender
from daskrig._tiles.shared_memory import SPARES
from daskrig._tiles.sizing import Load, Room, choose_size, largest_block
from daskrig._tiles.source import Source, ask_for_decode
from daskrig._tiles.where import kept_tiles
from daskrig._tiles.work import Work, wants_tile

if TYPE_CHECKING:
    from daskrig._checkpoint import Checkpoint
    from daskrig._checkpoint.inputs import Inputs

MOST_TILES = 10_000_000
ASSUMED_MEMORY = 2 << 30


def run_tiles(
    dispatcher: Dispatcher,
    fn: Callable[..., Any],
    source: Any,
    out: Any,
    *,
    size: Any,
    halo: Any,
    axes: Any,
    shape: Any,
    decode: bool | None,
    overwrite: bool,
    check_seams: bool,
    options: Options,
    combine: Any,
    where: Any,
    labels: bool,
    boundary: Any,
    scale: Any,
) -> Any:
    def warn(text: str) -> None:
        dispatcher.bus.emit(Notice(text))

    def inform(text: str) -> None:
        dispatcher.bus.emit(Notice(text, "info"))

    if options.checkpoint is not None:  # Importing these takes as long as a small call.
        from daskrig._tiles import identity
        from daskrig._tiles.resume import Resume

    sources = open_sources(source, decode)
    first = _first_description(sources, shape)
    tiled, size, grid = read_arguments(first, axes, size, halo, boundary, scale)
    _refuse_meaningless(fn, sources, out, grid, combine, labels)
    placed = [(each, _source_places(each, first, tiled, grid.extent)) for each in sources]
    refuse_misaligned(placed)
    inheritance = Inheritance.of(placed, first.shape, tiled.places)
    inheritance = dataclasses.replace(inheritance, scale=grid.scale)
    outputs = open_outputs(out)
    refuse_overlaps(sources, outputs or [])
    for output in outputs or []:
        output.plan(inheritance.source, tiled.places)
        if output.is_described and any(each.is_misplaced for each in sources):
            raise ConfigError(
                "The source was cut or flipped, and still has the control points or RPCs of the "
                f"whole file, which would put {output.name} in the wrong place. Write its own "
                "with `rio.write_gcps`, or drop them with `drop_vars('spatial_ref')`."
            )
        if grid.scale and output.is_described and inheritance.source.valid is not None:
            raise ask_for_decode("The source", "a mask band, which can't follow `scale`")

    load = _load(placed, outputs or [], tiled, grid, is_sparse=where is not None)
    room = _room(dispatcher)
    if size is None and options.checkpoint is not None:
        size = identity.stored_size(options.checkpoint, grid.extent)
    elif size is not None:
        size = tuple(grid.extent[n] if n in tiled.uncut else side for n, side in enumerate(size))
    grid = _cut(grid, size or choose_size(grid.extent, grid.halo, load, room, tiled.uncut))
    if labels:
        labelling.refuse_unmatchable(grid, tiled.places)
    kept = np.ones(grid.counts, bool)
    if where is not None:
        kept = kept_tiles(where, grid, inheritance.source, tiled.places)
    data_array = sources[0].data_array if sources else None

    with contextlib.ExitStack() as stack:
        checkpoint = None
        inputs = None
        if options.checkpoint is not None:
            data = identity.data_identity(grid, tiled.places, sources, outputs or [], inform)
            if combine is not None or labels:
                data["`labels=True`" if labels else "`combine`"] = "used"
            if not kept.all():
                mask = hashlib.sha256(kept.tobytes()).hexdigest()[:16]
                data["the choice of tiles by `where`"] = f"#{mask}"
            checkpoint, inputs = _open_checkpoint(
                dispatcher, fn, data, outputs or [], options, stack
            )
        sender = TileSender(dispatcher, options, placed, grid, load, room, inputs, warn)
        work = Work(
            fn=fn,
            tile_by=wants_tile(fn, len(sources)) or (None if sources else "position"),
            grid=grid,
            axes=tiled,
            inputs=sender.inputs,
            writers=(),
            shared_folder=_shared_folder(dispatcher, stack),
            survey=_survey(outputs, data_array is not None, inheritance, grid),
            extent=grid.result_extents()[0],
            returns="values" if combine is not None else "labels" if labels else "arrays",
        )
        largest = largest_block(load, room)
        call = Call(dispatcher, options, sender, work, kept, largest, checkpoint, stack)
        if combine is not None:
            return combining.combine_tiles(call, combine, check_seams)

        resume = None
        # Labels in memory are made again from their pieces, which are far smaller.
        if checkpoint is not None and (not labels or any(o.is_staged for o in outputs or [])):
            resume = Resume(checkpoint, grid, options.key)
        inheritance = inheritance.for_labels() if labels else inheritance
        assembly = Assembly(outputs, grid, kept, inheritance, overwrite, resume, warn, inform)
        assembly.is_labelled = data_array is not None
        stack.callback(assembly.close)
        if left := assembly.open(has_pieces=labels):
            (labelling.label if labels else filling.fill)(call, assembly, left, check_seams)
        if assembly.form is None:
            assembly.start(filling.form_without_tiles(call, sources, first))
        assembly.publish()
    scaled = [axis for axis, each in zip(tiled.places, grid.scale, strict=False) if each != 1]
    return _returned(out, assembly, data_array, scaled)


def _refuse_meaningless(
    fn: Any, sources: Sequence[Source], out: Any, grid: Grid, combine: Any, labels: Any
) -> None:
    if not callable(fn):
        raise ConfigError(
            f"The first argument of `tiles` is a function, not {type(fn).__name__}. "
            "Call it as tiles(fn, source)."
        )
    if not isinstance(labels, bool | np.bool_):
        raise ConfigError(f"`labels` is True or False, not a {type(labels).__name__}.")
    if combine is not None and not callable(combine):
        raise ConfigError(
            f"`combine` is a function of two results, such as operator.add, not {combine!r}."
        )
    for name, is_given in (("out", out is not None), ("labels", labels), ("scale", grid.scale)):
        if combine is not None and is_given:
            raise ConfigError(
                f"`combine` returns one value and makes no array, so `{name}` has no meaning with "
                "it. Leave one out, or make the array in one call and reduce it in another."
            )
    if labels and isinstance(out, tuple | list) and len(out) > 1:
        raise ConfigError("labels=True gives one array, but `out` has several. Give it one.")
    if grid.boundary and not sources:
        raise ConfigError("`boundary` fills the halo of a source, and there is none. Leave it out.")
    for source in sources:
        refuse_unfit(grid.boundary, source.name, source.dtype)


def _open_checkpoint(
    dispatcher: Dispatcher,
    fn: Callable[..., Any],
    data: dict[str, str],
    outputs: Sequence[Destination],
    options: Options,
    stack: contextlib.ExitStack,
) -> tuple["Checkpoint", "Inputs"]:
    """Its tiles are dropped together if a file that the function read has changed."""
    from daskrig._checkpoint import Checkpoint, fingerprint
    from daskrig._checkpoint.inputs import Inputs

    def warn(text: str) -> None:
        dispatcher.bus.emit(Notice(text))

    assert options.checkpoint is not None
    function = fingerprint(dispatcher.snapshot(fn, name_of(fn)))
    checkpoint = Checkpoint(options.checkpoint, data | function.parts, options.if_changed, warn)
    stack.enter_context(checkpoint)
    written = [
        str(dispatcher.spec.runs_dir),
        *(each.address[0] for each in outputs if each.address),
    ]
    inputs = Inputs(checkpoint, function, options.if_changed == "keep", written, warn)
    if file := inputs.changed_in_any_run():
        warn(
            f"All tiles in the checkpoint {checkpoint.folder} will be run again, because {file} "
            'has changed. To use such results anyway, pass if_changed="keep".'
        )
        checkpoint.clear()
    return checkpoint, inputs


def _survey(
    outputs: Sequence[Destination] | None, is_data_array: bool, inheritance: Inheritance, grid: Grid
) -> Survey:
    """Only results that will carry a description need their gaps looked for."""
    described = None
    if outputs is not None or not is_data_array:
        described = frozenset(
            number
            for number, output in enumerate(outputs or ())
            if output.is_described or (is_data_array and isinstance(output, NewArray))
        )
    halo = grid.of_result(grid.extent).halo
    return Survey(described, halo, inheritance.nodata_from, inheritance.source.nodata)


def _returned(out: Any, assembly: Assembly, data_array: Any, scaled: Sequence[int]) -> Any:
    assert assembly.form is not None
    if out is not None and not any(isinstance(each, NewArray) for each in assembly.outputs):
        return out
    values = []
    for number, layout in enumerate(assembly.form.layouts):
        output = assembly.outputs[number]
        if not isinstance(output, NewArray):
            values.append(out[number])
        elif layout is None or data_array is None:
            values.append(output.holder)
        else:
            values.append(
                lazy.like(data_array, output.holder, assembly.description(number), scaled)
            )
    return tuple(values) if assembly.form.is_tuple or out is not None else values[0]


def _first_description(sources: Sequence[Source], shape: Any) -> Description:
    if shape is None:
        if not sources:
            raise ConfigError(
                "`tiles` needs a source. Pass one, or `shape=` if the function reads for itself."
            )
        return sources[0].description
    numbers = whole_numbers("shape", shape, least=0)
    if sources and numbers != sources[0].shape:
        raise ConfigError(
            f"shape={numbers} is not the shape of {sources[0].name}, {sources[0].shape}. "
            "With a source, leave `shape` out."
        )
    return sources[0].description if sources else Description(numbers, np.dtype(float))


def _source_places(source: Source, first: Description, tiled: Axes, extent: Shape) -> Shape:
    """Where a source has the tiled axes: by their names if it has those, in the same order."""
    if places := source.description.axes_named(first, tiled.places):
        same_order = np.array_equal(np.argsort(places), np.argsort(tiled.places))
        if same_order and tuple(source.shape[axis] for axis in places) == extent:
            return places
    return _places(tiled, [extent], source.name, source.shape)


def _places(tiled: Axes, extents: Sequence[Shape], name: str, shape: Shape) -> Shape:
    places = next(filter(None, (tiled.find(shape, extent) for extent in extents)), None)
    if places is None:
        raise ConfigError(
            f"The shape of {name} is {shape}, which is not {extents[0]} on the tiled axes. "
            "All sources and outputs must agree there: check them, and `axes`."
        )
    return places


def _load(
    sources: Sequence[tuple[Source, Shape]],
    outputs: Sequence[Destination],
    tiled: Axes,
    grid: Grid,
    is_sparse: bool,
) -> Load:
    units = []
    rows = []
    values = 0
    size = 0
    scales = grid.scales
    for output in outputs:
        unit = output.unit
        if output.shape is not None:
            places = _places(tiled, grid.result_extents(), output.name, output.shape)
            unit = unit and tuple(unit[axis] for axis in places)
        if unit:  # The fewest pixels of the source that give whole chunks.
            units.append(
                tuple(Fraction(n, each).numerator for n, each in zip(unit, scales, strict=True))
            )
    for source, places in sources:
        depth = math.prod(n for axis, n in enumerate(source.shape) if axis not in places)
        values += depth
        size += depth * source.dtype.itemsize
        units += [tuple(source.chunks[axis] for axis in places)] if source.chunks else []
        rows += [places.index(source.rows_along)] if source.rows_along in places else []
    # Results that are staged in a plain file will most likely keep the source's last axis.
    if any(isinstance(each, NpyOutput) for each in outputs) and tiled.ndim - 1 in tiled.places:
        rows.append(tiled.places.index(tiled.ndim - 1))
    unit = units[0] if units else (1,) * len(grid.extent)
    values = math.ceil(max(1, values) * max(1, math.prod(scales)))
    return Load(values, size or 8, unit, rows[0] if rows else None, is_sparse)


def _room(dispatcher: Dispatcher) -> Room:
    workers = dispatcher.workers()
    limits = [worker.memory for worker in workers if worker.memory]
    return Room(
        memory=min(limits, default=dispatcher.spec.memory or ASSUMED_MEMORY),
        threads=max((worker.threads for worker in workers), default=dispatcher.spec.threads),
        slots=max(1, dispatcher.slots()),
    )


def _cut(grid: Grid, size: Shape) -> Grid:
    extent = grid.extent
    sides = zip(extent, map(round_up, size, grid.steps), strict=True)
    fitted = tuple(max(1, min(n, step) if all(extent) else n) for n, step in sides)
    grid = dataclasses.replace(grid, size=fitted)
    if (count := math.prod(grid.counts)) > MOST_TILES:
        raise ConfigError(
            f"size={size} cuts {extent} into {count:,} tiles, and the limit is {MOST_TILES:,}. "
            "Give a larger `size`."
        )
    return grid


def _shared_folder(dispatcher: Dispatcher, stack: contextlib.ExitStack) -> str | None:
    if dispatcher.shared_folder is None or dispatcher.in_process:
        return None
    try:
        folder = tempfile.mkdtemp(prefix="tiles-", dir=dispatcher.shared_folder)
        os.mkdir(f"{folder}/{SPARES}")
    except OSError:
        return None
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder
