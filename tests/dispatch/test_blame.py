"""The table of docs/failures.md: which deaths cost an item an attempt, and what it is told."""

import math
from dataclasses import replace

import pytest

from daskrig._dispatch.blame import ItemHistory, Need, Scene, judge
from daskrig._events import WorkerEnded

STACK = 'File "model.py", line 7, in fit'
NO_DOUBT = Scene(
    seconds=30.0,
    overdue=False,
    crowded=False,
    seen=True,
    only=True,
    fresh=True,
    whole_job=False,
    memory=0,
    max_memory=0,
)


def verdict(cause, history, detail="signal 11", **circumstances):
    death = WorkerEnded("a", cause, detail, (), STACK)
    return judge(death, replace(NO_DOUBT, **circumstances), history)


@pytest.mark.parametrize(
    ("cause", "circumstances", "message"),
    [
        ("timeout", {"overdue": True}, "timed out, and was stopped after 30"),
        ("walltime", {"whole_job": True}, "needs longer than the walltime: it had a job to itself"),
        ("walltime", {"whole_job": True}, "ended after 30"),
        ("memory", {}, "ran out of memory: signal 11"),
        ("memory", {"max_memory": 8}, "ran out of memory"),
        ("memory", {"memory": 4}, "ran out of memory"),
        ("crash", {}, "crashed its worker with signal 11"),
    ],
)
def test_a_sure_culprit_fails_with_the_cause_and_its_stack(cause, circumstances, message):
    failure = verdict(cause, ItemHistory(), **circumstances)
    assert (failure.kind, failure.text) == (cause, STACK)
    assert message in failure.message


@pytest.mark.parametrize(
    ("cause", "doubt"),
    [
        ("timeout", {"overdue": True, "crowded": True}),
        ("memory", {"only": False}),
        ("memory", {"fresh": False}),
        ("crash", {"only": False}),
    ],
)
def test_a_suspect_is_tried_alone_at_no_charge_and_keeps_its_other_needs(cause, doubt):
    history = ItemHistory(need=Need(memory=4, seconds=9.0))
    assert verdict(cause, history, **doubt) is None
    assert history == ItemHistory(need=Need(alone=True, memory=4, seconds=9.0))


@pytest.mark.parametrize("cause", ["evicted", "retired", "recycled", "timeout"])
def test_an_item_pays_nothing_for_a_lost_job_or_for_a_neighbours_timeout(cause):
    history = ItemHistory()
    assert verdict(cause, history) is None
    assert history == ItemHistory()


def test_memory_doubles_up_to_the_ceiling_and_only_there_is_the_item_charged():
    history = ItemHistory()
    sizes = [1]
    for _ in range(3):
        assert verdict("memory", history, memory=sizes[-1], max_memory=7) is None
        assert history.need.alone
        sizes.append(history.need.memory)
    assert sizes == [1, 2, 4, 7]
    assert verdict("memory", history, memory=7, max_memory=7).kind == "memory"


def test_an_item_cut_off_by_its_job_asks_for_twice_the_time_and_then_for_a_whole_job():
    history = ItemHistory(need=Need(memory=4))
    assert verdict("walltime", history) is None
    assert 60 < history.need.seconds < 65
    assert verdict("walltime", history) is None
    assert history.need == Need(memory=4, seconds=math.inf)


@pytest.mark.parametrize("cause", ["killed", "lost", "crash"])
@pytest.mark.parametrize(("detail", "told"), [("signal 9", "signal 9"), ("", "no explanation")])
def test_the_third_unexplained_death_fails_the_item(cause, detail, told):
    history = ItemHistory()
    for _ in range(2):
        assert verdict(cause, history, detail, seen=False) is None
        assert history.need == Need()
    failure = verdict(cause, history, detail, seen=False)
    assert (failure.kind, failure.text) == ("crash", STACK)
    assert f"each of the 3 times that its worker died, lastly with {told}." in failure.message


def test_unexplained_deaths_beside_other_items_count_only_once_the_item_has_run_alone():
    history = ItemHistory()
    alone = []
    for _ in range(4):
        assert verdict("killed", history, only=False) is None
        alone.append(history.need.alone)
    assert alone == [False, True, True, True]
    assert verdict("killed", history).kind == "crash"
