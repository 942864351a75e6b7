"""Connected components in NumPy alone, because SciPy is no dependency."""

import numpy as np

from daskrig._tiles.grid import Array


def connect(roots: Array, first: Array, second: Array) -> Array:
    """Add edges. For each node, `roots` and the result hold the lowest node of its component."""
    roots = roots.copy()
    while True:
        first = roots[first]
        second = roots[second]
        apart = first != second
        if not apart.any():
            return roots
        first = first[apart]
        second = second[apart]
        # Only a node's lowest edge takes effect. The others wait for the next round.
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher


def distinct_pairs(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """Each pair of numbers below 2**31 once, with its count."""
    codes, counts = np.unique(first.astype(np.int64) << 32 | second, return_counts=True)
    return codes >> 32, codes & 0xFFFFFFFF, counts
