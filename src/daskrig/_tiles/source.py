"""An array to read from, whatever holds it."""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskrig._errors import ConfigError, DaskrigError
from daskrig._tiles.grid import Shape, Window
from daskrig._tiles.locations import public
from daskrig._tiles.results import Array

Reader = Callable[[Window], Array]
Appearance = tuple[int, int, int]
Place = tuple[str, str]  # a file, and a name within it


@dataclass(frozen=True, slots=True)
class Coordinate:
    values: Array
    attributes: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Auxiliary:
    """A coordinate that is no dimension, or a grid mapping. It may be as large as the source."""

    attributes: Mapping[str, Any]
    dimensions: tuple[str, ...] = ()
    shape: Shape = ()
    read: Reader = lambda window: np.zeros((), "i4")  # a grid mapping has only attributes


@dataclass(frozen=True, slots=True)
class Labels:
    """What a source says about its values and axes, for outputs that can keep it."""

    dimensions: tuple[str, ...] | None = None
    coordinates: Callable[[], Mapping[str, Coordinate]] = dict
    auxiliaries: Callable[[], Mapping[str, Auxiliary]] = dict
    grid_mapping: str = ""
    georeference: Mapping[str, Any] = field(default_factory=dict)  # arguments for rasterio
    tags: Mapping[str, str] = field(default_factory=dict)
    bands: Mapping[str, Any] = field(default_factory=dict)  # attributes for rasterio
    palette: Mapping[int, Any] | None = None
    nodata: float | None = None
    zarr_format: int | None = None
    sharded: bool = False
    xarray: Any = None


@dataclass(frozen=True, slots=True)
class Source:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    read: Reader  # in the driver; may return a view
    remote: Reader | None = None  # for a worker: can be pickled, and returns an array of its own
    witness: str | None = None  # a file that a worker must see as the driver does
    chunks: Shape | None = None
    rows_along: int | None = None  # the axis along which a plain file is contiguous
    place: Place | None = None
    holder: Any = None  # the caller's object
    version: Callable[[], object] | None = None  # cheap, and changes when the data does
    costly: bool = False  # reading it is a computation in itself
    labels: Labels = field(default_factory=Labels)
    notices: tuple[str, ...] = ()


def file_version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def appearance(path: str) -> Appearance:
    """What tells a file from another of the same name on another machine."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        checksum = zlib.crc32(file.read(1 << 16))
        file.seek(max(0, status.st_size - (1 << 16)))
        # Whole seconds, because some shared file systems show fractions only to the writer.
        return status.st_size, int(status.st_mtime), zlib.crc32(file.read(1 << 16), checksum)


def check_appearance(path: str, expected: Appearance) -> None:
    if appearance(path) != expected:
        raise FileNotFoundError(f"it has a different file at {path}")


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Name the file in whatever its library raises."""
    try:
        yield
    except (DaskrigError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError, ImportError) as error:
        missing = isinstance(error, ImportError)
        fix = "Install that package." if missing else "Check the path, and that you may read it."
        raise ConfigError(public(f"Can't open {name}: {error}\n{fix}")) from error
    except Exception as error:
        raise ConfigError(
            public(
                f"Can't read {name}: {error.__cause__ or error}\n"
                "If the file is truncated or damaged, copy or make it again."
            )
        ) from error
