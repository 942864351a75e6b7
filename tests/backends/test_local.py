import asyncio
import importlib
import os
import signal
import ssl
import stat
import threading
import time
from pathlib import Path

import psutil
import pytest
import scripts
from waiting import is_running, until

import daskrig
from daskrig import ConfigError, DaskrigError, StartupError


def listening(pids):
    connections = [c for pid in pids for c in psutil.Process(pid).net_connections()]
    return {tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN}


def ready(cluster):
    return len(cluster.client.nthreads())


def test_only_dasks_own_ports_are_open_and_only_on_loopback(cluster):
    pids = cluster.client.run(os.getpid)
    addresses = [cluster.client.scheduler.address, *pids]
    assert all(address.startswith("tls://127.0.0.1:") for address in addresses)
    ports = {("127.0.0.1", int(address.rpartition(":")[2])) for address in addresses}
    assert (
        listening([os.getpid(), *pids.values(), *cluster.map(lambda _: os.getppid(), [0])]) == ports
    )
    assert cluster.dashboard is None


def test_a_client_without_the_clusters_key_is_refused(cluster):
    from daskrig._backends.embedded.keys import make_key_file
    from daskrig._worker.network import security

    key = cluster.run_dir / "private" / "cluster.pem"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert stat.S_IMODE(key.parent.stat().st_mode) == 0o700
    make_key_file(other := key.with_name("other.pem"))
    stranger = security(str(other)).get_connection_args("client")
    stranger["ssl_context"].verify_mode = ssl.CERT_NONE  # it trusts us, and we must not trust it

    async def connect():
        from distributed.comm import connect

        await connect(cluster.client.scheduler.address, timeout=2, **stranger)

    with pytest.raises(OSError):
        asyncio.run(connect())


