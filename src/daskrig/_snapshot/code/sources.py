"""The text of the user's modules, as it was when the driver first looked at each import."""

import ast
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import types
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import psutil

from daskrig._plain_data import PlainData
from daskrig._snapshot.code.bytecode import nested, reads
from daskrig._snapshot.code.user_code import is_users_file

Stamp = tuple[int, int]  # a file's size, and its modification time in nanoseconds
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def source_stamp(path: str) -> Stamp | None:
    try:
        with open(path, "rb", buffering=0) as opened:  # NFS answers a plain `stat` from its cache.
            status = os.fstat(opened.fileno())
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def digest_of(*pieces: Any) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


@functools.cache
def _process_start() -> float:
    return psutil.Process().create_time()


class SentText(PlainData):
    """A module's text on its way to workers."""

    digest: bytes
    compressed: bytes
    reloads: int | None  # None if the driver has not imported it


class Source:
    """One version of one module's file."""

    def __init__(self, name: str, file: str, reloads: int | None) -> None:
        self.name = name
        self.file = file
        self.reloads = reloads
        self.stamp = source_stamp(file)
        with open(file, "rb") as opened:
            self.text = opened.read()
        self.package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
        self.first_seen: dict[str, int] = {}  # the id of each variable's value, once imported
        self._statements: dict[ast.stmt, types.CodeType] = {}

    @property
    def may_be_newer(self) -> bool:
        """Whether the file may have been edited between its import and the first look at it."""
        return self.stamp is None or self.stamp[1] / 1e9 > _process_start()

    @functools.cached_property
    def sent(self) -> SentText:
        return SentText(digest_of(self.text), zlib.compress(self.text, 1), self.reloads)

    @functools.cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", self.text.decode(errors="replace")))

    @functools.cached_property
    def tree(self) -> ast.Module:
        """Raises `SyntaxError` if the file was saved half-edited."""
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(self.text, self.file)

    @functools.cached_property
    def code(self) -> types.CodeType:
        return self._compile(self.tree.body)

    @functools.cached_property
    def codes(self) -> dict[str, list[types.CodeType]]:
        """The code of each function and class, by qualified name."""
        found = defaultdict(list)
        for code in nested(self.code):
            found[code.co_qualname].append(code)
        return dict(found)

    @functools.cached_property
    def decorators(self) -> dict[str, int]:
        """How many decorators each function has, if it is not inside another."""
        return {
            name: len(node.decorator_list)
            for name, node, _ in self._bindings
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        }

    def names(self, prefix: str = "") -> list[str]:
        """The globals that its import may set, or with `Class.`, that class's attributes."""
        names = [name.removeprefix(prefix) for name in self._outers if name.startswith(prefix)]
        return [name for name in names if "." not in name]

    def imports(self) -> list[str]:
        """The full names of all modules that this one may import."""
        statements = sorted(reads(self.code).imports)
        return [name for statement in statements for name in imported(self.package, *statement)]

    def statements_for(self, name: str) -> list[ast.stmt]:
        """The outermost statements that give `name`, or `Class.name`, its value on import."""
        return list(dict.fromkeys(self._outers.get(name, ())))

    def code_of(self, statement: ast.stmt) -> types.CodeType:
        if statement not in self._statements:
            self._statements[statement] = self._compile([statement])
        return self._statements[statement]

    @functools.cached_property
    def _outers(self) -> dict[str, list[ast.stmt]]:
        found = defaultdict(list)
        for name, _, outer in self._bindings:
            found[name].append(outer)
        return dict(found)

    @functools.cached_property
    def _bindings(self) -> list[tuple[str, ast.AST, ast.stmt]]:
        return list(_bindings(self.tree.body, ""))

    def _compile(self, body: list[ast.stmt]) -> types.CodeType:
        with warnings.catch_warnings(action="ignore"):
            return compile(ast.Module(body, []), self.file, "exec", dont_inherit=True)


