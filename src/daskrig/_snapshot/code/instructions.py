"""What one instruction of compiled code does with the variable that it names."""

import dis
import enum
import re
import types
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

# These come and go with line breaks, or with whether a name was imported in the same file or cell.
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME", "NOT_TAKEN"}
ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_COLLECTING = {"append", "appendleft", "add", "extend"}
_IN_PLACE = {*_COLLECTING, "update", "setdefault", "pop", "insert", "remove", "clear", "fill"}
_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_ATTR", "DELETE_ATTR"}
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


@dataclass(eq=False, repr=False)
class Use:
    """What code does with one variable from outside it."""

    does: Does = Does.NOTHING
    paths: set[tuple[str, ...]] = field(default_factory=set)  # `X.b.c` is ("b", "c")
    paths_read: set[tuple[str, ...]] = field(default_factory=set)  # not just to assign to
    paths_assigned: set[tuple[str, ...]] = field(default_factory=set)
    paths_compared: set[tuple[str, ...]] = field(default_factory=set)  # with `is`
    fields_read: set[Any] = field(default_factory=set)
    fields_written: set[Any] = field(default_factory=set)

    def add(self, other: "Use") -> None:
        self.does |= other.does
        self.paths |= other.paths
        self.paths_read |= other.paths_read
        self.paths_assigned |= other.paths_assigned
        self.paths_compared |= other.paths_compared
        self.fields_read |= other.fields_read
        self.fields_written |= other.fields_written

    def only(self, allowed: Does) -> bool:
        return not self.does & ~allowed


def instructions_of(code: types.CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname not in _LAYOUT]


def last_name(op: dis.Instruction) -> str:
    """From Python 3.13, one instruction may load two variables."""
    return str(op.argval[-1] if isinstance(op.argval, tuple) and op.argval else op.argval)


def _start(op: dis.Instruction) -> tuple[int, int] | None:
    line, _, column, _ = op.positions or (None,) * 4
    return None if line is None or column is None else (line, column)


