"""`labels=True` numbers objects as labelling the whole array does."""

import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import measure, segmentation
from tile_files import FILES, assert_same, counted, field, load, open_labelled, save, take_log

from daskrig import ConfigError, Output, TaskError


def label(block, connectivity=1):
    return ndimage.label(block, ndimage.generate_binary_structure(block.ndim, connectivity))[0]


def in_order(labels):
    """Numbered by their first pixels."""
    values, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    firsts[values == 0] = -1
    return (firsts.argsort().argsort() + (0 not in values))[inverse].reshape(labels.shape)


@st.composite
def cases(draw, least_halo=1):
    ndim = draw(st.sampled_from([2, 2, 3, 1]))
    side = {1: 60, 2: 30, 3: 11}[ndim]

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(ndim))

    noise = np.random.default_rng(draw(st.integers(0, 999))).random(each(side // 3, side))
    halo = draw(st.sampled_from([(least_halo,) * ndim, each(least_halo, least_halo + 3)]))
    size = draw(st.sampled_from([each(side // 4, side), each(side // 3, side // 2)]))
    return noise, draw(st.integers(1, ndim)), {"size": size, "halo": halo, "labels": True}


@pytest.mark.slow
@given(cases(), st.sampled_from([0, 0.1, 0.3, 0.5, 0.7, 1]))
def test_labels_are_scipys_own_for_any_tiles_and_connectivity(in_process, case, density):
    noise, connectivity, options = case
    fn = partial(label, connectivity=connectivity)
    assert_same(in_process.tiles(fn, noise < density, **options), fn(noise < density))


@pytest.mark.slow
@given(cases(), st.sampled_from(["median", "erosion", "dilation"]))
def test_what_a_tile_sees_wrongly_in_its_halo_joins_and_splits_nothing(in_process, case, kind):
    noise, connectivity, options = case

    def fn(block):
        if kind == "median":
            return label(ndimage.median_filter(block, 3) < 0.45, connectivity)
        if kind == "erosion":
            return label(ndimage.binary_erosion(block < 0.85), connectivity)
        return label(ndimage.binary_dilation(block < 0.08), connectivity)

    assert_same(in_process.tiles(fn, noise, **options), fn(noise))


@pytest.mark.slow
@given(cases())
def test_objects_that_touch_stay_apart(in_process, case):
    noise, connectivity, options = case
    classes = (noise * 3).astype(int)
    fn = partial(measure.label, connectivity=connectivity)
    assert_same(in_process.tiles(fn, classes, **options), in_order(fn(classes)))


@pytest.mark.slow
@given(cases(least_halo=3))
def test_a_label_of_several_parts_keeps_one_number(in_process, case):
    noise, _, options = case

    def groups(block):
        return label(ndimage.maximum_filter(block, 3), block.ndim) * block

    points = noise < 0.5 / 4**noise.ndim
    assert np.array_equal(in_process.tiles(groups, points, **options), in_order(groups(points)))


def label_around(mask, connectivity, wraps):
    """Join the labels that meet across the edges, pixel by pixel."""
    labels = label(mask, connectivity)
    structure = ndimage.generate_binary_structure(mask.ndim, connectivity)
    for point in np.argwhere(mask):
        for other in point + np.argwhere(structure) - 1:
            other = np.where(wraps, other % mask.shape, other)
            if ((other >= 0) & (other < mask.shape)).all() and mask[tuple(other)]:
                labels[labels == labels[tuple(other)]] = labels[tuple(point)]
    return in_order(labels)


@pytest.mark.slow
@given(cases(), st.lists(st.sampled_from(["wrap", "wrap", None, "reflect", 0, 1]), min_size=3))
def test_objects_go_on_across_a_wrapped_edge_and_no_other(in_process, case, modes):
    noise, connectivity, options = case
    modes = modes[: noise.ndim]
    fn = partial(label, connectivity=connectivity)
    found = in_process.tiles(fn, noise < 0.3, boundary=modes, **options)
    expected = label_around(noise < 0.3, connectivity, [mode == "wrap" for mode in modes])
    assert np.array_equal(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("halo", [1, 2])
def test_a_diagonal_line_passes_between_skipped_tiles(in_process, halo):
    line = np.eye(12, dtype=bool)
    for connectivity in (1, 2):
        fn = partial(label, connectivity=connectivity)
        assert_same(
            in_process.tiles(fn, line, size=4, halo=halo, labels=True, where=line), fn(line)
        )


@pytest.mark.parametrize("connectivity", [1, 2])
@pytest.mark.parametrize("mode", ["checked", "unchecked", "resumed"])
def test_a_corner_that_no_tile_can_judge_is_judged_the_same_in_any_call(
    in_process, connectivity, mode
):
    def fn(block):
        return label(ndimage.minimum_filter(block, 3, mode="constant"), connectivity)

    mask = np.zeros((40, 40), bool)
    mask[14:21, 14:21] = mask[19:26, 19:26] = True  # They shrink until only corners meet.
    expected = label(ndimage.minimum_filter(mask, 3), connectivity)
    assert expected.max() == 3 - connectivity
    options = {"size": 20, "halo": 1, "labels": True, "checkpoint": "ckpt"}
    for _ in range(1 + (mode == "resumed")):
        found = in_process.tiles(fn, mask, check_seams=mode != "unchecked", **options)
    assert_same(found, expected)


@pytest.mark.parametrize("check_seams", [True, False])
def test_labels_that_start_again_in_each_frame_are_refused(in_process, check_seams):
    frames = ndimage.gaussian_filter(field(3, 45, 50), (0, 1.5, 1.5)) > 52
    options = {"size": 16, "halo": 1, "labels": True, "check_seams": check_seams}
    with pytest.raises((ConfigError, TaskError), match="each frame along axis 0") as caught:
        in_process.tiles(lambda b: np.stack(list(map(label, b))), frames, **options)
    assert "check_seams" not in str(caught.value)
    flat = np.zeros((3, 3, 3), bool)
    flat[1] = ndimage.generate_binary_structure(2, 1)
    for fn in (lambda b: ndimage.label(b, flat)[0], label, lambda b: np.stack([label(b[0])] * 3)):
        assert np.array_equal(in_process.tiles(fn, frames, **options), fn(frames))


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "size"), [(0.5, 10), (3, 7), ((1, 0.25), 9)])
def test_labels_follow_scale(in_process, scale, size):
    def fn(block):
        for axis, each in enumerate(np.broadcast_to(scale, 2)):
            kept = np.arange(block.shape[axis] // round(max(1, 1 / each)) * round(max(1, each)))
            block = block.take((kept / each).astype(int), axis)
        return label(block > 50, 2)

    image = field(41, 37)
    options = {"size": size, "halo": 1, "labels": True, "scale": scale}
    assert_same(in_process.tiles(fn, image, **options), fn(image))


def test_cells_from_a_watershed_are_the_whole_images(in_process):
    def cells(block):
        return segmentation.expand_labels(label(block), 4.3)

    seeds = np.zeros((90, 90), bool)
    seeds[2::6, 3::7] = field(15, 13) > 30
    found = in_process.tiles(cells, seeds, size=20, halo=6, labels=True, check_seams=False)
    assert found.max() == seeds.sum()
    assert len(set(found[seeds])) == seeds.sum()


def test_two_tiles_that_draw_a_border_differently_keep_both_objects(in_process):
    def halves(block, tile):
        columns = np.arange(tile.read[1].start, tile.read[1].stop)
        return np.broadcast_to(1 + (columns > 9 + tile.index), block.shape)

    options = {"size": (10, 20), "halo": 3, "labels": True, "check_seams": False}
    found = in_process.tiles(halves, np.ones((20, 20)), **options)
    assert (found[:, 0].tolist(), found[:, -1].tolist()) == ([1] * 20, [2] * 20)


def test_the_dtype_grows_if_there_are_more_objects_than_it_holds(in_process):
    def small(block):
        return label(block).astype("uint8")

    dots = np.zeros((60, 60), bool)
    dots[::2, ::2] = True
    options = {"size": 10, "halo": 1, "labels": True, "check_seams": False}
    assert_same(in_process.tiles(small, dots, **options), label(dots).astype("uint16"))
    with pytest.raises(ConfigError, match="900 objects"):
        in_process.tiles(small, dots, np.zeros(dots.shape, "uint8"), **options)
    with pytest.raises(ConfigError, match="would hide one"):
        in_process.tiles(small, dots, Output("a.tif", nodata=255), **options)
    with pytest.raises(TaskError, match="may share numbers"):
        in_process.tiles(small, dots, **options | {"size": 50})


def test_the_functions_own_numbers_may_be_huge(in_process):
    def sparse(block):
        return label(block).astype("uint64") << np.uint64(50)

    mask = field(30, 30) > 50
    found = in_process.tiles(sparse, mask, size=8, halo=2, labels=True)
    assert_same(found, label(mask).astype("uint64"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "options", "error"),
    [
        (label, {"halo": 0}, "has no halo"),
        (label, {"halo": (1, 0)}, "axis 1 has no halo"),
        (label, {"out": ("a.npy", "b.npy")}, "one array"),
        (ndimage.label, {}, r"label\(block\)\[0\]"),
        (lambda b: b, {}, "an array of bool, but"),
        (lambda b: -label(b), {}, "negative"),
        (lambda b: label(ndimage.uniform_filter(b * 1.0, 9) > 0.02), {}, "Pass halo="),
        (lambda b: label(ndimage.maximum_filter(b, 9)) * b, {}, "pixels apart"),
        (lambda b: b.astype(int), {}, "a number of its own"),
    ],
)
def test_labels_that_could_not_be_matched_are_refused(in_process, fn, options, error):
    with pytest.raises((ConfigError, TaskError), match=error):
        in_process.tiles(fn, field(90, 90) > 99, **{"size": 30, "halo": 1, **options}, labels=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FILES, "a.ome.tif"])
@pytest.mark.parametrize("shape", [(70, 90), (12, 40, 50)])
def test_labels_go_from_and_to_every_format(cluster, name, shape):
    image = field(*shape, dtype="uint8")
    source = save(name.replace("a.", "in.").replace(".ome", ""), image)
    options = {"size": (9, 20, 16)[-len(shape) :], "halo": 1, "labels": True}
    cluster.tiles(lambda block: label(block > 70), source, name, **options)
    if name.endswith("ome.tif"):
        import tifffile

        assert_same(tifffile.imread(name), label(image > 70))
    else:
        assert_same(load(name), label(image > 70))


@pytest.mark.slow
def test_no_label_is_taken_for_the_sources_nodata(in_process):
    source = save("in.tif", field(40, 40, dtype="int32"), nodata=5)
    in_process.tiles(lambda b: label(b > 70), source, "a.tif", size=16, halo=1, labels=True)
    assert not open_labelled("a.tif").isnull().any()


@pytest.mark.parametrize("out", [None, "a.npy", pytest.param("a.zarr", marks=pytest.mark.slow)])
def test_a_checkpoint_keeps_the_labelled_tiles(in_process, tmp_path, out):
    log = tmp_path / "log"
    stop = tmp_path / "stop"
    mask = field(30, 30) > 45
    inner = counted(label, log)

    def fn(block, tile):
        if tile.index == 6 and stop.exists():
            raise ZeroDivisionError
        return inner(block, tile)

    def run(**more):
        options = {"size": 10, "halo": 1, "labels": True, "check_seams": False, "errors": "return"}
        result = in_process.tiles(fn, mask, out, checkpoint="ckpt", **options, **more)
        return load(result) if out else result

    stop.touch()
    with pytest.raises(TaskError, match="1 of 9"):
        run()
    assert len(take_log(log)) == 8
    stop.unlink()
    assert_same(run(), label(mask))
    assert take_log(log) == [6]
    assert_same(run(), label(mask))
    assert take_log(log) == []
    assert_same(run(key=lambda tile: tile.index == 3 or None), label(mask))


SCRIPT = """
import os, signal, sys
import daskrig
from daskrig._tiles.assembly.assembly import Assembly
from daskrig._tiles.assembly.tile_store import TileStore
from scipy import ndimage

def die_at_the_tenth(owner, name, calls=[]):
    def step(*args, real=getattr(owner, name), **kwargs):
        calls.append(real(*args, **kwargs))
        if len(calls) == 10:
            if owner is Assembly:
                args[0]._recorder.save()
            os.kill(os.getpid(), signal.SIGKILL)
    setattr(owner, name, step)

def label(block, tile):
    with open("log", "a") as log:
        print(tile.index, file=log)
    return ndimage.label(block)[0]

if sys.argv[1] != "never":
    die_at_the_tenth(*{"first": (TileStore, "put"), "second": (Assembly, "take")}[sys.argv[1]])
with daskrig.Cluster("debug", progress=False) as cluster:
    options = {"size": 10, "halo": 1, "checkpoint": "ckpt", "check_seams": False}
    cluster.tiles(label, "mask.npy", "a.zarr", labels=True, **options)
"""


@pytest.mark.slow
def test_a_driver_that_is_killed_in_either_pass_resumes(tmp_path):
    mask = field(50, 50) > 45
    save("mask.npy", mask)
    (tmp_path / "script.py").write_text(SCRIPT)
    computed = []
    for when, status in (("first", -9), ("second", -9), ("never", 0)):
        assert subprocess.run([sys.executable, "script.py", when]).returncode == status
        computed.append(len(take_log(tmp_path / "log")))
    assert computed[1:] == [15, 0]
    assert_same(load("a.zarr"), label(mask))
    assert not list(tmp_path.glob("*.partial"))


def test_the_frozen_checkpoints_of_labels_and_values_still_open(in_process):
    with tarfile.open(Path(__file__).with_name("labels-and-values-1.tar.gz")) as sample:
        sample.extractall(filter="data")
    mask = np.arange(144).reshape(12, 12) ** 2 % 7 < 2
    never = partial(in_process.tiles, lambda block: 1 / 0, mask, if_changed="keep")
    assert_same(never(size=4, halo=2, labels=True, checkpoint="labels.ckpt"), label(mask, 2))
    sums = mask.reshape(2, 6, 2, 6).sum(axis=(1, 3)).ravel().tolist()
    assert never(size=6, combine=list.__add__, checkpoint="values.ckpt") == sums


@pytest.mark.slow
def test_workers_need_only_what_dask_brings():
    """An attached cluster may lack msgspec, which only the driver uses to store pieces."""
    modules = (
        "worker.work",
        "seams.samples",
        "seams.questions",
        "formats.npy",
        "formats.zarr_writer",
    )
    imports = "; ".join(f"import daskrig._tiles.{name}" for name in modules)
    script = f"import sys; sys.modules['msgspec'] = None; {imports}"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
