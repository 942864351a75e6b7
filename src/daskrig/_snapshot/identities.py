"""Objects that are known by their identity, such as a plain class's instances.

The function, each item and each result are pickled apart, so each has its own copy of such an
object, which would equal no other. So the object gets a token, which travels beside it. On a
worker, an argument gives way to the function's copy. In the driver, a result gives way to the
original, unless the two differ: then the item has changed it, and it stays a copy.

A list, a dict or an array equals its copy. So it is followed only from an argument to the
function's copy, and only for code that uses `is` or changes an argument. Its token is its position
in the account's memo. A function of the script is followed in the same way, for any code.
"""

import copy
import enum
import functools
import gc
import itertools
import os
import pickle
import sys
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence
from typing import Any

from daskrig._plain_data import PlainData
from daskrig._snapshot import classes
from daskrig._snapshot.code.user_code import is_code, is_users
from daskrig._snapshot.state import mapped_arrays
from daskrig._snapshot.state.pickling import ATOMS
from daskrig._snapshot.state.variables import Reference

Token = int

_MOST_CANDIDATES = 256
_SCALARS = (int, float, complex, bool, str, bytes, bytearray)
# A checkpoint holds the tokens of earlier runs, so each run has a range of its own.
_FIRST_TOKEN = (1 + int.from_bytes(os.urandom(6))) << 40
_TOKENS = range(_FIRST_TOKEN, _FIRST_TOKEN + 2**40)
_unused_tokens = iter(_TOKENS)
_latest = threading.local()  # `tokens` are those of the item that this thread has pickled last


class _Register:
    """Tokens by the ids of objects, for as long as those live."""

    def __init__(self) -> None:
        self.tokens: dict[int, Token] = {}
        self.ids: dict[Token, int] = {}
        self.carried: set[Token] = set()  # by some function
        self._references: dict[int, Callable[[], Any]] = {}
        self._held: dict[int, Any] = {}  # those that take no weak reference
        self._sweep_at = 0

    def add(self, thing: Any, token: Token) -> Token:
        key = id(thing)
        if (known := self.tokens.setdefault(key, token)) is not token:
            return known
        self.ids[token] = key
        try:
            self._references[key] = weakref.ref(thing, functools.partial(self._drop, key))
        except TypeError:
            self._held[key] = thing
            self._sweep()
        return token

    def find(self, token: Token) -> Any:
        key = self.ids.get(token, 0)
        reference = self._references.get(key)
        return reference() if reference else self._held.get(key)

    def _drop(self, key: int, _: object = None) -> None:
        token = self.tokens.pop(key, 0)
        self.ids.pop(token, None)
        self.carried.discard(token)
        self._references.pop(key, None)
        self._held.pop(key, None)

    def _sweep(self) -> None:
        if len(self._held) > self._sweep_at:
            for key in list(self._held):
                if sys.getrefcount(self._held.get(key)) <= 2:  # ours, and the argument
                    self._drop(key)
            self._sweep_at = 2 * len(self._held)


_originals = _Register()
_copies = _Register()  # Several may have one token, so `find` is of no use here.
originals = _originals.tokens
copies = _copies.tokens


def _can_be_followed(cls: Any) -> bool:
    """Whether its instances are pickled as their attributes, and so can be told to be unchanged."""
    if cls is object:
        return True
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return False
    if issubclass(cls, type | enum.Enum | types.ModuleType | types.FunctionType):
        return False
    is_ours = str(cls.__module__).partition(".")[0] in ("daskrig", "typing", "dataclasses")
    return is_users(cls) or (goes_by_identity(cls) and bool(cls.__dictoffset__) and not is_ours)


can_be_followed: Callable[[type], bool] = functools.lru_cache(4096)(_can_be_followed)


def goes_by_identity(cls: Any) -> bool:
    return cls.__eq__ is object.__eq__


def is_container(thing: Any) -> bool:
    """Whether it can be changed in place, but gets no token of its own."""
    if type(thing) is types.FunctionType:
        return is_users(thing)
    return type(thing).__hash__ is None and not can_be_followed(type(thing))


def tokens_for(things: list[Any]) -> list[Token]:
    return [originals.get(id(x)) or _originals.add(x, next(_unused_tokens)) for x in things]


class Known(PlainData):
    """The part of an account that gives the tokens of what the function carries."""

    things: list[Any]
    tokens: list[Token]

    @staticmethod
    def of(things: list[Any]) -> "Known":
        tokens = tokens_for(things)
        _originals.carried.update(tokens)
        _carried_by_outline.cache_clear()
        return Known(things, tokens)

    def note(self, carried: dict[Token, Any]) -> None:
        for thing, token in zip(self.things, self.tokens, strict=True):
            carried[token] = thing
            _note_copy(thing, token)


def _note_copy(thing: Any, token: Token) -> None:
    if goes_by_identity(type(thing)):
        _copies.add(thing, token)


