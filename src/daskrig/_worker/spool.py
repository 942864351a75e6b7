"""On one machine, large results go through shared memory: it is several times faster than TLS."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from daskrig._plain_data import PlainData
from daskrig._worker.payloads import LargePayload, Writer

_WORTH_A_FILE_BYTES = 256 * 1024
_WORTH_A_FRAME_BYTES = 4096


class Spooled(PlainData):
    """Stands for a result's pickle in a report, until the driver has mapped the file."""

    frame: int
    size: int

    def __len__(self) -> int:
        return self.size


class Spool:
    """One batch's file, which is made when it is first needed. The driver removes it."""

    def __init__(self, batch: int, folder: Path) -> None:
        self._batch = batch
        self._folder = folder
        self._writer: Writer | None = None
        self._frames = 0

    def join(self, pieces: Sequence[bytes | memoryview]) -> bytes | Spooled:
        """Put a pickle together. A large array is then copied once, straight to the file."""
        is_large = sum(map(len, pieces)) > _WORTH_A_FILE_BYTES
        return (is_large and self._add(pieces)) or b"".join(pieces)

    def take_the_rest(self, values: list[Any], size: int) -> None:
        """Also spool smaller pickles, if together they are large."""
        for at, value in enumerate(values) if size > _WORTH_A_FILE_BYTES else ():
            if type(value) is bytes and len(value) > _WORTH_A_FRAME_BYTES:
                values[at] = self._add([value]) or value

    def payload(self) -> LargePayload | None:
        """It has every frame that `join` has returned so far, also from another thread."""
        return self._writer.payload() if self._writer and self._frames else None

    def _add(self, pieces: Sequence[bytes | memoryview]) -> Spooled | None:
        with suppress(OSError):  # With no room there, the result travels in its report.
            self._writer = self._writer or Writer(file_name(self._batch), self._folder)
            size = self._writer.add(pieces)
            self._frames += 1
            return Spooled(self._frames - 1, size)
        return None


def file_name(batch: int) -> str:
    return f"results-{batch}"


def restore(values: list[Any], payload: LargePayload) -> None:
    """In the driver: put views of the file in the places of the spooled values."""
    frames = payload.open(only_to_read=True)
    for at, value in enumerate(values):
        if type(value) is Spooled:
            values[at] = frames[value.frame]
