"""Names for items, by which a later process knows them again."""

import types
from collections.abc import Callable
from typing import Any

from daskrig._checkpoint.fingerprint.content import ATOMS, Speller, Unnameable, hash_of, public_name
from daskrig._checkpoint.fingerprint.identity import first_forms
from daskrig._checkpoint.fingerprint.parts import Parts
from daskrig._errors import ConfigError
from daskrig._snapshot.code.script import Script
from daskrig._snapshot.driver.ownership import Ownership

_MOST_FUNCTIONS = 256


def digest(value: Any) -> bytes:
    """16 bytes that depend on content alone. Raises `ConfigError` if there is none to go by."""
    try:
        return hash_of(_ItemSpeller({}, Ownership(Script(), ())).whole(value))
    except Unnameable as error:
        raise ConfigError(
            f"A checkpoint can't know this value again: {error}.\n"
            "  Use strings, numbers or tuples of them in what `key=` returns, and in object arrays."
        ) from None


class Keys:
    """Names successive items. The second of two equal items gets another name than the first."""

    def __init__(
        self,
        key: Callable[..., Any] | None,
        ownership: Ownership | None = None,
        is_ordered: bool = False,
    ) -> None:
        self.details = b""  # of the last item: what its name leaves out
        self._key = key
        self._ownership = ownership or Ownership(Script(), ())
        self._is_ordered = is_ordered
        self._count = 0
        self._occurrences: dict[bytes, int] = {}
        self._functions: dict[Any, bytes] = {}

    def __call__(self, args: tuple[Any, ...]) -> bytes:
        if self._key is not None:
            args = (self._key(*args),)
        self.details = b""
        text = b""
        for arg in args:
            atom = ATOMS.get(type(arg))
            text += atom(arg) if atom else self._spell(arg)
        self._count += 1
        name = hash_of(text)
        earlier = self._occurrences.get(name, 0)
        self._occurrences[name] = earlier + 1
        return hash_of(b"*%d:%b" % (earlier, name)) if earlier else name

    def _spell(self, arg: Any) -> bytes:
        if len(self._functions) > _MOST_FUNCTIONS:
            self._functions.clear()
        speller = _ItemSpeller(self._functions, self._ownership)
        speller.is_ordered = self._is_ordered and self._key is None
        try:
            text = speller.whole(arg)
            if speller.details:
                self.details += speller.spell_details()
            return text
        except Unnameable as error:
            by = "what `key=` returned" if self._key else "its content"
            reason = str(error)
        raise ConfigError(
            f"The checkpoint can't name item {self._count} by {by}: {reason}.\n"
            "  Pass `key=` a function that takes an item's arguments and returns a lasting name "
            "for it, such as a string, a number or a tuple of them."
        )


class _ItemSpeller(Speller):
    """Spells classes by name, and functions by what they do: two lambdas share a name."""

    def __init__(self, functions: dict[Any, bytes], ownership: Ownership) -> None:
        super().__init__()
        self.is_assigned = ownership.script.may_assign
        self._functions = functions
        self._ownership = ownership

    def whole(self, value: Any) -> bytes:
        try:
            return self.spell(value)
        except RecursionError:
            raise Unnameable("it is nested too deeply") from None

    def code(self, value: Any) -> bytes:
        if not isinstance(value, types.FunctionType):
            return self.tagged("name", public_name(value))
        if value not in self._functions:
            parts = Parts(value, self._ownership).parts
            self._functions[value] = Speller().tagged("function", first_forms(parts))
        return self._functions[value]
