"""Decide what an attached driver makes of the proxy's messages. No I/O, and no clock."""

from collections.abc import Mapping
from dataclasses import replace

from daskrig._attach.event_proxy import Inspected
from daskrig._events import (
    CallStarted,
    ClusterFailed,
    DaskTasksWaiting,
    Demand,
    Event,
    Notice,
    Scaled,
    Waiting,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
    WorkerStarted,
)
from daskrig._units import count_text

_EMPTY_TICKS = 6  # with work and no worker, before the user is told
_RESTART_TICKS = 40  # the same, if a nanny may be about to bring one back
_SILENT_SECONDS = 20.0


def differences(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str:
    return ", ".join(
        f"{name} {theirs[name]} (the driver has {version})"
        for name, version in ours.items()
        if theirs.get(name, version) != version
    )


class AttachState:
    """Each method returns the events to emit.

    A worker is *unfit* if it can't work for this driver. The driver hears nothing else of it.
    """

    def __init__(self, label: str, versions: Mapping[str, str]) -> None:
        self.label = label  # "cluster at tcp://…"
        self._versions = versions
        self.supervised = False
        self._had_nanny = False
        self._asked: tuple[int, int] | None = None  # what an external cluster was scaled to
        self.end: ClusterFailed | None = None
        self._present = 0  # workers that the scheduler has, fit or not
        self._demands: dict[str, int] = {}  # slots, by dispatcher
        self._awaited = 0
        self._tasks = 0  # sent through the client
        self._empty_ticks = 0
        self._live: dict[str, WorkerReady | None] = {}
        self._unfit: dict[str, str] = {}
        self._scaled: Scaled | None = None
        self._said: set[str] = set()

    @property
    def _has_items(self) -> bool:
        return any(self._demands.values())

    @property
    def refusal(self) -> ClusterFailed | None:
        """Why no work can be done, if that is so."""
        if self._unfit and len(self._unfit) >= self._present and not self._live:
            return ClusterFailed("StartupError", next(iter(self._unfit.values())))
        return self.end

    def from_proxy(self, message: Event | Inspected) -> list[Event]:
        match message:
            case Inspected():
                return self._inspect(message)
            case Scaled() if not self.supervised:
                self._present = message.workers
                return self._rescale()
            case WorkerEnded(worker) if worker not in self._live:
                self._unfit.pop(worker, None)
                return []
            case WorkerEnded(worker):
                del self._live[worker]
            case WorkerStarted() | WorkerReady() | WorkerDraining() | WorkerSampled() if (
                message.worker in self._unfit
            ):
                return []
            case WorkerStarted(worker):
                self._live.setdefault(worker, None)
            case WorkerReady(worker):
                self._live[worker] = message
                self._had_nanny |= message.guarded
            case DaskTasksWaiting(count):
                self._tasks = count
        return [message]

    def from_driver(self, event: Demand | Waiting | CallStarted) -> list[Event]:
        match event:
            case Demand():
                self._demands[event.driver] = event.slots + sum(event.larger.values())
            case Waiting():
                self._awaited = event.workers or 0
            case CallStarted():
                return self._warn_of_missing_nannies()
        return self._rescale()

    def tick(self, silence: float) -> list[Event]:
        """Called twice a second, with the seconds since the proxy was last heard."""
        if refusal := self.refusal:
            # A new event each time: whoever waits ignores the failure that it has seen.
            return [replace(refusal)] if self._has_items or self._awaited else []
        if silence > _SILENT_SECONDS:
            text = f"The scheduler of the {self.label} has not answered for a while. Still waiting."
            return self._once("silent", text)
        self._said.discard("silent")
        may_be_served = self._live or self.supervised or self._asked
        stranded = (self._has_items or self._tasks) and not may_be_served
        self._empty_ticks = self._empty_ticks + 1 if stranded else 0
        if self._empty_ticks != (_RESTART_TICKS if self._had_nanny else _EMPTY_TICKS):
            return []
        if self._present:
            text = (
                f"The workers of the {self.label} don't answer: they are busy, or the "
                "scheduler can't connect to them. Still waiting."
            )
            return [Notice(text)]
        return [Notice(f"The {self.label} has no workers. The work begins when one joins.")]

    def lost(self, advice: str) -> list[Event]:
        message = f"The {self.label} is gone: its scheduler closed the connection. {advice}"
        self.end = ClusterFailed("StartupError", message)
        self._unfit.clear()
        ends = [WorkerEnded(worker, "evicted", "its scheduler is gone") for worker in self._live]
        self._live.clear()
        return [self.end, *ends]

    def detach(self) -> list[Event]:
        return [WorkerEnded(worker, "retired", "the driver detached", ()) for worker in self._live]

    def expect(self, workers: int | tuple[int, int]) -> list[Event]:
        """Note how many workers an external cluster has been asked for."""
        self._asked = workers if isinstance(workers, tuple) else (workers, workers)
        return self._rescale()

    def _rescale(self) -> list[Event]:
        """No supervisor says how many workers an external cluster is to have, so estimate it."""
        if self.supervised:
            return []
        usable = max(0, self._present - len(self._unfit))
        low, high = self._asked or (0, usable)
        wanted = max(low, min(high, max(usable, self._awaited, int(self._has_items))))
        reason = "" if self._present or self._asked else "the cluster has no workers"
        before = self._scaled
        self._scaled = Scaled(wanted, reason)
        return [] if before == self._scaled else [self._scaled]

    def _inspect(self, worker: Inspected) -> list[Event]:
        different = differences(worker.versions, self._versions)
        # Functions travel as bytecode, which changes with Python's minor version.
        if different.startswith("Python"):
            problem = f"it has {different}. Run the driver with the workers' version of Python"
        elif worker.problem:
            has = f" It has {different}." if different else ""
            problem = f"{worker.problem}.{has} Mend that, and restart the worker"
        else:
            return self.compare("Workers", worker.versions)
        text = f"Worker {worker.worker} of the {self.label} can't work for this driver: {problem}."
        self._unfit[worker.worker] = text
        told = [] if self.refusal else self._once(problem, f"{text} It is left out.")
        return [*told, *self._rescale()]

    def compare(self, who: str, versions: Mapping[str, str]) -> list[Event]:
        if not (different := differences(versions, self._versions)):
            return []
        verb = "have" if who == "Workers" else "has"
        text = (
            f"{who} of the {self.label} {verb} {different}. If work fails or stalls, install the "
            "same versions here."
        )
        return self._once(different, text)

    def _warn_of_missing_nannies(self) -> list[Event]:
        bare = sum(1 for ready in self._live.values() if ready and not ready.guarded)
        if not bare:
            return []
        text = (
            f"The {self.label} has {count_text(bare, 'worker')} with no nanny. There, daskrig "
            "can't stop an item, enforce a memory limit, explain a crash or replace a worker."
        )
        return self._once("no nanny", text)

    def _once(self, topic: str, text: str) -> list[Event]:
        if topic in self._said:
            return []
        self._said.add(topic)
        return [Notice(text)]
