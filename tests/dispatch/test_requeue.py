"""`time_left` and `Requeue`: items that save their own state, and go on elsewhere."""

import math
import operator
import os
import signal
import subprocess
import time
from array import array

import numpy as np
import psutil
import pytest
from own_slurm import own_slurm
from sites import desk, on  # noqa: F401
from waiting import until

import daskrig
from daskrig import Cluster, TaskError
from daskrig._backends.batch.provider import BatchProvider
from daskrig._dispatch import state
from daskrig._dispatch.planner import Planner
from daskrig._events import ItemFailed, Notice, RecycleWanted, WorkerEnded, WorkerReady
from daskrig._worker.batch_protocol import Report
from daskrig._worker.exceptions import Requeued

# ruff: noqa: F811


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def requeueing(folder):
    """Return a function that gives its argument back at the third try."""

    def work(value):
        path = folder / str(np.max(value))
        with path.open("a") as file:
            print(daskrig.time_left(), file=file)
        if len(path.read_text().split()) < 3:
            raise daskrig.Requeue
        return value

    return work


CALLS = {
    "map": lambda cluster, fn: cluster.map(fn, range(4)),
    "stream": lambda cluster, fn: sorted(
        o.value * o.attempts for o in cluster.stream(fn, range(4))
    ),
    "submit": lambda cluster, fn: [cluster.submit(fn, x).result(60) for x in range(4)],
    "reduce": lambda cluster, fn: cluster.reduce(lambda x: [fn(x)], range(4), combine=operator.add),
    "tiles": lambda cluster, fn: cluster.tiles(fn, np.arange(4), size=1).tolist(),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["local", "debug"])
def test_a_requeue_costs_no_attempt_and_is_no_failure(target, tmp_path):
    assert daskrig.time_left() == math.inf
    with Cluster(target, workers=2, progress=False) as cluster:
        cluster._bus.subscribe((events := []).append)
        for name, call in CALLS.items():
            (folder := tmp_path / name).mkdir()
            assert call(cluster, requeueing(folder)) == [0, 1, 2, 3], name
            assert set(lines(folder / "3")) == {"inf"}
    assert not [event for event in events if isinstance(event, ItemFailed)]


@pytest.mark.slow
def test_an_item_that_always_requeues_is_noticed_and_stopped(cluster):
    def work(_):
        raise daskrig.Requeue

    cluster._bus.subscribe((events := []).append)
    with pytest.raises(TaskError, match=r"Requeue 100 times in a row.*no time limit") as raised:
        cluster.map(work, [1, 2], retries=3)
    assert raised.value.kind == "walltime"
    assert len([e for e in events if isinstance(e, Notice) and "Requeue" in e.text]) == 1


def jobs_used(seconds, most):
    """Run one item, which requeues after `seconds`, in one-hour jobs of two workers."""
    planner = Planner()
    planner.add(planner.open(1, 0.0), [0])
    now = 0.0
    for job in range(1, most + 1):
        names = [f"j{job}.1", f"j{job}.2"]
        for name in names:
            planner.table.join(WorkerReady(name, "", "", 1, 1, 0, now + 3600, job=f"j{job}"), now)
        planner.plan(now)
        [send] = [command for command in planner.commands() if isinstance(command, state.Send)]
        now += seconds
        failures = {0: Requeued("walltime", "", time_left=3600 - seconds)}
        planner.reported(send.batch, Report(1, True, [None], array("d", [seconds]), failures), now)
        now += 3
        planner.plan(now)
        commands = planner.commands()
        if any(isinstance(command, state.Failed) for command in commands):
            return job
        assert not any(isinstance(command, state.Send) for command in commands)
        assert any(isinstance(command, RecycleWanted) and command.job for command in commands)
        for name in names:
            planner.worker_ended(WorkerEnded(name, "retired", running=()), now)
    return math.inf


@pytest.mark.parametrize(("seconds", "jobs"), [(0.01, 5), (20, 100), (1000, 100), (3300, math.inf)])
def test_only_an_item_that_uses_its_jobs_gets_them_without_end(seconds, jobs):
    assert jobs_used(seconds, most=120) == jobs


def counting(folder, margin):
    """Return a function that counts to its argument, ten a second, and saves only when it must."""

    def work(goal):
        saves = folder / "saves"
        done = int(saves.read_text().split()[-2]) if saves.exists() else 0
        while done < goal and not (folder / "enough").exists():
            if (left := daskrig.time_left()) < margin:
                with saves.open("a") as file:
                    print(done, left, file=file)
                raise daskrig.Requeue
            with (folder / "steps").open("a") as file:
                print(done, os.environ.get("SLURM_JOB_ID", os.getpid()), left, file=file)
            done += 1
            time.sleep(0.1)
        return done

    return work


def steps(folder):
    """The places where it counted. It must have repeated nothing."""
    rows = [line.split() for line in lines(folder / "steps")]
    assert [int(row[0]) for row in rows] == [*range(len(rows))]
    return list(dict.fromkeys(row[1] for row in rows))


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_sigterm_lets_an_item_that_watches_its_time_save(tmp_path, threads):
    with Cluster(workers=1, threads=threads, progress=False) as cluster:
        future = cluster.submit(counting(tmp_path, 1), 10**6)
        for count, whom in enumerate(["worker", "launcher", "both"], 1):
            until(lambda count=count: len(steps(tmp_path)) == count)
            seen = len(lines(tmp_path / "steps"))
            until(lambda seen=seen: len(lines(tmp_path / "steps")) > seen)
            worker = psutil.Process(int(steps(tmp_path)[-1]))
            parent = worker.parent()
            for process in {"worker": [worker], "launcher": [parent]}.get(whom, [worker, parent]):
                process.terminate()
        until(lambda: len(steps(tmp_path)) == 4)
        (tmp_path / "enough").touch()
        assert future.result(60) == len(lines(tmp_path / "steps"))


@pytest.mark.slow
def test_what_an_item_returns_after_sigterm_is_not_trusted(cluster, tmp_path):
    def work(_):
        daskrig.time_left()
        if (tmp_path / "once").exists():
            return 0
        (tmp_path / "once").touch()
        with subprocess.Popen(["sleep", "600"]) as child:
            os.killpg(0, signal.SIGTERM)
        return child.returncode

    assert cluster.map(work, [1]) == [0]


@on("slurm")
def test_an_item_longer_than_any_job_finishes(desk):
    with Cluster(**desk.settings(walltime="1min")) as cluster:
        [outcome] = cluster.stream(counting(desk.folder, 2), [600])
    assert (outcome.value, outcome.attempts) == (600, 1)
    assert len(steps(desk.folder)) >= 2
    assert all(float(line.split()[2]) < 60 for line in lines(desk.folder / "steps"))


@on("slurm")
def test_a_grace_time_shortens_time_left_and_so_does_scancel(desk, monkeypatch):
    monkeypatch.setattr(BatchProvider, "poll_seconds", (1.0, 2.0))
    folder = desk.folder
    with own_slurm(cores=[1]), Cluster(**desk.settings(queue="warned")) as cluster:
        future = cluster.submit(counting(folder, 60), 10**6)
        until(lambda: steps(folder), 120)
        desk.shell("sbatch -p urgent -o /dev/null --wrap true")
        until(lambda: len(steps(folder)) == 2, 120)
        desk.shell(f"scancel {steps(folder)[-1]}")
        until(lambda: len(steps(folder)) == 3, 120)
        (folder / "enough").touch()
        future.result(60)
    warned, cancelled = (float(line.split()[1]) for line in lines(folder / "saves"))
    assert 0 < warned < 20
    assert cancelled == 0
