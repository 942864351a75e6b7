"""Which axes are tiled: reading the arguments that go by axis, and finding those in an array."""

import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from daskrig._errors import ConfigError
from daskrig._tiles.boundary import MODES
from daskrig._tiles.description import Description
from daskrig._tiles.grid import Boundary, Grid, Shape, round_up

LARGEST_STEP = 100_000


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
    array: Description, axes: Any, size: Any, halo: Any, boundary: Any, scale: Any
) -> tuple[Axes, Shape | None, Grid]:
    """Check the caller's arguments. The grid has one tile, and all else that goes by axis."""
    shape = array.shape
    if not shape:
        raise ConfigError("The source is a single value, with no axis to tile. Pass an array.")
    arguments = {"size": size, "halo": halo, "boundary": boundary, "scale": scale}
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            arguments[name] = {find_axis(array, key) % len(shape): value[key] for key in value}
        elif _is_several(value):
            arguments[name] = tuple(value)
    given = _chosen_axes(array, axes, arguments)
    places = tuple(axis % len(shape) for axis in given)
    if len(set(places)) < len(given):
        raise _unfit(axes, shape)
    extent = tuple(shape[place] for place in places)

    def each(name: str, default: Iterable[Any]) -> tuple[Any, ...]:
        return one_each(name, arguments[name], array, places, tuple(default))

    scales = () if scale is None else tuple(map(_scale, each("scale", [1] * len(places))))
    steps = [each.denominator for each in scales] or [1] * len(places)
    halos = whole_numbers("halo", each("halo", [0] * len(places)), 0, shown=halo)
    modes = (
        () if boundary is None else tuple(map(_boundary, each("boundary", [None] * len(places))))
    )
    whole = tuple(max(1, n) for n in extent)
    sizes = None if size is None else whole_numbers("size", each("size", whole), 1, shown=size)

    is_last = given == tuple(range(-len(given), 0))
    uncut: Shape = ()
    asked = arguments["size"]
    sizes_given = len(asked) if isinstance(asked, tuple) else int(asked is not None)
    is_named = any(isinstance(arguments[name], dict) for name in ("size", "halo"))
    if axes is None and sizes_given < len(shape) and not is_named:
        uncut = tuple(n for n, place in enumerate(places) if place in array.axes_of("time"))
    explicit = axes is not None or is_named or not is_last
    grid = Grid(
        extent,
        whole,
        tuple(map(round_up, halos, steps)),
        modes if any(mode is not None for mode in modes) else (),
        scales if any(each != 1 for each in scales) else (),
    )
    return Axes(places, len(shape), given[0] < 0, explicit, uncut), sizes, grid


def _chosen_axes(array: Description, axes: Any, arguments: Mapping[str, Any]) -> Shape:
    """The tiled axes, below 0 if they count from the end."""
    ndim = len(array.shape)
    if axes is not None:
        keys = list(axes) if _is_several(axes) else [axes]
        if not keys:
            raise _unfit(axes, array.shape)
        found = [find_axis(array, key) for key in keys]
        if not any(isinstance(key, str) for key in keys):
            return tuple(found)
    elif listed := [each for each in arguments.values() if isinstance(each, tuple) and each]:
        if len(listed[0]) > ndim:
            name = next(name for name in arguments if arguments[name] is listed[0])
            raise ConfigError(
                f"`{name}` has {len(listed[0])} values, but the shape {array.shape} has only "
                f"{ndim} axes. Give one value for each tiled axis."
            )
        return _default_axes(array, len(listed[0]))
    elif any(isinstance(arguments[name], dict) and arguments[name] for name in ("size", "halo")):
        found = sorted(
            {key for each in arguments.values() if isinstance(each, dict) for key in each}
        )
    else:
        return _default_axes(array, min(2, ndim))
    found = [axis % ndim for axis in found]
    are_last = min(found) == ndim - len(found)
    return tuple(axis - ndim * are_last for axis in found)


def find_axis(array: Description, key: Any) -> int:
    """An axis by its name or number."""
    if not isinstance(key, str):
        (axis,) = whole_numbers("axes", [key], None, shown=key)
        if not -len(array.shape) <= axis < len(array.shape):
            raise _unfit(key, array.shape)
        return axis
    names = [name or "" for name in array.dims or ()]
    for spellings, wanted in ((names, key), ([name.lower() for name in names], key.lower())):
        if key and spellings.count(wanted) == 1:
            return spellings.index(wanted)
    has = f"Its axes are {tuple(array.dims)}" if array.dims else "It names none, so use numbers"
    raise ConfigError(f"The source has no axis named {key!r}. {has}.")


def _unfit(axes: Any, shape: Shape) -> ConfigError:
    return ConfigError(
        f"axes={axes!r} does not fit the shape {shape}. "
        f"Give different axes, from 0 to {len(shape) - 1}."
    )


def _scale(value: Any) -> Fraction:
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and 0 < float(value) < math.inf
    ):
        fraction = Fraction(float(value)).limit_denominator(LARGEST_STEP)
        if math.isclose(fraction, value, rel_tol=1e-7) and min(fraction.as_integer_ratio()) <= 100:
            return fraction
    raise ConfigError(
        f"`scale` is the result's size over the block's, as a ratio of small whole numbers such as "
        f"4, 0.5 or 1 / 3. It can't be {value!r}."
    )


def _boundary(value: Any) -> Boundary:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if (
        value is None
        or isinstance(value, int | float)
        or (isinstance(value, str) and value in MODES)
    ):
        return value
    raise ConfigError(
        f"`boundary` is None, {', '.join(map(repr, MODES))} or the number to fill with, "
        f"not {value!r}."
    )


def _default_axes(array: Description, count: int) -> Shape:
    """The last axes. Where axes have names, y and x come first, and time only if it must."""
    ndim = len(array.shape)
    spatial = array.axes_of("y") + array.axes_of("x")
    time = array.axes_of("time")
    ranked = sorted(range(ndim), key=lambda axis: (axis in spatial, axis not in time, axis))
    chosen = tuple(sorted(ranked[-count:]))
    return tuple(range(-count, 0)) if chosen[0] == ndim - count else chosen


def _is_several(value: Any) -> bool:
    is_text = isinstance(value, str | bytes)
    return isinstance(value, Iterable) and not is_text and getattr(value, "ndim", 1) > 0


def whole_numbers(name: str, value: Any, least: int | None, shown: Any = None) -> Shape:
    """One int or several, as a tuple. Messages show `shown`, if the caller wrote it otherwise."""
    shown = value if shown is None else shown
    try:
        parts = list(value) if _is_several(value) else [value]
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


def one_each(
    name: str, value: Any, array: Description, places: Shape, defaults: tuple[Any, ...]
) -> tuple[Any, ...]:
    """From one value, a tuple, or a dict by axis, in which `defaults` stand for those left out."""
    if isinstance(value, dict):
        for axis in value.keys() - set(places):
            raise ConfigError(
                f"`{name}` names the axis {array.dim(axis) or axis!r}, which isn't tiled. "
                "Add it to `axes`, or leave it out."
            )
        return tuple(map(value.get, places, defaults))
    if not isinstance(value, tuple):
        return (value,) * len(places)
    if len(value) != len(places):
        raise ConfigError(
            f"{name}={value} does not fit the tiled axes, {places}. "
            "Give one value, or one for each tiled axis."
        )
    return value
