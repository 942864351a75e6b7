"""Batches on a connection of their own, and the Dask tasks that run them."""

import logging
import os
import threading
import time
from collections import Counter

import numpy as np
import pytest
from distributed import LocalCluster, get_worker
from waiting import until

import daskrig
from daskrig._worker import runner


def current_task():
    return get_worker().get_current_task()


def count_tasks(dask_scheduler):
    return len(dask_scheduler.tasks)


def cut_connections(dask_worker):
    open_ones = [box.comm for box in runner._drivers.values() if box.comm and not box.comm.closed()]
    for comm in open_ones:
        comm.abort()


def test_calls_in_quick_succession_share_dask_tasks_and_leave_none_behind(cluster):
    until(lambda: len({cluster.submit(current_task).result() for _ in range(10)}) < 5)
    until(lambda: not cluster.client.run_on_scheduler(count_tasks))


def test_a_dask_task_goes_to_the_worker_that_runs_no_item(cluster, tmp_path):
    def wait_for_file():
        (tmp_path / "begun").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    item = cluster.submit(wait_for_file)
    until((tmp_path / "begun").exists)
    until(lambda: sum(map(len, cluster.client.processing().values())) == 1)
    try:
        for number in range(4):
            assert cluster.client.submit(abs, -number).result(60) == number
    finally:
        (tmp_path / "go").touch()
    item.result(60)


def test_a_log_level_holds_from_the_next_submit_on(cluster, caplog):
    logger = logging.getLogger("survey")
    for level in (logging.INFO, logging.ERROR, logging.DEBUG):
        caplog.set_level(level, "survey")
        assert cluster.submit(logger.isEnabledFor, min(level, logging.WARNING)).result(60)


@pytest.mark.slow
def test_a_step_right_after_a_call_runs_on_the_items_thread_and_before_the_next_item():
    def note_thread():
        os.environ["THREADS"] = os.environ.get("THREADS", "") + threading.current_thread().name[0]

    with daskrig.Cluster(workers=1, progress=False) as cluster:
        for steps in range(1, 6):
            cluster.setup(note_thread)
            assert cluster.submit(os.getenv, "THREADS").result(60) == "M" * steps


@pytest.mark.slow
@pytest.mark.parametrize("route", ["direct", "through the scheduler", "over WebSockets"])
def test_a_broken_connection_loses_no_result_and_repeats_no_item(tmp_path, monkeypatch, route):
    def item(x):
        with open(tmp_path / "runs", "a") as file:
            print(x, file=file)
        if x % 60 == 30:  # while this batch runs, another waits and a report may be on its way
            worker = get_worker()
            worker.loop.add_callback(cut_connections, worker)
        time.sleep(0.002)
        return bytes([x]) * (100_000 if x % 7 == 0 else 1)

    protocol = "ws://" if "WebSockets" in route else "tcp://"
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": protocol}
    if route != "direct":
        monkeypatch.setattr(
            "daskrig._attach.backend.AttachBackend.direct",
            property(lambda _: False, lambda *_: None),
        )
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as theirs,
        daskrig.Cluster(theirs, progress=False) as cluster,
    ):
        results = cluster.map(item, range(240))
    assert results == [bytes([x]) * (100_000 if x % 7 == 0 else 1) for x in range(240)]
    assert Counter(map(int, (tmp_path / "runs").read_text().split())) == Counter(range(240))


@pytest.mark.parametrize("has_room", [True, False])
def test_large_results_are_the_serial_ones_and_leave_no_file(cluster, has_room):
    def fill(x):
        buffer = vars(get_worker()).setdefault("buffer", np.zeros(100_000))
        buffer[:] = x  # The next item overwrites it.
        return [buffer, buffer[: 1000 * x], buffer.reshape(100, -1).T][x % 3]

    def limit_files(size):
        import resource

        hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        resource.setrlimit(resource.RLIMIT_FSIZE, (size or hard, hard))

    folder = cluster._backend.shared_folder
    cluster.client.run(limit_files, None if has_room else 1_000_000)
    try:
        results = cluster.map(fill, range(60))
    finally:
        cluster.client.run(limit_files, None)
    for x, result in enumerate(results):
        assert result.shape == [(100_000,), (1000 * x,), (1000, 100)][x % 3]
        assert (result == x).all()
        assert result.flags.writeable
    until(lambda: not list(folder.iterdir()))


def test_a_runner_that_breaks_fails_the_call_instead_of_hanging(cluster):
    def swap(broken):
        runner.internals.next_key, swapped = broken, runner.internals.next_key
        vars(runner).setdefault("real_next_key", swapped)

    cluster.client.run(swap, None)
    try:
        with pytest.raises(daskrig.DaskrigError, match=r"could not run a batch.*TypeError"):
            cluster.map(abs, [1])
    finally:
        cluster.client.run(lambda: swap(runner.real_next_key))
    # An idle runner on the other worker may have broken too, and would fail the next call there.
    until(lambda: not cluster.client.run_on_scheduler(count_tasks))
    assert cluster.map(abs, [-1]) == [1]


@pytest.mark.slow
def test_items_learn_to_avoid_the_worker_that_a_dask_task_holds(cluster, tmp_path):
    def hold():
        (tmp_path / "held").write_text(get_worker().name)
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    def occupied():
        cluster.map(time.sleep, [0.01] * 4)
        workers = cluster._dispatcher.loop._planner.table.workers
        return [name for name, worker in workers.items() if worker.occupied]

    task = cluster.client.submit(hold)
    try:
        until((tmp_path / "held").exists)
        until(lambda: occupied() == [(tmp_path / "held").read_text()])
    finally:
        (tmp_path / "go").touch()
    task.result(60)
    until(lambda: not occupied())
