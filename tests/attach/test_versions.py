"""Workers whose software differs from the driver's."""

import dataclasses
import json
import pickle
import zlib

import pytest
import scripts
from distributed import WorkerPlugin

from daskrig._attach.code_bundle import RemoteObject, own_code
from daskrig._attach.event_proxy import Inspected
from daskrig._attach.state import AttachState
from daskrig._events import ClusterFailed, Demand, Notice, Scaled, WorkerEnded, WorkerReady

OURS = {"Python": "3.11", "distributed": "2026.1.0"}


def state_of(**workers):
    state = AttachState("cluster", OURS)
    events = state.from_proxy(Scaled(len(workers)))
    for name, versions in workers.items():
        events += state.from_proxy(Inspected(name, OURS | versions))
        events += state.from_proxy(WorkerReady(name, f"tcp://{name}:1", name, 1, 1))
    return state, events


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def test_a_worker_with_another_python_is_left_out_and_the_others_work():
    state, events = state_of(odd={"Python": "3.12"}, good={})
    assert [event.worker for event in only(WorkerReady, events)] == ["good"]
    assert "Python 3.12 (the driver has 3.11)" in only(Notice, events)[0].text
    assert only(Scaled, events)[-1].workers == 1
    assert state.refusal is None
    assert state.from_proxy(WorkerEnded("odd", "lost")) == []


def test_a_call_fails_when_no_worker_has_the_drivers_python():
    state, _ = state_of(odd={"Python": "3.12"})
    assert state.tick(0) == []
    state.from_driver(Demand("driver", 1))
    (failure,) = only(ClusterFailed, state.tick(0))
    assert "Python 3.12" in failure.message


def test_another_dask_is_mentioned_once():
    older = {"distributed": "2025.5.1"}
    _, events = state_of(one=older, two=older)
    assert len(only(WorkerReady, events)) == 2
    (notice,) = only(Notice, events)
    assert "distributed 2025.5.1 (the driver has 2026.1.0)" in notice.text


def test_a_silent_scheduler_is_mentioned_once_for_each_silence():
    state, _ = state_of(one={})
    assert [len(state.tick(seconds)) for seconds in (1, 30, 31, 0, 30)] == [0, 1, 0, 0, 1]


@pytest.mark.slow
def test_the_drivers_code_wins_over_other_installed_code_unless_that_is_loaded(tmp_path):
    source = """
        import pickle, sys
        for packed in pickle.load(open("things", "rb")):
            try:
                print(type(pickle.loads(packed).__loader__).__name__)
            except ImportError as error:
                print(error)
    """
    own = own_code()
    files = json.loads(zlib.decompress(own.packed))
    files["daskrig/_units.py"] += "# A later commit, with the same version.\n"
    edited = dataclasses.replace(own, packed=zlib.compress(json.dumps(files).encode()))
    newer = dataclasses.replace(own, version="99")

    def loaders(*codes):
        things = [pickle.dumps(RemoteObject(code, "daskrig._units")) for code in codes]
        (tmp_path / "things").write_bytes(pickle.dumps(things))
        return scripts.run(tmp_path, source)[0].splitlines()

    assert loaders(edited, newer) == ["_Sources", "_Sources"]
    refusal = f"it has loaded daskrig {own.version}, and the driver has 99"
    assert loaders(own, newer) == ["SourceFileLoader", refusal]
    assert isinstance(pickle.loads(pickle.dumps(RemoteObject(newer, None))), WorkerPlugin)
