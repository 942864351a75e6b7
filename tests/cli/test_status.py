import json
import os
from pathlib import Path

import dask
import pytest
from click.testing import CliRunner
from made_up_runs import Story, command, steady

from daskrig import _events as ev
from daskrig._cli import main


@pytest.mark.service("gateway")
def test_status_lists_a_gateways_clusters_also_through_a_profile(tmp_path, monkeypatch):
    (tmp_path / "daskrig.yaml").write_text("profiles:\n  cloud: {backend: gateway}")
    monkeypatch.chdir(tmp_path)
    # Dask read its variables when this process first imported it.
    with dask.config.set({"gateway.address": os.environ["DASK_GATEWAY__ADDRESS"]}):
        for target in ("gateway", "cloud"):
            assert isinstance(json.loads(command("status", target, "--json").stdout), list)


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


def test_all_runs_can_be_listed(tmp_path):
    first, second = steady(tmp_path).end(), steady(tmp_path).end("killed")
    rows = json.loads(command("status", "--all", "--json", "--set", f"runs_dir={tmp_path}").stdout)
    assert [(row["run"], row["state"]) for row in rows] == [
        (second.name, "killed"),
        (first.name, "closed"),
    ]


def test_a_submitted_run_of_the_first_format_keeps_opening():
    folder = str(Path(__file__).with_name("frozen") / "submitted-1")
    status = json.loads(CliRunner().invoke(main, ["status", folder, "--json"]).stdout)
    assert (status["state"], status["exit_status"], len(status["driver_jobs"])) == ("failed", 3, 1)
    assert "the answer is 42" in CliRunner().invoke(main, ["logs", folder]).stdout
