"""A call with `labels=True`: the driver's side of the two passes that `labels` describes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.assembly.assembly import Assembly
from daskrig._tiles.assembly.tile_store import TileStore
from daskrig._tiles.call import Call
from daskrig._tiles.filling import prepare, with_writers
from daskrig._tiles.formats.arrays import GivenArray
from daskrig._tiles.formats.output import Destination
from daskrig._tiles.grid import Array, Grid, Shape
from daskrig._tiles.labels.objects import HaloMisleadsError, Objects
from daskrig._tiles.labels.pieces import Pieces, is_beyond_halo
from daskrig._tiles.metadata.gaps import can_hold
from daskrig._tiles.results import Form, Layout, disagreement
from daskrig._tiles.seams import questions
from daskrig._tiles.seams.trials import Trials
from daskrig._tiles.worker.shared_memory import SharedFolder
from daskrig._tiles.worker.work import cut_labels, store_labels

_decode = msgspec.msgpack.Decoder(Pieces).decode


def refuse_unmatchable(grid: Grid, axes: Sequence[int]) -> None:
    for number, halo in enumerate(grid.halo):
        if not any(grid.halo) or (not halo and (grid.counts[number] > 1 or grid.wraps(number))):
            raise ConfigError(
                f"labels=True matches objects where halos overlap, and axis {axes[number]} has no "
                "halo. Give each tiled axis a halo of 1, or more if the function reads farther."
            )
        if grid.wraps(number) and grid.extent[number] % grid.steps[number]:
            raise ConfigError(
                f"Objects can't be matched around axis {axes[number]}, because `scale` doesn't "
                f"divide its length, {grid.extent[number]}. Choose a scale that does."
            )


def label(call: Call, assembly: Assembly, left: Sequence[int]) -> None:
    """`left` are the tiles that the output still lacks."""
    store = call.tile_store("labels", assembly.scratch_folder)

    def load(index: int) -> Pieces:
        return _decode(store[index])

    missing = store.missing(call.indices)
    if len(missing) < len(call.indices):
        call.set_extent(load(min(set(call.indices).difference(missing))).layout.extent)
    elif spot := prepare(call, assembly):
        with call.checking():
            _refuse_scattered(call.trials, spot)
    if not call.kept.any():
        return
    if call.among_kept(missing):
        left = assembly.start_over()  # New pieces change the numbers in every tile.
    try:
        objects = _find_objects(call, assembly, store, _needs_care(call))
    except HaloMisleadsError:
        left = assembly.start_over()
        objects = _find_objects(call, assembly, store, careful=True)
    count, numbers = objects.number(load, partial(_level_at, call.trials))
    layout = _wide_enough(load(call.indices[0]).layout, count)
    for output in assembly.outputs:
        _refuse_too_many(output, count)
    if assembly.form is None:
        assembly.start(Form((layout,), False))

    def carry(index: int) -> list[Array]:
        tile = load(index)
        return [tile.run_lengths.values(), tile.run_pieces.values(), numbers(index)]

    work = replace(
        with_writers(call, assembly),
        fn=None,
        gaps=replace(call.work.gaps, outputs=frozenset()),
        task=partial(store_labels, layout=layout),
    )
    if any(work.writers):
        call.compute(work, call.among_kept(left), assembly.take, carry, f"{call.name} (numbering)")
        return
    # Runs are far smaller than their pixels, which workers would only send back.
    work = replace(work, shared=SharedFolder())
    for index in call.among_kept(left):
        assembly.take(index, work(index, carry(index)))


def _level_at(trials: Trials, point: Shape) -> int:
    """Ask the function whether it joins at corners, on the data around a point of the result."""
    spot = tuple(int(n // scale) for n, scale in zip(point, trials.grid.scales, strict=True))
    return trials.ask_at(spot, questions.label_level) or 1


def _refuse_scattered(trials: Trials, spot: Shape) -> None:
    """Refuse labels whose parts lie farther apart than the halo spans."""
    gaps = trials.ask_at(spot, questions.label_gaps)
    if isinstance(gaps, str):
        raise ConfigError(gaps)
    if gaps and is_beyond_halo(gaps, trials.grid):
        raise trials.refusal(
            f"one label has parts that lie {max(gaps)} pixels apart, so a seam could split it",
            "Give each object a number of its own, as scipy.ndimage.label does. If it is meant "
            "to group them, pass a halo of the largest distance that it bridges.",
        )


def _refuse_too_many(output: Destination, count: int) -> None:
    if isinstance(output, GivenArray) and not can_hold(output.dtype, count):
        raise ConfigError(
            f"There are {count:,} objects, and {output.name} holds {output.dtype}. "
            "Give it a wider dtype."
        )
    if output.nodata is not None and 1 <= output.nodata <= count:
        raise ConfigError(
            f"There are {count:,} objects, so the nodata of {output.name}, "
            f"{output.nodata}, would hide one. Use 0, or a negative number."
        )


def _needs_care(call: Call) -> bool:
    """A tile may trust its halo only if neighbours can check all of it: a single line of pixels."""
    grid = call.work.grid.of_result(call.work.extent)
    is_made_up = any(each not in (None, "wrap") for each in grid.boundary)
    return max(grid.halo) > 1 or is_made_up or not call.kept.all()


def _find_objects(call: Call, assembly: Assembly, store: TileStore, careful: bool) -> Objects:
    grid = call.work.grid
    objects = Objects(grid, call.kept)
    forms: list[Form] = []

    def add(index: int, tile: Pieces) -> None:
        form = Form((tile.layout,), False)
        if not forms:
            assembly.check(form)
            forms.append(form)
        elif form != forms[0]:
            raise disagreement(grid.tile(index), form, forms[0])
        objects.add(index, tile)

    def take(index: int, tile: Pieces) -> None:
        add(index, tile)
        store.put(index, msgspec.msgpack.encode(tile))

    left = []
    for index in call.indices:
        tile = _decode(payload) if (payload := store.get(index)) else None
        if tile is None or (careful and not tile.is_careful):
            left.append(index)
        else:
            add(index, tile)
    call.compute(replace(call.work, task=partial(cut_labels, careful=careful)), left, take)
    return objects


def _wide_enough(layout: Layout, count: int) -> Layout:
    """The function's dtype, unless there are more objects than it holds."""
    dtype = layout.dtype
    while count > np.iinfo(dtype).max:
        dtype = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
    return replace(layout, dtype=dtype)
