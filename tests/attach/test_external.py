"""A cluster that somebody else started, where daskrig is not installed."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

import dask
import distributed
import numpy as np
import psutil
import pytest
import scripts
from foreign_clusters import Foreign, python_without_daskrig
from waiting import is_running, until

import daskrig

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    python = python_without_daskrig(tmp_path_factory.mktemp("environment"))
    with Foreign(tmp_path_factory.mktemp("foreign"), python=python) as foreign:
        foreign.add_worker("--memory-limit", "600MiB")
        yield foreign


@pytest.fixture
def attached(foreign):
    with foreign.attach() as cluster:
        cluster.wait(1, timeout=120)
        yield cluster


def traces(foreign):
    """Whatever of daskrig is at work in the scheduler, the workers and the nannies."""

    def in_scheduler(dask_scheduler):
        parts = ("plugins", "worker_plugins", "nanny_plugins", "handlers")
        names = [name for part in parts for name in getattr(dask_scheduler, part)]
        return names + ["daskrig's target"] * ("adaptive_target" in vars(dask_scheduler))

    def in_worker(dask_worker):
        import sys

        batch, monitor = (
            sys.modules.get(f"daskrig.{name}")
            for name in ("_worker.batch", "_attach.nanny_monitor")
        )
        found = {
            "daskrig's guard": batch and batch.guard,
            "daskrig's functions": batch and batch._functions,
            "daskrig's sentries": monitor and monitor._monitors,
            "daskrig's exit": os._exit.__name__ != "_exit",
        }
        return [*dask_worker.plugins, *filter(found.get, found)]

    with distributed.Client(foreign.address, set_as_default=False) as client:
        names = client.run_on_scheduler(in_scheduler)
        for nanny in (False, True):
            for answer in client.run(in_worker, nanny=nanny, on_error="ignore").values():
                names += answer
    return [name for name in [*names, *os.listdir(foreign.temporary)] if "daskrig" in name]


def test_maps_tiles_and_dask_graphs_run_where_daskrig_is_not_installed(foreign, capfd):
    class Point:
        def __init__(self, x):
            self.x = x

    image = np.arange(900.0).reshape(30, 30)
    with daskrig.Cluster(scheduler_file=foreign.file, start_timeout="2m") as cluster:
        cluster.wait(timeout=120)
        points = cluster.map(lambda point: Point(point.x + 1), map(Point, range(2000)))
        assert [point.x for point in points] == list(range(1, 2001))
        assert np.array_equal(cluster.tiles(lambda block: -block, image, size=16), -image)
        assert dask.delayed(os.getpid)().compute() == cluster.submit(os.getpid).result()
        with pytest.raises(ZeroDivisionError):
            cluster.map(lambda x: 1 / x, [1, 0])
        assert traces(foreign)
    until(lambda: not traces(foreign))
    assert "Traceback" not in capfd.readouterr().err
    assert "scheduler" not in dask.config.config


def test_large_payloads_pass_through_the_scheduler_when_workers_are_out_of_reach(foreign):
    table = np.arange(1_000_000)
    with daskrig.Cluster(foreign.address.replace("127.0.0.1", "localhost")) as cluster:
        assert not cluster._backend.direct
        sums = cluster.map(lambda part: part + table[: len(part)], [table[:500_000]] * 2)
    assert all(np.array_equal(part, 2 * table[:500_000]) for part in sums)


def test_a_segfault_blames_only_its_item_and_shows_the_stack(attached):
    def fragile(x):
        return ctypes.string_at(0) if x == 700 else x

    results = attached.map(fragile, range(1000), errors="return")
    error = results.pop(700)
    assert results == [x for x in range(1000) if x != 700]
    assert (error.kind, error.attempts) == ("crash", 1)
    assert "SIGSEGV" in str(error)
    assert "in fragile" in str(error)


def test_an_exit_with_status_0_is_a_crash_and_not_a_retirement(attached):
    (error,) = attached.map(lambda status: os._exit(status), [0], errors="return")
    assert error.kind == "crash"
    assert "exit code 0" in str(error)


def test_a_timeout_kills_an_item_that_holds_the_gil_and_its_children(attached, tmp_path):
    def hang(path):
        Path(path).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        ctypes.PyDLL(None).sleep(600)

    (error,) = attached.map(hang, [str(tmp_path / "pid")], timeout=2, errors="return")
    assert error.kind == "timeout"
    until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_an_item_that_passes_the_memory_limit_is_told_so(attached):
    def greedy(_):
        hoard = []
        while len(hoard) < 100:
            hoard.append(b"x" * 20_000_000)
            time.sleep(0.02)

    (error,) = attached.map(greedy, [0], errors="return")
    assert error.kind == "memory"
    assert "600 MiB" in str(error)


def test_a_worker_that_dask_pauses_for_leaked_memory_is_replaced(attached):
    def leak():
        room = int(0.86 * 600 * 2**20) - psutil.Process().memory_info().rss
        distributed.leaked = b"x" * room
        return os.getpid()

    def statuses():
        return [worker["status"] for worker in attached.client.scheduler_info()["workers"].values()]

    leaky = attached.submit(leak).result(120)
    until(lambda: statuses() == ["paused"])
    assert attached.submit(os.getpid).result(120) != leaky


def test_a_killed_worker_or_a_restart_costs_no_attempt(attached, tmp_path):
    def once(path):
        if not Path(path).exists():
            Path(path).write_text(str(os.getpid()))
            time.sleep(600)
        return "done"

    future = attached.submit(once, str(note := tmp_path / "pid"))
    os.kill(int(until(lambda: note.exists() and note.read_text())), signal.SIGKILL)
    assert future.result(120) == "done"
    attached.client.restart()
    assert attached.map(abs, [-1], timeout=60) == [1]


def test_worker_ttl_spares_a_worker_whose_item_stops_its_heartbeats(attached):
    def worker_heard(dask_scheduler):
        return max(worker.last_seen for worker in dask_scheduler.workers.values())

    pid = attached.submit(os.getpid).result(120)
    with attached.executor() as executor:
        future = executor.submit(lambda: (signal.raise_signal(signal.SIGSTOP), "woke")[1])
        until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        stopped = time.time()
        try:
            until(lambda: attached.client.run_on_scheduler(worker_heard) > stopped + 1)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert future.result(120) == "woke"


def test_two_drivers_share_the_cluster_and_one_may_leave(foreign, attached):
    with daskrig.Cluster(foreign.address) as other:
        assert other.map(abs, [-1]) == [1]
        assert distributed.default_client() is other.client
    assert distributed.default_client() is attached.client
    assert attached.map(abs, [-2], timeout=60) == [2]


def test_a_killed_driver_leaves_no_item_running_and_nothing_behind(foreign, tmp_path):
    source = """
        import os, pathlib, sys, time, daskrig
        def stay(path):
            pathlib.Path(path).write_text(str(os.getpid()))
            time.sleep(600)
        daskrig.Cluster(sys.argv[1], start_timeout=120).map(stay, [os.path.abspath("pid")])
    """
    with scripts.started(tmp_path, source, foreign.address) as driver:
        note = tmp_path / "pid"
        until(lambda: driver.poll() is not None or (note.exists() and note.read_text()), 120)
        assert driver.poll() is None, driver.stderr.read()
        pid = int(note.read_text())
        driver.kill()
    until(lambda: not is_running(pid))
    until(lambda: not traces(foreign))
    with distributed.Client(foreign.address) as client:
        assert client.submit(abs, -3).result(120) == 3


def test_a_tunnel_does_not_make_an_unencrypted_cluster_private(attached):
    backend = attached._backend
    assert backend.private
    backend._welcome = backend._welcome._replace(address="tcp://node1:8786")
    assert not backend.private


def test_scale_explains_why_it_cannot(attached):
    with pytest.raises(daskrig.ConfigError, match="live Dask cluster"):
        attached.scale(3)


def test_a_workers_address_is_not_taken_for_the_schedulers(attached):
    (address,) = attached.client.nthreads()
    with pytest.raises(daskrig.ConfigError, match="is a Dask worker"):
        daskrig.Cluster(address)


def test_an_empty_cluster_says_so_and_a_dead_scheduler_fails_every_call(
    tmp_path, capfd, monkeypatch
):
    monkeypatch.setattr("daskrig._attach.state._EMPTY_TICKS", 1)
    said = []

    def has_said(text):
        said.append(capfd.readouterr().err)
        return text in "".join(said)

    with Foreign(tmp_path) as foreign, foreign.attach() as cluster:
        with pytest.raises(daskrig.StartupError, match="has no workers"):
            cluster.wait(timeout=0.1)
        future = cluster.submit(abs, -1)
        until(lambda: has_said("has no workers"))
        foreign.add_worker("--no-nanny")
        assert future.result(120) == 1

        with pytest.raises(daskrig.ConfigError, match="nanny"):
            cluster.map(abs, [1], timeout=5)
        assert cluster.map(abs, [-1]) == [1]
        until(lambda: has_said("no nanny"))

        with pytest.raises(daskrig.StartupError, match="is gone"):
            cluster.map(
                lambda pid: (os.kill(pid, signal.SIGKILL), time.sleep(600)), [foreign.scheduler.pid]
            )
        for _ in range(3):
            with pytest.raises(daskrig.StartupError, match="is gone"):
                cluster.map(abs, [1])
        with pytest.raises(daskrig.StartupError, match="is gone"):
            cluster.wait()
    assert not has_said("Traceback")
