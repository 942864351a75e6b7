"""One call of `Cluster.tiles`, from its arguments to its result."""

import contextlib
import functools
import math
import pickle
import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from daskrig._dispatch.dispatcher import Dispatcher, name_of
from daskrig._dispatch.failures import to_raise
from daskrig._dispatch.options import Options
from daskrig._dispatch.outcome import Outcome
from daskrig._errors import ConfigError, TaskError
from daskrig._events import Notice
from daskrig._tiles import seams, trials
from daskrig._tiles.alignment import refuse_misaligned
from daskrig._tiles.assembly import Assembly
from daskrig._tiles.axes import Axes, read_arguments, whole_numbers
from daskrig._tiles.description import Description
from daskrig._tiles.formats import lazy
from daskrig._tiles.formats.arrays import NewArray
from daskrig._tiles.formats.npy import NpyOutput
from daskrig._tiles.gaps import Survey
from daskrig._tiles.grid import Grid, Shape, whole
from daskrig._tiles.inheritance import Inheritance
from daskrig._tiles.opening import open_outputs, open_sources, refuse_overlaps
from daskrig._tiles.output import Destination, Writer
from daskrig._tiles.results import ResultError
from daskrig._tiles.sender import TileSender
from daskrig._tiles.shared_memory import discard
from daskrig._tiles.sizing import Load, Room, choose_size, largest_block, smaller_size
from daskrig._tiles.source import Source
from daskrig._tiles.work import Work, wants_tile

if TYPE_CHECKING:
    from daskrig._checkpoint import Checkpoint
    from daskrig._checkpoint.inputs import Inputs

MOST_TILES = 10_000_000
ASSUMED_MEMORY = 2 << 30
FAILURES_SHOWN = 10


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
    combine: Any = None,
    where: Any = None,
    labels: bool = False,
    boundary: Any = None,
    scale: Any = None,
) -> Any:
    if labels or any(each is not None for each in (combine, where, boundary, scale)):
        raise ConfigError("`tiles` can't yet take combine, where, labels, boundary or scale.")

    def warn(text: str) -> None:
        dispatcher.bus.emit(Notice(text))

    def inform(text: str) -> None:
        dispatcher.bus.emit(Notice(text, "info"))

    if options.checkpoint is not None:  # Importing these takes as long as a small call.
        from daskrig._tiles import identity
        from daskrig._tiles.resume import Resume

    if not callable(fn):
        raise ConfigError(
            f"The first argument of `tiles` is a function, not {type(fn).__name__}. "
            "Call it as tiles(fn, source)."
        )
    sources = open_sources(source, decode)
    first = _first_description(sources, shape)
    tiled, size, halo = read_arguments(first, axes, size, halo)
    extent = tuple(first.shape[axis] for axis in tiled.places)
    placed = [(each, _source_places(each, first, tiled, extent)) for each in sources]
    refuse_misaligned(placed)
    outputs = open_outputs(out)
    refuse_overlaps(sources, outputs or [])

    load = _load(placed, outputs or [], tiled, extent)
    room = _room(dispatcher)
    if size is None and options.checkpoint is not None:
        size = identity.stored_size(options.checkpoint, extent)
    elif size is not None:
        size = tuple(extent[n] if n in tiled.uncut else side for n, side in enumerate(size))
    grid = _grid(extent, size or choose_size(extent, halo, load, room, tiled.uncut), halo)
    inheritance = Inheritance.of(placed, first.shape, tiled.places)
    data_array = sources[0].data_array if sources else None
    survey = _survey(outputs, data_array is not None, inheritance, halo)

    with contextlib.ExitStack() as stack:
        resume = None
        inputs = None
        if options.checkpoint is not None:
            data = identity.data_identity(grid, tiled.places, sources, outputs or [], inform)
            checkpoint, inputs = _open_checkpoint(
                dispatcher, fn, data, outputs or [], options, stack
            )
            resume = Resume(checkpoint, grid, options.key)
        assembly = Assembly(outputs, grid, inheritance, overwrite, resume, warn, inform)
        stack.callback(assembly.close)
        left = assembly.open()
        if left:
            sender = TileSender(dispatcher, options, placed, grid, load, room, inputs, warn)
            writers = assembly.writers(local=dispatcher.shared_folder is not None)
            work = Work(
                fn=fn,
                tile_by=wants_tile(fn, len(sources)) or (None if sources else "position"),
                grid=grid,
                axes=tiled,
                inputs=sender.inputs,
                writers=tuple(None if dispatcher.in_process else _pickled(w) for w in writers),
                shared_folder=_shared_folder(dispatcher, stack),
                survey=survey,
            )
            if check_seams and not assembly.is_resumed:
                _try_function(sender, work, assembly, inheritance, largest_block(load, room))
            _compute(sender, work, left, assembly, options)
        assembly.publish()
    return _returned(out, assembly, data_array)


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
    outputs: Sequence[Destination] | None,
    is_data_array: bool,
    inheritance: Inheritance,
    halo: Shape,
) -> Survey:
    """Only results that will carry a description need their gaps looked for."""
    described = None
    if outputs is not None or not is_data_array:
        described = frozenset(
            number
            for number, output in enumerate(outputs or ())
            if output.is_described or (is_data_array and isinstance(output, NewArray))
        )
    return Survey(described, halo, inheritance.nodata_from, inheritance.source.nodata)


