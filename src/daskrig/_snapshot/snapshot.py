"""Take the account of a call in the driver, and pickle its items' arguments.

The account is a list of parts. The first has the function. An item that brings code of its own,
such as an instance of another class, adds one. A part is a `Header`, which a worker needs before
it can unpickle, and then a series of pickles that share one memo with all earlier parts.
"""

import hashlib
import io
import os
import pickle
import sys
import types
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from daskrig._snapshot import classes, generators, mapped_arrays, settings
from daskrig._snapshot.context import CallContext, Environment
from daskrig._snapshot.ownership import Ownership
from daskrig._snapshot.pickling import ByValuePickler
from daskrig._snapshot.reach import (
    Reach,
    accessors,
    dynamic_globals,
    module_globals,
    reference_to_module,
)
from daskrig._snapshot.script import Script, assignments
from daskrig._snapshot.sources import SentText, users_modules
from daskrig._snapshot.user_code import (
    CACHED_FUNCTION,
    is_importable,
    is_users,
    is_users_module,
    module_of,
    wrapped_by,
)
from daskrig._snapshot.variables import MISSING, NullFile, Reference, Variable, name_within

READING_VARIABLES = {"environ", "getenv", "environb", "expandvars"}
_UNPICKLING = {"pickle", "_pickle", "cloudpickle", "dill", "joblib", "pandas", "torch"}
_BULK_BYTES = 64 * 1024  # Buffers from this size stay outside the first part's pickle.
_IMPORT = uuid.uuid4().hex


def process_id() -> str:
    """Tells a worker whether it is in the driver's own process."""
    return f"{_IMPORT}-{os.getpid()}"


@dataclass(frozen=True)
class Header:
    driver: str  # as `process_id`
    steps_taken: int  # After another step, the same function is another call.
    sources: dict[str, SentText]
    imports: tuple[str, ...]  # that the script makes only for their effects
    environment: Environment
    settings: dict[str, settings.Values]
    recursion_limit: int
    seeded: tuple[str, ...]  # modules whose shared generator the script has seeded
    reseeded: tuple[str, ...]
    has_shared_generators: bool  # in the arguments
    cached_names: tuple[str, ...]
    changes_state: bool


@dataclass(frozen=True)
class Carried:
    """A random generator that is part of the account."""

    generator: Any


class Unsendable(Exception):
    """The function can't be pickled. `__cause__` says why, and `name` where, if that is known."""

    def __init__(self, name: str | None) -> None:
        self.name = name


