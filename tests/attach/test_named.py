"""`daskrig up` and `daskrig run`."""

import asyncio
import ctypes
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import distributed
import psutil
import pytest
import scripts
from made_up_runs import command
from waiting import is_running, until

import daskrig
from daskrig._attach import names
from daskrig._cli.user_command import Signals

pytestmark = pytest.mark.slow
DASKRIG = (sys.executable, "-m", "daskrig")


@contextmanager
def started(folder, *words, **options):
    with open(folder / "out", "w") as out, open(folder / "err", "w") as err:
        process = psutil.Popen(
            [*DASKRIG, *words],
            cwd=folder,
            stdout=out,
            stderr=err,
            start_new_session=True,
            **options,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()
            with suppress(psutil.TimeoutExpired):
                process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def up(folder, name, *settings):
    sets = [word for setting in settings for word in ("--set", setting)]
    with started(folder, "up", "local", "--name", name, *sets) as process:
        until(lambda: "is up" in (folder / "err").read_text() or process.poll() is not None, 120)
        assert process.poll() is None, (folder / "err").read_text()
        yield process


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    settings = ("workers=1-2", "memory=300MiB", "max_memory=1200MiB")
    with up(tmp_path_factory.mktemp("up"), "work", *settings) as process:
        yield process


@pytest.fixture
def attached(work):
    with daskrig.Cluster("attach", name="work", progress=False) as cluster:
        yield cluster


def test_successive_scripts_find_the_same_worker(work):
    pids = []
    for _ in range(2):
        with daskrig.Cluster("attach", name="work") as cluster:
            assert cluster.client.scheduler.address.startswith("tls://")
            pids.append(set(cluster.client.run(os.getpid).values()))
    assert pids[0] == pids[1] != set()


def test_timeouts_and_crash_reports_are_intact(attached):
    def item(x):
        return ctypes.string_at(0) if x == "crash" else time.sleep(x)

    crash, fine = attached.map(item, ["crash", 0], errors="return")
    (late,) = attached.map(item, [600], timeout=0.2, errors="return")
    assert (crash.kind, fine, late.kind) == ("crash", None, "timeout")
    assert "in item" in str(crash)


def test_an_item_is_retried_with_more_memory_up_to_the_clusters_ceiling(attached):
    def large(size):
        hoard = b"x" * size
        time.sleep(0.5)
        return len(hoard)

    assert attached.map(large, [400_000_000]) == [400_000_000]


def test_an_attached_drivers_work_makes_the_cluster_grow(attached, tmp_path):
    def meet(number):
        (tmp_path / str(number)).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.02)
        return os.getpid()

    assert len(set(attached.map(meet, [0, 1], timeout=120))) == 2


def test_an_attached_driver_can_scale_it(attached):
    attached.scale(1)
    until(lambda: "1 worker ready" in repr(attached))
    attached.scale("1-2")
    attached.wait(2, timeout=120)


def test_a_killed_drivers_items_stop_and_its_functions_are_freed(attached, tmp_path):
    def functions():
        return len(sys.modules["daskrig._worker.batch"]._functions)

    source = """
        import os, time, daskrig
        def stay(seconds):
            with open(f"{folder}/{seconds}", "w") as file:
                file.write(str(os.getpid()))
            time.sleep(seconds)
        folder = os.getcwd()
        daskrig.Cluster("attach", name="work").map(stay, [0, 600])
    """
    with scripts.started(tmp_path, source) as driver:
        pid = int(
            until(lambda: (tmp_path / "600").exists() and (tmp_path / "600").read_text(), 120)
        )
        driver.kill()
    until(lambda: not is_running(pid))
    until(lambda: not any(attached.client.run(functions, on_error="ignore").values()))
    assert attached.map(abs, [-1]) == [1]


def test_dask_tasks_find_each_scripts_own_modules_as_they_are_now(work, tmp_path):
    def answer(folder, source, function):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "survey_model.py").write_text(source)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(tmp_path / folder)
            fn = getattr(importlib.import_module("survey_model"), function)
            try:
                with daskrig.Cluster("attach", name="work") as cluster:
                    return cluster.client.submit(fn, pure=False).result(60)
            finally:
                del sys.modules["survey_model"]

    assert answer("one", "def value(): return 1", "value") == 1
    assert answer("two", "def value(): return 2", "value") == 2
    assert answer("two", "def renamed(): return 30", "renamed") == 30


