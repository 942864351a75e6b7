"""The results of one `map` or `stream` in a checkpoint: which can be used, and keeping new ones."""

import os
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from daskrig._checkpoint.fingerprint.content import Speller, hash_of
from daskrig._checkpoint.fingerprint.function import fingerprint, variables_named
from daskrig._checkpoint.fingerprint.identity import first_forms
from daskrig._checkpoint.fingerprint.keys import Keys
from daskrig._checkpoint.fingerprint.names import Names
from daskrig._checkpoint.inputs import Facts, Inputs
from daskrig._checkpoint.store.folder import Store
from daskrig._snapshot.snapshot import READING_VARIABLES, Snapshot
from daskrig._snapshot.state.pickling import ATOMS
from daskrig._snapshot.state.variables import MISSING
from daskrig._snapshot.worker.opened_files import Opened
from daskrig._system import nans
from daskrig._units import count_text

# A pickle ends with a full stop, and ignores what follows: here the facts, their length, and this.
_HAS_FACTS = b"!"
_NO_FACTS = Facts()
_MOST_CODE = 256
_DETAILS = "the code or the types in an item"


class KeptResults:
    """`find` runs on the thread that reads the items, and `keep` on the dispatcher's."""

    def __init__(
        self,
        folder: Any,
        snapshot: Snapshot,
        key: Callable[..., Any] | None,
        if_changed: str,
        outputs: Iterable[str],
        notify: Callable[[str], None],
    ) -> None:
        self._snapshot = snapshot
        self._notify = notify
        self._function = fingerprint(snapshot)
        self._reads_variables = not self._function.words.isdisjoint(READING_VARIABLES)
        self._keys = Keys(key, snapshot.ownership, snapshot.findings.iterates_argument)
        self._told_of_unloadable = False
        self._code: dict[Any, tuple[bytes, Names]] = {}
        self._waiting: dict[int, tuple[bytes, Facts]] = {}  # by index, for items that are to run
        self._outdated = 0
        self._example = ""
        self.checkpoint = Store(folder, self._function.parts, if_changed, notify)
        try:
            self._inputs = Inputs(
                self.checkpoint, self._function, if_changed == "keep", outputs, notify
            )
        except BaseException:
            self.checkpoint.close()
            raise

    def find(self, index: int, args: tuple[Any, ...], may_run: bool = False) -> Any:
        """The item's result, if the serial loop would still give it. Else `MISSING`.

        With `may_run`, a new result can be kept even if one is found, until `forget`.
        """
        found = MISSING
        key = self._keys(args)
        names, details = (None, "") if self._names_nothing(args) else self._look_into(args)
        payload = self.checkpoint.get(key)
        if payload is not None and self._is_current(payload, details):
            try:
                found = pickle.loads(payload)
            except Exception as error:
                self._tell_of_unloadable(error)
        if found is not MISSING and not may_run:
            return found
        facts = _NO_FACTS
        if names is not None:
            facts = self._inputs.named(names, of_item=True)
            facts.details = details
        self._waiting[index] = (key, facts or _NO_FACTS)
        return found

    def forget(self, index: int) -> None:
        self._waiting.pop(index, None)

    def note_failures(self, opened: Sequence[Opened]) -> None:
        """An item that fails may still have written a file, or filled a cache."""
        self._inputs.note(opened, [_NO_FACTS])

    def keep(
        self, indices: Sequence[int], values: Sequence[Any], opened: Mapping[int, Opened]
    ) -> None:
        """`values` are atoms and pickles. `opened` is by index."""
        waiting = [self._waiting.pop(index) for index in indices]
        for index, (_, facts) in zip(indices, waiting, strict=True) if opened else ():
            # A cache of files by name serves the items that name them, and each has its stamp.
            for path in facts.files.keys() & opened[index].kept.keys() if index in opened else ():
                del opened[index].kept[path]
        named = [facts for _, facts in waiting if facts is not _NO_FACTS]
        self._inputs.note(list(opened.values()), named or [_NO_FACTS])
        payloads = [_pickled(v) if type(v) in ATOMS else bytes(v) for v in values]
        if self._inputs.has_shared_facts:
            for at, (index, (_, facts)) in enumerate(zip(indices, waiting, strict=True)):
                payloads[at] += self._trailer(facts, opened.get(index))
        self.checkpoint.add([key for key, _ in waiting], payloads)

    def tell_of_changes(self) -> None:
        """Call it once the input has been read, when the count is known."""
        count = self._outdated
        self._outdated = 0
        if count:
            self._notify(
                f"{count_text(count, 'item')} in the checkpoint {self.checkpoint.folder} will be "
                f"run again, because {self._example} has changed"
                f"{', for one' if count > 1 else ''}. "
                'To use such results anyway, pass if_changed="keep".'
            )

    def _tell_of_unloadable(self, error: Exception) -> None:
        if not self._told_of_unloadable:
            self._told_of_unloadable = True
            self._notify(
                f"A result in the checkpoint {self.checkpoint.folder} can't be loaded "
                f"({type(error).__name__}: {error}). Such items are run again."
            )

    def _trailer(self, facts: Facts, opened: Opened | None) -> bytes:
        files = (opened.read if opened else {}) | facts.files
        data = Facts(files, facts.folders, facts.details, self._inputs.run).encode()
        return data + len(data).to_bytes(4, "little") + _HAS_FACTS

    def _is_current(self, payload: bytes, details: str) -> bool:
        if not payload.endswith(_HAS_FACTS):
            return True
        end = len(payload) - 5
        facts = Facts.decode(payload[end - int.from_bytes(payload[end:-1], "little") : end])
        cause = self._inputs.changed(facts)
        if cause and cause.startswith(os.path.join(os.getcwd(), "")):
            cause = os.path.relpath(cause)
        is_like = facts.details == details or self._inputs.is_accepted(facts.details, details)
        if not cause and is_like:
            return True
        self._outdated += 1
        if cause and (self._outdated == 1 or self._example is _DETAILS):
            self._example = cause
        self._example = self._example or _DETAILS
        return False

    def _names_nothing(self, args: tuple[Any, ...]) -> bool:
        """A short cut for numbers and texts."""
        for arg in args:
            if type(arg) is str and not (self._reads_variables or self._keys.details):
                if self._inputs.may_name_file(arg):
                    return False
            elif type(arg) not in ATOMS:
                return False
        return True

    def _look_into(self, args: tuple[Any, ...]) -> tuple[Names, str]:
        """What the arguments name, and a digest of all about them that their key leaves out."""
        names = Names()
        for arg in args:
            names.collect(arg)
        names.resolve_outputs(None)
        details = self._keys.details
        if variables := variables_named(self._snapshot, self._function.words, names):
            details += Speller().spell(variables)
        if len(self._code) > _MOST_CODE:
            self._code.clear()
        digests = []
        for code in names.code:
            if code not in self._code:
                found = fingerprint(self._snapshot, code)
                self._code[code] = (hash_of(Speller().spell(first_forms(found.parts))), found.names)
            digests.append(self._code[code][0])
            names.add(self._code[code][1])
        details += b"".join(sorted(digests))
        return names, hash_of(details).hex() if details else ""


def _pickled(atom: Any) -> bytes:
    return pickle.dumps(atom, 5) if atom == atom else nans.dumps(atom)
