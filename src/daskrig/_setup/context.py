"""What one driver's steps have changed on a worker, and how to undo it."""

import asyncio
import importlib
import os
import pickle
import pkgutil
import shutil
import sys
import tempfile
import textwrap
import traceback
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from distributed import Worker

from daskrig._dask import internals
from daskrig._errors import DaskrigError
from daskrig._setup import environment
from daskrig._setup.preloads import Preloads
from daskrig._setup.protocol import PIECE_BYTES
from daskrig._system import secrets
from daskrig._worker import node_folder

_OURS = str(Path(__file__).parents[1])
_added: set[str] = set()  # the folders that steps have made importable


class StepProblem(DaskrigError):
    """A failure that needs no traceback."""


@dataclass(eq=False)
class StepContext:
    """What an action works with. Its methods block, so they are not for the worker's event loop."""

    worker: Worker
    preloads: Preloads
    ask: Callable[..., Coroutine[Any, Any, Any]]  # a request to the `SetupPlugin`
    run: str  # names the folder that this driver's workers on a node share
    in_driver: bool  # the worker is in the driver's own process
    attached: bool  # the driver is an attached script, which the worker may outlive
    undo: ExitStack = field(default_factory=ExitStack)
    key: str = ""  # of the step that is running
    secret_files: dict[str, int] = field(default_factory=dict)  # descriptors, by step
    kept: list[object] = field(default_factory=list)  # alive for as long as the steps hold
    _layers: set[str] = field(default_factory=set)  # the steps that have set variables

    def apply(self, key: str) -> str:
        """Run a step. Return what went wrong, if anything."""
        self.key = key
        try:
            pickle.loads(b"".join(self.fetch(key))).apply(self)
        except BaseException as error:
            return textwrap.indent(self._describe(error), "  ")
        return ""

    def fetch(self, key: str) -> Iterator[bytes]:
        """Yield the pieces of what the driver left in the scheduler under a key."""
        for number in count():
            piece = self.on_loop(self.ask("fetch", key=key, number=number)) or b""
            yield piece
            if len(piece) < PIECE_BYTES:
                return

    def close(self) -> None:
        # Preloads first: closing one may need the modules and secrets.
        for close in (self.preloads.close, self.undo.close):
            try:
                close()
            except Exception as error:
                print(f"daskrig: a step failed to close:\n{self._describe(error)}", file=sys.stderr)
        secrets.forget(self)

    @cached_property
    def folder(self) -> Path:
        """Private to this worker."""
        folder = tempfile.mkdtemp(prefix="daskrig-", dir=self.worker.local_directory)
        self.undo.callback(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder).absolute()

    @cached_property
    def node(self) -> node_folder.NodeFolder:
        """The folder that this driver's workers on this node share."""
        parent = os.path.abspath(node_folder.parent or os.path.dirname(self.worker.local_directory))
        shared = node_folder.NodeFolder(parent, self.run, self.folder)
        if self.attached:  # else the worker's replacement will need it, and the launcher sweeps
            self.undo.callback(node_folder.sweep, parent)
        self.undo.callback(shared.release)
        return shared

    def on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run a coroutine on the worker's event loop, and wait for it."""

        async def guarded() -> tuple[Any, BaseException | None]:
            try:
                return await coroutine, None
            except BaseException as error:  # `SystemExit` would stop the loop
                return None, error

        loop = self.worker.loop.asyncio_loop  # type: ignore[attr-defined]
        value, error = asyncio.run_coroutine_threadsafe(guarded(), loop).result()
        if error:
            raise error
        return value

    def set_variables(self, values: environment.Values) -> None:
        values = environment.with_implied(values)
        if self.key not in self._layers:
            self._layers.add(self.key)
            self.undo.callback(environment.set_layer, (self, self.key), {})
        environment.set_layer((self, self.key), values)
        if environment.resize_thread_pools(values, self.undo):
            internals.precede_tasks(self.worker, environment.catch_up)

    def make_importable(self, folder: Path, first: bool = True) -> list[str]:
        """Return the modules in it of which the worker has already imported another copy."""
        entry = str(folder)
        sys.path.insert(0 if first else len(sys.path), entry)
        self.undo.callback(_withdraw, entry)
        importlib.invalidate_caches()
        if not first:
            return []
        _added.add(entry)
        names = [found.name for found in pkgutil.iter_modules([entry])]
        _forget(name for name in names if _is_from(name, _added - {entry}))
        return [name for name in names if name in sys.modules and not _is_from(name, [entry])]

    def import_afresh(self, names: Iterable[str]) -> None:
        if not self.in_driver:  # the script holds on to its own copies
            _forget(name for name in names if name not in sys.stdlib_module_names)

    def _describe(self, error: BaseException) -> str:
        """The traceback from the user's first frame on, with every secret hidden."""
        if isinstance(error, StepProblem):
            text = str(error)
        else:
            entry = error.__traceback__
            while entry and entry.tb_frame.f_code.co_filename.startswith(_OURS):
                entry = entry.tb_next
            text = "".join(traceback.format_exception(type(error), error, entry))
            if isinstance(error, ModuleNotFoundError):
                text += "Install the module there, or put `Upload` or `Install` before this step."
        return secrets.scrubbed(text)[-20_000:].rstrip()


def _is_from(name: str, folders: Iterable[str]) -> bool:
    # Not `getattr`: a lazy module would load.
    known = getattr(sys.modules.get(name), "__dict__", {})
    with suppress(Exception):
        place = known.get("__file__") or next(iter(known.get("__path__", ())), "")
        return any(place.startswith(folder + os.sep) for folder in folders)
    return False


def _forget(packages: Iterable[str]) -> None:
    unwanted = set(packages) - {"daskrig", "dask", "distributed"}
    for name in list(sys.modules):
        if name.partition(".")[0] in unwanted:
            sys.modules.pop(name, None)


def _withdraw(entry: str) -> None:
    with suppress(ValueError):
        sys.path.remove(entry)
    if entry not in sys.path:  # in-process workers each add it
        _added.discard(entry)
        sys.path_importer_cache.pop(entry, None)
        _forget([name for name in list(sys.modules) if "." not in name and _is_from(name, [entry])])
