"""Drive the real planner and supervisor in simulated time. No process or job is started."""

import argparse
import heapq
import itertools
import random
import time
from array import array
from bisect import bisect
from collections import Counter

from daskrig._backends.batch.provider import BatchProvider
from daskrig._backends.supervisor import commands
from daskrig._backends.supervisor.provider import JobStatus
from daskrig._backends.supervisor.scaling import ScalingPolicy
from daskrig._backends.supervisor.state_machine import Supervisor
from daskrig._dispatch import state
from daskrig._dispatch.planner import Planner
from daskrig._events import (
    RecycleWanted,
    Scaled,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    WorkerStarted,
)
from daskrig._worker import protocol
from daskrig._worker.batch_protocol import Report

QUEUE_WAIT = 120.0  # the mean
LOST_PER_HOUR = 0.01
WALLTIME = 12 * 3600.0
# What each costs the driver, whose threads share one GIL, as `costs.py` measures it.
BATCH_SECONDS = 0.00063  # sending it, and taking its report
RUNNER_SECONDS = 0.0027  # the Dask task for a worker that had nothing to do
CONNECTION_SECONDS = 0.0026  # with TLS: a launcher's, or the driver's to a worker
JOIN_SECONDS = 0.012  # a worker's own two connections, and its registration
JOIN_SECONDS_FOR_EACH_OTHER = 7e-7  # Dask compares its versions with every other worker's
MESSAGE_SECONDS = 0.00028  # a heartbeat, a sample or a recall
HEARTBEAT_INTERVAL = 30.0
SAMPLES_PER_SECOND = 200  # at most, from all workers together
RUNNER_WAITS = 0.1
LATENCY = 0.005
POLL_SECONDS = BatchProvider.poll_seconds


