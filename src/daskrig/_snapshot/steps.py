"""What one step of compiled code does with the variable that it names."""

import dis
import enum
import re
import types
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

# These come and go with line breaks, or with whether a name was imported in the same file or cell.
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME", "NOT_TAKEN"}
ATTRIBUTE_STEPS = {"LOAD_ATTR", "LOAD_METHOD"}
_CONSTANT_STEPS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_COLLECTING = {"append", "appendleft", "add", "extend"}
_VIEWS = {"items", "keys", "values"}
_ORDER_FREE = {"sorted", "sum", "min", "max", "set", "frozenset", "len", "any", "all"}
_ITERATING = {"list", "tuple", "iter", "enumerate", "zip", "map", "join"}
_ITERATING |= {"Series", "DataFrame", "dumps"}
_CONTAINERS = {"dict", "list", "set", "int", "collections", "defaultdict", "OrderedDict", "Counter"}
_CONTAINERS |= {"weakref", "WeakKeyDictionary", "WeakValueDictionary"}
_SENDING = {"map", "stream", "submit", "tiles", "partial"}  # They don't call their first argument.
_CHANGING_NAME = re.compile(
    r"_*(add|append|clear|config|copyto|discard|extend|fill|fit|init|insert|load|partial_fit|pop"
    r"|put|read|register|remove|reset|resize|reverse|set|shuffle|sort|train|update)"
)


class Does(enum.Flag):
    """What code does with a variable `X`."""

    NOTHING = 0
    BLANK = enum.auto()  # X = {}, X = None
    ASSIGN = enum.auto()  # X = anything else
    COUNT = enum.auto()  # X += 1, X[key] += 1, X.append(...): a change that reads nothing back
    TEST = enum.auto()  # if X is None
    PROBE = enum.auto()  # key in X
    LOOK_UP = enum.auto()  # X[key]
    STORE = enum.auto()  # X[key] = ...
    READ_FIELD = enum.auto()  # X["dt"]
    CHANGE = enum.auto()  # X["dt"] = ..., X.dt = ..., X.update(...)
    READ = enum.auto()  # X.dt, X(...)
    MEASURE = enum.auto()  # len(X)
    ITERATE = enum.auto()  # for key in X, X.values()
    SUM_UP = enum.auto()  # sorted(X), sum(X.values()): all of it, in any order
    RETURN = enum.auto()  # return X
    PASS_ON = enum.auto()  # anything else
    CALL_BARE = enum.auto()  # X.make(), with no arguments


CHANGES = Does.BLANK | Does.ASSIGN | Does.COUNT | Does.STORE | Does.CHANGE


@dataclass
class Use:
    """What code does with one variable from outside it."""

    does: Does = Does.NOTHING
    paths: set[tuple[str, ...]] = field(default_factory=set)  # `X.b.c` is ("b", "c")
    paths_read: set[tuple[str, ...]] = field(default_factory=set)  # not just to assign to
    paths_assigned: set[tuple[str, ...]] = field(default_factory=set)
    fields_read: set[Any] = field(default_factory=set)
    fields_written: set[Any] = field(default_factory=set)

    def add(self, other: "Use") -> None:
        self.does |= other.does
        self.paths |= other.paths
        self.paths_read |= other.paths_read
        self.paths_assigned |= other.paths_assigned
        self.fields_read |= other.fields_read
        self.fields_written |= other.fields_written

    def only(self, allowed: Does) -> bool:
        return not self.does & ~allowed


def steps_of(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _LAYOUT]


def last_name(step: dis.Instruction) -> str:
    """From Python 3.13, one step may load two variables."""
    return str(step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval)


def _start(step: dis.Instruction) -> tuple[int, int] | None:
    line, _, column, _ = step.positions or (None,) * 4
    return None if line is None or column is None else (line, column)


