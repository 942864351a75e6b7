"""Items' arguments and results, to bytes and back.

Unless it is small and flat, a value is pickled alone, at the moment when it is read or returned. So
it keeps the value that it had then, it shares no object with its neighbours, and a failure names
its item. Most of a small pickle's time would go to naming the same classes again, so those are
pickled once, into a table, and every later pickle begins with them in its memo.
"""

import contextlib
import functools
import io
import pickle
import sys
import types
from collections.abc import Callable, Container, Sequence
from typing import Any

from daskrig._snapshot import classes, identities
from daskrig._snapshot.columns import LONGEST_PLAIN, Columns, is_plain, make_instance
from daskrig._snapshot.state.pickling import ATOMS, ByValuePickler
from daskrig._snapshot.worker import modules
from daskrig._system import nans

# A packed result of these types is the result itself.
PLAIN_RESULTS = ATOMS | {str, tuple}
# A flat instance travels as a dict, which the garbage collector ignores. Beside its attributes,
# this key has its class's place in the table, or that and its token of `identities`.
_CLASS = ""
_MOST_FLAT_PARTS = 32
_LONGEST_FLAT_PART = 128  # Their sizes are not counted, so they must be small.
_MOST_IN_TABLE = 32
# Takes the next of the `buffers` that `loads` was given, which may be any object, into the memo.
_FROM_TABLE = pickle.NEXT_BUFFER + pickle.MEMOIZE


Items = Columns | list[bytes]  # The pickles need their `Packer`'s table.


def result_loader(table: Sequence[bytes]) -> Callable[[Any], Any]:
    """For what `ResultPacker.pack_result` has made, unless that is among `PLAIN_RESULTS`."""
    load = loader(table)
    if not table:
        return lambda packed: packed if type(packed) is dict else load(packed)
    class_at = functools.cache(lambda at: pickle.loads(table[at]))

    def load_result(packed: Any) -> Any:
        if type(packed) is not dict:
            return load(packed)
        if _CLASS not in packed:
            return packed
        attributes = packed.copy()  # It is loaded again if a neighbour fails.
        if type(at := attributes.pop(_CLASS)) is int:
            return make_instance(class_at(at), attributes)
        return identities.returned_alone(make_instance(class_at(at[0]), attributes), at[1])

    return load_result


def loader(table: Sequence[bytes]) -> Callable[[Any], Any]:
    """The `loads` for a `Packer`'s pickles."""
    if not table:
        return pickle.loads
    constants: list[Any] = [None] * len(table)
    unloadable = {}
    for at, entry in enumerate(table):
        try:
            constants[at] = pickle.loads(entry)
        except (Exception, SystemExit):
            unloadable[at] = entry
    load = functools.partial(pickle.loads, buffers=constants)

    def load_unless_it_needs_those(data: Any) -> Any:
        import pickletools

        steps = [(step.name, argument) for step, argument, _ in pickletools.genops(bytes(data))]
        from_table = steps.count(("NEXT_BUFFER", None))
        for at, entry in unloadable.items():
            if at < from_table and ("BINGET", at) in steps:
                constants[at] = pickle.loads(entry)  # It raises again, now for this item alone.
        return load(data)

    return load_unless_it_needs_those if unloadable else load


def is_dtype(kind: type) -> bool:
    return kind.__module__ in ("numpy", "numpy.dtypes") and "dtype" in kind.__name__.lower()


def reduce_dtype(dtype: Any) -> Any:
    """NumPy's own way makes a copy, for which `array.dtype is np.dtype(float)` is false."""
    make = sys.modules["numpy"].dtype
    return (make, (dtype.char,)) if dtype.isbuiltin == 1 else NotImplemented


def reduce_array(array: Any) -> Any:
    """For numbers in C's order. NumPy's own way takes a small array twice as long, both ways."""
    kind = type(array)
    dtype = array.dtype
    if kind.__name__ != "ndarray" or dtype.kind not in "biufc" or not array.flags.c_contiguous:
        return NotImplemented
    try:
        return kind, (array.shape, dtype, pickle.PickleBuffer(array))
    except ValueError:  # Python's buffers have no name for its type.
        return NotImplemented


