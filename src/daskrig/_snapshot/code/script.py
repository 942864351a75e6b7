"""All the user's code that may have run in the driver: the script, or a notebook's cells."""

import ast
import contextlib
import functools
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

from daskrig._snapshot.code.bytecode import (
    ASSIGNING_BY_NAME,
    Reads,
    codes_naming,
    names_in,
    own_reads,
    reads,
    texts_of,
)
from daskrig._snapshot.code.sources import Source, source_of, users_modules
from daskrig._snapshot.code.user_code import is_importable, is_users_file

Piece = tuple[dict[str, Any], types.CodeType]  # code, with the globals that it runs in
_MOST_CALLERS = 50
_merged_lately: dict[tuple[int, ...], tuple[Reads, object]] = {}


class Script:
    """The code as of one call. Make it on the caller's thread."""

    def __init__(self) -> None:
        self.running = _running()
        namespace = vars(sys.modules["__main__"])
        # What the code of `__main__` refers to.
        self.main = _merged([code for place, code in self.running if place is namespace])
        self._mentioning: dict[tuple[str, ...], list[Piece]] = {}

    def mentioning(self, *words: str) -> list[Piece]:
        """The running code, and the user's modules whose text has one of the words."""
        if words not in self._mentioning:
            pieces = list(self.running)
            for module, source in self._modules:
                with contextlib.suppress(SyntaxError, ValueError):
                    if any(word in source.words for word in words):
                        pieces.append((vars(module), source.code))
            self._mentioning[words] = pieces
        return self._mentioning[words]

    @functools.cached_property
    def _modules(self) -> list[tuple[types.ModuleType, Source]]:
        return [(each, source) for each in users_modules() if (source := source_of(each.__name__))]

    @property
    def is_known(self) -> bool:
        """Python's own prompt keeps no record of what was typed."""
        return not hasattr(sys, "ps1") or "_ih" in vars(sys.modules["__main__"])

    def held_modules(self) -> list[types.ModuleType]:
        """The user's modules that are globals of the script, and that workers import."""
        return list(filter(is_importable, self._held()))

    def _held(self) -> list[types.ModuleType]:
        if not (candidates := users_modules()):
            return []
        held = set(map(id, vars(sys.modules["__main__"]).copy().values()))
        return [each for each in candidates if id(each) in held]

    def assigned(self) -> list[tuple[Any, str]]:
        """The attributes of modules and classes to which the script may have assigned."""
        found = list(_assignments(vars(sys.modules["__main__"]), self.main))
        for held in self._held():  # It may have called their functions.
            source = source_of(held.__name__)
            try:
                theirs = reads(source.code) if source else None
            except (SyntaxError, ValueError):
                continue
            if theirs and theirs.paths_assigned and is_importable(held):
                found += _assignments(vars(held), theirs)
        return list(dict.fromkeys(found))

    def modules_for(self, words: set[str], texts: set[str]) -> list[types.ModuleType]:
        """The user's modules that code with these may import by a name that it works out."""
        if "import_module" not in words and "__import__" not in words:
            return []
        named = [each for each in users_modules() if each.__name__ in texts]
        return [*self.held_modules(), *named]

    def calls(self, function: Any) -> bool:
        """Whether any code refers to a library's function, by whatever name."""
        for namespace, code in self.mentioning(function.__name__):
            for name, use in reads(code).globals.items():
                for path in use.paths:
                    value, *rest = _end_of(namespace.get(name), path) or [namespace.get(name)]
                    if (vars(value).get(rest[0]) if rest else value) is function:
                        return True
        return False

    def may_assign(self, name: str, module: types.ModuleType | None = None) -> bool:
        """Whether any code may have done `module.name = ...`. With no module, to anything."""
        if module is not None and self.assigns(module, name):
            return True
        words = (name, "setattr", "vars", "__dict__") if module else (name,)
        assigning = [code for _, code in self.mentioning(*words) if _may_assign(code, name)]
        if module is None or not assigning or not self.is_known:
            return bool(assigning) or not self.is_known
        # sys.modules["knobs"], patch("knobs.GAIN")
        texts = {module.__name__, f"{module.__name__}.{name}"}
        return any(texts & texts_of(code) for code in assigning) or self._hands_around(module)

    def may_assign_in_class(self, name: str, cls: str) -> bool:
        return not self.is_known or any(
            name in found.attributes_assigned
            or (found.assigns_any_attribute and cls in found.words)
            for found in (reads(code) for _, code in self.mentioning(name, cls))
        )

    def assigns(self, module: types.ModuleType, name: str) -> bool:
        """Whether any code has `module.name = ...` in it."""
        return any(
            owner is module and attribute == name
            for namespace, outer in self.mentioning(name)
            for code in codes_naming(outer, name)
            for owner, attribute in _assignments(namespace, own_reads(code))
        )

    def may_have_run(self, functions: list[types.CodeType], home: dict[str, Any]) -> bool:
        """Whether the driver may have called any of these since their module, `home`, was imported.

        It goes by names alone, from each function to those that mention it, up to the script.
        """
        running = {(id(namespace), code.co_name) for namespace, code in self.running}
        todo = [(home, code) for code in functions]
        seen: set[tuple[int, str]] = set()
        while todo:
            origin, function = todo.pop()
            names = [name for name in function.co_qualname.split(".") if not name.startswith("<")]
            if not names and "<lambda>" in function.co_qualname:
                continue  # Most are made to be sent.
            name = names[-2] if names[-1:] == ["__init__"] else "".join(names[-1:])
            # No code names `__call__` or `__add__` to call it.
            is_certain = not name or (id(origin), name) in running or name.startswith("__")
            if is_certain or len(seen) > _MOST_CALLERS:
                return True
            if (id(origin), name) in seen:
                continue
            seen.add((id(origin), name))
            for namespace, outer in self.mentioning(name):
                # An object with this method may be anywhere, but a function has to be imported.
                is_held = namespace.get(name, self) is origin.get(name)
                if len(names) > 1 or is_held or imports_from(outer, namespace, origin):
                    todo += [
                        (namespace, code)
                        for code in codes_naming(outer, name)
                        if name in own_reads(code).used
                        and (namespace is not home or code is not outer)
                    ]
        return False

    def _hands_around(self, module: types.ModuleType) -> bool:
        """Whether code may hold the module under a name that can't be followed."""
        last_name = module.__name__.rpartition(".")[2]
        for namespace, outer in self.mentioning(last_name):
            leads = [
                name
                for name in names_in(outer)
                if last_name in name.split(".") or is_importable(namespace.get(name))
            ]
            for code in codes_naming(outer, *leads):
                found = own_reads(code)
                for _, origin, names in found.imports if code.co_name != "<module>" else ():
                    if last_name in (*origin.split("."), *names):
                        return True
                for name, use in found.globals.items():
                    ends = [_end_of(namespace.get(name), path) for path in use.paths_read]
                    if [module] in ends or [module, "__dict__"] in ends:
                        return True
        return False


