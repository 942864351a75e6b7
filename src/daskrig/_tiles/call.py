"""What every kind of `tiles` call needs: its grid, its checkpoint, and a way to run tiles."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from daskrig._dispatch.dispatcher import name_of
from daskrig._dispatch.failures import OTHERS_ARE_KEPT, summarise, to_raise
from daskrig._dispatch.options import Options
from daskrig._dispatch.outcome import Outcome
from daskrig._errors import ConfigError, TaskError
from daskrig._events import Notice
from daskrig._tiles.assembly.tile_store import TileStore
from daskrig._tiles.grid import Array, Grid, Shape, indices_of
from daskrig._tiles.planning.sizing import largest_block, smaller_size
from daskrig._tiles.results import ResultError
from daskrig._tiles.seams.region import Question, as_trial
from daskrig._tiles.seams.trials import Trials
from daskrig._tiles.seams.windows import Windows
from daskrig._tiles.sender import Carry, TileSender
from daskrig._tiles.worker.work import Work

if TYPE_CHECKING:
    from daskrig._checkpoint import Store

FAILURES_SHOWN = 10


@dataclass
class Call:
    sender: TileSender
    work: Work
    kept: Array  # for each tile, in the grid's shape, whether it is to be computed
    check_seams: bool
    checkpoint: "Store | None"
    stack: contextlib.ExitStack  # closed when the call ends
    has_timed_out: bool = False  # in a trial

    @property
    def name(self) -> str:
        return name_of(self.work.fn)

    @property
    def indices(self) -> Sequence[int]:
        return indices_of(self.kept)

    @property
    def trials(self) -> Trials:
        largest = largest_block(self.sender.footprint, self.sender.capacity)
        windows = Windows(self.work.grid, None if self.kept.all() else self.kept, largest)
        return Trials(self.name, self.work, windows, self.ask)

    def set_extent(self, extent: Shape | None) -> None:
        """Once the result's is known, tiles that give no pixel of it are no longer kept."""
        self.work = replace(self.work, extent=extent or self.work.extent)
        self.kept = self.work.grid.giving_pixels(self.kept, extent)

    def among_kept(self, indices: Sequence[int]) -> Sequence[int]:
        return indices if self.kept.all() else [n for n in indices if self.kept.flat[n]]

    def ask(self, questions: Sequence[Question], carry: Carry | None = None) -> list[Any]:
        """Put questions to workers. One that fails has the answer None: the real run will tell."""
        if not questions:
            return []
        answers: list[Any] = [None] * len(questions)

        def take(outcome: Outcome[Any]) -> None:
            answers[outcome.index] = outcome.value if outcome.error is None else None
            if outcome.error and outcome.error.kind == "timeout" and not self.has_timed_out:
                self.has_timed_out = True
                text = (
                    f"A trial of {self.name} ran out of time, so its seams are not fully checked. "
                    "Each trial calls it many times. Raise `timeout` for a whole check."
                )
                self.sender.dispatcher.bus.emit(Notice(text))

        work = as_trial(self.work, questions)
        # While jobs are queued, only a call's progress says what it is waiting for.
        quiet = bool(self.sender.dispatcher.workers())
        name = f"{self.name} (seam check)"
        self.sender.run(work, range(len(questions)), take, carry, name=name, quiet=quiet)
        return answers

    def tile_store(self, kind: str, folder: str | None = None) -> TileStore:
        grid = self.work.grid
        prefix = f"{kind}:{'x'.join(map(str, grid.extent))}"
        store = TileStore(folder, self.checkpoint, prefix, grid, self.sender.options.key)
        return self.stack.enter_context(contextlib.closing(store))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """A refusal leaves nothing behind that would make another halo count as a change."""
        try:
            yield
        except ConfigError:
            if self.checkpoint is not None:
                self.checkpoint.clear()
            raise

    def compute(
        self,
        work: Work,
        left: Sequence[int],
        take: Callable[[int, Any], None],
        carry: Carry | None = None,
        name: str | None = None,
    ) -> None:
        """Run these tiles, and give `take` each one's index and value."""
        grid = work.grid
        options = self.sender.options
        failures: list[TaskError] = []

        def take_outcome(outcome: Outcome[Any]) -> None:
            error = outcome.error
            if error is None:
                try:
                    take(outcome.index, outcome.value)
                except ResultError as wrong:
                    error = wrong
            if error is not None:
                failures.append(_explained(error, grid, options))
                if options.errors == "raise":
                    raise error if isinstance(error, ResultError) else to_raise(error)

        restored = int(self.kept.sum()) - len(left)
        display = {"name": name or self.name, "grid": grid.counts, "restored": restored}
        self.sender.run(work, left, take_outcome, carry, **display)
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


def _summary(failures: list[TaskError], grid: Grid, options: Options) -> TaskError:
    heading = f"{len(failures):,} of {len(grid):,} tiles failed, so the result is not complete."
    advice = []
    if any(map(_out_of_memory, failures)):
        advice.append(f"To use less memory, try size={smaller_size(grid)}.")
    if options.checkpoint is None:
        advice.append("With `checkpoint=`, another run would repeat only the tiles that failed.")
    else:
        advice.append(OTHERS_ARE_KEPT)
    return summarise(failures, heading, FAILURES_SHOWN, advice)
