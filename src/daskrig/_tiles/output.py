"""Somewhere to put a result, whatever holds it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from daskrig._errors import ConfigError
from daskrig._tiles.description import Array, Description
from daskrig._tiles.grid import Grid, Shape, Window
from daskrig._tiles.paths import Location
from daskrig._tiles.results import Layout
from daskrig._tiles.source import Address
from daskrig._tiles.staging import Stage

# A worker's way to write a window. It returns False to leave the writing to the driver.
Writer = Callable[[Layout, Window, Array], bool]


class Destination(ABC):
    """Takes the tiles of one result. Only `writer` leaves the driver.

    Until the last tile is in, the description's `nodata` is still the source's.
    """

    name: str
    address: Address | None = None
    holder: Any = None  # the caller's object
    shape: Shape | None = None  # if it is fixed before the first result
    unit: Shape | None = None  # likewise: what can only be written whole
    is_described = False  # whether it keeps more than values: gaps, axes and place

    def check(self, layout: Layout, result: Description) -> None:  # noqa: B027
        """Refuse a result that can't be stored here."""

    def start(self, layout: Layout, grid: Grid, result: Description) -> None:  # noqa: B027
        """Make room for the result."""

    @abstractmethod
    def write(self, window: Window, data: Array) -> None: ...

    def writer(self, grid: Grid, local: bool, durable: bool) -> Writer | None:
        """How workers can write for themselves, if that is safe."""
        return None

    def flush(self) -> None:  # noqa: B027
        """Put what has been written on the disk."""


class FileOutput(Destination):
    """An output given by its path. It is built on a stage, and published when complete."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.name = location.text
        self.address = (location.path, location.member)
        self.stage = Stage(location)

    def exists(self) -> bool:
        """Whether there is a result to overwrite. Raises if something else is in the way."""
        if os.path.isdir(self.location.path):
            raise ConfigError(f"The output {self.name} is a folder. Choose another path.")
        return os.path.exists(self.location.path)

    def check(self, layout: Layout, result: Description) -> None:
        if layout.dtype.hasobject:
            raise ConfigError(
                f"{self.name} can't hold Python objects. Return numbers, or leave `out` as None."
            )

    @abstractmethod
    def staged(self, layout: Layout) -> bool:
        """Whether the stage still holds what an earlier run wrote."""

    @abstractmethod
    def publish(self, layout: Layout, result: Description, durable: bool) -> str | None:
        """Put the finished result at its path, in place of whatever is there.

        Returns what the format has no room for, if anything, and where that would fit.
        """

    def tidy(self) -> None:
        """Bring whatever refers to the published result up to date. It may be repeated."""
