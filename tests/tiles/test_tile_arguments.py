"""`boundary`, `scale`, `where`, `combine` and names of axes, each against the whole array."""

import collections
import dataclasses
import functools
import operator
import subprocess
import sys
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import rasterio
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import transform
from tile_files import FILES, assert_same, blur, counted, field, load, open_labelled, save, take_log

from daskrig import ConfigError, Output, TaskError

MODES = ["wrap", "reflect", "mirror", "nearest", 7]
NUMPY_MODES = {"wrap": "wrap", "reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}


@st.composite
def cases(draw):
    ndim = draw(st.sampled_from([2, 2, 3, 1]))
    side = {1: 50, 2: 24, 3: 10}[ndim]

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(ndim))

    array = field(*each(1, side), dtype="int32", seed=draw(st.integers(0, 99)))
    return array, each(side // 4, side), each(0, 4)


def one_each(values):
    return st.lists(st.sampled_from(values), min_size=3, max_size=3)


def pad(array, halo, modes):
    for axis, (width, mode) in enumerate(zip(halo, modes, strict=False)):
        widths = [(width, width) if n == axis else (0, 0) for n in range(array.ndim)]
        if mode in NUMPY_MODES:
            array = np.pad(array, widths, NUMPY_MODES[mode])
        elif mode is not None:
            array = np.pad(array, widths, constant_values=mode)
    return array


def lopsided(block, halo, **mode):
    weights = np.random.default_rng(0).integers(1, 9, [2 * n + 1 for n in halo])
    return ndimage.correlate(block, weights, **mode)


def resample(block, scales, keeps_rest):
    for axis, scale in enumerate(scales):
        block = block.repeat(scale.numerator, axis)
        starts = np.arange(0, block.shape[axis], scale.denominator)
        count = len(starts) if keeps_rest else block.shape[axis] // scale.denominator
        if block.size:
            block = np.add.reduceat(block, starts, axis, block.dtype)
        block = block[(slice(None),) * axis + (slice(count),)]
    return block


def halve(block):
    return resample(block, [Fraction(1)] * (block.ndim - 2) + [Fraction(1, 2)] * 2, False)


@pytest.mark.slow
@given(cases(), st.sampled_from(MODES))
def test_a_boundary_is_scipys_mode(in_process, case, mode):
    array, size, halo = case
    found = in_process.tiles(
        partial(lopsided, halo=halo), array, size=size, halo=halo, boundary=mode
    )
    scipys = {"mode": mode} if isinstance(mode, str) else {"mode": "constant", "cval": mode}
    if min(array.shape) > max(halo):  # SciPy's own `reflect` goes wrong beyond that.
        assert_same(found, lopsided(array, halo, **scipys))


@pytest.mark.slow
@given(cases(), one_each([*MODES, None, -2]), st.booleans())
def test_each_axis_has_its_own_boundary_however_wide_the_halo(in_process, case, modes, chunked):
    import dask.array

    array, size, halo = case
    modes = modes[: array.ndim]
    fn = partial(lopsided, halo=halo)
    source = dask.array.from_array(array, chunks=7) if chunked else array
    found = in_process.tiles(fn, source, size=size, halo=halo, boundary=modes)
    widths = [0 if mode is None else n for mode, n in zip(modes, halo, strict=True)]
    inner = tuple(slice(k, k + n) for k, n in zip(widths, array.shape, strict=True))
    assert_same(found, fn(pad(array, halo, modes))[inner])


@pytest.mark.parametrize("size", [(40, 40), (40, 120), 120])
def test_a_halo_too_small_for_the_boundary_is_refused_even_with_no_cut(in_process, size):
    fn = partial(ndimage.uniform_filter1d, size=7)
    with pytest.raises(ConfigError, match=r"Pass halo=\(1, 3\)"):
        in_process.tiles(fn, field(120, 120), size=size, halo=1, boundary=(None, "wrap"))


def test_a_function_that_wraps_is_right_with_that_boundary(in_process):
    def step(block):
        return block - np.roll(block, 1, axis=1)

    array = field(50, 60)
    assert_same(in_process.tiles(step, array, size=16, halo=1, boundary="wrap"), step(array))


SCALES = [Fraction(each) for each in ("1", "1/2", "1/3", "2", "4", "3/2", "2/3")]


@pytest.mark.slow
@given(cases(), one_each(SCALES), st.booleans())
def test_a_scaled_result_is_the_whole_arrays_whatever_is_left_over(in_process, case, scales, keeps):
    array, size, halo = case
    scales = scales[: array.ndim]

    def fn(block):
        return resample(lopsided(block, halo, mode="nearest"), scales, keeps)

    if fn(array).size:
        found = in_process.tiles(fn, array, size=size, halo=halo, scale=list(map(float, scales)))
        assert_same(found, fn(array))


def test_a_function_that_needs_whole_cells_is_told_of_the_rest_first(in_process):
    def means(block):
        return block.reshape(len(block) // 2, 2, -1, 2).mean(axis=(1, 3))

    assert_same(in_process.tiles(means, field(40, 30), size=7, scale=0.5), means(field(40, 30)))
    with pytest.raises(ConfigError, match="isn't a multiple"):
        in_process.tiles(means, field(41, 30), size=7, scale=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "order"), [((401, 401), 1), ((1001, 400), 1), ((400, 403), 0), ((101, 123), 1)]
)
@pytest.mark.parametrize("where", [None, lambda tile: tile.index == 1])
def test_a_function_that_stretches_the_rest_is_refused(in_process, shape, order, where):
    fn = partial(transform.rescale, scale=0.5, order=order)
    array = field(*shape, dtype=float)
    with pytest.raises(ConfigError, match="stretches"):
        in_process.tiles(fn, array, size=40, halo=8, scale=0.5, where=where)
    even = array[:100, :100]
    np.testing.assert_allclose(in_process.tiles(fn, even, size=40, halo=8, scale=0.5), fn(even))


@pytest.mark.parametrize("halo", [0, 2])
@pytest.mark.parametrize("width", [121, 123])
def test_stretching_is_found_whichever_way_a_half_is_rounded(in_process, width, halo):
    fn = partial(transform.rescale, scale=0.5, order=0, anti_aliasing=False)
    with pytest.raises(ConfigError, match="stretches"):
        in_process.tiles(fn, field(40, width), size=30, halo=halo, scale=0.5)


@pytest.mark.slow
def test_the_seam_check_follows_scale(in_process):
    def fn(block):
        return halve(ndimage.uniform_filter(block, 9))

    with pytest.raises(ConfigError, match="Pass halo=4"):
        in_process.tiles(fn, field(121, 120), size=32, halo=1, scale=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("out", ["a.tif", "a.nc", "a.zarr/a", None])
@pytest.mark.parametrize("kind", ["path", "xarray"])
@pytest.mark.parametrize("scales", [("1/2", "1/2"), ("3", "1/4")])
def test_the_place_follows_scale(in_process, kind, out, scales):
    import rioxarray

    scales = list(map(Fraction, scales))
    array = field(41, 50)
    source = save("in.tif", array)
    if kind == "xarray":
        source = rioxarray.open_rasterio(source).squeeze().load()
    elif out is None:
        return
    fn = partial(resample, scales=scales, keeps_rest=True)
    found = in_process.tiles(fn, source, out, size=16, scale=scales)
    found = open_labelled(out) if out else found
    expected = rasterio.Affine(30 / scales[1], 0, 5e5, 0, -30 / scales[0], 4e6)
    assert np.array_equal(found, fn(array))
    assert found.rio.transform().almost_equals(expected)
    assert found.rio.transform(recalc=True).almost_equals(expected)
    assert found.rio.crs == "EPSG:32616"


def test_coordinates_are_coarsened_as_xarray_does_it(in_process):
    lat = np.linspace(-1, 1, 12) ** 3
    time = np.datetime64("2000-01-01", "ns") + np.arange(8) * np.timedelta64(1, "D")
    array = xr.DataArray(field(8, 12), {"time": time, "lat": lat})
    array = array.assign_coords(height=array * 2, name=("lat", list("abcdefghijkl")))
    fn = partial(resample, scales=[Fraction(1, 2), Fraction(1, 4)], keeps_rest=False)
    found = in_process.tiles(
        fn, array, size={"time": 4, "lat": 4}, scale={"time": 0.5, "lat": 0.25}
    )
    xr.testing.assert_allclose(found, array.drop_vars("name").coarsen(time=2, lat=4).sum())


def test_longitudes_are_averaged_across_the_date_line(in_process):
    array = xr.DataArray(field(2, 4), {"lat": [0, 1], "lon": [179, -179, -177, -175]})
    assert (in_process.tiles(halve, array, scale=0.5).lon % 360).values.tolist() == [180, 184]


def test_control_points_follow_scale(in_process):
    points = [rasterio.control.GroundControlPoint(r, c, c, r) for r, c in [(0, 0), (8, 4), (2, 8)]]
    source = save("in.tif", field(8, 8), gcps=points, transform=None)
    in_process.tiles(halve, source, "a.tif", scale=0.5)
    with rasterio.open("a.tif") as file:
        assert [(p.row, p.col) for p in file.gcps[0]] == [(0, 0), (4, 2), (1, 4)]


@pytest.mark.parametrize("nodata", [0, -9999])
def test_gaps_follow_scale(in_process, nodata):
    array = field(20, 20, dtype="int16") + 1
    array[5:9, 3:12] = nodata

    def least(block):
        return block.reshape(len(block) // 2, 2, -1, 2).min(axis=(1, 3))

    in_process.tiles(least, save("in.tif", array, nodata=nodata), "a.tif", size=8, scale=0.5)
    assert np.array_equal(open_labelled("a.tif").isnull(), least(array) == nodata)


def tiles_of(mask, size):
    """The pixels of every tile that has a true one."""
    for axis, step in enumerate(size):
        length = mask.shape[axis]
        mask = np.logical_or.reduceat(mask, np.arange(0, length, step), axis)
        mask = mask.take(np.arange(length) // step, axis)
    return mask


@pytest.mark.slow
@given(cases(), st.sampled_from([0, 0.01, 0.1, 1]), st.booleans())
def test_only_tiles_with_a_true_pixel_are_computed(in_process, case, share, as_function):
    array, size, halo = case
    mask = field(*array.shape, seed=5) < 100 * share
    kept = tiles_of(mask, size)
    take_log(Path("log"))

    def fn(block, tile):
        with open("log", "a") as log:
            print(int(kept[tile.write].all()), file=log)
        return lopsided(block, halo) / 2

    where = (lambda tile: mask[tile.write].any()) if as_function else mask
    found = in_process.tiles(fn, array, size=size, halo=halo, where=where)
    assert_same(found, np.where(kept, lopsided(array, halo) / 2, 0))
    seen = take_log(Path("log"))
    assert set(seen) == {1} if mask.any() else len(seen) == 1


@pytest.mark.slow
@given(cases(), st.integers(2, 6), st.sampled_from(["kept", "dropped", "stretched"]))
def test_a_coarse_mask_loses_no_true_pixel_however_it_was_made(in_process, case, width, rest):
    array, size, _ = case
    cells = [max(1, n // width) if rest == "dropped" else -(-n // width) for n in array.shape]
    coarse = mask = field(*cells, seed=3) < 20
    for axis, (n, m) in enumerate(zip(array.shape, cells, strict=True)):
        by_width = rest != "stretched" and n % m
        mask = mask.take(
            np.arange(n) // width if by_width else np.arange(n) * m // n, axis, mode="clip"
        )
    found = in_process.tiles(lambda b: b + 1, array, size=size, where=coarse, check_seams=False)
    assert (found[mask] == array[mask] + 1).all()
    if not np.remainder(array.shape, cells).any():
        assert np.array_equal(found != 0, tiles_of(mask, size))


@pytest.mark.slow
def test_skipped_tiles_are_not_read_even_by_the_seam_check(in_process):
    class Guarded:
        shape = (200, 200)
        dtype = np.dtype("f4")

        def __getitem__(self, window):
            assert max(window[0].stop, window[1].stop) <= 61
            return field(200, 200)[window]

    where = np.zeros((10, 10), bool)
    where[:3, :3] = True
    found = in_process.tiles(blur, Guarded(), size=20, halo=1, where=where)
    assert_same(found[:60, :60], blur(field(200, 200))[:60, :60])
    with pytest.raises(ConfigError, match="Pass halo=1"):
        in_process.tiles(blur, Guarded(), size=20, where=where)


@pytest.mark.slow
@pytest.mark.parametrize("out", ["a.tif", "a.nc", "a.h5", "a.zarr/a"])
@pytest.mark.parametrize(("nodata", "decode"), [(-9999, None), (255, None), (-9999, True)])
def test_skipped_tiles_are_the_outputs_gaps(cluster, out, nodata, decode):
    array = field(40, 40, dtype="int16")
    mask = save(
        "mask.tif", np.eye(4, dtype="u1"), transform=rasterio.Affine(300, 0, 5e5, 0, -300, 4e6)
    )
    source = save("in.tif", array, nodata=nodata)
    cluster.tiles(np.positive, source, out, size=10, where=mask, decode=decode)
    expected = np.where(np.kron(np.eye(4), np.ones((10, 10))), array, np.nan)
    assert np.array_equal(open_labelled(out), expected, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 7, 20, 100])
@pytest.mark.parametrize("place", [(1, 1), (0, 0), np.s_[::2, ::2]])
def test_too_small_a_halo_is_found_on_lone_tiles(in_process, size, place):
    fn = partial(ndimage.gaussian_filter, sigma=2)
    array = field(6 * size + 30, 6 * size + 30, dtype=float)
    mask = np.zeros([-(-n // size) for n in array.shape], bool)
    mask[place] = True
    mask = mask.repeat(size, 0).repeat(size, 1)[: len(array), : len(array)]
    with pytest.raises(ConfigError, match=r"halo is too small|Pass halo=8"):
        in_process.tiles(fn, array, size=size, halo=2, where=mask)
    assert_same(in_process.tiles(fn, array, size=size, halo=8, where=mask), fn(array) * mask)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 7, 20])
@pytest.mark.parametrize("place", [(1, 1), (0, 0), np.s_[::2, ::2]])
def test_too_small_a_halo_is_found_on_lone_tiles_that_are_combined(in_process, size, place):
    def total(block, tile):
        return lopsided(block, (5, 5))[tile.crop].sum()

    array = field(6 * size + 30, 6 * size + 30, dtype=int)
    mask = np.zeros([-(-n // size) for n in array.shape], bool)
    mask[place] = True
    mask = mask.repeat(size, 0).repeat(size, 1)[: len(array), : len(array)]
    options = {"size": size, "where": mask, "combine": operator.add}
    expected = lopsided(array, (5, 5))[mask].sum()
    assert in_process.tiles(total, array, halo=5, **options) == expected
    for halo in (0, 2, 4):
        with pytest.raises(ConfigError, match="halo"):
            in_process.tiles(total, array, halo=halo, **options)


@pytest.mark.slow
@pytest.mark.parametrize("halo", [0, 2])
def test_honest_values_of_lone_tiles_pass_and_no_skipped_tile_is_tried(in_process, halo):
    def noting(block, tile, fn):
        with open("log", "a") as log:
            print(tile.index, file=log)
        return fn(block, tile)

    array = field(64, 64)
    options = {"size": 8, "halo": halo, "where": lambda tile: tile.index == 9}
    for fn in (
        lambda b, tile: b[tile.crop].sum(),
        lambda b, tile: [(tile.index, b.mean(), *b.shape)],
        lambda b, tile: [(tile.write[0].start, b[tile.crop].mean())],
        lambda b, tile: b[tile.crop].sum() if halo else b.sum(),
        lambda b, tile: np.random.default_rng().random(),
    ):
        in_process.tiles(partial(noting, fn=fn), array, combine=operator.add, **options)
    assert set(take_log(Path("log"))) == {9}


@pytest.mark.slow
@pytest.mark.parametrize("out", [None, "a.npy", "a.zarr"])
@pytest.mark.parametrize("labels", [False, True])
def test_kept_results_follow_a_changed_where(in_process, out, labels):
    def fn(block):
        return ndimage.label(block)[0] if labels else block + 1

    array = field(16, 16) > 50
    top = np.arange(16)[:, None] + np.zeros(16) < 8
    options = {"size": 8, "halo": 1, "labels": labels, "checkpoint": "ckpt", "check_seams": False}
    for mask in (top | ~top, ~top, top, top | ~top):
        for if_changed in ({"if_changed": "keep"}, {}):
            found = in_process.tiles(fn, array, out, where=mask, **options, **if_changed)
            assert_same(load(out) if out else found, fn(array & mask) * mask)


def test_skipped_tiles_of_a_given_array_are_cleared(in_process):
    out = np.ones((4, 4))
    in_process.tiles(np.negative, np.ones((4, 4)), out, size=2, where=np.eye(2, dtype=bool))
    assert out.tolist() == [[-1, -1, 0, 0]] * 2 + [[0, 0, -1, -1]] * 2


def test_a_mask_of_other_ground_is_refused(in_process):
    array = xr.DataArray(field(20, 30), {"lat": np.arange(20), "lon": np.arange(30)})
    mask = array.lat + 0 * array.lon < 5
    for same in (mask, mask.T, mask[::2, ::3], mask.coarsen(lat=5, lon=4, boundary="trim").max()):
        found = in_process.tiles(np.exp, array / 100, size=10, where=same)
        assert found[:10].all() and not found[10:].any()
    for other in (mask[::-1], mask[::-2, ::2], mask[:10]):
        with pytest.raises(ConfigError, match="don't match"):
            in_process.tiles(np.negative, array, size=10, where=other)


@pytest.mark.slow
@given(cases(), st.sampled_from([None, "wrap"]), st.booleans())
def test_combined_histograms_are_the_whole_arrays(in_process, case, boundary, masked):
    array, size, halo = case
    mask = (array > 90) | (array == array.max()) if masked else np.ones(array.shape, bool)

    def histogram(block, tile):
        return np.bincount(lopsided(block, halo)[tile.crop].ravel() % 11, minlength=11)

    options = {"size": size, "halo": halo, "boundary": boundary, "where": mask}
    found = in_process.tiles(histogram, array, combine=operator.add, **options)
    whole = lopsided(pad(array, halo, [boundary] * 3), halo)
    whole = whole[tuple(slice(k, -k or None) for k in halo)] if boundary else whole
    assert_same(found, np.bincount(whole[tiles_of(mask, size)] % 11, minlength=11))


@pytest.mark.parametrize("halo", [0, 2])
@pytest.mark.parametrize(
    ("dims", "other"),
    [("tyx", "tyx"), ("tyx", "yx"), ("yx", "tyx"), ("yxt", "yx"), ("xty", "xty"), ("ytx", "ytx")],
)
def test_crop_fits_every_block_wherever_its_tiled_axes_stand(in_process, dims, other, halo):
    array = xr.DataArray(field(30, 20, 25, dtype=int), dims=("t", "y", "x"))
    sources = [(array if "t" in d else array[0]).transpose(*d) for d in (dims, other)]

    def sums(first, second, tile):
        if dims == other:
            assert_same(first[(..., *tile.crop)], first[tile.crop])
        return np.array([first[tile.crop].sum(), second[tile.crop].sum()])

    options = {"axes": ("y", "x"), "size": 8, "halo": halo, "combine": operator.add}
    found = in_process.tiles(sums, tuple(sources), **options)
    assert found.tolist() == [each.sum() for each in sources]


def test_sources_that_no_crop_fits_are_refused(in_process):
    array = xr.DataArray(field(3, 8, 8), dims=("t", "y", "x"))
    with pytest.raises(ConfigError, match="Transpose"):
        in_process.tiles(lambda a, b, tile: 0, (array, array.transpose(..., "t")), combine=max)


def test_without_combine_crop_has_only_the_tiled_axes(in_process):
    def fn(block, tile):
        rows, columns = tile.crop
        result = np.zeros_like(block)
        result[:, rows, columns] = block[:, rows, columns]
        return result

    assert_same(in_process.tiles(fn, field(3, 9, 9), size=4, halo=1), field(3, 9, 9))


def areas(mask):
    return np.bincount(ndimage.label(mask)[0].ravel())[1:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("halo", [0, 1])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda b: ndimage.label(b > 52)[1],
        lambda b: ndimage.label(b < 48)[1],
        lambda b: ndimage.label(ndimage.median_filter(b, 3) > 52)[1],
        lambda b: areas(b > 52),
    ],
)
def test_counting_objects_tile_by_tile_is_refused(in_process, fn, is_sparse, halo):
    array = ndimage.gaussian_filter(field(120, 120), 2)
    if is_sparse:
        array = np.pad(array, (20, 700), constant_values=50)
    with pytest.raises(ConfigError, match="labels=True"):
        in_process.tiles(fn, array, size=30, halo=halo, combine=operator.add)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "combine"),
    [
        *((fn, operator.add) for fn in (np.sum, np.mean, np.max, np.min, np.ptp, np.size, len)),
        *((fn, max) for fn in (np.mean, np.median, np.sum, lambda b: len(np.unique(b)))),
        (lambda b: [len(areas(b))], operator.add),
        (lambda b: [b.sum()], operator.add),
        (lambda b: list(np.unique(b)), operator.add),
        (lambda b: np.transpose(np.unique(b[b != 0], return_counts=True)).tolist(), operator.add),
        (lambda b: np.random.default_rng().random(), operator.add),
    ],
)
def test_honest_values_of_each_tile_pass_without_a_halo(in_process, fn, combine):
    mask = ndimage.gaussian_filter(field(60, 60), 2) > 52
    for array in (mask.astype(int), ndimage.label(mask)[0], field(60, 60) - 50):
        assert in_process.tiles(fn, array, size=30, combine=combine) is not None


def test_a_histogram_needs_the_same_bins_in_every_tile(in_process):
    array = np.random.default_rng(0).normal(size=(90, 90))
    options = {"size": 30, "combine": operator.add}
    with pytest.raises(ConfigError, match="its `range`"):
        in_process.tiles(lambda b: np.histogram(b)[0], array, **options)
    found = in_process.tiles(lambda b: np.histogram(b, range=(-2, 2))[0], array, **options)
    assert_same(found, np.histogram(array, range=(-2, 2))[0])


KILLED = """
import os, signal, sys
import numpy as np
import daskrig

def row(block, tile):
    with open("log", "a") as log:
        print(tile.index, file=log)
    return [int(block.sum())]

def join(first, second):
    if len(first) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
    return first + second

with daskrig.Cluster("debug", progress=False) as cluster:
    options = {"size": 2, "combine": join, "checkpoint": "ckpt", "check_seams": False}
    print(cluster.tiles(row, np.arange(40), **options))
"""


@pytest.mark.slow
def test_combining_resumes_after_a_kill(tmp_path):
    (tmp_path / "script.py").write_text(KILLED)
    for done, status in ((5, -9), (12, -9), (0, 0)):
        take_log(tmp_path / "log")
        run = subprocess.run(
            [sys.executable, "script.py", str(done)], stdout=subprocess.PIPE, timeout=120
        )
        assert run.returncode == status
    assert take_log(tmp_path / "log") == list(range(13, 20))
    assert run.stdout.decode().strip() == str(list(range(1, 80, 4)))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_results_are_combined_in_tile_order(cluster, name):
    @dataclasses.dataclass
    class Row:
        index: int
        total: int

    def rows(block, tile):
        return [Row(tile.index, int(block[tile.crop].sum()))]

    array = field(96, 96, dtype="int16")
    source = save(name, array, chunks=(32, 32))
    found = cluster.tiles(rows, source, size=8, halo=1, combine=operator.add)
    totals = array.reshape(12, 8, 12, 8).sum(axis=(1, 3)).ravel()
    assert found == [Row(*each) for each in enumerate(totals)]


@pytest.mark.parametrize(
    ("fn", "halo", "advice"),
    [
        (lambda b: b.sum(), 2, "crop with"),
        (lambda b, tile: collections.Counter(b.ravel().tolist()), 2, "crop with"),
        (lambda b: blur(b).sum(), 2, "crop with"),
        (lambda b, tile: blur(b, 3)[tile.crop].sum(), 0, "Try halo=4"),
        (lambda b, tile: (b / b.sum())[tile.crop].sum(), 1, "isn't local|Try halo"),
    ],
)
def test_values_that_tiling_would_spoil_are_refused(in_process, fn, halo, advice):
    with pytest.raises(ConfigError, match=advice):
        in_process.tiles(fn, field(90, 90, dtype=int), size=30, halo=halo, combine=operator.add)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "combine"),
    [
        (np.max, max),
        (lambda b: 1, operator.add),
        (lambda b: [b.shape], operator.add),
        (lambda b, tile: [tile], operator.add),
        (lambda b, tile: f"{tile.index},", operator.add),
        (lambda b, tile: [b[tile.crop].mean()], operator.add),
        (lambda b, tile: b[tile.crop].sum(), operator.add),
        (lambda b, tile: None, lambda a, b: None),
    ],
)
def test_values_that_go_by_tile_are_not_refused(in_process, fn, combine):
    array = field(90, 90)
    options = {"size": 30, "halo": 2}
    each = in_process.tiles(
        lambda b, tile: [(b, tile)], array, combine=operator.add, check_seams=False, **options
    )
    takes_tile = "tile" in getattr(getattr(fn, "__code__", None), "co_varnames", ())
    expected = functools.reduce(combine, [fn(*pair[: 1 + takes_tile]) for pair in each])
    assert in_process.tiles(fn, array, combine=combine, **options) == expected


def test_a_checkpoint_keeps_the_values_to_combine(in_process, tmp_path):
    log = tmp_path / "log"
    fn = counted(lambda block: [block.sum() or 1 // int(not (tmp_path / "stop").exists())], log)
    options = {"size": 1, "combine": operator.add, "checkpoint": "ckpt", "check_seams": False}
    (tmp_path / "stop").touch()
    with pytest.raises(TaskError, match="1 of 4"):
        in_process.tiles(fn, np.array([5, 0, 6, 7]), errors="return", **options)
    (tmp_path / "stop").unlink()
    assert take_log(log) == [0, 2, 3]
    for computed in ([1], []):
        assert in_process.tiles(fn, np.array([5, 0, 6, 7]), **options) == [5, 1, 6, 7]
        assert take_log(log) == computed


@pytest.mark.parametrize(
    "change", [{"boundary": "wrap"}, {"where": np.eye(2, dtype=bool)}, {"labels": True}]
)
def test_a_checkpoint_notices_other_arguments(in_process, change):
    options = {"size": 4, "halo": 1, "checkpoint": "ckpt"}
    in_process.tiles(np.negative, np.ones((8, 8), int), **options)
    with pytest.raises(ConfigError, match=next(iter(change))):
        in_process.tiles(np.negative, np.ones((8, 8), int), **options, **change)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FILES, None])
@pytest.mark.parametrize("shape", [(41, 50), (9, 41, 50)])
def test_the_arguments_work_together_in_every_format(cluster, tmp_path, name, shape):
    array = field(*shape, dtype="int32")
    source = save(name.replace("a.", "in."), array, chunks=(8,) * len(shape)) if name else array
    mask = np.zeros(shape, bool)
    mask[..., 3, 49] = mask[..., 40, 0] = mask[..., 20, 20] = True
    size = (4, 10, 10)[-len(shape) :]
    halo = (0, 2, 2)[-len(shape) :]
    log = tmp_path / "log"
    options = {"size": size, "halo": halo, "scale": (1, 0.5, 0.5)[-len(shape) :], "where": mask}
    fn = counted(lambda block: halve(blur(block)), log)
    expected = halve(blur(pad(array, halo, ["wrap"] * 3)))[..., 1:-1, 1:-1]
    expected *= tiles_of(mask, size)[..., :40:2, ::2]
    for computes in (True, False):
        found = cluster.tiles(fn, source, name, boundary="wrap", checkpoint="ckpt", **options)
        assert_same(load(name) if name else found, expected)
        assert bool(take_log(log)) == computes


@pytest.mark.parametrize("dims", [("time", "lat", "lon"), ("lon", "time", "lat")])
@pytest.mark.parametrize(
    "options",
    [
        {"halo": {"lat": 1, "lon": 3}, "size": {"lon": 8, "lat": 5}},
        {"axes": ("lon", "lat"), "halo": (3, 1), "size": (8, 5)},
        {"axes": ["lat", "lon"], "halo": {"lon": 3, "lat": 1}, "size": {"lat": 5}},
        {"halo": {"lat": 1, "lon": 3}, "size": {"time": 2}},
    ],
)
def test_axes_go_by_name(in_process, dims, options):
    array = xr.DataArray(field(4, 12, 20, dtype=int), dims=("time", "lat", "lon")).transpose(*dims)
    halo = [{"lat": 1, "lon": 3}.get(dim, 0) for dim in dims]
    boundary = {"lon": "wrap", "lat": "wrap"}
    found = in_process.tiles(partial(lopsided, halo=halo), array, boundary=boundary, **options)
    assert found.dims == dims
    assert_same(found.values, lopsided(array.values, halo, mode="wrap"))


def test_named_axes_are_found_in_a_result_with_other_axes(in_process):
    array = xr.DataArray(field(4, 12, 12), dims=("time", "lat", "lon"))
    for fn in (lambda b: b.max(axis=0), lambda b: np.stack([b, -b])):
        found = in_process.tiles(fn, array, axes=("lat", "lon"), size=4)
        assert_same(found.values, fn(array.values))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"axes": "depth"}, r"no axis named 'depth'. Its axes are \('y', 'x'\)"),
        ({"axes": "y", "halo": {"x": 1}}, "'x', which isn't tiled"),
        ({"axes": ("y", "y")}, "different axes"),
        ({"halo": {"x": -1}}, "at least 0"),
        ({"source": np.ones((4, 4)), "halo": {"x": 1}}, "names none"),
        ({"boundary": "periodic"}, "'wrap'"),
        ({"boundary": np.nan}, "which holds int"),
        ({"boundary": ("wrap",) * 3}, "3 values"),
        ({"source": None, "shape": (4, 4), "boundary": 0}, "there is none"),
        *[({"scale": bad}, "ratio") for bad in (0, -1, np.nan, np.pi, "2", True)],
        ({"where": np.ones((9, 9), bool)}, "or coarser"),
        ({"where": np.ones(8, bool)}, "2 tiled axes"),
        ({"where": field(8, 8)}, "boolean mask"),
        ({"where": lambda tile: None}, "returned None"),
        ({"where": "missing.npy"}, "Can't open"),
        ({"where": lambda tile: False, "combine": max}, "nothing to combine"),
        ({"combine": "sum"}, "function of two"),
        ({"combine": max, "out": "a.npy"}, "`out` has no meaning"),
        ({"combine": max, "labels": True}, "`labels` has no meaning"),
        ({"combine": max, "scale": 2}, "`scale` has no meaning"),
        ({"labels": True, "halo": 1, "scale": 1 / 3, "boundary": "wrap"}, "doesn't divide"),
        ({"scale": 2, "out": np.ones((8, 8))}, r"not \(16, 16\)"),
        ({"out": Output(np.ones((8, 8)))}, "takes a path"),
        ({"out": Output("a.npy", nodata=0)}, "can't have `nodata`"),
        ({"out": Output("a.npy", compression="zstd")}, "takes 'none'"),
        ({"out": Output("a.zarr", cog=True)}, "can't have `cog`"),
        ({"out": Output("a.ome.tif", cog=True)}, "can't have `cog`"),
        ({"out": Output("a.nc", compression="lzf")}, "'deflate'"),
        ({"out": Output("a.tif", compression="jpeg")}, "'deflate'"),
        ({"out": Output("a.tif", chunks=100)}, "multiples of 16"),
        ({"out": Output("a.tif", chunks=(16, 32), cog=True)}, "square"),
        ({"out": Output("a.zarr", chunks=0)}, "at least 1"),
        ({"out": Output("a.zarr", chunks={"z": 1})}, "no axis named"),
        ({"out": Output("a.zarr", nodata="none")}, "is a number"),
        ({"out": Output("a.nc", attrs={"scale_factor": 2})}, "can't have the name"),
        *[({"out": Output(name, attrs={"a": {1}})}, "attr|tag") for name in FILES],
    ],
)
def test_what_has_no_meaning_is_refused_before_any_tile(in_process, tmp_path, options, error):
    source = xr.DataArray(np.ones((8, 8), int), dims=("y", "x"))
    with pytest.raises(ConfigError, match=error):
        in_process.tiles(counted(np.negative, tmp_path / "log"), **{"source": source, **options})
    assert not list(tmp_path.glob("log")) + list(tmp_path.glob("a.*"))
