"""Which variables stand for the worker's own things, and which hold only a cache.

The driver's value always gives the serial answer. So each question here is answered "no" unless
the code shows that nothing but the module's import, or the cache's own function, sets the value.
"""

import ast
import enum
import inspect
import os
import sys
import types
from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary

from daskrig._snapshot.code.bytecode import Reads, nested, own_reads, reads
from daskrig._snapshot.code.cache_uses import is_used_as_cache
from daskrig._snapshot.code.instructions import Does, Use
from daskrig._snapshot.code.script import Script, imports_from
from daskrig._snapshot.code.sources import Source, source_of
from daskrig._snapshot.code.user_code import (
    cells_of,
    is_code,
    is_users,
    is_users_module,
    layers_of,
    module_of,
)
from daskrig._snapshot.context import belongs_to_node
from daskrig._snapshot.state.generators import is_generator_type
from daskrig._snapshot.state.variables import is_immutable

# Names in libraries whose answer is another on each machine or in each process.
_MACHINE_WORDS = {
    *("getpid", "getppid", "uname", "gethostname", "getfqdn", "platform", "current_process"),
    *("cpu_count", "process_cpu_count", "sched_getaffinity", "psutil", "mpi4py"),
    *("cuda", "mps", "devices", "device_count", "list_physical_devices", "pynvml"),
    *("get_worker", "preloaded", "tempfile"),
}
# These count only in the statement itself, since a function may just be timing its work.
_MOMENT_WORDS = {"time", "now", "utcnow", "today", "uuid1", "uuid4", "urandom", "secrets"}
_UNSEEDED_WORDS = {"default_rng", "Random", "RandomState", "SeedSequence"}
_PLACE_WORDS = {"home", "expanduser", "which", "__file__"}


class Depends(enum.IntEnum):
    """What the value that a module's import gives a variable depends on, beside its code."""

    NOTHING = 0
    PLACE = 1  # its folder, the libraries, or the environment: one run's value is the next's
    PROCESS = 2  # it may be another in each run


_of_functions: WeakKeyDictionary[Source, dict[str, Depends]] = WeakKeyDictionary()


