import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tile_files import assert_same, blur, field
from waiting import until

from daskrig import ConfigError, TaskError


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 7), st.integers(1, 8)), min_size=1, max_size=3),
    st.integers(0, 4),
    st.integers(0, 3),
)
@example([(2, 1), (5, 2)], 3, 0)
@example([(9, 4), (5, 4)], 1, 0)
def test_a_local_filter_gives_the_whole_array_result(cluster, sides, radius, spare):
    shape, size = zip(*sides, strict=True)
    array, fn = field(*shape), partial(blur, radius=radius, axes=range(len(shape)))
    assert_same(cluster.tiles(fn, array, size=size, halo=radius + spare), fn(array))


def test_large_blocks_travel_through_shared_memory_and_leave_nothing_there(cluster):
    array, fn = field(900, 700), partial(blur, radius=8)
    assert_same(cluster.tiles(fn, array, halo=8), fn(array))
    assert not list(cluster._dispatcher.shared_folder.glob("tiles-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_process_keeps_shared_memory_mapped_after_a_call(cluster):
    def mapped():
        return "/tiles-" in Path("/proc/self/maps").read_text()

    def fn(block):
        return block * 0 + mapped()

    result = cluster.tiles(fn, field(900, 700), check_seams=False)
    assert result.all()
    assert result.flags.owndata
    assert not mapped()
    until(lambda: not any(cluster.client.run(mapped).values()))


@pytest.mark.parametrize(
    ("shape", "axes", "fn"),
    [
        ((4, 9, 11), None, lambda b: blur(b).max(axis=0)),
        ((4, 9, 11), (1, 2), lambda b: blur(b).max(axis=0)),
        ((9, 11), None, lambda b: np.stack([blur(b), b]) > 50),
        ((9, 11, 3), (0, 1), lambda b: blur(b, axes=(0, 1))),
        ((9, 11, 3), (1, 0), lambda b: blur(b, axes=(0, 1)).max(axis=2)),
        ((9, 11, 3), (-3, -2), lambda b: blur(b, axes=(0, 1))[..., 0]),
        ((9, 11), (0, 1), lambda b: np.dstack([b, b, blur(b)])),
        ((9, 11), 0, lambda b: blur(b).max(axis=1)),
        ((11,), None, lambda b: blur(b, axes=[0]).astype(complex)),
    ],
)
def test_untiled_axes_and_the_dtype_are_free(cluster, shape, axes, fn):
    array = field(*shape)
    assert_same(cluster.tiles(fn, array, size=4, halo=1, axes=axes), fn(array))


def test_several_sources_give_several_results(cluster, tmp_path):
    stack, mask, given = field(3, 9, 11), field(9, 11) > 50, np.zeros((9, 11))

    def fn(stack, mask):
        return stack * mask, None, stack.max(axis=0), ~mask

    product, nothing, highest, _ = cluster.tiles(fn, (stack, mask), size=4)
    assert_same(product, stack * mask)
    assert nothing is None
    assert_same(highest, stack.max(axis=0))

    path = tmp_path / "product.npy"
    returned = cluster.tiles(fn, (stack, mask), (path, None, given, None), size=4)
    assert returned[:2] == (path, None)
    assert returned[2] is given
    assert_same(returned[3], ~mask)
    assert_same(np.load(path), product)
    assert np.array_equal(given, highest)


@pytest.mark.parametrize(
    "fn",
    [
        lambda block, tile: np.full(block.shape, tile.index),
        lambda block, scale=1, tile=None: np.full(block.shape, tile.index * scale),
        lambda *blocks, tile: np.full(blocks[0].shape, tile.index),
        partial(lambda a, block, tile: np.full(block.shape, tile.index), 0),
    ],
)
def test_a_parameter_named_tile_gets_the_tile(cluster, fn):
    assert cluster.tiles(fn, np.zeros((2, 3)), size=(1, 2)).tolist() == [[0, 0, 1], [2, 2, 3]]


def test_a_parameter_named_tile_that_is_not_left_over_keeps_its_value(cluster):
    array = field(3, 3)
    assert_same(cluster.tiles(lambda tile: tile + 1, array), array + 1)
    assert_same(cluster.tiles(partial(lambda block, tile: block + tile, tile=2), array), array + 2)


def test_with_only_a_shape_the_function_reads_for_itself(cluster):
    array = field(9, 11)
    result = cluster.tiles(lambda part: blur(array[part.read]), shape=(9, 11), size=4, halo=1)
    assert_same(result, blur(array))


@pytest.mark.parametrize("side", [8, 600])
def test_a_function_may_change_its_block_even_if_it_is_then_tried_again(cluster, tmp_path, side):
    def double(block, tile):
        block *= 2
        if not (flag := tmp_path / str(tile.index)).exists():
            flag.touch()
            raise OSError("try again")
        return block

    array = field(side, side)
    result = cluster.tiles(double, array, size=side // 2, halo=1, retries=1, check_seams=False)
    assert_same(array, field(side, side))
    assert_same(result, array * 2)


def test_a_function_may_return_the_same_buffer_each_time(cluster):
    buffer, array = np.empty((2, 2), "float32"), field(40, 40)
    assert_same(cluster.tiles(lambda block: np.add(block, 1, out=buffer), array, size=2), array + 1)


def test_masked_and_object_arrays_reach_the_function_as_they_are(cluster):
    masked = np.ma.masked_greater(field(300, 300), 50)
    assert_same(cluster.tiles(lambda block: block.filled(0), masked, size=200), masked.filled(0))
    words = np.array([["a", "b"], ["c", "d"]], object)
    assert cluster.tiles(lambda block: block * 2, words, size=1).tolist() == (words * 2).tolist()


def test_the_debug_back_end_gives_the_same_result(in_process):
    array = field(9, 11)
    np.save("a.npy", array)
    in_process.tiles(blur, "a.npy", "b.npy", halo=1)
    assert_same(np.load("b.npy"), blur(array))


def test_a_result_of_the_wrong_shape_names_the_tile_and_both_shapes(cluster):
    def fn(block, tile):
        return block[1:] if tile.index == 1 else block

    with pytest.raises(TaskError, match=r"tile 1 \[0:4, 4:8\].*\(4, 6\).*\(5, 6\)") as caught:
        cluster.tiles(fn, field(9, 11), size=4, halo=1)
    assert caught.value.item.index == caught.value.index == 1


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda block: None, "returned None"),
        (lambda block: [block, block], "returned a list"),
        (lambda block: np.ma.masked_greater(block, 0), "masked"),
        (lambda block, tile: block.astype(int if tile.index else float), "same dtype"),
        (lambda block, tile: (block, block if tile.index else None), "same dtype"),
    ],
)
def test_a_result_that_would_lose_data_is_an_error(cluster, fn, message):
    with pytest.raises(TaskError, match=message):
        cluster.tiles(fn, field(4, 4), size=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 0}, "at least 1"),
        ({"halo": -1}, "at least 0"),
        ({"halo": 2.5}, "math.ceil"),
        ({"size": "big"}, "must be an int"),
        ({"size": (2, 2, 2)}, "only 2 axes"),
        ({"size": (2, 2), "halo": (1,)}, "one for each tiled axis"),
        ({"axes": (0, 2)}, "from 0 to 1"),
        ({"axes": (1, -1)}, "different axes"),
        ({"source": None}, "needs a source"),
        ({"source": (np.zeros((4, 4)), np.zeros((4, 5)))}, r"source 1 is \(4, 5\)"),
        ({"source": [np.zeros(4)]}, "Pass a tuple"),
        ({"source": {}}, "is a dict"),
        ({"source": "picture.png"}, "names no format"),
        ({"shape": (5, 5)}, "leave `shape` out"),
        ({"out": np.zeros((4, 5))}, r"output is \(4, 5\)"),
        ({"out": np.zeros((2, 4, 4))}, r"has shape \(2, 4, 4\)"),
        ({"out": np.zeros((4, 4), int)}, "astype"),
        ({"source": np.ones((4, 4), "u4"), "out": np.zeros((4, 4), "u2")}, "astype"),
        ({"source": np.ones((4, 4), "u2"), "out": np.zeros((4, 4), "i2")}, "astype"),
        ({"source": np.full((4, 4), 2**24 + 1), "out": np.zeros((4, 4), "f4")}, "astype"),
        ({"source": np.full((4, 4), 1e300), "out": np.zeros((4, 4), "f4")}, "astype"),
        ({"decode": "yes"}, "True, False or None"),
        ({"out": "a.vrt"}, "only be read"),
        ({"out": np.broadcast_to(0.0, (4, 4))}, "read-only"),
        ({"out": (None, None)}, "returns 1 result, but `out` has 2"),
        ({"source": None, "shape": (10**6, 10**6), "size": 2}, "the limit is 10,000,000"),
    ],
)
def test_a_wrong_argument_is_explained(cluster, arguments, message):
    with pytest.raises(ConfigError, match=message):
        cluster.tiles(np.negative, **{"source": field(4, 4), **arguments})


