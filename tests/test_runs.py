import json
import os
import subprocess
import sys
import tempfile
import threading
import time

import pytest
from waiting import is_running, until

from daskrig import ConfigError, Spec, _runs
from daskrig._events import Bus
from daskrig._observe import observer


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


def test_a_run_of_the_doctor_is_the_latest_only_if_there_is_no_other(tmp_path):
    first = finished(tmp_path)
    first.mark_as_trial()
    assert _runs.find(tmp_path, None) == first
    night, trial = finished(tmp_path), finished(tmp_path)
    trial.mark_as_trial()
    assert (_runs.find(tmp_path, None), _runs.find(tmp_path, trial.name)) == (night, trial)


def test_spare_runs_are_listed_with_the_others_unless_their_folder_is_open(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = tmp_path / "runs"
    runs = [_runs.create(folder), _runs.create_spare(folder), _runs.create(folder)]
    assert _runs.all_runs(folder) == runs[::-1]
    assert _runs.all_runs(tmp_path / "other") == []
    (spare := runs[1].path.parent).chmod(0o777)
    assert _runs.all_runs(folder) == [runs[2], runs[0]]
    assert _runs.create_spare(folder).path.parent != spare


def test_with_nowhere_to_write_the_error_names_the_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match="Set `runs_dir`"):
        _runs.create_spare(tmp_path)


def test_a_new_run_prunes_and_leaves_no_thread_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(_runs, "KEEP_RUNS", 1)
    monkeypatch.setattr(observer, "_CLOSE_TIMEOUT", 60)
    age(old := finished(tmp_path), 8)
    before = set(threading.enumerate())
    watching = observer.Observer(Spec(), _runs.create(tmp_path), Bus())
    ours = [thread for thread in set(threading.enumerate()) - before if "daskrig" in thread.name]
    until(lambda: not old.path.exists())
    watching.close()
    assert ours
    assert [thread.name for thread in ours if thread.is_alive()] == []
