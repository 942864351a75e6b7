"""What a function depends on outside its own pickle: the user's modules, and their variables.

The pickler tells `Reach` of each function, class and module that it meets. `Reach` answers with
variables to pickle, in whose values the pickler meets more, until there are none.
"""

import ast
import enum
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from daskrig._snapshot.classes import own_attributes
from daskrig._snapshot.code.bytecode import Reads, reads
from daskrig._snapshot.code.instructions import CHANGES, Does, Use
from daskrig._snapshot.code.sources import Source, imported
from daskrig._snapshot.code.user_code import (
    CACHED_FUNCTION,
    cells_of,
    functions_in,
    is_code,
    is_dunder,
    is_importable,
    is_users,
    layers_of,
    module_of,
    wrapped_by,
)
from daskrig._snapshot.driver.compared import compared_in
from daskrig._snapshot.driver.findings import Findings
from daskrig._snapshot.driver.offers import Offers
from daskrig._snapshot.driver.ownership import Ownership
from daskrig._snapshot.driver.unnamed import NAMING_GLOBALS
from daskrig._snapshot.state.pickling import is_dispatcher
from daskrig._snapshot.state.references import (
    Outline,
    Wrapper,
    cell_of,
    find_function,
    member_of,
    module_globals,
)
from daskrig._snapshot.state.variables import (
    MISSING,
    Reference,
    Variable,
    is_blank,
    is_immutable,
)

_HANDING_ON = Does.PASS_ON | Does.RETURN


