"""Keep credentials out of text that is stored: logs, the record, and the names of items."""

import dataclasses
import json
import os
import re
import threading
from collections.abc import Hashable, Iterable
from contextlib import suppress

from daskrig._events import (
    ClusterFailed,
    DaskTaskFinished,
    Event,
    ItemFailed,
    JobChanged,
    Notice,
    WorkerEnded,
)

MASK = "***"
PIPE_VARIABLE = "DASKRIG_JOB_MASK"  # under `daskrig submit`: to the process that logs the output
# Each match is masked, but for its first group.
URL_LOGIN = r"(://)(?:[^/\s]+|[^/\s:]+:[^@\n]{1,200})(?=@)"
# The rest of a query stays, since it may be all that tells two items apart.
_SIGNED_QUERY = (
    r"(?i)([?&][\w.-]{0,40}(?:sig|token|key|secret|passw|pwd|credential|auth|hmac)[\w.-]{0,40}=)"
    r"""[^&\s'"]+"""
)
_SHORTEST = 6  # hiding every "1" and "true" would garble the text
# The fields that may quote the user's data. `short_repr` has masked the arguments.
_FREE_TEXT: dict[type, tuple[str, ...]] = {
    ClusterFailed: ("message",),
    DaskTaskFinished: ("key",),
    ItemFailed: ("item", "message", "traceback"),
    JobChanged: ("reason",),
    Notice: ("text",),
    WorkerEnded: ("detail", "stack"),
}

_lock = threading.RLock()  # a signal's handler may close a cluster
_by_owner: dict[Hashable, set[str]] = {}
_longest_first: list[str] = []  # replaced whole, so that readers need no lock


def hide(owner: Hashable, values: Iterable[str], tell: bool = True) -> None:
    """Mask these values in this process, until their owner is forgotten.

    With `tell`, a submitted command's log masks them too.
    """
    forms = {form for value in values for form in (value, repr(value)[1:-1])}
    with _lock:
        _by_owner.setdefault(owner, set()).update(form for form in forms if len(form) >= _SHORTEST)
        _sort()
        if tell and (pipe := os.environ.get(PIPE_VARIABLE)):
            _tell(pipe, forms)


def forget(owner: Hashable) -> None:
    with _lock:
        _by_owner.pop(owner, None)
        _sort()


def hidden() -> list[str]:
    """The same list until they change."""
    return _longest_first


def scrubbed(text: str) -> str:
    """Mask the hidden values, and the passwords and signatures of URLs."""
    for value in _longest_first:
        text = text.replace(value, MASK)
    if "@" in text:
        text = re.sub(URL_LOGIN, rf"\1{MASK}", text)
    if "?" in text:
        text = re.sub(_SIGNED_QUERY, rf"\1{MASK}", text)
    return text


def scrubbed_event(event: Event) -> Event:
    for name in _FREE_TEXT.get(type(event), ()):
        if (text := scrubbed(getattr(event, name))) != getattr(event, name):
            event = dataclasses.replace(event, **{name: text})
    return event


def _tell(pipe: str, values: Iterable[str]) -> None:
    # On another machine nobody reads it, and opening fails.
    with suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
        os.set_blocking(file.fileno(), True)
        for value in values:
            file.write(f"{json.dumps(value)}\n".encode())
            file.flush()  # One at a time, or another process's could come in between.


def _sort() -> None:
    global _longest_first
    _longest_first = sorted(set().union(*_by_owner.values()), key=len, reverse=True)
