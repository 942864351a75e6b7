"""On a Dask that has moved a private name, the user is told which version to install."""

import ast
import re
import shutil
from pathlib import Path

import distributed
import pytest
import scripts
from foreign_clusters import Foreign

import daskrig
from daskrig._dask import check, internals

FIX = f"pip install distributed=={check.TESTED}"
SOURCE = Path(daskrig.__file__).parent


def dask_without(name, folder):
    """A copy of Dask that works, but in which every `name` has become another. Returns its path."""
    folder /= "moved"
    ignored = shutil.ignore_patterns("tests", "static")
    shutil.copytree(Path(distributed.__file__).parent, folder / "distributed", ignore=ignored)
    for path in folder.rglob("*.py"):
        text, count = re.subn(rf"\b{name}\b", f"{name}_moved", path.read_text("utf-8"))
        if count:
            path.write_text(text, "utf-8")
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "name", "shown"),
    [
        ("local", "clean_exception", "distributed.core.clean_exception"),
        ("local", "_state", "Future._state"),
        ("local", "scheduler_comm", "Client.scheduler_comm"),
        ("local", "task_groups", "Scheduler.task_groups"),
        ("local", "event_set", "Scheduler.handlers.event_set"),
        ("local", "executing_count", "Worker.state.executing_count"),
        ("debug", "_deque_handler", "Scheduler._deque_handler"),
        ("debug", "active_keys", "Worker.active_keys"),
    ],
)
def test_the_constructor_names_what_is_missing(tmp_path, monkeypatch, backend, name, shown):
    monkeypatch.setenv("PYTHONPATH", dask_without(name, tmp_path))
    source = """
        import sys, daskrig
        try:
            daskrig.Cluster(sys.argv[1], workers=1, progress=False)
        except daskrig.StartupError as error:
            print(error)
    """
    said, _ = scripts.run(tmp_path, source, backend)
    assert f"has no `{shown}" in said
    assert FIX in said


@pytest.mark.slow
@pytest.mark.parametrize("name", ["worker_send", "active_threads", "_last_terminated_pid"])
def test_an_external_scheduler_worker_or_nanny_is_checked_too(tmp_path, name):
    with Foreign(tmp_path, PYTHONPATH=dask_without(name, tmp_path)) as foreign:
        foreign.add_worker()
        with pytest.raises(daskrig.StartupError, match=name) as caught, foreign.attach() as cluster:
            cluster.map(abs, [1])
    assert FIX in str(caught.value)


@pytest.mark.slow
@pytest.mark.service("slurm")
@pytest.mark.parametrize("name", ["clean_exception", "active_threads"])
def test_the_nodes_of_a_batch_job_are_checked_too(tmp_path, name):
    prologue = [f"export PYTHONPATH={dask_without(name, tmp_path)}"]
    settings = {"memory": "400MiB", "interface": "lo", "runs_dir": tmp_path / "runs"}
    with (
        pytest.raises(daskrig.StartupError, match=name) as caught,
        daskrig.Cluster("slurm", prologue=prologue, workers=1, **settings) as cluster,
    ):
        cluster.map(abs, [1])
    assert FIX in str(caught.value)


def test_every_name_that_internals_uses_is_checked():
    # Dask documents these, or they are Python's, Tornado's or dask-gateway's.
    others = """
        _fields annotations append broadcast call_later cancel client close comm data exception
        finished frames get getLogger get_running_loop header isawaitable items key pop protocol
        removeHandler reset scheduler set setsockopt shutdown socket startswith status stream
        tcpserver teardown time update values with_traceback worker workers gateway gc __init__
        add current_thread threadpoolexecutor executor AbstractEventLoop copy empty func
        READ _add_io_state _read_buffer_size _try_inline_read closed io_loop
        reading allow_offload run_coroutine_threadsafe wrap_future
        fromkeys IPPROTO_TCP TCP_USER_TIMEOUT Client Future Nanny Scheduler Worker WorkerPlugin
    """
    listed = " ".join(
        [*check.IN_MODULES.values(), *check.IN_OBJECTS.values(), check.IN_THREAD_POOL, others]
    )
    used = set()
    for node in ast.walk(ast.parse(Path(internals.__file__).read_text())):
        if isinstance(node, ast.Attribute):
            used.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("distributed"):
            used.update(alias.name for alias in node.names)
    assert used - set(re.split(r"[\s.]+", listed)) == set()


def test_no_other_package_reaches_into_dask():
    private = re.compile(
        r"\b(?:client|scheduler|worker|nanny|future|distributed(?:\.\w+)*)\._[a-z]"
        r"|from (?:distributed|dask)\b\S* import .*\b_[a-z]"
        r"|(?:from|import) distributed\.(?!comm |scheduler import WorkerState$)"
        r"|(?:scheduler|worker)\.(?:\w*handlers|\w*plugins|plugin_\w+|\w+_send|\w+_comms|state)\b"
    )
    assert [
        (path.name, line)
        for path in SOURCE.rglob("*.py")
        if path.parent.name != "_dask" and path.name != "callbacks.py"  # whose futures are Python's
        for line in path.read_text().splitlines()
        if private.search(line)
    ] == []
