"""The parent of every worker that daskrig starts.

It imports Dask once and forks workers from itself, so it must stay single-threaded, with no
event loop. It replaces workers that end, tells the driver why they did, and dies with the driver.
"""

import dataclasses
import gc
import math
import os
import random
import select
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection

import dask.config
import tornado.platform.asyncio  # noqa: F401  Or each worker would import it for itself.

from daskrig._dask import internals, versions
from daskrig._events import WALLTIME_ENDED, Cause, Event, WorkerDraining, WorkerReady, WorkerStarted
from daskrig._system import processes
from daskrig._worker import node_folder, protocol
from daskrig._worker.child import WorkerSettings
from daskrig._worker.fork import WorkerProcess, fork_worker
from daskrig._worker.marker import (
    ASKED,
    DRAINING,
    FULL,
    SAVE_SECONDS,
    STALE,
    STEPS,
    STOP_AT,
    TERMINATED,
)
from daskrig._worker.output import Pipes

_TICK = 0.05  # between two looks at a worker that has work, or lately had
_LATELY_SECONDS = 1.5  # longer than a worker may start tasks without saying so: see `rest.py`
_IDLE_TICK = 1.0
_IDLE_SAMPLE_SECONDS = 10.0
_MOST_KILLS_WHILE_STARTING = 20
_LAST_SECONDS = 2.0  # before a job's end, to report what was still running
_STOP_SECONDS = 10.0  # for a stopping worker to close what its setup opened
_BUSY_STOP_SECONDS = 0.3  # for a worker that is running an item to begin to stop


@dataclass
class _Job:
    name: str
    memory: int
    deadline: float | None = None
    margin: float = 0.0
    leaving: tuple[Cause, str] | None = None  # set once its workers are not to be replaced
    done: protocol.JobDone | None = None
    false_starts: int = 0  # workers in a row that died before they were ready
    unfilled: int = 0  # workers that the system refused to start, and that are tried again
    refusal: str = ""
    numbers: Iterator[int] = field(default_factory=lambda: count(1))  # for its workers' names

    @property
    def last_seconds(self) -> float:
        return min(_LAST_SECONDS, self.margin / 2)


@dataclass
class _Worker:
    process: WorkerProcess
    job: _Job
    place: int  # which of the machine's GPUs are its own
    ready: bool = False
    closing: bool = False  # it has said that it is ending in good order
    replaced: bool = False
    expires: float | None = None  # when its lifetime ends
    kill_at: float | None = None
    leaving: tuple[Cause, str] | None = None
    active: float = field(default_factory=time.monotonic)  # when it was last known not to be idle
    checked: float = 0.0
    sampled: float = 0.0


