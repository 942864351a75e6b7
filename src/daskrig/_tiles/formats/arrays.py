"""Arrays in memory, and any other object that can be sliced like one."""

import math
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats.output import Destination
from daskrig._tiles.formats.source import Address, Source
from daskrig._tiles.grid import Array, Grid, Shape, Window
from daskrig._tiles.metadata.description import Description, Storage
from daskrig._tiles.results import Layout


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


def open_array(array: Any, name: str, decode: bool | None, address: Address | None) -> Source:
    """A source that only the driver can read."""
    dtype = np.dtype(array.dtype)
    # A netCDF4 variable is no masked array, but its slices are, and they are scaled already.
    corner = array[tuple(slice(0, min(n, 1)) for n in array.shape)] if decode else None
    fills = False
    if isinstance(corner, np.ma.MaskedArray) and dtype.kind in "iuf":
        fills = True
        dtype = np.result_type(corner.dtype, "float32")

    def read(window: Window) -> Array:
        block = array[window]
        if fills:
            return np.asarray(block.astype(dtype).filled(np.nan))
        return block if isinstance(block, np.ma.MaskedArray) else np.asarray(block)

    description = Description(
        tuple(int(n) for n in array.shape),
        dtype,
        nodata=math.nan if fills else None,
        storage=Storage(regular_chunks(array)),
    )
    # Whole rows reach workers, and come back, in one copy.
    rows = len(array.shape) - 1 if type(array) is np.ndarray and array.flags.c_contiguous else None
    return Source(name, description, read, rows_along=rows, address=address, holder=array)


class NewArray(Destination):
    """What `out=None` returns."""

    name = "the result"

    def start(self, layout: Layout, grid: Grid, result: Description) -> None:
        self.holder = np.zeros(layout.shape, layout.dtype)

    def is_filled_with(self, value: Array) -> bool:
        return not value.any()

    def write(self, window: Window, data: Array) -> None:
        self.holder[window] = data


class GivenArray(Destination):
    """The caller's own array, filled in place."""

    def __init__(
        self, array: Any, name: str, address: Address | None = None, nodata: Any = None
    ) -> None:
        self.holder = array
        self.nodata = nodata
        self.name = name
        self.address = address
        self.shape = tuple(array.shape)
        self.dtype = np.dtype(array.dtype)
        self.unit = regular_chunks(array)

    def check(self, layout: Layout, result: Description) -> None:
        if layout.shape != self.shape:
            raise ConfigError(
                f"The result has shape {layout.shape}, but {self.name} has shape {self.shape}. "
                "Give an output of the result's shape, or a path."
            )
        # Floats may round to fewer digits, as with NumPy's own `out`. `write` checks the values.
        if not np.can_cast(layout.dtype, self.dtype, "same_kind" if self._is_float else "safe"):
            raise self._too_narrow(layout.dtype)

    def write(self, window: Window, data: Array) -> None:
        if self._is_float and data.dtype != self.dtype:
            with np.errstate(all="ignore"):
                stored = data.astype(self.dtype)
                if data.dtype.kind in "fc":
                    intact = np.array_equal(np.isinf(stored), np.isinf(data))
                else:
                    intact = np.array_equal(stored.real.astype(data.dtype), data)
            if not intact:
                raise self._too_narrow(data.dtype)
        self.holder[window] = data

    def flush(self) -> None:
        if flush := getattr(self.holder, "flush", None):
            flush()

    @property
    def _is_float(self) -> bool:
        return self.dtype.kind in "fc"

    def _too_narrow(self, dtype: np.dtype[Any]) -> ConfigError:
        return ConfigError(
            f"The function returns {dtype}, but {self.name} holds {self.dtype}. If you "
            f"mean to lose the difference, return `result.astype({self.dtype.name!r})`."
        )


def refuse_read_only(name: str, is_read_only: bool) -> None:
    if is_read_only:
        raise ConfigError(f"{name} is read-only. Open it for writing, or give a path.")


def refuse_packed(name: str, is_packed: bool) -> None:
    if is_packed:
        raise ConfigError(
            f"{name} is packed with a scale or offset, and results are written as they are. "
            "Give a path, or an output without a scale and offset."
        )
