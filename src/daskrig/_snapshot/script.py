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
from daskrig._snapshot.sources import source_of, users_modules
from daskrig._snapshot.user_code import is_users_file

Piece = tuple[dict[str, Any], types.CodeType]  # code, with the globals that it runs in


class Script:
    """The code as of one call. It is found when first asked for, on the caller's thread."""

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

    @functools.cached_property
    def everything(self) -> list[Piece]:
        """That, and the user's modules."""
        pieces = list(self.running)
        for module in users_modules():
            with contextlib.suppress(SyntaxError, ValueError):
                if source := source_of(module.__name__):
                    pieces.append((vars(module), source.code))
        return pieces

    @functools.cached_property
    def main(self) -> Reads:
        """What the code of `__main__` refers to."""
        namespace = vars(sys.modules["__main__"])
        return _merged(tuple(code for place, code in self.running if place is namespace))

    @property
    def is_known(self) -> bool:
        """Python's own prompt keeps no record of what was typed."""
        return not hasattr(sys, "ps1") or "_ih" in vars(sys.modules["__main__"])

    def modules_for(self, found: Reads) -> list[types.ModuleType]:
        """The user's modules that this code may import by a name that it works out."""
        if found.words.isdisjoint({"import_module", "__import__"}):
            return []
        held = {id(value) for value in vars(sys.modules["__main__"]).copy().values()}
        return [
            each for each in users_modules() if id(each) in held or each.__name__ in found.texts
        ]

    def calls(self, function: Any) -> bool:
        """Whether any code refers to a library's function, by whatever name."""
        for namespace, code in self.everything:
            for name, use in reads(code).globals.items():
                for path in use.paths:
                    value, *rest = _end_of(namespace.get(name), path) or [namespace.get(name)]
                    if (vars(value).get(rest[0]) if rest else value) is function:
                        return True
        return False

    def may_assign(self, name: str, module: types.ModuleType | None = None) -> bool:
        """Whether any code may have done `module.name = ...`. With no module, to anything."""
        if module is not None and (module, name) in self.assigned:
            return True
        assigning = [
            found
            for found in (reads(code) for _, code in self.everything)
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
            for found in (reads(code) for _, code in self.everything)
        )

    @functools.cached_property
    def assigned(self) -> set[tuple[Any, str]]:
        """Each `module.name = ...` and `Class.name = ...` in the code."""
        found: set[tuple[Any, str]] = set()
        for namespace, code in self.everything:
            found.update(assignments(namespace, reads(code)))
        return found

    def _hands_around(self, module: types.ModuleType) -> bool:
        """Whether code may hold the module under a name that can't be followed."""
        last_name = module.__name__.rpartition(".")[2]
        for namespace, code in self.everything:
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


def assignments(namespace: dict[str, Any], found: Reads) -> Iterator[tuple[Any, str]]:
    """The modules and classes to whose attributes the code assigns, with each attribute."""
    for name, use in found.globals.items():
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
