"""What `tiles` keeps in a checkpoint. docs/stored-formats.md describes it; keep the two alike."""

import ast
import contextlib
import dataclasses
import hashlib
import io
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from daskrig._checkpoint import Checkpoint, digest
from daskrig._errors import ConfigError
from daskrig._tiles.description import Array, Description
from daskrig._tiles.gaps import Seen
from daskrig._tiles.grid import Grid, Shape, Tile, Window
from daskrig._tiles.identity import description_digest, output_digest
from daskrig._tiles.inheritance import Followers
from daskrig._tiles.output import FileOutput
from daskrig._tiles.results import Form, Layout

# Where an earlier call left a file: on its stage, there with publishing begun, renamed into
# place, finished, or nowhere.
State = Literal["staged", "publishing", "moved", "published", "lost"]

VERSION = 1
PLAN_KEY = b"daskrig:tileplan"
AXES_KEY = b"daskrig:tileaxes"
PAUSE_SECONDS = 0.2
MOST_PENDING_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class Plan:
    """What the tiles in a checkpoint are part of."""

    token: str  # names the stages, and is part of every other key
    extent: Shape
    sizes: tuple[Shape, ...]  # every tile size that has been used
    paths: tuple[str | None, ...]  # for each result; None where the checkpoint holds the data
    form: Form


class Resume:
    """Finds out what an earlier call left in a checkpoint, and notes this call's progress there."""

    def __init__(
        self, checkpoint: Checkpoint, grid: Grid, key: Callable[[Tile], Any] | None
    ) -> None:
        self.checkpoint = checkpoint
        self.plan = _read_plan(checkpoint)
        self._grid = grid
        self._user_key = key

    def state(self, number: int, output: FileOutput, layout: Layout) -> State:
        expected = self.checkpoint.get(self._key("published", number))
        if expected is not None:
            with contextlib.suppress(ConfigError):
                if output_digest(output) == expected:
                    return "published"
            return "lost"
        begun = self.checkpoint.get(self._key("publishing", number)) is not None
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
            for index in range(len(grid)):
                payload = self.checkpoint.get(self._tile_key(grid, index))
                done[index] = payload is not None
                if payload:
                    take(grid.tile(index).write, _decode_arrays(payload))
            if grid == self._grid:
                covered |= done
                continue
            for index in np.flatnonzero(~covered).tolist():
                old = list(grid.touching(self._grid.tile(index).write))
                covered[index] = bool(old) and done[old].all()
        left: list[int] = np.flatnonzero(~covered).tolist()
        return left

    def recorder(self, flush: Callable[[], None]) -> "Recorder":
        return Recorder(self.checkpoint, flush)

    def forget(self) -> None:
        self.checkpoint.clear()
        self.plan = None

    def drop_plan(self) -> None:
        """Forget the outputs' tiles, and keep the labelled pieces that they were made from."""
        if self.plan is not None:
            self.checkpoint.add([PLAN_KEY], [b""])
        self.plan = None

    def begin(self, token: str, paths: tuple[str | None, ...], form: Form) -> None:
        sizes = dict.fromkeys((*(self.plan.sizes if self.plan else ()), self._grid.size))
        plan = Plan(token, self._grid.extent, tuple(sizes), paths, form)
        if plan != self.plan:
            self.checkpoint.add([PLAN_KEY], [_encode_plan(plan)])
            self.plan = plan

    def record(self, index: int, arrays: Sequence[Array]) -> tuple[bytes, bytes]:
        """The key and payload for a finished tile, and its results that go to no path."""
        stream = io.BytesIO()
        for array in arrays:
            np.save(stream, array)
        return self._tile_key(self._grid, index), stream.getvalue()

    def note_publishing(self, number: int) -> None:
        self.checkpoint.add([self._key("publishing", number)], [b""])

    def note_choice(self, choice: bytes) -> None:
        """From now on the files depend on all the tiles that `where` keeps, and on `labels`."""
        self.checkpoint.add([self._key("choice")], [choice])

    def choice(self) -> bytes | None:
        return self.checkpoint.get(self._key("choice"))

    def followers(self) -> Followers:
        stored = json.loads(self.checkpoint.get(AXES_KEY) or "{}")
        return {int(axis): results for axis, results in stored.items()}

    def note_followers(self, followers: Followers) -> None:
        self.checkpoint.add([AXES_KEY], [json.dumps(followers).encode()])

    def seen(self, number: int, nodata: object) -> Seen:
        keys = {flag: self.seen_key(number, nodata, flag) for flag in Seen}
        seen = Seen(sum(flag for flag in Seen if self.checkpoint.get(keys[flag]) is not None))
        if Seen.LOOKED not in seen:  # The finished tiles may hold gaps of either kind.
            seen |= Seen.NAN | Seen.NODATA
            self.checkpoint.add([keys[Seen.NAN], keys[Seen.NODATA]], [b"", b""])
        return seen

    def seen_key(self, number: int, nodata: object, flag: Seen) -> bytes:
        return self._key("seen", number, nodata, flag.value)

    def is_outdated(self, number: int, result: Description) -> bool:
        """Whether a published result has, say, a CRS that its source no longer has."""
        stored = self.checkpoint.get(self._key("described", number))
        return stored is not None and stored != description_digest(result)

    def note_published(self, number: int, output: FileOutput, result: Description) -> None:
        if output.is_described:
            self.checkpoint.add([self._key("described", number)], [description_digest(result)])
        self.checkpoint.add([self._key("published", number)], [output_digest(output)])

    def _key(self, *parts: object) -> bytes:
        assert self.plan is not None
        return hashlib.sha256(":".join(map(str, (self.plan.token, *parts))).encode()).digest()[:16]

    def _tile_key(self, grid: Grid, index: int) -> bytes:
        return self._key("tile", tile_name(grid, index, self._user_key))


