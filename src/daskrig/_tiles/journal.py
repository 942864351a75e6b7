"""What `tiles` keeps in a checkpoint. docs/tiles.md describes the format; keep the two alike."""

import ast
import hashlib
import io
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from daskrig._checkpoint import Checkpoint
from daskrig._errors import ConfigError
from daskrig._tiles.grid import Shape
from daskrig._tiles.results import Array, Form, Layout

VERSION = 1
PLAN_KEY = b"daskrig:tileplan"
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

    def key(self, *parts: object) -> bytes:
        return hashlib.sha256(":".join(map(str, (self.token, *parts))).encode()).digest()[:16]

    def tile_key(self, size: Shape, index: int, name: bytes = b"") -> bytes:
        return self.key("tile", "x".join(map(str, size)), index, name.hex())


def encode_plan(plan: Plan) -> bytes:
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


def read_plan(checkpoint: Checkpoint) -> Plan | None:
    payload = checkpoint.get(PLAN_KEY)
    if payload is None:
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


def encode_arrays(arrays: Sequence[Array]) -> bytes:
    if not arrays:
        return b""
    stream = io.BytesIO()
    for array in arrays:
        np.save(stream, array)
    return stream.getvalue()


def decode_arrays(payload: bytes) -> list[Array]:
    stream, arrays = io.BytesIO(payload), []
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
                records, self._pending, self._pending_bytes = self._pending, {}, 0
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
