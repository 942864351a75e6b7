"""Joining the tiles' pieces into objects, and numbering those."""

from collections.abc import Callable

import numpy as np

from daskrig._tiles.grid import Array, Grid, Shape, lengths
from daskrig._tiles.labels.graph import connect, distinct_pairs
from daskrig._tiles.labels.pieces import Pieces, Side, differs_from_next
from daskrig._tiles.results import Layout


class HaloMisleadsError(Exception):
    """A tile that wasn't careful saw something else in its halo than the neighbour has there."""


class Objects:
    """Takes tiles in any order. It keeps a row for each piece and link, and unmatched sides.

    A piece is known by its tile's index in the upper half of 64 bits, and its number in the lower.
    """

    def __init__(self, grid: Grid, kept: Array) -> None:
        self._grid = grid
        self._kept = kept
        self._level = 1
        self._firsts: dict[int, Array] = {}
        self._links: dict[int, list[Array]] = {}  # by level, rows of two pieces
        self._distant: list[Array] = []
        self._corners: list[Array] = []  # rows of two pieces, and a point where their corners meet
        self._waiting: dict[tuple[int, Shape], tuple[Side, bool]] = {}

    def add(self, index: int, tile: Pieces) -> None:
        self._level = max(self._level, tile.level)
        self._firsts[index] = tile.firsts.values()
        joins = tile.joins.values().reshape(-1, 3)
        for level in np.unique(joins[:, 0]).tolist():
            self._link(level, index, index, *joins[joins[:, 0] == level, 1:].T)
        if len(distant := tile.distant.values().reshape(-1, 2).astype(np.int64)):
            self._distant.append(distant + np.array([index << 32, 0]))
        for side in tile.sides:
            if (other := self._neighbour(index, side.direction)) is None:
                continue
            facing = self._waiting.pop((other, tuple(-step for step in side.direction)), None)
            if facing is None:
                self._waiting[index, side.direction] = side, tile.is_careful
            else:
                self._match(tile.layout, (index, side, tile.is_careful), (other, *facing))

    def number(
        self, load: Callable[[int], Pieces], level_at: Callable[[Shape], int]
    ) -> tuple[int, Callable[[int], Array]]:
        """The number of objects, and for a tile's index the numbers of its pieces from 0 on.

        Objects are counted in the order of their first pixels, so tiling doesn't show in them.
        `level_at` asks the function for its level near a point. That costs a call, so it is
        done only where a higher level than the tiles showed would join two objects.
        """
        layout = load(next(iter(self._firsts))).layout
        counts = np.zeros(len(self._grid) + 1, np.int64)
        for index, each in self._firsts.items():
            counts[index + 1] = len(each)
        offsets = counts.cumsum()
        parts = [self._firsts.pop(index) for index in sorted(self._firsts)]
        firsts = np.concatenate([np.empty(0, np.uint8), *parts])
        del parts
        # Nodes are ranked by their first pixels, so the lowest of an object is its start.
        ranks = np.empty(len(firsts), np.int64)
        ranks[firsts.argsort()] = np.arange(len(firsts))

        def edges(links: list[Array]) -> Array:
            pieces = np.concatenate([np.empty((0, 2), np.int64), *links])
            return np.asarray(ranks[offsets[pieces >> 32] + (pieces & 0xFFFFFFFF) - 1].T)

        def links(above: int, up_to: int) -> list[Array]:
            return [rows for n in self._links if above < n <= up_to for rows in self._links[n]]

        certain = edges(links(0, self._level) + self._reach_distant(load))
        roots = connect(np.arange(len(firsts)), *certain)
        first, second = roots[edges(links(self._level, len(layout.shape)))]
        if len(undecided := first[first != second]):
            start = np.unravel_index(firsts[ranks == undecided.min()][0], layout.shape)
            corners = np.concatenate([np.empty((0, 2 + len(layout.axes)), int), *self._corners])
            apart = corners[np.not_equal(*roots[edges([corners[:, :2]])]), 2:]
            # The lowest, so that the order in which tiles finished doesn't show.
            point = min(apart.tolist(), default=[int(start[axis]) for axis in layout.axes])
            level = level_at(tuple(point))
            roots = connect(roots, *edges(links(self._level, level)))
        is_root = roots == np.arange(len(roots))
        numbers = is_root.cumsum()[roots[ranks]]
        return int(is_root.sum()), lambda n: np.append(0, numbers[offsets[n] : offsets[n + 1]])

    def _neighbour(self, index: int, direction: Shape) -> int | None:
        counts = self._kept.shape
        position = []
        for axis, at in enumerate(np.unravel_index(index, counts)):
            at += direction[axis]
            if not (0 <= at < counts[axis] or self._grid.wraps(axis)):
                return None
            position.append(at % counts[axis])
        return int(np.ravel_multi_index(position, counts)) if self._kept[tuple(position)] else None

    def _match(self, layout: Layout, *tiles: tuple[int, Side, bool]) -> None:
        layers = [side.unpack() for _, side, _ in tiles]
        if not any(each.any() for each in layers):
            return
        found: dict[int, list[Array]] = {}
        for number, (_, side, is_careful) in enumerate(tiles):
            theirs = layers[1 - number]
            is_object = theirs[0] != 0
            claims = list(layers[number][1:])
            if is_careful:  # Straight across the seam, either tile may know better.
                claims[0] = claims[0] * (theirs[1] != 0)
            elif ((claims[0] != 0) != is_object).any():
                raise HaloMisleadsError
            count = len(self._firsts[tiles[number][0]])
            for level, claim in zip(side.levels, claims, strict=True):
                shared = is_object & (claim != 0) & (claim <= count)
                pairs = np.stack([claim[shared], theirs[0][shared]]).astype(np.int64)
                found.setdefault(level, []).append(pairs[:: -1 if number else 1])
                if level > self._level and shared.any():
                    ends = pairs.T + np.array([tiles[number][0], tiles[1 - number][0]]) * 2**32
                    points = self._points(layout, tiles[number][0], side, shared)
                    self._corners.append(np.hstack([ends, points]))
        links = {level: distinct_pairs(*np.hstack(pairs)) for level, pairs in found.items()}
        touching = [_touching(each[0]) for each in layers]
        for level, (first, second, _) in links.items():
            sound = ~_outvoted(first, second, links, touching)
            self._link(level, tiles[0][0], tiles[1][0], first[sound], second[sound])

    def _points(self, layout: Layout, index: int, side: Side, chosen: Array) -> Array:
        """Where pixels of a tile's side lie on the result's tiled axes."""
        write = self._grid.scaled(self._grid.tile(index).write, layout.extent)
        along = zip(write, side.direction, strict=True)
        origin = [part.stop - 1 if step > 0 else part.start for part, step in along]
        return np.asarray(np.argwhere(chosen)[:, layout.axes] + origin)

    def _link(self, level: int, tile: int, other: int, first: Array, second: Array) -> None:
        if len(first):
            rows = np.column_stack([first, second]) + np.array([tile << 32, other << 32])
            self._links.setdefault(level, []).append(rows.astype(np.int64))

    def _reach_distant(self, load: Callable[[int], Pieces]) -> list[Array]:
        """Links to the parts of a label that lie in a tile's halo, and touch nothing of its own."""
        if not self._distant:
            return []
        pieces, positions = np.concatenate(self._distant).T
        layout = load(int(pieces[0] >> 32)).layout
        points = np.transpose(np.unravel_index(positions, layout.shape))
        size = self._grid.of_result(layout.extent).size
        owners = np.ravel_multi_index(tuple((points[:, layout.axes] // size).T), self._kept.shape)
        order = owners.argsort()
        links = []
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            if not self._kept.flat[owner := int(owners[rows[0]])]:
                continue
            tile = load(owner)
            window = layout.window(self._grid.scaled(self._grid.tile(owner).write, layout.extent))
            inside = points[rows] - [part.start for part in window]
            flat = np.ravel_multi_index(tuple(inside.T), lengths(window))
            runs = tile.run_lengths.values().cumsum(dtype=np.int64).searchsorted(flat, "right")
            theirs = tile.run_pieces.values()[runs].astype(np.int64)
            links.append(np.column_stack([pieces[rows], theirs + (owner << 32)])[theirs != 0])
        return links


def _touching(pieces: Array) -> dict[int, set[int]]:
    """The pieces that share a face, which the function therefore means to keep apart."""
    found: dict[int, set[int]] = {}
    for axis in np.flatnonzero(np.array(pieces.shape) > 1):
        lines = np.moveaxis(pieces, axis, 0)
        touch = differs_from_next(lines)
        for a, b in zip(lines[1:][touch].tolist(), lines[:-1][touch].tolist(), strict=True):
            found.setdefault(a, set()).add(b)
            found.setdefault(b, set()).add(a)
    return found


def _outvoted(
    first: Array,
    second: Array,
    links: dict[int, tuple[Array, Array, Array]],
    touching: list[dict[int, set[int]]],
) -> Array:
    """Two tiles may draw the line between touching objects differently. The larger overlap wins."""
    if not any(touching):
        return np.zeros(len(first), bool)
    votes: dict[tuple[int, int], int] = {}
    for rows in links.values():
        for a, b, count in np.transpose(rows).tolist():
            votes[a, b] = votes.get((a, b), 0) + count

    def loses(a: int, b: int) -> bool:
        rivals = [(other, b) for other in touching[0].get(a, ())]
        rivals += [(a, other) for other in touching[1].get(b, ())]
        return any((votes.get(rival, 0), rival) > (votes[a, b], (a, b)) for rival in rivals)

    return np.array(list(map(loses, first.tolist(), second.tolist())), bool)
