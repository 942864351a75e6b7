"""The parts of objects that lie in one tile, and what its neighbours need to know of them.

A function is right inside its tile, and may be wrong in the halo: a filter there lacks its own
neighbours. So a tile that is `careful` believes nothing that happens outside it. Where only the
halo joins two parts of a label they are two pieces, and are joined again if the neighbours agree.

Whether pixels that meet at a corner belong together is the function's choice. Each contact has a
*level*, the number of axes that it steps along, and each tile reports the highest level that its
labels rely on. The level above all of them is for labels whose parts don't touch at all.
"""

import itertools
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from daskrig._plain_data import PlainData
from daskrig._tiles.grid import Array, Grid, Shape, Tile, Window, lengths, tile_text, whole, widen
from daskrig._tiles.labels.graph import connect, distinct_pairs
from daskrig._tiles.results import Form, Layout, ResultError

EXTRA_EVIDENCE = 64  # labels that lie wholly inside a tile, and still show the function's level


class ReusedLabelsError(ResultError):
    """Each frame of an untiled axis numbers its objects from 1."""


class Packed(NamedTuple):
    """Numbers from 0 up, in the narrowest type."""

    dtype: str
    data: bytes

    @classmethod
    def of(cls, values: Array) -> "Packed":
        dtype = np.min_scalar_type(int(values.max(initial=0)))
        return cls(dtype.str, values.astype(dtype).tobytes())

    def values(self) -> Array:
        return np.frombuffer(self.data, self.dtype)


class Side(NamedTuple):
    """A face, edge or corner of a tile, as layers of one shape.

    The first layer has the pieces on the tile's last pixels. Each of the others has, for the
    neighbour's first pixels, the piece that would go on there at its level.
    """

    direction: Shape  # on the tiled axes
    shape: Shape
    levels: list[int]
    layers: Packed  # compressed, since sides wait in the driver for their neighbours

    def unpack(self) -> Array:
        values = np.frombuffer(zlib.decompress(self.layers.data), self.layers.dtype)
        return values.reshape(-1, *self.shape)


class Pieces(NamedTuple):
    """One tile. Its pieces are numbered from 1, in no order. Checkpoints hold this."""

    shape: Shape  # of the whole result
    dtype: str
    axes: Shape
    is_careful: bool
    level: int
    run_lengths: Packed  # in C order
    run_pieces: Packed
    firsts: Packed  # for each piece, its first position in the whole result
    sides: list[Side]
    joins: Packed  # rows of level, piece, piece
    distant: Packed  # rows of piece, and a position in another tile that has the same label

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, np.dtype(self.dtype), self.axes)


def only_labels(form: Form, results: list[Array | None], tile: Tile) -> tuple[Layout, Array]:
    """Check that the function returned labels."""
    layout = form.layouts[0] if form.layouts else None
    where = f"For {tile_text(tile)}, the function returned"
    if form.is_tuple or layout is None or layout.dtype.kind not in "iu" or results[0] is None:
        found = "a tuple" if form.is_tuple or layout is None else f"an array of {layout.dtype}"
        raise ResultError(
            f"{where} {found}, but labels=True needs one array of integers, such as "
            "`scipy.ndimage.label(mask)[0]`."
        )
    labels = results[0]
    if layout.dtype.kind == "i" and labels.min(initial=0) < 0:
        raise ResultError(f"{where} negative labels. Number objects from 1, in int32 or wider.")
    if layout.dtype.itemsize < 4 and labels.max(initial=0) == np.iinfo(layout.dtype).max:
        raise ResultError(
            f"{where} the last label that {layout.dtype} holds, so objects may share numbers. "
            "Return int32."
        )
    return layout, labels