class Reach:
    def __init__(self, findings: Findings, ownership: Ownership, offers: Offers) -> None:
        self._findings = findings
        self._ownership = ownership
        self._script = ownership.script
        self._offers = offers
        self._seen: dict[Hashable, object] = {}  # The values keep ids from being used twice.
        self._todo: deque[Callable[[], object]] = deque()

    @property
    def is_done(self) -> bool:
        return not (self._todo or self._offers.pending)

    def take(self) -> list[Any]:
        """Visit all that has been met, and return what is to be pickled next."""
        while self._todo:
            self._todo.popleft()()
        found = self._offers.pending
        self._offers.pending = []
        return found

    def release(self) -> None:
        self._seen.clear()
        self._offers.release()
        self._findings.classes = []

    def function(self, fn: types.FunctionType) -> None:
        self._once(id(fn), self._function, fn)

    def definition(self, member: Any) -> None:
        """A function that workers import, with its decorators."""
        self._once(("definition", id(member)), self._definition, member)

    def cls(self, cls: type, is_imported: bool) -> None:
        self._once(
            id(cls), self._imported_class if is_imported else self._findings.classes.append, cls
        )

    def whole_module(self, module: types.ModuleType) -> None:
        self._once(id(module), self._whole_module, module)

    def reference_to(self, layer: Any) -> Reference | None:
        """How a worker finds its own copy of a function, if its import makes one."""
        qualname = getattr(layer, "__qualname__", None)
        module = sys.modules.get(getattr(layer, "__module__", None) or "")
        if not isinstance(qualname, str) or "<" in qualname or not is_importable(module):
            return None
        assert module is not None
        if is_dispatcher(layer) and "." not in qualname:
            return None  # The script may have registered more types.
        source = self._findings.add_source(module.__name__)
        layers = list(layers_of(member_of(module, qualname)))
        depth = next((n for n, each in enumerate(reversed(layers)) if each is layer), None)
        if depth is None:
            return None
        if source is not None:  # else it is in a zip file, which doesn't change
            code = getattr(layers[-1], "__code__", None)
            known = source.codes.get(qualname, ())
            if depth > source.decorators.get(qualname, -1) or code is None:
                return None
            if all(each.co_freevars != code.co_freevars for each in known):
                return None
        return Reference(find_function, (module.__name__, qualname, depth))

    def _once(self, key: Hashable, visit: Callable[..., object], *arguments: Any) -> None:
        if key not in self._seen:
            self._seen[key] = arguments
            self._todo.append(partial(visit, *arguments))

    def _function(self, fn: types.FunctionType) -> None:
        found = reads(fn.__code__)
        self._code(fn.__globals__, found)
        for name, value in cells_of(fn).items():
            if (use := found.cells.get(name)) is None:
                continue
            self._findings.compared.update(compared_in(name, value, use))
            if _changes(use, value):
                if self._ownership.is_cache(fn.__globals__, name, fn):
                    self._findings.caches.add(name)
                else:
                    self._findings.changes_state = True

    def _code(self, namespace: dict[str, Any], found: Reads) -> None:
        self._findings.add_traits(found)
        module = module_of(namespace)
        for name, use in sorted(found.globals.items()):
            value = namespace.get(name, MISSING)
            if module and value is MISSING:  # It may yet be added, in place of a built-in.
                self._findings.places.append((namespace, name))
            if is_dunder(name) or (value is MISSING and not use.does & CHANGES):
                continue
            self._findings.compared.update(compared_in(name, value, use))
            may_be_cache = is_blank(value) or _changes(use, value)
            is_cache = may_be_cache and self._ownership.is_cache(namespace, name)
            if not is_cache:
                self._note_use(use, value)
            if is_cache:
                self._findings.caches.add(name)
            if module:
                self._global(module, name, is_cache and is_blank(value))
            if issubclass(type(value), types.ModuleType):
                for path in sorted(use.paths_read | use.paths_assigned):
                    self._follow(value, path, use)
        if module and found.words & NAMING_GLOBALS:
            self.whole_module(module)
        for other in self._script.modules_for(found.words, found.texts):
            self.whole_module(other)
        for statement in sorted(found.imports):
            self._import_statement(namespace.get("__package__") or "", *statement)

    def _import_statement(
        self, package: str, level: int, origin: str, names: tuple[str, ...]
    ) -> None:
        modules = list(imported(package, level, origin, names))
        origin = modules[-len(names) - 1] if len(modules) > len(names) else ""
        if names and is_importable(sys.modules.get(origin)):  # `from a import b` uses only `b`.
            for name in names:
                self._follow(sys.modules[origin], (name,), Use())
            modules = [name for name in modules[-len(names) :] if name not in sys.modules]
        self._import(modules)

    def _follow(self, module: Any, path: tuple[str, ...], use: Use) -> None:
        """Follow `package.module.name` to the variable that it names."""
        if not is_importable(module):
            self._findings.add_library(module.__name__)
        elif not path or path[0] == "__dict__":
            self.whole_module(module)
        elif not is_dunder(path[0]):
            self._global(module, path[0])
            value = vars(module).get(path[0], MISSING)
            if issubclass(type(value), types.ModuleType):
                self._follow(value, path[1:], use)
            elif value is MISSING and "__getattr__" in vars(module):
                self.whole_module(module)
            else:
                self._note_use(use, value)

    def _note_use(self, use: Use, value: Any) -> None:
        self._findings.changes_state |= _changes(use, value)
        if not (is_code(value) or is_immutable(value)):
            self._findings.hands_on_variable |= bool(use.does & _HANDING_ON)

    def _import(self, names: list[str]) -> None:
        """An import inside a function. The driver need not have made it."""
        for name in names:
            if is_importable(sys.modules.get(name)):
                self.whole_module(sys.modules[name])
            elif source := self._findings.add_source(name):
                self._once(("imports", name), lambda each: self._import(each.imports()), source)
            if name not in self._findings.sources:
                self._findings.add_library(name)

    def _whole_module(self, module: types.ModuleType) -> None:
        if not is_importable(module):
            return
        source = self._findings.add_source(module.__name__)
        self._findings.places.append((vars(module), None))
        deleted: dict[str, Any] = dict.fromkeys(source.names() if source else (), MISSING)
        for name, value in (deleted | vars(module)).items():
            if not is_dunder(name) or name == "__getattr__":
                self._global(module, name)
                is_module = issubclass(type(value), types.ModuleType)
                if is_module and value.__name__.startswith(f"{module.__name__}."):
                    self.whole_module(value)

    def _definition(self, member: Any) -> None:
        for layer in layers_of(member):
            reference = self.reference_to(layer)
            if reference and type(layer) is not types.FunctionType:
                self._offers.pending.append(Wrapper(reference))
            if type(layer) is CACHED_FUNCTION:
                self._findings.cached_names.add(layer.__name__)
            for registered in layer.registry.values() if is_dispatcher(layer) else ():
                self._offers.meet(registered)
            if type(layer) is types.FunctionType and is_users(layer):
                self.function(layer)
                if reference:
                    self._function_parts(layer, reference)

    def _function_parts(self, fn: types.FunctionType, reference: Reference) -> None:
        code = fn.__code__
        module = module_of(fn.__globals__)
        source = module and self._findings.add_source(module.__name__)
        if source and code not in source.codes.get(code.co_qualname, ()):
            # The file was edited after its import, and the driver still runs the old code.
            self._offers.pending.append(Variable(reference, "__code__", code))
        if not (module and self._ownership.depends(module, code.co_qualname, fn)):
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(fn, name) or (source and source.may_be_newer):
                    self._offers.offer(reference, name, getattr(fn, name))
        for name, value in vars(fn).items():
            if not is_dunder(name):
                self._offers.offer(reference, name, value)
        for name, value in cells_of(fn).items():
            if name != "__class__" and value is not wrapped_by(fn):
                cell = Reference(cell_of, (reference, code.co_freevars.index(name)))
                is_cache = is_blank(value) and self._ownership.is_cache(fn.__globals__, name, fn)
                self._offers.offer(cell, "cell_contents", value, is_cache)

    def _imported_class(self, cls: type) -> None:
        self._findings.classes.append(cls)
        for other in (*cls.__bases__, type(cls)):
            self._offers.meet(other)
        module = sys.modules[cls.__module__]
        source = self._findings.add_source(module.__name__)
        if source and source.may_be_newer:
            self._offers.pending.append(Outline.of(cls, partial(self._ownership.depends, module)))
        for name in source.names(f"{cls.__qualname__}.") if source else ():
            if name not in vars(cls) and name in self._script.main.attributes_assigned:
                self._offers.offer(cls, name, MISSING)  # The script has deleted it.
        for member in cls if issubclass(cls, enum.Enum) else ():
            for name, value in own_attributes(member).items():
                self._offers.offer(Reference(vars, (member,)), name, value)
        for name, member in list(vars(cls).items()):
            title = f"{cls.__qualname__}.{name}"
            if functions := functions_in(member):
                self._method(cls, name, functions, source)
            elif name in ("__dataclass_fields__", "__pydantic_fields__"):
                for each in member.values():
                    self._offers.meet(each.default_factory)
            elif _is_machinery(cls, name, member):
                if is_users(type(member)):
                    self._offers.meet(member)
            elif not self._offers.is_workers(module, title, member):
                self._offers.offer(cls, name, member)

    def _method(self, cls: type, name: str, functions: list[Any], source: Source | None) -> None:
        member = vars(cls)[name]
        layers = list(layers_of(member))
        own = [fn for fn in layers if is_users(fn) and not fn.__code__.co_filename.startswith("<")]
        is_in_place = f"{cls.__qualname__}.{name}" == getattr(layers[-1], "__qualname__", None)
        if is_in_place and all(map(self.reference_to, functions)):
            self.definition(member)
            return
        # It may be the script's, put there in place of the module's own.
        was_defined = source is not None and f"{cls.__qualname__}.{name}" in source.decorators
        if own or was_defined or any(is_users(fn) and _is_scripts(fn) for fn in layers):
            self._offers.offer(cls, name, member)

    def _global(self, module: types.ModuleType, name: str, is_cache: bool = False) -> None:
        self._once((id(module), name), self._visit_global, module, name, is_cache)

    def _visit_global(self, module: types.ModuleType, name: str, is_cache: bool) -> None:
        source = self._findings.add_source(module.__name__)
        value = vars(module).get(name, MISSING)
        self._findings.places.append((vars(module), name))
        statements = source.statements_for(name) if source else []
        if any(_imports_it(node, name, value) for node in statements):
            return
        owner = Reference(module_globals, (module.__name__,))
        if not self._offers.is_workers(module, name, value):
            if self._offers.offer(owner, name, value, is_cache):
                return
            self._offers.offer_changes(module, source, name, value)
        self._offers.meet(type(value))
        if callable(value):
            self._offers.meet(value)
        # Whatever made the value may have put functions in it.
        for code in map(source.code_of, statements) if source else ():
            self._code(vars(module), reads(code))


def _is_scripts(fn: types.FunctionType) -> bool:
    return fn.__globals__.get("__name__") == "__main__"


def _changes(use: Use, value: Any) -> bool:
    """`np.sort` and `np.load` change nothing, though their names say so."""
    is_fixed = issubclass(type(value), types.ModuleType | types.FunctionType)
    return bool(use.paths_assigned) or (bool(use.does & CHANGES) and not is_fixed)


def _is_machinery(cls: type, name: str, member: Any) -> bool:
    """Whether Python or a base class has put this in the class, and manages it."""
    if name.startswith(("__", "_abc_")) or (name.startswith("_") and name.endswith("_")):
        return True
    is_enum_member = issubclass(cls, enum.Enum) and name in cls.__members__
    return is_enum_member or hasattr(type(member), "__get__")


def _imports_it(node: ast.stmt, name: str, value: Any) -> bool:
    """Whether the value is still a library's object that the statement imports."""
    if not isinstance(node, ast.ImportFrom) or node.level:
        return False
    library = sys.modules.get(node.module or "")
    if library is None or is_importable(library) or is_users(value):
        return False
    originals = [each.name for each in node.names if (each.asname or each.name) == name]
    return any(vars(library).get(original, node) is value for original in originals)
