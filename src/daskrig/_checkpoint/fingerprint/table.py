"""The parts of a function as they are found, in three passes."""

import functools
from collections import Counter, deque
from collections.abc import Callable

from daskrig._checkpoint.fingerprint.identity import OPTIONAL


class PartTable:
    """Texts by their names, and the visits that will add more.

    The first pass finds the `parts`, by which an item that is a function is known. So they can't
    change, and whatever is added to the comparison in future belongs among the `details`, which the
    second finds. The third finds optional details, which only some runs see.
    """

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}
        self.details: dict[str, str] = {}
        self._found = self.parts
        self._suffix = ""
        self._taken: Counter[str] = Counter()
        self._soon: deque[Callable[[], object]] = deque()
        self._later: deque[Callable[[], object]] = deque()
        self._optional: deque[Callable[[], object]] = deque()

    def unique(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name} ({self._taken[name]})"

    def put(self, name: str, text: str) -> None:
        self._found[name] = text + self._suffix

    def soon(self, visit: Callable[..., object], *arguments: object) -> None:
        """In this pass."""
        self._soon.append(functools.partial(visit, *arguments))

    def later(self, visit: Callable[..., object], *arguments: object) -> None:
        """What it adds is a detail."""
        self._later.append(functools.partial(visit, *arguments))

    def optionally(self, visit: Callable[..., object], *arguments: object) -> None:
        self._optional.append(functools.partial(visit, *arguments))

    def find_certain(self) -> None:
        self._work_off(deque())
        self._found = self.details
        self._work_off(self._later)

    def find_optional(self) -> None:
        self._suffix = f" {OPTIONAL}"
        self._later = self._optional
        self._work_off(self._optional)

    def _work_off(self, queue: deque[Callable[[], object]]) -> None:
        while self._soon or queue:
            (self._soon or queue).popleft()()
