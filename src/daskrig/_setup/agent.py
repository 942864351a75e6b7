"""Follow a driver's plan on one worker: run its steps, hold its tasks back, and send its output.

A worker has one agent for the driver that started it, and one for each attached script.
"""

import asyncio
import os
import pickle
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from distributed import Worker, WorkerPlugin

from daskrig._dask import internals
from daskrig._errors import SetupError
from daskrig._forwarding import capture
from daskrig._setup.protocol import (
    OPERATION,
    OWNER,
    PIECE_BYTES,
    PLAN_CHANGED,
    PLAN_IS_READY,
    TAG,
    Failed,
    Plan,
    PlanStep,
    Progress,
    terminal,
)
from daskrig._snapshot import modules
from daskrig._steps import preloads
from daskrig._worker import batch, runner
from daskrig._worker.marker import DRAINING, STALE, STEPS

if TYPE_CHECKING:
    from daskrig._setup.context import StepContext

_SEND_SECONDS = 0.1  # between two posts of output, while a task runs
_ANSWER_SECONDS = 5.0
_CLOSE_SECONDS = 8.0

Runner = Callable[[Callable[[], None]], object]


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

    Every method runs on the worker's event loop, except `_fetch`. Steps run on another thread, so
    that heartbeats go on.
    """

    def __init__(self, worker: Worker, driver: str, run: Runner | None = None) -> None:
        self.preloads = preloads.Preloads()
        self.outbox: capture.Outbox | None = None
        self.settled = asyncio.Event()  # no step is still to run
        self.failure = ""
        # False while the worker has not registered: then a failed step ends it.
        self.stays = True
        self._worker = worker
        self._driver = driver
        self._run = run or self._run_in_pool
        self.name = str(worker.name).rpartition("://")[2]
        self._id = self.name if driver == OWNER else f"{self.name}#{worker.id}"
        self._loop = asyncio.get_running_loop()
        self._plan: Plan | None = None
        self._versions: dict[str, int] = {}  # of the steps that have run
        self._context: StepContext | None = None
        self._catching_up: asyncio.Task[None] | None = None
        self._sender: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._written = asyncio.Event()
        self._sending = asyncio.Lock()
        self._output_posts = 0
        self._gate = _gate_of(worker)
        self._gate.agents[driver] = self
        self._registry = preloads.of_owners if driver == OWNER else preloads.of_attached

    async def follow(self) -> None:
        plan = await self._ask(
            "follow", address=self._worker.contact_address or self._worker.address, worker=self._id
        )
        if plan:
            self.hear(plan)
        else:  # the driver has just left
            await self.close()

    @property
    def refusal(self) -> str:
        return self.failure or (self._plan.refusal if self._plan else "")

    def hear(self, pickled: bytes) -> None:
        """Take a new plan, and start on whatever it adds."""
        whole: Plan = pickle.loads(pickled)
        plan = whole.for_worker(self.name)
        before = self._plan
        # A plan comes as the reply to `follow` and on the stream, so an old one may come last.
        if self._closing or (before and before.revision >= plan.revision):
            return
        self._plan = plan
        if before is None:
            self._registry.append(self.preloads)
            self._follow_imports(plan.import_path)
            if not self._is_in_driver():  # there, output is already where it should be
                wake = partial(self._loop.call_soon_threadsafe, self._written.set)
                self.outbox = capture.Outbox(
                    wake, self._driver != OWNER, plan.terminal == terminal()
                )
                self._sender = asyncio.create_task(self._keep_sending())
        elif before.attempt != plan.attempt:
            self.failure = ""
        if self.outbox:
            self.outbox.set_levels(plan.levels)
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

    def watch_output(self) -> Callable[[], bool]:
        """Return a test, for the task's context, of whether there has been output since now."""
        posts = self._output_posts

        def has_output() -> bool:
            capture.end_task()
            return bool(self.outbox and self.outbox.has_output) or self._output_posts != posts

        return has_output

    async def send_output(self) -> None:
        # Wait for a post that is under way too, or a task's result could overtake its output.
        if self.outbox and (self.outbox.has_output or self._sending.locked()):
            async with self._sending:
                self._output_posts += 1  # first, since `watch_output` looks from another thread
                if entries := self.outbox.take():
                    await self._post(entries)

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
        if self._sender:
            self._sender.cancel()
        if self.outbox:
            self.outbox.close()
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
                    await self._post(Progress(plan.attempt, None))
                else:
                    break
        finally:
            self._catching_up = None
            self.settled.set()

    async def _apply(self, plan: Plan, step: PlanStep) -> None:
        from daskrig._setup.context import StepContext

        if self._context is None:
            in_driver = self._is_in_driver()
            attached = self._driver != OWNER
            self._context = StepContext(
                self._worker, self.preloads, self._fetch, plan.run, in_driver, attached
            )
        context = self._context
        await self._post(Progress(plan.attempt, step.key))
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
            await self._post(Failed(plan.attempt, step.key, self.failure, self.stays))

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

    def _fetch(self, key: str) -> Iterator[bytes]:
        """For the step's thread."""
        number = 0
        piece = b""
        while number == 0 or len(piece) == PIECE_BYTES:
            asking = self._ask("fetch", key=key, number=number)
            piece = asyncio.run_coroutine_threadsafe(asking, self._loop).result() or b""
            number += 1
            yield piece

    async def _keep_sending(self) -> None:
        while True:
            await self._written.wait()
            self._written.clear()
            await self.send_output()
            await asyncio.sleep(_SEND_SECONDS)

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

    def _is_in_driver(self) -> bool:
        return self._plan is not None and self._plan.home == (os.uname().nodename, os.getpid())


class _TaskGate:
    """Every task passes it. A worker keeps its gate, because news may still be on the way."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.agents: dict[str, Agent] = {}

    def __call__(self, driver: str, plan: bytes) -> None:
        if agent := self.agents.get(driver):
            agent.hear(plan)

    def enter(self, attached: Agent | None) -> list[Agent]:
        """Show the current context what belongs to this script, and to the workers' owner."""
        agents = list(dict.fromkeys(filter(None, [attached, self.agents.get(OWNER)])))
        preloads.visible.set([agent.preloads for agent in agents])
        capture.begin_task(agents[0].outbox if agents else None)
        return agents

    @asynccontextmanager
    async def admit(self, annotations: Mapping[str, Any]) -> AsyncIterator[None]:
        agents = self.enter(self.agents.get(annotations.get(TAG, "")))
        while waiting := [agent for agent in agents if not agent.settled.is_set()]:
            await waiting[0].settled.wait()
        if internals.is_closing(self._worker):
            # Its setup is being undone. The task is lost with the worker, and runs elsewhere.
            await asyncio.Event().wait()
        for agent in agents:
            if agent.refusal:
                raise SetupError(agent.refusal)
        if agents:
            self.enter(agents[0])  # it may have had no outbox yet
            plans = [agent.watch_plan() for agent in agents]
            runner.admission.set(
                runner.Admission(
                    lambda: not all(same() for same in plans), agents[0].watch_output()
                )
            )
        yield
        capture.end_task()
        if agents:  # before the result, so that the driver shows it before the call returns
            await agents[0].send_output()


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


def _gate_of(worker: Worker) -> _TaskGate:
    listeners = internals.listeners(worker)
    gate = listeners.get(PLAN_CHANGED)
    if not isinstance(gate, _TaskGate):
        listeners[PLAN_CHANGED] = gate = _TaskGate(worker)
        internals.surround_tasks(worker, gate.admit, SetupError)
    return gate