class Simulation:
    def __init__(self, workers, per_job, items, item_seconds):
        self.items, self.item_seconds, self.per_job = items, item_seconds, per_job
        self.random, self.now, self.order, self.agenda = (
            random.Random(0),
            0.0,
            itertools.count(),
            [],
        )
        self.planner = Planner()
        self.call = self.planner.open(1, 0.0)
        settings = commands.Rules(
            "simulated",
            memory=1,
            cores=1,
            workers_per_job=per_job,
            walltime=WALLTIME,
            poll_seconds=POLL_SECONDS,
        )
        self.supervisor = Supervisor(settings, ScalingPolicy(workers, workers, 1, None, 30.0, 0.0))
        self.jobs, self.lived, self.free_at, self.batches = {}, {}, {}, {}
        self.counts, self.cpu = Counter(), Counter()
        self.thread_free_at = 0.0
        self.thread_seconds = Counter()
        self.reached = set()
        self.longest_wait = 0.0
        self.sample_interval = max(1.0, workers / SAMPLES_PER_SECOND)

    def at(self, when, action, *args):
        heapq.heappush(self.agenda, (when, next(self.order), action, args))

    def run(self):
        self.at(0.0, self.tick)
        while self.counts["finished"] < self.items:
            self.now, _, action, args = heapq.heappop(self.agenda)
            action(*args)
        for worker in list(self.lived):
            self.counts["alive"] += self.now - self.lived.pop(worker)

    def timed(self, part, method, *args):
        began = time.process_time()
        method(*args)
        self.cpu[part] += time.process_time() - began

    def steady_load(self):
        """The share of the driver's core that heartbeats and samples take."""
        each = 1 / HEARTBEAT_INTERVAL + 1 / self.sample_interval
        return len(self.lived) * each * MESSAGE_SECONDS

    def on_thread(self, what, seconds):
        """Queue work for the driver, and return when it is done."""
        self.thread_seconds[what] += seconds
        begins = max(self.thread_free_at, self.now)
        self.longest_wait = max(self.longest_wait, begins - self.now)
        self.thread_free_at = begins + seconds / (1 - self.steady_load())
        return self.thread_free_at

    def tick(self):
        self.thread_seconds["heartbeats and samples"] += self.steady_load()
        self.supervise(self.supervisor.plan)
        self.dispatch(self.read_ahead)
        self.at(self.now + 1, self.tick)

    def read_ahead(self, now):
        slots, read = self.planner.slots, self.counts["read"]
        room = (
            min(3 * slots * self.call.sizer.full_batch(slots), max(500_000, 3 * slots))
            - self.call.unfinished
        )
        indices = list(range(read, min(self.items, read + room)))
        self.counts["read"] += len(indices)
        self.call.unread = self.items - self.counts["read"]
        self.planner.add(self.call, indices)

    # The batch scheduler and the launchers.

    def supervise(self, method, *args):
        self.timed("supervisor", method, *args, self.now)
        for command in self.supervisor.commands():
            match command:
                case commands.Submit(submission):
                    self.counts["calls"] += 1
                    for job in submission.jobs:
                        self.jobs[job] = "pending"
                        self.at(self.now + self.random.expovariate(1 / QUEUE_WAIT), self.start, job)
                    self.supervise(
                        self.supervisor.submitted, submission, {job: job for job in submission.jobs}
                    )
                case commands.Poll(ids):
                    self.counts["calls"] += 1
                    self.supervise(
                        self.supervisor.polled, [JobStatus(id, self.jobs[id]) for id in ids]
                    )
                case commands.Cancel(ids):
                    self.counts["calls"] += 1
                    self.jobs |= dict.fromkeys(ids, "cancelled")
                case commands.Tell(job, protocol.StartJob()):
                    for worker in self.workers_of(job):
                        self.lived[worker] = self.free_at[worker] = self.now
                        self.supervise(self.supervisor.heard, WorkerStarted(worker, job, "", 1))
                        seconds = JOIN_SECONDS + JOIN_SECONDS_FOR_EACH_OTHER * len(self.lived)
                        ready = WorkerReady(worker, "", "", 1, 1, job=job)
                        joined = self.on_thread("connections", seconds)
                        self.at(joined, self.supervise, self.supervisor.heard, ready)
                case Scaled(workers):
                    self.planner.wanted_slots = workers
                case WorkerReady():
                    self.dispatch(self.planner.table.join, command)
                case WorkerDraining(worker):
                    self.dispatch(lambda now, worker=worker: self.planner.worker_draining(worker))
                case WorkerEnded():
                    self.dispatch(self.planner.worker_ended, command)

    def workers_of(self, job):
        return [f"{job}.{number}" for number in range(self.per_job)]

    def start(self, job):
        if self.jobs[job] == "pending":
            self.jobs[job] = "running"
            self.on_thread("connections", CONNECTION_SECONDS)
            self.supervise(self.supervisor.connected, job, "", 0.0)
            self.at(self.now + self.random.expovariate(LOST_PER_HOUR / 3600), self.lose, job)

    def lose(self, job):
        self.jobs[job] = "node_failed"
        self.counts["lost"] += 1
        for worker in self.workers_of(job):
            self.counts["alive"] += self.now - self.lived.pop(worker)
        self.supervise(self.supervisor.disconnected, job)

    # Dask and the workers.

    def dispatch(self, method, *args):
        self.timed("planner", method, *args, self.now)
        self.timed("planner", self.planner.plan, self.now)
        for command in self.planner.commands():
            match command:
                case state.Send():
                    self.send(command)
                case state.Recall(batch):
                    self.counts["recalls"] += 1
                    self.at(
                        self.on_thread("batches", MESSAGE_SECONDS) + LATENCY, self.recall, batch
                    )
                case state.Drop(batch):
                    del self.batches[batch]
                case state.Succeeded(indices=indices):
                    self.counts["finished"] += len(indices)
                case state.Failed() | RecycleWanted():
                    raise AssertionError(command)

    def send(self, send):
        self.counts["batches"] += 1
        worker = send.worker.worker
        if worker not in self.reached:
            self.reached.add(worker)
            self.on_thread("connections", CONNECTION_SECONDS)
        if self.now > self.free_at[worker] + RUNNER_WAITS:
            self.on_thread("batches", RUNNER_SECONDS)
        sent = self.on_thread("batches", BATCH_SECONDS)
        start = max(sent + LATENCY, self.free_at[worker])
        seconds = array(
            "d", (self.item_seconds * self.random.uniform(0.5, 1.5) for _ in send.indices)
        )
        ends = list(itertools.accumulate(seconds, initial=start))
        count = min(len(seconds), bisect(ends, start + send.budget))
        self.batches[send.batch] = [worker, seconds, ends, count, 0]
        self.free_at[worker] = ends[count]
        self.timed("planner", self.planner.submitted, send.batch, sent)
        self.at(ends[count] + LATENCY, self.report, send.batch, count, count)

    def recall(self, id):
        if (batch := self.batches.get(id)) and batch[2][batch[3]] > self.now:
            worker, _, ends, count, _ = batch
            batch[3] = end = bisect(ends, self.now)
            if self.free_at[worker] == ends[count]:
                self.free_at[worker] = ends[end]
            self.report(id, max(0, end - 1), end)
            self.at(ends[end] + LATENCY, self.report, id, end, end)

    def report(self, id, done, end):
        if (batch := self.batches.get(id)) and batch[0] in self.lived and batch[3] == end:
            self.counts["useful"] += sum(batch[1][batch[4] : done])
            batch[4] = done
            self.dispatch(
                self.planner.reported,
                id,
                Report(end, done == end, values=[None] * done, seconds=batch[1][:done]),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=10_000)
    parser.add_argument("--workers-per-job", type=int, default=8)
    parser.add_argument("--items", type=int, default=10_000_000)
    parser.add_argument("--item-seconds", type=float, default=4.0)
    given = parser.parse_args()
    simulation = Simulation(given.workers, given.workers_per_job, given.items, given.item_seconds)
    simulation.run()
    counts, cpu, seconds = simulation.counts, simulation.cpu, simulation.now
    rows = {
        "simulated time": f"{seconds / 60:.0f} min",
        "jobs lost": counts["lost"],
        "utilisation of running workers": f"{counts['useful'] / counts['alive']:.1%}",
        "calls to the batch scheduler": f"{counts['calls'] / seconds * 60:.1f} a minute",
        "batches": f"{counts['batches']:,}, of which {counts['recalls']:,} were recalled",
        **{
            f"load on the driver: {what}": f"{used / seconds:.0%}"
            for what, used in sorted(simulation.thread_seconds.items())
        },
        "longest wait for the driver": f"{simulation.longest_wait:.0f} s",
        "planner's CPU (real)": f"{cpu['planner'] / counts['batches'] * 1000:.2f} ms a batch",
        "supervisor's CPU (real)": f"{cpu['supervisor'] / seconds * 1000:.1f} ms a second",
    }
    print(*(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")


if __name__ == "__main__":
    main()
