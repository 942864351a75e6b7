"""The errors that daskrig raises."""

from collections.abc import Sequence
from typing import Any


class DaskrigError(Exception):
    """The base of every error that daskrig raises."""

    __module__ = "daskrig"


class ConfigError(DaskrigError, ValueError):
    """A setting, profile or argument is wrong. The message names it, and the fix."""

    __module__ = "daskrig"


class StartupError(DaskrigError):
    """Workers can't be started or reached. The message holds the evidence."""

    __module__ = "daskrig"


class SetupError(DaskrigError):
    """A setup step failed on a worker. The message holds the step and its traceback."""

    __module__ = "daskrig"


class Requeue(Exception):
    """Raise this in an item that has saved its own state, to be run again with more time.

    It costs no attempt, and is no failure. See `time_left`.
    """

    __module__ = "daskrig"


class TaskError(DaskrigError):
    """An item failed.

    Attributes:
        index: The item's position in the input.
        item: Its arguments, or its `Tile`.
        kind: `"exception"`, `"crash"`, `"memory"`, `"timeout"`, `"walltime"` or `"pickle"`.
            Later releases may add kinds.
        attempts: How many attempts were charged to it.
        failures: Every failure that this error stands for: itself, unless it sums up several.

    The item's own exception, if it raised one, is `__cause__`.
    """

    __module__ = "daskrig"

    def __init__(
        self,
        message: str,
        *,
        index: int = 0,
        item: Any = None,
        kind: str = "exception",
        attempts: int = 1,
        failures: Sequence["TaskError"] = (),
    ) -> None:
        super().__init__(message)
        self.index = index
        self.item = item
        self.kind = kind
        self.attempts = attempts
        self._failures = list(failures)

    @property
    def failures(self) -> list["TaskError"]:
        return self._failures or [self]
