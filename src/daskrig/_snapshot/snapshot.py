"""Take the account of a call in the driver, and pickle its items' arguments.

The account is a list of parts. The first has the function. An item that brings code of its own,
such as an instance of another class, adds one. A part is a `Header`, which a worker needs before
it can unpickle, and then a series of pickles that share one memo with all earlier parts.
"""

import builtins
import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import types
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from daskrig._snapshot import generators, settings
from daskrig._snapshot.bytecode import reads
from daskrig._snapshot.context import CallContext, Environment
from daskrig._snapshot.ownership import Ownership
from daskrig._snapshot.picklers import AccountPickler, ArgumentPickler, Picklers, Step
from daskrig._snapshot.reach import (
    accessors,
)
from daskrig._snapshot.references import module_globals
from daskrig._snapshot.script import Script, assignments
from daskrig._snapshot.sources import SentText, source_of
from daskrig._snapshot.user_code import (
    is_importable,
    is_users_module,
)
from daskrig._snapshot.variables import MISSING, Reference, Variable, name_within

READING_VARIABLES = {"environ", "getenv", "environb", "expandvars"}
_UNPICKLING = {"pickle", "_pickle", "cloudpickle", "dill", "joblib", "pandas", "torch"}
_BULK_BYTES = 64 * 1024  # Buffers from this size stay outside the first part's pickle.
_IMPORT = uuid.uuid4().hex


def process_id() -> str:
    """Tells a worker whether it is in the driver's own process."""
    return f"{_IMPORT}-{os.getpid()}"


@dataclass(frozen=True)
class Header:
    driver: str  # as `process_id`
    steps_taken: int  # After another step, the same function is another call.
    sources: dict[str, SentText]
    imports: tuple[str, ...]  # that the script makes only for their effects
    environment: Environment
    settings: dict[str, settings.Values]
    recursion_limit: int
    seeded: tuple[str, ...]  # modules whose shared generator the script has seeded
    reseeded: tuple[str, ...]
    has_shared_generators: bool  # in the arguments
    cached_names: tuple[str, ...]
    changes_state: bool


class Unsendable(Exception):
    """The function can't be pickled. `__cause__` says why, and `name` where, if that is known."""

    def __init__(self, name: str | None) -> None:
        self.name = name