class Steps:
    """A code object's steps. `X[...]` and `X(...)` start at the same place in the source as `X`."""

    def __init__(self, code: types.CodeType) -> None:
        self.all = steps_of(code)
        self._handles_key_error = "KeyError" in code.co_names
        starting_at: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._alike: list[list[int]] = []  # for each step, all those that start where it does
        for at, start in enumerate(map(_start, self.all)):
            self._alike.append(starting_at[start] if start else [])
            if start:
                starting_at[start].append(at)

    def __getitem__(self, at: int) -> dis.Instruction:
        try:
            return self.all[at if at > 0 else 0]
        except IndexError:
            return self.all[-1]

    def note(self, use: Use, at: int) -> None:
        """Note what the step at `at`, which names a variable, does with it."""
        step = self[at]
        if not step.opname.startswith("LOAD"):
            if self._is_augmented(at - 1):
                use.does |= Does.COUNT
            else:
                use.does |= Does.BLANK if self._is_blank(at - 1) else Does.ASSIGN
            return
        path: list[str] = []
        while self[at + 1 + len(path)].opname in ATTRIBUTE_STEPS:
            path.append(self[at + 1 + len(path)].argval)
        use.paths.add(tuple(path))
        after = at + 1 + len(path)
        if self[after].opname in ("STORE_ATTR", "DELETE_ATTR"):
            use.paths_assigned.add((*path, self[after].argval))
        else:
            use.paths_read.add(tuple(path))
        if self[after].opname in ("PRECALL", "CALL") and self[after].arg == 0:
            use.does |= Does.CALL_BARE
        if self.iterates(at, directly=True):
            use.does |= Does.ITERATE
        if self._name_before(at) in _ORDER_FREE - {"len"} and _VIEWS.issuperset(path):
            use.does |= Does.SUM_UP
            return
        use.does |= self._through_attribute(use, at, path) if path else self._directly(use, at)

    def iterates(self, at: int, directly: bool) -> bool:
        """Whether code goes through a view of the variable, or if `directly`, through itself."""
        before = self._name_before(at)
        if before in _ORDER_FREE:
            return False
        rest = [self[other] for other in self._rest(at)]
        if any(step.opname in ATTRIBUTE_STEPS and step.argval in _VIEWS for step in rest):
            return True
        is_looped_over = self[at + 1].opname in ("GET_ITER", "LIST_EXTEND")
        return directly and (is_looped_over or (before in _ITERATING and not rest))

    def is_only_sent(self, at: int) -> bool:
        """Whether the name is part of the function in `cluster.map(module.function, ...)`."""
        first = (self._alike[at] or [at])[0]
        if (sender := self._name_before(first)) not in _SENDING:
            return False
        is_called = any("CALL" in self[other].opname for other in self._rest(first))
        is_method = self[first - 1].opname in ATTRIBUTE_STEPS  # Python's own `map` does call it.
        return not is_called and (is_method or sender == "partial")

    def keeps_until(self, at: int, from_outside: set[str]) -> int:
        """If the step starts an assignment that outlives the call: where that value is complete."""
        step = self[at]
        if "GLOBAL" not in step.opname and last_name(step) not in from_outside:
            return -1
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            steps = [at - 1, at]
        elif (
            step.opname.startswith("LOAD") and step.opname not in ATTRIBUTE_STEPS | _CONSTANT_STEPS
        ):
            steps = self._rest(at)
        else:
            return -1
        is_assigned = any(
            self[other].opname.startswith("STORE") or self[other].argval in ("setdefault", "update")
            for other in steps
        )
        if not is_assigned or any(map(self._is_augmented, steps)):
            return -1
        last = self[steps[-1]]
        # The rest of an `if` may fill the value: `if self.table is None: self.table = Table(); ...`
        skips = [each.argval for each in self.all[:at] if each.opname.startswith("POP_JUMP")]
        if ends := [target for target in skips if target > last.offset]:
            return int(ends[-1])
        return last.offset if last.opname == "STORE_SUBSCR" else self.all[-1].offset

    def _name_before(self, at: int) -> str | None:
        """Most often, that of the function whose first argument starts at `at`."""
        step = self[at - 1]
        is_name = step.opname.startswith("LOAD") and step.opname not in _CONSTANT_STEPS
        return last_name(step) if is_name else None

    def _rest(self, at: int) -> list[int]:
        """The later steps of the expression or statement that starts with the step at `at`."""
        return [other for other in self._alike[at] if other > at]

    def _through_attribute(self, use: Use, at: int, path: list[str]) -> Does:
        argument = self[at + 2]
        is_constant = argument.opname in _CONSTANT_STEPS
        if path == ["get"] and is_constant:
            use.fields_read.add(argument.argval)
            return Does.READ_FIELD
        if path == ["get"]:
            return Does.PROBE | Does.LOOK_UP
        if path == ["setdefault"] and not is_constant:
            return Does.PROBE | Does.LOOK_UP | Does.STORE
        if path == ["clear"]:
            return Does.BLANK
        if len(path) == 1 and path[0] in _COLLECTING:
            return Does.COUNT
        if self._changes(at) or _CHANGING_NAME.match(path[-1]):
            return Does.CHANGE | Does.READ
        return Does.READ

    def _directly(self, use: Use, at: int) -> Does:
        rest = [self[other] for other in self._rest(at)]
        names = [step.opname for step in rest]
        following = self[at + 1]
        loads = sum(step.opname == "BINARY_SUBSCR" or step.argrepr == "[]" for step in rest)
        if loads or "STORE_SUBSCR" in names or "DELETE_SUBSCR" in names:
            return self._by_key(use, at, loads)
        if any(map(self._is_augmented, self._rest(at))) and "STORE_ATTR" not in names:
            return Does.COUNT
        if self._changes(at):
            return Does.CHANGE | Does.READ
        if following.opname == "CONTAINS_OP":
            if self[at - 1].opname not in _CONSTANT_STEPS:
                return Does.PROBE
            use.fields_read.add(self[at - 1].argval)
            return Does.READ_FIELD
        if following.opname.startswith(("POP_JUMP", "TO_BOOL")) or "IS_OP" in names:
            return Does.TEST
        if following.opname == "DICT_MERGE":  # f(**X)
            return Does.SUM_UP
        if following.opname == "RETURN_VALUE":
            return Does.RETURN
        if self._name_before(at) in ("len", "print"):
            return Does.MEASURE
        return Does.READ if any(name.startswith("CALL") for name in names) else Does.PASS_ON

    def _by_key(self, use: Use, at: int, loads: int) -> Does:
        key = self[at + 1]
        is_field = key.opname in _CONSTANT_STEPS and (
            "SUBSCR" in self[at + 2].opname
            or self[at + 2].opname == "COPY"
            or self[at + 2].argrepr == "[]"
        )
        is_augmented = any(map(self._is_augmented, self._rest(at)))
        changes = self._changes(at)
        if is_field and changes and loads == int(is_augmented):
            use.fields_written.add(key.argval)
        elif is_field:
            use.fields_read.add(key.argval)
        if is_augmented:
            return Does.COUNT
        if is_field:
            return (Does.CHANGE if changes else Does.NOTHING) | (
                Does.READ_FIELD if loads else Does.NOTHING
            )
        does = Does.STORE if changes else Does.NOTHING
        if loads:
            does |= Does.LOOK_UP | (Does.PROBE if self._handles_key_error else Does.NOTHING)
        return does

    def _changes(self, at: int) -> bool:
        """Whether the expression is assigned to, or ends in a method such as `update`."""
        for other in self._rest(at):
            step = self[other]
            if step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_ATTR", "DELETE_ATTR"):
                return True
            if step.opname in ATTRIBUTE_STEPS and _CHANGING_NAME.match(step.argval):
                return True
        return False

    def _is_augmented(self, at: int) -> bool:
        return self[at].opname == "BINARY_OP" and self[at].argrepr.endswith("=")

    def _is_blank(self, at: int) -> bool:
        """Whether the expression that ends at `at` is `None` or makes an empty container."""
        step = self[at]
        if self[at + 1].is_jump_target:  # It is only one branch of `a if b else None`.
            return False
        if step.opname in ("BUILD_MAP", "BUILD_LIST", "BUILD_SET"):
            return step.arg == 0
        if step.opname == "CALL" and _start(step):
            first = self._alike[at][0]
            loaded = [each for each in self.all[first:at] if each.opname.startswith("LOAD")]
            return all(
                isinstance(each.argval, str) and each.argval in _CONTAINERS for each in loaded
            )
        return step.opname == "LOAD_CONST" and step.argval is None