def test_a_name_can_be_kept_when_the_home_is_read_only(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # Nothing can be written under a file, even by root.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with names.claim("work"):
        assert names.look_up("work").pid == os.getpid()
    names.path_of("work").parent.chmod(0o777)
    with pytest.raises(daskrig.StartupError, match="Set XDG_STATE_HOME"):
        names.look_up("work")


def test_two_drivers_do_not_see_each_others_preloads(work):
    def attach(value):
        return daskrig.Cluster("attach", name="work", setup=[daskrig.Preload("model", str, value)])

    with attach("first") as first, attach("second") as second:
        assert first.map(daskrig.preloaded, ["model"]) == ["first"]
        assert second.map(daskrig.preloaded, ["model"]) == ["second"]


def test_the_logs_show_why_an_attached_scripts_setup_crashed(work):
    with (
        pytest.raises(daskrig.SetupError, match="SIGSEGV") as caught,
        daskrig.Cluster("attach", name="work", setup=[lambda: ctypes.string_at(0)]) as cluster,
    ):
        cluster.map(abs, [1])  # if no worker was there yet
    worker = re.match(r"Worker (\S+)", str(caught.value))[1]
    assert "in string_at" in command("logs", "--worker", worker).stdout


def test_items_that_wait_for_setup_are_told_that_the_cluster_is_gone_when_it_stops(tmp_path):
    class SlowToEnd(distributed.WorkerPlugin):
        async def teardown(self, worker):
            await asyncio.sleep(0.5)  # so that a refusal would have the time to arrive

    def waiting(dask_worker):
        return len(dask_worker.state.executing)

    with (
        up(tmp_path, "ending", "workers=1") as keeper,
        ThreadPoolExecutor(1) as pool,
        daskrig.Cluster("attach", name="ending", progress=False) as cluster,
    ):
        pool.submit(cluster.setup, lambda: ((tmp_path / "began").touch(), time.sleep(600)))
        until((tmp_path / "began").exists)
        cluster.client.register_plugin(SlowToEnd())
        item = cluster.submit(abs, -1)
        until(lambda: any(cluster.client.run(waiting).values()))
        keeper.terminate()
        with pytest.raises(daskrig.StartupError, match="is gone"):
            item.result(60)


def test_the_name_is_private_and_cannot_be_taken_twice(work):
    assert names.path_of("work").stat().st_mode & 0o077 == 0
    words = [*DASKRIG, "up", "local", "--name", "work"]
    second = subprocess.run(words, capture_output=True, text=True, timeout=150)
    assert second.returncode == 2
    assert f"already running, kept by process {work.pid}" in second.stderr
    with pytest.raises(daskrig.StartupError, match=r"No cluster is named 'wrok'.*now: work"):
        daskrig.Cluster("attach", name="wrok")


@pytest.mark.parametrize("name", ["../work", "a b", ".", "x" * 100])
def test_a_name_is_never_a_path(name):
    with pytest.raises(daskrig.ConfigError, match="can't name a cluster"):
        daskrig.Cluster("attach", name=name)


def test_a_stale_name_says_so_and_can_be_used_again(tmp_path):
    with up(tmp_path, "old", "workers=0") as keeper, daskrig.Cluster("attach", name="old") as old:
        keeper.kill()
        keeper.wait(60)
        with pytest.raises(daskrig.StartupError, match="daskrig up --name old"):
            old.map(abs, [1])
        with pytest.raises(daskrig.StartupError, match="is gone"):
            old.scale(1)
    with pytest.raises(daskrig.StartupError, match="'old' is stale"):
        daskrig.Cluster("attach", name="old")

    with up(tmp_path, "old", "workers=1", "idle_timeout=1s") as keeper:
        with daskrig.Cluster("attach", name="old") as cluster:
            pid = cluster.submit(os.getpid).result(120)
            until(lambda: not is_running(pid), what="idle_timeout to free the worker")
            pid = cluster.submit(os.getpid).result(120)
        os.killpg(keeper.pid, signal.SIGINT)
        assert keeper.wait(60) == 0
    until(lambda: not is_running(pid))
    assert not names.path_of("old").exists()
    assert "Traceback" not in (tmp_path / "err").read_text()


@contextmanager
def run(folder, source, *arguments, workers=1, **options):
    (folder / "code").mkdir(exist_ok=True)
    (script := folder / "code" / "script.py").write_text(textwrap.dedent(source))
    words = (
        "run",
        "local",
        "--set",
        f"workers={workers}",
        "--",
        sys.executable,
        script,
        *arguments,
    )
    with started(folder, *words, **options) as process:
        yield process


def test_run_points_every_kind_of_client_at_its_cluster_and_returns_the_status(tmp_path):
    source = """
        import json, os, sys, daskrig, distributed, model, sitecustomize
        pids = []
        for arguments in ({}, {"n_workers": 4, "threads_per_worker": 2}):
            with distributed.Client(**arguments) as client:
                assert client.scheduler.address.startswith("tls://")
                assert client.dashboard_link is None
                pids.append(client.submit(model.pid, pure=False).result())
        with daskrig.Cluster(workers=8) as cluster:
            pids += cluster.map(lambda _: os.getpid(), [0], timeout=60)
        print(json.dumps([pids, sys.argv[1:], sitecustomize.SITE, os.environ["DASKRIG_RUN"]]))
        sys.exit(7)
    """
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "model.py").write_text("import os\ndef pid(): return os.getpid()")
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("SITE = 'still runs'")
    arguments = ["--set", "$HOME a", "--", "--help"]
    with run(tmp_path, source, *arguments, env={**os.environ, "PYTHONPATH": str(site)}) as process:
        assert process.wait(150) == 7, (tmp_path / "err").read_text()
    pids, received, site, name = json.loads((tmp_path / "out").read_text())
    assert (len(set(pids)), received, site) == (1, arguments, "still runs")
    assert (tmp_path / "err").read_text().splitlines() == [
        "daskrig: Client() uses the cluster of `daskrig run`, and ignores n_workers, "
        "threads_per_worker."
    ]
    until(lambda: not is_running(pids[0]))
    assert not names.path_of(name).exists()


