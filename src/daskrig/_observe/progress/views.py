"""What one piece of progress looks like, and its plainest form: lines in a log."""

from typing import NamedTuple, Protocol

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


class View(Protocol):
    """Shows one panel. It is made on the thread of the call, and updated from another.

    Each is made with `always`, which is `progress=True`: even the shortest call leaves a line.
    """

    def update(self, panel: Panel, age: float) -> None: ...

    def close(self, last: Panel | None) -> None:
        """Leave `last` behind, or nothing."""


class LogView:
    """Prints a line when there is news, and otherwise less and less often."""

    def __init__(self, always: bool) -> None:
        self._due = _FIRST_NEWS if always else 10.0
        self._spoke = always
        self._quiet_until = _FIRST_NEWS
        self._told: set[str] = set()

    def update(self, panel: Panel, age: float) -> None:
        if age >= self._due or (age >= self._quiet_until and panel.news - self._told):
            say(str(panel))
            self._spoke = True
            self._told |= panel.news
            self._due = age + min(max(age, 10), _LONGEST_SILENCE)
            self._quiet_until = age + min(max(age / 4, 3), 60)

    def close(self, last: Panel | None) -> None:
        if last and self._spoke:
            say(str(last))
