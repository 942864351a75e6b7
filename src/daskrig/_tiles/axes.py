"""The tiled axes, and the numbers that callers give for axes."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData
from daskrig._tiles.grid import Shape, pick


class Axes(PlainData):
    """Where the first source has the tiled axes."""

    positions: Shape
    ndim: int
    from_end: bool  # how the caller counted them
    explicit: bool
    uncut: Shape = ()  # which of `positions` are time, which nobody asked to cut

    def find(self, shape: Shape, wanted: Shape) -> Shape | None:
        """Where an array of this shape has the tiled axes, if their lengths are `wanted`.

        A stack `(time, y, x)` may become `(y, x)`, so the positions depend on the number of axes.
        """
        if len(shape) == len(self.positions):
            choices = [tuple(sorted(self.positions).index(position) for position in self.positions)]
        else:
            shifted = tuple(position + len(shape) - self.ndim for position in self.positions)
            choices = [shifted, self.positions] if self.from_end else [self.positions, shifted]
            del choices[2 if self.explicit else 1 :]
        for positions in choices:
            inside = all(0 <= position < len(shape) for position in positions)
            if inside and pick(shape, positions) == wanted:
                return positions
        return None

    def require(self, name: str, shape: Shape, extents: Sequence[Shape]) -> Shape:
        """The same for the caller's array, which must have one of these extents."""
        for extent in extents:
            if positions := self.find(shape, extent):
                return positions
        raise ConfigError(
            f"The shape of {name} is {shape}, which is not {extents[0]} on the tiled axes. "
            "All sources and outputs must agree there: check them, and `axes`."
        )


def unfit_axes(axes: Any, shape: Shape) -> ConfigError:
    return ConfigError(
        f"axes={axes!r} does not fit the shape {shape}. "
        f"Give different axes, from 0 to {len(shape) - 1}."
    )


def is_several(value: Any) -> bool:
    is_text = isinstance(value, str | bytes)
    return isinstance(value, Iterable) and not is_text and getattr(value, "ndim", 1) > 0


def whole_numbers(name: str, value: Any, least: int | None, shown: Any = None) -> Shape:
    """One int or several, as a tuple. Messages show `shown`, if the caller wrote it otherwise."""
    shown = value if shown is None else shown
    try:
        parts = list(value) if is_several(value) else [value]
        if not parts or any(isinstance(n, bool) for n in parts):
            raise TypeError
        found = tuple(operator.index(part) for part in parts)
    except TypeError:
        hint = " Round a computed value up, with math.ceil." if isinstance(shown, float) else ""
        raise ConfigError(
            f"`{name}` must be an int or a tuple of ints, not {shown!r}.{hint}"
        ) from None
    if least is not None and min(found) < least:
        raise ConfigError(f"`{name}` must be at least {least}, not {shown!r}.")
    return found
