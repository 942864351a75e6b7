"""What a step does on a worker. The driver makes one of these from each, with all that it needs."""

import inspect
import os
import pickle
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from distributed import NannyPlugin, Worker, WorkerPlugin

from daskrig._dask import internals
from daskrig._setup import archives
from daskrig._setup.context import StepContext
from daskrig._snapshot.worker import modules
from daskrig._snapshot.worker.restore import LoadedSnapshot
from daskrig._spec.steps import Preload
from daskrig._system import secrets
from daskrig._system.files import path_of_open_file, write_private
from daskrig._worker import batch


class Action(Protocol):
    def apply(self, context: StepContext) -> None:
        """Runs on a step's thread, and may block. It is called again to renew a secret."""


@dataclass(frozen=True)
class SetVariables:
    values: dict[str, str | None] = field(repr=False)

    def hidden(self) -> list[str]:
        return list(filter(None, self.values.values()))

    def apply(self, context: StepContext) -> None:
        secrets.hide(context, self.hidden())
        context.set_variables(self.values)


@dataclass(frozen=True)
class KeepSecret:
    """Keep a private copy of a file, and name it in a variable."""

    variable: str
    name: str
    content: bytes = field(repr=False)

    def hidden(self) -> list[str]:
        """The whole text, its lines, its long words, and the values of `name = value` pairs."""
        text = self.content.decode(errors="replace")
        words = [word for word in text.replace('"', " ").split() if len(word) > 11]
        values = re.findall(r"""(?:[=:]|\bpassword )[ "']*([^\s"',]+)""", text)
        return [text.strip(), *map(str.strip, text.splitlines()), *words, *values]

    def apply(self, context: StepContext) -> None:
        secrets.hide(context, self.hidden())
        folder = context.folder / context.key
        folder.mkdir(mode=0o700, exist_ok=True)
        path = folder / self.name
        draft = folder / f"{self.name}.new"
        if os.path.isdir("/proc/self/fd"):
            # A link to a file with no name, which the system frees even after a SIGKILL.
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(self.content)
                file.flush()
                if context.key in context.secret_files:
                    os.dup2(file.fileno(), context.secret_files[context.key], inheritable=False)
                else:
                    context.secret_files[context.key] = os.dup(file.fileno())
                    context.undo.callback(os.close, context.secret_files[context.key])
            draft.symlink_to(path_of_open_file(context.secret_files[context.key]))
        else:
            write_private(draft, self.content)
        draft.replace(path)  # a task that is reading sees the old one or the new, whole
        context.set_variables({self.variable: str(path)})


@dataclass(frozen=True)
class Unpack:
    """Unpack an upload, once for each node, and make it importable unless it is data."""

    key: str  # of a zip that the scheduler keeps
    importable: bool

    def apply(self, context: StepContext) -> None:
        def fill(folder: Path) -> None:
            archive = folder.with_suffix(".zip")
            try:
                with open(archive, "wb") as file:
                    file.writelines(context.fetch(self.key))
                archives.unpack(archive, folder)
            finally:
                archive.unlink(missing_ok=True)

        folder = context.node.once(self.key, fill)
        entries = [path for path in folder.iterdir() if path.name not in _CLUTTER]
        for entry in entries:
            _link(entry, Path(context.worker.local_directory, entry.name), context)
        if self.importable:
            context.import_afresh(context.make_importable(folder))
        # A folder of modules, such as `src`, or the one in which GitHub wraps a repository.
        if len(entries) == 1 and entries[0].is_dir() and not (entries[0] / "__init__.py").exists():
            context.make_importable(entries[0], first=False)


@dataclass(frozen=True)
class RunCode:
    """A `Preload`, a callable or a plugin. It is unpickled only now, after earlier steps."""

    frames: list[bytearray] = field(repr=False)
    import_path: tuple[str, ...]

    def apply(self, context: StepContext) -> None:
        if batch.guard and batch.guard.follows_driver:
            modules.follow(self.import_path)
        restored = LoadedSnapshot(self.frames, None, for_step=True)
        context.kept.append(restored)  # Its classes answer to their tokens for as long as it lives.
        with restored.in_place():
            self._run(restored.fn, context)

    def _run(self, step: Any, context: StepContext) -> None:
        if isinstance(step, Preload):
            context.preloads.add(step, now=True)
        elif isinstance(step, WorkerPlugin | NannyPlugin):
            _plug_in(step, context)
        elif inspect.iscoroutine(result := _call(step, context.worker)):
            context.on_loop(result)


@dataclass(frozen=True)
class PlugIn:
    """A plugin that a scheduler plugin wants on every worker."""

    pickled: bytes = field(repr=False)

    def apply(self, context: StepContext) -> None:
        _plug_in(pickle.loads(self.pickled), context)


_CLUTTER = ("__pycache__", "__MACOSX")


def _link(target: Path, link: Path, context: StepContext) -> None:
    """Show an upload in the worker's own folder, where tasks look for data files."""

    def remove() -> None:
        with suppress(OSError):
            if link.readlink() == target:
                link.unlink()

    if link.is_symlink():
        link.unlink()
    if not link.exists():  # else it is Dask's own, such as `storage`
        link.symlink_to(target)
        context.undo.callback(remove)


def _call(fn: Callable[..., Any], worker: Worker) -> Any:
    """Call a function that may take the worker, as Dask allows its own callbacks to."""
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


class _NannyStandIn:
    """Stands in for a nanny. A real one lets its worker take tasks after a plugin has failed."""

    def __init__(self, worker: Worker) -> None:
        self.env: dict[str, str] = {}
        self.worker_address = worker.address
        self.worker_dir = worker.local_directory
        self._worker = worker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)


def _plug_in(plugin: Any, context: StepContext) -> None:
    worker = context.worker
    name = getattr(plugin, "name", None) or f"{type(plugin).__name__}-{context.key}"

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
        nanny = _NannyStandIn(worker)
        context.on_loop(call("setup", nanny))
        SetVariables({key: str(value) for key, value in nanny.env.items()}).apply(context)
        context.undo.callback(lambda: context.on_loop(call("teardown", nanny)))
    else:
        context.on_loop(add())
        context.undo.callback(lambda: context.on_loop(remove()))
