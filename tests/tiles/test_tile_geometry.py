import math
from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskrig import ConfigError
from daskrig._tiles.formats.npy import RawFile
from daskrig._tiles.grid import Grid, lengths
from daskrig._tiles.paths import locate
from daskrig._tiles.planning.lanes import Lanes, walk
from daskrig._tiles.planning.sizing import MIB, Capacity, Footprint, choose_size
from daskrig._tiles.seams import rounding, windows
from daskrig._tiles.worker.cache import ChunkCache
from daskrig._tiles.worker.work import WORKING_COPIES


@st.composite
def grids(draw, most=12):
    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(count))

    count = draw(st.integers(1, 3))
    return Grid(each(0, most), each(1, most), each(0, most))


@given(grids())
def test_every_position_is_written_by_exactly_one_tile(grid):
    writes = np.zeros(grid.extent, int)
    places = np.arange(writes.size).reshape(grid.extent)
    tiles = {grid.tile(index) for index in range(len(grid))}
    for tile in tiles:
        writes[tile.write] += 1
        assert np.array_equal(places[tile.read][tile.crop], places[tile.write])
    assert len(tiles) == len(grid)
    assert (writes == 1).all()


@settings(max_examples=50)
@given(grids(), st.sampled_from("CF"), st.sampled_from(["<f4", ">i2", "?", "M8[s]"]))
def test_windows_of_a_plain_file_read_and_write_as_in_numpy(tmp_path_factory, grid, order, dtype):
    path = str(tmp_path_factory.getbasetemp() / "windows.npy")
    array = np.arange(math.prod(grid.extent)).reshape(grid.extent).astype(dtype, order=order)
    tiles = [grid.tile(index) for index in range(len(grid))]
    np.save(path, array)
    file = RawFile.of_npy(path)
    assert all(np.array_equal(file(tile.read), array[tile.read]) for tile in tiles)
    np.save(path, np.zeros(array.shape, array.dtype.newbyteorder("=")))
    file = RawFile.of_npy(path)
    for tile in tiles:
        file.write(tile.write, array[tile.write])
    assert np.array_equal(np.load(path), array)


@given(
    st.tuples(st.integers(1000, 200_000), st.integers(1000, 200_000)),
    st.integers(0, 30),
    st.sampled_from([1, 300]),
    st.sampled_from([(1, 1), (256, 256), (1000, 1000), (1, 200_000), (200_000, 200_000)]),
    st.sampled_from([512 * MIB, 8192 * MIB]),
    st.integers(1, 40),
)
def test_automatic_tiles_fit_in_memory_and_each_worker_gets_several(
    extent, halo, depth, chunks, memory, slots
):
    halos, room = (halo, halo), Capacity(memory, 1, slots)
    grid = Grid(
        extent, choose_size(extent, halos, Footprint(depth, 4 * depth, chunks), room), halos
    )
    assert len(grid) >= 4 * slots
    if halo < 10 or depth == 1:
        assert math.prod(grid.block) * depth * 8 * WORKING_COPIES < memory


@pytest.mark.parametrize("chunks", [(250, 250), (1000, 1000), (3, 30_000), (4096, 4096)])
def test_automatic_tiles_are_whole_chunks_where_those_fit(chunks):
    extent, halo = (30_000, 30_000), (8, 8)
    size = choose_size(extent, halo, Footprint(1, 4, chunks), Capacity(8192 * MIB, 1, 2))
    assert Grid(extent, size, halo).aligned_with(chunks)


@given(grids(most=600), st.integers(0, 400_000), st.randoms(use_true_random=False))
def test_the_chunk_cache_returns_what_the_array_holds(grid, capacity, random):
    grid = Grid(grid.extent[:2], grid.size[:2], grid.halo[:2])
    array = np.arange(math.prod(grid.extent)).reshape(grid.extent)
    cache = ChunkCache(array.__getitem__, array.shape, (130, 70)[: array.ndim], capacity)
    for _ in range(6):
        tile = grid.tile(random.randrange(len(grid)))
        assert np.array_equal(cache(tile.read, grid.after(tile)), array[tile.read])


def test_the_chunk_cache_keeps_the_mask_of_any_chunk():
    array = np.ma.masked_greater(np.arange(40_000), 39_990)

    def read(window):
        return array[window] if array[window].mask.any() else array[window].data

    cache, rest = ChunkCache(read, array.shape, (20_000,), array.size), (slice(0, 40_000),)
    cache((slice(0, 10),), [rest])
    assert cache(rest, []).tolist() == array.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "most"), [(16, 1.2), (64, 1.4)])
