"""What tiles returned that is no part of an array: values to combine, and labelled pieces."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from daskrig._errors import DaskrigError
from daskrig._tiles.grid import Grid, Tile

if TYPE_CHECKING:
    from daskrig._checkpoint import Store

MOST_IN_MEMORY = 16 << 20


class TileStore:
    """Bytes for each tile, in a temporary file so that the driver's memory stays flat.

    A checkpoint keeps them for later calls too. docs/stored-formats.md describes its keys.
    """

    def __init__(
        self,
        folder: str | None,
        checkpoint: "Store | None",
        prefix: str,
        grid: Grid,
        key: Callable[[Tile], Any] | None,
    ) -> None:
        self._folder = folder or tempfile.gettempdir()
        self._file = tempfile.SpooledTemporaryFile(MOST_IN_MEMORY, dir=self._folder)  # noqa: SIM115
        self._spans: dict[int, tuple[int, int]] = {}
        self._checkpoint = checkpoint
        self._prefix = prefix
        self._name = partial(tile_name, grid, key=key)

    def put(self, index: int, payload: bytes, is_needed: bool = True) -> None:
        """`is_needed` says that this call will ask for it. A checkpoint finds only older ones."""
        if self._checkpoint is not None:
            self._checkpoint.add([self._key(index)], [payload])
        if not is_needed:
            return
        self._spans[index] = (self._file.seek(0, os.SEEK_END), len(payload))
        try:
            self._file.write(payload)
            self._file.flush()
        except OSError as error:
            raise DaskrigError(
                f"Can't keep the tiles' results in {self._folder}: {error}\n"
                "  Make room there. Without an output path, TMPDIR chooses the folder."
            ) from error

    def get(self, index: int) -> bytes | None:
        if index not in self._spans:
            return None if self._checkpoint is None else self._checkpoint.get(self._key(index))
        start, length = self._spans[index]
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
        return hashed_key(f"{self._prefix}:{self._name(index)}")


def tile_name(grid: Grid, index: int, key: Callable[[Tile], Any] | None) -> str:
    """A tile's part of its key in a checkpoint. `key` is the caller's."""
    from daskrig._checkpoint import digest

    name = b"" if key is None else digest(key(grid.tile(index)))
    return f"{'x'.join(map(str, grid.size))}:{index}:{name.hex()}"


def hashed_key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]
