"""`daskrig submit`, and the commands that follow its run, on real schedulers."""

import json
import os
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from own_slurm import own_slurm
from services_plugin import ROOT
from sites import on
from waiting import is_running, until

import daskrig
from daskrig import _runs
from daskrig._backends.batch.dialect import Settings
from daskrig._backends.batch.dialects import dialect_for
from daskrig._backends.batch.ledger import Ledger
from daskrig._cli import main
from daskrig._cli.submit.plan import _without_sizes

ODD = ["a b", "it's", '"q"', "$HOME `id`", "", "x\n#SBATCH --hold\n#$ -h", "--set", "é*"]
SECRET = "s3cr3t-0f-the-shell"
# Each start keeps the items below `limit`, and then waits for that to be raised.
SWEEP = """
    import os, sys, time
    import daskrig

    def square(x):
        with open("ran", "a") as file:
            print(x, file=file)
        return x * x

    def items():
        for x in range(6):
            print("waiting for", x)
            while x >= len(os.listdir("limit")):
                time.sleep(0.05)
            yield x

    with daskrig.Cluster(*sys.argv[1:]) as cluster:
        results = [cluster.map(square, [x], checkpoint="sweep.ckpt")[0] for x in items()]
    print("sum", sum(results))
"""
SLEEP = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"


class User:
    """Types commands in a folder of its own, with the profile `hpc`."""

    def __init__(self, folder, backend, monkeypatch, desk=None):
        self.folder = folder
        self.desk = desk
        self.python = sys.executable
        self.started = [sys.executable]
        if backend == "htcondor":
            self.python = str(ROOT / "htcondor/venv/bin/python")
            self.started = ["user-python"]
            monkeypatch.setenv("PYTHONPATH", str(Path(daskrig.__file__).parents[1]))
        monkeypatch.chdir(folder)
        monkeypatch.setenv("XDG_CONFIG_HOME", str(folder))
        monkeypatch.setenv("XDG_CONFIG_DIRS", str(folder))
        monkeypatch.setenv("DASKRIG_RUNS_DIR", str(folder / "runs"))
        self.profile(backend=backend, workers=1, memory="500MiB", walltime="10min", interface="lo")

    def profile(self, **settings):
        self._settings = getattr(self, "_settings", {}) | settings
        Path("daskrig.yaml").write_text(json.dumps({"profiles": {"hpc": self._settings}}))

    def __call__(self, *words):
        command = [*self.started, "-m", "daskrig", *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=170)

    def submit(self, source, *options, arguments=()):
        Path("script.py").write_text(textwrap.dedent(source))
        done = self("submit", "hpc", *options, "--", self.python, "script.py", *arguments)
        assert done.returncode == 0, done.stderr
        self.run = _runs.at(str(self.folder / "runs" / done.stdout.removesuffix("\n")))
        return done

    def sweep(self, *options, arguments=(), source=SWEEP):
        """Return once two items are kept."""
        self.allow(2)
        self.submit(source, *options, arguments=arguments)
        until(lambda: "waiting for 2" in self.output(), 120)

    def allow(self, items):
        for number in range(items):
            Path("limit", str(number)).mkdir(parents=True, exist_ok=True)

    def hurry(self, job):
        """Shorten the two minutes by which Slurm delays a requeued job.

        Not to nothing: a node refuses a job that starts in the second in which it was killed.
        """

        def has_resumed():
            listed = f"SLURM_TIME_FORMAT=%s squeue -h -j {job} -t PENDING -O EligibleTime"
            eligible = self.desk.shell(listed).strip()
            if eligible.isdigit() and int(eligible) > time.time() + 10:
                self.desk.shell(f"scontrol update JobId={job} StartTime=now+2")
            return "Resuming on" in self.output()

        until(has_resumed, 120)

    def finish_sweep(self, jobs):
        until(lambda: "Resuming on" in self.output(), 120)
        self.allow(6)
        status = self.wait(0)
        assert "sum 55" in self("logs").stdout
        assert Path("ran").read_text().split() == list("012345")
        assert (len(status["driver_jobs"]), len(status["clusters"])) == (jobs, 2)

    def output(self):
        return "".join(path.read_text() for path in sorted(self.run.path.glob("jobs/*.log")))

    def status(self):
        return json.loads(CliRunner().invoke(main, ["status", "--json"]).stdout)

    def job(self):
        return self.status()["driver_jobs"][-1]

    def wait(self, expected):
        done = self("status", "--wait", "--json")
        assert done.returncode == expected, done.stdout + done.stderr + self.output()
        assert not list(self.folder.glob("runs/*/private"))
        assert not list(self.folder.glob("runs/*/ledger.jsonl"))
        if self.desk:
            until(lambda: self.desk.queued() == 0, 30)
        return json.loads(done.stdout)

    def pid(self):
        return int(until(lambda: Path("pid").exists() and Path("pid").read_text()))

    def tidy(self):
        for run in _runs.all_runs(self.folder / "runs"):
            if run.is_submitted and run.is_alive():
                self("cancel", run.name)


