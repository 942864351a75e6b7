"""Making a source of packed values give real ones, as xarray would."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskrig._tiles.formats.source import Source
from daskrig._tiles.grid import Array, Reader, Window
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.cf import Attributes
from daskrig._tiles.results import native


def decoded(source: Source, attrs: Attributes) -> Source:
    """A source of stored values, made to give real ones."""
    found = cf.packing(source.dtype, attrs)
    if not found:
        return source
    stored = native(source.dtype)
    dtype = cf.decode(np.zeros(1, stored), found).dtype
    # Importing xarray takes 65 MB of each worker. The usual cases need it only here, in the driver.
    if stored.kind in "iu" and stored.itemsize <= 2:
        every_value = np.arange(256**stored.itemsize).astype(stored)
        decode = partial(_look_up, cf.decode(every_value, found))
    elif found.keys() <= set(cf.FILLS):
        decode = partial(_mask, [fill for each in found.values() for fill in np.ravel(each)], dtype)
    else:
        decode = partial(cf.decode, attrs=found)
    nodata = math.nan if found.keys() & set(cf.FILLS) else None
    return replace(
        source,
        description=replace(source.description, dtype=dtype, nodata=nodata),
        read=partial(_read_decoded, source.read, decode),
        remote=source.remote and partial(_read_decoded, source.remote, decode),
    )


def _look_up(table: Array, stored: Array) -> Array:
    return np.asarray(table[stored])  # A negative value counts from the table's end.


def _mask(fills: list[Any], dtype: np.dtype[Any], stored: Array) -> Array:
    values = stored.astype(dtype)
    for fill in fills:
        values[values == fill] = np.nan
    return values


def _read_decoded(read: Reader, decode: Callable[[Array], Array], window: Window) -> Array:
    return decode(read(window))