class Snapshot:
    """One thread at a time may call `arguments`, while any other reads `additions`.

    `seen` has the generators that earlier items were given, if those are not this call's.
    """

    def __init__(
        self,
        fn: Any,
        context: CallContext,
        *,
        step: Step = None,
        seen: generators.SeenGenerators | None = None,
    ) -> None:
        self.fn = fn
        self.context = context
        self.script = Script()
        self.ownership = Ownership(self.script, context.step_values)
        self.settings = settings.capture()
        self._picklers = Picklers(self.ownership, step, seen or generators.SeenGenerators())
        self.reach = self._picklers.reach
        self.additions: tuple[tuple[bytes, bytes], ...] = ()
        self._extras: set[tuple[int, str]] = set()
        self._header: Header | None = None
        self._bulk: list[memoryview] | None = []
        self._file = io.BytesIO()
        self._pickler = AccountPickler(self._file, self._picklers, buffer_callback=self._is_in_band)
        self.table: list[bytes] = []  # see `packer`
        try:
            part = self._write_part([fn])
        except Exception as error:
            culprit = self._pickler.last
            raise Unsendable(name_within([("", fn)], lambda value: value is culprit)) from error
        assert part is not None
        self._frames = [memoryview(part[0]), memoryview(part[1]), *(self._bulk or ())]
        self._bulk = None

    def release(self) -> None:
        """No more items will come. Let go of the driver's objects, which the memo holds."""
        self._pickler.clear_memo()
        self._pickler.last = self.fn = None
        self.reach.release()

    def packer(self) -> Callable[[tuple[Any, ...]], bytes]:
        """Like `arguments`, but faster for many items. Its pickles need `table`. Call it once."""
        return functools.partial(self._pack, ArgumentPickler(self._picklers, self.table))

    def arguments(self, args: tuple[Any, ...]) -> bytes:
        """Pickle one item's."""
        return self._pack(ArgumentPickler(self._picklers, None), args)

    def arguments_with_futures(self, args: tuple[Any, ...]) -> tuple[bytes, list[Future[Any]]]:
        """Also return the futures among them whose values `futures.join` has to add."""
        awaited: list[Future[Any]] = []
        self._picklers.awaited = awaited
        try:
            return self.arguments(args), awaited
        finally:
            self._picklers.awaited = None

    def _pack(self, pickler: ArgumentPickler, args: tuple[Any, ...]) -> bytes:
        try:
            data = pickler.pack(args)
        except BaseException:
            pickler.end_item()
            raise
        if pickler.has_met_code:
            pickler.end_item()
            has_news = pickler.has_news or not self.reach.is_done
            if has_news and (part := self._write_part(pickler.take_news())):
                # A new tuple, because another thread may be sending the old one.
                self.additions = (*self.additions, part)
        return data

    def can_send(self, value: Any) -> bool:
        return self._picklers.can_send(value)

    def take_frames(self) -> list[memoryview]:
        """The first part: its header, its body, and views of the large arrays left out of it."""
        frames = self._frames
        self._frames = []
        return frames

    def digest(self) -> bytes:
        """Equal for two snapshots of this process that a worker could not tell apart."""
        digest = hashlib.sha1(usedforsecurity=False)
        for frame in (*self._frames, *(frame for part in self.additions for frame in part)):
            digest.update(frame)
        return digest.digest()

    def patches(self) -> Iterator[tuple[Any, str]]:
        """What the script has put into code that can't be followed, such as a library's."""
        reach = self.reach
        yield from accessors(reach.words | reach.texts)
        if "argv" in reach.words and "sys" in reach.libraries:
            yield sys, "argv"
        # What an item unpickles from a file may belong to any of the user's modules.
        unpickles = reach.words & {"load", "loads", "read_pickle"} and reach.libraries & _UNPICKLING
        found = list(assignments(vars(sys.modules["__main__"]), self.script.main))
        for held in self.script.held_modules():  # The script may have called their functions.
            with contextlib.suppress(SyntaxError, ValueError):
                source = source_of(held.__name__)
                found += assignments(vars(held), reads(source.code)) if source else ()
        for owner, name in dict.fromkeys(found):
            module = (
                owner if isinstance(owner, types.ModuleType) else sys.modules.get(owner.__module__)
            )
            if module is None or name.startswith("__"):
                continue
            if module is builtins:
                is_used = name in reach.words and name != "print"  # Workers forward their own.
            elif is_users_module(module):
                is_used = bool(unpickles) and is_importable(module)
            else:
                is_used = module.__name__.partition(".")[0] in reach.libraries - {"sys"}
            if is_used:
                yield owner, name

    def _write_part(self, first: list[Any]) -> tuple[bytes, bytes] | None:
        """`None` if it says nothing new. What is pickled must be sent, since the memo has it."""
        self._file.seek(0)
        self._file.truncate()
        if first:
            self._pickler.dump(first)
        self._picklers.sending_variables = True
        while found := self.reach.take() or self._more():
            self._pickler.dump(found)
        self._picklers.sending_variables = False
        earlier = self._header
        self._header = header = self._make_header()
        if header == earlier and not self._file.tell():
            return None
        if earlier:
            sources = {k: v for k, v in header.sources.items() if k not in earlier.sources}
            header = replace(header, sources=sources)
        return pickle.dumps(header, 5), self._file.getvalue()

    def _more(self) -> list[Any]:
        """What is known to matter only once all the code has been read."""
        found: list[Any] = self._pickler.take_generators()
        for owner, name in self.patches():
            if (id(owner), name) not in self._extras:
                self._extras.add((id(owner), name))
                value = vars(owner).get(name, MISSING)
                if self._picklers.can_send(value):
                    if isinstance(owner, types.ModuleType):
                        self.reach.source(owner.__name__)
                        owner = Reference(module_globals, (owner.__name__,))
                    found.append(Variable(owner, name, value))
        for cls in list(self.reach.classes) if "__subclasses__" in self.reach.words else ():
            if (id(cls), "") not in self._extras:
                self._extras.add((id(cls), ""))
                found.append(type.__subclasses__(cls))
        return found

    def _make_header(self) -> Header:
        reach = self.reach
        earlier = self._header
        texts = reach.texts if reach.words & READING_VARIABLES and not self._picklers.step else ()
        environment = self.context.environment(texts)
        if earlier:  # As at the moment of the call.
            environment = replace(environment, changed=earlier.environment.changed)
        return Header(
            driver=process_id(),
            steps_taken=earlier.steps_taken if earlier else self.context.steps_taken,
            sources={name: source.sent for name, source in reach.sources.items()},
            imports=earlier.imports if earlier else _imports_for_effects(self.script),
            environment=environment,
            settings=earlier.settings if earlier else settings.for_code(self.settings, reach.words),
            recursion_limit=sys.getrecursionlimit(),
            seeded=tuple(generators.seeded_by_script(self.script, reach.words, reach.libraries)),
            reseeded=tuple(sorted(reach.reseeded)),
            has_shared_generators=self._picklers.has_shared_generators,
            cached_names=tuple(sorted(reach.cached_names)),
            changes_state=reach.changes_state,
        )

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if self._bulk is None or buffer.raw().nbytes < _BULK_BYTES:
            return True
        self._bulk.append(buffer.raw())
        return False


def _imports_for_effects(script: Script) -> tuple[str, ...]:
    """`import hdf5plugin`, in a script that never names it again."""
    main = vars(sys.modules["__main__"])
    found = script.main
    return tuple(
        name
        for level, name, names in sorted(found.imports)
        if not level and not names and name in sys.modules
        if (package := name.partition(".")[0]) not in sys.stdlib_module_names
        if main.get(package) is sys.modules[package] and not is_users_module(main[package])
        if package in found.globals and not found.globals[package].paths and package != "daskrig"
    )
