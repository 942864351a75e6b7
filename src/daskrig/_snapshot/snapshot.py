"""Take the account of a call in the driver, and pickle its items' arguments.

The account is a list of parts. The first has the function. An item that brings code of its own,
such as an instance of another class, adds one. A part is a `Header`, which a worker needs before
it can unpickle, and then a series of pickles that share one memo with all earlier parts.
"""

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
from typing import Any, NamedTuple

from daskrig._snapshot import generators, settings
from daskrig._snapshot.context import CallContext, Environment
from daskrig._snapshot.ownership import Ownership
from daskrig._snapshot.picklers import AccountPickler, ArgumentPickler, Picklers, Step
from daskrig._snapshot.reach import Findings, patches, subclasses
from daskrig._snapshot.recent import Look
from daskrig._snapshot.references import module_globals
from daskrig._snapshot.script import Script
from daskrig._snapshot.sources import SentText
from daskrig._snapshot.user_code import (
    is_users_module,
)
from daskrig._snapshot.variables import MISSING, Reference, Variable, name_within

READING_VARIABLES = {"environ", "getenv", "environb", "expandvars"}
_BULK_BYTES = 64 * 1024  # Buffers from this size stay outside the first part's pickle.
_IMPORT = uuid.uuid4().hex


def process_id() -> str:
    """Tells a worker whether it is in the driver's own process."""
    return f"{_IMPORT}-{os.getpid()}"


class Header(NamedTuple):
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


@dataclass(frozen=True)
class _FirstPart:
    """What a later snapshot needs, to use it again."""

    header: Header | None
    frames: tuple[memoryview, ...]
    digest: bytes
    sent_classes: frozenset[type]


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
        self.table: list[bytes] = []  # see `packer`
        self._bulk: list[memoryview] | None = None
        self._frames: list[memoryview] = []
        self._digest = b""  # of those
        self._file = io.BytesIO()
        self._pickler: AccountPickler | None = None  # None while an earlier account stands in
        self._is_released = False
        if step:
            self._take()
        else:
            self._take_unless_recent()

    def release(self) -> None:
        """No more items will come. Let go of the driver's objects, which the memo holds."""
        self._is_released = True
        self._pickler = self.fn = None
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
        if not self._is_released:  # What later items bring has to share this part's memo.
            self._account_pickler()
        frames = self._frames
        self._frames = []
        return frames

    def digest(self) -> bytes:
        """Equal for two snapshots of this process that a worker could not tell apart."""
        self._digest = self._digest or _digest_of(self._frames)
        added = [frame for part in self.additions for frame in part]
        return _digest_of([self._digest, *added]) if added else self._digest

    def patches(self) -> Iterator[tuple[Any, str]]:
        return patches(self.reach, self.script)

    def _take_unless_recent(self) -> None:
        look = Look(self.context.recent, (self.fn, self.settings), self.script)
        part: _FirstPart | None = look.account
        if part and self._make_header(look.findings) == part.header:
            look.findings.copy_to(self.reach)
            self._picklers.sent_classes |= part.sent_classes
            self._frames = list(part.frames)
            self._digest = part.digest
        else:
            self._take()
            look.keep(self.reach, self._copy_first_part)

    def _copy_first_part(self) -> _FirstPart:
        frames = tuple(memoryview(bytes(frame)) for frame in self._frames)
        sent_classes = frozenset(self._picklers.sent_classes)
        return _FirstPart(self._header, frames, self.digest(), sent_classes)

    def _take(self) -> None:
        """Write the first part."""
        bulk: list[memoryview] = []
        self._bulk = bulk
        self._pickler = AccountPickler(self._file, self._picklers, buffer_callback=self._is_in_band)
        try:
            part = self._write_part([self.fn])
        except Exception as error:
            culprit = self._pickler.last
            name = name_within([("", self.fn)], lambda value: value is culprit)
            raise Unsendable(name) from error
        assert part is not None
        self._frames = [memoryview(part[0]), memoryview(part[1]), *bulk]
        self._digest = b""
        self._bulk = None

    def _account_pickler(self) -> AccountPickler:
        if self._pickler is None:
            self._take()
        assert self._pickler is not None
        return self._pickler

    def _write_part(self, first: list[Any]) -> tuple[bytes, bytes] | None:
        """`None` if it says nothing new. What is pickled must be sent, since the memo has it."""
        pickler = self._account_pickler()
        self._file.seek(0)
        self._file.truncate()
        if first:
            pickler.dump(first)
        self._picklers.sending_variables = True
        while found := self.reach.take() or self._more(pickler):
            pickler.dump(found)
        self._picklers.sending_variables = False
        earlier = self._header
        self._header = header = self._make_header(self.reach)
        if header == earlier and not self._file.tell():
            return None
        if earlier:
            sources = {k: v for k, v in header.sources.items() if k not in earlier.sources}
            header = header._replace(sources=sources)
        return pickle.dumps(header, 5), self._file.getvalue()

    def _more(self, pickler: AccountPickler) -> list[Any]:
        """What is known to matter only once all the code has been read."""
        found: list[Any] = pickler.take_generators()
        for owner, name in self.patches():
            if (id(owner), name) not in self._extras:
                self._extras.add((id(owner), name))
                value = vars(owner).get(name, MISSING)
                if self._picklers.can_send(value):
                    if isinstance(owner, types.ModuleType):
                        self.reach.source(owner.__name__)
                        owner = Reference(module_globals, (owner.__name__,))
                    found.append(Variable(owner, name, value))
        for cls in subclasses(self.reach):
            if (id(cls), "") not in self._extras:
                self._extras.add((id(cls), ""))
                found.append(cls)
        return found

    def _make_header(self, reach: Findings) -> Header:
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


def _digest_of(frames: list[Any]) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for frame in frames:
        digest.update(frame)
    return digest.digest()


def _imports_for_effects(script: Script) -> tuple[str, ...]:
    """`import hdf5plugin`, in a script that never names it again."""
    main = vars(sys.modules["__main__"])
    found = script.main
    return tuple(
        name
        for name, package in found.unused_imports
        if name in sys.modules and package not in sys.stdlib_module_names and package != "daskrig"
        if main.get(package) is sys.modules[package] and not is_users_module(main[package])
    )
