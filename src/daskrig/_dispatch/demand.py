"""Tell the bus what the dispatcher needs, and what it is waiting for."""

import heapq
from collections.abc import Mapping

from daskrig._dispatch.planner import Planner
from daskrig._dispatch.work import Work
from daskrig._events import Bus, Demand, ItemsRunning, Running, SlowItem, WorkerDelivered

_SLOW_SECONDS = 1.0
_SLOW_ITEMS = 5


class DemandReporter:
    def __init__(self, bus: Bus, driver: str, planner: Planner, works: Mapping[int, Work]) -> None:
        self.running: dict[str, tuple[Running, ...]] = {}  # by worker, as last sampled
        self._bus = bus
        self._planner = planner
        self._works = works
        self._demand = Demand(driver, 0)
        self._delivered: set[str] = set()
        self._slow: tuple[SlowItem, ...] = ()
        self._next_demand = self._next_slow = 0.0
        bus.emit(self._demand)  # so that the cluster knows this driver before its first batch

    @property
    def at_rest(self) -> bool:
        return not (self._demand.slots or self._demand.larger or self._slow)

    def delivered(self, worker: str) -> None:
        if worker not in self._delivered:
            self._delivered.add(worker)
            self._bus.emit(WorkerDelivered(worker))

    def withdraw(self) -> None:
        """Every call has failed. Work that follows at once must count as new, to get a new try."""
        self._demand = Demand(self._demand.driver, 0)
        self._bus.emit(self._demand)
        self._next_demand = 0.0

    def publish(self, now: float) -> None:
        if now >= self._next_demand or self.at_rest or not self._planner.calls:
            self._next_demand = now + 0.1
            if (demand := Demand(self._demand.driver, *self._planner.demand())) != self._demand:
                self._demand = demand
                self._bus.emit(demand)
        if now >= self._next_slow or (self._slow and not self._planner.batches):
            self._next_slow = now + 1
            if (slow := self._slow_items()) or self._slow:
                self._slow = slow
                self._bus.emit(ItemsRunning(slow))

    def _slow_items(self) -> tuple[SlowItem, ...]:
        batches = self._planner.batches
        running = [
            (item, batch)
            for items in self.running.values()
            for item in items
            if item.seconds >= _SLOW_SECONDS and (batch := batches.get(item.batch))
            if batch.done <= item.position < len(batch.indices) and not batch.call.cancelled
        ]
        slow = []
        for item, batch in heapq.nlargest(_SLOW_ITEMS, running, key=lambda pair: pair[0].seconds):
            work = self._works[batch.call.id]
            index = batch.indices[item.position]
            worker = batch.worker.ready.worker
            slow.append(SlowItem(work.id, index, work.describe(index), worker, item.seconds))
        return tuple(slow)
