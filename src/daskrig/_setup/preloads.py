"""The objects that `Preload` steps have built in this process."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from daskrig._errors import ConfigError

if TYPE_CHECKING:
    from daskrig._spec.steps import Preload


class Preloads:
    """Those of one cluster, or on a shared worker those of one attached script."""

    def __init__(self) -> None:
        self.steps: dict[str, Preload] = {}
        self._built: dict[str, Any] = {}
        self._closers = ExitStack()
        self._lock = threading.RLock()

    def add(self, step: "Preload", now: bool = False) -> None:
        """A name's earlier object stays open, because a running task may be using it."""
        with self._lock:
            if now:  # If this fails, the name keeps the object that late workers will have.
                self._built[step.name] = self._build(step)
            else:
                self._built.pop(step.name, None)
            self.steps[step.name] = step

    def get(self, name: str) -> Any:
        with self._lock:
            if name not in self._built:
                self._built[name] = self._build(self.steps[name])
            return self._built[name]

    def close(self) -> None:
        self.steps.clear()
        self._built.clear()
        self._closers.close()

    def _build(self, step: "Preload") -> Any:
        made = step.factory(*step.args, **step.kwargs)
        # Entering a lock would hold it for the worker's whole life.
        if not isinstance(made, AbstractContextManager) or hasattr(made, "acquire"):
            return made
        entered = self._closers.enter_context(made)
        return made if entered is None else entered


visible: ContextVar[Sequence[Preloads] | None] = ContextVar("preloads", default=None)
"""Set while a task or a step runs. Elsewhere the two lists below decide."""
of_owners: list[Preloads] = []
"""Those of this driver's open clusters, or of the cluster that started this worker."""
of_attached: list[Preloads] = []
"""Those of the scripts that have attached to this worker."""


def preloaded(name: str) -> Any:
    """Return the object that the step `Preload(name, ...)` built on this worker.

    ```python
    def classify(image):
        return daskrig.preloaded("model").predict(image)
    ```

    In the driver, the object is built on first use, and closed with its cluster.

    Raises:
        ConfigError: No step has that name.
    """
    places = visible.get()
    if places is None:
        places = [*reversed(of_owners)]
        if len(of_attached) == 1:
            places.insert(0, of_attached[0])
    for place in places:
        if name in place.steps:
            return place.get(name)
    known = ", ".join(sorted({repr(known) for place in places for known in place.steps}))
    raise ConfigError(
        f"Nothing is preloaded as {name!r}{f', only {known}' if known else ''}. "
        f"Add Preload({name!r}, factory) to the `setup` of an open cluster."
    )


preloaded.__module__ = "daskrig"
