"""One pool's part of the work that comes through `cluster.client`.

A task belongs to the first pool whose workers have the resources that it asks for, so one that asks
for none belongs to the cluster's own. Everything here runs on Dask's event loop.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from distributed import Scheduler

from daskrig._backends.supervisor import messages
from daskrig._dask import internals
from daskrig._events import pool_of
from daskrig._worker.batch import KEY_PREFIX

Resources = Mapping[str, float]


class DaskTasks:
    def __init__(self, scheduler: Scheduler, pool: str, resources: Mapping[str, Resources]) -> None:
        """`resources` are those of a worker of each pool, with the cluster's own first."""
        self._scheduler = scheduler
        self._pool = pool
        self._resources = resources

    def count(self) -> int:
        """Count the tasks that are running or could be."""
        total = internals.tasks_to_run(self._scheduler, KEY_PREFIX)
        if not total or len(self._resources) == 1:
            return total
        pools = [pool for _, pool in self._restricted() if pool]
        return pools.count(self._pool) if self._pool else total - len(pools)

    def workers(self, tasks: int, threads: int) -> int:
        """How many workers those tasks, and the results that are held, have a use for."""
        present = {worker: pool_of(str(worker.name)) for worker in self._scheduler.workers.values()}
        holders = [pool for worker, pool in present.items() if _holds_results(worker)]
        needed = -(-tasks // threads)
        if self._pool:
            # A worker that leaves hands its results over, if there is another to take them.
            return needed if "" in present.values() else max(needed, holders.count(self._pool))
        most = max(needed, holders.count(""), min(len(holders), 1))
        # Dask's own estimate knows how long tasks take, but counts every pool and our batches too.
        return most and min(most, int(self._scheduler.adaptive_target(target_duration=1)))

    def allow_no_retry(self, worker: str, seconds: float) -> list[str]:
        """Make those that have run there for so long fail with their worker, and name them."""
        return internals.allow_no_retry(self._scheduler, worker, seconds, KEY_PREFIX)

    def fail_homeless(self) -> None:
        """Make the futures raise that need resources which no worker has, and no pool's will."""
        present = [worker.resources for worker in self._scheduler.workers.values()]
        by_wish = defaultdict(list)
        for task in self._scheduler.unrunnable:
            if task.resource_restrictions and not task.loose_restrictions:
                by_wish[tuple(task.resource_restrictions.items())].append(task)
        for wish, tasks in by_wish.items():
            wanted = dict(wish)
            if not any(_suffice(has, wanted) for has in chain(self._resources.values(), present)):
                self._cancel(tasks, messages.no_such_resources(wanted, self._resources))

    def fail(self, reason: str) -> None:
        """Make the futures raise that can't finish without this pool."""
        if self._pool:
            tasks = [task for task, pool in self._restricted() if pool == self._pool]
            self._cancel(tasks, f"Pool {self._pool}: {reason}")
        else:
            internals.cancel_unfinished(self._scheduler, reason, KEY_PREFIX)

    def _cancel(self, tasks: list[Any], reason: str) -> None:
        stuck = set()
        while tasks:
            if (task := tasks.pop()).key not in stuck:
                stuck.add(task.key)
                tasks += task.dependents
        internals.cancel_unfinished(self._scheduler, reason, KEY_PREFIX, stuck)

    def _restricted(self) -> Iterator[tuple[Any, str | None]]:
        """Dask never queues a task that asks for resources: it has a worker, or waits for one."""
        scheduler = self._scheduler
        placed = (worker.processing for worker in scheduler.workers.values())
        for task in chain(scheduler.unrunnable, *placed):
            if task.resource_restrictions:
                yield task, self._pool_with(task.resource_restrictions)

    def _pool_with(self, wanted: Resources) -> str | None:
        for pool, has in self._resources.items():
            if _suffice(has, wanted):
                return pool
        return None


def _suffice(has: Resources, wanted: Resources) -> bool:
    return all(has.get(name, 0) >= amount for name, amount in wanted.items())


def _holds_results(worker: Any) -> bool:
    return any(not str(task.key).startswith(KEY_PREFIX) for task in worker.has_what)
