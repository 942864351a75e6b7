"""Settings written for people, with whatever may be a credential left out."""

import re
import shlex
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from daskrig._spec.mistakes import printable
from daskrig._spec.spec import SETTINGS, Spec, resolution_of
from daskrig._units import size_text

_MASK = "***"
_SECRET = "token|secret|passw|passphrase|pwd|credential|auth|cookie|key|signature"
_SECRET_NAME = re.compile(rf"{_SECRET}|(^|[^a-z])(env|pass([^a-z]|$))", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    rf"""((?:{_SECRET})\w{{0,40}}=|--(?:token|password|secret) )("[^"]*"|'[^']*'|\S+)""",
    re.IGNORECASE,
)
_UNSET = {"progress": "automatic", "log_level": "the driver's", "tls": "on"}
_LEVELS = {10: "debug", 20: "info", 30: "warning", 40: "error", 50: "critical"}


class Row(NamedTuple):
    name: str
    text: str
    origin: str
    used: bool


def explain(spec: Spec) -> list[Row]:
    """Give each setting's value and origin, and whether the back end has a use for it."""
    origins = resolution_of(spec).origins
    return [
        Row(name, printable(_text(spec, name)), origins[name], setting.is_used_by(spec.backend))
        for name, setting in SETTINGS.items()
    ]


def summary(spec: Spec) -> str:
    """Write the settings that were given, briefly."""
    rows = (row for row in explain(spec) if row.origin != "default" or row.name == "backend")
    return ", ".join(f"{row.name}={row.text[:60] + '…' * (len(row.text) > 60)!r}" for row in rows)


def plain_value(spec: Spec, name: str) -> Any:
    """Give a setting as JSON can hold it: sizes in bytes, durations in seconds."""
    return _masked(getattr(spec, name))


def _masked(value: object, hide: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {
            str(key): _masked(inner, hide or bool(_SECRET_NAME.search(str(key))))
            for key, inner in value.items()
        }
    if hide:
        return _MASK
    if isinstance(value, list | tuple):
        return [_masked(inner) for inner in value]
    if isinstance(value, timedelta):
        return value.total_seconds()
    if value is None or isinstance(value, int | float):
        return value
    is_text = isinstance(value, str) or hasattr(value, "__fspath__")
    text = str(value) if is_text else repr(value)
    text = re.sub(r"(?<=://)[^/\s]+(?=@)|(?<=://)[^/\s:]+:[^\s@]{1,200}(?=@)", _MASK, text)
    text = re.sub(r"^[\w.-]+:[^\s/]+(?=@)", _MASK, text)
    text = re.sub(r"(://[^\s?]{0,2000}\?)[^\s'\"]+", rf"\1{_MASK}", text)
    return _ASSIGNMENT.sub(rf"\1{_MASK}", text)


def _text(spec: Spec, name: str) -> str:
    value, plain = getattr(spec, name), plain_value(spec, name)
    if value is None or plain in ([], {}):
        if name == "tls" and spec.backend in ("attach", "gateway"):
            return "as the server"
        return _UNSET.get(name, "none")
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, timedelta):
        return _duration(value)
    if name in ("memory", "max_memory"):
        return f"{value // 10**6 / 1000:g} GB" if _is_decimal(value) else size_text(value)
    if name == "log_level":
        return _LEVELS.get(value, str(value))
    if name in ("workers", "ports") and isinstance(value, tuple):
        return f"{value[0]}-{value[1]}"
    if name in ("python", "submit_args", "cancel_args"):
        return shlex.join(plain)
    if isinstance(value, tuple):
        return ("; " if name in ("prologue", "directives") else ", ").join(map(str, plain))
    return str(plain)


def _is_decimal(size: int) -> bool:
    return size % 10**8 == 0 and size % 2**20 != 0


def _duration(value: timedelta) -> str:
    """Write it exactly, and so that it can be typed back."""
    minutes, seconds = divmod(value.seconds, 60)
    parts = (value.days, minutes // 60, minutes % 60, seconds + value.microseconds / 1e6)
    units = ("d", "h", "min", "s")
    return " ".join(f"{part:g} {unit}" for part, unit in zip(parts, units, strict=True) if part)
