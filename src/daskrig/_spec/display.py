"""Settings written for people, with whatever may be a credential left out."""

import shlex
from datetime import timedelta
from typing import Any, NamedTuple

from daskrig._spec.masking import masked, without_secrets
from daskrig._spec.messages import printable
from daskrig._spec.quantities import parse_size
from daskrig._spec.spec import SETTINGS, Spec, resolution_of
from daskrig._units import size_text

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
    value = getattr(spec, name)
    if name == "dask":
        return without_secrets(value)
    return masked([repr(step) for step in value] if name == "setup" else value)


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
        return _size(value)
    if name == "log_level":
        return _LEVELS.get(value, str(value))
    if name in ("workers", "ports") and isinstance(value, tuple):
        return f"{value[0]}-{value[1]}"
    if name in ("python", "submit_args", "cancel_args"):
        return shlex.join(plain)
    if isinstance(value, tuple):
        return ("; " if name in ("prologue", "directives") else ", ").join(map(str, plain))
    return str(plain)


def _size(size: int) -> str:
    """Write it so that it can be typed back, if a short spelling is exact."""
    units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6}
    texts = [f"{size / unit:.5g} {name}" for name, unit in units.items() if unit <= size]
    exact = [text for text in texts if "e" not in text and parse_size(text) == size]
    return min(exact, key=len, default=size_text(size))


def _duration(value: timedelta) -> str:
    """Write it exactly, and so that it can be typed back."""
    minutes, seconds = divmod(value.seconds, 60)
    parts = (value.days, minutes // 60, minutes % 60, seconds + value.microseconds / 1e6)
    units = ("d", "h", "min", "s")
    return " ".join(f"{part:g} {unit}" for part, unit in zip(parts, units, strict=True) if part)
