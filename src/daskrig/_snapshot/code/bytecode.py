"""What compiled code reads and changes. Where that doesn't show, it is taken to do anything."""

import dis
import functools
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeVar

from daskrig._snapshot.code.instructions import Does, Instructions, Use, last_name

T = TypeVar("T")

ASSIGNING_BY_NAME = ("setattr", "__setattr__", "patch", "vars", "__dict__", "exec")
_MOST_KNOWN = 100_000
_CHANGING_PROCESS = {"chdir", "fchdir", "putenv", "unsetenv"}
_SEEDING = {"seed", "setstate", "set_state", "manual_seed"}


@dataclass(eq=False, repr=False)
class Traits:
    """What can be said of any amount of code, by adding up its pieces."""

    words: set[str] = field(default_factory=set)  # the names of globals and attributes
    texts: set[str] = field(default_factory=set)  # string constants
    seeded: set[str] = field(default_factory=set)  # `rng`, for `rng.seed(...)`
    iterates_argument: bool = False  # so the order of a dict's keys may matter
    compares_identity: bool = False  # with `is` or `id`, other than to a constant
    changes_alias: bool = False  # an argument, or a local name for what it has not made itself
    constant_variables: set[tuple[Any, Any]] = field(default_factory=set)  # set in `environ`
    changes_process: bool = False  # its folder, or its environment in any other way

    @property
    def needs_own_process(self) -> bool:
        """Whether two items could want different folders, or values of a variable."""
        pairs = self.constant_variables
        return self.changes_process or len(dict(pairs)) < len(pairs)

    def add_traits(self, other: "Traits") -> None:
        for name in Traits.__annotations__:
            vars(self)[name] |= vars(other)[name]


@dataclass(eq=False, repr=False)
class Reads(Traits):
    """What one piece of code refers to."""

    globals: dict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    cells: dict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    imports: set[tuple[int, str, tuple[str, ...]]] = field(default_factory=set)
    used: set[str] = field(default_factory=set)  # those words that it does not just send to workers
    attributes: set[str] = field(default_factory=set)  # read, assigned or imported by name
    attributes_assigned: set[str] = field(default_factory=set)
    assigns_any_attribute: bool = False  # setattr(thing, name, value)

    @functools.cached_property
    def named_globals(self) -> list[str]:
        """Without those that only a text names."""
        return sorted(self.globals.keys() & self.words)

    @functools.cached_property
    def paths_assigned(self) -> list[tuple[str, ...]]:
        """`X.b.c = ...` is ("X", "b", "c")."""
        uses = self.globals.items()
        return [(name, *path) for name, use in uses for path in sorted(use.paths_assigned)]

    @functools.cached_property
    def unused_imports(self) -> list[tuple[str, str]]:
        """Libraries' modules, each with its package, that are imported and never named again."""
        plain = [name for level, name, names in sorted(self.imports) if not level and not names]
        unused = {name for name, use in self.globals.items() if not use.paths}
        unused -= {*sys.stdlib_module_names, "daskrig"}
        return [(name, top) for name in plain if (top := name.partition(".")[0]) in unused]

    def add(self, other: "Reads") -> None:
        for name, use in other.globals.items():
            self.globals[name].add(use)
        self.add_traits(other)
        self.imports |= other.imports
        self.attributes |= other.attributes
        self.attributes_assigned |= other.attributes_assigned
        self.assigns_any_attribute |= other.assigns_any_attribute


def once_for_each(analyse: Callable[[types.CodeType], T]) -> Callable[[types.CodeType], T]:
    """A cache by identity. `lru_cache` would hash all the code within a module at each look."""
    known: dict[int, tuple[types.CodeType, T]] = {}

    @functools.wraps(analyse)
    def cached(code: types.CodeType) -> T:
        if (entry := known.get(id(code))) is None:
            if len(known) > _MOST_KNOWN:
                known.clear()
            entry = known[id(code)] = (code, analyse(code))
        return entry[1]

    return cached


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of every function, class and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def arguments_of(code: types.CodeType) -> tuple[str, ...]:
    """Without `*args` and `**kwargs`."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def codes_naming(outer: types.CodeType, *names: str) -> list[types.CodeType]:
    """The code within `outer` that has one of these names. To read all of it would be slow."""
    return [code for name in names for code in names_in(outer).get(name, ())]


@once_for_each
def names_in(outer: types.CodeType) -> dict[str, list[types.CodeType]]:
    """Each name of a global, an attribute or a cell, with the code that has it."""
    found = defaultdict(list)
    for code in nested(outer):
        for name in {*code.co_names, *code.co_cellvars}:
            found[name].append(code)
    return dict(found)


@once_for_each
def texts_of(outer: types.CodeType) -> set[str]:
    """All its string constants, docstrings included."""
    return {text for code in nested(outer) for text in _texts_in(code.co_consts)}


@once_for_each
def reads(code: types.CodeType) -> Reads:
    """What a function and those within it refer to. Don't change the result: it is shared."""
    found = Reads()
    for inner in nested(code):
        own = own_reads(inner)
        found.add(own)
        for name in own.cells.keys() & set(code.co_freevars) & set(inner.co_freevars):
            found.cells[name].add(own.cells[name])
    return found


