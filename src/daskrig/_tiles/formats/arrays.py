"""Arrays in memory, and any other object that can be sliced like one."""

from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.grid import Grid, Shape, Window
from daskrig._tiles.output import Model, Output
from daskrig._tiles.results import Array, Layout
from daskrig._tiles.source import Place, Source


def is_like(value: Any, library: str, *names: str) -> bool:
    """Test for a library's class without importing the library."""
    return any(
        kind.__name__ in names and kind.__module__.partition(".")[0] == library
        for kind in type(value).__mro__
    )


def regular_chunks(array: Any) -> Shape | None:
    chunks = getattr(array, "chunks", None)
    if isinstance(chunks, tuple) and all(isinstance(n, int) and n > 0 for n in chunks):
        return chunks if len(chunks) == len(array.shape) else None
    return None


def open_array(array: Any, name: str, place: Place | None = None) -> Source:
    """A source that only the driver can read."""

    def read(window: Window) -> Array:
        block = array[window]
        return block if isinstance(block, np.ma.MaskedArray) else np.asarray(block)

    return Source(
        name,
        tuple(int(n) for n in array.shape),
        np.dtype(array.dtype),
        read,
        chunks=regular_chunks(array),
        place=place,
        holder=array,
    )


class NewArray(Output):
    """What `out=None` returns."""

    name = "the result"

    def start(self, layout: Layout, grid: Grid, model: Model) -> None:
        self.holder = np.empty(layout.shape, layout.dtype)

    def write(self, window: Window, data: Array) -> None:
        self.holder[window] = data


class GivenArray(Output):
    """The caller's own array, filled in place."""

    def __init__(self, array: Any, name: str, place: Place | None = None) -> None:
        self.holder = array
        self.name = name
        self.place = place
        self.shape = tuple(array.shape)
        self.dtype = np.dtype(array.dtype)
        self.unit = regular_chunks(array)

    def check(self, layout: Layout) -> None:
        if layout.shape != self.shape:
            raise ConfigError(
                f"The result has shape {layout.shape}, but {self.name} has shape {self.shape}. "
                "Give an output of the result's shape, or a path."
            )
        if not np.can_cast(layout.dtype, self.dtype, "same_kind"):
            raise ConfigError(
                f"The function returns {layout.dtype}, but {self.name} holds {self.dtype}. If you "
                f"mean to lose the difference, return `result.astype({self.dtype.name!r})`."
            )

    def start(self, layout: Layout, grid: Grid, model: Model) -> None:
        pass

    def write(self, window: Window, data: Array) -> None:
        self.holder[window] = data

    def flush(self) -> None:
        if flush := getattr(self.holder, "flush", None):
            flush()


def read_only(name: str) -> ConfigError:
    return ConfigError(f"{name} is read-only. Open it for writing, or give a path.")
