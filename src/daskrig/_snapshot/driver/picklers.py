"""The picklers of a snapshot: for its parts, for each item's arguments, and for trials."""

import functools
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Literal

from daskrig._snapshot import classes, identities
from daskrig._snapshot.code.bytecode import reads
from daskrig._snapshot.code.sources import users_modules
from daskrig._snapshot.code.user_code import (
    CACHED_FUNCTION,
    cells_of,
    is_code,
    is_importable,
    is_users,
    module_of,
    wrapped_by,
)
from daskrig._snapshot.driver.findings import Findings
from daskrig._snapshot.driver.offers import Offers
from daskrig._snapshot.driver.ownership import Ownership
from daskrig._snapshot.driver.reach import Reach
from daskrig._snapshot.driver.unnamed import dynamic_globals
from daskrig._snapshot.items import Packer, is_dtype, reduce_array, reduce_dtype
from daskrig._snapshot.state import futures, generators, mapped_arrays
from daskrig._snapshot.state.digests import NullFile
from daskrig._snapshot.state.generators import Carried
from daskrig._snapshot.state.pickling import SPECIAL_TYPES, ByValuePickler, reduce_function
from daskrig._snapshot.state.references import module_globals, reference_to_module
from daskrig._snapshot.state.variables import Reference
from daskrig._snapshot.worker import modules

Step = Literal["copied", "shared"] | None

library_code: dict[Any, str] = {}  # functions and classes that go by name, and their libraries


class Picklers:
    """What one snapshot's picklers share. A step under `debug` shares the driver's classes."""

    def __init__(
        self, findings: Findings, ownership: Ownership, step: Step, seen: generators.SeenGenerators
    ) -> None:
        self.findings = findings
        self.script = ownership.script
        self.reach = Reach(findings, ownership, Offers(ownership, self.try_pickle))
        self.step = step
        self.seen_generators = seen
        self.sending_variables = False

    def try_pickle(self, value: Any, limit: float = float("inf")) -> None:
        _TrialPickler(NullFile(limit), self).dump(value)

    def can_send(self, value: Any) -> bool:
        try:
            self.try_pickle(value)
        except Exception:
            return False
        return True


def _kind_of(cls: Any) -> str | None:
    """What a pickler has to do about objects of this type. For most, nothing."""
    np = sys.modules.get("numpy")
    if issubclass(cls, type):
        return "class"
    if cls is types.FunctionType:
        return "function"
    if issubclass(cls, types.ModuleType):
        return "module"
    if cls is object:
        return "sentinel"
    if issubclass(cls, Future):
        return "future"
    if np and cls in (np.ndarray, np.memmap):
        return "array"
    if is_dtype(cls):
        return "dtype"
    if generators.is_generator_type(cls):
        return "generator"
    if cls in SPECIAL_TYPES:
        return "special"
    if cls.__dictoffset__ and any("__call__" in vars(base) for base in cls.__mro__):
        return "callable"
    if identities.can_be_followed(cls):
        return "instance" if identities.goes_by_identity(cls) else "record"
    return None


kind_of: Callable[[type], str | None] = functools.lru_cache(4096)(_kind_of)