def as_arguments(args: Any, things: list[Any], containers: list[tuple[int, Any]]) -> Reference:
    """What to pickle in place of arguments that hold these. Containers come with their tokens."""
    _latest.tokens = tokens = tokens_for(things)
    tokens = tokens + [token for token, _ in containers]
    things = things + [container for _, container in containers]
    return Reference(_arrived, (args, things, tokens))


def arrived_alone(thing: Any, token: Token) -> Any:
    """For an argument that holds no other object."""
    call = classes.current.get()
    if call and token in call.carried:
        return _arrived(thing, [thing], [token])
    _note_copy(thing, token)
    return thing


def _arrived(args: Any, things: list[Any], tokens: list[Token]) -> Any:
    call = classes.current.get()
    carried = call.carried if call else {}
    arrivals = list(zip(things, tokens, strict=True))
    pairs = [(thing, carried[token]) for thing, token in arrivals if token in carried]
    memo: dict[int, Any] = {}
    if pairs:
        memo = _memo_for(args, pairs)
        changed = _changed(pairs)
        for thing, own in pairs:
            if id(thing) in changed:  # The item must find it as it was when it was read.
                _overwrite(own, thing, memo)
        args = copy.deepcopy(args, memo)
    for thing, token in arrivals:
        if token not in carried:
            _note_copy(memo.get(id(thing), thing), token)
    return args


def _memo_for(value: Any, pairs: list[tuple[Any, Any]]) -> dict[int, Any]:
    """With it, `deepcopy` replaces each first by its second, and copies only what holds one.

    A copy of a mapped array, for one, would lose what is written to it.
    """
    memo = {id(value): value}
    holders = defaultdict(list)
    todo = [value]
    while todo:
        each = todo.pop()
        for part in _referents(each):
            holders[id(part)].append(id(each))
            if id(part) not in memo:
                memo[id(part)] = part
                todo.append(part)
    for key in _with_holders([id(first) for first, _ in pairs], holders):
        memo.pop(key, None)
    return memo | {id(first): second for first, second in pairs}


def _referents(thing: Any) -> list[Any]:
    if is_array(thing) and thing.dtype == object:
        return list(thing.flat)
    return [] if is_code(thing) else [x for x in gc.get_referents(thing) if type(x) not in ATOMS]


def _with_holders(ids: list[int], holders: dict[int, list[int]]) -> set[int]:
    """These, and all that hold one of them, at any depth. It uses up both arguments."""
    found = set()
    while ids:
        found.add(key := ids.pop())
        ids += holders.pop(key, ())
    return found


def _overwrite(target: Any, source: Any, memo: dict[int, Any]) -> None:
    if issubclass(type(target), MutableMapping | set):
        target.clear()
        target.update(copy.deepcopy(set(source) if isinstance(source, set) else {**source}, memo))
    elif issubclass(type(target), MutableSequence):
        MutableSequence.clear(target)
        target.extend(copy.deepcopy(list(source), memo))
    elif is_array(target):
        target[...] = source
    elif type(target) is types.FunctionType:
        target.__defaults__ = copy.deepcopy(source.__defaults__, memo)
        target.__kwdefaults__ = copy.deepcopy(source.__kwdefaults__, memo)
    attributes = copy.deepcopy(_attributes(source), memo)
    for name in _attributes(target).keys() - attributes.keys():
        object.__delattr__(target, name)
    for name, value in attributes.items():
        object.__setattr__(target, name, value)


def is_array(thing: Any) -> bool:
    return issubclass(type(thing), getattr(sys.modules.get("numpy"), "ndarray", ()))


