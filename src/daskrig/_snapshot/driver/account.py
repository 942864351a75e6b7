"""Write the account of a call's code and state, in the driver.

The account is a list of parts. The first has the function. An item that brings code of its own,
such as an instance of another class, adds one. A part is a `Header`, and then a series of pickles
that share one memo with all earlier parts.
"""

import io
import pickle
import types
from collections.abc import Callable
from typing import Any

from daskrig._snapshot.code.culprits import name_within
from daskrig._snapshot.driver.picklers import AccountPickler, Picklers
from daskrig._snapshot.driver.unnamed import patches, subclasses
from daskrig._snapshot.identities import is_container
from daskrig._snapshot.state.header import Header
from daskrig._snapshot.state.references import module_globals
from daskrig._snapshot.state.variables import MISSING, Reference, Variable
from daskrig._system import nans

_BULK_BYTES = 64 * 1024  # Buffers from this size stay outside the first part's pickle.


class Account:
    header: Header  # of the latest part

    def __init__(self, picklers: Picklers) -> None:
        self._picklers = picklers
        self._extras: set[tuple[int, str]] = set()
        self._bulk: list[memoryview] | None = []
        self._containers: dict[int, int] | None = None
        self._written: list[tuple[list[Any], bool]] = []  # in this part; whether they are variables
        self._file = io.BytesIO()
        self._pickler = AccountPickler(self._file, picklers, buffer_callback=self._is_in_band)

    def write_first_part(self, fn: Any, describe: Callable[[], Header]) -> list[memoryview]:
        """`describe` is asked once all the code has been met."""
        try:
            body = self._write([fn])
            # Only from here on, since it would double the time for a large table with no NaN.
            self._pickler.persistent_id = nans.persistent_id
            if nans.may_be_in(body):
                body = self._write_again()
            self.header = describe()
        except Exception as error:
            culprit = self._pickler.last
            raise Unsendable(name_within([("", fn)], lambda value: value is culprit)) from error
        header = pickle.dumps(self.header, 5)
        frames = [memoryview(header), memoryview(body), *(self._bulk or ())]
        self._bulk = None
        return frames

    def add_part(
        self, classes: list[type], describe: Callable[[], Header]
    ) -> tuple[bytes, bytes] | None:
        """`None` if it says nothing new. What is pickled must be sent, since the memo has it."""
        body = nans.named(self._write(classes))
        earlier = self.header
        now = describe()
        self.header = now._replace(  # These stay as they were at the moment of the call.
            steps_taken=earlier.steps_taken,
            imports=earlier.imports,
            environment=now.environment._replace(changed=earlier.environment.changed),
            settings=earlier.settings,
        )
        if self.header == earlier and not body:
            return None
        sources = {name: sent for name, sent in now.sources.items() if name not in earlier.sources}
        return pickle.dumps(self.header._replace(sources=sources), 5), body

    def containers(self) -> dict[int, int]:
        """The lists, dicts and arrays in all parts: their positions in the memo, by their ids."""
        if self._containers is None:
            memo = self._pickler.memo.copy().items()
            self._containers = {key: at for key, (at, each) in memo if is_container(each)}
        return self._containers

    def _write(self, first: list[Any]) -> bytes:
        self._empty_part()
        if first:
            self._dump(first, are_variables=False)
        self._picklers.sending_variables = True  # Trials of them need to know too.
        while found := self._picklers.reach.take() or self._more():
            self._dump(found, are_variables=True)
        self._picklers.sending_variables = False
        if self._file.tell():  # Else items that bring nothing new would each copy the memo.
            self._containers = None
        return self._file.getvalue()

    def _write_again(self) -> bytes:
        """The first part, from an empty memo. It meets only what has been met."""
        written = self._written
        self._empty_part()
        self._bulk = []
        self._pickler.begin_again()
        for values, are_variables in written:
            self._dump(values, are_variables)
        self._picklers.sending_variables = False
        self._pickler.take_generators()
        self._pickler.take_instances()
        return nans.named(self._file.getvalue())

    def _empty_part(self) -> None:
        self._written = []
        self._file.seek(0)
        self._file.truncate()

    def _dump(self, values: list[Any], are_variables: bool) -> None:
        self._picklers.sending_variables = are_variables
        self._pickler.dump(values)
        self._written.append((values, are_variables))

    def _more(self) -> list[Any]:
        """What is known to matter only once all the code has been read."""
        findings = self._picklers.findings
        found = self._pickler.take_generators()
        found += [cls for cls in subclasses(findings) if self._is_new(cls, "")]
        for owner, name in patches(findings, self._picklers.script):
            value = vars(owner).get(name, MISSING)
            if self._is_new(owner, name) and self._picklers.can_send(value):
                if isinstance(owner, types.ModuleType):
                    findings.add_source(owner.__name__)
                    owner = Reference(module_globals, (owner.__name__,))
                found.append(Variable(owner, name, value))
        return found or self._pickler.take_instances()

    def _is_new(self, owner: Any, name: str) -> bool:
        is_new = (id(owner), name) not in self._extras
        self._extras.add((id(owner), name))
        return is_new

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if self._bulk is None or buffer.raw().nbytes < _BULK_BYTES:
            return True
        self._bulk.append(buffer.raw())
        return False


class Unsendable(Exception):
    """The function can't be pickled. `__cause__` says why, and `name` where, if that is known."""

    def __init__(self, name: str | None) -> None:
        self.name = name
