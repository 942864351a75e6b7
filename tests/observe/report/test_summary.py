"""The short report."""

import pytest
from made_up_runs import START, Story, command

from daskrig import _events as ev
from daskrig._units import cost_text


@pytest.mark.parametrize(
    ("cost", "text"), [(3.42e-5, "0.000034"), (0.0012, "0.0012"), (0, "0.00"), (1234.5, "1,234.50")]
)
def test_a_cost_is_a_plain_decimal(cost, text):
    assert cost_text(cost) == text


def test_the_report_gives_the_cause_of_a_failed_start(tmp_path):
    story = Story(tmp_path)
    message = "3 jobs ended.\n  Its log ends:\n    module: command not found\x1b[2J"
    story.at(1, ev.ClusterFailed("StartupError", message))
    assert "\n      module: command not found\\x1b[2J" in story.report().text()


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
