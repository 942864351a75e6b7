"""What a step does on a worker. The driver makes one of these from each, with all that it needs."""

import inspect
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from distributed import NannyPlugin, Worker, WorkerPlugin

from daskrig._dask import internals
from daskrig._setup import archives
from daskrig._setup.context import StepContext
from daskrig._steps import Preload
from daskrig._worker import batch, edits
from daskrig._worker.packing import load_definition


class Action(Protocol):
    def apply(self, premises: StepContext) -> None: ...


@dataclass(frozen=True)
class SetVariables:
    values: dict[str, str | None] = field(repr=False)

    def apply(self, premises: StepContext) -> None:
        premises.hidden.update(filter(None, self.values.values()))
        premises.set_variables(self.values)


@dataclass(frozen=True)
class KeepSecret:
    variable: str
    name: str
    content: bytes = field(repr=False)

    def apply(self, premises: StepContext) -> None:
        text = self.content.decode(errors="replace")
        premises.hidden.update([text.strip(), *map(str.strip, text.splitlines())])
        premises.hidden.update(word for word in text.replace('"', " ").split() if len(word) > 11)
        folder = premises.folder / premises.key
        folder.mkdir(mode=0o700, exist_ok=True)
        path, draft = folder / self.name, folder / f"{self.name}.new"
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(self.content)
        draft.replace(path)  # a task that is reading sees the old one or the new, whole
        premises.set_variables({self.variable: str(path)})


@dataclass(frozen=True)
class Unpack:
    key: str  # of a zip on the desk
    kind: Literal["module", "folder", "archive", "data"]

    def apply(self, premises: StepContext) -> None:
        def fill(folder: Path) -> None:
            archive = folder.with_suffix(".zip")
            try:
                with open(archive, "wb") as file:
                    file.writelines(premises.fetch(self.key))
                archives.unpack(archive, folder)
            finally:
                archive.unlink(missing_ok=True)

        folder = premises.node.once(self.key, fill)
        entries = [path for path in folder.iterdir() if path.name not in _CLUTTER]
        for entry in entries:
            _link(entry, Path(premises.worker.local_directory, entry.name), premises)
        if self.kind != "data":
            premises.import_afresh(premises.make_importable(folder))
        # A folder of modules, such as `src`, or the one in which GitHub wraps a repository.
        if len(entries) == 1 and entries[0].is_dir() and not (entries[0] / "__init__.py").exists():
            premises.make_importable(entries[0], first=False)


@dataclass(frozen=True)
class RunCode:
    """A `Preload`, a callable or a plugin. It is unpickled only now, after earlier steps."""

    frames: list[bytearray] = field(repr=False)
    import_path: tuple[str, ...]

    def apply(self, premises: StepContext) -> None:
        if batch.guard and batch.guard.follows_driver:
            edits.follow(self.import_path)
        step, classes = load_definition(self.frames)
        premises.kept.append(classes)
        if isinstance(step, Preload):
            premises.preloads.add(step, now=True)
        elif isinstance(step, WorkerPlugin | NannyPlugin):
            _plug_in(step, premises)
        elif inspect.iscoroutine(result := _call(step, premises.worker)):
            premises.on_loop(result)


@dataclass(frozen=True)
class PlugIn:
    """A plugin that a scheduler plugin wants on every worker."""

    pickled: bytes = field(repr=False)

    def apply(self, premises: StepContext) -> None:
        _plug_in(pickle.loads(self.pickled), premises)


_CLUTTER = ("__pycache__", "__MACOSX")


def _link(target: Path, link: Path, premises: StepContext) -> None:
    def remove() -> None:
        with suppress(OSError):
            if link.readlink() == target:
                link.unlink()

    if link.is_symlink():
        link.unlink()
    if not link.exists():  # else it is Dask's own, such as `storage`
        link.symlink_to(target)
        premises.undo.callback(remove)


def _call(fn: Callable[..., Any], worker: Worker) -> Any:
    try:
        parameters = inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return fn()
    if "dask_worker" in parameters:
        return fn(dask_worker=worker)
    needed = [
        each
        for each in parameters.values()
        if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    return fn(worker) if len(needed) == 1 else fn()


class _Nanny:
    """Stands in for a nanny. A real one lets its worker take tasks after a plugin has failed."""

    def __init__(self, worker: Worker) -> None:
        self.env: dict[str, str] = {}
        self.worker_address, self.worker_dir = worker.address, worker.local_directory
        self._worker = worker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)


def _plug_in(plugin: Any, premises: StepContext) -> None:
    worker = premises.worker
    name = getattr(plugin, "name", None) or f"{type(plugin).__name__}-{premises.key}"

    async def call(method: str, host: Any) -> None:
        result = getattr(plugin, method, lambda _: None)(host)
        if inspect.isawaitable(result):
            await result

    async def add() -> None:
        await internals.remove_plugin(worker, name)
        await call("setup", worker)
        internals.plugins(worker)[name] = plugin

    async def remove() -> None:
        # A worker that Dask is closing tears down all its plugins at once.
        if internals.plugins(worker).get(name) is plugin and worker.status.name != "closing":
            await internals.remove_plugin(worker, name)

    if isinstance(plugin, NannyPlugin):
        nanny = _Nanny(worker)
        premises.on_loop(call("setup", nanny))
        SetVariables({key: str(value) for key, value in nanny.env.items()}).apply(premises)
        premises.undo.callback(lambda: premises.on_loop(call("teardown", nanny)))
    else:
        premises.on_loop(add())
        premises.undo.callback(lambda: premises.on_loop(remove()))