@pytest.mark.slow
def test_libraries_get_the_workers_share_of_cores(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")

    def threads(_):
        import threadpoolctl

        return os.environ["NUMBA_NUM_THREADS"], {
            pool["num_threads"] for pool in threadpoolctl.threadpool_info()
        }

    with daskrig.Cluster(
        workers=1, threads=2, cores=2, resources={"licence": 1}, progress=False
    ) as cluster:
        assert cluster.map(threads, [0]) == [("1", {1})]
        assert cluster.client.submit(abs, -1, resources={"licence": 1}).result() == 1


def test_workers_draw_different_random_numbers(cluster):
    import numpy as np

    assert len(set(cluster.client.run(lambda: np.random.random()).values())) == 2


def test_workers_follow_the_drivers_folder_and_import_path(cluster, tmp_path, monkeypatch):
    (tmp_path / "added_later.py").write_text("def read(name): return open(name).read()")
    (tmp_path / "data.txt").write_text("here")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    import added_later

    assert cluster.map(added_later.read, ["data.txt"]) == ["here"]


def test_an_edited_module_reaches_every_worker_with_the_next_call(cluster, tmp_path, monkeypatch):
    source = "import time\ndef value(_): return time.sleep(0.02) or %d"
    (tmp_path / "edited.py").write_text(source % 1)
    monkeypatch.syspath_prepend(tmp_path)
    import edited

    assert cluster.map(edited.value, range(8)) == [1] * 8
    (tmp_path / "edited.py").write_text(source % 222)
    assert cluster.map(importlib.reload(edited).value, range(8)) == [222] * 8
    (other := tmp_path / "other").mkdir()
    (other / "edited.py").write_text(source % 3)
    monkeypatch.syspath_prepend(other)
    assert cluster.map(importlib.reload(edited).value, range(8)) == [3] * 8


@pytest.mark.slow
def test_scale_and_wait_change_the_number_of_workers():
    with daskrig.Cluster(workers=1, progress=False) as cluster:
        cluster.scale(3)
        cluster.wait()
        assert ready(cluster) == 3
        cluster.scale(0)
        until(lambda: ready(cluster) == 0)
        with pytest.raises(ConfigError, match=r"scale\(2\)"):
            cluster.wait(2)
        with pytest.raises(StartupError, match="0 of 2 workers ready"):
            cluster.wait(2, timeout=0.1)
        future = cluster.submit(abs, -1)
        cluster.scale(1)
        assert future.result() == 1


@pytest.mark.slow
def test_an_adaptive_cluster_grows_from_zero_and_shrinks_again(tmp_path):
    def meet(x):
        (tmp_path / str(x)).touch()
        while len(list(tmp_path.iterdir())) < 3:
            time.sleep(0.01)

    with daskrig.Cluster(workers=(0, 3), progress=False) as cluster:
        assert ready(cluster) == 0
        cluster.map(meet, range(3))
        until(lambda: ready(cluster) == 0)
        assert cluster.client.submit(abs, -1).result() == 1


@pytest.mark.slow
def test_idle_workers_are_released_and_come_back():
    with daskrig.Cluster(workers=2, idle_timeout="0.5s", progress=False) as cluster:
        until(lambda: ready(cluster) == 0)
        assert cluster.map(abs, [-1]) == [1]


@pytest.mark.slow
def test_the_dashboard_is_served_when_asked_for():
    import urllib.request

    with daskrig.Cluster(workers=1, dashboard=True, progress=False) as cluster:
        assert cluster.dashboard.startswith("http://127.0.0.1:")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"Dask" in opener.open(cluster.dashboard, timeout=60).read()


@pytest.mark.slow
def test_a_low_limit_on_open_files_is_raised_or_named(tmp_path):
    source = """
        import resource, time
        import daskrig

        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 290))
        with daskrig.Cluster(workers=12) as cluster:
            assert cluster.map(time.sleep, [0.01] * 48) == [None] * 48
        """
    assert "lets a process open 290 files" in scripts.run(tmp_path, source)[1]


def test_the_client_can_be_shown_without_a_dashboard(cluster):
    assert cluster.client.scheduler.address in cluster.client._repr_html_()
    assert cluster.client.dashboard_link is None
    assert "processes=2" in repr(cluster.client)


@pytest.mark.slow
def test_closing_from_another_thread_ends_a_call():
    cluster = daskrig.Cluster(workers=1, progress=False)
    outcomes = cluster.stream(time.sleep, [600])
    closing = threading.Thread(target=cluster.close)
    closing.start()
    with pytest.raises(DaskrigError, match="closed"):
        next(outcomes)
    closing.join()
    cluster.close()


@pytest.mark.slow
def test_two_clusters_leave_the_driver_as_they_found_it(tmp_path):
    scripts.run(
        tmp_path,
        """
        import asyncio, copy, logging, os, signal, threading
        import dask, distributed, daskrig, psutil

        def state():
            loggers = map(logging.getLogger, [None, "distributed", "distributed.scheduler"])
            return (
                dict(os.environ), copy.deepcopy(dask.config.config),
                signal.getsignal(signal.SIGTERM),
                [(log.level, log.handlers[:], log.filters[:]) for log in loggers],
                psutil.Process().children(),
                [each for each in psutil.net_connections() if each.pid == os.getpid()],
            )

        async def main():  # as in a notebook
            first = daskrig.Cluster(workers=1, dask={"distributed.scheduler.allowed-failures": 9})
            second = daskrig.Cluster(workers=1, dask={"array.chunk-size": "1MiB"})
            assert dict(os.environ) == before[0]
            pid = dask.delayed(os.getpid)
            assert [pid().compute()] == second.map(lambda _: os.getpid(), [0])
            assert second.submit(dask.config.get, "array.chunk-size").result() == "1MiB"
            allowed = lambda dask_scheduler: dask_scheduler.allowed_failures
            assert first.client.run_on_scheduler(allowed) == 9
            first.close()
            assert pid().compute() != os.getpid()
            second.close()
            assert pid().compute() == os.getpid()

        before = state()
        asyncio.run(main())
        assert state() == before, [(a, b) for a, b in zip(before, state()) if a != b]
        """,
    )


@pytest.mark.slow
def test_a_plain_script_runs_with_no_guard_no_noise_and_no_litter(tmp_path):
    folder = tmp_path / "my project é"
    folder.mkdir()
    (folder / "beside.py").write_text("def double(x): return 2 * x")
    out, err = scripts.run(
        folder,
        """
        import dataclasses, functools, multiprocessing
        import beside, daskrig

        @dataclasses.dataclass
        class Result:
            value: int

            @functools.cached_property
            def half(self):
                return self.value / 2

        @functools.singledispatch
        def kind(x):
            return "other"

        @kind.register
        def _(x: Result):
            return f"{kind(None)} {x.half}"

        @functools.cache
        def square(x):
            return x and square(x - 1) + 2 * x - 1

        def work(method):
            with multiprocessing.get_context(method).Pool(2) as pool:
                return Result(beside.double(sum(pool.map(square, range(4)))))

        print("once")
        cluster = daskrig.Cluster(workers=2, progress=False)  # and never closed
        assert cluster.map(work, ["fork", "spawn"]) == [Result(28)] * 2
        assert cluster.map(kind, [Result(1)]) == ["other 0.5"]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(abs, [1])
        future = cluster.client.submit(abs, -1)
        print(future.result(), *cluster.client.run(lambda: __import__("os").getpid()).values())
        """,
    )
    once, result, *pids = out.split()
    assert (once, result, err) == ("once", "1", "")
    assert not any(is_running(int(pid)) for pid in pids)
    assert {path.name for path in folder.iterdir()} - {"__pycache__"} == {"beside.py", "script.py"}


@pytest.mark.slow
def test_breakpoint_works_inside_an_item_under_debug(tmp_path):
    source = """
        import daskrig

        def work(x):
            secret = x * 7
            breakpoint()
            return secret

        with daskrig.Cluster("debug") as cluster:
            print(cluster.map(work, [6]))
        """
    out, _ = scripts.run(tmp_path, source, typed="p secret + 100\nlist\ncontinue\n")
    assert "142" in out
    assert "secret = x * 7" in out
    assert out.endswith("[42]\n")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_nothing_outlives_a_driver_that_is_signalled(tmp_path, number):
    source = """
        import ctypes, os, pathlib, subprocess, sys
        import daskrig, numpy

        carried = numpy.ones(10**6)

        def hang(x):
            subprocess.Popen(["sleep", "600"], start_new_session=bool(x))
            pathlib.Path(f"busy{x}").touch()
            ctypes.PyDLL(None).sleep(600 * int(carried[0]))

        with daskrig.Cluster(workers=2, progress=False) as cluster:
            print(cluster._backend.shared_folder, cluster.run_dir / "private", flush=True)
            cluster.map(hang, range(2))
        """
    (temporary := tmp_path / "tmp").mkdir()

    def default_signals():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    options = {"env": {**os.environ, "TMPDIR": str(temporary)}, "preexec_fn": default_signals}
    with scripts.started(tmp_path, source, **options) as driver:
        shared, private = map(Path, driver.stdout.readline().split())
        until(lambda: len(list(tmp_path.glob("busy*"))) == 2)
        family = [child.pid for child in driver.children(recursive=True)]
        assert len(family) == 5
        assert list(shared.iterdir())
        driver.send_signal(number)
        assert driver.wait(60) == -number
        until(lambda: not any(map(is_running, family)))
        assert "distributed" not in driver.stderr.read()
    assert not shared.exists()
    assert not private.exists()
    assert not list(temporary.iterdir())


@pytest.mark.slow
def test_a_killed_drivers_busy_worker_closes_its_preloads_and_logs_no_traceback(tmp_path):
    source = """
        import contextlib, os, signal, time
        import daskrig, distributed

        @contextlib.contextmanager
        def model():
            yield
            print("model closed")

        def work(driver):
            worker = distributed.get_worker()

            def beat_too_late():
                os.kill(os.getppid(), signal.SIGSTOP)  # it has little patience with a slow worker
                os.kill(driver, signal.SIGKILL)
                return worker.heartbeat()

            worker.loop.add_callback(beat_too_late)
            time.sleep(600)

        cluster = daskrig.Cluster(workers=1, setup=[daskrig.Preload("model", model)])
        pids = cluster.submit(lambda: (os.getppid(), os.getpid())).result()
        print(*pids, cluster.run_dir, flush=True)
        cluster.map(work, [os.getpid()])
        """
    with scripts.started(tmp_path, source) as driver:
        launcher, worker, run_dir = driver.stdout.readline().rstrip().split(maxsplit=2)
        try:
            until(lambda: not is_running(int(worker)))
        finally:
            os.kill(int(launcher), signal.SIGCONT)
    log = Path(run_dir, "workers", "j1-1.1.log").read_text()
    assert "model closed" in log
    assert "Traceback" not in log


@pytest.mark.slow
def test_workers_end_with_a_killed_driver_whose_forked_child_lives_on(tmp_path):
    source = """
        import os, sys
        import daskrig

        cluster = daskrig.Cluster(workers=1, progress=False)
        print(cluster.submit(os.getpid).result(), end=" ", flush=True)
        if not os.fork():
            print(flush=True)
        sys.stdin.read()
        os._exit(0)
        """
    with scripts.started(tmp_path, source) as driver:
        worker = int(driver.stdout.readline())
        driver.kill()
        until(lambda: not is_running(worker))
