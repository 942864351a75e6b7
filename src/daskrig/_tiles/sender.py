"""Sending tiles to the dispatcher, with the blocks that workers can't read for themselves."""

import contextlib
import dataclasses
import functools
import itertools
import math
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from daskrig._dispatch.dispatcher import Dispatcher
from daskrig._dispatch.options import Options
from daskrig._dispatch.outcome import Outcome
from daskrig._errors import ConfigError
from daskrig._tiles.cache import Lanes, cache_capacity, walk
from daskrig._tiles.description import Array
from daskrig._tiles.grid import Grid, Shape, Tile, tile_text
from daskrig._tiles.paths import public
from daskrig._tiles.pickling import pickle_reader
from daskrig._tiles.shared_memory import discard, pack
from daskrig._tiles.sizing import MIB, Load, Room
from daskrig._tiles.source import Source, appearance
from daskrig._tiles.trials import Question, Trials
from daskrig._tiles.work import Input, Sent, Unreadable, Work

if TYPE_CHECKING:
    from daskrig._checkpoint.inputs import Inputs

AHEAD_BYTES = 512 * MIB
SHARED_BYTES = 48 * MIB
DRIVER_CACHE_BYTES = 128 * MIB
TRIAL_CALLS = 8  # a trial calls the function several times, though mostly on less than a tile

# What to send with an index, in place of the sources' blocks.
Carry = Callable[[int], tuple[Any, ...]]