@once_for_each
@functools.lru_cache(_MOST_KNOWN)  # A function's code is met again in its module's, as a copy.
def own_reads(code: types.CodeType) -> Reads:
    """The same, without the functions within it."""
    found = Reads(words=set(code.co_names))
    ops = Instructions(code)
    arguments = arguments_of(code)
    aliases = _aliases(code, ops)
    for at, op in enumerate(ops.all):
        action, _, scope = op.opname.partition("_")
        if op.opname == "IMPORT_NAME":
            level = ops[at - 2].argval
            names = ops[at - 1].argval
            names = names if isinstance(names, tuple) else ()
            found.imports.add((level if isinstance(level, int) else 0, op.argval, names))
            found.attributes.update(names)
        elif op.opname == "IS_OP":
            found.compares_identity |= ops[at - 1].opname != "LOAD_CONST"
        elif op.opcode in dis.hasconst and op.arg is not None:
            found.texts.update(_texts_in(code.co_consts[op.arg]))
        elif scope in ("ATTR", "METHOD"):
            found.attributes.add(op.argval)
            if action != "LOAD":
                found.attributes_assigned.add(op.argval)
            if op.argval in _SEEDING and action == "LOAD":
                found.seeded.add(last_name(ops[at - 1]))
            elif op.argval == "state" and action == "STORE":  # rng.bit_generator.state = ...
                found.seeded.add(last_name(ops[at - 2]))
        elif scope.endswith(("GLOBAL", "GLOBALS")) or scope == "NAME":
            ops.note(found.globals[op.argval], at)
            found.compares_identity |= op.argval == "id"
        elif scope.endswith("DEREF"):
            ops.note(found.cells[op.argval], at)
        if action == "LOAD" and scope in ("GLOBAL", "NAME", "ATTR", "METHOD"):
            if not ops.is_only_sent(at):
                found.used.add(op.argval)
            _note_assignment_by_name(found, ops, at)
        if action == "LOAD" and op.opname != "LOAD_CONST" and last_name(op) == "environ":
            _note_change_of_environment(found, ops, at)
        is_local = action == "LOAD" and ("FAST" in scope or scope == "DEREF")
        if is_local and last_name(op) in aliases:
            found.changes_alias |= ops.changes_in_place(at)
        if is_local and not found.iterates_argument:
            # ".0" is a comprehension's hidden argument.
            is_argument = last_name(op) in arguments and last_name(op) != ".0"
            found.iterates_argument |= ops.iterates(at, directly=is_argument)
    found.changes_process |= not found.words.isdisjoint(_CHANGING_PROCESS)
    _note_names_in_texts(found)
    return found


def _aliases(code: types.CodeType, ops: Instructions) -> set[str]:
    """Its arguments, and the local variables that get anything but a new object."""
    making = ("CALL", "BUILD", "BINARY_OP", "LIST_", "DICT_", "SET_")
    assigned = {
        op.argval[0] if isinstance(op.argval, tuple) else op.argval
        for at, op in enumerate(ops.all)
        if op.opname.startswith("STORE_FAST") and not ops[at - 1].opname.startswith(making)
    }
    is_new_self = code.co_name in ("__init__", "__post_init__")
    return {*assigned, *arguments_of(code)[is_new_self:]}


@once_for_each
def keeps_until(code: types.CodeType) -> int:
    """What it reads before this offset may be kept for later calls, in a global or an argument."""
    ops = Instructions(code)
    from_outside = {*code.co_freevars, *arguments_of(code)}
    return max((ops.keeps_until(at, from_outside) for at in range(len(ops.all))), default=-1)


def _note_assignment_by_name(found: Reads, ops: Instructions, at: int) -> None:
    name = ops[at].argval
    if name in ("setattr", "__setattr__", "patch"):
        arguments = takewhile(lambda op: "CALL" not in op.opname, ops.all[at + 1 : at + 5])
        texts = [op.argval for op in arguments if op.opname == "LOAD_CONST"]
        if texts and isinstance(texts[0], str):
            found.attributes_assigned.add(texts[0].rpartition(".")[2])
        else:
            found.assigns_any_attribute = True
    elif name in ("vars", "__dict__"):
        following = ops.all[at + 1 : at + 7]
        found.assigns_any_attribute |= any(
            op.opname == "STORE_SUBSCR" or op.argval == "update" for op in following
        )
    elif name == "exec":
        found.assigns_any_attribute = True


def _note_change_of_environment(found: Reads, ops: Instructions, at: int) -> None:
    if pair := ops.constants_set(at):
        found.constant_variables.add(pair)
    elif ops.changes_in_place(at) or ops[at + 1].opname.startswith("STORE_FAST"):  # or an alias
        found.changes_process = True


def _note_names_in_texts(found: Reads) -> None:
    """pandas and numexpr find globals by the names in a text, and shells find variables."""
    if found.words & {"query", "eval", "evaluate"}:
        pattern = r"[A-Za-z_]\w*" if "evaluate" in found.words else r"(?<=@)\w+"
        for name in re.findall(pattern, " ".join(found.texts)):
            found.globals[name].add(Use(Does.PASS_ON, {()}, {()}))
    if found.words & {"expandvars", "system", "popen", "subprocess"}:
        variables = re.findall(r"\$\{?([A-Za-z_]\w*)", " ".join(found.texts))
        found.texts.update(variables)
        found.words.update(["environ"] if variables else [])
    if found.words & {"fromtimestamp", "localtime", "mktime", "astimezone", "timestamp", "ctime"}:
        found.texts.add("TZ")
        found.words.add("environ")


def _texts_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for member in constant:
            yield from _texts_in(member)
