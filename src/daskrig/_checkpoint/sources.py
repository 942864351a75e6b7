"""The user's source files: which they are, and digests of them that hold across Python versions."""

import ast
import functools
import importlib.machinery
import importlib.util
import linecache
import os
import sys
import sysconfig
import tokenize
import types
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from daskrig._checkpoint.compiled import code_digest, nested
from daskrig._checkpoint.content import Speller, hash_of

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores", "returns"}


@functools.lru_cache(4096)
def is_users_file(filename: str) -> bool:
    """Whether code from here is the user's own, and not Python's or an installed library's."""
    if filename.startswith("<"):
        return not filename.startswith("<frozen ")
    path = Path(os.path.realpath(filename))
    libraries = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
    return {"site-packages", "dist-packages"}.isdisjoint(path.parts) and not any(
        path.is_relative_to(library) for library in libraries
    )


def is_users_module(module: types.ModuleType | None) -> bool:
    if module is None:  # Loaded from a path, or by `exec`.
        return True
    names = vars(module)
    if place := names.get("__file__") or next(iter(names.get("__path__", ())), None):
        return names.get("__name__") == "__main__" or is_users_file(place)
    name = names.get("__name__", "")
    return name == "__main__" or name.partition(".")[0] not in sys.stdlib_module_names


def source_digest(code: types.CodeType) -> bytes | None:
    """A digest of a function's syntax, if its file is there and still compiles to this code."""
    text = "".join(linecache.getlines(code.co_filename))
    candidates = _functions(text).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) != 1:
        return None
    node, compiled = candidates[0]
    if code_digest(compiled) != code_digest(code):
        return None
    # Defaults and decorators are judged by their values.
    given = node.args
    parameters = (given.posonlyargs, given.args, given.vararg, given.kwonlyargs, given.kwarg)
    body = node.body if isinstance(node, ast.Lambda) else _body(node)
    return hash_of(Speller().spell(_plain([type(node).__name__, *parameters, body])))


@functools.lru_cache(32)
def _functions(text: str) -> dict[tuple[str, int], list[tuple[_Function, types.CodeType]]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            module = compile(tree, "<source>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    codes = {(code.co_name, code.co_firstlineno): code for code in nested(module)}
    found = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, _Function):
            first = getattr(node, "decorator_list", None) or [node]
            place = (getattr(node, "name", "<lambda>"), first[0].lineno)
            if place in codes:
                found[place].append((node, codes[place]))
    return found


def _body(node: Any) -> Any:
    return node.body if ast.get_docstring(node, clean=False) is None else node.body[1:]


def _plain(node: Any) -> Any:
    """A syntax tree as plain values, without the empty fields that new versions add."""
    if isinstance(node, list):
        return [_plain(child) for child in node]
    if isinstance(node, ast.Constant):
        return ("Constant", node.value)
    if isinstance(node, ast.arg):
        return node.arg
    if not isinstance(node, ast.AST):
        return node
    fields = dict(ast.iter_fields(node))
    if isinstance(node, _DOCUMENTED):
        fields["body"] = _body(node)
    if isinstance(node, ast.JoinedStr):
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    return type(node).__name__, {
        name: _plain(child)
        for name, child in fields.items()
        if name not in _IGNORED_FIELDS and child not in (None, [])
    }


def imported(package: str, level: int, module: str, names: tuple[str, ...]) -> Iterator[str]:
    """The full names of the modules that an import statement may load."""
    base = package.split(".")[: package.count(".") + 2 - level] if level else []
    parts = [part for part in (*base, *module.split(".")) if part]
    yield from (".".join(parts[: n + 1]) for n in range(len(parts)))
    yield from (".".join((*parts, name)) for name in names)


def module_source(name: str) -> tuple[bytes, list[str]] | None:
    """A digest of one of the user's modules, and what it imports, without importing it."""
    filename = _locate(name)[0]
    if not filename or not filename.endswith(".py") or not is_users_file(filename):
        return None
    try:
        with tokenize.open(filename) as file, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return None
    package = name if filename.endswith("__init__.py") else name.rpartition(".")[0]
    imports: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                imports += imported(package, 0, alias.name, ())
        elif isinstance(node, ast.ImportFrom):
            names = tuple(alias.name for alias in node.names)
            imports += imported(package, node.level, node.module or "", names)
    return hash_of(Speller().spell(_plain(tree))), imports


def _locate(name: str) -> tuple[str | None, list[str]]:
    """A module's file, and the folders of its submodules."""
    if module := sys.modules.get(name):
        names = getattr(module, "__dict__", {})
        return names.get("__file__"), list(names.get("__path__", ()))
    parent, _, last = name.rpartition(".")
    if parent:
        spec = importlib.machinery.PathFinder.find_spec(last, _locate(parent)[1])
    else:
        spec = importlib.util.find_spec(name) if name not in sys.modules else None
    return (spec.origin, list(spec.submodule_search_locations or ())) if spec else (None, [])
