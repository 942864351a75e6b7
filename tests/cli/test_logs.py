import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_runs import Story, command, steady

from daskrig._observe import logs
from daskrig._observe.record.schema import DaskLine


def test_a_log_is_found_by_worker_job_name_or_the_schedulers_id(tmp_path):
    run = steady(tmp_path).end()
    for name in ("workers/1", "workers/10", "jobs/j-2"):
        (run.path / f"{name}.log").write_text("".join(f"{name} {n}\n" for n in range(30)))
    assert command("logs", run.path, "-w", "1", "-n", 1).stdout == "workers/1 29\n"
    assert command("logs", run.path, "--job", "882").stdout.count("jobs/j-2") == 30
    assert command("logs", run.path, "--job", "j-2").stdout.count("jobs/j-2") == 30
    assert command("logs", run.path).stdout.count("workers/10 ") == 20
    assert command("logs", "882", "--set", f"runs_dir={tmp_path}").stdout.count("jobs/j-2") == 30
    result = command("logs", run.path, "--job", "7")
    assert (result.exit_code, "There are j-2 (882)" in result.stderr) == (2, True)


def test_an_attached_run_shows_the_logs_of_the_run_that_owns_its_workers(tmp_path):
    for address, log in (("tls://a:1", "ours\n"), ("tls://a:2", "not ours\n"), ("tls://a:1", "")):
        story = Story(tmp_path)
        story.at(0, DaskLine(address))
        if log:
            (story.run.path / "workers" / "1.log").write_text(log)
        story.end()
    assert command("logs", story.run.path, "-w", "1").stdout == "ours\n"


@settings(max_examples=25)
@given(st.text("a\n", max_size=20), st.integers(0, 5))
def test_the_last_lines_are_those_that_tail_prints(tmp_path, monkeypatch, text, count):
    monkeypatch.setattr(logs, "_CHUNK", 3)
    (tmp_path / "log").write_text(text)
    expected = "".join(text.splitlines(keepends=True)[-count:]) if count else ""
    assert text[logs.start_of_last(tmp_path / "log", count) :] == expected


def test_following_picks_up_new_workers_and_ends_with_the_run(tmp_path):
    run = steady(tmp_path).end("running")
    (run.path / "workers" / "1.log").write_text("first\n")
    arguments = [sys.executable, "-m", "daskrig", "logs", "-f", run.path]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert follower.stdout.readline() == "==> worker 1 <==\n"
            (run.path / "workers" / "2.log").write_text("last words\n")
        finally:
            run.finish()
        assert follower.stdout.read() == "first\n\n==> worker 2 <==\nlast words\n"
    assert follower.returncode == 0
