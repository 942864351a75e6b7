"""How many items go in a batch."""

import pytest

from daskrig._dispatch.batch_size import BatchSizer

MIB = 2**20
MANY = 10**9


def after(*seconds, result_bytes=0):
    sizer = BatchSizer()
    sizer.observe(seconds, result_bytes)
    return sizer


def test_items_go_one_by_one_until_one_has_finished_and_whenever_they_are_slow():
    for sizer in (BatchSizer(), after(60.0)):
        assert (sizer.next_batch(2, MANY), sizer.full_batch(2)) == (1, 1)


@pytest.mark.parametrize(("slots", "items"), [(2, 500), (1000, 5000), (10_000, 10_000)])
def test_batches_last_half_a_second_and_lengthen_with_the_workers(slots, items):
    assert after(0.0005, 0.0015).next_batch(slots, MANY) == items


def test_items_too_quick_for_the_clock_fill_the_largest_batch():
    assert after(0.0).next_batch(2, MANY) == 10_000


@pytest.mark.parametrize(
    ("left", "out", "items"),
    [(400, 0, 100), (40, 20, 15), (22, 1, 11), (23, 0, 12), (10, 13, 11), (1, 1, 1)],
)
def test_batches_shrink_towards_the_end_but_get_tiny_only_to_share_few_items(left, out, items):
    assert after(0.001).next_batch(2, left, out) == items


def test_large_arguments_or_results_keep_a_batch_within_8_mib():
    sizer = after(0.001, 0.001, result_bytes=8 * MIB)
    assert sizer.next_batch(2, MANY) == 2
    sizer.observe([0.001], 0)
    assert sizer.next_batch(2, MANY) == 4
    sizer.argument_bytes = 100 * MIB
    assert sizer.next_batch(2, MANY) == 1


def test_batches_shrink_at_once_after_slow_items_and_grow_back_in_steps():
    sizer = after(0.001)
    sizes = []
    for seconds in (60.0, 0.001, 0.001, 0.001):
        sizer.observe([seconds], 0)
        sizes.append(sizer.next_batch(2, MANY))
    assert sizes == [1, 16, 256, 500]


def test_one_slow_item_is_remembered_for_a_while():
    sizer = after(0.001, 60.0)
    remembered = []
    for _ in range(100):
        sizer.observe([0.001], 0)
        remembered.append(sizer.longest)
    assert 50 < remembered[0] < 60
    assert remembered[-1] < 1


def test_the_last_empty_items_are_shared_although_they_take_no_time():
    assert after(1e-8).next_batch(2, 10_000, 10_000) < 5000