def test_the_items_of_every_script_and_the_jobs_stand_in_one_record(tmp_path):
    source = """
        import daskrig
        with daskrig.Cluster() as first, daskrig.Cluster() as second:
            second.setup(daskrig.Env(WORD="planted-word"))
            stream = first.stream(abs, range(5))
            second.map(float, ["1", "2", "planted-word"], errors="return")
            list(stream)
    """
    with run(tmp_path, source, env={**os.environ, "DASKRIG_RUNS_DIR": "runs"}) as process:
        assert process.wait(120) == 0, (tmp_path / "err").read_text()
    where = ("--set", f"runs_dir={tmp_path / 'runs'}")
    status = json.loads(command("status", "--json", *where).stdout)
    calls = {call["name"]: (call["done"], call["failed"]) for call in status["calls"]}
    assert (status["backend"], calls) == ("local", {"abs": (5, 0), "float": (2, 1)})
    assert "7 of 8 items finished, 1 failed" in command("report", *where).stdout
    record = (tmp_path / "runs" / status["run"] / "events.jsonl").read_text()
    assert '"job"' in record and "planted" not in record


def test_run_passes_each_signal_on_once_and_reports_a_death_by_signal(tmp_path):
    source = """
        import os, signal, time
        for number in (signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, lambda number, _: os.write(1, b"%d " % number))
        os.write(1, b"ready ")
        time.sleep(600)
    """

    def heard():
        return (tmp_path / "out").read_text().split()

    with run(tmp_path, source, workers=0) as process:
        until(heard, 120)
        process.send_signal(signal.SIGINT)
        until(lambda: len(heard()) > 1)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        until(lambda: len(heard()) > 2)
        process.send_signal(signal.SIGUSR1)
        until(lambda: str(int(signal.SIGUSR1)) in heard())
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert heard() == ["ready", "2", "2", str(int(signal.SIGUSR1))]


def test_a_signal_to_the_group_is_not_taken_for_one_that_is_handled_before_it():
    with closing(Signals([])) as bystander:
        bystander._process.terminate()
        until(lambda: not is_running(bystander._process.pid))
        numbers = [signal.SIGUSR1, signal.SIGTERM, signal.SIGTERM]
        assert list(map(bystander.hit_everybody, numbers)) == [False, True, False]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "python", "script.py"], "after --"),
        (["run", "--", "script.py"], "-- python script.py"),
        (["run", "debug", "--", "true"], "starts workers of its own"),
    ],
)
def test_a_mistake_in_the_command_starts_nothing(words, message):
    from click.testing import CliRunner

    from daskrig._cli import main

    result = CliRunner().invoke(main, words)
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.service("slurm")
def test_run_gives_a_plain_dask_script_a_slurm_job_and_ends_it(tmp_path):
    source = (
        "import distributed, os\n"
        "print(distributed.Client().submit(os.getenv, 'SLURM_JOB_ID').result())"
    )
    settings = ("--set", "interface=lo", "--set", "memory=400MiB", "--set", "walltime=10min")
    with started(
        tmp_path, "run", "slurm", *settings, "--", sys.executable, "-c", source
    ) as process:
        assert process.wait(170) == 0, (tmp_path / "err").read_text()
    job = (tmp_path / "out").read_text().strip()
    assert job.partition("_")[0].isdigit()
    queue = subprocess.check_output(["squeue", "-h", "-t", "PD,R", "-o", "%A"], text=True)
    assert job not in queue.split()
