"""The seam check refuses what tiling would spoil, says what helps, and stops nothing else."""

import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from tile_files import assert_same, blur, counted, fft_box, field, holes, notices, take_log

from daskrig import ConfigError

ARRAY = field(150, 130)


def advised(cluster, fn, array, **options):
    with pytest.raises(ConfigError, match="Tiling changes") as caught:
        cluster.tiles(fn, array, **options)
    return eval(re.search(r"Pass halo=(\d+|\(.*?\))", str(caught.value))[1])


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.sampled_from(["gaussian", "bytes", "threshold", "median", "mean", "shift"]),
    st.integers(1, 5),
    st.tuples(st.integers(8, 70), st.integers(8, 70)),
)
def test_a_forgotten_halo_is_refused_with_one_that_works(in_process, kind, width, size):
    fn = {
        "gaussian": lambda b: ndimage.gaussian_filter(b, width),
        "bytes": lambda b: ndimage.gaussian_filter(b.astype("u1"), width),
        "threshold": lambda b: ndimage.gaussian_filter(b, width) > 50,
        "median": lambda b: ndimage.median_filter(b, (1, 2 * width)),
        "mean": lambda b: ndimage.uniform_filter(b.round(), 2 * width + 1),
        "shift": lambda b: ndimage.shift(b, (width, -width), order=0),
    }[kind]
    halo = advised(in_process, fn, ARRAY, size=size)
    result = in_process.tiles(fn, ARRAY, size=size, halo=halo)
    np.testing.assert_allclose(result, fn(ARRAY), rtol=1e-6 * (kind == "mean"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sigma", "shape", "given", "needed"),
    [(2, (90, 70), 7, 8), ((1, 2, 2), (40, 60, 60), 4, (4, 8, 8)), (20, (400, 400), 0, 80)],
)
def test_the_advised_halo_is_the_filters_own(in_process, sigma, shape, given, needed):
    fn = partial(ndimage.gaussian_filter, sigma=sigma)
    assert advised(in_process, fn, field(*shape), size=(32,) * len(shape), halo=given) == needed


@pytest.mark.slow
@pytest.mark.parametrize("fill", [0, np.nan])
@pytest.mark.parametrize("corner", [(20, 990), (700, 90), (1150, 1150)])
def test_the_check_finds_an_island_of_data(in_process, fill, corner):
    sea = np.full((1200, 1200), fill, "f4")
    sea[corner[0] : corner[0] + 30, corner[1] : corner[1] + 30] = field(30, 30)
    assert advised(in_process, blur, sea, size=100) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reach", "given"),
    [(1, 0), (7, 0), (7, 3), (7, 6), (60, 5)],
)
@pytest.mark.parametrize("is_square", [True, False])
def test_lone_points_show_how_far_a_function_reads(in_process, reach, given, is_square):
    def widen(block):
        if is_square:
            return ndimage.maximum_filter(block, 2 * reach + 1)
        return ndimage.binary_dilation(block, iterations=reach)

    points = np.zeros((400, 400), "u1")
    points[97, 205] = points[290, 31] = 1
    halo = advised(in_process, widen, points, size=100, halo=given)
    assert np.min(halo) >= reach
    for enough in (halo, reach):
        assert_same(in_process.tiles(widen, points, size=100, halo=enough), widen(points))


@pytest.mark.slow
@pytest.mark.parametrize("gap", [np.nan, -9999])
def test_a_function_that_touches_only_gaps_is_checked_at_a_gap(in_process, gap):
    def widen(block):
        is_gap = np.isnan(block) | (block == gap)
        return np.where(ndimage.binary_dilation(is_gap, iterations=5), gap, block)

    scene = field(700, 700)
    assert_same(in_process.tiles(widen, scene, size=100), scene)
    scene[595:599, 20:30] = gap
    source = xr.DataArray(scene, attrs={"_FillValue": gap})
    assert advised(in_process, widen, source, size=100) == 5
    assert_same(in_process.tiles(widen, source, size=100, halo=5).values, widen(scene))


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [np.s_[595:599, 20:30], ([97, 255], [205, 31])])
def test_filling_gaps_with_the_blocks_mean_is_refused(in_process, gaps):
    scene = field(700, 700)
    scene[gaps] = np.nan
    with pytest.raises(ConfigError, match="isn't local"):
        in_process.tiles(lambda b: np.where(np.isnan(b), np.nanmean(b), b), scene, size=100)


def test_no_halo_is_advised_for_dividing_by_the_maximum(in_process):
    y, x = np.ogrid[:200, :200]
    hill = 1 / (1 + np.hypot(y - 110, x - 90))
    with pytest.raises(ConfigError, match="isn't local"):
        in_process.tiles(lambda b: b / b.max(), hill, size=100)


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda b: b - b.mean(), "isn't local"),
        (lambda b: (b, np.cumsum(b, axis=1)), r"along axis 1.*axes=\(0,\)"),
        (lambda b: ndimage.uniform_filter(b, 3, mode="wrap"), "wraps around"),
        (
            lambda b: b - np.roll(b, 1, axis=1),
            r"wraps around the edges of axis 1.*boundary.*axes=\(0,\)",
        ),
        (lambda b: ndimage.label(b > 70)[0], "numbers objects"),
    ],
)
def test_where_no_halo_helps_the_error_says_what_does(in_process, fn, advice):
    with pytest.raises(ConfigError, match=advice) as caught:
        in_process.tiles(fn, ARRAY, size=32, halo=4)
    assert "halo reaches" not in str(caught.value)
    in_process.tiles(fn, ARRAY, size=32, halo=4, check_seams=False)


