"""Real processes and real signals, with the culprit in the middle of thousands of quick items."""

import ctypes
import faulthandler
import itertools
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import dask
import numpy as np
import pytest
from tornado.iostream import IOStream
from waiting import is_running, until

import daskrig
from daskrig import StartupError, TaskError

pytestmark = pytest.mark.slow

ITEMS, CULPRIT = 4000, 2345
MIB = 2**20


@pytest.fixture(scope="module", params=[1, 2], ids=["1 thread", "2 threads"])
def cluster(request):
    settings = {"workers": 2, "threads": request.param, "memory": "400MiB", "progress": False}
    with daskrig.Cluster(**settings) as cluster:
        yield cluster


def run_with(cluster, fault, tmp_path, **options):
    """Return what the culprit gave, and the processes that ran it. All other items must succeed."""

    def work(x):
        if x == CULPRIT:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with open(tmp_path / "runs", "a") as file:
                print(os.getpid(), file=file)
            fault()
        return x

    outcomes = {outcome.index: outcome for outcome in cluster.stream(work, range(ITEMS), **options)}
    culprit = outcomes.pop(CULPRIT)
    assert {i: (o.value, o.attempts) for i, o in outcomes.items()} == {
        x: (x, 1) for x in range(ITEMS) if x != CULPRIT
    }
    return culprit, [int(pid) for pid in (tmp_path / "runs").read_text().split()]


def worker_pids(cluster):
    return [worker.pid for worker in cluster._registry.ready()]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda: ctypes.string_at(0), "SIGSEGV"),
        (lambda: os.abort(), "SIGABRT"),
        (lambda: os._exit(7), "exit code 7"),
        (lambda: os._exit(0), "exit code 0"),
    ],
    ids=["segfault", "abort", "exit 7", "exit 0"],
)
def test_a_crash_blames_only_the_item_that_caused_it(cluster, tmp_path, fault, words):
    culprit, pids = run_with(cluster, fault, tmp_path, retries=1)
    assert (culprit.error.kind, culprit.error.attempts) == ("crash", 2)
    assert words in str(culprit.error)
    assert "test_faults.py" in str(culprit.error)
    assert " in work" in str(culprit.error)
    assert len(pids) == (2 if cluster.spec.threads == 1 else 3)


def test_sys_exit_costs_no_worker(cluster, tmp_path):
    culprit, (pid,) = run_with(cluster, lambda: sys.exit(3), tmp_path)
    assert (culprit.error.kind, culprit.error.__cause__.code) == ("exception", 3)
    assert is_running(pid)


def test_an_item_over_the_memory_limit_is_told_the_limit_and_its_peak(cluster, tmp_path):
    def hog():
        held = np.ones(600 * MIB, np.uint8)
        time.sleep(600)
        return held

    culprit, _ = run_with(cluster, hog, tmp_path)
    assert (culprit.error.kind, culprit.error.attempts) == ("memory", 1)
    assert "the limit is 400 MiB, and the peak seen was" in str(culprit.error)


def test_memory_of_an_items_child_processes_counts(cluster, tmp_path):
    code = "import time; held = b'x' * 600 * 2**20; time.sleep(600)"
    culprit, _ = run_with(cluster, lambda: subprocess.run([sys.executable, "-c", code]), tmp_path)
    assert culprit.error.kind == "memory"


def test_a_worker_that_is_nearly_full_does_not_pause(cluster):
    def nearly_fill(_):
        from daskrig._system.processes import memory_of

        held = np.ones(360 * MIB - memory_of(os.getpid()), np.uint8)
        time.sleep(0.6)  # longer than Dask takes to notice
        return int(held[0])

    assert cluster.map(nearly_fill, [0]) + cluster.map(abs, range(100)) == [1, *range(100)]


