"""A call whose function returns arrays: from the first trial to the last tile."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.assembly.assembly import Assembly
from daskrig._tiles.call import Call
from daskrig._tiles.choices import made
from daskrig._tiles.grid import Shape, Window, lengths, middle, overlap, whole, widen
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.results import Form, Layout, Writer, native
from daskrig._tiles.seams import questions
from daskrig._tiles.seams.check import check_seams
from daskrig._tiles.seams.windows import LEAST_STEPS
from daskrig._tiles.worker.work import Work


def fill(call: Call, assembly: Assembly, left: Sequence[int]) -> None:
    """`left` are the tiles that the outputs still lack."""
    if assembly.form is None:
        prepare(call, assembly)
    else:  # It is resumed.
        call.set_extent(assembly.form.extent)
    call.compute(with_writers(call, assembly), call.among_kept(left), assembly.take)


def prepare(call: Call, assembly: Assembly) -> Shape | None:
    """Learn what must be known before the first tile. Return a point with data, if one was seen."""
    extent = _result_extent(call)
    call.work = replace(call.work, extent=extent)
    spot = None
    if call.check_seams:
        trials = call.trials
        with call.checking():
            spot = check_seams(trials)
        sides = tuple(map(min, trials.windows.sides(), trials.grid.block))
        ask = partial(trials.ask_at, middle(_first_tile(call)), sides=sides)
        if assembly.inheritance.has_named_untiled_axes and call.work.gaps.is_needed:
            assembly.use_followers(ask(questions.follow_axes) or {})
        if any(made(output.choices) for output in assembly.outputs):
            _check_choices(call, assembly, ask(partial(questions.form_of, extents=[extent])))
    call.set_extent(extent)
    return spot


def _check_choices(call: Call, assembly: Assembly, tried: Form | str | None) -> None:
    """Whether a format can honour a choice may depend on the result's dtype and axes."""
    # The real run says better what is wrong with a failure, or with a tuple in place of labels.
    if isinstance(tried, Form) and (call.work.returns == "arrays" or not tried.is_tuple):
        with call.checking():
            assembly.check(tried)


def with_writers(call: Call, assembly: Assembly) -> Work:
    dispatcher = call.sender.dispatcher
    writers = assembly.writers(local=dispatcher.shared_folder is not None)
    pickled = (None if dispatcher.in_process else _pickled(each) for each in writers)
    return replace(call.work, writers=tuple(pickled))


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
    answer = call.ask([(window, questions.form_of)])[0]
    if not isinstance(answer, str):
        return (answer and answer.extent) or choices[0]  # Any other fault shows in the real run.
    even = tuple(
        slice(part.start, part.stop // step * step)
        for part, step in zip(window, grid.steps, strict=True)
    )
    if isinstance(call.ask([(even, questions.form_of)])[0], Form):
        raise ConfigError(
            f"The tiled axes are {grid.extent} long, which isn't a multiple of {grid.steps}, and "
            f"{call.name} fails on such a block: {answer}\n  Have it drop or pad the rest, or cut "
            "the source to a multiple."
        )
    return choices[0]


def form_without_tiles(call: Call, first: Description) -> Form:
    """If `where` keeps no tile, the function shows its dtype and shape on a block of zeros."""
    window = _partial_window(call)

    def zeros(_: int) -> tuple[Any, ...]:
        return tuple(
            np.zeros(lengths(widen(window, each.axes, each.shape)), native(each.dtype))
            for each in call.sender.sources
        )

    (answer,) = call.ask([(window, questions.form_of)], zeros)
    if isinstance(answer, Form):
        return answer
    positions = call.work.axes.positions
    shape = lengths(widen(whole(call.work.extent), positions, first.shape))
    dtype = first.dtype if call.work.returns == "arrays" else np.dtype("int32")
    return Form((Layout(shape, native(dtype), positions),), False)
