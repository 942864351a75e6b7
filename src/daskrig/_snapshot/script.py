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

from daskrig._snapshot.bytecode import Reads, nested, own_reads, reads
from daskrig._snapshot.sources import Source, source_of, users_modules
from daskrig._snapshot.user_code import is_importable, is_users_file

Piece = tuple[dict[str, Any], types.CodeType]  # code, with the globals that it runs in
_MOST_CALLERS = 50


class Script:
    """The code as of one call. It is found when first asked for, on the caller's thread."""

    def __init__(self) -> None:
        self._mentioning: dict[tuple[str, ...], list[Piece]] = {}

    @functools.cached_property
    def running(self) -> list[Piece]:
        """What is on the stacks, and the cells. That has the script even if its file is gone."""
        pieces = []
        main_frame = sys._current_frames().get(threading.main_thread().ident or 0)
        frame: types.FrameType | None
        for frame in (sys._getframe(), main_frame):
            while frame:
                if is_users_file(frame.f_code.co_filename):
                    pieces.append((frame.f_globals, frame.f_code))
                frame = frame.f_back
        main = vars(sys.modules["__main__"])
        pieces += [(main, _compiled_cell(cell)) for cell in main.get("_ih", ())]  # IPython's
        return list({id(code): (namespace, code) for namespace, code in pieces}.values())

    def mentioning(self, *words: str) -> list[Piece]:
        """That, and the user's modules whose text has one of the words. All would be slow."""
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

    @functools.cached_property
    def main(self) -> Reads:
        """What the code of `__main__` refers to."""
        namespace = vars(sys.modules["__main__"])
        return _merged(tuple(code for place, code in self.running if place is namespace))

    @property
    def is_known(self) -> bool:
        """Python's own prompt keeps no record of what was typed."""
        return not hasattr(sys, "ps1") or "_ih" in vars(sys.modules["__main__"])

    def held_modules(self) -> list[types.ModuleType]:
        """The user's modules that are globals of the script."""
        values = vars(sys.modules["__main__"]).copy().values()
        return [each for each in values if type(each) is types.ModuleType and is_importable(each)]

    def modules_for(self, found: Reads) -> list[types.ModuleType]:
        """The user's modules that this code may import by a name that it works out."""
        if found.words.isdisjoint({"import_module", "__import__"}):
            return []
        named = [each for each in users_modules() if each.__name__ in found.texts]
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
        assigning = [
            found
            for found in (reads(code) for _, code in self.mentioning(*words))
            if name in found.attributes_assigned or found.assigns_any_attribute
        ]
        if module is None or not assigning or not self.is_known:
            return bool(assigning) or not self.is_known
        # sys.modules["knobs"], patch("knobs.GAIN")
        texts = {module.__name__, f"{module.__name__}.{name}"}
        return any(texts & found.texts for found in assigning) or self._hands_around(module)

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
            for namespace, code in self.mentioning(name)
            for owner, attribute in assignments(namespace, reads(code))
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
                    callers = [code for code in nested(outer) if name in code.co_names]
                    todo += [
                        (namespace, code)
                        for code in callers
                        if name in own_reads(code).used
                        and (namespace is not home or code is not outer)
                    ]
        return False

    def _hands_around(self, module: types.ModuleType) -> bool:
        """Whether code may hold the module under a name that can't be followed."""
        last_name = module.__name__.rpartition(".")[2]
        for namespace, code in self.mentioning(last_name):
            found = reads(code)
            functions = [each for each in nested(code) if each.co_name != "<module>"]
            for _, origin, names in (one for each in functions for one in own_reads(each).imports):
                if last_name in (*origin.split("."), *names):
                    return True
            for name, use in found.globals.items():
                for path in use.paths_read:
                    if _end_of(namespace.get(name), path) in ([module], [module, "__dict__"]):
                        return True
        return False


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


def assignments(namespace: dict[str, Any], found: Reads) -> Iterator[tuple[Any, str]]:
    """The modules and classes to whose attributes the code assigns, with each attribute."""
    for name, use in found.globals.items() if found.attributes_assigned else ():
        for *path, attribute in sorted(use.paths_assigned):
            owner = namespace.get(name)
            for step in path:
                owner = vars(owner).get(step) if _has_attributes(owner) else None
            if _has_attributes(owner):
                yield owner, attribute


def _has_attributes(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType | type)


def _end_of(value: Any, path: tuple[str, ...]) -> list[Any]:
    """The last module along `value.path`, and the names that follow it."""
    if not issubclass(type(value), types.ModuleType):
        return []
    inner = _end_of(vars(value).get(path[0]), path[1:]) if path else []
    return inner or [value, *path[:1]]


@functools.lru_cache(4)
def _merged(codes: tuple[types.CodeType, ...]) -> Reads:
    found = Reads()
    for code in codes:
        found.add(reads(code))
    return found


@functools.lru_cache(4096)
def _compiled_cell(text: str) -> types.CodeType:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return compile(text, "<cell>", "exec", flags, dont_inherit=True)  # type: ignore[no-any-return]
    return compile("", "<cell>", "exec")  # It never ran.
