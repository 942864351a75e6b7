"""Follow a driver's plan on one worker: run its steps, and send its output.

A worker has one agent for the driver that started it, and one for each attached script.
"""

import asyncio
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from distributed import Worker, WorkerPlugin

from daskrig._dask import internals
from daskrig._errors import SetupError
from daskrig._forwarding import capture
from daskrig._forwarding.sender import OutputSender
from daskrig._setup import preloads
from daskrig._setup.protocol import (
    OPERATION,
    OWNER,
    PLAN_IS_READY,
    PlanStep,
    SetupPlan,
    StepFailed,
    StepProgress,
    terminal,
)
from daskrig._setup.task_gate import gate_of
from daskrig._snapshot.worker import modules
from daskrig._worker import batch, runner
from daskrig._worker.marker import DRAINING, STALE, STEPS

if TYPE_CHECKING:
    from daskrig._setup.context import StepContext

_ANSWER_SECONDS = 5.0
_CLOSE_SECONDS = 8.0


class AttachedSetup(WorkerPlugin):
    """Starts an agent on a worker that is already running, or that somebody else starts."""

    def __init__(self, driver: str) -> None:
        self._driver = driver

    async def setup(self, worker: Worker) -> None:
        self._agent = Agent(worker, self._driver)
        await self._agent.follow()

    async def teardown(self, worker: Worker) -> None:
        await self._agent.close()


class StartupSetup(WorkerPlugin):
    """Sets up a worker that daskrig starts, before it registers."""

    name = "daskrig-setup"
    failure = ""

    async def setup(self, worker: Worker) -> None:
        self._agent = agent = Agent(worker, OWNER)
        agent.stays = False
        await internals.wait_for_event(worker, PLAN_IS_READY)
        await agent.follow()
        await agent.settled.wait()
        self.failure = agent.failure
        agent.stays = True
        if self.failure:
            raise SetupError(self.failure)

    async def teardown(self, worker: Worker) -> None:
        await self._agent.close()


