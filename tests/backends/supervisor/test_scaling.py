"""How many workers a cluster is to have."""

import pytest

from daskrig._backends.supervisor.scaling import ScalingPolicy
from daskrig._events import Demand


def policy(low=0, high=10, idle_timeout=None, **state):
    return ScalingPolicy(low, high, 2, idle_timeout, shrink_delay=30, last_busy=0, **state)


def demands(*slots):
    return {str(number): Demand(str(number), count) for number, count in enumerate(slots)}


@pytest.mark.parametrize(
    ("state", "workers"),
    [
        ({}, 0),
        ({"low": 3}, 3),
        ({"demands": demands(2, 3)}, 3),  # two threads each, rounded up
        ({"demands": demands(99)}, 10),
        ({"awaited": 4}, 4),
        ({"in_setup": 5}, 5),
        ({"dask_workers": 6}, 6),
        ({"dask_tasks": 50}, 1),  # Dask's own estimate decides on any more
    ],
)
def test_there_are_enough_workers_for_every_kind_of_work_within_the_range(state, workers):
    assert policy(**state).wanted(1) == workers


def test_the_number_falls_only_when_the_need_has_been_lower_for_the_whole_delay():
    scaling = policy(awaited=4)
    scaling.wanted(100)
    scaling.wanted(120)
    scaling.awaited = 1
    assert [scaling.wanted(now) for now in (121, 150, 151)] == [4, 4, 1]


def test_idleness_releases_even_the_minimum_but_not_the_workers_that_hold_results():
    scaling = policy(low=3, idle_timeout=20, awaited=5)
    scaling.wanted(100)
    scaling.awaited = 0
    assert [scaling.wanted(now) for now in (120, 121)] == [5, 0]
    scaling.dask_workers = 2
    assert scaling.wanted(122) == 2
    scaling.dask_workers = 99
    assert scaling.wanted(123) == 10


def test_after_idleness_the_earlier_need_is_forgotten():
    scaling = policy(idle_timeout=5, awaited=5)
    scaling.wanted(100)
    scaling.awaited = 0
    scaling.wanted(106)
    scaling.demands = {"driver": Demand("driver", 0, {4000: 1})}
    assert scaling.wanted(107) == 0


def test_larger_workers_book_no_more_memory_than_the_ordinary_ones_but_one_is_always_allowed():
    wishes = {"a": {2000: 1, 3000: 9, 99_000: 4}, "b": {2000: 2}}
    scaling = policy(demands={name: Demand(name, 0, larger) for name, larger in wishes.items()})
    assert scaling.larger(1000) == {2000: 3, 3000: 3, 99_000: 1}


def test_each_worker_goes_once_it_has_had_no_work_for_the_idle_timeout():
    scaling = policy(low=10, idle_timeout=20)
    slots = {0: 20, 10: 8, 25: 1, 50: 12}
    wanted = {}
    for now in range(52):
        if now in slots:
            scaling.demands = demands(slots[now])
        wanted[now] = scaling.wanted(now)
    assert [wanted[now] for now in (29, 30, 44, 45, 49, 50)] == [10, 4, 4, 1, 1, 6]


def test_a_job_in_which_an_item_runs_is_not_idle():
    scaling = policy(low=8, idle_timeout=20, demands=demands(2), in_busy_jobs=8)
    assert scaling.wanted(100) == 8


def test_new_work_brings_the_minimum_back_after_all_were_released():
    scaling = policy(low=8, idle_timeout=20)
    assert scaling.wanted(100) == 0
    scaling.demands = demands(1)
    assert scaling.wanted(200) == 8