@pytest.mark.parametrize("leak", [4, 70])
def test_leaks_recycle_workers_and_blame_no_item(cluster, leak):
    def leaky(x):
        vars(sys).setdefault("leaked", []).append(np.ones(leak * MIB, np.uint8))
        return x

    outcomes = list(cluster.stream(leaky, range(1000 // leak)))
    assert [(o.error, o.attempts) for o in outcomes] == [(None, 1)] * (1000 // leak)
    assert len({outcome.worker for outcome in outcomes}) > 2
    cluster.client.run(lambda: vars(sys).pop("leaked", None) and None, on_error="ignore")


@pytest.mark.parametrize("holds_gil", [False, True])
def test_a_timeout_kills_the_item_and_its_child_processes(cluster, tmp_path, holds_gil):
    def hang():
        children = [
            subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)
        ]
        (tmp_path / "children").write_text(" ".join(str(child.pid) for child in children))
        (ctypes.PyDLL if holds_gil else ctypes.CDLL)(None).sleep(600)

    culprit, pids = run_with(cluster, hang, tmp_path, timeout=2)
    assert (culprit.error.kind, culprit.error.attempts) == ("timeout", 1)
    # If it stalled an item on the other thread, both are in doubt, and each is run alone.
    assert len(pids) in ((1, 2) if holds_gil and cluster.spec.threads > 1 else (1,))
    assert " in hang" in str(culprit.error)
    children = map(int, (tmp_path / "children").read_text().split())
    for pid in [*pids, *children]:
        until(lambda pid=pid: not is_running(pid))


def test_time_in_the_queue_does_not_count_towards_a_timeout(cluster):
    items = [0.25] * 10 * 2 * cluster.spec.threads
    assert cluster.map(time.sleep, items, timeout=2) == [None] * len(items)


def test_an_item_may_hold_the_gil_for_longer_than_dask_waits(tmp_path):
    impatient = {"distributed.comm.timeouts.connect": "4s"}
    with (
        dask.config.set({"distributed.scheduler.worker-ttl": "1s", **impatient}),
        daskrig.Cluster(workers=2, progress=False) as cluster,
    ):
        culprit, pids = run_with(cluster, lambda: ctypes.PyDLL(None).sleep(6), tmp_path)
    assert (culprit.value, len(pids)) == (CULPRIT, 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_unexplained_kill_is_forgiven_twice(cluster, tmp_path, number):
    def killed_twice():
        if len((tmp_path / "runs").read_text().split()) <= 2:
            os.kill(os.getpid(), number)
            time.sleep(600)

    culprit, pids = run_with(cluster, killed_twice, tmp_path)
    assert (culprit.value, culprit.attempts, len(pids)) == (CULPRIT, 1, 3)


def test_a_third_kill_is_a_crash(cluster, tmp_path):
    culprit, pids = run_with(cluster, lambda: os.kill(os.getpid(), signal.SIGKILL), tmp_path)
    assert (culprit.error.kind, len(pids)) == ("crash", 3)
    assert "SIGKILL" in str(culprit.error)


@pytest.mark.parametrize("victims", [1, 2], ids=["one", "all"])
def test_killed_workers_are_replaced_and_collected_results_are_kept(cluster, tmp_path, victims):
    def work(x):
        time.sleep(0.001)
        with open(tmp_path / "runs", "a") as file:
            print(x, file=file)
        return x

    def runs():
        return Counter(map(int, (tmp_path / "runs").read_text().split()))

    found, when_collected = {}, {}
    for outcome in cluster.stream(work, range(3000)):
        found[outcome.index] = outcome.value
        if len(found) % 600 == 0:
            so_far = runs()
            when_collected = {x: so_far[x] for x in found} | when_collected
            for pid in worker_pids(cluster)[:victims]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    assert found == {x: x for x in range(3000)}
    assert runs() == when_collected
    cluster.wait(2, timeout=60)


def test_a_worker_that_dies_as_the_driver_connects_costs_no_item(cluster, monkeypatch):
    def start_tls(stream, *args, **kwargs):
        port = stream.socket.getpeername()[1]
        for worker in cluster._registry.ready():
            if worker.address.endswith(f":{port}") and not killed:
                killed.append(worker.pid)
                os.kill(worker.pid, signal.SIGKILL)
                stream.close()  # as Tornado does when it sees the other end go
        return plain(stream, *args, **kwargs)

    plain, killed, before = IOStream.start_tls, [], worker_pids(cluster)
    for pid in before:  # the driver has no connection yet to their replacements
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    until(lambda: not set(before) & set(worker_pids(cluster)))
    monkeypatch.setattr(IOStream, "start_tls", start_tls)
    assert cluster.map(abs, range(-9, 0)) == list(range(9, 0, -1))
    assert killed


def test_a_killed_launcher_is_replaced(cluster):
    launcher = cluster.submit(os.getppid).result()
    before = worker_pids(cluster)
    outcomes = cluster.stream(time.sleep, [0.002] * 1000)
    list(itertools.islice(outcomes, 100))
    os.kill(launcher, signal.SIGKILL)
    assert [outcome.error for outcome in outcomes] == [None] * 900
    until(lambda: not any(map(is_running, before)))


def test_a_dask_graph_survives_a_killed_worker(cluster, tmp_path):
    def die_once(x):
        with suppress(FileExistsError):
            if x == 5:
                (tmp_path / "died").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return x

    assert cluster.client.submit(sum, cluster.client.map(die_once, range(10))).result() == 45
    assert (tmp_path / "died").exists()


def test_when_every_item_crashes_the_call_stops_early(cluster, tmp_path):
    def crash(x):
        (tmp_path / str(x)).touch()
        os._exit(1)

    with pytest.raises(TaskError, match="Stopped early, because 16 items in a row") as caught:
        cluster.map(crash, range(100_000), errors="return")
    assert caught.value.kind == "crash"
    assert len(list(tmp_path.iterdir())) < 200
    assert cluster.map(abs, [-1]) == [1]


def test_when_no_worker_can_start_it_says_why():
    with pytest.raises(StartupError, match=r"(?s)No worker could start.*ran out of memory"):
        daskrig.Cluster(workers=2, memory="5MiB", progress=False)


@pytest.mark.parametrize("threads", [1, 2])
def test_workers_drain_when_their_lifetime_ends_and_nothing_runs_twice(tmp_path, threads):
    def work(x):
        with open(tmp_path / "runs", "a") as file:
            print(x, file=file)
        time.sleep(2.5 if x == 500 else 0.002)
        return os.getpid()

    with daskrig.Cluster(workers=2, threads=threads, lifetime="1s", progress=False) as cluster:
        kept = cluster.client.scatter(np.arange(5))
        first = worker_pids(cluster)
        cluster.map(work, range(1500))
        until(lambda: not any(map(is_running, first)))
        assert kept.result().sum() == 10
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(1500))


def test_a_function_that_loads_for_longer_than_the_lifetime_still_runs():
    class Slow:
        def __reduce__(self):
            return time.sleep, (2.5,)

    slow = Slow()
    with daskrig.Cluster(workers=1, lifetime="1.5s", progress=False) as cluster:
        assert cluster.map(lambda x: slow or x, [7]) == [7]
    assert not any("Traceback" in log.read_text() for log in cluster.run_dir.glob("workers/j*"))


def test_an_item_that_needs_more_memory_gets_a_larger_worker():
    def work(size):
        from distributed import get_worker

        held = np.ones(size * MIB, np.uint8)
        time.sleep(600 if size * MIB > (limit := get_worker().memory_manager.memory_limit) else 0)
        return limit // MIB * int(held[0])

    settings = {"workers": 2, "memory": "200MiB", "max_memory": "700MiB", "progress": False}
    with daskrig.Cluster(**settings) as cluster:
        *limits, error = cluster.map(work, [1, 250, 1, 450, 1, 800], errors="return")
        until(lambda: [worker.memory for worker in cluster._registry.ready()] == [200 * MIB] * 2)
    assert limits == [200, 400, 200, 700, 200]
    assert (error.kind, error.attempts) == ("memory", 1)
    assert "700 MiB" in str(error)


@pytest.mark.skipif(sys.platform != "linux", reason="it uses epoll")
def test_an_item_that_is_woken_by_being_stopped_gives_no_result(cluster, tmp_path):
    def hang():
        faulthandler.unregister(signal.SIGURG)  # so its parent waits long for the stack
        with select.epoll() as nothing:  # C code sees this wait fail, and carries on
            ctypes.CDLL(None).epoll_wait(nothing.fileno(), ctypes.create_string_buffer(64), 1, -1)

    culprit, _ = run_with(cluster, hang, tmp_path, timeout=2)
    assert culprit.error.kind == "timeout"
