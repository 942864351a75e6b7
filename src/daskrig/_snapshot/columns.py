"""Small items of the commonest kinds, which need no work one by one.

Numbers, short texts and tuples of them can't change, so they travel as they are, in the one pickle
of their batch. So does a shallow copy of a dict, a list or a plain instance that holds only those.
"""

import copyreg
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from daskrig._snapshot.pickling import ATOMS
from daskrig._snapshot.user_code import is_users

LONGEST_PLAIN = 1024  # of a text or a tuple
_MOST_PARTS = 32  # in an average item
_DEEPEST = 3
_IMMUTABLE = ATOMS | {str, bytes, complex, tuple}
_PICKLE_HOOKS = ["__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"]
_PICKLE_HOOKS += ["__getnewargs__", "__getnewargs_ex__", "__getattr__", "__getattribute__"]


@dataclass(frozen=True)
class Copies:
    """The column of a mutable argument, as it was when the call was made."""

    position: int  # among the arguments
    contents: Sequence[Any]  # lists, dicts, or the attributes of instances
    cls: bytes | None  # of instances: the pickle of a tuple with their class


@dataclass(frozen=True)
class Columns:
    """Items, as one sequence for each argument."""

    columns: Sequence[Sequence[Any]]
    item_bytes: int = 0  # roughly
    copies: Copies | None = None

    @staticmethod
    def of(inputs: Sequence[Any], pack: Callable[[tuple[Any, ...]], bytes]) -> "Columns | None":
        """`None` if these lists, tuples or ranges have items that must be pickled one by one."""
        columns = [column[:] for column in inputs]  # Another thread may change a list.
        item_bytes = 16
        copies = None
        for position, column in enumerate(columns):
            size = 0 if type(column) is range else _immutable_bytes(column)
            # Only one argument is copied, since two might be the same object.
            if size is None and copies is None and (copies := _copy(position, column, pack)):
                size = _bytes_within(copies.contents)
            if size is None:
                return None
            item_bytes += size // len(column)
        return Columns(columns, item_bytes, copies)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple([column[index] for column in self.columns])

    def originals(self, indices: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        return zip(*(_take(column, indices) for column in self.columns), strict=True)

    def to_send(self, indices: Sequence[int]) -> "Columns":
        columns = [_take(column, indices) for column in self.columns]
        if (copies := self.copies) is None:
            return Columns(columns)
        columns[copies.position] = contents = _take(copies.contents, indices)
        return Columns(columns, copies=Copies(copies.position, contents, copies.cls))

    def __iter__(self) -> Iterator[tuple[Any, ...] | bytes]:
        """On a worker. It copies again, because under `debug` a retry gets the same contents."""
        columns: list[Any] = list(self.columns)
        if copies := self.copies:
            try:
                columns[copies.position] = _rebuilt(copies)
            except (Exception, SystemExit):  # Each item then fails as it loads this.
                return repeat(copies.cls or b"", len(self))
        return zip(*columns, strict=True)


def _take(column: Sequence[Any], indices: Sequence[int]) -> Sequence[Any]:
    if isinstance(indices, range):
        return column[indices.start : indices.stop]
    return list(map(column.__getitem__, indices))


def _copy(position: int, column: Any, pack: Callable[[tuple[Any, ...]], bytes]) -> Copies | None:
    kind, *others = set(map(type, column))
    if others or not (kind in (dict, list) or _is_plain(kind)):
        return None
    contents: Any = column if kind in (dict, list) else list(map(vars, column))
    # The first one mostly tells, before all have been copied in vain.
    if _has_too_many_parts(contents, len(column)) or _bytes_within(contents[:1]) is None:
        return None
    try:
        cls = None if kind in (dict, list) else pack((kind,))
    except Exception:
        return None
    return Copies(position, list(map(type(contents[0]).copy, contents)), cls)


def _is_plain(cls: Any) -> bool:
    """Whether pickle would store nothing of its instances but their `__dict__`."""
    return (
        is_users(cls)
        and bool(cls.__dictoffset__)
        and cls not in copyreg.dispatch_table
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
        and all(getattr(cls, name, None) is getattr(object, name, None) for name in _PICKLE_HOOKS)
    )


def _rebuilt(copies: Copies) -> Iterator[Any]:
    if copies.cls is None:
        return map(type(copies.contents[0]).copy, copies.contents)
    (cls,) = pickle.loads(copies.cls)

    def rebuild(attributes: dict[str, Any]) -> Any:
        instance = object.__new__(cls)
        instance.__dict__.update(attributes)
        return instance

    return map(rebuild, copies.contents)


def _bytes_within(containers: Sequence[Any]) -> int | None:
    """`containers` are all lists, or all dicts."""
    if type(containers[0]) is list:
        parts = list(chain.from_iterable(containers))
    elif not ATOMS.union([str]).issuperset(map(type, chain.from_iterable(containers))):  # the keys
        return None
    else:
        parts = list(chain.from_iterable(map(dict.values, containers)))
    size = _immutable_bytes(parts)
    return None if size is None else size + 16 * len(parts)


def _immutable_bytes(values: Sequence[Any], depth: int = 0) -> int | None:
    """About how large these are, if all are small and immutable."""
    kinds = set(map(type, values))
    if not kinds <= _IMMUTABLE or depth > _DEEPEST:
        return None
    size = 0
    for kind in kinds & {str, bytes, tuple}:
        alike: Any = values if len(kinds) == 1 else [v for v in values if type(v) is kind]
        lengths = list(map(len, alike))
        if max(lengths) > LONGEST_PLAIN:
            return None
        size += sum(lengths)
        if kind is tuple:
            if _has_too_many_parts(alike, len(values)):
                return None
            parts = list(chain.from_iterable(alike))
            if (within := _immutable_bytes(parts, depth + 1)) is None:
                return None
            size += within + 8 * len(parts)
    return size


def _has_too_many_parts(containers: Sequence[Any], items: int) -> bool:
    return sum(map(len, containers)) > _MOST_PARTS * items