class TileSender:
    """Runs tiles. If a worker can't read a source, the driver reads it from then on."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        options: Options,
        sources: Sequence[tuple[Source, Shape]],
        grid: Grid,
        load: Load,
        room: Room,
        files: "Inputs | None",
        notify: Callable[[str], None],
    ) -> None:
        self._dispatcher = dispatcher
        self._options = options
        self._sources = [source for source, _ in sources]
        self._grid = grid
        self._load = load
        self._room = room
        self._files = files  # A checkpoint is told of those that the function opens.
        self._notify = notify
        self._readers: dict[int, Callable[[Tile], Array]] = {}  # for what the driver reads
        self._unreported: dict[int, str] = {}
        self._chunked = max(1, sum(source.chunks is not None for source in self._sources))
        self.inputs = tuple(self._input(source, axes) for source, axes in sources)
        for number, each in enumerate(self.inputs):
            if each.reader is None:
                self._read_here(number)

    def ask(
        self, work: Work, questions: Sequence[Question], name: str, carry: Carry | None = None
    ) -> list[Any]:
        """Put questions to workers. One that fails has the answer None: the real run will tell."""
        answers: list[Any] = [None] * len(questions)

        def take(outcome: Outcome[Any]) -> None:
            answers[outcome.index] = outcome.value if outcome.error is None else None

        # While jobs are queued, only a call's progress says what it is waiting for.
        quiet = bool(self._dispatcher.workers())
        trials = Trials.of(work, questions)
        self.run(trials, range(len(questions)), take, carry, name=name, quiet=quiet)
        return answers

    def run(
        self,
        work: Work,
        indices: Sequence[int],
        take: Callable[[Outcome[Any]], None],
        carry: Carry | None = None,
        **display: Any,
    ) -> None:
        """Give `take` each outcome that isn't `Unreadable`. `display` is for the dispatcher."""
        while len(indices):
            returned = []
            in_order = isinstance(work, Trials) or carry is not None
            lanes, apart = (Lanes(indices, 1), False) if in_order else self._lanes(indices)
            blocks = carry or functools.partial(self._blocks, work)
            with self._stream(work, lanes, blocks, len(indices), apart, display) as outcomes:
                for outcome in outcomes:
                    lanes.finished(outcome.index)
                    for block in outcome.args[1]:
                        discard(block)
                    if not isinstance(outcome.value, Unreadable):
                        take(outcome)
                        continue
                    returned.append(outcome.index)
                    number = outcome.value.source
                    if number not in self._readers:
                        self._read_here(number)
                        self._unreported[number] = f"{outcome.worker}: {outcome.value.reason}"
            if "restored" in display:
                display["restored"] += len(indices) - len(returned)
            indices = sorted(returned)

    def _stream(
        self,
        work: Work,
        lanes: Lanes,
        blocks: Carry,
        total: int,
        apart: bool,
        display: dict[str, Any],
    ) -> Any:
        options = self._options
        if isinstance(work, Trials):
            timeout = options.timeout and TRIAL_CALLS * options.timeout
            options = dataclasses.replace(options, retries=0, timeout=timeout, affinity=None)
        chosen = options.affinity
        call = secrets.token_hex(4)

        def affinity(index: int, _: object) -> Any:
            return (call, lanes.lane_of(index)) if chosen is None else chosen(work.tile(index))

        options = dataclasses.replace(
            options, checkpoint=None, key=None, affinity=affinity if apart or chosen else None
        )
        names, arguments, wanted = itertools.tee(lanes, 3)
        return self._dispatcher.stream(
            work,
            (arguments, map(blocks, wanted)),
            options,
            kind="tiles",
            inputs=self._files,
            total=total,
            indices=names,
            label=lambda index: tile_text(work.tile(index)),
            ahead=self._ahead(work, total, apart),
            **display,
        )

    def _ahead(self, work: Work, total: int, apart: bool) -> int:
        """How many tiles may be under way. More make longer batches, which cost less."""
        if isinstance(work, Trials):
            return 2 * self._room.slots
        direct = not self._readers and bool(work.writers) and all(work.writers)
        # The dispatcher bounds what it carries itself, but can't see how large a shared array is.
        budget = SHARED_BYTES if work.shared_folder and not direct else AHEAD_BYTES
        fitting = budget // max(1, math.prod(self._grid.block) * max(self._load.bytes, 4))
        # Lanes stay level only by the tiles that are still to be handed out.
        return max(3 * self._room.slots, min(fitting, total // 8 if apart else total))

    def _lanes(self, indices: Sequence[int]) -> tuple[Lanes, bool]:
        """The order of the tiles, and whether each lane should keep to one worker."""
        cached = {number for number, each in enumerate(self.inputs) if each.cache_capacity}
        if not cached:
            return Lanes(indices, 1), False
        if cached & set(self._readers):
            return Lanes(walk(self._grid, indices, self._load, DRIVER_CACHE_BYTES), 1), False
        order = walk(self._grid, indices, self._load, self._room.cache_bytes)
        return Lanes(order, self._room.slots), True

    def _blocks(self, work: Work, index: int) -> tuple[Sent, ...]:
        if not self._readers:
            return (None,) * len(self.inputs)
        tile = work.tile(index)
        return tuple(self._block(work, number, tile) for number in range(len(self.inputs)))

    def _block(self, work: Work, number: int, tile: Tile) -> Sent:
        if number not in self._readers:
            return None
        read = self._readers[number]
        if isinstance(work, Trials):  # which have no use for the cache
            read = work.inputs[number].blocks(self._sources[number].read, self._grid)
        try:
            block = read(tile)
        except ConfigError as error:
            return ConfigError(str(error))  # It fails only this tile, like any other fault.
        if reason := self._unreported.pop(number, None):
            self._notify(
                f"A worker can't read {self._sources[number].name} ({public(reason)}), so its "
                "data goes through the driver. That is slower than a path which all can see."
            )
        return pack(block, work.shared_folder)

    def _read_here(self, number: int) -> None:
        source = self._sources[number]
        budget = DRIVER_CACHE_BYTES // self._chunked
        capacity = cache_capacity(source, self.inputs[number].axes, self._grid, budget)
        here = dataclasses.replace(self.inputs[number], cache_capacity=capacity)
        self._readers[number] = here.blocks(source.read, self._grid)

    def _input(self, source: Source, axes: Shape) -> Input:
        reader = None
        witness = None
        if source.remote is not None and not self._dispatcher.in_process:
            with contextlib.suppress(OSError):
                witness = (source.witness, appearance(source.witness)) if source.witness else None
                reader = pickle_reader(source.remote)
        capacity = cache_capacity(source, axes, self._grid, self._room.cache_bytes // self._chunked)
        return Input(source.shape, axes, reader, witness, source.chunks, capacity)
