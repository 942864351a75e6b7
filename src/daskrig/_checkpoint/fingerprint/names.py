"""The texts in a value that may name files or variables, and the user's code in it."""

import argparse
import functools
import gc
import re
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from daskrig._snapshot.code.user_code import is_users, wrapped_by
from daskrig._snapshot.state import mapped_arrays
from daskrig._snapshot.state.variables import slots_of

# Objects from these packages differ from run to run, and are no input.
PLUMBING = {
    *("_io", "_thread", "asyncio", "concurrent", "io", "logging", "multiprocessing", "queue"),
    *("socket", "subprocess", "tempfile", "threading", "weakref"),
    *("distributed", "loguru", "rich", "structlog", "tqdm"),
}
_NUMBERS = frozenset({int, float, bool, complex, bytes, type(None)})
_CONTAINERS = (
    list,
    tuple,
    set,
    frozenset,
    argparse.Namespace,
    types.SimpleNamespace,
    functools.partial,
)
_OUTPUT = re.compile(r"(^|_)(out|result|log|dest|save|summary|report|plot|fig)", re.IGNORECASE)
_is_output = functools.lru_cache(1024)(_OUTPUT.search)
_LONGEST_PATH = 4096


@dataclass
class Names:
    texts: set[str] = field(default_factory=set)  # the user's values
    # Constants in code, keys of dicts, and a library's own texts. There, "data" names no folder.
    words: set[str] = field(default_factory=set)
    erased: set[str] = field(default_factory=set)  # files that a mapping has just made anew
    # Texts in fields such as `args.output`, by the field's name, until `resolve_outputs`.
    outputs: list[tuple[str, str]] = field(default_factory=list)
    code: list[Any] = field(default_factory=list)

    def add(self, other: "Names") -> None:
        self.texts |= other.texts
        self.words |= other.words
        self.erased |= other.erased

    def resolve_outputs(self, mentioned: Collection[str] | None) -> None:
        """A field that is named like an output, and that no code mentions, is the script's own."""
        for name, text in self.outputs:
            if mentioned is None or name in mentioned:
                self.texts.add(text)
        self.outputs.clear()

    def collect(self, value: Any) -> None:
        """It reads no array's numbers, and runs none of the objects' own code."""
        todo: list[tuple[Iterable[Any], set[str]]] = [([value], self.texts)]
        seen: dict[int, Any] = {}
        while todo:
            values, found = todo.pop()
            for value in values:
                kind = _kind_of(type(value))  # type: ignore[arg-type]
                if kind == "text":
                    if len(value) < _LONGEST_PATH:
                        found.add(str(value))
                elif kind == "path":
                    self.texts.add(str(value))
                elif kind != "nothing" and id(value) not in seen:
                    seen[id(value)] = value
                    if kind == "dict":
                        todo.append((list(dict.keys(value)), self.words))
                    inner = self.words if kind == "library" else found
                    todo.append((self._parts(value, kind), inner))

    def _parts(self, value: Any, kind: str) -> Iterable[Any]:
        if kind == "code":
            if is_users(value):
                self.code.append(value)
            return [wrapped_by(value)] if type(value) is types.FunctionType else []
        if kind == "dict":
            own = [] if type(value) is dict else [type(value), getattr(value, "__dict__", None)]
            return [*self._without_outputs(value), *own]
        if (
            kind == "container"
            and type(fields := getattr(value, "__dict__", None)) is dict
            and not isinstance(value, Collection | functools.partial)
        ):
            return [type(value), *self._without_outputs(fields), *slots_of(value).values()]
        if kind == "array":
            whole = mapped_arrays.mapping_of(value)
            if whole is not None and whole.filename:
                (self.erased if whole.mode == "w+" else self.words).add(str(whole.filename))
            return [type(value), *(value.ravel().tolist() if value.dtype.kind in "OUT" else ())]
        return value.tolist() if kind == "strings" else gc.get_referents(value)

    def _without_outputs(self, fields: dict[Any, Any]) -> Iterator[Any]:
        for name, value in dict.items(fields):
            if isinstance(value, (str, PurePath)) and type(name) is str and _is_output(name):
                self.outputs.append((name, str(value)))
            else:
                yield value


@functools.lru_cache(1024)
def _kind_of(kind: type) -> str:
    package = str(kind.__module__).partition(".")[0]
    np = sys.modules.get("numpy")
    if issubclass(kind, str):
        return "text"
    if issubclass(kind, PurePath):
        return "path"
    if issubclass(kind, type | types.FunctionType):
        return "code"
    if kind in _NUMBERS or package in {*PLUMBING, "daskrig", "os"}:
        return "nothing"
    if issubclass(kind, types.ModuleType | types.FrameType):
        return "nothing"
    if issubclass(kind, dict):
        return "dict"
    if np and issubclass(kind, np.ndarray):
        return "array"
    if package == "pandas" and "String" in kind.__name__ and hasattr(kind, "tolist"):
        return "strings"
    is_plain = issubclass(kind, _CONTAINERS) or is_users(kind) or package == "pandas"
    return "container" if is_plain else "library"
