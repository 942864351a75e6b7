"""A worker that leaves in good order takes no Dask result with it."""

import pytest
from waiting import is_running, until

from daskrig import Cluster
from daskrig._dask import handover, internals
from daskrig._events import RecycleWanted


@pytest.mark.slow
def test_workers_that_leave_together_keep_a_result_that_both_hold():
    with Cluster(workers=3, progress=False) as cluster:
        for key in [("kept", number) for number in range(4)]:
            cluster.wait(timeout=120)
            leaving = cluster._registry.ready()[:2]
            addresses = [worker.address for worker in leaving]
            data = {key: bytes(10**7)}
            kept = cluster.client.scatter(data, workers=addresses, broadcast=True)[key]
            for worker in leaving:
                cluster._bus.emit(RecycleWanted(worker.worker, "a test asks"))
            until(lambda leaving=leaving: not any(is_running(worker.pid) for worker in leaving))
            assert kept.result() == data[key]


@pytest.mark.slow
def test_a_copy_on_a_worker_that_is_leaving_too_does_not_let_one_go(cluster):
    client = cluster.client
    kept = client.scatter("text", broadcast=True)
    [first, second] = client.who_has([kept])[kept.key]
    client.run(lambda dask_worker: internals.pause(dask_worker), workers=[second])
    until(lambda: client.scheduler_info()["workers"][second]["status"] == "paused")
    assert not client.sync(internals.operation(client, handover._OPERATION), address=first)
