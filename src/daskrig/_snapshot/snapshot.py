"""One call's code and state, as they are when the call is made, and its items' arguments."""

import functools
import pickle
import sys
from collections.abc import Callable, Iterable, Set
from concurrent.futures import Future
from types import FunctionType
from typing import Any

from daskrig._snapshot.code.script import Script
from daskrig._snapshot.code.sources import digest_of
from daskrig._snapshot.context import CallContext, Environment
from daskrig._snapshot.driver.account import Account, Unsendable
from daskrig._snapshot.driver.compared import check_item
from daskrig._snapshot.driver.findings import Findings
from daskrig._snapshot.driver.ownership import Ownership
from daskrig._snapshot.driver.picklers import ArgumentPickler, Picklers, Step
from daskrig._snapshot.driver.recent import Look, Recent
from daskrig._snapshot.driver.unnamed import imports_for_effects, seeded_by_script
from daskrig._snapshot.items import is_flat
from daskrig._snapshot.state import settings
from daskrig._snapshot.state.generators import SeenGenerators
from daskrig._snapshot.state.header import Header, process_id
from daskrig._system import nans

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
        self.script = Script()
        self.additions: tuple[tuple[bytes, bytes], ...] = ()  # the parts after the first
        self.table: list[bytes] = []  # see `packer`
        self._step = step
        self._seen = seen
        self._account: Account | None = None  # None while a recent one's first part stands in
        self._frames: list[memoryview] = []
        self._digest = b""  # of those
        self._is_released = False
        self._look: Look | None = None  # kept if it has found a recent account
        look = Look({} if step else context.recent, (fn, self.settings), self.script)
        if (recent := look.recent) and self._is_as_then(recent):
            self._look = look
            self.findings = recent.findings  # shared, until an item brings code
            self._frames = list(recent.frames)
            self._digest = recent.digest
        else:
            self.findings = Findings()
            header = self._taken().header
            look.keep(self.findings, header, self._frames)

    # A `submit` of an unchanged function with plain arguments needs none of the next two.

    @functools.cached_property
    def ownership(self) -> Ownership:
        return Ownership(self.script, self.context.step_values)

    @functools.cached_property
    def _picklers(self) -> Picklers:
        self.findings = self.findings.copy()
        return Picklers(self.findings, self.ownership, self._step, self._seen or SeenGenerators())

    def release(self) -> None:
        """No more items will come. Let go of the driver's objects, which the memo holds."""
        self._is_released = True
        self._account = self._look = self.fn = None
        if "_picklers" in vars(self):
            self._picklers.reach.release()

    def carries_any(self, arguments: Iterable[Any]) -> bool:
        """Whether one is a list or a dict of the function's, and has to stay that."""
        return self.findings.follows_containers and bool(self._positions(set(map(id, arguments))))

    def arguments(self, args: tuple[Any, ...]) -> bytes:
        """Pickle one item's."""
        return self._pack(ArgumentPickler(self._picklers, None), args)

    def packer(self) -> Callable[[tuple[Any, ...]], bytes]:
        """Like `arguments`, but faster for many items. Its pickles need `table`. Call it once."""
        return functools.partial(self._pack, ArgumentPickler(self._picklers, self.table))

    def arguments_with_futures(self, args: tuple[Any, ...]) -> tuple[bytes, list[Future[Any]]]:
        """For a `submit`'s positional and keyword arguments.

        Also returns the futures among them whose values `futures.join` has to add.
        """
        positional, named = args
        if is_flat(positional) and is_flat([*named.values()]) and not self.findings.compared:
            data = pickle.dumps(args, 5)
            if not nans.may_be_in(data):
                return data, []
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
        if self.findings.follows_containers:
            pickler.last_memo = {}
        try:
            data = pickler.pack(args)
            if not (pickler.has_met_code or self.findings.follows_containers):
                return data
            has_news = pickler.has_news or not self._picklers.reach.is_done
            if has_news and (part := self._taken().add_part(pickler.take_news(), self._header)):
                # A new tuple, because another thread may be sending the old one.
                self.additions = (*self.additions, part)
            if self.findings.compared:
                check_item(self.findings.compared, args)
            if pickler.has_met_function:
                data = pickler.with_shared_globals(args, data)
            data = pickler.with_tokens(args, data, self._carried_in(pickler, args))
        except BaseException:
            pickler.end_item()
            raise
        pickler.end_item()
        return data

    def _carried_in(self, pickler: ArgumentPickler, args: tuple[Any, ...]) -> list[tuple[int, Any]]:
        """The function's containers that are in the item too, with their tokens."""
        follows_all = self.findings.follows_containers
        if not (follows_all or pickler.has_met_function):
            return []
        memo = pickler.last_memo or pickler.memo_of(args)  # The item may have brought the `is`.
        found = [(at, memo[key][1]) for key, at in self._positions(memo.keys()).items()]
        return [pair for pair in found if follows_all or type(pair[1]) is FunctionType]

    def _positions(self, ids: Set[int]) -> dict[int, int]:
        """Where in the account's memo those of these objects are that are its containers."""
        if self._look and not self._account and self._look.containers().isdisjoint(ids):
            return {}
        positions = self._taken().containers()
        return {key: positions[key] for key in positions.keys() & ids}

    def _header(self) -> Header:
        found = self.findings
        may_change_variable = found.changes_alias and found.hands_on_variable
        return Header(
            *self._surroundings(found),
            sources={name: source.sent for name, source in found.sources.items()},
            settings=settings.for_code(self.settings, found.words),
            reseeded=tuple(sorted(found.seeded)),
            has_function_items=found.has_function_items,
            has_shared_generators=found.has_shared_generators,
            cached_names=tuple(sorted(found.cached_names)),
            caches=tuple(sorted(found.caches)),
            changes_state=found.changes_state,
            sets_variable=bool(found.constant_variables),
            needs_own_process=found.needs_own_process,
            needs_own_variables=found.compares_identity or may_change_variable,
            follows_containers=found.follows_containers,
        )

    def _surroundings(
        self, found: Findings
    ) -> tuple[str, int, tuple[str, ...], Environment, int, tuple[str, ...]]:
        """The header's first fields. The others follow from the findings and the state."""
        reads_variables = not (self._step or found.words.isdisjoint(READING_VARIABLES))
        return (
            process_id(),
            self.context.steps_taken,
            imports_for_effects(self.script),
            self.context.environment(found.texts if reads_variables else ()),
            sys.getrecursionlimit(),
            tuple(seeded_by_script(found, self.script)),
        )

    def _is_as_then(self, recent: Recent) -> bool:
        now = self._surroundings(recent.findings)
        return recent.header is not None and now == recent.header[: len(now)]