class Packer(pickle.Pickler):
    """Pickles value after value. A subclass tells `note_constant` of what belongs in the table."""

    def __init__(self, *arguments: Any, table: list[bytes] | None) -> None:
        self._pieces: list[Any] = []
        super().__init__(types.SimpleNamespace(write=self._pieces.append), *arguments)
        # It only grows, so another thread may copy it at any time.
        self.table = [] if table is None else table
        self._room = 0 if table is None else _MOST_IN_TABLE
        self._constants: dict[Any, None] = {}  # those in the table, then those that will be
        self._has_new_constants = False
        self._has_met_nan = False
        self._prefix = b""
        self._first_memo: Any = {}
        self.last_memo: dict[int, tuple[int, Any]] | None = None  # kept unless it is None
        self.join: Callable[[list[Any]], Any] = b"".join  # for the pieces of a large pickle

    def pack(self, value: Any) -> bytes:
        if self._has_new_constants:  # Not sooner, since there may be no second value.
            self._extend_table()
        pieces = self._pieces
        try:
            pickle.Pickler.dump(self, value)
            if self._has_met_nan or nans.are_in(pieces):
                self._name_nans(value)
            if self.last_memo is not None:
                self.last_memo = self.memo.copy()
            if len(pieces) == 1:
                return self._prefix + pieces[0]  # type: ignore[no-any-return]
            raw = [each.raw() if type(each) is pickle.PickleBuffer else each for each in pieces]
            return self.join([self._prefix, *raw])  # type: ignore[no-any-return]
        finally:
            pieces.clear()
            self.memo = self._first_memo

    def note_constant(self, constant: Any) -> None:
        """It is a class or a function that goes by name, or a NumPy type."""
        if is_dtype(type(constant)) and (constant.names or constant.metadata):
            return  # Those can be changed.
        if len(self._constants) < self._room and constant not in self._constants:
            self._constants[constant] = None
            self._has_new_constants = True

    def _name_nans(self, value: Any) -> None:
        pieces = self._pieces
        if not self._has_met_nan:  # Later values will have the hook from their start.
            self._has_met_nan = True
            self.persistent_id = nans.persistent_id  # type: ignore[method-assign]
            self.memo = self._first_memo
            pieces.clear()
            pickle.Pickler.dump(self, value)
        pieces[:] = [nans.named(each) if type(each) is bytes else each for each in pieces]

    def _extend_table(self) -> None:
        constants = list(self._constants)
        room = self._room
        self._room = 0  # Pickling a constant meets others.
        self._has_new_constants = False
        self._prefix = b""
        self.memo = self._first_memo = {}
        for constant in constants[len(self.table) :]:
            with contextlib.suppress(Exception):  # It may be what the last value failed on.
                self.table.append(Packer.pack(self, constant))
                continue
            del self._constants[constant]
        self._room = room
        # Another pickler's memo is copied several times faster than a dict.
        holder = pickle.Pickler(io.BytesIO())
        holder.memo = {id(each): (at, each) for at, each in enumerate(self._constants)}
        self.memo = self._first_memo = holder.memo
        self._prefix = _FROM_TABLE * len(self.table)