class Launcher:
    """Serves one batch job, or with `local` any number of jobs for its parent, the driver."""

    def __init__(self, driver: Connection, local: bool) -> None:
        self._driver: Connection | None = driver
        self._local = local
        self._parent = os.getppid()
        self._jobs: dict[str, _Job] = {}
        self._workers: dict[int, _Worker] = {}
        self._settings: protocol.Configure | None = None
        self._scratch = ""
        self._signal: int | None = None
        self._stopping = False
        self._status = 0
        self._next_sample = 0.0
        self._next_check = 0.0
        self._next_idle_check = 0.0
        self._sources = selectors.PollSelector()  # It has no file that a fork would share.

    def run(self) -> int:
        """Return the exit status."""
        processes.adopt_orphans()
        versions.read_versions_quickly()
        internals.get_versions()  # Dask caches them, so that forked workers need not read the disk
        # A signal writes to this socket, so that a worker's death ends the wait at once.
        wakeup, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: setattr(self, "_signal", number))
        assert self._driver is not None
        self._sources.register(wakeup, selectors.EVENT_READ, lambda: wakeup.recv(4096))
        self._sources.register(self._driver, selectors.EVENT_READ, self._read_order)
        try:
            while self._workers or not self._stopping:
                for source, _ in self._sources.select(self._next_check - time.monotonic()):
                    source.data()
                    self._next_check = min(self._next_check, time.monotonic() + _TICK)
                self._notice_the_end()
                self._reap()
                if (now := time.monotonic()) >= self._next_check:
                    self._check_limits(now)
                    self._send_samples(now)
        finally:
            self._clean_up()
        return self._status

    def _read_order(self) -> None:
        assert self._driver is not None
        try:
            order = self._driver.recv()
        except (EOFError, OSError):
            self._lose_driver()
            return
        match order:
            case protocol.Configure():
                self._configure(order)
            case protocol.StartJob(name, workers, memory) if not self._stopping:
                self._jobs[name] = job = _Job(name, memory)
                for _ in range(workers):
                    self._start(job)
                self._end_if_empty(job)
            case protocol.SetDeadline(name, seconds_left) if name in self._jobs:
                job = self._jobs[name]
                job.deadline = time.monotonic() + seconds_left
                job.margin = job.margin or protocol.drain_margin(seconds_left)
                for worker in self._workers_of(job):
                    self._show_deadline(worker)
            case protocol.Preempted(name, seconds_left) if name in self._jobs:
                job = self._jobs[name]
                why: tuple[Cause, str] = ("evicted", "its job was pre-empted")
                job.leaving = why
                for worker in self._workers_of(job):
                    self._evict(worker, why, seconds_left - _LAST_SECONDS)
            case protocol.RetireJob(name) if name in self._jobs:
                self._retire(self._jobs[name], "retired", "no longer needed")
            case protocol.Recycle(name, reason, now):
                for worker in self._workers.values():
                    if worker.process.name == name and now:
                        worker.process.monitor.kill("recycled", reason)
                    elif worker.process.name == name:
                        self._drain(worker, "recycled", reason)
            case protocol.Stop():
                self._stop()

    def _configure(self, settings: protocol.Configure) -> None:
        self._settings = settings
        dask.config.update(dask.config.config, settings.dask)
        with suppress(OSError):
            os.chdir(settings.folder)
        sys.path[:0] = [folder for folder in settings.import_path if folder not in sys.path]
        if parent := os.environ.get("DASKRIG_JOB_SCRATCH") or settings.scratch:
            os.makedirs(parent, exist_ok=True)
        self._scratch = tempfile.mkdtemp(prefix="daskrig-", dir=parent)
        gc.freeze()  # so that collections in the workers don't copy the pages that they share

    def _start(self, job: _Job, place: int | None = None) -> None:
        assert self._settings is not None
        if place is None:
            taken = {worker.place for worker in self._workers.values()}
            place = next(number for number in count() if number not in taken)
        processes.allow_open_files(256 + 7 * len(self._workers))
        name = f"{job.name}.{next(job.numbers)}"
        own = WorkerSettings(name, job.memory, os.path.join(self._scratch, name))
        inherited: list[Connection | Pipes] = [
            *filter(None, [self._driver]),
            *(w.process.pipe for w in self._workers.values()),
            *(w.process.output for w in self._workers.values()),
        ]
        try:
            process = fork_worker(self._settings, own, place, inherited)
        except OSError as error:  # It has run out of processes, memory or disk, perhaps for now.
            job.unfilled += 1
            job.refusal = f"The system refused to start a worker: {error}."
            return
        self._workers[process.pid] = worker = _Worker(process, job, place)
        self._sources.register(process.pipe, selectors.EVENT_READ, lambda: self._listen(worker))
        for fd in process.output.descriptors:
            self._sources.register(fd, selectors.EVENT_READ, process.output.move)
        self._show_deadline(worker)
        self._report(WorkerStarted(name, job.name, socket.gethostname(), process.pid))

    def _workers_of(self, job: _Job) -> list[_Worker]:
        return [worker for worker in self._workers.values() if worker.job is job]

    def _show_deadline(self, worker: _Worker) -> None:
        """`time_left` reaches 0 a little before the kill, so that a `Requeue` still gets home."""
        job = worker.job
        if job.deadline and worker.kill_at is None:
            worker.process.monitor.marker.header[STOP_AT] = job.deadline - 2 * job.last_seconds

    def _evict(self, worker: _Worker, why: tuple[Cause, str], seconds: float) -> None:
        """Kill it in so many seconds, unless it has left."""
        self._drain(worker, *why)
        worker.leaving = why
        worker.kill_at = min(worker.kill_at or math.inf, time.monotonic() + seconds)
        header = worker.process.monitor.marker.header
        header[STOP_AT] = min(header[STOP_AT] or math.inf, worker.kill_at - _LAST_SECONDS)

    def _listen(self, worker: _Worker) -> None:
        """Take one message from a worker: see `child.serve`."""
        worker.active = time.monotonic()
        match worker.process.receive():
            case None:
                self._sources.unregister(worker.process.pipe)
                worker.process.pipe.close()
            case ("ready", address):
                self._welcome(worker, address)
            case ("idle",):
                self._replace(worker)
            case ("closing",):
                worker.closing = True
                worker.leaving = worker.leaving or ("lost", "Dask closed it")
                worker.kill_at = time.monotonic() + _STOP_SECONDS
            case ("failed", problem, in_setup):
                worker.leaving = ("setup", problem)
                worker.kill_at = time.monotonic() + _STOP_SECONDS
                self._give_up(worker.job, problem, in_setup)

    def _welcome(self, worker: _Worker, address: str) -> None:
        assert self._settings is not None
        job = worker.job
        # It may have started between two looks, and must not count as ready if it can't fit.
        worker.process.monitor.check()
        if worker.process.monitor.is_killed:
            return
        worker.ready = True
        job.false_starts = 0
        if lifetime := self._settings.lifetime:
            # Staggered, so that the workers are not all replaced at once.
            worker.expires = time.monotonic() + lifetime * random.uniform(1, 1.25)
        if not worker.leaving:  # It may have been told to go while it started.
            who = (worker.process.name, address, socket.gethostname(), worker.process.pid)
            self._report(WorkerReady(*who, self._settings.threads, job.memory, job=job.name))

    def _notice_the_end(self) -> None:
        """Act on the driver's death, or on a signal. A handler only notes its signal, for this."""
        # Processes that the driver forked keep its end of our socket open after it dies.
        if self._local and self._driver and os.getppid() != self._parent:
            self._lose_driver()
        if self._signal and not self._stopping:
            self._stopping = True
            self._status = 128 + self._signal
            reason = f"its job was ended with {signal.Signals(self._signal).name}"
            for job in self._jobs.values():
                job.leaving = ("evicted", reason)
            for worker in self._workers.values():
                monitor = worker.process.monitor
                self._report(monitor.sample())  # what it runs, and in how much
                if self._signal == signal.SIGTERM and monitor.marker.is_watching_time():
                    monitor.marker.note_sigterm()
                    self._evict(worker, ("evicted", reason), SAVE_SECONDS)
                else:
                    monitor.kill("evicted", reason)

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if worker := self._workers.get(pid):
                self._handle_exit(
                    worker, os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
                )

    def _handle_exit(self, worker: _Worker, exit_code: int, cpu_seconds: float) -> None:
        """Tell the driver why a worker ended, and replace it unless its job is leaving."""
        process = worker.process
        job = worker.job
        # Its last messages may be unread. None may start a replacement before its end is reported.
        replaced = worker.replaced
        worker.replaced = True
        while not process.pipe.closed and process.pipe.poll():
            self._listen(worker)
        worker.replaced = replaced
        if not process.pipe.closed:  # A child of its own still has the other end.
            self._sources.unregister(process.pipe)
        for fd in process.output.descriptors:
            self._sources.unregister(fd)
        del self._workers[process.pid]
        ended = process.monitor.ended(exit_code, cpu_seconds)
        if (last_words := process.output.last_words()) and ended.running:
            ended = dataclasses.replace(ended, stack=f"{ended.stack}\n{last_words}".lstrip())
        process.close()
        if ended.cause == "killed" and not self._local:
            time.sleep(0.2)  # a scheduler that ends a job signals its processes one by one
            self._notice_the_end()
        if self._signal and job.leaving:
            ended = dataclasses.replace(ended, cause=job.leaving[0], detail=job.leaving[1])
        elif worker.leaving and (worker.closing or not worker.ready):
            ended = dataclasses.replace(ended, cause=worker.leaving[0], detail=worker.leaving[1])
        elif not worker.ready:
            job.false_starts += 1
            if ended.cause != "killed" or job.false_starts > _MOST_KILLS_WHILE_STARTING:
                what = "ran out of memory" if ended.cause == "memory" else "died"
                self._give_up(
                    job, f"A worker {what} while starting: {ended.detail}.\n{process.log_tail()}"
                )
        # Only the scheduler knows why it signalled a job, so the driver asks it for the cause.
        if self._local or not self._signal:
            self._report(ended)
        self._replace(worker)
        self._end_if_empty(job)

    def _end_if_empty(self, job: _Job) -> None:
        if not self._workers_of(job):
            if job.unfilled and not job.leaving:
                self._give_up(job, job.refusal)
            del self._jobs[job.name]
            self._report(job.done or protocol.JobDone(job.name, evicted=self._signal is not None))
            self._stopping = self._stopping or not self._local

    def _replace(self, worker: _Worker) -> None:
        if not worker.replaced and not worker.job.leaving:
            worker.replaced = True
            self._start(worker.job, worker.place)

    def _check_limits(self, now: float) -> None:
        """Enforce timeouts, memory, lifetimes and walltimes."""
        checks_idle = now >= self._next_idle_check
        if checks_idle:
            self._next_idle_check = now + _IDLE_TICK
        self._next_check = self._next_idle_check
        for job in self._jobs.values():
            if job.deadline and now > job.deadline - job.margin:
                self._retire(job, "retired", "its job's walltime is nearly over")
        for worker in self._workers.values():
            monitor = worker.process.monitor
            job = worker.job
            if worker.leaving or job.leaving or not monitor.is_idle():
                worker.active = now
            if now - worker.active < _LATELY_SECONDS:
                self._next_check = now + _TICK
            elif not checks_idle:
                continue
            passed = min(now - worker.checked, _IDLE_TICK)
            worker.checked = now
            monitor.check()
            worker.process.output.log_unfinished_lines()
            if worker.expires and monitor.marker.header[STEPS]:
                worker.expires += passed  # or a slow step would never be followed by an item
            if job.deadline and now > job.deadline - job.last_seconds:
                monitor.kill("walltime", WALLTIME_ENDED)
            elif worker.kill_at and (now > worker.kill_at or monitor.marker.only_withholds()):
                monitor.kill(*(worker.leaving or ("retired", "")))
            elif monitor.marker.header[DRAINING] == TERMINATED and not worker.kill_at:
                self._evict(worker, ("killed", "signal 15 (SIGTERM)"), SAVE_SECONDS)
            elif monitor.marker.header[DRAINING] == FULL:
                self._drain(worker, "recycled", "memory that items left behind was filling it")
            elif monitor.marker.header[DRAINING] == STALE:
                self._drain(worker, "recycled", "a module that it had imported has changed")
            elif worker.expires and now > worker.expires:
                self._drain(worker, "recycled", "its lifetime ended")

    def _send_samples(self, now: float) -> None:
        if self._settings and self._driver and now >= self._next_sample:
            self._next_sample = now + self._settings.sample_seconds
            for job in self._jobs.values():
                if job.unfilled and not job.leaving:
                    job.unfilled -= 1
                    self._start(job)
            for worker in self._workers.values():
                has_news = worker.active >= worker.sampled
                is_due = has_news or now - worker.sampled > _IDLE_SAMPLE_SECONDS
                # A suspended driver must not block us: limits are still to be enforced.
                if is_due and select.select([], [self._driver], [], 0)[1]:
                    worker.sampled = now
                    self._report(worker.process.monitor.sample())

    def _drain(self, worker: _Worker, cause: Cause, reason: str) -> None:
        """Let a worker finish its items and end. One that is still starting is killed."""
        if worker.leaving:
            return
        worker.leaving = (cause, reason)
        if not worker.ready:
            worker.process.monitor.kill(cause, reason)
            return
        worker.process.monitor.marker.header[DRAINING] = ASKED
        worker.process.send("drain")
        self._report(WorkerDraining(worker.process.name, reason))

    def _retire(self, job: _Job, cause: Cause, reason: str) -> None:
        job.leaving = job.leaving or (cause, reason)
        for worker in self._workers_of(job):
            self._drain(worker, cause, reason)

    def _give_up(self, job: _Job, problem: str, in_setup: bool = False) -> None:
        with suppress(OSError):  # the log's disk may be full
            print(problem, file=sys.stderr, flush=True)
        job.done = job.done or protocol.JobDone(job.name, problem, in_setup)
        self._status = 0 if self._local else 1
        self._retire(job, "retired", "another worker of its job could not start")

    def _stop(self) -> None:
        self._stopping = True
        for job in self._jobs.values():
            job.leaving = ("retired", "the cluster closed")
        for worker in self._workers.values():
            worker.leaving = worker.leaving or ("retired", "the cluster closed")
            worker.process.monitor.marker.header[DRAINING] = ASKED
            worker.process.send("stop")
            patience = _BUSY_STOP_SECONDS if worker.process.monitor.marker.running() else 2.0
            if worker.ready and not worker.closing:
                worker.kill_at = min(worker.kill_at or math.inf, time.monotonic() + patience)
            worker.kill_at = worker.kill_at or time.monotonic()

    def _lose_driver(self) -> None:
        if self._driver is not None:
            self._sources.unregister(self._driver)
        self._driver = None
        self._stop()

    def _report(self, event: Event) -> None:
        if self._driver is not None:
            with suppress(OSError):  # reading will notice
                self._driver.send(event)

    def _clean_up(self) -> None:
        if self._driver is not None and not self._local:
            # The process that holds the connection exits once it has passed on our last words.
            with suppress(OSError, EOFError):
                self._driver.send_bytes(b"")
                while self._driver.poll(5):
                    self._driver.recv_bytes()
        for pid in processes.descendants(os.getpid()):
            processes.send_signal(pid, signal.SIGKILL)
        leftovers = self._settings.leftovers if self._settings and self._driver is None else ()
        for folder in filter(None, [self._scratch, *leftovers]):
            shutil.rmtree(folder, ignore_errors=True)
        if self._scratch:
            node_folder.sweep(node_folder.parent_for(self._scratch))
