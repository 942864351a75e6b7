"""Reading the arguments that go by axis: which axes are tiled, and where each array has them."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.axes import Axes, is_several, unfit_axes, whole_numbers
from daskrig._tiles.formats.source import Source
from daskrig._tiles.grid import Boundary, Grid, Shape, pick, round_up
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.metadata.gaps import can_hold

LARGEST_STEP = 100_000
MODES = ("wrap", "reflect", "mirror", "nearest")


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
            arguments[name] = array.by_axis(value)
        elif is_several(value):
            arguments[name] = tuple(value)
    given = _chosen_axes(array, axes, arguments)
    positions = tuple(axis % len(shape) for axis in given)
    if len(set(positions)) < len(given):
        raise unfit_axes(axes, shape)
    extent = pick(shape, positions)

    def each(name: str, default: Iterable[Any]) -> tuple[Any, ...]:
        return _one_each(name, arguments[name], array, positions, tuple(default))

    scales = () if scale is None else tuple(map(_scale, each("scale", [1] * len(positions))))
    steps = [each.denominator for each in scales] or [1] * len(positions)
    halos = whole_numbers("halo", each("halo", [0] * len(positions)), 0, shown=halo)
    modes = (
        () if boundary is None else tuple(map(_boundary, each("boundary", [None] * len(positions))))
    )
    whole = tuple(max(1, n) for n in extent)
    sizes = None if size is None else whole_numbers("size", each("size", whole), 1, shown=size)

    is_last = given == tuple(range(-len(given), 0))
    uncut: Shape = ()
    asked = arguments["size"]
    sizes_given = len(asked) if isinstance(asked, tuple) else int(asked is not None)
    is_named = any(isinstance(arguments[name], dict) for name in ("size", "halo"))
    if axes is None and sizes_given < len(shape) and not is_named:
        uncut = tuple(
            n for n, position in enumerate(positions) if position in array.axes_of("time")
        )
    sizes = sizes and tuple(whole[n] if n in uncut else side for n, side in enumerate(sizes))
    explicit = axes is not None or is_named or not is_last
    grid = Grid(
        extent,
        whole,
        tuple(map(round_up, halos, steps)),
        modes if any(mode is not None for mode in modes) else (),
        scales if any(each != 1 for each in scales) else (),
    )
    return Axes(positions, len(shape), given[0] < 0, explicit, uncut), sizes, grid


def _chosen_axes(array: Description, axes: Any, arguments: Mapping[str, Any]) -> Shape:
    """The tiled axes, below 0 if they count from the end."""
    ndim = len(array.shape)
    if axes is not None:
        keys = list(axes) if is_several(axes) else [axes]
        if not keys:
            raise unfit_axes(axes, array.shape)
        found = list(map(array.find_axis, keys))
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


def _one_each(
    name: str, value: Any, array: Description, positions: Shape, defaults: tuple[Any, ...]
) -> tuple[Any, ...]:
    """From one value, a tuple, or a dict by axis, in which `defaults` stand for those left out."""
    if isinstance(value, dict):
        for axis in value.keys() - set(positions):
            raise ConfigError(
                f"`{name}` names the axis {array.dim(axis) or axis!r}, which isn't tiled. "
                "Add it to `axes`, or leave it out."
            )
        return tuple(map(value.get, positions, defaults))
    if not isinstance(value, tuple):
        return (value,) * len(positions)
    if len(value) != len(positions):
        raise ConfigError(
            f"{name}={value} does not fit the tiled axes, {positions}. "
            "Give one value, or one for each tiled axis."
        )
    return value


def first_description(sources: Sequence[Source], shape: Any) -> Description:
    """The array whose axes the arguments refer to."""
    numbers = None if shape is None else whole_numbers("shape", shape, least=0)
    if not sources:
        if numbers is None:
            raise ConfigError(
                "`tiles` needs a source. Pass one, or `shape=` if the function reads for itself."
            )
        return Description(numbers, np.dtype(float))
    if numbers not in (None, sources[0].shape):
        raise ConfigError(
            f"shape={numbers} is not the shape of {sources[0].name}, {sources[0].shape}. "
            "With a source, leave `shape` out."
        )
    return sources[0].description


def with_axes(source: Source, first: Description, tiled: Axes, grid: Grid) -> Source:
    """Find the tiled axes in a source: by their names if it has those, in the same order."""
    for each in grid.boundary:
        if not isinstance(each, int | float):
            continue
        if not (each in (0, 1) if source.dtype.kind == "b" else can_hold(source.dtype, each)):
            raise ConfigError(
                f"boundary={each!r} can't be a value of {source.name}, which holds {source.dtype}. "
                "Give a number that fits, or convert the source."
            )
    if positions := source.description.axes_named(first, tiled.positions):
        same_order = np.array_equal(np.argsort(positions), np.argsort(tiled.positions))
        if same_order and pick(source.shape, positions) == grid.extent:
            return replace(source, axes=positions)
    return replace(source, axes=tiled.require(source.name, source.shape, [grid.extent]))


def refuse_meaningless(
    fn: Any, sources: Sequence[Source], out: Any, grid: Grid, combine: Any, labels: Any
) -> None:
    if not callable(fn):
        raise ConfigError(
            f"The first argument of `tiles` is a function, not {type(fn).__name__}. "
            "Call it as tiles(fn, source)."
        )
    if not isinstance(labels, bool | np.bool_):
        raise ConfigError(f"`labels` is True or False, not a {type(labels).__name__}.")
    if combine is not None and not callable(combine):
        raise ConfigError(
            f"`combine` is a function of two results, such as operator.add, not {combine!r}."
        )
    for name, is_given in (("out", out is not None), ("labels", labels), ("scale", grid.scale)):
        if combine is not None and is_given:
            raise ConfigError(
                f"`combine` returns one value and makes no array, so `{name}` has no meaning with "
                "it. Leave one out, or make the array in one call and reduce it in another."
            )
    if labels and isinstance(out, tuple | list) and len(out) > 1:
        raise ConfigError("labels=True gives one array, but `out` has several. Give it one.")
    if grid.boundary and not sources:
        raise ConfigError("`boundary` fills the halo of a source, and there is none. Leave it out.")
