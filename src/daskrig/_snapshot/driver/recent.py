"""Know that a function would give the same account as a moment ago, without taking it again.

A loop of `submit` asks for the same account thousands of times. Taking it means reading code and
deciding what to send. Its *state* is much quicker to get: a digest of one plain pickle of all that
the function reaches, in which code is known by its identity. An account is used again only if the
state is the same. Whatever the state can't vouch for raises, and is then taken in full each time.
"""

import enum
import functools
import pickle
import sys
import threading
import types
from typing import Any, NamedTuple

from daskrig._snapshot.code.bytecode import reads
from daskrig._snapshot.code.script import Script
from daskrig._snapshot.code.sources import digest_of, source_of, users_modules
from daskrig._snapshot.code.user_code import (
    CACHED_FUNCTION,
    cells_of,
    innermost,
    is_dunder,
    is_importable,
    is_users,
    is_users_module,
    module_of,
)
from daskrig._snapshot.driver.findings import Findings
from daskrig._snapshot.driver.picklers import kind_of, library_code
from daskrig._snapshot.driver.unnamed import dynamic_globals, patches, subclasses
from daskrig._snapshot.identities import can_be_followed, is_container
from daskrig._snapshot.state import mapped_arrays
from daskrig._snapshot.state.digests import FIRST_MEMO, HashFile, described
from daskrig._snapshot.state.header import Header
from daskrig._snapshot.state.pickling import SPECIAL_TYPES
from daskrig._snapshot.state.variables import MISSING

_MOST_KEPT = 32
_MOST_BYTES = 2**20  # For more, the time goes to the values anyway.
_BYTES_FOR_CODE = 2048  # more for each function or class, so that a large package fits
_WITHOUT_STATE = (
    object,
    types.CodeType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    type(threading.Lock()),
    type(threading.RLock()),
)
_FIXED_MEMBERS = {"_abc_impl", "__dataclass_fields__", "__dataclass_params__", "__slotnames__"}


class Recent(NamedTuple):
    """An account's first part. Only `findings` is kept of one that has been taken just once."""

    findings: Findings
    state: bytes | None = None  # with the modules' variables that `findings` names
    held: Any = None  # the objects whose ids are in that
    header: Header | None = None
    frames: tuple[memoryview, ...] = ()
    digest: bytes = b""


class Look:
    """One call's look into `kept`, which is its cluster's. `recent` has the same state, if any."""

    def __init__(self, kept: dict[bytes, Recent], root: Any, script: Script) -> None:
        self._kept = kept
        self._root = root
        self._script = script
        self._pickler = state = _State()
        self._key = self._add_root(state)
        self._last = last = kept.get(self._key) if self._key else None
        self._state = self._add_variables(state, last.findings) if last else None
        self.recent = last if last and self._state and self._state == last.state else None

    def containers(self) -> set[int]:
        """The ids of the lists, dicts and arrays that the function reaches."""
        return {key for key, (_, each) in self._pickler.memo.copy().items() if is_container(each)}

    def keep(self, findings: Findings, header: Header, frames: list[memoryview]) -> None:
        """Call it after taking the account in full."""
        if self._key is None or (self._last and self._state is None):
            return
        if findings.compared:  # The state doesn't show which of its equal values are one object.
            return
        recent = Recent(findings.copy())
        if self._last:  # Not the first time, since most states never come again.
            state = _State()
            # Another thread may have changed a value while the account was being taken.
            if self._add_root(state) == self._key and (
                self._add_variables(state, findings) == self._state
            ):
                copies = tuple(memoryview(bytes(frame)) for frame in frames)
                digest = digest_of(*copies)
                recent = Recent(recent.findings, self._state, state.held, header, copies, digest)
        self._kept[self._key] = recent
        for oldest in list(self._kept)[:-_MOST_KEPT]:
            self._kept.pop(oldest, None)

    def _add_root(self, state: "_State") -> bytes | None:
        """With all the user's other code, since that decides what is sent."""
        code = [code for _, code in self._script.running]
        specs = [module.__spec__ for module in users_modules()]  # A reload makes a new one.
        return state.add((self._root, state.identities(code + specs), len(sys.modules)))

    def _add_variables(self, state: "_State", findings: Findings) -> bytes | None:
        values = [
            (name, variables.get(name, MISSING)) if name else _without_dunders(variables)
            for variables, name in findings.places
        ]
        patched = [(name, vars(owner).get(name)) for owner, name in patches(findings, self._script)]
        sources = state.identities(list(map(source_of, sorted(findings.unimported))))
        found_by_name = self._script.modules_for(findings.words, findings.texts)
        parts = (values, patched, sources, found_by_name, subclasses(findings))
        return state.add(parts) if any(parts) else b"none"