def _try_function(
    sender: TileSender, work: Work, assembly: Assembly, inheritance: Inheritance, largest: int
) -> None:
    """Check the seams, and find out which of the source's untiled axes the results keep."""
    name = name_of(work.fn)
    ask = functools.partial(sender.ask, work, name=f"{name} (seam check)")
    try:
        seams.check_seams(ask, name, work.grid, work.axes.places, largest)
    except ConfigError:
        assembly.abandon()
        raise
    if inheritance.has_named_untiled_axes and work.survey.outputs != frozenset():
        window = whole(tuple(map(min, seams.window_sides(work.grid, largest), work.grid.block)))
        assembly.use_followers(ask([(window, trials.follow_axes)])[0] or {})


def _compute(
    sender: TileSender, work: Work, left: Sequence[int], assembly: Assembly, options: Options
) -> None:
    grid = work.grid
    failures: list[TaskError] = []

    def take(outcome: Outcome[Any]) -> None:
        error = outcome.error
        if error is None:
            try:
                assembly.take(grid.tile(outcome.index), outcome.value)
            except ResultError as wrong:
                error = wrong
            for packed in outcome.value.unwritten:
                discard(packed)
        if error is not None:
            failures.append(_explained(error, grid, options))
            if options.errors == "raise":
                raise _raised(error)

    restored = len(grid) - len(left)
    sender.run(work, left, take, name=name_of(work.fn), grid=grid.counts, restored=restored)
    if failures:
        raise _summary(failures, grid, options) from failures[0].__cause__


def _explained(error: TaskError, grid: Grid, options: Options) -> TaskError:
    """Name the tile, and suggest a size if it was too large."""
    error.item = grid.tile(error.index)
    cause = error.__cause__
    if isinstance(cause, ResultError):
        cause.index = error.index
        cause.item = error.item
        cause.attempts = error.attempts
    if _out_of_memory(error):
        smaller = smaller_size(grid)
        advice = f"Tiles are {grid.size} with a halo of {grid.halo}. Try size={smaller}"
        if options.checkpoint is not None:
            advice += ', with if_changed="keep" to keep the finished tiles'
        if smaller == grid.size:
            advice = "Tiles can't be smaller. Tile more axes, or raise `memory`"
        error.args = (f"{error}\n  {advice}.",)
        if cause is not None:
            cause.add_note(f"{advice}.")
    return error


def _out_of_memory(error: TaskError) -> bool:
    return error.kind == "memory" or isinstance(error.__cause__, MemoryError)


def _raised(error: TaskError) -> BaseException:
    return error if isinstance(error, ResultError) else to_raise(error)


def _summary(failures: list[TaskError], grid: Grid, options: Options) -> TaskError:
    failures.sort(key=lambda failure: failure.index)
    lines = [f"{len(failures):,} of {len(grid):,} tiles failed, so the result is not complete."]
    lines += ["  " + str(failure).partition("\n")[0] for failure in failures[:FAILURES_SHOWN]]
    if len(failures) > FAILURES_SHOWN:
        lines.append(f"  and {len(failures) - FAILURES_SHOWN:,} more: see `failures`.")
    if any(map(_out_of_memory, failures)):
        lines.append(f"  To use less memory, try size={smaller_size(grid)}.")
    if options.checkpoint is None:
        lines.append("  With `checkpoint=`, another run would repeat only the tiles that failed.")
    else:
        lines.append("  The checkpoint keeps the others: run again to repeat only these.")
    first = failures[0]
    return TaskError(
        "\n".join(lines),
        index=first.index,
        item=first.item,
        kind=first.kind,
        attempts=first.attempts,
        failures=failures,
    )


