"""Which steps each pool's workers run, and the `CallContext` that follows from them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from daskrig._backend import Backend
from daskrig._snapshot.context import CallContext
from daskrig._spec import Spec
from daskrig._system import secrets

if TYPE_CHECKING:
    from daskrig._setup.prepare import PreparedStep


class PoolSteps:
    """A pool with a `setup` of its own is *separate*. The others run the cluster's steps."""

    def __init__(self, spec: Spec) -> None:
        self.separate: frozenset[str] = frozenset()
        self.clashes: dict[str, str] = {}  # see `_merge`
        self._in_process = spec.backend == "debug"
        self._given = {name: own["setup"] for name, own in spec.pools.items() if "setup" in own}
        self._given[""] = spec.setup
        self._contexts = {name: CallContext() for name in self._given}
        self._prepared: dict[str, list[PreparedStep]] = {}

    def context(self, pool: str) -> CallContext:
        return self._contexts[pool if pool in self.separate else ""]

    def prepare_first(self) -> None:
        self._prepared = {name: self._prepare(steps, name) for name, steps in self._given.items()}

    def assign(self, backend: Backend) -> list["PreparedStep"]:
        """Return the first steps, now that it is known which pools have workers of their own."""
        for context in self._contexts.values():
            context.is_inherited = backend.owned and backend.spec.backend != "ssh"
            context.is_private = backend.private or backend.spec.tls is False
        self.separate = frozenset(self._given.keys() & backend.pools.keys())
        steps = []
        merged = []
        # The cluster's own come last, so that the driver preloads theirs of two with one name.
        for name, prepared in self._prepared.items():
            if not name or name in self.separate:
                for step in prepared:
                    step.pool = name
                steps += prepared
            elif backend.is_one_machine:
                merged += self._merge(name)
        for step in merged:
            step.pool = ""
        self._prepared = {}  # they hold whole uploads
        return steps + merged

    def prepare_for_all(self, steps: Sequence[Any]) -> list["PreparedStep"]:
        prepared = self._prepare(steps, "")
        for name in self.separate:
            _tell(self._contexts[name], prepared)
        return prepared

    def forget_secrets(self) -> None:
        for context in self._contexts.values():
            secrets.forget(context)

    def _prepare(self, steps: Sequence[Any], pool: str) -> list["PreparedStep"]:
        if not steps:
            return []
        from daskrig._setup.prepare import prepare

        return [prepare(step, self._contexts[pool], self._in_process) for step in steps]

    def _merge(self, pool: str) -> list["PreparedStep"]:
        """Give the ordinary workers a pool's steps too, unless that would change their answers."""
        ours = self._contexts[""]
        if clash := _clash(ours, self._contexts[pool]):
            self.clashes[pool] = clash
            return []
        pairs = zip(self._given[pool], self._prepared[pool], strict=True)
        further = [prepared for step, prepared in pairs if step not in self._given[""]]
        _tell(ours, further)
        return further


def _tell(context: CallContext, steps: list["PreparedStep"]) -> None:
    for step in steps:
        if step.facts:
            context.add(step.facts)


def _clash(ours: CallContext, theirs: CallContext) -> str:
    """Name a variable or a preloaded object that the two set up in different ways."""
    for name, value in theirs.step_values.items():
        if ours.step_values.get(name, value) != value:
            return f"the variable {name}"
    for label, step in theirs.steps.items():
        if step.kind == "preload" and ours.steps.get(label, step).parts != step.parts:
            return label
    return ""