class Agent:
    """Runs one driver's steps on one worker.

    Every method runs on the worker's event loop. Steps run on another thread, so that heartbeats go
    on. `run` puts a step on that thread.
    """

    def __init__(
        self, worker: Worker, driver: str, run: Callable[[Callable[[], None]], None] | None = None
    ) -> None:
        self.name = str(worker.name).rpartition("://")[2]
        self.preloads = preloads.Preloads()
        self.output: OutputSender | None = None
        self.settled = asyncio.Event()  # no step is still to run
        self.failure = ""
        # False while the worker has not registered: then a failed step ends it.
        self.stays = True
        self._worker = worker
        self._driver = driver
        self._run = run or self._run_in_pool
        self._attached = driver != OWNER
        self._id = f"{self.name}#{worker.id}" if self._attached else self.name
        self._plan: SetupPlan | None = None
        self._versions: dict[str, int] = {}  # of the steps that have run
        self._context: StepContext | None = None
        self._catching_up: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._gate = gate_of(worker)
        self._gate.agents[driver] = self
        self._registry = preloads.of_attached if self._attached else preloads.of_owners

    async def follow(self) -> None:
        address = self._worker.contact_address or self._worker.address
        if plan := await self._ask("follow", address=address, worker=self._id):
            self.hear(plan)
        else:  # the driver has just left
            await self.close()

    @property
    def refusal(self) -> str:
        return self.failure or (self._plan.refusal if self._plan else "")

    def hear(self, pickled: bytes) -> None:
        """Take a new plan, and start on whatever it adds."""
        whole: SetupPlan = pickle.loads(pickled)
        plan = whole.for_worker(self.name)
        before = self._plan
        # A plan comes as the reply to `follow` and on the stream, so an old one may come last.
        if self._closing or (before and before.revision >= plan.revision):
            return
        self._plan = plan
        if before is None:
            self._registry.append(self.preloads)
            self._follow_imports(plan.import_path)
            if not plan.is_home():  # there, output is already where it should be
                self.output = OutputSender(self._post, self._attached, plan.terminal == terminal())
        elif before.attempt != plan.attempt:
            self.failure = ""
        if self.output:
            self.output.outbox.set_levels(plan.levels)
        if self.refusal or all(step.key in self._versions for step in plan.steps):
            self.settled.set()
        else:
            self.settled.clear()
        is_news = not before or (before.attempt, before.steps) != (plan.attempt, plan.steps)
        # With steps only for other pools too, since the driver waits for every worker's answer.
        if whole.steps and is_news and not self._catching_up:
            self._catching_up = asyncio.create_task(self._catch_up())

    def watch_plan(self) -> Callable[[], bool]:
        """Return a test of whether a task that may begin now would still be let in."""
        plan = self._plan
        return lambda: self._plan is plan and not self.failure and not self._closing

    async def send_output(self) -> None:
        if self.output:
            await self.output.send()

    async def close(self) -> None:
        """Undo the steps. One that is still running is left to finish first, unawaited."""
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        await asyncio.wait([self._closing], timeout=0.1 if self._catching_up else _CLOSE_SECONDS)

    async def _close(self) -> None:
        self.failure = self.failure or "The script that sent this task has detached."
        self.settled.set()
        if self._gate.agents.get(self._driver) is self:
            del self._gate.agents[self._driver]
        if self.preloads in self._registry:
            self._registry.remove(self.preloads)
        if self.output:
            self.output.close()
        if self._catching_up:
            await asyncio.wait([self._catching_up])
        if self._context:
            await self._off_loop(self._context.close)

    def _follow_imports(self, folders: tuple[str, ...]) -> None:
        """Dask unpickles a task as it arrives, so a script's modules must be in reach before."""
        if folders and batch.guard and batch.guard.follows_driver:
            modules.follow(folders)
            is_edited = modules.current.is_outdated() or modules.has_rebuilt_extension()
            if is_edited or modules.is_shadowed(folders):
                header = batch.guard.marker.header
                header[DRAINING] = header[DRAINING] or STALE
                internals.pause(self._worker)

    async def _catch_up(self) -> None:
        """Run steps until none is due. The plan may change at every `await`, so it is read anew."""
        try:
            reported = None
            while (plan := self._plan) and not self.refusal:
                if due := [s for s in plan.steps if self._versions.get(s.key) != s.version]:
                    await self._apply(plan, due[0])
                    reported = None
                elif reported != plan.attempt:
                    reported = plan.attempt
                    await self.send_output()
                    await self._post(StepProgress(plan.attempt, None))
                else:
                    break
        finally:
            self._catching_up = None
            self.settled.set()

    async def _apply(self, plan: SetupPlan, step: PlanStep) -> None:
        from daskrig._setup.context import StepContext

        self._context = context = self._context or StepContext(
            self._worker, self.preloads, self._ask, plan.run, plan.is_home(), self._attached
        )
        await self._post(StepProgress(plan.attempt, step.key))
        with _counted_as_step():
            problem = await self._off_loop(partial(context.apply, step.key))
        await self.send_output()
        if not problem:
            self._versions[step.key] = step.version
        # If the user has called `setup` again meanwhile, this failure is no longer news.
        elif not self._closing and self._plan and self._plan.attempt == plan.attempt:
            self.failure = (
                f"The setup step {step.label} failed on worker {self.name} "
                f"({os.uname().nodename}). Correct it, or leave it out:\n{problem}"
            )
            await self._post(StepFailed(plan.attempt, step.key, self.failure, self.stays))

    async def _off_loop(self, fn: Callable[[], Any]) -> Any:
        """Run `fn` on a step's thread, where it sees what a task of this driver would."""
        done: Future[Any] = Future()

        def run() -> None:
            self._gate.enter(self)
            try:
                with internals.acting_as(self._worker):
                    done.set_result(fn())
            except BaseException as error:
                done.set_exception(RuntimeError(repr(error)))
            finally:
                capture.end_task()

        self._run(partial(Context().run, run))
        return await asyncio.wrap_future(done)

    def _run_in_pool(self, job: Callable[[], None]) -> None:
        # Tasks get a step's own thread where they can: SQLite, for one, insists on that.
        if runner.has_free_thread(self._worker):
            with suppress(RuntimeError):  # the pool has been shut down
                self._worker.executor.submit(job)
                return
        threading.Thread(target=job, name="daskrig-setup", daemon=True).start()

    async def _post(self, message: object) -> None:
        # A scheduler that is slow to answer still gets the message, but must not hold up work.
        asking = asyncio.ensure_future(
            self._ask("post", worker=self._id, message=pickle.dumps(message))
        )
        asking.add_done_callback(lambda _: asking.cancelled() or asking.exception())
        await asyncio.wait([asking], timeout=_ANSWER_SECONDS if type(message) is list else None)

    async def _ask(self, request: str, **details: Any) -> Any:
        ask = internals.operation(self._worker, OPERATION)
        return await ask(driver=self._driver, request=request, **details)


@contextmanager
def _counted_as_step() -> Iterator[None]:
    """Tell the launcher that a step is running, which is neither idleness nor lifetime."""
    header = batch.guard.marker.header if batch.guard else None
    if header:
        header[STEPS] += 1
    try:
        yield
    finally:
        if header:
            header[STEPS] -= 1