def _returned(out: Any, assembly: Assembly, data_array: Any) -> Any:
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
            values.append(lazy.like(data_array, output.holder, assembly.description(number)))
    return tuple(values) if assembly.form.is_tuple or out is not None else values[0]


def _first_description(sources: Sequence[Source], shape: Any) -> Description:
    if shape is None:
        if not sources:
            raise ConfigError(
                "`tiles` needs a source. Pass one, or `shape=` if the function reads for itself."
            )
        return sources[0].description
    numbers = whole_numbers("shape", shape, least=0)
    numbers = numbers if isinstance(numbers, tuple) else (numbers,)
    if sources and numbers != sources[0].shape:
        raise ConfigError(
            f"shape={numbers} is not the shape of {sources[0].name}, {sources[0].shape}. "
            "With a source, leave `shape` out."
        )
    return sources[0].description if sources else Description(numbers, np.dtype(float))


def _source_places(source: Source, first: Description, tiled: Axes, extent: Shape) -> Shape:
    """Where a source has the tiled axes: by their names if it has those, in the same order."""
    dims = source.description.dims or ()
    names = [first.dim(axis) for axis in tiled.places]
    if all(name is not None and dims.count(name) == 1 for name in names):
        places = tuple(map(dims.index, names))
        same_order = np.array_equal(np.argsort(places), np.argsort(tiled.places))
        if same_order and tuple(source.shape[axis] for axis in places) == extent:
            return places
    return _places(tiled, extent, source.name, source.shape)


def _places(tiled: Axes, extent: Shape, name: str, shape: Shape) -> Shape:
    places = tiled.find(shape, extent)
    if places is None:
        raise ConfigError(
            f"The shape of {name} is {shape}, which is not {extent} on the tiled axes. "
            "All sources and outputs must agree there: check them, and `axes`."
        )
    return places


def _load(
    sources: Sequence[tuple[Source, Shape]],
    outputs: Sequence[Destination],
    tiled: Axes,
    extent: Shape,
) -> Load:
    units = []
    rows = []
    values = 0
    size = 0
    for output in outputs:
        if output.shape is not None:
            places = _places(tiled, extent, output.name, output.shape)
            units += [tuple(output.unit[axis] for axis in places)] if output.unit else []
    for source, places in sources:
        depth = math.prod(n for axis, n in enumerate(source.shape) if axis not in places)
        values += depth
        size += depth * source.dtype.itemsize
        units += [tuple(source.chunks[axis] for axis in places)] if source.chunks else []
        rows += [places.index(source.rows_along)] if source.rows_along in places else []
    # Results that are staged in a plain file will most likely keep the source's last axis.
    if any(isinstance(each, NpyOutput) for each in outputs) and tiled.ndim - 1 in tiled.places:
        rows.append(tiled.places.index(tiled.ndim - 1))
    unit = units[0] if units else (1,) * len(extent)
    return Load(max(1, values), size or 8, unit, rows[0] if rows else None)


def _room(dispatcher: Dispatcher) -> Room:
    workers = dispatcher.workers()
    limits = [worker.memory for worker in workers if worker.memory]
    return Room(
        memory=min(limits, default=dispatcher.spec.memory or ASSUMED_MEMORY),
        threads=max((worker.threads for worker in workers), default=dispatcher.spec.threads),
        slots=max(1, dispatcher.slots()),
    )


def _grid(extent: Shape, size: Shape, halo: Shape) -> Grid:
    sides = zip(extent, size, strict=True)
    grid = Grid(
        extent, tuple(max(1, min(n, step) if all(extent) else n) for n, step in sides), halo
    )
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
    except OSError:
        return None
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _pickled(writer: Writer | None) -> bytes | None:
    try:
        return None if writer is None else pickle.dumps(writer)
    except Exception:  # a store that holds an open connection; the driver writes instead
        return None
