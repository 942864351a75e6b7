"""Small items of the commonest kinds, which need no work one by one.

Numbers, short texts and tuples of them can't change, so they travel as they are, in the one pickle
of their batch. Dicts, lists or plain instances that all have the same fields, and only such values
in them, are taken apart into a column for each field. A worker makes each item anew from those.
"""

import copyreg
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any

from daskrig._snapshot import identities
from daskrig._snapshot.pickling import ATOMS
from daskrig._snapshot.user_code import is_users

Pack = Callable[[tuple[Any, ...]], bytes]

LONGEST_PLAIN = 1024  # of a text
_MOST_PARTS = 32  # of a tuple or a record
_DEEPEST = 3
_IMMUTABLE = ATOMS | {str, bytes, complex, tuple}
_PICKLE_HOOKS = ["__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"]
_PICKLE_HOOKS += ["__getnewargs__", "__getnewargs_ex__", "__getattr__", "__getattribute__"]


@dataclass(frozen=True)
class Records:
    """A mutable argument of all items, as it was when the call was made."""

    position: int  # among the arguments
    fields: list[Sequence[Any]]
    names: list[str] | None  # None for lists
    cls: bytes | None  # of instances: the pickle of a tuple with their class
    has_tokens: bool = False  # of `identities`, as the last field

    def rebuild(self) -> Iterator[Any]:
        if self.has_tokens:
            instances = replace(self, fields=self.fields[:-1], has_tokens=False).rebuild()
            return map(identities.arrived_alone, instances, self.fields[-1])
        rows = zip(*self.fields, strict=True)
        if self.names is None:
            return map(list, rows)
        pairs = map(zip, repeat(self.names), rows)
        if self.cls is None:
            return map(dict, pairs)
        return map(make_instance, repeat(*pickle.loads(self.cls)), pairs)


@dataclass(frozen=True)
class Columns:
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
            fields = [*records.fields, identities.tokens_for(instances)]
            records = replace(records, fields=fields, has_tokens=True)
        item_bytes = 16 * len(sizes) + sum(filter(None, sizes)) // len(columns[0])
        return Columns(columns, item_bytes, records)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple([column[index] for column in self.columns])

    def originals(self, indices: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        return zip(*_take(self.columns, indices), strict=True)

    def to_send(self, indices: Sequence[int]) -> "Columns":
        columns = _take(self.columns, indices)
        if records := self.records:
            columns[records.position] = range(len(indices))
            records = replace(records, fields=_take(records.fields, indices))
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


def _take(columns: list[Sequence[Any]], indices: Sequence[int]) -> list[Sequence[Any]]:
    if isinstance(indices, range):
        return [column[indices.start : indices.stop] for column in columns]
    return [list(map(column.__getitem__, indices)) for column in columns]


def _records(position: int, column: Any, pack: Pack) -> Records | None:
    kind, *others = set(map(type, column))
    if others or not (kind in (dict, list) or is_plain(kind)):
        return None
    contents: Any = column if kind in (dict, list) else list(map(vars, column))
    width = len(contents[0])
    if not 0 < width <= _MOST_PARTS or set(map(len, contents)) != {width}:
        return None
    names = None
    if kind is not list:
        keys = list(chain.from_iterable(contents))
        names = keys[:width]
        if set(map(type, keys)) != {str} or keys != names * len(contents):
            return None
        contents = map(dict.values, contents)
    values = list(chain.from_iterable(contents))
    try:
        cls = None if kind in (dict, list) else pack((kind,))
    except Exception:
        return None
    return Records(position, [values[at::width] for at in range(width)], names, cls)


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


def make_instance(cls: type, attributes: Any) -> Any:
    instance: Any = object.__new__(cls)
    instance.__dict__.update(attributes)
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
        if max(lengths) > (_MOST_PARTS if kind is tuple else LONGEST_PLAIN):
            return None
        size += sum(lengths)
        if kind is tuple:
            parts = list(chain.from_iterable(alike))
            if (within := _immutable_bytes(parts, depth + 1)) is None:
                return None
            size += within + 8 * len(parts)
    return size
