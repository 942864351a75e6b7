"""What daskrig assumes of Dask's private names, where no other test would notice a change."""

import gc
import time

import pytest
from distributed import get_worker
from waiting import until

import daskrig
from daskrig._dask import internals


def test_messages_are_not_held_back(cluster):
    def intervals(dask_scheduler):
        streams = [*dask_scheduler.stream_comms.values(), *dask_scheduler.client_comms.values()]
        return {stream.interval for stream in streams}

    from distributed.batched import BatchedSend

    assert BatchedSend("10ms", loop=cluster.client.loop).interval == 0.01
    assert cluster.client.run_on_scheduler(intervals) == {0}
    assert cluster.client.scheduler_comm.interval == 0


@pytest.mark.slow
def test_a_timeout_that_is_set_keeps_its_timer(cluster):
    names = ("idle-timeout", "no-workers-timeout")

    def timers(dask_scheduler):
        return dask_scheduler.periodic_callbacks.keys() & names

    assert cluster.client.run_on_scheduler(timers) == set()
    for name in names:
        with daskrig.Cluster(workers=0, dask={f"distributed.scheduler.{name}": "1h"}) as other:
            assert other.client.run_on_scheduler(timers) == {name}


def test_dask_no_longer_watches_the_drivers_garbage_collections(cluster):
    assert not [callback for callback in gc.callbacks if "distributed" in repr(callback)]


def test_a_worker_tells_what_it_runs_and_holds(cluster):
    def look():
        return internals.is_executing(get_worker())

    held = cluster.client.scatter(bytes(10**6))  # once, since Dask drops spare copies
    assert cluster.client.submit(look).result()
    until(
        lambda: (
            not any(
                cluster.client.run(lambda dask_worker: internals.is_executing(dask_worker)).values()
            )
        )
    )
    assert (
        max(cluster.client.run(lambda dask_worker: internals.held_bytes(dask_worker)).values())
        >= 10**6
    )
    del held


def test_only_the_users_own_tasks_are_counted_and_cancelled(cluster):
    def count(dask_scheduler):
        return internals.tasks_to_run(dask_scheduler, "daskrig-batch")

    future = cluster.client.submit(abs, 1, workers=["nobody"])
    with cluster.stream(time.sleep, [0.05] * 20):
        until(lambda: cluster.client.run_on_scheduler(count) == 1)
        cluster.client.run_on_scheduler(
            lambda dask_scheduler: internals.cancel_unfinished(
                dask_scheduler, "the reason", "daskrig-batch"
            )
        )
        with pytest.raises(BaseException, match="the reason"):
            future.result(60)
