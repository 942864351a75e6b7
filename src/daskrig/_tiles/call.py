"""What every kind of `tiles` call needs: its grid, its checkpoint, and a way to run tiles."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from daskrig._dispatch.dispatcher import Dispatcher, name_of
from daskrig._dispatch.failures import OTHERS_ARE_KEPT, summarise, to_raise
from daskrig._dispatch.options import Options
from daskrig._dispatch.outcome import Outcome
from daskrig._errors import ConfigError, TaskError
from daskrig._tiles.description import Array
from daskrig._tiles.grid import Grid, indices_of
from daskrig._tiles.records import Records
from daskrig._tiles.results import ResultError
from daskrig._tiles.seams import Ask
from daskrig._tiles.sender import Carry, TileSender
from daskrig._tiles.sizing import smaller_size
from daskrig._tiles.windows import Windows
from daskrig._tiles.work import Work

if TYPE_CHECKING:
    from daskrig._checkpoint import Checkpoint

FAILURES_SHOWN = 10


@dataclass
class Call:
    dispatcher: Dispatcher
    options: Options
    sender: TileSender
    work: Work
    kept: Array  # for each tile, in the grid's shape, whether it is to be computed
    largest: int  # how many positions a block may have
    checkpoint: "Checkpoint | None"
    stack: contextlib.ExitStack  # closed when the call ends

    @property
    def name(self) -> str:
        return name_of(self.work.fn)

    @property
    def indices(self) -> Sequence[int]:
        return indices_of(self.kept)

    @property
    def windows(self) -> Windows:
        return Windows(self.work.grid, None if self.kept.all() else self.kept, self.largest)

    @property
    def ask(self) -> Ask:
        return functools.partial(self.sender.ask, self.work, name=f"{self.name} (seam check)")

    def records(self, kind: str, folder: str | None = None) -> Records:
        def name(index: int) -> str:
            from daskrig._tiles.resume import tile_name

            grid = self.work.grid
            extent = "x".join(map(str, grid.extent))
            return f"{kind}:{extent}:{tile_name(grid, index, self.options.key)}"

        return self.stack.enter_context(contextlib.closing(Records(folder, self.checkpoint, name)))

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
        options = self.options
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
