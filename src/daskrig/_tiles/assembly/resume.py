"""What `tiles` keeps in a checkpoint. docs/stored-formats.md describes it; keep the two alike.

Only data bound for a path stays on its stage. All other data is kept in the checkpoint itself,
because a script that runs again makes its arrays and opens its files afresh.
"""

import ast
import contextlib
import hashlib
import io
import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from daskrig._checkpoint import Store
from daskrig._errors import ConfigError
from daskrig._events import Notice
from daskrig._tiles.assembly.assembly import Assembly
from daskrig._tiles.assembly.identity import description_digest, output_digest
from daskrig._tiles.assembly.inheritance import Followers
from daskrig._tiles.assembly.recorder import Recorder
from daskrig._tiles.assembly.tile_store import hashed_key, tile_name
from daskrig._tiles.choices import made
from daskrig._tiles.formats.output import Destination, FileOutput
from daskrig._tiles.grid import Array, Grid, Shape, Tile
from daskrig._tiles.metadata.gaps import Seen
from daskrig._tiles.paths import public
from daskrig._tiles.results import Form, Layout
from daskrig._tiles.worker.work import Finished

# Where an earlier call left a file: on its stage, there with publishing begun, renamed into
# place, finished, or nowhere.
State = Literal["staged", "publishing", "moved", "published", "lost"]

VERSION = 1
PLAN_KEY = b"daskrig:tileplan"
AXES_KEY = b"daskrig:tileaxes"


class Plan(Struct, frozen=True):
    """What the tiles in a checkpoint are part of."""

    version: int
    token: str  # names the stages, and is part of every other key
    extent: Shape
    sizes: tuple[Shape, ...]  # every tile size that has been used
    paths: tuple[str | None, ...]  # for each result; None where the checkpoint holds the data
    results: tuple[Layout | None, ...]
    is_tuple: bool = msgspec.field(name="tuple")


class _UnusableError(Exception):
    """Says why the tiles in a checkpoint can't be used."""


