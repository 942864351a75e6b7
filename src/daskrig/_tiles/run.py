"""One call of `Cluster.tiles`, from its arguments to its result."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from daskrig._dispatch.dispatcher import Dispatcher
from daskrig._dispatch.options import Options
from daskrig._tiles import combining, filling, labelling
from daskrig._tiles.assembly.assembly import Assembly
from daskrig._tiles.assembly.inheritance import Inheritance
from daskrig._tiles.call import Call
from daskrig._tiles.formats.opening import open_outputs, open_sources, refuse_overlaps
from daskrig._tiles.formats.output import FileOutput
from daskrig._tiles.planning import arguments
from daskrig._tiles.planning.alignment import refuse_misaligned
from daskrig._tiles.planning.sizing import Capacity, Footprint, choose_size, cut
from daskrig._tiles.planning.where import kept_tiles
from daskrig._tiles.sender import TileSender
from daskrig._tiles.worker.shared_memory import SharedFolder
from daskrig._tiles.worker.work import Returns, Work, store_arrays, wants_tile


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
    if options.checkpoint is not None:  # Importing these takes as long as a small call.
        from daskrig._tiles.assembly import identity, resume

    # Open the arrays, and refuse what can't work.
    sources = open_sources(source, decode)
    first = arguments.first_description(sources, shape)
    tiled, size, grid = arguments.read_arguments(first, axes, size, halo, boundary, scale)
    arguments.refuse_meaningless(fn, sources, out, grid, combine, labels)
    sources = [arguments.with_axes(each, first, tiled, grid) for each in sources]
    refuse_misaligned(sources)
    inheritance = Inheritance.of(first, sources, tiled.positions, grid)
    outputs = open_outputs(out)
    refuse_overlaps(sources, outputs)
    for output in outputs:
        output.plan(inheritance.source, tiled.positions)
        if output.is_described:
            inheritance.refuse_wrong(sources, output.name)

    # Cut the grid.
    footprint = Footprint.of(sources, outputs, tiled, grid, is_sparse=where is not None)
    capacity = Capacity.of(dispatcher)
    if size is None and options.checkpoint is not None:
        size = identity.stored_size(options.checkpoint, grid.extent)
    grid = cut(grid, size or choose_size(grid.extent, grid.halo, footprint, capacity, tiled.uncut))
    if labels:
        labelling.refuse_unmatchable(grid, tiled.positions)
    kept = kept_tiles(where, grid, inheritance.source, tiled.positions)
    returns: Returns = "values" if combine is not None else "labels" if labels else "arrays"

    with contextlib.ExitStack() as stack:
        checkpoint = None
        opened_files = None
        if options.checkpoint is not None:
            data = identity.of_grid(grid, tiled.positions, kept, returns)
            data |= identity.of_sources(sources, outputs, dispatcher.bus.emit)
            opening = identity.open_checkpoint(dispatcher, fn, data, outputs, options)
            checkpoint, opened_files = stack.enter_context(opening)
        sender = TileSender(dispatcher, options, sources, grid, footprint, capacity, opened_files)
        shared = None if dispatcher.in_process else dispatcher.shared_folder
        work = Work(
            fn=fn,
            tile_by=wants_tile(fn, len(sources)) or (None if sources else "position"),
            returns=returns,
            grid=grid,
            axes=tiled,
            extent=grid.result_extents()[0],
            inputs=sender.inputs,
            gaps=inheritance.gap_search(sources, outputs, grid),
            shared=SharedFolder.make(shared, stack),
            task=store_arrays,
        )
        call = Call(sender, work, kept, check_seams, checkpoint, stack)
        if combine is not None:
            return combining.combine_tiles(call, combine)

        make: Callable[..., Assembly] = Assembly
        # Labels in memory are made again from their pieces, which are far smaller.
        has_files = any(isinstance(each, FileOutput) for each in outputs)
        if checkpoint is not None and (has_files or not labels):
            make = partial(resume.ResumableAssembly, checkpoint, options.key, labels)
        inheritance = inheritance.for_labels() if labels else inheritance
        assembly = make(
            outputs, grid, kept, inheritance, overwrite, dispatcher.bus.emit, work.shared
        )
        stack.callback(assembly.close)
        if left := assembly.open():
            (labelling.label if labels else filling.fill)(call, assembly, left)
        if assembly.form is None:
            assembly.start(filling.form_without_tiles(call, first))
        assembly.publish()
    return assembly.returned(out)