def _bindings(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, ast.AST, ast.stmt]]:
    """Each name that a module's or a class's body binds, with the node and its outer statement."""
    for outer in body:
        if isinstance(outer, ast.If) and "__main__" in ast.dump(outer.test):
            continue
        nodes: list[ast.AST] = [outer]
        while nodes:
            node = nodes.pop()
            if isinstance(node, ast.ClassDef):
                yield from _bindings(node.body, f"{prefix}{node.name}.")
            elif isinstance(node, _DEFINITIONS):
                yield prefix + node.name, node, outer
            elif isinstance(node, ast.alias):
                yield prefix + (node.asname or node.name).partition(".")[0], node, outer
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                target: Any = node
                while isinstance(target, ast.Subscript | ast.Attribute):  # INFO["pid"] = ...
                    target = target.value
                if isinstance(target, ast.Name):
                    yield prefix + target.id, node, outer
                nodes += getattr(node, "elts", [])
            elif not isinstance(node, ast.comprehension):
                nodes += ast.iter_child_nodes(node)


_imported: dict[str, tuple[object, Source]] = {}  # with the spec, which each reload replaces
_on_disk: dict[str, Source] = {}
_modules: tuple[int, dict[str, types.ModuleType]] = (0, {})  # after the count of all modules


def source_of(name: str) -> Source | None:
    """The text of a module of the user's, without importing it. `None` for any other module."""
    earlier_spec, earlier = _imported.get(name, (None, None))
    if earlier_spec and earlier_spec is getattr(sys.modules.get(name), "__spec__", None):
        return earlier
    file = locate(name)[0]
    if not file or not file.endswith(".py") or name == "__main__" or not is_users_file(file):
        return None
    try:
        if name not in sys.modules:
            known = _on_disk.get(name)
            if not known or (known.file, known.stamp) != (file, source_stamp(file)):
                _on_disk[name] = Source(name, file, None)
            return _on_disk[name]
        spec = getattr(sys.modules[name], "__spec__", None)
        if earlier is None or earlier_spec is not spec:
            reloads = (earlier.reloads or 0) + 1 if earlier else 0
            source = Source(name, file, reloads)
            if not getattr(spec, "_initializing", False):  # Else its import is making this call.
                source.first_seen = {k: id(v) for k, v in list(vars(sys.modules[name]).items())}
            _imported[name] = (spec, source)
        return _imported[name][1]
    except OSError:  # It is in a zip file, or has been deleted.
        return None


def users_modules() -> list[types.ModuleType]:
    """Those that the driver has imported, without the script."""
    global _modules
    count, found = _modules
    if count != len(sys.modules) or not found.items() <= sys.modules.items():
        everything = sys.modules.copy()
        found = {
            name: module
            for name, module in everything.items()
            if type(module) is types.ModuleType and name != "__main__"
            if type(file := vars(module).get("__file__")) is str and is_users_file(file)
            if name == vars(module).get("__name__")
        }
        _modules = (len(everything), found)
    return list(found.values())


def read_all() -> None:
    """Read the text of each imported module now, before anybody has had time to edit it."""
    for module in users_modules():
        source_of(module.__name__)


def imported(package: str, level: int, module: str, names: tuple[str, ...]) -> Iterator[str]:
    """The full names of the modules that an import statement may load."""
    base = package.split(".")[: package.count(".") + 2 - level] if level else []
    parts = [part for part in (*base, *module.split(".")) if part]
    yield from (".".join(parts[: n + 1]) for n in range(len(parts)))
    yield from (".".join((*parts, name)) for name in names)


def locate(name: str) -> tuple[str | None, list[str]]:
    """A module's file, and the folders of its submodules."""
    if name in sys.modules:
        names = getattr(sys.modules[name], "__dict__", {})
        return names.get("__file__"), list(names.get("__path__", ()))
    parent, _, last = name.rpartition(".")
    if parent:
        spec = importlib.machinery.PathFinder.find_spec(last, locate(parent)[1])
    else:
        spec = importlib.util.find_spec(name)
    return (spec.origin, list(spec.submodule_search_locations or ())) if spec else (None, [])
