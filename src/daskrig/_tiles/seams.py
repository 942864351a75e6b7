"""`check_seams`: computing a window whole and in pieces, to see whether the halo is enough."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.grid import Grid, Tile, Window, lengths, widen, window_text, within
from daskrig._tiles.results import Array, Layout
from daskrig._tiles.work import Work

CORNERS = 5
ROUNDING_STEPS = 32
NOISE_FACTOR = 16
NODATA_FROM = 1e30  # larger values mark missing data, and say nothing of the data's scale
_SPREAD = (math.sqrt(2), math.sqrt(3), math.sqrt(5), math.sqrt(7))


def corners(grid: Grid) -> list[int]:
    """A few tiles, spread over the array, whose first corner lies on every seam there is."""
    if len(grid) == 1:
        return []
    found: dict[int, None] = {}
    for step in range(4 * CORNERS):
        index = 0
        for count, stride in zip(grid.counts, itertools.cycle(_SPREAD)):
            index = index * count + (count > 1) + int((0.5 + step * stride) % 1 * (count - 1))
        found[index] = None
    return list(found)[:CORNERS]


@dataclass(frozen=True)
class SeamCheck(Work):
    """Each item is a window around a tile's first corner. It returns what differs, or None."""

    def tile(self, index: int) -> Tile:
        window = []
        corner = self.grid.tile(index).write
        for part, step, n in zip(corner, self.grid.size, self.grid.extent, strict=True):
            reach = max(1, step // 2)
            window.append(
                slice(part.start - reach, min(n, part.start + reach)) if part.start else part
            )
        return self.grid.around(tuple(window), index)

    def process(self, tile: Tile, blocks: list[Array]) -> str | None:
        form, results = self._part(tile, tile, blocks)
        # The function may use the same buffer again.
        expected = [None if result is None else result.copy() for result in results]
        pieced = [None if result is None else np.empty_like(result) for result in results]
        seams = [part.start for part in self.grid.tile(tile.index).write]
        sides = [
            [slice(part.start, seam), slice(seam, part.stop)] if seam else [part]
            for part, seam in zip(tile.write, seams, strict=True)
        ]
        for window in itertools.product(*sides):
            piece = self.grid.around(window, next(self.grid.touching(window), 0))
            piece_form, results = self._part(piece, tile, blocks)
            if piece_form != form:
                return f"it returns part of {form} for one window, and of {piece_form} for another"
            for layout, target, result in zip(form.layouts, pieced, results, strict=True):
                if layout is not None and target is not None:
                    target[widen(within(window, tile.write), layout.axes, target.shape)] = result
        steps = [np.finfo(block.dtype).eps for block in blocks if block.dtype.kind in "fc"]
        for layout, whole, parts in zip(form.layouts, expected, pieced, strict=True):
            if layout is not None and whole is not None and parts is not None:
                far = _far_from(seams, tile.write, layout)
                if text := difference(whole, parts, far, float(max(steps, default=0))):
                    return f"in the window {window_text(tile.write)}, {text}"
        return None

    def _part(self, piece: Tile, tile: Tile, blocks: list[Array]) -> Any:
        window = within(piece.read, tile.read)
        cut = zip(blocks, self.inputs, strict=True)
        return self.compute(
            piece, [block[widen(window, source.axes, block.shape)].copy() for block, source in cut]
        )


def _far_from(seams: list[int], window: Window, layout: Layout) -> Array:
    """Which values of a window lie in its outer half."""
    far = np.ones([1] * len(layout.shape), bool)
    for seam, part, length, axis in zip(seams, window, lengths(window), layout.axes, strict=True):
        if seam:
            distance = np.abs(np.arange(part.start, part.stop) + 0.5 - seam)
            shape = [length if other == axis else 1 for other in range(far.ndim)]
            far = far & (distance > max(1, (seam - part.start) / 2)).reshape(shape)
    return far


def difference(whole: Array, parts: Array, far: Array, input_step: float) -> str | None:
    """Describe how two results differ, unless it is only by rounding.

    Running sums and FFTs round differently everywhere, but a short halo shows only at the seams.
    So a small difference passes if the values far from the seams are about as noisy.
    """
    with np.errstate(all="ignore"):
        wrong = (whole != parts) & ~((whole != whole) & (parts != parts))
        if whole.dtype.kind not in "fc":
            return f"{wrong.sum():,} of {wrong.size:,} values differ" if wrong.any() else None
        gap = np.where(wrong, np.abs(whole - parts), 0)
        size = np.nan_to_num(np.abs(whole), nan=0, posinf=0)
        step = float(np.finfo(whole.dtype).eps)
        single = whole.astype("complex64" if whole.dtype.kind == "c" else "float32")
        if input_step > step and np.array_equal(single, whole, equal_nan=True):
            step = max(step, float(np.finfo(single.dtype).eps))  # it was only widened at the end
        scale = float(np.max(size, where=size < np.float64(NODATA_FROM), initial=0))
        noise = float(np.max(gap, where=far & np.isfinite(gap), initial=0))
        allowed = min(NOISE_FACTOR * noise, math.sqrt(max(step, input_step)) * scale)
        allowed = max(allowed, ROUNDING_STEPS * step * scale)
        wrong = ~((gap <= allowed) | (gap <= ROUNDING_STEPS * step * size))
    if not wrong.any():
        return None
    largest = float(gap[wrong].max())
    by = f"by up to {largest:.3g}" if math.isfinite(largest) else "some by being NaN or infinite"
    return f"{wrong.sum():,} of {wrong.size:,} values differ, {by} (the values reach {scale:.3g})"


def seam_error(name: str, grid: Grid, evidence: str) -> ConfigError:
    halo = grid.halo[0] if len(set(grid.halo)) == 1 else grid.halo
    return ConfigError(
        f"Tiling changes the result of {name}: {evidence}.\n"
        f"  Either the halo is too small (halo={halo}), or the function isn't local. Raise `halo` "
        "to the distance from which it reads. If it uses anything of the whole block, such as "
        "its mean, compute that first and bind it with functools.partial."
    )
