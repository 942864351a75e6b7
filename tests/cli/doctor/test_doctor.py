"""`daskrig doctor`, with each failure brought about on real Slurm."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import closing

import pytest
import yaml
from click.testing import CliRunner
from networks import Lab, Machine, require_namespaces
from waiting import until

from daskrig._cli import main

pytestmark = pytest.mark.slow
slurm = pytest.mark.service("slurm")

COMMAND = [sys.executable, "-m", "daskrig", "doctor"]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DASKRIG_RUNS_DIR", str(tmp_path / "runs"))


def write_profile(**settings):
    profile = {"backend": "slurm", "interface": "lo", **settings}
    with open("daskrig.yaml", "w") as file:
        given = {name: value for name, value in profile.items() if value is not None}
        yaml.safe_dump({"profiles": {"site": given}}, file)


def our_jobs():
    listing = subprocess.check_output(["squeue", "-h", "-t", "PD,R", "-o", "%Z"], text=True)
    return [line for line in listing.splitlines() if line.startswith(os.getcwd())]


def run(*words, through=()):
    """Return the exit status and the output. It has a process of its own only `through` another."""
    if through:
        done = subprocess.run([*through, *COMMAND, *words], stdout=subprocess.PIPE, text=True)
        return done.returncode, done.stdout
    runner = CliRunner()
    runner.mix_stderr = False  # for click 8.1
    result = runner.invoke(main, ["doctor", *words], catch_exceptions=False)
    return result.exit_code, result.stdout


def doctor(through=(), **settings):
    """Return the checks by name, with the failed ones' text as `failed`."""
    write_profile(**settings)
    code, printed = run("site", "--json", through=through)
    print(printed)
    report = json.loads(printed)
    checks = {f"{check['host']} {check['name']}".strip(): check for check in report["checks"]}
    failed = {name: check for name, check in checks.items() if check["status"] == "failed"}
    assert code == bool(failed) == (not report["ok"])
    assert all(check["fix"] and check["detail"] for check in failed.values())
    if "SLURM_CONF" in os.environ:
        assert not our_jobs()
    return checks | {"failed": {name: f"{c['detail']}\n{c['fix']}" for name, c in failed.items()}}


def assert_only(checks, name, *words):
    assert list(checks["failed"]) == [name]
    assert all(word in checks["failed"][name] for word in words), checks["failed"]


@slurm
def test_a_sound_profile_passes_with_one_small_job():
    checks = doctor(
        workers=40,
        workers_per_job=4,
        walltime="10h",
        prologue="echo $SLURM_CPUS_ON_NODE $(squeue -h -j $SLURM_JOB_ID -o %l) >>jobs",
        setup=[{"env": {"COLOUR": "red"}}],
    )
    assert not checks.pop("failed")
    assert {check["status"] for check in checks.values()} == {"ok"}
    assert "lo (127.0.0.1)" in checks["route"]["detail"]
    assert checks["setup"]["detail"] == "1 step"
    with open("jobs") as file:
        assert file.read() == "1 15:00\n"


