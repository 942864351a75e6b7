"""Measure each path at two sizes, ten times apart, on real workers."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from run import family, memory

import daskrig


def items(cluster, count):
    assert cluster.map(abs, range(count))[-1] == count - 1


def stream(cluster, count):
    total = sum(outcome.value for outcome in cluster.stream(abs, range(count)))
    assert total == count * (count - 1) // 2


def tiles(cluster, count):
    image = np.ones((count // 100 * 32, 3200), np.float32)
    assert cluster.tiles(np.negative, image, size=32, halo=1).max() == -1


def workers(cluster, count):
    cluster.scale(count)
    cluster.wait()
    assert (
        len(set(cluster.map(lambda _: time.sleep(0.5) or os.getpid(), range(4 * count)))) == count
    )


def idle_share(seconds=30):
    """The share of a core that all processes take together, while the cluster has no work."""

    def used():
        # The kernel's exact clock of each process. Its usual counters go in steps of 10 ms.
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)

    time.sleep(3)
    processes = family(os.getpid())
    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def batches(cluster, count):
    """Each call is one batch, so the driver's CPU time is what so many batches cost it."""
    for _ in range(count):
        assert cluster.map(abs, [-1]) == [1]


def events(cluster, count):
    """Each failure is an event of its own in the record, and the report reads them all."""
    assert len(cluster.map(int, ["x"] * count, errors="return")) == count
    cluster.close()
    page = cluster.run_dir.parent / "report.html"
    command = [sys.executable, "-m", "daskrig", "report", cluster.run_dir, "-o", page]
    subprocess.run(command, check=True, capture_output=True)


PATHS = {
    "items": (items, 10**5),
    "stream": (stream, 10**6),
    "tiles": (tiles, 2000),
    "workers": (workers, 20, 400),
    "batches": (batches, 100),
    "events": (events, 2000),
}


def measure(name, count):
    with (
        tempfile.TemporaryDirectory() as runs,
        daskrig.Cluster("local", workers=2, progress=False, runs_dir=runs) as cluster,
    ):
        began, cpu = time.perf_counter(), time.process_time()
        PATHS[name][0](cluster, count)
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        with open("/proc/self/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        everyone = sum(memory(process.pid) for process in family(os.getpid()))
        idle = f"{idle_share() / count:.3%}" if name == "workers" else ""
    cells = [
        name,
        f"{count:,}",
        f"{seconds:.3g}",
        f"{cpu:.3g}",
        f"{peak * 1024e-6:,.0f}",
        f"{everyone / 1e6:,.0f}",
        idle,
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", help=f"of {', '.join(PATHS)}; by default all")
    parser.add_argument("--count", type=int, help="measure only this size")
    given = parser.parse_args()
    if given.count:
        return measure(*given.paths, given.count)
    sizes = "its peak MB | all processes, MB"
    print(f"| path | size | seconds | driver's CPU seconds | {sizes} | idle, for each worker |")
    print("| --- | --: | --: | --: | --: | --: | --: |", flush=True)
    for name in given.paths or PATHS:
        for count in (PATHS[name][1], 10 * PATHS[name][1], *PATHS[name][2:]):
            subprocess.run([sys.executable, __file__, name, "--count", str(count)], check=True)
    return None


if __name__ == "__main__":
    main()
