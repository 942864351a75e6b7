"""What a driver and its workers tell each other about setup and output, through the scheduler."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from daskrig._events import pool_of

OWNER = "owner"  # in place of an id, for the driver that started the workers
OPERATION = "daskrig-setup-request"  # the scheduler's handler
PLAN_CHANGED = "daskrig-plan-changed"  # the workers' handler
TAG = "daskrig"  # the annotation that says which attached script a task is from
PLAN_IS_READY = "daskrig-plan-is-ready"  # a Dask event
PIECE_BYTES = 16 * 2**20


def name_in(worker: str) -> str:
    """Dask's own workers keep their names when they restart, so an agent adds `#` and an id."""
    return worker.rpartition("#")[0] or worker


def terminal() -> object:
    """Equal for two processes that print to the same place."""
    with suppress(OSError):
        return os.uname().nodename, [(s.st_dev, s.st_ino) for s in map(os.fstat, (1, 2))]
    return os.getpid()


class PlanStep(NamedTuple):
    """One step. The scheduler keeps its pickled action under `key`."""

    key: str
    label: str
    version: int = 0  # rises when a secret is renewed
    pool: str | None = None  # whose `setup` it is from; None if it is for all workers


class SetupPlan(NamedTuple):
    """All that a driver wants of its workers. Each replaces the one before."""

    run: str
    home: tuple[str, int]  # the driver's host and process
    terminal: object = None  # as `terminal()` in the driver
    import_path: tuple[str, ...] = ()  # an attached script's
    revision: int = 0
    attempt: int = 0  # rises with each call of `Cluster.setup`
    steps: tuple[PlanStep, ...] = ()
    refusal: str = ""  # why no task may run
    levels: Mapping[str, int] = {}  # of loggers; "" is the root
    separate: frozenset[str] = frozenset()  # pools with a `setup` in place of the cluster's

    def is_home(self) -> bool:
        """Whether this process is the driver's own."""
        return self.home == (os.uname().nodename, os.getpid())

    def for_worker(self, name: str) -> "SetupPlan":
        pool = pool_of(name) if pool_of(name) in self.separate else ""
        return self._replace(steps=tuple(step for step in self.steps if step.pool in (pool, None)))


class StepProgress(NamedTuple):
    """A worker has passed the step that it last began, if any, and begins `step`."""

    attempt: int
    step: str | None  # None: it has passed them all


class StepFailed(NamedTuple):
    attempt: int
    step: str
    message: str
    stays: bool  # the worker lives on, and refuses tasks
