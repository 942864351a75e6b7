"""What a function's compiled code does and reads, apart from how its source is laid out."""

import bisect
import dis
import functools
import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from daskrig._checkpoint.content import Speller, hash_of

# These come and go with line breaks, or with whether a name was imported in the same file or cell.
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME", "NOT_TAKEN"}
_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_CONSTANT = {"LOAD_CONST", "LOAD_SMALL_INT"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_COLLECTING = {"append", "appendleft", "add", "extend"}


@dataclass
class Use:
    """What code does with one variable from outside it."""

    paths: set[tuple[str, ...]] = field(default_factory=set)  # `a.b.c` is ("b", "c")
    assigned: bool = False
    keys_written: set[Any] = field(default_factory=set)
    fixed_keys: bool = False  # table["dt"]
    stored_in: bool = False  # table[x] = ...
    probed: bool = False  # x in table

    def is_working_state(self, value: Any) -> bool:
        """Whether the code keeps a counter, a log or a cache here, and not a setting."""
        methods = {path[0] for path in self.paths if path}
        if self.assigned:
            return True
        if isinstance(value, dict):
            cached = "setdefault" in methods or (self.stored_in and self.probed)
            return cached and not self.fixed_keys
        return type(value).__module__ in ("builtins", "collections") and bool(methods & _COLLECTING)


@dataclass
class Reads:
    globals: dict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    cells: dict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    imports: set[tuple[int, str, tuple[str, ...]]] = field(default_factory=set)


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _LAYOUT]


@functools.lru_cache(1024)
def code_digest(code: types.CodeType) -> bytes:
    """Holds for one minor version of Python."""
    steps = _steps(code)
    position = functools.partial(bisect.bisect_left, [step.offset for step in steps])
    lines: list[Any] = []
    for step in steps:
        argument = step.argval
        if step.opcode in _JUMPS:
            argument = position(argument)
        elif step.opcode in dis.hasconst and step.arg is not None:
            argument = code.co_consts[step.arg]
            if isinstance(argument, types.CodeType):
                argument = code_digest(argument)
        elif step.opname == "STORE_NAME" and argument in ("__firstlineno__", "__doc__"):
            lines.pop()
            continue
        elif callable(argument) or isinstance(argument, tuple):
            argument = step.argrepr
        lines.append(("LOAD_ATTR" if step.opname in _ATTRIBUTE else step.opname, argument))
    handlers = {
        (position(entry.start), position(entry.end), position(entry.target))
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    }
    guarded = {(at, target) for start, end, target in handlers for at in range(start, end)}
    counts = (code.co_argcount, code.co_kwonlyargcount, code.co_flags & 0x0C)  # *args, **kwargs
    parameters = code.co_varnames[: sum(counts[:2])]
    return hash_of(Speller().spell((counts, parameters, lines, guarded)))


@functools.lru_cache(1024)
def reads(code: types.CodeType) -> Reads:
    """The globals, closed-over variables and imports of a function and of those within it."""
    found = Reads()
    for inner in nested(code):
        steps = _steps(inner)
        # An assignment to `table[...]` starts at the same place in the source as `table` does.
        stores = {_place(step) for step in steps if step.opname == "STORE_SUBSCR"} - {None}
        for at, step in enumerate(steps):
            action, _, scope = step.opname.partition("_")
            if step.opname == "IMPORT_NAME":
                level, names = steps[at - 2].argval, steps[at - 1].argval
                names = names if isinstance(names, tuple) else ()
                found.imports.add((level if isinstance(level, int) else 0, step.argval, names))
                continue
            if scope.endswith(("GLOBAL", "GLOBALS")) or step.opname == "LOAD_NAME":
                use = found.globals[step.argval]
            elif scope.endswith("DEREF") and step.argval in code.co_freevars:
                if step.argval not in inner.co_freevars:
                    continue
                use = found.cells[step.argval]
            else:
                continue
            if action == "LOAD":
                _note(use, steps[at + 1 : at + 9], _place(step) in stores)
                use.probed |= "KeyError" in inner.co_names
            else:
                use.assigned = True
    return found


def _place(step: dis.Instruction) -> tuple[int | None, int] | None:
    where = step.positions
    return None if not where or where.col_offset is None else (where.lineno, where.col_offset)


def _note(use: Use, after: list[dis.Instruction], stored_in: bool) -> None:
    """Note one reading of a variable, given the steps that follow it."""
    path = []
    while after and after[0].opname in _ATTRIBUTE:
        path.append(after.pop(0).argval)
    use.paths.add(tuple(path))
    if len(after) < 2:
        return
    first, second = after[:2]
    constant = first.opname in _CONSTANT
    if path == ["get"]:
        use.fixed_keys |= constant
        use.probed |= not constant
    elif path:
        return
    elif constant and stored_in and second.opname in ("STORE_SUBSCR", "COPY"):
        use.keys_written.add(first.argval)
    elif stored_in:
        use.stored_in = True
        use.probed |= second.opname == "COPY"  # table[x] += 1
    else:
        use.fixed_keys |= constant and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]")
        use.probed |= first.opname == "CONTAINS_OP"
