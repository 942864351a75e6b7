"""Digests of code that ignore its layout, its comments and its docstrings."""

import ast
import bisect
import dis
import functools
import linecache
import re
import types
import warnings
from collections import defaultdict
from typing import Any

from daskrig._checkpoint.fingerprint.content import Speller, hash_of
from daskrig._snapshot.code.bytecode import nested, once_for_each
from daskrig._snapshot.code.instructions import ATTRIBUTE_LOADS, instructions_of

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores", "returns"}
_INERT = re.compile(r"cache|property|method$|setter$|wraps")  # decorators that ignore hints
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def tree_digest(tree: Any) -> bytes:
    """Holds across versions of Python. `tree` is a node, or a list of them."""
    return hash_of(Speller().spell(_plain(tree)))


@once_for_each
def code_digest(code: types.CodeType) -> bytes:
    """Holds for one minor version of Python."""
    ops = instructions_of(code)
    position = functools.partial(bisect.bisect_left, [op.offset for op in ops])
    lines: list[Any] = []
    for op in ops:
        argument = op.argval
        if op.opcode in _JUMPS:
            argument = position(argument)
        elif op.opcode in dis.hasconst and op.arg is not None:
            argument = code.co_consts[op.arg]
            if isinstance(argument, types.CodeType):
                argument = code_digest(argument)
        elif op.opname == "STORE_NAME" and argument in ("__firstlineno__", "__doc__"):
            lines.pop()
            continue
        elif callable(argument) or isinstance(argument, tuple):
            argument = op.argrepr
        lines.append(("LOAD_ATTR" if op.opname in ATTRIBUTE_LOADS else op.opname, argument))
    handlers = {
        (position(entry.start), position(entry.end), position(entry.target))
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    }
    guarded = {(at, target) for start, end, target in handlers for at in range(start, end)}
    counts = (code.co_argcount, code.co_kwonlyargcount, code.co_flags & 0x0C)  # *args, **kwargs
    parameters = code.co_varnames[: sum(counts[:2])]
    return hash_of(Speller().spell((counts, parameters, lines, guarded)))


def source_digest(code: types.CodeType) -> bytes | None:
    """A digest of a function's syntax, if its file is there and still compiles to this code."""
    node = _node_of(code)
    if node is None:
        return None
    # Defaults are judged by their values.
    given = node.args
    parameters = (given.posonlyargs, given.args, given.vararg, given.kwonlyargs, given.kwarg)
    body = node.body if isinstance(node, ast.Lambda) else _body(node)
    return tree_digest([type(node).__name__, *parameters, body])


def decoration_digest(code: types.CodeType) -> bytes | None:
    """A library's decorator may act on its own arguments, as Numba's does, or on the type hints."""
    node = _node_of(code)
    if node is None or isinstance(node, ast.Lambda):
        return None
    acting = [each for each in node.decorator_list if not _INERT.search(ast.unparse(each))]
    hints = [each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)]
    return tree_digest([acting, hints, node.returns]) if acting else None


def _node_of(code: types.CodeType) -> _Function | None:
    text = "".join(linecache.getlines(code.co_filename))
    candidates = _functions(text).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) != 1:
        return None
    node, compiled = candidates[0]
    return node if code_digest(compiled) == code_digest(code) else None


@functools.lru_cache(512)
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