def _running() -> list[Piece]:
    """What is on the stacks, and the cells. That has the script even if its file is gone."""
    pieces = {}
    frames: list[Any] = [sys._getframe(2)]
    if (main_thread := threading.main_thread().ident) != threading.get_ident():
        frames.append(sys._current_frames().get(main_thread or 0))
    for frame in frames:
        while frame:
            if is_users_file((code := frame.f_code).co_filename):
                pieces[id(code)] = (frame.f_globals, code)
            frame = frame.f_back
    main = vars(sys.modules["__main__"])
    for code in map(_compiled_cell, main.get("_ih", ())):  # IPython's
        pieces[id(code)] = (main, code)
    return list(pieces.values())


def _may_assign(outer: types.CodeType, attribute: str) -> bool:
    codes = codes_naming(outer, attribute, *ASSIGNING_BY_NAME)
    return any(
        attribute in found.attributes_assigned or found.assigns_any_attribute
        for found in map(own_reads, codes)
    )


def imports_from(code: types.CodeType, namespace: dict[str, Any], origin: dict[str, Any]) -> bool:
    """Whether code with these globals may hold the module whose globals are `origin`."""
    package, own = (str(each.get("__name__")).partition(".")[0] for each in (origin, namespace))
    found = reads(code)
    if package == own or any(
        word.partition(".")[0] == package for word in found.words | found.texts
    ):
        return True
    return any(
        type(each) is types.ModuleType and vars(each) is origin for each in list(namespace.values())
    )


def _assignments(namespace: dict[str, Any], found: Reads) -> Iterator[tuple[Any, str]]:
    """The modules and classes to whose attributes the code assigns, with each attribute."""
    for name, *path, attribute in found.paths_assigned:
        owner = namespace.get(name)
        for step in path:
            owner = vars(owner).get(step) if _has_attributes(owner) else None
        if _has_attributes(owner):
            yield owner, attribute


def _has_attributes(value: Any) -> bool:
    return issubclass(type(value), (types.ModuleType, type))


def _end_of(value: Any, path: tuple[str, ...]) -> list[Any]:
    """The last module along `value.path`, and the names that follow it."""
    if not issubclass(type(value), types.ModuleType):
        return []
    inner = _end_of(vars(value).get(path[0]), path[1:]) if path else []
    return inner or [value, *path[:1]]


def _merged(codes: list[types.CodeType]) -> Reads:
    ids = tuple(map(id, codes))  # To hash them would take as long as a whole `submit`.
    if (entry := _merged_lately.get(ids)) is None:
        found = Reads()
        for code in codes:
            found.add(reads(code))
        if len(_merged_lately) > 16:
            _merged_lately.clear()
        entry = _merged_lately[ids] = (found, codes)
    return entry[0]


@functools.lru_cache(4096)
def _compiled_cell(text: str) -> types.CodeType:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return compile(text, "<cell>", "exec", flags, dont_inherit=True)  # type: ignore[no-any-return]
    return compile("", "<cell>", "exec")  # It never ran.
