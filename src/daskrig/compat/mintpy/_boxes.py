"""Boxes, which are `[x0, y0, x1, y1]`: cutting them up, and putting the pieces together."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from daskrig._errors import DaskrigError
from daskrig._units import count_text

Box = Sequence[int]

_LEAST_STEP = 10
_LEAST_PIECE = 5


def split_box2sub_boxes(
    box: Box, num_split: int, dimension: str = "x", print_msg: bool = False
) -> tuple[list[Box], int]:
    """Cut a box into at most `num_split` strips along `"x"` or `"y"`, and count them.

    >>> split_box2sub_boxes([0, 0, 30, 8], 2)
    ([[0, 0, 15, 8], [15, 0, 30, 8]], 2)
    """
    if num_split <= 1:
        return [box], 1
    x0, y0, x1, y1 = box
    along_y = dimension == "y"
    start, stop = (y0, y1) if along_y else (x0, x1)
    step = max(math.ceil((stop - start) / num_split), _LEAST_STEP)
    least = max(_LEAST_PIECE, step / 20)
    cuts = [cut for cut in range(start + step, stop, step) if stop - cut >= least]
    boxes: list[Box] = [
        [x0, low, x1, high] if along_y else [low, y0, high, y1]
        for low, high in pairwise([start, *cuts, stop])
    ]
    if print_msg:
        print(f"{count_text(len(boxes), 'strip')} along {dimension}, every {step} pixels")
    return boxes, len(boxes)


def place(returned: Sequence[Any], results: Sequence[Any], parent: Box) -> None:
    """Copy one piece's arrays, which its box follows, into those of the parent box."""
    if not isinstance(returned, tuple | list) or len(returned) != len(results) + 1:
        got = len(returned) if isinstance(returned, tuple | list) else type(returned).__name__
        raise DaskrigError(
            f"`func` must return {len(results) + 1} values, not {got}: an array or None for each "
            "of `results`, then its box."
        )
    *pieces, (x0, y0, x1, y1) = returned
    left, top, right, bottom = parent
    if not (left <= x0 <= x1 <= right and top <= y0 <= y1 <= bottom):
        raise DaskrigError(
            f"`func` returned the box {[x0, y0, x1, y1]}, which is outside {list(parent)}. "
            "Return the box that it was given."
        )
    for whole, piece in zip(results, pieces, strict=True):
        if whole is not None and piece is not None:
            whole[..., y0 - top : y1 - top, x0 - left : x1 - left] = piece