class _Pickler(ByValuePickler):
    """Tells `Reach` of the code that it meets, and leaves out what workers import."""

    def __init__(self, file: Any, shared: Picklers, **options: Any) -> None:
        super().__init__(file, **options)
        self.last: Any = None  # the object that a failure is about
        self._shared = shared
        self._reach = shared.reach
        self._findings = shared.findings

    def reducer_override(self, obj: Any) -> Any:
        self.last = obj
        match kind_of(type(obj)):
            case None:
                return NotImplemented
            case "dtype":
                return reduce_dtype(obj)
            case "instance" | "record":
                self.meet_instance(obj)
                return NotImplemented
            case "class" | "function" if obj in library_code:
                self._findings.libraries.add(library_code[obj])
                return NotImplemented
            case "class":
                return self._class(obj)
            case "function":
                return self._function(obj)
            case "array":
                return self._array(obj)
            case "callable":
                reduced = self._callable(obj)
                if reduced is NotImplemented and identities.can_be_followed(type(obj)):
                    self.meet_instance(obj)
                return reduced
            case "generator":
                return self._generator(obj)
            case "sentinel":
                self.meet_instance(obj)
                return _reduce_sentinel(obj)
            case "future":
                return self.reduce_future(obj)
            case "module" if is_importable(obj):
                self._reach.whole_module(obj)
            case "module":
                self._findings.add_library(obj.__name__)
        return super().reducer_override(obj)

    def meet_generator(self, generator: Any) -> tuple[Any, ...] | None:
        """Returns what to pickle in its place, if anything."""

    def meet_instance(self, instance: Any) -> None:
        """It is one that `identities` can follow."""

    def joins_call(self, home: dict[str, Any], used: dict[str, Any]) -> bool:
        """Whether a function gets the call's copy of its globals. It may shorten `used`."""
        return False

    def reduce_future(self, future: Future[Any]) -> Any:
        return NotImplemented

    def extra_globals(self, fn: types.FunctionType) -> list[str]:
        can_send = self._shared.can_send
        return [name for name in dynamic_globals(fn) if can_send(fn.__globals__[name])]

    def _dynamic_function_reduce(self, fn: types.FunctionType) -> Any:
        """cloudpickle calls this for a function that can't go by name."""
        if not is_users(fn):
            return super()._dynamic_function_reduce(fn)
        home = fn.__globals__
        used = {name: home[name] for name in reads(fn.__code__).named_globals if name in home}
        imports = list(_submodules(fn, [*used.values(), *cells_of(fn).values()]))
        code, namespace, *rest = self._function_getnewargs(fn)
        if module := module_of(home):  # It shares them with the functions that workers import.
            namespace = Reference(module_globals, (module.__name__,))
            used = {}
        else:
            used |= {name: home[name] for name in self.extra_globals(fn)}
            if self.joins_call(home, used):
                namespace = Reference(classes.script_globals, (id(home), namespace))
        used = {name: _without_variables(each) for name, each in used.items()}
        imports = list(map(_without_variables, imports))
        return reduce_function(fn, (code, namespace, *rest), used, imports)

    def _class(self, cls: type) -> Any:
        reduced = super().reducer_override(cls)
        if is_users(cls):
            self._reach.cls(cls, is_imported=reduced is NotImplemented)
        elif reduced is NotImplemented:
            self._note_library(cls)
        return reduced

    def _note_library(self, code: Any) -> None:
        library_code[code] = str(code.__module__).partition(".")[0]
        self._findings.add_library(code.__module__)

    def _callable(self, obj: Any) -> Any:
        """It may be what a decorator has made of a module's function."""
        if wrapped_by(obj) is not None and (reference := self._reach.reference_to(obj)):
            self._reach.definition(obj)
            return reference.__reduce__()
        if type(obj) is CACHED_FUNCTION:
            self._findings.cached_names.add(getattr(obj, "__name__", ""))
        return super().reducer_override(obj)

    def _function(self, fn: types.FunctionType) -> Any:
        if reference := self._reach.reference_to(fn):
            self._reach.definition(fn)
            return reference.__reduce__()
        reduced = super().reducer_override(fn)
        if is_users(fn):
            self._reach.function(fn)
        elif wrapped_by(fn) is None:
            if reduced is NotImplemented:
                self._note_library(fn)
            return reduced
        in_module = module_of(fn.__globals__) or is_importable(sys.modules.get(fn.__module__))
        if reduced is NotImplemented and in_module:  # It is not what an import would make.
            return self._dynamic_function_reduce(fn)
        return reduced

    def _array(self, array: Any) -> Any:
        if array.base is None:
            return NotImplemented
        if (whole := mapped_arrays.mapping_of(array)) is not None:
            # A copy needs no shared disk. But a module's own import would have opened the file.
            is_opened = self._shared.sending_variables and whole.mode == "r"
            if is_opened or mapped_arrays.is_writable(whole):
                return mapped_arrays.reduce(array, whole)
        # On a worker, what a function carries is mapped too, but privately.
        elif not modules.is_worker and mapped_arrays.is_shared_memory(array):
            return mapped_arrays.reduce_to_read_only(array)
        return NotImplemented

    def _generator(self, generator: Any) -> Any:
        if reference := generators.reference_to(generator):
            self._findings.add_library(reference.arguments[0])
            return reference.__reduce__()
        return self.meet_generator(generator) or NotImplemented


def _reduce_sentinel(sentinel: object) -> Any:
    for module in filter(is_importable, users_modules()):
        for name, value in list(vars(module).items()):
            if value is sentinel:
                return getattr, (reference_to_module(module), name)
    return classes.sentinel, (id(sentinel),)


def _submodules(fn: types.FunctionType, values: list[Any]) -> Iterator[types.ModuleType]:
    """`scipy.linalg`, for a function that has `scipy` among its values and names `linalg`."""
    for package in values:
        if isinstance(package, types.ModuleType) and "__path__" in vars(package):
            names = [f"{package.__name__}.{word}" for word in sorted(reads(fn.__code__).words)]
            found = [each for name in names if (each := sys.modules.get(name))]
            yield from found
            # An alias, as `six.moves` has them, could lead in a circle.
            yield from _submodules(fn, [each for each in found if each.__name__ in names])


def _without_variables(value: Any) -> Any:
    """A function's code shows which of a module's variables it uses."""
    return reference_to_module(value) if type(value) is types.ModuleType else value


class _TrialPickler(_Pickler):
    """Its pickles are thrown away."""

    def extra_globals(self, fn: types.FunctionType) -> list[str]:
        return []  # Choosing them takes a trial.


