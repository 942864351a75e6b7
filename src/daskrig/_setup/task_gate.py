"""Hold a worker's tasks back until their driver's steps have run, or refuse them if one failed."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Protocol

from distributed import Worker

from daskrig._dask import internals
from daskrig._errors import SetupError
from daskrig._forwarding import capture
from daskrig._forwarding.sender import OutputSender
from daskrig._setup import preloads
from daskrig._setup.protocol import OWNER, PLAN_CHANGED, TAG
from daskrig._worker import runner


class _Agent(Protocol):
    """What the gate needs of an `Agent`."""

    preloads: preloads.Preloads
    output: OutputSender | None
    settled: asyncio.Event

    @property
    def refusal(self) -> str: ...
    def hear(self, pickled: bytes) -> None: ...
    def watch_plan(self) -> Callable[[], bool]: ...
    async def send_output(self) -> None: ...


class TaskGate:
    """Every task passes it. A worker keeps its gate, because news may still be on the way."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.agents: dict[str, _Agent] = {}

    def __call__(self, driver: str, plan: bytes) -> None:
        if agent := self.agents.get(driver):
            agent.hear(plan)

    def enter(self, attached: _Agent | None) -> list[_Agent]:
        """Show the current context what belongs to this script, and to the workers' owner."""
        agents = list(dict.fromkeys(filter(None, [attached, self.agents.get(OWNER)])))
        preloads.visible.set([agent.preloads for agent in agents])
        output = agents[0].output if agents else None
        capture.begin_task(output.outbox if output else None)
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
            has_output = agents[0].output.watch() if agents[0].output else bool
            admission = runner.Admission(lambda: not all(same() for same in plans), has_output)
            runner.admission.set(admission)
        yield
        capture.end_task()
        if agents:  # before the result, so that the driver shows it before the call returns
            await agents[0].send_output()


def gate_of(worker: Worker) -> TaskGate:
    listeners = internals.listeners(worker)
    gate = listeners.get(PLAN_CHANGED)
    if not isinstance(gate, TaskGate):
        listeners[PLAN_CHANGED] = gate = TaskGate(worker)
        internals.surround_tasks(worker, gate.admit, SetupError)
    return gate
