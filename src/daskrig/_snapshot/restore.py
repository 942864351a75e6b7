"""Put a call's account in place on a worker while a batch runs, and take it away afterwards.

Between batches the user's modules are at rest: they hold what their import and setup steps built.
A batch lays the driver's values over them, and items change only those copies.

With several threads, batches of different calls run together only if they need the same values.
Otherwise the later one waits, and so does every batch after it, or it could wait for ever.
"""

import contextlib
import importlib
import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from daskrig._errors import ConfigError
from daskrig._snapshot import classes, environ, generators, modules, overlay, settings
from daskrig._snapshot.caches import Wrapper, caches
from daskrig._snapshot.digests import Digest
from daskrig._snapshot.generators import Carried
from daskrig._snapshot.header import Header, process_id
from daskrig._snapshot.identities import Known
from daskrig._snapshot.references import OpenFile, Outline
from daskrig._snapshot.variables import (
    MISSING,
    Key,
    Unsent,
    Variable,
    is_immutable,
    read,
)

Addition = tuple[bytes, bytes]

_MANAGED_MEMBERS = {"__slotnames__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"}


@dataclass(frozen=True)
class Place:
    """The driver's folder and import path, for a worker that follows them."""

    folder: str
    import_path: tuple[str, ...]


_turn = threading.Lock()  # held by the one thread that is waiting or loading
_changed = threading.Condition()  # guards the next two
_running: list[tuple[int, "Restored"]] = []  # with each batch's thread
_process_settings = contextlib.ExitStack()  # entered by the first batch, and left by the last


