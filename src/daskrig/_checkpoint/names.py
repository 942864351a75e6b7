"""Names for functions and items, by which a later process knows them again."""

import types
from collections.abc import Callable
from typing import Any

from daskrig._checkpoint.content import ATOMS, Speller, Unnameable, hash_of, public_name
from daskrig._checkpoint.reach import Reach
from daskrig._errors import ConfigError


def fingerprint(fn: Callable[..., Any]) -> dict[str, str]:
    """Everything that a function's results depend on, as far as can be seen, in named parts.

    Compare two with `identity.changes`: equal code may differ in text between versions of Python.
    """
    return Reach(fn).parts


def digest(value: Any) -> bytes:
    """16 bytes that depend on content alone. Raises `ConfigError` if there is none to go by."""
    try:
        return hash_of(_spell(value, {}))
    except Unnameable as error:
        raise ConfigError(
            f"A checkpoint can't know this value again: {error}.\n"
            "  Use strings, numbers or tuples of them in what `key=` returns, and in object arrays."
        ) from None


class Keys:
    """Names successive items. The second of two equal items gets another name than the first."""

    def __init__(self, key: Callable[..., Any] | None) -> None:
        self._key = key
        self._count = 0
        self._occurrences: dict[bytes, int] = {}
        self._functions: dict[Any, bytes] = {}

    def __call__(self, args: tuple[Any, ...]) -> bytes:
        if self._key is not None:
            args = (self._key(*args),)
        try:
            text = b""
            for arg in args:
                text += ATOMS[type(arg)](arg)
        except KeyError:
            text = self._spell_all(args)
        self._count += 1
        name = hash_of(text)
        earlier = self._occurrences.get(name, 0)
        self._occurrences[name] = earlier + 1
        return hash_of(b"*%d:%b" % (earlier, name)) if earlier else name

    def _spell_all(self, args: tuple[Any, ...]) -> bytes:
        if len(self._functions) > 256:
            self._functions.clear()
        try:
            return b"".join([_spell(arg, self._functions) for arg in args])
        except Unnameable as error:
            by = "what `key=` returned" if self._key else "its content"
            reason = str(error)
        raise ConfigError(
            f"The checkpoint can't name item {self._count} by {by}: {reason}.\n"
            "  Pass `key=` a function that takes an item's arguments and returns a lasting name "
            "for it, such as a string, a number or a tuple of them."
        )


def _spell(value: Any, functions: dict[Any, bytes]) -> bytes:
    try:
        return _Items(functions).spell(value)
    except RecursionError:
        raise Unnameable("it is nested too deeply") from None


class _Items(Speller):
    """Spells classes by name, and functions by what they do: two lambdas share a name."""

    def __init__(self, functions: dict[Any, bytes]) -> None:
        super().__init__()
        self._functions = functions

    def code(self, value: Any) -> bytes:
        if not isinstance(value, types.FunctionType):
            return self.tagged("name", public_name(value))
        if value not in self._functions:
            parts = Reach(value).parts
            # Of a part's digests, the first is the one that holds across versions of Python.
            first = {n: t.split()[0] if t.startswith("#") else t for n, t in parts.items()}
            self._functions[value] = self.tagged("function", first)
        return self._functions[value]
