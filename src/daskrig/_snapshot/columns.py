"""Small items of the commonest kinds, which need no work one by one.

Numbers, short texts and tuples of them can't change, so they travel as they are, in the one pickle
of their batch. Dicts, lists or plain instances that all have the same fields, and only such values
in them, are taken apart into a column for each field. A worker makes each item anew from those.
"""

import copyreg
import functools
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, repeat
from typing import Any

from daskrig._plain_data import PlainData
from daskrig._snapshot import identities
from daskrig._snapshot.code.user_code import is_users
from daskrig._snapshot.state.pickling import ATOMS

Pack = Callable[[tuple[Any, ...]], bytes]

LONGEST_PLAIN = 1024  # of a text
_MOST_PARTS = 32  # of a tuple or a record
_DEEPEST = 3
_IMMUTABLE = ATOMS | {str, bytes, complex, tuple}
_PICKLE_HOOKS = ["__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"]
_PICKLE_HOOKS += ["__getnewargs__", "__getnewargs_ex__", "__getattr__", "__getattribute__"]
_new: Any = object.__new__
_set = object.__setattr__  # A class's own may be frozen.


class Records(PlainData):
    """A mutable argument of all items, as it was when the call was made."""

    position: int  # among the arguments
    fields: list[Sequence[Any]]
    names: tuple[str, ...] | None  # None for lists
    cls: bytes | None  # of instances: the pickle of a tuple with their class
    tokens: Sequence[int] = ()  # of `identities`, if they need them

    def take(self, indices: Sequence[int]) -> "Records":
        fields = [_take(field, indices) for field in self.fields]
        tokens = self.tokens and _take(self.tokens, indices)
        return Records(self.position, fields, self.names, self.cls, tokens)

    def rebuild(self) -> Iterator[Any]:
        if self.names is None:
            return map(list, zip(*self.fields, strict=True))
        dicts = map(_dict_maker(self.names), *self.fields)
        if self.cls is None:
            return dicts
        instances = map(make_instance, repeat(*pickle.loads(self.cls)), dicts)
        return map(identities.arrived_alone, instances, self.tokens) if self.tokens else instances


class Columns(PlainData):
    """Items, as one sequence for each argument."""

    columns: list[Sequence[Any]]
    item_bytes: int = 0  # roughly
    records: Records | None = None  # what is sent in place of one of the columns

    @staticmethod
    def of(inputs: Sequence[Any], pack: Pack) -> "Columns | None":
        """`None` if these lists, tuples or ranges have items that must be pickled one by one."""
        columns = [column[:] for column in inputs]  # Another thread may change a list.
        sizes: list[int | None] = []
        records = None
        for position, column in enumerate(columns):
            size = 0 if type(column) is range else _immutable_bytes(column)
            # Only one argument is taken apart, since two might be the same object.
            if size is None and not records and (records := _records(position, column, pack)):
                sizes += map(_immutable_bytes, records.fields)
            else:
                sizes.append(size)
        if None in sizes:
            return None
        if records and records.cls and _need_tokens(instances := columns[records.position]):
            records = replace(records, tokens=identities.tokens_for(instances))
        item_bytes = 16 * len(sizes) + sum(filter(None, sizes)) // len(columns[0])
        return Columns(columns, item_bytes, records)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple([column[index] for column in self.columns])

    def originals(self, indices: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        return zip(*(_take(column, indices) for column in self.columns), strict=True)

    def to_send(self, indices: Sequence[int]) -> "Columns":
        columns = [_take(column, indices) for column in self.columns]
        if records := self.records:
            columns[records.position] = range(len(indices))
            records = records.take(indices)
        return Columns(columns, records=records)

    def __iter__(self) -> Iterator[tuple[Any, ...] | bytes]:
        """On a worker."""
        columns: list[Any] = list(self.columns)
        if records := self.records:
            try:
                columns[records.position] = records.rebuild()
            except (Exception, SystemExit):  # Each item then fails as it loads this.
                return repeat(records.cls or b"", len(self))
        return zip(*columns, strict=True)


def _take(column: Sequence[Any], indices: Sequence[int]) -> Sequence[Any]:
    if isinstance(indices, range):
        return column[indices.start : indices.stop]
    return list(map(column.__getitem__, indices))


def _records(position: int, column: Any, pack: Pack) -> Records | None:
    kind, *others = set(map(type, column))
    if others or not (kind in (dict, list) or is_plain(kind)):
        return None
    contents: Any = column if kind in (dict, list) else list(map(vars, column))
    width = len(contents[0])
    if not 0 < width <= _MOST_PARTS or (kind is list and set(map(len, contents)) != {width}):
        return None
    names = None if kind is list else tuple(contents[0])
    if names and not _all_have_keys(contents, names):
        return None
    keys: Sequence[Any] = names or range(width)
    try:  # A dict may lack a key, and the class may not be picklable.
        fields: list[Sequence[Any]] = [[each[key] for each in contents] for key in keys]
        cls = None if kind in (dict, list) else pack((kind,))
    except Exception:
        return None
    return Records(position, fields, names, cls)


def _all_have_keys(dicts: Sequence[dict[Any, Any]], names: tuple[Any, ...]) -> bool:
    """In this order, and as plain texts. One may yet lack some."""
    if all(map(operator.is_, chain.from_iterable(dicts), cycle(names))):
        return set(map(type, names)) == {str}
    keys = tuple(chain.from_iterable(dicts))
    return set(map(type, keys)) == {str} and keys == names * len(dicts)


@functools.lru_cache(64)
def _dict_maker(names: tuple[str, ...]) -> Callable[..., dict[str, Any]]:
    """`lambda v0, v1: {"x": v0, "y": v1}`, which is four times as fast as `dict(zip(...))`."""
    parameters = ", ".join(f"v{at}" for at in range(len(names)))
    pairs = ", ".join(f"{name!a}: v{at}" for at, name in enumerate(names))
    return eval(f"lambda {parameters}: {{{pairs}}}", {})  # type: ignore[no-any-return]


def _need_tokens(instances: Any) -> bool:
    known = identities.originals
    if identities.goes_by_identity(type(instances[0])):
        return True
    return bool(known) and not known.keys().isdisjoint(map(id, instances))


def is_plain(cls: Any) -> bool:
    """Whether pickle would store nothing of its instances but their `__dict__`."""
    return (
        is_users(cls)
        and bool(cls.__dictoffset__)
        and cls not in copyreg.dispatch_table
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
        and all(getattr(cls, name, None) is getattr(object, name, None) for name in _PICKLE_HOOKS)
    )


def make_instance(cls: type, attributes: dict[str, Any]) -> Any:
    instance = _new(cls)
    _set(instance, "__dict__", attributes)
    return instance


def _immutable_bytes(values: Sequence[Any], depth: int = 0) -> int | None:
    """About how large these are, if all are small and immutable."""
    kinds = set(map(type, values))
    if not kinds <= _IMMUTABLE or depth > _DEEPEST:
        return None
    size = 0
    for kind in kinds & {str, bytes, tuple}:
        alike: Any = values if len(kinds) == 1 else [each for each in values if type(each) is kind]
        lengths = list(map(len, alike))
        longest = max(lengths)
        if longest > (_MOST_PARTS if kind is tuple else LONGEST_PLAIN):
            return None
        size += sum(lengths)
        if kind is tuple:
            parts = list(chain.from_iterable(alike))
            # Mostly the parts at one position have one type, which is quicker to go through.
            within = [_immutable_bytes(parts[at::longest], depth + 1) for at in range(longest)]
            if None in within:
                return None
            size += sum(filter(None, within)) + 8 * len(parts)
    return size
