"""The picklers of a snapshot: for its parts, for each item's arguments, and for trials."""

import pickle
import sys
import types
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from daskrig._snapshot import classes, futures, generators, mapped_arrays, modules
from daskrig._snapshot.items import Packer, is_dtype
from daskrig._snapshot.ownership import Ownership
from daskrig._snapshot.pickling import ByValuePickler
from daskrig._snapshot.reach import (
    Reach,
    dynamic_globals,
)
from daskrig._snapshot.references import module_globals, reference_to_module
from daskrig._snapshot.sources import users_modules
from daskrig._snapshot.user_code import (
    CACHED_FUNCTION,
    is_importable,
    is_users,
    module_of,
    wrapped_by,
)
from daskrig._snapshot.variables import NullFile, Reference

Step = Literal["copied", "shared"] | None


@dataclass(frozen=True)
class Carried:
    """A random generator that is part of the account."""

    generator: Any


class Picklers:
    """What one snapshot's picklers share. A step under `debug` shares the driver's classes."""

    def __init__(self, ownership: Ownership, step: Step, seen: generators.SeenGenerators) -> None:
        self.reach = Reach(ownership, self.try_pickle)
        self.step = step
        self.seen_generators = seen
        self.has_shared_generators = False
        self.sent_classes: set[type] = set()
        self.sending_variables = False
        self.awaited: list[Future[Any]] | None = None  # while an item may hold futures

    def try_pickle(self, value: Any, limit: float = float("inf")) -> None:
        _TrialPickler(NullFile(limit), self).dump(value)

    def can_send(self, value: Any) -> bool:
        try:
            self.try_pickle(value)
        except Exception:
            return False
        return True


_Reducer = Callable[["_Pickler", Any], Any]


class _Pickler(ByValuePickler):
    """Tells `Reach` of the code that it meets, and leaves out what workers import."""

    def __init__(self, file: Any, shared: Picklers, **options: Any) -> None:
        super().__init__(file, **options)
        self.last: Any = None  # the object that a failure is about
        self._shared = shared
        self._reach = shared.reach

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

    def note_constant(self, constant: Any) -> None:
        pass

    def extra_globals(self, fn: types.FunctionType) -> list[str]:
        can_send = self._shared.can_send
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

    def _dtype(self, dtype: Any) -> Any:
        self.note_constant(dtype)
        return NotImplemented

    def _array(self, array: Any) -> Any:
        whole = None if array.base is None else mapped_arrays.mapping_of(array)
        # A copy needs no shared disk. But a module's own import would have opened the file there.
        if whole is not None and (mapped_arrays.is_writable(whole) or self._opens_files(whole)):
            return mapped_arrays.reduce(array, whole)
        if whole is None and array.base is not None and self._writes_reach_the_script(array):
            return mapped_arrays.reduce_to_read_only(array)
        return NotImplemented

    def _writes_reach_the_script(self, array: Any) -> bool:
        # On a worker, what a function carries is mapped too, but privately.
        return not modules.is_worker and mapped_arrays.is_shared_memory(array)

    def _opens_files(self, whole: Any) -> bool:
        return self._shared.sending_variables and whole.mode == "r"

    def _generator(self, generator: Any) -> Any:
        if reference := generators.reference_to(generator):
            self._reach.library(reference.arguments[0])
            return reference.__reduce__()
        return self.meet_generator(generator)

    def _future(self, future: Future[Any]) -> Any:
        awaited = self._shared.awaited
        if awaited is None or not isinstance(self, ArgumentPickler):
            return NotImplemented
        return futures.reduce(future, awaited)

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
    elif issubclass(kind, Future):
        reducer = _Pickler._future
    elif np and kind in (np.ndarray, np.memmap):
        reducer = _Pickler._array
    elif is_dtype(kind):
        reducer = _Pickler._dtype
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


class AccountPickler(_Pickler):
    def __init__(self, file: Any, shared: Picklers, **options: Any) -> None:
        super().__init__(file, shared, **options)
        self._generators: list[Carried] = []

    def take_generators(self) -> list[Any]:
        found = self._generators
        self._generators = []
        return found

    def meet_generator(self, generator: Any) -> Any:
        self._generators.append(Carried(generator))
        self._shared.seen_generators.is_shared(generator, self)
        return NotImplemented

    def reduce_class(self, cls: type, whole: tuple[Any, ...]) -> Any:
        shared = self._shared
        shared.sent_classes.add(cls)
        if shared.step == "shared":
            return classes.keep_original, (classes.token_for(cls),)
        return classes.reduce_to_copy(cls, whole, for_step=bool(shared.step))


class ArgumentPickler(Packer, _Pickler):
    """It is used for item after item. After one that `has_met_code`, call `end_item`."""

    def __init__(self, shared: Picklers, table: list[bytes] | None) -> None:
        super().__init__(shared, table=table)
        self.has_met_code = False
        self.has_news = False
        self._new_classes: list[type] = []
        self._item = object()

    def end_item(self) -> None:
        self.has_met_code = False
        self._item = object()
        self.globals_ref.clear()

    def take_news(self) -> list[type]:
        found = self._new_classes
        self._new_classes = []
        self.has_news = False
        return found

    def _class_by_token(self, cls: type) -> Any:
        return classes.named_class, (classes.token_for(cls),)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        reducer = _reducers.get(kind, self)
        if reducer is None or (reducer is _Pickler._array and obj.base is None):
            return NotImplemented  # Most objects, and it runs for each.
        self.has_met_code = True
        is_class = issubclass(kind, type)
        if is_class and obj in self._shared.sent_classes:
            reduced = self._class_by_token(obj)
        else:
            reduced = _Pickler.reducer_override(self, obj)
            self.last = None
        if is_class or (kind is types.FunctionType and reduced is NotImplemented):
            self.note_constant(obj)
        return reduced

    def reduce_class(self, cls: type, whole: tuple[Any, ...]) -> Any:
        # A failure must come now, while it is this item's alone and can't spoil the shared memo.
        self._shared.try_pickle(cls)
        self._new_classes.append(cls)
        self.has_news = True
        return self._class_by_token(cls)

    def meet_generator(self, generator: Any) -> Any:
        shared = self._shared
        if not shared.seen_generators.is_shared(generator, self._item):
            return NotImplemented
        self.has_news |= not shared.has_shared_generators
        shared.has_shared_generators = True
        return generators.marked, (pickle.dumps(generator),)
