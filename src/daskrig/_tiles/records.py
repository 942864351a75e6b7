"""What tiles returned that is no part of an array: values to combine, and labelled pieces."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from daskrig._errors import DaskrigError

if TYPE_CHECKING:
    from daskrig._checkpoint import Checkpoint

MOST_IN_MEMORY = 16 << 20


class Records:
    """Bytes for each tile, in a temporary file so that the driver's memory stays flat.

    A checkpoint keeps them for later calls too. docs/stored-formats.md describes its keys.
    """

    def __init__(
        self, folder: str | None, checkpoint: "Checkpoint | None", name: Callable[[int], str]
    ) -> None:
        self._folder = folder or tempfile.gettempdir()
        self._file = tempfile.SpooledTemporaryFile(MOST_IN_MEMORY, dir=self._folder)  # noqa: SIM115
        self._places: dict[int, tuple[int, int]] = {}
        self._checkpoint = checkpoint
        self._name = name

    def put(self, index: int, payload: bytes, is_needed: bool = True) -> None:
        """`is_needed` says that this call will ask for it. A checkpoint finds only older ones."""
        if self._checkpoint is not None:
            self._checkpoint.add([self._key(index)], [payload])
        if not is_needed:
            return
        self._places[index] = (self._file.seek(0, os.SEEK_END), len(payload))
        try:
            self._file.write(payload)
            self._file.flush()
        except OSError as error:
            raise DaskrigError(
                f"Can't keep the tiles' results in {self._folder}: {error}\n"
                "  Make room there. Without an output path, TMPDIR chooses the folder."
            ) from error

    def get(self, index: int) -> bytes | None:
        if index not in self._places:
            return None if self._checkpoint is None else self._checkpoint.get(self._key(index))
        start, length = self._places[index]
        self._file.seek(start)
        return self._file.read(length)

    def __getitem__(self, index: int) -> bytes:
        if (payload := self.get(index)) is None:
            raise DaskrigError("The checkpoint has lost a tile while in use. Run the call again.")
        return payload

    def missing(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if self.get(index) is None]

    def close(self) -> None:
        self._file.close()

    def _key(self, index: int) -> bytes:
        return hashlib.sha256(self._name(index).encode()).digest()[:16]
