"""Decide how a variable is sent: whole, as those parts that can be pickled, or not at all."""

import ast
import operator
import threading
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from daskrig._snapshot.code.sources import Source
from daskrig._snapshot.code.user_code import (
    is_code,
)
from daskrig._snapshot.driver.ownership import Ownership
from daskrig._snapshot.state.pickling import ATOMS
from daskrig._snapshot.state.references import (
    OpenFile,
    module_globals,
    reference_to_module,
)
from daskrig._snapshot.state.variables import (
    MISSING,
    Reference,
    Unsent,
    Variable,
    entries_of,
    file_of,
    is_immutable,
    slots_of,
)

LARGE_BYTES = 4 * 2**20  # A larger value that only the import has set is not worth sending.
_large: dict[tuple[str, str], int] = {}  # the ids of values that were found to be


class Offers:
    """`try_pickle(value, limit)` meets what a value holds, and raises if it can't be sent."""

    def __init__(self, ownership: Ownership, try_pickle: Callable[[Any, float], None]) -> None:
        self.pending: list[Any] = []  # variables, wrappers and outlines, not yet pickled
        self._ownership = ownership
        self._try_pickle = try_pickle
        # By id. The values keep those from being used twice.
        self._sendable: dict[int, Any] = {}
        self._unsendable: dict[int, Any] = {}
        self._taken_apart: dict[int, Any] = {}

    def release(self) -> None:
        for values in (self._sendable, self._unsendable, self._taken_apart):
            values.clear()

    def is_workers(self, module: types.ModuleType, name: str, value: Any) -> bool:
        if self._ownership.is_workers(module, name, value):
            return True
        if type(value) in ATOMS or is_code(value):
            return False
        if _large.get((module.__name__, name)) != id(value):
            try:
                self._try_pickle(value, LARGE_BYTES)
                self._sendable[id(value)] = value
                return False
            except OverflowError:
                _large[module.__name__, name] = id(value)
            except Exception:
                return False
        return not self._ownership.may_have_changed(module, name, value)

    def offer(self, owner: Any, name: Any, value: Any, is_cache: bool = False) -> bool:
        """Add a variable if its value can be sent. Else workers keep their own."""
        if issubclass(type(value), types.ModuleType):
            value = reference_to_module(value)
        elif type(value) not in ATOMS and type(value) is not str and not self.meet(value):
            return False
        self.pending.append(Variable(owner, name, value, is_cache))
        return True

    def meet(self, value: Any) -> bool:
        """Tell of the code in a value, and return whether it can be sent."""
        todo = [value]
        while todo:
            each = todo.pop()
            if id(each) in self._sendable or id(each) in self._unsendable:
                continue
            try:
                self._try_pickle(each, float("inf"))
                self._sendable[id(each)] = each
            except Exception:
                self._unsendable[id(each)] = each
                if issubclass(type(each), list | tuple | set | frozenset | dict):
                    todo += each.values() if isinstance(each, dict) else each
        return id(value) in self._sendable

    def offer_changes(
        self, module: types.ModuleType, source: Source | None, name: str, value: Any
    ) -> None:
        """The value can't be sent, but changes to those of its parts that can be are."""
        owner = Reference(module_globals, (module.__name__,))
        if self._ownership.was_replaced(module, name):
            title = f"{module.__name__}.{name}"
            self.pending.append(Variable(owner, name, Unsent(title, type(value).__name__)))
        elif source and not all(map(_is_placeholder, source.statements_for(name))):
            is_per_thread = isinstance(value, threading.local | ContextVar)
            if is_per_thread or self._ownership.may_have_changed(module, name, value):
                self._offer_parts(Reference(operator.getitem, (owner, name)), value)

    def _offer_parts(self, reference: Reference, value: Any) -> None:
        if id(value) in self._taken_apart:
            return
        self._taken_apart[id(value)] = value
        self.meet(type(value))
        if isinstance(value, ContextVar):
            self.offer(reference, "", value.get(MISSING))
        elif isinstance(value, threading.local):
            for name, part in vars(value).items():
                self.offer(reference, name, part)
        elif file := file_of(value):
            self.pending.append(OpenFile(reference, file))
        else:
            entries = entries_of(value)
            owner = reference if entries is value else Reference(vars, (reference,))
            for name, part in list((entries or {}).items()):
                if is_immutable(name) and not self.offer(owner, name, part):
                    self._offer_parts(Reference(operator.getitem, (owner, name)), part)
            for name, part in slots_of(value).items():
                if not self.offer(reference, name, part):
                    self._offer_parts(Reference(getattr, (reference, name, None)), part)


def _is_placeholder(statement: ast.stmt) -> bool:
    return isinstance(getattr(statement, "value", None), ast.Constant)
