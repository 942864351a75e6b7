import asyncio
import linecache
import os
import sys
import threading
import time
from concurrent.futures import Executor, Future, as_completed, wait
from functools import partial
from itertools import count

import pytest

import daskrig
from daskrig import DaskrigError, TaskError
from daskrig._dispatch import chains


def waiting_for(path):
    def work():
        while not path.exists():
            time.sleep(0.01)

    return work


def test_futures_are_the_standard_ones(cluster):
    with cluster.executor() as executor:
        futures = [executor.submit(int, str(n), base=16) for n in range(300)]
        assert isinstance(executor, Executor)
        assert type(futures[0]) is Future
        assert {f.result() for f in as_completed(futures)} == {int(str(n), 16) for n in range(300)}
        assert list(executor.map(pow, [2, 3], [2, 2])) == [4, 9]
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(abs, 1)
    assert cluster.submit(dict, fn=1, timeout=2).result() == {"fn": 1, "timeout": 2}


def test_futures_work_with_asyncio(cluster):
    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(
            *(loop.run_in_executor(cluster.executor(), abs, -n) for n in range(3))
        )

    assert asyncio.run(main()) == [0, 1, 2]


def test_a_call_sees_its_function_and_arguments_as_they_were_submitted(cluster):
    carried, passed, futures = [0], [0], []

    def add(values):
        return carried[0] + values[0]

    for n in range(30):
        carried[0] = passed[0] = n
        futures.append(cluster.submit(add, passed))
    assert [future.result() for future in futures] == list(range(0, 60, 2))


def test_each_failure_belongs_to_its_future(cluster):
    lock = threading.Lock()
    assert isinstance(cluster.submit(int, "x").exception(), ValueError)
    assert cluster.submit(id, lock).exception().kind == "pickle"
    assert cluster.submit(lambda: lock).exception().kind == "pickle"
    assert cluster.submit(lambda: os._exit(3)).exception().kind == "crash"
    error = cluster.executor(retries=1, timeout=0.2).submit(time.sleep, 600).exception()
    assert (type(error), error.kind, error.attempts, error.item) == (
        TaskError,
        "timeout",
        2,
        (600,),
    )


def test_a_cancelled_future_never_runs(cluster, tmp_path):
    cluster.wait()
    with cluster.executor() as executor:
        blockers = [executor.submit(waiting_for(tmp_path / "go")) for _ in range(2)]
        futures = [executor.submit(os.mkdir, tmp_path / str(n)) for n in range(20)]
        cancelled = [future for future in futures[10:] if future.cancel()]
        assert wait(cancelled, timeout=60).done == set(futures[10:])
        (tmp_path / "go").touch()
    assert all(future.done() for future in blockers)
    assert {path.name for path in tmp_path.iterdir()} == {"go", *map(str, range(10))}


def test_a_callback_may_submit_more(cluster):
    done = Future()

    def again(future):
        if future.result() == 5:
            done.set_result(5)
        else:
            cluster.submit(sum, [future.result(), 1]).add_done_callback(again)

    cluster.submit(abs, 0).add_done_callback(again)
    assert done.result(60) == 5


@pytest.mark.parametrize("divisor", [1, 0])
def test_a_callback_may_wait_for_other_futures(cluster, divisor):
    gate, done = Future(), Future()
    first = cluster.submit(divmod, gate, divisor)

    def waits(_):
        wait([dependant], 60)
        done.set_result((dependant.done(), cluster.submit(abs, -2).result(60)))

    first.add_done_callback(waits)
    dependant = cluster.submit(len, first)
    gate.set_result(1)
    assert done.result(60) == (True, 2)
    if not divisor:
        assert "divmod(1, 0)" in first.exception().__notes__[0]


def test_submits_go_on_using_a_cache_that_one_has_filled(cluster):
    cache = {}

    def load(name):
        if name not in cache:
            cache[name] = os.urandom(8)
        return os.getpid(), cache[name]

    found = {future.result() for future in [cluster.submit(load, "a") for _ in range(20)]}
    assert len(found) == len(dict(found))


