"""Put a call's account in place on a worker while a batch runs, and take it away afterwards.

Between batches the user's modules are at rest: they hold what their import and setup steps built.
A batch lays the driver's values over them, and items change only those copies.
"""

import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from contextvars import Token
from functools import partial
from typing import Any, NamedTuple

from daskrig._snapshot import classes
from daskrig._snapshot.state import generators, settings
from daskrig._snapshot.state.header import Header, process_id
from daskrig._snapshot.state.variables import (
    MISSING,
    Key,
    Variable,
)
from daskrig._snapshot.worker import environ, modules, opened_files, overlay, sharing, turns
from daskrig._snapshot.worker.caches import caches
from daskrig._snapshot.worker.loading import AccountLoader, Addition
from daskrig._snapshot.worker.opened_files import Opened

__all__ = ["Addition", "LoadedSnapshot", "Place", "current_folder"]


class Place(NamedTuple):
    """The driver's folder and import path, for a worker that follows them."""

    folder: str
    import_path: tuple[str, ...]


_process_settings: list[contextlib.ExitStack] = []  # The first batch adds one, the last closes it.


class _Batch:
    """What one batch has put in place so far. `contextmanager` would add a third to its cost."""

    def __init__(self, snapshot: "LoadedSnapshot", additions: Sequence[Addition], afresh: bool):
        self.snapshot = snapshot
        self.additions = additions
        self.afresh = afresh
        self.thread = threading.get_ident()
        # Under `debug`, an item may make a call of its own, which can't wait for it.
        self.is_nested = self.thread in dict(turns.running)
        self.laid: list[Key] = []
        self.watch: environ.Watch | None = None
        self.copies: Token[classes.Copies | None] | None = None
        self.settings: contextlib.ExitStack | None = None  # of this thread
        self.is_running = False

    def __enter__(self) -> None:
        try:
            with contextlib.nullcontext() if self.is_nested else turns.turn:
                self.snapshot._enter(self)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.snapshot._leave(self)


