"""The files that a call's items read, and whether they are still as they were.

An item's facts are the stamps of the files that its arguments name or that it opened. What holds
for all the items of one run, such as the files that the function names, is stored once, as a note.
So is the listing of a folder. A stamp is taken before the item reads, so an edit in mid-run shows.
"""

import json
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil

from daskrig._checkpoint.fingerprint.content import hash_of
from daskrig._checkpoint.fingerprint.function import Fingerprint
from daskrig._checkpoint.fingerprint.names import Names
from daskrig._checkpoint.store.folder import Store
from daskrig._snapshot.code.sources import Stamp, users_modules
from daskrig._snapshot.worker.opened_files import SYSTEM_FILE, Opened, may_be_stored, stamp_of

Stamps = dict[str, Stamp | None]
_UNKNOWN = (-2, 0)  # the stamp of a version that no later look can find
_LOOKING = {"exists", "lexists", "isfile", "is_file", "isdir", "is_dir"}
_LOOKING |= {"stat", "getsize", "access"}
_ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_MANY_NAMES = 100
_SLOW_LISTING_SECONDS = 5.0


@dataclass
class Facts:
    files: Stamps = field(default_factory=dict)
    folders: dict[str, str] = field(default_factory=dict)  # the name of each one's listing
    details: str = ""  # a digest of what an item's key leaves out
    run: str = ""

    def __bool__(self) -> bool:
        return bool(self.files or self.folders or self.details)

    def encode(self) -> bytes:
        return json.dumps({name: value for name, value in vars(self).items() if value}).encode()

    @staticmethod
    def decode(data: bytes) -> "Facts":
        facts = Facts(**json.loads(data))
        facts.files = {path: stamp and tuple(stamp) for path, stamp in facts.files.items()}  # type: ignore[misc]
        return facts


@dataclass
class _Run:
    """What is known now of the facts that all the items of an earlier run share."""

    folder: str  # its current one
    changed: str | None = None
    grown: list[tuple[str, str]] = field(default_factory=list)  # folders, each with a new file