class Restored:
    """One call's account, or one step's. Any of a worker's threads may enter `in_place`."""

    def __init__(
        self,
        frames: Sequence[Any],
        place: Place | None,
        for_step: bool = False,
        on_callers_thread: bool = False,
    ) -> None:
        self._frames = frames
        self._place = place
        self._for_step = for_step
        self.header: Header = pickle.loads(frames[0])
        self._in_driver = self.header.driver == process_id()
        # A foreign cluster's workers may be threads beside the script, whose variables it goes on
        # using. Nothing is laid over those, and `check_unchanged` stands in for that.
        self.is_beside_script = self._in_driver and not (for_step or on_callers_thread)
        chosen = self.header.settings
        process_wide = {k: v for k, v in chosen.items() if not settings.SETTINGS[k].per_thread}
        # What holds for a whole process.
        self._surroundings = (place, self.header.environment.changed, process_wide)
        self._left: dict[str, Any] = {}  # environment variables that its items have set
        self._reset()

    def _reset(self) -> None:
        self.fn: Any = None
        self.variables: list[Variable] = []
        self.draw_check: generators.DrawCheck | None = None
        self._headers = [self.header]
        self._loaded_parts = 0
        self._state = (0, b"")  # its digest, when this many parts had been loaded
        self._generation: modules.Generation | None = None
        self._copies = classes.Copies(self._for_step)
        self._carried: list[Any] = []
        self._digests: dict[Key, bytes] = {}
        self._stream = io.BytesIO()  # One unpickler, and so one memo, reads part after part.
        self._unpickler = pickle.Unpickler(self._stream, buffers=self._frames[2:])

    @property
    def cached_names(self) -> frozenset[str]:
        return frozenset(self._headers[-1].cached_names)

    @contextlib.contextmanager
    def in_place(self, additions: Sequence[Addition] = (), afresh: bool = False) -> Iterator[None]:
        """With `afresh`, the call starts with empty caches, so all its files are seen opened."""
        this_thread = threading.get_ident()
        with contextlib.ExitStack() as stack:
            # Under `debug`, an item may make a call of its own, which can't wait for it.
            is_nested = any(thread == this_thread for thread, _ in list(_running))
            with contextlib.nullcontext() if is_nested else _turn:
                self._enter(stack, additions, afresh, is_nested)
            if not self._for_step:
                settings.apply(self.header.settings, stack, per_thread=True)
            yield

    def check_unchanged(self, fn: Callable[..., Any], *args: Any) -> Any:
        value = fn(*args)
        for each in () if self.header.changes_state else self.variables:
            if is_immutable(each.value) and repr(read(each.owner, each.name)) != repr(each.value):
                raise ConfigError(
                    f"The script changed `{each.name}` after this call was made, and these workers "
                    "are threads of the script's own process, so the item may have seen either "
                    "value. Pass it as an argument, or give the cluster processes."
                )
        return value

    def note_state(self) -> None:
        """Call it in place, before items run."""
        if self._state[0] != self._loaded_parts:
            self._state = (self._loaded_parts, self._digest_of_state())

    def has_changed(self) -> bool:
        """Whether items have changed what the function carries, other than by filling a cache."""
        return bool(self._left) or self._digest_of_state() != self._state[1]

    def _digest_of_state(self) -> bytes:
        values = [read(each.owner, each.name) for each in self.variables]
        members = [
            [pair for pair in vars(cls).items() if pair[0] not in _MANAGED_MEMBERS]
            for cls in self._copies.classes.values()
        ]
        return Digest((self.fn, values, members), without=self._headers[-1].caches).bytes

    def digests(self) -> dict[Key, bytes]:
        for variable in self.variables:
            if variable.key not in self._digests:
                self._digests[variable.key] = Digest(variable.value).bytes
        return self._digests

    def _enter(
        self,
        stack: contextlib.ExitStack,
        additions: Sequence[Addition],
        afresh: bool,
        is_nested: bool,
    ) -> None:
        for header, _ in additions[len(self._headers) - 1 :]:
            self._headers.append(pickle.loads(header))
        is_first = not self._loaded_parts
        _wait_for(self._can_share_process)
        if self._place:
            modules.follow(self._place.import_path)
            with contextlib.suppress(OSError):
                os.chdir(self._place.folder)
        if not self._in_driver:
            self._choose_generation()
        sys.setrecursionlimit(max(sys.getrecursionlimit(), self.header.recursion_limit))
        self._lay(self._environment(), stack, is_nested)
        if not self._for_step:
            stack.enter_context(environ.watched(self._left))
        stack.callback(classes.current.reset, classes.current.set(self._copies))
        self._load(additions)
        _wait_for(self._can_run_beside)
        outdated = []
        if not self._in_driver and not self._for_step:
            surroundings = (self._surroundings, self.header.settings)
            outdated = caches.prepare(
                self.variables, self.digests, surroundings, afresh and is_first
            )
        self._lay(self.variables, stack, is_nested)
        for function in outdated:
            function.recompile()
        with _changed:
            if not (self._for_step or self.is_beside_script or modules.items_running):
                settings.apply(self.header.settings, _process_settings, per_thread=False)
            _running.append(entry := (threading.get_ident(), self))
            modules.items_running += not self._for_step
        stack.callback(self._leave, entry, stack)

    def _lay(self, variables: list[Variable], stack: contextlib.ExitStack, is_nested: bool) -> None:
        if variables and not self.is_beside_script:
            before = dict(self.digests()) if self._for_step else None
            keys = overlay.lay(variables, is_nested)
            stack.callback(overlay.take_away, keys, before)

    def _leave(self, entry: tuple[int, "Restored"], stack: contextlib.ExitStack) -> None:
        # The variables go back first: a batch that is woken must find the modules at rest.
        with _changed:
            stack.close()
            if self._left:
                caches.distrust()
            modules.items_running -= not self._for_step
            if not modules.items_running:
                _process_settings.close()
            _running.remove(entry)  # Last, since `_wait_for` first looks without the lock.
            _changed.notify_all()

    def _can_share_process(self, other: "Restored") -> bool:
        ours, theirs = (each._headers[-1].environment.wanted for each in (self, other))
        if any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys()):
            return False
        is_exempt = self._for_step or other._for_step or self.is_beside_script
        if other is not self and (self._left or other._left):
            return is_exempt
        return is_exempt or other._surroundings == self._surroundings

    def _can_run_beside(self, other: "Restored") -> bool:
        common = {each.key for each in self.variables} & {each.key for each in other.variables}
        if other is self or not common or self.is_beside_script:
            return True
        if self.header.changes_state or other.header.changes_state:
            return False
        return all(self.digests()[key] == other.digests()[key] for key in common)

    def _choose_generation(self) -> None:
        modules.install()
        sources = {name: sent for each in self._headers for name, sent in each.sources.items()}
        generation = self._generation or modules.current
        folders = self._place.import_path if self._place else ()
        is_outdated = not self._generation and (
            generation.is_outdated(but=sources) or modules.is_shadowed(folders, but=sources)
        )
        if is_outdated or not generation.accepts(sources):
            _wait_for(lambda other: False)
            caches.clear()
            generation = modules.begin_generation(sources)
            headers = self._headers
            self._reset()  # What was loaded so far refers to the old modules.
            self._headers = headers
        elif generation is not modules.current:
            _wait_for(lambda other: False)
            caches.clear()
            modules.make_current(generation)
        generation.pin(sources)
        self._generation = generation

    def _environment(self) -> list[Variable]:
        environment = self._headers[-1].environment
        if not (environment.wanted or environment.changed or self._left):
            return []
        values: dict[str, Any] = {
            name: value
            for name, value in environment.wanted.items()
            if (own := overlay.at_rest(os.environ, name)) is MISSING
            # One that differs from the worker's first value has been set by a step.
            or (name in environment.insisted and own == modules.first_variables.get(name))
        }
        values |= {k: MISSING if v is None else v for k, v in environment.changed.items()}
        values |= self._left
        return [Variable(os.environ, name, value) for name, value in values.items()]

    def _load(self, additions: Sequence[Addition]) -> None:
        bodies = [self._frames[1], *(body for _, body in additions)][self._loaded_parts :]
        if not bodies:
            return
        for name in () if self._loaded_parts else self.header.imports:
            with contextlib.suppress(ImportError):  # Most likely, the script doesn't need it.
                importlib.import_module(name)
        try:
            for body in bodies:
                self._load_part(body)
        except BaseException:
            self._reset()  # The memo is spoilt. The next batch starts again, and fails alike.
            raise
        header = self._headers[-1]
        seeded = () if self._in_driver else header.seeded  # There, items do continue the sequence.
        if self._carried or seeded or header.has_shared_generators:
            self.draw_check = generators.DrawCheck(self._carried, seeded, header.reseeded)

    def _load_part(self, body: Any) -> None:
        io.BytesIO.__init__(self._stream, body)
        found = []
        with modules.importing():
            while self._stream.tell() < len(body):
                found += self._unpickler.load()
        if not self._loaded_parts:
            self.fn = found.pop(0)
        self._loaded_parts += 1
        variables = [*self.variables]  # Another thread may be going through the old list.
        for each in [*found, *self._copies.variables]:
            if type(each) is Variable and self._replaces_workers(each):
                variables.append(each)
            elif type(each) is Known:
                each.note(self._copies.carried)
            elif type(each) is Carried:
                self._carried.append(each.generator)
            elif isinstance(each, Outline | OpenFile):
                each.check()
            elif type(each) is Wrapper and not self._in_driver:
                caches.wrappers[id(each.function)] = each.function
        self._copies.variables.clear()
        self.variables = list({each.key: each for each in variables}.values())
        if self._for_step:
            for cls in self._copies.classes.values():
                modules.note_baseline(cls, cls.__module__)

    def _replaces_workers(self, variable: Variable) -> bool:
        """Not if setup has changed the worker's value, and the script has left the driver's."""
        if variable.is_cache and not self._in_driver:
            caches.variables[variable.key] = variable
            return False
        resting = overlay.at_rest(variable.owner, variable.name)
        imported = modules.current.baseline.get(variable.key, (None,))[0]
        is_set_up = (
            bool(imported) and resting is not variable.value and Digest(resting).bytes != imported
        )
        if type(variable.value) is Unsent:
            if is_set_up or self._in_driver or self._for_step:
                return False
            raise pickle.UnpicklingError(
                f"the script has put a {variable.value.reason} in {variable.value.title}, which "
                "can't be sent. Make it inside the function, or in a setup step"
            )
        if variable.value is MISSING and self._generation and not imported:
            return resting is MISSING  # Else a step has added it, or it is a submodule.
        return not (is_set_up and Digest(variable.value).bytes == imported)


def _wait_for(is_compatible: Callable[[Restored], bool]) -> None:
    if not _running:  # No batch can begin meanwhile, since it is this thread's turn.
        return
    this_thread = threading.get_ident()
    with _changed:
        _changed.wait_for(
            lambda: all(is_compatible(other) for thread, other in _running if thread != this_thread)
        )
