import csv
import json
import os
import subprocess
import sys
import unicodedata

import dask
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_runs import HOSTILE, START, Story, bad_night, command, steady

from daskrig import _events as ev
from daskrig._cli import main
from daskrig._observe import logs
from daskrig._observe.record.schema import DaskLine


def test_the_summary_explains_a_crash_a_memory_death_and_an_expired_job(tmp_path):
    text = " ".join(command("report", bad_night(tmp_path).end().path).stdout.split())
    assert text.startswith("21 of 24 items finished, 3 failed, besides 1 Dask task.")
    assert "1 item of scene crashed the worker. scene (item 19) crashed its worker with" in text
    assert "1 item of scene ran out of memory. f(20) (item 20)" in text
    assert "1 job expired at the walltime of 10 min. This cut off 1 item after 4 min 20 s" in text


def test_the_report_of_a_run_that_never_started_leads_with_the_error(tmp_path):
    story = Story(tmp_path)
    story.at(1, ev.CallStarted(1, "map", "f", 5), ev.ClusterFailed("StartupError", "Bad account."))
    text = command("report", story.end().path, "-o", tmp_path / "r.html").stdout
    assert text.startswith("Stopped by a StartupError: 0 of 5 items finished")
    assert "Bad account." in text


def test_futures_left_over_at_the_end_are_not_called_finished(tmp_path):
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "submit", "f", None))
    story.items("1", range(3), 0, 1)
    story.at(9, ev.CallEnded(1, "failed"))
    assert story.report().summary.headline == "Stopped early: 3 items finished"


@pytest.mark.service("gateway")
def test_status_lists_a_gateways_clusters_also_through_a_profile(tmp_path, monkeypatch):
    (tmp_path / "daskrig.yaml").write_text("profiles:\n  cloud: {backend: gateway}")
    monkeypatch.chdir(tmp_path)
    # Dask read its variables when this process first imported it.
    with dask.config.set({"gateway.address": os.environ["DASK_GATEWAY__ADDRESS"]}):
        for target in ("gateway", "cloud"):
            assert isinstance(json.loads(command("status", target, "--json").stdout), list)


def test_cost_is_the_rate_times_the_core_hours_booked(tmp_path):
    run = steady(tmp_path, cores=3, rate=0.9, queued=5000).end()
    usage = json.loads(command("report", run.path, "--json").stdout)["usage"]
    assert usage["cost"] == pytest.approx(0.9 * 4 * 3 * 1201 / 3600)
    assert usage["queue_waits"] == [5000] * 4


def test_status_shows_progress_the_queue_long_items_and_failures(tmp_path):
    story = Story(tmp_path, workers=40)
    story.at(0, ev.Scaled(40), ev.CallStarted(1, "map", "fit", 400))
    for number in range(40):
        story.job(0, str(number), "pending", "QOSMaxJobsPerUserLimit")
    for number in range(35):
        story.worker(3600, str(number))
    story.items("1", range(99), 3601, 100 / 99)
    story.failure(3701, 99)
    story.at(3701, ev.ItemsRunning((ev.SlowItem(1, 7, "fit('b.h5')", "2", 95),)))
    story.end("running")
    text = command("status", "--set", f"runs_dir={tmp_path}").stdout
    assert "alive: process" in text
    assert "35 workers, 40 wanted" in text
    assert "35 running, 5 pending (QOSMaxJobsPerUserLimit)" in text
    assert "fit: 99/400 (24%), 1 failed, 1/s, 5 min left" in text
    assert "fit('b.h5') (item 7) has run for 1 min 35 s" in text
    assert "ValueError: no" in text
    story.run.finish()
    text = command("status", story.run.path).stdout
    assert "dead: process" in text
    assert "min left" not in text
    assert json.loads(command("status", story.run.path, "--json").stdout)["state"] == "killed"


