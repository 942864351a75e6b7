"""Measure what each step costs the driver, on real workers, for the constants of `simulate.py`."""

import statistics
import tempfile
import time

import daskrig

WORKERS = 40
HEARTBEATS = 20


def cpu_for_each_worker(action, *args):
    began = time.process_time()
    action(*args)
    return (time.process_time() - began) / WORKERS


async def send_heartbeats(dask_worker):
    for _ in range(HEARTBEATS):
        await dask_worker.heartbeat()


def measure(cluster):
    def run_batches(count):
        """They follow a pause, so each worker needs a runner. Items this long go one by one."""
        time.sleep(0.5)
        cluster.map(time.sleep, [0.6] * WORKERS * count)

    def median(action, *args):
        return statistics.median(cpu_for_each_worker(action, *args) for _ in range(5))

    join = cpu_for_each_worker(lambda: (cluster.scale(WORKERS), cluster.wait()))
    first = cpu_for_each_worker(run_batches, 1)
    one = median(run_batches, 1)
    batch = (median(run_batches, 5) - one) / 4
    return {
        "BATCH_SECONDS": batch,
        "RUNNER_SECONDS": one - batch,
        "CONNECTION_SECONDS": first - one,
        "JOIN_SECONDS": join,
        "MESSAGE_SECONDS": median(cluster.client.run, send_heartbeats) / HEARTBEATS,
    }


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as runs,
        daskrig.Cluster("local", workers=0, progress=False, runs_dir=runs) as cluster,
    ):
        for name, seconds in measure(cluster).items():
            print(f"{name} = {seconds:.2g}")
