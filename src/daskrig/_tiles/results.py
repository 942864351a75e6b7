"""What a function returned for one tile: checking it, cropping it, and describing the whole."""

from collections.abc import Callable
from typing import Any

import numpy as np

from daskrig._errors import TaskError
from daskrig._plain_data import PlainData
from daskrig._tiles.axes import Axes
from daskrig._tiles.grid import Array, Shape, Tile, Window, pick, tile_text, widen


class ResultError(TaskError, ValueError):
    """A function returned something that can't be part of the result."""


class Layout(PlainData):
    """One whole result, as any of its tiles reveals it."""

    shape: Shape
    dtype: np.dtype[Any]
    axes: Shape  # the tiled ones

    @property
    def extent(self) -> Shape:
        return pick(self.shape, self.axes)

    def window(self, part: Window) -> Window:
        return widen(part, self.axes, self.shape)

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


class Form(PlainData):
    """Everything that a function returns."""

    layouts: tuple[Layout | None, ...]
    is_tuple: bool

    @property
    def extent(self) -> Shape | None:
        """On the tiled axes. None if every result is."""
        return next((layout.extent for layout in self.layouts if layout), None)

    def __str__(self) -> str:
        text = ", ".join(map(str, self.layouts))
        return f"({text})" if self.is_tuple else text


# A worker's way to write a window. It returns False to leave the writing to the driver.
Writer = Callable[[Layout, Window, Array], bool]


def check_results(
    value: object, tile: Tile, axes: Axes, wanted: Shape, extent: Shape, block_shape: Shape
) -> tuple[Form, list[Array | None]]:
    """Check what the function returned for `tile`: arrays that are `wanted` on the tiled axes."""
    layouts: list[Layout | None] = []
    arrays: list[Array | None] = []
    for number, part in enumerate(value if isinstance(value, tuple) else (value,)):
        if part is None and isinstance(value, tuple):
            layouts.append(None)
            arrays.append(None)
            continue
        where = f"For {tile_text(tile)}, the function returned"
        if isinstance(value, tuple):
            where += f", as result {number},"
            if isinstance(part, int | np.integer):
                raise ResultError(
                    f"{where} a number. If that is a count beside the labels, leave it out, as in "
                    "`lambda block: scipy.ndimage.label(block)[0]`. To reduce numbers, pass "
                    "`combine=`."
                )
        array = _as_array(part, where)
        positions = axes.find(array.shape, wanted)
        if positions is None:
            hint = " For a larger or smaller result, pass `scale=`."
            if max(array.ndim, len(block_shape)) > 2:
                hint += " If the tiled axes come first, as in a colour image, pass axes=(0, 1)."
            raise ResultError(
                f"{where} shape {array.shape} for a block of shape {block_shape}. The result "
                f"must be {wanted} on the tiled axes, halo included: daskrig crops it.{hint}"
            )
        shape = list(array.shape)
        for position, length in zip(positions, extent, strict=True):
            shape[position] = length
        layouts.append(Layout(tuple(shape), native(array.dtype), positions))
        arrays.append(array)
    return Form(tuple(layouts), isinstance(value, tuple)), arrays


def _as_array(value: object, where: str) -> Array:
    if not hasattr(value, "__array__"):
        kind = "None" if value is None else f"a {type(value).__name__}"
        raise ResultError(
            f"{where} {kind}. Return an array, or a tuple of arrays and Nones. To reduce other "
            "values, pass `combine=`."
        )
    if np.any(getattr(value, "_mask", False)):
        raise ResultError(
            f"{where} a masked array, whose mask would be lost. Return `result.filled(numpy.nan)`, "
            "or the data and the mask as two results."
        )
    return np.asarray(value)


def disagreement(tile: Tile, form: Form, earlier: Form) -> ResultError:
    return ResultError(
        f"For {tile_text(tile)}, the function returned part of {form}, but for another tile part "
        f"of {earlier}. Return the same dtype and the same untiled axes for every tile.",
        index=tile.index,
        item=tile,
    )


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def plain(array: Array) -> Array:
    """The same values in C order and native byte order, copied only if they must be."""
    return array.astype(native(array.dtype), order="C", copy=False)


def raw_bytes(array: Array) -> memoryview:
    """The memory of an array in C order, whatever its dtype."""
    return array.reshape(-1).view(np.uint8).data
