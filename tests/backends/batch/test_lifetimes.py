"""Jobs that expire, are cancelled, or come and go with the work, on real schedulers."""

import os
import re
import time
from functools import partial

import pytest
from sites import on
from waiting import until

from daskrig import Cluster, TaskError
from daskrig._backends.batch.backend import BatchBackend
from daskrig._events import WorkerEnded, WorkerReady


def noting(folder):
    """Return a function that notes each start of an item, with its Slurm job, then sleeps."""

    def work(number, seconds=0.0):
        with open(f"{folder}/starts", "a") as file:
            file.write(f"{number} {os.environ.get('SLURM_JOB_ID')}\n")
        time.sleep(seconds)
        return number

    return work


def starts(desk):
    path = desk.folder / "starts"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.timeout(420)
@on("slurm")
def test_a_run_of_three_walltimes_loses_and_repeats_nothing(desk):
    with Cluster(**desk.settings(workers=2, workers_per_job=2, walltime="1min")) as cluster:
        cluster._bus.subscribe((events := []).append)
        assert cluster.map(partial(noting(desk.folder), seconds=1), range(360)) == [*range(360)]
    assert sorted(int(number) for number, _ in starts(desk)) == [*range(360)]
    assert len({job for _, job in starts(desk)}) >= 4
    assert next(event.cause for event in events if isinstance(event, WorkerEnded)) == "walltime"
    states = desk.shell(f"squeue -h -t all -o %T -n {','.join(desk.names())}").split()
    assert "COMPLETED" in states
    assert not {"TIMEOUT", "FAILED"} & set(states)


@on("sge")
def test_a_long_item_is_not_started_on_a_worker_that_is_about_to_expire(desk):
    with Cluster(**desk.settings(walltime="30s")) as cluster:
        assert cluster.map(partial(noting(desk.folder), seconds=12), range(3)) == [0, 1, 2]
    assert sorted(number for number, _ in starts(desk)) == ["0", "1", "2"]
    assert len(desk.names()) > 1


@on("sge")
def test_an_item_longer_than_the_walltime_fails_saying_so(desk):
    with (
        Cluster(**desk.settings(walltime="20s")) as cluster,
        pytest.raises(TaskError, match="walltime") as raised,
    ):
        cluster.map(time.sleep, [600])
    assert raised.value.kind == "walltime"


@on("slurm")
def test_workers_learn_of_a_walltime_that_the_site_cut_short(desk):
    events = []
    with Cluster(**desk.settings(walltime="1h")) as cluster:
        cluster._bus.subscribe(events.append)
        id = cluster.submit(os.getenv, "SLURM_JOB_ID").result(120)
        desk.shell(f"scontrol update JobId={id} TimeLimit=5")
        soon = time.time() + 310
        until(lambda: any(isinstance(e, WorkerReady) and e.deadline < soon for e in events))


@pytest.mark.parametrize("blow", ["{cancel} {id}", "{cancel} --signal=KILL --full {id}"])
@on("slurm")
def test_a_cancelled_job_is_replaced_and_costs_its_item_no_attempt(desk, blow):
    folder = desk.folder

    def work(number):
        note(number)
        while not (folder / "go").exists():
            time.sleep(0.05)

    note = noting(folder)
    with Cluster(**desk.settings()) as cluster:
        future = cluster.submit(work, 1)
        blows = 1 if "KILL" in blow else 3  # more than would be forgiven without a reason
        for count in range(1, blows + 1):
            until(lambda count=count: len(starts(desk)) == count, 120)
            desk.shell(blow.format(cancel="scancel", id=starts(desk)[-1][1]))
        until(lambda: len(starts(desk)) == blows + 1, 120)
        (folder / "go").touch()
        future.result(120)
    assert desk.queued() == 0


@on("slurm")
def test_an_item_that_needs_more_memory_gets_a_larger_job_of_its_own(desk):
    def work(mebibytes):
        block = b"x" * (mebibytes * 2**20)
        time.sleep(2 if mebibytes else 0)
        return len(block) >> 20, os.environ["SLURM_MEM_PER_NODE"]

    with Cluster(**desk.settings(memory="300MiB", max_memory="1000MiB")) as cluster:
        assert cluster.map(work, [700]) == [(700, "1131")]  # with headroom for the launcher
        until(lambda: desk.queued() == 1)
        assert cluster.map(work, [0]) == [(0, "519")]
    scripts = "".join(path.read_text() for path in cluster.run_dir.glob("jobs/*.sh"))
    assert set(re.findall(r"--mem=(\d+)M", scripts)) == {"519", "781", "1131"}


@on("slurm")
def test_a_range_grows_from_zero_and_shrinks_back_without_thrashing(desk, monkeypatch):
    monkeypatch.setattr(BatchBackend, "shrink_delay", 2.0)
    with Cluster(**desk.settings(workers=(0, 4), workers_per_job=2)) as cluster:
        assert not desk.names()
        assert cluster.map(abs, [-1]) == [1]
        assert len(desk.names()) == 1
        until(lambda: desk.queued() == 0)
        futures = cluster.client.map(time.sleep, [0.2] * 20, pure=False)
        assert cluster.client.gather(futures) == [None] * 20
        assert len(desk.names()) <= 3
        del futures
        until(lambda: desk.queued() == 0)
