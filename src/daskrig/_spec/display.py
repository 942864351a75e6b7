"""Settings written for people, with whatever may be a credential left out."""

import shlex
from datetime import timedelta
from typing import Any, NamedTuple

from daskrig._spec.masking import masked, without_secrets
from daskrig._spec.messages import printable, quoted
from daskrig._spec.quantities import parse_size
from daskrig._spec.settings import SETTINGS, Resolved
from daskrig._units import size_text

_UNSET = {"progress": "automatic", "log_level": "the driver's", "tls": "on"}
_LEVELS = {10: "debug", 20: "info", 30: "warning", 40: "error", 50: "critical"}


class Row(NamedTuple):
    name: str
    text: str
    origin: str
    used: bool  # by this back end
    value: Any  # as JSON can hold it: sizes in bytes, durations in seconds


def rows(resolved: Resolved) -> list[Row]:
    backend = resolved.values["backend"]
    found = []
    of_pools = {}
    for pool, own in resolved.values["pools"].items():
        all_rows = rows(resolved.pools[pool])
        of_pools[pool] = [row for row in all_rows if row.name in own or row.name == "workers"]
    for name, value in resolved.values.items():
        if name == "pools" and value:
            found += _pool_rows(of_pools, resolved.origins[name], backend)
            continue
        plain = _without_credentials(name, value)
        text = printable(_text(name, value, plain, backend))
        used = SETTINGS[name].is_used_by(backend)
        found.append(Row(name, text, resolved.origins[name], used, plain))
    return found


def _pool_rows(pools: dict[str, list[Row]], origin: str, backend: str) -> list[Row]:
    """One row that names the pools, then one for each of their settings: `pools.gpu.memory`."""
    values = {pool: {row.name: row.value for row in own} for pool, own in pools.items()}
    found = [Row("pools", ", ".join(pools), origin, SETTINGS["pools"].is_used_by(backend), values)]
    for pool, own in pools.items():
        found += [row._replace(name=f"pools.{pool}.{row.name}") for row in own]
    return found


def summary(resolved: Resolved) -> str:
    """Write the settings that were given, briefly."""
    given = (row for row in rows(resolved) if row.origin != "default" or row.name == "backend")
    return ", ".join(f"{row.name}={quoted(row.text, 60)}" for row in given)


def _without_credentials(name: str, value: Any) -> Any:
    if name == "dask":
        return without_secrets(value)
    return masked([repr(step) for step in value] if name == "setup" else value)


def _text(name: str, value: Any, plain: Any, backend: str) -> str:
    if value is None or plain in ([], {}):
        if name == "tls" and backend in ("attach", "gateway"):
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
    hours, minutes = divmod(minutes, 60)
    parts = {"d": value.days, "h": hours, "min": minutes, "s": seconds + value.microseconds / 1e6}
    return " ".join(f"{part:g} {unit}" for unit, part in parts.items() if part)