def test_a_halo_does_not_decode_each_chunk_nine_times(columns, most):
    grid = Grid((32 * 128, columns * 128), (128, 128), (2, 2))
    decoded, capacity = [], 64 * 128 * 128

    def read(window):
        decoded.append(math.prod(part.stop - part.start for part in window))
        return np.zeros([part.stop - part.start for part in window], bool)

    caches = [ChunkCache(read, grid.extent, grid.size, capacity) for _ in range(2)]
    lanes = Lanes(walk(grid, range(len(grid)), Footprint(1, 1, grid.size), capacity), 2)
    for index in lanes:
        tile = grid.tile(index)
        caches[lanes.lane_of(index)](tile.read, grid.after(tile))
    assert sum(decoded) < most * math.prod(grid.extent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grid", "chunks"),
    [
        (Grid((1280, 5120), (128, 128), (2, 2)), (128, 128)),
        (Grid((1300, 5000), (100, 150), (9, 0)), (128, 128)),
        (Grid((128, 320, 192), (32, 32, 32), (1, 2, 3)), (32, 32, 32)),
    ],
)
def test_a_walk_decodes_each_chunk_once_and_keeps_about_one_row_of_them(grid, chunks):
    decoded, most = [], 0

    def read(window):
        decoded.append(math.prod(lengths(window)))
        return np.zeros(lengths(window), bool)

    cache = ChunkCache(read, grid.extent, chunks, math.prod(grid.extent))
    for tile in map(grid.tile, range(len(grid))):
        cache(tile.read, grid.after(tile))
        most = max(most, cache._used)
    assert sum(decoded) == math.prod(grid.extent)
    assert most < 1.5 * chunks[0] * math.prod(grid.extent[1:])
    assert cache._used == 0


@settings(max_examples=40)
@given(st.integers(1, 30), st.integers(1, 9), st.randoms(use_true_random=False))
def test_lanes_hand_out_every_tile_once_however_they_finish(count, slots, random):
    lanes, running, seen = Lanes(range(count), slots), [], []
    for index in lanes:
        seen.append(index)
        running.append(index)
        while running and random.random() < 0.5:
            lanes.finished(running.pop(random.randrange(len(running))))
    assert sorted(seen) == list(range(count))


def test_a_stuck_lane_holds_back_only_the_tiles_that_it_was_given():
    lanes, queue, counts = Lanes(range(100), 2), deque(), Counter()
    for number, index in enumerate(lanes):
        counts[lanes.lane_of(index)] += 1
        if lanes.lane_of(index) == 1:
            queue.append(index)
        if number >= 5:
            lanes.finished(queue.popleft())
    assert counts == {0: 3, 1: 97}


@given(st.integers(1, 500))
def test_the_search_for_data_visits_each_region_once(count):
    assert sorted(map(windows.scattered(count), range(count))) == list(range(count))


@pytest.mark.parametrize(
    ("typed", "parts"),
    [
        ("/d/a.NPY", ("npy", "/d/a.NPY", "")),
        ("/d/x.zarr/a.tif", ("raster", "/d/x.zarr/a.tif", "")),
        ("/d/12:00/a.H5:/g//d/", ("hdf5", "/d/12:00/a.H5", "g/d")),
        ("/d/a.nc:t", ("hdf5", "/d/a.nc", "t")),
        ("/d/a.h5:/shade.tif", ("hdf5", "/d/a.h5", "shade.tif")),
        ("/d/a.zarr/", ("zarr", "/d/a.zarr", "")),
        ("file:///d/a.zarr/g/0", ("zarr", "/d/a.zarr", "g/0")),
        ("s3://bucket/a.zarr:/g", ("zarr", "s3://bucket/a.zarr", "g")),
    ],
)
def test_paths_are_read_as_people_type_them(typed, parts):
    location = locate(typed)
    assert (location.format, location.path, location.member) == parts


def test_a_password_or_token_in_a_url_reaches_no_message():
    assert "hunter2" not in locate("https://ada:hunter2@127.0.0.1/a.zarr").text
    with pytest.raises(ConfigError, match=r"127.0.0.1/a.zarr\?\*\*\*") as caught:
        locate("https://127.0.0.1/a.zarr?version=1&signature=hunter2")
    assert "hunter2" not in str(caught.value)


def test_automatic_tiles_keep_the_rows_of_a_plain_file_long():
    load, room = Footprint(1, 4, (1, 1), rows_along=1), Capacity(8192 * MIB, 1, 2)
    assert choose_size((20_000, 5000), (2, 2), load, room)[1] == 5000


def test_a_single_precision_result_that_was_widened_may_round_as_such():
    whole = np.linspace(1, 2, 50, dtype="f4")
    parts, far = whole.copy(), np.arange(50) < 10
    parts[25] = np.nextafter(parts[25], np.float32(2))
    step = float(np.finfo("f4").eps)
    assert rounding.difference(whole.astype(float), parts.astype(float), far, step) is None
    assert rounding.difference(whole / np.float64([3]), parts / np.float64([3]), far, step)


def test_automatic_tiles_spend_little_on_their_halo_where_there_is_room():
    extent, halo = (8000, 8000), (8, 8)
    size = choose_size(extent, halo, Footprint(1, 4, (1, 1), 1), Capacity(8192 * MIB, 1, 2))
    assert math.prod(Grid(extent, size, halo).block) < 1.1 * math.prod(size)
