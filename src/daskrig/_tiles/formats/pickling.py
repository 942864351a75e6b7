"""Pickling a source's reader for workers, with a look at what it holds."""

import contextlib
import io
import pickle
from typing import Any

import cloudpickle

from daskrig._snapshot.items import is_dtype, reduce_dtype
from daskrig._tiles.formats.arrays import is_like
from daskrig._tiles.formats.zarr_stores import reduce_for_worker

LARGEST_READER = 32 << 20  # one that carries more data than this costs each worker too much


class _Bounded(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > LARGEST_READER:
            raise pickle.PicklingError("it carries too much data")
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self.stream = _Bounded()
        self.zarr_arrays: list[Any] = []
        super().__init__(self.stream, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        if is_like(value, "zarr", "Array"):
            self.zarr_arrays.append(value)
            return reduce_for_worker(value)
        return reduce_dtype(value) if is_dtype(type(value)) else super().reducer_override(value)


def pickle_reader(reader: object) -> bytes | None:
    """None if it can't be sent, like a Dask graph around an open file or a large array."""
    pickler = _Pickler()
    try:
        pickler.dump(reader)
    except Exception:
        return None
    return pickler.stream.getvalue()


def zarr_arrays_in(reader: object) -> list[Any]:
    """The Zarr arrays that a lazy array reads from, as far as pickling it shows them."""
    pickler = _Pickler()
    with contextlib.suppress(Exception):
        pickler.dump(reader)
    return pickler.zarr_arrays
