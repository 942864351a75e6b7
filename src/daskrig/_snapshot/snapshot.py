"""One call's code and state, as they are when the call is made, and its items' arguments."""

import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from daskrig._snapshot import settings
from daskrig._snapshot.account import Account, Unsendable
from daskrig._snapshot.context import CallContext
from daskrig._snapshot.digests import digest_of
from daskrig._snapshot.findings import Findings
from daskrig._snapshot.generators import SeenGenerators
from daskrig._snapshot.header import Header, process_id
from daskrig._snapshot.ownership import Ownership
from daskrig._snapshot.picklers import ArgumentPickler, Picklers, Step
from daskrig._snapshot.recent import Look
from daskrig._snapshot.script import Script
from daskrig._snapshot.unnamed import imports_for_effects, seeded_by_script

__all__ = ["READING_VARIABLES", "Snapshot", "Unsendable"]

READING_VARIABLES = {"environ", "getenv", "environb", "expandvars"}


class Snapshot:
    """One thread at a time may pickle arguments, while any other reads `additions` and `table`.

    `seen` has the generators that earlier items were given, if those are not this call's.
    """

    def __init__(
        self,
        fn: Any,
        context: CallContext,
        *,
        step: Step = None,
        seen: SeenGenerators | None = None,
    ) -> None:
        self.fn = fn
        self.context = context
        self.settings = settings.capture()
        self.ownership = Ownership(Script(), context.step_values)
        self._picklers = Picklers(self.ownership, step, seen or SeenGenerators())
        self.reach = self._picklers.reach
        self.additions: tuple[tuple[bytes, bytes], ...] = ()  # the parts after the first
        self.table: list[bytes] = []  # see `packer`
        self._account: Account | None = None  # None while a recent one's first part stands in
        self._frames: list[memoryview] = []
        self._digest = b""  # of those
        self._is_released = False
        look = Look({} if step else context.recent, (fn, self.settings), self.reach.script)
        if (recent := look.recent) and self._header(recent.findings) == recent.header:
            recent.findings.copy_to(self.reach)
            self._frames = list(recent.frames)
            self._digest = recent.digest
        else:
            header = self._taken().header
            look.keep(self.reach, header, self._frames)

    def release(self) -> None:
        """No more items will come. Let go of the driver's objects, which the memo holds."""
        self._is_released = True
        self._account = self.fn = None
        self.reach.release()

    def arguments(self, args: tuple[Any, ...]) -> bytes:
        """Pickle one item's."""
        return self._pack(ArgumentPickler(self._picklers, None), args)

    def packer(self) -> Callable[[tuple[Any, ...]], bytes]:
        """Like `arguments`, but faster for many items. Its pickles need `table`. Call it once."""
        return functools.partial(self._pack, ArgumentPickler(self._picklers, self.table))

    def arguments_with_futures(self, args: tuple[Any, ...]) -> tuple[bytes, list[Future[Any]]]:
        """Also return the futures among them whose values `futures.join` has to add."""
        pickler = ArgumentPickler(self._picklers, None)
        pickler.awaited = []
        return self._pack(pickler, args), pickler.awaited

    def can_send(self, value: Any) -> bool:
        return self._picklers.can_send(value)

    def take_frames(self) -> list[memoryview]:
        """The first part: its header, its body, and views of the large arrays left out of it."""
        if not self._is_released:  # What later items bring has to share this part's memo.
            self._taken()
        frames = self._frames
        self._frames = []
        return frames

    def digest(self) -> bytes:
        """Equal for two snapshots of this process that a worker could not tell apart."""
        self._digest = self._digest or digest_of(*self._frames)
        added = [frame for part in self.additions for frame in part]
        return digest_of(self._digest, *added) if added else self._digest

    def _taken(self) -> Account:
        if self._account is None:
            self._account = Account(self._picklers)
            self._frames = self._account.write_first_part(self.fn, self._header)
            self._digest = b""
        return self._account

    def _pack(self, pickler: ArgumentPickler, args: tuple[Any, ...]) -> bytes:
        try:
            data = pickler.pack(args)
            if pickler.has_met_code:
                data = pickler.with_tokens(args, data)
        except BaseException:
            pickler.end_item()
            raise
        if pickler.has_met_code:
            pickler.end_item()
            has_news = pickler.has_news or not self.reach.is_done
            if has_news and (part := self._taken().add_part(pickler.take_news(), self._header)):
                # A new tuple, because another thread may be sending the old one.
                self.additions = (*self.additions, part)
        return data

    def _header(self, found: Findings | None = None) -> Header:
        found = found or self.reach
        script = self.reach.script
        reads_variables = found.words & READING_VARIABLES and not self._picklers.step
        return Header(
            driver=process_id(),
            steps_taken=self.context.steps_taken,
            sources={name: source.sent for name, source in found.sources.items()},
            imports=imports_for_effects(script),
            environment=self.context.environment(found.texts if reads_variables else ()),
            settings=settings.for_code(self.settings, found.words),
            recursion_limit=sys.getrecursionlimit(),
            seeded=tuple(seeded_by_script(found, script)),
            reseeded=tuple(sorted(found.reseeded)),
            has_shared_generators=self._picklers.has_shared_generators,
            cached_names=tuple(sorted(found.cached_names)),
            caches=tuple(sorted(found.caches)),
            changes_state=found.changes_state,
        )