@slurm
@pytest.mark.parametrize(
    ("settings", "name", "words"),
    [
        ({"interface": "ib0"}, "settings", ["no network interface 'ib0'", "lo (127.0.0.1)"]),
        ({"memory": "4000"}, "settings", ["has no unit"]),
        ({"account": "nope"}, "accepted", ["Invalid account", "`account`"]),
        ({"queue": "short", "walltime": "1h"}, "accepted", ["time limit", "`walltime`"]),
        ({"queue": "down"}, "started", ["PartitionDown", "starts no jobs now", "`queue`"]),
        ({"directives": ["--begin=now+1hour"], "queue_timeout": "2s"}, "started", ["pending"]),
        ({"directives": ["--hold"]}, "started", ["held (JobHeldUser)", "`directives`"]),
        ({"prologue": "ls /no/such"}, "prologue", ["failed at: ls /no/such", "`prologue`"]),
        ({"python": "/no/such/python"}, "python", ["No such file", "`python`"]),
        ({"python": [sys.executable, "-IS"]}, "python", ["has no daskrig", "Install"]),
        ({"scratch": "/proc/nowhere"}, "folders", ["/proc/nowhere", "`scratch`"]),
        ({"worker_interface": "ib0"}, "work", ["no network interface 'ib0'", "`worker_interface`"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_each_mistake_fails_its_own_check_with_a_fix(settings, name, words):
    assert_only(doctor(**settings), name, *words)


@slurm
def test_another_version_of_dask_on_the_node_is_found(tmp_path):
    (record := tmp_path / "site" / "distributed-2020.1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: distributed\nVersion: 2020.1\n")
    checks = doctor(prologue=f"export PYTHONPATH={record.parent}")
    assert_only(checks, "versions", "distributed 2020.1 (the driver has", "`python`")


@slurm
def test_a_failing_setup_step_is_shown_with_its_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    wheel = tmp_path / "foreign-1.0-cp27-cp27m-win32.whl"
    checks = doctor(setup=[{"install": str(wheel)}])
    assert_only(checks, "setup", "foreign-1.0")
    assert checks["accepted"]["status"] == "skipped"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("foreign.py", "")
    checks = doctor(setup=[{"install": str(wheel)}])
    assert_only(checks, "setup", "foreign-1.0", "`setup`")
    assert checks["route"]["status"] == "ok"


@slurm
def test_folders_that_the_node_cannot_see_are_found(tmp_path):
    require_namespaces()
    (tmp_path / "runs").mkdir()
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs own runs && exec "$@"', "sh"]
    assert_only(doctor(private), "folders", "can't see", "`runs_dir`")


@slurm
def test_the_interface_that_works_is_named_or_else_allocation_is_suggested(tmp_path, monkeypatch):
    require_namespaces()
    with closing(Machine()) as login, closing(Machine()) as node:
        login.add_bridge("public", "10.77.1.1")
        login.add_bridge("fabric", "10.77.2.1")
        node.plug_into(login, "fabric", "10.77.2.2")
        (tmp_path / "bin").mkdir()
        for name in ("sbatch", "squeue", "scancel"):  # Slurm listens in the test's own namespace
            real = f"nsenter --net=/proc/{os.getpid()}/ns/net {shutil.which(name)}"
            (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec {real} "$@"\n')
            (tmp_path / "bin" / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
        python = [*node.enter, sys.executable]

        checks = doctor(login.enter, python=python, interface="public")
        assert_only(
            checks, "route", "public (10.77.1.1): Network is unreach", "`interface: fabric`"
        )
        assert checks["versions"]["status"] == checks["folders"]["status"] == "ok"

        login.block("iifname fabric tcp flags == syn tcp dport != 10000-10010", ["input"], "reject")
        checks = doctor(login.enter, python=python, interface="fabric")
        assert_only(checks, "route", "fabric (10.77.2.1)", "public (", "`ports`", "`allocation`")
        checks = doctor(login.enter, python=python, interface="fabric", ports="10000-10010")
        assert checks["work"]["status"] == "ok"


@slurm
def test_it_says_what_it_waits_for_and_ctrl_c_leaves_no_job():
    write_profile(directives=["--begin=now+1hour"])
    with subprocess.Popen([*COMMAND, "site"], stderr=subprocess.PIPE, text=True) as process:
        assert any("is pending (BeginTime). Waiting up to 5 min" in line for line in process.stderr)
        until(our_jobs)
        process.send_signal(signal.SIGINT)
    assert not our_jobs()


@slurm
def test_an_allocation_is_checked_from_inside_and_refused_from_outside():
    assert_only(doctor(backend="allocation"), "settings", "SLURM_JOB_ID", "`salloc`")
    checks = doctor(["salloc", "-Q", "-n2", "--time=5"], backend="allocation")
    assert checks["work"]["status"] == "ok"


def test_a_missing_scheduler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.delenv("SLURM_CONF", raising=False)
    assert_only(doctor(), "commands", "`sbatch`", "login node")


def test_ssh_hosts_are_checked_one_by_one():
    with closing(Lab("a")) as lab:
        settings = {"hosts": ["stranger", "a"], "submit_args": ["-F", str(lab.config)]}
        checks = doctor(lab.driver.enter, backend="ssh", interface=None, **settings)
        assert_only(checks, "stranger accepted", "Host key verification failed", "no password")
        assert "host-a reaches the driver through lab (10.77.0.1)" in checks["a route"]["detail"]
        assert checks["a work"]["status"] == "ok"
        lab.hosts["a"].wait_until_clean()


def test_this_machine_passes_in_plain_text():
    code, printed = run()
    names = re.findall(r"^ok +(\w+)", printed, re.MULTILINE)
    assert (code, names) == (0, ["settings", "started", "versions", "setup", "work"])


@pytest.mark.parametrize(
    ("commands", "words", "advised"),
    [
        (["sbatch", "qsub"], [], ["slurm"]),
        (["qconf", "qsub"], [], ["sge"]),
        (["sbatch"], ["local"], []),
        ([], [], []),
    ],
)
def test_a_scheduler_that_nobody_chose_is_named(tmp_path, monkeypatch, commands, words, advised):
    for name in commands:
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("daskrig._cli.doctor.checks.run_trial", lambda *_: None)
    monkeypatch.setattr("daskrig._cli.doctor.checks.diagnose", lambda *_: [])
    code, printed = run(*words)
    assert (code, re.findall(r"`daskrig doctor (\w+)`", printed)) == (0, advised)


def test_a_worker_that_the_driver_cannot_connect_to_is_found(monkeypatch):
    async def refused(*_, **__):
        raise ConnectionRefusedError

    monkeypatch.setattr("daskrig._dispatch.channel.connect", refused)
    monkeypatch.setattr("daskrig._cli.doctor.trial._ITEM_SECONDS", 1)
    assert_only(doctor(backend="local"), "work", "must reach the workers", "`ports`")


def test_a_run_folder_that_cannot_be_made_is_only_a_warning_on_this_machine(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code, printed = run("--set", f"runs_dir={tmp_path}/file/runs")
    assert code == 0
    assert re.search(r"^warning +settings .*can't be written", " ".join(printed.split()))


def test_an_attached_cluster_is_checked_and_left_running():
    from distributed import LocalCluster

    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1"}
    with LocalCluster(n_workers=1, dashboard_address="127.0.0.1:0", **options) as cluster:
        checks = doctor(backend="attach", address=cluster.scheduler_address)
        assert checks["work"]["status"] == checks["versions"]["status"] == "ok"
        assert len(cluster.scheduler.workers) == 1


@pytest.mark.service("gateway")
def test_a_gateway_is_checked_with_one_worker():
    # In a process of its own: Dask reads the server's address from the environment on import.
    assert doctor(["env"], backend="gateway")["work"]["status"] == "ok"


@pytest.mark.parametrize("words", [["nope"], ["--set", "memry=4G"]])
def test_a_slip_on_the_command_line_is_a_usage_error(words):
    assert run(*words) == (2, "")