class ResultPacker(Packer):
    """On a worker, for one batch. A result that `is_stored` in a checkpoint is a whole pickle."""

    def __init__(self, is_stored: bool) -> None:
        super().__init__(5, table=None if is_stored else [])
        self._is_stored = is_stored
        # What is stored keeps NumPy's own format.
        self._ndarray = None if is_stored else getattr(sys.modules.get("numpy"), "ndarray", None)
        self._plain_classes: dict[type, int] = {}  # with their places in the table
        # Only the driver, as it stores a part of a sum, has the originals.
        is_items = modules.is_worker or classes.current.get()
        self._known = identities.copies if is_items else identities.originals
        self._instances: list[Any] = []  # those of the known that this value holds

    @property
    def pack_result(self) -> Callable[[Any], Any]:
        """Ask once for many results. To store it would make a cycle, which keeps files open."""
        if self._is_stored:
            return self._pickled
        return _flat_copier(self._plain_classes, self._known, self._pickled)

    def _pickled(self, value: Any) -> bytes:
        try:
            packed = self.pack(value)
        except Exception:
            return self._pack_by_value(value)
        if not self._instances:
            return packed
        try:
            return self.pack(identities.as_result(value, self._instances.copy()))
        finally:
            self._instances.clear()

    def _pack_by_value(self, value: Any) -> bytes:
        self._instances.clear()
        pickler = _ResultByValue(file := io.BytesIO(), self._known)
        pickler.dump(value)
        if pickler.instances:
            value = identities.as_result(value, pickler.instances)
            _ResultByValue(file := io.BytesIO(), {}).dump(value)
        return nans.named(file.getvalue())

    def _extend_table(self) -> None:
        super()._extend_table()
        for at, each in enumerate(self._constants):
            if isinstance(each, type) and is_plain(each):
                self._plain_classes[each] = at

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is self._ndarray:
            return reduce_array(obj)
        if not _may_be_constant(kind):  # type: ignore[arg-type]
            if self._known and id(obj) in self._known:
                self._instances.append(obj)
            return NotImplemented
        reduced = reduce_dtype(obj) if is_dtype(kind) else _by_token(obj)
        if reduced is NotImplemented and getattr(obj, "__module__", None) == "__main__":
            raise pickle.PicklingError("the script's code goes by value")
        self.note_constant(obj)
        return reduced


def is_flat(parts: Sequence[Any]) -> bool:
    if len(parts) > _MOST_FLAT_PARTS:
        return False
    for part in parts:
        if type(part) not in ATOMS and (type(part) is not str or len(part) > _LONGEST_FLAT_PART):
            return False
    return True


def _flat_copier(
    plain_classes: dict[type, int], tokens: dict[int, int], pickled: Callable[[Any], bytes]
) -> Callable[[Any], Any]:
    """Make a function that only copies a small, flat value, and leaves any other to `pickled`.

    It is one closure, because each call or attribute would add a tenth to a short item's time.
    """

    def copy_or_pickle(value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            fields = value
        elif kind in plain_classes:
            fields = value.__dict__
        elif kind is str:
            return value if len(value) <= LONGEST_PLAIN else pickled(value)
        else:
            return value if kind is tuple and is_flat(value) else pickled(value)
        if len(fields) > _MOST_FLAT_PARTS or _CLASS in fields:
            return pickled(value)
        for name, part in fields.items():
            if type(name) is not str or len(name) > _LONGEST_FLAT_PART:
                return pickled(value)
            if type(part) in ATOMS:
                continue
            if type(part) is not str or len(part) > _LONGEST_FLAT_PART:
                return pickled(value)
        fields = fields.copy()
        if kind is not dict:
            at = plain_classes[kind]
            fields[_CLASS] = (at, tokens[id(value)]) if tokens and id(value) in tokens else at
        return fields

    return copy_or_pickle


@functools.lru_cache(1024)
def _may_be_constant(kind: type) -> bool:
    return issubclass(kind, type | types.FunctionType) or is_dtype(kind)


class _ResultByValue(ByValuePickler):
    def __init__(self, file: io.BytesIO, known: Container[int]) -> None:
        super().__init__(file)
        self.instances: list[Any] = []
        self._known = known
        self.persistent_id = nans.persistent_id

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._known:
            self.instances.append(obj)
        reduced = _by_token(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


def _by_token(obj: Any) -> Any:
    is_known = issubclass(type(obj), type) and classes.is_known(obj)
    return classes.reduce_to_token(obj) if is_known else NotImplemented


def pack_result(value: Any) -> bytes:
    """A whole pickle of a result or an exception."""
    return ResultPacker(is_stored=True).pack_result(value)  # type: ignore[no-any-return]
