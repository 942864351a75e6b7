"""The seam check for a `combine` that selects, and for filters that don't crop."""

import operator
import re
from functools import partial

import numpy as np
import pytest
from scipy import ndimage
from tile_files import field

from daskrig import ConfigError

pytestmark = pytest.mark.slow


def images(seed=0):
    random = np.random.default_rng(seed)
    noise = random.random((300, 350))
    spots = np.zeros(noise.shape)
    spots[random.integers(0, 300, 15), random.integers(0, 350, 15)] = random.random(15) + 1
    return noise, spots, (noise * 1000).astype("u2"), ndimage.gaussian_filter(noise, 15)


def peak(values, window=(slice(0, None),) * 2):
    y, x = np.unravel_index(values.argmax(), values.shape)
    return values.max(), y + window[0].start, x + window[1].start


def widest(first, second):
    return min(first[0], second[0]), max(first[1], second[1])


def top_five(*values):
    return np.sort(np.concatenate(values, axis=None))[-5:]


SELECTIONS = {
    "max": (lambda values, _: values.max(), max),
    "range": (lambda values, _: (values.min(), values.max()), widest),
    "peak": (peak, max),
    "top": (lambda values, _: top_five(values), top_five),
}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_the_halo_that_a_refusal_suggests_gives_the_whole_arrays_value(in_process, selection):
    select, combine = SELECTIONS[selection]
    smooth = partial(ndimage.gaussian_filter, sigma=2, output=float)

    def fn(block, tile):
        return select(smooth(block)[tile.crop], tile.write)

    for image in images():
        run = partial(in_process.tiles, fn, image, size=100, combine=combine)
        with pytest.raises(ConfigError, match="Try halo=") as refusal:
            run(halo=2)
        halo = int(re.search(r"halo=(\d+)", str(refusal.value))[1])
        assert np.array_equal(run(halo=halo), select(smooth(image), (slice(0, None),) * 2))


@pytest.mark.parametrize("boundary", [None, "wrap"])
@pytest.mark.parametrize("origin", [-2, 0, 2])
def test_a_halo_that_is_short_by_one_on_one_side_is_refused(in_process, origin, boundary):
    smooth = partial(ndimage.uniform_filter, size=5, origin=origin, mode=boundary or "reflect")
    reach = 2 + abs(origin)

    def fn(block, tile):
        return smooth(block)[tile.crop].max()

    for image in images()[:2]:
        run = partial(in_process.tiles, fn, image, size=100, boundary=boundary, combine=max)
        assert run(halo=reach) == pytest.approx(smooth(image).max())
        with pytest.raises(ConfigError, match="halo"):
            run(halo=reach - 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda b: ndimage.gaussian_filter(b, 2).max(),
        lambda b: ndimage.gaussian_filter(b, 10, output=float).max(),
        lambda b: np.hypot(*np.gradient(b)).max(),
        lambda b: (ndimage.gaussian_filter(b, 2).max(), 1),
        lambda b: (b.max(), ndimage.gaussian_filter(b, 2, output=float).max()),
    ],
)
def test_the_maximum_of_a_filter_that_does_not_crop_is_refused(in_process, fn):
    for image in images():
        with pytest.raises(ConfigError, match=r"tile\.crop"):
            in_process.tiles(fn, image, size=100, combine=max)


def test_the_largest_step_between_neighbours_needs_a_halo(in_process):
    def fn(block):
        return abs(np.diff(block)).max()

    image = images()[0]
    assert in_process.tiles(fn, image, size=100, halo=1, combine=max) == fn(image)
    with pytest.raises(ConfigError, match="halo"):
        in_process.tiles(fn, image, size=100, combine=max)


def test_positions_must_be_those_in_the_array(in_process):
    def in_block(block):
        return np.argwhere(block > 0.99).tolist()

    def in_array(block, tile):
        return (np.argwhere(block > 0.99) + [part.start for part in tile.read]).tolist()

    image = images()[0]
    options = {"size": 100, "combine": operator.add}
    assert sorted(in_process.tiles(in_array, image, **options)) == in_block(image)
    with pytest.raises(ConfigError, match=r"tile\.read"):
        in_process.tiles(in_block, image, **options)


