"""Read a Zarr array that needs a codec of your own, on workers that share half of the memory."""

import zlib

import numcodecs
import numpy as np
import zarr
from numcodecs.abc import Codec
from numcodecs.compat import ensure_bytes, ndarray_copy

import daskrig


class Steps(Codec):
    """Store 16-bit counts as the steps between neighbours, which compress better."""

    codec_id = "steps"

    def encode(self, buf):
        counts = np.frombuffer(ensure_bytes(buf), "<u2")
        return zlib.compress(np.diff(counts, prepend=np.uint16(0)).tobytes())

    def decode(self, buf, out=None):
        steps = np.frombuffer(zlib.decompress(buf), "<u2")
        return ndarray_copy(steps.cumsum(dtype="<u2"), out)


def register():
    numcodecs.register_codec(Steps)


def brightness(frame):
    return zarr.open_array("movie.zarr", mode="r")[frame].mean()


register()  # the driver writes the array, so it needs the codec too
frames = np.arange(16)
fading = 1000 * np.exp(-frames / 8)
movie = np.random.default_rng(0).poisson(fading[:, None, None], (16, 256, 256)).astype("<u2")
layout = {"shape": movie.shape, "chunks": (1, 256, 256), "dtype": movie.dtype, "zarr_format": 2}
zarr.open_array("movie.zarr", mode="w", compressor=Steps(), **layout)[:] = movie

with daskrig.Cluster("local", workers=2, memory="50%", setup=[register]) as cluster:
    curve = cluster.map(brightness, range(len(movie)))

print(f"The dye fades in {-1 / np.polyfit(frames, np.log(curve), 1)[0]:.2f} frames.")
