"""A call whose function returns arrays: from the first trial to the last tile."""

import dataclasses
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles import seams, trials
from daskrig._tiles.assembly import Assembly
from daskrig._tiles.call import Call
from daskrig._tiles.description import Description
from daskrig._tiles.grid import Shape, Window, lengths, middle, overlap, whole, widen
from daskrig._tiles.output import Writer
from daskrig._tiles.results import Form, Layout, native
from daskrig._tiles.source import Source
from daskrig._tiles.windows import LEAST_STEPS


def fill(call: Call, assembly: Assembly, left: Sequence[int], check_seams: bool) -> None:
    prepare(call, assembly, check_seams and not assembly.is_resumed)
    call.kept = assembly.wanted(call.work.extent)
    if not call.kept.all():
        left = [index for index in left if call.kept.flat[index]]
    work = dataclasses.replace(call.work, writers=writers_for(call, assembly))
    call.compute(work, left, assembly.take)


def prepare(call: Call, assembly: Assembly, check_seams: bool) -> Shape | None:
    """Learn what must be known before the first tile. Return a point with data, if one was seen."""
    extent = (assembly.form and assembly.form.extent) or _result_extent(call)
    call.work = dataclasses.replace(call.work, extent=extent)
    if not check_seams:
        return None
    with call.checking():
        spot = seams.check_seams(call.ask, call.name, call.windows, call.work.axes)
    if assembly.needs_followers and call.work.survey.outputs != frozenset():
        sides = tuple(map(min, call.windows.sides(), call.work.grid.block))
        window = call.windows.at(middle(_first_tile(call)), sides)
        assembly.use_followers(call.ask([(window, trials.follow_axes)])[0] or {})
    return spot


def writers_for(call: Call, assembly: Assembly) -> tuple[bytes | None, ...]:
    writers = assembly.writers(local=call.dispatcher.shared_folder is not None)
    return tuple(None if call.dispatcher.in_process else _pickled(each) for each in writers)


def _pickled(writer: Writer | None) -> bytes | None:
    try:
        return None if writer is None else pickle.dumps(writer)
    except Exception:  # a store that holds an open connection; the driver writes instead
        return None


def _first_tile(call: Call) -> Window:
    return call.work.grid.tile(int(call.kept.argmax())).write


def _partial_window(call: Call) -> Window:
    """A small window at the first tile that ends within a step wherever the array does."""
    grid = call.work.grid
    window = []
    for part, step, halo, n in zip(
        _first_tile(call), grid.steps, grid.halo, grid.extent, strict=True
    ):
        stop = min(n, part.stop + halo + n % step)
        start = part.start - halo
        if stop == n:  # The last tile may be a sliver.
            start = min(start, (stop // step - LEAST_STEPS) * step)
        window.append(slice(start, stop))
    return overlap(tuple(window), whole(grid.extent))


def _result_extent(call: Call) -> Shape:
    """If `scale` doesn't divide the array, the function decides whether the rest is kept."""
    grid = call.work.grid
    choices = grid.result_extents()
    if len(choices) == 1:
        return choices[0]
    window = _partial_window(call)
    answer = call.ask([(window, trials.form_of)])[0]
    if not isinstance(answer, str):
        return (answer and answer.extent) or choices[0]  # Any other fault shows in the real run.
    even = tuple(
        slice(part.start, part.stop // step * step)
        for part, step in zip(window, grid.steps, strict=True)
    )
    if isinstance(call.ask([(even, trials.form_of)])[0], Form):
        raise ConfigError(
            f"The tiled axes are {grid.extent} long, which isn't a multiple of {grid.steps}, and "
            f"{call.name} fails on such a block: {answer}\n  Have it drop or pad the rest, or cut "
            "the source to a multiple."
        )
    return choices[0]


def form_without_tiles(call: Call, sources: Sequence[Source], first: Description) -> Form:
    """If `where` keeps no tile, the function shows its dtype and shape on a block of zeros."""
    window = _partial_window(call)

    def zeros(_: int) -> tuple[Any, ...]:
        pairs = zip(sources, call.work.inputs, strict=True)
        return tuple(
            np.zeros(lengths(widen(window, each.axes, each.shape)), native(source.dtype))
            for source, each in pairs
        )

    (answer,) = call.sender.ask(call.work, [(window, trials.form_of)], call.name, zeros)
    if isinstance(answer, Form):
        return answer
    places = call.work.axes.places
    shape = lengths(widen(whole(call.work.extent), places, first.shape))
    dtype = first.dtype if call.work.returns == "arrays" else np.dtype("int32")
    return Form((Layout(shape, native(dtype), places),), False)