@pytest.mark.slow
def test_a_submit_that_races_close_is_refused():
    class ClosesIt:
        def __reduce__(self):
            cluster.close()
            return int, ()

    cluster = daskrig.Cluster(workers=1, progress=False)
    with cluster, pytest.raises(DaskrigError, match="closed"):
        cluster.submit(abs, ClosesIt()).result(30)


def test_closing_the_cluster_fails_unfinished_futures():
    with daskrig.Cluster(workers=1, progress=False) as cluster:
        futures = [cluster.submit(time.sleep, 600) for _ in range(5)]
    assert all(isinstance(future.exception(60), DaskrigError) for future in futures)
    with pytest.raises(DaskrigError, match="closed"):
        cluster.submit(abs, 1)


def test_under_debug_a_call_runs_on_the_submitting_thread():
    with daskrig.Cluster("debug") as cluster:
        assert cluster.submit(threading.get_ident).result() == threading.get_ident()
        assert isinstance(cluster.submit(int, "x").exception(), ValueError)


def test_a_callback_that_is_added_as_the_result_comes_may_still_wait(cluster, monkeypatch):
    seen = Future()

    def waits(_):
        seen.set_result(cluster.map(abs, [-1]))

    def add_late(future, value):
        monkeypatch.undo()
        future.add_done_callback(waits)
        chains.set_result(future, value)

    monkeypatch.setattr(chains, "set_result", add_late)
    assert cluster.submit(time.sleep, 0.05).result(60) is None
    assert seen.result(60) == [1]


@pytest.mark.parametrize("way", ["computes", "waits", "exits"])
def test_shutting_down_waits_for_the_callbacks_too(cluster, way):
    collected = []

    def collect(future):
        threading.Event().wait(0.15) if way == "waits" else sum(range(1_000_000))
        collected.append(future.result())
        if way == "exits" and threading.current_thread() is not threading.main_thread():
            raise SystemExit

    with cluster.executor() as executor:
        for number in range(3):
            executor.submit(abs, -number).add_done_callback(collect)
    assert sorted(collected) == list(range(3))


@pytest.mark.slow
def test_closing_waits_for_callbacks_that_wait():
    collected = []

    def collect(future):
        threading.Event().wait(1)
        collected.append(future.result())

    with daskrig.Cluster(workers=1, progress=False) as cluster:
        futures = [cluster.submit(time.sleep, 0.05) for _ in range(3)]
        for future in futures:
            future.add_done_callback(collect)
        wait(futures)
    assert collected == [None] * 3


def test_the_user_s_objects_are_loaded_and_dropped_where_they_may_wait(cluster):
    class Argument:
        def __reduce__(self):
            return int, ()

        def __del__(self):
            dropped.set_result(cluster.map(abs, [-1]))

    dropped = Future()
    assert cluster.submit(lambda _: Loaded(), Argument()).result(60).thread != "daskrig-dispatcher"
    assert dropped.result(60) == [1]


class Loaded:
    def __getstate__(self):
        return 1

    def __setstate__(self, _):
        self.thread = threading.current_thread().name


@pytest.mark.slow
def test_ctrl_c_at_any_line_of_submit_leaves_the_next_one_working(cluster):
    def interrupt_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            if not frame.f_code.co_filename.endswith("future_table.py"):
                return None
            # Python takes no signal between a `with` block's last line and its C lock's release.
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if event == "line" and "with self._lock" not in line and (lines := lines - 1) < 0:
                raise KeyboardInterrupt
            return trace

        return trace

    for lines in count():
        add = partial(int.__add__, lines)
        with cluster.executor() as executor:
            sys.settrace(interrupt_after(lines))
            try:
                executor.submit(add, 1)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            assert executor.submit(add, 2).result(60) == lines + 2
    assert lines > 30