class Snapshot:
    """One thread at a time may call `arguments`, while any other reads `additions`.

    `seen` has the generators that earlier items were given, if those are not this call's.
    """

    def __init__(
        self,
        fn: Any,
        context: CallContext,
        *,
        step: Literal["copied", "shared"] | None = None,
        seen: generators.SeenGenerators | None = None,
    ) -> None:
        self.fn = fn
        self.context = context
        self.step = step  # A step under `debug` shares the driver's classes.
        self.script = Script()
        self.ownership = Ownership(self.script, context.step_values)
        self.settings = settings.capture()
        self.reach = Reach(self.ownership, self._try_pickle)
        self.additions: tuple[tuple[bytes, bytes], ...] = ()
        self.seen_generators = seen or generators.SeenGenerators()
        self.has_shared_generators = False
        self.sent_classes: set[type] = set()
        self.sending_variables = False
        self._extras: set[tuple[int, str]] = set()
        self._header: Header | None = None
        self._bulk: list[memoryview] | None = []
        self._file = io.BytesIO()
        self._pickler = _AccountPickler(self._file, self, buffer_callback=self._is_in_band)
        self._arguments: _ArgumentPickler | None = None
        try:
            part = self._write_part([fn])
        except Exception as error:
            culprit = self._pickler.last
            raise Unsendable(name_within([("", fn)], lambda value: value is culprit)) from error
        assert part is not None
        self._frames = [memoryview(part[0]), memoryview(part[1]), *(self._bulk or ())]
        self._bulk = None

    def release(self) -> None:
        """No more items will come. Let go of the driver's objects, which the memo holds."""
        self._pickler.clear_memo()
        self._pickler.last = self.fn = self._arguments = None
        self.reach.release()

    def arguments(self, args: tuple[Any, ...]) -> bytes:
        """Pickle one item's. They are pickled alone, so that a failure names its item."""
        pickler = self._arguments or _ArgumentPickler(self)
        self._arguments = None  # After a failure, or a large item, it is of no more use.
        data = pickler.pack(args)
        if len(data) < _BULK_BYTES:
            self._arguments = pickler
        has_news = pickler.has_news or not self.reach.is_done
        if has_news and (part := self._write_part(pickler.take_news())):
            # A new tuple, because another thread may be sending the old one.
            self.additions = (*self.additions, part)
        return data

    def take_frames(self) -> list[memoryview]:
        """The first part: its header, its body, and views of the large arrays left out of it."""
        frames = self._frames
        self._frames = []
        return frames

    def digest(self) -> bytes:
        """Equal for two snapshots of this process that a worker could not tell apart."""
        digest = hashlib.sha1(usedforsecurity=False)
        for frame in (*self._frames, *(frame for part in self.additions for frame in part)):
            digest.update(frame)
        return digest.digest()

    def patches(self) -> Iterator[tuple[Any, str]]:
        """What the script has put into code that can't be followed, such as a library's."""
        reach = self.reach
        yield from accessors(reach.words | reach.texts)
        # What an item unpickles from a file may belong to any of the user's modules.
        unpickles = reach.words & {"load", "loads", "read_pickle"} and reach.libraries & _UNPICKLING
        for owner, name in assignments(vars(sys.modules["__main__"]), self.script.main):
            module = (
                owner if isinstance(owner, types.ModuleType) else sys.modules.get(owner.__module__)
            )
            if module is None or name.startswith("__"):
                continue
            if is_users_module(module):
                is_used = bool(unpickles) and is_importable(module)
            else:
                is_used = module.__name__.partition(".")[0] in reach.libraries - {"sys", "builtins"}
            if is_used:
                yield owner, name

    def _write_part(self, first: list[Any]) -> tuple[bytes, bytes] | None:
        """`None` if it says nothing new. What is pickled must be sent, since the memo has it."""
        self._file.seek(0)
        self._file.truncate()
        if first:
            self._pickler.dump(first)
        self.sending_variables = True
        while found := self.reach.take() or self._more():
            self._pickler.dump(found)
        self.sending_variables = False
        earlier = self._header
        self._header = header = self._make_header()
        if header == earlier and not self._file.tell():
            return None
        if earlier:
            sources = {k: v for k, v in header.sources.items() if k not in earlier.sources}
            header = replace(header, sources=sources)
        return pickle.dumps(header, 5), self._file.getvalue()

    def _more(self) -> list[Any]:
        """What is known to matter only once all the code has been read."""
        found: list[Any] = self._pickler.take_generators()
        for owner, name in self.patches():
            if (id(owner), name) not in self._extras:
                self._extras.add((id(owner), name))
                value = vars(owner).get(name, MISSING)
                if self._can_send(value):
                    if isinstance(owner, types.ModuleType):
                        self.reach.source(owner.__name__)
                        owner = Reference(module_globals, (owner.__name__,))
                    found.append(Variable(owner, name, value))
        for cls in list(self.reach.classes) if "__subclasses__" in self.reach.words else ():
            if (id(cls), "") not in self._extras:
                self._extras.add((id(cls), ""))
                found.append(type.__subclasses__(cls))
        return found

    def _make_header(self) -> Header:
        reach = self.reach
        earlier = self._header
        texts = reach.texts if reach.words & READING_VARIABLES and not self.step else ()
        environment = self.context.environment(texts)
        if earlier:  # As at the moment of the call.
            environment = Environment(earlier.environment.changed, environment.wanted)
        return Header(
            driver=process_id(),
            steps_taken=earlier.steps_taken if earlier else self.context.steps_taken,
            sources={name: source.sent for name, source in reach.sources.items()},
            imports=earlier.imports if earlier else _imports_for_effects(self.script),
            environment=environment,
            settings=self.settings,
            recursion_limit=sys.getrecursionlimit(),
            seeded=tuple(generators.seeded_by_script(self.script, reach.words, reach.libraries)),
            reseeded=tuple(sorted(reach.reseeded)),
            has_shared_generators=self.has_shared_generators,
            cached_names=tuple(sorted(reach.cached_names)),
            changes_state=reach.changes_state,
        )

    def _try_pickle(self, value: Any, limit: float = float("inf")) -> None:
        _TrialPickler(NullFile(limit), self).dump(value)

    def _can_send(self, value: Any) -> bool:
        try:
            self._try_pickle(value)
        except Exception:
            return False
        return True

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if self._bulk is None or buffer.raw().nbytes < _BULK_BYTES:
            return True
        self._bulk.append(buffer.raw())
        return False


