"""No task runs before setup has finished, and none after it has failed."""

import contextlib
import os
import signal
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import distributed
import pytest
import scripts
from distributed.diagnostics.plugin import Environ, UploadDirectory
from waiting import is_running, until

import daskrig
from daskrig import ConfigError, Env, Preload, SetupError
from daskrig._events import RecycleWanted


def through_client(cluster, fn, *args):
    return cluster.client.submit(fn, *args, pure=False).result(timeout=120)


def held_step(folder):
    """Sets DONE, once the file `go` exists."""

    def step():
        (folder / f"began-{os.getpid()}").touch()
        deadline = time.monotonic() + 120
        while not (folder / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        os.environ["DONE"] = "yes"

    return [Env(DONE="no"), step]


def test_steps_and_plugins_run_in_order_before_any_kind_of_task(start, tmp_path):
    class ForScheduler(distributed.SchedulerPlugin):
        name = "noting"

    class Plugin(distributed.WorkerPlugin):
        def setup(self, worker):
            os.environ["TRAIL"] += " plugin"
            self.seen = 0

        def transition(self, *args, **kwargs):
            self.seen += 1

        def teardown(self, worker):
            (tmp_path / "torn-down").write_text(str(self.seen))

    class ForNanny(distributed.NannyPlugin):
        async def setup(self, nanny):
            nanny.env["TRAIL"] = os.environ["TRAIL"] + " nanny"

    async def later(dask_worker):
        os.environ["TRAIL"] += f" {dask_worker.state.nthreads}"

    def look(_):
        return os.environ["TRAIL"], daskrig.preloaded("second"), os.environ["OTHER"]

    def carried(_):
        return os.listdir(f"{distributed.get_worker().local_directory}/carried")

    (tmp_path / "carried").mkdir()
    (tmp_path / "carried" / "value.txt").touch()
    steps = [
        ForScheduler(),
        UploadDirectory(str(tmp_path / "carried")),  # a scheduler plugin with one for workers
        Env(TRAIL="env"),
        Plugin(),
        ForNanny(),
        Environ({"OTHER": 1}),
        Preload("first", lambda: os.environ["TRAIL"]),
        Preload("second", lambda: daskrig.preloaded("first").upper()),
    ]
    with start(setup=steps) as cluster:
        assert cluster.map(look, [0]) == [("env plugin nanny", "ENV PLUGIN NANNY", "1")]
        assert cluster.map(carried, [0]) == [["value.txt"]]
        assert "noting" in cluster.client.run_on_scheduler(
            lambda dask_scheduler: list(dask_scheduler.plugins)
        )
        cluster.setup(later)
        expected = ("env plugin nanny 1", "ENV PLUGIN NANNY", "1")
        assert through_client(cluster, look, 0) == cluster.submit(look, 0).result() == expected
    assert int((tmp_path / "torn-down").read_text()) > 0
    assert "TRAIL" not in os.environ


def test_tasks_sent_during_a_slow_step_wait_for_it(running, tmp_path):
    cluster = running
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(cluster.setup, *held_step(tmp_path))
        until(lambda: list(tmp_path.glob("began-*")))
        # A coroutine needs no thread, so only the rule holds it back.

        async def look():
            return os.environ["DONE"]

        future = cluster.client.submit(look, pure=False)
        until(
            lambda: any(
                cluster.client.run(lambda dask_worker: len(dask_worker.state.executing)).values()
            )
        )
        assert not adding.done()
        (tmp_path / "go").touch()
        assert future.result(timeout=60) == "yes"
        adding.result(60)


def test_a_step_that_fails_in_the_constructor_is_raised_there(start):
    with pytest.raises(SetupError, match=r"(?s)step <lambda> failed on worker.*SystemExit: 3$"):
        start(setup=[lambda: sys.exit(3)])


def test_after_a_failed_step_no_task_runs_until_setup_is_mended(running, tmp_path):
    def broken():
        raise ValueError(f"bad token {os.environ['TOKEN']}")

    def touch(name):
        (tmp_path / name).touch()

    cluster = running
    with pytest.raises(SetupError, match=r"(?s)step broken.*test_rule.py.*bad token \*\*\*"):
        cluster.setup(Env(TOKEN="hunter2"), broken, lambda: touch("following"))
    for call in (
        lambda: cluster.map(touch, ["map"]),
        lambda: cluster.submit(touch, "submit").result(),
        lambda: through_client(cluster, touch, "client"),
        cluster.wait,
    ):
        with pytest.raises(SetupError, match="step broken"):
            call()
    cluster.setup(lambda: touch("mended"))
    assert cluster.map(os.getenv, ["TOKEN"]) == ["hunter2"]

    with pytest.raises(SetupError, match="ValueError"):
        cluster.setup(Preload("model", str, "good"), Preload("model", int, "bad"))
    cluster.setup()
    assert [*cluster.map(daskrig.preloaded, ["model"]), daskrig.preloaded("model")] == ["good"] * 2
    assert os.listdir(tmp_path) == ["mended"]


def test_a_preload_is_built_once_on_the_tasks_thread_and_closed_at_the_end(start, tmp_path):
    @contextlib.contextmanager
    def database(log):
        with open(log, "a", buffering=1) as file, contextlib.closing(sqlite3.connect("")) as db:
            file.write("opened ")
            yield db
            file.write("closed")

    def ask(x):
        with daskrig.preloaded("lock"):
            return daskrig.preloaded("db").execute("select ?", [x]).fetchone()[0]

    steps = [
        Preload("db", database, log=tmp_path / "log"),
        Preload("lock", lambda: threading.Lock()),
    ]
    with start(setup=steps) as cluster:
        assert cluster.map(ask, range(5)) == [0, 1, 2, 3, 4]
        with pytest.raises(ConfigError, match="'dbb', only 'db', 'lock'"):
            cluster.map(daskrig.preloaded, ["dbb"])
    assert (tmp_path / "log").read_text() == "opened closed"


@pytest.mark.slow
def test_late_and_restarted_workers_run_every_step_and_take_no_task_if_one_fails(tmp_path):
    def look(_):
        return os.getpid(), os.environ["DONE"], os.environ["LATER"], daskrig.preloaded("pid")

    def picky():
        assert not (tmp_path / "spoilt").exists(), "too late"

    (tmp_path / "go").touch()
    with (
        ThreadPoolExecutor(1) as pool,
        daskrig.Cluster(workers=1, setup=held_step(tmp_path), progress=False) as cluster,
    ):
        (tmp_path / "go").unlink()
        cluster.scale(2)
        until(lambda: len(list(tmp_path.glob("began-*"))) == 2)
        # Steps are added while that worker is starting.
        adding = pool.submit(cluster.setup, Env(LATER="1"), Preload("pid", os.getpid), picky)
        until(lambda: cluster.map(os.getenv, ["LATER"]) == ["1"])
        ((first, *_),) = cluster.map(look, [0])
        assert len(cluster.client.nthreads()) == 1
        (tmp_path / "go").touch()
        adding.result(60)

        os.kill(first, signal.SIGKILL)
        until(lambda: first not in {w.pid for w in cluster._registry.ready()})
        cluster.wait(2)
        seen = list(cluster.client.run(look, 0).values())
        assert seen == [(pid, "yes", "1", pid) for pid, *_ in seen]
        assert len(seen) == 2
        assert daskrig.preloaded("pid") == os.getpid()

        (tmp_path / "spoilt").touch()
        cluster.scale(3)
        with pytest.raises(SetupError, match="too late"):
            cluster.wait(3)
        assert len(cluster.client.nthreads()) == 2
    with pytest.raises(ConfigError, match="Nothing is preloaded as 'pid'"):
        daskrig.preloaded("pid")


@pytest.mark.slow
def test_a_step_that_kills_its_worker_is_a_setup_error(local):
    def dying():
        os._exit(7)

    message = r"(?s)crashed \(exit code 7\) during the setup step dying.* in dying"
    with pytest.raises(SetupError, match=message):
        daskrig.Cluster(workers=1, setup=[dying], progress=False)
    local.wait()
    with pytest.raises(SetupError, match="during the setup step dying"):
        local.setup(dying)
    local.setup()
    assert local.map(abs, [-1]) == [1]


@pytest.mark.slow
def test_an_attached_scripts_step_is_blamed_for_a_crash_and_for_a_kill(local):
    with daskrig.Cluster(local.client, progress=False) as guest:
        for step, how in (
            (lambda: os._exit(7), r"crashed \(exit code 7\)"),
            (lambda: os.kill(os.getpid(), signal.SIGKILL), "died or left the cluster"),
        ):
            with pytest.raises(SetupError, match=f"{how} during the setup step <lambda>"):
                guest.setup(step)
            guest.setup()
            assert guest.map(abs, [-1]) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("now", [False, True], ids=["drained", "at once"])
@pytest.mark.parametrize("attached", [False, True], ids=["owner", "attached"])
def test_a_worker_that_is_recycled_during_a_step_is_no_setup_error(local, tmp_path, attached, now):
    local.wait()
    (worker,) = local._registry.ready()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        cluster = local
        if attached:
            cluster = stack.enter_context(daskrig.Cluster(local.client, progress=False))
        adding = pool.submit(cluster.setup, *held_step(tmp_path))
        until(lambda: list(tmp_path.glob("began-*")))
        local._bus.emit(RecycleWanted(worker.worker, "its lifetime ended", now))
        until(lambda: len(list(tmp_path.glob("began-*"))) == 2 or adding.done())
        (tmp_path / "go").touch()
        adding.result(60)
        assert cluster.map(os.getenv, ["DONE"]) == ["yes"]


@pytest.mark.slow
def test_a_worker_that_dask_retires_during_a_step_is_no_setup_error(foreign, tmp_path):
    spare = foreign.add_worker("--name", "spare", "--no-nanny")
    with foreign.attach() as cluster, ThreadPoolExecutor(1) as pool:
        try:
            cluster.wait(2, timeout=120)
            adding = pool.submit(cluster.setup, *held_step(tmp_path))
            until(lambda: len(list(tmp_path.glob("began-*"))) == 2)
            (address,) = (w.address for w in cluster._registry.ready() if w.worker == "spare")
            cluster.client.retire_workers([address], close_workers=False)
            until(lambda: len(cluster._registry.ready()) == 1)
        finally:
            spare.kill()
            (tmp_path / "go").touch()
        adding.result(60)
        assert cluster.map(os.getenv, ["DONE"]) == ["yes"]


@pytest.mark.slow
def test_another_scripts_crashing_item_is_not_blamed_on_a_step(local, tmp_path):
    def crash():
        (tmp_path / "running").touch()
        while not list(tmp_path.glob("began-*")):
            time.sleep(0.01)
        os._exit(7)

    with daskrig.Cluster(local.client, progress=False) as guest, ThreadPoolExecutor(1) as pool:
        culprit = local.submit(crash)
        until((tmp_path / "running").exists)
        adding = pool.submit(guest.setup, *held_step(tmp_path))
        assert culprit.exception(60).kind == "crash"
        (tmp_path / "go").touch()
        adding.result(60)
        assert guest.map(os.getenv, ["DONE"]) == ["yes"]


@pytest.mark.slow
def test_a_worker_that_runs_a_step_is_not_released_as_idle(tmp_path):
    with (
        ThreadPoolExecutor(1) as pool,
        daskrig.Cluster(workers=1, idle_timeout="1h", progress=False) as cluster,
    ):
        scaling = cluster._backend.controller._supervisor.scaling
        pid = cluster.submit(os.getpid).result()
        until(lambda: not scaling.busy)
        adding = pool.submit(cluster.setup, *held_step(tmp_path))
        until(lambda: scaling.busy)
        scaling.low, scaling.idle_timeout, scaling.shrink_delay = 0, 0, 0
        since = time.time()
        until(lambda: scaling.last_busy > since + 1.5)
        assert is_running(pid) and not adding.done()
        (tmp_path / "go").touch()
        adding.result(60)
        until(lambda: not is_running(pid))


@pytest.mark.slow
def test_a_step_that_outlasts_the_workers_lifetime_is_followed_by_items():
    with (
        daskrig.Cluster(workers=1, lifetime="1s", progress=False) as owner,
        daskrig.Cluster(owner.client, setup=[lambda: time.sleep(1.5)], progress=False) as guest,
    ):
        first = guest.submit(os.getpid).result(60)
        until(lambda: not is_running(first), what="its lifetime to end after all")


@pytest.mark.slow
def test_slow_setup_is_not_taken_for_death():
    def slow():
        import ctypes

        ctypes.PyDLL(None).sleep(2)  # holds the GIL

    with daskrig.Cluster(workers=1, setup=[slow], progress=False, start_timeout="1s") as cluster:
        (outcome,) = cluster.stream(abs, [-1], timeout=60)
        assert (outcome.value, outcome.attempts, outcome.worker[-2:]) == (1, 1, ".1")


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (Env("NOT_SET_ANYWHERE"), ConfigError, "can't copy NOT_SET_ANYWHERE"),
        (daskrig.Upload("missing.py"), ConfigError, "can't read .*missing.py"),
        (daskrig.Secret("missing"), ConfigError, "finds no file"),
        (distributed.WorkerPlugin, ConfigError, r"Write WorkerPlugin\(...\)"),
        (object(), ConfigError, "is no setup step"),
        (Preload("x", print, (n for n in "")), SetupError, "can't be pickled"),
    ],
)
def test_a_step_that_cant_be_sent_leaves_the_cluster_working(local, step, error, message):
    with pytest.raises(error, match=message):
        local.setup(step)
    assert local.map(abs, [-1]) == [1]


