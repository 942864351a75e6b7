"""What a site offers, as its dialect finds it: queues, accounts and limits. Any may be missing."""

import os
import pwd
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

Ask = Callable[[Sequence[str]], str]  # runs a command, and returns its output, or nothing


@dataclass
class Queue:
    name: str
    is_open: bool = True
    seconds: int | None = None  # the longest job
    cores: int = 0  # of its largest node
    memory: int = 0
    has_gpus: bool = False


@dataclass
class Site:
    queues: list[Queue] = field(default_factory=list)
    default_queue: str = ""
    accounts: list[str] = field(default_factory=list)  # the user's
    default_account: str = ""
    needs_account: bool = False  # as far as its configuration says

    def queue(self, name: str | None) -> Queue | None:
        wanted = name or self.default_queue
        return next((queue for queue in self.queues if queue.name == wanted), None)


def user_name() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


def table(text: str, width: int) -> list[list[str]]:
    """Read rows of so many cells, with `|` between them."""
    rows = ([cell.strip() for cell in line.split("|")] for line in text.splitlines())
    return [row for row in rows if len(row) == width and row[0]]


def value_of(text: str, name: str) -> str:
    """Read a line such as `name = value`."""
    found = re.search(rf"^\s*{name}[ =]+([^\s,]+)", text, re.MULTILINE)
    return found[1] if found else ""