def _attributes(thing: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(thing)
    own, slots = state if type(state) is tuple else (state, {})
    return {**(own or {}), **slots}


def as_result(value: Any, things: list[Any]) -> Reference:
    """What to pickle in place of a result that holds these. The driver pickles parts of a sum."""
    call = classes.current.get()
    tokens = [copies.get(id(x)) or originals[id(x)] for x in things]
    are_carried = [bool(call and token in call.carried) for token in tokens]
    return Reference(returned, (value, things, tokens, are_carried))


def is_in(packed: bytes) -> bool:
    """Whether this whole pickle of a result holds any."""
    return __name__.encode() in packed[:64]


def returned_alone(thing: Any, token: Token) -> Any:
    """For a result whose attributes are all numbers and texts."""
    original = _originals.find(token)
    if type(original) is type(thing):
        ours = vars(original)
        theirs = vars(thing)
        # The types come first: 1 equals 1.0, and the script may have put an array there.
        if [*map(type, ours.values())] == [*map(type, theirs.values())] and ours == theirs:
            return original
    return returned(thing, [thing], [token], [False])


def returned(value: Any, things: list[Any], tokens: list[Token], are_carried: list[bool]) -> Any:
    """Checkpoints refer to this function by its name."""
    pairs = []
    for thing, token, is_carried in zip(things, tokens, are_carried, strict=True):
        is_this_runs = type(token) is int and token in _TOKENS  # Stored ones may be tuples.
        original = _originals.find(token) if is_this_runs else _like(thing, is_carried)
        if original is not None:
            pairs.append((thing, original))
    changed = _changed(pairs)
    same = [pair for pair in pairs if id(pair[0]) not in changed]
    lost = {id(x) for x in itertools.compress(things, are_carried) if id(x) in changed}
    for key in _keys_in(value, lost) if lost else ():
        raise pickle.UnpicklingError(
            f"it has as a key a {type(key).__name__} that the function carries, and that the item "
            "or the script has changed since the call. Such a copy would equal no other key. "
            "Use a name as the key"
        )
    return copy.deepcopy(value, _memo_for(value, same)) if same else value


def _like(thing: Any, is_carried: bool) -> Any:
    """The original of what an earlier run has left in a checkpoint, whose item was just read."""
    outline = _outline(thing)
    if is_carried:
        groups = [_carried_by_outline().get(outline, [])]
    else:
        is_few = len(originals) <= _MOST_CANDIDATES
        groups = [getattr(_latest, "tokens", []), list(_originals.ids) if is_few else []]
    for tokens in groups if is_carried or len(groups[0]) <= _MOST_CANDIDATES else ():
        candidates = [x for x in map(_originals.find, tokens) if type(x) is type(thing)]
        alike = (x for x in candidates if _outline(x) == outline and not _changed([(thing, x)]))
        found = list(itertools.islice(alike, 2))
        if len(found) > 1 and is_carried:
            raise pickle.UnpicklingError(f"it holds one of several equal {type(thing).__name__}s")
        if len(found) == 1:
            return found[0]
    return None


@functools.cache
def _carried_by_outline() -> dict[int, list[Token]]:
    found = defaultdict(list)
    for token in list(_originals.carried):
        found[_outline(_originals.find(token))].append(token)
    return found


def _outline(thing: Any) -> int:
    """Equal for two that are alike, and quick to get."""
    parts = _parts(thing)[2:3]
    state = parts[0] if parts and type(parts[0]) is dict else {}
    return hash(tuple(each for each in state.values() if type(each) in (int, str)))


def _keys_in(value: Any, wanted: set[int]) -> Iterator[Any]:
    """Those of the wanted that are keys or members of a set, alone or in a tuple."""
    seen = set(wanted)
    todo = [value]
    while todo:
        each = todo.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        todo += _referents(each)
        for key in each if issubclass(type(each), dict | set | frozenset) else ():
            yield from (x for x in (key if type(key) is tuple else [key]) if id(x) in wanted)


def _changed(pairs: list[tuple[Any, Any]]) -> set[int]:
    """The ids of the first ones that differ from their seconds, or that hold one which does."""
    partners = {id(first): second for first, second in pairs}
    holders = defaultdict(list)
    todo = []
    for first, second in pairs:
        held: list[int] = []
        try:
            is_alike = _is_alike(first, second, partners, held)
        except Exception:  # The script has since given it something that can't be pickled.
            is_alike = False
        if not is_alike:
            todo.append(id(first))
        for key in held:
            holders[key].append(id(first))
    return _with_holders(todo, holders)


def _is_alike(first: Any, second: Any, partners: dict[int, Any], held: list[int]) -> bool:
    """Pickles can't be compared, since they show which equal texts are one object."""
    seen: dict[tuple[int, int], Any] = {}  # The values keep ids from being used twice.
    todo = [(_parts(first), _parts(second))]
    while todo:
        a, b = todo.pop()
        kind = type(a)
        if a is b or (id(a), id(b)) in seen:
            continue
        if kind is not type(b):
            return False
        if kind in _SCALARS:
            if a != b and (kind not in (float, complex) or repr(a) != repr(b)):
                return False
            continue
        seen[id(a), id(b)] = (a, b)
        if id(a) in partners:
            held.append(id(a))
            if partners[id(a)] is not b:
                return False
        elif kind in (set, frozenset):
            held += partners.keys() & map(id, a)
            if {partners.get(id(each), each) for each in a} != b:
                return False
        elif kind in (list, tuple):
            if len(a) != len(b):
                return False
            todo += zip(a, b, strict=True)
        else:
            todo.append((_parts(a), _parts(b)))
    return True


def _parts(thing: Any) -> Any:
    if type(thing) is dict:
        return list(thing.items())
    if type(thing) is types.FunctionType:
        return thing.__qualname__, thing.__defaults__, thing.__kwdefaults__, vars(thing)
    if is_code(thing):
        return getattr(thing, "__qualname__", thing.__name__)
    if is_array(thing) and (whole := mapped_arrays.mapping_of(thing)) is not None:
        return whole.filename  # It may be larger than memory, and both show the same file.
    reduced = thing.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if len(parts) > 2 and type(parts[2]) is dict:  # `__setstate__` may change their order.
        parts[2] = dict(sorted(parts[2].items(), key=lambda pair: str(pair[0])))
    return parts