def _imports_for_effects(script: Script) -> tuple[str, ...]:
    """`import hdf5plugin`, in a script that never names it again."""
    main = vars(sys.modules["__main__"])
    found = script.main
    return tuple(
        name
        for level, name, names in sorted(found.imports)
        if not level and not names and name in sys.modules
        if (package := name.partition(".")[0]) not in sys.stdlib_module_names
        if main.get(package) is sys.modules[package] and not is_users_module(main[package])
        if package in found.globals and not found.globals[package].paths and package != "daskrig"
    )


_Reducer = Callable[["_Pickler", Any], Any]


class _Pickler(ByValuePickler):
    """Tells `Reach` of the code that it meets, and leaves out what workers import."""

    def __init__(self, file: Any, snapshot: Snapshot, **options: Any) -> None:
        super().__init__(file, **options)
        self.last: Any = None  # the object that a failure is about
        self._snapshot = snapshot
        self._reach = snapshot.reach

    def reducer_override(self, obj: Any) -> Any:
        self.last = obj
        kind = type(obj)
        try:
            reducer = _reducers[kind]
        except KeyError:
            reducer = _reducer_for(kind)
        return reducer(self, obj) if reducer else NotImplemented

    def meet_generator(self, generator: Any) -> Any:
        return NotImplemented

    def extra_globals(self, fn: types.FunctionType) -> list[str]:
        can_send = self._snapshot._can_send
        return [name for name in dynamic_globals(fn) if can_send(fn.__globals__[name])]

    def _by_value(self, obj: Any) -> Any:
        return super().reducer_override(obj)

    def _class(self, cls: type) -> Any:
        if cls in _library_code:
            self._reach.libraries.add(_library_code[cls])
            return NotImplemented
        reduced = self._by_value(cls)
        if is_users(cls):
            self._reach.cls(cls, is_imported=reduced is NotImplemented)
        elif reduced is NotImplemented:
            self._note_library(cls)
        return reduced

    def _note_library(self, code: Any) -> None:
        _library_code[code] = str(code.__module__).partition(".")[0]
        self._reach.library(code.__module__)

    def _wrapper(self, obj: Any) -> Any:
        """Any callable object, which may be what a decorator made of a module's function."""
        if wrapped_by(obj) is not None and (reference := self._reach.reference_to(obj)):
            self._reach.definition(obj)
            return reference.__reduce__()
        if type(obj) is CACHED_FUNCTION:
            self._reach.cached_names.add(getattr(obj, "__name__", ""))
        return self._by_value(obj)

    def _function(self, fn: types.FunctionType) -> Any:
        if fn in _library_code:
            self._reach.libraries.add(_library_code[fn])
            return NotImplemented
        if reference := self._reach.reference_to(fn):
            self._reach.definition(fn)
            return reference.__reduce__()
        reduced = self._by_value(fn)
        module = module_of(fn.__globals__)
        if not is_users(fn) and wrapped_by(fn) is None:
            if reduced is NotImplemented:
                self._note_library(fn)
            return reduced
        if reduced is NotImplemented and (module or is_importable(sys.modules.get(fn.__module__))):
            reduced = self._dynamic_function_reduce(fn)  # It is not what an import would make.
        if not is_users(fn):
            return reduced
        self._reach.function(fn)
        if reduced is NotImplemented:
            return reduced
        make, (code, namespace, *rest), (attributes, slots), *more = reduced
        if module:  # It shares the module's globals with the functions that workers import.
            namespace = Reference(module_globals, (module.__name__,))
            slots["__globals__"] = {}
        else:
            used = slots["__globals__"] | {n: fn.__globals__[n] for n in self.extra_globals(fn)}
            slots["__globals__"] = {name: _without_variables(each) for name, each in used.items()}
        slots["_cloudpickle_submodules"] = list(
            map(_without_variables, slots["_cloudpickle_submodules"])
        )
        return make, (code, namespace, *rest), (attributes, slots), *more

    def _module(self, module: types.ModuleType) -> Any:
        if is_importable(module):
            self._reach.whole_module(module)
        else:
            self._reach.library(module.__name__)
        return NotImplemented

    def _array(self, array: Any) -> Any:
        whole = None if array.base is None else mapped_arrays.mapping_of(array)
        # A copy needs no shared disk. But a module's own import would have opened the file there.
        if whole is not None and (mapped_arrays.is_writable(whole) or self._opens_files(whole)):
            return mapped_arrays.reduce(array, whole)
        return NotImplemented

    def _opens_files(self, whole: Any) -> bool:
        return self._snapshot.sending_variables and whole.mode == "r"

    def _generator(self, generator: Any) -> Any:
        if reference := generators.reference_to(generator):
            self._reach.library(reference.arguments[0])
            return reference.__reduce__()
        return self.meet_generator(generator)

    def _sentinel(self, sentinel: object) -> Any:
        for module in filter(is_importable, users_modules()):
            for name, value in list(vars(module).items()):
                if value is sentinel:
                    return getattr, (reference_to_module(module), name)
        return classes.sentinel, (id(sentinel),)


