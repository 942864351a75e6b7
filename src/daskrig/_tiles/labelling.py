"""A call with `labels=True`: the driver's side of the two passes that `labels` describes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles import seams, trials
from daskrig._tiles.assembly import Assembly
from daskrig._tiles.call import Call
from daskrig._tiles.description import Array
from daskrig._tiles.filling import prepare, writers_for
from daskrig._tiles.grid import Grid, Shape
from daskrig._tiles.labels.objects import HaloMisleadsError, Objects
from daskrig._tiles.labels.pieces import Pieces, is_beyond_halo
from daskrig._tiles.records import Records
from daskrig._tiles.results import Form, Layout, disagreement
from daskrig._tiles.work import Numbering, settings_of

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


def label(call: Call, assembly: Assembly, left: Sequence[int], check_seams: bool) -> None:
    """`left` are the tiles that the output still lacks."""
    records = call.records("labels", assembly.scratch_folder)

    def load(index: int) -> Pieces:
        return _decode(records[index])

    missing = records.missing(call.indices)
    if len(missing) < len(call.indices):
        restored = min(set(call.indices).difference(missing))
        call.work = dataclasses.replace(call.work, extent=load(restored).layout.extent)
    elif spot := prepare(call, assembly, check_seams):
        with call.checking():
            _refuse_scattered(call, spot)
    call.kept = assembly.wanted(call.work.extent)
    if not call.kept.any():
        return
    if any(call.kept.flat[index] for index in missing) and assembly.is_resumed:
        left = assembly.start_over()  # New pieces change the numbers in every tile.
    try:
        objects = _find_objects(call, assembly, records, _needs_care(call))
    except HaloMisleadsError:
        left = assembly.start_over() if assembly.is_resumed else left
        objects = _find_objects(call, assembly, records, careful=True)
    count, numbers = objects.number(load, functools.partial(_level_at, call))
    layout = _wide_enough(load(call.indices[0]).layout, count)
    assembly.start_labels(Form((layout,), False), count)
    _write(call, assembly, [index for index in left if call.kept.flat[index]], load, numbers)


def _level_at(call: Call, point: Shape) -> int:
    """Ask the function whether it joins at corners, on the data around a point of the result."""
    scales = call.work.grid.scales
    spot = tuple(int(place // scale) for place, scale in zip(point, scales, strict=True))
    return call.ask([(call.windows.at(spot, call.windows.sides()), trials.label_level)])[0] or 1


def _refuse_scattered(call: Call, spot: Shape) -> None:
    """Refuse labels whose parts lie farther apart than the halo spans."""
    (gaps,) = call.ask([(call.windows.at(spot, call.windows.sides()), trials.label_gaps)])
    if isinstance(gaps, str):
        raise ConfigError(gaps)
    if gaps and is_beyond_halo(gaps, call.work.grid):
        raise seams.refusal(
            call.name,
            f"one label has parts that lie {max(gaps)} pixels apart, so a seam could split it",
            "Give each object a number of its own, as scipy.ndimage.label does. If it is meant "
            "to group them, pass a halo of the largest distance that it bridges.",
        )


def _needs_care(call: Call) -> bool:
    """A tile may trust its halo only if neighbours can check all of it: a single line of pixels."""
    grid = call.work.grid.of_result(call.work.extent)
    is_made_up = any(each not in (None, "wrap") for each in grid.boundary)
    return max(grid.halo) > 1 or is_made_up or not call.kept.all()


def _find_objects(call: Call, assembly: Assembly, records: Records, careful: bool) -> Objects:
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

    def take(index: int, payload: bytes) -> None:
        add(index, _decode(payload))
        records.put(index, payload)

    left = []
    for index in call.indices:
        tile = _decode(payload) if (payload := records.get(index)) else None
        if tile is None or (careful and not tile.is_careful):
            left.append(index)
        else:
            add(index, tile)
    returns: Any = "careful labels" if careful else "labels"
    call.compute(dataclasses.replace(call.work, returns=returns), left, take)
    return objects


def _wide_enough(layout: Layout, count: int) -> Layout:
    """The function's dtype, unless there are more objects than it holds."""
    dtype = layout.dtype
    while count > np.iinfo(dtype).max:
        dtype = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
    return dataclasses.replace(layout, dtype=dtype)


def _write(
    call: Call,
    assembly: Assembly,
    left: Sequence[int],
    load: Callable[[int], Pieces],
    numbers: Callable[[int], Array],
) -> None:
    def carry(index: int) -> tuple[Array, ...]:
        tile = load(index)
        return tile.run_lengths.values(), tile.run_pieces.values(), numbers(index)

    assert assembly.form is not None
    settings = settings_of(call.work) | {"fn": None, "writers": writers_for(call, assembly)}
    settings["survey"] = dataclasses.replace(call.work.survey, outputs=frozenset())
    work = Numbering(**settings, layout=assembly.form.layouts[0])  # type: ignore[arg-type]
    if any(work.writers):
        call.compute(work, left, assembly.take, carry, f"{call.name} (numbering)")
        return
    # Runs are far smaller than their pixels, which workers would only send back.
    work = dataclasses.replace(work, shared_folder=None)
    for index in left:
        assembly.take(index, work(index, carry(index)))
