"""Finding out what an earlier call left in a checkpoint, and noting this call's progress there."""

import ast
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from daskrig._checkpoint import Checkpoint, digest, fingerprint, hashed, stored_identity
from daskrig._errors import ConfigError
from daskrig._tiles import journal
from daskrig._tiles.grid import Grid, Shape, Tile, Window
from daskrig._tiles.journal import Plan
from daskrig._tiles.opening import open_location
from daskrig._tiles.output import FileOutput, Output
from daskrig._tiles.results import Array, Form, Layout, native
from daskrig._tiles.source import Source
from daskrig._tiles.stamps import output_stamp, source_stamp

# Where an earlier call left a file: on its stage, there with publishing begun, renamed into
# place, finished, or nowhere.
State = Literal["staged", "publishing", "moved", "published", "lost"]

_EXTENT, _SIZE = "the tiled shape", "the tile size"


def identity(
    fn: Callable[..., Any],
    grid: Grid,
    axes: Shape,
    sources: Sequence[Source],
    outputs: Sequence[Output],
    notify: Callable[[str], None],
) -> dict[str, str]:
    parts = {
        _EXTENT: str(grid.extent),
        _SIZE: str(grid.size),
        "the halo": str(grid.halo),
        "the tiled axes": str(axes),
    }
    written = {output.place[0] for output in outputs if output.place}
    for number, source in enumerate(sources):
        name = f"source {number}" if len(sources) > 1 else "the source"
        shares_file = source.place is not None and source.place[0] in written
        parts[name] = f"{native(source.dtype)} of shape {source.shape}"
        parts[f"the data of {name}"] = hashed(source_stamp(source, shares_file, notify))
    return parts | fingerprint(fn)


def stored_size(folder: Path, extent: Shape) -> Shape | None:
    """The tile size of the checkpoint in `folder`, if it tiles an array of this extent."""
    stored = stored_identity(folder) or {}
    if stored.get(_EXTENT) != str(extent) or _SIZE not in stored:
        return None
    return tuple(ast.literal_eval(stored[_SIZE]))


class Resume:
    """One call's view of its checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, grid: Grid, key: Callable[[Tile], Any] | None
    ) -> None:
        self.checkpoint = checkpoint
        self.plan = journal.read_plan(checkpoint)
        self._grid = grid
        self._key = key

    def state(self, number: int, output: FileOutput, layout: Layout) -> State:
        assert self.plan is not None
        stamp = self.checkpoint.get(self.plan.key("published", number))
        if stamp is not None:
            with contextlib.suppress(ConfigError):
                if _stamp(output) == stamp:
                    return "published"
            return "lost"
        begun = self.checkpoint.get(self.plan.key("publishing", number)) is not None
        if output.staged(layout):
            return "publishing" if begun else "staged"
        return "moved" if begun and output.stage.was_moved() and output.exists() else "lost"

    def restore(self, take: Callable[[Window, list[Array]], None]) -> list[int]:
        """Pass the data that the checkpoint holds to `take`, and list the tiles left to do.

        After `if_changed="keep"` and a new size, a tile is done if older ones cover it.
        """
        assert self.plan is not None
        covered = np.zeros(len(self._grid), bool)
        for size in self.plan.sizes:
            grid = dataclasses.replace(self._grid, size=size)
            done = np.zeros(len(grid), bool)
            for index, payload in self._records(grid):
                done[index] = True
                if payload:
                    take(grid.tile(index).write, journal.decode_arrays(payload))
            if grid == self._grid:
                covered |= done
                continue
            for index in np.flatnonzero(~covered).tolist():
                old = list(grid.touching(self._grid.tile(index).write))
                covered[index] = bool(old) and done[old].all()
        left: list[int] = np.flatnonzero(~covered).tolist()
        return left

    def forget(self) -> None:
        self.checkpoint.clear()
        self.plan = None

    def begin(self, token: str, paths: tuple[str | None, ...], form: Form) -> None:
        sizes = dict.fromkeys((*(self.plan.sizes if self.plan else ()), self._grid.size))
        plan = Plan(token, self._grid.extent, tuple(sizes), paths, form)
        if plan != self.plan:
            self.checkpoint.add([journal.PLAN_KEY], [journal.encode_plan(plan)])
            self.plan = plan

    def tile_key(self, index: int, grid: Grid | None = None) -> bytes:
        assert self.plan is not None
        grid = self._grid if grid is None else grid
        name = b"" if self._key is None else digest(self._key(grid.tile(index)))
        return self.plan.tile_key(grid.size, index, name)

    def note_publishing(self, number: int) -> None:
        assert self.plan is not None
        self.checkpoint.add([self.plan.key("publishing", number)], [b""])

    def note_published(self, number: int, output: FileOutput) -> None:
        assert self.plan is not None
        self.checkpoint.add([self.plan.key("published", number)], [_stamp(output)])

    def _records(self, grid: Grid) -> Iterator[tuple[int, bytes]]:
        for index in range(len(grid)):
            if (payload := self.checkpoint.get(self.tile_key(index, grid))) is not None:
                yield index, payload


def _stamp(output: FileOutput) -> bytes:
    return output_stamp(open_location(output.location))