class Inputs:
    """One call's. `named` and `changed` run on the thread that reads its items, `note` on another.

    With `accept`, nothing counts as changed, now or in later calls.
    """

    def __init__(
        self,
        checkpoint: Store,
        function: Fingerprint,
        accept: bool,
        outputs: Iterable[str],
        notify: Callable[[str], None],
    ) -> None:
        self._checkpoint = checkpoint
        self._accept = accept
        self._notify = notify
        self._folder = os.getcwd()
        # Code is compared as code, so that a comment is no change.
        modules = [sys.modules["__main__"], *users_modules()]
        self._code_files = {
            os.path.abspath(getattr(each, "__file__", None) or ".") for each in modules
        }
        self._looks_for_files = not function.words.isdisjoint(_LOOKING)
        self._mere_words: set[str] = set()  # such as the keys of each item's dict
        self._lock = threading.Lock()
        self._written: set[str] = set()
        self._stored_as_written: set[str] = set()  # by this call, since it may clear the notes
        self._written_into: set[str] = set()
        self._listings: dict[str, tuple[str, Stamp | None]] = {}  # by folder, with its own stamp
        self._unstored: dict[str, Stamps] = {}  # listings, by name
        self._runs: dict[str, _Run | None] = {}
        self._compared: dict[tuple[str, str, str], tuple[str | None, str | None]] = {}
        self._accepted = {line for note in self._read("accepted") for line in note}
        self._mark_written(path for note in self._read("written") for path in note)
        self._mark_written([str(checkpoint.folder), *map(os.path.abspath, outputs)])
        self._shared = self.named(function.names)
        for taken, names in function.step_names:
            facts = self.named(names)
            # Workers may have read the file before this edit.
            stale = [path for path, stamp in facts.files.items() if stamp and stamp[1] > taken]
            self._shared.files |= facts.files | dict.fromkeys(stale, _UNKNOWN)
            self._shared.folders |= facts.folders
        if self._shared.files:  # The script's own log may be among its settings.
            logs = [
                file.path
                for file in psutil.Process().open_files()
                if getattr(file, "mode", "r") != "r"
            ]
            self._mark_written(path for path in logs if self._shared.files.get(path) != _UNKNOWN)
        self.run = secrets.token_hex(8)
        self._is_run_stored = False

    def named(self, names: Names, of_item: bool = False) -> Facts:
        """The present stamps of what these texts name."""
        facts = Facts(dict.fromkeys(names.erased, _UNKNOWN))
        texts = names.texts | (names.words - self._mere_words)
        for text in _plausible(texts) if len(texts) > _MANY_NAMES else texts:
            if not self.may_name_file(text):
                if text.isidentifier() and text in names.words:
                    self._mere_words.add(text)
                continue
            stamp = stamp_of(_expanded(text))
            if stamp is None and not self._looks_for_files:
                continue
            path = os.path.abspath(_expanded(text))
            if stamp is None:
                if may_be_stored(text, is_name=of_item and text in names.texts):
                    facts.files[path] = None
            elif re.match(SYSTEM_FILE, path) or path in self._code_files:
                continue
            elif stamp[0] >= 0:
                facts.files.setdefault(path, stamp)
            elif (text in names.texts or "." in os.path.basename(path)) and self._is_input(path):
                facts.folders[path] = self._listing(path)
        return facts

    def may_name_file(self, text: str) -> bool:
        """Most texts don't, and this finds that out in a third of the time of a `stat`."""
        try:
            return self._looks_for_files or os.access(_expanded(text), os.F_OK)
        except ValueError:  # It holds a null byte.
            return False

    def changed(self, facts: Facts) -> str | None:
        """The first file that is not as these facts say."""
        run = self._earlier_run(facts.run)
        if run is None:
            return "a file whose record is damaged"
        grown = list(run.grown)
        found = run.changed or self._compare(facts, run.folder, grown)
        for folder, new_file in grown:
            # An item that was seen to open its files there would have been seen to look for more.
            if not any(path.startswith(folder + os.sep) for path in facts.files):
                found = found or self._unless_accepted(new_file, None, stamp_of(new_file))
        return found

    def changed_in_any_run(self) -> str | None:
        """For a call whose items are kept or dropped together, and share all their facts."""
        runs = {name for note in self._read("runs") for name in note}
        return next(filter(None, [self.changed(Facts(run=name)) for name in sorted(runs)]), None)

    def is_accepted(self, *difference: Any) -> bool:
        line = hash_of(json.dumps(difference).encode()).hex()
        if self._accept and line not in self._accepted:
            self._accepted.add(line)
            self._store("accepted", [line])
        return line in self._accepted

    def note(self, opened: Collection[Opened], named: Collection[Facts] = ()) -> None:
        """Store what these items add to the notes. Call it before their results are stored.

        `named` are their facts from before they ran. Without those, all that they read is shared.
        """
        written = {path for each in opened for path in each.written}
        for facts in (self._shared, *(each for each in named if each.files or each.folders)):
            # A writer that can't be seen, such as a subprocess, shows by what has appeared.
            written |= {p for p, stamp in facts.files.items() if stamp is None and stamp_of(p)}
            written |= {
                os.path.join(path, "")
                for path in facts.folders
                if stamp_of(path) != self._listings[path][1]
            }
        if written := written - self._stored_as_written:
            self._stored_as_written |= written
            self._mark_written(written)
            self._store("written", sorted(written))
        shared = Facts()
        for each in opened:
            shared.files |= each.kept if named else each.kept | each.read
        shared.files = {
            p: stamp for p, stamp in shared.files.items() if p not in self._shared.files
        }
        self._shared.files |= shared.files
        has_facts = any(each.read for each in opened) or any(named)
        if not self._is_run_stored and (has_facts or self._shared.files or self._shared.folders):
            self._is_run_stored = True
            self._store("runs", [self.run])
            shared = Facts(self._shared.files, self._shared.folders, run=self._folder)
        with self._lock:
            listings = self._unstored
            self._unstored = {}
        for name, listing in listings.items():
            if self._checkpoint.get(_key(name)) is None:
                self._store(name, listing)
        if shared.files or shared.run:
            self._checkpoint.add([_key(self.run)], [shared.encode()])

    @property
    def has_shared_facts(self) -> bool:
        return self._is_run_stored

    def _read(self, note: str) -> list[Any]:
        return [json.loads(payload) for payload in self._checkpoint.get_all(_key(note))]

    def _store(self, note: str, value: Any) -> None:
        self._checkpoint.add([_key(note)], [json.dumps(value).encode()])

    def _mark_written(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._written.add(path)
            while (path := os.path.dirname(path)) not in self._written_into:
                self._written_into.add(path)

    def _is_input(self, folder: str) -> bool:
        """In a folder of outputs, or one that holds everything, only what items open counts."""
        inside = folder.rstrip(os.sep) + os.sep
        holds_all = any(
            (each + os.sep).startswith(inside) for each in (self._folder, os.path.expanduser("~"))
        )
        return not holds_all and folder not in self._written_into and folder not in self._written

    def _listing(self, folder: str) -> str:
        if folder not in self._listings:
            stamp = stamp_of(folder)
            listing = dict(self._list(folder))
            name = hash_of(json.dumps(listing).encode()).hex()
            self._listings[folder] = (name, stamp)
            with self._lock:
                self._unstored[name] = listing
        return self._listings[folder][0]

    def _list(self, folder: str) -> Iterator[tuple[str, Stamp | None]]:
        tell_at = time.monotonic() + _SLOW_LISTING_SECONDS
        for parent, folders, files in os.walk(folder):
            folders[:] = sorted(set(folders) - {"__pycache__", ".git", ".ipynb_checkpoints"})
            for name in sorted(files):
                path = os.path.join(parent, name)
                yield path[len(folder) + 1 :], stamp_of(path)
            if time.monotonic() > tell_at:
                tell_at = float("inf")
                self._notify(
                    f"Listing the files in {folder}, which the call names, so that the checkpoint "
                    "can notice a change. To skip this, put its name inside the function."
                )

    def _earlier_run(self, name: str) -> _Run | None:
        if name not in self._runs:
            notes = [Facts.decode(each) for each in self._checkpoint.get_all(_key(name))]
            folder = next((facts.run for facts in notes if facts.run), None)
            self._runs[name] = run = _Run(folder) if folder else None
            for facts in notes if run else ():
                assert run is not None
                run.changed = run.changed or self._compare(facts, run.folder, run.grown)
        return self._runs[name]

    def _compare(self, facts: Facts, was_in: str, grown: list[tuple[str, str]]) -> str | None:
        for path, stamp in facts.files.items():
            is_listing = stamp is not None and stamp[0] == -1
            is_output = path in self._written or (is_listing and path in self._written_into)
            for place in self._places(path, was_in) if stamp == _UNKNOWN or not is_output else ():
                now = stamp_of(place)
                if is_listing and now and not os.listdir(place):  # All that it read is gone.
                    continue
                if now not in (stamp, None) and self._unless_accepted(place, stamp, now):
                    return place
        for folder, name in facts.folders.items():
            for place in self._places(folder, was_in) if folder not in self._written_into else ():
                if (folder, place, name) not in self._compared:
                    self._compared[folder, place, name] = self._compare_folder(place, name)
                changed, new_file = self._compared[folder, place, name]
                if changed:
                    return changed
                if new_file:
                    grown.append((folder, new_file))
        return None

    def _compare_folder(self, folder: str, name: str) -> tuple[str | None, str | None]:
        """The first file that has changed, and the first that is new."""
        stored = self._read(name)
        if not stored:
            return folder, None
        was = {file: stamp and tuple(stamp) for file, stamp in stored[0].items()}
        now = dict(self._list(folder))
        is_store = any(each in now for each in _ZARR_METADATA)
        # Zarr removes a chunk that has become empty. Any other file that is gone changes nothing.
        different = [f for f in was if now.get(f) != was[f] and (f in now or is_store)]
        new = [file for file in now if file not in was]
        if (different or new) and self.is_accepted(folder, name, now):
            return None, None
        changed, new_file = (
            os.path.join(folder, each[0]) if each else None for each in (different, new)
        )
        return changed, new_file

    def _places(self, path: str, was_in: str) -> list[str]:
        """The same relative name means another file, if the project has been moved or copied."""
        if was_in == self._folder:
            return [path]
        return [path, os.path.normpath(os.path.join(self._folder, os.path.relpath(path, was_in)))]

    def _unless_accepted(self, path: str, was: Stamp | None, now: Stamp | None) -> str | None:
        return None if self.is_accepted(path, was, now) else path


def _key(note: str) -> bytes:
    return b"daskrig:" + hash_of(note.encode())[:8]


def _expanded(text: str) -> str:
    return os.path.expanduser(text) if text.startswith("~/") else text.removeprefix("file://")


def _plausible(texts: Iterable[str]) -> Iterator[str]:
    """Of many texts, those that are in their folder. One listing is cheaper than a look at each."""
    listings: dict[str, Collection[str] | None] = {}
    for text in texts:
        folder, name = os.path.split(_expanded(text).rstrip(os.sep))
        if folder not in listings:
            try:
                listings[folder] = set(os.listdir(folder or "."))
            except PermissionError:
                listings[folder] = None
            except (OSError, ValueError):
                listings[folder] = ()
        if (listing := listings[folder]) is None or name in listing:
            yield text
