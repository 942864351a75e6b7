"""Status, reports and advice for runs on real workers."""

import ctypes
import json
import subprocess
import sys
import tempfile
import time

import pytest
from made_up_runs import bad_night, command
from waiting import until

import daskrig
from daskrig import _runs
from daskrig._observe.report import advice
from daskrig._observe.report.report import RunReport

pytestmark = pytest.mark.slow


def report_of(cluster):
    return RunReport(_runs.Run(cluster.run_dir))


def test_a_run_is_seen_while_it_lives_and_after_a_kill_though_home_is_read_only(
    tmp_path, monkeypatch
):
    (home := tmp_path / "my home").touch()  # not even root can make a folder in a file
    (temporary := tmp_path / "a b").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    script = """
import time, daskrig
def fit(x):
    print("fitting", x, flush=True)
    time.sleep(600 if x == 3 else 0)
    return 1 / x
with daskrig.Cluster(workers=2, setup=[daskrig.Env(PLAIN="hunter" + "2")]) as cluster:
    cluster.client.submit(abs, -1, key="my-task").result()
    cluster.map(fit, range(4), errors="return")
"""
    with subprocess.Popen([sys.executable, "-c", script]) as driver:
        try:
            for words in ("fit: 2/4 (50%), 1 failed", "fit(3) (item 3) has run for"):
                until(lambda w=words: driver.poll() or w in command("status").stdout, 120, words)
            assert f"alive: process {driver.pid}" in command("status").stdout
            # The status may be half a second ahead of the record.
            until(lambda: "1 failed, besides 1 Dask task" in command("report").stdout)
            assert command("report").stdout.startswith("Running for")
        finally:
            driver.kill()
    assert "dead: process" in command("status").stdout
    assert "fitting 3" in command("logs").stdout
    text = command("report", "-o", tmp_path / "page.html").stdout
    assert text.startswith("Killed after")
    assert "2 of 4 items finished, 1 failed, besides 1 Dask task" in text
    page = (tmp_path / "page.html").read_text()
    for words in ("fit(3) (item 3) had run for", "ZeroDivisionError", "my-task"):
        assert words in page
    [run] = _runs.all_runs(daskrig.Spec().runs_dir)
    assert not any(b"hunter2" in path.read_bytes() for path in run.path.glob("*.json*"))


def test_asking_the_doctor_does_not_hide_the_run_that_went_wrong(tmp_path, monkeypatch):
    monkeypatch.setenv("DASKRIG_RUNS_DIR", str(tmp_path))
    night = bad_night(tmp_path).end()
    assert command("doctor", "debug").exit_code == 0
    assert len(_runs.all_runs(tmp_path)) == 2
    assert night.name in command("status").stdout


@pytest.mark.parametrize(
    "where",
    [
        {"backend": "local", "workers": 3, "cores": 2, "memory": "1GiB"},
        pytest.param(
            {"backend": "slurm", "interface": "lo", "workers": 2, "cores": 2, "memory": "1GiB"},
            marks=pytest.mark.service("slurm"),
        ),
    ],
    ids=lambda where: where["backend"],
)
def test_the_advised_profile_does_the_same_work_with_less(where, tmp_path, monkeypatch):
    monkeypatch.setattr(advice, "_LEAST_WORK", 1)

    def step(x):
        block = b"x" * 100 * 2**20
        time.sleep(0.4)
        return x + len(block)

    def run(target=None, **settings):
        with daskrig.Cluster(target, progress=False, **settings) as cluster:
            cluster.wait()
            results = [cluster.map(step, [x]) for x in range(4)]  # one at a time: the waste
        return results, cluster.spec, report_of(cluster)

    results, asked, report = run(**where)
    (tmp_path / "daskrig.yaml").write_text(report.advice.profile)
    monkeypatch.chdir(tmp_path)
    again, advised, second = run("advised")
    assert again == results
    assert (second.summary.tone, second.advice.profile) == ("good", "")
    assert (advised.workers, advised.cores) == (1, 1)
    assert second.usage.peak < advised.memory <= asked.memory / 2
    assert advised.walltime < asked.walltime or asked.backend == "local"


@pytest.mark.service("slurm")
@pytest.mark.timeout(600)
def test_a_slurm_report_explains_a_crash_a_memory_death_and_an_expired_job(tmp_path):
    def process(scene):
        if scene == "corrupt.h5":
            ctypes.string_at(0)
        block = b"x" * (2**30 if scene == "huge.h5" else 1)
        time.sleep(1 if len(block) == 1 else 60)

    settings = {"memory": "400MiB", "walltime": "1min", "interface": "lo", "progress": False}
    with daskrig.Cluster("slurm", **settings) as cluster:
        cluster.map(process, ["corrupt.h5", "huge.h5", *["fine.h5"] * 60], errors="return")
    findings = json.loads(command("report", cluster.run_dir, "--json").stdout)["verdict"][
        "findings"
    ]
    crash, memory, expiry = (
        next(finding for finding in findings if words in finding["title"])
        for words in ("crashed the worker", "of process ran out of memory", "expired")
    )
    assert "process('corrupt.h5')" in crash["text"]
    assert "SIGSEGV" in crash["text"]
    assert "in process" in crash["trace"]
    assert "process('huge.h5')" in memory["text"]
    assert "400 MiB" in memory["text"]
    assert "walltime of 1 min" in expiry["title"]
    assert "Other jobs took over" in expiry["text"]


def test_a_report_tells_of_restored_items_and_of_a_script_that_failed(tmp_path):
    with pytest.raises(KeyError), daskrig.Cluster("debug", progress=False) as cluster:
        for _ in range(2):
            cluster.map(abs, range(3), checkpoint=tmp_path)
        raise KeyError("hunter2")
    text = " ".join(command("report", cluster.run_dir).stdout.split())
    assert ", 3 from a checkpoint" in text
    assert "KeyError ended the cluster's `with` block" in text
    assert "hunter2" not in (cluster.run_dir / "events.jsonl").read_text()
