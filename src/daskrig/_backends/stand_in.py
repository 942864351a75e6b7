"""On one machine, a graph that names a pool which isn't there runs on the ordinary workers."""

from collections.abc import Mapping
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from daskrig._backends.supervisor.backend import worker_resources
from daskrig._events import Bus, Notice
from daskrig._spec import Spec, pool_specs


class StandIn(SchedulerPlugin):
    """Drops a task's wish for a resource that no worker will have, or it would wait for ever."""

    name = "daskrig-stand-in"

    def __init__(self, spec: Spec, bus: Bus) -> None:
        self._bus = bus
        pools = {"": spec, **pool_specs(spec)}
        self._known = {name for pool in pools for name in worker_resources(pool, pools[pool])}
        self._told: set[str] = set()

    def update_graph(
        self, scheduler: Scheduler, *, annotations: Mapping[str, Mapping[Any, Any]], **_: Any
    ) -> None:
        """Dask calls it before it looks for the tasks' workers."""
        for key, wanted in annotations.get("resources", {}).items():
            missing = {
                name for name in wanted.keys() - self._known if not scheduler.resources.get(name)
            }
            if missing:
                kept = {name: amount for name, amount in wanted.items() if name not in missing}
                scheduler.tasks[key].resource_restrictions = kept or None
            for name in missing - self._told:
                self._told.add(name)
                text = f"There is no pool or resource {name!r} here, so any worker runs its tasks."
                self._bus.emit(Notice(text))