def _without_dunders(variables: dict[str, Any]) -> Any:
    return [pair for pair in variables.items() if not is_dunder(pair[0])]


class _State(pickle.Pickler):
    """The digest of all values that have been added so far."""

    def __init__(self) -> None:
        self.held: list[Any] = []  # Whoever keeps a digest must keep these, and so their ids.
        self._hash = HashFile(_MOST_BYTES)
        super().__init__(self._hash, 5)
        self.memo = FIRST_MEMO

    def add(self, value: Any) -> bytes | None:
        """`None` if there is no telling whether the value has changed."""
        try:
            self.dump(value)
        except Exception:
            return None
        return self._hash.digest()

    def identities(self, things: list[Any]) -> list[int]:
        self.held += things
        return list(map(id, things))

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        kind = kind_of(cls)
        if cls is functools.partial:
            return described, (), (obj.func, obj.args, obj.keywords, vars(obj))
        if cls in _WITHOUT_STATE:
            return self._known_by(obj)
        match kind:
            case "class" | "function" if obj in library_code:
                return described, (id(obj),)
            case "module" if is_users_module(obj) and not is_importable(obj):  # It goes by value.
                return self._known_by(obj, _without_dunders(vars(obj)))
            case "module":  # `Findings.places` say which of its variables count.
                return self._known_by(obj)
            case "function":
                return self._known_by(obj.__code__, self._parts_of_function(obj))
            case "class":
                return self._known_by(obj, _parts_of_class(obj) if is_users(obj) else None)
            case "callable" if cls is CACHED_FUNCTION:
                return self._known_by(obj, vars(obj))
            case "callable" if not is_users(innermost(obj)):  # Else it may go by name.
                return self._with_identity(obj)
            case "instance" | "record":
                return self._with_identity(obj)
            case "array" if obj.base is None or not mapped_arrays.is_mapped(obj):
                return NotImplemented
            case "special":
                return SPECIAL_TYPES[cls](obj)
            case None | "dtype":
                return NotImplemented
        raise pickle.PicklingError(f"a {cls.__name__} is more than its pickle")

    def _with_identity(self, thing: Any) -> Any:
        """The account may have a token for it."""
        if can_be_followed(type(thing)):
            self.held.append(thing)
            self._hash.write(b"%d" % id(thing))
        return NotImplemented

    def _known_by(self, thing: Any, parts: Any = None) -> Any:
        self.held.append(thing)
        self._hash.left += _BYTES_FOR_CODE
        return described, (id(thing),), parts

    def _parts_of_function(self, fn: types.FunctionType) -> Any:
        home = fn.__globals__
        used = {}
        if not module_of(home) and is_users(fn):
            found = reads(fn.__code__)
            named = [*found.named_globals, *dynamic_globals(fn)]
            used = {name: home[name] for name in named if name in home}
        names = (fn.__module__, fn.__name__, fn.__qualname__, fn.__doc__, fn.__annotations__)
        values = (fn.__defaults__, fn.__kwdefaults__, vars(fn), fn.__closure__ and cells_of(fn))
        return names, values, used, self.identities([home])


def _parts_of_class(cls: type) -> Any:
    members = {name: each for name, each in vars(cls).items() if name not in _FIXED_MEMBERS}
    attributes = list(map(vars, cls)) if issubclass(cls, enum.Enum) else None
    return cls.__qualname__, cls.__bases__, type(cls), members, attributes