def test_a_count_after_a_wide_filter_that_does_not_crop_is_refused(in_process):
    def fn(block):
        return (ndimage.gaussian_filter(block, 10) > 0.5).sum()

    for seed in range(3):
        with pytest.raises(ConfigError, match=r"tile\.crop"):
            in_process.tiles(fn, images(seed)[3], size=100, combine=operator.add)


@pytest.mark.parametrize("stride", [2, 4, 10])
def test_a_sum_of_every_few_pixels_is_not_refused(in_process, stride):
    def fn(block):
        return block[::stride, ::stride].sum()

    image = images()[0]
    assert in_process.tiles(fn, image, size=100, combine=operator.add) == pytest.approx(fn(image))


@pytest.mark.parametrize("halo", [0, 3])
@pytest.mark.parametrize("boundary", [None, "wrap"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda b, tile: b.max(),
        lambda b, tile: b[tile.crop].max(),
        lambda b, tile: (b[tile.crop] > 90).any(),
        lambda b, tile: np.nanmax(np.where(b > 20, b, np.nan)[tile.crop], initial=0),
    ],
)
def test_a_maximum_that_needs_no_halo_is_not_refused(in_process, fn, halo, boundary):
    for array in (field(90, 90), field(90, 90, dtype=int), np.zeros((90, 90))):
        found = in_process.tiles(fn, array, size=30, halo=halo, boundary=boundary, combine=max)
        assert found == in_process.tiles(fn, array, size=90, combine=max)


@pytest.mark.parametrize("halo", [0, 3])
def test_peaks_that_tie_are_not_refused(in_process, halo):
    for seed in range(3):
        for image in (images(seed)[2], images(seed)[2] // 400):
            fn = lambda b, tile: peak(b[tile.crop], tile.write)  # noqa: E731
            value, y, x = in_process.tiles(fn, image, size=100, halo=halo, combine=max)
            assert value == image[y, x] == image.max()


def test_a_peak_that_has_no_halo_need_not_crop(in_process):
    def fn(block, tile):
        return peak(block, tile.write)

    for image in images():
        value, y, x = in_process.tiles(fn, image, size=100, combine=max)
        assert value == image[y, x] == image.max()


def test_the_largest_object_needs_only_a_halo_that_holds_it(in_process):
    def largest(block):
        return np.bincount(ndimage.label(block)[0].ravel(), minlength=2)[1:].max()

    mask = ndimage.gaussian_filter(images()[0], 1) > 0.65
    assert in_process.tiles(largest, mask, size=100, halo=12, combine=max) == largest(mask)
    with pytest.raises(ConfigError, match="halo"):
        in_process.tiles(largest, mask, size=100, combine=max)


def test_a_random_maximum_goes_ahead(in_process):
    def fn(block, tile):
        return (block + np.random.default_rng().random(block.shape))[tile.crop].max()

    for _ in range(20):  # Now and then, two of its values agree by chance.
        assert in_process.tiles(fn, images()[0], size=100, halo=1, combine=max) > 1


@pytest.mark.parametrize("noise", [0.002, 0.005, 0.01])
def test_a_sum_with_noise_as_large_as_rounding_goes_ahead(in_process, noise):
    def fn(block, tile):
        return np.random.default_rng().normal(block, noise)[tile.crop].sum()

    image = images()[0]
    for _ in range(10):
        total = in_process.tiles(fn, image, size=100, halo=1, combine=operator.add)
        assert total == pytest.approx(image.sum(), rel=0.01)


@pytest.mark.parametrize("halo", [0, 4])
def test_a_maximum_that_its_tile_has_seeded_goes_ahead(in_process, halo):
    def fn(block, tile):
        return np.random.default_rng(tile.index).normal(block)[tile.crop].max()

    assert in_process.tiles(fn, images()[0], size=100, halo=halo, combine=max) > 1


def test_a_filter_that_also_returns_its_tile_is_checked(in_process):
    def fn(block, tile):
        return ndimage.gaussian_filter(block, 2)[tile.crop].max(), tile.index

    with pytest.raises(ConfigError, match="halo"):
        in_process.tiles(fn, images()[0], size=100, halo=1, combine=max)


def test_a_random_sum_that_counts_its_halo_is_refused(in_process):
    def fn(block):
        return np.random.default_rng().normal(block, 0.001).sum()

    with pytest.raises(ConfigError, match="counts the halo"):
        in_process.tiles(fn, images()[0], size=100, halo=8, combine=operator.add)
