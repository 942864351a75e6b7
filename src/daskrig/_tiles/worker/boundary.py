"""What a halo holds beyond the array's edge."""

from collections.abc import Sequence

import numpy as np

from daskrig._tiles.grid import Array, Boundary, Reader, Shape, Window, with_side


def read_beyond(
    read: Reader, window: Window, shape: Shape, axes: Shape, boundaries: Sequence[Boundary]
) -> Array:
    """Read a window that may pass the edges of `axes`. Corners are as `numpy.pad` makes them."""
    beyond = [
        (axis, boundary)
        for axis, boundary in zip(axes, boundaries, strict=False)
        if window[axis].start < 0 or window[axis].stop > shape[axis]
    ]
    if not beyond:
        return read(window)
    axis, boundary = max(beyond, key=lambda each: each[0])
    wanted = np.arange(window[axis].start, window[axis].stop)
    origins = _origins(wanted, shape[axis], boundary)
    needed = np.unique(origins)
    parts = []
    # Only a wrapped halo lies apart from its tile.
    for stretch in np.split(needed, np.flatnonzero(np.diff(needed) > 1) + 1):
        part = with_side(window, axis, int(stretch[0]), int(stretch[-1]) + 1)
        parts.append(read_beyond(read, part, shape, axes, boundaries))
    join = np.ma.concatenate if any(map(np.ma.isMaskedArray, parts)) else np.concatenate
    joined = parts[0] if len(parts) == 1 else join(parts, axis)
    block: Array = joined.take(np.searchsorted(needed, origins), axis)
    if not isinstance(boundary, str):
        block[(slice(None),) * axis + (origins != wanted,)] = boundary
    return block


def _origins(positions: Array, length: int, boundary: Boundary) -> Array:
    """The position inside the array that each one repeats."""
    if boundary == "wrap":
        return positions % length
    if boundary == "reflect":  # b a | a b
        turn = positions % (2 * length)
        return np.asarray(np.minimum(turn, 2 * length - 1 - turn))
    if boundary == "mirror" and length > 1:  # b | a b
        turn = positions % (2 * length - 2)
        return np.asarray(np.minimum(turn, 2 * length - 2 - turn))
    return np.asarray(positions.clip(0, length - 1))
