import json
import os
import subprocess
import sys
import time

import pytest
from waiting import is_running, until

from daskrig import ConfigError, _runs


def age(run, days):
    then = time.time() - days * 86400
    for path in [run.path, *run.path.rglob("*")]:
        os.utime(path, (then, then), follow_symlinks=False)


def finished(folder):
    run = _runs.create(folder)
    for name in ("events.jsonl", "status.json", "workers/1.log", "jobs/a.sh", "jobs/a-1.log"):
        (run.path / name).write_text("")
    run.finish()
    return run


def edit_driver(run, **changes):
    path = run.path / "driver.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_runs_are_private_and_listed_newest_first(tmp_path):
    runs = [_runs.create(tmp_path) for _ in range(20)]
    (tmp_path / "20200101-000000-abcd").mkdir()
    assert _runs.all_runs(tmp_path) == runs[::-1]
    assert runs[0].path.stat().st_mode & 0o777 == 0o700


def test_a_killed_driver_is_dead_at_once_even_before_it_is_reaped(tmp_path):
    code = "import sys, pathlib, daskrig._runs as r; r.create(pathlib.Path(sys.argv[1])); "
    code += "print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as driver:
        driver.stdout.readline()
        [run] = _runs.all_runs(tmp_path)
        assert run.is_alive()
        driver.kill()
        until(lambda: not is_running(driver.pid))
        assert not run.is_alive()


def test_a_driver_on_another_host_lives_as_long_as_its_heartbeat(tmp_path):
    run = _runs.create(tmp_path)
    edit_driver(run, machine="login2", pid=2**22 + 1)
    assert run.is_alive()
    age(run, 1)
    assert not run.is_alive()
    run.beat()
    assert run.is_alive()


def test_a_suspended_driver_is_alive_but_a_reused_process_id_is_not(tmp_path):
    run = _runs.create(tmp_path)
    age(run, 1)
    assert run.is_alive()
    edit_driver(run, started=1e9)
    age(run, 1)
    assert not run.is_alive()


def test_pruning_takes_only_old_dead_runs_that_are_wholly_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(_runs, "KEEP_RUNS", 1)
    live = _runs.create(tmp_path)
    spent, with_jobs, with_notes, with_link, recent, newest = (finished(tmp_path) for _ in range(6))
    (with_jobs.path / "ledger.jsonl").write_text("{}")
    (with_notes.path / "workers" / "notes.txt").write_text("mine")
    (with_link.path / "workers" / "2.log").symlink_to(with_notes.path)
    (tmp_path / "thesis.tex").write_text("mine")
    for run in (live, spent, with_jobs, with_notes, with_link, newest):
        age(run, 8)
    age(recent, 6)
    before = set(tmp_path.rglob("*"))
    assert _runs.prune(tmp_path) == [spent]
    assert set(tmp_path.rglob("*")) == {p for p in before if not p.is_relative_to(spent.path)}


def test_a_run_is_found_by_name_or_unique_prefix(tmp_path):
    for name in ("20240101-090000-aaaa", "20240102-090000-bbbb"):
        finished(tmp_path).path.rename(tmp_path / name)
    assert _runs.find(tmp_path, None).name == "20240102-090000-bbbb"
    assert _runs.find(tmp_path, "20240101").name == "20240101-090000-aaaa"
    with pytest.raises(ConfigError, match="2 runs start with '2024'"):
        _runs.find(tmp_path, "2024")
    with pytest.raises(ConfigError, match=r"no run '2025'.*20240102-090000-bbbb"):
        _runs.find(tmp_path, "2025")