class AccountPickler(_Pickler):
    def __init__(self, file: Any, shared: Picklers, **options: Any) -> None:
        super().__init__(file, shared, **options)
        self._generators: list[Carried] = []
        self._instances: list[Any] = []

    def meet_instance(self, instance: Any) -> None:
        self._instances.append(instance)

    def joins_call(self, home: dict[str, Any], used: dict[str, Any]) -> bool:
        self._findings.sent_globals.update((id(home), name) for name in used)
        return True

    def begin_again(self) -> None:
        self.clear_memo()
        self.globals_ref.clear()

    def take_instances(self) -> list[identities.Known]:
        """One that is compared by value needs a token only if the code uses `is`."""
        found = self._instances
        self._instances = []
        if not self._findings.compares_identity:
            found = [each for each in found if identities.goes_by_identity(type(each))]
        if not found or self._shared.step:
            return []
        return [identities.Known.of(found)]

    def take_generators(self) -> list[Any]:
        found = self._generators
        self._generators = []
        return found

    def meet_generator(self, generator: Any) -> None:
        self._generators.append(Carried(generator))
        self._shared.seen_generators.is_shared(generator, self)

    def reduce_class(self, cls: type, whole: tuple[Any, ...]) -> Any:
        shared = self._shared
        self._findings.sent_classes.add(cls)
        if shared.step == "shared":
            return classes.keep_original, (classes.token_for(cls),)
        return classes.reduce_to_copy(cls, whole, for_step=bool(shared.step))


class ArgumentPickler(Packer, _Pickler):
    """It is used for item after item. After one that `has_met_code`, call `end_item`."""

    def __init__(self, shared: Picklers, table: list[bytes] | None) -> None:
        super().__init__(shared, table=table)
        self.has_met_code = False
        self.has_met_function = False  # that goes by value
        self._globals: set[tuple[int, str]] = set()  # that the item's functions use
        self._shares_globals = False
        self.has_news = False
        self.awaited: list[Future[Any]] | None = None  # a list, if the item may hold futures
        self._new_classes: list[type] = []
        self._item = object()
        self._instances: list[Any] = []

    def meet_instance(self, instance: Any) -> None:
        if identities.goes_by_identity(type(instance)) or id(instance) in identities.originals:
            self.has_met_code = True
            self._instances.append(instance)

    def joins_call(self, home: dict[str, Any], used: dict[str, Any]) -> bool:
        self._globals.update((id(home), name) for name in used if not is_code(used[name]))
        for name in list(used) if self._shares_globals else ():
            if (id(home), name) in self._findings.sent_globals:
                del used[name]
        return self._shares_globals

    def with_shared_globals(self, args: Any, data: bytes) -> bytes:
        """The item's functions have globals of their own, unless code could tell them apart."""
        found = self._findings
        may_change = found.changes_state or found.hands_on_variable
        if not may_change or self._globals.isdisjoint(found.sent_globals):
            return data
        self._shares_globals = True
        return self._pack_again(args)

    def memo_of(self, args: Any) -> dict[int, tuple[int, Any]]:
        """All the objects in the item, by their ids."""
        self.last_memo = {}
        self._pack_again(args)
        return self.last_memo

    def _pack_again(self, value: Any) -> bytes:
        self._instances.clear()
        if self.awaited:
            self.awaited.clear()
        return self.pack(value)

    def with_tokens(self, args: Any, data: bytes, containers: list[tuple[int, Any]]) -> bytes:
        """`data` is what `pack` has just made of `args`. The function carries `containers` too."""
        if not (self._instances or containers):
            return data
        return self._pack_again(identities.as_arguments(args, self._instances.copy(), containers))

    def end_item(self) -> None:
        self._instances.clear()
        self._globals.clear()
        self.has_met_code = self.has_met_function = self._shares_globals = False
        self.last = self.last_memo = None
        self._item = object()
        self.globals_ref.clear()

    def take_news(self) -> list[type]:
        found = self._new_classes
        self._new_classes = []
        self.has_news = False
        return found

    def reducer_override(self, obj: Any) -> Any:
        kind = kind_of(type(obj))
        if kind is None:
            return NotImplemented  # Most objects, and it runs for each.
        if kind == "array" and obj.base is None:
            return reduce_array(obj)
        if kind == "record" and id(obj) not in identities.originals:
            return NotImplemented
        self.has_met_code = True
        if kind == "class" and obj in self._findings.sent_classes:
            reduced = classes.reduce_to_token(obj)
        else:
            reduced = _Pickler.reducer_override(self, obj)
        if kind in ("class", "dtype") or (kind == "function" and reduced is NotImplemented):
            self.note_constant(obj)
        elif kind == "function":
            self.has_met_function = True
            self.has_news |= not self._findings.has_function_items
            self._findings.has_function_items = True
        return reduced

    def reduce_class(self, cls: type, whole: tuple[Any, ...]) -> Any:
        # A failure must come now, while it is this item's alone and can't spoil the shared memo.
        self._shared.try_pickle(cls)
        self._new_classes.append(cls)
        self.has_news = True
        return classes.reduce_to_token(cls)

    def reduce_future(self, future: Future[Any]) -> Any:
        return NotImplemented if self.awaited is None else futures.reduce(future, self.awaited)

    def meet_generator(self, generator: Any) -> tuple[Any, ...] | None:
        if not self._shared.seen_generators.is_shared(generator, self._item):
            return None
        self.has_news |= not self._findings.has_shared_generators
        self._findings.has_shared_generators = True
        return generators.marked, (pickle.dumps(generator),)
