"""The grid's arithmetic, checked against NumPy's own slicing."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from daskrig._tiles.grid import (
    Grid,
    indices_of,
    lengths,
    middle,
    overlap,
    pick,
    slabs,
    tile_text,
    widen,
    with_side,
)

GRIDS = [
    Grid((7,), (3,), (1,)),
    Grid((2,), (5,), (4,)),
    Grid((6, 9), (3, 2), (0, 1)),
    Grid((12, 5), (2, 4), (2, 0)),
    Grid((3, 7, 4), (1, 3, 2), (0, 2, 1)),
]


def tiles_of(grid):
    return [grid.tile(index) for index in range(len(grid))]


def covered(shape, *windows):
    mask = np.zeros(shape, bool)
    for window in windows:
        mask[window] = True
    return mask


@pytest.mark.parametrize("grid", GRIDS)
def test_tiles_are_counted_in_c_order_and_read_their_halo_as_far_as_the_edge(grid):
    starts = (range(0, n, step) for n, step in zip(grid.extent, grid.size, strict=True))
    corners = list(itertools.product(*starts))
    array = np.arange(math.prod(grid.extent)).reshape(grid.extent)
    assert len(grid) == len(corners)
    for index, corner in enumerate(corners):
        tile = grid.tile(index)
        assert tile.index == index
        for axis, start in enumerate(corner):
            places = range(grid.extent[axis])
            own = places[start : start + grid.size[axis]]
            near = [at for at in places if min(abs(at - one) for one in own) <= grid.halo[axis]]
            assert list(range(tile.write[axis].start, tile.write[axis].stop)) == list(own)
            assert list(range(tile.read[axis].start, tile.read[axis].stop)) == near
        assert np.array_equal(array[tile.read][tile.crop], array[tile.write])


def test_an_empty_array_has_one_empty_tile():
    (tile,) = tiles_of(Grid((0, 3), (4, 4), (1, 1)))
    assert lengths(tile.write) == (0, 3)


def test_tiles_can_be_kept_in_a_set():
    grid = GRIDS[2]
    assert len({*tiles_of(grid), *tiles_of(grid)}) == len(grid)


@pytest.mark.parametrize("grid", GRIDS)
def test_what_later_tiles_read_is_kept_and_nothing_else(grid):
    tiles = tiles_of(grid)
    for tile in tiles:
        later = (other.read for other in tiles[tile.index + 1 :])
        assert np.array_equal(covered(grid.extent, *grid.after(tile)), covered(grid.extent, *later))


@pytest.mark.parametrize("grid", GRIDS)
def test_a_window_is_traced_to_the_tiles_that_wrote_it(grid):
    writers = np.zeros(grid.extent, int)
    for tile in tiles_of(grid):
        writers[tile.write] = tile.index
    for tile in tiles_of(grid):
        assert list(grid.touching(tile.read)) == np.unique(writers[tile.read]).tolist()


def test_tiles_count_as_aligned_only_if_no_two_write_to_one_chunk():
    for extent, size, chunk in itertools.product(range(1, 8), repeat=3):
        written = {(at // chunk, at // size) for at in range(extent)}
        unshared = len(written) == len(dict(written))
        assert Grid((4, extent), (2, size), (0, 0)).aligned_with((2, chunk)) == unshared


@pytest.mark.parametrize("grid", GRIDS)
def test_a_point_is_traced_to_its_tile(grid):
    for spot in np.ndindex(grid.extent):
        assert covered(grid.extent, grid.tile_at(spot).write)[spot]


@pytest.mark.parametrize("boundary", ["wrap", "reflect", 0])
def test_a_halo_passes_the_edge_only_where_there_is_a_boundary(boundary):
    grid = Grid((4, 4), (3, 3), (2, 2), (None, boundary))
    assert grid.tile(0).read == (slice(0, 4), slice(-2, 5))
    assert grid.tile(3).read == (slice(1, 4), slice(1, 6))
    assert grid.block == (4, 7)
    assert [grid.wraps(axis) for axis in (0, 1)] == [False, boundary == "wrap"]
    assert not Grid((0, 4), (1, 4), (2, 2), (None, boundary)).is_padded(1)


def test_a_trial_has_its_halo_only_within_its_own_window():
    tile = Grid((20,), (5,), (3,)).around((slice(8, 10),), 7, (slice(6, 15),))
    assert (tile.index, tile.read, tile.crop) == (7, (slice(6, 13),), (slice(2, 4),))


@pytest.mark.parametrize("scale", list(map(Fraction, ["1/2", "1/3", "3", "2/3", "3/2"])))
@pytest.mark.parametrize("length", [12, 13, 14, 17])
@pytest.mark.parametrize("boundary", [(), ("wrap",)])
def test_scaled_tiles_cover_the_result_whether_it_keeps_the_rest_or_not(scale, length, boundary):
    grid = Grid((length,), (6,), (6,), boundary, (scale,))
    roundings = {math.ceil(length * scale): math.ceil, int(length * scale): math.floor}
    assert grid.result_extents() == [(n,) for n in roundings]
    for n, rounded in roundings.items():
        scaled = [grid.scaled_tile(tile, (n,)) for tile in tiles_of(grid)]
        for tile, source in zip(scaled, tiles_of(grid), strict=True):
            assert tile.index == source.index
            assert lengths(tile.read) == (rounded(lengths(source.read)[0] * scale),)
        giving = [tile for tile in scaled if all(lengths(tile.write))]
        theirs = tiles_of(grid.of_result((n,)))
        assert [(t.write, t.crop, t.read[0].start) for t in giving] == [
            (t.write, t.crop, t.read[0].start) for t in theirs
        ]
        kept = np.arange(len(grid)) != 1
        wanted = [tile.index for tile in giving if tile.index != 1]
        assert indices_of(grid.giving_pixels(kept, (n,))) == wanted
        assert np.array_equal(grid.giving_pixels(kept, None), kept)


def test_without_a_scale_a_result_has_the_sources_tiles():
    grid = GRIDS[2]
    assert grid.result_extents() == [grid.extent]
    assert grid.of_result(grid.extent) == grid
    assert grid.scaled_tile(grid.tile(3), grid.extent) == grid.tile(3)
    assert indices_of(np.ones(grid.counts, bool)) == range(len(grid))


def test_a_window_is_widened_to_give_whole_pixels_of_the_result():
    grid = Grid((20, 20), (6, 6), (0, 0), scale=(Fraction(2, 3), Fraction(4)))
    assert grid.snapped((slice(4, 7), slice(4, 7))) == (slice(3, 9), slice(4, 7))
    assert grid.snapped((slice(6, 19), slice(0, 20))) == (slice(6, 20), slice(0, 20))


def test_one_side_of_a_window_or_shape_can_be_changed_or_picked():
    window = (slice(0, 1), slice(2, 3), slice(4, 5))
    assert with_side(window, 1, 7, 9) == (slice(0, 1), slice(7, 9), slice(4, 5))
    assert pick((5, 6, 7), (2, 0)) == (7, 5)


def test_windows_overlap_in_what_both_cover():
    windows = [(slice(a, b),) for a, b in itertools.combinations(range(5), 2)]
    for first, second in itertools.product(windows, repeat=2):
        both = covered(5, first) & covered(5, second)
        assert np.array_equal(covered(5, overlap(first, second)), both)
        assert lengths(overlap(first, second)) == (both.sum(),)


def test_the_middle_of_a_window_lies_inside_it():
    assert middle((slice(4, 5), slice(10, 15), slice(2, 6))) == (4, 12, 4)


def test_axes_that_are_not_tiled_are_taken_whole():
    array = np.arange(60).reshape(3, 4, 5)
    window = widen((slice(1, 2), slice(2, 4)), (0, 2), array.shape)
    assert np.array_equal(array[window], array[1:2, :, 2:4])
    assert lengths(window) == (1, 4, 2)


@pytest.mark.parametrize(
    ("shape", "chunks", "elements", "slab"),
    [
        ((10, 6), None, 20, (3, 6)),
        ((10, 6), None, 4, (1, 4)),
        ((10, 6), None, 0, (1, 1)),
        ((10, 6), None, 1000, (10, 6)),
        ((10, 1), None, 4, (4, 1)),
        ((10, 9), (2, 2), 13, (2, 6)),
        ((10, 9), (4, 4), 1, (4, 4)),
        ((2, 30), (100, 3), 12, (2, 6)),
    ],
)
def test_an_array_is_gone_through_in_long_rows_of_whole_chunks_that_fit_the_budget(
    shape, chunks, elements, slab
):
    windows = list(slabs(shape, chunks, elements))
    assert lengths(windows[0]) == slab
    assert covered(shape, *windows).all()
    assert sum(math.prod(lengths(window)) for window in windows) == math.prod(shape)


def test_an_empty_array_has_no_slabs():
    assert list(slabs((4, 0), None, 10)) == []


def test_a_message_names_a_tile_by_the_slice_that_it_writes():
    assert tile_text(Grid((6, 9), (3, 2), (1, 1)).tile(6)) == "tile 6 [3:6, 2:4]"
