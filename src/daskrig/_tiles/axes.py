"""Which axes are tiled: reading `axes`, `size` and `halo`, and finding those axes in an array."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from daskrig._errors import ConfigError
from daskrig._tiles.description import Description
from daskrig._tiles.grid import Shape


@dataclass(frozen=True, slots=True)
class Axes:
    """The tiled axes, as places in the first source."""

    places: Shape
    ndim: int
    from_end: bool  # how the caller counted them
    explicit: bool
    uncut: Shape = ()  # which of `places` are time, which nobody asked to cut

    def find(self, shape: Shape, wanted: Shape) -> Shape | None:
        """Where an array of this shape has the tiled axes, if their lengths are `wanted`.

        A stack `(time, y, x)` may become `(y, x)`, so the places depend on the number of axes.
        """
        if len(shape) == len(self.places):
            choices = [tuple(sorted(self.places).index(place) for place in self.places)]
        else:
            shifted = tuple(place + len(shape) - self.ndim for place in self.places)
            choices = [shifted, self.places] if self.from_end else [self.places, shifted]
            del choices[2 if self.explicit else 1 :]
        for places in choices:
            inside = all(0 <= place < len(shape) for place in places)
            if inside and tuple(shape[place] for place in places) == wanted:
                return places
        return None


def read_arguments(
    array: Description, axes: Any, size: Any, halo: Any
) -> tuple[Axes, Shape | None, Shape]:
    """Check the caller's `axes`, `size` and `halo`, and give each one value per tiled axis."""
    shape = array.shape
    if not shape:
        raise ConfigError("The source is a single value, with no axis to tile. Pass an array.")
    sizes = None if size is None else whole_numbers("size", size, least=1)
    halos = whole_numbers("halo", halo, least=0)
    if axes is None:
        listed = [values for values in (sizes, halos) if isinstance(values, tuple)]
        count = len(listed[0]) if listed else min(2, len(shape))
        if count > len(shape):
            raise ConfigError(
                f"`size` or `halo` has {count} values, but the shape {shape} has only "
                f"{len(shape)} axes. Give one value for each tiled axis."
            )
        given = _default_axes(array, count)
    else:
        numbers = whole_numbers("axes", axes, least=None)
        given = numbers if isinstance(numbers, tuple) else (numbers,)
    places = tuple(axis % len(shape) for axis in given)
    if any(not -len(shape) <= axis < len(shape) for axis in given) or len(set(places)) < len(given):
        raise ConfigError(
            f"axes={axes!r} does not fit the shape {shape}. "
            f"Give different axes, from 0 to {len(shape) - 1}."
        )
    is_last = given == tuple(range(-len(given), 0))
    uncut: Shape = ()
    sizes_given = len(sizes) if isinstance(sizes, tuple) else int(sizes is not None)
    if axes is None and sizes_given < len(shape):
        uncut = tuple(n for n, place in enumerate(places) if place in array.axes_of("time"))
    return (
        Axes(
            places, len(shape), given[0] < 0, explicit=axes is not None or not is_last, uncut=uncut
        ),
        None if sizes is None else _one_each("size", sizes, places),
        _one_each("halo", halos, places),
    )


def _default_axes(array: Description, count: int) -> Shape:
    """The last axes. Where axes have names, y and x come first, and time only if it must."""
    ndim = len(array.shape)
    spatial = array.axes_of("y") + array.axes_of("x")
    time = array.axes_of("time")
    ranked = sorted(range(ndim), key=lambda axis: (axis in spatial, axis not in time, axis))
    chosen = tuple(sorted(ranked[-count:]))
    return tuple(range(-count, 0)) if chosen[0] == ndim - count else chosen


def whole_numbers(name: str, value: Any, least: int | None) -> int | Shape:
    several = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    try:
        parts = list(value) if several else [value]
        if not parts or isinstance(value, bytes) or any(isinstance(n, bool) for n in parts):
            raise TypeError
        numbers = tuple(operator.index(part) for part in parts)
    except TypeError:
        hint = " Round a computed value up, with math.ceil." if isinstance(value, float) else ""
        raise ConfigError(
            f"`{name}` must be an int or a tuple of ints, not {value!r}.{hint}"
        ) from None
    if least is not None and min(numbers) < least:
        raise ConfigError(f"`{name}` must be at least {least}, not {value!r}.")
    return numbers if several else numbers[0]


def _one_each(name: str, values: int | Shape, places: Sequence[int]) -> Shape:
    if isinstance(values, int):
        return (values,) * len(places)
    if len(values) != len(places):
        raise ConfigError(
            f"{name}={values} does not fit the tiled axes, {tuple(places)}. "
            "Give one int, or one for each tiled axis."
        )
    return values