class LoadedSnapshot:
    """One call's account, or one step's. Any of a worker's threads may enter `in_place`."""

    def __init__(
        self,
        frames: Sequence[Any],
        place: Place | None,
        for_step: bool = False,
        on_callers_thread: bool = False,
        are_calls: bool = False,  # Each item is a `submit`, and one thread runs them all.
    ) -> None:
        self._frames = frames
        self._place = place
        self._for_step = for_step
        self._are_calls = are_calls
        self._header: Header = pickle.loads(frames[0])
        self._in_driver = self._header.driver == process_id()
        # A foreign cluster's workers may be threads beside the script, whose variables it goes on
        # using. Nothing is laid over those, and `sharing` checks them instead.
        self._is_beside_script = self._in_driver and not (for_step or on_callers_thread)
        chosen = self._header.settings
        process_wide = {k: v for k, v in chosen.items() if not settings.SETTINGS[k].per_thread}
        # What holds for a whole process.
        self._surroundings = (place, self._header.environment.changed, process_wide)
        self._left: dict[str, Any] = {}  # environment variables that its items have set
        self._folder = ""  # in which its batch began, if its items may leave that
        self._headers = [self._header]  # of all the parts that have arrived
        self._sources = self._header.sources  # of all those
        self._reset()

    @property
    def fn(self) -> Any:
        return self._account.fn

    def _reset(self) -> None:
        self._account = AccountLoader(self._frames, self._for_step, self._in_driver)
        self._generation: modules.Generation | None = None

    def in_place(self, additions: Sequence[Addition] = (), afresh: bool = False) -> _Batch:
        """With `afresh`, the call starts with empty caches, so all its files are seen opened."""
        return _Batch(self, additions, afresh)

    def checked(self, report: Callable[[Opened], None] | None) -> Callable[..., Any]:
        """The function, inside only those checks that it needs. `report` gets each item's files."""
        account = self._account
        fn: Callable[..., Any] = partial(_apply, account.fn) if self._are_calls else account.fn
        if self._is_beside_script and account.variables:
            fn = partial(sharing.run_beside_script, account, fn)
        elif self._are_calls and account.variables:
            fn = partial(sharing.run_beside_others, account, fn)
        if account.draw_check:
            generators.expect_arguments()
            variables = [(str(each.name), each.value) for each in account.variables]
            fn = partial(account.draw_check.run, fn, [("", account.fn), *variables])
        if report or caches.may_keep_files:
            fn = partial(opened_files.run_watched, fn, account.header.cached_names, report)
        return fn

    def note_state(self) -> None:
        """Call it in place, before items run."""
        self._account.note_state()

    def has_changed(self) -> bool:
        """Whether items have changed what the function carries, other than by filling a cache."""
        has_moved = bool(self._folder) and self._folder != current_folder()
        return has_moved or bool(self._left) or self._account.has_changed()

    def _enter(self, batch: _Batch) -> None:
        additions = batch.additions
        if self._account.shared and sharing.is_spoilt(self._account):
            self._reset()
        for header, _ in additions[len(self._headers) - 1 :]:
            self._headers.append(pickle.loads(header))
            self._sources = self._sources | self._headers[-1].sources
        is_first = not self._account.loaded_parts
        turns.wait_for(self._can_share_process)
        if self._place:
            _go_to(self._place)
        if self._headers[-1].needs_own_process and not (self._for_step or self._is_beside_script):
            self._folder = current_folder()
        if not self._in_driver:
            self._choose_generation()
        sys.setrecursionlimit(max(sys.getrecursionlimit(), self._header.recursion_limit))
        self._lay(self._environment(), batch)
        if not self._for_step:
            batch.watch = environ.Watch(self._left)
        batch.copies = classes.current.set(self._account.copies)
        if self._account.loaded_parts <= len(additions):
            self._load(additions)
        self._lay_variables(batch, batch.afresh and is_first)
        with turns.changed:
            if self._header.settings and not self._for_step:
                self._apply_settings(batch)
            turns.running.append((batch.thread, self))
            batch.is_running = True
            modules.items_running += not self._for_step

    def _apply_settings(self, batch: _Batch) -> None:
        if not (self._is_beside_script or modules.items_running):
            _process_settings.append(undo := contextlib.ExitStack())
            settings.apply(self._header.settings, undo, per_thread=False)
        batch.settings = contextlib.ExitStack()
        settings.apply(self._header.settings, batch.settings, per_thread=True)

    def _load(self, additions: Sequence[Addition]) -> None:
        try:
            self._account.load([body for _, body in additions], self._headers[-1])
        except BaseException:
            self._reset()  # The memo is spoilt. The next batch starts again, and fails alike.
            raise

    def _lay_variables(self, batch: _Batch, afresh: bool) -> None:
        account = self._account
        account.shared = []
        if turns.running and not self._is_beside_script:
            turns.wait_for(self._can_run_beside)
            for other in turns.others():
                sharing.note(account, other._account)
        outdated = []
        if self._for_step:
            account.digests()  # now, before the step changes any
        elif not self._in_driver:
            surroundings = (self._surroundings, self._header.settings)
            outdated = caches.prepare(account.variables, account.digests, surroundings, afresh)
        self._lay(account.variables, batch)
        for function in outdated:
            function.recompile()

    def _can_run_beside(self, other: "LoadedSnapshot") -> bool:
        are_calls = self._are_calls and other._are_calls
        return other is self or sharing.is_possible(self._account, other._account, are_calls)

    def _lay(self, variables: list[Variable], batch: _Batch) -> None:
        if variables and not self._is_beside_script:
            batch.laid += overlay.lay(variables, batch.is_nested)

    def _leave(self, batch: _Batch) -> None:
        with turns.changed:
            try:
                # The variables go back first: a batch that is woken must find the modules at rest.
                if batch.settings:
                    batch.settings.close()
                if batch.is_running and self._folder:
                    _enter_folder(self._folder)
                if batch.watch:
                    batch.watch.end()
                if batch.copies:
                    classes.current.reset(batch.copies)
                if batch.laid:
                    before = self._account.digests() if self._for_step else None
                    overlay.take_away(batch.laid, before)
                if self._left:
                    caches.distrust()
                modules.items_running -= batch.is_running and not self._for_step
                if _process_settings and not modules.items_running:
                    _process_settings.pop().close()
            finally:
                if batch.is_running:  # Last, since `wait_for` first looks without the lock.
                    turns.running.remove((batch.thread, self))
                turns.changed.notify_all()

    def _can_share_process(self, other: "LoadedSnapshot") -> bool:
        headers = [each._headers[-1] for each in (self, other)]
        ours, theirs = (each.environment.wanted for each in headers)
        if any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys()):
            return False
        is_exempt = self._for_step or other._for_step or self._is_beside_script
        if any(each.needs_own_process for each in headers):
            return is_exempt
        sets_variables = self._left or other._left or any(each.sets_variable for each in headers)
        if sets_variables and other is not self:
            return is_exempt
        return is_exempt or other._surroundings == self._surroundings

    def _choose_generation(self) -> None:
        modules.install()
        sources = self._sources
        generation = self._generation or modules.current
        folders = self._place.import_path if self._place else ()
        is_outdated = not self._generation and (
            generation.is_outdated(but=sources) or modules.is_shadowed(folders, but=sources)
        )
        if is_outdated or not generation.accepts(sources):
            turns.wait_for(lambda other: False)
            caches.clear()
            generation = modules.begin_generation(sources)
            self._reset()  # What was loaded so far refers to the old modules.
        elif generation is not modules.current:
            turns.wait_for(lambda other: False)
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


def _go_to(place: Place) -> None:
    modules.follow(place.import_path)
    _enter_folder(place.folder)


def _enter_folder(folder: str) -> None:
    try:
        os.chdir(folder)
    except OSError:  # This machine may not have it.
        return


def current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return ""


def _apply(fn: Callable[..., Any], args: tuple[Any, ...] | None, kwargs: dict[str, Any]) -> Any:
    """Run one `submit`. It has no `args` if it was cancelled."""
    return None if args is None else fn(*args, **kwargs)
