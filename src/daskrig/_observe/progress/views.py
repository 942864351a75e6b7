"""What one piece of progress looks like, and its plainest form: lines in a log."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from daskrig._observe.messages import say

_FIRST_NEWS = 2.0  # seconds
_LONGEST_SILENCE = 300


class Panel(NamedTuple):
    """The progress of one call or wait. All text is safe to print."""

    title: str
    fraction: float | None  # None: no bar
    figures: str
    notes: tuple[str, ...] = ()
    news: frozenset[str] = frozenset()  # a log speaks early when one of these is new to it

    def __str__(self) -> str:
        return "; ".join([f"{self.title}: {self.figures}", *self.notes])


class View(ABC):
    """Shows one panel. It is made on the thread of the call, and updated from another.

    `always` is `progress=True`: even the shortest call leaves a line.
    """

    def __init__(self, always: bool) -> None:
        self.is_visible = always  # If not, it needs no closing.

    @abstractmethod
    def update(self, panel: Panel, age: float) -> None: ...

    @abstractmethod
    def close(self, last: Panel | None) -> None:
        """Leave `last` behind, or nothing."""


class LogView(View):
    """Prints a line when there is news, and otherwise less and less often."""

    def __init__(self, always: bool) -> None:
        super().__init__(always)
        self._due = _FIRST_NEWS if always else 10.0
        self._quiet_until = _FIRST_NEWS
        self._told: set[str] = set()

    def update(self, panel: Panel, age: float) -> None:
        if age >= self._due or (age >= self._quiet_until and panel.news - self._told):
            say(str(panel))
            self.is_visible = True
            self._told |= panel.news
            self._due = age + min(max(age, 10), _LONGEST_SILENCE)
            self._quiet_until = age + min(max(age / 4, 3), 60)

    def close(self, last: Panel | None) -> None:
        if last:
            say(str(last))