class ResumableAssembly(Assembly):
    """Takes up what an earlier call left in a checkpoint, and notes this call's progress there."""

    is_durable = True

    def __init__(
        self,
        checkpoint: Store,
        key: Callable[[Tile], Any] | None,
        has_pieces: bool,
        *assembly: Any,
    ) -> None:
        super().__init__(*assembly)
        self._checkpoint = checkpoint
        self._user_key = key
        self._has_pieces = has_pieces  # of labels, in the checkpoint, which outlast any output
        self._published: set[int] = set()
        self._plan = _read_plan(checkpoint)
        self._recorder = Recorder(checkpoint, self._flush_files)

    def _take_up(self) -> Sequence[int]:
        inheritance = self.inheritance
        try:
            if self._plan is not None:
                return self._restore(self._plan)
        except _UnusableError as reason:
            text = (
                f"The tiles in the checkpoint {self._checkpoint.folder} can't be used: {reason}. "
                f"All of them will be {'written' if self._has_pieces else 'computed'} again."
            )
            self._emit(Notice(text))
            self.inheritance = inheritance
        self._refuse_existing()
        if not self._has_pieces:
            self._checkpoint.clear()
            self._plan = None
        return self.start_over()

    def start_over(self) -> Sequence[int]:
        if self._plan is not None:
            self._checkpoint.add([PLAN_KEY], [b""])
        self._plan = None
        self.form = None
        self._token = secrets.token_hex(16)
        for known in (self._placed, self._published, self._seen):
            known.clear()
        self._use_stages()
        return super().start_over()

    def _restore(self, plan: Plan) -> list[int]:
        """Take up what the checkpoint holds, and list the tiles that are left."""
        self._token = plan.token
        count = len(self.outputs) or len(plan.paths)
        if (plan.extent, plan.paths) != (self._grid.extent, self._paths(count)):
            raise _UnusableError("they belong to another array, or went to other outputs")
        states = {}
        for number, output in self._files.items():
            output.stage.token = plan.token
            if (layout := plan.results[number]) is not None:
                states[number] = self._state(number, output, layout)
        self._replaceable |= {n for n, state in states.items() if state not in ("staged", "lost")}
        self._refuse_existing()
        if lost := [self._files[n].name for n, state in states.items() if state == "lost"]:
            raise _UnusableError(f"what was written for {lost[0]} has been removed or changed")
        choice = self._get("choice")
        is_settled = choice is not None or set(states.values()) - {"staged"}
        if is_settled and (choice or b"") != self._choice():
            raise _UnusableError("they were put together for another `where` or `labels`")

        stored = json.loads(self._checkpoint.get(AXES_KEY) or "{}")
        super().use_followers({int(axis): results for axis, results in stored.items()})
        form = Form(plan.results, plan.is_tuple)
        for number in states:
            described = self._get("described", number)
            if described and described != description_digest(self._describe(number, form)):
                raise _UnusableError("the source's place, coordinates or nodata have changed")
        self._seen.update({number: self._restore_seen(number) for number in range(count)})
        self._published = {n for n, state in states.items() if state == "published"}
        self._placed = self._published | {n for n, state in states.items() if state == "moved"}
        self.start(form)
        wanted = self._grid.giving_pixels(self._kept, form.extent).ravel()
        left: list[int] = np.flatnonzero(wanted & ~self._restore_tiles(plan.sizes)).tolist()
        if left and self._placed:
            raise _UnusableError("some are missing, and the rest are no longer staged")
        self._is_blank = False
        return left

    def _state(self, number: int, output: FileOutput, layout: Layout) -> State:
        if (expected := self._get("published", number)) is not None:
            with contextlib.suppress(ConfigError):
                if output_digest(output) == expected:
                    return "published"
            return "lost"
        begun = self._get("publishing", number) is not None
        if output.staged(layout):
            return "publishing" if begun else "staged"
        return "moved" if begun and output.stage.was_moved() and output.exists() else "lost"

    def _restore_seen(self, number: int) -> Seen:
        name = ("seen", number, self.inheritance.source.nodata)
        seen = Seen(sum(flag for flag in Seen if self._get(*name, flag.value) is not None))
        if Seen.LOOKED not in seen:  # The finished tiles may hold gaps of either kind.
            seen |= Seen.NAN | Seen.NODATA
            self._put(b"", *name, Seen.NAN.value)
            self._put(b"", *name, Seen.NODATA.value)
        return seen

    def _restore_tiles(self, sizes: Sequence[Shape]) -> Array:
        """Write the data that the checkpoint holds, and say of each tile whether it is done.

        After `if_changed="keep"` and a new size, a tile is done if older ones cover it.
        """
        covered = np.zeros(len(self._grid), bool)
        for size in sizes:
            grid = replace(self._grid, size=size)
            done = np.array([self._restore_tile(grid, index) for index in range(len(grid))])
            if grid == self._grid:
                covered |= done
                continue
            for index in np.flatnonzero(~covered).tolist():
                old = list(grid.touching(self._grid.tile(index).write))
                covered[index] = bool(old) and done[old].all()
        return covered

    def _restore_tile(self, grid: Grid, index: int) -> bool:
        payload = self._get("tile", tile_name(grid, index, self._user_key))
        stream = io.BytesIO(payload or b"")
        for number, output, layout in self._results() if payload else ():
            if number not in self._files:
                window = self._window(layout, grid.tile(index).write)
                with self._writing(output):
                    output.write(window, np.load(stream, allow_pickle=True))
        return payload is not None

    def use_followers(self, followers: Followers) -> None:
        super().use_followers(followers)
        self._checkpoint.add([AXES_KEY], [json.dumps(followers).encode()])

    def start(self, form: Form) -> None:
        super().start(form)
        sizes = tuple(dict.fromkeys((*(self._plan.sizes if self._plan else ()), self._grid.size)))
        paths = self._paths(len(self.outputs))
        extent = self._grid.extent
        plan = Plan(VERSION, self._token, extent, sizes, paths, form.layouts, form.is_tuple)
        if plan != self._plan:
            fields = msgspec.to_builtins(plan, enc_hook=_dtype_text)
            self._checkpoint.add([PLAN_KEY], [json.dumps(fields).encode()])
            self._plan = plan
        if self._has_pieces:
            self._note_choice()

    def _take(self, tile: Tile, finished: Finished) -> dict[int, Array]:
        known = self._seen.copy()
        written = super()._take(tile, finished)
        # Before the tile's own record, so that no kill keeps the tile and loses these.
        nodata = self.inheritance.source.nodata
        for number, seen in finished.seen.items():
            for flag in seen & ~known[number]:
                self._recorder.add(self._key("seen", number, nodata, flag.value), b"")
        stream = io.BytesIO()
        for number in sorted(written.keys() - self._files):
            np.save(stream, written[number])
        name = tile_name(self._grid, tile.index, self._user_key)
        self._recorder.add(self._key("tile", name), stream.getvalue())
        return written

    def publish(self) -> None:
        self._recorder.save()
        self._note_choice()
        super().publish()

    def _finish(self, number: int, output: Destination, layout: Layout) -> None:
        if number not in self._placed:
            super()._finish(number, output, layout)
        elif number not in self._published:
            self._files[number].tidy()
            self._note_published(number)

    def _publish_file(self, number: int, output: FileOutput, layout: Layout) -> None:
        self._put(b"", "publishing", number)
        super()._publish_file(number, output, layout)
        self._note_published(number)

    def _note_published(self, number: int) -> None:
        if self._files[number].is_described:
            self._put(description_digest(self._describe(number)), "described", number)
        self._put(output_digest(self._files[number]), "published", number)
        self._published.add(number)

    def close(self) -> None:
        self._recorder.close()
        for number, output in self._files.items():
            output.stage.release(keep=self._plan is not None and number not in self._published)

    def _choice(self) -> bytes:
        """Which tiles are computed, and whether as labels. Empty for a plain call."""
        choice = b"labels" if self._has_pieces else b""
        if not self._kept.all():
            choice += hashlib.sha256(repr(self._grid.size).encode() + self._kept.tobytes()).digest()
        return choice

    def _note_choice(self) -> None:
        """From now on the files depend on all the tiles that `where` keeps, and on `labels`."""
        if self._files and self._get("choice") != self._choice():
            self._put(self._choice(), "choice")

    def _paths(self, count: int) -> tuple[str | None, ...]:
        """The outputs' names without their folders, so that a project can be moved."""
        names = {n: public(file.stage.folder.rpartition("/")[2]) for n, file in self._files.items()}
        for number, file in self._files.items():
            if choices := made(file.choices):
                names[number] += f" {choices}"
        return tuple(map(names.get, range(count)))

    def _flush_files(self) -> None:
        for output in self._files.values():
            with self._writing(output):
                output.flush()

    def _key(self, *parts: object) -> bytes:
        return hashed_key(":".join(map(str, (self._token, *parts))))

    def _get(self, *parts: object) -> bytes | None:
        return self._checkpoint.get(self._key(*parts))

    def _put(self, payload: bytes, *parts: object) -> None:
        self._checkpoint.add([self._key(*parts)], [payload])


def _read_plan(checkpoint: Store) -> Plan | None:
    if not (payload := checkpoint.get(PLAN_KEY)):
        return None
    fields = json.loads(payload)
    if fields["version"] > VERSION:
        raise ConfigError(
            f"The checkpoint {checkpoint.folder} holds tiles in format {fields['version']}, and "
            f"this daskrig reads up to {VERSION}. Upgrade daskrig, or use another folder."
        )
    return msgspec.convert(fields, Plan, dec_hook=_dtype_from_text)


def _dtype_text(dtype: np.dtype[Any]) -> str:
    return repr(np.lib.format.dtype_to_descr(dtype))


def _dtype_from_text(_: type, text: str) -> np.dtype[Any]:
    return np.lib.format.descr_to_dtype(ast.literal_eval(text))