@pytest.fixture
def user(desk, monkeypatch):
    user = User(desk.folder, desk.site.backend, monkeypatch, desk)
    yield user
    user.tidy()


@pytest.fixture
def at_home(tmp_path, monkeypatch):
    user = User(tmp_path, "local", monkeypatch)
    yield user
    user.tidy()


@pytest.fixture
def mail(user):
    """Moves the user to a Slurm of two nodes that pre-empts and sends mail."""
    with own_slurm(cores=(2, 2), memory=8000) as mail:
        yield mail
        user.tidy()


def kill_job(pid):
    """As a node's failure would: all at once, with nobody left to tidy."""
    driver = psutil.Process(pid).parent()
    driver.suspend()
    watchdogs = [
        process
        for process in psutil.process_iter(["cmdline"])
        if "daskrig-watchdog" in (process.info["cmdline"] or ())
        and process.info["cmdline"][-1].startswith(os.getcwd())
    ]
    for process in (*watchdogs, *driver.children(recursive=True), driver):
        process.kill()


@on()
def test_the_script_gets_its_arguments_folder_variables_and_cluster(user, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    user.profile(prologue=["export PREPARED=yes", "cd /"])
    source = """
        import json, os, sys
        import daskrig

        seen = [sys.argv[1:], os.getcwd(), os.environ["MY_TOKEN"][::-1], os.environ["PREPARED"]]
        os.chdir("/")
        with daskrig.Cluster() as cluster:
            seen += [cluster.spec.backend, cluster.spec.threads, cluster.map(abs, [-1, -2])]
        print(json.dumps([*seen, daskrig.Spec.load("local").threads]))
        sys.exit(99)
        """
    options = ["--set", "threads=2", "--set", "cores=1", "--notify", "ada@example.org"]
    user.submit(source, *options, arguments=ODD)
    assert "ada@example.org" in (user.run.path / "jobs/driver-1.sh").read_text()
    assert user.wait(99)["state"] == "failed"
    backend = user.desk.site.backend
    expected = [ODD, str(user.folder), SECRET[::-1], "yes", backend, 2, [1, 2], 1]
    assert json.dumps(expected) in user("logs").stdout
    assert "All 2 items finished" in user("report").stdout
    files = [path for path in user.folder.glob("runs/**/*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@on("slurm", "htcondor")
def test_every_command_works_while_the_driver_is_pending(user):
    stuck = {"slurm": "--set=queue=down", "htcondor": "--driver-memory=900GiB"}[user.desk.name]
    name = user.submit(SLEEP, stuck).stdout.strip()
    assert (user.status()["run"], user.status()["state"]) == (name, "pending")
    said = [CliRunner().invoke(main, [command]) for command in ("logs", "report", "clean")]
    assert [(each.exit_code, "pending" in each.output) for each in said[:2]] == [(0, True)] * 2
    assert "Left 1 live run alone" in said[2].output
    assert user("cancel").returncode == 0
    assert user.desk.queued() == 0
    assert user.wait(143)["state"] == "cancelled"


@on("slurm", "sge")
@pytest.mark.parametrize("by", ["daskrig", "the scheduler"])
def test_cancelling_a_driver_leaves_none_of_its_workers_jobs(user, by):
    source = f"""
        import time, daskrig
        with daskrig.Cluster(workers=2, **{user.desk.site.stuck}):
            time.sleep(600)
        """
    user.submit(source)
    until(lambda: user.desk.queued() == 3)
    if by == "daskrig":
        assert user("cancel").returncode == 0
    else:
        user.desk.shell(f"{user.desk.site.commands[2]} {user.job()}")
    status = user.wait(143)
    assert (status["state"], len(status["driver_jobs"])) == ("cancelled", 1)


@on("sge")
def test_status_waits_for_the_schedulers_account_of_a_job_that_has_gone(user, monkeypatch):
    user.submit(SLEEP)
    user.pid()
    monkeypatch.setattr("daskrig._backends.batch.scheduler.BatchScheduler.history", lambda *_: [])
    user.desk.shell(f"qdel {user.job()}")
    until(lambda: "has yet to say why" in user.status()["detail"])
    assert user.wait(143)["state"] == "cancelled"


@on("slurm")
def test_status_finds_a_driver_that_died_in_silence_and_cancels_its_workers(user):
    user.submit(f"import daskrig\nwith daskrig.Cluster(queue='down'):\n    {SLEEP}")
    until(lambda: user.desk.queued() == 2)
    kill_job(user.pid())
    until(lambda: user.desk.queued() == 1)
    assert user.wait(137)["state"] == "killed"
    assert user("report").returncode == user("logs").returncode == 0


@on("slurm")
def test_the_first_worker_job_that_starts_after_its_drivers_death_cancels_the_others(user):
    user.submit(f"import daskrig\nwith daskrig.Cluster(queue='down', workers=3):\n    {SLEEP}")
    until(lambda: user.desk.queued() == 4)
    kill_job(user.pid())
    until(lambda: user.desk.queued() == 3)
    os.utime(user.run.path / "driver.json", (0, 0))  # as if it had been silent for a while
    [cluster] = user.run.clusters()
    [ids] = Ledger(cluster.path).read()[""].submitted.values()
    user.desk.shell(f"scontrol update JobId={ids[0]} Partition=main")
    until(lambda: user.desk.queued() == 0)
    assert not list(user.folder.glob("runs/*/private"))
    assert user.wait(137)["state"] == "killed"


@on("slurm")
def test_a_worker_job_goes_to_work_for_a_driver_that_only_seems_silent(user):
    user.profile(prologue=["echo prepared"])
    user.desk.wrap("find", "echo driver.json")
    user.submit("import daskrig\nprint(daskrig.Cluster().map(abs, [-7]))")
    user.wait(0)
    [log] = user.run.clusters()[0].path.glob("jobs/*.log")
    assert "running: Slurm job" in log.read_text()
    shown = user("logs").stdout
    assert "[7]" in shown
    assert "INFO" not in shown


@on("slurm")
def test_an_interface_that_only_the_nodes_could_have_fails_there_with_its_name(user):
    user.submit("import daskrig; daskrig.Cluster()", "--set", "worker_interface=nope0")
    user.wait(1)
    assert "has no network interface 'nope0'. It has lo" in user.output()
    assert len(user.desk.names()) == 1


@on("strict")
def test_a_driver_that_runs_out_of_memory_is_told_so(user):
    user.submit("import time; held = b'x' * 2**28; time.sleep(600)", "--driver-memory", "100MiB")
    assert "--driver-memory" in user.wait(137)["detail"]


@on("strict")
def test_the_drivers_job_is_small_and_as_long_as_the_queue_allows(user):
    sizes = ["--gres=gpu:2 --comment=kept", "#SBATCH --mem=9G"]
    user.profile(queue="short", walltime="1min", directives=sizes, submit_args=["-c", "6"])
    user.submit(SLEEP)
    booked = user.desk.shell(f"scontrol show job {user.job()}").split()
    assert {"TimeLimit=00:02:00", "MinMemoryNode=4G", "CPUs/Task=1", "Comment=kept"} <= set(booked)
    assert not any("gpu" in word for word in booked)


@pytest.mark.parametrize(
    ("backend", "sizes", "kept"),
    [
        ("slurm", ["--gres=gpu:a100:1", "--exclusive", "-c 8", "--mem 9G"], "--gres=lscratch:9"),
        ("pbs", ["-l ngpus=1", "-l walltime=1:00:00"], "-l storage=gdata/a1"),
        ("sge", ["-pe smp 8", "-l gpu=1"], "-l h_vmem=8G"),
        ("lsf", ['-gpu "num=1:mode=shared"', "-n 8", "-x"], "-app geo"),
        ("htcondor", ["Request_GPUs = 1"], "requirements=true"),
    ],
)
def test_the_drivers_job_keeps_the_sites_options_but_not_the_workers_sizes(backend, sizes, kept):
    words = shlex.split(" ".join([kept, *sizes])) if backend != "htcondor" else [kept]
    settings = Settings(backend, directives=[*sizes, kept], submit_args=words)
    small = _without_sizes(settings, dialect_for(settings))
    assert (small.directives, small.submit_args) == ([kept], kept.split())


@on("slurm", "sge")
def test_a_driver_at_its_time_limit_resumes_in_a_new_job(user):
    user.sweep("--driver-walltime", "20s", arguments=["debug"])  # Slurm makes it a minute.
    user.finish_sweep(jobs=2)
    assert "reached its time limit" in user.output()


@on("slurm")
def test_a_script_that_skips_finished_items_by_itself_is_submitted_again_and_again(user):
    source = """
        import os, time, daskrig

        def work(x):
            print("waiting for", x)
            while x >= len(os.listdir("limit")):
                time.sleep(0.05)
            os.mkdir(f"done{x}")

        left = [x for x in range(6) if not os.path.exists(f"done{x}")]
        with daskrig.Cluster("local", workers=1) as cluster:
            cluster.map(work, left, checkpoint="work.ckpt")
        """
    user.allow(2)
    user.submit(source)
    for done in (2, 4):
        until(lambda done=done: f"waiting for {done}" in user.output(), 120)
        until(lambda done=done: len(daskrig.Checkpoint("work.ckpt")) == done)
        job = user.job()
        user.desk.shell(f"scancel --batch --signal=TERM {job}")
        until(lambda done=done: user.output().count("Resuming on") == done // 2)
        user.allow(done + 2)
    assert len(user.wait(0)["driver_jobs"]) == 3


@on("htcondor")
def test_a_driver_that_made_no_progress_stops_and_says_so(user):
    user.submit(SLEEP, "--driver-walltime", "6s")
    status = user.wait(124)
    assert (status["state"], len(status["driver_jobs"])) == ("stopped", 1)
    assert "no progress" in status["detail"]
    assert "no progress" in user("logs").stdout
    assert not is_running(user.pid())


@on("slurm")
@pytest.mark.parametrize("queue", ["all", "requeued"])
def test_a_preempted_driver_resumes_once(user, mail, queue):
    user.sweep("--set", f"queue={queue}")
    user.desk.shell("sbatch -p urgent -N2 --exclusive -o /dev/null --wrap true")
    user.finish_sweep(jobs=2)
    assert "was pre-empted" in user.output()


@on("slurm", "htcondor")
def test_a_job_that_the_scheduler_starts_again_resumes(user):
    user.sweep(arguments=["debug"])
    job = user.job()
    if user.desk.name == "slurm":
        user.desk.shell(f"scontrol requeue {job}")
        user.hurry(job)
    else:
        user.desk.shell(f"condor_vacate_job {job}")
    user.finish_sweep(jobs=1)


@on("slurm")
def test_a_second_start_that_adds_nothing_is_the_last_and_sends_the_only_mail(user, mail):
    user.sweep("--notify", "ada@example.org", arguments=["debug"])
    user.desk.shell(f"scancel --batch --signal=TERM {user.job()}")
    until(lambda: (user.run.path / "growth").read_text().count("reused") == 2)
    user.desk.shell(f"scancel --full --signal=USR1 {user.job()}")
    status = user.wait(124)
    assert len(status["driver_jobs"]) == 2
    assert "no progress" in status["detail"]
    [sent] = until(lambda: mail.read_text().splitlines())
    assert f"Job_id={user.job()} " in sent
    assert sent.endswith("ada@example.org")


@on("slurm")
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_cancel_during_resubmission_leaves_no_job(user, moment):
    user.sweep(arguments=["debug"])
    pause = f"touch {user.folder}/sending; until [ -e {user.run.path}/cancel ]; do sleep 0.1; done"
    send = 'real --partition=down "$@"'
    user.desk.wrap("sbatch", f"{pause}; {send}" if moment == "before" else f"{send}; {pause}")
    user.desk.shell(f"scancel --batch --signal=TERM {user.job()}")
    until(Path("sending").exists)
    assert user("cancel").returncode == 0
    assert user.desk.queued() == 0
    assert user.wait(143)["state"] == "cancelled"


@on("slurm")
def test_nodes_hold_driver_and_workers_and_go_on_where_they_may_not_submit(user, mail):
    user.profile(workers=None, memory=None, submit_args=["--comment=for-sbatch", "--nice=0"])
    source = SWEEP.replace(
        "        results =",
        "        cluster.wait()\n"
        "        print(sorted(cluster.client.run(os.getenv, 'SLURMD_NODENAME').values()))\n"
        "        results =",
    )
    user.sweep("--nodes", "2", "--set", "cores=2", source=source)
    assert user.desk.shell("squeue -h -o %D").split() == ["2"]
    user.desk.wrap("sbatch", "echo 'sbatch: error: Access/permission denied' >&2; exit 1")
    job = user.job()
    user.desk.shell(f"scancel --batch --signal=TERM {job}")
    user.hurry(job)
    user.finish_sweep(jobs=1)
    assert user.output().count("['n1', 'n2']") == 2


@on("strict")
def test_one_node_is_sized_for_the_workers_that_were_asked_for(user):
    source = """
        import os, daskrig
        with daskrig.Cluster("hpc") as cluster:
            cluster.wait()
            seen = cluster.client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()
            print(cluster.spec.backend, cluster.spec.memory >> 20, len(set(seen)))
            print("GPUs:", os.environ["SLURM_GPUS_ON_NODE"], cluster.map(abs, [-1], pool="more"))
        """
    user.profile(pools={"more": {"workers": "0-1"}})
    user.submit(source, "--nodes", "1", "--set", "workers=2", "--set", "gpus=1")
    user.wait(0)
    assert "allocation 500 2" in user.output()
    assert "GPUs: 3 [1]" in user.output()


@on("slurm")
@pytest.mark.parametrize("options", [["--nodes", "1"], ["--driver-walltime", "5min"]])
def test_an_item_that_needs_more_time_than_the_driver_has_goes_on_in_the_next(user, options):
    source = """
        import os, daskrig

        def stage(seconds):
            assert daskrig.time_left() < seconds
            if not os.path.exists("saved"):
                open("saved", "w").close()
                raise daskrig.Requeue
            return "second stage"

        with daskrig.Cluster() as cluster:
            seconds = 600 if cluster.spec.backend == "allocation" else 285
            print(cluster.map(stage, [seconds], errors="return"))
        """
    user.submit(source, *options)
    assert len(user.wait(0)["driver_jobs"]) == 2
    assert "['second stage']" in user.output()
    assert "Error" not in user.output()


@on("slurm")
def test_a_machine_whose_scheduler_does_not_know_the_job_draws_no_conclusion(user, monkeypatch):
    user.submit(SLEEP, "--set", "queue=down")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "login2")
        assert user.status()["state"] == "pending"
        user.desk.wrap("scontrol", "echo 'ClusterName = another'")
        for answer in ("exit 0", "echo 'Unable to contact slurm controller' >&2; exit 1"):
            user.desk.wrap("squeue", answer)
            assert user.status()["state"] == "unknown"
    for command in ("squeue", "scontrol"):
        (user.desk.bin / command).unlink()
    assert user.status()["state"] == "pending"


@on("slurm")
def test_another_login_node_sees_that_a_job_is_gone_which_slurm_has_forgotten(user, monkeypatch):
    user.submit(SLEEP, "--set", "queue=down")
    user.desk.shell(f"scancel {user.job()}")
    user.desk.wrap("squeue", "exit 0")
    monkeypatch.setattr("socket.gethostname", lambda: "login2")
    status = user.status()
    assert (status["state"], "removed from the queue" in status["detail"]) == ("killed", True)


@on("strict")
def test_a_mistake_is_refused_before_anything_is_submitted(user):
    Path("sweep.py").touch()
    for line, cause in {
        "hpc -- python swep.py": "Did you mean 'sweep.py'",
        "hpc -- python -u -X dev none.py": "none.py' does not exist",
        "hpc -- python -m no_such.module": "no module 'no_such'",
        "hpc -- sweep.py": "python sweep.py",
        "hpc -- 'sh sweep.py'": "quotes: -- sh sweep.py",
        "hpc python sweep.py": "after --",
        "hcp -- true": "no profile",
        "hpc --set memroy=1GiB -- true": "memory",
        "hpc --set interface=nope0 -- true": "no network interface 'nope0'",
        "hpc --nodes 1 --set interface=nope0 -- true": "use `worker_interface`",
        "ssh --set hosts=127.0.0.1 --set interface=nope0 -- true": "no network interface 'nope0'",
        "hpc --set queue=nope -- true": "`queue`",
        "hpc --set cores=999 -- true": "`cores`",
        "hpc --set queue=short -- true": "`walltime` is 10 min, but the queue allows 2 min",
        "hpc --driver-walltime 3d -- true": "--driver-walltime is 3 d",
        "hpc --driver-memory lots -- true": "--driver-memory",
        "hpc --driver-memory 9TiB -- true": "--driver-memory",
        "hpc --notify a;b -- true": "no address",
        "hpc --nodes 2 -- true": "idle",
        "hpc --nodes 2 --set workers=2 -- true": "--nodes",
        "local --nodes 2 -- true": "Slurm only",
    }.items():
        words = [sys.executable if word == "python" else word for word in shlex.split(line)]
        result = CliRunner().invoke(main, ["submit", *words])
        assert (result.exit_code, cause in result.output) == (2, True), result.output
    assert user.desk.queued() == 0
    assert list(user.desk.runs.iterdir()) == []


@pytest.mark.slow
def test_without_a_scheduler_the_command_outlives_its_shell(at_home):
    at_home.allow(2)
    Path("script.py").write_text(textwrap.dedent(SWEEP) + "daskrig.Cluster('debug').close()")
    line = f"{sys.executable} -m daskrig submit hpc -- {sys.executable} script.py; kill -KILL 0"
    shell = subprocess.run(["sh", "-c", line], capture_output=True, start_new_session=True)
    assert shell.returncode == -signal.SIGKILL
    at_home.run = _runs.find(at_home.folder / "runs", shell.stdout.decode().strip())
    until(lambda: at_home.status().get("done") == 2)
    assert at_home.status()["state"] == "running"
    at_home.allow(6)
    assert "sum 55" in at_home("logs", "--follow").stdout
    first, _ = at_home.wait(0)["clusters"]
    assert first in at_home("report").stdout


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_a_detached_command_ends_with_its_run(at_home, how):
    at_home.submit(SLEEP, "--set", "runs_dir=elsewhere")
    pid = at_home.pid()
    if how == "cancel":
        assert at_home("cancel").returncode == 0
    else:
        psutil.Process(pid).parent().kill()
    at_home.wait(143 if how == "cancel" else 1)
    until(lambda: not is_running(pid))
    assert "ended already" in at_home("cancel").stdout


@on("slurm")
@pytest.mark.parametrize("machine", ["this", "another"])
def test_cancel_stops_a_script_that_was_not_submitted(user, monkeypatch, machine):
    driver = user.desk.start("-c", f"import daskrig; daskrig.Cluster('hpc', queue='down'); {SLEEP}")
    until(lambda: user.desk.queued() == 1 and user.pid())
    if machine == "another":
        monkeypatch.setattr(_runs, "_machine", lambda: "login2")
    assert CliRunner().invoke(main, ["cancel"]).exit_code == 0
    assert driver.wait(60) == -signal.SIGTERM
    assert user.wait(1)["state"] == "stopped"


@pytest.mark.slow
def test_the_scripts_log_masks_what_a_workers_does(at_home, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    source = """
        import os, daskrig

        def fail(_):
            print("item", os.environ["MY_TOKEN"], "https://u:pw987654@example.invalid/x")
            raise ValueError("bad " + os.environ["MY_TOKEN"])

        with daskrig.Cluster(setup=[daskrig.Env(MY_TOKEN=os.environ["MY_TOKEN"])]) as cluster:
            os.system("echo child $MY_TOKEN")
            cluster.map(fail, [1])
        """
    at_home.submit(source)
    at_home.wait(1)
    for masked in ("item *** https://***@example.invalid/x", "child ***", "ValueError: bad ***"):
        assert masked in at_home.output()
    files = [path for path in at_home.folder.glob("runs/**/*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.slow
def test_without_a_target_it_names_the_profile_that_would_give_a_job(at_home):
    at_home.profile(backend="slurm")
    assert "daskrig submit hpc --" in at_home("submit", "--", "true").stderr
    at_home.wait(0)


@pytest.mark.slow
def test_status_gives_the_exit_status_of_daskrig_run(at_home):
    assert at_home("run", "hpc", "--", "sh", "-c", "exit 7").returncode == 7
    assert at_home("status", "--wait").returncode == 7