def tile_name(grid: Grid, index: int, key: Callable[[Tile], Any] | None) -> str:
    name = b"" if key is None else digest(key(grid.tile(index)))
    return f"{'x'.join(map(str, grid.size))}:{index}:{name.hex()}"


def _encode_plan(plan: Plan) -> bytes:
    results = [
        layout
        and {
            "shape": layout.shape,
            "dtype": repr(np.lib.format.dtype_to_descr(layout.dtype)),
            "axes": layout.axes,
        }
        for layout in plan.form.layouts
    ]
    fields = {"token": plan.token, "extent": plan.extent, "sizes": plan.sizes, "paths": plan.paths}
    fields |= {"results": results, "tuple": plan.form.is_tuple}  # type: ignore[dict-item]
    return json.dumps({"version": VERSION, **fields}).encode()


def _read_plan(checkpoint: Checkpoint) -> Plan | None:
    payload = checkpoint.get(PLAN_KEY)
    if not payload:
        return None
    fields = json.loads(payload)
    if fields["version"] > VERSION:
        raise ConfigError(
            f"The checkpoint {checkpoint.folder} holds tiles in format {fields['version']}, and "
            f"this daskrig reads up to {VERSION}. Upgrade daskrig, or use another folder."
        )
    layouts = tuple(
        result
        and Layout(
            tuple(result["shape"]),
            np.lib.format.descr_to_dtype(ast.literal_eval(result["dtype"])),
            tuple(result["axes"]),
        )
        for result in fields["results"]
    )
    return Plan(
        fields["token"],
        tuple(fields["extent"]),
        tuple(map(tuple, fields["sizes"])),
        tuple(fields["paths"]),
        Form(layouts, fields["tuple"]),
    )


def _decode_arrays(payload: bytes) -> list[Array]:
    stream = io.BytesIO(payload)
    arrays = []
    while stream.tell() < len(payload):
        arrays.append(np.load(stream, allow_pickle=True))
    return arrays


class Recorder:
    """Adds tiles to a checkpoint after `flush` has put their data on the disk.

    It has its own thread, so that many tiles share a flush, and none waits for the next to finish.
    """

    def __init__(self, checkpoint: Checkpoint, flush: Callable[[], None]) -> None:
        self._checkpoint = checkpoint
        self._flush = flush
        self._pending: dict[bytes, bytes] = {}
        self._pending_bytes = 0
        self._error: Exception | None = None
        self._changing = threading.Lock()
        self._saving = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="daskrig-tiles", daemon=True)
        self._thread.start()

    def add(self, key: bytes, payload: bytes) -> None:
        if self._error is not None:
            raise self._error
        with self._changing:
            self._pending[key] = payload
            self._pending_bytes += len(payload)
        if self._pending_bytes > MOST_PENDING_BYTES:
            self.save()

    def save(self) -> None:
        with self._saving:
            # After a failed flush, a second one may succeed although the data is gone.
            if self._error is not None:
                raise self._error
            with self._changing:
                records = self._pending
                self._pending = {}
                self._pending_bytes = 0
            try:
                if records:
                    self._flush()
                    self._checkpoint.add(list(records), list(records.values()))
            except Exception as error:
                self._error = error
                raise

    def close(self) -> None:
        """Save what can be saved. Call `save` first to hear of a failure."""
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(PAUSE_SECONDS)
            try:
                self.save()
            except Exception:
                return
