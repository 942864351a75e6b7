"""Workers whose software differs from the driver's."""

import dataclasses
import pickle
import subprocess
import sys

import pytest

from daskrig._backends.attach.outlook import Outlook
from daskrig._backends.attach.relay import Inspected
from daskrig._backends.attach.shipping import Shipped, ShippedPlugin, own_code
from daskrig._events import ClusterFailed, Demand, Notice, Scaled, WorkerEnded, WorkerReady

OURS = {"Python": "3.11", "distributed": "2026.1.0"}


def outlook_of(**workers):
    outlook = Outlook("cluster", OURS)
    events = outlook.from_relay(Scaled(len(workers)))
    for name, versions in workers.items():
        events += outlook.from_relay(Inspected(name, OURS | versions))
        events += outlook.from_relay(WorkerReady(name, f"tcp://{name}:1", name, 1, 1))
    return outlook, events


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def test_a_worker_with_another_python_is_left_out_and_the_others_work():
    outlook, events = outlook_of(odd={"Python": "3.12"}, good={})
    assert [event.worker for event in only(WorkerReady, events)] == ["good"]
    assert "Python 3.12 (the driver has 3.11)" in only(Notice, events)[0].text
    assert only(Scaled, events)[-1].workers == 1
    assert outlook.refusal is None
    assert outlook.from_relay(WorkerEnded("odd", "lost")) == []


def test_a_call_fails_when_no_worker_has_the_drivers_python():
    outlook, _ = outlook_of(odd={"Python": "3.12"})
    assert outlook.tick(0) == []
    outlook.from_driver(Demand("driver", 1))
    (failure,) = only(ClusterFailed, outlook.tick(0))
    assert "Python 3.12" in failure.message


def test_another_dask_is_mentioned_once():
    older = {"distributed": "2025.5.1"}
    _, events = outlook_of(one=older, two=older)
    assert len(only(WorkerReady, events)) == 2
    (notice,) = only(Notice, events)
    assert "distributed 2025.5.1 (the driver has 2026.1.0)" in notice.text


def test_a_silent_scheduler_is_mentioned_once_for_each_silence():
    outlook, _ = outlook_of(one={})
    assert [len(outlook.tick(seconds)) for seconds in (1, 30, 31, 0, 30)] == [0, 1, 0, 0, 1]


def unpickle_elsewhere(thing, before, shown):
    code = f"import pickle, sys; {before}; it = pickle.load(sys.stdin.buffer); print({shown})"
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, input=pickle.dumps(thing), capture_output=True, timeout=120)
    return (done.stdout + done.stderr).decode()


@pytest.mark.slow
def test_the_drivers_code_wins_over_another_installed_version_unless_that_is_loaded():
    other = dataclasses.replace(own_code(), version="99")
    shipped = Shipped(other, "daskrig._units")
    assert unpickle_elsewhere(shipped, "pass", "type(it.__loader__).__name__") == "_Sources\n"
    assert "and the driver has 99" in unpickle_elsewhere(shipped, "import daskrig", "it")
    assert "WorkerPlugin" in unpickle_elsewhere(ShippedPlugin(other), "import daskrig", "it")