def test_labelling_is_found_where_objects_are_far_apart(in_process):
    sky = np.zeros((900, 900))
    sky[150::300, 150::300] = 1
    with pytest.raises(ConfigError, match="numbers objects"):
        in_process.tiles(lambda b: ndimage.label(b)[0], sky, size=300, halo=5)
    for fn in (lambda b: b.astype(int), lambda b: ndimage.maximum_filter(b, 3).astype(int)):
        assert_same(in_process.tiles(fn, sky, size=300, halo=5), fn(sky))


def cell_means(block):
    means = block.reshape(len(block) // 5, 5, -1, 5).mean(axis=(1, 3))
    return means.repeat(5, 0).repeat(5, 1)


def only_tiles(block):
    assert block.shape == (10, 10)
    return block


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        cell_means,
        lambda b: b[::2, ::2].repeat(2, 0).repeat(2, 1)[: b.shape[0], : b.shape[1]],
        only_tiles,
        lambda b: b + np.random.default_rng().random(b.shape),
        lambda b, tile: b + np.random.default_rng(tile.index).random(b.shape),
    ],
)
def test_a_check_that_cannot_be_made_stops_nothing(in_process, fn):
    assert in_process.tiles(fn, ARRAY, size=10).shape == ARRAY.shape


def test_a_function_that_refuses_small_windows_is_checked_on_real_tiles(in_process):
    def in_tens(block):
        return blur(block.reshape(-1, 10, block.shape[1]).reshape(block.shape))

    with pytest.raises(ConfigError, match="halo is too small"):
        in_process.tiles(in_tens, ARRAY, size=10)


def test_an_axis_that_is_not_cut_may_be_used_whole(in_process):
    def centre(block):
        return block - block.max(axis=1, keepdims=True)

    assert_same(in_process.tiles(centre, ARRAY, size=(10, 130)), centre(ARRAY))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "array"),
    [
        (partial(ndimage.uniform_filter, size=7), field(90, 70, dtype="float64")),
        (
            lambda b: ndimage.uniform_filter(b * b, 7) - ndimage.uniform_filter(b, 7) ** 2,
            field(90, 70, dtype="float64") + 1000,
        ),
        (lambda b: fft_box(b), field(90, 70)),
        (lambda b: fft_box(b).astype(float), field(90, 70)),
        (blur, holes(field(90, 70))),
        (blur, np.where(field(90, 70) > 98, np.inf, field(90, 70))),
        (lambda block: blur(block).max(axis=0) > 3000, field(3, 33, 70)),
    ],
)
def test_the_check_allows_for_rounding_and_nan(in_process, fn, array):
    result = in_process.tiles(fn, array, size=32, halo=3)
    np.testing.assert_allclose(result, fn(array), rtol=1e-4)


@pytest.mark.slow
def test_a_refusal_comes_first_and_leaves_nothing_in_the_way_of_the_next_call(cluster, tmp_path):
    log = tmp_path / "log"
    options = {"out": "a.npy", "size": 4, "checkpoint": "ckpt"}
    halo = advised(cluster, counted(blur, log), ARRAY, **options)
    assert len(take_log(log)) < 100
    assert not list(Path().glob("a.npy*"))
    advised(cluster, blur, ARRAY, **options)
    cluster.tiles(blur, ARRAY, halo=halo, **options | {"size": 50})
    assert_same(np.load("a.npy"), blur(ARRAY))


@pytest.mark.slow
def test_a_small_factor_from_the_whole_block_is_not_taken_for_rounding(in_process):
    image = np.random.default_rng(0).random((300, 340), "float32")
    with pytest.raises(ConfigError, match="Tiling changes the result"):
        in_process.tiles(lambda block: block / block.max(), image, size=100)


def test_a_variance_from_running_sums_is_not_taken_for_a_seam(in_process):
    def variance(block):
        return ndimage.uniform_filter(block**2, 7) - ndimage.uniform_filter(block, 7) ** 2

    image = 1000 + np.random.default_rng(0).random((260, 280))
    found = in_process.tiles(variance, image, halo=3, size=130)
    np.testing.assert_allclose(found, variance(image), rtol=1e-5)


def test_no_measured_halo_is_advised_for_filling_holes(in_process):
    with pytest.raises(ConfigError, match="wider than the largest object"):
        in_process.tiles(ndimage.binary_fill_holes, ARRAY > 50, size=50)


def test_the_advised_axes_suit_a_result_with_a_new_first_axis(in_process):
    def fn(block):
        return np.stack([block, block.cumsum(axis=0)])

    with pytest.raises(ConfigError, match=r"axes=\(-1,\)"):
        in_process.tiles(fn, field(60, 60), size=20)
    assert_same(in_process.tiles(fn, field(60, 60), size=20, axes=(-1,)), fn(field(60, 60)))


@pytest.mark.slow
def test_a_check_that_runs_out_of_time_says_so(cluster, monkeypatch):
    monkeypatch.setattr("daskrig._tiles.sender.TRIAL_CALLS", 0.2)

    def fn(block):
        if block.shape != (300, 300):  # It is a trial's window.
            time.sleep(600)
        return float(block.sum())

    with notices(cluster) as texts:
        total = cluster.tiles(fn, np.ones((300, 600)), size=300, combine=max, timeout=5)
    assert total == 90_000
    assert sum("seams are not fully checked" in text for text in texts) == 1
