"""The short report."""

import pytest
from made_up_runs import START, Story, bad_night, command

from daskrig import Spec
from daskrig import _events as ev
from daskrig._observe.record.run_line import run_line
from daskrig._units import cost_text


@pytest.mark.parametrize(
    ("cost", "text"), [(3.42e-5, "0.000034"), (0.0012, "0.0012"), (0, "0.00"), (1234.5, "1,234.50")]
)
def test_a_cost_is_a_plain_decimal(cost, text):
    assert cost_text(cost) == text


def test_the_report_gives_the_cause_of_a_failed_start(tmp_path):
    story = Story(tmp_path)
    message = "3 jobs ended.\n  Its log ends:\n    module: command not found\x1b[2J"
    story.at(1, ev.CallStarted(1, "map", "f", 5), ev.ClusterFailed("StartupError", message))
    text = command("report", story.end().path, "-o", tmp_path / "r.html").stdout
    assert text.startswith("Stopped by a StartupError: 0 of 5 items finished")
    assert "\n      module: command not found\\x1b[2J" in text


def test_the_report_counts_items_apart_from_dask_tasks_as_status_does(tmp_path):
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "map", "f", 8))
    story.worker(0, "1")
    story.items("1", range(5), 1, 1.0)
    story.at(
        7,
        *(
            ev.DaskTaskFinished(key=f"k{n}", worker="1", start=START + 6, seconds=0.1)
            for n in range(3)
        ),
    )
    headline = story.report().summary.headline
    assert headline == "Stopped early: 5 of 8 items finished, besides 3 Dask tasks"
    assert "Items      5 done" in command("status", story.run.path).output


def test_a_failed_dask_task_spoils_the_verdict_on_finished_items(tmp_path):
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "map", "f", 2))
    story.items("1", range(2), 1, 1.0)
    story.at(4, ev.DaskTaskFinished("k", "1", START + 3, 0.1, failed=True))
    verdict = story.report().summary
    assert verdict.tone == "bad"
    assert verdict.headline.endswith("besides 1 Dask task (1 failed)")


def test_the_summary_explains_a_crash_a_memory_death_and_an_expired_job(tmp_path):
    text = " ".join(command("report", bad_night(tmp_path).end().path).stdout.split())
    assert text.startswith("21 of 24 items finished, 3 failed, besides 1 Dask task.")
    assert "1 item of scene crashed the worker. scene (item 19) crashed its worker with" in text
    assert "1 item of scene ran out of memory. f(20) (item 20)" in text
    assert "1 job expired at the walltime of 10 min. This cut off 1 item after 4 min 20 s" in text


def test_futures_left_over_at_the_end_are_not_called_finished(tmp_path):
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "submit", "f", None))
    story.items("1", range(3), 0, 1)
    story.at(9, ev.CallEnded(1, "failed"))
    assert story.report().summary.headline == "Stopped early: 3 items finished"


def test_cpu_time_from_before_a_script_attached_is_not_its_own(tmp_path):
    story = Story(tmp_path)
    story.spec = Spec(backend="attach", name="work")
    story.recorder.add(run_line(story.spec, START), START)
    story.at(0, ev.WorkerReady("1", "tls://x", "node7", 100, 1))
    for second in range(5):
        story.at(second, ev.WorkerSampled("1", 1, 1, 6.5 + second / 2))
    assert "50% as CPU time" in command("report", story.end().path).stdout


@pytest.mark.parametrize(
    ("cause", "detail", "held", "said"),
    [
        ("walltime", "its job's walltime is nearly over", 2**20, "no work was lost"),
        ("walltime", "its job's walltime ended", 2**20, "1 MiB of Dask's results"),
        ("walltime", "its job's walltime ended", 0, "Any Dask task that was running"),
        ("killed", "signal 9", 2**20, "1 MiB of Dask's results"),
    ],
)
def test_the_report_counts_dasks_work_as_lost_work(tmp_path, cause, detail, held, said):
    story = Story(tmp_path)
    story.worker(0, "1")
    story.at(3, ev.DaskTaskFinished("k", "1", START + 2, 0.1), ev.WorkerSampled("1", 1, 1, 1, held))
    story.at(9, ev.WorkerEnded("1", cause, detail, ()))
    assert said in " ".join(command("report", story.end().path).stdout.split())


@pytest.mark.parametrize("cause", ["evicted", "lost", "memory"])
@pytest.mark.parametrize("finished", [False, True])
def test_an_item_that_went_with_its_job_is_known_from_the_last_sample(tmp_path, cause, finished):
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "map", "simulate", 2))
    story.worker(0, "1")
    story.at(19, ev.WorkerSampled("1", 0, 0, 0, running=(ev.Running(1, 0, 18),)))
    if finished:
        story.items("1", [0], 1.5, 18)
    story.at(20, ev.WorkerEnded("1", cause, "its job ended"))
    text = " ".join(story.report().text().split())
    assert ("This cut off 1 item after 18 s" in text) != finished
    assert "90% spent on items" in text


def test_a_finished_calls_rate_agrees_with_its_time(tmp_path):
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "map", "simulate", 2))
    story.items("1", [0, 1], 19.99, 0.005)
    story.at(20, ev.CallEnded(1, "finished"))
    assert "2/2 (100%), 6/min, took 20 s" in command("status", story.end().path).stdout


@pytest.mark.parametrize("known_seconds", [0, 18])
def test_the_time_of_an_item_that_is_blamed_for_a_death_counts_once(tmp_path, known_seconds):
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "map", "simulate", 1))
    story.worker(0, "1")
    story.at(19, ev.WorkerSampled("1", 0, 0, 0, running=(ev.Running(1, 0, 18),)))
    story.at(20, ev.WorkerEnded("1", "memory"))
    story.failure(20, 0, "memory", "ran out of memory", seconds=known_seconds)
    assert "90% spent on items" in story.report().text()
