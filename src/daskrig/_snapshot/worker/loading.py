"""Unpickle a call's account on a worker, part by part."""

import contextlib
import importlib
import io
import pickle
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from daskrig._snapshot import classes
from daskrig._snapshot.identities import Known, is_container
from daskrig._snapshot.state import generators
from daskrig._snapshot.state.digests import Digest
from daskrig._snapshot.state.generators import Carried
from daskrig._snapshot.state.header import Header
from daskrig._snapshot.state.references import OpenFile, Outline, Wrapper
from daskrig._snapshot.state.variables import (
    MISSING,
    Key,
    Unsent,
    Variable,
    read,
)
from daskrig._snapshot.worker import modules, overlay
from daskrig._snapshot.worker.caches import caches

Addition = tuple[bytes, bytes]  # a later part's header and body

_MANAGED_MEMBERS = {"__slotnames__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"}


class AccountLoader:
    """One copy of the function, and of the variables that are to be laid over the worker's."""

    header: Header  # of the latest part

    def __init__(self, frames: Sequence[Any], for_step: bool, in_driver: bool) -> None:
        self.fn: Any = None
        self.variables: list[Variable] = []
        self.shared: list[Variable] = []  # mutable ones that another call's batch has used too
        self.draw_check: generators.DrawCheck | None = None
        self.copies = classes.Copies(for_step)
        self.loaded_parts = 0
        self._first_body = frames[1]
        self._for_step = for_step
        self._in_driver = in_driver
        self._generators: list[Any] = []
        self._digests: dict[Key, bytes] = {}
        self._state = (0, b"")  # its digest, when this many parts had been loaded
        self._stream = io.BytesIO()  # One unpickler, and so one memo, reads part after part.
        self._unpickler = pickle.Unpickler(self._stream, buffers=frames[2:])

    def load(self, later_bodies: list[bytes], header: Header) -> None:
        """Load the parts that are new. After a failure it is of no more use."""
        self.header = header
        for name in () if self.loaded_parts else header.imports:
            with contextlib.suppress(ImportError):  # Most likely, the script doesn't need it.
                importlib.import_module(name)
        for body in [self._first_body, *later_bodies][self.loaded_parts :]:
            self._load_part(body)
        if header.follows_containers or header.has_function_items:
            memo: Any = self._unpickler.memo.copy().items()
            self.copies.carried |= {
                at: each for at, each in memo if type(each) is FunctionType or is_container(each)
            }
        seeded = () if self._in_driver else header.seeded  # There, items do continue the sequence.
        if self._generators or seeded or header.has_shared_generators:
            self.draw_check = generators.DrawCheck(self._generators, seeded, header.reseeded)

    def digests(self) -> dict[Key, bytes]:
        """Of each variable's value, as it was when this was first asked."""
        for variable in self.variables:
            if variable.key not in self._digests:
                self._digests[variable.key] = Digest(variable.value).bytes
        return self._digests

    def note_state(self) -> None:
        if self._state[0] != self.loaded_parts:
            self._state = (self.loaded_parts, self._digest_of_state())

    def has_changed(self) -> bool:
        return self._digest_of_state() != self._state[1]

    def _digest_of_state(self) -> bytes:
        values = [read(each.owner, each.name) for each in self.variables]
        members = [
            [pair for pair in vars(cls).items() if pair[0] not in _MANAGED_MEMBERS]
            for cls in self.copies.classes.values()
        ]
        return Digest((self.fn, values, members), without=self.header.caches).bytes

    def _load_part(self, body: Any) -> None:
        io.BytesIO.__init__(self._stream, body)
        found = []
        with modules.importing():
            while self._stream.tell() < len(body):
                found += self._unpickler.load()
        if not self.loaded_parts:
            self.fn = found.pop(0)
        self.loaded_parts += 1
        variables = [*self.variables]  # Another thread may be going through the old list.
        for each in [*found, *self.copies.variables]:
            if type(each) is Variable and self._replaces_workers(each):
                variables.append(each)
            elif type(each) is Known:
                each.note(self.copies.carried)
            elif type(each) is Carried:
                self._generators.append(each.generator)
            elif isinstance(each, Outline | OpenFile):
                each.check()
            elif type(each) is Wrapper and not self._in_driver:
                caches.wrappers[id(each.function)] = each.function
        self.copies.variables.clear()
        self.variables = list({each.key: each for each in variables}.values())
        if self._for_step:
            for cls in self.copies.classes.values():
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
        if variable.value is MISSING and not self._in_driver and not imported:
            return resting is MISSING  # Else a step has added it, or it is a submodule.
        return not (is_set_up and Digest(variable.value).bytes == imported)
