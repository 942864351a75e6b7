"""Follows a function to the user's code and the values that it reaches, naming each."""

import argparse
import contextlib
import copy
import enum
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from daskrig._checkpoint.fingerprint import classes
from daskrig._checkpoint.fingerprint.content import Unnameable, hash_of, is_module_function
from daskrig._checkpoint.fingerprint.identity import INSIDE, OPTIONAL, hashed
from daskrig._checkpoint.fingerprint.names import Names
from daskrig._checkpoint.fingerprint.syntax import (
    code_digest,
    decoration_digest,
    source_digest,
    tree_digest,
)
from daskrig._checkpoint.fingerprint.table import PartTable
from daskrig._checkpoint.fingerprint.values import ValueSpeller, pickle_digest, shows_its_content
from daskrig._snapshot.classes import own_attributes
from daskrig._snapshot.code.bytecode import Reads, reads
from daskrig._snapshot.code.cache_uses import is_write_only
from daskrig._snapshot.code.instructions import Does, Use
from daskrig._snapshot.code.sources import imported, source_of
from daskrig._snapshot.code.user_code import (
    cells_of,
    defaults_of,
    functions_in,
    is_dunder,
    is_generated,
    is_users,
    is_users_module,
    module_of,
)
from daskrig._snapshot.driver.ownership import Depends, Ownership
from daskrig._snapshot.driver.unnamed import NAMING_GLOBALS, dynamic_globals
from daskrig._snapshot.state.generators import is_generator_type
from daskrig._snapshot.state.variables import is_blank, is_immutable

_BY_KEY = Does.PROBE | Does.LOOK_UP | Does.READ_FIELD | Does.MEASURE | Does.COUNT | Does.CHANGE
_BY_KEY |= Does.SUM_UP | Does.STORE
_ANY_USE = Use(Does.PASS_ON, {()})


