"""Trouble from outside the items: none may stall a call, or be blamed on an item."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import scripts
from simulated_site import Site
from waiting import is_running, until

import daskrig
from daskrig._dispatch import dispatcher, loop
from daskrig._events import ClusterFailed, WorkerEnded
from daskrig._system import clock, processes
from daskrig._worker import monitor, protocol
from daskrig._worker.marker import Marker

pytestmark = pytest.mark.slow


def daskrig_says(folder, *arguments):
    command = [sys.executable, "-m", "daskrig", *arguments, "--set", "runs_dir=runs"]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def test_exits_in_results_errors_and_callbacks_leave_later_futures_working(cluster):
    class Exits(Exception):
        def __reduce__(self):
            return exec, (f"import os\nif os.getpid() == {driver}: raise SystemExit(3)",)

    def fail():
        raise ValueError(Exits())

    driver = os.getpid()
    assert cluster.submit(Exits).exception(20).kind == "pickle"
    assert cluster.submit(fail).exception(20).kind == "pickle"
    assert cluster.map(lambda _: Exits(), [0], errors="return")[0].kind == "pickle"
    cluster.submit(time.sleep, 0.3).add_done_callback(sys.exit)
    assert cluster.submit(time.sleep, 0.6).result(20) is None


def test_an_item_that_computes_a_graph_does_not_wait_for_another_that_hangs(cluster, tmp_path):
    def total(number):
        import dask.array as da

        if number == 0:
            until((tmp_path / "hanging").exists)
        value = int(da.ones(64, chunks=4).sum().compute())
        if number == 1:
            (tmp_path / "hanging").touch()
            time.sleep(600)
        return value

    cluster.client.run(exec, "import dask.array")
    innocent = cluster.executor(timeout=5).submit(total, 0)
    until(innocent.running)
    hung = cluster.executor(timeout=6).submit(total, 1)
    assert (innocent.result(60), hung.exception(60).kind) == (64, "timeout")


def test_an_item_can_compute_with_data_that_the_cluster_holds(cluster):
    import dask.array as da

    held = da.arange(8, chunks=2).persist()
    assert cluster.map(lambda n: int(held[n:].sum().compute()), [0, 7]) == [28, 7]


def test_a_worker_that_is_frozen_between_items_is_replaced():
    with daskrig.Cluster(workers=1, progress=False) as cluster:
        frozen = cluster.submit(os.getpid).result()
        os.kill(frozen, signal.SIGSTOP)
        assert cluster.executor(timeout=3).submit(os.getpid).result(30) != frozen


def test_a_frozen_worker_is_not_the_items_timeout(cluster, tmp_path):
    def freeze_once():
        if not (tmp_path / "frozen").exists():
            (tmp_path / "frozen").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return 7

    assert cluster.executor(timeout=2).submit(freeze_once).result(30) == 7


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_an_item_can_print_when_the_logs_disk_is_full(capsys):
    def chatter(number):
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open("/dev/full", os.O_WRONLY), stream.fileno())
            print("hello", number, file=stream, flush=True)
        return number

    with daskrig.Cluster(workers=1, progress=False) as cluster:
        assert cluster.map(chatter, range(3)) == [0, 1, 2]
    assert "hello 2" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_call_outlives_the_removal_of_shared_memory():
    table = np.arange(100_000)
    with daskrig.Cluster(workers=1, progress=False) as cluster:
        folder = cluster._backend.shared_folder

        def look_up(padded):
            if folder.exists():
                shutil.rmtree(folder)
                os.kill(os.getpid(), signal.SIGKILL)  # so that the function is loaded anew
            return int(table[padded[0]])

        assert cluster.map(look_up, [np.full(200_000, n) for n in range(4)]) == [0, 1, 2, 3]


@pytest.mark.parametrize("method", ["map", "stream"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(dispatcher.Dispatcher, "make_work"), (dispatcher, "Call"), (loop.DispatchLoop, "open")],
)
def test_ctrl_c_as_a_call_starts_frees_its_checkpoint(cluster, tmp_path, method, owner, name):
    real = getattr(owner, name)

    def interrupted(*args, **kwargs):
        real(*args, **kwargs)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            getattr(cluster, method)(abs, [-1], checkpoint=tmp_path / "kept")
    assert cluster.map(abs, [-1], checkpoint=tmp_path / "kept") == [1]


def test_leaving_with_unfinished_futures_says_so(capsys):
    with daskrig.Cluster(workers=1, progress=False) as cluster:
        cluster.submit(abs, 1).result()
        futures = [cluster.submit(time.sleep, 600) for _ in range(3)]
    assert "3 futures" in capsys.readouterr().err
    assert all("closed" in str(future.exception(0)) for future in futures)


def test_sigterm_during_close_lets_it_finish(tmp_path):
    source = """
        import daskrig, os, signal
        cluster = daskrig.Cluster(workers=1, runs_dir="runs")
        cluster._closers.callback(os.kill, os.getpid(), signal.SIGTERM)
        cluster.close()
        print("survived")
    """
    with scripts.started(tmp_path, source) as driver:
        assert driver.communicate(timeout=60)[0] == ""
    assert driver.returncode == -signal.SIGTERM
    assert not [*tmp_path.glob("runs/*/private"), *tmp_path.glob("runs/*/driver.json")]


IDLE = """
    import daskrig
    cluster = daskrig.Cluster(workers=1, runs_dir="runs")
    print(cluster._backend.shared_folder, flush=True)
    input()