def _without_variables(value: Any) -> Any:
    """A function's code shows which of a module's variables it uses."""
    return reference_to_module(value) if type(value) is types.ModuleType else value


_reducers: dict[type, _Reducer | None] = {}
_library_code: dict[Any, str] = {}  # functions and classes that go by name, and their libraries


def _reducer_for(kind: type) -> _Reducer | None:
    np = sys.modules.get("numpy")
    reducer: _Reducer | None = None
    if issubclass(kind, type):
        reducer = _Pickler._class
    elif kind is types.FunctionType:
        reducer = _Pickler._function
    elif issubclass(kind, types.ModuleType):
        reducer = _Pickler._module
    elif kind is object:
        reducer = _Pickler._sentinel
    elif np and kind in (np.ndarray, np.memmap):
        reducer = _Pickler._array
    elif generators.is_generator_type(kind):
        reducer = _Pickler._generator
    elif kind is types.CodeType or kind.__name__ == "cached_property":
        reducer = _Pickler._by_value
    elif kind.__dictoffset__ and any("__call__" in vars(base) for base in kind.__mro__):
        reducer = _Pickler._wrapper
    if len(_reducers) > 4096:  # It keeps classes alive.
        _reducers.clear()
    _reducers[kind] = reducer
    return reducer


class _TrialPickler(_Pickler):
    """Its pickles are thrown away."""

    def extra_globals(self, fn: types.FunctionType) -> list[str]:
        return []  # Choosing them takes a trial.


class _AccountPickler(_Pickler):
    def __init__(self, file: Any, snapshot: Snapshot, **options: Any) -> None:
        super().__init__(file, snapshot, **options)
        self._generators: list[Carried] = []

    def take_generators(self) -> list[Any]:
        found = self._generators
        self._generators = []
        return found

    def meet_generator(self, generator: Any) -> Any:
        self._generators.append(Carried(generator))
        self._snapshot.seen_generators.is_shared(generator, self)
        return NotImplemented

    def reduce_class(self, cls: type, whole: tuple[Any, ...]) -> Any:
        snapshot = self._snapshot
        snapshot.sent_classes.add(cls)
        if snapshot.step == "shared":
            return classes.keep_original, (classes.token_for(cls),)
        return classes.reduce_to_copy(cls, whole, for_step=bool(snapshot.step))


class _ArgumentPickler(_Pickler):
    """It is used for item after item, since making one takes longer than a small item does."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._pieces: list[Any] = []
        super().__init__(types.SimpleNamespace(write=self._pieces.append), snapshot)
        self.has_news = False
        self._new_classes: list[type] = []
        self._item = object()

    def pack(self, args: tuple[Any, ...]) -> bytes:
        pickle.Pickler.dump(self, args)
        self.clear_memo()
        pieces = self._pieces
        if len(pieces) == 1:
            data: bytes = pieces[0]
        else:
            data = b"".join([p.raw() if type(p) is pickle.PickleBuffer else p for p in pieces])
        pieces.clear()
        if self.last is not None:
            self.last = None
            self._item = object()
            self.globals_ref.clear()
        return data

    def take_news(self) -> list[type]:
        found = self._new_classes
        self._new_classes = []
        self.has_news = False
        return found

    def _class_by_token(self, cls: type) -> Any:
        return classes.named_class, (classes.token_for(cls),)

    def reducer_override(self, obj: Any) -> Any:
        if _reducers.get(type(obj), self) is None:  # Most objects, and it runs for each.
            return NotImplemented
        if issubclass(type(obj), type) and obj in self._snapshot.sent_classes:
            return self._class_by_token(obj)
        return _Pickler.reducer_override(self, obj)

    def reduce_class(self, cls: type, whole: tuple[Any, ...]) -> Any:
        # A failure must come now, while it is this item's alone and can't spoil the shared memo.
        self._snapshot._try_pickle(cls)
        self._new_classes.append(cls)
        self.has_news = True
        return self._class_by_token(cls)

    def meet_generator(self, generator: Any) -> Any:
        snapshot = self._snapshot
        if not snapshot.seen_generators.is_shared(generator, self._item):
            return NotImplemented
        self.has_news |= not snapshot.has_shared_generators
        snapshot.has_shared_generators = True
        return generators.marked, (pickle.dumps(generator),)
