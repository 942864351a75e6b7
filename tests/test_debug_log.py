"""Setting the level of the logger `daskrig` is all that it takes to follow a run."""

import logging
import re

import pytest
import scripts

from daskrig._debug_log import log_event
from daskrig._events import ClusterFailed, JobChanged, WorkerEnded

SCRIPT = """
    import logging, os, sys, daskrig
    exec(sys.argv[1])
    steps = [daskrig.Env(TOKEN="hunter2-hunter2")]
    with daskrig.Cluster(workers=1, setup=steps, progress=False) as cluster:
        cluster.map(lambda status: os._exit(status), [7], errors="return")
"""
DEBUG = 'logging.getLogger("daskrig").setLevel("DEBUG")'
STORY = [
    r"Workers wanted: 1",
    r"Job j1-1, .*running",
    r"Worker j1-1\.1 started on",
    r"Worker j1-1\.1 runs Env\(TOKEN=\*\*\*\)",
    r"Worker j1-1\.1 is ready",
    r"Call \d+ started: map",
    r"Batch \w+ goes to worker j1-1\.1: 1 of the items of call 1, from item 0",
    r"Item 0 of call 1 failed as crash, for good",
    r"Worker j1-1\.1 ended: crash \(exit code 7\)",
    r"Job j1-1, .*completed",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arrangement", "stream"),
    [
        (DEBUG, 1),
        (f"logging.basicConfig(stream=sys.stdout); {DEBUG}", 0),
        (f"logging.getLogger('daskrig').addHandler(logging.StreamHandler(sys.stdout)); {DEBUG}", 0),
        (f"logging.basicConfig(); logging.root.handlers[0].setLevel('ERROR'); {DEBUG}", 1),
    ],
)
def test_the_story_is_told_once_and_holds_no_secret(tmp_path, arrangement, stream):
    said = scripts.run(tmp_path, SCRIPT, arrangement)
    for line in STORY:
        assert re.search(line, said[stream])
        assert not re.search(line, said[1 - stream])
    assert said[stream].count("Worker j1-1.1 ended") == 1
    assert "hunter2" not in "".join(said)


@pytest.mark.slow
@pytest.mark.parametrize("arrangement", ["pass", "logging.root.setLevel('DEBUG')"])
def test_nothing_is_told_unasked(tmp_path, arrangement):
    assert "Workers wanted" not in "".join(scripts.run(tmp_path, SCRIPT, arrangement))


def test_quoted_logs_and_logins_are_left_out(caplog):
    caplog.set_level(logging.DEBUG, "daskrig")
    log_event(ClusterFailed("StartupError", "A job failed. Its log ends:\n  + login hunter2"))
    log_event(WorkerEnded("w", "setup", "A step failed:\n  ValueError: hunter2"))
    log_event(JobChanged("j1-1", "17", "held", "can't fetch https://me:hunter2@example.org"))
    assert caplog.messages == [
        "StartupError: A job failed. Its log ends:",
        "Worker w ended: setup (A step failed:)",
        "Job j1-1, id 17: held (can't fetch https://***@example.org)",
    ]