def test_output_onto_the_source_is_refused_but_beside_it_is_not(cluster):
    stack = field(2, 6, 6)
    for out in (stack[0], stack[0].T):
        with pytest.raises(ConfigError, match="its own source"):
            cluster.tiles(blur, stack[0], out, halo=1)
    cluster.tiles(blur, stack[0], stack[1], halo=1)
    assert_same(stack[1], blur(stack[0]))


def test_an_exception_comes_back_as_itself_and_names_the_tile(cluster):
    def fn(block, tile):
        return {0: block, 1: block, 3: block}[tile.index]

    with pytest.raises(KeyError) as caught:
        cluster.tiles(fn, field(4, 4), size=2)
    assert "tile 2 [2:4, 0:2]" in "".join(caught.value.__notes__).lower()


@pytest.mark.slow
def test_with_errors_return_every_other_tile_finishes_and_all_failures_are_listed(cluster):
    def fn(block, tile):
        if tile.index == 1:
            raise ValueError("bad pixel")
        if tile.index == 4:
            # Not os.kill: another thread may get that signal, while this one runs on.
            signal.raise_signal(signal.SIGSEGV)
        if tile.index == 7:
            time.sleep(600)
        return block

    out = np.zeros((3, 3))
    with pytest.raises(TaskError, match="3 of 9 tiles failed") as caught:
        cluster.tiles(
            fn, np.ones((3, 3)), out, size=1, errors="return", timeout=2, check_seams=False
        )
    failures = [(each.item.index, each.kind) for each in caught.value.failures]
    assert failures == [(1, "exception"), (4, "crash"), (7, "timeout")]
    assert out.tolist() == [[1, 0, 1]] * 3


def test_a_tile_that_runs_out_of_memory_suggests_a_size(cluster):
    with pytest.raises(MemoryError) as caught:
        cluster.tiles(lambda block: np.empty(1 << 60, "u1"), field(80, 80), size=40)
    assert "size=(20, 20)" in "".join(caught.value.__notes__)


def test_affinity_gets_the_tile(cluster):
    seen = []
    cluster.tiles(np.negative, field(4, 4), size=2, affinity=lambda tile: seen.append(tile.index))
    assert sorted(seen) == [0, 1, 2, 3]
