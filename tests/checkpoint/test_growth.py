"""A submitted driver gets another job only if the last one took it further."""

import random

import pytest

from daskrig._checkpoint import Keys, Store
from daskrig._checkpoint.store import growth


def writer(folder, version=0):
    return Store(folder, {"version": str(version)}, "restart", print)


def keep(store, items):
    store.add([Keys(None)((item,)) for item in items], [b""] * len(items))


@pytest.mark.parametrize(
    ("first", "second", "lack"),
    [
        ({"a": [1]}, {"a": [1, 3]}, ""),
        ({"a": [1]}, {"a": [1], "b": [1]}, ""),
        ({"a": []}, {"a": [1]}, ""),
        ({"a": [1]}, {"a": []}, "not grown"),
        ({"a": [1, 2]}, {"a": [2, 1]}, "not grown"),
        ({"a": [1]}, {"a": [3]}, "used none"),
        ({"a": [1], "b": [2]}, {"a": [1], "b": [3]}, "used none"),
        ({"a": [1]}, {"new": [1, 2, 3]}, "used none"),
        # A negative item is asked for, and left unfinished.
        ({"a": [1, -2, -3]}, {"a": [2, -3]}, ""),
        ({"a": [1], "b": [-2]}, {"b": [2]}, ""),
        ({"a": [1, -2]}, {"a": [-2]}, "not grown"),
        ({"a": [1, -2]}, {"a": [3, -4]}, "used none"),
        ({"a": [1, -2]}, {"new": [2]}, "used none"),
    ],
)
def test_a_driver_has_progressed_only_if_it_resumed_and_kept_something_new(
    tmp_path, monkeypatch, first, second, lack
):
    log = tmp_path / "growth"
    monkeypatch.setenv(growth.VARIABLE, str(log))
    for calls in first, second:
        growth.note_start(log)
        assert growth.lack_of_progress(log)
        for folder, items in calls.items():
            with writer(tmp_path / folder) as store:
                store.add([b"daskrig:" + random.randbytes(8)], [b"{}"])
                for item in items:
                    store.get(Keys(None)((abs(item),)))
                keep(store, [item for item in items if item > 0])
    said = growth.lack_of_progress(log)
    assert lack in said if lack else not said


def test_a_driver_that_discards_its_results_has_not_progressed_by_getting_further(
    tmp_path, monkeypatch
):
    log = tmp_path / "growth"
    monkeypatch.setenv(growth.VARIABLE, str(log))
    for start in (1, 2):
        growth.note_start(log)
        with writer(tmp_path / "a", version=start) as store:
            for item in range(3):
                store.get(Keys(None)((item,)))
            keep(store, range(start))
    assert "used none" in growth.lack_of_progress(log)


def test_an_item_may_decline_only_a_few_drivers_in_a_row(tmp_path, monkeypatch):
    log = tmp_path / "growth"
    monkeypatch.setenv(growth.VARIABLE, str(log))
    goes_on = []
    for at_once in (True, True, False, False, True, True, True):
        growth.note_start(log)
        growth.note_requeue.__wrapped__(at_once)
        goes_on.append(not growth.lack_of_progress(log))
    assert goes_on == [True] * 6 + [False]


def test_starts_are_counted_even_after_a_line_that_a_kill_cut_short(tmp_path):
    log = tmp_path / "growth"
    assert growth.count_starts(log) == 0
    assert "not grown" in growth.lack_of_progress(log)
    growth.note_start(log)
    log.write_bytes(log.read_bytes() + b"cut sh")
    growth.note_start(log)
    assert growth.count_starts(log) == 2
    assert b"start" in log.read_bytes().splitlines()[-1:]


@pytest.mark.parametrize("is_submitted", [True, False])
def test_the_log_stays_small_and_is_kept_only_for_a_submitted_driver(
    tmp_path, monkeypatch, is_submitted
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(growth, "_MOST_KEYS", 3)
    monkeypatch.delenv(growth.VARIABLE, raising=False)
    if is_submitted:
        monkeypatch.setenv(growth.VARIABLE, "growth")
    with writer(tmp_path / "a") as store:
        keep(store, [-1, -2])
    with writer(tmp_path / "a") as store:
        for item in range(-2, 20):
            store.get(Keys(None)((item,)))
        for item in range(0, 10, 2):
            keep(store, [item, item + 1])
    assert {path.name for path in tmp_path.iterdir()} == {"a", "growth" if is_submitted else "a"}
    if is_submitted:  # two results; then the reuse, three results and three unfinished items
        assert len((tmp_path / "growth").read_text().splitlines()) == 9