class Instructions:
    """Those of one code object. In the source, `X[...]` and `X(...)` start where `X` does."""

    def __init__(self, code: types.CodeType) -> None:
        self.all = instructions_of(code)
        self._handles_key_error = "KeyError" in code.co_names
        starting_at: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._alike: list[list[int]] = []  # for each op, all those that start where it does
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
        """Note what the instruction at `at`, which names a variable, does with it."""
        op = self[at]
        if not op.opname.startswith("LOAD"):
            if self._is_augmented(at - 1):
                use.does |= Does.COUNT
            else:
                use.does |= Does.BLANK if self._is_blank(at - 1) else Does.ASSIGN
            return
        path: list[str] = []
        while self[at + 1 + len(path)].opname in ATTRIBUTE_LOADS:
            path.append(self[at + 1 + len(path)].argval)
        use.paths.add(tuple(path))
        after = at + 1 + len(path)
        if self[after].opname in ("STORE_ATTR", "DELETE_ATTR"):
            use.paths_assigned.add((*path, self[after].argval))
        else:
            use.paths_read.add(tuple(path))
        if self._is_compared(after):
            use.paths_compared.add(tuple(path))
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
        if any(op.opname in ATTRIBUTE_LOADS and op.argval in _VIEWS for op in rest):
            return True
        is_looped_over = self[at + 1].opname in ("GET_ITER", "LIST_EXTEND")
        return directly and (is_looped_over or (before in _ITERATING and not rest))

    def is_only_sent(self, at: int) -> bool:
        """Whether the name is part of the function in `cluster.map(module.function, ...)`."""
        first = (self._alike[at] or [at])[0]
        if (sender := self._name_before(first)) not in _SENDING:
            return False
        is_called = any("CALL" in self[other].opname for other in self._rest(first))
        is_method = self[first - 1].opname in ATTRIBUTE_LOADS  # Python's own `map` does call it.
        return not is_called and (is_method or sender == "partial")

    def changes_in_place(self, at: int) -> bool:
        """Whether the variable at `at` is surely changed, as by `x[key] = ...` or `x.pop()`."""
        rest = [self[other] for other in self._rest(at)]
        return any(op.opname in _STORES or last_name(op) in _IN_PLACE for op in rest)

    def constants_set(self, at: int) -> tuple[Any, Any] | None:
        """If `at` ends the `X` of `X["key"] = "value"` or `X.setdefault("key", "value")`."""
        if self[at + 1].argval == "setdefault" and "CALL" in self[at + 4].opname:
            key, value = self[at + 2], self[at + 3]
        elif self[at + 2].opname == "STORE_SUBSCR":
            before = (self._alike[at] or [at])[0] - 1
            if self[before + 1].is_jump_target:  # The value ends a conditional expression.
                return None
            key, value = self[at + 1], self[before]
        else:
            return None
        return (key.argval, value.argval) if {key.opname, value.opname} <= _CONSTANT_LOADS else None

    def keeps_until(self, at: int, from_outside: set[str]) -> int:
        """If `at` starts an assignment that outlives the call: where that value is complete."""
        op = self[at]
        if "GLOBAL" not in op.opname and last_name(op) not in from_outside:
            return -1
        if op.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            ops = [at - 1, at]
        elif op.opname.startswith("LOAD") and op.opname not in ATTRIBUTE_LOADS | _CONSTANT_LOADS:
            ops = self._rest(at)
        else:
            return -1
        is_assigned = any(
            self[other].opname.startswith("STORE") or self[other].argval in ("setdefault", "update")
            for other in ops
        )
        if not is_assigned or any(map(self._is_augmented, ops)):
            return -1
        last = self[ops[-1]]
        # The rest of an `if` may fill the value: `if self.table is None: self.table = Table(); ...`
        skips = [each.argval for each in self.all[:at] if each.opname.startswith("POP_JUMP")]
        if ends := [target for target in skips if target > last.offset]:
            return int(ends[-1])
        return last.offset if last.opname == "STORE_SUBSCR" else self.all[-1].offset

    def _is_compared(self, after: int) -> bool:
        """Whether the value that is complete before `after` is a side of `is`."""
        if self[after].opname == "IS_OP":
            return True
        # In the source, the comparison starts where its left side does.
        return any(self[other].opname == "IS_OP" for other in self._rest(after - 1)[:1])

    def _name_before(self, at: int) -> str | None:
        """Most often, that of the function whose first argument starts at `at`."""
        op = self[at - 1]
        is_name = op.opname.startswith("LOAD") and op.opname not in _CONSTANT_LOADS
        return last_name(op) if is_name else None

    def _rest(self, at: int) -> list[int]:
        """The later instructions of the expression or statement that starts at `at`."""
        return [other for other in self._alike[at] if other > at]

    def _through_attribute(self, use: Use, at: int, path: list[str]) -> Does:
        argument = self[at + 2]
        is_constant = argument.opname in _CONSTANT_LOADS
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
        names = [op.opname for op in rest]
        following = self[at + 1]
        loads = sum(op.opname == "BINARY_SUBSCR" or op.argrepr == "[]" for op in rest)
        if loads or "STORE_SUBSCR" in names or "DELETE_SUBSCR" in names:
            return self._by_key(use, at, loads)
        if any(map(self._is_augmented, self._rest(at))) and "STORE_ATTR" not in names:
            return Does.COUNT
        if self._changes(at):
            return Does.CHANGE | Does.READ
        if following.opname == "CONTAINS_OP":
            if self[at - 1].opname not in _CONSTANT_LOADS:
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
        after = self[at + 2]
        is_indexed = "SUBSCR" in after.opname or after.opname == "COPY" or after.argrepr == "[]"
        is_field = key.opname in _CONSTANT_LOADS and is_indexed
        is_augmented = any(map(self._is_augmented, self._rest(at)))
        changes = self._changes(at)
        if is_field and changes and loads == int(is_augmented):
            use.fields_written.add(key.argval)
        elif is_field:
            use.fields_read.add(key.argval)
        if is_augmented:
            return Does.COUNT
        if is_field:
            does = Does.CHANGE if changes else Does.NOTHING
            return does | Does.READ_FIELD if loads else does
        does = Does.STORE if changes else Does.NOTHING
        if loads:
            does |= Does.LOOK_UP | (Does.PROBE if self._handles_key_error else Does.NOTHING)
        return does

    def _changes(self, at: int) -> bool:
        """Whether the expression is assigned to, or ends in a method such as `update`."""
        return any(
            op.opname in _STORES
            or (op.opname in ATTRIBUTE_LOADS and _CHANGING_NAME.match(op.argval))
            for op in map(self.__getitem__, self._rest(at))
        )

    def _is_augmented(self, at: int) -> bool:
        return self[at].opname == "BINARY_OP" and self[at].argrepr.endswith("=")

    def _is_blank(self, at: int) -> bool:
        """Whether the expression that ends at `at` is `None` or makes an empty container."""
        op = self[at]
        if self[at + 1].is_jump_target:  # It is only one branch of `a if b else None`.
            return False
        if op.opname in ("BUILD_MAP", "BUILD_LIST", "BUILD_SET"):
            return op.arg == 0
        if op.opname == "CALL" and _start(op):
            first = self._alike[at][0]
            loaded = [each for each in self.all[first:at] if each.opname.startswith("LOAD")]
            return all(
                isinstance(each.argval, str) and each.argval in _CONTAINERS for each in loaded
            )
        return op.opname == "LOAD_CONST" and op.argval is None