class Ownership:
    """Answers for one call. `step_variables` are the environment variables that setup sets."""

    def __init__(self, script: Script, step_variables: Collection[str]) -> None:
        self.script = script
        self._step_variables = step_variables
        self._depends: dict[tuple[str, str], Depends] = {}

    def is_workers(self, module: types.ModuleType, name: str, value: Any) -> bool:
        """Whether each worker's import makes its own, which the driver's must not replace."""
        return bool(self.depends(module, name, value)) and not self.may_have_changed(
            module, name, value
        )

    def depends(self, module: types.ModuleType, name: str, value: Any) -> Depends:
        key = (module.__name__, name)
        if key not in self._depends:
            self._depends[key] = Depends.NOTHING  # `X = X + 1` asks again.
            source = source_of(module.__name__)
            # Most variables of a large package are functions, and their answer doesn't change.
            is_function = type(value) is types.FunctionType
            known = _of_functions.setdefault(source, {}) if source and is_function else {}
            if source and name not in known:
                found = [
                    self._statement_depends(module, node, source.code_of(node), value)
                    for node in source.statements_for(name)
                    if not _only_defines(node)
                ]
                known[name] = max(found, default=Depends.NOTHING)
            self._depends[key] = known.get(name, Depends.NOTHING)
        return self._depends[key]

    def may_have_changed(self, module: types.ModuleType, name: str, value: Any) -> bool:
        """Whether any of the user's code may have changed the variable since the import."""
        source = source_of(module.__name__)
        if source and source.first_seen.get(name, id(value)) != id(value):
            return True
        in_class, _, name = name.rpartition(".")
        if in_class and self.script.may_assign_in_class(name, in_class.rpartition(".")[2]):
            return True
        if not in_class and self.script.may_assign(name, module):
            return True
        # Drawing from a generator that the import left unseeded changes nothing that matters.
        is_fixed = is_immutable(value) or is_generator_type(type(value))
        functions = []
        for namespace, outer in self.script.mentioning(name, "globals"):
            found = reads(outer)
            if name in found.seeded:
                return True
            if namespace is vars(module):
                functions += [code for code in nested(outer) if _may_change(code, name, is_fixed)]
            elif not is_fixed:
                aliases = (
                    namespace.get(alias) for alias, use in found.globals.items() if use.paths
                )
                # Of a class, any code may hold an instance.
                may_hold = bool(in_class) or imports_from(outer, namespace, vars(module))
                if (may_hold and name in found.attributes) or any(
                    each is value for each in aliases
                ):
                    return True
        return self.script.may_have_run(functions, vars(module))

    def was_replaced(self, module: types.ModuleType, name: str) -> bool:
        """Whether the script seems to have put another object in the variable."""
        if self.script.assigns(module, name):
            return True
        source = source_of(module.__name__)
        for code in nested(source.code) if source else ():
            use = own_reads(code).globals.get(name)
            is_setter = use and use.does & Does.ASSIGN and not use.does & Does.TEST
            if is_setter and code.co_name in self.script.main.words:
                return True
        return False

    def is_cache(self, namespace: dict[str, Any], name: str, closure: Any = None) -> bool:
        """Whether the variable starts empty, and is filled only by code that looks there first.

        It is a global, or else one that the function `closure` closes over.
        """
        value = cells_of(closure).get(name) if closure else namespace.get(name)
        if is_code(value):
            return False
        outers = [code for space, code in self.script.running if space is namespace]
        if (module := module_of(namespace)) and (source := source_of(module.__name__)):
            outers.append(source.code)
        if not is_used_as_cache(outers, name, closure and closure.__code__):
            return False
        return closure is not None or not self._is_named_elsewhere(namespace, name)

    def _is_named_elsewhere(self, namespace: dict[str, Any], name: str) -> bool:
        if module_of(namespace) is None:  # Nothing imports the script.
            return not self.script.is_known
        return not self.script.is_known or any(
            name in reads(code).attributes or name in reads(code).texts
            for _, code in self.script.mentioning(name)
        )

    def _statement_depends(
        self, module: types.ModuleType, node: ast.stmt, code: types.CodeType, value: Any
    ) -> Depends:
        # Of a `def`, only the decorators and defaults run on import.
        found = own_reads(code) if isinstance(node, ast.FunctionDef) else reads(code)
        level = Depends.NOTHING
        if isinstance(node, ast.Try) and found.imports:  # try: import cupy
            level = Depends.PLACE
        if isinstance(node, ast.ImportFrom):
            return self._import_depends(module, node, value)
        for words, use, other in _references(vars(module), found):
            is_unseeded = words & _UNSEEDED_WORDS and use.does & Does.CALL_BARE
            if words & _MOMENT_WORDS or is_unseeded:
                return Depends.PROCESS
            if words & _PLACE_WORDS and issubclass(type(value), str | PurePath):
                level = max(level, Depends.PLACE)
            if other:
                other_level = self.depends(*other)
                # A number read from a file beside the module is no more the worker's than any.
                is_read = issubclass(type(other[2]), str | PurePath) and not issubclass(
                    type(value), str | PurePath
                )
                if other_level is Depends.PROCESS or not is_read:
                    level = max(level, other_level)
        return max(level, self._machine_depends(vars(module), found, set()))

    def _import_depends(
        self, module: types.ModuleType, node: ast.ImportFrom, value: Any
    ) -> Depends:
        """`from hardware import DEVICE` is as much the worker's as `hardware.DEVICE` is."""
        base = (module.__package__ or "").rsplit(".", node.level - 1)[0] if node.level else ""
        origin = sys.modules.get(".".join(filter(None, [base, node.module])))
        if origin is None or not is_users_module(origin):
            return Depends.NOTHING
        names = [each.name for each in node.names if vars(origin).get(each.name, node) is value]
        return max((self.depends(origin, name, value) for name in names), default=Depends.NOTHING)

    def _machine_depends(self, namespace: dict[str, Any], found: Reads, seen: set[int]) -> Depends:
        """Whether the code, or a function of the user's that it calls, asks about the machine."""
        level = Depends.NOTHING
        if found.imports and found.words & _MACHINE_WORDS:
            return Depends.PROCESS
        for words, _, other in _references(namespace, found):
            if words & _MACHINE_WORDS:
                return Depends.PROCESS
            if words & {"environ", "getenv"}:
                level = max(level, self._environment_depends(found.texts))
            for fn in layers_of(other[2]) if other else ():
                if is_users(fn) and id(fn) not in seen:
                    seen.add(id(fn))
                    inner = self._machine_depends(fn.__globals__, reads(fn.__code__), seen)
                    level = max(level, inner)
        return level

    def _environment_depends(self, texts: set[str]) -> Depends:
        if any(map(belongs_to_node, texts)):
            return Depends.PROCESS
        # Where the driver has none of the variables, a job's prologue may set one.
        if texts.isdisjoint(os.environ) or not texts.isdisjoint(self._step_variables):
            return Depends.PLACE
        return Depends.NOTHING


def _only_defines(node: ast.stmt) -> bool:
    """Whether it is an `import`, or a `def` that works nothing out."""
    if not isinstance(node, ast.FunctionDef):
        return isinstance(node, ast.Import)
    defaults = filter(None, [*node.args.defaults, *node.args.kw_defaults])
    return not node.decorator_list and all(isinstance(each, ast.Constant) for each in defaults)


def _references(
    namespace: dict[str, Any], found: Reads
) -> Iterator[tuple[set[str], Use, tuple[types.ModuleType, str, Any] | None]]:
    """For each global that is read: the words of a library's name, or the user's variable."""
    for first, use in found.globals.items():
        for path in use.paths:
            owner = sys.modules.get(str(namespace.get("__name__")))
            names = [first, *path]
            value = namespace.get(first)
            while isinstance(value, types.ModuleType) and is_users_module(value) and names[1:]:
                owner = value
                del names[0]
                value = vars(owner).get(names[0])
            is_callable = isinstance(value, types.ModuleType | type) or callable(value)
            is_own = any(map(is_users, [value, *layers_of(value)]))
            if (is_callable and not is_own) or value is os.environ or first == "__file__":
                yield {*names, *str(getattr(value, "__name__", "")).split(".")}, use, None
            elif owner is not None and names[0] in vars(owner):
                yield set(), use, (owner, names[0], value)


def _may_change(code: types.CodeType, name: str, only_by_assigning: bool) -> bool:
    """Whether this is a function that could change a variable of its own module."""
    if not code.co_flags & inspect.CO_NEWLOCALS:  # The rest runs on import.
        return False
    if "globals" in code.co_names:
        return True
    if name not in code.co_names:
        return False
    # Whatever gets hold of an object can change it, as in `np.multiply(X, 2, X)`.
    use = own_reads(code).globals.get(name, Use())
    return not only_by_assigning or bool(use.does & (Does.BLANK | Does.ASSIGN | Does.COUNT))
