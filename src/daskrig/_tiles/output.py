"""Somewhere to put a result, whatever holds it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from daskrig._errors import ConfigError
from daskrig._tiles.grid import Grid, Shape, Window
from daskrig._tiles.locations import Location
from daskrig._tiles.placement import lost_labels
from daskrig._tiles.results import Array, Layout
from daskrig._tiles.source import Labels, Place, Source
from daskrig._tiles.staging import Stage

# A worker's way to write a window. It returns False to leave the writing to the driver.
Writer = Callable[[Layout, Window, Array], bool]


@dataclass(frozen=True, slots=True)
class Model:
    """The first source, whose chunks and labels the outputs take over where they can."""

    source: Source | None
    axes: Shape

    @classmethod
    def of(cls, sources: Sequence[Source], axes: Shape) -> "Model":
        """Any source on the same pixels may supply the place on Earth."""
        if not sources:
            return cls(None, axes)
        first = sources[0]
        for other in (each for each in sources if each.shape[-2:] == first.shape[-2:]):
            if any(other.labels.georeference.values()):
                theirs = other.labels
                labels = replace(first.labels, georeference=theirs.georeference, tags=theirs.tags)
                return cls(replace(first, labels=labels), axes)
        return cls(first, axes)

    @property
    def labels(self) -> Labels:
        return self.source.labels if self.source else Labels()

    def origins(self, layout: Layout) -> list[int | None]:
        """For each axis of a result, the axis of the source that it stands for."""
        if self.source is None:
            return [None] * len(layout.shape)
        found: dict[int, int | None] = dict(zip(layout.axes, self.axes, strict=True))
        ours = [axis for axis in range(len(layout.shape)) if axis not in layout.axes]
        theirs = [axis for axis in range(len(self.source.shape)) if axis not in self.axes]
        for number, axis in enumerate(ours):
            rivals = theirs[number : number + 1] if len(ours) == len(theirs) else theirs
            alike = [
                other
                for other in rivals
                if self.source.shape[other] == layout.shape[axis] and other not in found.values()
            ]
            found[axis] = alike[0] if len(alike) == 1 else None
        return [found[axis] for axis in range(len(layout.shape))]

    def dimensions(self, layout: Layout, prefix: str = "dim") -> tuple[str, ...]:
        names = self.labels.dimensions
        return tuple(
            f"{prefix}_{axis}" if names is None or origin is None else names[origin]
            for axis, origin in enumerate(self.origins(layout))
        )


class Output(ABC):
    """Takes the tiles of one result. Only `writer` leaves the driver."""

    name: str
    place: Place | None = None
    holder: Any = None  # the caller's object
    shape: Shape | None = None  # if it is fixed before the first result
    unit: Shape | None = None  # likewise: what can only be written whole

    def check(self, layout: Layout) -> None:  # noqa: B027
        """Refuse a result that can't be stored here."""

    @abstractmethod
    def start(self, layout: Layout, grid: Grid, model: Model) -> None:
        """Make room for the result."""

    @abstractmethod
    def write(self, window: Window, data: Array) -> None: ...

    def writer(self, grid: Grid, local: bool, durable: bool) -> Writer | None:
        """How workers can write for themselves, if that is safe."""
        return None

    def flush(self) -> None:  # noqa: B027
        """Put what has been written on the disk."""


class FileOutput(Output):
    """An output given by its path. It is built on a stage, and published when complete."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.name = location.text
        self.place = (location.path, location.member)
        self.stage = Stage(location)

    def exists(self) -> bool:
        if os.path.isdir(self.location.path):
            raise ConfigError(f"The output {self.name} is a folder. Choose another path.")
        return os.path.exists(self.location.path)

    def check(self, layout: Layout) -> None:
        if layout.dtype.hasobject:
            raise ConfigError(
                f"{self.name} can't hold Python objects. Return numbers, or leave `out` as None."
            )

    def caveats(self, layout: Layout, source: Source) -> list[str]:
        """Notices of what the result loses, or inherits to its harm."""
        lost = lost_labels(source.labels, self.location)
        fix = "Copy that over afterwards, or write the source's own format."
        return [f"{self.name} will lack the {lost} of {source.name}. {fix}"] if lost else []

    @abstractmethod
    def staged(self, layout: Layout) -> bool:
        """Whether the stage still holds what an earlier run wrote."""

    @abstractmethod
    def publish(self, layout: Layout, model: Model, durable: bool) -> None:
        """Put the finished result at its path, in place of whatever is there."""

    def tidy(self) -> None:
        """Bring whatever refers to the published result up to date. It may be repeated."""