"""


def test_status_names_the_script_and_the_signal_that_ended_it(tmp_path):
    with scripts.started(tmp_path, IDLE) as driver:
        driver.stdout.readline()
        driver.terminate()
        driver.wait(60)
    said = daskrig_says(tmp_path, "status")
    assert "SIGTERM" in said and "finished" not in said
    assert {"stopped", "script.py"} <= set(daskrig_says(tmp_path, "status", "--all").split())


def test_clean_removes_what_a_driver_killed_with_its_launcher_left(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with scripts.started(tmp_path, IDLE, env={**os.environ, "TMPDIR": str(scratch)}) as driver:
        shared = Path(driver.stdout.readline().strip())
        daskrig_says(tmp_path, "clean")
        assert shared.exists() and list(tmp_path.glob("runs/*/private/*.pem"))
        family = [driver, *driver.children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in reversed(family):
                action(process)
        until(lambda: not any(is_running(process.pid) for process in family))
    daskrig_says(tmp_path, "clean")
    assert not [*scratch.iterdir(), *tmp_path.glob("runs/*/private")] and not shared.exists()


def test_a_replacement_that_cannot_be_forked_spares_the_other_workers(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os\nreal = os.fork\ndef fork():\n"
        f"    if os.path.exists({str(tmp_path / 'refuse')!r}):\n"
        f"        open({str(tmp_path / 'refused')!r}, 'w').close()\n"
        f"        raise OSError({errno.EAGAIN}, 'Resource temporarily unavailable')\n"
        f"    return real()\nos.fork = fork\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with daskrig.Cluster(workers=2, progress=False) as cluster:

        def pids():
            return {worker.pid for worker in cluster._registry.ready()}

        victim, sibling = pids()
        (tmp_path / "refuse").touch()
        os.kill(victim, signal.SIGKILL)
        until((tmp_path / "refused").exists)
        assert cluster.submit(os.getpid).result(30) == sibling
        (tmp_path / "refuse").unlink()
        until(lambda: len(pids() - {victim}) == 2)
        assert sibling in pids()


def test_a_kill_is_not_put_down_to_memory_that_another_process_ran_out_of(monkeypatch, tmp_path):
    kills = []
    monkeypatch.setattr(processes, "out_of_memory_kills", lambda: len(kills))
    monkeypatch.setattr(monitor, "_FAMILY_SECONDS", 0)
    causes = []
    for is_ours in (False, True):
        with (
            subprocess.Popen(["sleep", "600"], start_new_session=True) as worker,
            open(tmp_path / "stacks", "w+b") as stacks,
        ):
            until(lambda: processes.memory_of(worker.pid))
            watched = monitor.WorkerMonitor("w", worker.pid, Marker(1), stacks.fileno(), 2**30)
            kills.append("another process")
            watched.check()
            watched.check()
            worker.kill()
            kills += ["the worker"] * is_ours
            until(lambda: not is_running(worker.pid))
            watched.check()
            watched.check()
            causes.append(watched.ended(-signal.SIGKILL).cause)
    assert causes == ["killed", "memory"]


def test_setting_the_clock_releases_no_worker(monkeypatch):
    with daskrig.Cluster(workers=1, idle_timeout="10m", progress=False) as cluster:
        before = cluster.submit(os.getpid).result()
        ticks = []
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + 3600)
        supervisor = cluster._backend.controller._supervisor
        plan = supervisor.plan
        monkeypatch.setattr(supervisor, "plan", lambda now: ticks.append((now, plan(now))))
        until(lambda: len(ticks) > 4)
        assert ticks[-1][0] < real() + 600
        assert cluster.submit(os.getpid).result(30) == before


@pytest.mark.parametrize("suspended", [True, False])
def test_jobs_that_gave_up_on_a_suspended_driver_are_replaced(suspended):
    site = Site(low=3)
    site.run(2)
    site.now += 70
    for job in list(site.live):
        site.end(job, "failed", protocol.UNREACHABLE)
    if suspended:
        site.supervisor.woke(site.now)
    site.run(60)
    failures = len(site.seen(ClusterFailed))
    assert (failures, site.workers()) == ((0, 3) if suspended else (1, 0))


def test_a_job_that_is_replaced_early_in_its_life_has_not_expired():
    site = Site(low=1, walltime=600)
    site.queue_wait = 900
    site.run(800)
    site.queue_wait = 3  # so the replacement, which is asked for in good time, comes at once
    site.run(250)
    assert {event.cause for event in site.seen(WorkerEnded)} == {"retired"}


def test_a_dask_task_that_outlasts_a_whole_job_is_not_given_another(capsys):
    with daskrig.Cluster(workers=1, progress=False) as cluster:
        future = cluster.client.submit(time.sleep, 600)
        controller = cluster._backend.controller

        def limit(supervisor):
            (job,) = supervisor.jobs.values()
            supervisor._table.set_deadline(job, clock.now() + 12, clock.now())

        controller._loop.call(limit, controller._supervisor)
        assert type(future.exception(30)).__name__ == "KilledWorker"
    assert "needs longer than the walltime" in capsys.readouterr().err


@pytest.mark.parametrize(("way", "status"), [("returns", 0), ("exits", 3), ("raises", 1)])
def test_a_process_that_an_item_forks_ends_when_it_leaves_the_item(cluster, tmp_path, way, status):
    def item(x):
        with open(tmp_path / "runs", "a") as file:
            print(x, file=file)
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if way == "returns":
            return None
        raise SystemExit(3) if way == "exits" else OSError("no such program")

    assert cluster.map(item, range(6), timeout=60) == [status] * 6
    assert sorted((tmp_path / "runs").read_text().split()) == list("012345")
