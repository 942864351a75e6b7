"""Sending tiles to the dispatcher, with the blocks that workers can't read for themselves."""

import contextlib
import itertools
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from daskrig._dispatch.dispatcher import Dispatcher
from daskrig._dispatch.options import Options
from daskrig._dispatch.outcome import Outcome
from daskrig._errors import ConfigError
from daskrig._events import Notice
from daskrig._tiles.formats.pickling import pickle_reader
from daskrig._tiles.formats.source import Source, appearance
from daskrig._tiles.grid import Array, Grid, Tile, tile_text
from daskrig._tiles.paths import public
from daskrig._tiles.planning.lanes import Lanes, cache_capacity, walk
from daskrig._tiles.planning.sizing import MIB, Capacity, Footprint
from daskrig._tiles.worker.work import Input, Sent, Unreadable, Work

if TYPE_CHECKING:
    from daskrig._checkpoint.inputs import Inputs

AHEAD_BYTES = 512 * MIB
SHARED_BYTES = 32 * MIB
DRIVER_CACHE_BYTES = 128 * MIB
TRIAL_CALLS = 8  # a trial calls the function several times, though mostly on less than a tile

# What to send with an index, in place of the sources' blocks.
Carry = Callable[[int], Sequence[Any]]


@dataclass
class TileSender:
    """Runs tiles. If a worker can't read a source, the driver reads it from then on."""

    dispatcher: Dispatcher
    options: Options
    sources: Sequence[Source]
    grid: Grid
    footprint: Footprint
    capacity: Capacity
    opened_files: "Inputs | None"  # A checkpoint is told of those that the function opens.

    def __post_init__(self) -> None:
        self._readers: dict[int, Callable[[Tile], Array]] = {}  # for what the driver reads
        self._unreported: dict[int, str] = {}
        self.inputs = tuple(map(self._input, self.sources))
        for number, each in enumerate(self.inputs):
            if each.reader is None:
                self._read_here(number)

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
            in_order = work.trial_windows or carry is not None
            lanes = Lanes(indices, 1) if in_order else self._lanes(indices)
            with self._stream(work, lanes, carry or partial(self._blocks, work), display) as stream:
                for outcome in stream:
                    lanes.finished(outcome.index)
                    # A result in memory is largest at the end, so the last blocks make room for it.
                    is_ending = lanes.is_exhausted and not work.trial_windows
                    release = work.shared.free if is_ending else work.shared.recycle
                    for block in outcome.args[1]:
                        release(block)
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

    def _stream(self, work: Work, lanes: Lanes, blocks: Carry, display: dict[str, Any]) -> Any:
        options = replace(self.options, checkpoint=None, key=None)
        call = secrets.token_hex(4)
        if work.trial_windows:
            timeout = options.timeout and TRIAL_CALLS * options.timeout
            options = replace(options, retries=0, timeout=timeout, affinity=None)
        elif chosen := options.affinity:
            options = replace(options, affinity=lambda index, _: chosen(work.tile(index)))
        elif lanes.count > 1:
            options = replace(options, affinity=lambda index, _: (call, lanes.lane_of(index)))
        names, arguments, wanted = itertools.tee(lanes, 3)
        return self.dispatcher.stream(
            work,
            (arguments, map(blocks, wanted)),
            options,
            kind="tiles",
            inputs=self.opened_files,
            total=len(lanes.order),
            indices=names,
            label=lambda index: tile_text(work.tile(index)),
            ahead=self._ahead(work, lanes),
            **display,
        )

    def _ahead(self, work: Work, lanes: Lanes) -> int:
        """How many tiles may be under way. More make longer batches, which cost less."""
        if work.trial_windows:
            return 2 * self.capacity.slots
        direct = not self._readers and bool(work.writers) and all(work.writers)
        # The dispatcher bounds what it carries itself, but can't see how large a shared array is.
        is_shared = bool(work.shared.path) and not direct
        budget = SHARED_BYTES if is_shared else AHEAD_BYTES
        fitting = budget // max(1, math.prod(self.grid.block) * max(self.footprint.bytes, 4))
        # Lanes stay level only by the tiles that are still to be handed out.
        most = len(lanes.order) // (8 if lanes.count > 1 else 1)
        # On one machine, a tile is replaced before the one behind it is done.
        least = (2 if is_shared else 3) * self.capacity.slots
        return max(least, min(fitting, most))

    def _lanes(self, indices: Sequence[int]) -> Lanes:
        """Where workers keep chunks, each gets a lane of neighbouring tiles."""
        cached = {number for number, each in enumerate(self.inputs) if each.cache_capacity}
        if not cached:
            return Lanes(indices, 1)
        if cached & set(self._readers):
            return Lanes(walk(self.grid, indices, self.footprint, DRIVER_CACHE_BYTES), 1)
        order = walk(self.grid, indices, self.footprint, self.capacity.cache_bytes)
        return Lanes(order, self.capacity.slots)

    def _blocks(self, work: Work, index: int) -> tuple[Sent, ...]:
        return tuple(self._block(work, number, index) for number in range(len(self.inputs)))

    def _block(self, work: Work, number: int, index: int) -> Sent:
        if (read := self._readers.get(number)) is None:
            return None
        source = self.sources[number]
        if work.trial_windows:  # which have no use for the cache
            read = work.inputs[number].blocks(source.read, self.grid)
        try:
            block = read(work.tile(index))
        except ConfigError as error:
            return ConfigError(str(error))  # It fails only this tile, like any other fault.
        if reason := self._unreported.pop(number, None):
            text = (
                f"A worker can't read {source.name} ({public(reason)}), so its "
                "data goes through the driver. That is slower than a path which all can see."
            )
            self.dispatcher.bus.emit(Notice(text))
        return work.shared.pack(block)

    def _read_here(self, number: int) -> None:
        source = self.sources[number]
        here = replace(self.inputs[number], cache_capacity=self._share(source, DRIVER_CACHE_BYTES))
        self._readers[number] = here.blocks(source.read, self.grid)

    def _input(self, source: Source) -> Input:
        reader = None
        witness = None
        if source.remote is not None and not self.dispatcher.in_process:
            with contextlib.suppress(OSError):
                witness = (source.witness, appearance(source.witness)) if source.witness else None
                reader = pickle_reader(source.remote)
        capacity = self._share(source, self.capacity.cache_bytes)
        return Input(source.shape, source.axes, reader, witness, source.chunks, capacity)

    def _share(self, source: Source, budget: int) -> int:
        """The capacity of a source's cache, if all caches together may have `budget` bytes."""
        chunked = sum(each.chunks is not None for each in self.sources)
        return cache_capacity(source, self.grid, budget // max(1, chunked))
