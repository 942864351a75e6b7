"""Whether two results differ by more than rounding explains."""

import math

import numpy as np

from daskrig._tiles.grid import Array, Shape, Window

ROUNDING_STEPS = 32
NOISE_FACTOR = 16
CANCELLATION = 1e-6  # of the result, which a variance from running sums may lose in float64
NODATA_FROM = 1e30  # larger values mark missing data, and say nothing of the data's scale
FEW_VALUES = 16


def unequal(first: Array, second: Array) -> Array:
    """NaN equals NaN."""
    return np.asarray((first != second) & ((first == first) | (second == second)))


def far_from_cuts(piece: Window, extent: Shape, axes: Shape, ndim: int) -> Array:
    """Which values of a piece lie in the half that is farthest from where it was cut out."""
    far = np.ones([1] * ndim, bool)
    for part, length, axis in zip(piece, extent, axes, strict=True):
        positions = np.arange(part.start, part.stop) + 0.5
        cuts = [edge for edge in (part.start, part.stop) if 0 < edge < length]
        if cuts:
            distance = np.min([np.abs(positions - cut) for cut in cuts], axis=0)
            shape = [len(positions) if other == axis else 1 for other in range(ndim)]
            far = far & (distance > max(1, distance.max() / 2)).reshape(shape)
    return far


def _noise(expected: Array, tiled: Array, where: Array) -> float:
    """The largest difference there, without a common factor and offset.

    Those come from using the whole block, as in `b / b.max()`, and not from rounding.
    """
    where = where & np.isfinite(expected) & (np.abs(expected) < np.float64(NODATA_FROM))
    values = expected[where].astype(np.result_type(expected, np.float64))
    gap = tiled[where] - values
    if gap.size > FEW_VALUES:
        values -= values.mean()
        gap -= gap.mean()
        if spread := np.vdot(values, values):
            gap -= values * (np.vdot(values, gap) / spread)
    return float(np.max(np.abs(gap), initial=0))


def difference(
    expected: Array, tiled: Array, far: Array, input_step: float, around: Array | None = None
) -> str | None:
    """Describe how two results differ, unless it is only by rounding.

    Running sums and FFTs round differently everywhere, but a short halo shows only at the seams.
    So a small difference passes if the values far from the seams are about as noisy. Rounding
    goes by the largest values `around`, of which `expected` is a part.
    """
    with np.errstate(all="ignore"):
        wrong = unequal(expected, tiled)
        if expected.dtype.kind not in "fc":
            return f"{wrong.sum():,} of {wrong.size:,} values differ" if wrong.any() else None
        gap = np.where(wrong, np.abs(expected - tiled), 0)
        size = np.nan_to_num(np.abs(expected), nan=0, posinf=0)
        step = float(np.finfo(expected.dtype).eps)
        single = expected.astype("complex64" if expected.dtype.kind == "c" else "float32")
        if input_step > step and np.array_equal(single, expected, equal_nan=True):
            step = max(step, float(np.finfo(single.dtype).eps))  # it was only widened at the end
        sizes = size if around is None else np.abs(around)
        scale = float(np.max(sizes, where=sizes < np.float64(NODATA_FROM), initial=0))
        noise = _noise(expected, tiled, far & np.isfinite(gap)) if wrong.any() else 0.0
        most = max(math.sqrt(max(step, input_step)), CANCELLATION)
        allowed = min(NOISE_FACTOR * noise, most * scale)
        allowed = max(allowed, ROUNDING_STEPS * step * scale)
        wrong = ~((gap <= allowed) | (gap <= ROUNDING_STEPS * step * size))
    if not wrong.any():
        return None
    largest = float(gap[wrong].max())
    by = f"by up to {largest:.3g}" if math.isfinite(largest) else "some by being NaN or infinite"
    return f"{wrong.sum():,} of {wrong.size:,} values differ, {by} (the values reach {scale:.3g})"
