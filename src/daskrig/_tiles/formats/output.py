"""Somewhere to put a result, whatever holds it."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from daskrig._errors import ConfigError
from daskrig._tiles.axes import whole_numbers
from daskrig._tiles.choices import Output, check_choices
from daskrig._tiles.formats.source import Address, ask_for_decode
from daskrig._tiles.formats.staging import Stage
from daskrig._tiles.grid import Array, Grid, Shape, Window, pick
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.metadata.gaps import can_hold
from daskrig._tiles.paths import Location
from daskrig._tiles.results import Layout, Writer


class Destination(ABC):
    """Takes the tiles of one result. Only `writer` leaves the driver.

    Until the last tile is in, the description's `nodata` is still the source's.
    """

    name: str
    address: Address | None = None
    holder: Any = None  # the caller's object
    shape: Shape | None = None  # if it is fixed before the first result
    # What can only be written whole: on every axis if `shape` is known, else on the tiled ones.
    unit: Shape | None = None
    nodata: Any = None  # the caller's, if any
    choices = Output("")
    is_described = False  # whether it keeps more than values: gaps, axes and place

    def plan(self, source: Description, axes: Shape) -> None:  # noqa: B027
        """Refuse what is known to be impossible before any tile runs."""

    def is_filled_with(self, value: Array) -> bool:
        """Whether what hasn't been written reads as this value."""
        return False

    def check(self, layout: Layout, result: Description) -> None:  # noqa: B027
        """Refuse a result that can't be stored here."""

    def start(self, layout: Layout, grid: Grid, result: Description) -> None:  # noqa: B027
        """Make room for the result."""

    @abstractmethod
    def write(self, window: Window, data: Array) -> None: ...

    def writer(self, grid: Grid, local: bool) -> Writer | None:
        """How workers can write for themselves, if that is safe."""
        return None

    def flush(self) -> None:  # noqa: B027
        """Put what has been written on the disk."""


class FileOutput(Destination):
    """An output given by its path. It is built on a stage, and published when complete."""

    is_durable = False  # whether what is written has to outlast a power cut
    honours: Collection[str] = ()  # of the choices of `Output`, apart from compression
    compressions: Collection[str] = ()
    attribute_kinds = ""  # what `holds_attribute` accepts, in words

    def __init__(self, location: Location) -> None:
        self.location = location
        self.name = location.text
        self.address = (location.path, location.member)
        self.stage = Stage(location)
        self._chunks_by_name: dict[str | None, int] = {}

    def plan(self, source: Description, axes: Shape) -> None:
        check_choices(self.choices, self.name, self.honours, self.compressions)
        for key, value in (self.choices.attrs or {}).items():
            if not self.holds_attribute(key, value):
                raise ConfigError(
                    f"{self.name} can't have the attribute {key}={value!r}. "
                    f"Give {self.attribute_kinds}, under an ordinary name."
                )
        self.nodata = self.choices.nodata
        chunks = self.choices.chunks
        if isinstance(chunks, Mapping):
            by_axis = source.by_axis(chunks)
            whole_numbers("chunks", list(by_axis.values()), 1, shown=chunks)
            self.unit = tuple(by_axis.get(axis, max(1, source.shape[axis])) for axis in axes)
            self._chunks_by_name = {source.dim(axis): n for axis, n in by_axis.items()}
        elif chunks is not None:
            sides = whole_numbers("chunks", chunks, 1)
            if len(sides) == len(source.shape):
                self.unit = pick(sides, axes)
            elif len(sides) in (1, len(axes)):
                self.unit = sides * (len(axes) // len(sides))
            elif len(sides) < len(axes):
                raise self._unfit_chunks(source.shape)

    def chunks(self, layout: Layout, result: Description) -> Shape | None:
        """Those that the caller chose, on every axis. An axis that they leave out is whole."""
        chunks = self.choices.chunks
        if chunks is None:
            return None
        if not isinstance(chunks, Mapping):
            given = whole_numbers("chunks", chunks, 1)
            if len(given) == len(layout.shape):
                return given
            if len(given) not in (1, len(layout.axes)):
                raise self._unfit_chunks(layout.shape)
        tiled = dict(zip(layout.axes, self.unit or (), strict=False))
        return tuple(
            tiled.get(axis) or self._chunks_by_name.get(result.dim(axis), max(1, n))
            for axis, n in enumerate(layout.shape)
        )

    def _unfit_chunks(self, shape: Shape) -> ConfigError:
        return ConfigError(
            f"chunks={self.choices.chunks} doesn't fit {self.name}, of shape {shape}. "
            "Give one int, one for each tiled axis, or one for every axis."
        )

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
        if self.nodata is not None and not can_hold(layout.dtype, self.nodata):
            raise ConfigError(
                f"The function returns {layout.dtype}, which can't hold the nodata of {self.name}, "
                f"{self.nodata}. Choose another nodata, or return another dtype."
            )
        self.chunks(layout, result)
        if self.is_described and result.valid is not None and not self.holds_mask(result):
            raise ask_for_decode("The source", f"a mask band, which {self.name} can't hold")

    def bytes_to_publish(self, layout: Layout) -> int:
        """How much `publish` has to write."""
        return 0 if self.stage.is_renamed else math.prod(layout.shape) * layout.dtype.itemsize

    def holds_attribute(self, key: str, value: Any) -> bool:
        return False

    def holds_mask(self, result: Description) -> bool:
        return False

    @abstractmethod
    def read(self, window: Window) -> Array:
        """What has been written to the stage."""

    @abstractmethod
    def staged(self, layout: Layout) -> bool:
        """Whether the stage still holds what an earlier run wrote."""

    @abstractmethod
    def publish(self, layout: Layout, result: Description) -> str | None:
        """Put the finished result at its path, in place of whatever is there.

        Returns what the format has no room for, if anything, and where that would fit.
        """

    def tidy(self) -> None:
        """Bring whatever refers to the published result up to date. It may be repeated."""