class Parts:
    """The named parts of one function or class. The names are stored."""

    def __init__(self, fn: Any, ownership: Ownership, is_ordered: bool = False) -> None:
        self._table = PartTable()
        self.parts = self._table.parts
        self.details = self._table.details
        self.names = Names()
        self.words: set[str] = set()
        self.libraries: set[str] = set()  # and imports that the driver can't find
        self.ownership = ownership
        self._is_ordered = is_ordered  # Some function goes through a dict that it is given.
        self._constants: set[str] = set()
        self._labels: dict[int, tuple[str, object]] = {}
        self._seen: set[Hashable] = set()
        self._classes: list[type] = []
        self._root(fn)
        self._table.find_certain()
        # What only some runs see must add no part that isn't optional, and name no input.
        certain = copy.deepcopy((self.libraries, self.words, self.names.texts, self.names.words))
        self._table.find_optional()
        self.libraries, self.words, self.names.texts, self.names.words = certain
        self.names.resolve_outputs(self.words | self._constants)

    def label(self, thing: Any) -> str:
        """What to call one of the user's functions or classes, whose parts will be added."""
        if id(thing) not in self._labels:
            is_class = isinstance(thing, type)
            name = thing.__qualname__ if is_class else thing.__code__.co_qualname
            label = self._table.unique(name.rpartition("<locals>.")[2])
            self._labels[id(thing)] = (label, thing)
            visit = self._class if is_class else self._function
            self._table.soon(visit, thing, label)
        return self._labels[id(thing)][0]

    def module(self, name: str) -> None:
        """Add a whole module, where there's no telling which of its parts are used."""
        if name == "__main__" or name in self._seen:
            return
        self._seen.add(name)
        source = source_of(name)
        if source is None:
            self.libraries.add(name)
            return
        with contextlib.suppress(SyntaxError, ValueError):
            self._table.put(f"the module {name}", hashed(tree_digest(source.tree)))
            self._note_words(reads(source.code))
            for other in source.imports():
                self._table.soon(self.module, other)
        if name in sys.modules:
            self._table.later(self._module_variables, sys.modules[name])

    def _note_words(self, found: Reads) -> None:
        self.words |= found.words
        self.names.words |= found.texts
        self._constants |= found.texts

    def _add(self, name: str, value: Any, use: Use = _ANY_USE, also: str = "") -> None:
        """`also` is another form of the part, which shows that it is unchanged just as well."""
        name = self._table.unique(name)
        # Only numbers are shown: a string may be a password.
        is_number = type(value) in (bool, float) or (type(value) is int and abs(value) < 1e15)
        if value is None or is_number:
            self._table.put(name, f"{value!r} {also}".strip())
            return
        speller = ValueSpeller(self)
        is_passed_on = use is not _ANY_USE and use.does & Does.PASS_ON  # perhaps to a library
        speller.is_ordered = bool(use.does & Does.ITERATE or is_passed_on) or self._is_ordered
        try:
            digests = [hash_of(speller.spell(value))]
            if speller.has_bookkeeping:
                speller = ValueSpeller(self)
                speller.without_bookkeeping = True
                digests.append(hash_of(speller.spell(value)))
        except (RecursionError, Unnameable):
            self._table.put(name, f"a {type(value).__name__} too intricate to compare")
            self._table.later(self._by_pickle, value)
            return
        self._table.put(name, f"{hashed(*digests)} {also}".strip())
        if use.only(_BY_KEY) and type(value) is dict and speller.is_ordered and len(value) > 1:
            speller.details.pop()  # Only the order of the dicts within it can matter.
        if speller.details and not also:
            self._table.later(self._put_digest, INSIDE + name, speller.spell_details)

    def _put_digest(self, name: str, spell: Callable[[], bytes]) -> None:
        self._table.put(name, hashed(hash_of(spell())))

    def _by_pickle(self, value: Any) -> None:
        """It is too intricate to spell. Its pickle may differ between runs: the safe side."""
        name = self._table.unique(f"a large {type(value).__name__}")
        self._table.put(name, hashed(pickle_digest(value)))

    def _value(self, name: str, value: Any, use: Use = _ANY_USE, also: str = "") -> None:
        self.names.collect(value)
        self._add(name, value, use, also)

    def _root(self, fn: Any) -> None:
        arguments: tuple[Any, ...] = ()
        keywords: dict[str, Any] = {}
        while type(fn) is functools.partial:
            arguments = fn.args + arguments
            keywords = fn.keywords | keywords
            fn = fn.func
        positional = [(name, value) for value, name in zip(arguments, _positions(fn), strict=False)]
        for name, value in [*positional, *sorted(keywords.items())]:
            self._value(f"the bound argument {name}", value)
        if isinstance(fn, types.MethodType) and not is_module_function(fn):
            self._value(
                f"the {type(fn.__self__).__name__} that the method is bound to", fn.__self__
            )
            fn = fn.__func__
        if is_users(fn):
            self.parts["the function"] = self.label(fn)
        else:
            self._value("the function" if inspect.isroutine(fn) else "the callable object", fn)

    def _function(self, fn: types.FunctionType, label: str) -> None:
        code = fn.__code__
        digests = filter(None, (source_digest(code), code_digest(code)))
        self._table.put(f"the code of {label}", hashed(*digests))
        if decoration := decoration_digest(code):  # It is known only where the source is at hand.
            self.details[f"the decorators of {label}"] = f"{hashed(decoration)} {OPTIONAL}"
        for name, value in sorted(defaults_of(fn).items()):
            self._value(f"the default {name} of {label}", value)
        for name, value in sorted(vars(fn).items()):
            if not name.startswith("_"):
                self._value(f"the attribute {label}.{name}", value)
            elif not name.startswith("__"):
                self._table.later(self._value, f"the attribute {label}.{name}", value)
        found = reads(code)
        values = cells_of(fn)
        cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
        for name, use in sorted(found.cells.items()):
            if name in values and not self.ownership.is_cache(fn.__globals__, name, fn):
                title = f"the variable {{}} that {label} closes over"
                self._variable(title, name, id(cells[name]), values[name], use, None)
        self._code(fn.__globals__, found)
        for name in dynamic_globals(fn) if module_of(fn.__globals__) is None else ():
            self._table.later(self._global, fn.__globals__, name, _ANY_USE)

    def _code(self, namespace: dict[str, Any], found: Reads) -> None:
        self._note_words(found)
        for name, use in sorted(found.globals.items()):
            if not self.ownership.is_cache(namespace, name):
                self._global(namespace, name, use)
            elif not is_blank(namespace.get(name)) and use.does & (Does.ASSIGN | Does.READ):
                # It is loaded on first use, which has been.
                self._table.optionally(self._global, namespace, name, use)
        for statement in sorted(found.imports):
            for name in imported(namespace.get("__package__") or "", *statement):
                self.module(name)
        whole = self.ownership.script.modules_for(found.words, found.texts)
        for module in [*whole, module_of(namespace) if found.words & NAMING_GLOBALS else None]:
            if module:
                self._table.later(self.module, module.__name__)
        if "__subclasses__" in found.words:
            self._table.later(self._subclasses)

    def _global(self, namespace: dict[str, Any], name: str, use: Use) -> None:
        if name in namespace and not is_dunder(name):
            place = (id(namespace), name)
            self._variable("the global {}", name, place, namespace[name], use, module_of(namespace))

    def _variable(
        self, title: str, name: str, place: Hashable, value: Any, use: Use, module: Any
    ) -> None:
        if is_write_only(use, value):
            return
        if use.fields_written and isinstance(value, dict | list):
            entries = dict(value.items() if isinstance(value, dict) else enumerate(value))
            value = {key: entry for key, entry in entries.items() if key not in use.fields_written}
            is_by_field = use.only(Does.READ_FIELD | Does.CHANGE | Does.COUNT)
            read_back = use.fields_written & use.fields_read if is_by_field else use.fields_written
            if written := {key: entries[key] for key in read_back if key in entries}:
                what = f"what is assigned in {title.format(name)}"
                self._table.later(self._value, what, written)
        for path in sorted(use.paths):
            followed, owner, target = _follow(value, path, module)
            names = (name, *followed)
            seen = (place, followed, frozenset(use.fields_written))
            if (place, followed, frozenset()) in self._seen or seen in self._seen:
                if use.does & Does.ITERATE and (seen, "order") not in self._seen:
                    self._seen.add((seen, "order"))
                    what = f"the order of {title.format('.'.join(names))}"
                    if type(target) is dict:
                        self._table.later(self._add, what, list(target))
                continue
            # The first use has the part's name. One that sees more of the value adds a detail.
            is_first = (place, followed) not in self._seen
            self._seen |= {seen, (place, followed)}
            # A function under its own name needs no second mention.
            if is_users(target) and self.label(target) == names[-1]:
                continue
            variable = (title.format(".".join(names)), owner, names[-1], target, use)
            if is_first:
                self._owned(*variable)
            else:
                self._table.later(self._owned, *variable)

    def _owned(self, title: str, module: Any, name: str, value: Any, use: Use) -> None:
        """Add a variable, which is `module`'s if that is not `None`."""
        source = module and source_of(module.__name__)
        statements = source.statements_for(name) if source else []
        if not (source and statements) or isinstance(value, types.ModuleType):
            self._value(title, value, use)
            return
        made = hashed(tree_digest(statements))
        # A process id, say, is each worker's own. Only the statements that make it can matter.
        varies = (
            (is_immutable(value) or is_generator_type(type(value)))
            and self.ownership.depends(module, name, value) is Depends.PROCESS
            and not self.ownership.may_have_changed(module, name, value)
        )
        if varies:
            self._add(title, value, use, also=made)
        else:
            self._value(title, value, use)
        is_made_by_library = not is_users(value) and not is_users(type(value))
        if varies or (is_made_by_library and not shows_its_content(value)):
            for code in map(source.code_of, statements):
                self._table.later(self._code, vars(module), reads(code))
            self._table.later(self._table.put, f"what makes {title}", made)

    def _module_variables(self, module: types.ModuleType) -> None:
        """The text shows the others, but a run that has not imported the module has only that."""
        for name, value in sorted(vars(module).items()):
            if name.startswith("__") or isinstance(value, types.ModuleType):
                continue
            variable = (f"the global {module.__name__}.{name}", module, name, value, _ANY_USE)
            if self.ownership.script.assigns(module, name):
                self._owned(*variable)
            elif not self.ownership.is_cache(vars(module), name):
                self._table.optionally(self._owned, *variable)

    def _subclasses(self) -> None:
        for cls in self._classes:  # Labelling one adds it, in time.
            if type.__subclasses__(cls):
                self._add(f"the subclasses of {self.label(cls)}", type.__subclasses__(cls))

    def _field_types(self, label: str, fields: dict[str, Any]) -> None:
        if found := classes.types_of_fields(fields, self.words):
            self._add(f"the types of the fields of {label}", found, Use())

    def _class(self, cls: type, label: str) -> None:
        self._classes.append(cls)
        fields = classes.fields_of(cls)
        outline: list[Any] = [cls.__bases__, type(cls)]
        for name, field in fields.items():
            outline.append((name, classes.defaults_of_field(field)))
            self.names.collect(field.default)
        if issubclass(cls, enum.Enum):
            outline.append({name: member.value for name, member in cls.__members__.items()})
            self.names.collect(outline[-1])
            if any(attributes := [own_attributes(member) for member in cls]):
                self._table.later(self._value, f"the members of {label}", attributes)
        self._table.later(self._field_types, label, fields)
        module = module_of(getattr(sys.modules.get(cls.__module__), "__dict__", {}))
        methods = {}
        for name, value in sorted(vars(cls).items()):
            attribute = (f"the attribute {label}.{name}", module, f"{cls.__qualname__}.{name}")
            match classes.role_of(cls, name, value, fields):
                case "part":
                    self._owned(*attribute, value, _ANY_USE)
                case "detail":
                    self._table.later(self._owned, *attribute, value, _ANY_USE)
                case "method":
                    if written := [fn for fn in functions_in(value) if not is_generated(fn)]:
                        methods[name] = written
        self._add(f"the class {label}", (outline, methods), Use())


def _follow(value: Any, path: tuple[str, ...], module: Any) -> tuple[tuple[str, ...], Any, Any]:
    """Narrow `settings.dt` to that attribute, so that the rest of `settings` is free to change.

    Returns the part of the path that was followed, the module that has the value, and the value.
    """
    for depth, name in enumerate(path):
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            narrow = is_users_module(value)
        else:
            plain = kind in (argparse.Namespace, types.SimpleNamespace) or is_users(kind)
            narrow = plain and not inspect.isdatadescriptor(getattr(kind, name, None))
            narrow &= not isinstance(getattr(kind, name, None), functools.cached_property)
        if not narrow or name not in getattr(value, "__dict__", ()):
            return path[:depth], module, value
        module = value if issubclass(kind, types.ModuleType) else None
        value = vars(value)[name]
    return path, module, value


def _positions(fn: Any) -> Iterator[str]:
    """The names of a function's positional parameters, and then numbers."""
    try:
        parameters = inspect.signature(fn).parameters.values() if not inspect.isbuiltin(fn) else ()
    except (TypeError, ValueError):
        parameters = ()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    yield from names
    yield from map(str, itertools.count(len(names) + 1))