@pytest.mark.slow
def test_a_late_attached_worker_takes_no_task_before_setup_nor_after_a_failure(foreign, tmp_path):
    async def look():
        return os.environ["DONE"]

    def picky():
        assert distributed.get_worker().name != "bad", "not here"

    def executing(dask_worker):
        return len(dask_worker.state.executing)

    (tmp_path / "go").touch()
    with foreign.attach(setup=[*held_step(tmp_path), picky]) as cluster:
        (tmp_path / "go").unlink()
        client = cluster.client
        late = [foreign.add_worker("--name", name, "--no-nanny") for name in ("late", "bad")]
        try:
            until(lambda: len(list(tmp_path.glob("began-*"))) == 3, 120)
            assert cluster.map(lambda _: os.environ["DONE"], range(20)) == ["yes"] * 20
            good, bad = (client.submit(look, workers=[n], pure=False) for n in ("late", "bad"))
            until(lambda: sum(client.run(executing).values()) == 2, 120)
            (tmp_path / "go").touch()
            with pytest.raises(SetupError, match="not here"):
                bad.result(timeout=60)
            with contextlib.suppress(SetupError):  # if it heard of the other's failure in time
                assert good.result(timeout=60) == "yes"
            with pytest.raises(SetupError, match="not here"):
                cluster.map(abs, [1])
            with distributed.Client(scheduler_file=foreign.file, set_as_default=False) as other:
                assert other.submit(abs, -2, workers=["bad"]).result(timeout=60) == 2
        finally:
            for worker in late:
                worker.kill()
            until(lambda: len(client.nthreads()) == 1)