def refuse_reused(labels: Array, axes: Shape, grid: Grid) -> None:
    """Equal numbers in two frames would be taken for one object. `grid` is the result's."""
    for axis in sorted(set(range(labels.ndim)) - set(axes)):
        frames = [frame for frame in np.moveaxis(labels, axis, 0) if frame.any()]
        restarts = len(frames) > 1 and all(counts_up(np.pad(each.ravel(), 1)) for each in frames)
        if restarts and is_beyond_halo(widest_gaps(labels, axes), grid):
            raise ReusedLabelsError(
                f"The function's labels start again from 1 in each frame along axis {axis}, so "
                "different objects share a number, and labels=True would join them. Add to each "
                "frame's labels the count of those before, or give scipy.ndimage.label the whole "
                "block and a `structure` that joins nothing along that axis."
            )


def counts_up(values: Array) -> bool:
    """Whether they are 0, 1, 2 and so on, with none left out."""
    if values.dtype.kind not in "iu":
        return False
    distinct = np.unique(values)
    return np.array_equal(distinct, np.arange(len(distinct)))


def is_beyond_halo(gaps: Shape, grid: Grid) -> bool:
    along = zip(gaps, grid.halo, grid.counts, strict=True)
    return any(gap > halo and count > 1 for gap, halo, count in along)


def outlines(labels: Array) -> Array:
    """What no numbering changes: the background, and where two objects touch along each axis."""
    marks = (labels != 0).astype(np.int32)
    for axis in range(labels.ndim):
        touch = differs_from_next(np.moveaxis(labels, axis, 0))
        np.moveaxis(marks, axis, 0)[1:] += touch * np.int32(2 << axis)
    return np.asarray(marks)


def differs_from_next(lines: Array) -> Array:
    """Where two objects touch along the first axis."""
    return np.asarray((lines[1:] != lines[:-1]) & (lines[1:] != 0) & (lines[:-1] != 0))


def widest_gaps(labels: Array, axes: Shape) -> Shape:
    """Along each axis, the longest step from one line that a label has to its next."""
    steps = []
    positions = np.nonzero(labels)
    owners = np.unique(labels[positions], return_inverse=True)[1]
    for axis in axes:
        owner, line, _ = distinct_pairs(owners, positions[axis])
        steps.append(int(np.diff(line)[np.diff(owner) == 0].max(initial=0)))
    return tuple(steps)


def level_of(labels: Array) -> int:
    """The level at which these labels hold together. 1 if they don't at any."""
    # A tile of one pixel, because the labels that are looked at are those in the halo.
    level = _split(_as_indices(labels), whole((1,) * labels.ndim)).level
    return level if level <= labels.ndim else 1


def _as_indices(labels: Array) -> Array:
    """The same objects, with numbers that can index a table."""
    if int(labels.max(initial=0)) > labels.size:
        ranks = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
        return np.asarray(ranks + labels.all())
    return labels.astype(np.int64) if labels.dtype == np.uint64 else labels


def cut_out(labels: Array, layout: Layout, tile: Tile, wraps: Shape, careful: bool) -> Pieces:
    """`labels` and `tile` are in the result's pixels, and `wraps` are axes of the result."""
    labels = _as_indices(labels)
    crop = widen(tile.crop, layout.axes, labels.shape)
    origin = [part.start for part in layout.window(tile.read)]
    split = _split(labels, crop) if careful and labels.size else _Split(labels[crop])
    flat = split.inside.ravel()
    starts = _run_starts(flat)
    values = flat[starts]
    is_inside = np.zeros(int(max(values.max(initial=0), labels.max(initial=0))) + 1, bool)
    is_inside[values] = True
    is_inside[0] = False
    count = int(is_inside.sum())
    # What lies only in the halo gets one number more, so that neighbours can see all that differs.
    numbers = np.where(is_inside, is_inside.cumsum(), count + 1)
    numbers[0] = 0
    pieces = numbers[values]

    firsts = np.full(count + 1, flat.size)
    np.minimum.at(firsts, pieces, starts)
    inside = np.unravel_index(firsts[1:], split.inside.shape) if count else np.empty((0, 0), int)
    corner = [part.start for part in layout.window(tile.write)]
    firsts = _positions(np.add(np.transpose(inside), corner), layout) if count else firsts[1:]

    joins = np.reshape(split.joins, (-1, 3)).astype(np.int64)
    joins[:, 1:] = numbers[joins[:, 1:]]
    distant = np.reshape(split.distant, (-1, 1 + labels.ndim)).astype(np.int64)
    distant[:, 1:] += origin
    for axis in wraps:
        distant[:, 1 + axis] %= layout.shape[axis]
    distant = distant[((distant[:, 1:] >= 0) & (distant[:, 1:] < layout.shape)).all(axis=1)]
    return Pieces(
        layout.shape,
        layout.dtype.str,
        layout.axes,
        careful,
        split.level,
        Packed.of(np.diff(starts, append=flat.size)),
        Packed.of(pieces),
        Packed.of(firsts),
        list(_sides(labels, split.inside, numbers, crop, layout.axes, careful)),
        Packed.of(joins),
        Packed.of(np.stack([numbers[distant[:, 0]], _positions(distant[:, 1:], layout)], 1)),
    )


