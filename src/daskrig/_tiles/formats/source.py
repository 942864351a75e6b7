"""An array to read from, whatever holds it."""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from daskrig._errors import ConfigError, DaskrigError
from daskrig._plain_data import PlainData
from daskrig._tiles.grid import Reader, Shape
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.paths import public

Appearance = tuple[int, int, int]
Address = tuple[str, str]  # a file, and a name within it


class Source(PlainData):
    name: str
    description: Description  # of the values as the function gets them
    read: Reader  # in the driver; may return a view
    remote: Reader | None = None  # for a worker: can be pickled, and returns an array of its own
    witness: str | None = None  # a file that a worker must see as the driver does
    rows_along: int | None = None  # the axis along which a plain file is contiguous
    address: Address | None = None
    holder: Any = None  # the caller's object
    version: Callable[[], object] | None = None  # cheap, and changes when the data does
    costly: bool = False  # reading it is a computation in itself
    is_misplaced: bool = False  # its stated place may count other pixels than its own
    data_array: Any = None  # xarray's, if results in memory are to be like it
    axes: Shape = ()  # the tiled ones, once they are known

    @property
    def shape(self) -> Shape:
        return self.description.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.description.dtype

    @property
    def chunks(self) -> Shape | None:
        return self.description.storage.chunks

    def read_as(self, manner: object) -> "Source":
        """Tell a checkpoint that this is not the format's usual reading of the same files."""
        version = self.version
        return replace(self, version=version and (lambda: (version(), manner)))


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


def ask_for_decode(name: str, reason: str) -> ConfigError:
    return ConfigError(
        f"{name} has {reason}. Pass decode=True to give the function real values, with NaN for "
        "gaps, or decode=False to give it the stored values alone."
    )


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