@pytest.mark.slow
def test_attached_scripts_see_only_their_own_preloads_and_output(foreign, capsys):
    def look(_):
        print("seen", daskrig.preloaded("who"))
        return daskrig.preloaded("who")

    with (
        foreign.attach(setup=[Preload("who", str, "a")]) as a,
        foreign.attach(setup=[Preload("who", str, "b")]) as b,
        foreign.attach() as c,
    ):
        assert [*a.map(look, [0]), *b.map(look, [0]), through_client(a, look, 0)] == list("aba")
        with pytest.raises(ConfigError, match="Nothing is preloaded"):
            c.map(look, [0])
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[first] seen {x}" for x in "aab"]


@pytest.mark.slow
def test_a_killed_script_leaves_nothing_on_a_shared_cluster(foreign, tmp_path):
    (tmp_path / "token").write_text("hunter2")
    (tmp_path / "shipped.py").write_text("")
    source = """
        import os, sys, daskrig as d
        steps = [d.Env(MINE="1"), d.Secret("token", env="TOKEN"), d.Upload("shipped.py")]
        cluster = d.Cluster("attach", scheduler_file=sys.argv[1], start_timeout=120, setup=steps)
        paths = cluster.map(lambda _: __import__("shipped") and os.environ["TOKEN"], [0])
        print(*paths, flush=True)
        input()
    """

    def traces(dask_worker):
        names = [*os.environ, *sys.modules, *dask_worker.plugins, type(sys.stdout).__name__]
        return [n for n in names if n in ("MINE", "TOKEN", "shipped", "_Tee") or "setup-" in n]

    with distributed.Client(scheduler_file=foreign.file, set_as_default=False) as other:
        with scripts.started(tmp_path, source, foreign.file) as script:
            secret = script.stdout.readline().strip()
            assert os.path.exists(secret), script.communicate()
            assert [len(found) for found in other.run(traces).values()] == [5]
        until(lambda: not any(other.run(traces).values()))
        until(lambda: not os.path.exists(secret) and not list(foreign.folder.rglob("shipped.py")))
        assert other.submit(abs, -3).result(timeout=60) == 3