def _positions(points: Array, layout: Layout) -> Array:
    steps = np.cumprod([1, *layout.shape[:0:-1]])[::-1]
    return np.asarray(points @ steps)


def _run_starts(flat: Array) -> Array:
    changes = np.ones(flat.shape, bool)
    np.not_equal(flat[1:], flat[:-1], out=changes[1:])
    return np.flatnonzero(changes)


def _sides(
    labels: Array, inside: Array, numbers: Array, crop: Window, axes: Shape, careful: bool
) -> Iterator[Side]:
    for direction in itertools.product((-1, 0, 1), repeat=len(axes)):
        last = [slice(None)] * labels.ndim
        beyond = list(crop)
        for axis, step in zip(axes, direction, strict=True):
            if step:
                last[axis] = slice(0, 1) if step < 0 else slice(-1, None)
                line = crop[axis].start - 1 if step < 0 else crop[axis].stop
                beyond[axis] = slice(line, line + 1) if line >= 0 else slice(0, 0)
        outside = labels[tuple(beyond)]
        if not any(direction) or not outside.size or not inside.size:
            continue
        own = numbers[inside[tuple(last)]]
        if careful:
            level = int(np.count_nonzero(direction))
            claims = list(_claims(own, labels[crop][tuple(last)], outside, level))
        else:
            claims = [(1, numbers[outside])]
        layers = Packed.of(np.stack([own, *(layer for _, layer in claims)]))
        layers = Packed(layers.dtype, zlib.compress(layers.data, 1))
        yield Side(direction, own.shape, [level for level, _ in claims], layers)


def _claims(own: Array, labels: Array, outside: Array, level: int) -> Iterator[tuple[int, Array]]:
    """Pieces go on into the pixels that they touch, unless the tile sees another object there."""
    straight = own * ((outside == labels) | (outside == 0))
    yield level, straight
    if not own.any():
        return
    for steps in itertools.product(*((-1, 0, 1) if n > 1 else (0,) for n in own.shape)):
        here = tuple(slice(max(0, k), n + min(0, k)) for k, n in zip(steps, own.shape, strict=True))
        there = tuple(
            slice(max(0, -k), n + min(0, -k)) for k, n in zip(steps, own.shape, strict=True)
        )
        goes_on = (outside[there] == labels[here]) | (outside[there] == 0)
        layer = np.zeros_like(own)
        layer[there] = own[here] * (goes_on & (own[here] != straight[there]))
        if layer.any():
            yield level + int(np.count_nonzero(steps)), layer


class _Split(PlainData):
    inside: Array  # the tile without its halo, with another value for each piece
    level: int = 1
    joins: Array | tuple[()] = ()  # rows of level, value, value
    distant: Array | tuple[()] = ()  # rows of value, and a point of the block


