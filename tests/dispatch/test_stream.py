import itertools
import os
import queue
import threading
import time
import weakref

import numpy as np
import pytest
from waiting import is_running, until


def test_an_outcome_tells_all_about_its_item(cluster):
    bad, good = sorted(cluster.stream(lambda x, y: y / x, [0, 2], [1, 1]), key=lambda o: o.index)
    assert (good.args, good.value, good.error, good.attempts) == ((2, 1), 0.5, None, 1)
    assert good.seconds >= 0
    assert good.worker
    assert (bad.value, bad.error.index, bad.error.item) == (None, 0, (0, 1))
    assert isinstance(bad.error.__cause__, ZeroDivisionError)


def test_an_endless_input_is_read_only_a_little_ahead(cluster):
    numbers = itertools.count()
    with cluster.stream(abs, numbers) as outcomes:
        assert len(list(itertools.islice(outcomes, 100))) == 100
    assert next(numbers) < 2000
    assert list(outcomes) == []


def test_a_slow_item_holds_back_neither_earlier_nor_later_ones(cluster, tmp_path):
    def work(x):
        while x == 2500 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return x

    outcomes = cluster.stream(work, range(5000))
    assert {o.value for o in itertools.islice(outcomes, 4999)} == set(range(5000)) - {2500}
    (tmp_path / "go").touch()
    assert [o.value for o in outcomes] == [2500]


def test_the_consumer_may_feed_the_input(cluster):
    todo, seen = queue.SimpleQueue(), []
    todo.put(0)
    for outcome in cluster.stream(lambda x: x + 1, iter(todo.get, None)):
        seen.append(outcome.value)
        todo.put(outcome.value if outcome.value < 10 else None)
    assert seen == list(range(1, 11))


def test_an_input_that_fails_loses_no_earlier_item(cluster):
    def files():
        yield from range(50)
        raise OSError("the listing broke")

    seen = []
    with pytest.raises(OSError, match="the listing broke"):
        seen.extend(outcome.value for outcome in cluster.stream(abs, files()))
    assert sorted(seen) == list(range(50))


def test_no_result_is_kept_once_it_has_been_yielded(cluster):
    outcomes = cluster.stream(np.zeros, [10] * 100)
    for _ in range(50):
        value = weakref.ref(next(outcomes).value)
        assert value() is None


def test_results_that_nobody_consumes_do_not_pile_up(cluster, tmp_path):
    def work(x):
        if x < 5000:
            return None
        (tmp_path / str(x)).touch()
        return bytes(4 * 2**20)

    with cluster.stream(work, range(10_000)) as outcomes:
        next(outcome for outcome in outcomes if outcome.value)
        for _ in range(10):  # each is a round trip, in which the stream could go on
            cluster.map(abs, range(4))
        assert len(list(tmp_path.iterdir())) < 80


@pytest.mark.parametrize("how", ["close", "drop"])
def test_ending_a_stream_stops_its_running_items_and_frees_the_workers(cluster, tmp_path, how):
    def hang(x):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    cluster.wait()
    outcomes = cluster.stream(hang, range(100))
    until(lambda: len(list(tmp_path.iterdir())) == 2)
    outcomes.close() if how == "close" else None
    del outcomes
    assert cluster.map(abs, [-1, -2]) == [1, 2]
    until(lambda: not any(is_running(int(path.name)) for path in tmp_path.iterdir()))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_label_stays_on_its_worker_from_call_to_call(cluster):
    cluster.wait()
    homes = []
    for _ in range(3):
        outcomes = cluster.stream(abs, range(8), affinity=lambda x: f"file {x % 2}")
        homes.append({(outcome.index % 2, outcome.worker) for outcome in outcomes})
    assert set.intersection(*homes)


def test_a_label_does_not_wait_for_a_busy_worker(cluster, tmp_path):
    def work(x):
        while x == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)

    with cluster.stream(work, range(20), affinity=lambda x: "one file") as outcomes:
        assert 0 not in [outcome.index for outcome in itertools.islice(outcomes, 19)]
        (tmp_path / "go").touch()
        assert next(outcomes).index == 0


def test_an_item_that_ends_as_its_call_is_cancelled_is_kept(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("daskrig._dispatch.loop._LAST_RESULTS_SECONDS", 60)
    monkeypatch.setattr("daskrig._dispatch.planner._CANCEL_SECONDS", 60)

    def work(x):
        (tmp_path / "began").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return x

    outcomes = cluster.stream(work, [7], checkpoint=tmp_path / "kept")
    until((tmp_path / "began").exists)
    closing = threading.Thread(target=outcomes.close)
    closing.start()
    until(lambda: cluster._dispatcher.loop._closing)
    (tmp_path / "go").touch()
    closing.join()
    (again,) = cluster.stream(work, [7], checkpoint=tmp_path / "kept")
    assert (again.value, again.attempts) == (7, 0)
