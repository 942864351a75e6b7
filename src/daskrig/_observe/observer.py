"""Listens to a run, and shows its notices."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from daskrig._events import Bus, Event, Notice
from daskrig._runs import Run

if TYPE_CHECKING:
    from daskrig._spec import Spec


class Observer:
    def __init__(self, spec: "Spec", run: Run, bus: Bus) -> None:
        self._run = run
        self._bus = bus
        bus.subscribe(self._hear)

    def _hear(self, event: Event) -> None:
        if isinstance(event, Notice):
            print(f"daskrig: {event.text}", file=sys.stderr)

    def describe(self, dask_config: Mapping[str, Any], address: str) -> None:
        pass

    def html(self) -> str:
        return self._run.name

    def close(self) -> None:
        self._bus.unsubscribe(self._hear)