@pytest.mark.parametrize("name", ["status", "report", "logs"])
def test_runs_are_looked_for_where_the_settings_put_them(tmp_path, monkeypatch, name):
    run = steady(tmp_path / "runs").end()
    (run.path / "workers" / "1.log").write_text(run.name)
    monkeypatch.chdir(tmp_path)
    result = command(name, "--set", "runs_dir=nowhere")
    assert (result.exit_code, "There are no runs in" in result.stderr) == (2, True)
    (tmp_path / "daskrig.yaml").write_text(f"profiles:\n  hpc: {{runs_dir: {tmp_path}/runs}}")
    assert run.name in command(name, "hpc").stdout
    monkeypatch.setenv("DASKRIG_RUNS_DIR", str(tmp_path / "runs"))
    assert run.name in command(name, run.name[:10]).stdout


def test_all_runs_can_be_listed(tmp_path):
    first, second = steady(tmp_path).end(), steady(tmp_path).end("killed")
    rows = json.loads(command("status", "--all", "--json", "--set", f"runs_dir={tmp_path}").stdout)
    assert [(row["run"], row["state"]) for row in rows] == [
        (second.name, "killed"),
        (first.name, "closed"),
    ]


def test_text_that_the_terminal_cannot_show_is_spelled_out(tmp_path):
    arguments = ["report", str(bad_night(tmp_path, "λ→").end().path)]
    assert r"\u03bb\u2192" in CliRunner(charset="latin-1").invoke(main, arguments).stdout


def test_users_text_cannot_steer_the_terminal(tmp_path):
    run = bad_night(tmp_path, "\x1b]0;x\x07\x9b2J\r\u202e\ud800").end("killed")
    (run.path / "workers" / "\x1b[1m.log").write_bytes(b"\x1b]0;x\x07 \xff \xc2\x9b\n")
    for arguments in (["status"], ["report"], ["logs"], ["logs", "--list"], ["logs", "-w", "no"]):
        result = command(*arguments, run.path)
        text = result.stdout + result.stderr
        assert "\\x1b" in text
        assert {c for c in text if unicodedata.category(c).startswith("C")} == {"\n"}


@pytest.mark.parametrize(
    "text", ["=1+1", "+cmd|' /C calc'!A0", "-2", "@SUM(A1)", "\t=1", ' \n=",=1']
)
def test_a_spreadsheet_finds_no_formula_in_the_csv(tmp_path, text):
    command("report", bad_night(tmp_path, text).end().path, "-o", tmp_path / "items.CSV")
    with open(tmp_path / "items.CSV", newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["function"] == f"'{text}"
    assert not any(cell.strip().startswith(tuple("=+-@")) for row in rows for cell in row.values())


def test_json_has_every_item_and_failure_with_its_text_unchanged(tmp_path):
    command("report", bad_night(tmp_path, HOSTILE).end().path, "-o", tmp_path / "items.json")
    rows = [row for row in json.loads((tmp_path / "items.json").read_text()) if row["call"] == 1]
    assert sorted(row["index"] for row in rows) == list(range(22))
    assert [row["kind"] for row in rows if row["outcome"] == "failed"] == [
        *("exception", "crash", "memory")
    ]
    assert rows[1] == {
        "call": 1,
        "function": HOSTILE,
        "index": 1,
        "item": "",
        "outcome": "finished",
        "worker": "2",
        "start": START + 61,
        "end": START + 82,
        "seconds": 21,
        "attempt": 1,
        "kind": "",
        "message": "",
    }


@pytest.mark.parametrize(
    ("output", "message"), [("a.pdf", ".html, .csv or .json"), ("no/a.html", "Can't write")]
)
def test_a_bad_output_path_is_one_message(tmp_path, output, message):
    result = command("report", steady(tmp_path).end().path, "-o", tmp_path / output)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_report_that_cannot_be_put_in_place_leaves_no_partial_file(tmp_path):
    (taken := tmp_path / "out" / "a.csv").mkdir(parents=True)
    assert "Can't write" in command("report", steady(tmp_path).end().path, "-o", taken).stderr
    assert list(taken.parent.iterdir()) == [taken]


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