def _split(labels: Array, crop: Window) -> _Split:
    """Take apart the labels that only the halo holds together. The graph's nodes are runs."""
    # A frame of background gives every pixel all its neighbours.
    framed = np.pad(labels, 1)
    inner = tuple(slice(part.start + 1, part.stop + 1) for part in crop)
    is_inside = np.zeros(framed.shape, bool)
    is_inside[inner] = True
    flat = framed.ravel()
    changes = np.ones(flat.shape, bool)
    changes[1:] = (flat[1:] != flat[:-1]) | (is_inside.ravel()[1:] != is_inside.ravel()[:-1])
    starts = np.flatnonzero(changes)
    values = flat[starts]
    inside = is_inside.ravel()[starts]
    runs = np.arange(len(starts))

    is_doubtful = np.zeros(int(values.max()) + 1, bool)
    is_doubtful[values[~inside]] = True
    is_doubtful[:EXTRA_EVIDENCE] = True
    for axis in range(labels.ndim):
        is_doubtful[labels[crop].take([0, -1], axis)] = True
    is_doubtful[0] = False
    doubtful = np.flatnonzero(is_doubtful[values])
    # For each label, its first run inside the tile, if it has one.
    leaders = np.full(len(is_doubtful), len(runs))
    np.minimum.at(leaders, values[inside], runs[inside])
    contacts = _contacts(framed, starts, doubtful)

    def within_tile(first: Array, second: Array) -> tuple[Array, Array]:
        both = inside[first] & inside[second]
        return first[both], second[both]

    pieces = np.where(is_doubtful[values] | ~inside, runs, leaders[values])
    wholes = runs
    level = 0
    is_whole = False
    while not is_whole and level < labels.ndim:
        level += 1
        pieces = connect(pieces, *within_tile(*contacts[level]))
        wholes = connect(wholes, *contacts[level])
        heads = values[doubtful[wholes[doubtful] == doubtful]]
        is_whole = len(np.unique(heads)) == len(heads)

    members = doubtful[inside[doubtful]]
    contacts[labels.ndim + 1] = members, leaders[values[members]]
    distant = np.empty((0, 1 + labels.ndim), int)
    if not is_whole:
        level += 1
        apart = np.setdiff1d(wholes[doubtful], wholes[members])
        apart = apart[leaders[values[apart]] < len(runs)]
        points = np.transpose(np.unravel_index(starts[apart], framed.shape)) - 1
        pieces = connect(pieces, *contacts[level])
        distant = np.column_stack([pieces[leaders[values[apart]]] + 1, points])
    joins = [np.empty((0, 3), int)]
    for higher in range(level + 1, labels.ndim + 2):
        first, second = (pieces[each] + 1 for each in within_tile(*contacts[higher]))
        first, second, _ = distinct_pairs(first[first != second], second[first != second])
        joins.append(np.column_stack([np.full(len(first), higher), first, second]))
    numbered = np.where(values != 0, pieces + 1, 0)[inside]
    filled = np.repeat(numbered, np.diff(starts, append=flat.size)[inside])
    return _Split(filled.reshape(lengths(crop)), level, np.concatenate(joins), distant)


def _contacts(framed: Array, starts: Array, chosen: Array) -> dict[int, tuple[Array, Array]]:
    """For each level, the pairs of runs that touch and have one label.

    If two runs touch, the one that starts later does so with its first pixel.
    """
    flat = framed.ravel()
    origins = starts[chosen]
    values = flat[origins]
    strides = np.cumprod([1, *framed.shape[:0:-1]])[::-1]
    found: dict[int, list[Array]] = {}
    for steps in itertools.product(*[(-1, 0, 1)] * (framed.ndim - 1), (-1, 0)):
        if any(steps):
            beside = origins + int(strides @ steps)
            same = flat[beside] == values
            others = starts.searchsorted(beside[same], "right") - 1
            pairs = np.stack([chosen[same], others])
            found.setdefault(int(np.count_nonzero(steps)), []).append(pairs)
    return {level: tuple(np.hstack(pairs)) for level, pairs in found.items()}
